"""A matrix times its own transpose is computed as one triangle."""

import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.jax_programs import compiled, lower, normal
from tests.support.schedules import at_every_thread_count, kernels_of
from tests.support.simulation import assert_same, whole


def is_mirrored(source):
    return any("select" in kernel.text for kernel in kernels_of(source))


@pytest.mark.parametrize(
    ("subscripts", "shape", "mirrored"),
    [
        ("ik,jk->ij", (261, 300), True),
        ("ki,kj->ji", (300, 261), True),
        ("bik,bjk->bij", (2, 257, 256), True),
        ("aki,akj->ij", (3, 90, 259), True),
        ("ik,kj->ij", (260, 260), False),
        ("ik,jk->ij", (300, 40), False),
    ],
)
def test_only_large_symmetric_products_are_mirrored(subscripts, shape, mirrored):
    x = whole(*shape)
    source = lower(lambda x: jnp.einsum(subscripts, x, x) + 1, x)
    assert is_mirrored(source) == mirrored
    assert_same(at_every_thread_count(source, x), [np.einsum(subscripts, x, x, optimize=True) + 1])


def test_the_bits_are_those_of_the_whole_product():
    x = normal((270, 280))
    x[3, 4] = np.inf
    source = lower(lambda x: x @ x.T, x)
    assert is_mirrored(source)
    assert_same(compiled(source)(x), compiled(lower(lambda x, y: x @ y.T, x, x))(x, x))
