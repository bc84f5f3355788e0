"""Evaluates a kernel's expressions for one thread, at a few neighbouring points: its lanes.

Arithmetic is scalar. Lanes exist so that a load or store that is provably aligned can be one vector.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from tensorkiln.base.dtypes import DType
from tensorkiln.base.targets import GpuTarget
from tensorkiln.ir.externs import Callee
from tensorkiln.ir.gpu_builder import VECTOR_BYTES, GpuBuilder
from tensorkiln.ir.index import Index, Var, leaves, stride_of, substitute
from tensorkiln.ir.kernel import Stage, Store
from tensorkiln.ir.loops import Register
from tensorkiln.ir.loops_builder import State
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
from tensorkiln.schedule.gpu import tuning

Binding: TypeAlias = Mapping[Var, Index]  # The kernel's variables in terms of the thread's own.
Lanes: TypeAlias = Sequence[Register]  # One value, lane by lane.


def lane_of(lanes: int) -> Var:
    return Var("lane", lanes)


def in_memory(dtype: DType) -> DType:
    return DType.U8 if dtype is DType.BOOL else dtype


@dataclass
class Context:
    """What every part of one kernel's schedule shares."""

    b: GpuBuilder
    target: GpuTarget
    pointers: dict[Buffer, Register]
    chooser: Chooser
    # For buffers that are not parameters: where in device memory their addresses lie.
    listed: dict[Buffer, tuple[Register, int]] = field(default_factory=dict)

    @property
    def warp_size(self) -> int:
        return self.target.warp_size

    @property
    def multiprocessors(self) -> int:
        return 1 if self.b.is_resident else tuning.MULTIPROCESSORS

    @property
    def busy_threads(self) -> int:
        """So many keep the memory system busy."""
        return self.b.threads if self.b.is_resident else tuning.BUSY_THREADS

    def pointer(self, buffer: Buffer) -> Register:
        if buffer not in self.listed:
            return self.pointers[buffer]
        address = self.b.load(self.b.address(*self.listed[buffer]))
        return self.b.pure("pointer", [address], in_memory(buffer.dtype), is_pointer=True)

    def workspace(self, dtype: DType, size: Index) -> Buffer:
        """Device memory that lasts from one launch to the next."""
        return self._name(dtype, size, self.b.allocate(in_memory(dtype), size, shared=True))

    def shared(self, dtype: DType, size: int) -> Buffer:
        return self._name(dtype, size, self.b.shared(in_memory(dtype), size))

    def _name(self, dtype: DType, size: Index, pointer: Register) -> Buffer:
        buffer = Buffer(f"scratch{len(self.pointers)}", dtype, size)
        self.pointers[buffer] = pointer
        return buffer


