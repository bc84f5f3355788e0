"""Products on NVIDIA's tensor cores, from their true PTX."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from ml_dtypes import bfloat16

from tensorkiln.runtime.files import read_artifact
from tensorkiln.schedule.gpu import tuning
from tests.ptx.running import on_ptx
from tests.support.jax_programs import compiled, lower
from tests.support.simulation import assert_same, whole

INSTRUCTIONS = {"compute_80": "mma.sync", "sm_90a": "wgmma.mma_async"}
SCOPE = jax.export.SymbolicScope()
on_each = pytest.mark.parametrize("target", INSTRUCTIONS)


def check(target, function, *arguments, source=None):
    source = source or lower(function, *arguments)
    program = on_ptx(source, target)
    assert INSTRUCTIONS[target] in program.ptx
    assert_same(program(*arguments), compiled(source)(*arguments))
    return program


def product(equation, dtype):
    return partial(jnp.einsum, equation, preferred_element_type=np.int32 if dtype is np.int8 else np.float32)


def operands(equation, sizes, dtype):
    terms, most = equation.partition("->")[0].split(","), 127 if dtype is np.int8 else 4
    return [whole(*map(sizes.get, x), dtype=dtype, seed=n, most=most) for n, x in enumerate(terms)]


@pytest.fixture
def only_tile(monkeypatch):
    def choose(tile):
        monkeypatch.setenv("TENSORKILN_COMPILE_JOBS", "1")
        monkeypatch.setattr(tuning, "LAUNCH_CYCLES", 1e9)  # So that no sum is split.
        for name in ("WARP_TILES", "GROUP_TILES"):
            monkeypatch.setattr(tuning, name, [tile])

    return choose


@on_each
@pytest.mark.parametrize("equation", ["mk,kn->mn", "mk,nk->mn", "km,kn->mn", "km,nk->mn"])
def test_each_layout_is_copied_in_whole_chunks_with_no_conflicts(target, equation):
    dtype = bfloat16 if equation.startswith("mk") else np.float16
    arguments = operands(equation, {"m": 64, "n": 128, "k": 128}, dtype)
    program = check(target, product(equation, dtype), *arguments)
    assert "cp.async" in program.ptx
    counts = program.count(*arguments)
    assert (counts.bank_conflicts, counts.uncoalesced) == (0, 0)


@pytest.mark.parametrize(
    ("target", "tile"),
    [*(("compute_80", x) for x in tuning.WARP_TILES), *(("sm_90a", x) for x in tuning.GROUP_TILES)],
    ids=str,
)
def test_each_tile_overhangs_and_goes_round_its_slots(target, tile, only_tile):
    only_tile(tile)
    sizes = {"m": tile[0] + 3, "n": tile[1] - 8, "k": 64 * tile[3] + 72}
    check(target, product("mk,kn->mn", bfloat16), *operands("mk,kn->mn", sizes, bfloat16))


@on_each
@pytest.mark.parametrize(
    ("equation", "sizes", "dtype"),
    [
        ("mk,kn->mn", {"m": 33, "k": 67, "n": 19}, bfloat16),
        ("km,nk->mn", {"m": 34, "k": 76, "n": 20}, np.float16),
        ("bmk,bkn->bnm", {"b": 3, "m": 24, "k": 40, "n": 16}, bfloat16),
        ("mk,kn->mn", {"m": 8, "k": 2056, "n": 16}, np.float16),  # The sum is split.
        ("mk,nk->mn", {"m": 20, "k": 272, "n": 24}, np.int8),
        ("km,kn->mn", {"m": 18, "k": 131, "n": 32}, np.int8),
        ("mjk,njk->mn", {"m": 16, "j": 5, "k": 48, "n": 16}, np.int8),
        ("bmk,bkn->bmn", {"b": 2, "m": 520, "k": 35, "n": 9}, np.int8),  # One operand is transposed ahead.
        ("km,kn->mn", {"m": 512, "k": 48, "n": 512}, np.int8),  # Both are.
    ],
    ids=str,
)
def test_awkward_shapes(target, equation, sizes, dtype):
    check(target, product(equation, dtype), *operands(equation, sizes, dtype))


@on_each
def test_bytes_are_multiplied_as_halves_beside_halves_with_an_epilogue(target):
    def layer(x, weights, bias):
        return jax.nn.relu(x @ weights.astype(x.dtype) + bias)

    check(
        target, layer, whole(20, 72, dtype=bfloat16), whole(72, 40, dtype=np.int8), whole(40, dtype=bfloat16)
    )


@on_each
@pytest.mark.parametrize("channels", [3, 16])
def test_convolutions(target, channels):
    layouts = "NHWC", "HWIO", "NHWC"
    convolve = partial(
        lax.conv_general_dilated, window_strides=(2, 1), padding="SAME", dimension_numbers=layouts
    )
    check(
        target, convolve, whole(2, 9, 7, channels, dtype=bfloat16), whole(3, 3, channels, 24, dtype=bfloat16)
    )


@on_each
def test_what_lies_beyond_a_mask_or_an_edge_reaches_no_result(target):
    x, y = whole(200, 72, dtype=bfloat16), whole(200, 72, dtype=bfloat16, seed=1)
    x[7, 0], y[150, 3] = np.inf, np.nan
    check(target, lambda x, y: jnp.tril(x[:, 8:] @ y[:, :64].T), x, y)


@on_each
def test_open_sizes(target):
    specs = [
        jax.ShapeDtypeStruct(jax.export.symbolic_shape(x, scope=SCOPE), bfloat16) for x in ("m, k", "k, 24")
    ]
    source = jax.export.export(jax.jit(product("mk,kn->mn", bfloat16)))(*specs)
    program, on_cpu = on_ptx(source, target), compiled(source)
    assert INSTRUCTIONS[target] in program.ptx
    for rows, terms in ((1, 1), (70, 131)):
        arguments = whole(rows, terms, dtype=bfloat16), whole(terms, 24, dtype=bfloat16)
        assert_same(program(*arguments), on_cpu(*arguments))


@pytest.mark.parametrize("dtypes", [(np.float32, np.float32), (bfloat16, np.float16), (bfloat16, np.int16)])
def test_operands_that_would_be_rounded_stay_off_tensor_cores(dtypes):
    source = lower(
        lambda x, y: x.astype(np.float32) @ y.astype(np.float32), *(whole(64, 64, dtype=x) for x in dtypes)
    )
    assert "mma" not in on_ptx(source).ptx


def as_tf32(x):
    return ((x.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)


@on_each
@pytest.mark.parametrize(
    ("equation", "sizes"),
    [("mk,kn->mn", (64, 160, 64)), ("km,nk->mn", (64, 64, 128)), ("km,kn->mn", (33, 67, 19))],
    ids=str,
)
def test_tf32_rounds_each_operand_to_nearest(target, equation, sizes):
    arguments = operands(equation, dict(zip("mkn", sizes, strict=True)), np.float32)
    for side in range(2):
        x, y = (x * np.float32(1.0007 if n == side else 1) for n, x in enumerate(arguments))
        program = on_ptx(lower(product(equation, np.float32), x, y), target, precision="tf32")
        assert_same(program(x, y), [np.einsum(equation, as_tf32(x), as_tf32(y))])
    if sizes[0] == 64:
        counts = program.count(x, y)
        assert (counts.bank_conflicts, counts.uncoalesced, "cp.async" in program.ptx) == (0, 0, True)


def test_tf32_convolves_with_weights_and_an_epilogue():
    x, weights, layouts = whole(2, 9, 7, 8), whole(3, 3, 8, 24), ("NHWC", "HWIO", "NHWC")
    source = lower(
        lambda x: jax.nn.relu(lax.conv_general_dilated(x, weights, (1, 1), "SAME", None, None, layouts)), x
    )
    program = on_ptx(source, precision="tf32")
    assert "tf32" in program.ptx
    assert_same(program(x), compiled(source)(x))


@pytest.mark.parametrize(
    ("type", "products", "is_rounded"), [("tf32", 1, True), ("tf32", 3, False), ("f32", 1, False)]
)
def test_a_program_may_ask_for_tf32_which_other_targets_ignore(type, products, is_rounded):
    matrix = "tensor<64x64xf32>"
    source = f"""func.func @main(%x: {matrix}, %y: {matrix}) -> {matrix} {{
      %z = stablehlo.dot_general %x, %y, contracting_dims = [1] x [0], algorithm = <
        lhs_precision_type = {type}, rhs_precision_type = {type}, accumulation_type = f32,
        lhs_component_count = 1, rhs_component_count = 1, num_primitive_operations = {products},
        allow_imprecise_accumulation = false> : ({matrix}, {matrix}) -> {matrix}
      %turned = stablehlo.transpose %z, dims = [1, 0] : ({matrix}) -> {matrix}
      return %turned : {matrix}
    }}"""
    x, y = whole(64, 64) * np.float32(1.0007), np.eye(64, dtype=np.float32)
    assert_same(on_ptx(source)(x, y), [(as_tf32(x) if is_rounded else x).T])
    assert_same(on_ptx(source, "compute_70", precision="tf32")(x, y), [x.T])
    for target in ("host", "gpu-sim-wave64"):
        assert_same(compiled(source, targets=[target], precision="tf32")(x, y), [x.T])


def test_targets_that_launch_differently_get_variants_of_their_own():
    def variants(dtype):
        exe = compiled(
            lower(jnp.matmul, *[whole(64, 64, dtype=dtype)] * 2), targets="sm_70,sm_80,sm_90,sm_90a"
        )
        return [x.device.holds for x in read_artifact(exe.to_bytes()).variants]

    assert variants(np.float32) == [("sm_70", "sm_80", "sm_90", "sm_90a")]
    assert variants(bfloat16)[0] == ("sm_70",)
    assert variants(bfloat16)[1][:2] == ("sm_80", "sm_90")
