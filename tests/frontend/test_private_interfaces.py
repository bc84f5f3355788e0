"""Each library's private parts are used in one file, and still do what it expects."""

import re
from pathlib import Path

import jax
import numpy as np

import tensorkiln as tk
from tensorkiln.base.targets import CPU_TARGETS
from tensorkiln.frontend.reading import jax_internals, jaxlib_internals
from tensorkiln.toolchain.llvm import compile_object
from tests.support.jax_programs import export


def test_no_other_file_reaches_into_them():
    private = re.compile(r"jax\._src|jaxlib\._|_mlir_libs|\._lowering\b|\._impl\b|_base_array|ffi\.lib")
    users = {x.stem for x in Path(tk.__file__).parent.rglob("*.py") if private.search(x.read_text())}
    assert users == {"jax_internals", "jaxlib_internals", "llvmlite_internals"}


def test_jax():
    facts = jax_internals.lowering_facts(jax.jit(lambda idle, x: x + 1).lower(1.0, 2.0))
    assert (list(facts.constants), set(facts.kept), tuple(facts.names)) == ([], {1}, ("idle", "x"))
    assert [jax_internals.key_shape(x) for x in (jax.random.key(0).dtype, np.dtype("u4"))] == [(2,), None]

    def call(x):
        return jax.ffi.ffi_call("only_ours", x)(x)

    jax_internals.allow_export("only_ours")
    assert "only_ours" in export(call, "n").mlir_module()


def test_jaxlib():
    assert jaxlib_internals.hlo_to_stablehlo("HloModule m\nENTRY e { ROOT x = f32[] parameter(0) }")


def test_llvmlite():
    assert compile_object("define void @f() { ret void }", CPU_TARGETS["aarch64"]).startswith(b"\x7fELF")
