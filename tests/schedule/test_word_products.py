"""Narrow products: exact integers, bf16, weights that stay packed, and `quantize`."""

import re

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax

import tensorkiln as tk
from tensorkiln.base.targets import RANKED_TARGETS
from tensorkiln.runtime.cpu import this_machine
from tests.support.guard_pages import guarded
from tests.support.jax_programs import assert_near, compiled, export, lower, normal, widen

HERE = [name for name, target in RANKED_TARGETS.items() if this_machine().runs(target)]
runnable = pytest.mark.parametrize("target", HERE)
BF16 = ml_dtypes.bfloat16


def integers(shape, dtype, least=None):
    """Half of them are extreme, where a pair of products would saturate."""
    rng, limits = np.random.default_rng(shape), ml_dtypes.iinfo(dtype)
    low = limits.min if least is None else least
    some = rng.integers(low, limits.max + 1, shape)
    return np.where(rng.random(shape) < 0.5, some, rng.choice([low, limits.max], shape)).astype(dtype)


def convolve(x, kernel, **options):
    numbers = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, kernel, (1, 2), "SAME", dimension_numbers=numbers, **options)


def multiply(a, b):
    return jnp.matmul(a, b, preferred_element_type=jnp.int32)


def words_in(executable):
    return set(re.findall(r"worddot .* words=([a-z ]+?) %", executable._program.artifact.program))


def error(got, wanted):
    return np.linalg.norm(widen(got) - wanted) / np.linalg.norm(wanted)


@runnable
@pytest.mark.parametrize(("left", "right"), [("i1", "i1"), ("u1", "i1"), ("i1", "u1"), ("u1", "u1")])
def test_products_of_bytes_are_exact(target, left, right):
    a, b = integers((2, 13, 301), left), integers((2, 301, 71), right)
    executable = compiled(lower(lambda a, b: multiply(a, b) + 1, a, b), targets=target)
    assert words_in(executable) == {"bytes"}
    np.testing.assert_array_equal(executable(guarded(a), guarded(b))[0], a.astype(int) @ b + 1)


@runnable
@pytest.mark.parametrize(("least", "kind"), [(-128, "bytes"), (-127, "bounded bytes")])
def test_constant_bytes_are_exact_at_any_number_of_rows(target, least, kind):
    weight = integers((99, 70), "i1", least)
    executable = compiled(export(lambda a: multiply(a, weight), "n, 99", dtype="i1"), targets=target)
    assert words_in(executable) == {kind}
    for rows in (1, 2, 3, 29):
        a = integers((rows, 99), "i1")
        np.testing.assert_array_equal(executable(guarded(a))[0], a.astype(int) @ weight)


@runnable
def test_a_convolution_of_bytes_is_exact(target):
    x, kernel = integers((2, 9, 11, 36), "u1"), integers((3, 3, 18, 64), "i1")
    executable = compiled(
        lower(lambda x: convolve(x.astype("i4"), jnp.asarray(kernel).astype("i4"), feature_group_count=2), x),
        targets=target,
    )
    wanted = jax.jit(lambda x: convolve(x, kernel.astype("f4"), feature_group_count=2))
    assert words_in(executable)
    np.testing.assert_array_equal(executable(x)[0], wanted(x.astype("f4")))


@pytest.mark.parametrize(("left", "right"), [("u1", "i1"), ("i1", "u1")])
@pytest.mark.parametrize(
    ("zero", "kernel_zero", "is_narrow"), [(100, 0, True), (0, 7, True), (None, 120, True), (300, 0, False)]
)
def test_zero_points_are_multiplied_out(left, right, zero, kernel_zero, is_narrow):
    def centred(x, kernel, dtype):
        x = x.astype("i2") - (x[0, 0, 0, 0].astype("i2") if zero is None else zero)
        kernel = jnp.asarray(kernel).astype("i2").transpose(2, 3, 1, 0) - kernel_zero
        return convolve(x.astype(dtype), kernel.astype(dtype))

    x, kernel = integers((2, 5, 7, 18), left), integers((40, 18, 3, 3), right)
    executable = compiled(lower(lambda x: centred(x, kernel, "i4"), x))
    assert bool(words_in(executable)) == is_narrow
    with jax.enable_x64():
        np.testing.assert_array_equal(executable(x)[0], centred(x, kernel, "f8"))


@pytest.mark.parametrize(("dtype", "wide"), [("i1", "i4"), (BF16, "f4")])
def test_a_transposed_weight_is_narrow_too(dtype, wide):
    x, w = integers((5, 128), "i1").astype(dtype), integers((70, 128), "i1").astype(dtype)
    source = lower(lambda x: jnp.matmul(x, jnp.asarray(w).T, preferred_element_type=wide), x)
    executable = compiled(source, targets=["host", "aarch64-bf16"])
    assert words_in(executable)
    np.testing.assert_array_equal(executable(x)[0], widen(x) @ widen(w).T)


