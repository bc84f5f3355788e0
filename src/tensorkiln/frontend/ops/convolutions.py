"""Convolutions, as a `Dot` of windows with the channels last."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.ops.movement import move_axis, swap_axes
from tensorkiln.frontend.ops.products import contract
from tensorkiln.frontend.ops.tensor import Tensor, full, sizes_of, stack, where
from tensorkiln.frontend.ops.windows import Window
from tensorkiln.ir.index import Index, ceil_divide, is_at_most, maximum, product

_MOST_PHASES = 16  # Each is a kernel to compile.
_FEW_OUTPUTS = 4
_LANES = 16
_LEAST_GRADIENT_TAPS = 64


def convolve(
    x: Tensor, kernel: Tensor, window: Window, dtype: DType, feature_groups: int = 1, batch_groups: int = 1
) -> Tensor:
    """Of [batch, spatial..., feature] with [spatial..., input, output]. The window has all axes."""
    return _by_phases(x, kernel, window, partial(_convolve, dtype, feature_groups, batch_groups))


def _convolve(
    dtype: DType, feature_groups: int, batch_groups: int, x: Tensor, kernel: Tensor, window: Window
) -> Tensor:
    """The result of the `Dot` is [batch, spatial..., (group,) output feature]."""
    *taps, inputs, outputs = kernel.shape
    if feature_groups * batch_groups == 1 and _is_gradient_for_few_outputs(x, kernel):
        return _convolve_with_batch_last(dtype, x, kernel, window)
    spatial, windows = len(taps), window.over(x, full(x.builder, (), 0, x.dtype))
    batch, places = x.shape[0], windows.shape[1 : spatial + 1]

    groups = feature_groups * batch_groups
    rank = spatial + 2 + (groups > 1)
    place_labels, group_label = range(spatial + 1), spatial + 1
    tap_labels, input_label = range(rank, rank + spatial), rank + spatial
    if feature_groups > 1:
        windows = windows.reshape([batch, *places, groups, inputs, *taps])
        labels = [*place_labels, group_label, input_label, *tap_labels]
    elif batch_groups > 1:
        batch //= groups
        windows = windows.reshape([groups, batch, *places, inputs, *taps])
        labels = [group_label, *place_labels, input_label, *tap_labels]
    else:
        windows = windows.reshape([batch, *places, inputs, *taps])
        labels = [*place_labels, input_label, *tap_labels]
    if groups > 1:
        kernel = kernel.reshape([*taps, inputs, groups, outputs // groups])
    kernel_labels = [*tap_labels, input_label, *range(spatial + 1, rank)]
    return contract(windows, kernel, labels, kernel_labels, rank, dtype).reshape([batch, *places, outputs])


def _is_gradient_for_few_outputs(x: Tensor, kernel: Tensor) -> bool:
    """In a filter's gradient the taps cover most of the input, and the batch is the layer's channels."""
    covers = all(is_at_most(x.shape[axis], 4 * taps) for axis, taps in enumerate(kernel.shape[:-2], 1))
    is_large = is_at_most(_LEAST_GRADIENT_TAPS, product(kernel.shape[:-2]))
    return (
        covers and is_large and is_at_most(kernel.shape[-1], _FEW_OUTPUTS) and is_at_most(_LANES, x.shape[0])
    )


def _convolve_with_batch_last(dtype: DType, x: Tensor, kernel: Tensor, window: Window) -> Tensor:
    """The channels fill the vectors, and lie last in memory already."""
    spatial, order = x.rank - 2, [x.rank - 1, *range(1, x.rank - 1), 0]
    turned = Window(*([amounts[axis] for axis in order] for amounts in vars(window).values()))
    windows = turned.over(x.transpose(order), full(x.builder, (), 0, x.dtype))
    windows = windows.reshape([*windows.shape[: x.rank], *kernel.shape[:-2]])
    taps, inputs = range(x.rank, x.rank + spatial), x.rank + spatial
    labels = [inputs, *range(spatial), spatial + 1, *taps]
    return move_axis(contract(windows, kernel, labels, [*taps, inputs, spatial], x.rank, dtype), -1, 0)


class _Phase(NamedTuple):
    """Along one axis, every `period`-th result: the taps that meet real elements there, and which."""

    first_tap: int
    taps: int
    first_element: int  # Of the first result. It may lie in the padding.


def _by_phases(
    x: Tensor, kernel: Tensor, window: Window, convolve: Callable[[Tensor, Tensor, Window], Tensor]
) -> Tensor:
    """A dilated input is mostly holes. Results that meet it at the same taps are a convolution with none."""
    phases = {axis: found for axis in range(1, x.rank - 1) if (found := _phases(x, window, axis))}
    if not 1 < math.prod(map(len, phases.values())) <= _MOST_PHASES:
        return convolve(x, kernel, window)
    lengths: dict[int, Index] = {}
    counts: dict[int, Index] = {}
    lows: list[Index] = [0] * x.rank
    highs = lows.copy()
    for axis, own in phases.items():
        dilated = (x.shape[axis] - 1) * len(own) + 1 + window.lows[axis] + window.highs[axis]
        lengths[axis] = maximum(dilated - window.sizes[axis] + 1, 0)
        counts[axis] = ceil_divide(lengths[axis], len(own))
        lows[axis] = -min(phase.first_element for phase in own)
        highs[axis] = counts[axis] + max(x.first_element + x.taps for x in own) - 1 - x.shape[axis]
    zero = x.builder.full((), 0, x.value.dtype)
    padded = x.map(lambda part: x.builder.pad(part, zero, lows, highs))

    def without_holes(amounts: list[Index], plain: int) -> list[Index]:
        return [plain if axis in phases else amount for axis, amount in enumerate(amounts)]

    parts = []
    for chosen in itertools.product(*phases.values()):
        elements, taps = padded, kernel
        for axis, phase in zip(phases, chosen, strict=True):
            start = phase.first_element + lows[axis]
            elements = elements.slice(axis, start, start + counts[axis] + phase.taps - 1)
            taps = taps.slice(axis - 1, phase.first_tap, window.sizes[axis], len(phases[axis]))
        own_window = replace(
            window,
            sizes=[1, *taps.shape[:-2], 1],
            base_dilations=[1 if axis in phases else n for axis, n in enumerate(window.base_dilations)],
            lows=without_holes(list(window.lows), 0),
            highs=without_holes(list(window.highs), 0),
        )
        parts.append(convolve(elements, taps, own_window))
        if kernel.value.dtype.is_float and parts[-1].value.dtype.is_float:
            used = {
                axis - 1: (x.first_tap, len(phases[axis])) for axis, x in zip(phases, chosen, strict=True)
            }
            parts[-1] = _with_holes(parts[-1], kernel, used)
    for axis in reversed(phases):
        period, shape = len(phases[axis]), parts[0].shape
        woven = (*shape[:axis], shape[axis] * period, *shape[axis + 1 :])
        groups = (parts[start : start + period] for start in range(0, len(parts), period))
        parts = [stack(group, axis + 1).reshape(woven).slice(axis, 0, lengths[axis]) for group in groups]
    return parts[0]


def _with_holes(sums: Tensor, kernel: Tensor, used: dict[int, tuple[int, int]]) -> Tensor:
    """A hole's zero times a weight that is not finite is NaN. `used` has the first tap and step by axis."""
    is_wild = (kernel.widened() * 0).unequal(0).fold("or", 0, [-2])
    meets_hole = is_wild.like(0)
    for axis, (first, step) in used.items():
        meets_hole |= is_wild.iota(axis).apply("rem", step).unequal(first)
    is_spoiled = (is_wild & meets_hole).fold("or", 0, range(is_wild.rank - 1))
    return where(is_spoiled, (sums.widened().like(0) * math.nan).to(sums.dtype), sums)


