"""Every container that a program may come in."""

import subprocess
import sys
from dataclasses import replace

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import scipy.special

import tensorkiln as tk
from tensorkiln.frontend.reading.source import read_source
from tensorkiln.ir import graph as g
from tests.support.jax_programs import assert_near, compiled, export, graph_of, lower, normal, run

TEXT = """// Déjà vu
func.func @main(%x: tensor<3xf32>) -> tensor<3xf32> {
  %y = stablehlo.negate %x : tensor<3xf32>
  return %y : tensor<3xf32>
}
"""
X = np.array([1, 2, 3], np.float32)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_text_is_read_however_it_was_saved(tmp_path, encoding, newline):
    path = tmp_path / "modèle {1}.txt"
    path.write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert read_source(path).data == read_source(str(path)).data == TEXT.encode()
    assert read_source(path).digest() == read_source(TEXT).digest()


def test_names_survive_an_older_encoding_escapes_and_a_second_mark():
    named = TEXT.replace("%x: tensor<3xf32>", '%x: tensor<3xf32> loc("é")')
    for data in (
        named.encode("cp1252"),
        named.replace('"é"', r'"\C3\A9"'),
        f"\ufeff{named}".encode("utf-16"),
    ):
        assert graph_of(data).signature.arguments[0].name == "é"


def test_reading_a_source_loads_no_jaxlib_and_importing_loads_no_jax():
    script = f"""
import sys
from tensorkiln.frontend.reading.source import read_source
source = read_source({TEXT!r})
assert "jaxlib" not in sys.modules
from tensorkiln.frontend.importer import import_graph
import_graph(source, None)
assert "jax" not in sys.modules
assert "ml_dtypes" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_jax_finds_its_dialects_whole_after_our_import():
    script = "import tensorkiln.frontend.importer, jax; jax.jit(jax.lax.lgamma).lower(1.0)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_older_function_keyword_is_accepted():
    assert graph_of(TEXT.replace("func.func", "func")).signature == graph_of(TEXT).signature


def test_the_entry_is_main_or_the_only_public_function_or_named():
    assert graph_of(TEXT.replace("main", "f")).signature.name == "f"
    both = TEXT.replace("main", "f") + TEXT.replace("main", "g")
    assert graph_of(both, "g").signature.name == "g"
    with pytest.raises(tk.CompileError, match=r"no function 'main'.*'f', 'g'"):
        graph_of(both)


@pytest.mark.parametrize("form", ["lowered", "exported", "serialized"])
def test_unused_arguments_keep_their_places(form):
    def function(unused, x, key, y):
        return x - y

    arguments = [np.zeros((2, 2), np.int8), X, jax.random.key(0), X * X]
    exported = jax.export.export(jax.jit(function))(*arguments)
    source = {
        "lowered": lower(function, *arguments),
        "exported": exported,
        "serialized": exported.serialize(),
    }[form]
    assert list(map(str, graph_of(source).signature.arguments)) == [
        "int8[2,2]",
        "float32[3]",
        "uint32[2]",
        "float32[3]",
    ]
    arguments[2] = np.zeros(2, np.uint32)
    assert_near(compiled(source)(*arguments)[0], X - X * X)


def test_the_digest_covers_what_lies_outside_the_module():
    first, second = (read_source(export(lambda unused, x: x, shape, "3")) for shape in ("1", "2"))
    assert replace(first, data=b"").digest() != replace(second, data=b"").digest()


def test_arguments_carry_their_names():
    graph = graph_of(lower(lambda weights, x: weights["w"] * x, {"w": X}, X))
    assert [spec.name for spec in graph.signature.arguments] == ["weights['w']", "x"]


def test_a_portable_artifact_runs():
    assert_near(compiled(export(jnp.exp, "3").mlir_module_serialized)(X)[0], np.exp(X))


def test_optimised_hlo_text_runs():
    x = normal([8, 8])
    text = jax.jit(lambda x: jnp.cumsum(x.T) + 1).lower(x).compile().as_text()
    assert_near(compiled(text)(x)[0], np.cumsum(x.T) + 1)


def test_hlo_text_runs():
    text = lower(lambda x: (jnp.cumsum(x), jax.lax.top_k(x, 2)[0], jax.lax.erf(x)), X).as_text("hlo")
    assert text.startswith("HloModule")
    sums, largest, errors = compiled(text)(X)
    assert (sums.tolist(), largest.tolist()) == ([1, 3, 6], [3, 2])
    assert_near(errors, scipy.special.erf(X))


@pytest.mark.parametrize("form", ["exported", "text"])
def test_a_multi_platform_export_takes_a_platform_that_compiles(form):
    def function(x):
        elsewhere = jax.ffi.ffi_call("only_on_a_gpu", jax.ShapeDtypeStruct(x.shape, x.dtype))
        return jax.lax.platform_dependent(x, cuda=elsewhere, cpu=jnp.negative)

    allowed = [jax.export.DisabledSafetyCheck.custom_call("only_on_a_gpu")]
    exported = export(function, "3", platforms=("cuda", "cpu"), disabled_checks=allowed)
    assert_near(compiled(exported if form == "exported" else exported.mlir_module())(X)[0], -X)


@pytest.mark.parametrize("count", [1, 5, 300])
@pytest.mark.parametrize(
    "dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, ml_dtypes.int4, np.complex64, bool]
)
def test_constants_keep_their_bits(dtype, count):
    numbers = normal([count], np.complex64) * 2
    array = (
        numbers
        if dtype is np.complex64
        else numbers.real > 0
        if dtype is bool
        else numbers.real.astype(dtype)
    )
    if "float" in array.dtype.name:
        array[-1] = -np.inf
    (got,) = run(lambda: jnp.asarray(array))
    assert (got.dtype, got.tolist()) == (array.dtype, array.tolist())


def test_constants_may_be_resources():
    text = """func.func @main() -> tensor<2xf32> {
      %c = stablehlo.constant dense_resource<weights> : tensor<2xf32>
      return %c : tensor<2xf32>
    }"""
    resources = '\n{-# dialect_resources: {builtin: {weights: "0x040000000000803F00000040"}} #-}'
    assert compiled(text + resources)()[0].tolist() == [1, 2]
    with pytest.raises(tk.CompileError, match="left out"):
        graph_of(text)


def test_a_splat_is_not_materialised_and_a_weight_is_held_once():
    weights = normal([4000])
    helper = jax.jit(lambda x: x * weights)
    graph = graph_of(lower(lambda x: (helper(helper(x)), jnp.ones((1 << 20, 1 << 20))), weights))
    assert sum(isinstance(node.op, g.Constant) for node in graph.body.walk()) == 1


def test_tuples_are_flattened_and_tokens_dropped():
    text = """func.func @main(%t: !stablehlo.token, %p: tuple<tensor<3xf32>, tuple<tensor<i32>>>)
        -> (!stablehlo.token, tuple<tuple<tensor<i32>>, tensor<3xf32>>) {
      %a = stablehlo.get_tuple_element %p[0] : (tuple<tensor<3xf32>, tuple<tensor<i32>>>) -> tensor<3xf32>
      %b = stablehlo.get_tuple_element %p[1]
        : (tuple<tensor<3xf32>, tuple<tensor<i32>>>) -> tuple<tensor<i32>>
      %r = stablehlo.tuple %b, %a : tuple<tuple<tensor<i32>>, tensor<3xf32>>
      return %t, %r : !stablehlo.token, tuple<tuple<tensor<i32>>, tensor<3xf32>>
    }"""
    assert [x.tolist() for x in compiled(text)(X, np.array(7, np.int32))] == [7, [1, 2, 3]]
