"""Scans, sorts and scatters, whose results depend on order."""

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax

from tensorkiln.schedule.gpu import tuning
from tests.support.jax_programs import compiled, export, lower, normal
from tests.support.simulation import SIMULATORS, assert_same, check_against_cpu, instructions, whole


@pytest.fixture
def small_tiles(monkeypatch):
    """So that short lines take the launches of long ones."""
    monkeypatch.setattr(tuning, "SORT_TILE", 64)


@pytest.mark.parametrize("target", SIMULATORS)
@pytest.mark.parametrize(
    ("shape", "axis"), [((37, 5), 1), ((3, 300), 1), ((9001,), 0), ((2, 12_000), 1), ((700, 70), 0)]
)
def test_scans(shape, axis, target):
    x = whole(*shape)
    exe = compiled(
        lower(lambda x: (jnp.cumsum(x, axis), lax.cummax(x, axis, reverse=True)), x), targets=[target]
    )
    assert_same(exe(x), [x.cumsum(axis), np.flip(np.maximum.accumulate(np.flip(x, axis), axis), axis)])


@pytest.mark.parametrize(("shape", "axis"), [((5, 100), 1), ((20_001,), 0), ((700, 33), 0)])
def test_a_scan_with_any_associative_combiner_is_shared(shape, axis):
    source = check_against_cpu(lambda x: lax.cumlogsumexp(x, axis), normal(shape), rtol=1e-5)
    assert instructions(source, "exchange") or len(instructions(source, "launch")) > 1


@pytest.mark.parametrize(
    ("shape", "axis"), [((50, 7), 1), ((33, 3), 0), ((2, 64), 1), ((2, 65), 1), ((531,), 0)]
)
def test_sorts_are_stable(small_tiles, shape, axis):
    x = whole(*shape)
    exe = compiled(lower(lambda x: (jnp.sort(x, axis), jnp.argsort(x, axis)), x), targets=["gpu-sim"])
    assert_same(exe(x), [np.sort(x, axis), np.argsort(x, axis, kind="stable")])


def test_sorts_with_several_keys_and_a_short_result():
    x = normal((2500,))
    x[::99] = np.nan
    check_against_cpu(
        lambda a, b, x: (lax.sort([a, b, x], num_keys=2), lax.top_k(x, 5)),
        whole(2500),
        whole(2500, dtype=np.int8),
        x,
    )


def test_scans_and_sorts_of_run_time_length(small_tiles):
    exe = compiled(export(lambda x: (jnp.cumsum(x, 1), jnp.sort(x)), "a, b"), targets=["gpu-sim"])
    for shape in [(1, 1), (3, 64), (2, 700)]:
        x = whole(*shape)
        assert_same(exe(x), [x.cumsum(1), np.sort(x)])


@pytest.mark.parametrize("count", [20, 300])
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.int8, np.uint32, np.int64])
def test_updates_to_one_place_apply_in_order(small_tiles, dtype, count):
    """Sums of floats round exactly as they do on the CPU."""
    places = np.random.default_rng(0).integers(-2, 14, count).astype(np.int32)
    updates = (
        (normal((count, 8)) * 50).astype(np.int32).astype(dtype)
        if np.dtype(dtype).kind in "iu"
        else normal((count, 8), dtype)
    )

    def function(x, i, u):
        return x.at[i].add(u, mode="drop"), x.at[i].set(u, mode="drop"), x.at[i, 1].max(u[:, 0], mode="drop")

    check_against_cpu(function, whole(11, 8, dtype=dtype), places, updates)


def test_only_integers_are_added_atomically():
    def atomics(dtype):
        return instructions(
            lower(lambda x, i: x.at[i].add(1), whole(9, dtype=dtype), np.zeros(99, np.int32)), "atomic"
        )

    assert atomics(np.int32)
    assert not atomics(np.float32)


def test_overlapping_windows():
    numbers = lax.ScatterDimensionNumbers((1, 2), (), (0,))
    starts = np.random.default_rng(0).integers(-3, 20, (40, 1)).astype(np.int32)
    check_against_cpu(
        lambda x, i, u: (lax.scatter_add(x, i, u, numbers), lax.scatter(x, i, u, numbers)),
        normal((20, 6)),
        starts,
        normal((40, 5, 6)),
    )


def test_the_best_few_of_a_long_line_are_found_in_rounds(small_tiles):
    source = check_against_cpu(lambda x: lax.top_k(x, 9), whole(3, 1027, most=300))
    assert len([x for x in instructions(source, "launch") if x.op.shared_bytes]) == 3


def test_a_length_that_is_a_product_of_run_time_sizes(small_tiles):
    def function(x):
        flat = x.reshape(-1)
        return jnp.sort(flat), jnp.zeros(9, np.float32).at[flat.astype(np.int32) + 4].add(flat)

    exe = compiled(export(function, "a, b, 7"), targets=["gpu-sim"])
    for x in (whole(1, 1, 7), whole(5, 9, 7)):
        sums = np.bincount(x.astype(np.int32).ravel() + 4, x.ravel(), 9).astype(np.float32)
        assert_same(exe(x), [np.sort(x, None), sums])
