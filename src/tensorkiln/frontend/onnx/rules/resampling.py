"""Resizing, and reads between the elements of an image."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.onnx.rules.windows import stated_geometry, tap_positions, with_bias
from tensorkiln.frontend.onnx.table import Op, along, require, rule, within
from tensorkiln.frontend.ops import resampling
from tensorkiln.frontend.ops.arithmetic import clamp
from tensorkiln.frontend.ops.indexing import checked, take
from tensorkiln.frontend.ops.movement import counting, move_axis, repeat_each, unsqueeze
from tensorkiln.frontend.ops.products import einsum
from tensorkiln.frontend.ops.reductions import mean
from tensorkiln.frontend.ops.resampling import tent
from tensorkiln.frontend.ops.tensor import Tensor, where
from tensorkiln.ir.index import Index, ceil_divide, exact_quotient, maximum, product

_TRANSFORMS = (
    *("asymmetric", "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners"),
    *("tf_half_pixel_for_nn", "tf_crop_and_resize"),
)
_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "floor": lambda at: at.apply("floor"),
    "ceil": lambda at: at.apply("ceil"),
    "round_prefer_floor": lambda at: (at - 0.5).apply("ceil"),
    "round_prefer_ceil": lambda at: (at + 0.5).apply("floor"),
}


@rule("Resize", "Upsample", needs=[2, 3])
def _resize(op: Op, x: Tensor, *given: Tensor | None) -> Tensor:
    padded = (*[None] * (op.version < 11), *given, None, None, None)[:3]
    roi, scales, sizes = (None if each is None or each.value.size == 0 else each for each in padded)
    axes = within(op.get("axes", range(x.rank)), x.rank)
    lengths = [op.scalar(x.shape[axis], DType.F32) for axis in axes]
    if sizes is not None:
        counts = op.sizes(sizes)
        factors = [
            op.scalar(count, DType.F32) / length for count, length in zip(counts, lengths, strict=True)
        ]
        policy = op.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
        if policy != "stretch":
            factor = functools.reduce(
                lambda a, b: a.apply("min" if policy == "not_larger" else "max", b), factors
            )
            factors, counts = [factor] * len(axes), [op.sizes(factor * length + 0.5)[0] for length in lengths]
    else:
        require(scales is not None or op.get("scales"), "it needs scales or sizes")
        stated = [lengths[0].like(number) for number in op.get("scales", ())]
        factors = stated if scales is None else [scales.take(0, n) for n in range(len(axes))]
        counts = [op.sizes(factor * length)[0] for factor, length in zip(factors, lengths, strict=True)]
    roi = roi if op.get("coordinate_transformation_mode") == "tf_crop_and_resize" else None
    y = x if op["mode"] == "nearest" else x.widened() if x.dtype.is_float else x.to(DType.F32)
    for n, (axis, count, factor) in enumerate(zip(axes, counts, factors, strict=True)):
        box = [] if roi is None else [roi.take(0, at).to(DType.F32) for at in (n, n + len(axes))]
        is_same = count == x.shape[axis] and (sizes is not None or op.number(factor) == 1)
        if not is_same or (box and list(map(op.number, box)) != [0, 1]):
            y = _resize_axis(op, y, axis, count, factor, box)
    if y.dtype.is_float and not x.dtype.is_float:
        y = clamp(y.apply("round_even"), *x.dtype.limits)
    return y.to(x.dtype)


def _resize_axis(op: Op, x: Tensor, axis: int, count: Index, factor: Tensor, box: Sequence[Tensor]) -> Tensor:
    mode = op.choice("mode", "nearest", "linear", "cubic")
    transform = op.choice("coordinate_transformation_mode", *_TRANSFORMS)
    length, rounding = x.shape[axis], op.choice("nearest_mode", *_ROUNDINGS)
    at = _coordinates(op, transform, length, count, factor, box)
    if mode == "nearest":
        times = exact_quotient(count, length)
        is_aligned = (transform, rounding[:5]) in (("asymmetric", "floor"), ("half_pixel", "round"))
        if is_aligned and isinstance(times, int) and op.number(factor) == times:
            return repeat_each(x, axis, times)
        places = _ROUNDINGS[rounding](at)
        if op.version < 11:  # It rounded up when it shrank.
            places = where(factor < 1, at.apply("ceil"), places)
        y = take(x, axis, places.to(DType.I32))
    else:
        reach = 1 if mode == "linear" else 2
        weigh = tent if mode == "linear" else functools.partial(resampling.cubic, slope=op["cubic_coeff_a"])
        if op.get("antialias") or op.get("exclude_outside"):
            stretch = (1 / factor).apply("max", 1) if op.get("antialias") else factor.like(1)
            widest = op.number(stretch)
            # At run-time sizes, the count is at worst the scaled length rounded down.
            most = (
                int(widest) + 1 if isinstance(widest, float) else ceil_divide(length, maximum(count, 1)) + 1
            )
            y = resampling.filtered(x, axis, at, weigh, stretch, 2 * reach * most, not op["exclude_outside"])
        else:
            y = resampling.interpolate(x, axis, at, weigh, reach)
    if not box:
        return y
    is_outside = (at < 0) | (at > op.scalar(length - 1, DType.F32))
    return where(along(is_outside, axis, x.rank), op["extrapolation_value"], y)


def _coordinates(
    op: Op, transform: str, size: Index, results: Index, factor: Tensor, box: Sequence[Tensor]
) -> Tensor:
    """Where in the input each result lies."""
    at = counting(op.builder, results, DType.F32)
    length, count = op.scalar(size, DType.F32), op.scalar(results, DType.F32)
    centred = (at + 0.5) / factor - 0.5
    match transform:
        case "asymmetric":
            return at / factor
        case "half_pixel":
            return centred
        case "half_pixel_symmetric":
            return length / 2 * (1 - count / (factor * length)) + centred
        case "pytorch_half_pixel":
            return where(count > 1, centred, 0)
        case "tf_half_pixel_for_nn":
            return (at + 0.5) / factor
        case "align_corners":
            return where(count > 1, at * (length - 1) / (count - 1), 0)
    start, end = box
    offsets = where(
        count > 1, at * (end - start) * (length - 1) / (count - 1), (end - start) * (length - 1) / 2
    )
    return start * (length - 1) + offsets


@rule("GridSample", is_wide=True)
def _grid_sample(op: Op, given: Tensor, grid: Tensor) -> Tensor:
    mode = op.choice("mode", "linear", "nearest", "cubic", "bilinear", "bicubic").removeprefix("bi")
    padding = op.choice("padding_mode", "zeros", "border", "reflection")
    x = given if given.dtype.is_float or mode == "nearest" else given.to(DType.F32)
    reach = ("nearest", "linear", "cubic").index(mode)
    return resampling.sample_grid(x, grid, reach, padding, op["align_corners"], False).to(given.dtype)


@rule("RoiAlign", is_wide=True)
def _align_regions(op: Op, x: Tensor, boxes: Tensor, images: Tensor) -> Tensor:
    samples, is_greatest = op["sampling_ratio"], op.choice("mode", "avg", "max") == "max"
    require(samples > 0, "the number of its samples depends on data; give it a sampling_ratio")
    is_centred = op.get("coordinate_transformation_mode") == "half_pixel"
    boxes = boxes * op["spatial_scale"] - 0.5 * is_centred
    grid = boxes.take(1, 0).broadcast(
        (boxes.shape[0], op["output_height"], op["output_width"], samples, samples), [0]
    )
    coordinates, is_near = [], grid.like(1).to(DType.BOOL)
    for axis in range(2):
        start, end = (along(boxes.take(1, n - axis), 0, 5) for n in (1, 3))
        span = end - start if is_centred else (end - start).apply("max", 1)
        cell = span / op.scalar(grid.shape[1 + axis], x.dtype)
        at = start + grid.iota(1 + axis, x.dtype) * cell
        at += (grid.iota(3 + axis, x.dtype) + 0.5) * cell / samples
        length = op.scalar(x.shape[2 + axis], x.dtype)
        is_near &= (at >= -1) & (at <= length)
        coordinates.append(clamp(at, 0, length - 1))
    planes = [along(checked(images, x.shape[0], False), 0, 5)]
    y = resampling.sample(
        x, planes, coordinates, combine=lambda a, b: a.apply("max" if is_greatest else "add", b)
    )
    y = where(unsqueeze(is_near, -1), y, 0)
    return move_axis(y.fold("max", -float("inf"), [3, 4]) if is_greatest else mean(y, [3, 4]), -1, 1)


@rule("DeformConv", is_wide=True)
def _deformed(
    op: Op, x: Tensor, kernel: Tensor, offsets: Tensor, bias: Tensor | None = None, mask: Tensor | None = None
) -> Tensor:
    (batch, channels, *lengths), (outputs, depth, *taps), places = x.shape, kernel.shape, offsets.shape[2:]
    groups, moved = op["group"], op["offset_group"]
    offsets = offsets.reshape((batch, moved, product(taps), len(taps), product(places)))
    coordinates = [
        at.reshape((product(taps), product(places))).to(x.dtype) + offsets.take(3, axis)
        for axis, at in enumerate(tap_positions(op, stated_geometry(op, len(taps)), lengths, taps))
    ]
    planes = [coordinates[0].iota(0), coordinates[0].iota(1)]
    read = resampling.sample(x.reshape((batch, moved, channels // moved, *lengths)), planes, coordinates)
    read = read if mask is None else read * mask.reshape((*coordinates[0].shape, 1))
    columns = move_axis(read, -1, 2).reshape((batch, groups, depth * product(taps), product(places)))
    rows = kernel.reshape((groups, outputs // groups, depth * product(taps)))
    y = einsum("gok,bgkp->bgop", [rows, columns], x.dtype)
    return with_bias(y.reshape((batch, outputs, *places)), bias)
