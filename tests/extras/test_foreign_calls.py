"""Users' own `jax.ffi` handlers; and our declarations of XLA's two C interfaces, beside its real headers."""

import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import tensorkiln

SOURCE = Path(tensorkiln.__file__).parent / "runtime/core/jax"
PJRT_HEADERS = Path(sys.prefix, "pjrt/tensorflow/include")  # `make test-extras` puts them there.
RENAMED = {"Error_GetMessage": "Error_GetDetails", "ExecutionContext_Get": "InvokeContext_Get"}

CALLS = """
import ctypes, sys, jax, numpy as np, pytest, tensorkiln as tk
library, is_plugin = ctypes.CDLL(sys.argv[1]), "tensorkiln" in jax.devices()[0].client.platform_version
jit, x = jax.jit if is_plugin else tk.jit, np.arange(6, dtype="f").reshape(2, 3)
for name in ("Scale", "AddPlaces", "CountReplicas"):
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(library, name)))

def scale(x, how):
    attributes = {"factor": np.float32(2), "offsets": np.int32([10, 20]), "more": {"one": True}}
    return jax.ffi.ffi_call("Scale", x)(x, how=how, **attributes)

assert jit(lambda x: scale(x + 1, "up"))(x).tolist() == [[13, 25, 17], [29, 21, 33]]
with pytest.raises(Exception, match="Scale failed: it can only go up, not down"):
    jit(lambda x: scale(x, "down"))(x)

by_columns = {"input_layouts": [(1, 0)], "output_layouts": (1, 0), "input_output_aliases": {0: 0}}
found, same = jit(lambda x: (jax.ffi.ffi_call("AddPlaces", x, **by_columns)(x), x + 0))(x)
assert (found.tolist(), same.tolist()) == ([[0, 3, 6], [4, 7, 10]], x.tolist())
assert jit(jax.ffi.ffi_call("CountReplicas", jax.ShapeDtypeStruct((), "f")))() == 1

if is_plugin:
    stages = {"instantiate": library.StartCounting, "execute": library.Count}
    jax.ffi.register_ffi_target("Count", {name: jax.ffi.pycapsule(x) for name, x in stages.items()})
    call = jax.ffi.ffi_call("Count", jax.ShapeDtypeStruct((), "f"), has_side_effect=True)
    count = jit(lambda: call(start=np.float32(5)))
    assert [count(), count()] == [5, 6]
else:
    with pytest.raises(tk.CompileError, match="@Scale"):
        tk.jit(lambda x: scale(x, "up")).executable(x).to_bytes()
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path, source = (
        tmp_path_factory.mktemp("ffi") / "handlers.so",
        Path(__file__).with_name("foreign_handlers.cc"),
    )
    flags = ["-std=c++17", "-shared", "-fPIC", "-w", "-I", jax.ffi.include_dir()]
    subprocess.run(["g++", *flags, source, "-o", path], check=True)
    return path


@pytest.mark.parametrize("platforms", ["cpu", "tensorkiln"])
def test_handlers_get_attributes_layouts_aliases_threads_and_state(library, platforms):
    subprocess.run(
        [sys.executable, "-c", CALLS, library], env={**os.environ, "JAX_PLATFORMS": platforms}, check=True
    )


def assertions(ours, theirs, fields):
    """That each of the fields has the same place and size in both."""
    flat = re.sub(r"union \{.*?\};|\{.*?\}", "", fields, flags=re.DOTALL)
    flat = re.sub(r"\(\*(\w+)\)\(.*?\)", r"\1", flat)
    for name in re.findall(r"(\w+);", re.sub(r"\w+_HEADER;", "", flat)):
        same = f"offsetof({ours}, {name}) == offsetof({theirs}, {name})"
        same += f" && sizeof(({ours} *)0)->{name} == sizeof(({theirs} *)0)->{name}"
        yield f'_Static_assert({same}, "{ours}.{name}");'


def check(lines, folder):
    command = ["cc", "-fsyntax-only", "-w", "-I", folder, "-I", SOURCE, "-x", "c", "-"]
    subprocess.run(command, input="\n".join(lines), text=True, check=True)


def test_pjrt_is_declared_as_xla_declares_it():
    text = "".join(path.read_text() for path in sorted(SOURCE.glob("*.[ch]")))
    headers = ["pjrt_c_api.h", "pjrt_c_api_layouts_extension.h", "pjrt_c_api_ffi_extension.h"]
    lines = [*(f'#include "xla/pjrt/c/{x}"' for x in headers), '#include "pjrt.h"', "#include <sys/types.h>"]
    lines.append("typedef void Program, Context; typedef ssize_t Py_ssize_t;")
    for fields, name in re.findall(
        r"typedef struct \{(\s*PJRT_HEADER;(?:(?!typedef).)*?)\} pjrt_(\w+);", text, re.DOTALL
    ):
        lines += [f"typedef struct {{{fields}}} our_{name};"]
        lines += assertions(f"our_{name}", f"PJRT_{name}", fields)
    functions = re.findall(r"^PJRT\(([\w +]+), (\w+)(?:,(.*?;))?\) \{", text, re.DOTALL | re.MULTILINE)
    assert len(functions) == len(re.findall(r"^PJRT\(", text, re.MULTILINE)) > 80
    for slot, name, fields in functions:
        lines.append(
            f"typedef struct {{ PJRT_HEADER; {re.sub(r'pjrt_[A-Za-z_]+', 'void', fields)} }} our_{name};"
        )
        lines += assertions(f"our_{name}", f"PJRT_{name}_Args", fields)
        table, first, field = "PJRT_Api", "40", f"PJRT_{name}"
        if slot.startswith("LAYOUTS"):
            table, first = "PJRT_Layouts_Extension", "24 - 8 * LAYOUTS"
        if slot.startswith("FOREIGN"):
            table, first, field = "PJRT_FFI_Extension", "24 - 8 * FOREIGN", "user_data_add"
        lines.append(f'_Static_assert(offsetof({table}, {field}) == {first} + 8 * ({slot}), "{name}");')
    lines.append('_Static_assert(sizeof(PJRT_Api) == 40 + 8 * PJRT_SLOTS, "slots");')
    check(lines, PJRT_HEADERS)


def test_the_foreign_interface_is_declared_as_xla_declares_it():
    text = (SOURCE / "ffi.h").read_text() + (SOURCE / "ffi.c").read_text()
    lines = ['#include "xla/ffi/api/c_api.h"', '#include "ffi.c"']
    for fields, name in re.findall(r"typedef struct \{([^{}]*)\} ffi_([A-Z]\w+);", text):
        lines += assertions(f"ffi_{name}", f"XLA_FFI_{name}", fields)
    functions = re.findall(r"^FFI\((\w+),(.*?;)\) \{", text, re.DOTALL | re.MULTILINE)
    assert len(functions) == 18
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    order = re.search(r"\{(Error_Create,.*?)\}", text, re.DOTALL)[1].replace(",", " ").split()
    for name, fields in functions:
        theirs = f"XLA_FFI_{name if f'XLA_FFI_{name}_Args' in header else RENAMED.get(name, name)}"
        place = 48 + 8 * order.index(name)
        if f"{theirs}_Args" in header:
            lines += assertions(f"ffi_{name}_Args", f"{theirs}_Args", fields)
            lines.append(f'_Static_assert(offsetof(XLA_FFI_Api, {theirs}) == {place}, "{name}");')
        else:
            lines.append(f'_Static_assert(sizeof(XLA_FFI_Api) <= {place}, "{name} is of a later version");')
    lines.append('_Static_assert(sizeof(XLA_FFI_Api) <= sizeof API, "a handler may call past our table");')
    check(["#define _GNU_SOURCE", *lines], jax.ffi.include_dir())
