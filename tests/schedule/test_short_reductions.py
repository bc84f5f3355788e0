"""Reductions whose rows, outputs or windows are too short to fill the lanes in the plain way."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.lib.stride_tricks import sliding_window_view

from tests.support.jax_programs import assert_near, lower, normal, widen
from tests.support.schedules import at_every_thread_count, choices, kernels_of
from tests.support.simulation import assert_same, whole
from tests.support.targets import every_cpu, every_cpu_if_slow


@every_cpu
@pytest.mark.parametrize("rows", [7, 1003])
def test_rows_are_finished_together(target, rows):
    x, y = normal((rows, 25)), normal((25,), seed=1)
    source = lower(lambda x, y: jnp.tanh(x @ y / 4), x, y)
    assert "finishing along" in choices(source)
    assert_near(at_every_thread_count(source, x, y, target=target)[0], np.tanh(widen(x) @ y / 4))


@every_cpu_if_slow
def test_several_results_are_finished_together(target):
    x = whole(333, 45)  # With many ties.
    x[5, 7] = np.nan
    source = lower(lambda x: (x.argmax(1), x.max(1)), x)
    assert "finishing along" in choices(source)
    assert_same(at_every_thread_count(source, x, target=target), [x.argmax(1), x.max(1)])


@every_cpu
@pytest.mark.parametrize("length", [12, 19, 300])
def test_a_few_outputs_have_several_totals_each(target, length):
    x = whole(length, 7)
    source = lower(lambda x: lax.reduce(x, np.float32(100), lax.add, [0]), x)
    assert "in 4 parts" in choices(source)
    assert_same(at_every_thread_count(source, x, target=target), [x.sum(0) + 100])


@every_cpu_if_slow
def test_short_rows_lie_side_by_side_between_stages(target):
    x, means = normal((1001, 3)), normal((5, 3), seed=1)
    source = lower(lambda x, means: jax.nn.softmax(-((x[:, None] - means) ** 2).sum(-1)), x, means)
    assert "layout: by columns" in choices(source)
    powers = np.exp(-((widen(x)[:, None] - means) ** 2).sum(-1))
    got = at_every_thread_count(source, x, means, target=target)[0]
    assert_near(got, powers / powers.sum(1, keepdims=True))


def windows(x, fill, size, step):
    padded = np.pad(x, [(0, 0), (size // 2,) * 2, (size // 2,) * 2, (0, 0)], constant_values=fill)
    return sliding_window_view(padded, (size, size), (1, 2))[:, ::step, ::step]


@every_cpu_if_slow
@pytest.mark.parametrize(("size", "step"), [(3, 1), (3, 2), (5, 2)])
def test_depthwise_convolutions_copy_no_padding(target, size, step):
    x, kernel = whole(2, 13, 10, 37), whole(size, size, 1, 37, seed=1)
    kernel[0, 0, 0, 3] = np.inf  # It meets the padding's zeros too.

    def convolve(x, kernel):
        layouts, padding = ("NHWC", "HWIO", "NHWC"), [(size // 2,) * 2] * 2
        return lax.conv_general_dilated(x, kernel, (step, step), padding, None, None, layouts, 37)

    source = lower(convolve, x, kernel)
    assert len(kernels_of(source)) == 1
    with np.errstate(invalid="ignore"):
        wanted = (windows(x, 0, size, step) * kernel[:, :, 0].transpose(2, 0, 1)).sum((-2, -1))
    assert_same(at_every_thread_count(source, x, kernel, target=target), [wanted])


@every_cpu_if_slow
def test_pooling_copies_no_padding(target):
    x = whole(2, 12, 11, 20)

    def pool(x):
        padding = [(0, 0), (1, 1), (1, 1), (0, 0)]
        return lax.reduce_window(jnp.exp2(x) - 40, -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)

    source = lower(pool, x)
    assert all(buffer.size <= x.size for kernel in kernels_of(source) for buffer in kernel.outputs)
    got = at_every_thread_count(source, x, target=target)[0]
    assert_near(got, windows(np.exp2(x) - 40, -np.inf, 3, 2).max((-2, -1)))
