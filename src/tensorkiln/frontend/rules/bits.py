"""Ops on the bit patterns of elements."""

from __future__ import annotations

import math

from tensorkiln.frontend.ops.bits import FRACTION_BITS, as_bits, binary_logarithm, reinterpret
from tensorkiln.frontend.ops.tensor import Tensor, deinterleave, interleave, part_type, where
from tensorkiln.frontend.reading.program import Instruction
from tensorkiln.frontend.refusals import UnsupportedError
from tensorkiln.frontend.translator import Rules, Translator

RULES = Rules()


@RULES.add("bitcast_convert")
def bitcast_convert(translator: Translator, op: Instruction, x: Tensor) -> Tensor:
    if not x.is_complex:
        return reinterpret(x, op.dtype)
    return x if x.dtype is op.dtype else deinterleave(reinterpret(interleave(x), part_type(op.dtype)))


@RULES.add("log2")
def log2(translator: Translator, op: Instruction, x: Tensor) -> Tensor:
    return binary_logarithm(x).to(op.dtype)


@RULES.add("reduce_precision")
def reduce_precision(translator: Translator, op: Instruction, x: Tensor) -> Tensor:
    """Rounds the mantissa to even; then what the exponent cannot hold becomes infinite or zero."""
    if x.is_complex:
        raise UnsupportedError("it is not defined for complex numbers")
    exponent_bits, mantissa_bits, dtype = op.value("exponent_bits"), op.value("mantissa_bits"), x.dtype
    if dtype.bits < 16:  # These have irregular infinities and NaNs.
        x = x.widened()
    bits, fraction = as_bits(x), FRACTION_BITS[x.dtype]
    own_exponent_bits = x.dtype.bits - 1 - fraction
    if (dropped := fraction - mantissa_bits) > 0:
        bits = (bits + ((bits >> dropped) & 1) + ((1 << dropped - 1) - 1)) & -(1 << dropped)
    if exponent_bits < own_exponent_bits:
        all_ones, bias, reach = (
            (1 << own_exponent_bits) - 1,
            (1 << own_exponent_bits - 1) - 1,
            (1 << exponent_bits - 1) - 1,
        )
        exponent, sign = (bits >> fraction) & all_ones, bits & 1 << x.dtype.bits - 1
        bits = where(
            exponent > bias + reach, sign | all_ones << fraction, where(exponent <= bias - reach, sign, bits)
        )
    # Without a mantissa bit there is no NaN.
    return where(x.unequal(x), x if mantissa_bits else math.inf, bits.bitcast(x.dtype)).to(dtype)
