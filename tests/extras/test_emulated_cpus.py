"""Runs the variants for other processors under qemu-user."""

import json
import sys
from functools import cache, partial
from pathlib import Path

import jax
import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.export.library import write_runtime
from tests.schedule.test_word_products import integers, multiply
from tests.support.c_library import output_of
from tests.support.jax_programs import assert_near, lower, normal
from tests.support.native import CORE
from tests.support.small_models import MODELS, assert_close, model

HERE = Path(__file__).parent
PROCESSORS = {"aarch64": "cortex-a53", "aarch64-dot": "neoverse-n1", "aarch64-bf16": "max"}


@cache
def compiled(name):
    return tk.compile(model(name)[0], "cpu", cache=False).to_bytes()


def build_for_aarch64(folder, *sources):
    program = folder / "program"
    flags = ["-target", "aarch64-linux-gnu", "-O2", "-s", f"-I{CORE}", "-o", program]
    output_of(sys.executable, "-m", "ziglang", "cc", *flags, *sources)
    return program


def emulated(target, *command):
    return output_of("qemu-aarch64", "-cpu", PROCESSORS[target], "-L", "/usr/aarch64-linux-gnu", *command)


@pytest.fixture(scope="module")
def run_on_aarch64(tmp_path_factory):
    folder = tmp_path_factory.mktemp("aarch64")
    write_runtime(folder / "libtensorkiln.a", folder / "tensorkiln_runtime.h", "aarch64")
    runner = build_for_aarch64(folder, HERE / "runner.c", folder / "libtensorkiln.a")

    def run(data, arguments, like, target="aarch64"):
        (folder / "model.kiln").write_bytes(data)
        paths = [folder / str(number) for number in range(len(arguments) + len(like))]
        contents = [x.tobytes() for x in arguments] + [b"\xff" * x.nbytes for x in like]
        words = []
        for path, content, x in zip(paths, contents, [*arguments, *like], strict=True):
            path.write_bytes(content)
            words += [path, x.ndim, *x.shape]
        assert emulated(target, runner, folder / "model.kiln", *words) == target
        return [
            np.fromfile(path, x.dtype).reshape(x.shape)
            for path, x in zip(paths[-len(like) :], like, strict=True)
        ]

    return run


@pytest.mark.parametrize("name", MODELS)
def test_the_aarch64_variant_runs(run_on_aarch64, name):
    _, arguments, expected = model(name)
    assert_close(run_on_aarch64(compiled(name), arguments, expected), expected)


@pytest.mark.parametrize("ftz", [False, True])
def test_aarch64_keeps_or_flushes_subnormals(run_on_aarch64, ftz):
    source = """func.func @main(%x: tensor<5xf32>) -> tensor<5xf32> {
      %y = stablehlo.multiply %x, %x : tensor<5xf32>
      return %y : tensor<5xf32>
    }"""
    x = np.full(5, 2.0**-70, np.float32)
    (y,) = run_on_aarch64(tk.compile(source, "aarch64", cache=False, ftz=ftz).to_bytes(), [x], [x])
    assert y.tolist() == [0 if ftz else 2.0**-140] * 5


@pytest.mark.parametrize("target", PROCESSORS)
@pytest.mark.parametrize(("left", "right"), [("i1", "i1"), ("u1", "u1")])
def test_aarch64_multiplies_bytes_exactly(run_on_aarch64, target, left, right):
    a, b = integers((13, 301), left), integers((301, 71), right)
    wanted = a.astype("i4") @ b
    data = tk.compile(lower(multiply, a, b), list(PROCESSORS), cache=False).to_bytes()
    np.testing.assert_array_equal(run_on_aarch64(data, [a, b], [wanted], target)[0], wanted)


@pytest.mark.parametrize("target", PROCESSORS)
@pytest.mark.parametrize("options", [{"quantize": "int8"}, {"quantize": "int4"}, {"precision": "bf16"}])
def test_narrow_products_on_aarch64_match_those_here(run_on_aarch64, target, options):
    x, weight = normal((7, 200)), normal((200, 70), seed=1)
    executable = tk.compile(lower(lambda x: x @ weight, x), ["host", *PROCESSORS], cache=False, **options)
    wanted = executable(x)
    assert_near(run_on_aarch64(executable.to_bytes(), [x], wanted, target)[0], wanted[0])


def test_attention_streams_on_aarch64(run_on_aarch64):
    arguments = [normal((1, 211, 2, 24), seed=seed) for seed in range(3)]
    attend = partial(jax.nn.dot_product_attention, is_causal=True)
    wanted = np.asarray(attend(*arguments))
    data = tk.compile(lower(attend, *arguments), "aarch64", cache=False).to_bytes()
    assert_near(run_on_aarch64(data, arguments, [wanted])[0], wanted)


def test_the_simulator_runs_on_aarch64(tmp_path):
    program = build_for_aarch64(tmp_path, HERE / "simulate.c", CORE / "gpu/simulator.c", CORE / "gpu/fiber.c")
    numbers = np.arange(64)
    shared = numbers.reshape(2, 32).sum(1).repeat(32) + 1.75 * numbers
    assert float(emulated("aarch64", program)) == 3 * (shared[::-1] * numbers + numbers / 4).sum()


# Without XSAVE, Haswell has AVX2 by CPUID while the operating system does not save its registers.
@pytest.mark.parametrize(
    ("processor", "target"),
    [("Nehalem", "x86-64-v2"), ("Haswell", "x86-64-v3"), ("Haswell,-xsave", "x86-64-v2")],
)
def test_an_older_x86_chooses_its_variant_and_runs_it(tmp_path, monkeypatch, processor, target):
    # It would make NumPy use the real processor's instructions on the emulated one.
    monkeypatch.delenv("OPENBLAS_CORETYPE", raising=False)
    for name in MODELS:
        (tmp_path / f"{name}.kiln").write_bytes(compiled(name))
        np.savez(tmp_path / f"{name}.in.npz", *model(name)[1])
    script = """if True:
        import json, sys, numpy as np, tensorkiln as tk
        targets = []
        for stem in sys.argv[1:]:
            exe = tk.load(stem + ".kiln")
            np.savez(stem + ".out.npz", *exe(*np.load(stem + ".in.npz").values()))
            targets.append(exe.target)
        print(json.dumps(targets))
    """
    emulator = ["qemu-x86_64", "-cpu", processor, sys.executable]
    chosen = json.loads(output_of(*emulator, "-c", script, *(tmp_path / name for name in MODELS)))
    assert chosen == [target] * len(MODELS)
    for name in MODELS:
        with np.load(tmp_path / f"{name}.out.npz") as results:
            assert_close(list(results.values()), model(name)[2])
