"""Recognises constants, and folds small ones. Folding covers only ops whose result is exactly defined."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkiln.base.dtypes import DType
from tensorkiln.ir import graph as g
from tensorkiln.ir.contents import Array
from tensorkiln.ir.graph import Type, Value
from tensorkiln.ir.in_numpy import BITWISE, IN_NUMPY
from tensorkiln.ir.index import bounds, product
from tensorkiln.ir.opcodes import COMPARISONS, Opcode
from tensorkiln.ir.scalar import from_bits

# Larger results would grow the file, and a kernel computes them about as fast as it would read them.
FOLDED_ELEMENTS = 4096

_ON_BITS = ("bitcast", "select", "neg", "abs")
_EXACT = {"add", "mul", "select", *BITWISE, *COMPARISONS}
_EXACT_ON_BOOLS = _EXACT | {"max", "min"}
_EXACT_ON_INTEGERS = _EXACT_ON_BOOLS | {"sub", "neg", "abs"}
_EXACT_ON_FLOATS = _EXACT | {"sub", "neg", "abs", "div", "sqrt", "floor", "ceil"}


def splat_of(value: Value) -> Value | None:
    """The scalar in every element, which need not be a constant."""
    if value.rank == 0:
        return value
    return value.operands[0] if value.op == g.Broadcast(()) else None


def number_of(value: Value) -> int | float | None:
    """The constant in every element."""
    scalar = splat_of(value)
    return from_bits(scalar.op.bits, value.dtype) if scalar and isinstance(scalar.op, g.Scalar) else None


def is_widening(value: Value) -> bool:
    return (
        value.op == g.Elementwise("convert")
        and value.operands[0].dtype.is_narrow
        and not value.dtype.is_narrow
    )


def static(shape: Sequence[Any]) -> tuple[int, ...] | None:
    return tuple(shape) if all(isinstance(size, int) for size in shape) else None


def _array_of(value: Value) -> Array | None:
    if isinstance(value.op, g.Constant):
        return value.op.array if value.op.array.size <= FOLDED_ELEMENTS else None
    scalar, shape = splat_of(value), static(value.shape)
    if scalar is None or not isinstance(scalar.op, g.Scalar) or shape is None:
        return None
    array = np.array(scalar.op.bits, f"u{value.dtype.itemsize}").view(value.dtype.numpy)
    return np.broadcast_to(array, shape) if shape else array


def move(op: g.Op, array: Array, shape: tuple[int, ...]) -> Array | None:
    """A reshape, transpose or slice of an array."""
    match op:
        case g.Reshape():
            return array.reshape(shape)
        case g.Transpose(order):
            return array.transpose(order)
        case g.Slice(starts, steps) if (begins := static(starts)) is not None:
            open_ended = array[
                tuple(slice(start, None, step) for start, step in zip(begins, steps, strict=True))
            ]
            return open_ended[tuple(slice(size) for size in shape)]
    return None


def fold(op: g.Op, operands: Sequence[Value], type: Type) -> Array | None:
    for operand in operands:
        if not isinstance((splat_of(operand) or operand).op, (g.Scalar, g.Constant)):
            return None
    shape = static(type.shape)
    if not operands or shape is None or bounds(product(shape))[1] > FOLDED_ELEMENTS:
        return None
    arrays = []
    for operand in operands:
        if (array := _array_of(operand)) is None:
            return None
        arrays.append(array)
    if isinstance(op, g.Concatenate):
        return np.concatenate(arrays, op.axis)
    if not isinstance(op, g.Elementwise):
        return move(op, arrays[0], shape)
    with np.errstate(all="ignore"):
        result = _elementwise(op.opcode, arrays, operands[-1].dtype, type.dtype)
        if result is None or (op.opcode not in _ON_BITS and any(map(_has_subnormals, [*arrays, result]))):
            return None
    return np.asarray(result)


def _has_subnormals(array: Array) -> bool:
    """They are left to the kernel, which may have been asked to flush them."""
    if array.dtype not in (np.float32, np.float64):
        return False
    return bool(((array != 0) & (abs(array) < np.finfo(array.dtype).smallest_normal)).any())


def _elementwise(opcode: Opcode, arrays: list[Array], source: DType, dtype: DType) -> Any:
    if opcode == "convert":
        return _convert(arrays[0], source, dtype)
    if source.is_narrow or dtype.is_narrow:
        return None
    if opcode == "bitcast":
        return np.array(arrays[0]).view(dtype.numpy)
    exact = (
        _EXACT_ON_FLOATS
        if source.is_float
        else _EXACT_ON_BOOLS
        if source is DType.BOOL
        else _EXACT_ON_INTEGERS
    )
    return IN_NUMPY[opcode](*arrays) if opcode in exact else None


def _convert(array: Array, source: DType, dtype: DType) -> Array | None:
    is_half = {source, dtype} in ({DType.F32, DType.F16}, {DType.F32, DType.BF16})
    if (source.is_narrow or dtype.is_narrow) and not is_half:
        return None
    if source.is_float and dtype.is_integer:  # NumPy does not saturate.
        low, high = dtype.limits
        if not ((array > low / 2 - 1) & (array < high / 2)).all():
            return None
    return array.astype(dtype.numpy)
