"""Sorts a line by an unsigned key. Only keys and positions move; the elements are fetched at the end.

When just the first few are wanted, a threshold first discards nearly all the others.
"""

from __future__ import annotations

from functools import partial

from tensorkiln.base.dtypes import DType
from tensorkiln.ir.index import Index, bounds, ceil_divide, minimum
from tensorkiln.ir.kernel import Stage, Store
from tensorkiln.ir.loops import Register
from tensorkiln.ir.loops_builder import LoopsBuilder, State
from tensorkiln.ir.scalar import Buffer, Expr
from tensorkiln.schedule.cpu.counting import PADDING, as_index, index_at, position_type, put_index
from tensorkiln.schedule.cpu.key_orders import Room, across_lanes, order_of
from tensorkiln.schedule.cpu.maps import emit_map
from tensorkiln.schedule.cpu.nests import Span, whole
from tensorkiln.schedule.cpu.point import Binding, Context, Point
from tensorkiln.schedule.powers import power_of_two_above


def private_room(b: LoopsBuilder, length: Index) -> Room:
    return partial(b.allocate, count=length + PADDING)


def write_keys(context: Context, key: Expr, line: Span, at: Binding, keys: Register) -> None:
    buffer = Buffer(f"keys{len(context.pointers)}", key.dtype, line.var.extent)
    context.pointers[buffer] = keys
    emit_map(context, [line], [Store(buffer, line.var.value - line.start, key)], at)


def key_sort_line(context: Context, stage: Stage, key: Expr, at: Binding, most: Index) -> None:
    """`most` is at least the line's length."""
    b, (line,), room = context.b, whole(stage.inner), private_room(context.b, most)
    length, keys, places = line.length, room(key.dtype), None
    write_keys(context, key, line, at, keys)
    count, groups = length, max(power_of_two_above(2 * (stage.kept or 1)), 16)
    if stage.kept is not None and 2 * groups <= bounds(length)[0]:
        threshold = _threshold(context, keys, length, groups, stage.kept)
        count, keys, places = _candidates(b, keys, length, threshold, room)
    store_in_order(context, stage, line, at, order_of(context, keys, count, room), places)


def store_in_order(
    context: Context, stage: Stage, line: Span, at: Binding, order: Register, places: Register | None = None
) -> None:
    """`order` holds positions in the line; or in `places`, which then holds those."""
    b, (axis, start, length) = context.b, line

    def fetch(number: Index) -> None:
        position = index_at(b, order, number, length)
        position = position if places is None else index_at(b, places, position, length)
        elements = Point(context, {**at, axis: start + position}).values(stage.inputs)
        Point(context, {**at, axis: start + number}, arguments=elements).store(stage.stores)

    with b.fence():
        b.loop(length if stage.kept is None else stage.kept, fetch)


def _threshold(context: Context, keys: Register, length: Index, groups: int, kept: int) -> Register:
    """A key that at least `kept` keys do not exceed: that many groups have their least key within it."""
    b, lanes = context.b, min(groups, 4 * context.lanes_of(keys.dtype))
    room = private_room(b, groups)
    least = room(keys.dtype)

    def some_groups(number: Index) -> None:
        def step(member: Index, state: State) -> State:
            return [b.apply("min", *state, b.load(b.address(keys, member * groups + number * lanes), lanes))]

        (found,) = b.fold(length // groups, [b.constant(-1, keys.dtype, lanes)], step)
        b.store(b.address(least, number * lanes), found)

    with b.fence():
        b.loop(groups // lanes, some_groups)
    order = order_of(context, least, groups, room)
    with b.fence():
        return b.load(b.address(least, index_at(b, order, kept - 1, groups)))


def _candidates(
    b: LoopsBuilder, keys: Register, length: Index, threshold: Register, room: Room
) -> tuple[Index, Register, Register]:
    """How many keys are within the threshold, those keys in order, and their positions."""
    chosen, places = room(keys.dtype), room(position_type(length))

    def block(number: Index, state: State) -> State:
        """A word has a bit for each key, the first highest, so that only candidates are visited."""
        first, none = number * PADDING, b.constant(0, DType.U32)
        is_within = b.apply("le", b.load(b.address(keys, first), PADDING), threshold)
        bits = b.lanes([1 << 31 - lane for lane in range(PADDING)], DType.U32)
        if inside := b.first_lanes(minimum(length - first, PADDING), PADDING):
            is_within = b.apply("and", is_within, inside)
        word = across_lanes(b, "or", b.apply("select", is_within, bits, none))
        so_far, found = b.variable(state[0], length + 1), as_index(b, b.apply("popcount", word), PADDING + 1)

        def take(n: Index, left: State) -> State:
            lane = b.apply("leading_zeros", left[0])
            position = first + as_index(b, lane, PADDING)
            b.store(b.address(chosen, so_far + n), b.load(b.address(keys, position)))
            put_index(b, places, so_far + n, position)
            return [
                b.apply(
                    "and", left[0], b.apply("shift_right_logical", b.constant(2**31 - 1, DType.U32), lane)
                )
            ]

        b.fold(found, [word], take)
        return [b.index(so_far + found)]

    with b.fence():
        (count,) = b.fold(ceil_divide(length, PADDING), [b.index(0)], block)
    return b.variable(count, length + 1), chosen, places
