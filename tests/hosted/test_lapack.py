"""jaxlib's LAPACK, which is called as any foreign handler is."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tensorkiln.pipeline.hosted import compile_hosted

RANDOM = np.random.default_rng(0)


def targets(function, *arguments):
    return [site.target for site in compile_hosted(jax.jit(function).lower(*arguments)).hosting.sites]


def matrices(*shape, dtype=np.float32):
    x = RANDOM.standard_normal(shape) + 1j * RANDOM.standard_normal(shape)
    return (x if np.dtype(dtype).kind == "c" else x.real).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
@pytest.mark.parametrize("batch", [(), (3, 2)])
def test_factors_multiply_out_and_leave_the_matrix_alone(jit, dtype, batch):
    def function(a, b):
        u, s, vh = jnp.linalg.svd(a, full_matrices=False)
        q, r = jnp.linalg.qr(a)
        square = a.mT.conj() @ a
        w, v = jnp.linalg.eigh(square)
        solved = square @ jnp.linalg.solve(square, b)
        return u * s[..., None, :] @ vh, q @ r, a + 0, v * w[..., None, :] @ v.mT.conj() - square, solved

    a, b = matrices(*batch, 40, 23, dtype=dtype), matrices(*batch, 23, 2, dtype=dtype)
    for found, expected in zip(jit(function)(a, b), [a, a, a, 0, b], strict=True):
        np.testing.assert_allclose(found, expected, atol=5e-4)


def test_a_matrix_that_a_loop_keeps_is_not_overwritten(jit):
    a = matrices(60, 60) + 20 * np.eye(60, dtype=np.float32)

    def function(a, x):
        return lax.fori_loop(0, 10, lambda i, x: 20 * jnp.linalg.solve(a + i, x), x)

    expected = x = matrices(60)
    for i in range(10):
        expected = 20 * np.linalg.solve(a.astype(np.float64) + i, expected)
    assert "lapack_sgetrf_ffi" in targets(function, a, x)
    np.testing.assert_allclose(jit(function)(a, x), expected, atol=2e-3)


def test_small_factorisations_that_run_often_stay_ours():
    def in_a_loop(a):
        return lax.fori_loop(0, 100, lambda _, x: jnp.linalg.cholesky(x @ x.T + 1), a)

    assert targets(in_a_loop, matrices(4, 4)) == []
    assert targets(jnp.linalg.cholesky, matrices(1000, 4, 4)) == []
    assert targets(in_a_loop, matrices(300, 300)) == ["lapack_spotrf_ffi"]
    assert targets(jnp.linalg.eigvals, matrices(4, 4)) == ["lapack_sgeev_ffi"]


def test_an_unknown_foreign_call_is_refused_by_name(jit):
    with pytest.raises(Exception, match="@nobody_has_this: no function of this name"):
        jit(lambda x: jax.ffi.ffi_call("nobody_has_this", x)(x))(matrices(2))
