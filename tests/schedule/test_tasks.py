"""Maps and reductions that would leave many threads idle, if they were cut in the plainest way."""

import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.jax_programs import lower, normal
from tests.support.schedules import at_every_thread_count, instructions, procedures
from tests.support.targets import every_cpu_if_slow


def task_counts(source):
    return [x.operands[0].bits for x in instructions(source, "tasks")]


@every_cpu_if_slow
@pytest.mark.parametrize(
    ("shape", "widths"),
    [((509, 301), ((1, 2), (3, 1))), ((37, 41, 101), ((1, 1), (2, 1), (0, 0))), ((100_003,), ((9, 11),))],
)
def test_borders_are_written_by_the_tasks_beside_them(target, shape, widths):
    x = normal(shape)
    source = lower(lambda x: jnp.pad(x, widths, constant_values=7), x)
    (procedure,) = procedures(source)
    assert [x.op for x in procedure.body.instructions if x.blocks or x.op == "store"] == ["tasks"]
    found = at_every_thread_count(source, x, target=target)
    np.testing.assert_array_equal(*found, np.pad(x, widths, constant_values=7))


@every_cpu_if_slow
@pytest.mark.parametrize("function", [lambda x: x.T, lambda x: x.T + 1], ids=["plain", "fused"])
def test_a_long_band_of_transposed_tiles_is_shared(target, function):
    x = normal((9001, 19))
    source = lower(function, x)
    assert task_counts(source)[0] > 16
    np.testing.assert_array_equal(*at_every_thread_count(source, x, target=target), function(x))


def test_the_partial_sums_of_long_columns_are_shared():
    x = normal((4099, 1024))
    source = lower(lambda x: x.max(0), x)
    assert len(task_counts(source)) == 2
    np.testing.assert_array_equal(*at_every_thread_count(source, x), x.max(0))
