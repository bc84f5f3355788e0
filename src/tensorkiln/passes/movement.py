"""Merges and removes movement ops, and turns indexing at constant places into movement."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.ir import graph as g
from tensorkiln.ir.graph import Value
from tensorkiln.ir.graph_builder import GraphBuilder
from tensorkiln.ir.index import Index, Shape, is_at_most
from tensorkiln.passes.constants import number_of, splat_of, static
from tensorkiln.passes.matrix_products import inverse


def simplify_movement(b: GraphBuilder, op: g.Op, operands: Sequence[Value], shape: Shape) -> Value | None:
    x = operands[0]
    is_view = isinstance(op, g.Reshape | g.Transpose | g.Slice | g.Windows | g.Gather)
    if is_view and (scalar := splat_of(x)) is not None and (x.rank or number_of(x) is not None):
        return b.broadcast(scalar, shape, ())
    match op, x.op:
        case g.Reshape(), g.Reshape():
            return b.reshape(x.operands[0], shape)
        case g.Transpose(order), g.Transpose(inner):
            return b.transpose(x.operands[0], [inner[axis] for axis in order])
        case g.Transpose(order), g.Broadcast(axes):
            return b.broadcast(x.operands[0], shape, [order.index(axis) for axis in axes])
        case g.Transpose(order), _:
            moved = [axis for axis in order if x.shape[axis] != 1]
            # Convolutions keep theirs, to cancel against the next one's whatever the sizes.
            return b.reshape(x, shape) if moved == sorted(moved) and x.rank < 3 else None
        case g.Broadcast(axes), g.Broadcast(inner):
            return b.broadcast(x.operands[0], shape, [axes[axis] for axis in inner])
        case g.Slice(starts, steps), g.Slice(inner_starts, inner_steps):
            begins = tuple(
                a + at * step for a, at, step in zip(inner_starts, starts, inner_steps, strict=True)
            )
            both = g.Slice(begins, tuple(a * c for a, c in zip(steps, inner_steps, strict=True)))
            return b.emit(both, x.operands, [g.Type(x.dtype, shape)])[0]
        case g.Slice(starts, steps), g.Concatenate(axis) if all(step == 1 for step in steps):
            return _slice_of_part(b, x.operands, axis, starts, shape)
        case g.Slice(starts, steps), g.Sort(axis, None) if not any(starts) and set(steps) == {1}:
            return _first_sorted(b, x, axis, shape)
        case g.Concatenate(axis), g.Slice():
            return _rejoined(b, operands, axis, shape)
        case g.Pad(), _ if x.size == 0 or splat_of(x) is operands[1]:
            return b.broadcast(operands[1], shape, ())
        case g.Pad(lows, steps), g.Transpose(order):  # So that it may meet the next one.
            back = inverse(order)
            moved_pad = g.Pad(tuple(lows[n] for n in back), tuple(steps[n] for n in back))
            type = g.Type(x.dtype, tuple(shape[n] for n in back))
            return b.transpose(b.emit(moved_pad, [x.operands[0], operands[1]], [type])[0], order)
        case g.Gather(axes), _ if operands[1].size == 1:
            window = shape[len(shape) - x.rank :]
            if (places := _clamped(x, window, axes, operands[1:])) is not None:
                return b.reshape(window_of(b, x, places, window), shape)
        case g.Update(), _:
            if (places := _clamped(x, operands[1].shape, range(x.rank), operands[2:])) is not None:
                return _joined(b, x, operands[1], places)
    return None


def window_of(b: GraphBuilder, x: Value, starts: Sequence[Index], shape: Shape) -> Value:
    return b.slice(x, starts, [start + size for start, size in zip(starts, shape, strict=True)])


def _rejoined(b: GraphBuilder, parts: Sequence[Value], axis: int, shape: Shape) -> Value | None:
    """Consecutive slices of one tensor, as one."""
    whole, first = parts[0].operands[0], parts[0].op
    assert isinstance(first, g.Slice)
    starts = list(first.starts)
    for part in parts:
        if part.op != g.Slice(tuple(starts), (1,) * len(shape)) or part.operands[0] is not whole:
            return None
        starts[axis] += part.shape[axis]
    return window_of(b, whole, first.starts, shape)


def _first_sorted(b: GraphBuilder, x: Value, axis: int, shape: Shape) -> Value | None:
    """The top k. Equal slices of the sort's other results come to share the shortened sort."""
    kept, node = shape[axis], x.node
    if node is None or not isinstance(kept, int) or shape != (*x.shape[:axis], kept, *x.shape[axis + 1 :]):
        return None
    if isinstance(x.shape[axis], int) and not is_at_most(4 * kept, x.shape[axis]):
        return None
    types = [g.Type(result.dtype, shape) for result in node.results]
    return b.emit(g.Sort(axis, kept), node.operands, types, node.regions)[node.results.index(x)]


def _slice_of_part(
    b: GraphBuilder, parts: Sequence[Value], axis: int, starts: Shape, shape: Shape
) -> Value | None:
    start = starts[axis]
    for part in parts:
        if is_at_most(0, start) and is_at_most(start + shape[axis], part.shape[axis]):
            return window_of(b, part, (*starts[:axis], start, *starts[axis + 1 :]), shape)
        start = start - part.shape[axis]
    return None


def _clamped(x: Value, window: Shape, axes: Sequence[int], starts: Sequence[Value]) -> list[int] | None:
    """The window's place along every axis, if it is known."""
    rooms = static([whole - part for whole, part in zip(x.shape, window, strict=True)])
    if rooms is None:
        return None
    places = [0] * x.rank
    for axis, start in zip(axes, starts, strict=True):
        if (number := number_of(start) if rooms[axis] else 0) is None:
            return None
        places[axis] = min(max(int(number), 0), rooms[axis])
    return places


def _joined(b: GraphBuilder, x: Value, window: Value, places: Sequence[int]) -> Value | None:
    """Writing most of a tensor in place saves little, and a concatenation fuses with what computes it."""
    if not is_at_most(x.size, 2 * window.size):
        return None
    for axis in reversed(range(x.rank)):
        starts = [*places[:axis], *[0] * (x.rank - axis)]
        before = window_of(b, x, starts, (*window.shape[:axis], places[axis], *x.shape[axis + 1 :]))
        end = places[axis] + window.shape[axis]
        rest = (*window.shape[:axis], x.shape[axis] - end, *x.shape[axis + 1 :])
        after = window_of(b, x, [*starts[:axis], end, *starts[axis + 1 :]], rest)
        window = b.concatenate([before, window, after], axis)
    return window
