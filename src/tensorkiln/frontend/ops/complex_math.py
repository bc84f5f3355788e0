"""The elementary functions of complex numbers, in real arithmetic that avoids cancellation and overflow."""

from __future__ import annotations

import math
from collections.abc import Callable

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.ops.tensor import Tensor, complex_from, hypot, moderated, where
from tensorkiln.ir.opcodes import Opcode

_FAR = 2.0**30  # From here on, 1 is lost beside a square.


def _times_i(z: Tensor) -> Tensor:
    return complex_from(-z.imag, z.real)


def _over_i(z: Tensor) -> Tensor:
    return complex_from(z.imag, -z.real)


def _size(z: Tensor) -> Tensor:
    return abs(z.real).apply("max", abs(z.imag))


def _direction(z: Tensor) -> Tensor:
    """A finite number that points where an infinite one does."""
    return complex_from(*(abs(x).equal(math.inf).to(x.dtype).apply("copysign", x) for x in (z.real, z.imag)))


def divide(x: Tensor, y: Tensor) -> Tensor:
    """As in C, a finite number over an infinite one is zero, and the reverse is infinite."""
    is_zero = _size(y).equal(math.inf) & (_size(x) < math.inf)
    is_infinite = _size(x).equal(math.inf) & (_size(y) < math.inf)
    quotient = where(is_infinite, _direction(x), where(is_zero, x * 0, x)) / where(is_zero, _direction(y), y)
    parts = (where(is_infinite & q.unequal(0), q * math.inf, q) for q in (quotient.real, quotient.imag))
    return complex_from(*parts)


def square(z: Tensor) -> Tensor:
    x, y = z.real, z.imag
    return complex_from(where(abs(x).equal(abs(y)), 0, (x - y) * (x + y)), 2 * (x * y))


def _times_exp(factor: Tensor, x: Tensor, weight: float = 1) -> Tensor:
    """`factor * weight * exp(x)`, which may be finite where `exp(x)` is not. A zero factor gives zero."""
    whole, root = x.apply("exp"), (x * 0.25).apply("exp")  # A subnormal factor outweighs two overflows.
    in_steps = factor * (root * weight) * root * root * root
    return where(factor.equal(0), factor, where(whole.equal(math.inf), in_steps, factor * (whole * weight)))


def exp(z: Tensor) -> Tensor:
    return complex_from(_times_exp(z.imag.apply("cos"), z.real), _times_exp(z.imag.apply("sin"), z.real))


def expm1(z: Tensor) -> Tensor:
    half_sine, plain = (z.imag * 0.5).apply("sin"), exp(z)
    careful = z.real.apply("expm1") * z.imag.apply("cos") - 2 * half_sine * half_sine
    return complex_from(where(abs(z.real) < 1, careful, plain.real - 1), plain.imag)


def log(z: Tensor) -> Tensor:
    x, y = abs(z.real), abs(z.imag)
    large, small = x.apply("max", y), x.apply("min", y)
    ratio = where(large.equal(small), 1, small / large)
    is_near_one = (large > 0.5) & (large < 2)
    excess = where(is_near_one, (large - 1) * (large + 1) + small * small, ratio * ratio)
    magnitude = where(is_near_one, 0, large.apply("log")) + 0.5 * excess.apply("log1p")
    magnitude = where(x.equal(math.inf) | y.equal(math.inf), math.inf, magnitude)
    return complex_from(magnitude, z.imag.apply("atan2", z.real))


def log1p(z: Tensor) -> Tensor:
    x, y, plain = z.real, z.imag, log(z + 1)
    careful = 0.5 * (x * (2 + x) + y * y).apply("log1p")
    return complex_from(where((abs(x) < 0.5) & (abs(y) < 0.5), careful, plain.real), plain.imag)


def sqrt(z: Tensor) -> Tensor:
    x, y = z.real, z.imag
    # Scaling by an even power of two keeps the sum below from overflowing or going subnormal.
    is_large = _size(z) > 1
    scale, unscale = where(is_large, x.like(0.25), 2.0**54), where(is_large, x.like(2), 2.0**-27)
    major = ((abs(x) * scale + hypot(x * scale, y * scale)) * 0.5).apply("sqrt") * unscale
    is_steep = abs(y).equal(math.inf)
    minor = where(major.equal(0), 0, where(is_steep, math.inf, abs(y) / (2 * major)))
    is_left = x < 0
    return complex_from(where(is_left, minor, major), where(is_left, major, minor).apply("copysign", y))


