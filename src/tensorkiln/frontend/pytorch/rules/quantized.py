"""Products with quantised weights, and `quantized_decomposed`. A pass keeps the codes small afterwards."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.ops.arithmetic import clamp
from tensorkiln.frontend.ops.bits import reinterpret
from tensorkiln.frontend.ops.movement import repeat_each, reshape
from tensorkiln.frontend.ops.products import einsum
from tensorkiln.frontend.ops.tensor import Tensor, concatenate, from_array, where
from tensorkiln.frontend.pytorch.numbers import Number
from tensorkiln.frontend.pytorch.table import Call, Rules
from tensorkiln.ir import graph as g

RULES = Rules()
# A 4-bit matrix is packed in blocks of rows, for the CPU that PyTorch runs on: so many rows, and whether a
# byte pairs the halves of a block or neighbouring rows. The tensor does not say which; we assume this CPU's.
_BLOCKS = {"AVX512": (64, True), "AVX2": (32, True)}
_PLAIN_BLOCKS = 32, False


def _decomposed(*names: str) -> list[str]:
    return [f"quantized_decomposed.{name}" for name in names]


def _constant(x: Tensor) -> np.ndarray[Any, Any] | None:
    return x.value.op.array if isinstance(x.value.op, g.Constant) else None


@RULES.add("_weight_int8pack_mm")
def int8_product(call: Call, x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    weight = codes.to(DType.F32) * reshape(scales.to(DType.F32), [-1, 1])
    return einsum("mk,nk->mn", [x, weight], DType.F32)


@RULES.add("_weight_int4pack_mm_for_cpu")
def int4_product(call: Call, x: Tensor, packed: Tensor, group: int, parameters: Tensor) -> Tensor:
    codes = _unpacked(packed)
    scales, offsets = (parameters.take(2, n).to(DType.F32).transpose([1, 0]) for n in range(2))
    weight = (codes.to(DType.F32) - 8) * repeat_each(scales, 1, group) + repeat_each(offsets, 1, group)
    return einsum("mk,nk->mn", [x, weight], DType.F32)


def _unpacked(packed: Tensor) -> Tensor:
    """Each block lies transposed. A last, short one always pairs neighbours."""
    size, pairs_halves = _BLOCKS.get(torch.backends.cpu.get_cpu_capability(), _PLAIN_BLOCKS)
    rows, depth = packed.shape[0], 2 * packed.shape[1]
    assert isinstance(rows, int), "the number of rows must be fixed"
    whole, array, parts = rows - rows % size, _constant(packed), []
    for start, end, height, by_halves in ((0, whole, size, pairs_halves), (whole, rows, rows - whole, False)):
        if start == end:
            continue
        if array is None:
            pairs: Any = reinterpret(packed.slice(0, start, end), DType.U4)
        else:
            pairs = np.stack([array[start:end] & 15, array[start:end] >> 4], -1).view(DType.U4.numpy)
        blocks = pairs.reshape(((end - start) // height, depth, height // 2, 2))
        ordered = blocks.transpose((0, 3, 2, 1) if by_halves else (0, 2, 3, 1))
        parts.append(ordered.reshape((end - start, depth)))
    return concatenate(parts, 0) if array is None else from_array(packed.builder, np.concatenate(parts))


def _spread(call: Call, parameter: Number, x: Tensor, detail: int | None, dtype: DType) -> Tensor:
    """Scales or zero points, so that they broadcast to `x`. `detail` is the channel's axis or the group."""
    values = call.tensor(parameter, dtype)
    if call.name.endswith("channel"):
        assert detail is not None
        return values.broadcast(x.shape, [detail % x.rank])
    if call.name.endswith("group"):
        assert detail is not None
        values = reshape(values, [*x.shape[:-1], -1])
        return values if values.shape[-1] == 1 else repeat_each(values, -1, detail)
    return values.reshape(()) if call.name.endswith("tensor") else values


def _quantize(
    call: Call, x: Tensor, scale: Number, zero: Number, low: Number, high: Number, detail: int | None = None
) -> Tensor:
    """With PyTorch's types and order of operations, since any other rounds some values to the next code."""
    given = scale.dtype if isinstance(scale, Tensor) and not call.name.endswith("tensor") else None
    inverse = 1 / _spread(call, scale, x, detail, given.wide if given else DType.F64)
    dtype = DType.F64 if DType.F64 in (given, x.dtype) else DType.F32
    factor, offset = inverse.to(given or dtype).to(dtype), _spread(call, zero, x, detail, dtype)
    if call.name.endswith(("tensor", "channel")):
        steps = (x.to(dtype) * factor).apply("round_even") + offset
    else:
        narrow = x.dtype if x.dtype is given else dtype
        steps = (
            ((x.to(dtype) * factor).to(narrow).to(dtype) + offset).to(narrow).to(dtype).apply("round_even")
        )
    return clamp(steps, call.tensor(low, dtype).reshape(()), call.tensor(high, dtype).reshape(()))


