"""Transposes sink until they cancel, and small operands are turned to suit the lanes."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tensorkiln.base.dtypes import DType
from tensorkiln.ir.graph import Type
from tensorkiln.ir.graph_builder import GraphBuilder
from tensorkiln.passes.layout import reshaped_first
from tests.support.jax_programs import assert_near, compiled, lower, normal, run, widen
from tests.support.levels import ops_in, optimized
from tests.support.schedules import instructions
from tests.support.simulation import assert_same, whole


@pytest.mark.parametrize("source", [(2, 3, 4), (1, 6, 4), (2, 1, 3, 4), (2, 2, 3, 2)], ids=str)
def test_a_reshape_goes_first_only_where_the_elements_stay_the_same(source):
    array, moved = np.arange(24).reshape(source), 0
    shapes = [x for rank in (1, 2, 3, 4) for x in itertools.product((1, 2, 3, 4, 6, 12, 24), repeat=rank)]
    cases = list(
        itertools.product(itertools.permutations(range(array.ndim)), [x for x in shapes if np.prod(x) == 24])
    )

    def body(x):
        nonlocal moved
        for order, shape in cases:
            if found := reshaped_first(builder, x, order, shape):
                moved += 1
                wanted = array.transpose(order).reshape(shape)
                assert np.array_equal(array.reshape(found[0].shape).transpose(found[1]), wanted)
        return []

    builder = GraphBuilder()
    builder.region([Type(DType.F32, source)], body)
    assert 0 < moved < len(cases)


def test_channels_stay_last_through_group_norm_padding_and_pooling():
    def between(x):
        x = x.transpose(0, 3, 1, 2)
        x = jax.nn.standardize(x.reshape(2, 4, 3, 30), (2, 3)).reshape(x.shape)
        x = jnp.pad(x, [(0, 0), (0, 0), (0, 1), (2, 0)])
        return lax.reduce_window(x, 0.0, lax.add, (1, 1, 2, 2), (1, 1, 2, 2), "VALID").transpose(0, 2, 3, 1)

    x = normal((2, 5, 6, 12))
    assert not ops_in(optimized(between, x).body)["transpose"]
    groups = widen(x).reshape(2, 30, 4, 3)
    y = (groups - groups.mean((1, 3), keepdims=True)) / np.sqrt(groups.var((1, 3), keepdims=True) + 1e-5)
    y = np.pad(y.reshape(x.shape), [(0, 0), (0, 1), (2, 0), (0, 0)])
    assert_near(run(between, x)[0], y.reshape(2, 3, 2, 4, 2, 12).sum((2, 4)))


@pytest.mark.parametrize("is_constant", [True, False])
def test_a_depthwise_filter_is_read_with_its_channels_last(is_constant):
    x, kernel = whole(1, 12, 12, 96), whole(96, 1, 7, 7, seed=1)

    def convolve(x, given):
        own = kernel if is_constant else given
        return lax.conv_general_dilated(x, own, (1, 1), "VALID", None, None, ("NHWC", "OIHW", "NHWC"), 96)

    source = lower(convolve, x, kernel)
    assert not instructions(source, "gather")
    windows = np.lib.stride_tricks.sliding_window_view(x, (7, 7), (1, 2))
    assert_same(compiled(source)(x, kernel), [(windows * kernel[:, 0]).sum((-2, -1))])


@pytest.mark.parametrize("is_first", [True, False])
def test_the_coordinates_of_pairs_of_points_are_put_apart(is_first):
    def distances(x, y):
        return (((x[:, None] - y) if is_first else (y - x[:, None])) ** 2).sum(-1)

    x, y = whole(40, 3), whole(70, 3, seed=1)
    assert ops_in(optimized(distances, x, y).body)["stored"] == 1
    assert not ops_in(optimized(distances, x[:4], y).body)["stored"]
    assert_same(run(distances, x, y), [distances(x, y)])


@pytest.mark.parametrize(("trips", "copies"), [(3, 0), (40, 1)])
def test_one_row_pays_for_panels_only_in_a_long_loop(trips, copies):
    def power(v, matrix):
        return lax.fori_loop(0, trips, lambda _, v: v @ matrix, v)

    v, matrix = whole(100), np.roll(np.eye(100, dtype="f4"), 1, 1)
    assert ops_in(optimized(power, v, matrix).body)["stored"] == copies
    assert_same(run(power, v, matrix), [np.roll(v, trips)])
