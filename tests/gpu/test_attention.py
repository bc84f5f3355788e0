"""Attention in one launch, on the simulator."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.schedule.test_attention import causal, divided_last, exactly, gradients, grouped, repeated
from tests.support.jax_programs import assert_near, compiled, export, lower, normal
from tests.support.simulation import SIMULATORS, check_against_cpu, instructions


def heads(count, queries, keys, depth=20, width=13):
    shapes = (queries, depth), (keys, depth), (keys, width)
    return [normal((count, *shape), seed=n) for n, shape in enumerate(shapes)]


@pytest.mark.parametrize(
    ("function", "target"), list(zip([causal, grouped, repeated, divided_last], SIMULATORS * 2, strict=True))
)
@pytest.mark.parametrize(("queries", "keys"), [(1, 600), (101, 101)])
def test_each_spelling(function, target, queries, keys):
    arrays = heads(4, queries, keys)
    (got,) = compiled(lower(function, *arrays), targets=target)(*arrays)
    assert_near(got, exactly(function, *arrays), roundings=32)


def test_a_wide_head_takes_several_tiles():
    check_against_cpu(causal, *heads(1, 40, 70, 8, 136), rtol=1e-5)


@pytest.mark.parametrize(
    ("function", "shape"),
    [(causal, (32, 2048, 64)), (partial(jax.nn.dot_product_attention, is_causal=True), (1, 2048, 32, 64))],
)
def test_it_is_one_launch_with_no_workspace(function, shape):
    source = lower(function, *[jax.ShapeDtypeStruct(shape, jnp.bfloat16)] * 3)
    for target in ("sm_80", "sm_90a", "gfx942", "gfx1100"):
        assert len(instructions(source, "launch", target)) == 1
        assert not instructions(source, "scratch", target)


def test_open_lengths():
    executable = compiled(export(causal, "h, n, 16", "h, m, 16", "h, m, 24"), targets="gpu-sim")
    for sizes in [(1, 1, 1), (2, 6, 530), (1, 70, 65)]:
        arrays = heads(*sizes, 16, 24)
        assert_near(executable(*arrays)[0], exactly(causal, *arrays), roundings=32)


def test_no_heads_no_queries_or_no_keys():
    def attend(q, k, v):
        scores = q[1:, 1:] @ k[1:, 1:].mT
        powers = jnp.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
        return powers / powers.sum(-1, keepdims=True) @ v[1:, 1:]

    executable = compiled(export(attend, "h, n, 16", "h, m, 16", "h, m, 8"), targets="gpu-sim")
    for count, queries, keys in [(1, 3, 5), (2, 1, 70), (2, 3, 1), (2, 20, 1)]:
        (got,) = executable(*heads(count, queries, keys, 16, 8))
        np.testing.assert_array_equal(got, np.zeros((count - 1, queries - 1, 8), "f"), strict=True)


def test_the_gradient_at_open_lengths():
    executable = compiled(export(gradients, "h, n, 16", "h, m, 16", "h, m, 24"), targets="gpu-sim")
    arrays = heads(1, 70, 65, 16, 24)
    for got, wanted in zip(executable(*arrays), exactly(gradients, *arrays), strict=True):
        np.testing.assert_allclose(got, wanted, atol=2e-5)


@pytest.mark.parametrize("is_added", [False, True])
@pytest.mark.parametrize("queries", [2, 20])
def test_masked_ends_are_skipped_unless_a_row_has_nothing_else(queries, is_added):
    def attend(q, k, v, mask, length):
        seen, scores = mask & (jnp.arange(k.shape[1]) < length), q @ k.mT
        return (
            jax.nn.softmax(scores + jnp.where(seen, 0, -1e30) if is_added else jnp.where(seen, scores, -1e30))
            @ v
        )

    (q, k, v), mask = heads(1, queries, 700, 8, 8), np.arange(700) > 130
    executable = compiled(lower(attend, q, k, v, mask, np.int32(0)), targets="gpu-sim")
    assert_near(
        executable(q, k, v, mask, np.int32(9))[0], np.repeat(v.mean(1, keepdims=True), queries, 1), 64
    )
    wanted = exactly(attend, q, k, v, mask, np.int32(300))
    k[:, 320:], v[:, 320:], v[:, :128] = np.nan, np.nan, np.nan
    assert_near(executable(q, k, v, mask, np.int32(300))[0], wanted)
