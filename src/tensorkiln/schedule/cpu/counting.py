"""Positions and counters in memory: the steps of a counting sort."""

from __future__ import annotations

from tensorkiln.base.dtypes import DType
from tensorkiln.ir.index import Index, bounds, ceil_divide
from tensorkiln.ir.loops import Register
from tensorkiln.ir.loops_builder import LoopsBuilder, State
from tensorkiln.schedule.cpu.combining import running_totals

# Arrays are read and written in whole vectors of at most so many lanes, so they need as much room after them.
PADDING = 32


def position_type(length: Index) -> DType:
    return DType.U32 if bounds(length)[1] < 1 << 31 else DType.U64


def as_index(b: LoopsBuilder, value: Register, extent: Index) -> Index:
    return b.variable(b.apply("convert", value, dtype=DType.I64), extent)


def index_at(b: LoopsBuilder, pointer: Register, number: Index, extent: Index) -> Index:
    return as_index(b, b.load(b.address(pointer, number)), extent)


def put_index(b: LoopsBuilder, pointer: Register, number: Index, value: Index) -> None:
    b.store(b.address(pointer, number), b.apply("convert", b.index(value), dtype=pointer.dtype))


def advance(b: LoopsBuilder, counters: Register, number: Index, extent: Index) -> Index:
    """Adds one to a counter, and returns what it was."""
    with b.fence():
        old = b.load(pointer := b.address(counters, number))
    b.store(pointer, b.apply("add", old, b.constant(1, old.dtype)))
    return as_index(b, old, extent)


def clear(b: LoopsBuilder, counters: Register, count: Index, lanes: int) -> None:
    zeros = b.constant(0, counters.dtype, lanes)
    b.loop(ceil_divide(count, lanes), lambda n: b.store(b.address(counters, n * lanes), zeros))


def add_up(b: LoopsBuilder, counters: Register, count: Index, lanes: int) -> None:
    """Replaces each counter with the sum of those before it."""
    zeros = b.constant(0, counters.dtype, lanes)

    def step(number: Index, state: State) -> State:
        own = b.load(pointer := b.address(counters, number * lanes), lanes)
        (sums,) = running_totals(b, [own], [zeros], lambda x, y: [b.apply("add", *x, *y)])
        b.store(pointer, b.apply("add", state[0], b.apply("sub", sums, own)))
        return [b.apply("add", state[0], b.shuffle(sums, sums, [lanes - 1] * lanes))]

    with b.fence():
        b.fold(ceil_divide(count, lanes), [zeros], step)
