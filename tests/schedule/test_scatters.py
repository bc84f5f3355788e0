import jax
import numpy as np
import pytest
from jax import lax

from tensorkiln.schedule.cpu import tuning
from tests.support.guard_pages import guarded
from tests.support.jax_programs import compiled, lower, normal, run
from tests.support.pace import slow_after
from tests.support.schedules import at_every_thread_count, instructions, kernels_of, on_threads
from tests.support.simulation import assert_same, whole
from tests.support.targets import every_cpu_if_slow, every_target_if_slow, gpu_too_if_slow


@pytest.mark.parametrize("width", [1, 3, 15, 200])
@pytest.mark.parametrize("updates", [5, 1000])
def test_a_large_scatter_looks_ahead_without_changing_its_result(width, updates):
    random, rows = np.random.default_rng(0), 70_000 // width
    table = random.integers(100, size=(rows, width), dtype=np.int32)
    senders, receivers = random.integers(rows, size=(2, updates), dtype=np.int32)
    receivers[1], receivers[-1] = receivers[0], 2**31 - 1
    expected = table.copy()
    np.add.at(expected, receivers[:-1], table[senders[:-1]])
    (found,) = run(lambda x, i, j: x.at[j].add(x[i]), table, senders, receivers)
    np.testing.assert_array_equal(found, expected)


def is_shared_by_target(source):
    """The owners of a block of updates are noted."""
    return any(x.op.count == tuning.SORTED_UPDATES for x in instructions(source, "stack"))


