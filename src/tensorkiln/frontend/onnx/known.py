"""Reads what depends on sizes alone, also where exporters compute it in floats, as in `int(0.5 * height)`."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.shapes.size_arithmetic import UNDERSTOOD, SizeArithmetic
from tensorkiln.ir import graph as g
from tensorkiln.ir import index as ix
from tensorkiln.ir.graph import Value
from tensorkiln.ir.in_numpy import ARITHMETIC, IN_NUMPY
from tensorkiln.ir.index import Index

_ON_NUMBERS = ARITHMETIC | {"pow", "floor", "ceil", "round_even"}
_LARGEST_DENOMINATOR = 4096


@dataclass(frozen=True)
class _Ratio:
    """A float that depends on run-time sizes, which are taken to be small enough to be exact as floats."""

    top: Index
    bottom: Index = 1  # Positive.
    is_exact: bool = True
    # How far it was off before its last rounding, in what that rounding surely mends. NaN if unknown.
    error: float = 0


class Known(SizeArithmetic):
    """Elements are indices, or for float types numbers and ratios."""

    def _understands(self, value: Value) -> bool:
        return isinstance(value.op, (*UNDERSTOOD, g.Gather, g.Reduce))

    def _compute(self, value: Value) -> Any:
        inputs = [self._known[operand] for operand in value.operands]
        if any(array is None for array in inputs):
            return None
        shape: Any = value.shape
        match value.op:
            case g.Constant(array) if value.dtype.is_float:
                return array.astype(np.float64).astype(object)
            case g.Gather(axes):
                return _gather(inputs[0], axes, inputs[1:], shape)
            case g.Reduce():
                return self._reduce(value, inputs)
        return super()._compute(value)

    def _reduce(self, value: Value, inputs: list[Any]) -> Any:
        assert value.node
        combiner = value.node.regions[0].results[0].op
        if len(inputs) != 2 or value.shape != (1,) * value.rank or not isinstance(combiner, g.Elementwise):
            return None

        def combine(total: Any, x: Any) -> Any:
            pair = [np.array([each], object) for each in (total, x)]
            return None if total is None else (self._elementwise(value, combiner.opcode, pair) or [None])[0]

        total = functools.reduce(combine, inputs[0].flat, inputs[1].item())
        return None if total is None else np.array([total], object).reshape([1] * value.rank)

    def _elementwise(self, value: Value, opcode: str, inputs: list[Any]) -> list[Any] | None:
        source = value.operands[-1].dtype
        if not (source.is_float or value.dtype.is_float):
            return super()._elementwise(value, opcode, inputs)
        results = []
        for row in zip(*(array.flat for array in inputs), strict=True):
            if all(isinstance(x, int | float) for x in row):
                results.append(_of_numbers(opcode, row, value.dtype))
            else:
                results.append(self._of_ratios(opcode, row, source, value.dtype))
        return None if any(x is None for x in results) else results

    def _of_ratios(self, opcode: str, row: tuple[Any, ...], source: DType, dtype: DType) -> Any:
        if opcode == "select":
            return row[2 - row[0]] if isinstance(row[0], int) else None
        ratios = [x for x in (_as_ratio(x, source) for x in row) if x]
        if len(ratios) < len(row) or dtype.is_narrow:
            return None
        a, b = ratios[0], ratios[-1]
        is_exact = a.is_exact and b.is_exact
        unknown = 0 if is_exact else math.nan
        match opcode:
            case "convert" if dtype.is_float:
                return _Ratio(a.top, a.bottom, is_exact, unknown)
            case "convert" if dtype.bits >= 32:
                above, below = (self._sizes.simplify(ix.maximum(x, 0)) for x in (a.top, -a.top))
                return self._floor(a, above, 1) - below // a.bottom
            case "floor":
                return _Ratio(self._floor(a, a.top, 1))
            case "ceil":
                return _Ratio(self._floor(a, a.top + a.bottom - 1, -1))
            case "neg":
                return _Ratio(-a.top, a.bottom, is_exact, unknown)
            case "add" | "sub" | "min" | "max":
                top = self._apply(opcode, a.top * b.bottom, b.top * a.bottom)
                return _Ratio(self._sizes.simplify(top), a.bottom * b.bottom, is_exact, unknown)
            case "mul":
                is_plain = any(x.is_exact and isinstance(y.top, int) for x, y in ((a, b), (b, a)))
                error = a.error + b.error if is_plain else unknown
                return _Ratio(a.top * b.top, a.bottom * b.bottom, is_exact, error)
            case "div" if b.top != 0 and self._sizes.is_at_most(0, b.top):
                self._sizes.require_at_most(1, b.top)
                error = -b.error if a.is_exact and isinstance(b.top, int) else unknown
                is_exact = is_exact and isinstance(b.top, int) and b.top.bit_count() == 1
                return _Ratio(a.top * b.bottom, a.bottom * b.top, is_exact, error)
            case "eq" | "ne" | "lt" | "le" | "gt" | "ge" if is_exact:
                return self._apply(opcode, a.top * b.bottom, b.top * a.bottom)
        return None

    def _floor(self, x: _Ratio, top: Index, direction: int) -> Index:
        """Where the ratio is whole, the float may lie just beside it. Such sizes are then turned down."""
        if not x.error * direction >= -1:
            self._sizes.require(
                x.top % x.bottom - 1,
                f"{self._sizes.place} computes a size as {{0}}/{{1}} in floats, whose rounding decides it; "
                "compile for these sizes with `shapes`",
                (x.top, x.bottom),
            )
        return top // x.bottom


def _of_numbers(opcode: str, row: tuple[Any, ...], dtype: DType) -> int | float | None:
    if opcode not in _ON_NUMBERS:
        return None
    with np.errstate(all="ignore"):  # For these ops, to round twice by way of f64 is to round once.
        result = np.float64(IN_NUMPY[opcode](*map(np.float64, row)))
        if dtype.is_float:
            return float(result.astype(dtype.numpy))
    if dtype is DType.BOOL:
        return int(result != 0)
    return int(result) if dtype.limits[0] <= result < dtype.limits[1] + 1 else None


def _as_ratio(x: Any, dtype: DType) -> _Ratio | None:
    """A constant is read as the simple fraction that it was rounded from."""
    if not isinstance(x, float):
        return x if isinstance(x, _Ratio) else _Ratio(x)
    if not math.isfinite(x) or dtype.is_narrow:
        return None
    simple = Fraction(x).limit_denominator(_LARGEST_DENOMINATOR)
    if float(np.array(float(simple)).astype(dtype.numpy)) != x:
        return None
    error = float((Fraction(x) / simple - 1) * 2 ** (np.finfo(dtype.numpy).nmant + 2)) if x else 0
    return _Ratio(simple.numerator, simple.denominator, error == 0, error)


def _gather(x: Any, axes: tuple[int, ...], starts: list[Any], shape: tuple[int, ...]) -> Any:
    if not all(isinstance(start, int) for array in starts for start in array.flat):
        return None
    result, window = np.empty(shape, object), shape[len(shape) - x.ndim :]
    for at in np.ndindex(starts[0].shape):
        spans = [slice(size) for size in window]
        for axis, array in zip(axes, starts, strict=True):
            first = min(max(array[at], 0), x.shape[axis] - window[axis])
            spans[axis] = slice(first, first + window[axis])
        result[at] = x[tuple(spans)]
    return result
