"""Bessel's functions of the orders 0 and 1, and Airy's function. Each is computed in f64."""

from __future__ import annotations

import functools
import math
from itertools import accumulate
from typing import Any

import numpy as np

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.ops.gamma import EULER, polynomial
from tensorkiln.frontend.ops.loops import repeat
from tensorkiln.frontend.ops.tensor import Tensor, complex_from, where

_NEAR, _SERIES_TERMS = 2, 14  # Up to that argument, so many terms of a power series reach full precision.
_FAR = 25  # From here on, the asymptotic series of I does.
_DEGREE = 36  # Of the polynomials that serve beyond `_NEAR`.


def scaled_i(order: int, given: Tensor) -> Tensor:
    """`exp(-|x|) I(x)`."""
    x = abs(given.to(DType.F64))

    def step(number: Tensor, near: Tensor, far: Tensor) -> list[Tensor]:
        k = 48 - number.to(DType.F64)
        return [
            1 + near * (x * x / 4) / (k * (k + order)),
            1 + far * ((2 * k - 1) * (2 * k - 1) - 4 * order) / (8 * k * x),
        ]

    near, far = repeat(48, [x.like(1), x.like(1)], step)
    near = near * (x / 2 if order else 1) * (-x).apply("exp")
    result = where(x < _FAR, near, far / (2 * math.pi * x).apply("sqrt"))
    return result.apply("copysign", given.to(DType.F64)) if order else result


def i(order: int, x: Tensor) -> Tensor:
    half = (abs(x.to(DType.F64)) / 2).apply("exp")
    return scaled_i(order, x) * half * half


def j(order: int, given: Tensor) -> Tensor:
    x = given.to(DType.F64)
    far = _wave(order, abs(x), abs(given) - (2 * order + 1) * math.pi / 4).real
    return where(abs(x) <= _NEAR, _series(order, x, -1)[0], where(x < 0, -far, far) if order else far)


def y(order: int, given: Tensor) -> Tensor:
    x = given.to(DType.F64)
    near = (_series(order, x, -1)[1] - (1 / x if order else 0)) * (2 / math.pi)
    far = _wave(order, x, given - (2 * order + 1) * math.pi / 4).imag
    return where(x.equal(0), -math.inf, where(x <= _NEAR, near, far))


def scaled_k(order: int, given: Tensor) -> Tensor:
    """`exp(x) K(x)`."""
    x = given.to(DType.F64)
    rest = _series(order, x, 1)[1]
    near = (rest + 1 / x if order else -rest) * x.apply("exp")
    return where(x.equal(0), math.inf, where(x <= _NEAR, near, _far_scaled_k(order, x)))


def k(order: int, x: Tensor) -> Tensor:
    return scaled_k(order, x) * (-x.to(DType.F64)).apply("exp")


def airy(given: Tensor) -> Tensor:
    x = given.to(DType.F64)
    root = abs(x).apply("sqrt")
    z, near = abs(x) * root * (2 / 3), x.like(0)
    for power, first in enumerate((3 ** (-2 / 3) / math.gamma(2 / 3), -(3 ** (-1 / 3)) / math.gamma(1 / 3))):
        degrees = range(power + 3, 3 * _SERIES_TERMS, 3)
        terms = accumulate(degrees, lambda term, n: term / (n * (n - 1)), initial=first)
        near += polynomial(x * x * x, list(terms)) * (x if power else 1)
    wave = _wave(1 / 3, z, 2 * abs(given) * abs(given).apply("sqrt") / 3 + math.pi / 4).imag
    far = where(x > 0, _far_scaled_k(1 / 3, z) * (-z).apply("exp") / math.pi, wave)
    return where(z <= _NEAR, near, far * root / math.sqrt(3))


def _series(order: int, x: Tensor, sign: int) -> tuple[Tensor, Tensor]:
    """J, or with a positive sign I; and the terms of Y or K that have a logarithm or a digamma function."""
    terms = [sign**n / (math.factorial(n) * math.factorial(n + order)) for n in range(_SERIES_TERMS)]
    digammas = list(accumulate((1 / n for n in range(1, _SERIES_TERMS + 1)), initial=-EULER))
    weighted = [term * (digammas[n] + digammas[n + order]) / 2 for n, term in enumerate(terms)]
    plain, rest = (polynomial(x * x / 4, each) * (x / 2 if order else 1) for each in (terms, weighted))
    return plain, (x / 2).apply("log") * plain - rest


def _far_scaled_k(order: float, x: Tensor) -> Tensor:
    return (math.pi / 2 / x).apply("sqrt") * _chebyshev(x, _envelope(order, 1).real)


def _wave(order: float, x: Tensor, phase: Tensor) -> Tensor:
    """About `sqrt(2 / πx) exp(i phase)`. The phase comes rounded to the operand's type, as in PyTorch."""
    fitted, phase = _envelope(order, 1j), phase.to(DType.F64)
    envelope = complex_from(_chebyshev(x, fitted.real), _chebyshev(x, fitted.imag))
    return envelope * complex_from(phase.apply("cos"), phase.apply("sin")) * (2 / math.pi / x).apply("sqrt")


@functools.cache
def _envelope(order: float, turn: complex) -> np.ndarray[Any, Any]:
    """Fits Hankel's integral, the mean of `(1 + turn u / 2x) ** (order - ½)` over a gamma distribution."""
    u = np.exp(np.arange(-80, 5, 0.125))  # The trapezoidal rule in log u converges geometrically.
    weights = np.exp(-u) * u ** (order + 0.5)

    def integral(t: np.ndarray[Any, Any]) -> Any:
        return (1 + turn * np.outer((t + 1) / (4 * _NEAR), u)) ** (order - 0.5) @ weights / weights.sum()

    return np.polynomial.chebyshev.chebinterpolate(integral, _DEGREE)


def _chebyshev(x: Tensor, coefficients: np.ndarray[Any, Any]) -> Tensor:
    """Clenshaw's sum, for an x from `_NEAR` to infinity."""
    t, last, before = 2 * _NEAR / x - 1, x.like(0), x.like(0)
    for coefficient in coefficients[:0:-1].tolist():
        last, before = 2 * t * last - before + coefficient, last
    return t * last - before + float(coefficients[0])
