import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax

import tensorkiln as tk
from tensorkiln.ir.gpu_builder import GpuBuilder
from tests.support.jax_programs import compiled, export, lower, normal
from tests.support.simulation import SIMULATORS, assert_same, check_against_cpu, instructions, whole

both_warps = pytest.mark.parametrize("target", SIMULATORS)


@both_warps
@pytest.mark.parametrize(
    ("shape", "axes", "launches"),
    [
        ((5, 12), 1, 1),
        ((3, 1000), 1, 1),
        ((70_001,), 0, 2),
        ((100, 3), 0, 1),
        ((2000, 132), 0, 2),
        ((7, 9, 40), (0, 2), 1),
    ],
)
def test_sums_share_their_work_between_threads(shape, axes, launches, target):
    x = whole(*shape)
    source = lower(lambda x: x.sum(axes), x)
    assert_same(compiled(source, targets=[target])(x), [x.sum(axes)])
    assert len(instructions(source, "launch", target)) == launches
    assert instructions(source, "exchange", target) or instructions(source, "barrier", target)


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, ml_dtypes.bfloat16, np.float64, np.uint64])
def test_every_width_of_value_crosses_lanes(dtype):
    check_against_cpu(lambda x: (x.max(1), x.argmin(0)), whole(70, 300, dtype=dtype, most=100))


@both_warps
def test_the_first_nan_wins_an_argmax(target):
    x = whole(4, 3000)
    x[1, [2999, 700]] = x[3, 7] = np.nan
    assert_same(
        compiled(lower(lambda x: (x.argmax(1), x.max(1)), x), targets=[target])(x), [x.argmax(1), x.max(1)]
    )


def test_an_initial_value_counts_once():
    x = whole(40_000)
    assert (
        compiled(lower(lambda x: lax.reduce(x, np.float32(5), lax.add, [0]), x), targets=["gpu-sim"])(x)[0]
        == x.sum() + 5
    )


def test_a_combiner_that_is_not_associative_runs_in_order():
    def function(x):
        return [lax.reduce(x, np.int32(1), lambda a, b: a * 3 + b, [axis]) for axis in (0, 1)]

    check_against_cpu(function, whole(37, 200, dtype=np.int32))


@pytest.mark.parametrize(
    ("combiner", "unusual"),
    [
        (lambda a, b: jnp.clip(a + b, -1e4, 1e4), np.float32(3e4)),
        (lambda a, b: jnp.clip(a + b, -(2**30), 2**30), np.int32(2**30)),
        (lambda a, b: jnp.where(b == 999, 0, a + b), np.int32(999)),
        (lambda a, b: jnp.where(b == np.inf, 0, a + b), np.float32(np.inf)),
        (lambda a, b: jnp.where(jnp.isnan(a), b, a + b), np.float32(np.nan)),
    ],
)
def test_a_combiner_that_is_associative_but_for_a_few_numbers_runs_in_order(combiner, unusual):
    x = whole(500, dtype=unusual.dtype)
    x[301] = unusual
    source = check_against_cpu(lambda x: lax.reduce(x, unusual.dtype.type(0), combiner, [0]), x)
    assert not instructions(source, "exchange")


def compose(f, g):
    return f[0] * g[0], f[1] * g[0] + g[1]


@both_warps
@pytest.mark.parametrize(
    ("shape", "axes"), [((40_003,), [0]), ((37, 200), [1]), ((300, 5), [0]), ((9, 3, 70), [0, 2])]
)
def test_an_associative_combiner_is_shared_in_order(shape, axes, target):
    def function(scales, shifts):
        return lax.reduce((2 * scales + 1, shifts), (np.int32(3), np.int32(5)), compose, axes)

    source = check_against_cpu(
        function, *(whole(*shape, dtype=np.int32, seed=n) for n in range(2)), target=target
    )
    assert instructions(source, "exchange", target)


def test_an_associative_combiner_at_run_time_sizes():
    def last_nonzero(x):
        return lax.reduce(x, np.float32(7), lambda a, b: jnp.where(b != 0, b, a), [1])

    exe = compiled(export(last_nonzero, "a, b"), targets=["gpu-sim"])
    for x in (np.zeros((2, 1), "f"), whole(3, 9001, most=1) * np.arange(9001, dtype="f")):
        assert_same(exe(x), [np.float32([[7, *row[row != 0]][-1] for row in x])])


def test_pooling():
    check_against_cpu(
        lambda x: lax.reduce_window(x, -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME"),
        whole(2, 9, 9, 16),
    )


def test_run_time_sizes():
    exe = compiled(export(lambda x: (x.sum(), x.sum(0), x.max(1)), "a, b"), targets=["gpu-sim"])
    for shape in [(1, 1), (3, 700), (1100, 67)]:
        x = whole(*shape)
        assert_same(exe(x), [x.sum(), x.sum(0), x.max(1)])


def layer_norm(x):
    centred = x - x.mean(-1, keepdims=True)
    return centred * lax.rsqrt((centred * centred).mean(-1, keepdims=True) + 1e-5)


@both_warps
@pytest.mark.parametrize("shape", [(300, 10), (9, 777), (8, 2048)])
def test_a_row_goes_through_all_its_stages_in_one_launch(shape, target):
    source = check_against_cpu(
        lambda x: layer_norm(jax.nn.softmax(x)), normal(shape), target=target, rtol=1e-5
    )
    (launch,) = instructions(source, "launch", target)
    assert launch.op.shared_bytes > 0


def test_rows_that_do_not_fit_in_shared_memory_use_the_workspace():
    source = check_against_cpu(jax.nn.softmax, normal((8, 13_001)), rtol=1e-5)
    assert instructions(source, "scratch")
    exe = compiled(export(jax.nn.softmax, "a, b"), targets=["gpu-sim"])
    for x in (normal((1, 1)), normal((5, 301))):
        assert_same(exe(x), [np.exp(x) / np.exp(x).sum(1, keepdims=True)], rtol=1e-5)


@pytest.mark.parametrize(
    "function",
    [lambda x: x.sum(), lambda x: x.T, jax.nn.softmax, lambda x: x @ x, jnp.sort],
    ids=["reduction", "transpose", "rows", "product", "sort"],
)
def test_the_simulator_notices_a_missing_barrier(function, monkeypatch):
    x, barrier, placed = normal((40, 40)), GpuBuilder.barrier, []

    def all_but_the_first(builder):
        if placed:
            barrier(builder)
        placed.append(True)

    check_against_cpu(function, x, rtol=1e-5)
    monkeypatch.setattr(GpuBuilder, "barrier", all_but_the_first)
    with pytest.raises(tk.RunError, match="shared memory"):
        compiled(lower(function, x), targets=["gpu-sim"])(x)