def access_width(index: Index, offset: Expr | None, dtype: DType, lanes: int) -> int:
    """How many lanes one instruction can move, given an index in terms of the lane."""
    lane, width = lane_of(lanes), min(lanes, VECTOR_BYTES // dtype.itemsize)
    if lanes == 1 or stride_of(index, lane) != 1:
        return 1
    return math.gcd(width, _factor(index - lane.value), 0 if offset is None else _offset_factor(offset))


def _factor(index: Index) -> int:
    """A number that divides the index wherever it is evaluated."""
    return index if isinstance(index, int) else math.gcd(index.constant, *(scale for _, scale in index.terms))


def _offset_factor(offset: Expr) -> int:
    if isinstance(offset.op, (Constant, Position)):
        return offset.op.bits if isinstance(offset.op, Constant) else _factor(offset.op.index)
    if offset.op not in ("mul", "add"):
        return 1
    return (
        math.prod(map(_offset_factor, offset.operands))
        if offset.op == "mul"
        else math.gcd(*map(_offset_factor, offset.operands))
    )


class Place(NamedTuple):
    """Where `width` lanes lie together."""

    pointer: Register
    width: int


class Points:
    def __init__(
        self, context: Context, binding: Binding, lanes: int = 1, arguments: Sequence[Lanes] = ()
    ) -> None:
        self.context = context
        self.b = context.b
        self.binding = binding
        self.lanes = lanes
        self.arguments = arguments
        self._lane = lane_of(lanes)
        self._values: dict[Expr, Lanes] = {}

    def with_arguments(self, arguments: Sequence[Lanes]) -> Points:
        return Points(self.context, self.binding, self.lanes, arguments)

    def values(self, roots: Sequence[Expr]) -> list[Lanes]:
        for node in walk(roots):
            if node not in self._values:
                self._values[node] = self._evaluate(node)
        return [self._values[root] for root in roots]

    def scalars(self, roots: Sequence[Expr]) -> list[Register]:
        """For values that are the same in every lane."""
        return [lanes[0] for lanes in self.values(roots)]

    def _in_lanes(self, index: Index) -> list[Index]:
        return [substitute(index, {self._lane: lane}) for lane in range(self.lanes)]

    def condition(self, condition: Index) -> Index:
        """An equal condition, without the lane if it cannot change between lanes."""
        condition = substitute(condition, self.binding)
        if self._lane not in leaves(condition):
            return condition
        coarse = condition // self.lanes
        return condition if self._lane in leaves(coarse) else coarse

    def _evaluate(self, node: Expr) -> Lanes:
        b = self.b
        operands = zip(*(self._values[operand] for operand in node.operands), strict=True)
        if is_opcode(op := node.op):
            return [b.apply(op, *each, dtype=node.dtype) for each in operands]
        match op:
            case Access(buffer, index, guards):
                return self.load(buffer, index, node.operands[0] if node.operands else None, guards)
            case Constant(bits):
                return [b.bits(bits, node.dtype)] * self.lanes
            case Argument(number):
                return self.arguments[number]
            case Position(index):
                indices = self._in_lanes(substitute(index, self.binding))
                return [b.apply("convert", b.index(x), dtype=node.dtype) for x in indices]
            case Holds(index):
                return [b.holds(condition) for condition in self._in_lanes(self.condition(index))]
            case Callee():
                return [b.call(op, each) for each in operands]
        refuse_math_op(op)

    def places(
        self, buffer: Buffer, index: Index, offset: Expr | None, *, may_join: bool = True
    ) -> list[Place]:
        b, index = self.b, substitute(index, self.binding)
        offsets = [] if offset is None else self.values([offset])[0]
        may_join = may_join and len(set(offsets)) <= 1
        width = access_width(index, offset, buffer.dtype, self.lanes) if may_join else 1
        places = []
        for lane in range(0, self.lanes, width):
            pointer = self.context.pointer(buffer)
            pointer = b.offset(pointer, offsets[lane]) if offsets else pointer
            places.append(Place(b.address(pointer, substitute(index, {self._lane: lane})), width))
        return places

    def load(
        self, buffer: Buffer, index: Index, offset: Expr | None = None, guards: Sequence[Index] = ()
    ) -> Lanes:
        b, conditions = self.b, [self.condition(guard) for guard in guards]
        is_uniform = all(self._lane not in leaves(condition) for condition in conditions)
        places = self.places(buffer, index, offset, may_join=is_uniform)
        zeros = [b.bits(0, in_memory(buffer.dtype))]

        def read(places: Sequence[Place], guards: Sequence[Index], lanes: int) -> State:
            return b.when_all(
                guards, zeros * lanes, lambda: [x for place in places for x in b.scalars(b.load(*place))]
            )

        if is_uniform:
            values = read(places, conditions, self.lanes)
        else:
            each = zip(places, *map(self._in_lanes, conditions), strict=True)
            values = [read([place], own, 1)[0] for place, *own in each]
        return [b.apply("convert", value, dtype=buffer.dtype) for value in values]

    def write(self, buffer: Buffer, index: Index, values: Lanes, offset: Expr | None = None) -> None:
        b = self.b
        values = [b.apply("convert", value, dtype=in_memory(buffer.dtype)) for value in values]
        for number, (pointer, width) in enumerate(self.places(buffer, index, offset)):
            b.store(pointer, b.vector(values[number * width : (number + 1) * width]))

    def prepare(self, stores: Sequence[Store]) -> None:
        """Reads all that the stores need."""
        self.values([x for store in stores for x in (store.value, store.offset) if x is not None])

    def store(self, stores: Sequence[Store]) -> None:
        """Everything is read before anything is written, so an output may lie over an input."""
        self.prepare(stores)
        for store in stores:
            self.write(store.buffer, store.index, self._values[store.value], store.offset)


def combine(context: Context, stage: Stage, so_far: State, following: State) -> State:
    """The stage's combiner, on one register for each result."""
    return Points(context, {}, 1, [[x] for x in (*so_far, *following)]).scalars(stage.combiner)


def in_runs(values: State, length: int) -> list[State]:
    return [values[start : start + length] for start in range(0, len(values), length)]


def transposed(values: Sequence[Sequence[Register]]) -> list[State]:
    """The lanes of each value as the values of each lane, or the reverse."""
    return list(zip(*values, strict=True))