def _phases(x: Tensor, window: Window, axis: int) -> list[_Phase] | None:
    period, taps, low = window.base_dilations[axis], window.sizes[axis], window.lows[axis]
    if period == 1 or window.steps[axis] != 1 or window.dilations[axis] != 1:
        return None
    sizes = x.shape[axis], window.highs[axis]
    if not (isinstance(taps, int) and isinstance(low, int) and all(isinstance(size, int) for size in sizes)):
        return None
    if (
        taps < period
        or x.shape[axis] == 0
        or maximum((x.shape[axis] - 1) * period + low + sizes[1] - taps + 2, 0) == 0
    ):
        return None
    firsts = [(low - phase) % period for phase in range(period)]
    return [
        _Phase(first, -((first - taps) // period), (phase + first - low) // period)
        for phase, first in enumerate(firsts)
    ]


def convolve_planes(
    x: Tensor,
    kernel: Tensor,
    steps: Sequence[int],
    dilations: Sequence[int],
    lows: Sequence[Index],
    highs: Sequence[Index],
    groups: int,
    dtype: DType,
    spreads: Sequence[int] | None = None,
) -> Tensor:
    """Of [batch, feature, spatial...] with [output, input, spatial...]. Lists are by spatial axis."""
    spreads, sizes = spreads or [1] * len(steps), sizes_of(x)
    sizes.require_equal(kernel.shape[1] * groups, x.shape[1])
    axes = zip(x.shape[2:], kernel.shape[2:], dilations, lows, highs, spreads, strict=True)
    for length, taps, dilation, low, high, spread in axes:
        sizes.require_at_most(1, length)
        sizes.require_at_most((taps - 1) * dilation + 1, (length - 1) * spread + 1 + low + high)
    window = Window(
        [1, *kernel.shape[2:], 1],
        [1, *steps, 1],
        [1, *spreads, 1],
        [1, *dilations, 1],
        [0, *lows, 0],
        [0, *highs, 0],
    )
    kernel = kernel.transpose([*range(2, x.rank), 1, 0])
    return move_axis(convolve(move_axis(x, 1, -1), kernel, window, dtype, groups), -1, 1)


def convolve_transposed(
    x: Tensor,
    kernel: Tensor,
    steps: Sequence[int],
    dilations: Sequence[int],
    lows: Sequence[Index],
    highs: Sequence[Index],
    groups: int,
    dtype: DType,
) -> Tensor:
    """The transpose of `convolve_planes` with the same kernel and lists."""
    inputs, outputs, *taps = kernel.shape
    kernel = swap_axes(kernel.reshape([groups, inputs // groups, outputs, *taps]), 1, 2)
    kernel = kernel.reshape([groups * outputs, inputs // groups, *taps]).reverse(*range(2, x.rank))
    before, after = (
        [dilation * (size - 1) - cut for dilation, size, cut in zip(dilations, taps, side, strict=True)]
        for side in (lows, highs)
    )
    return convolve_planes(x, kernel, [1] * len(taps), dilations, before, after, groups, dtype, steps)
