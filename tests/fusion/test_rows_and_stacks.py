"""Guarded reads within a row, grids of stacks, and small reads of what is about to be updated."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tensorkiln.ir.plan import Copy, While
from tensorkiln.ir.scalar import walk
from tests.support.guard_pages import guarded
from tests.support.jax_programs import compiled, export, lower
from tests.support.levels import plan_of, steps_of
from tests.support.schedules import kernels_of, on_threads
from tests.support.simulation import assert_same, whole
from tests.support.targets import every_target_if_slow, gpu_too_if_slow

X = whole(301, 131, dtype=np.int32, most=100)


def check(function, *arrays, target="host"):
    source = lower(partial(function, jnp), *arrays)
    executable = on_threads(3, source, target)
    for at_end in (True, False):
        assert_same(executable(*(guarded(x, at_end=at_end) for x in arrays)), [function(np, *arrays)])
    return kernels_of(source)


def with_moved(move, xp, x):
    y = (x - x.max(1, keepdims=True)) % 11
    return y + move(xp, y)


def shifted_right(xp, y):
    return xp.pad(y, [(0, 0), (3, 0)])[:, :-3]


@every_target_if_slow
@pytest.mark.parametrize("move", [shifted_right, lambda xp, y: xp.roll(y, -5, 1)], ids=["padded", "rolled"])
def test_a_guarded_read_of_its_own_row_joins_the_kernel(target, move):
    (kernel,) = check(partial(with_moved, move), X, target=target)
    assert kernel.axes and kernel.temporaries


@pytest.mark.parametrize(
    "move",
    [
        lambda xp, y: xp.pad(y, [(1, 0), (0, 0)])[:-1],
        lambda xp, y: xp.roll(y, 1, 0),
        lambda xp, y: xp.pad(y.ravel(), (0, 1))[1:].reshape(y.shape),
        lambda xp, y: xp.pad(y[::-1], [(0, 0), (3, 0)])[:, :-3],
    ],
    ids=["row above", "rolled rows", "over the row's end", "mirrored row"],
)
def test_a_guarded_read_of_another_row_does_not(move):
    assert len(check(partial(with_moved, move), X)) == 2


@pytest.mark.slow
def test_guarded_reads_in_any_number_of_rows():
    def rolled(xp, y):
        return xp.concatenate(xp.split(y, [5], 1)[::-1], 1)

    source = export(partial(with_moved, rolled, jnp), "n, 131", dtype=np.int32)
    assert len(kernels_of(source)) == 1
    executable = compiled(source)
    for rows in (1, 2, 67):
        assert_same(executable(guarded(X[:rows])), [with_moved(rolled, np, X[:rows])])


def grid(xp, x, *, inner_axes=(2, 2), outer_axis=1):
    y = x % 11
    parts = [[y + 1, y * 3, y - x], [y * y, y + x, 5 - y]]
    return xp.concatenate([xp.concatenate(*each) for each in zip(parts, inner_axes, strict=True)], outer_axis)


@every_target_if_slow
def test_the_cells_of_a_grid_share_their_work(target):
    (kernel,) = check(grid, whole(5, 7, 19, dtype=np.int32, most=100), target=target)
    (stage,) = kernel.stages
    assert len(stage.stores) == 6
    assert [node.op for node in walk(stage.expressions())].count("rem") == 1


def uneven(xp, x):
    y = x % 11
    return xp.concatenate([xp.concatenate([y + 1, y * 3], 1), xp.concatenate([y[:2] - 1, y[:2] * 5], 1)], 0)


def crossed(xp, x):
    y, z = x[:, :10] % 11, x[:2, :20] % 7
    return xp.concatenate([xp.concatenate([y + 1, y * 3], 1), xp.concatenate([z - 1, z * 5], 0)], 0)


def columns_first(xp, x):
    return grid(xp, x, inner_axes=(0, 0))


@pytest.mark.slow
@pytest.mark.parametrize("function", [uneven, crossed, columns_first])
def test_other_nested_concatenations_are_no_grids(function):
    kernels = check(function, X[:4, :21])
    assert all(len(stage.stores) <= 2 for kernel in kernels for stage in kernel.stages)


@pytest.mark.slow
def test_a_grid_of_run_time_size():
    source = export(partial(grid, jnp), "n, m, 19", dtype=np.int32)
    assert [len(stage.stores) for kernel in kernels_of(source) for stage in kernel.stages] == [6]
    executable = compiled(source)
    for shape in [(1, 1), (3, 7)]:
        x = whole(*shape, 19, dtype=np.int32, most=100)
        assert_same(executable(guarded(x)), [grid(np, x)])


def loop_steps(function, *arguments):
    (loop,) = steps_of(plan_of(function, *arguments).steps, While)
    return loop.body


@gpu_too_if_slow
@pytest.mark.parametrize("is_read_later", [False, True])
def test_a_small_read_is_copied_only_if_it_may_come_after_the_update(target, is_read_later):
    def step(i, state):
        x, total = state
        rows = lax.dynamic_slice_in_dim(x, i, 2)
        x = lax.dynamic_update_index_in_dim(x, rows.max(0) % 11, i + 1, 0)
        return x, total + (rows * x[-2:]).max(0) if is_read_later else total

    def function(x):
        return lax.fori_loop(0, len(x) - 1, step, (x, x[0]))

    x, total = X[:19].copy(), X[0]
    for i in range(18):
        rows = x[i : i + 2].copy()
        x[i + 1] = rows.max(0) % 11
        total = total + (rows * x[-2:]).max(0) if is_read_later else total
    assert_same(compiled(lower(function, x), targets=[target])(guarded(X[:19])), [x, total])

    body = loop_steps(function, x)
    stores = [x for launch in steps_of(body) for stage in launch.kernel.stages for x in stage.stores]
    assert any(store.buffer.size == rows.size for store in stores) == is_read_later
    assert all(store.offset is not None for store in stores if store.buffer.size == x.size)
    assert all(copy.nbytes < rows.nbytes for copy in steps_of(body, Copy))
