"""Sorts on both sides of each method's thresholds, with ties, NaN and signed zeros."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tensorkiln.schedule.cpu.tuning import BARE_SORT_LENGTH
from tests.support.guard_pages import guarded
from tests.support.jax_programs import compiled, export, lower, run
from tests.support.levels import plan_of
from tests.support.schedules import instructions, on_threads
from tests.support.targets import every_cpu_if_slow


@pytest.mark.parametrize(
    "dtype, length",
    [("f4", 2), ("f4", 160), ("f4", 161), ("f4", 8192), ("f8", 81), ("f8", 9001), ("i1", 300), ("u8", 77)],
)
def test_argsort_is_stable(dtype, length):
    x = (np.random.default_rng(length).integers(-40, 40, (3, length)) * 3).astype(dtype)
    if x.dtype.kind == "f":
        x[:, ::7] *= np.array([[np.nan], [-0.0], [1e30]], dtype)
    (order,) = run(jnp.argsort, x)
    np.testing.assert_array_equal(order, np.argsort(x, kind="stable"))


@pytest.mark.parametrize("length, count", [(31, 3), (32, 8), (101, 5), (1000, 1), (5003, 70)])
def test_top_k_takes_the_earliest_of_equals(length, count):
    random = np.random.default_rng(length)
    rows = [
        random.standard_normal(length),
        np.zeros(length),
        np.arange(length),
        random.integers(3, size=length),
    ]
    x = np.array([*rows, np.full(length, -np.inf)], np.float32)
    values, positions = run(lambda x: jax.lax.top_k(x, count), x)
    expected = np.argsort(-x, kind="stable")[:, :count]
    np.testing.assert_array_equal(positions, expected)
    np.testing.assert_array_equal(values, np.take_along_axis(x, expected, 1))


def test_top_k_stores_no_whole_sort():
    plan = plan_of(lambda x: jax.lax.top_k(x, 4), np.zeros((8, 4096), np.float32))
    assert plan.arena_bytes <= 1024


def test_a_sort_by_two_keys_keeps_its_first_few():
    a, b = np.random.default_rng(0).integers(4, size=(2, 300), dtype=np.int32)
    results = run(lambda a, b: [x[:50] for x in jax.lax.sort((a, b), num_keys=2)], a, b)
    first = np.lexsort((b, a))[:50]
    np.testing.assert_array_equal(results, [a[first], b[first]])


def with_distinct_equals(shape, dtype):
    """Random bits, with zeros and NaNs of both signs, which only their bits tell apart."""
    random, size = np.random.default_rng(0), np.dtype(dtype).itemsize
    x = random.integers(256, size=(*shape, size), dtype=np.uint8).view(dtype)[..., 0]
    if x.dtype.kind == "f":
        bits = x.view(f"u{size}")
        bits[..., ::5] |= np.array(np.nan, dtype).view(bits.dtype)
        x[..., ::7] = random.choice([0.0, -0.0, np.inf, -np.inf], x[..., ::7].shape)
    return x


def assert_same_bits(got, want):
    np.testing.assert_array_equal(got.view(f"u{got.itemsize}"), want.view(f"u{want.itemsize}"))


def is_bare(source):
    """Its workspace is two lines of elements, and the digits' counters if they are too many for the stack."""
    return len(instructions(source, "scratch")) <= 3


@every_cpu_if_slow
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_long_sort_keeps_equal_elements_in_order(target, dtype):
    x = with_distinct_equals((3, BARE_SORT_LENGTH + 3), dtype)
    source = lower(jnp.sort, x)
    assert is_bare(source)
    (found,) = on_threads(2, source, target)(guarded(x), donate=[0])
    assert_same_bits(found, np.take_along_axis(x, np.argsort(x, kind="stable"), 1))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["f2", "f4", "i1", "u2", "i4", "u8"])
def test_a_long_descending_sort_down_columns(dtype):
    x = with_distinct_equals((2, BARE_SORT_LENGTH), dtype).T.copy()
    source = lower(lambda x: jnp.sort(x, 0, descending=True), x)
    assert is_bare(source)
    wanted = np.take_along_axis(x, np.argsort(x, 0, kind="stable"), 0)[::-1]
    assert_same_bits(compiled(source)(guarded(x))[0], wanted)


def test_a_long_sort_by_a_descending_key_is_stable():
    text = f"tensor<{BARE_SORT_LENGTH}xi32>"
    source = f"""func.func @main(%x: {text}) -> {text} {{
      %y = "stablehlo.sort"(%x) <{{dimension = 0 : i64, is_stable = true}}> ({{
      ^bb0(%a: tensor<i32>, %b: tensor<i32>):
        %bits = stablehlo.constant dense<28> : tensor<i32>
        %p = stablehlo.shift_right_arithmetic %a, %bits : tensor<i32>
        %q = stablehlo.shift_right_arithmetic %b, %bits : tensor<i32>
        %before = stablehlo.compare GT, %p, %q : (tensor<i32>, tensor<i32>) -> tensor<i1>
        stablehlo.return %before : tensor<i1>
      }}) : ({text}) -> {text}
      return %y : {text}
    }}"""
    x = with_distinct_equals((BARE_SORT_LENGTH,), "i4")
    assert is_bare(source)
    assert_same_bits(compiled(source)(guarded(x))[0], x[np.argsort(-(x >> 28), kind="stable")])


@pytest.mark.parametrize(
    ("function", "reference", "length"),
    [(jnp.sort, np.sort, BARE_SORT_LENGTH - 1), (jnp.argsort, np.argsort, BARE_SORT_LENGTH)],
    ids=["short", "positions"],
)
def test_other_sorts_move_keys_and_positions(function, reference, length):
    x = with_distinct_equals((length,), "i4") >> 20
    source = lower(function, x)
    assert not is_bare(source)
    np.testing.assert_array_equal(compiled(source)(x)[0], reference(x, kind="stable"))


@pytest.mark.slow
def test_a_sort_of_run_time_length_may_be_short():
    source = export(jnp.sort, "n")
    assert not is_bare(source)
    executable = compiled(source)
    for length in (3, BARE_SORT_LENGTH + 1):
        x = with_distinct_equals((length,), "f4")
        assert_same_bits(executable(guarded(x))[0], x[np.argsort(x, kind="stable")])