def test_a_conversion_that_changes_values_is_kept():
    x, w = integers((5, 128), "i1"), integers((128, 70), ml_dtypes.int4)
    source = lower(lambda x: x.astype("i4") @ jnp.asarray(w).astype("u1").astype("i4"), x)
    np.testing.assert_array_equal(compiled(source)(x)[0], x.astype(int) @ w.astype("i1").view("u1"))


@runnable
@pytest.mark.parametrize("is_constant", [False, True])
def test_halves_are_multiplied_in_pairs_if_any_target_can(target, is_constant):
    a, b = normal((37, 131), BF16), normal((131, 50), BF16, seed=1)
    source = lower(lambda a, c: jnp.matmul(a, b if is_constant else c, preferred_element_type="f4"), a, b)
    executable = compiled(source, targets=[target, "aarch64-bf16"])
    assert words_in(executable) == {"halves"}
    assert_near(executable(a, b)[0], widen(a) @ widen(b))
    assert not words_in(compiled(source, targets="x86-64-v3"))


def by_channel(xp, codes, scales):
    return codes.astype("f4") * scales[0]


def by_group(xp, codes, scales):
    return ((codes.astype("f4").reshape(4, 64, -1) - 3) * scales[:, None]).reshape(256, -1)


def from_pairs(xp, codes, scales):
    pairs = codes[:128].astype("u1")
    nibbles = xp.stack([pairs & 15, pairs >> 4], 1).reshape(4, 64, -1)
    return (
        ((nibbles.astype("i1") - 8).astype(BF16) * scales[:, None].astype(BF16)).reshape(256, -1).astype("f4")
    )


@pytest.mark.parametrize("target", ["host", "x86-64-v2", "gpu-sim"])
@pytest.mark.parametrize(
    ("dequantize", "dtype", "bits"),
    [(by_channel, "i1", 8), (by_group, ml_dtypes.int4, 4), (from_pairs, "i1", 4)],
)
def test_dequantised_weights_stay_packed_and_lose_nothing(target, dequantize, dtype, bits):
    codes, scales = integers((256, 250), dtype), abs(normal((4, 250)))
    source = export(lambda x: x @ dequantize(jnp, jnp.asarray(codes), jnp.asarray(scales)), "n, 256")
    executable = compiled(source, targets=target)
    assert executable._program.artifact.constants.size < 1.2 * codes.size * bits / 8
    assert executable.report.kernels == 1
    for rows in (1, 3, 40):
        x = normal((rows, 256))
        assert_near(executable(x)[0], widen(x) @ dequantize(np, codes, scales))


LOSSES = {
    "int8": (1, 0.002, 0.015),
    "int4": (9 / 16, 0.04, 0.1),
}  # Bytes for a weight, and the error's range.


@pytest.mark.parametrize("target", [*HERE, "gpu-sim"])
@pytest.mark.parametrize("quantize", LOSSES)
def test_quantised_weights_are_small_and_near(target, quantize):
    weight, bias, (size, least, most) = normal((250, 381)), normal((250,)), LOSSES[quantize]
    source = export(lambda x: jnp.tanh(x) @ weight.T + bias, "2, n, 381")
    executable = compiled(source, targets=target, quantize=quantize)
    assert executable._program.artifact.constants.size < 1.1 * size * weight.size
    for rows in (1, 19):
        x = normal((2, rows, 381))
        assert least < error(executable(guarded(x))[0], np.tanh(widen(x)) @ weight.T + bias) < most


@pytest.mark.parametrize("options", [{"quantize": "int8"}, {"quantize": "int4"}, {"precision": "bf16"}])
@pytest.mark.parametrize(
    ("function", "shape", "weight"),
    [
        (convolve, (2, 9, 11, 48), (3, 3, 48, 40)),
        (lambda x, w: convolve(x, w, feature_group_count=2), (1, 5, 7, 64), (3, 3, 32, 64)),
        (lambda x, w: w @ x, (130, 21), (70, 130)),
        (lambda x, w: w @ x, (130,), (70, 130)),
        (lambda x, w: jnp.einsum("btd,dhk->bhtk", x, w), (2, 5, 128), (128, 5, 12)),
        (lambda x, w: jnp.einsum("bthk,hkd->btd", x, w), (2, 5, 4, 32), (4, 32, 50)),
        (lambda x, w: x @ w, (3, 7, 96), (3, 96, 50)),
        (
            lambda x, w: lax.scan(lambda h, y: (jnp.tanh(h @ w / 9 + y),) * 2, x[0], x)[1],
            (4, 1, 80),
            (80, 80),
        ),
    ],
)
def test_every_kind_of_product_is_narrowed(function, shape, weight, options):
    x, w = normal(shape), normal(weight, seed=1)
    executable = compiled(lower(lambda x: function(x, w), x), targets=["host", "aarch64-bf16"], **options)
    assert words_in(executable)
    assert (
        1e-4
        < error(executable(x)[0], jax.jit(function)(x, w))
        < (0.12 if "int4" in options.values() else 0.015)
    )


