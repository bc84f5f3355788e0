"""AMD's schedule for narrow products: its values and races on the simulator, and its addresses on paper."""

import operator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from ml_dtypes import bfloat16

from tensorkiln.ir.loops import Shared
from tensorkiln.schedule.gpu import tuning
from tests.support.jax_programs import compiled, lower
from tests.support.simulation import assert_same, check_against_cpu, instructions, whole

SIMULATOR = "gpu-sim-wave64"


def product(equation, sizes, dtype):
    terms, is_bytes = equation.partition("->")[0].split(","), dtype is np.int8
    shapes = [[sizes["mkn".index(letter)] for letter in term] for term in terms]
    function = partial(jnp.einsum, equation, preferred_element_type=np.int32 if is_bytes else np.float32)
    return function, *(
        whole(*x, dtype=dtype, seed=n, most=127 if is_bytes else 4) for n, x in enumerate(shapes)
    )


def check(function, *arguments):
    assert instructions(check_against_cpu(function, *arguments, target=SIMULATOR), "keep_order", SIMULATOR)


@pytest.fixture
def only_tile(monkeypatch):
    monkeypatch.setenv("TENSORKILN_COMPILE_JOBS", "1")
    monkeypatch.setattr(tuning, "LAUNCH_CYCLES", 1e9)  # So that no sum is split.
    return lambda size, tile: monkeypatch.setitem(tuning.WAVE_TILES, size, [tile])


@pytest.mark.parametrize(
    ("equation", "sizes", "dtype"),
    [
        ("mk,nk->mn", (40, 136, 24), np.float16),
        ("km,kn->mn", (48, 72, 40), bfloat16),
        ("km,nk->mn", (33, 67, 19), bfloat16),
        ("mk,kn->mn", (8, 2056, 16), np.float16),  # The sum is split.
        ("mk,nk->mn", (20, 272, 24), np.int8),
        ("km,kn->mn", (17, 131, 32), np.int8),
    ],
    ids=str,
)
def test_awkward_shapes(equation, sizes, dtype):
    check(*product(equation, sizes, dtype))


# The simulator has too little shared memory for two slots of the largest.
@pytest.mark.parametrize("tile", [x for x in tuning.WAVE_TILES[64] if x[0] * x[1] * x[3] < 1 << 15], ids=str)
def test_each_tile_overhangs_and_goes_round_its_slots(tile, only_tile):
    only_tile(64, tile)
    check(*product("mk,kn->mn", (tile[0] + 3, 136, tile[1] - 8), bfloat16))


def test_a_convolution_with_computed_weights_and_an_epilogue():
    def layer(x, weights, bias):
        layouts = "NHWC", "HWIO", "NHWC"
        y = lax.conv_general_dilated(x, weights.astype(x.dtype), (2, 1), "SAME", dimension_numbers=layouts)
        return jax.nn.relu(y + bias)

    check(
        layer,
        whole(2, 9, 7, 16, dtype=bfloat16),
        whole(3, 3, 16, 24, dtype=np.int8),
        whole(24, dtype=bfloat16),
    )


def test_what_lies_beyond_a_mask_or_an_edge_reaches_no_result():
    x, y = whole(140, 72, dtype=bfloat16), whole(140, 72, dtype=bfloat16, seed=1)
    x[7, 0], y[130, 3] = np.inf, np.nan
    check(lambda x, y: jnp.tril(x[:, 8:] @ y[:, :64].T), x, y)


def test_open_sizes():
    m, k = jax.export.symbolic_shape("m, k")
    specs = (jax.ShapeDtypeStruct(x, bfloat16) for x in ((m, k), (k, 24)))
    source = jax.export.export(jax.jit(jnp.matmul))(*specs)
    simulated, on_cpu = compiled(source, targets=[SIMULATOR]), compiled(source)
    for rows, terms in ((1, 1), (70, 131)):
        arguments = whole(rows, terms, dtype=bfloat16), whole(terms, 24, dtype=bfloat16)
        assert_same(simulated(*arguments), on_cpu(*arguments))


INDEX_OPS = {
    **{
        "add": operator.add,
        "sub": operator.sub,
        "mul": operator.mul,
        "xor": operator.xor,
        "and": operator.and_,
    },
    **{"div": operator.floordiv, "rem": operator.mod, "min": np.minimum, "shift_left": operator.lshift},
    **dict.fromkeys(("shift_right_logical", "shift_right_arithmetic"), operator.rshift),
    **dict.fromkeys(("convert", "bitcast", "retype"), operator.pos),
}
SHARED = 1 << 40  # Every other buffer is taken to start at zero.


def accesses(block, known):
    """Each load and store, with its bytes and every thread's address, on the second trip of each loop."""
    for op, results, operands, blocks in block.instructions:
        values = [known.get(x, 0 if x.is_pointer else x.bits) for x in operands]
        if op in ("load", "store"):
            x = (*operands, *results)[-1]
            yield op, x.lanes * x.dtype.itemsize, values[0]
        elif op == "for":
            yield from accesses(blocks[0], {**known, blocks[0].parameters[0]: 1})
        elif isinstance(op, Shared):
            known[results[0]] = SHARED + op.start
        elif op == "offset":
            known[results[0]] = values[0] + values[1] * results[0].dtype.itemsize
        elif op in INDEX_OPS and all(x is not None for x in values):
            known[results[0]] = INDEX_OPS[op](*values)


# The lanes that shared memory serves together, 16 bytes each. CDNA pairs other fours when it reads.
NEIGHBOURS = np.arange(32)
READERS = np.r_[0:4, 20:24, 4:8, 16:20, 8:12, 28:32, 12:16, 24:28]


@pytest.mark.parametrize("dtype", [bfloat16, np.int8])
@pytest.mark.parametrize(("target", "size"), [("gfx942", 64), ("gfx1100", 32), ("gfx1201", 32)])
def test_the_main_loop_has_no_bank_conflicts_and_wastes_no_sectors(target, size, dtype, only_tile):
    source = lower(*product("mk,kn->mn", (256, 512, 256), dtype))
    for tile in tuning.WAVE_TILES[size]:
        only_tile(size, tile)
        ((shape, _, _, (body,)),) = instructions(source, "launch", target)
        *_, main, _ = (n for n, x in enumerate(body.instructions) if x.op == "for")
        del body.instructions[main + 1 :]
        found = list(accesses(body, dict(zip(body.parameters, (0, np.arange(shape.threads)), strict=True))))
        assert {(op, x[0] >= SHARED) for op, _, x in found} == {
            ("load", False),
            ("load", True),
            ("store", True),
        }
        for op, nbytes, addresses in found:
            if addresses[0] < SHARED:
                assert all(len(set(x // 32)) * 32 == size * nbytes for x in addresses.reshape(-1, size))
                continue
            assert nbytes == 16
            phases = addresses.reshape(-1, 32)[:, READERS if (op, size) == ("load", 64) else NEIGHBOURS]
            assert all(len(set(x // 16 % 8)) == 8 for x in phases.reshape(-1, 8))
