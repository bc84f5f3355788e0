"""Shapes, and ops that rearrange elements."""

from __future__ import annotations

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.onnx.table import Op, require, rule, within
from tensorkiln.frontend.ops import movement
from tensorkiln.frontend.ops.indexing import checked
from tensorkiln.frontend.ops.loops import read_at
from tensorkiln.frontend.ops.tensor import Tensor, common_shape, concatenate, full
from tensorkiln.frontend.shapes.size_arithmetic import operands_of
from tensorkiln.ir import graph as g
from tensorkiln.ir.graph import Value
from tensorkiln.ir.index import Index, ceil_divide, maximum, minimum, product


@rule("Shape")
def _shape(op: Op, x: Tensor) -> Tensor:
    return op.vector(x.shape[op.get("start") : op.get("end")])


@rule("Size")
def _size(op: Op, x: Tensor) -> Tensor:
    return op.scalar(x.value.size)


@rule("Reshape", needs=[1])
def _reshape(op: Op, x: Tensor, shape: Tensor) -> Tensor:
    sizes = op.sizes(shape)
    require(sizes.count(-1) < 2, "only one size may be -1")
    kept = [axis for axis, size in enumerate(sizes) if size == 0 and not op.get("allowzero")]
    return movement.reshape(x, [x.shape[axis] if axis in kept else size for axis, size in enumerate(sizes)])


@rule("Flatten")
def _flatten(op: Op, x: Tensor) -> Tensor:
    axis = x.rank if op["axis"] == x.rank else op.axis(x.rank)
    return x.reshape((product(x.shape[:axis]), product(x.shape[axis:])))


@rule("Squeeze", needs=[1])
def _squeeze(op: Op, x: Tensor, axes: Tensor | None = None) -> Tensor:
    if listed := op.integers(axes, "axes"):
        return movement.squeeze(x, within(listed, x.rank))
    message = f"{op.builder.sizes.place} would change its rank for a run-time size of 1; give it axes"
    for size in x.shape:
        if size != 1:
            op.builder.sizes.require(maximum(size - 2, -size), message)
    return x.reshape([size for size in x.shape if size != 1])


@rule("Unsqueeze", needs=[1])
def _unsqueeze(op: Op, x: Tensor, axes: Tensor | None = None) -> Tensor:
    listed, sizes = op.integers(axes, "axes"), list(x.shape)
    for axis in sorted(within(listed, x.rank + len(listed))):
        sizes.insert(axis, 1)
    return x.reshape(sizes)


@rule("Transpose")
def _transpose(op: Op, x: Tensor) -> Tensor:
    order = within(op.get("perm", range(x.rank)[::-1]), x.rank)
    require(len(order) == x.rank, f"perm must have {x.rank} axes")
    return x.transpose(order)


@rule("Expand", needs=[1])
def _expand(op: Op, x: Tensor, shape: Tensor) -> Tensor:
    return x.broadcast(common_shape([x.shape, tuple(op.sizes(shape))]))


@rule("Tile", needs=[1])
def _tile(op: Op, x: Tensor, counts: Tensor) -> Tensor:
    return movement.tile(x, op.sizes(counts))


@rule("Concat")
def _concatenate(op: Op, *xs: Tensor) -> Tensor:
    return concatenate(xs, op.axis(xs[0].rank))


@rule("Split", needs=[1])
def _split(op: Op, x: Tensor, lengths: Tensor | None = None) -> list[Tensor]:
    axis, count = op.axis(x.rank), len(op.outputs)
    each = ceil_divide(x.shape[axis], count) if op.version >= 18 else x.shape[axis] // count
    last = x.shape[axis] - each * (count - 1) if op.version >= 18 else each
    return movement.split(x, axis, op.sizes(lengths, "split") or [*[each] * (count - 1), last])


@rule("Slice", needs=[1, 2, 3, 4])
def _slice(
    op: Op,
    x: Tensor,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    axes: Tensor | None = None,
    steps: Tensor | None = None,
) -> Tensor:
    listed, strides = within(op.integers(axes, "axes"), x.rank), op.integers(steps)
    require(0 not in strides, "a step cannot be 0")
    is_plain = starts is not None and starts.value.size == 1 and strides in ([], [1])
    if is_plain and starts is not None and ends is not None and (length := _gap(op, starts, ends)):
        axis = listed[0] if listed else 0
        # Past the end ONNX would give fewer elements, so to clamp the start would be wrong.
        return read_at(
            x, axis, checked(starts.reshape(()), x.shape[axis] - length + 1, False, always=True), length
        )
    firsts, lasts = op.sizes(starts, "starts"), op.sizes(ends, "ends")
    spans = zip(listed or range(len(firsts)), firsts, lasts, strides or [1] * len(firsts), strict=True)
    for axis, first, last, step in spans:
        x = movement.slice_within(x, axis, first, last, step)
    return x


