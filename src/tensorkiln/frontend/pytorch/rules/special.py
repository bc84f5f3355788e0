"""`torch.special`."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.ops import arithmetic, bessel, gamma, special
from tensorkiln.frontend.ops.loops import loop
from tensorkiln.frontend.ops.movement import broadcast_together
from tensorkiln.frontend.ops.tensor import Tensor, full, where
from tensorkiln.frontend.pytorch.numbers import Number
from tensorkiln.frontend.pytorch.rules.elementwise import in_result_type
from tensorkiln.frontend.pytorch.table import Call, Rules

RULES = Rules()


def _digamma(x: Tensor) -> Tensor:
    return where(x.equal(0), x.like(math.inf).apply("copysign", -x), gamma.digamma(x))


def _zeta(s: Tensor, q: Tensor) -> Tensor:
    """PyTorch's sum is NaN if all its terms vanish while its correction overflows."""
    result = where(s.equal(math.inf), where(q.equal(1), 1, s), special.in_doubles(gamma.zeta)(s, q))
    result = where(((s > 2.5e13) & (q > 1)) | q.equal(math.inf), math.nan, result)
    result = where(q.unequal(q), q, result)
    return where(s.equal(1) | (~(s < 1) & gamma.is_pole(q)), math.inf, result)


_FUNCTIONS: dict[tuple[str, ...], Callable[..., Tensor]] = {
    ("digamma", "prims.digamma"): _digamma,
    ("erfinv", "prims.erf_inv"): special.inverse_erf,
    ("i0", "special_modified_bessel_i0", "prims.bessel_i0"): partial(bessel.i, 0),
    ("igamma",): lambda a, x: special.incomplete_gammas(a, x)[0],
    ("igammac",): lambda a, x: special.incomplete_gammas(a, x)[1],
    ("lgamma", "prims.lgamma"): gamma.lgamma,
    ("special_airy_ai",): lambda x: where(x.equal(math.inf), math.nan, bessel.airy(x)),
    **{(f"special_bessel_j{n}", f"prims.bessel_j{n}"): partial(bessel.j, n) for n in (0, 1)},
    **{(f"special_bessel_y{n}",): partial(bessel.y, n) for n in (0, 1)},
    **{(f"special_modified_bessel_k{n}",): partial(bessel.k, n) for n in (0, 1)},
    **{(f"special_scaled_modified_bessel_k{n}",): partial(bessel.scaled_k, n) for n in (0, 1)},
    ("special_erfcx", "prims.erfcx"): special.scaled_erfc,
    ("special_i0e",): partial(bessel.scaled_i, 0),
    ("special_i1", "special_modified_bessel_i1"): partial(bessel.i, 1),
    ("special_i1e",): partial(bessel.scaled_i, 1),
    ("special_log_ndtr",): special.log_normal_distribution,
    ("special_ndtri",): special.normal_quantile,
    ("special_spherical_bessel_j0",): lambda x: where(
        x.equal(0), 1, where(arithmetic.is_infinite(x), 0, x.apply("sin") / x)
    ),
    ("special_zeta", "prims.zeta"): _zeta,
}
RULES.update({name: in_result_type(function) for names, function in _FUNCTIONS.items() for name in names})


@RULES.add("xlogy", "special_xlog1py")
def times_logarithm(call: Call, x: Number, y: Number) -> Tensor:
    x, y = call.promoted(x, y)
    logarithm = call.tensor(y.apply("log" if call.name == "xlogy" else "log1p"))  # PyTorch rounds it.
    return where(x.equal(0) & y.equal(y), 0, x * logarithm.widened())


@RULES.add("polygamma")
def polygamma(call: Call, n: int, x: Tensor) -> Tensor:
    (x,) = call.promoted(x)
    if n == 0:
        return _digamma(x)
    derivative = special.in_doubles(gamma.polygamma)
    if n == 1:  # PyTorch reflects it with a rounded angle, so that its poles are only high.
        is_left, sine = x < 0.5, (math.pi * x).apply("sin")
        right = derivative(x.like(1), where(is_left, 1 - x, x))
        return where(is_left, math.pi**2 / (sine * sine) - right, right)
    result = where(gamma.is_pole(x), math.inf if n % 2 else -math.inf, derivative(x.like(n), x))
    return where(x.equal(math.inf), math.nan, result)


_Step = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # From x, k, and the members k and k - 1.


def _chebyshev(x: Tensor, k: Tensor, last: Tensor, before: Tensor) -> Tensor:
    return 2 * x * last - before


# The member of degree 1, and the recurrence.
_POLYNOMIALS: dict[str, tuple[Callable[[Tensor], Tensor], _Step]] = {
    "chebyshev_polynomial_t": (lambda x: x, _chebyshev),
    "chebyshev_polynomial_u": (lambda x: 2 * x, _chebyshev),
    "chebyshev_polynomial_v": (lambda x: 2 * x - 1, _chebyshev),
    "chebyshev_polynomial_w": (lambda x: 2 * x + 1, _chebyshev),
    "hermite_polynomial_h": (lambda x: 2 * x, lambda x, k, last, before: 2 * (x * last - k * before)),
    "hermite_polynomial_he": (lambda x: x, lambda x, k, last, before: x * last - k * before),
    "laguerre_polynomial_l": (lambda x: 1 - x, lambda x, k, p, q: ((2 * k + 1 - x) * p - k * q) / (k + 1)),
    "legendre_polynomial_p": (lambda x: x, lambda x, k, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1)),
}


@RULES.add(*(f"special_{name}" for name in _POLYNOMIALS))
@RULES.add(*(f"special_shifted_chebyshev_polynomial_{kind}" for kind in "tuvw"))
def polynomial(call: Call, x: Number, n: Number) -> Tensor:
    first, recur = _POLYNOMIALS[call.name.removeprefix("special_").removeprefix("shifted_")]
    at, degree = broadcast_together(call.tensor(x).to(DType.F64), call.tensor(call.tensor(n), DType.I64))
    at = 2 * at - 1 if "shifted" in call.name else at

    def is_busy(k: Tensor, last: Tensor) -> Tensor:
        return (k < degree) & last.equal(last)

    def step(k: Tensor, last: Tensor, before: Tensor) -> list[Tensor]:
        exact = recur(at, k.to(DType.F64), last, before)
        rounded = exact.to(call.dtype).to(DType.F64)  # It overflows where PyTorch's does.
        return [
            k + 1,
            where(is_busy(k, last), where(arithmetic.is_infinite(rounded), rounded, exact), last),
            last,
        ]

    state = [full(call.builder, (), 1, DType.I64), first(at), at.like(1)]
    _, result, _ = loop(state, lambda k, last, _: is_busy(k, last).fold("or", 0, range(at.rank)), step)
    return where(degree > 0, result, degree.equal(0).to(at.dtype))
