"""Functions of each element that are more than one opcode."""

from __future__ import annotations

import math

from tensorkiln.base.dtypes import signed
from tensorkiln.frontend.ops import complex_math
from tensorkiln.frontend.ops.loops import loop
from tensorkiln.frontend.ops.tensor import Operand, Tensor, common_shape, where
from tensorkiln.frontend.refusals import UnsupportedError
from tensorkiln.ir.opcodes import Opcode


def compute(opcode: Opcode, *operands: Tensor) -> Tensor:
    first = operands[0]
    if not first.is_complex:
        return Tensor(first.builder, first.builder.apply(opcode, *(x.parts[0] for x in operands)))
    if opcode not in complex_math.FUNCTIONS:
        raise UnsupportedError("it is not defined for complex numbers")
    return complex_math.FUNCTIONS[opcode](*operands)


def absolute(x: Tensor) -> Tensor:
    return x if x.dtype.is_integer and not x.dtype.is_signed else abs(x)


def round_to_even(x: Tensor) -> Tensor:
    return x if x.dtype.is_integer else x.apply("round_even")


def truncated_quotient(x: Tensor, y: Tensor) -> Tensor:
    quotient = x / y
    return quotient if x.dtype.is_integer else abs(quotient).apply("floor").apply("copysign", quotient)


def floored_remainder(x: Tensor, y: Tensor) -> Tensor:
    remainder = x.apply("rem", y)
    return where(has_other_sign(remainder, y), remainder + y, remainder)


def has_other_sign(remainder: Tensor, divisor: Tensor) -> Tensor:
    return remainder.unequal(0) & ((remainder < 0) ^ (divisor < 0))


def softplus(x: Tensor) -> Tensor:
    return x.apply("max", 0) + (-abs(x)).apply("exp").apply("log1p")


def is_infinite(x: Tensor) -> Tensor:
    return abs(x).equal(math.inf)


def is_nan(x: Tensor) -> Tensor:
    return x.unequal(x)


def is_negative(x: Tensor) -> Tensor:
    """By the sign bit, which -0 has."""
    if not x.dtype.is_float:
        return x < 0
    return x.widened().bitcast(signed(x.dtype.wide.bits)) < 0


def truncate(x: Tensor) -> Tensor:
    return abs(x).apply("floor").apply("copysign", x) if x.dtype.is_float else x


def floor_divide(x: Tensor, y: Tensor) -> Tensor:
    """As in Python, it goes with the exact remainder, so that `1 // 0.1` is 9."""
    remainder = x.apply("rem", y)
    is_lowered = has_other_sign(remainder, y)
    if not x.dtype.is_float:
        return where(is_lowered, x / y - 1, x / y) if x.dtype.is_signed else x / y
    near = (x - remainder) / y
    near = where(is_lowered, near - 1, near)
    whole = near.apply("floor")
    whole = where(near.equal(0), near.apply("copysign", x / y), where(near - whole > 0.5, whole + 1, whole))
    return where(y.equal(0), x / y, whole)


def clamp(x: Tensor, low: Operand | None, high: Operand | None) -> Tensor:
    x = x if low is None else x.apply("max", low)
    return x if high is None else x.apply("min", high)


def add_exponentials(x: Tensor, y: Tensor) -> Tensor:
    """`log(exp(x) + exp(y))`."""
    gap = where(x.equal(y), 0, -abs(x - y))  # Equal infinities have no difference.
    return x.apply("max", y) + gap.apply("exp").apply("log1p")


def gelu(x: Tensor, is_approximate: bool) -> Tensor:
    if is_approximate:
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))).apply("tanh"))
    return 0.5 * x * (1 + (x * math.sqrt(0.5)).apply("erf"))


def greatest_common_divisor(x: Tensor, y: Tensor) -> Tensor:
    def step(a: Tensor, b: Tensor) -> list[Tensor]:
        return [where(b.equal(0), a, b), where(b.equal(0), b, a.apply("rem", b))]

    shape = common_shape([x.shape, y.shape])
    state = [absolute(each).broadcast(shape) for each in (x, y)]
    return loop(state, lambda _, b: b.unequal(0).fold("or", 0, range(b.rank)), step)[0]
