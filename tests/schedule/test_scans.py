"""Long scans, which threads share in blocks."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tensorkiln.schedule.cpu.tuning import LONG_SCAN_LENGTH, SCAN_BLOCK
from tests.support.jax_programs import export, lower, normal
from tests.support.schedules import at_every_thread_count, instructions
from tests.support.targets import every_cpu_if_slow


def is_in_blocks(source):
    """One launch totals them, and another scans them."""
    return len(instructions(source, "tasks")) == 2


@every_cpu_if_slow
@pytest.mark.parametrize("shape", [(LONG_SCAN_LENGTH,), (3, 2, LONG_SCAN_LENGTH + 21)])
def test_a_long_running_sum_rounds_alike_at_every_thread_count(target, shape):
    x = abs(normal(shape))
    source = lower(lambda x: jnp.cumsum(x, -1), x)
    assert is_in_blocks(source)
    (found,) = at_every_thread_count(source, x, target=target, donate=[0])
    np.testing.assert_allclose(found, np.cumsum(x, -1, np.float64), rtol=1e-6)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("scan", "ufunc", "dtype"),
    [(lax.cumsum, np.add, "i4"), (lax.cummax, np.maximum, "f4"), (lax.cumprod, np.multiply, "u1")],
)
def test_long_exact_scans(scan, ufunc, dtype, reverse):
    x, step = (
        (np.random.default_rng(0).integers(1 << 20, size=70_001) | 1).astype(dtype),
        -1 if reverse else 1,
    )
    source = lower(lambda x: scan(x, reverse=reverse), x)
    assert is_in_blocks(source)
    wanted = ufunc.accumulate(x[::step], dtype=dtype)[::step]
    np.testing.assert_array_equal(*at_every_thread_count(source, x), wanted)


def test_a_scan_of_run_time_length_may_be_short_or_long():
    source = export(jnp.cumsum, "n")
    assert is_in_blocks(source)
    for length in (1, 17, SCAN_BLOCK, SCAN_BLOCK + 1, LONG_SCAN_LENGTH, LONG_SCAN_LENGTH + 1):
        x = abs(normal((length,)))
        np.testing.assert_allclose(
            *at_every_thread_count(source, x), np.cumsum(x, dtype=np.float64), rtol=1e-6
        )