def _dequantize(
    call: Call, x: Tensor, scale: Number, zero: Number | None, detail: int | None = None
) -> Tensor:
    y = _narrowed(x).to(dtype := call.dtype.wide)
    y = y if zero is None else y - _spread(call, zero, x, detail, dtype)
    return y * _spread(call, scale, x, detail, dtype)


def _narrowed(codes: Tensor) -> Tensor:
    """PyTorch keeps 4-bit codes in whole bytes."""
    if (array := _constant(codes)) is not None and array.size and codes.dtype.is_integer:
        for dtype in DType.I4, DType.U4:
            if dtype.limits[0] <= array.min() and array.max() <= dtype.limits[1]:
                return from_array(codes.builder, array.astype(dtype.numpy))
    return codes


@RULES.add(*_decomposed("quantize_per_tensor", "quantize_per_token"))
def quantize(
    call: Call, x: Tensor, scale: Number, zero: Number, low: Number, high: Number, *_: Any
) -> Tensor:
    return _quantize(call, x, scale, zero, low, high)


@RULES.add(*_decomposed("quantize_per_channel"))
def quantize_channels(
    call: Call, x: Tensor, scales: Tensor, zeros: Tensor, axis: int, low: int, high: int, *_: Any
) -> Tensor:
    return _quantize(call, x, scales, zeros, low, high, axis)


@RULES.add(*_decomposed("quantize_per_channel_group"))
def quantize_groups(
    call: Call, x: Tensor, scales: Tensor, zeros: Tensor, low: int, high: int, dtype: Any, group_size: int
) -> Tensor:
    return _quantize(call, x, scales, zeros, low, high, group_size)


@RULES.add(*_decomposed("dequantize_per_tensor", "dequantize_per_token"))
def dequantize(call: Call, x: Tensor, scale: Number, zero: Number, *_: Any, out_dtype: Any = None) -> Tensor:
    return _dequantize(call, x, scale, zero)


@RULES.add(*_decomposed("dequantize_per_channel"))
def dequantize_channels(
    call: Call, x: Tensor, scales: Tensor, zeros: Tensor | None, axis: int, *_: Any, out_dtype: Any = None
) -> Tensor:
    return _dequantize(call, x, scales, zeros, axis)


@RULES.add(*_decomposed("dequantize_per_channel_group"))
def dequantize_groups(call: Call, x: Tensor, scales: Tensor, zeros: Tensor | None, *others: Any) -> Tensor:
    _low, _high, _dtype, group_size, _result_type = others
    return _dequantize(call, x, scales, zeros, group_size)


def _range_with_zero(x: Tensor, axes: list[int]) -> tuple[Tensor, Tensor]:
    return x.widened().fold("min", 0, axes, keep=True), x.widened().fold("max", 0, axes, keep=True)


@RULES.add(*_decomposed("choose_qparams", "choose_qparams_symmetric"))
def choose(call: Call, x: Tensor, low: int, high: int, eps: float, dtype: Any) -> list[Tensor]:
    least, most = (end.reshape([1]) for end in _range_with_zero(x, list(range(x.rank))))
    if call.name.endswith("symmetric"):
        scale = clamp(most.apply("max", -least) / ((high - low) / 2), eps, None)
        return [scale, scale.like(128 if dtype is torch.uint8 else 0)]
    scale = clamp((most - least) / (high - low), eps, None)
    return [scale, clamp(low - (least / scale).apply("round_even"), low, high)]


@RULES.add(*_decomposed("choose_qparams_per_token"))
def choose_for_tokens(call: Call, x: Tensor, dtype: Any) -> list[Tensor]:
    assert dtype is torch.int8, "PyTorch defines it only for int8"
    scales = abs(x.widened()).fold("max", 1e-5, [-1], keep=True) / 127
    return [scales, scales.like(0)]


@RULES.add(*_decomposed("choose_qparams_per_token_asymmetric", "_choose_qparams_per_token_asymmetric_impl"))
def choose_asymmetric_for_tokens(call: Call, x: Tensor, dtype: Any) -> list[Tensor]:
    (least, most), (low, high) = _range_with_zero(x, [-1]), DType.I8.limits
    scales = clamp((most - least) / (high - low), float(np.finfo(np.float32).eps), None)
    below, above = least / scales, most / scales
    zeros = where((low + below) + (high + above) > 0, low - below, high - above)
    return [scales, clamp(zeros, low, high).apply("round_even")]
