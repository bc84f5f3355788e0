"""Static checks on real machine code, read with the vendors' and LLVM's tools. Nothing here runs on a GPU."""

import ctypes
import functools
import re
import subprocess
from functools import partial
from itertools import pairwise

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax

import tensorkiln as tk
from benchmarks.workloads import dense, loops
from benchmarks.workloads.program import linear, normal
from examples.sentence_embedding import encoder
from tensorkiln.artifact import images
from tensorkiln.base.targets import GPU_TARGETS, GROUPS
from tensorkiln.runtime.files import read_artifact
from tensorkiln.toolchain import nvidia
from tests.models.test_mlp_training import step
from tests.support.jax_programs import compiled, export, lower
from tests.support.stand_in import from_wheel

NVIDIA, AMD = ("sm_80", "sm_90"), ("gfx942", "gfx1100")


def array(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def layer_norm(x):
    centred = x - x.mean(-1, keepdims=True)
    return centred * lax.rsqrt((centred * centred).mean(-1, keepdims=True) + 1e-5)


def convolve(x, kernel):
    return jax.nn.relu(
        lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
    )


MATRIX = array(4096, 4096)
# Every load of these should move 16 bytes.
STREAMING = {
    "add": (jnp.add, MATRIX, MATRIX),
    "bias_gelu": (lambda x, bias: jax.nn.gelu(x + bias), MATRIX, array(4096)),
    "bfloat16": (jnp.tanh, array(4096, 4096, dtype=ml_dtypes.bfloat16)),
    "bytes": (jnp.negative, array(4096, 4096, dtype=np.int8)),
    "doubles": (jnp.exp, array(4096, 4096, dtype=np.float64)),
    "transpose": (lambda x, y: x.T + y, MATRIX, MATRIX),
    "row_sums": (partial(jnp.sum, axis=1), MATRIX),
    "column_sums": (partial(jnp.sum, axis=0), MATRIX),
    "softmax": (jax.nn.softmax, MATRIX),
    "layer_norm": (layer_norm, MATRIX),
    "product": (lambda x, y, bias: jax.nn.gelu(x @ y + bias), MATRIX, MATRIX, array(4096)),
    "convolution": (convolve, array(32, 56, 56, 64), array(3, 3, 64, 128)),
}
OTHERS = {
    "doubles_product": (jnp.matmul, *[array(2047, 2047, dtype=np.float64)] * 2),
    "argmax": (partial(jnp.argmax, axis=1), MATRIX),
    "slow_paths": (lambda x: jnp.sin(x) ** x % 3, MATRIX),
    "scan": (jnp.cumsum, array(1 << 22)),
    "sort": (jnp.argsort, array(3, 100_000)),
    "scatter": (lambda x, i, u: x.at[i].add(u), array(999, 64), array(9999, dtype=np.int32), array(9999, 64)),
    "histogram": (partial(jnp.bincount, length=256), array(1 << 20, dtype=np.int32)),
    "huge": (lambda x: x[1:] + x[:-1], array(5 << 30, dtype=np.int8)),
}


def output_of(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def parts_of(exe):
    devices = {x.device for x in read_artifact(exe.to_bytes()).variants if x.device}
    return {target: code for device in devices for target, _, code in images.parts(device)}


@functools.cache
def machine_code(name):
    return parts_of(compiled(lower(*(STREAMING | OTHERS)[name]), targets=[*NVIDIA, *AMD]))


def listing(target, code, folder):
    (folder / "code").write_bytes(code)
    if target.startswith("sm_"):
        return output_of(from_wheel("nvidia-cuda-nvdisasm", "nvdisasm"), "--print-code", folder / "code")
    return output_of("llvm-objdump-19", "--disassemble", folder / "code")


def assert_no_spills(target, code, folder):
    (folder / "code").write_bytes(code)
    if target.startswith("sm_"):
        usage = output_of(
            from_wheel("nvidia-cuda-cuobjdump", "cuobjdump"), "--dump-resource-usage", folder / "code"
        )
        amounts = re.findall(r"(?:STACK|LOCAL):(\d+)", usage)
    else:
        usage = output_of("llvm-readobj-19", "--notes", folder / "code")
        amounts = re.findall(r"\.(?:vgpr_spill_count|private_segment_fixed_size): +(\d+)", usage)
    assert set(amounts) == {"0"}, target
    assert not re.search(r"uses_dynamic_stack: +true", usage), target


@pytest.mark.parametrize("name", STREAMING | OTHERS)
def test_no_register_is_spilled(name, tmp_path):
    for target, code in machine_code(name).items():
        assert_no_spills(target, code, tmp_path)


@pytest.mark.parametrize("name", STREAMING)
def test_streaming_kernels_load_128_bits_at_a_time(name, tmp_path):
    for target, code in machine_code(name).items():
        loads = set(re.findall(r"\bLDG?\.[\w.]+|\b(?:global|flat)_load_\w+", listing(target, code, tmp_path)))
        assert loads in ({"LDG.E.128"}, {"global_load_dwordx4"}, {"global_load_b128"}), target


@pytest.mark.parametrize(
    ("name", "on_nvidia", "on_amd"),
    [
        ("row_sums", "SHFL", "ds_bpermute_b32"),
        ("transpose", "BAR.SYNC", "s_barrier"),
        ("product", "LDS.128", "ds_read_b128"),
        ("histogram", r"RED\w*\.E\.ADD|ATOMG", "global_atomic_add"),
    ],
)
def test_the_schedules_reach_the_instructions_that_they_are_meant_for(name, on_nvidia, on_amd, tmp_path):
    for target, instruction in (("sm_90", on_nvidia), ("gfx942", on_amd)):
        assert re.search(instruction, listing(target, machine_code(name)[target], tmp_path))


def narrow_product(equation, dtype, *shapes):
    wide = np.int32 if dtype is np.int8 else np.float32
    return partial(jnp.einsum, equation, preferred_element_type=wide), *(
        array(*x, dtype=dtype) for x in shapes
    )


BF16 = ml_dtypes.bfloat16
NARROW = {
    "bf16": narrow_product("mk,kn->mn", BF16, (4096, 4096), (4096, 4096)),
    "f16": narrow_product("km,nk->mn", np.float16, (4096, 4096), (4096, 4096)),
    "bytes": narrow_product("mk,nk->mn", np.int8, (4096, 4096), (4096, 4096)),
    "turned_bytes": narrow_product("bkm,bkn->bmn", np.int8, (256, 512, 256), (256, 512, 256)),
    "misaligned": narrow_product("mk,kn->mn", BF16, (3001, 2003), (2003, 4099)),
    "convolution": (convolve, array(32, 56, 56, 64, dtype=BF16), array(3, 3, 64, 128, dtype=BF16)),
    "layer": (
        lambda x, weights: jax.nn.gelu(x @ weights.astype(BF16)),
        array(4096, 4096, dtype=BF16),
        array(4096, 4096, dtype=np.int8),
    ),
}


@pytest.mark.parametrize("name", NARROW)
def test_narrow_products_reach_amds_matrix_units_with_no_spills(name, tmp_path):
    for target, code in parts_of(compiled(lower(*NARROW[name]), targets="rocm")).items():
        assert_no_spills(target, code, tmp_path)
        if target != "gfx950":  # It is newer than the disassembler.
            found = set(re.findall("v_mfma|v_wmma|v_accvgpr", listing(target, code, tmp_path)))
            assert found == (set() if target == "gfx1030" else {"v_mfma" if "gfx9" in target else "v_wmma"})


@pytest.mark.parametrize("name", ["bf16", "f16", "bytes"])
def test_amd_multiplies_while_the_next_step_is_on_its_way(name, tmp_path):
    for target, code in parts_of(compiled(lower(*NARROW[name]), targets=AMD)).items():
        before_products = re.split("v_mfma|v_wmma", listing(target, code, tmp_path))[0]
        step = before_products.rpartition("s_barrier")[2]
        assert "global_load" in step
        assert "vmcnt" not in step.partition("global_load")[2]


@pytest.mark.parametrize("name", ["product", "convolution"])
def test_tf32_reaches_tensor_cores_with_no_spills(name, tmp_path):
    for target, code in parts_of(compiled(lower(*STREAMING[name]), targets=NVIDIA, precision="tf32")).items():
        assert_no_spills(target, code, tmp_path)
        assert "HMMA.1688.F32.TF32" in listing(target, code, tmp_path)


@pytest.mark.parametrize(
    ("queries", "depth", "dtype"),
    [(2048, 64, BF16), (2048, 128, BF16), (1, 128, BF16), (2048, 128, np.float32)],
)
def test_attention_spills_nothing(queries, depth, dtype, tmp_path):
    keys = array(1, 2048, 32, depth, dtype=dtype)
    attend = partial(jax.nn.dot_product_attention, is_causal=queries > 1)
    source = lower(attend, array(1, queries, 32, depth, dtype=dtype), keys, keys)
    for target, code in parts_of(compiled(source, targets=[*NVIDIA, *AMD])).items():
        assert_no_spills(target, code, tmp_path)
        assert bool(re.search("HMMA|v_mfma|v_wmma", listing(target, code, tmp_path))) == (dtype != np.float32)


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_a_few_rows_read_codes_128_bits_at_a_time(rows, quantize, tmp_path):
    weight = np.ones((2048, 2048), np.float32)
    exe = compiled(lower(lambda x: x @ weight, array(rows, 2048)), targets=[*NVIDIA, *AMD], quantize=quantize)
    for target, code in parts_of(exe).items():
        assert_no_spills(target, code, tmp_path)
        assert re.search(r"LDG\.E\.128|global_load_(dwordx4|b128)", listing(target, code, tmp_path))


def test_ptx_leaves_the_driver_no_freedom_to_round_otherwise():
    source = lower(
        lambda x, y: (x / y, jnp.sqrt(x), jnp.exp(x), x * y, jnp.log(y), lax.rsqrt(y)), array(99), array(99)
    )
    ptx = parts_of(compiled(source, targets="compute_90"))["compute_90"].decode()
    assert "div.rn.f32" in ptx
    assert not re.findall(r"\.approx|\.ftz|div\.full|\b(?:add|sub|mul)\.f32", ptx)


def test_amd_keeps_the_sign_of_a_zero_product_of_halves(tmp_path):
    source = lower(jnp.multiply, *[array(256, dtype=np.float16)] * 2)
    for target, code in parts_of(compiled(source, targets=["gfx900", *AMD, "gfx1201"])).items():
        text = listing(target, code, tmp_path)
        assert re.search(r"v_cvt_\w*f16_f32", text), target
        assert not re.search(r"_mix(lo|hi)_f16", text), target


@pytest.mark.parametrize("dtype", [np.uint32, np.int32, np.uint64])
def test_amd_divides_24_bit_integers_exactly(dtype, tmp_path):
    """LLVM's shortcut for them is one f32 division, which is sometimes one too high."""
    spare = 8 * np.dtype(dtype).itemsize - 24
    with jax.enable_x64():
        source = lower(lambda x, y: lax.div(x >> spare, y >> spare), *[array(256, dtype=dtype)] * 2)
    for target, code in parts_of(compiled(source, targets=AMD)).items():
        assert "v_mul_hi_u32" in listing(target, code, tmp_path), target


@pytest.mark.parametrize("function", [jnp.abs, jnp.negative])
def test_nvidia_wraps_the_least_16_bit_integer(function, tmp_path):
    """Its sign must be extended twice: once as it is read, and once more after it has overflowed."""
    source = lower(lambda x: function(x).astype(np.int32), array(1, dtype=np.int16))
    for target, code in parts_of(compiled(source, targets=NVIDIA)).items():
        assert len(re.findall(r"PRMT .*0x9910|LDG\.E\.S16", listing(target, code, tmp_path))) == 2, target


@pytest.mark.parametrize("fold", [jnp.maximum, jnp.minimum])
@pytest.mark.parametrize("dtype", [np.int32, np.int16])
def test_nvidia_keeps_each_negation_under_an_extremum(fold, dtype, tmp_path):
    """For sm_90, ptxas would fuse one into an extremum of three, and lose it."""
    source = lower(lambda a, b, c, d: fold(fold(-a, -b), fold(-c, -d)), *[array(4096, dtype=dtype)] * 4)
    for target, code in parts_of(compiled(source, targets=NVIDIA)).items():
        negations = re.findall(
            r" -R\d+|LOP3.LUT R\d+, RZ, R\d+\S*, RZ, 0x33", listing(target, code, tmp_path)
        )
        assert len(negations) == 4 * 16 // np.dtype(dtype).itemsize, target


@pytest.mark.parametrize(
    ("dtype", "instruction"), [(ml_dtypes.bfloat16, "HMMA"), (np.float16, "HMMA"), (np.int8, "IMMA")]
)
def test_narrow_products_reach_the_tensor_cores_with_no_spills(dtype, instruction, tmp_path):
    product = partial(jnp.inner, preferred_element_type=np.int32 if dtype is np.int8 else dtype)
    source = lower(product, *[array(4096, 1024, dtype=dtype)] * 2)
    for target, code in parts_of(compiled(source, targets=[*NVIDIA, "sm_90a"])).items():
        text = listing(target, code, tmp_path)
        assert (instruction.replace("MMA", "GMMA") if target == "sm_90a" else instruction) in text, target
        assert "LDGSTS" in text
        # Where ptxas cannot keep a group's products in flight, it waits after each.
        assert target != "sm_90a" or "WARPGROUP.DEPBAR.LE gsb0, 0x1" in text
        assert_no_spills(target, code, tmp_path)


def test_every_target_compiles_every_kind_of_stage():
    def function(x, i):
        y = jnp.sort(jnp.cumsum(jax.nn.softmax(x @ x.T), 1)).at[i].add(1)
        return jnp.sin(y).T.astype(np.float16), jnp.bincount(i, length=9)

    known = set().union(*(x.architectures for x in nvidia.find_assemblers()))
    names = [name for name in GPU_TARGETS if name.startswith(("compute_", "gfx")) or name in known]
    parts = parts_of(compiled(lower(function, array(64, 64), array(50, dtype=np.int32)), targets=names))
    assert parts.keys() == set(names)
    for target in (GPU_TARGETS[name] for name in names if GPU_TARGETS[name].is_ptx):
        if target.processor in known:  # As a driver would.
            assert nvidia.assemble(parts[target.name].decode(), target, nvidia.choose_assembler(target))


def test_run_time_sizes_and_a_program_with_no_kernel():
    assert parts_of(
        compiled(export(lambda x: jnp.sort(jax.nn.softmax(x @ x.T)), "a, b"), targets=[*NVIDIA, *AMD])
    )
    assert parts_of(compiled(lower(lambda x: x, array(3)), targets=[*NVIDIA, *AMD])).keys() == {*NVIDIA, *AMD}


def test_amds_loader_library_sees_every_kernel_of_a_linked_code_object():
    """Each kernel is compiled alone, so each brings a note of its own, which the loader must merge."""
    exe = compiled(lower(lambda x: (x.T, jnp.sort(x), x @ x), array(64, 64)), targets="gfx90a")
    (variant,) = read_artifact(exe.to_bytes()).variants
    code, comgr = parts_of(exe)["gfx90a"], ctypes.CDLL("libamd_comgr.so")
    data, root, kernels, count = (ctypes.c_uint64() for _ in range(4))
    executable_kind = 8
    assert comgr.amd_comgr_create_data(executable_kind, ctypes.byref(data)) == 0
    assert comgr.amd_comgr_set_data(data, ctypes.c_size_t(len(code)), code) == 0
    assert comgr.amd_comgr_get_data_metadata(data, ctypes.byref(root)) == 0
    assert comgr.amd_comgr_metadata_lookup(root, b"amdhsa.kernels", ctypes.byref(kernels)) == 0
    assert comgr.amd_comgr_get_metadata_list_size(kernels, ctypes.byref(count)) == 0
    assert count.value == len(variant.device.kernel_names) >= 3


def test_another_nvidia_architecture_compiles_no_kernel_again(tmp_path):
    source = lower(jax.nn.softmax, array(64, 64))
    first, second = (
        tk.compile(source, targets=x, cache=tmp_path) for x in ("sm_80", "sm_90,sm_120,compute_90")
    )
    assert (first.report.compiled, second.report.compiled) == (1, 0)
    assert second.to_bytes() == compiled(source, targets="compute_90,sm_120,sm_90").to_bytes()
    assert parts_of(second).keys() == {"sm_90", "sm_120", "compute_90"}


def model(name):
    random = np.random.default_rng(0)
    if name == "encoder":
        weights, tokens = encoder.random_weights(random, 101, 21, 48, layers=2), array(3, 21, dtype=np.int32)
        return partial(encoder.embed, weights, heads=4), (tokens, tokens)
    if name == "training":
        layers = [linear(random, *pair) for pair in pairwise((256, 128, 10))]
        return step, (layers, normal(random, 128, 256), array(128, dtype=np.int32))
    program = loops.lstm(12, 13, 128, random) if name == "lstm" else dense.resnet18("NHWC", 2, 43, random)
    return program.function, program.arguments


@pytest.mark.parametrize("name", ["encoder", "training", "lstm", "resnet18"])
def test_the_models_compile_for_all_with_no_spills(name, tmp_path):
    function, arguments = model(name)
    parts = parts_of(compiled(jax.jit(function).lower(*arguments), targets="all"))
    assert parts.keys() == {*GROUPS["cuda"], *GROUPS["rocm"]}
    for target in (*NVIDIA, *AMD):
        assert_no_spills(target, parts[target], tmp_path)
