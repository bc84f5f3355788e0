"""Linking in memory, and with lld."""

import ctypes
import tempfile

import pytest

import tensorkiln as tk
from tensorkiln.base.targets import CPU_TARGETS
from tensorkiln.runtime.cpu import host_target
from tensorkiln.toolchain.linker import link_library
from tensorkiln.toolchain.llvm import compile_object
from tensorkiln.toolchain.relocating import NotPlainError, relocate

CALLER = """
declare hidden double @helper(i64)
define double @first(i64 %i) nounwind {
  %x = call double @helper(i64 %i)
  %y = fmul double %x, 1.25
  ret double %y
}
define i32 @second() nounwind { ret i32 7 }
"""
HELPER = """
@table = private constant [3 x double] [double 2.0, double 4.0, double 8.0], align 64
define hidden double @look_up(i64 %i) nounwind {
  %at = getelementptr double, ptr @table, i64 %i
  %x = load double, ptr %at
  ret double %x
}
"""


def objects(*texts):
    return [compile_object(text, CPU_TARGETS[host_target()]) for text in texts]


@pytest.mark.parametrize("link", [relocate, link_library])
def test_the_system_loads_the_library(link, tmp_path):
    (tmp_path / "a.so").write_bytes(link(objects(CALLER, HELPER), {"helper": "look_up"}))
    library = ctypes.CDLL(tmp_path / "a.so")
    library.first.restype = ctypes.c_double
    assert ([library.first(ctypes.c_int64(i)) for i in range(3)], library.second()) == ([2.5, 5, 10], 7)
    assert not hasattr(library, "look_up")


@pytest.mark.parametrize(
    "texts", [[CALLER], [HELPER, HELPER], [HELPER.replace("private constant", "hidden global")]]
)
def test_missing_or_repeated_symbols_and_variables_are_left_to_lld(texts):
    with pytest.raises(NotPlainError):
        relocate(objects(*texts), {})


def test_a_compile_for_cpus_starts_no_process(monkeypatch):
    program = """func.func @main(%x: tensor<99xf32>) -> tensor<99xf32> {
      %y = stablehlo.sine %x : tensor<99xf32>
      return %y : tensor<99xf32>
    }"""
    monkeypatch.setattr("subprocess.Popen", lambda *_, **__: pytest.fail("it started one"))
    assert tk.compile(program, targets="cpu", cache=False).report.compiled == 4


def test_nothing_is_left_after_a_failed_link(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(tk.CompileError, match="linking failed"):
        link_library([b"\x7fELF, but no more"])
    assert not list(tmp_path.iterdir())