def rsqrt(z: Tensor) -> Tensor:
    return divide(z.like(1), sqrt(z))


def cbrt(z: Tensor) -> Tensor:
    is_large = _size(z) > 1  # The magnitude itself may overflow or be subnormal.
    scale, unscale = where(is_large, z.real.like(0.125), 2.0**54), where(is_large, z.real.like(2), 2.0**-18)
    radius, angle = abs(z * scale).apply("cbrt") * unscale, z.imag.apply("atan2", z.real) / 3
    return complex_from(radius * angle.apply("cos"), radius * angle.apply("sin"))


def _hyperbolic(x: Tensor, sinh_factor: Tensor, cosh_factor: Tensor) -> tuple[Tensor, Tensor]:
    """`sinh_factor * sinh(x)` and `cosh_factor * cosh(x)`."""
    size = abs(x)
    grown = size.apply("expm1")
    sinh = (0.5 * (grown + grown / (grown + 1))).apply("copysign", x)
    cosh = 0.5 * (grown + 1) + 0.5 / (grown + 1)
    is_large = size > 40
    return (
        where(is_large, _times_exp(where(x < 0, -sinh_factor, sinh_factor), size, 0.5), sinh_factor * sinh),
        where(is_large, _times_exp(cosh_factor, size, 0.5), cosh_factor * cosh),
    )


def sin(z: Tensor) -> Tensor:
    imag, real = _hyperbolic(z.imag, z.real.apply("cos"), z.real.apply("sin"))
    return complex_from(real, imag)


def cos(z: Tensor) -> Tensor:
    imag, real = _hyperbolic(z.imag, -z.real.apply("sin"), z.real.apply("cos"))
    return complex_from(real, imag)


def sinh(z: Tensor) -> Tensor:
    return _over_i(sin(_times_i(z)))


def cosh(z: Tensor) -> Tensor:
    return cos(_times_i(z))


def tanh(z: Tensor) -> Tensor:
    """`(sinh x cosh x + i sin y cos y) / (sinh² x + cos² y)`, in which nothing cancels."""
    x, sine, cosine = z.real, z.imag.apply("sin"), z.imag.apply("cos")
    sinh, cosh = _hyperbolic(x, x.like(1), x.like(1))
    near = complex_from(sinh * cosh, sine * cosine) / (sinh * sinh + cosine * cosine)
    is_infinite, imag = abs(x).equal(math.inf), 4 * sine * cosine * (-2 * abs(x)).apply("exp")
    one = x.like(1).apply("copysign", x)
    far = complex_from(one, where(is_infinite & sine.unequal(sine), 0, imag))
    return where(is_infinite | ((abs(x) > 20) & sine.equal(sine)), far, near)


def tan(z: Tensor) -> Tensor:
    return _over_i(tanh(_times_i(z)))


def logistic(z: Tensor) -> Tensor:
    is_left, x = z.real < 0, -abs(z.real)
    small, half_cosine = exp(where(is_left, z, -z)), (z.imag * 0.5).apply("cos")
    # The real part of `1 + small`, as two terms of one sign, for it vanishes at the poles.
    real = 2 * half_cosine * half_cosine * x.apply("exp") - x.apply("expm1")
    return where(is_left, small, 1) / complex_from(real, small.imag)


