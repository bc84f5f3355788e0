"""`grid_sample`; and `interpolate` as PyTorch's kernels for the CPU do it, by axes from the last."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.ops.arithmetic import clamp
from tensorkiln.frontend.ops.indexing import take
from tensorkiln.frontend.ops.movement import counting, move_axis, repeat_each
from tensorkiln.frontend.ops.resampling import cubic, filter_taps, filtered, interpolate, sample_grid, tent
from tensorkiln.frontend.ops.tensor import Tensor, full, size_as, where
from tensorkiln.frontend.pytorch.numbers import Number, calculate
from tensorkiln.frontend.pytorch.table import Call, Rules
from tensorkiln.ir.index import Index, ceil_divide, exact_quotient, maximum, total

RULES = Rules()

_SMALL_PICTURE = 128  # Up to this height plus width, PyTorch has a kernel that picks the nearest differently.
_MOST_WEIGHT_BITS = 22


def _axes(
    call: Call, x: Tensor, size: Sequence[Index] | None, scales: Sequence[Any]
) -> list[tuple[int, Index, Any]]:
    """Each axis, with its new size and its scale factor or None."""
    count = x.rank - 2
    factors = scales[0] if scales and isinstance(scales[0], list) else [*scales, *[None] * count][:count]
    sizes: Sequence[Any] = size or [
        calculate(call.builder, "int", calculate(call.builder, "mul", length, factor))
        for length, factor in zip(x.shape[2:], factors, strict=True)
    ]
    return list(zip(range(2, x.rank), sizes, factors, strict=True))[::-1]


def _step(call: Call, length: Index, size: Index, factor: Number | None, dtype: DType) -> Tensor:
    """From one new element to the next, in old ones."""
    if factor is None:
        return call.tensor(length, dtype) / call.tensor(size, dtype)
    return (1 / call.tensor(factor, DType.F64)).to(dtype)


@RULES.add(
    *(f"{name}{rank}d" for name in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3))
)
def nearest(call: Call, x: Tensor, size: Sequence[Index] | None, *scales: Any) -> Tensor:
    axes, is_exact = _axes(call, x, size, scales), "exact" in call.name
    is_small = call.tensor(total(size for _, size, _ in axes), DType.I64) <= _SMALL_PICTURE
    for axis, count, factor in axes:
        length, at = x.shape[axis], counting(call.builder, count, DType.I32)
        if isinstance(times := exact_quotient(count, length), int) and factor in (None, times):
            x = repeat_each(x, axis, times)
            continue
        step = _step(call, length, count, factor, DType.F32)
        places = ((at.to(DType.F32) + 0.5 * is_exact) * step).to(DType.I32)
        for times in (1, 2) if len(axes) == 2 and not is_exact else ():
            is_multiple = size_as(at, count).equal(size_as(at, times * length))
            places = where(is_small & is_multiple, at / times, places)
        x = take(x, axis, places)
    return x


@RULES.add("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d")
@RULES.add("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa")
def smooth(call: Call, x: Tensor, size: Sequence[Index] | None, align_corners: bool, *scales: Any) -> Tensor:
    is_cubic, is_filtered, is_bytes = "cubic" in call.name, call.name.endswith("aa"), x.dtype is DType.U8
    weigh = partial(cubic, slope=-0.5 if is_filtered else -0.75) if is_cubic else tent
    x, dtype, reach = x.widened(), DType.F64 if is_bytes else x.dtype.wide, 1 + is_cubic
    for axis, count, factor in _axes(call, x, size, scales):
        length, at = x.shape[axis], counting(call.builder, count, dtype)
        keeps_size = is_filtered or is_bytes or not is_cubic
        if count == length and (keeps_size or factor is None):
            continue
        if align_corners:
            step = where(size_as(at, count) > 1, _step(call, length - 1, count - 1, None, dtype), 0)
        else:
            step = _step(call, length, count, factor, dtype)
        places = step * at if align_corners and not is_filtered else step * (at + 0.5) - 0.5
        if keeps_size:
            is_kept = size_as(at, count).equal(size_as(at, length))
            places, step = where(is_kept, at, places), where(is_kept, 1, step)
        stretch = step.apply("max", 1) if is_filtered else step.like(1)
        # A scale factor, or aligned corners, may make the step larger than the ratio of the sizes.
        widest = ceil_divide(length, maximum(count - (align_corners or factor is not None), 1))
        widest = math.ceil(1 / factor) if isinstance(factor, float) and not align_corners else widest
        taps = 2 * reach * (widest if is_filtered else 1) + 2 * is_filtered
        if is_bytes:
            places, weights = filter_taps(length, places, weigh, stretch, taps, not is_filtered)
            x = _in_fixed_point(x, axis, places, weights if is_filtered else _merged(places, weights, length))
        elif is_filtered:
            x = filtered(x, axis, places, weigh, stretch, taps)
        else:
            x = interpolate(x, axis, places if is_cubic else places.apply("max", 0), weigh, reach)
    return x


def _merged(places: Tensor, weights: Tensor, length: Index) -> Tensor:
    """The weights past each end join that of the last element."""
    for is_outside, end in ((places <= 0, 0), (places >= size_as(places, length - 1), length - 1)):
        joined = where(is_outside, weights, 0).sum(1, keep=True)
        weights = where(places.equal(size_as(places, end)), joined, where(is_outside, 0, weights))
    return weights


def _in_fixed_point(x: Tensor, axis: int, places: Tensor, weights: Tensor) -> Tensor:
    """Bytes have weights of 16 bits, and are rounded after each axis."""
    scales = (full(x.builder, (), 2, DType.I64) << counting(x.builder, _MOST_WEIGHT_BITS)).to(DType.F64)
    bits = (weights.fold("max", 0, [0, 1]) * scales + 0.5 < 2**15).to(DType.I32).sum(0)
    whole = (weights * (bits.like(1) << bits).to(DType.F64)).apply("round_away").to(DType.I32)
    sums = (take(move_axis(x, axis, -1), -1, places).to(DType.I32) * whole).sum(-1)
    return move_axis(clamp(sums + (bits.like(1) << bits - 1) >> bits, 0, 255).to(DType.U8), -1, axis)


@RULES.add("grid_sampler", "grid_sampler_2d", "grid_sampler_3d")
def grid_sample(call: Call, x: Tensor, grid: Tensor, mode: int, padding: int, is_aligned: bool) -> Tensor:
    reach, outside = (1, 0, 2)[mode], ("zeros", "border", "reflection")[padding]
    return sample_grid(x.widened(), grid.widened(), reach, outside, is_aligned, pads_first=reach < 2)
