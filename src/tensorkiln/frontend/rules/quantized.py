"""Ops on quantized types, as the specification defines them: dequantize, compute in floats, quantize."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.ops.tensor import Item, Tensor, from_array
from tensorkiln.frontend.reading.program import QUANTIZED, Instruction, TensorType
from tensorkiln.frontend.reading.quantization import Quantization
from tensorkiln.frontend.refusals import UnsupportedError
from tensorkiln.frontend.translator import Rules, Translator

RULES = Rules()

# These only move the stored integers about. So do the ops with regions, whose bodies do any arithmetic.
_ON_STORAGE = {
    *("constant", "bitcast_convert", "get_dimension_size", "optimization_barrier", "custom_call"),
    *("broadcast", "broadcast_in_dim", "dynamic_broadcast_in_dim", "reshape", "dynamic_reshape", "transpose"),
    *("slice", "dynamic_slice", "real_dynamic_slice", "dynamic_update_slice", "reverse", "concatenate"),
    *("pad", "dynamic_pad", "gather", "dynamic_gather", "tuple", "get_tuple_element"),
}


def _quantization(type: object) -> Quantization | None:
    return type.quantization if isinstance(type, TensorType) else None


def _parameters(x: Tensor, quantization: Quantization) -> list[Tensor]:
    """The scale and the zero point of each element, as floats of `x`'s type."""
    axis, dtype = quantization.axis, x.dtype.numpy
    scales = np.array(quantization.scales).astype(quantization.expressed.numpy).astype(dtype)
    tables = [from_array(x.builder, row) for row in (scales, np.array(quantization.zero_points, dtype))]
    return [table.reshape(()) if axis is None else table.broadcast(x.shape, [axis]) for table in tables]


def _dequantize(x: Tensor, quantization: Quantization | None) -> Tensor:
    if quantization is None:
        return x
    x = x.to(DType.F64 if quantization.expressed is DType.F64 else DType.F32)
    scale, zero_point = _parameters(x, quantization)
    return ((x - zero_point) * scale).to(quantization.expressed)


def _quantize(x: Tensor, quantization: Quantization | None) -> Tensor:
    if quantization is None:
        return x
    x, (least, greatest) = x.widened(), quantization.limits
    scale, zero_point = _parameters(x, quantization)
    clamped = (x / scale + zero_point).apply("max", least).apply("min", greatest)
    return clamped.apply("round_even").to(quantization.storage)


@RULES.add(QUANTIZED)
def quantized(translator: Translator, op: Instruction, *operands: Tensor) -> Item | list[Any]:
    name = op.mlir.name.replace("uniform_quantize", "convert").replace("uniform_dequantize", "convert")
    rule, op = translator.rules.get(name), replace(op, name=name)
    if rule is None:
        raise UnsupportedError("this op is not supported")
    given = [_quantization(translator.program.declared_type(value.type)) for value in op.mlir.operands]
    if name in ("stablehlo.reduce", "stablehlo.reduce_window"):  # The body may work in a wider type.
        pairs = zip(operands, given, map(_quantization, op.blocks[0].types), strict=True)
        operands = tuple(x if old == new else _quantize(_dequantize(x, old), new) for x, old, new in pairs)
    if op.blocks or name.removeprefix("stablehlo.") in _ON_STORAGE:
        return rule(translator, op, *operands)
    wanted = [_quantization(type) for type in op.types]
    types = [
        TensorType(new.expressed, type.shape) if new else type
        for type, new in zip(op.types, wanted, strict=True)
    ]
    result = rule(translator, replace(op, types=types), *map(_dequantize, operands, given))
    results: list[Any] = result if isinstance(result, list) else [result]
    return list(map(_quantize, results, wanted))
