"""ATen's ops on each element. Operands are rounded to the result's type, which PyTorch has worked out."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.ops import arithmetic, bits, complex_math
from tensorkiln.frontend.ops.arithmetic import compute, is_infinite, is_nan
from tensorkiln.frontend.ops.movement import broadcast_together
from tensorkiln.frontend.ops.tensor import Tensor, complex_from, deinterleave, hypot, interleave, where
from tensorkiln.frontend.pytorch.numbers import Number, as_tensor
from tensorkiln.frontend.pytorch.table import Call, Rule, Rules, common_type
from tensorkiln.ir.opcodes import COMPARISONS, Opcode, is_opcode

RULES = Rules()

_OPCODES: tuple[Opcode, ...] = (
    *("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "copysign", "cos", "cosh", "erf", "erfc"),
    *("exp", "expm1", "log", "log1p", "neg", "rsqrt", "sin", "sinh", "sqrt", "tan", "tanh"),
)


def _of_floats(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: function(x) if x.dtype.is_float else x


def _sign(x: Tensor) -> Tensor:
    if x.is_complex:
        return complex_math.sign(x)
    return x if x.dtype is DType.BOOL else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _log10(x: Tensor) -> Tensor:
    """Whole at the powers of ten."""
    if x.dtype is not DType.F64:
        return compute("log", x if x.is_complex else x.to(DType.F64)) / math.log(10)
    near = x.apply("log") / math.log(10)
    whole = near.apply("round_even")
    return where(x.like(10).apply("pow", whole).equal(x), whole, near)


def _least_common_multiple(x: Tensor, y: Tensor) -> Tensor:
    divisor = arithmetic.greatest_common_divisor(x, y)
    return where(divisor.equal(0), 0, arithmetic.absolute(x / divisor * y))


_IN_RESULT_TYPE: dict[str, Callable[..., Tensor]] = {
    **{opcode: partial(compute, opcode) for opcode in _OPCODES},
    **dict.fromkeys(("maximum", "max.other", "clamp_min"), partial(compute, "max")),
    **dict.fromkeys(("minimum", "min.other", "clamp_max"), partial(compute, "min")),
    **dict.fromkeys(("bitwise_and", "__and__"), operator.and_),
    **dict.fromkeys(("bitwise_or", "__or__"), operator.or_),
    **dict.fromkeys(("bitwise_xor", "__xor__"), operator.xor),
    **dict.fromkeys(("bitwise_left_shift", "__lshift__"), operator.lshift),
    **dict.fromkeys(("bitwise_right_shift", "__rshift__"), operator.rshift),
    **dict.fromkeys(("_conj", "_conj_physical", "conj_physical", "conj"), Tensor.conjugate),
    **dict.fromkeys(("sign", "sgn"), _sign),
    "_neg_view": operator.neg,
    "bitwise_not": operator.invert,
    "ceil": _of_floats(lambda x: x.apply("ceil")),
    "exp2": lambda x: compute("pow", x.like(2), x),
    "floor": _of_floats(lambda x: x.apply("floor")),
    "fmax": lambda x, y: where(is_nan(x), y, where(is_nan(y), x, x.apply("max", y))),
    "fmin": lambda x, y: where(is_nan(x), y, where(is_nan(y), x, x.apply("min", y))),
    "fmod": partial(compute, "rem"),
    "gcd": arithmetic.greatest_common_divisor,
    "hypot": hypot,
    "lcm": _least_common_multiple,
    "log10": _log10,
    "log2": bits.binary_logarithm,
    "reciprocal": lambda x: compute("div", x.like(1), x),
    "relu": lambda x: x.apply("max", 0),
    "relu6": lambda x: arithmetic.clamp(x, 0, 6),
    "remainder": arithmetic.floored_remainder,
    "sigmoid": partial(compute, "logistic"),
    "silu": lambda x: x * compute("logistic", x),
    "hardsigmoid": lambda x: arithmetic.clamp(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * arithmetic.clamp(x + 3, 0, 6) / 6,
    "mish": lambda x: x * arithmetic.softplus(x).apply("tanh"),
    "trunc": arithmetic.truncate,
}
_IN_OWN_TYPE: dict[str, Callable[..., Any]] = {
    "abs": lambda x: x if x.dtype is DType.BOOL else arithmetic.absolute(x),
    "complex": complex_from,
    "frexp": lambda x: bits.split_exponent(x.widened()),
    "imag": lambda x: x.imag,
    "isfinite": lambda x: (
        (abs(x.real) < math.inf) & (abs(x.imag) < math.inf) if _is_inexact(x) else x.equal(x)
    ),
    "isinf": lambda x: is_infinite(x.real) | is_infinite(x.imag) if _is_inexact(x) else x.unequal(x),
    "isnan": is_nan,
    "logical_and": lambda x, y: x.unequal(0) & y.unequal(0),
    "logical_not": lambda x: x.equal(0),
    "logical_or": lambda x, y: x.unequal(0) | y.unequal(0),
    "logical_xor": lambda x, y: x.unequal(0) ^ y.unequal(0),
    "polar": lambda radius, angle: complex_from(radius * angle.apply("cos"), radius * angle.apply("sin")),
    "real": lambda x: x.real,
    "signbit": arithmetic.is_negative,
    "view_as_complex": deinterleave,
    "view_as_real": interleave,
}


def _is_inexact(x: Tensor) -> bool:
    return x.value.dtype.is_float


def in_result_type(function: Callable[..., Tensor]) -> Rule:
    return lambda call, *xs: function(*call.promoted(*xs))


def _in_own_type(function: Callable[..., Any]) -> Rule:
    return lambda call, *xs: function(*xs)


RULES.update({name: in_result_type(function) for name, function in _IN_RESULT_TYPE.items()})
RULES.update({name: _in_own_type(function) for name, function in _IN_OWN_TYPE.items()})


@RULES.add(*COMPARISONS)
def compare(call: Call, x: Number, y: Number) -> Tensor:
    dtype = common_type(*call.examples)
    x, y = call.tensor(x, dtype), call.tensor(y, dtype)
    if call.name in ("eq", "ne"):
        return x.equal(y) if call.name == "eq" else x.unequal(y)
    assert is_opcode(call.name)
    return x.apply(call.name, y)


@RULES.add("add", "sub", "rsub")
def add(call: Call, x: Number, y: Number, alpha: Number = 1) -> Tensor:
    x, y, factor = call.promoted(*((y, x) if call.name == "rsub" else (x, y)), alpha)
    y = y if alpha == 1 else factor * y
    return x + y if call.name == "add" else x - y


def _is_scalar(x: Number) -> bool:
    return not isinstance(x, Tensor) or x.rank == 0


def _with_a_fine_scalar(call: Call, x: Number, y: Number) -> list[Tensor]:
    """In products and quotients, PyTorch does not round a second operand that is a scalar."""
    second = call.wide(y) if _is_scalar(y) else call.tensor(y).widened()
    return broadcast_together(call.tensor(x).widened(), second)


@RULES.add("mul")
def multiply(call: Call, x: Number, y: Number) -> Tensor:
    return compute("mul", *_with_a_fine_scalar(call, x, y))


@RULES.add("div", "floor_divide")
def divide(call: Call, x: Number, y: Number, rounding_mode: str | None = None) -> Tensor:
    pair = _with_a_fine_scalar(call, x, y)
    if rounding_mode == "floor" or call.name == "floor_divide":
        return arithmetic.floor_divide(*pair)
    quotient = compute("div", *pair)
    if rounding_mode is None:
        return quotient
    return arithmetic.truncate(quotient if _is_scalar(y) else call.tensor(quotient))


@RULES.add("pow")
def power(call: Call, base: Number, exponent: Number) -> Tensor:
    x, y = call.promoted(base, exponent)
    if x.dtype is DType.BOOL:
        return x | ~y
    if isinstance(exponent, int | float):
        if exponent in (2, 3):
            return x * x if exponent == 2 else call.tensor(x * x).widened() * x
        if exponent in (-1, -2) and not x.dtype.is_integer:
            return compute("div", x.like(1), x if exponent == -1 else x * x)
        if abs(exponent) == 0.5:
            return compute("sqrt" if exponent > 0 else "rsqrt", x)
    return compute("pow", x, y)


@RULES.add("ldexp")
def ldexp(call: Call, x: Tensor, exponent: Tensor) -> Any:
    if not (x.dtype.is_float and exponent.dtype.is_integer):
        return NotImplemented
    steps = arithmetic.clamp(exponent.to(DType.I64), -2200, 2200)  # Each third is a finite power of two.
    third = (steps / 3).to(DType.F64)
    first, rest = (third.like(2).apply("pow", part) for part in (third, steps.to(DType.F64) - 2 * third))
    return x.to(DType.F64) * rest * first * first


@RULES.add("nextafter")
def next_after(call: Call, x: Tensor, toward: Tensor) -> Tensor:
    return bits.next_after(*broadcast_together(call.tensor(x), call.tensor(toward)))


@RULES.add("angle")
def angle(call: Call, x: Tensor) -> Tensor:
    if x.is_complex:
        return x.imag.apply("atan2", x.real)
    (x,) = call.promoted(x)
    return where(is_nan(x), x, where(x < 0, math.pi, x.like(0)))


@RULES.add("round")
def round_(call: Call, x: Tensor, decimals: int = 0) -> Tensor:
    x, scale = x.widened(), 10.0 ** abs(decimals)
    if decimals >= 0:
        return arithmetic.round_to_even(x * scale) / scale if decimals else arithmetic.round_to_even(x)
    return arithmetic.round_to_even(x / scale) * scale


@RULES.add("clamp", "clip")
def clamp(call: Call, x: Tensor, min: Number | None = None, max: Number | None = None) -> Tensor:
    low, high = (None if end is None else call.tensor(end) for end in (min, max))
    return arithmetic.clamp(call.tensor(x), low, high)


@RULES.add("hardtanh")
def hardtanh(call: Call, x: Tensor, min_val: Number = -1, max_val: Number = 1) -> Tensor:
    if x.dtype.is_integer and not x.dtype.is_signed and isinstance(min_val, int | float):
        min_val = max(min_val, 0)
    return clamp(call, x, min_val, max_val)


@RULES.add("where.self", "where.ScalarSelf", "where.ScalarOther", "where.Scalar")
def choose(call: Call, condition: Tensor, x: Number, y: Number) -> Tensor:
    return where(call.tensor(condition, DType.BOOL), call.tensor(x), call.tensor(y))


@RULES.add("masked_fill")
def masked_fill(call: Call, x: Tensor, mask: Tensor, value: Number) -> Tensor:
    return choose(call, mask, value, x)


@RULES.add("gelu")
def gelu(call: Call, x: Tensor, approximate: str = "none") -> Tensor:
    return arithmetic.gelu(x.widened(), approximate == "tanh")


@RULES.add("leaky_relu")
def leaky_relu(call: Call, x: Tensor, negative_slope: Number = 0.01) -> Tensor:
    return where(x > 0, x.widened(), x.widened() * call.wide(negative_slope))


@RULES.add("elu")
def elu(call: Call, x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    x = x.widened()
    return where(x > 0, x * scale, (x * input_scale).apply("expm1") * (alpha * scale))


@RULES.add("to", "_to_copy", "type_as", "prims.convert_element_type", "prims.device_put", "scalar_tensor")
@RULES.add("alias", "clone", "contiguous", "detach", "lift_fresh", "lift_fresh_copy", "prims.view_of")
@RULES.add("resolve_conj", "resolve_neg")
def same_values(call: Call, x: Number, *_: Any, **__: Any) -> Tensor:
    return as_tensor(call.builder, x, call.dtype)


# PyTorch's references are written in these.
_PRIMITIVES = {
    **{name: name for name in (*_IN_RESULT_TYPE, *_IN_OWN_TYPE, *COMPARISONS) if "." not in name},
    **{name: name for name in ("add", "sub", "mul", "div", "pow", "nextafter", "round", "clone")},
    **{"where": "where.self", "shift_left": "__lshift__", "shift_right_arithmetic": "__rshift__"},
}
RULES["prims.fma"] = in_result_type(lambda x, y, z: x * y + z)
RULES.update({f"prims.{primitive}": RULES[name] for primitive, name in _PRIMITIVES.items()})
