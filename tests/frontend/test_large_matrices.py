"""The forms that products and factorisations take only for large matrices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

from tensorkiln.frontend.ops.linalg import jacobi, secular
from tests.frontend.test_linear_algebra import adjoint, assert_orthonormal, hard_matrices
from tests.support.jax_programs import assert_near, compiled, export, lower, normal, run, widen


@pytest.mark.parametrize("size", [255, 256, 301])
def test_cholesky_of_a_large_matrix(size):
    root = np.random.default_rng(size).standard_normal((2, size, size)) / size**0.5
    matrix = (root @ root.mT + np.eye(size)).astype(np.float32)
    expected = np.linalg.cholesky(matrix.astype(np.float64))
    np.testing.assert_allclose(run(jnp.linalg.cholesky, matrix)[0], expected, atol=1e-5)


@pytest.mark.parametrize("is_lower", [True, False])
def test_a_triangular_system_in_halves_reads_only_its_triangle(is_lower):
    size = 387
    a, b = normal([size, size], np.float64) / size + np.eye(size), normal([size, 50], np.float64, seed=1)
    a = np.where(np.tri(size, dtype=bool) if is_lower else np.tri(size, dtype=bool).T, a, np.nan)
    a[np.diag_indices(size)] = 2 if is_lower else np.nan
    options = {"lower": is_lower, "unit_diagonal": not is_lower}
    (x,) = run(lambda a, b: jax.scipy.linalg.solve_triangular(a, b, **options), a, b)
    assert_near(x, scipy.linalg.solve_triangular(a, b, check_finite=False, **options))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2, 333, 350), (1, 701, 650)])
def test_lu_on_a_shrinking_corner_has_the_pivots_of_lapack(shape):
    matrices = normal(shape, np.float64)
    for a, factors, pivots in zip(matrices, *run(lambda a: jax.lax.linalg.lu(a)[:2], matrices), strict=True):
        expected = scipy.linalg.lu_factor(a)
        np.testing.assert_array_equal(pivots, expected[1])
        np.testing.assert_allclose(factors, expected[0], atol=1e-10)


def test_of_equal_pivots_the_first_after_the_swaps_is_taken():
    matrices = np.random.default_rng(0).integers(-1, 2, (200, 3, 3)).astype(np.float32)
    (pivots,) = run(lambda a: jax.lax.linalg.lu(a)[1], matrices)
    assert pivots.tolist() == [scipy.linalg.lapack.sgetrf(a)[1].tolist() for a in matrices]


@pytest.mark.parametrize("depth", [258, 1024, 1025, 4100])
@pytest.mark.parametrize(("dtype", "extreme"), [(np.int8, -128), (np.int8, 127), (np.uint8, 255)])
def test_long_products_of_bytes_are_exact(depth, dtype, extreme):
    a, b = np.random.default_rng(0).integers(256, size=(2, 9, depth)).astype(dtype)
    a[0] = b[0] = extreme
    expected = a.astype(np.int64) @ b.T.astype(np.int64)
    wide, wrapped = run(lambda a, b: (jnp.dot(a, b.T, preferred_element_type=np.int32), a @ b.T), a, b)
    np.testing.assert_array_equal(wide, expected)
    np.testing.assert_array_equal(wrapped, expected.astype(dtype))


def with_spectrum(values, dtype):
    basis = np.linalg.qr(widen(normal([len(values)] * 2, dtype, seed=2)))[0]
    return (basis * values @ adjoint(basis)).astype(dtype)


def clustered_matrices(size, dtype):
    """Repeated values, a low rank, graded values, and Wilkinson's close pairs, alone and glued."""
    at = np.arange(size)
    spectra = at // 16, at < 3, 0.3**at, 1 + at * np.finfo(dtype).eps
    band = np.diag(np.ones(size - 1), 1)
    wilkinson = np.diag(abs(at - size // 2)) + band + band.T
    band *= np.where(at % 21, 1, 1e-9)
    glued = np.diag(abs(at % 21 - 10)) + band + band.T
    return np.stack([*(with_spectrum(x, dtype) for x in spectra), wilkinson, glued]).astype(dtype)


def assert_eigh(a, values, vectors):
    assert_near(values, np.linalg.eigvalsh(widen(a)))
    assert np.linalg.norm(widen(vectors) * values @ adjoint(widen(vectors)) - a, 2) <= (
        32 * np.finfo(a.dtype).eps * np.linalg.norm(widen(a), 2)
    )
    assert_orthonormal(vectors)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "dtype"), [(48, np.float32), (101, np.float64), (67, np.complex64)])
