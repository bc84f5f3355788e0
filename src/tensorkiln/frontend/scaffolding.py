"""Takes the reshapes and branches out of a function that specialises unranked arguments by hand.

TensorFlow's kernels flatten their arguments, or merge their axes and branch on the rank that is left, run the
same elementwise ops in every branch, and restore the shape. We make such versions ourselves, so all that we
need is the elementwise ops. This walks the function with symbols for shapes, and proves that they are enough.

A *source* is an argument or a constant with axes. A set of them stands for the shape that they broadcast to.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, TypeAlias, TypeVar

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.broadcasting import is_elementwise
from tensorkiln.frontend.reading.mhlo_text import CAST, MERGE
from tensorkiln.frontend.reading.program import Block, Function, Instruction, Program, TensorType, UnknownType
from tensorkiln.frontend.refusals import UnsupportedError
from tensorkiln.frontend.rules import RULES
from tensorkiln.frontend.rules.tensorflow import BROADCAST
from tensorkiln.frontend.shapes.sizes import Sizes
from tensorkiln.frontend.translator import Translator

Sources: TypeAlias = frozenset[int]
_Kind = TypeVar("_Kind")

_SIGNS = {CAST, "shape.shape_of", "tensor.reshape"}
_RESHAPES = {"tensor.reshape", "stablehlo.dynamic_reshape"}
_UNFOLLOWED = (
    "among unranked tensors, shapes may serve only to flatten the operands of elementwise ops, "
    "to merge their axes, and to restore the shape that they broadcast to"
)


@dataclass(frozen=True)
class _Shape:
    sources: Sources


@dataclass(frozen=True)
class _Count:
    """The number of elements, or the shape that has it as its one size."""

    sources: Sources


@dataclass(frozen=True)
class _Merged:
    """A shape after neighbouring axes that broadcast alike throughout the group have been merged."""

    sources: Sources
    group: tuple[Sources, ...]


@dataclass(frozen=True)
class _Ones:
    rank: int


class _Rank:
    """A number or a condition that depends only on how many axes merging has left."""


@dataclass(frozen=True)
class _Facts:
    """What holds where a condition is true."""

    singles: Sources = frozenset()  # Each has one element.
    equal: tuple[tuple[Sources, Sources], ...] = ()

    def __and__(self, other: _Facts) -> _Facts:
        return _Facts(self.singles | other.singles, self.equal + other.equal)

    def same_shape(self, a: Sources, b: Sources) -> bool:
        return self._absorbed(a) == self._absorbed(b)

    def same_count(self, a: Sources, b: Sources) -> bool:
        return self.same_shape(a | self.singles, b | self.singles)

    def _absorbed(self, sources: Sources) -> Sources:
        more = sources.union(*(a | b for a, b in self.equal if a <= sources or b <= sources))
        return sources if more == sources else self._absorbed(more)


class _Form(Enum):
    OWN = auto()
    FLAT = auto()
    SCALAR = auto()
    LOST = auto()  # It depends on the branch, so only a reshape can use the tensor.


@dataclass(frozen=True)
class _Tensor:
    """It has the elements of the plain value `number`, in their order, but perhaps in another form."""

    number: int
    dtype: DType
    sources: Sources
    form: _Form | tuple[Sources, ...]  # Or the group that it was merged with.

    @property
    def has_own_shape(self) -> bool:
        return self.form is _Form.OWN or (self.form is _Form.SCALAR and not self.sources)


def _source(number: int, type: TensorType) -> _Tensor:
    if type.is_ranked and not type.shape:
        return _Tensor(number, type.dtype, frozenset(), _Form.SCALAR)
    return _Tensor(number, type.dtype, frozenset([number]), _Form.OWN)


def remove_scaffolding(program: Program, function: Function) -> tuple[Function, int]:
    """The plain function, and the most merged axes that the given one provides for."""
    if not program.has_open_ranks or not any(op.name in _SIGNS for op in _outer_ops(program, function)):
        return function, 0
    types = function.body.types
    if not all(isinstance(type, TensorType) for type in types):
        return function, 0
    walk = _Walk(program, len(types))
    results = walk.run(function.body, [_source(*pair) for pair in enumerate(types)], {}, _Facts())
    if not all(isinstance(x, _Tensor) and x.has_own_shape for x in results):
        ending = list(function.mlir.regions[0].blocks[0].operations)[-1].operation
        walk.refuse(Instruction(ending.name, [], [], [], (), None, ending), _UNFOLLOWED)
    plain = Function(function.name, function.mlir, function.module, walk.values, len(walk.ops))
    plain.body = Block([*range(len(types))], types, [*walk.ops.values()], [x.number for x in results])
    return plain, walk.most_axes


def _outer_ops(program: Program, entry: Function) -> Iterator[Instruction]:
    names = [entry.name]
    for function in map(program.function, names):
        names += [name for name in function.calls if name not in names]
        yield from function.body.instructions


class _Walk:
    def __init__(self, program: Program, arguments: int) -> None:
        self._program = program
        self.ops: dict[object, Instruction] = {}  # Equal ops are one, which is how branches come to agree.
        self.values = arguments
        self.most_axes = 0

    def refuse(self, op: Instruction, reason: str) -> None:
        translator = Translator(self._program, RULES, Sizes())
        translator.refuse(op, reason)
        translator.check_refusals()

    def run(self, block: Block, arguments: Sequence[Any], values: dict[int, Any], facts: _Facts) -> list[Any]:
        values.update(zip(block.parameters, arguments, strict=True))
        for op in block.instructions:
            xs = [values[number] for number in op.operands]
            try:
                if op.name == "shape.any":  # It promises that its operands are equal.
                    facts &= _equality(xs)
                if op.callee is not None:
                    results = self.run(self._program.function(op.callee).body, xs, {}, facts)
                elif op.name == "scf.if":
                    results = self._branches(op, xs[0], values, facts)
                elif op.name in _RESHAPES:
                    results = [self._reshape(op, _as(_Tensor, xs[0]), xs[1], facts)]
                elif op.name in (CAST, "tensor.cast"):
                    results = [_cast(op, xs)]
                elif is_elementwise(op) and not _is_of_sizes(op):
                    results = self._elementwise(op, [_as(_Tensor, x) for x in xs], facts)
                else:
                    results = _on_shapes(op, xs)
                values.update(zip(op.results, results, strict=True))
            except UnsupportedError as error:
                self.refuse(op, str(error))
        return [values[number] for number in block.results]

    def _branches(self, op: Instruction, condition: Any, values: dict[int, Any], facts: _Facts) -> list[Any]:
        known = _Facts() if isinstance(condition, _Rank) else _as(_Facts, condition)
        taken, other = (
            self.run(x, (), values, y) for x, y in zip(op.blocks, (facts & known, facts), strict=True)
        )
        results = []
        for a, b in zip(taken, other, strict=True):
            if _as(_Tensor, a).number != _as(_Tensor, b).number:
                raise UnsupportedError("its branches may reshape differently, but must compute the same ops")
            results.append(a if a == b else replace(a, form=_Form.LOST))
        return results

    def _reshape(self, op: Instruction, x: _Tensor, shape: Any, facts: _Facts) -> _Tensor:
        if isinstance(op.types[0], UnknownType):
            raise UnsupportedError(op.types[0].reason)
        if isinstance(shape, _Shape) and facts.same_shape(shape.sources, x.sources):
            return replace(x, form=_Form.OWN)
        if isinstance(shape, _Count) and facts.same_count(shape.sources, x.sources):
            return replace(x, form=_Form.FLAT)
        if shape == _Ones(0) and facts.same_count(frozenset(), x.sources):
            return replace(x, form=_Form.SCALAR)
        if isinstance(shape, _Merged) and facts.same_shape(shape.sources, x.sources):
            self.most_axes = max(self.most_axes, len(op.types[0].shape))
            return replace(x, form=shape.group)
        raise UnsupportedError(_UNFOLLOWED)

    def _elementwise(self, op: Instruction, xs: Sequence[_Tensor], facts: _Facts) -> list[_Tensor]:
        sources = frozenset[int]().union(*(x.sources for x in xs))
        larger = [x for x in xs if x.form is not _Form.SCALAR]
        form = larger[0].form if larger else _Form.SCALAR
        is_uneven = form is _Form.FLAT and not all(facts.same_count(x.sources, sources) for x in larger)
        if form is _Form.LOST or is_uneven or any(x.form != form for x in larger):
            raise UnsupportedError("its operands were reshaped in ways that do not match")
        if form is _Form.OWN and any(x.sources for x in xs if x.form is _Form.SCALAR):
            form = _Form.LOST  # The scalar's axes are missing from it.
        operands, dtypes = [x.number for x in xs], [type.dtype for type in op.types]
        key = _identity(op), *operands, *dtypes
        if key not in self.ops:
            results = [*range(self.values, self.values + len(dtypes))]
            self.values += len(dtypes)
            is_left = len(xs) < 2 or op.name.startswith(("tf.", "stablehlo.custom_call"))
            name = op.name if is_left else BROADCAST
            types = [type._replace(is_ranked=False) for type in op.types] if xs else op.types
            self.ops[key] = replace(op, name=name, operands=operands, results=results, types=types)
        results = self.ops[key].results
        if not xs:
            return list(map(_source, results, op.types))
        return [_Tensor(number, dtype, sources, form) for number, dtype in zip(results, dtypes, strict=True)]


def _identity(op: Instruction) -> str:
    """All that it computes by, but for its operands. The bindings cannot hand over every attribute."""
    text: str = op.mlir.get_asm(print_generic_op_form=True, use_local_scope=True, assume_verified=True)
    attributes = text.partition(")")[2].rpartition(" : (")[0]
    return op.name.replace("chlo.broadcast_", "stablehlo.") + attributes


def _is_of_sizes(op: Instruction) -> bool:
    return str(op.mlir.results[0].type).endswith("index>")


def _cast(op: Instruction, xs: Sequence[Any]) -> Any:
    if len(xs) != 1 or len(op.types) != 1:
        raise UnsupportedError("it takes one tensor and gives one")
    if isinstance(xs[0], _Tensor) and getattr(op.types[0], "dtype", None) is not xs[0].dtype:
        raise UnsupportedError("it cannot change the element type")
    return xs[0]


def _on_shapes(op: Instruction, xs: Sequence[Any]) -> list[Any]:
    match op.name, xs:
        case "shape.shape_of", [_Tensor(sources=sources, has_own_shape=True)]:
            return [_Shape(sources)]
        case "shape.num_elements" | "tensor.from_elements", [_Shape(sources) | _Count(sources)]:
            return [_Count(sources)]
        case "shape.broadcast", [_Merged() as merged, _Ones()] | [_Ones(), _Merged() as merged]:
            return [merged]
        case "shape.broadcast" | "shape.any", _:
            return [_Shape(frozenset[int]().union(*(_as(_Shape, x).sources for x in xs)))]
        case "shape.shape_eq", _:
            return [_equality(xs)]
        case "shape.const_shape", [] if set(sizes := op.integers("shape")) <= {1}:
            return [_Ones(len(sizes))]
        case "arith.constant", [] if str(op.mlir.results[0].type) == "index":
            return [op.value("value")]
        case "arith.constant", [] if str(op.mlir.results[0].type) == "tensor<0xindex>":
            return [_Ones(0)]
        case "arith.cmpi", [_Count(sources), 1] | [1, _Count(sources)] if (
            op.value("predicate") == 0
        ):  # Equal.
            return [_Facts(singles=sources)]
        case "arith.andi", [_Facts() as a, _Facts() as b]:
            return [a & b]
        case "shape.rank", [_Merged()]:
            return [_Rank()]
        case "cf.assert", [_Rank()]:  # Each call checks the rank against our own limit, which is no lower.
            return []
    if op.name == MERGE and len(xs) == len(op.results):
        group = tuple(_as(_Shape, x).sources for x in xs)
        return [_Merged(sources, group) for sources in group]
    if op.name.startswith("arith.") and _Rank in (kinds := set(map(type, xs))) and kinds <= {_Rank, int}:
        return [_Rank() for _ in op.results]
    if op.name in RULES and not op.name.startswith("arith."):
        raise UnsupportedError(
            "among unranked tensors, an op must be elementwise and broadcast as NumPy does"
        )
    is_of_shapes = op.name.startswith(("shape.", "tensor.", "arith.", "cf.", MERGE))
    raise UnsupportedError(_UNFOLLOWED if is_of_shapes else "this op is not supported")


def _equality(shapes: Sequence[Any]) -> _Facts:
    sources = [_as(_Shape, x).sources for x in shapes]
    return _Facts(equal=tuple((sources[0], other) for other in sources[1:]))


def _as(kind: type[_Kind], x: object) -> _Kind:
    if not isinstance(x, kind):
        raise UnsupportedError(_UNFOLLOWED)
    return x
