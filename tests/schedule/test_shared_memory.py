"""Outputs over inputs, and temporaries over each other: nothing is overwritten before its last read."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tensorkiln.schedule.cpu.temporaries import share_temporaries
from tests.support.guard_pages import guarded
from tests.support.jax_programs import compiled, export, lower
from tests.support.schedules import kernels_of, on_threads
from tests.support.simulation import assert_same, whole
from tests.support.targets import every_cpu_if_slow, every_target_if_slow


def cheap_store_first(x, y, z):
    """The first results are ready before the last has needed the inputs that they replace."""
    return y + 1, z - 1, (x * y + z) * (x - 2) - y * z


@every_cpu_if_slow
@pytest.mark.parametrize(
    "function",
    [
        cheap_store_first,
        lambda x, y, z: cheap_store_first(x, y, z)[::-1],
        lambda x, y, z: cheap_store_first(x, y, z.T),
        lambda x, y, z: cheap_store_first(x, y, z @ z),
    ],
    ids=["map", "reversed", "tiled", "epilogue"],
)
def test_all_inputs_are_read_before_any_output_replaces_one(target, function):
    arrays = [whole(37, 37, seed=seed) for seed in range(3)]
    source = lower(function, *arrays)
    assert any(len(stage.stores) > 1 for kernel in kernels_of(source) for stage in kernel.stages)
    executable = compiled(source, targets=[target])
    for donated in ([0], [1], [2], [0, 1, 2]):
        given = list(map(guarded, arrays))
        found = executable(*given, donate=donated)
        assert_same(found, function(*arrays))
    assert any(np.shares_memory(x, y) for x in found for y in given)


@every_target_if_slow
def test_loop_state_is_rotated_in_place(target):
    def step(_, state):
        return [x % 7 for x in cheap_store_first(*state)]

    arrays = wanted = [whole(131, dtype=np.int32, seed=seed) for seed in range(3)]
    for number in range(5):
        wanted = step(number, wanted)
    source = lower(lambda *state: lax.fori_loop(0, 5, step, list(state)), *arrays)
    assert_same(compiled(source, targets=[target])(*arrays), wanted)


def mixing(xp, x, *, keeps_first):
    """Each step reads all of the one before, in another order."""
    steps = [x]
    for _ in range(5):
        steps.append((xp.flip(steps[-1], 1) * 3 + steps[-1] + steps[-1].max(1, keepdims=True)) % 11)
    return steps[-1] + steps[1][:, ::-1] if keeps_first else steps[-1]


def row_blocks(source):
    """How many temporaries are as long as a row, and how many blocks of memory hold them."""
    (kernel,) = kernels_of(source)
    counts = [sum(x.size != 1 for x in sharing) for sharing in share_temporaries(kernel)]
    return sum(counts), sum(map(bool, counts))


@every_cpu_if_slow
@pytest.mark.parametrize("keeps_first", [False, True])
def test_temporaries_take_turns_unless_one_is_read_again(target, keeps_first):
    x = whole(67, 131, dtype=np.int32, most=100)
    source = lower(partial(mixing, jnp, keeps_first=keeps_first), x)
    assert row_blocks(source) == (4, 2 + keeps_first)
    found = on_threads(3, source, target)(guarded(x))
    assert_same(found, [mixing(np, x, keeps_first=keeps_first)])


def growing(xp, x):
    for _ in range(4):
        x = (xp.repeat(x, 2, 1) * 3 + xp.tile(x, 2) + x.max(1, keepdims=True)) % 11
    return x - x.max(1, keepdims=True)


@pytest.mark.slow
def test_shared_memory_has_room_for_its_largest_temporary():
    x = whole(67, 9, dtype=np.int32, most=100)
    source = lower(partial(growing, jnp), x)
    lists = [sharing for kernel in kernels_of(source) for sharing in share_temporaries(kernel)]
    assert any(sharing[0].size < sharing[-1].size for sharing in lists)
    assert_same(compiled(source)(x), [growing(np, x)])


@pytest.mark.slow
def test_temporaries_are_shared_among_any_number_of_rows():
    source = export(partial(mixing, jnp, keeps_first=False), "n, 37", dtype=np.int32)
    assert row_blocks(source) == (4, 2)
    executable = compiled(source)
    for rows in (1, 7, 300):
        x = whole(rows, 37, dtype=np.int32, most=100)
        assert_same(executable(guarded(x)), [mixing(np, x, keeps_first=False)])