def test_eigh_of_large_matrices(size, dtype):
    matrices = np.concatenate([hard_matrices((size, size), dtype), clustered_matrices(size, dtype)])
    executable = compiled(lower(jnp.linalg.eigh, matrices[0]))
    for a in matrices + adjoint(matrices):
        assert_eigh(a, *executable(a))
    assert np.isnan(executable(matrices[0] * np.nan)[0]).all()


def assert_svd(a, u, values, vh):
    assert_near(values, np.linalg.svdvals(widen(a)), 32)
    assert_near(u[:, : len(values)] * values @ vh[: len(values)], a, 32)
    assert_orthonormal(u)
    assert_orthonormal(adjoint(vh))


def banded_matrices(size, dtype):
    """Links of zero and of every size, between equal values and graded ones. Some are singular."""
    at, (middle, beside) = np.arange(size), 10 ** np.random.default_rng(0).uniform(-20, 0, (2, size))
    bands = [
        (at % 3, 0),
        (at * 0, 1),
        (at * 0 + 1, 1e-9),
        (at * 0 + 1, 2),
        (at % 2, beside),
        (middle, beside),
    ]
    return np.stack([np.diag(x) + np.eye(size, k=1) * y for x, y in bands]).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float64, pytest.param(np.complex64, marks=pytest.mark.slow)])
def test_few_steps_and_no_rotations_settle_clusters(monkeypatch, dtype):
    monkeypatch.setattr(jacobi, "_MOST_SWEEPS", 0)
    monkeypatch.setattr(secular, "_MOST_STEPS", 16)
    matrices = np.concatenate([clustered_matrices(50, dtype), banded_matrices(50, dtype)])
    matrices = matrices + adjoint(matrices)
    for results in zip(matrices, *run(jnp.linalg.eigh, matrices), strict=True):
        assert_eigh(*results)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_svd_of_large_matrices(dtype):
    clustered = np.pad(clustered_matrices(53, dtype), [(0, 0), (0, 7), (0, 0)])
    matrices = np.concatenate([hard_matrices((60, 53), dtype), clustered])
    results = run(lambda a: jnp.linalg.svd(a, full_matrices=False), matrices)
    for results_of_one in zip(matrices, *results, strict=True):
        assert_svd(*results_of_one)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "target"), [(150, "host"), (49, "gpu-sim")])
def test_svd_of_bands(size, target):
    matrices = banded_matrices(size, np.float64)
    results = compiled(lower(jnp.linalg.svd, matrices), targets=[target])(matrices)
    for results_of_one in zip(matrices, *results, strict=True):
        assert_svd(*results_of_one)


@pytest.mark.slow
def test_singular_values_alone_are_zero_or_nan_where_the_matrix_is():
    a = normal([48, 70])
    (values,) = run(jnp.linalg.svdvals, np.stack([a, a * 0, np.where(a > 3, np.inf, a)]))
    assert_near(values[0], np.linalg.svdvals(widen(a)))
    assert not values[1].any() and np.isnan(values[2]).all()


@pytest.mark.slow
def test_an_open_size_takes_the_method_that_suits_each_call(monkeypatch):
    monkeypatch.setattr(jacobi, "_MOST_SWEEPS", 5)  # Too few for any but small matrices.
    eigh, svd = (compiled(export(function, "n, n")) for function in (jnp.linalg.eigh, jnp.linalg.svd))
    for size in 1, 3, 32, 65:
        a = normal([size, size])
        assert_eigh(a + a.T, *eigh(a + a.T))
        assert_svd(a, *svd(a))


@pytest.mark.slow
def test_a_graded_matrix_of_a_middling_size_keeps_its_small_values():
    a, grades = normal([40, 40]), np.logspace(0, -4, 40, dtype=np.float32)
    a, shuffled = (a + a.T) / 32 + np.eye(40, dtype=np.float32), np.random.default_rng(0).permutation(grades)
    definite, svdvals = a * np.outer(shuffled, shuffled), compiled(lower(jnp.linalg.svdvals, a))
    (values,) = run(jnp.linalg.eigvalsh, definite)
    np.testing.assert_allclose(values, np.linalg.eigvalsh(widen(definite)), rtol=1e-5)
    for graded in a * shuffled**2, grades[:, None] ** 2 * a:
        np.testing.assert_allclose(svdvals(graded)[0], np.linalg.svdvals(widen(graded)), rtol=1e-5)
