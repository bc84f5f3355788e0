"""ATen's pooling, and its gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.ops.arithmetic import is_nan
from tensorkiln.frontend.ops.indexing import put_along, scatter_at, take, take_along
from tensorkiln.frontend.ops.movement import counting, move_axis, unsqueeze
from tensorkiln.frontend.ops.reductions import least_of, mean, place_of_extreme
from tensorkiln.frontend.ops.tensor import Tensor, full, size_as, where
from tensorkiln.frontend.ops.windows import Pooling, Window
from tensorkiln.frontend.pytorch.table import Call, Rules, for_each_axis, rank_in
from tensorkiln.ir.index import Index, ceil_divide, exact_quotient, product

RULES = Rules()

_RANKS = (1, 2, 3)


def _pooling(
    call: Call, x: Tensor, size: Any, stride: Any, padding: Any, dilation: Any, is_ceiled: bool
) -> Pooling:
    sizes, steps, dilations, edges = (
        for_each_axis(each, rank_in(call.name)) for each in (size, stride or size, dilation, padding)
    )
    return Pooling(x, sizes, steps, dilations, edges, edges, is_ceiled)


@RULES.add(*(f"max_pool{rank}d{more}" for rank in _RANKS for more in ("", "_with_indices")))
def max_pool(
    call: Call,
    x: Tensor,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> list[Tensor]:
    pooling = _pooling(call, x.widened(), kernel_size, stride, padding, dilation, ceil_mode)
    return [pooling.greatest(), *[pooling.place_of_greatest() for _ in call.results[1:]]]


@RULES.add("max_pool2d_with_indices_backward", "max_pool3d_with_indices_backward")
@RULES.add(*(f"{kind}_max_pool{rank}d_backward" for kind in ("adaptive", "fractional") for rank in (2, 3)))
def max_pool_gradient(call: Call, slope: Tensor, x: Tensor, *options: Any) -> Tensor:
    first = x.rank - rank_in(call.name)
    zeros, places, slope = (
        each.reshape((*each.shape[:first], product(each.shape[first:])))
        for each in (x.widened().like(0), options[-1], slope)
    )
    return put_along(zeros, -1, places, slope, Tensor.__add__).reshape(x.shape)


@RULES.add(*(f"avg_pool{rank}d" for rank in _RANKS))
def average_pool(
    call: Call,
    x: Tensor,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    pooling, x = _pooling(call, x, kernel_size, stride, padding, 1, ceil_mode), x.widened()
    counts = call.wide(divisor_override) if divisor_override else pooling.counts(count_include_pad, x.dtype)
    return pooling.fold(x, "add", 0) / counts


@RULES.add("avg_pool2d_backward", "avg_pool3d_backward")
def average_pool_gradient(
    call: Call,
    slope: Tensor,
    x: Tensor,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    is_ceiled: bool,
    has_padding: bool,
    divisor: int | None,
) -> Tensor:
    """Each element sums the shares of the windows that hold it."""
    rank, pooling = rank_in(call.name), _pooling(call, x, kernel_size, stride, padding, 1, is_ceiled)
    shares = slope.widened() / (call.wide(divisor) if divisor else pooling.counts(has_padding, x.dtype.wide))
    sizes, steps, edges = (
        [plain] * (x.rank - rank) + for_each_axis(each, rank)
        for each, plain in ((kernel_size, 1), (stride or kernel_size, 1), (padding, 0))
    )
    lows = [size - 1 - edge for size, edge in zip(sizes, edges, strict=True)]
    highs = [
        n + edge - (m - 1) * step - 1
        for n, m, step, edge in zip(x.shape, slope.shape, steps, edges, strict=True)
    ]
    windows = Window(sizes, [1] * x.rank, steps, [1] * x.rank, lows, highs).over(shares, call.wide(0))
    return windows.sum(*range(x.rank, 2 * x.rank))


def _bins(x: Tensor, length: Index, count: Index) -> tuple[Tensor, Tensor]:
    """[count, taps]: the positions in each bin of an adaptive pooling, and which of those it really holds."""
    numbers = unsqueeze(counting(x.builder, count), 1)
    whole, parts = size_as(numbers, length), size_as(numbers, count)
    places = numbers * whole / parts + counting(x.builder, ceil_divide(length, count) + 1)
    return places, places * parts < (numbers + 1) * whole


@RULES.add(*(f"{prefix}adaptive_avg_pool{rank}d" for rank in _RANKS for prefix in ("", "_")))
def adaptive_average_pool(call: Call, x: Tensor, output_size: Any) -> Tensor:
    counts, x = for_each_axis(output_size, rank_in(call.name)), x.widened()
    if 0 in counts:
        return call.zeros(0)
    if all(count == 1 for count in counts):
        return mean(x, range(-len(counts), 0), keep=True)
    for axis, count in enumerate(counts, x.rank - len(counts)):
        if (each := exact_quotient(x.shape[axis], count)) is not None:
            x = mean(x.reshape((*x.shape[:axis], count, each, *x.shape[axis + 1 :])), [axis + 1])
            continue
        places, is_held = _bins(x, x.shape[axis], count)
        sums = where(is_held, take(move_axis(x, axis, -1), -1, places), 0).sum(-1)
        x = move_axis(sums / is_held.to(x.dtype).sum(1), -1, axis)
    return x


@RULES.add("_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward")
def adaptive_average_pool_gradient(call: Call, slope: Tensor, x: Tensor) -> Tensor:
    slope = slope.widened()
    for axis in range(x.rank - rank_in(call.name), x.rank):
        places, is_held = _bins(x, x.shape[axis], slope.shape[axis])
        shares = move_axis(move_axis(slope, axis, -1) / is_held.to(slope.dtype).sum(1), -1, 0)
        zeros = full(
            call.builder, (*slope.shape[:axis], x.shape[axis], *slope.shape[axis + 1 :]), 0, slope.dtype
        )
        slope = scatter_at(zeros, {axis: where(is_held, places, -1)}, unsqueeze(shares, 1), Tensor.__add__)
    return slope


@RULES.add(*(f"adaptive_max_pool{rank}d" for rank in _RANKS))
def adaptive_max_pool(call: Call, x: Tensor, output_size: Any) -> list[Tensor]:
    counts, x = for_each_axis(output_size, rank_in(call.name)), x.widened()
    if 0 in counts:
        return [call.zeros(0), call.zeros(1)]
    return _greatest_in_bins(
        x, [_bins(x, *pair) for pair in zip(x.shape[-len(counts) :], counts, strict=True)]
    )


@RULES.add("fractional_max_pool2d", "fractional_max_pool3d")
def fractional_max_pool(call: Call, x: Tensor, kernel_size: Any, output_size: Any, samples: Tensor) -> Any:
    """Each plane has a sample for each axis, which shifts the steps between its windows."""
    rank, bins = rank_in(call.name), []
    planes = x.shape[:-rank]
    samples = samples.slice(0, 0, product(planes[:-1])).reshape((*planes, rank))
    sizes, counts = for_each_axis(kernel_size, rank), for_each_axis(output_size, rank)
    for n, (length, size, count) in enumerate(zip(x.shape[-rank:], sizes, counts, strict=True)):
        shift = samples.take(-1, n if rank == 3 else 1 - n).reshape((*planes, *[1] * rank, 1))
        numbers = unsqueeze(counting(call.builder, count), 1)
        step = size_as(shift, length - size) / size_as(shift, count - 1)
        starts = ((numbers.to(shift.dtype) + shift) * step).to(DType.I64) - (shift * step).to(DType.I64)
        starts = where(numbers < size_as(numbers, count - 1), starts, size_as(numbers, length - size))
        bins.append((starts + counting(call.builder, size), call.tensor(True, DType.BOOL)))
    return _greatest_in_bins(x.widened(), bins)


def _greatest_in_bins(x: Tensor, bins: Sequence[tuple[Tensor, Tensor]]) -> list[Tensor]:
    """With its position: the first, or the last NaN's. The last axes each have what `_bins` gives."""
    lengths = x.shape[-len(bins) :]
    found = [x, counting(x.builder, product(lengths)).reshape(lengths).broadcast(x.shape)]
    for axis in range(-1, -len(bins) - 1, -1):
        (places, is_held), rows = bins[axis], [unsqueeze(move_axis(part, axis, -1), -2) for part in found]
        places = places.broadcast((*rows[0].shape[:-2], *places.shape[-2:]))
        values, numbers = (take_along(part, -1, places) for part in rows)
        values = where(is_held, values, least_of(x.dtype))
        last_nan = where(is_nan(values), values.iota(-1, DType.I64), -1).fold("max", -1, [-1], keep=True)
        best = where(last_nan < 0, place_of_extreme(values, "max", -1, keep=True), last_nan)
        found = [move_axis(take_along(part, -1, best).take(-1, 0), -1, axis) for part in (values, numbers)]
    return found
