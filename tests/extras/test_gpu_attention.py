"""Attention from its true PTX, and in machine code."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ml_dtypes import bfloat16

from tests.ptx.running import on_ptx
from tests.schedule.test_attention import causal, exactly, grouped
from tests.support.jax_programs import assert_near, compiled, export, lower, normal, widen


def heads(count, queries, keys, depth, width, dtype=bfloat16):
    shapes = (queries, depth), (keys, depth), (keys, width)
    return [normal((count, *shape), dtype, seed=n) for n, shape in enumerate(shapes)]


def plain(q, k, v):
    scores = jnp.einsum("hqd,hkd->hqk", q, k, preferred_element_type=jnp.promote_types(q.dtype, "f4"))
    return jax.nn.softmax(scores / 8).astype(v.dtype) @ v


def assert_as_halves(got, function, arrays):
    np.testing.assert_allclose(
        widen(got), exactly(function, *arrays), atol=0.03 if got.dtype == bfloat16 else 0.004
    )


@pytest.mark.parametrize(
    ("function", "sizes", "dtype", "target"),
    [
        (causal, (2, 150, 150, 64, 64), bfloat16, "compute_80"),
        (plain, (1, 70, 131, 128, 128), np.float16, "sm_90a"),
        (plain, (1, 20, 64, 20, 139), bfloat16, "compute_80"),
        (grouped, (4, 50, 200, 40, 8), bfloat16, "compute_90"),
        (plain, (2, 1, 1000, 64, 64), bfloat16, "compute_80"),
        (causal, (1, 70, 70, 40, 24), bfloat16, "gpu-sim-wave64"),
    ],
)
def test_halves_are_multiplied_on_tensor_cores(function, sizes, dtype, target):
    source = lower(function, *(arrays := heads(*sizes, dtype)))
    program = compiled(source, targets=target) if "sim" in target else on_ptx(source, target)
    assert "sim" in target or "mma.sync" in program.ptx
    assert_as_halves(program(*arrays)[0], function, arrays)


def test_open_lengths_and_tall_tiles():
    program = on_ptx(export(causal, "200, n, 16", "200, m, 16", "200, m, 8", dtype=bfloat16))
    assert "mma.sync" in program.ptx
    for lengths in (1, 3), (19, 70):
        arrays = heads(200, *lengths, 16, 8)
        assert_as_halves(program(*arrays)[0], causal, arrays)


def test_no_conflicts_and_no_uncoalesced_accesses():
    arrays = heads(1, 128, 128, 64, 64)
    counts = on_ptx(lower(causal, *arrays)).count(*arrays)
    assert (counts.bank_conflicts, counts.uncoalesced) == (0, 0)


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
def test_powers_are_not_rounded_for_results_in_f32(dtype):
    def attend(*arrays):
        return plain(*(x.astype(jnp.promote_types(x.dtype, "f4")) for x in arrays))

    program = on_ptx(lower(attend, *(arrays := heads(2, 70, 300, 32, 32, dtype))))
    assert "mma" not in program.ptx
    assert_near(program(*arrays)[0], exactly(attend, *arrays), roundings=32)
