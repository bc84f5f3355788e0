"""Special functions beyond the gamma family. Each works in f64, and rounds once."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.ops import gamma
from tensorkiln.frontend.ops.loops import loop, repeat
from tensorkiln.frontend.ops.tensor import Tensor, common_shape, full, where

_MOST_TERMS = 100_000
_HUGE_SHAPE = 1e7  # Of the incomplete gamma functions, whose series would need too many terms.
_TINY_SHAPE = 1e-4  # Below it, the upper one is too small to be found as what the lower one leaves.


def in_doubles(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(function)
    def rounded(*xs: Tensor) -> Tensor:
        shape = common_shape([x.shape for x in xs])
        return function(*(x.to(DType.F64).broadcast(shape) for x in xs)).to(xs[0].dtype)

    return rounded


@in_doubles
def scaled_erfc(x: Tensor) -> Tensor:
    """`exp(x²) erfc(x)`; far out, by Laplace's continued fraction."""
    fraction = x
    for k in range(12, 0, -1):
        fraction = x + (k / 2) / fraction
    return where(x > 10, (1 / math.sqrt(math.pi)) / fraction, (x * x).apply("exp") * x.apply("erfc"))


def _inverse_erfc(tail: Tensor) -> Tensor:
    """For a tail of at most 1, by Newton's steps on its logarithm, which is concave."""
    goal = tail.apply("log")

    def step(_: Tensor, x: Tensor) -> list[Tensor]:
        scaled = scaled_erfc(x)
        return [x + (scaled.apply("log") - x * x - goal) * scaled * (math.sqrt(math.pi) / 2)]

    return where(tail.equal(0), math.inf, repeat(6, [(-goal).apply("sqrt") * 0.9], step)[0])


def _inverse_erf(y: Tensor, tail: Tensor) -> Tensor:
    """`tail` is `1 - |y|`, as exactly as the caller knows it."""
    x = y * (math.sqrt(math.pi) / 2)
    for _ in range(4):
        x -= (x.apply("erf") - y) * (x * x).apply("exp") * (math.sqrt(math.pi) / 2)
    return where(abs(y) < 0.5, x, _inverse_erfc(tail).apply("copysign", y))


@in_doubles
def inverse_erf(y: Tensor) -> Tensor:
    return _inverse_erf(y, 1 - abs(y))


@in_doubles
def normal_quantile(p: Tensor) -> Tensor:
    return math.sqrt(2) * _inverse_erf(2 * p - 1, 2 * p.apply("min", 1 - p))


@in_doubles
def log_normal_distribution(x: Tensor) -> Tensor:
    t = x * math.sqrt(0.5)
    return where(x < -1, (scaled_erfc(-t) / 2).apply("log") - t * t, (-t.apply("erfc") / 2).apply("log1p"))


def incomplete_gammas(a: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """The lower and the upper, regularised, in f64: by a series below `a + 1`, else a continued fraction."""
    shape = common_shape([a.shape, x.shape])
    a, x = (each.to(DType.F64).broadcast(shape) for each in (a, x))
    is_series, is_plain = x < a + 1, (a > 0) & (x > 0) & (a < math.inf) & (x < math.inf)

    def step(n: Tensor, is_busy: Tensor, total: Tensor, term: Tensor, ratio: Tensor) -> list[Tensor]:
        # Lentz's method keeps `term` and `ratio` as the ratios of successive denominators and numerators.
        numerator, denominator = n * (a - n), x + 1 - a + 2 * n
        term = where(is_series, term * x / (a + n), 1 / (denominator + numerator * term))
        ratio = denominator + numerator / ratio
        following = where(is_series, total + term, total * term * ratio)
        return [
            n + 1,
            is_busy & (abs(following - total) > 4e-16 * abs(total)),
            where(is_busy, following, total),
            term,
            ratio,
        ]

    first = 1 / where(is_series, a, x + 1 - a)
    state = [full(a.builder, (), 1, DType.F64), is_plain & (a < _HUGE_SHAPE), first, first, x.like(1e300)]
    total = loop(
        state, lambda n, is_busy, *_: (n < _MOST_TERMS) & is_busy.fold("or", 0, range(x.rank)), step
    )[2]
    direct = total * (a * x.apply("log") - x - gamma.lgamma(a)).apply("exp")
    is_none = (x.equal(0) & a.unequal(0)) | (a.equal(math.inf) & x.unequal(math.inf))
    is_all = (a.equal(0) & (x > 0)) | (x.equal(math.inf) & a.unequal(math.inf))
    edge = where((a < 0) | (x < 0) | ~(is_all | is_none), math.nan, is_all.to(DType.F64))
    lower = where(is_series, direct, 1 - direct)
    upper = where(is_series, where(a < _TINY_SHAPE, _upper_of_tiny_shape(a, x), 1 - direct), direct)
    # The first terms of Temme's uniform expansion.
    excess = (x - a) / a
    depth = (a * abs(excess - excess.apply("log1p"))).apply("sqrt").apply("copysign", excess)
    skew = (-depth * depth).apply("exp") / (3 * (2 * math.pi * a).apply("sqrt"))
    lower = where(a < _HUGE_SHAPE, lower, (-depth).apply("erfc") / 2 + skew)
    upper = where(a < _HUGE_SHAPE, upper, depth.apply("erfc") / 2 - skew)
    return where(is_plain, lower, edge), where(is_plain, upper, 1 - edge)


def _upper_of_tiny_shape(a: Tensor, x: Tensor) -> Tensor:
    log_gamma = gamma.polynomial(a, [0, -gamma.EULER, math.pi**2 / 12, -0.40068563438653143])  # At 1 + a.
    exponent, total = a * x.apply("log") - log_gamma, x.like(0)
    for n in range(16, 0, -1):
        total = (total + 1 / (a + n)) * x * (-1 / n)
    return -exponent.apply("expm1") - a * exponent.apply("exp") * total
