"""Many FFTs go through butterflies side by side, however short, and in one kernel."""

import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.guard_pages import guarded
from tests.support.jax_programs import assert_near, compiled, export, graph_of, lower, normal, widen
from tests.support.levels import ops_in
from tests.support.schedules import kernels_of

slow = pytest.mark.slow


def transform(name, rows, length):
    shape = (rows, length // 2 + 1 if name == "irfft" else length)
    x = normal(shape, np.float32 if name == "rfft" else np.complex64)
    return lower(lambda x: getattr(jnp.fft, name)(x, length), x), x


def uses_products(source):
    return "dot" in ops_in(graph_of(source).body)


def check(name, rows, length, target="host"):
    source, x = transform(name, rows, length)
    (found,) = compiled(source, targets=[target])(guarded(x))
    assert_near(found, getattr(np.fft, name)(widen(x), length), 4)
    return source


@pytest.mark.parametrize(
    ("name", "rows", "length"),
    [
        ("ifft", 64, 8),
        ("rfft", 67, 16),
        *(
            pytest.param(name, rows, length, marks=slow)
            for name in ("fft", "ifft", "rfft", "irfft")
            for rows, length in [(65, 15), (72, 64)]
        ),
    ],
)
def test_many_short_transforms_use_butterflies(name, rows, length):
    assert not uses_products(check(name, rows, length))


@slow
@pytest.mark.parametrize("target", ["x86-64-v2", "gpu-sim"])
@pytest.mark.parametrize("name", ["rfft", "irfft"])
def test_short_transforms_on_other_targets(target, name):
    assert not uses_products(check(name, 67, 24, target))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "rows", "length"),
    [("fft", 63, 8), ("fft", 67, 7), ("rfft", 67, 34)],
    ids=["few", "tiny", "prime"],
)
def test_other_short_transforms_are_products(name, rows, length):
    assert uses_products(check(name, rows, length))


@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft"])
def test_a_batch_of_transforms_is_one_kernel(name):
    source, _ = transform(name, 256, 256)
    (kernel,) = kernels_of(source)
    assert kernel.axes and len(kernel.stages) > 2


@slow
@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft"])
def test_the_passes_of_one_kernel_hand_on_their_rows(name):
    assert len(kernels_of(check(name, 256, 256))) == 1


@slow
def test_short_transforms_down_the_columns_of_any_number_of_matrices():
    executable = compiled(export(lambda x: jnp.fft.rfft(x, axis=1), "n, 20, 67"))
    for count in (1, 5):
        x = normal((count, 20, 67))
        assert_near(executable(guarded(x))[0], np.fft.rfft(widen(x), axis=1), 4)
