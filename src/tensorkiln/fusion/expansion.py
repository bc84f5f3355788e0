"""Turns an element of a graph value into a scalar expression, inlining all that is not stored."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from typing import TypeAlias

from tensorkiln.base.dtypes import DType
from tensorkiln.base.errors import CompileError
from tensorkiln.fusion.storage import FREE, is_inlinable, storage_of
from tensorkiln.ir import graph as g
from tensorkiln.ir.graph import Region, Value
from tensorkiln.ir.index import Index, Shape, bounds, flatten, strides
from tensorkiln.ir.kernel import holds
from tensorkiln.ir.positions import source_position
from tensorkiln.ir.scalar import Constant, Expr, Position, argument, call, constant, select

# Gives an element of a stored value: (value, flat index, guards, offset) -> expression.
Reader: TypeAlias = Callable[[Value, Index, Shape, Expr | None], Expr]
# A value, a position in it, and guards. Where a guard is negative, the position may be out of range.
_Request: TypeAlias = tuple[Value, Shape, Shape]
# Expansion is written as coroutines, as graphs are too deep for recursion.
_Expansion: TypeAlias = Generator[_Request, Expr, Expr]


def index_value(index: Index, dtype: DType = DType.I64) -> Expr:
    return constant(index, dtype) if isinstance(index, int) else Expr(Position(index), dtype)


def clamp_start(start: Expr, greatest: Index) -> Expr:
    """The start as an i64 in [0, greatest]."""
    if start.dtype is DType.U64:
        return call("min", start, index_value(greatest, DType.U64)).bitcast(DType.I64)
    return call("min", call("max", start.to(DType.I64), 0), index_value(greatest))


def offset_of(starts: Sequence[Expr], steps: Sequence[Index]) -> Expr | None:
    terms = [
        start if step == 1 else start * index_value(step) for start, step in zip(starts, steps, strict=True)
    ]
    return sum(terms[1:], terms[0]) if terms else None


class Expander:
    def __init__(self, stored: set[Value], read: Reader) -> None:
        self._stored = stored
        self._read = read
        self._known: dict[_Request, Expr] = {}
        self.term: Index = 0  # At which `Scores` are expanded, as argument 0; and their two factors there.
        self.factors: list[Expr] = []

    def element(self, value: Value, position: Sequence[Index]) -> Expr:
        return self._run(self._use((value, tuple(position), ())))

    def definition(self, value: Value, position: Sequence[Index]) -> Expr:
        """How a stored value is itself computed."""
        return self._run(self._compute(value, tuple(position), ()))

    def region(self, region: Region, arguments: Sequence[Expr]) -> tuple[Expr, ...]:
        """The results of a region of scalars."""
        for node in region.nodes:
            if not is_inlinable(node.results[0]) or isinstance(node.op, g.Gather):
                name = type(node.op).__name__.lower()
                raise CompileError(
                    f"the body of a reduction, sort or scatter must be elementwise, but has a {name}"
                )
        for parameter, given in zip(region.parameters, arguments, strict=True):
            self._known[parameter, (), ()] = given
        return tuple(self.element(result, ()) for result in region.results)

    def _run(self, first: _Expansion) -> Expr:
        stack: list[tuple[_Request | None, _Expansion]] = [(None, first)]
        answer: Expr | None = None
        while True:
            asked, expansion = stack[-1]
            try:
                request = next(expansion) if answer is None else expansion.send(answer)
            except StopIteration as done:
                result: Expr = done.value
                if asked is None:
                    return result
                answer = self._known[asked] = result
                stack.pop()
                continue
            answer = self._known.get(request)
            if answer is None:
                stack.append((request, self._use(request)))

    def _use(self, request: _Request) -> _Expansion:
        value, position, guards = request
        if (bound := self._known.get((value, position, ()))) is not None:
            return bound
        is_stored = value in self._stored and not isinstance(value.op, FREE)
        if is_stored or not is_inlinable(value) or isinstance(value.op, g.Stored):
            return self._read(storage_of(value), flatten(position, value.shape), guards, None)
        return (yield from self._compute(value, position, guards))

    def _compute(self, value: Value, position: Shape, guards: Shape) -> _Expansion:
        operands = value.operands
        match value.op:
            case g.Scalar(bits):
                return Expr(Constant(bits), value.dtype)
            case g.Size(index):
                return index_value(index, value.dtype)
            case g.Iota():
                return index_value(position[0], value.dtype)
            case g.Elementwise() | g.Apply() as op:
                elements = []
                for operand in operands:
                    elements.append((yield operand, position, guards))
                if isinstance(op, g.Apply):
                    return Expr(op.callee, value.dtype, tuple(elements))
                return Expr(op.opcode, value.dtype, tuple(elements))
            case g.Scores(left, right):
                for operand, labels in zip(operands, (left, right), strict=True):
                    self.factors.append((yield operand, tuple((*position, self.term)[x] for x in labels), ()))
                return argument(0, value.dtype)
            case g.Pad() as pad:
                return (yield from self._pad(pad, value, position, guards))
            case g.Concatenate(axis):
                starts: list[Index] = [0]
                for part in operands:
                    starts.append(starts[-1] + part.shape[axis])
                return (yield from self._choose_part(operands, starts, axis, position, guards))
            case g.Gather(axes):
                return (yield from self._gather(axes, value, position, guards))
        return (yield operands[0], source_position(value, position), guards)

    def _pad(self, op: g.Pad, value: Value, position: Shape, guards: Shape) -> _Expansion:
        source, fill = value.operands
        inside: list[Index] = []
        conditions: list[Index] = []
        for at, low, step, size in zip(position, op.lows, op.steps, source.shape, strict=True):
            inside.append((at - low) // step)
            conditions += [at - low, (size - 1) * step - (at - low), -((at - low) % step)]
        uncertain = [condition for condition in conditions if bounds(condition)[0] < 0]
        padding = yield fill, (), ()
        if any(bounds(condition)[1] < 0 for condition in uncertain):
            return padding
        element = yield source, tuple(inside), (*guards, *uncertain)
        for condition in uncertain:
            element = select(holds(condition), element, padding)
        return element

    def _choose_part(
        self, parts: Sequence[Value], starts: Sequence[Index], axis: int, position: Shape, guards: Shape
    ) -> _Expansion:
        """A binary search for the part that holds the position."""
        at = position[axis]
        if len(parts) == 1:
            own = [guard for guard in (at - starts[0], starts[1] - 1 - at) if bounds(guard)[0] < 0]
            inside = (*position[:axis], at - starts[0], *position[axis + 1 :])
            return (yield parts[0], inside, (*guards, *own))
        middle = len(parts) // 2
        is_late = holds(at - starts[middle])
        early = self._choose_part(parts[:middle], starts[: middle + 1], axis, position, guards)
        late = self._choose_part(parts[middle:], starts[middle:], axis, position, guards)
        if is_late.bits is not None:
            return (yield from late if is_late.bits else early)
        return select(is_late, (yield from late), (yield from early))

    def _gather(self, axes: tuple[int, ...], value: Value, position: Shape, guards: Shape) -> _Expansion:
        source, *start_values = value.operands
        batch = value.rank - source.rank
        starts = []
        for axis, start in zip(axes, start_values, strict=True):
            element = yield start, position[:batch], guards
            starts.append(clamp_start(element, source.shape[axis] - value.shape[batch + axis]))
        steps = strides(source.shape)
        offset = offset_of(starts, [steps[axis] for axis in axes])
        return self._read(storage_of(source), flatten(position[batch:], source.shape), guards, offset)
