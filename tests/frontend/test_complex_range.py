"""Complex functions against mpmath, at the ends of the range and around their poles and branch points."""

import math

import jax
import mpmath
import numpy as np
import pytest

from tests.support.jax_programs import compiled, run

ROUNDINGS = 4
BOTH = pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
INVERSES = ("acos", "acosh", "asin", "asinh", "atan", "atanh")
UNARY = {
    **{f"chlo.{name}": getattr(mpmath, name) for name in (*INVERSES, "cosh", "sinh")},
    **{f"stablehlo.{name}": getattr(mpmath, name) for name in ("cbrt", "log", "sign", "sqrt", "tan", "tanh")},
    "chlo.square": lambda z: z * z,
    "stablehlo.cosine": mpmath.cos,
    "stablehlo.exponential": mpmath.exp,
    "stablehlo.exponential_minus_one": lambda z: mpmath.exp(z) - 1,
    "stablehlo.log_plus_one": lambda z: mpmath.log(1 + z),
    "stablehlo.logistic": lambda z: 1 / (1 + mpmath.exp(-z)),
    "stablehlo.rsqrt": lambda z: 1 / mpmath.sqrt(z),
    "stablehlo.sine": mpmath.sin,
}


def computed(names, *operands):
    type = f"tensor<{len(operands[0])}xcomplex<f{operands[0].real.itemsize * 8}>>"
    xs, ys = [f"%x{i}" for i in range(len(operands))], [f"%y{i}" for i in range(len(names))]
    given, results = (", ".join([type] * len(values)) for values in (xs, ys))
    ops = [
        f'{y} = "{name}"({", ".join(xs)}) : ({given}) -> {type}' for y, name in zip(ys, names, strict=True)
    ]
    header = f"func.func @main({', '.join(f'{x}: {type}' for x in xs)}) -> ({results}) {{"
    text = "\n".join([header, *ops, f"return {', '.join(ys)} : {results} }}"])
    return [np.asarray(result) for result in compiled(text)(*operands)]


def grid(reals, imags, dtype):
    return np.array([complex(x, y) for x in reals for y in imags]).astype(dtype)


def landmarks(dtype):
    """Where squares, sums and exponentials leave the range, and where poles and branch points lie."""
    limits = np.finfo(dtype)
    top, least, eps = float(limits.max), float(limits.smallest_subnormal), float(limits.eps)
    exponents = [math.log(top) + 0.3, 2.03 * math.log(top)]
    return [0, least, least**0.5 / 3, 0.3, 1, 1 + eps, math.pi / 2, math.pi, *exponents, 3 * top**0.5, top]


def precisely(function, point, limits):
    """The parts, clamped to the range; None at a pole."""
    sizes = [abs(math.frexp(part)[1]) for z in point for part in (z.real, z.imag)]
    with mpmath.workprec(120 + len(point) ** 2 * max(sizes)):
        try:
            value = mpmath.mpc(function(*(mpmath.mpc(complex(z)) for z in point)))
        except ZeroDivisionError:
            return None
    return clamped(value, limits) if mpmath.isfinite(value) else None


def clamped(z, limits):
    return [min(max(x, -float(limits.max)), float(limits.max)) for x in (z.real, z.imag)]


def mirrored(z):
    return mpmath.mpc(abs(z.real), abs(z.imag))


def misses(function, results, *operands, roundings=ROUNDINGS):
    """The points where the error passes some roundings of the larger part."""
    limits, found = np.finfo(results.dtype), []
    for got, *point in zip(results.tolist(), *(x.tolist() for x in operands), strict=True):
        if (want := precisely(function, point, limits)) is not None:
            unit = max(map(abs, want)) * float(limits.eps) + float(limits.smallest_subnormal)
            if not all(
                abs(x - y) <= roundings * unit for x, y in zip(clamped(got, limits), want, strict=True)
            ):
                found.append((*point, got))
    return found


@pytest.mark.slow
@BOTH
def test_functions_of_one_operand(dtype):
    parts = landmarks(dtype)
    signed = [*parts, *(-x for x in parts[1:])]
    z = np.concatenate([grid(signed, parts, dtype), grid(signed, signed[-11::2], dtype)])
    for (name, function), results in zip(UNARY.items(), computed(UNARY, z), strict=True):
        if name.removeprefix("chlo.") not in INVERSES:
            assert not misses(function, results, z), name
            continue
        # mpmath has no signed zero to choose the side of a cut with, so on the axes only sizes count.
        is_off = (z.real != 0) & (z.imag != 0)
        assert not misses(function, results[is_off], z[is_off]), name
        sizes = abs(results.view(z.real.dtype)).view(dtype)
        assert not misses(lambda z, f=function: mirrored(f(z)), sizes[~is_off], z[~is_off]), name


