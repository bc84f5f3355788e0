"""The bit patterns of elements."""

from __future__ import annotations

import functools
import math

from tensorkiln.base.dtypes import DType, signed, unsigned
from tensorkiln.frontend.ops import complex_math
from tensorkiln.frontend.ops.tensor import Tensor, where

FRACTION_BITS = {DType.F16: 10, DType.BF16: 7, DType.F32: 23, DType.F64: 52}


def as_bits(x: Tensor) -> Tensor:
    return x if x.dtype is DType.BOOL else x.bitcast(unsigned(x.dtype.bits))


def _from_low_bits(bits: Tensor, dtype: DType) -> Tensor:
    return (bits & 1).unequal(0) if dtype is DType.BOOL else bits.to(unsigned(dtype.bits)).bitcast(dtype)


def reinterpret(x: Tensor, dtype: DType) -> Tensor:
    """An element splits along a new last axis, or that axis joins into one; the low bits come first."""
    old, new = x.dtype.bits, dtype.bits
    if old == new:
        return x.bitcast(dtype)
    word = unsigned(max(old, new, 8))
    bits = as_bits(x).to(word)
    if old > new:
        copies = bits.broadcast((*x.shape, old // new), range(x.rank))
        return _from_low_bits(copies >> copies.iota(-1, word) * new, dtype)
    pieces = (bits.take(-1, i) << i * old for i in range(new // old))
    return _from_low_bits(functools.reduce(Tensor.__or__, pieces), dtype)


def total_order_key(x: Tensor) -> Tensor:
    """Integers that order as the floats do in IEEE's total order: -NaN, -inf, ..., -0, +0, ..., +NaN."""
    x = x.widened() if x.dtype.bits < 16 else x
    return flip_negatives(x.bitcast(signed(x.dtype.bits)))


def flip_negatives(bits: Tensor) -> Tensor:
    """Between sign-and-magnitude and two's complement order, either way."""
    return bits ^ ((bits >> bits.dtype.bits - 1) & bits.dtype.limits[1])


def binary_logarithm(x: Tensor) -> Tensor:
    """The exponent is taken from the bits, so that a power of two gives a whole number."""
    if x.is_complex:
        return complex_math.log(x) * (1 / math.log(2))
    x, boost = x.widened(), 64  # The boost lifts subnormals into the normal range.
    word, fraction, is_tiny = signed(x.dtype.bits), FRACTION_BITS[x.dtype], x < 2.0**-boost
    bits = where(is_tiny, x * 2.0**boost, x).bitcast(word)
    exponent = (bits - x.like(math.sqrt(0.5)).bitcast(word)) >> fraction
    is_ordinary = (x > 0) & (x < math.inf)
    near_one = where(is_ordinary, (bits - (exponent << fraction)).bitcast(x.dtype), x)
    whole = where(is_tiny, exponent - boost, exponent).to(x.dtype)
    return near_one.apply("log") * (1 / math.log(2)) + whole


def next_after(x: Tensor, toward: Tensor) -> Tensor:
    word = unsigned(x.dtype.bits)
    bits, start, goal = x.bitcast(word), x.widened(), toward.widened()
    least = (toward.bitcast(word) & 1 << word.bits - 1) | 1
    stepped = where(start.equal(0), least, where((start < goal).equal(start > 0), bits + 1, bits - 1))
    is_ordered = (start < goal) | (start > goal)
    return where(is_ordered, stepped.bitcast(x.dtype), where(start.unequal(start), x, toward))


def split_exponent(x: Tensor) -> tuple[Tensor, Tensor]:
    """As C's `frexp`, of an f32 or f64."""
    word, fraction, boost = signed(x.dtype.bits), FRACTION_BITS[x.dtype], 64
    is_tiny, half = abs(x) < 2.0**-boost, x.like(0.5).bitcast(word)
    bits = where(is_tiny, x * 2.0**boost, x).bitcast(word)
    exponent = ((bits & word.limits[1]) - half) >> fraction
    is_ordinary = (abs(x) > 0) & (abs(x) < math.inf)
    mantissa = where(is_ordinary, (bits - (exponent << fraction)).bitcast(x.dtype), x)
    return mantissa, where(is_ordinary, where(is_tiny, exponent - boost, exponent), 0).to(DType.I32)
