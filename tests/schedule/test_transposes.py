"""A plain transpose goes from registers to its place; any other goes through a tile in memory."""

import jax.numpy as jnp
import numpy as np
import pytest

from tensorkiln.base.targets import CPU_TARGETS
from tests.support.guard_pages import guarded
from tests.support.jax_programs import compiled, export, lower
from tests.support.schedules import choices, instructions, on_threads
from tests.support.simulation import assert_same
from tests.support.targets import every_cpu, every_cpu_if_slow


def counting(shape, dtype=np.float32):
    return np.arange(np.prod(shape)).astype(dtype).reshape(shape)


def is_direct(source, target="x86-64-v3"):
    ops = {x.name for x in instructions(source, "shuffle", "stack", "scratch", "gather", target=target)}
    return ops == {"shuffle"}


def check(executable, x, wanted):
    for at_end in (True, False):
        out = [guarded(np.zeros_like(each, order="C"), at_end=at_end) for each in wanted]
        assert_same(executable(guarded(x, at_end=at_end), out=out), wanted)
    assert_same(executable(x.copy(), donate=[0]), wanted)


@every_cpu_if_slow
@pytest.mark.parametrize(
    ("shape", "dtype"), [((67, 35), "f4"), ((33, 33), "f2"), ((3, 49, 81), "u1")], ids=str
)
def test_squares_overlap_at_the_edges(target, shape, dtype):
    x = counting(shape, dtype)
    source = lower(lambda x: x.mT, x)
    # With only four lanes, single elements are cheaper to move.
    assert is_direct(source, target if x.itemsize < 4 else "x86-64-v3")
    check(compiled(source, targets=[target]), x, [x.mT])


@pytest.mark.parametrize("target", CPU_TARGETS)
def test_every_target_transposes_directly(target):
    assert is_direct(lower(lambda x: x.T, counting((67, 35), "i2")), target)


@pytest.mark.parametrize(("shape", "has_whole_squares"), [((643, 512), True), ((643, 513), False)])
def test_threads_share_a_large_transpose(shape, has_whole_squares):
    """A task's part may be narrower than a square, and must not overlap another's."""
    x = counting(shape)
    source = lower(lambda x: x.T, x)
    assert instructions(source, "tasks") and is_direct(source) == has_whole_squares
    check(on_threads(3, source), x, [x.T])


@pytest.mark.parametrize(
    "function",
    [
        lambda xp, x: x[::-1, 1:].T,
        lambda xp, x: xp.pad(x.T, 3),
        lambda xp, x: xp.concatenate([x.T, x[:19].T], 1),
    ],
    ids=["reversed", "padded", "joined"],
)
def test_views_and_pieces_are_transposed_directly(function):
    x = counting((35, 49))
    source = lower(lambda x: function(jnp, x), x)
    assert is_direct(source)
    check(compiled(source), x, [function(np, x)])


@pytest.mark.parametrize("function", [lambda x: [x.T + 1], lambda x: [x.T + x, x.T - x]], ids=["one", "two"])
def test_a_transpose_with_arithmetic_is_buffered(function):
    x = counting((67, 67))
    source = lower(function, x)
    assert not is_direct(source)
    check(compiled(source), x, function(x))


@pytest.mark.slow
@every_cpu
@pytest.mark.parametrize("shape", ["n, 35", "n, m", "16 * n, 32"])
def test_run_time_sizes_may_be_less_than_a_square(target, shape):
    executable = compiled(export(lambda x: x.T, shape), targets=[target])
    for size in (1, 3, 7, 8, 9, 17, 67):
        x = counting({"n, 35": (size, 35), "n, m": (70 - size, size)}.get(shape, (16 * size, 32)))
        check(executable, x, [x.T])


@pytest.mark.parametrize("shape", [(1501, 1403), (70, 30011)], ids=str)
def test_beyond_the_cache_a_tile_is_a_whole_band(shape):
    x = counting(shape)
    source = lower(lambda x: x.T + 1, x)
    assert "its tiles: large" in choices(source)
    check(compiled(source), x, [x.T + 1])