def pairs(dtype):
    rng, parts = np.random.default_rng(0), [x * sign for x in landmarks(dtype) for sign in (1, -1)]
    return rng.choice(grid(parts, parts, dtype), (2, 300))


@pytest.mark.slow
@BOTH
def test_functions_of_two_operands(dtype):
    x, y = pairs(dtype)
    quotients, angles = computed(["stablehlo.divide", "stablehlo.atan2"], x, y)
    assert not misses(lambda x, y: x / y, quotients, x, y)
    for angle, top, bottom in zip(angles, x, y, strict=True):
        # Within a rounding of a cut, either side is right.
        def nearest_side(y, x, angle=angle):
            value = -1j * mpmath.log((x + 1j * y) / mpmath.sqrt(x * x + y * y))
            square = x * x + y * y
            is_on_cut = square.real < 0 and abs(square.imag) < 1e-6 * abs(square)
            period = mpmath.pi * (1 if is_on_cut else 2)
            return value + period * mpmath.nint((float(angle.real) - value.real) / period)

        assert not misses(nearest_side, angle[None], top[None], bottom[None])


@pytest.mark.slow
@BOTH
def test_powers(dtype):
    bases, exponents = pairs(dtype)
    assert not np.isnan(computed(["stablehlo.power"], bases, exponents)[0][bases != 0]).any()
    exponents = np.resize(np.array([0.5, -0.5, 0.25 + 0.25j, -0.01j], dtype), len(bases))
    # The logarithm's rounding error grows with it, and only complex64 has spare digits.
    roundings = ROUNDINGS if dtype is np.complex64 else 400
    (powers,) = computed(["stablehlo.power"], bases, exponents)
    assert not misses(
        lambda x, y: mpmath.exp(y * mpmath.log(x)), powers, bases, exponents, roundings=roundings
    )


@pytest.mark.slow
def test_inverse_functions_on_their_cuts_and_at_infinity():
    parts = [x * sign for x in (0.0, 0.5, 2, 1e20, math.inf) for sign in (1, -1)]
    z = grid(parts, parts, np.complex64)
    for name, got in zip(INVERSES, computed([f"chlo.{name}" for name in INVERSES], z), strict=True):
        # Far out on the cuts of these two, XLA changes sides.
        want = getattr(np, f"arc{name[1:]}")(z) if "tan" in name else np.asarray(getattr(jax.lax, name)(z))
        np.testing.assert_allclose(got.view(np.float32), want.view(np.float32), 1e-6, 1e-37, err_msg=name)


def test_tanh_at_infinity_is_as_in_c():
    z = grid([30, math.inf], [1, math.inf, math.nan], np.complex64)
    np.testing.assert_allclose(computed(["stablehlo.tanh"], z)[0].real, [1, math.nan, math.nan, 1, 1, 1])
    assert computed(["stablehlo.tanh"], z)[0][3:].imag.tolist() == [0, 0, 0]


def test_an_overflow_on_the_way_gives_no_nan():
    z = np.complex64([-100 + 1j, -200 - 2j, 200 + 2j, 3e38 + 3e38j, -3e38 + 3e38j])
    sigmoids, squares, quotients = run(
        lambda z: (jax.nn.sigmoid(z), jax.lax.square(z), jax.lax.exp(z) / z), z
    )
    np.testing.assert_allclose(sigmoids, [0, 0, 1, 1, 0], atol=1e-37)
    np.testing.assert_array_equal(np.asarray(squares)[3:], [complex(0, math.inf), complex(0, -math.inf)])
    assert np.isinf(np.asarray(quotients)[2:4]).all() and not np.isnan(quotients).any()


def test_a_type_without_a_zero_converts_to_a_zero_imaginary_part():
    (got,) = run(lambda x: x.astype(np.complex64), np.array([1, 2, 4], jax.numpy.float8_e8m0fnu))
    assert got.tolist() == [1, 2, 4]
