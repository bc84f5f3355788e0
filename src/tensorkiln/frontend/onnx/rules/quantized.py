"""Quantised tensors and ops on them, ONNX Runtime's too. Products keep their operands' small types."""

from __future__ import annotations

import dataclasses

from tensorkiln.base.dtypes import DType, unsigned
from tensorkiln.frontend.onnx.rules.conversions import convert
from tensorkiln.frontend.onnx.rules.indexing import gather
from tensorkiln.frontend.onnx.rules.products import oriented
from tensorkiln.frontend.onnx.rules.windows import convolution, with_bias
from tensorkiln.frontend.onnx.table import RULES, Op, along, plus, require, rule, within
from tensorkiln.frontend.onnx.tensors import dtype_of, unpack
from tensorkiln.frontend.ops.arithmetic import clamp
from tensorkiln.frontend.ops.bits import reinterpret
from tensorkiln.frontend.ops.movement import move_axis, repeat_each, reshape, swap_axes, unsqueeze
from tensorkiln.frontend.ops.products import matmul
from tensorkiln.frontend.ops.reductions import reduce
from tensorkiln.frontend.ops.tensor import Tensor, concatenate, from_array, full, where
from tensorkiln.ir import graph as g
from tensorkiln.ir.index import ceil_divide


def _spread(parameter: Tensor | None, x: Tensor, axis: int, block: int = 0) -> Tensor | None:
    """Scales or zero points, so that they broadcast to `x`."""
    if parameter is None or parameter.value.size == 1:
        return None if parameter is None else parameter.reshape(())
    (axis,) = within([axis], x.rank)
    if block:
        return repeat_each(parameter, axis, block).slice(axis, 0, x.shape[axis])
    return along(parameter, axis, x.rank)


def _dequantize(x: Tensor, scale: Tensor, zero: Tensor | None, axis: int = 0, block: int = 0) -> Tensor:
    scales, zeros = (_spread(each, x, axis, block) for each in (scale, zero))
    assert scales is not None
    y = x.to(DType.F32)
    return (y if zeros is None else y - zeros.to(DType.F32)) * scales.to(DType.F32)