def _arcs(z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The real parts of `asin` and `acos`, and the size of their imaginary ones, by Kahan's two roots."""
    x, y = z.real, abs(z.imag)
    left, right, is_far = sqrt(complex_from(1 - x, y)), sqrt(complex_from(1 + x, y)), _size(z) > _FAR
    height = (left.real * right.imag + left.imag * right.real).apply("asinh")
    return (
        x.apply("atan2", where(is_far, y, left.real * right.real + left.imag * right.imag)),
        where(is_far, y, left.real).apply("atan2", where(is_far, x, right.real))
        * where(is_far, x.like(1), 2),
        where(is_far, log(z).real + math.log(2), height),
    )


def asin(z: Tensor) -> Tensor:
    """As in XLA, a zero of either sign lies above the cut."""
    angle, _, height = _arcs(z)
    return complex_from(angle, where(z.imag < 0, -height, height))


def acos(z: Tensor) -> Tensor:
    _, angle, height = _arcs(z)
    return complex_from(angle, where(z.imag < 0, height, -height))


def asinh(z: Tensor) -> Tensor:
    return _over_i(asin(_times_i(z)))


def acosh(z: Tensor) -> Tensor:
    _, angle, height = _arcs(z)
    return complex_from(height, where(z.imag < 0, -angle, angle))


def atanh(z: Tensor) -> Tensor:
    x, y = abs(z.real), z.imag
    distance = hypot(1 - x, y)  # From the pole.
    near = 0.5 * (math.log(2) - distance.apply("log"))
    real = where(distance < 2.0**-55, near, 0.25 * (4 * (x / distance) / distance).apply("log1p"))
    angle = y.apply("atan2", 0.5 * ((1 - x) * (1 + x) - y * y))
    is_infinite = distance.equal(math.inf)
    return complex_from(
        where(is_infinite, 0, real).apply("copysign", z.real),
        where(is_infinite, y.like(math.pi / 2).apply("copysign", y), 0.5 * angle),
    )


def atan(z: Tensor) -> Tensor:
    return _over_i(atanh(_times_i(z)))


def sign(z: Tensor) -> Tensor:
    scaled, _ = moderated(z)
    return where(z.equal(0), z, scaled / abs(scaled))


def power(base: Tensor, exponent: Tensor) -> Tensor:
    # The exponential magnifies the logarithm's rounding error, so that needs spare digits.
    wide, logarithm = exponent.to(DType.C128), log(base.to(DType.C128))
    scale = where(_size(wide) > 2.0**1000, wide.real.like(2.0**12), 1)  # Or the product's terms may overflow.
    product = wide / scale * logarithm * scale
    angle = where(
        abs(product.imag).equal(math.inf) & (scale > 1), 0, product.imag
    )  # No digit of it is known.
    general = exp(complex_from(product.real, angle)).to(base.dtype)
    return where(exponent.equal(0) | base.equal(1), 1, where(base.equal(0) & (exponent.real > 0), 0, general))


def atan2(y: Tensor, x: Tensor) -> Tensor:
    """`-i log(u / sqrt(u v))`, for `u = x + iy` and `v = x - iy`, whose product is `x² + y²`."""
    scale = where(_size(x).apply("max", _size(y)) > 2.0**100, x.real.like(0.5), 1)
    u, v = x * scale + _times_i(y) * scale, x * scale - _times_i(y) * scale
    turn, ratio = sign(u) / sqrt(sign(u) * sign(v)), abs(v / u)
    height = where((ratio < _FAR) & (ratio > 1 / _FAR), ratio.apply("log"), log(v).real - log(u).real)
    angle = turn.imag.apply("atan2", turn.real)
    is_small = (_size(y) < 0.25 * _size(x)) & (abs(angle) < 1)  # Then u and v have lost y's digits.
    general = where(is_small, atan(y / x), complex_from(angle, 0.5 * height))
    return where(x.equal(0) & y.equal(0), y.real.apply("atan2", x.real), general)


def compare(opcode: Opcode, a: Tensor, b: Tensor) -> Tensor:
    """By the real parts, then by the imaginary ones."""
    if opcode in ("eq", "ne"):
        return a.equal(b) if opcode == "eq" else a.unequal(b)
    return where(a.real.equal(b.real), a.imag.apply(opcode, b.imag), a.real.apply(opcode, b.real))


FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "add": Tensor.__add__,
    "sub": Tensor.__sub__,
    "mul": Tensor.__mul__,
    "div": divide,
    "neg": Tensor.__neg__,
    "abs": Tensor.__abs__,
    "max": lambda a, b: where(compare("gt", a, b), a, b),
    "min": lambda a, b: where(compare("lt", a, b), a, b),
    "fma": lambda a, b, c: a * b + c,
    "pow": power,
    **{
        f.__name__: f
        for f in (exp, expm1, log, log1p, sqrt, rsqrt, cbrt, sin, cos, tan, tanh, logistic, sign)
    },
    **{f.__name__: f for f in (sinh, cosh, asin, acos, atan, asinh, acosh, atanh, atan2)},
}
