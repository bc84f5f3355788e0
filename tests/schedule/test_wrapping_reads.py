"""A map is cut where a read wraps round, so that each piece reads whole vectors."""

import jax.numpy as jnp
import numpy as np
import pytest

from tensorkiln.base.targets import CPU_TARGETS
from tensorkiln.schedule.cpu.pieces import cut_at_conditions
from tests.support.guard_pages import guarded
from tests.support.jax_programs import compiled, lower
from tests.support.schedules import kernels_of
from tests.support.simulation import assert_same, whole
from tests.support.targets import every_cpu_if_slow


@every_cpu_if_slow
@pytest.mark.parametrize(
    ("window", "lengths"),
    [
        (slice(0, 38), [37, 1]),
        (slice(20, 70), [17, 33]),
        (slice(60, 20, -1), [24, 16]),
        (slice(40, 100, 3), [12, 8]),
        (slice(40, 74), [34]),
        (slice(20, 100), [80]),
    ],
    ids=["last", "middle", "backwards", "strided", "never", "twice"],
)
def test_a_read_that_wraps_once_is_cut_there(target, window, lengths):
    x = whole(37, most=1000)
    source = lower(lambda x: jnp.tile(x, 3)[window] + 1, x)
    ((stage,),) = (kernel.stages for kernel in kernels_of(source))
    assert [piece.axes[0].extent for piece in cut_at_conditions(stage, CPU_TARGETS[target])] == lengths
    executable = compiled(source, targets=[target])
    for at_end in (True, False):
        assert_same(executable(guarded(x, at_end=at_end)), [np.tile(x, 3)[window] + 1])