def _rounded(steps: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    return clamp(plus(steps.apply("round_even"), zero), *dtype.limits).to(dtype)


def _quantize(x: Tensor, scale: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    """With one scale."""
    return _rounded(
        x / scale.reshape(()).to(x.dtype), _spread(zero, x, 0), dtype if zero is None else zero.dtype
    )


@rule("DequantizeLinear", "com.microsoft.DequantizeLinear")
def _dequantize_linear(op: Op, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    y = _dequantize(x, scale, zero, op.get("axis", 1), op.get("block_size", 0))
    return y.to(dtype_of(op["output_dtype"]) if op.get("output_dtype") else scale.dtype)


@rule("QuantizeLinear", "com.microsoft.QuantizeLinear")
def _quantize_linear(op: Op, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    dtype = dtype_of(op.get("output_dtype") or 2) if zero is None else zero.dtype
    scales, zeros = (_spread(each, x, op.get("axis", 1), op.get("block_size", 0)) for each in (scale, zero))
    assert scales is not None
    precision = dtype_of(op["precision"]) if op.get("precision") else scale.dtype
    precision = precision if precision.is_float and precision.bits > 8 else DType.F32
    steps = (x.to(precision) / scales.to(precision)).widened()
    return convert(op, plus(steps, zeros), dtype) if dtype.is_float else _rounded(steps, zeros, dtype)


@rule("DynamicQuantizeLinear")
def _quantize_dynamically(op: Op, x: Tensor) -> list[Tensor]:
    low, high = x.fold("min", 0, range(x.rank)), x.fold("max", 0, range(x.rank))
    scale = where(high.equal(low), 1, (high - low) / 255)
    zero = _rounded(-low / scale, None, DType.U8)
    return [_quantize(x, scale, zero, DType.U8), scale, zero]


def _by_row(parameter: Tensor) -> Tensor:
    return parameter.reshape(()) if parameter.value.size == 1 else along(parameter, 0, 2)


def _by_column(parameter: Tensor) -> Tensor:
    return parameter.reshape(()) if parameter.value.size == 1 else parameter


@rule("MatMulInteger")
def _integer_product(
    op: Op, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    """`(a - i)(b - j)` is multiplied out, so that the product is of bytes."""
    if a.rank == 1:
        return _integer_product(op, unsqueeze(a, 0), b, a_zero, b_zero).take(-2 if b.rank > 1 else -1, 0)
    if b.rank == 1:
        return _integer_product(op, a, unsqueeze(b, 1), a_zero, b_zero).take(-1, 0)
    y, rows = matmul(a, b, DType.I32), a.to(DType.I32).sum(-1, keep=True)
    if a_zero is not None:
        offset = _by_row(a_zero).to(DType.I32)
        y, rows = y - offset * _column_sums(b), rows - offset * op.scalar(a.shape[-1], DType.I32)
    return y if b_zero is None else y - rows * _by_column(b_zero).to(DType.I32)


def _column_sums(x: Tensor) -> Tensor:
    if isinstance(
        x.value.op, g.Constant
    ):  # No pass folds so much, and a single row would take twice as long.
        return from_array(x.builder, x.value.op.array.sum(-2, "int32", keepdims=True))
    return reduce(x.to(DType.I32), "add", [-2], keep=True)


@rule("com.microsoft.MatMulIntegerToFloat")
def _scaled_product(
    op: Op,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    scale = _by_row(a_scale).widened() * _by_column(b_scale).widened()
    return plus(_integer_product(op, a, b, a_zero, b_zero).to(DType.F32) * scale, bias).to(a_scale.dtype)


@rule("com.microsoft.DynamicQuantizeMatMul")
def _dynamic_product(
    op: Op, a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    codes, scale, zero = _quantize_dynamically(op, a)
    return _scaled_product(op, codes, b, scale, b_scale, zero, b_zero, bias)


@rule("QLinearMatMul")
def _quantized_product(op: Op, *given: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = given
    require(all(x.dtype.is_integer for x in (a, b, zero)), "only integers are supported")
    factor = _by_row(a_scale).widened() * _by_column(b_scale).widened() / _by_row(scale).widened()
    return _rounded(
        _integer_product(op, a, b, a_zero, b_zero).to(DType.F32) * factor, _by_row(zero), zero.dtype
    )


@rule("com.microsoft.QGemm")
def _quantized_gemm(op: Op, *given: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero = given[:6]
    bias, scale, zero = (*given[6:], None, None, None)[:3]
    sums = plus(_integer_product(op, oriented(op, a, "A"), oriented(op, b, "B"), a_zero, b_zero), bias)
    factor = a_scale.reshape(()) * _by_column(b_scale) * float(op.get("alpha", 1))
    if scale is None or zero is None:
        return sums.to(DType.F32) * factor
    return _rounded(sums.to(DType.F32) * (factor / scale.reshape(())), zero.reshape(()), zero.dtype)


@rule("ConvInteger")
def _integer_convolution(
    op: Op, x: Tensor, kernel: Tensor, x_zero: Tensor | None = None, kernel_zero: Tensor | None = None
) -> Tensor:
    def centred(y: Tensor, zero: Tensor | None) -> Tensor:
        offset = _spread(zero, y, 0)
        return y if offset is None else y.to(DType.I16) - offset.to(DType.I16)

    return convolution(op, centred(x, x_zero), centred(kernel, kernel_zero), DType.I32)


@rule("QLinearConv")
def _quantized_convolution(op: Op, *given: Tensor) -> Tensor:
    x, x_scale, x_zero, kernel, kernel_scale, kernel_zero, scale, zero, *bias = given
    sums = with_bias(_integer_convolution(op, x, kernel, x_zero, kernel_zero), bias[0] if bias else None)
    factor = x_scale.reshape(()) * along(kernel_scale, 1, x.rank) / scale.reshape(())
    return _rounded(sums.to(DType.F32) * factor, zero.reshape(()), zero.dtype)


_BETWEEN = ("Add", "Mul", "Sigmoid", "LeakyRelu", "Softmax", "GlobalAveragePool", "AveragePool")


@rule(*(f"com.microsoft.QLinear{kind}" for kind in _BETWEEN))
def _between_quantizations(op: Op, *given: Tensor) -> Tensor:
    """Each operand comes with its scale and zero point, and then come the result's."""
    kind = op.kind.removeprefix("QLinear")
    count = 6 if kind in ("Add", "Mul") else 3
    xs = [_dequantize(given[n], given[n + 1], given[n + 2]) for n in range(0, count, 3)]
    xs = [move_axis(x, -1, 1) if op.get("channels_last") else x for x in xs]
    attributes = {"count_include_pad": 0, "axis": -1} | op.attributes
    plain = dataclasses.replace(op, kind=kind, version=op.get("opset", 13), attributes=attributes)
    y = RULES[kind].function(plain, *xs)
    assert isinstance(y, Tensor)
    scale, *zero = given[count:]
    return _quantize(
        move_axis(y, 1, -1) if op.get("channels_last") else y,
        scale,
        zero[0] if zero else None,
        given[0].dtype,
    )


@rule("com.microsoft.QLinearConcat")
def _quantized_concatenation(op: Op, scale: Tensor, zero: Tensor, *given: Tensor) -> Tensor:
    xs = [_dequantize(given[n], given[n + 1], given[n + 2]) for n in range(0, len(given), 3)]
    return _quantize(concatenate(xs, op.axis(xs[0].rank)), scale, zero, zero.dtype)


def _unpacked(x: Tensor, bits: int) -> Tensor:
    """Each byte along the last axis as its codes, the low bits first."""
    require(x.dtype is DType.U8, "its packed data must be uint8")
    if bits == 8:
        return x
    if isinstance(x.value.op, g.Constant):
        return from_array(x.builder, unpack(x.value.op.array, unsigned(bits)))
    return reinterpret(x, unsigned(bits)).reshape((*x.shape[:-1], x.shape[-1] * (8 // bits)))


@rule("com.microsoft.MatMulNBits")
def _blocked_product(
    op: Op,
    a: Tensor,
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    depth, width, block, bits = op["K"], op["N"], op["block_size"], op.choice("bits", 4, 2, 8)
    require(groups is None and not op.get("weight_prepacked"), "reordered weights are not supported")
    blocks = ceil_divide(depth, block)
    codes = _unpacked(packed, bits).reshape((width, blocks, block))
    if zeros is None:
        zeros = full(op.builder, (width, blocks), 1 << bits - 1, codes.dtype)
    elif not zeros.dtype.is_float:
        zeros = reshape(_unpacked(zeros, bits), (width, -1)).slice(1, 0, blocks)
    offsets, factors = (x.reshape((width, blocks, 1)).to(DType.F32) for x in (zeros, scales))
    weights = ((codes.to(DType.F32) - offsets) * factors).reshape((width, blocks * block)).slice(1, 0, depth)
    return plus(matmul(a, swap_axes(weights, 0, 1), DType.F32), bias).to(a.dtype)


@rule("com.microsoft.GatherBlockQuantized")
def _gather_blocks(
    op: Op, codes: Tensor, positions: Tensor, scales: Tensor, zeros: Tensor | None = None
) -> Tensor:
    (picked,), (axis,) = (
        within([op.get(*x)], codes.rank) for x in (("gather_axis", 0), ("quantize_axis", 1))
    )
    block = op.get("block_size", 128)
    if codes.dtype is DType.U8:
        bits = op.choice("bits", 4, 2, 8)
        middle = full(op.builder, scales.shape, 1 << bits - 1, DType.U8)
        codes, zeros = (
            _unpacked(codes, bits),
            middle if zeros is None else _unpacked(zeros, bits).slice(-1, 0, scales.shape[-1]),
        )
    if axis == picked:
        return gather(op, _dequantize(codes, scales, zeros, axis, block), picked, positions).to(scales.dtype)
    codes, factors = (gather(op, x, picked, positions) for x in (codes, scales))
    zeros = None if zeros is None else gather(op, zeros, picked, positions)
    return _dequantize(codes, factors, zeros, axis + (positions.rank - 1) * (axis > picked), block).to(
        scales.dtype
    )
