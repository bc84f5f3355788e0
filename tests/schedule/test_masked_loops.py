"""Loops skip what a mask on positions makes pointless, and only that.

Each function takes NumPy or JAX's copy of it as `xp`, so it is its own reference.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tensorkiln.base.targets import CPU_TARGETS
from tests.support.guard_pages import guarded
from tests.support.jax_programs import compiled, lower
from tests.support.schedules import instructions, on_threads, steered_by
from tests.support.simulation import assert_same, whole
from tests.support.targets import every_cpu, every_cpu_if_slow, every_target_if_slow

ZERO = np.int32(0)


def limits(length, dtype=np.int32):
    """Round both ends of an axis and of the type, and where a cut to 32 bits would land inside the axis."""
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    near = (-1, 0, 1, 7, 8, 33, length // 2, length - 1, length, length + 1, 2**32 + 5, 5 - 2**32)
    return [dtype(n) for n in (least, least + 1, *near, most - 1, most) if least <= n <= most]


def positions(xp, x, dtype=np.int32):
    return xp.arange(x.shape[0], dtype=dtype)[:, None], xp.arange(x.shape[1], dtype=dtype)


def spoiled(x, is_kept):
    return np.where(is_kept, x, np.resize(np.array([np.nan, np.inf, -np.inf], x.dtype), x.shape))


def is_shortened(source, target="x86-64-v3"):
    return "for" in steered_by(source, "load", target)


def check_masked_reduction(function, mask, x, scalars, target="host"):
    source = lower(lambda x, n: function(jnp, x, mask(jnp, x, n)), x, scalars[0])
    executable = compiled(source, targets=[target])
    for n in scalars:
        is_kept = mask(np, x, n)
        found = executable(guarded(spoiled(x, is_kept), at_end=bool(n % 2)), n)
        np.testing.assert_array_equal(found[0], function(np, x, is_kept), f"n = {n}")
    return source


def row_sums(xp, x, is_kept):
    return xp.where(is_kept, x, 0).sum(1)


def before(xp, x, n):
    return positions(xp, x, n.dtype)[1] < n


@every_target_if_slow
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_a_masked_sum_stops_at_its_limit(target, dtype):
    source = check_masked_reduction(row_sums, before, whole(5, 131), limits(131, dtype), target)
    assert all(is_shortened(source, cpu) for cpu in CPU_TARGETS)


@pytest.mark.parametrize(
    "mask",
    [
        lambda at, n: at <= n,
        lambda at, n: at > n,
        lambda at, n: n <= at,
        lambda at, n: ~(at < n),
        lambda at, n: 100 - at > n,
        lambda at, n: (at >= n) & (at < n // 2 + 40),
        lambda at, n: ~((at < 3) | (at + 2 >= n)),
    ],
    ids=["to", "after", "from", "not", "backwards", "between", "neither"],
)
def test_each_form_of_limit_is_exact(mask):
    def by_column(xp, x, n):
        return mask(positions(xp, x)[1], n)

    assert is_shortened(check_masked_reduction(row_sums, by_column, whole(3, 131), limits(131)))


def test_a_start_at_either_end_of_64_bits_does_not_overflow():
    def mask(xp, x, n):
        return positions(xp, x, np.int64)[1] > n

    assert is_shortened(check_masked_reduction(row_sums, mask, whole(3, 131), limits(131, np.int64)))


@every_cpu_if_slow
@pytest.mark.parametrize(
    ("shape", "axis"), [((67, 37), 0), ((41, 2101), 0), ((70_001, 1), 0), ((67, 37), None)], ids=str
)
def test_masked_rows_are_left_out_of_columns_and_totals(target, shape, axis):
    def function(xp, x, is_kept):
        return xp.where(is_kept, x, 0).sum(axis)

    def mask(xp, x, n):
        return positions(xp, x)[0] >= n

    source = check_masked_reduction(function, mask, whole(*shape), limits(shape[0]), target)
    assert is_shortened(source, target)


@pytest.mark.parametrize(
    ("function", "is_neutral"),
    [
        (lambda xp, x, is_kept: xp.where(is_kept, x, -np.inf).max(1), True),
        (lambda xp, x, is_kept: xp.where(is_kept, x, np.inf).min(1), True),
        (lambda xp, x, is_kept: xp.where(is_kept, x - 9, 0).max(1), False),
        (lambda xp, x, is_kept: xp.where(is_kept, x, -np.inf).min(1), False),
        (lambda xp, x, is_kept: xp.where(is_kept, x, 1).sum(1), False),
        (lambda xp, x, is_kept: xp.where(is_kept, xp.sign(x + 0.5), 0).prod(1), False),
    ],
    ids=["max", "min", "max with 0", "min with -inf", "sum with 1", "product with 0"],
)
def test_only_a_neutral_fill_is_skipped(function, is_neutral):
    assert is_shortened(check_masked_reduction(function, before, whole(3, 131), limits(131))) == is_neutral


@pytest.mark.parametrize(
    ("mask", "dtype"),
    [
        (before, np.uint32),
        (before, np.uint64),
        (lambda xp, x, n: positions(xp, x)[1].astype(np.int8) < n, np.int8),
        (lambda xp, x, n: positions(xp, x)[1] + np.int32(2**31 - 50) < n, np.int32),
        (lambda xp, x, n: before(xp, x, n) | (positions(xp, x)[1] > 100), np.int32),
        (lambda xp, x, n: before(xp, x, n) & (positions(xp, x)[1] % 3 > 0), np.int32),
        (lambda xp, x, n: positions(xp, x)[1] != n, np.int32),
        (lambda xp, x, n: 2 * positions(xp, x)[1] < n, np.int32),
        (lambda xp, x, n: sum(positions(xp, x)) < n, np.int32),
    ],
    ids=["u32", "u64", "i8 wraps", "i32 wraps", "either", "with holes", "unequal", "doubled", "slanted"],
)
def test_other_masks_keep_every_term(mask, dtype):
    assert not is_shortened(check_masked_reduction(row_sums, mask, whole(3, 131), limits(131, dtype)))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.int8, np.int16])
def test_a_narrow_limit_keeps_its_sign(dtype):
    assert is_shortened(check_masked_reduction(row_sums, before, whole(3, 101), limits(101, dtype)))


def test_each_row_may_have_a_limit_of_its_own():
    def function(xp, x, lengths):
        return x - row_sums(xp, x, before(xp, x, lengths[:, None]))[:, None]

    lengths = np.array(limits(131))
    x = whole(len(lengths), 131)
    assert_same(compiled(lower(partial(function, jnp), x, lengths))(x, lengths), [function(np, x, lengths)])


@pytest.mark.slow
@every_cpu
def test_a_masked_sum_of_run_time_length(target):
    specs = (
        jax.ShapeDtypeStruct(jax.export.symbolic_shape("3, n"), np.float32),
        jax.ShapeDtypeStruct((), "i4"),
    )
    source = jax.export.export(jax.jit(lambda x, n: row_sums(jnp, x, before(jnp, x, n))))(*specs)
    executable = compiled(source, targets=[target])
    for length in (1, 9, 64, 131, 70_001):
        x = whole(3, length)
        for n in limits(length):
            is_kept = before(np, x, n)
            assert_same(executable(guarded(spoiled(x, is_kept)), n), [row_sums(np, x, is_kept)])


@every_cpu_if_slow
@pytest.mark.parametrize("axis", [0, 1])
def test_sums_that_a_mask_discards_are_not_computed(target, axis):
    def function(xp, x, n):
        return xp.where(xp.arange(x.shape[1 - axis], dtype=np.int32) >= n, x.sum(axis), -9)

    x = whole(131, 131)
    executable = compiled(source := lower(partial(function, jnp), x, ZERO), targets=[target])
    assert "if" in steered_by(source, "load", target)
    for n in limits(131):
        assert_same(executable(guarded(x), n), [function(np, x, n)])


def test_sums_that_are_also_used_unmasked_are_all_computed():
    def function(xp, x, n):
        return xp.where(xp.arange(len(x), dtype=np.int32) >= n, x.sum(1), -9) + x.sum(1)

    x = whole(37, 131)
    source = lower(partial(function, jnp), x, ZERO)
    assert not steered_by(source, "load")
    assert_same(compiled(source)(x, np.int32(20)), [function(np, x, 20)])


def corner(xp, x, y, n):
    rows, columns = positions(xp, x)
    return [xp.where((rows > n) & (columns >= n), x - y, x)]


def kept_first(xp, x, y, n):
    return [xp.where(positions(xp, x)[1] >= n, x, 2 * y)]


def triangle(xp, x, y, n):
    rows, columns = positions(xp, x)
    return [xp.where(rows < n, xp.where(columns <= rows, x + y, x), x)]


def two_with_a_common_limit(xp, x, y, n):
    rows, columns = positions(xp, x)
    return [xp.where((rows >= n) & (columns < n), x + y, x), xp.where(rows >= n, x - y, y)]


def two_with_opposite_limits(xp, x, y, n):
    rows, _ = positions(xp, x)
    return [xp.where(rows >= n, x + y, x), xp.where(rows < n, x - y, y)]


def one_of_two_masked(xp, x, y, n):
    return [xp.where(positions(xp, x)[0] >= n, x + y, x), x - y]


def cross(xp, x, y, n):
    rows, columns = positions(xp, x)
    return [xp.where((rows > n) | (columns > n), x - y, x)]


def rest_from_elsewhere(xp, x, y, n):
    return [xp.where(positions(xp, x)[0] >= n, x + 1, y[::-1])]


def check_wherever_results_lie(function, arrays, target="host"):
    """In new memory, in the caller's, and over the arguments."""
    source = lower(partial(function, jnp), *arrays, ZERO)
    executable = on_threads(3, source, target)
    for n in limits(len(arrays[0])):
        wanted = function(np, *arrays, n)
        assert_same(executable(*map(guarded, arrays), n), wanted)
        assert_same(executable(*arrays, n, out=[guarded(np.full_like(x, np.nan)) for x in wanted]), wanted)
        for donated in ([0], [1], [0, 1]):
            assert_same(executable(*(guarded(x, at_end=False) for x in arrays), n, donate=donated), wanted)
    return source


