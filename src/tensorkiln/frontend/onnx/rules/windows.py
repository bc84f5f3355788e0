"""Convolutions and pooling, over [batch, channel, spatial...]."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.onnx.rules.elementwise import activation
from tensorkiln.frontend.onnx.rules.reductions import power, root
from tensorkiln.frontend.onnx.table import Op, along, plus, require, rule
from tensorkiln.frontend.ops.arithmetic import clamp
from tensorkiln.frontend.ops.convolutions import convolve_planes, convolve_transposed
from tensorkiln.frontend.ops.indexing import checked, scatter_at
from tensorkiln.frontend.ops.movement import counting
from tensorkiln.frontend.ops.tensor import Tensor, full
from tensorkiln.frontend.ops.windows import Pooling
from tensorkiln.ir.index import Index, ceil_divide, maximum, product

_PADDINGS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


class Geometry(NamedTuple):
    steps: Sequence[int]
    dilations: Sequence[int]
    lows: Sequence[Index]
    highs: Sequence[Index]

    def spans(self, taps: Sequence[Index]) -> list[Index]:
        return [(size - 1) * dilation + 1 for size, dilation in zip(taps, self.dilations, strict=True)]

    def padded_by(self, op: Op, totals: Sequence[Index]) -> Geometry:
        less, more = [n // 2 for n in totals], [n - n // 2 for n in totals]
        lows, highs = (less, more) if op.get("auto_pad") == "SAME_UPPER" else (more, less)
        return self._replace(lows=lows, highs=highs)


def stated_geometry(op: Op, count: int) -> Geometry:
    steps, dilations = (op.get(name) or [1] * count for name in ("strides", "dilations"))
    pads = (op.choice("auto_pad", *_PADDINGS, "") in ("NOTSET", "") and op.get("pads")) or [0] * 2 * count
    require(len(steps) == len(dilations) == len(pads) / 2 == count, f"its attributes must have {count} axes")
    sizes = *steps, *dilations, *op.get("kernel_shape", ()), op.get("group", 1)
    require(min(sizes) > 0, "its strides, dilations, kernel and groups must be positive")
    return Geometry(steps, dilations, pads[:count], pads[count:])


def geometry(op: Op, lengths: Sequence[Index], taps: Sequence[Index]) -> Geometry:
    stated = stated_geometry(op, len(lengths))
    if not op.get("auto_pad", "").startswith("SAME"):
        return stated
    axes = zip(lengths, stated.spans(taps), stated.steps, strict=True)
    totals = [(ceil_divide(length, step) - 1) * step + span - length for length, span, step in axes]
    return stated.padded_by(op, [maximum(total, 0) for total in totals])


def convolution(op: Op, x: Tensor, kernel: Tensor, dtype: DType) -> Tensor:
    return convolve_planes(x, kernel, *geometry(op, x.shape[2:], kernel.shape[2:]), op.get("group", 1), dtype)


def with_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else plus(y, along(bias, 1, y.rank))


@rule("Conv", "com.microsoft.FusedConv")
def _convolve(
    op: Op, x: Tensor, kernel: Tensor, bias: Tensor | None = None, z: Tensor | None = None
) -> Tensor:
    y = plus(with_bias(convolution(op, x, kernel, x.dtype.wide), bias), z)
    if name := op.get("activation"):
        numbers = list(op.get("activation_params", ()))
        y = clamp(y, *numbers) if name == "Clip" else activation(name, numbers, numbers)(y)
    return y.to(x.dtype)


def _spread(shape: Geometry, lengths: Sequence[Index], taps: Sequence[Index]) -> list[Index]:
    """The lengths that have just so many windows."""
    axes = zip(lengths, shape.steps, shape.spans(taps), shape.lows, shape.highs, strict=True)
    return [(length - 1) * step + span - low - high for length, step, span, low, high in axes]


@rule("ConvTranspose")
def _convolve_transposed(op: Op, x: Tensor, kernel: Tensor, bias: Tensor | None = None) -> Tensor:
    lengths, count = x.shape[2:], x.rank - 2
    shape, extras = stated_geometry(op, count), op.get("output_padding") or [0] * count
    wanted = op.get("output_shape", [])[-count:]
    if not wanted and op["auto_pad"].startswith("SAME"):
        wanted = [length * step for length, step in zip(lengths, shape.steps, strict=True)]
    if wanted:
        whole = _spread(shape.padded_by(op, [0] * count), lengths, kernel.shape[2:])
        totals = [size + extra - goal for size, extra, goal in zip(whole, extras, wanted, strict=True)]
        shape = shape.padded_by(op, [maximum(total, 0) for total in totals])
        # What is wanted beyond the last tap's reach is added at the end.
        extras = [extra + maximum(-total, 0) for extra, total in zip(extras, totals, strict=True)]
    shape = shape._replace(highs=[high - extra for high, extra in zip(shape.highs, extras, strict=True)])
    return with_bias(convolve_transposed(x, kernel, *shape, op["group"], x.dtype.wide), bias).to(x.dtype)


def _pooling(op: Op, x: Tensor) -> Pooling:
    taps = op["kernel_shape"]
    return Pooling(x, taps, *geometry(op, x.shape[2:], taps), bool(op.get("ceil_mode")))


@rule("MaxPool")
def _max_pool(op: Op, x: Tensor) -> list[Tensor]:
    pooling, (batch, channels, *lengths) = _pooling(op, x), x.shape
    if not op.wants(1):
        return [pooling.greatest()]
    at = pooling.place_of_greatest()
    if op["storage_order"]:
        rest, at = at, at.like(0)
        for length in map(op.scalar, reversed(lengths)):
            rest, at = rest / length, at * length + rest.apply("rem", length)
    planes = counting(op.builder, batch * channels).reshape((batch, channels))
    return [pooling.greatest(), at + along(planes, 0, x.rank) * op.scalar(product(lengths))]


@rule("AveragePool", is_wide=True)
def _average_pool(op: Op, x: Tensor) -> Tensor:
    pooling, is_dilated = _pooling(op, x), max(op.get("dilations") or [1]) > 1
    require(
        not (is_dilated and op.get("ceil_mode") and op["count_include_pad"]),
        "with dilations, ceil_mode and count_include_pad, ONNX's reference and ONNX Runtime divide "
        "by different counts; pad its input instead",
    )
    return pooling.fold(x, "add", 0) / pooling.counts(bool(op["count_include_pad"]), x.dtype)


@rule("LpPool", is_wide=True)
def _norm_pool(op: Op, x: Tensor) -> Tensor:
    return root(_pooling(op, x).fold(power(x, op["p"]), "add", 0), op["p"])


@rule("MaxUnpool", needs=[2])
def _unpool(op: Op, x: Tensor, positions: Tensor, shape: Tensor | None = None) -> Tensor:
    lengths = _spread(stated_geometry(op, x.rank - 2), x.shape[2:], op["kernel_shape"])
    sizes = op.sizes(shape) or [*x.shape[:2], *lengths]
    zeros = full(op.builder, [product(sizes)], 0, x.dtype)
    return scatter_at(zeros, {0: checked(positions, product(sizes), False)}, x).reshape(sizes)


def tap_positions(op: Op, shape: Geometry, lengths: Sequence[Index], taps: Sequence[Index]) -> list[Tensor]:
    """For each spatial axis, where along it each tap of each window lies: [tap..., window...]."""
    axes = zip(lengths, shape.spans(taps), shape.steps, shape.lows, shape.highs, strict=True)
    counts = [(length + low + high - span) // step + 1 for length, span, step, low, high in axes]
    grid = full(op.builder, (*taps, *counts), 0, DType.I32)
    return [
        grid.iota(n) * shape.dilations[n]
        + grid.iota(len(taps) + n) * step
        - op.scalar(shape.lows[n], DType.I32)
        for n, step in enumerate(shape.steps)
    ]


@rule("Col2Im", needs=[1, 2], is_wide=True)
def _fold_columns(op: Op, x: Tensor, image: Tensor, block: Tensor) -> Tensor:
    lengths, taps = op.sizes(image), op.sizes(block)
    positions = tap_positions(op, stated_geometry(op, len(taps)), lengths, taps)
    planes, rank = (x.shape[0], x.shape[1] // product(taps)), positions[0].rank
    updates = x.reshape((*planes, *positions[0].shape)).transpose([*range(2, rank + 2), 0, 1])
    zeros = full(op.builder, (*planes, *lengths), 0, x.dtype)
    return scatter_at(zeros, dict(enumerate(positions, 2)), updates, Tensor.__add__)  # Padding is dropped.
