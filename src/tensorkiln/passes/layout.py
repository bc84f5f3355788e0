"""Moves broadcasts and transposes after the work on them.

Less is then computed, and the transposes around channels-last convolutions meet and cancel.
"""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.ir import graph as g
from tensorkiln.ir.graph import Node, Region, Type, Value
from tensorkiln.ir.graph_builder import GraphBuilder
from tensorkiln.ir.index import Shape, bounds, product
from tensorkiln.passes.constants import static
from tensorkiln.passes.matrix_products import inverse
from tensorkiln.passes.rewriting import Rewriter

_COORDINATES = 8
_LEAST_POINTS = 32


def sink_through_elementwise(
    b: GraphBuilder, op: g.Elementwise, operands: Sequence[Value], type: Type
) -> Value | None:
    others = [x for x in operands if not isinstance(x.op, g.Broadcast)]
    if not others:
        axes = sorted({axis for x in operands if isinstance(x.op, g.Broadcast) for axis in x.op.axes})
        if len(axes) == len(type.shape):
            return None
        shape = tuple(type.shape[axis] for axis in axes)
        narrow = [
            b.broadcast(x.operands[0], shape, [axes.index(axis) for axis in x.op.axes])
            for x in operands
            if isinstance(x.op, g.Broadcast)
        ]
        return b.broadcast(b.emit(op, narrow, [Type(type.dtype, shape)])[0], type.shape, axes)
    transpose = others[0].op
    if not isinstance(transpose, g.Transpose) or any(x.op != transpose for x in others):
        return None
    before = [b.transpose(x, inverse(transpose.order)) for x in operands]
    return b.transpose(b.emit(op, before, [Type(type.dtype, before[0].shape)])[0], transpose.order)


def reshaped_first(
    b: GraphBuilder, x: Value, order: Sequence[int], shape: Shape
) -> tuple[Value, tuple[int, ...]] | None:
    """A reshape of `x` and an order that transposes it to `shape`, as a reshape after `order` would.

    None if that reshape joins axes that lie apart in `x`.
    """
    if static((*x.shape, *shape)) is None:
        return None
    wide = [axis for axis, size in enumerate(x.shape) if size != 1]
    runs: list[list[int]] = []  # Of axes that are neighbours before and after.
    for number in (wide.index(axis) for axis in order if axis in wide):
        runs.append([*runs.pop(), number] if runs and runs[-1][-1] == number - 1 else [number])
    places = [axis for axis, size in enumerate(shape) if size != 1]
    left, parts = iter(places), dict[int, list[int]]()
    for run in runs:
        own, size = parts.setdefault(run[0], []), bounds(product(x.shape[wide[n]] for n in run))[0]
        while (taken := bounds(product(shape[axis] for axis in own))[0]) < size:
            own.append(next(left))
        if taken != size:
            return None
    axes = list(range(len(shape)))  # Those of size 1 stay where they are.
    for place, axis in zip(places, (axis for _, own in sorted(parts.items()) for axis in own), strict=True):
        axes[place] = axis
    return b.reshape(x, [shape[axis] for axis in axes]), tuple(inverse(axes))


def sink_through_reshape(b: GraphBuilder, x: Value, shape: Shape) -> Value | None:
    """Only one that moves the channels, as around a normalisation between convolutions."""
    if not isinstance(x.op, g.Transpose) or min(x.rank, len(shape)) < 3 or x.op.order[-1] == x.rank - 1:
        return None
    found = reshaped_first(b, x.operands[0], x.op.order, shape)
    return found and b.transpose(*found)


def _untransposed(b: GraphBuilder, x: Value) -> tuple[Value, tuple[int, ...]] | None:
    """A value and an order that transposes it to `x`, looking through the windows of pooling."""
    op = x.op
    if isinstance(op, g.Transpose):
        return x.operands[0], op.order
    if isinstance(op, g.Reshape) and (found := _untransposed(b, x.operands[0])):
        return reshaped_first(b, *found, x.shape)
    if not isinstance(op, g.Windows) or not isinstance(inner := x.operands[0].op, g.Transpose):
        return None
    back, order = inverse(inner.order), (*inner.order, *(axis + len(inner.order) for axis in inner.order))
    moved = g.Windows(tuple(op.steps[axis] for axis in back), tuple(op.dilations[axis] for axis in back))
    shape = tuple(x.shape[axis] for axis in inverse(order))
    return b.emit(moved, x.operands[0].operands, [Type(x.dtype, shape)])[0], order


def sink_through_reduce(
    b: GraphBuilder, op: g.Reduce, operands: Sequence[Value], region: Region
) -> Value | None:
    if len(operands) > 2 or not op.commutative or (found := _untransposed(b, operands[0])) is None:
        return None
    source, order = found
    axes = tuple(sorted(order[axis] for axis in op.axes))
    kept = [axis for axis in range(source.rank) if axis not in axes]
    type = Type(source.dtype, tuple(source.shape[axis] for axis in kept))
    (reduced,) = b.emit(g.Reduce(axes, commutative=True), [source, operands[1]], [type], [region])
    return b.transpose(reduced, [kept.index(axis) for axis in order if axis in kept])


def orient_product(rewriter: Rewriter, node: Node, operands: list[Value]) -> list[Value] | None:
    """A product that is only ever transposed makes the wanted axis its contiguous one."""
    if not isinstance(node.op, g.Transpose) or rewriter.uses[node.operands[0]] > 1:
        return None
    (result,), dot, last = operands, operands[0].op, node.op.order[-1]
    if (
        not isinstance(dot, g.Dot)
        or last == result.rank - 1
        or (last in dot.left_labels) == (last in dot.right_labels)
    ):
        return None
    if result.shape[last] == 1 or any(map(_has_windows, result.operands)):
        return None
    place = inverse([*(axis for axis in range(result.rank) if axis != last), last])
    left, right = (
        [place[x] if x < result.rank else x for x in labels] for labels in (dot.left_labels, dot.right_labels)
    )
    x, y, *terms = result.operands
    turned = rewriter.b.dot(x, y, left, right, result.rank, terms, allows_tf32=dot.allows_tf32)
    return [rewriter.b.transpose(turned, [place[axis] for axis in node.op.order])]


def split_coordinates(rewriter: Rewriter, node: Node, operands: list[Value]) -> list[Value] | None:
    """Work on all pairs of points reads one side again and again, so its coordinates are put apart first."""
    b, (rank, shape) = rewriter.b, (node.results[0].rank, static(node.results[0].shape))
    if (
        not isinstance(node.op, g.Elementwise)
        or rank < 3
        or shape is None
        or not 1 < shape[-1] <= _COORDINATES
    ):
        return None
    axes = [x.op.axes if isinstance(x.op, g.Broadcast) else () for x in operands]
    if len(axes) != 2 or sorted(x[-2:] for x in axes) != [(rank - 3, rank - 1), (rank - 2, rank - 1)]:
        return None
    side = int(rank - 2 in axes[1])
    if min(shape[-3:-1]) < _LEAST_POINTS or rank - 3 in axes[side]:
        return None
    points = operands[side].operands[0]
    order = [*range(points.rank - 2), points.rank - 1, points.rank - 2]
    operands[side] = b.broadcast(b.transpose(b.stored(b.transpose(points, order)), order), shape, axes[side])
    return list(b.emit(node.op, operands, [node.results[0].type]))


def _has_windows(x: Value) -> bool:
    while isinstance(x.op, g.Reshape | g.Transpose | g.Slice) or x.op == g.Elementwise("convert"):
        x = x.operands[0]
    return isinstance(x.op, g.Windows)
