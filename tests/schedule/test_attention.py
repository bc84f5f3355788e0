"""Attention streams over its keys, however it is spelled and at any length."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from tests.support.guard_pages import guarded
from tests.support.jax_programs import assert_near, compiled, export, lower, normal, widen
from tests.support.targets import every_cpu


def is_streamed(executable):
    return " attend " in executable._program.artifact.program


def arena_bytes(executable):
    return executable._program.artifact.variants[0].entries[0].arena_bytes


def exactly(function, *arrays):
    with jax.enable_x64():
        return jax.jit(function)(*(widen(x) if x.dtype.kind in "fV" else x for x in arrays))


def causal(q, k, v):
    scores = jnp.einsum("hqd,hkd->hqk", q, k) / 8
    return jax.nn.softmax(jnp.where(jnp.tril(jnp.ones(scores.shape[1:], bool)), scores, -jnp.inf)) @ v


def grouped(q, k, v):
    q, k, v = (x.swapaxes(0, 1)[None] for x in (q, k[:2], v[:2, :, :1] + k[:2]))
    return jax.nn.dot_product_attention(q, k, v, is_causal=True, local_window_size=(40, 0))


def repeated(q, k, v):
    k, v = (jnp.repeat(x[:2], 2, 0) for x in (k, v))
    return jax.nn.softmax(20 * jnp.tanh(q @ k.mT / 20) + jnp.arange(k.shape[1], dtype=q.dtype) / 9) @ v


def divided_last(q, k, v):
    scores = k @ q.mT
    powers = jnp.exp(scores - scores.max(1, keepdims=True))
    return (v.mT @ powers) / 7


@every_cpu
@pytest.mark.parametrize("function", [causal, grouped, repeated, divided_last])
@pytest.mark.parametrize(("queries", "keys"), [(1, 211), (101, 101)])
def test_each_spelling_is_streamed(target, function, queries, keys):
    arrays = normal((4, queries, 20)), normal((4, keys, 20), seed=1), normal((4, keys, 13), seed=2)
    executable = compiled(lower(function, *arrays), targets=[target])
    assert is_streamed(executable)
    assert_near(executable(*map(guarded, arrays))[0], exactly(function, *arrays), roundings=32)


def test_open_lengths():
    executable = compiled(export(causal, "h, n, 16", "h, m, 16", "h, m, 24"))
    assert is_streamed(executable)
    for heads, queries, keys in [(1, 1, 1), (2, 6, 97), (3, 7, 5), (1, 200, 193)]:
        arrays = normal((heads, queries, 16)), normal((heads, keys, 16), seed=1), normal((heads, keys, 24))
        assert_near(executable(*map(guarded, arrays))[0], exactly(causal, *arrays), roundings=32)


def test_no_keys_give_zero():
    executable = compiled(export(lambda q, k: jax.nn.softmax(q @ k[1:].T) @ k[1:], "n, 8", "m, 8"))
    assert is_streamed(executable)
    np.testing.assert_array_equal(executable(normal((3, 8)), normal((1, 8)))[0], np.zeros((3, 8)))


def gradients(q, k, v):
    return jax.grad(lambda *xs: jnp.sin(causal(*xs)).sum(), (0, 1, 2))(q, k, v)


def test_the_gradient_takes_blocks_of_rows():
    executable = compiled(export(gradients, "h, n, 16", "h, m, 16", "h, m, 24"))
    assert executable._program.artifact.program.count(" while ") == 1
    for heads, queries, keys in [(1, 1, 1), (2, 64, 97), (3, 150, 131)]:
        arrays = normal((heads, queries, 16)), normal((heads, keys, 16), seed=1), normal((heads, keys, 24))
        for got, wanted in zip(executable(*map(guarded, arrays)), exactly(gradients, *arrays), strict=True):
            np.testing.assert_allclose(got, wanted, atol=2e-5)


def test_the_memory_of_the_gradient_is_linear():
    x = jax.ShapeDtypeStruct((32, 8191, 64), "f4")
    assert arena_bytes(compiled(lower(gradients, x, x, x))) < 10 * 4 * x.size


@pytest.mark.parametrize("length", [1021, 8191])
def test_memory_is_linear(length):
    x = jax.ShapeDtypeStruct((32, length, 64), "f4")
    assert arena_bytes(compiled(lower(causal, x, x, x))) < 1.1 * 4 * x.size


@pytest.mark.parametrize("fill", [-np.inf, -1e9, float(np.finfo("f4").min)])
@pytest.mark.parametrize("is_added", [False, True])
@pytest.mark.parametrize("queries", [3, 40])
def test_a_mask_from_a_tensor(fill, is_added, queries):
    def attend(q, k, v, mask):
        scores = q @ k.T
        return (
            jax.nn.softmax(scores + jnp.where(mask, 0, fill) if is_added else jnp.where(mask, scores, fill))
            @ v
        )

    q, k, v, mask = (
        normal((queries, 8)),
        normal((500, 8), seed=1),
        normal((500, 8)),
        normal((queries, 500)) > 0,
    )
    mask[:, :100], mask[:, 300:], mask[0, :200] = False, False, False
    executable = compiled(lower(attend, q, k, v, mask))
    (wanted,) = executable(q, k, v, mask)
    assert_near(wanted, exactly(attend, q, k, v, mask))
    # What lies outside the blocks that are needed is never read.
    k[:96], v[:96], k[384:], v[384:] = np.nan, np.nan, np.nan, np.nan
    np.testing.assert_array_equal(executable(q, k, v, mask)[0], wanted)
    k, v, mask[1] = normal((500, 8), seed=1), normal((500, 8)), False
    np.testing.assert_allclose(executable(q, k, v, mask)[0], jax.jit(attend)(q, k, v, mask), atol=1e-5)


def test_halves_and_scores_that_are_not_finite():
    q, k = (normal((2, 70, 16), ml_dtypes.bfloat16, seed) for seed in range(2))
    q[0, 3, 0], q[1, 60] = np.nan, 3e38
    executable = compiled(lower(causal, q, k, k))
    assert is_streamed(executable)
    np.testing.assert_allclose(widen(executable(q, k, k)[0]), widen(jax.jit(causal)(q, k, k)), atol=0.03)


@pytest.mark.parametrize(
    "weights",
    [
        lambda s: jax.nn.softmax(s, 0),
        lambda s: jax.nn.softmax(s + s.T),
        lambda s: jax.nn.softmax(s) * (s > 0),
        lambda s: jnp.exp(s - s.max(1)),
    ],
    ids=["down columns", "two scores", "a factor for each", "another row's maximum"],
)
def test_other_weights_are_left_alone(weights):
    def attend(q, k):
        return weights(q @ k.T) @ k

    q, k = normal((64, 8)), normal((64, 8), seed=1)
    executable = compiled(lower(attend, q, k))
    assert not is_streamed(executable)
    assert_near(executable(q, k)[0], exactly(attend, q, k), roundings=64)