def test_an_outlier_spoils_only_its_group_and_a_nan_shows():
    weight, x = normal((512, 64)), normal((3, 512))
    weight[0], x[0, 0], x[1], x[2, 300] = 0, 1e4, 0, np.nan
    (y,) = compiled(lower(lambda x: x @ weight, x), quantize="int8")(x)
    assert error(y[0], x[0, 128:] @ weight[128:]) < 0.015
    assert not y[1].any() and np.isnan(y[2]).all()


@pytest.mark.parametrize("quantize", LOSSES)
def test_a_tied_table_is_stored_once_in_bytes(quantize):
    table, tokens = normal((1000, 128)), np.array([[0, 999], [17, 5000]])
    source = lower(lambda i: (x := jnp.take(table, i, 0, mode="clip"), x @ jnp.asarray(table).T), tokens)
    executable, rows = compiled(source, quantize=quantize), table[tokens.clip(0, 999)]
    assert executable._program.artifact.constants.size < 1.1 * table.size
    assert max(map(error, executable(tokens), (rows, rows @ table.T))) < 0.015


@pytest.mark.parametrize("options", [{"quantize": "int8"}, {"quantize": "int4"}, {"precision": "bf16"}])
def test_external_weights_are_narrowed_when_they_are_loaded(options):
    x, w = normal((5, 200)), normal((200, 70), seed=1)
    external = compiled(lower(lambda x, w: x @ w, x, w), external_weights=["w"], **options)
    (wanted,) = compiled(lower(lambda x: x @ w, x), **options)(x)
    assert error(tk.load(external.to_bytes(), weights={"w": w})(x)[0], wanted) < 0.05 * error(x @ w, wanted)


def test_nothing_loses_precision_unless_asked(tmp_path):
    x, w = normal((5, 200)), normal((200, 70), seed=1)
    source = lower(lambda x: x @ w, x)
    tk.compile(source, cache=tmp_path, quantize="int4")
    assert_near(tk.compile(source, cache=tmp_path)(x)[0], widen(x) @ w)
    with pytest.raises(tk.CompileError, match="quantize must be 'int8', 'int4' or None, but is 8"):
        tk.compile(source, quantize=8)


@pytest.mark.parametrize(
    ("target", "options", "instruction"),
    [
        ("x86-64-v4-vnni", {"quantize": "int8"}, r"vpdpbusd.*zmm"),
        ("x86-64-v3-vnni", {"quantize": "int4"}, r"vpdpbusd.*ymm"),
        ("x86-64-v3", {"quantize": "int8"}, r"vpmaddubsw.*ymm"),
        ("x86-64-v4-bf16", {"precision": "bf16"}, r"vdpbf16ps.*zmm"),
        ("aarch64-dot", {"quantize": "int8"}, r"sdot\s+v"),
        ("aarch64-bf16", {"precision": "bf16"}, r"bfdot\s+v"),
    ],
)
def test_each_target_uses_its_instruction(target, options, instruction, tmp_path):
    x, w = normal((64, 256)), normal((256, 256))
    compiled(lower(lambda x: x @ w, x), targets=target, dump_dir=tmp_path, **options)
    assert any(re.search(instruction, path.read_text()) for path in tmp_path.rglob("*.s"))


def test_a_group_adds_only_the_targets_that_the_program_has_a_use_for():
    x, w = normal((64, 256)), normal((256, 256))

    def extended(**options):
        variants = compiled(lower(lambda x: x @ w, x), targets="cpu", **options)._program.artifact.variants
        return {each.target for each in variants if RANKED_TARGETS[each.target].base}

    assert extended() == set()
    assert extended(quantize="int8") == {"x86-64-v4-vnni", "x86-64-v3-vnni", "aarch64-dot"}
    assert extended(precision="bf16") == {"x86-64-v4-bf16", "aarch64-bf16"}


def test_the_runtime_ranks_the_targets_as_the_table_does():
    for architecture in ("x86_64", "aarch64"):
        counts = [len(x.features) for x in RANKED_TARGETS.values() if x.architecture == architecture]
        assert counts == sorted(set(counts), reverse=True)
    a = integers((8, 128), "i1")
    executable = compiled(lower(multiply, a, a.repeat(8, 0).T), targets="cpu")
    assert executable.target == next(x for x in HERE if "bf16" not in x)