def crowded_rows(rows, count):
    """Many duplicates round the borders between owners, and some starts outside."""
    borders = [rows * part // 32 + x for part in range(33) for x in range(-2, 3)]
    return np.random.default_rng(count).choice([*borders, 2**31 - 1, -(2**31), 2**30], count).astype(np.int32)


def scatter_rows(scatter, table, rows, updates):
    return scatter(table, rows[:, None], updates, lax.ScatterDimensionNumbers((1,), (0,), (0,)))


def in_order(combine, table, rows, updates):
    table = table.copy()
    for row, update in zip(rows, updates, strict=True):
        if 0 <= row < len(table):
            table[row] = combine(table[row], update)
    return table


@every_cpu_if_slow
@pytest.mark.parametrize(
    ("scatter", "combine", "width", "count"),
    [(lax.scatter_add, np.add, 19, 3001), (lax.scatter, lambda _, new: new, 16, 1024)],
    ids=["add", "set"],
)
def test_owners_keep_the_order_of_duplicates(target, scatter, combine, width, count):
    """Rows start exactly on the borders."""
    arrays = normal((4100, width)), crowded_rows(4100, count), normal((count, width), seed=1)
    source = lower(lambda *xs: scatter_rows(scatter, *xs), *arrays)
    assert is_shared_by_target(source)
    assert_same(
        at_every_thread_count(source, *arrays, target=target, donate=[0]), [in_order(combine, *arrays)]
    )


@pytest.mark.parametrize(("rows", "width", "count"), [(70_001, 1, tuning.MANY_UPDATES + 5), (301, 259, 1025)])
def test_narrow_and_wide_windows_have_owners_on_many_threads(rows, width, count):
    arrays = normal((rows, width)), crowded_rows(rows, count), normal((count, width), seed=1)
    source = lower(lambda *xs: scatter_rows(lax.scatter_add, *xs), *arrays)
    assert is_shared_by_target(source)
    assert_same(at_every_thread_count(source, *arrays), [in_order(np.add, *arrays)])


def has_copies(source):
    return bool(instructions(source, "scratch")) and not is_shared_by_target(source)


@every_cpu_if_slow
@pytest.mark.parametrize(
    ("scatter", "combine", "dtype", "width"),
    [
        (lax.scatter_add, np.add, np.float32, 3),
        (lax.scatter_max, np.maximum, np.int8, 1),
        (lax.scatter_min, np.minimum, np.float32, 19),
    ],
)
def test_a_small_target_has_a_copy_for_each_part_of_the_updates(target, scatter, combine, dtype, width):
    arrays = whole(101, width, dtype=dtype), crowded_rows(101, 20_011), whole(20_011, width, dtype=dtype)
    source = lower(lambda *xs: scatter_rows(scatter, *xs), *arrays)
    assert has_copies(source)
    assert_same(
        at_every_thread_count(source, *arrays, target=target, donate=[0]), [in_order(combine, *arrays)]
    )


def test_sums_in_copies_round_alike_at_every_thread_count():
    arrays = normal((101, 3)), crowded_rows(101, 20_011), normal((20_011, 3), seed=1)
    source = lower(lambda *xs: scatter_rows(lax.scatter_add, *xs), *arrays)
    assert has_copies(source)
    wanted = in_order(np.add, arrays[0].astype(np.float64), *arrays[1:])
    np.testing.assert_allclose(*at_every_thread_count(source, *arrays), wanted, atol=1e-4)


def test_the_last_of_many_duplicates_is_the_one_that_is_set():
    arrays = normal((101, 3)), crowded_rows(101, 20_011), normal((20_011, 3), seed=1)
    source = lower(lambda *xs: scatter_rows(lax.scatter, *xs), *arrays)
    assert_same(at_every_thread_count(source, *arrays), [in_order(lambda _, new: new, *arrays)])


def test_one_owner_may_have_every_update_or_none():
    table, updates = normal((4099, 19)), normal((2049, 19), seed=1)
    source = lower(lambda *xs: scatter_rows(lax.scatter_add, *xs), table, np.zeros(2049, np.int64), updates)
    assert is_shared_by_target(source)
    executable = on_threads(2, source)
    # The last one's offset wraps round to the inside.
    for row in (0, 4098, 4099, -1, 2**63 - 1, -(2**63), 2**64 // 19 + 1):
        arrays = table, np.full(2049, row), updates
        assert_same(executable(*map(guarded, arrays), donate=[0]), [in_order(np.add, *arrays)])


@pytest.mark.slow
def test_owners_of_a_run_time_number_of_rows():
    (rows,), count = jax.export.symbolic_shape("rows"), 1025
    specs = map(jax.ShapeDtypeStruct, [(rows, 19), (count,), (count, 19)], ["f4", "i4", "f4"])
    source = jax.export.export(jax.jit(lambda *xs: scatter_rows(lax.scatter_add, *xs)))(*specs)
    assert is_shared_by_target(source)
    executable = on_threads(2, source)
    for rows in (1, 3, 7, 4099):
        arrays = normal((rows, 19)), crowded_rows(rows, count), normal((count, 19), seed=1)
        assert_same(executable(*map(guarded, arrays), donate=[0]), [in_order(np.add, *arrays)])


@pytest.mark.parametrize(
    ("rows", "width", "count"),
    [(5003, 15, 1024), (4099, 19, 1023), (131, 19, 1024), (9, 8209, 1024)],
    ids=["narrow", "few", "small", "wide"],
)
def test_other_scatters_have_no_owners(rows, width, count):
    arrays = whole(rows, width), crowded_rows(rows, count), whole(count, width)
    assert not is_shared_by_target(lower(lambda *xs: scatter_rows(lax.scatter_add, *xs), *arrays))


def test_windows_that_may_cross_a_border_have_no_owners():
    def function(x, starts, updates):
        return lax.scatter_add(x, starts[:, None], updates, lax.ScatterDimensionNumbers((1, 2), (), (0,)))

    table, updates = normal((4099, 19)), normal((1025, 2, 19), seed=1)
    starts = crowded_rows(4099, 1025).clip(0, 4097)
    source = lower(function, table, starts, updates)
    assert not is_shared_by_target(source)
    wanted = in_order(np.add, table, (starts[:, None] + [0, 1]).ravel(), updates.reshape(-1, 19))
    assert_same(on_threads(2, source)(table, starts, updates), [wanted])


@gpu_too_if_slow
@pytest.mark.parametrize(
    ("place", "count", "is_ahead"),
    [
        (lambda i: (i * i + 3 * i) // 7 % 101, 5003, True),
        (lambda i: (i * i + 3 * i) // 7 % 101, 503, False),
        (lambda i: i & 63, 5003, False),
    ],
    ids=["dear", "few", "cheap"],
)
def test_many_dear_starts_are_computed_ahead(target, place, count, is_ahead):
    table, keys, updates = whole(101), whole(count, dtype=np.int32, most=999), whole(count)
    source = lower(lambda x, keys, updates: x.at[place(keys)].add(updates), table, keys, updates)
    stores = [x for kernel in kernels_of(source) for stage in kernel.stages for x in stage.stores]
    assert any(x.buffer.size == count for x in stores) == is_ahead
    found = compiled(source, targets=[target])(table, keys, updates)
    assert_same(found, [in_order(np.add, table, place(keys), updates)])


@every_target_if_slow
@pytest.mark.parametrize("count", [1, 90])
@pytest.mark.parametrize("dtype", slow_after(1, [np.float32, np.int32]))
def test_a_window_that_is_partly_out_of_range_is_dropped_whole(target, count, dtype):
    numbers = lax.ScatterDimensionNumbers((1, 2, 3), (), (0, 2))
    x, updates = whole(6, 3, 23, dtype=dtype), whole(count, 2, 2, 20, dtype=dtype)
    corners = np.array([(row, column) for row in (-2, -1, 0, 4, 5, 6) for column in (-1, 0, 1, 3, 4)] * 3)
    source = lower(lambda *xs: lax.scatter_add(*xs, numbers, mode="drop"), x, corners[:count], updates)
    executable = compiled(source, targets=[target])
    for starts in corners.reshape(-1, count, 2):
        wanted = x.copy()
        for (row, column), update in zip(starts, updates, strict=True):
            if 0 <= row <= 4 and 0 <= column <= 3:
                wanted[row : row + 2, :2, column : column + 20] += update
        assert_same(executable(x, starts, updates), [wanted])


def test_a_filled_gather_has_no_gradient_where_it_was_filled():
    def loss(x, starts):
        return lax.gather(x, starts, lax.GatherDimensionNumbers((1,), (), (0,)), (3,), mode="fill").sum()

    (slope,) = run(jax.grad(loss), normal((6,)), np.array([[4], [-1], [1]]))
    np.testing.assert_array_equal(slope, [0, 1, 1, 1, 0, 0])


def test_one_window_is_added_in_vectors():
    numbers = lax.ScatterDimensionNumbers((0,), (), (0,))
    source = lower(lambda *xs: lax.scatter_add(*xs, numbers), normal((99,)), np.array([5]), normal((64,)))
    assert max(x.results[0].lanes for x in instructions(source, "add")) >= 8


def test_a_hash_of_positions_that_wraps_leaves_the_number_of_updates_alone():
    def buckets(positions):
        return (positions * 0x2545F4914F6CDD1D >> 2) & 15

    x = np.arange(1, 41)
    (found,) = run(lambda x: jax.numpy.zeros(16, x.dtype).at[buckets(lax.iota(x.dtype, 40))].add(x), x)
    np.testing.assert_array_equal(found, np.bincount(buckets(np.arange(40)), x, 16))
