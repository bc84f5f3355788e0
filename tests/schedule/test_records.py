"""Arrays of short records, which are shuffled rather than gathered, and products with few columns."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.support.guard_pages import guarded
from tests.support.jax_programs import compiled, lower
from tests.support.schedules import at_every_thread_count, choices, instructions, kernels_of
from tests.support.simulation import assert_same, whole
from tests.support.targets import every_cpu, every_cpu_if_slow


def shuffled_fields(module, x):
    width = x.shape[1]
    return module.stack([x[:, (3 * n + 1) % width] * (n + 2) - x[:, n] for n in range(width)], 1)


@every_cpu_if_slow
@pytest.mark.parametrize("width", [3, 5, 6, 8, 9, 12, 13, 16])
def test_fields_are_read_and_written_as_whole_vectors(target, width):
    x = whole(1003, width, most=99)
    source = lower(lambda x: shuffled_fields(jnp, x), x)
    assert "interleaved" in choices(source)
    assert_same(at_every_thread_count(source, x, target=target), [shuffled_fields(np, x)])


def test_whole_vectors_of_records_need_no_gather():
    source = lower(lambda x: shuffled_fields(jnp, x), whole(256, 6))
    assert not instructions(source, "gather", "scatter", target="x86-64-v4")


@every_cpu_if_slow
@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.float32])
@pytest.mark.parametrize(("length", "start", "step"), [(449, 0, 7), (448, 6, 7), (770, 2, 12), (193, 0, 3)])
def test_strided_reads_stay_inside_their_array(target, dtype, length, start, step):
    x = np.arange(length).astype(dtype)
    run = compiled(lower(lambda x: lax.slice(x, [start], [length], [step]) + 1, x), targets=[target])
    for at_end in (False, True):
        assert_same(run(guarded(x, at_end=at_end)), [x[start::step] + 1])


@every_cpu
@pytest.mark.parametrize(
    ("left", "right"),
    [((1001, 3), (3, 3)), ((517, 16), (16, 2)), ((333, 3, 3), (333, 3, 3)), ((130, 4, 2), (130, 2, 4))],
    ids=str,
)
def test_products_of_small_matrices_are_unrolled(target, left, right):
    x, y = whole(*left), whole(*right, seed=1)
    source = lower(jnp.matmul, x, y)
    assert "short sums: unrolled" in choices(source)
    assert_same(at_every_thread_count(source, x, y, target=target), [x @ y])


@every_cpu_if_slow
def test_an_unrolled_reduction_keeps_its_order_and_all_its_results(target):
    x = whole(300, 4, 3, most=1)  # With many ties.
    x[7, 2, 1] = np.nan
    source = lower(lambda x: lax.argmax(x, 1, np.int32), x)
    assert "short sums: unrolled" in choices(source)
    assert_same(at_every_thread_count(source, x, target=target), [np.int32(x.argmax(1))])


@every_cpu
@pytest.mark.parametrize(
    ("dtype", "terms", "columns"),
    [
        (np.float32, 301, 7),
        (np.float32, 2051, 3),
        (np.float32, 64, 4),
        (np.float64, 45, 3),
        (np.int32, 19, 5),
    ],
)
def test_few_columns_take_several_terms_at_once(target, dtype, terms, columns):
    x, y = whole(203, terms, dtype=dtype), whole(terms, columns, dtype=dtype, seed=1)
    with jax.enable_x64():
        source = lower(jnp.matmul, x, y)
    assert_same(at_every_thread_count(source, x, y, target=target), [x @ y])


def test_few_columns_fill_whole_vectors():
    source = lower(jnp.matmul, whole(200, 64), whole(64, 4))
    assert {x.results[0].lanes for x in instructions(source, "fma", target="x86-64-v4")} == {16}


def test_an_infinity_stays_in_its_own_row_and_column():
    x, y = whole(40, 37), whole(37, 3, seed=1)
    x[5, 36], y[33, 1] = np.inf, -np.inf
    with np.errstate(invalid="ignore"):
        assert_same(compiled(lower(jnp.matmul, x, y))(x, y), [(x[:, :, None] * y).sum(1)])


@every_cpu_if_slow
@pytest.mark.parametrize(("outputs", "step"), [(1, 1), (3, 1), (3, 2)])
def test_the_gradient_of_a_filter_with_few_outputs_transposes_no_input(target, outputs, step):
    x, kernel = whole(2, 19, 17, 21), whole(3, 3, 21, outputs, seed=1)
    back = whole(2, -(-17 // step), -(-15 // step), outputs, seed=2)

    def gradient(x, back):
        def convolve(kernel):
            layouts = "NHWC", "HWIO", "NHWC"
            return lax.conv_general_dilated(x, kernel, (step, step), "VALID", dimension_numbers=layouts)

        return jax.vjp(convolve, kernel)[1](back)[0]

    source = lower(gradient, x, back)
    assert all(buffer.size < x.size / 2 for each in kernels_of(source) for buffer in each.outputs)
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (1, 2))[:, ::step, ::step]
    wanted = np.einsum("nhwcij,nhwo->ijco", windows, back)
    assert_same(at_every_thread_count(source, x, back, target=target), [wanted])
