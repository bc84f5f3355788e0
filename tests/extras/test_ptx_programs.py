"""Whole programs give right values from the PTX that they compile to."""

import re
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import tensorkiln as tk
from examples.sentence_embedding import encoder
from tensorkiln.toolchain import nvidia
from tests.fuzz.checking import check_seed
from tests.models.test_encoder import HEADS, arguments, embed  # noqa: F401  One is a fixture.
from tests.ptx.operands import UnknownPtxError
from tests.ptx.running import on_ptx, ptx_gpus
from tests.schedule.test_word_products import by_channel, by_group, integers
from tests.support.jax_programs import assert_near, lower, normal, widen
from tests.support.small_models import MODELS, assert_close, model

TARGETS = ("compute_70", "compute_80", "compute_90", "sm_90a")


@pytest.mark.parametrize(("number", "name"), list(enumerate(MODELS)))
def test_a_small_model_agrees_with_xla(number, name):
    source, given, expected = model(name)
    assert_close(on_ptx(source, TARGETS[number % len(TARGETS)])(*given), expected)


@pytest.mark.parametrize("seed", range(12))
def test_a_random_program_agrees_with_numpy(seed):
    with ptx_gpus():
        check_seed(seed, TARGETS[seed % len(TARGETS)], "cuda")


@pytest.mark.parametrize("dtype", [np.uint64, np.int64])
def test_a_shift_by_more_than_32_bits_can_count_leaves_nothing(dtype):
    x, amounts = np.full(5, 5, dtype), np.array([1, 64, 2**32, 2**32 + 1, 2**62 + 2], dtype)
    shifts = jax.lax.shift_left, jax.lax.shift_right_logical, jax.lax.shift_right_arithmetic
    with jax.enable_x64():
        program = on_ptx(lower(lambda x, amounts: [shift(x, amounts) for shift in shifts], x, amounts))
    assert [y.tolist() for y in program(x, amounts)] == [[10, 0, 0, 0, 0], [2, 0, 0, 0, 0], [2, 0, 0, 0, 0]]


def test_the_sentence_model_agrees_with_numpy(arguments):  # noqa: F811
    weights, *given = arguments
    (got,) = on_ptx(jax.jit(partial(encoder.embed, weights, heads=HEADS)).lower(*given))(*given)
    wanted = embed(jax.tree.map(np.float64, weights), *given)
    np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-5 * np.abs(wanted).max())


@pytest.mark.parametrize("target", ["compute_80", "sm_90a"])
def test_what_runs_is_the_ptx_that_was_shipped(target):
    x, join = np.float32([1, 2, 3]), nvidia.join_ptx

    def run(old, new):
        with mock.patch.object(nvidia, "join_ptx", lambda *given: join(*given).replace(old, new)):
            return on_ptx(lower(lambda x, y: x + y, x, x), target)(x, 3 * x)[0].tolist()

    with pytest.raises(UnknownPtxError, match=r"add\.rz\.f32"):
        run("add.rn.f32", "add.rz.f32")
    with pytest.raises(tk.RunError, match=r"traps, at line \d+ of k\w+: trap;"):
        run("ret;", "trap;")
    assert run("add.rn.f32", "mul.rn.f32") == [3, 12, 27]


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("kind", ["int8", "int4", by_channel, by_group])
def test_a_few_rows_read_packed_weights_once_in_whole_sectors(kind, rows):
    x, weight, scales = normal((rows, 256)), normal((256, 1024)), abs(normal((4, 1024)))
    if isinstance(kind, str):
        source, options = lower(lambda x: x @ weight, x), {"quantize": kind}
        wanted = tk.compile(source, "gpu-sim", cache=False, **options)(x)[0]
        assert np.linalg.norm(wanted - x @ weight) < 0.1 * np.linalg.norm(wanted)
    else:
        codes, options = integers(weight.shape, "i1" if kind is by_channel else ml_dtypes.int4), {}
        source = lower(lambda x: x @ kind(jnp, jnp.asarray(codes), jnp.asarray(scales)), x)
        wanted = widen(x) @ kind(np, codes, scales)
    program = on_ptx(source, **options)
    assert_near(program(x)[0], wanted)
    assert not re.search(r"cvt\.rn\.f32\.[su]", program.ptx)
    loads = [site for site in program.count(x) if site.instruction.startswith("ld.global")]
    assert all(site.excess <= site.requests for site in loads)  # Scales may take two vectors, from the cache.


def test_an_associative_combiner_keeps_its_order():
    def last_nonzero(x):
        return [jax.lax.reduce(x, np.float32(7), lambda a, b: jnp.where(b != 0, b, a), [n]) for n in (0, 1)]

    x = np.maximum(normal((70, 301)), 0)
    program = on_ptx(lower(lambda x: [*last_nonzero(x), jax.lax.cumlogsumexp(x, 1)], x))
    *lasts, sums = program(x)
    assert "shfl" in program.ptx
    assert [y.tolist() for y in lasts] == [[line[line != 0][-1] for line in lines] for lines in (x.T, x)]
    assert_near(sums, np.logaddexp.accumulate(widen(x), 1))
