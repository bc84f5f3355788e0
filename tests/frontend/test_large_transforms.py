"""The forms that FFTs take only for many rows or large sizes."""

import jax.numpy as jnp
import numpy as np
import pytest

from tensorkiln.frontend.ops.butterflies import roots_of_unity
from tests.support.jax_programs import run


@pytest.mark.parametrize(
    "name, shape",
    [
        ("fft", (16, 128)),
        ("ifft", (9, 90)),
        ("rfft", (17, 143)),
        ("rfft", (8, 105)),
        ("irfft", (8, 113)),
        ("fft2", (20, 67)),
        ("ifft", (2, 4620)),
    ],
)
@pytest.mark.slow
def test_transforms_side_by_side(name, shape):
    real, imaginary = np.random.default_rng(0).standard_normal((2, *shape), np.float32)
    x = real if name == "rfft" else real + 1j * imaginary
    expected = getattr(np.fft, name)(x.astype(np.result_type(x, np.float64)))
    np.testing.assert_allclose(
        run(getattr(jnp.fft, name), x)[0], expected, atol=1e-6 * np.abs(expected).max()
    )


@pytest.mark.parametrize("sign", [-1, 1])
def test_a_long_table_of_roots_is_within_two_roundings_of_short_ones(sign):
    turns = np.arange(10_000) ** 2
    pieces = [roots_of_unity(piece, 20_014, sign) for piece in np.split(turns, 10)]
    error = abs(roots_of_unity(turns, 20_014, sign) - np.concatenate(pieces))
    assert error.max() <= 2 * np.finfo(float).eps
