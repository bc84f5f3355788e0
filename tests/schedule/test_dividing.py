"""A product's tasks depend on the number of threads, and its bits do not."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest

from tensorkiln.ir.index import leaves, substitute
from tensorkiln.ir.loops import FURTHER_THREADS
from tests.support.jax_programs import assert_near, export, lower, normal, widen
from tests.support.schedules import at_every_thread_count, choices, procedures, steered_by
from tests.support.targets import every_cpu_if_slow


def check(subscripts, left, right, target="host", dtype=np.float32):
    x, y = (4 * normal(shape, seed=seed) for seed, shape in enumerate((left, right)))
    x, y = x.astype(dtype), y.astype(dtype)
    source = lower(lambda x, y: jnp.einsum(subscripts, x, y) * 3 + 1, x, y)
    (got,) = at_every_thread_count(source, x, y, target=target)
    assert_near(got, np.einsum(subscripts, widen(x), widen(y), optimize=True) * 3 + 1)
    return source


def shared_bytes(source, threads):
    (procedure,) = procedures(source, "x86-64-v4")
    return substitute(procedure.shared_bytes, {FURTHER_THREADS: threads - 1})


@every_cpu_if_slow
@pytest.mark.parametrize(
    ("subscripts", "left", "right", "dtype"),
    [
        ("mk,kn->mn", (67, 1100), (1100, 333), "f4"),
        ("km,kn->mn", (700, 101), (700, 97), "f4"),
        ("bmk,bkn->bmn", (2, 3, 1500), (2, 1500, 200), "f4"),
        ("mk,kn->mn", (61, 900), (900, 150), "f8"),
        ("mk,kn->mn", (61, 900), (900, 150), "i4"),
    ],
    ids=str,
)
def test_many_threads_take_a_chunk_of_the_sum_each(target, subscripts, left, right, dtype):
    source = check(subscripts, left, right, target, dtype)
    assert shared_bytes(source, 1) == 0 < shared_bytes(source, 67)


@every_cpu_if_slow
@pytest.mark.parametrize("shape", [(197, 64, 384), (1000, 48, 50), (13, 40, 2001)], ids=str)
def test_blocks_shrink_and_the_last_band_moves_back(target, shape):
    rows, terms, columns = shape
    source = check("mk,kn->mn", (rows, terms), (terms, columns), target)
    assert "for" in steered_by(source, "threads") or "if" in steered_by(source, "threads")
    assert not leaves(procedures(source)[0].shared_bytes)


def test_open_sizes_are_divided_too():
    source = export(jnp.matmul, "m, 96", "96, n")
    for rows, columns in ((1, 1), (5, 300), (211, 67)):
        x, y = normal((rows, 96)), normal((96, columns), seed=1)
        assert_near(at_every_thread_count(source, x, y)[0], widen(x) @ y)


@every_cpu_if_slow
@pytest.mark.parametrize("subscripts", ["bkc,kw->bwc", "bkc,kw->wbc"])
def test_an_images_colours_do_not_go_in_the_lanes(target, subscripts):
    source = check(subscripts, (37, 45, 3), (45, 50), target)
    unscaled = lower(partial(jnp.einsum, subscripts), normal((37, 45, 3)), normal((45, 50)))
    assert all("of 16 lanes" in choices(x) for x in (source, unscaled))
