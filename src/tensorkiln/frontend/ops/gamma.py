"""The logarithm of the gamma function, its derivatives, and Hurwitz's zeta function, in f32 or f64."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.ops.tensor import Tensor, where

EULER = 0.5772156649015329
_DIGAMMA_ZERO = (1.4616321325302124, 1.2438149938918909e-08)  # As a sum, whose first term is an f32.

# An asymptotic series is used this far out, and with this many Bernoulli numbers.
_ASYMPTOTIC = {DType.F32: (5, 5), DType.F64: (10, 9)}
_TAYLOR_TERMS = {DType.F32: 12, DType.F64: 26}  # Each gains two bits.


def lgamma(x: Tensor) -> Tensor:
    is_reflected = x < -0.5
    direct = _lgamma_from_minus_half(where(is_reflected, -x, x))
    sine = (math.pi * _off_whole(x)).apply("sin")
    reflected = -(abs(x * sine) * (1 / math.pi)).apply("log") - direct
    return where(abs(x).equal(math.inf) | is_pole(x), math.inf, where(is_reflected, reflected, direct))


def _lgamma_from_minus_half(x: Tensor) -> Tensor:
    """Stirling's series, or whole steps to a Taylor series about 2, which is exact at 1 and 2."""
    far, count = _ASYMPTOTIC[x.dtype]
    steps = where(x < 0.5, abs(x) * (x + 1), where(x < 1.5, x, 1))
    for k in range(1, far - 1):
        steps = steps * where(x >= k + 1.5, x - k, 1)
    logarithm = where(x < far, steps, x).apply("log")
    t = x - where(x < 0.5, 0, where(x < 1.5, 1, (x + 0.5).apply("floor")))
    taylor = [(-1) ** k * _zeta_less_one(k) / k for k in range(2, _TAYLOR_TERMS[x.dtype] + 1)]
    near = t * polynomial(t, [1 - EULER, *taylor]) + where(x < 1.5, -logarithm, logarithm)
    u = 1 / x
    series = u * polynomial(u * u, [b / (n * (n - 1)) for n, b in _bernoulli(count)])
    return where(x < far, near, (x - 0.5) * (logarithm - 1) + (series + (math.log(2 * math.pi) - 1) / 2))


def digamma(x: Tensor) -> Tensor:
    direct = _digamma_of_positive(where(x < 0, 1 - x, x))
    off = _off_whole(x)
    # Past a quarter, the cotangent is better found from the distance to the half, which is exact.
    is_steep = abs(off) < 0.25
    tangent = (math.pi * where(is_steep, off, x.like(0.5).apply("copysign", off) - off)).apply("tan")
    reflected = direct - where(is_steep, math.pi / tangent, math.pi * tangent)
    return where(is_pole(x), math.nan, where(x.equal(math.inf), x, where(x < 0, reflected, direct)))


def _digamma_of_positive(x: Tensor) -> Tensor:
    """Less its value at its zero, term by term, so that the distance from the zero is a factor of each."""
    far, count = _ASYMPTOTIC[x.dtype]
    zero, distance = sum(_DIGAMMA_ZERO), x - _DIGAMMA_ZERO[0] - _DIGAMMA_ZERO[1]
    u, u_zero = 1 / (x + far), 1 / (zero + far)
    series = [0.5, *(c for n, b in _bernoulli(count) for c in (b / n, 0))][:-1]  # Of u, u², ...
    divided = [*accumulate(reversed(series), lambda higher, c: higher * u_zero + c)][::-1]
    total = u * u_zero * polynomial(u, divided)
    for k in reversed(range(1, far)):
        total = total + 1 / (zero + k) / (x + k)
    return (distance * u_zero).apply("log1p") + distance * total + distance * (1 / zero) / x


def zeta(s: Tensor, q: Tensor) -> Tensor:
    return _scaled_zeta(s, q, s.to(DType.F64).like(1))


def polygamma(n: Tensor, x: Tensor) -> Tensor:
    s, wide = n + 1, n.to(DType.F64) + 1
    # Inside the powers, n! overflows only if the result does.
    size = _scaled_zeta(s, x, (-_lgamma_from_minus_half(wide) / wide).apply("exp"))
    derivative = where(_is_whole(s * 0.5), size, -size)
    return where(n.equal(0), digamma(x), where(_is_whole(n) & (n > 0), derivative, math.nan))


def _scaled_zeta(s: Tensor, q: Tensor, scale: Tensor) -> Tensor:
    """The sum over k of `(scale * (q + k)) ** -s`. The scale is in f64."""
    is_left, is_even, floor = q < 0, _is_whole(s * 0.5), q.apply("floor")

    def from_(start: Tensor) -> Tensor:
        power = (scale * start.to(DType.F64)).apply("pow", 1 - s.to(DType.F64))
        return where(power.equal(0), 0, power / scale * _euler_maclaurin(s, start).to(DType.F64))

    positive_terms = from_(where(is_left, q - floor, q))
    negative_terms = from_(where(is_left, floor + 1 - q, 1)) - from_(1 + abs(q))
    total = positive_terms + where(is_left, where(is_even, negative_terms, -negative_terms), 0)
    total = where(is_pole(q), where(is_even, s.like(math.inf), math.nan), total.to(s.dtype))
    return where(s.equal(1), math.inf, where((s > 1) & (_is_whole(s) | ~is_left), total, math.nan))


def _euler_maclaurin(s: Tensor, q: Tensor) -> Tensor:
    """`zeta(s, q) / q ** (1 - s)`. A term's exponent is large only where the term is too small to matter."""
    far, count = _ASYMPTOTIC[s.dtype]
    step, u, series, near = 1 / q, 1 / (q + far), s.like(0), s.like(0)
    for n, b in reversed(_bernoulli(count)):
        series = b / math.factorial(n) + series * ((s + (n - 1)) * u) * ((s + n) * u)
    for k in reversed(range(1, far)):
        near = near + (-s * (k * step).apply("log1p")).apply("exp")
    rest = ((1 - s) * (far * step).apply("log1p")).apply("exp")
    return (near + 1) * step + where(rest.equal(0), 0, rest * (1 / (s - 1) + u * (0.5 + s * u * series)))


def _off_whole(x: Tensor) -> Tensor:
    return x - x.apply("round_even")


def _is_whole(x: Tensor) -> Tensor:
    return x.equal(x.apply("floor"))


def is_pole(x: Tensor) -> Tensor:
    return (x <= 0) & _is_whole(x)


def polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """The constant comes first."""
    return functools.reduce(lambda total, c: total * x + c, coefficients[-2::-1], x.like(coefficients[-1]))


@functools.cache
def _bernoulli(count: int) -> list[tuple[int, float]]:
    """n and the nth Bernoulli number, for n = 2, 4, ..."""
    numbers = [Fraction(1)]
    for n in range(1, 2 * count + 1):
        numbers.append(Fraction(-sum(math.comb(n + 1, k) * b for k, b in enumerate(numbers)), n + 1))
    return [(n, float(numbers[n])) for n in range(2, 2 * count + 1, 2)]


@functools.cache
def _zeta_less_one(s: int) -> float:
    far = 20.0
    tail = (
        b / math.factorial(n) * math.perm(s + n - 2, n - 1) * far ** (1 - s - n) for n, b in _bernoulli(9)
    )
    return math.fsum([*(k**-s for k in range(2, int(far))), far ** (1 - s) / (s - 1), far**-s / 2, *tail])
