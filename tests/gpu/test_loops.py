"""Loops on a GPU: counted ones wait for nothing, and small ones are one kernel."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tensorkiln.base.families import GPUS
from tensorkiln.ir.plan import Copy, Launch, While, walk_steps
from tensorkiln.planning import gpu_plans
from tensorkiln.schedule import resident
from tensorkiln.schedule.gpu import tuning
from tests.support.jax_programs import compiled, export, lower
from tests.support.levels import planned
from tests.support.simulation import SIMULATORS, assert_same, check_against_cpu, whole


def loops_of(source):
    """In order: `kernel` for a loop inside one, and `counted` or `waiting` for one of the host's."""
    plan = gpu_plans.plan_for_gpus(planned(source, GPUS), may_join_kernels=True)
    return [
        "kernel" if isinstance(x, Launch) else "counted" if x.predicate is None else "waiting"
        for x in walk_steps(plan.steps)
        if isinstance(x, While) or (isinstance(x, Launch) and x.kernel.name.startswith("loop"))
    ]


def recurrence(matrix, xs):
    def step(state, x):
        state = (state @ matrix + x - state.max()) % 7
        return state, state.sum(-1)

    return lax.scan(step, jnp.zeros_like(xs[0]), xs)


def collatz(x):
    def step(state):
        n, trips, seen = state
        return lax.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), trips + 1, seen.at[n % 16].add(1)

    return lax.while_loop(lambda state: state[0] != 1, step, (x, 0, jnp.zeros(16, np.int32)))


@pytest.mark.parametrize("target", SIMULATORS)
@pytest.mark.parametrize(("batch", "width"), [(1, 5), (40, 33)])
def test_a_small_scan_is_one_kernel(batch, width, target):
    source = check_against_cpu(recurrence, whole(width, width), whole(11, batch, width), target=target)
    assert loops_of(source) == ["kernel"]


def test_a_large_body_is_launched_trip_by_trip_with_no_condition():
    assert loops_of(lower(recurrence, whole(512, 512), whole(11, 64, 512))) == ["counted"]


@pytest.mark.parametrize("room", [0, 100, tuning.RESIDENT_SHARED_BYTES])
def test_every_kind_of_stage_runs_inside_a_loop_wherever_its_buffers_lie(room, monkeypatch):
    def step(_, state):
        x, y, flags = state
        x = jnp.cumsum(jnp.sort(x.T + flags, axis=1), axis=0) % 11
        return y.at[x[0].astype(int)].add(1.0), x - jnp.argmax(y, axis=0), ~flags

    monkeypatch.setattr(tuning, "RESIDENT_SHARED_BYTES", room)
    arguments = whole(13, 13), whole(13, 13, seed=1), whole(13) > 0
    assert loops_of(check_against_cpu(lambda *x: lax.fori_loop(0, 9, step, x), *arguments)) == ["kernel"]


@pytest.mark.parametrize("trips", [2, resident._TRIPS])
def test_a_loop_with_a_condition_goes_on_where_its_kernel_stopped(trips, monkeypatch):
    monkeypatch.setattr(resident, "_ROUNDS", trips)
    monkeypatch.setattr(resident, "_TRIPS", trips)
    source = lower(collatz, np.int32(0))
    assert loops_of(source) == ["waiting", "kernel"]
    exe = compiled(source, targets="gpu-sim")
    for start, steps in ((1, 0), (4, 2), (8, 3), (16, 4), (27, 111)):
        _, counted, seen = exe(np.int32(start))
        assert counted == seen.sum() == steps


def test_a_loop_with_a_condition_keeps_the_one_around_it_on_the_host():
    def total(xs):
        return lax.scan(lambda total, x: (total + collatz(x)[1], None), 0, xs)[0]

    assert loops_of(check_against_cpu(total, np.arange(1, 11, dtype=np.int32))) == [
        "counted",
        "waiting",
        "kernel",
    ]


def test_the_trips_may_be_a_run_time_size():
    def halve(x, y):
        return lax.fori_loop(2, x.shape[0], lambda _, y: y * 0.5 + y.sum(), y)

    source = export(halve, "n", "3")
    assert loops_of(source) == ["kernel"]
    on_gpu, on_cpu = compiled(source, targets="gpu-sim"), compiled(source)
    for length, factor in ((1, 1), (2, 1), (5, 3.5**3)):
        arguments = whole(length), np.ones(3, np.float32)
        assert_same([*on_gpu(*arguments), *on_cpu(*arguments)], [np.full(3, factor, np.float32)] * 2)


def test_a_donated_state_may_be_the_result():
    exe = compiled(
        lower(lambda x: lax.fori_loop(0, 9, lambda _, x: x[::-1] + jnp.arange(200), x), whole(200)),
        targets="gpu-sim",
    )
    (y,) = exe(exe.to_device(whole(200)), donate=[0])
    np.testing.assert_array_equal(y, whole(200)[::-1] + 4 * 199 + np.arange(200))


def test_only_the_copies_that_donation_can_spare_are_left_to_the_runtime():
    plan = planned(lower(lambda x: (x, x + 1, x + 1), whole(9)), GPUS)
    for steps, copies in ((plan.steps, 2), (gpu_plans.plan_for_gpus(plan, may_join_kernels=True).steps, 1)):
        assert sum(isinstance(step, Copy) for step in steps) == copies