def _gap(op: Op, start: Tensor, end: Tensor) -> Index | None:
    """The `n` of `x[i : i + n]`, if `i` depends on data, as in a loop."""

    def bare(value: Value) -> Value:
        is_same = isinstance(value.op, g.Reshape | g.Broadcast) and value.size == 1
        return bare(value.operands[0]) if is_same else value

    terms = list(map(bare, operands_of(bare(end.value), "add")))
    if op.number(start) is not None or bare(start.value) not in terms:
        return None
    terms.remove(bare(start.value))
    length: Index | None = op.number(Tensor(op.builder, terms[0]))
    return length


@rule("Pad", needs=[1, 3])
def _pad(
    op: Op, x: Tensor, pads: Tensor | None = None, fill: Tensor | None = None, axes: Tensor | None = None
) -> Tensor:
    amounts, listed = op.sizes(pads, "pads"), within(op.integers(axes), x.rank) or range(x.rank)
    require(len(amounts) == 2 * len(listed), f"it needs {2 * len(listed)} pads")
    mode = op.choice("mode", "constant", "reflect", "edge", "wrap")
    lows, highs = (
        [side[listed.index(axis)] if axis in listed else 0 for axis in range(x.rank)]
        for side in (amounts, amounts[len(listed) :])
    )
    if mode == "constant":
        if fill is None or fill.value.size == 0:
            fill = full(op.builder, (), op.get("value", 0), x.dtype)
        return movement.pad_with(x, fill.reshape(()), lows, highs, [0] * x.rank)
    for axis, (low, high) in enumerate(zip(lows, highs, strict=True)):
        before, after = (op.builder.sizes.simplify(minimum(amount, 0)) for amount in (low, high))
        x = x.slice(axis, -before, x.shape[axis] + after)  # What is cut off is not repeated.
        x = movement.pad_from_itself(x, axis, low - before, high - after, mode)
    return x


@rule("Range", needs=[0, 1, 2], is_wide=True)
def _range(op: Op, *given: Tensor) -> Tensor:
    start, limit, step = (x.reshape(()) for x in given)
    if start.dtype.is_float:
        (count,) = op.sizes(((limit - start) / step).apply("ceil"))
    else:
        (first,), (last,), (stride,) = map(op.sizes, (start, limit, step))
        sign = -1 if isinstance(stride, int) and stride < 0 else 1
        op.builder.sizes.require_at_most(1, stride * sign)
        count = ceil_divide((last - first) * sign, stride * sign)
    return (
        start
        + movement.counting(op.builder, op.builder.sizes.simplify(maximum(count, 0)), start.dtype) * step
    )


@rule("Trilu")
def _triangle(op: Op, x: Tensor, offset: Tensor | None = None) -> Tensor:
    return movement.triangle(x, 0 if offset is None else offset.reshape(()).to(DType.I64), not op["upper"])


@rule("DepthToSpace")
def _depth_to_space(op: Op, x: Tensor) -> Tensor:
    (batch, channels, height, width), n = x.shape, op["blocksize"]
    depth = channels // (n * n)
    if op.choice("mode", "DCR", "CRD") == "DCR":
        x = x.reshape((batch, n, n, depth, height, width)).transpose((0, 3, 4, 1, 5, 2))
    else:
        x = x.reshape((batch, depth, n, n, height, width)).transpose((0, 1, 4, 2, 5, 3))
    return x.reshape((batch, depth, height * n, width * n))


@rule("SpaceToDepth")
def _space_to_depth(op: Op, x: Tensor) -> Tensor:
    (batch, depth, height, width), n = x.shape, op["blocksize"]
    order = (0, 3, 5, 1, 2, 4) if op.choice("mode", "DCR", "CRD") == "DCR" else (0, 1, 3, 5, 2, 4)
    x = x.reshape((batch, depth, height // n, n, width // n, n)).transpose(order)
    return x.reshape((batch, depth * n * n, height // n, width // n))