@every_cpu_if_slow
@pytest.mark.parametrize("function", [corner, kept_first, triangle, two_with_a_common_limit])
def test_a_masked_update_skips_the_rest_only_when_in_place(target, function):
    source = check_wherever_results_lie(function, [whole(67, 131), whole(67, 131, seed=1)], target)
    assert "for" in steered_by(source, "address", target)


@pytest.mark.parametrize(
    "function", [two_with_opposite_limits, one_of_two_masked, cross, rest_from_elsewhere]
)
def test_updates_that_may_change_any_point_skip_nothing(function):
    source = check_wherever_results_lie(function, [whole(67, 131), whole(67, 131, seed=1)])
    assert not instructions(source, "address")


def test_a_short_axis_keeps_its_fixed_length():
    source = check_wherever_results_lie(kept_first, [whole(67, 13), whole(67, 13, seed=1)])
    assert not instructions(source, "address")


@pytest.mark.slow
def test_a_masked_update_on_several_threads():
    source = check_wherever_results_lie(corner, [whole(401, 523), whole(401, 523, seed=1)])
    assert instructions(source, "tasks") and instructions(source, "address")


@every_target_if_slow
def test_one_kernel_updates_in_place_in_a_loop_and_copies_before_it(target):
    def function(x, y, n):
        (first,) = corner(jnp, x, y, n)
        return lax.fori_loop(np.int32(-2), np.int32(70), lambda i, x: corner(jnp, x, y, i)[0], first), x + 1

    x, y = whole(67, 131), whole(67, 131, seed=1)
    wanted = x
    for n in (9, *range(-2, 70)):
        (wanted,) = corner(np, wanted, y, n)
    source = lower(function, x, y, ZERO)
    assert "for" in steered_by(source, "address")
    assert_same(compiled(source, targets=[target])(guarded(x), guarded(y), np.int32(9)), [wanted, x + 1])


@every_cpu_if_slow
@pytest.mark.parametrize("depth", [19, pytest.param(1301, marks=pytest.mark.slow)])
def test_a_product_updates_only_the_trailing_corner(target, depth):
    def function(xp, x, a, b, n):
        return corner(xp, x, a @ b, n)

    arrays = [whole(131, 149), whole(131, depth), whole(depth, 149)]
    source = check_wherever_results_lie(function, arrays, target)
    assert "for" in steered_by(source, "address", target)


@every_cpu_if_slow
@pytest.mark.parametrize("is_lower", [True, False])
def test_a_causal_mask_skips_tiles_of_a_product(target, is_lower):
    def function(xp, q, k, *, is_masked=True):
        rows, columns = positions(xp, scores := q @ k.T)
        return xp.where(rows >= columns if is_lower else rows < columns, scores, -9) if is_masked else scores

    q, k = whole(131, 19), whole(149, 19)
    source, plain = (lower(partial(function, jnp, is_masked=x), q, k) for x in (True, False))
    assert len(instructions(source, "if", target=target)) > len(instructions(plain, "if", target=target))
    assert_same(compiled(source, targets=[target])(guarded(q), guarded(k)), [function(np, q, k)])
