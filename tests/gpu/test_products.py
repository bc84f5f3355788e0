import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax

from tensorkiln.schedule.gpu import tuning
from tests.support.jax_programs import compiled, export, lower, normal
from tests.support.simulation import assert_same, check_against_cpu, instructions, whole


@pytest.fixture
def small_gpu(monkeypatch):
    """One multiprocessor, so that small products get the tiles of large ones."""
    monkeypatch.setattr(tuning, "MULTIPROCESSORS", 1)


@pytest.mark.parametrize(
    ("shape", "spelling"),
    [((250, 36, 252), "ik,kj"), ((127, 33, 125), "ki,jk"), ((30, 64, 120), "ik,jk"), ((60, 48, 12), "ki,kj")],
)
def test_register_tiles_with_ragged_edges_and_an_epilogue(small_gpu, shape, spelling):
    sizes = dict(zip("ikj", shape, strict=True))
    a, b = (whole(*(sizes[label] for label in labels)) for labels in spelling.split(","))
    bias = whole(shape[2])
    source = lower(lambda a, b, c: jax.nn.relu(jnp.einsum(f"{spelling}->ij", a, b) + c), a, b, bias)
    assert_same(
        compiled(source, targets=["gpu-sim"])(a, b, bias),
        [np.maximum(np.einsum(f"{spelling}->ij", a, b) + bias, 0)],
    )
    (launch,) = instructions(source, "launch")
    assert launch.op.shared_bytes > 0


@pytest.mark.parametrize("depth", [70, 1500])
def test_steps_and_tiles_that_masks_rule_out_are_skipped(small_gpu, depth):
    def masked(a, b, first, xp):
        rows, columns = xp.arange(a.shape[0])[:, None], xp.arange(b.shape[1])
        return xp.where((rows >= first) & (columns <= rows), a @ b, -1)

    a, b = whole(150, depth), whole(depth, 141)
    source = lower(lambda *xs: masked(*xs, jnp), a, b, np.int32(0))
    exe = compiled(source, targets=["gpu-sim"])
    for first in map(np.int32, (-(2**31), 0, 127, 128, 149, 2**31 - 1)):
        assert_same(exe(a, b, first), [masked(a, b, first, np)])
    assert any(loop.operands[0].bits is None for loop in instructions(source, "for"))


def test_a_factorisation_sums_only_the_rows_that_are_done():
    factor = np.tril(whole(200, 200) % 2, -1) * (np.arange(200) % 7 == 0) + np.eye(200, dtype=np.float32)
    a = (factor @ factor.T).astype(np.float32)
    source = lower(jnp.linalg.cholesky, a)
    np.testing.assert_array_equal(compiled(source, targets=["gpu-sim"])(a)[0], factor)
    assert any(loop.operands[0].bits is None for loop in instructions(source, "for"))


@pytest.mark.parametrize("dtype", [np.int8, np.int32, ml_dtypes.bfloat16, np.float64])
def test_other_types(small_gpu, dtype):
    check_against_cpu(jnp.matmul, whole(2, 64, 24, dtype=dtype), whole(2, 24, 56, dtype=dtype))


def test_an_infinity_stays_in_its_row_and_column():
    a, b = whole(33, 20), whole(20, 35)
    a[32, 19], b[19, 34] = np.inf, -np.inf
    check_against_cpu(jnp.matmul, a, b)


def test_a_long_sum_is_split_among_blocks():
    source = check_against_cpu(lambda a, b: a.T @ b + 1, whole(1100, 20), whole(1100, 24))
    assert len(instructions(source, "launch")) == 2


def test_constant_weights_and_a_vector():
    weights = whole(72, 100)
    check_against_cpu(lambda x, v: (x @ weights, x @ v, v @ x.T), whole(20, 72), whole(72))


@pytest.mark.parametrize(
    ("layout", "groups"),
    [(("NHWC", "HWIO", "NHWC"), 1), (("NCHW", "OIHW", "NCHW"), 2), (("NHWC", "HWIO", "NHWC"), 8)],
)
def test_convolution(small_gpu, layout, groups):
    sizes = {"N": 2, "H": 11, "W": 9, "C": 8}, {"H": 3, "W": 3, "I": 8 // groups, "O": 24}
    x, kernel = (whole(*(own[label] for label in labels)) for own, labels in zip(sizes, layout, strict=False))

    def function(x, kernel):
        return lax.conv_general_dilated(
            x, kernel, (2, 1), "SAME", dimension_numbers=layout, feature_group_count=groups
        )

    check_against_cpu(function, x, kernel)


def test_attention():
    def attention(q, k, v):
        return jax.nn.softmax(q @ k.swapaxes(-1, -2) / 4) @ v

    check_against_cpu(attention, *(normal((2, 4, 64, 16), seed=n) for n in range(3)), rtol=1e-5)


def test_run_time_sizes():
    exe = compiled(export(jnp.matmul, "a, b", "b, c"), targets=["gpu-sim"])
    for rows, depth, columns in [(1, 1, 1), (17, 1030, 5), (40, 7, 33)]:
        a, b = whole(rows, depth), whole(depth, columns)
        assert_same(exe(a, b), [a @ b])


def test_the_softmax_of_scores_gets_a_team_for_each_line():
    q = normal((1, 8, 128, 16))
    source = lower(lambda q, k, v: jax.nn.softmax(q @ k.swapaxes(-1, -2)) ** 2 @ v, q, q, q)
    _, softmax, _ = instructions(source, "launch")
    assert softmax.operands[0].bits * softmax.op.threads >= 8 * 128 * 16
