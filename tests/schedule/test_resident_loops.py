"""On a CPU, an innermost loop with a small body is one kernel."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tensorkiln.ir.plan import While
from tensorkiln.ir.resident import ResidentLoop
from tensorkiln.planning.cpu_plans import plan_for_cpus
from tests.support.guard_pages import guarded
from tests.support.jax_programs import compiled, export, lower
from tests.support.levels import planned, steps_of
from tests.support.simulation import assert_same, whole
from tests.support.targets import every_cpu, every_cpu_if_slow


def loops(source):
    """How many are kernels, and how many are the host's."""
    steps = plan_for_cpus(planned(source)).steps
    return sum(isinstance(x.kernel, ResidentLoop) for x in steps_of(steps)), len(steps_of(steps, While))


def running(x):
    return lax.scan(lambda total, x: (jnp.maximum(total + x, 0), total), jnp.zeros_like(x[0]), x)


def running_in_numpy(x):
    totals = [np.zeros_like(x[0])]
    for row in x:
        totals.append(np.maximum(totals[-1] + row, 0))
    return [totals[-1], np.stack(totals[:-1])]


@every_cpu
@pytest.mark.parametrize(("shape", "dtype"), [((99,), "f4"), ((99, 2), "f4"), ((50, 7), "i2")], ids=str)
def test_a_scan_over_a_few_numbers(target, shape, dtype):
    x = whole(*shape, dtype=dtype)
    source = lower(running, x)
    assert loops(source) == (1, 0)
    executable = compiled(source, targets=[target])
    assert_same(executable(guarded(x)), running_in_numpy(x))
    assert_same(executable(x.copy(), donate=[0]), running_in_numpy(x))


def test_an_open_number_of_trips():
    source = export(lambda x: lax.fori_loop(0, x.shape[0], lambda _, y: y + 2, x[0]), "n")
    assert loops(source) == (1, 0)
    for count in (1, 5, 1000):
        assert compiled(source)(np.ones(count, "f4"))[0] == 1 + 2 * count


@every_cpu_if_slow
def test_a_condition_and_a_branch_across_returns_to_the_host(target):
    def count(limit):
        def trip(state):
            at, total, is_odd = state
            return at + 1, lax.cond(is_odd, lambda: total + at, lambda: total - 1), ~is_odd

        return lax.while_loop(lambda state: state[0] < limit, trip, (0, 0, False))

    source = lower(count, np.int64(0))
    assert loops(source) == (1, 1)
    executable = compiled(source, targets=[target])
    for limit in (0, 1, 16383, 16384, 16385, 50001):
        wanted = [limit, sum(range(1, limit, 2)) - len(range(0, limit, 2)), limit % 2 == 1]
        assert [x.item() for x in executable(np.int64(limit))] == wanted


def test_outer_loops_and_large_bodies_stay_with_the_host():
    x = whole(9, 20)
    nested = lower(lambda x: lax.map(running, x), x)
    assert loops(nested) == (1, 1)
    assert_same(compiled(nested)(x), list(map(np.stack, zip(*map(running_in_numpy, x), strict=True))))
    assert loops(lower(running, whole(20, 50_000))) == (0, 1)
