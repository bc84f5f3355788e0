"""TensorFlow's elementwise functions, where they are more than one core op or differ from StableHLO's."""

from __future__ import annotations

from tensorkiln.base.dtypes import DType, unsigned
from tensorkiln.frontend.ops import complex_math
from tensorkiln.frontend.ops.arithmetic import has_other_sign
from tensorkiln.frontend.ops.tensor import Tensor, part_type, where

_SELU_SCALE = 1.0507009873554804934193349852946
_SELU_ALPHA = 1.6732632423543772848170429916717


def sign(x: Tensor) -> Tensor:
    return complex_math.sign(x) if x.is_complex else x.apply("sign")


def floored_quotient(x: Tensor, y: Tensor) -> Tensor:
    quotient = x / y
    if x.dtype.is_float:
        return quotient.apply("floor")
    if not x.dtype.is_signed:
        return quotient
    return where(has_other_sign(x - quotient * y, y) & y.unequal(0), quotient - 1, quotient)


def squared_difference(x: Tensor, y: Tensor) -> Tensor:
    """For complex numbers, the difference times its conjugate."""
    return (x - y).squared_magnitude().to(x.dtype)


def shift_amount(y: Tensor) -> Tensor:
    """Clamped to the width, where StableHLO would shift every bit out."""
    return y.apply("max", 0).apply("min", y.dtype.bits - 1)


def elu(x: Tensor) -> Tensor:
    return where(x > 0, x, x.apply("expm1"))


def selu(x: Tensor) -> Tensor:
    return where(x > 0, _SELU_SCALE * x, _SELU_SCALE * _SELU_ALPHA * x.apply("expm1"))


def cast(x: Tensor, dtype: DType, truncate: bool) -> Tensor:
    """With `truncate`, a float drops the digits that the new type lacks, rather than rounding."""
    old, new = x.value.dtype, part_type(dtype)
    if not (truncate and old.is_float and new.is_float):
        return x.to(dtype)
    surplus = _fraction_bits(old) - _fraction_bits(new)
    if surplus <= 0:
        return x.to(dtype)
    word = unsigned(old.bits)

    def cut(part: Tensor) -> Tensor:
        kept = (part.bitcast(word) & (1 << old.bits) - (1 << surplus)).bitcast(old)
        return where(part.unequal(part), part, kept)  # A NaN may have its only set digit among the dropped.

    return x.map(lambda part: cut(Tensor(x.builder, part)).value).to(dtype)


def _fraction_bits(dtype: DType) -> int:
    import ml_dtypes  # Late, since importing it can take longer than a compile.

    return int(ml_dtypes.finfo(dtype.numpy).nmant)  # type: ignore[no-untyped-call]
