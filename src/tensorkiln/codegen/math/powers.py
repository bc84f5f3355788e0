"""pow and the roots."""

from tensorkiln.base.dtypes import DType
from tensorkiln.codegen.math import avx512, coefficients
from tensorkiln.codegen.math.coefficients import LN2_PARTS, TWO_THIRDS_PARTS
from tensorkiln.codegen.math.exponential import clamp_for_exp, doublings, expm1_near_zero
from tensorkiln.codegen.math.floats import (
    INFINITY,
    NAN,
    Capabilities,
    Pair,
    at_least,
    at_most,
    copysign,
    exact_ordered_sum,
    exponent_bias,
    fma,
    long_product,
    nearest_integer,
    polynomial,
    power_of_two,
)
from tensorkiln.codegen.math.logarithm import split
from tensorkiln.ir.scalar import Expr, call, constant, select

F32, F64 = DType.F32, DType.F64


def rsqrt(x: Expr, machine: Capabilities) -> Expr:
    if x.dtype is not F32 or not machine.has_avx512:
        return 1 / call("sqrt", x)
    # One of Newton's steps, in which `lost` makes the residual all but exact.
    guess = avx512.rough_rsqrt(x)
    root = x * guess
    lost = fma(x, guess, -root)
    residual = fma(-lost, guess, fma(-root, guess, 1))
    return select(residual.equal(residual), fma(guess * 0.5, residual, guess), guess)


def cbrt(x: Expr, machine: Capabilities) -> Expr:
    size = abs(x)
    exponent, significand = split(size, least=1)
    third, biased = nearest_integer(exponent, 1 / 3, exponent_bias(x))
    _, leftover = nearest_integer(fma(third, -3, exponent), 1, exponent_bias(x))
    cube = significand * power_of_two(leftover, x)  # In [1/2, 4).
    root = polynomial(cube, coefficients.CBRT_GUESS)
    for _ in range(2 if x.dtype is F32 else 3):  # Each of Newton's steps doubles the right bits.
        root = fma(cube / (root * root) - root, 1 / 3, root)
    return select((size > 0) & (size < INFINITY), copysign(root * power_of_two(biased, x), x), x)


def power(x: Expr, y: Expr, machine: Capabilities) -> Expr:
    size = abs(x)
    # Beyond this every result is 0, 1 or infinite, and the bound keeps `y * log(1)` from being NaN.
    bounded = at_most(at_least(y, -(2.0**70)), 2.0**70)
    result = _power_in_f32(size, bounded) if x.dtype is F32 else _power_in_f64(size, bounded, machine)

    is_finite = size < INFINITY
    limit = select((y < 0) ^ is_finite, constant(0, x.dtype), INFINITY)
    result = select((size > 0) & is_finite, result, limit)
    is_whole = call("floor", y).equal(y)
    is_odd = is_whole & (call("floor", y * 0.5) * 2).unequal(y)
    result = select(is_odd, copysign(result, x), result)
    is_undefined = ((x < 0) & is_finite & ~is_whole) | x.unequal(x) | y.unequal(y)
    return select(x.equal(1) | y.equal(0), 1, select(is_undefined, NAN, result))


def _power_in_f32(x: Expr, y: Expr) -> Expr:
    """In f64, but with only as many terms as f32 needs."""
    exponent, significand = (part.to(F64) for part in split(x))
    s = (significand - 1) / (significand + 1)
    log2 = fma(s, polynomial(s * s, coefficients.POW_LOG2), exponent)
    product = at_most(at_least(log2 * y.to(F64), -200), 200)
    n, biased = nearest_integer(product, 1, exponent_bias(product))
    return (polynomial(product - n, (1, *coefficients.POW_EXP2)) * power_of_two(biased, product)).to(F32)


def _power_in_f64(x: Expr, y: Expr, machine: Capabilities) -> Expr:
    log, log_rest = _long_log(x, machine)
    product, product_rest = long_product(log, y, machine)
    bounded = clamp_for_exp(product)
    rest = select(bounded.equal(product), fma(log_rest, y, product_rest), 0)
    n = doublings(bounded)
    high, low = LN2_PARTS[64]
    r = fma(n.whole, -high, bounded) + fma(n.whole, -low, rest)
    return n.apply(expm1_near_zero(r) + 1, machine)


def _long_log(x: Expr, machine: Capabilities) -> Pair:
    """log(x) to about 65 bits: e ln 2 + 2s + 2/3 s^3 + ..., where s = (m - 1) / (m + 1)."""
    exponent, significand = split(x)
    r = significand - 1
    divisor, divisor_rest = exact_ordered_sum(constant(2, F64), r)
    inverse = 1 / divisor
    s = r * inverse
    back, back_rest = long_product(s, divisor, machine)
    s_rest = fma(-s, divisor_rest, (r - back) - back_rest) * inverse

    square, square_rest = long_product(s, s, machine)
    cube, cube_rest = long_product(square, s, machine)
    cube_rest = fma(square_rest, s, cube_rest)
    factor, factor_rest = exact_ordered_sum(
        constant(TWO_THIRDS_PARTS[0], F64),
        fma(square, polynomial(square, coefficients.ATANH_TAIL), TWO_THIRDS_PARTS[1]),
    )
    tail, tail_rest = long_product(cube, factor, machine)
    tail_rest = fma(cube, factor_rest, fma(cube_rest, factor, tail_rest))
    # The series has the slope 2 / (1 - s^2), which carries the rest of s into the result.
    tail_rest = fma(s_rest, polynomial(square, (2, 2, 2)), tail_rest)

    high, low = LN2_PARTS[64]
    series, series_rest = exact_ordered_sum(s + s, tail)
    total, total_rest = exact_ordered_sum(exponent * high, series)
    return exact_ordered_sum(total, fma(exponent, low, total_rest + (series_rest + tail_rest)))
