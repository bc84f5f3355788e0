"""Constants, and changes of the element type."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.onnx.table import Op, require, rule
from tensorkiln.frontend.onnx.tensors import NO_STRINGS, dtype_of
from tensorkiln.frontend.ops.arithmetic import clamp
from tensorkiln.frontend.ops.tensor import Tensor, from_array, full, where


@rule("Constant")
def _constant(op: Op) -> Tensor:
    ((name, value),) = op.attributes.items()
    require("string" not in name, NO_STRINGS)
    require("sparse" not in name, "it is sparse; store it as a dense tensor")
    return from_array(
        op.builder, np.asarray(value, np.float32 if "float" in name else np.int64 if "int" in name else None)
    )


@rule("ConstantOfShape", needs=[0])
def _constant_of_shape(op: Op, shape: Tensor) -> Tensor:
    return from_array(op.builder, op.get("value", np.zeros(1, np.float32)).reshape(())).broadcast(
        op.sizes(shape)
    )


@rule("EyeLike")
def _eye(op: Op, x: Tensor) -> Tensor:
    rows, columns = x.shape
    plane = full(op.builder, (rows, columns), 0, DType.I64)
    is_on = (plane.iota(1, DType.I64) - plane.iota(0, DType.I64)).equal(op["k"])
    return is_on.to(dtype_of(op["dtype"]) if op.get("dtype") else x.dtype)


@rule("BitCast")
def _bitcast(op: Op, x: Tensor) -> Tensor:
    dtype = dtype_of(op["to"])
    if DType.BOOL in (x.dtype, dtype):  # To ONNX it is a byte.
        return x.to(DType.U8).bitcast(dtype) if x.dtype is DType.BOOL else x.bitcast(DType.U8).unequal(0)
    require(not (x.is_complex or dtype.is_complex), "complex numbers are not supported")
    return x.bitcast(dtype)


@rule("Cast", "CastLike")
def _cast(op: Op, x: Tensor, model: Tensor | None = None) -> Tensor:
    return convert(op, x, dtype_of(op["to"]) if model is None else model.dtype)


def convert(op: Op, x: Tensor, dtype: DType) -> Tensor:
    if dtype is x.dtype:
        return x
    if dtype is DType.BOOL:
        return x.widened().unequal(0)
    if dtype.is_integer and dtype.is_narrow and x.dtype.is_float:
        whole, (least, greatest) = x.to(DType.I32), dtype.limits
        return where((whole >= least) & (whole <= greatest), whole, 0).to(dtype)  # As ONNX's reference does.
    if dtype.is_float and dtype.bits <= 8:
        x = x if x.dtype is DType.F64 else x.to(DType.F32)
        if dtype is DType.F8E8M0FNU:
            return _power_of_two(op, x.to(DType.F32))
        if op.get("saturate", 1):
            largest = float(ml_dtypes.finfo(dtype.numpy).max)  # type: ignore[no-untyped-call]
            x = clamp(x, -largest, largest)
    return x.to(dtype)


def _power_of_two(op: Op, x: Tensor) -> Tensor:
    """The result is the exponent's bits, after a carry from the fraction."""
    carry = {"up": (1 << 23) - 1, "nearest": 1 << 22, "down": 0}[
        op.choice("round_mode", "up", "nearest", "down")
    ]
    least, greatest = 2.0**-127, 2.0**127
    exponent = where(x <= least, 0, (clamp(x, least, greatest).bitcast(DType.U32) + carry) >> 23)
    is_nan = x.unequal(x) if op.get("saturate", 1) else ~((x >= least) & (x <= greatest))
    return where(is_nan, 255, exponent).to(DType.U8).bitcast(DType.F8E8M0FNU)
