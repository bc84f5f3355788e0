"""Finds the stable order of unsigned keys: of a few by counting ranks in vectors, of more by radix."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from tensorkiln.base.dtypes import DType
from tensorkiln.ir.index import Index, bounds, ceil_divide, maximum, minimum
from tensorkiln.ir.loops import Register
from tensorkiln.ir.loops_builder import LoopsBuilder, State
from tensorkiln.ir.opcodes import Combiner
from tensorkiln.schedule.cpu.counting import (
    PADDING,
    add_up,
    advance,
    as_index,
    clear,
    index_at,
    position_type,
    put_index,
)
from tensorkiln.schedule.cpu.point import Context
from tensorkiln.schedule.cpu.tasks import Each

Room: TypeAlias = Callable[[DType], Register]  # New memory, with an element for each key, and padding.

# Counting ranks is quadratic; it loses to the radix sort beyond this many vectors.
_RANKED_VECTORS = 16
# The counters of a wider digit, and the lines that it is writing, would not stay in L1.
_WIDEST_DIGIT = 12


def across_lanes(b: LoopsBuilder, op: Combiner, x: Register) -> Register:
    while half := x.lanes // 2:
        x = b.apply(op, *(b.shuffle(x, x, range(at, at + half)) for at in (0, half)))
    return x


def bit_length(b: LoopsBuilder, x: Register | Index) -> Index:
    if isinstance(x, int):
        return x.bit_length()
    x = x if isinstance(x, Register) else b.index(x)
    return x.dtype.bits - as_index(b, b.apply("leading_zeros", x), x.dtype.bits + 1)


def power_of_two(b: LoopsBuilder, exponent: Index) -> Index:
    if isinstance(exponent, int):
        return 1 << exponent
    below = b.apply("not", b.apply("shift_left", b.index(-1), b.index(exponent)))
    return b.variable(below, 1 << bounds(exponent)[1]) + 1


def order_of(context: Context, keys: Register, count: Index, room: Room) -> Register:
    """The positions of the keys, by key."""
    b, few = context.b, _RANKED_VECTORS * context.lanes_of(keys.dtype)
    if bounds(count)[0] > few:
        return order_by_radix(context, keys, count, room)
    most = min(bounds(count)[1], few)
    order = b.allocate(position_type(count), most)
    spare = partial(b.allocate, count=most + PADDING)
    b.when(few - count, (), lambda: order_by_rank(context, keys, minimum(count, few), order, spare, b.loop))
    return b.when(count - few - 1, [order], lambda: [order_by_radix(context, keys, count, room)])[0]


def order_by_rank(
    context: Context, keys: Register, count: Index, order: Register, room: Room, each: Each
) -> None:
    b, lanes = context.b, context.lanes_of(keys.dtype)
    lanes *= 2 if bounds(count)[0] > lanes else 1
    ranks, ties = room(keys.dtype), room(keys.dtype)
    zeros, one = b.constant(0, keys.dtype, lanes), b.constant(1, keys.dtype)

    def rank(number: Index) -> None:
        mine = b.load(b.address(keys, number * lanes), lanes)

        def step(other: Index, state: State) -> State:
            is_before = b.apply("lt", b.load(b.address(keys, other)), mine)
            return [b.apply("select", is_before, b.apply("add", state[0], one), state[0])]

        b.store(b.address(ranks, number * lanes), b.fold(count, [zeros], step)[0])
        b.store(b.address(ties, number * lanes), zeros)

    def place(number: Index) -> None:
        """Equal keys have one rank, and take the places from there on in turn."""
        first = index_at(b, ranks, number, count)
        put_index(b, order, first + advance(b, ties, first, count), number)

    with b.fence():
        each(ceil_divide(count, lanes), rank)
    with b.fence():
        b.loop(count, place)


def order_by_radix(context: Context, keys: Register, count: Index, room: Room) -> Register:
    """Only positions move, by the digits of each key's distance from the least."""
    b, dtype, lanes = context.b, keys.dtype, context.lanes_of(keys.dtype)
    vectors, order = ceil_divide(count, lanes), room(position_type(count))

    def survey(number: Index, state: State) -> State:
        start = b.apply("convert", b.index(number * lanes), dtype=order.dtype)
        b.store(b.address(order, number * lanes), b.apply("add", start, b.lanes(range(lanes), order.dtype)))
        # What lies past the last key could only add passes.
        some = b.load(b.address(keys, minimum(number * lanes, maximum(count - lanes, 0))), lanes)
        return b.apply("min", state[0], some), b.apply("max", state[1], some)

    with b.fence():
        lows, highs = b.fold(vectors, [b.constant(x, dtype, lanes) for x in (-1, 0)], survey)
    least = across_lanes(b, "min", lows)
    bits = bit_length(b, b.apply("sub", across_lanes(b, "max", highs), least))
    widest = minimum(bit_length(b, count) + 1, _WIDEST_DIGIT)
    passes = b.variable(b.index((bits + widest - 1) // widest), dtype.bits + 1)
    width = b.variable(b.index((bits + maximum(passes - 1, 0)) // maximum(passes, 1)), _WIDEST_DIGIT + 1)
    values, starts, digits = (
        power_of_two(b, width),
        b.allocate(order.dtype, 1 << _WIDEST_DIGIT),
        room(DType.U16),
    )

    def one_pass(number: Index, state: State) -> State:
        shift, mask = (b.apply("convert", b.index(x), dtype=dtype) for x in (number * width, values - 1))

        def extract(n: Index) -> None:
            distances = b.apply("sub", b.load(b.address(keys, n * lanes), lanes), least)
            some = b.apply("and", b.apply("shift_right_logical", distances, shift), mask)
            b.store(b.address(digits, n * lanes), b.apply("convert", some, dtype=digits.dtype))

        def take(position: Index) -> Index:
            return advance(b, starts, index_at(b, digits, position, values), count)

        def move(n: Index) -> None:
            position = b.load(b.address(state[0], n))
            b.store(b.address(state[1], take(as_index(b, position, count))), position)

        clear(b, starts, values, lanes)
        with b.fence():
            b.loop(vectors, extract)
        with b.fence():
            b.loop(count, take)
        add_up(b, starts, values, context.lanes_of(order.dtype))
        with b.fence():
            b.loop(count, move)
        return state[::-1]

    return b.fold(passes, [order, room(order.dtype)], one_pass)[0]
