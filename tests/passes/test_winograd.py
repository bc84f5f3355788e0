import numpy as np
import pytest
from jax import lax
from numpy.lib.stride_tricks import sliding_window_view

import tensorkiln as tk
from tests.support.jax_programs import assert_near, compiled, lower, normal, widen
from tests.support.simulation import assert_same, whole
from tests.support.targets import every_cpu_if_slow


def convolve(x, kernel, padding=((1, 1), (1, 1)), step=1):
    return lax.conv_general_dilated(x, kernel, (step, step), padding, None, None, ("NHWC", "HWIO", "NHWC"))


def in_numpy(x, kernel, padding=((1, 1), (1, 1))):
    windows = sliding_window_view(np.pad(widen(x), [(0, 0), *padding, (0, 0)]), (3, 3), (1, 2))
    return np.einsum("nhwcij,ijck->nhwk", windows, widen(kernel), optimize=True)


def build(source, folder, **options):
    """The executable, and whether it has the sixteen products."""
    executable = compiled(source, dump_dir=folder, **options)
    return executable, "f32[16, " in (folder / "optimized.graph").read_text()


@every_cpu_if_slow
@pytest.mark.parametrize(
    ("shape", "padding"),
    [((1, 14, 12, 64), ((1, 1), (1, 1))), ((2, 9, 13, 70), ((0, 2), (0, 0)))],
    ids=["even", "odd"],
)
def test_it_is_as_accurate_as_the_plain_sum_and_exact_on_whole_numbers(target, shape, padding, tmp_path):
    kernel = whole(3, 3, shape[-1], 67)
    source = lower(lambda x: convolve(x, kernel, padding), normal(shape))
    executable, is_used = build(source, tmp_path, targets=[target])
    assert is_used
    assert_near(executable(normal(shape))[0], in_numpy(normal(shape), kernel, padding), roundings=8)
    assert_same(executable(whole(*shape)), [in_numpy(whole(*shape), kernel, padding).astype("f4")])


def test_a_nan_spoils_only_the_windows_that_hold_it(tmp_path):
    x, kernel = normal((1, 14, 14, 64)), normal((3, 3, 64, 64))
    x[0, 5, 8, 3] = x[0, 0, 13, 9] = np.nan
    executable, is_used = build(lower(lambda x: convolve(x, kernel), x), tmp_path)
    assert is_used and np.array_equal(np.isnan(executable(x)[0]), np.isnan(in_numpy(x, kernel)))


@pytest.mark.parametrize("is_external", [False, True])
def test_filters_that_are_arguments_or_external_weights(is_external, tmp_path):
    x, kernel = normal((1, 24, 24, 64)), normal((3, 3, 64, 64), seed=1)
    options = {"external_weights": ["kernel"]} if is_external else {}
    executable, is_used = build(lower(lambda x, kernel: convolve(x, kernel), x, kernel), tmp_path, **options)
    assert is_used
    if is_external:
        executable = tk.load(executable.to_bytes(), weights={"kernel": kernel})
    assert_near(executable(x, *[kernel] * (not is_external))[0], in_numpy(x, kernel), roundings=8)


@pytest.mark.parametrize(
    ("shape", "step", "options"),
    [
        ((1, 14, 14, 32), 1, {}),
        ((1, 8, 8, 64), 1, {}),
        ((8, 56, 56, 64), 1, {}),
        ((1, 28, 28, 64), 2, {}),
        ((1, 14, 14, 64), 1, {"targets": ["host", "gpu-sim"]}),
    ],
    ids=["few channels", "few tiles", "beyond the cache", "strided", "beside a GPU"],
)
def test_it_is_not_used_where_it_would_not_pay(shape, step, options, tmp_path):
    kernel = normal((3, 3, shape[-1], shape[-1]))
    source = lower(lambda x: convolve(x, kernel, step=step), np.zeros(shape, "f4"))
    assert not build(source, tmp_path, **options)[1]
