"""ATen's ops that combine many elements, and its Fourier transforms."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.ops import reductions
from tensorkiln.frontend.ops.arithmetic import add_exponentials, is_nan
from tensorkiln.frontend.ops.fourier import fft
from tensorkiln.frontend.ops.indexing import scatter_at
from tensorkiln.frontend.ops.movement import evenly_spaced, move_axis, unsqueeze
from tensorkiln.frontend.ops.reductions import cumulative, reduce
from tensorkiln.frontend.ops.sorting import search_sorted
from tensorkiln.frontend.ops.tensor import Tensor, complex_from, full, size_as, where
from tensorkiln.frontend.pytorch.numbers import Number
from tensorkiln.frontend.pytorch.table import Axes, Call, Rules, axes_of, with_an_axis
from tensorkiln.frontend.refusals import fixed
from tensorkiln.ir.index import Index, product
from tensorkiln.ir.opcodes import Opcode

RULES = Rules()

_OPCODES: dict[str, Opcode] = {"sum": "add", "prod": "mul", "any": "or", "all": "and"}
_OPCODES |= {"amax": "max", "max": "max", "amin": "min", "min": "min"}


@RULES.add("sum", "prod", "any", "all", "amax", "amin", "max.default", "min.default")
@RULES.add("prims.sum", "prims.prod", "prims.amax", "prims.amin")
def fold(call: Call, x: Tensor, dim: Axes = None, keepdim: bool = False, output_dtype: Any = None) -> Tensor:
    opcode = _OPCODES[call.name]
    is_literal = opcode in ("or", "and") or call.namespace == "prims"
    axes = [] if dim == [] and is_literal else axes_of(x, dim)
    for axis in axes if opcode in ("max", "min") else ():
        call.builder.sizes.require_at_most(1, x.shape[axis])
    x = x.unequal(0) if opcode in ("or", "and") else call.tensor(x).widened()
    return reduce(x, opcode, axes, keepdim)


@RULES.add("mean")
def mean(call: Call, x: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    return reductions.mean(call.tensor(x).widened(), axes_of(x, dim), keepdim)


@RULES.add("argmax", "argmin")
def place_of_extreme(call: Call, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    opcode: Opcode = "max" if "max" in call.name else "min"
    if dim is None or not x.rank:
        place = reductions.place_of_extreme(x.reshape([x.value.size]), opcode, 0)
        return place.reshape([1] * x.rank * keepdim)
    return reductions.place_of_extreme(x, opcode, dim, keepdim)


@RULES.add("max.dim", "min.dim")
def extreme(call: Call, x: Tensor, dim: int, keepdim: bool = False) -> list[Tensor]:
    return [fold(call, x, dim, keepdim), place_of_extreme(call, x, dim, keepdim)]


@RULES.add("softmax.int", "_softmax", "log_softmax.int", "_log_softmax")
def softmax(call: Call, x: Tensor, dim: int, *result_type: Any) -> Tensor:
    function = reductions.log_softmax if "log" in call.name else reductions.softmax
    return function(with_an_axis(call.tensor(x).widened()), [dim]).reshape(x.shape)


@RULES.add("logsumexp")
def log_sum_exp(call: Call, x: Tensor, dim: Axes, keepdim: bool = False) -> Any:
    if x.is_complex:
        return NotImplemented
    return reductions.log_sum_exp(call.tensor(x).widened(), axes_of(x, dim), keepdim)


@RULES.add("cumsum", "cumprod", "logcumsumexp")
def running(call: Call, x: Tensor, dim: int) -> Tensor:
    row = with_an_axis(call.tensor(x).widened())
    if call.name == "logcumsumexp":
        return cumulative(row, add_exponentials, dim, initial=-math.inf).reshape(x.shape)
    return cumulative(row, _OPCODES[call.name[3:]], dim).reshape(x.shape)


@RULES.add("cummax", "cummin")
def running_extreme(call: Call, x: Tensor, dim: int) -> list[Tensor]:
    row = with_an_axis(x.widened())
    best = cumulative(row, _OPCODES[call.name[3:]], dim)
    latest = cumulative(where(row.equal(best) | is_nan(row), row.iota(dim, DType.I64), 0), "max", dim)
    return [best.reshape(x.shape), latest.reshape(x.shape)]


@RULES.add(*(f"{name}.correction" for name in ("var", "std", "var_mean", "std_mean")), "prims.var")
def variance(
    call: Call, x: Tensor, dim: Axes = None, correction: Number | None = None, keepdim: bool = False, **_: Any
) -> list[Tensor]:
    axes, x = axes_of(x, dim), x.widened()
    # PyTorch keeps a running mean, which any element after an infinite one makes NaN.
    is_last = (x.iota(axis, DType.I64).equal(size_as(x, x.shape[axis] - 1, DType.I64)) for axis in axes)
    spoilt = where(functools.reduce(Tensor.__and__, is_last, call.tensor(True, DType.BOOL)), x, x + x * 0)
    middle = reductions.mean(spoilt if "mean" in call.name else x, axes, keep=True)
    squares = reduce((x - middle).squared_magnitude(), "add", axes, keepdim)
    count = size_as(squares, product(x.shape[axis] for axis in axes))
    spread = squares / (count - call.wide(1 if correction is None else correction)).apply("max", 0)
    return [spread.apply("sqrt") if call.name.startswith("std") else spread, middle.reshape(spread.shape)]


def _range(call: Call, x: Tensor, stated: Any, of_nothing: Any, margin: float) -> tuple[Tensor, Tensor]:
    """That of the data, unless one is stated. If it is a point, it gains the margin on each side."""
    low, high = map(call.wide, stated or of_nothing)
    if not stated and x.shape != (0,):
        low, high = reduce(x, "min", [0]), reduce(x, "max", [0])
    return where(low.equal(high), low - margin, low), where(low.equal(high), high + margin, high)


@RULES.add("histc")
def count_in_range(call: Call, x: Tensor, bins: Index = 100, min: float = 0, max: float = 0) -> Tensor:
    x = x.widened().reshape([x.value.size])
    low, high = _range(call, x, None if min == max else (min, max), (min, max), 1)
    count = size_as(x, bins)
    places = ((x - low) * count / (high - low)).apply("min", count - 1)
    places = where((x >= low) & (x <= high), places, count).to(DType.I64)
    return scatter_at(full(call.builder, [bins], 0, DType.I64), {0: places}, places.like(1), Tensor.__add__)


def _even_edges(call: Call, x: Tensor, bins: Index, stated: Any) -> Tensor:
    return evenly_spaced(*_range(call, x, stated, (0, 1), 0.5), bins + 1)


def _counts(points: Tensor, edges: Sequence[Tensor], weight: Tensor | None, density: bool) -> Tensor:
    """`points` is [point, axis]. The last bin of each axis holds its upper edge too."""
    places, counts = {}, full(points.builder, [each.shape[0] - 1 for each in edges], 0, points.dtype)
    for axis, each in enumerate(edges):
        x, count = points.take(1, axis), counts.shape[axis]
        at = search_sorted(each, x, is_right=True)
        is_inside = (x >= each.take(0, 0)) & (x <= each.take(0, count))
        places[axis] = where(is_inside, at.apply("min", size_as(at, count)) - 1, -1)
    weights = points.take(1, 0).like(1) if weight is None else weight.reshape(points.shape[:1])
    counts = scatter_at(counts, places, weights, Tensor.__add__)
    if density:
        counts /= counts.sum(*range(counts.rank))
        for axis, each in enumerate(edges):
            widths = each.slice(0, 1, each.shape[0]) - each.slice(0, 0, counts.shape[axis])
            counts /= widths.broadcast(counts.shape, [axis])
    return counts


@RULES.add("histogram")
def histogram(
    call: Call, x: Tensor, bins: Any = 100, range: Any = None, weight: Any = None, density: bool = False
) -> list[Tensor]:
    x = x.reshape([x.value.size])
    edges = bins if isinstance(bins, Tensor) else _even_edges(call, x, bins, range)
    return [_counts(unsqueeze(x, 1), [edges], weight, density), edges]


def _points(x: Tensor) -> Tensor:
    return x.reshape((product(x.shape[:-1]), x.shape[-1]))


@RULES.add("_histogramdd_bin_edges")
def edges_of_bins(call: Call, x: Tensor, bins: Sequence[Index], range: Any = None, **_: Any) -> list[Tensor]:
    return [
        _even_edges(call, _points(x).take(1, n), count, range and range[2 * n : 2 * n + 2])
        for n, count in enumerate(bins)
    ]


@RULES.add("_histogramdd_from_bin_cts", "_histogramdd_from_bin_tensors")
def histogram_of_points(
    call: Call, x: Tensor, bins: Any, range: Any = None, weight: Any = None, density: bool = False
) -> Tensor:
    edges = bins if isinstance(bins[0], Tensor) else edges_of_bins(call, x, bins, range)
    return _counts(_points(x), edges, weight, density)


@RULES.add("hash_tensor")
def hash_(call: Call, x: Tensor, dim: Axes = None, keepdim: bool = False, mode: int = 0) -> Tensor:
    words = x.to(DType.F64 if x.dtype.is_float else DType.I64).bitcast(DType.U64)
    return reduce(words, "xor", axes_of(x, dim), keepdim)


def _transformed(x: Tensor, kind: str, axis: int, length: Index, normalization: int) -> Tensor:
    """ATen divides by nothing, by the root of the length or by the length."""
    length = fixed(length, "the length of an FFT")
    x = move_axis(x.widened(), axis, -1)
    x = x.slice(-1, 0, length // 2 + 1) if kind == "IRFFT" else x
    scale = max(length, 1) ** (kind.startswith("I") - normalization / 2)
    y = fft(x, kind, [length])
    return move_axis(y if scale == 1 else y * scale, -1, axis)


@RULES.add("_fft_c2c")
def complex_fft(call: Call, x: Tensor, dim: Sequence[int], normalization: int, forward: bool) -> Tensor:
    for axis in dim:
        x = _transformed(x, "FFT" if forward else "IFFT", axis, x.shape[axis], normalization)
    return x


@RULES.add("_fft_r2c")
def real_fft(call: Call, x: Tensor, dim: Sequence[int], normalization: int, onesided: bool) -> Tensor:
    if not onesided:
        return complex_fft(call, complex_from(x, x.imag), dim, normalization, True)
    y = _transformed(x, "RFFT", dim[-1], x.shape[dim[-1]], normalization)
    return complex_fft(call, y, dim[:-1], normalization, True)


@RULES.add("_fft_c2r")
def inverse_real_fft(call: Call, x: Tensor, dim: Sequence[int], normalization: int, length: Index) -> Tensor:
    return _transformed(
        complex_fft(call, x, dim[:-1], normalization, False), "IRFFT", dim[-1], length, normalization
    )
