"""Sorts on both sides of each method's thresholds, with ties, NaN and signed zeros."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tensorkiln.schedule.cpu.tuning import CACHED_SORT_LENGTH, LONG_SORT_LENGTH
from tests.support.guard_pages import guarded
from tests.support.jax_programs import compiled, export, lower, run
from tests.support.levels import plan_of
from tests.support.schedules import at_every_thread_count, instructions
from tests.support.targets import every_cpu_if_slow


@pytest.mark.parametrize(
    "dtype, length",
    [
        ("f4", 2),
        ("f4", 128),
        ("f4", 129),
        ("f4", 256),
        ("f4", 257),
        ("f4", 8192),
        ("f8", 129),
        ("f8", 9001),
        ("i1", 300),
        ("u8", 77),
    ],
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


def is_in_buckets(source):
    """Threads rank a sample, find each element's bucket, deal the elements out, and sort the buckets."""
    return len(instructions(source, "tasks")) >= 4


@every_cpu_if_slow
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_long_sort_keeps_equal_elements_in_order(target, dtype):
    x = with_distinct_equals((3, LONG_SORT_LENGTH + 3), dtype)
    source = lower(jnp.sort, x)
    assert is_in_buckets(source)
    (found,) = at_every_thread_count(source, x, target=target, donate=[0])
    assert_same_bits(found, np.take_along_axis(x, np.argsort(x, kind="stable"), 1))


def test_buckets_may_be_empty_or_hold_everything():
    """Some are then too large for their threads' own memory."""
    random, length = np.random.default_rng(0), 300_007
    source = lower(jnp.argsort, np.zeros(length, np.int32))
    spread = random.integers(-(2**31), 2**31, length)
    for x in (spread, spread * 0, spread % 3, -np.arange(length), np.where(spread % 50, 7, spread)):
        (order,) = at_every_thread_count(source, x.astype(np.int32))
        np.testing.assert_array_equal(order, np.argsort(x, kind="stable"))


def test_many_long_lines_are_each_sorted_by_one_thread():
    x = with_distinct_equals((9, CACHED_SORT_LENGTH + 5), "f4")
    source = lower(jnp.sort, x)
    assert len(instructions(source, "tasks")) == 1
    (found,) = at_every_thread_count(source, x)
    assert_same_bits(found, np.take_along_axis(x, np.argsort(x, kind="stable"), 1))


def test_threads_share_the_merges_of_a_long_sort_by_two_keys():
    a, b = np.random.default_rng(0).integers(99, size=(2, LONG_SORT_LENGTH + 1), dtype=np.int32)
    source = lower(lambda a, b: jnp.lexsort((a, b)), a, b)
    assert instructions(source, "tasks")
    np.testing.assert_array_equal(*at_every_thread_count(source, a, b), np.lexsort((a, b)))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["f2", "f4", "i1", "u2", "i4", "u8"])
def test_a_long_descending_sort_down_columns(dtype):
    x = with_distinct_equals((2, LONG_SORT_LENGTH), dtype).T.copy()
    source = lower(lambda x: jnp.sort(x, 0, descending=True), x)
    assert is_in_buckets(source)
    wanted = np.take_along_axis(x, np.argsort(x, 0, kind="stable"), 0)[::-1]
    assert_same_bits(compiled(source)(guarded(x))[0], wanted)


def test_a_long_sort_by_a_descending_key_is_stable():
    text = f"tensor<{LONG_SORT_LENGTH}xi32>"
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
    x = with_distinct_equals((LONG_SORT_LENGTH,), "i4")
    assert is_in_buckets(source)
    assert_same_bits(compiled(source)(guarded(x))[0], x[np.argsort(-(x >> 28), kind="stable")])


def test_a_sort_of_run_time_length_may_be_short_or_long():
    source = export(jnp.sort, "n")
    assert is_in_buckets(source)
    for length in (1, 3, 1001, LONG_SORT_LENGTH - 1, LONG_SORT_LENGTH, 70_001):
        x = with_distinct_equals((length,), "f4")
        assert_same_bits(*at_every_thread_count(source, x), x[np.argsort(x, kind="stable")])
