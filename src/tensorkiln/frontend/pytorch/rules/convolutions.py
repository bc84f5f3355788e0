"""ATen's convolutions, and their gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorkiln.frontend.ops.convolutions import convolve_planes, convolve_transposed
from tensorkiln.frontend.ops.movement import unsqueeze
from tensorkiln.frontend.ops.products import contract
from tensorkiln.frontend.ops.tensor import Tensor, full
from tensorkiln.frontend.ops.windows import Window
from tensorkiln.frontend.pytorch.table import Call, Rules, for_each_axis
from tensorkiln.ir.index import Index

RULES = Rules()


def by_channel(values: Tensor, rank: int) -> Tensor:
    """To broadcast along axis 1."""
    return values.widened().reshape([values.value.size, *[1] * (rank - 2)])


@RULES.add("convolution")
def convolution(
    call: Call,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
) -> Tensor:
    if x.rank < weight.rank:
        options = stride, padding, dilation, transposed, output_padding, groups
        return convolution(call, unsqueeze(x, 0), weight, bias, *options).take(0, 0)
    steps, dilations, extras = (
        for_each_axis(each, x.rank - 2) for each in (stride, dilation, output_padding)
    )
    if isinstance(padding, str):
        totals = [
            d * (taps - 1) * (padding == "same") for d, taps in zip(dilations, weight.shape[2:], strict=True)
        ]
        lows, highs = [total // 2 for total in totals], [total - total // 2 for total in totals]
    else:
        lows = for_each_axis(padding, x.rank - 2)
        highs = [low - extra * transposed for low, extra in zip(lows, extras, strict=True)]
    convolve = convolve_transposed if transposed else convolve_planes
    y = convolve(x, weight, steps, dilations, lows, highs, groups, x.dtype.wide)
    return y if bias is None else y + by_channel(bias, y.rank)


@RULES.add("conv1d", "conv2d", "conv3d")
def plain(
    call: Call,
    x: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    return convolution(call, x, weight, bias, stride, padding, dilation, False, 0, groups)


@RULES.add("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def transposed(
    call: Call,
    x: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Tensor:
    return convolution(call, x, weight, bias, stride, padding, dilation, True, output_padding, groups)


@RULES.add("convolution_backward")
def gradients(
    call: Call,
    slope: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_sizes: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    is_transposed: bool,
    output_padding: Any,
    groups: int,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    steps, lows, dilations = (for_each_axis(each, x.rank - 2) for each in (stride, padding, dilation))
    wide, narrow = (slope, x) if is_transposed else (x, slope)
    axes = zip(wide.shape[2:], narrow.shape[2:], weight.shape[2:], steps, dilations, lows, strict=True)
    highs = [
        (places - 1) * step + (taps - 1) * d + 1 - length - low for length, places, taps, step, d, low in axes
    ]
    back = convolve_planes if is_transposed else convolve_transposed
    window = Window(
        [1, 1, *weight.shape[2:]],
        [1, 1, *steps],
        [1] * x.rank,
        [1, 1, *dilations],
        [0, 0, *lows],
        [0, 0, *highs],
    )
    found = (
        back(slope, weight.conjugate(), steps, dilations, lows, highs, groups, x.dtype.wide),
        _weight_gradient(wide, narrow, window, groups).reshape(weight.shape),
        slope.widened().sum(0, *range(2, x.rank)),
    )
    return [each if is_wanted else None for each, is_wanted in zip(found, wanted, strict=True)]


def _weight_gradient(wide: Tensor, narrow: Tensor, window: Window, groups: int) -> Tensor:
    """[group, output, input, taps...]."""
    batch, outputs, *places = narrow.shape
    taps: list[Index] = list(window.sizes[2:])
    windows = window.over(wide, full(wide.builder, (), 0, wide.dtype))
    windows = windows.reshape([batch, groups, wide.shape[1] // groups, *places, *taps])
    rank = 3 + len(taps)
    summed = range(rank + 1, rank + 1 + len(places))
    narrow = narrow.reshape([batch, groups, outputs // groups, *places])
    return contract(
        narrow, windows, [rank, 0, 1, *summed], [rank, 0, 2, *summed, *range(3, rank)], rank, wide.dtype.wide
    )
