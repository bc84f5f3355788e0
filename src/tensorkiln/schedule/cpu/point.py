"""Evaluates a kernel's expressions at one point of a loop nest, or at a vector of neighbouring points."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import or_
from typing import NamedTuple, TypeAlias

from tensorkiln.base.dtypes import DType
from tensorkiln.base.targets import CpuTarget
from tensorkiln.ir.externs import Callee
from tensorkiln.ir.index import Atom, Binary, Index, Sum, Var, bounds, leaves, stride_of, substitute
from tensorkiln.ir.kernel import Store
from tensorkiln.ir.loops import Register
from tensorkiln.ir.loops_builder import LoopsBuilder, State
from tensorkiln.ir.opcodes import is_opcode
from tensorkiln.ir.scalar import (
    Access,
    Argument,
    Buffer,
    Constant,
    Expr,
    Holds,
    Position,
    refuse_math_op,
    walk,
)
from tensorkiln.schedule.choosing import Chooser
from tensorkiln.schedule.cpu.records import field_of, is_shuffled
from tensorkiln.schedule.stages import is_zero_or_one

Binding: TypeAlias = Mapping[Var, Index]  # The kernel's variables in terms of the loops' own.


@dataclass
class Context:
    """What every part of one kernel's schedule shares."""

    b: LoopsBuilder
    target: CpuTarget
    pointers: dict[Buffer, Register]
    chooser: Chooser
    # What a small kernel reads back at once. A masked load or store would wait for it to reach the cache.
    fresh: Container[Buffer] = ()

    def lanes_of(self, dtype: DType) -> int:
        return self.target.vector_bytes // dtype.itemsize

    def store(self, pointer: Register, x: Register, mask: Register | None) -> None:
        """Before AVX-512 a masked store takes tens of cycles on many CPUs, so it is made of plain ones."""
        b = self.b
        count = (
            None
            if mask is None or (self.target.vector_bytes == 64 and not self.fresh)
            else b.lanes_in.get(mask)
        )
        if count is None or not 0 <= bounds(count)[0] <= bounds(count)[1] < x.lanes:
            b.store(pointer, x, mask)
            return

        def write(size: int, at: Register, rest: Register) -> State:
            b.store(at, b.shuffle(rest, rest, range(size)))
            return b.address(at, size), b.shuffle(rest, rest, [(size + n) % x.lanes for n in range(x.lanes)])

        state: State = (pointer, x)
        for size in (1 << bit for bit in reversed(range(bounds(count)[1].bit_length()))):
            state = b.when(count // size % 2 - 1, state, partial(write, size, *state))

    def scratch(self, dtype: DType, size: Index, *, shared: bool = False) -> Buffer:
        buffer = Buffer(f"scratch{len(self.pointers)}", dtype, size)
        self.pointers[buffer] = self.b.allocate(dtype, size, shared=shared)
        return buffer


class Lanes(NamedTuple):
    """A vector of points. `var` numbers the lanes that are in use, and `mask` marks them."""

    var: Var
    count: int  # type: ignore[assignment]  # Hides `tuple.count`, which nothing needs.
    mask: Register | None = None


SCALAR = Lanes(Var("lane", 1), 1)


class Point:
    """A value that is the same in every lane is computed as a scalar."""

    def __init__(
        self, context: Context, binding: Binding, lanes: Lanes = SCALAR, arguments: Sequence[Register] = ()
    ) -> None:
        self.context = context
        self.b = context.b
        self.binding = binding
        self.lanes = lanes
        self.arguments = arguments
        self._values: dict[Expr, Register] = {}

    def values(self, roots: Sequence[Expr]) -> list[Register]:
        for node in walk(roots, self._values):
            self._values[node] = self._evaluate(node, [self._values[x] for x in node.operands])
        return [self._values[root] for root in roots]

    def moved(self, binding: Binding, lanes: Lanes) -> Point:
        """Another point, at which all that this one has computed is the same."""
        point = Point(self.context, binding, lanes, self.arguments)
        point._values = dict(self._values)
        return point

    def vectors(self, roots: Sequence[Expr]) -> list[Register]:
        return [self.b.splat(value, self.lanes.count) for value in self.values(roots)]

    def _evaluate(self, node: Expr, operands: list[Register]) -> Register:
        b = self.b
        if is_opcode(op := node.op):
            return b.apply(op, *operands, dtype=node.dtype)
        match op:
            case Access(buffer, index, guards):
                return self.load(buffer, index, operands[0] if operands else None, guards)
            case Constant(bits):
                return b.bits(bits, node.dtype)
            case Argument(number):
                return self.arguments[number]
            case Position(index):
                return b.apply("convert", self._index(substitute(index, self.binding)), dtype=node.dtype)
            case Holds(index):
                return self._holds(substitute(index, self.binding))
            case Callee():
                return b.call(op, [self._without_idle_lanes(x) for x in operands])
        refuse_math_op(op)

    def _without_idle_lanes(self, x: Register) -> Register:
        """A user's function may trap on a made-up value, so lanes that are masked off repeat the first."""
        if self.lanes.mask is None or x.lanes == 1:
            return x
        return self.b.apply("select", self.lanes.mask, x, self.b.shuffle(x, x, [0] * x.lanes))

    def _holds(self, condition: Index) -> Register:
        low, high = bounds(condition)
        if low >= 0 or high < 0:
            return self.b.constant(low >= 0, DType.BOOL)
        value = self._index(condition)
        return self.b.apply("ge", value, self.b.constant(0, value.dtype))

    def _index(self, index: Index, dtype: DType | None = None) -> Register:
        """An i64 scalar, or a vector: of i32, where the values are known to fit."""
        b, lane = self.b, self.lanes.var
        if isinstance(index, int) or lane not in leaves(index):
            if isinstance(index, int):
                return b.constant(index, dtype or DType.I64)
            return b.apply("convert", b.index(index), dtype=dtype or DType.I64)
        dtype = dtype or (DType.I32 if _fits_32_bits(index) else DType.I64)
        uniform: Index = index
        parts = []
        for atoms, scale in index.terms:
            if any(lane in atom.leaves for atom in atoms):
                term: Index = scale
                part = b.constant(scale, dtype) if scale != 1 else None
                for atom in atoms:
                    term = term * atom.value
                    factor = self._atom(atom, dtype)
                    part = factor if part is None else b.apply("mul", part, factor)
                uniform = uniform - term
                parts.append(part)
        result = None if uniform == 0 else self._index(uniform, dtype)
        for part in filter(None, parts):
            result = part if result is None else b.apply("add", part, result)
        assert result is not None
        return result

    def _atom(self, atom: Atom, dtype: DType) -> Register:
        if atom == self.lanes.var:
            return self.b.lanes(range(self.lanes.count), dtype)
        if isinstance(atom, Binary) and self.lanes.var in atom.leaves:
            return self.b.index_operation(atom, self._index(atom.left, dtype), self._index(atom.right, dtype))
        return self._index(atom.value, dtype)

    def _both(self, first: Register | None, second: Register | None) -> Register | None:
        return first or second if first is None or second is None else self.b.apply("and", first, second)

    def _locate(
        self, buffer: Buffer, index: Index, offset: Register | None
    ) -> tuple[Register, Index | None, Index]:
        """A pointer, the stride from lane to lane if there is one, and the part of the index that varies."""
        index = substitute(index, self.binding)
        lane = self.lanes.var
        if isinstance(index, Sum) and isinstance(stride := stride_of(index, lane), int):
            # The usual case, in which nothing else can simplify.
            rest = tuple([term for term in index.terms if term[0] != (lane,)])
            first, varying = Sum(rest, index.constant) if rest else index.constant, lane.value * stride
        else:
            first, stride = substitute(index, {lane: 0}), stride_of(index, lane)
            varying = index - first
        pointer = self.b.address(self.context.pointers[buffer], first)
        if offset is not None and offset.lanes > 1:
            return pointer, None, varying
        pointer = pointer if offset is None else self.b.offset(pointer, offset)
        return pointer, stride, varying

    def _offsets(self, varying: Index, offset: Register | None) -> Register:
        if offset is None or offset.lanes == 1:
            return self.b.splat(self._index(varying), self.lanes.count)
        return offset if varying == 0 else self.b.apply("add", offset, self._index(varying, DType.I64))

    def _mask_or_all(self, mask: Register | None) -> Register:
        return self.b.splat(mask or self.b.constant(True, DType.BOOL), self.lanes.count)

    def load(
        self, buffer: Buffer, index: Index, offset: Register | None = None, guards: Sequence[Index] = ()
    ) -> Register:
        b, count = self.b, self.lanes.count
        uniform = varying = None
        for guard in (self._holds(substitute(guard, self.binding)) for guard in guards):
            if guard.bits == 0:
                return b.bits(0, buffer.dtype)
            if guard.lanes > 1:
                varying = self._both(varying, guard)
            elif guard.bits is None:
                uniform = self._both(uniform, guard)
        pointer, stride, rest = self._locate(buffer, index, offset)
        mask = self._both(self.lanes.mask, varying)
        if isinstance(stride, Sum) and is_zero_or_one(stride) and not guards:
            return self._load_or_splat(pointer, b.holds(stride - 1))
        is_strided = mask is None and is_shuffled(stride, count)
        if not (
            stride == 1
            or (stride == 0 and varying is None)
            or (uniform is None and (stride == -1 or is_strided))
        ):
            operands = [pointer, self._offsets(rest, offset), self._mask_or_all(self._both(mask, uniform))]
            return b.pure("gather", operands, buffer.dtype, count, reads_memory=True)
        if uniform is not None:
            pointer = b.apply("select", uniform, pointer, b.pure("zeros", [], buffer.dtype, is_pointer=True))
        if stride == 0:
            return b.load(pointer)
        if stride == 1:
            used = b.lanes_in.get(mask) if mask and buffer in self.context.fresh else None
            return (
                self._load_in_pieces(pointer, used) if isinstance(used, int) else b.load(pointer, count, mask)
            )
        if stride == -1:
            return self._reversed(b.load(b.address(pointer, 1 - count), count, mask and self._reversed(mask)))
        assert isinstance(stride, int)
        field = None if offset else self._load_field(buffer, substitute(index, self.binding) - rest, stride)
        return field or self._load_strided(pointer, stride)

    def _load_in_pieces(self, pointer: Register, used: int) -> Register:
        """The same pieces in which it was stored."""
        b, count, start = self.b, self.lanes.count, 0
        result = b.bits(0, pointer.dtype, count)
        for size in (1 << bit for bit in reversed(range(used.bit_length())) if used >> bit & 1):
            piece = b.load(b.address(pointer, start), size)
            spread = b.shuffle(piece, piece, [n % size for n in range(count)])
            result = b.shuffle(
                result, spread, [n + count * (start <= n < start + size) for n in range(count)]
            )
            start += size
        return result

    def _load_or_splat(self, pointer: Register, is_dense: Register) -> Register:
        b = self.b
        source = b.apply("select", is_dense, pointer, b.pure("zeros", [], pointer.dtype, is_pointer=True))
        return b.apply("select", is_dense, b.load(source, self.lanes.count, self.lanes.mask), b.load(pointer))

    def _reversed(self, x: Register) -> Register:
        return self.b.shuffle(x, x, range(x.lanes - 1, -1, -1))

    def _load_field(self, buffer: Buffer, first: Index, width: int) -> Register | None:
        """If the buffer holds whole records, all their fields come from the same loads."""
        b, count, field = self.b, self.lanes.count, first % width
        if not isinstance(field, int) or buffer.size % width != 0:
            return None
        places = (b.address(self.context.pointers[buffer], first - field + n * count) for n in range(width))
        return field_of(b, [b.load(place, count) for place in places], field)

    def _load_strided(self, pointer: Register, stride: int) -> Register:
        """The last vectors are moved back, to end at the last element."""
        b, count, vectors = self.b, self.lanes.count, []
        for start in range(0, stride * count, count):
            back = max(start - (count - 1) * (stride - 1), 0)
            x = b.load(b.address(pointer, start - back), count)
            vectors.append(b.shuffle(x, x, [(lane + back) % count for lane in range(count)]))
        return field_of(b, vectors, 0)

    def write(self, buffer: Buffer, index: Index, value: Register, offset: Register | None = None) -> None:
        b, count, mask = self.b, self.lanes.count, self.lanes.mask
        pointer, stride, rest = self._locate(buffer, index, offset)
        value = b.splat(value, count)
        if count == 1 or stride == 1:
            self.context.store(pointer, value, mask)
        elif stride == -1:
            b.store(b.address(pointer, 1 - count), self._reversed(value), mask and self._reversed(mask))
        else:
            b.effect("scatter", pointer, self._offsets(rest, offset), value, self._mask_or_all(mask))

    def store(self, stores: Sequence[Store]) -> None:
        """An output may lie over an input that is read at the same index, so those reads come first.

        Each value is then written as soon as it is known, which frees its register.
        """
        if len(stores) > 1:
            written = {store.index for store in stores}
            roots = [x for store in stores for x in (store.value, store.offset) if x is not None]
            nodes = walk(roots)
            self.values([x for x in nodes if isinstance(x.op, Access) and x.op.index in written])
            stores = _cheapest_first(stores, nodes)
        for store in stores:
            (value,) = self.values([store.value])
            offset = None if store.offset is None else self.values([store.offset])[0]
            self.write(store.buffer, store.index, value, offset)


def _cheapest_first(stores: Sequence[Store], nodes: Sequence[Expr]) -> list[Store]:
    """Each store is the one that needs the fewest nodes beyond those of the stores before it."""
    needs: dict[Expr, int] = {}  # As sets of bits.
    for number, node in enumerate(nodes):
        needs[node] = reduce(or_, map(needs.__getitem__, node.operands), 1 << number)
    left, ordered, known = list(stores), [], 0
    while left:
        costs = [(needs[store.value] & ~known).bit_count() for store in left]
        ordered.append(left.pop(costs.index(min(costs))))
        known |= needs[ordered[-1].value]
    return ordered


def _fits_32_bits(index: Index) -> bool:
    low, high = bounds(index)
    if low < -(1 << 30) or high >= 1 << 30:
        return False
    atoms = () if isinstance(index, int) else (atom for product, _ in index.terms for atom in product)
    return all(_fits_32_bits(x.left) and _fits_32_bits(x.right) for x in atoms if isinstance(x, Binary))
