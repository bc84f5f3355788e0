"""The folder for checking a real GPU works where little but NumPy is installed, and can fail."""

import gzip
import json
import lzma
import os
import shutil
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import tensorkiln as tk
from scripts.gpu_check import decoder, sweep_data, values
from tensorkiln.base.dtypes import DType
from tensorkiln.base.signature import ArraySpec
from tensorkiln.runtime.files import read_artifact
from tensorkiln.runtime.sessions import Session
from tests.support.stand_in import StandIn

SCRIPT = Path(__file__).parents[2] / "scripts" / "gpu_check_bundle.py"
NARROW, QUANTIZED, TANH, BATCHED, SWEEP, MODULE, RANDOM = NAMES = [
    "matmul_bf16/nt_136x264x200",
    "quantized_int4/4x256x192",  # And "dequantized".
    "tanh/30011",
    "matmul_batched/1001x9x13x11",
    "sweep/elementwise/bool",
    "module/decoder",
    "random/0002",
]


def python(*arguments, **variables):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables, check=False)


def check(bundle, *arguments, tunes=False, **variables):
    arguments += () if tunes else ("--no-candidates",)
    done = python(bundle / "check.py", "--jobs=1", "--seconds=1e-6", *arguments, **variables)
    return done.returncode, done.stdout + done.stderr


def rows(folder):
    return {row["name"]: row for row in json.loads((folder / "results.json").read_text())["cases"]}


def file(bundle, name, base):
    return bundle / "cases" / name.replace("/", "-") / base


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle") / "gpu-check"
    done = python(SCRIPT, *NAMES, "--target", "gpu-sim", "--candidates=1", "--output", folder)
    assert done.returncode == 0, done.stderr
    status, text = check(folder, TANH, "--seconds=0")  # It builds the runtime.
    assert (status, "no GPU can run" in text) == (1, True), text
    return folder


@pytest.fixture
def bundle(built, tmp_path):
    return shutil.copytree(built, tmp_path / "copy")


def test_only_the_narrow_workloads_need_jax(bundle, tmp_path):
    for name in ("numpy", "numpy.libs", "ml_dtypes", "scipy", "scipy.libs"):
        (tmp_path / name).symlink_to(Path(ml_dtypes.__file__).parents[1] / name)
    options = "--device=gpu-sim", "--seconds=1e-6", "--jobs=2", f"--output={tmp_path}/out"
    done = python("-S", bundle / "check.py", *options, PYTHONPATH=str(tmp_path))
    assert "5 of 8 right on gpu-sim, 3 failed" in done.stdout, done.stdout + done.stderr
    found = rows(tmp_path / "out")
    assert "No module named 'jax'" in found[NARROW]["problems"][0]
    assert found[TANH]["seconds"] > 0 and "xla_seconds" not in found[TANH]


def test_it_times_a_copy_and_xla_through_a_driver(bundle, tmp_path):
    driver, program = StandIn("cuda", tmp_path, ["sm_90"]), file(bundle, NARROW, "program.kiln.gz")
    artifact = driver.adopt(read_artifact(gzip.decompress(program.read_bytes())))
    program.write_bytes(gzip.compress(tk.Executable(artifact).to_bytes()))
    (kernels,) = tmp_path.glob("kernels*.so")
    (tmp_path / "sitecustomize.py").write_text(  # Each worker has a driver of its own to set up.
        f"import ctypes as c\ndriver = c.CDLL({str(driver.path)!r})\n"
        "c.c_int.in_dll(driver, 'stand_in_devices').value = 1\n"
        "(c.c_char * 64).in_dll(driver, 'stand_in_architectures').value = b'sm_90'\n"
        f"(c.c_char * 4096).in_dll(driver, 'stand_in_kernels').value = {bytes(kernels)!r}\n"
    )
    variables = {"PYTHONPATH": str(tmp_path), "TENSORKILN_CUDA_DRIVER": str(driver.path)}
    for _ in ("afresh", "with nothing left to do"):
        status, text = check(bundle, NARROW, "--resume", **variables)
        assert status == 0, text
        assert "the speed of XLA on the CPU (geometric mean of 1)" in text
        assert "GB/s\n1 of 1 right on cuda:0" in text


def test_a_wrong_broken_or_endless_case_fails_it_and_the_rest_still_run(bundle):
    with np.load(file(bundle, TANH, "inputs.npz")) as arrays:
        (x,) = arrays.values()
    x[1000] += 1
    np.savez(file(bundle, TANH, "inputs.npz"), x)
    file(bundle, SWEEP, "program.kiln.gz").write_bytes(b"junk")
    file(bundle, BATCHED, "inputs.npz").unlink()
    os.mkfifo(file(bundle, BATCHED, "inputs.npz"))
    assert check(bundle, TANH, BATCHED, SWEEP, RANDOM, "--device=gpu-sim", "--timeout=5")[0] == 1
    assert [row["status"] for row in rows(bundle).values()] == ["wrong", "failed", "failed", "ok"]
    assert "no answer in 5 s" in rows(bundle)[BATCHED]["problems"][0]


@pytest.mark.parametrize(
    ("name", "right", "wrong", "problem"),
    [
        (SWEEP, '"stablehlo.xor"', '"stablehlo.or"', "xor: "),
        (NARROW, "return %0", "%1 = stablehlo.abs %0 : tensor<136x200xbf16>\nreturn %1", "of 27200 elements"),
        (RANDOM, '"stablehlo.maximum"', '"stablehlo.add"', "elements wrong"),
    ],
)
def test_each_judge_finds_a_miscompile(bundle, monkeypatch, name, right, wrong, problem):
    monkeypatch.setattr(values.cases, "BUNDLE", bundle)
    (case,) = (x for x in json.loads((bundle / "cases.json").read_text()) if x["name"] == name)
    assert values.check(case, "gpu-sim")["wrong"] == []
    text, load = values.cases.read(case, "program.mlir.gz").decode(), tk.load
    other = tk.compile(text.replace(right, wrong), "gpu-sim").to_bytes()
    monkeypatch.setattr(tk, "load", lambda x, device, **_: load(x if device == "cpu" else other, device))
    (found,) = values.check(case, "gpu-sim")["wrong"]
    assert problem in found


def test_the_module_is_wrong_if_its_sessions_are_not_reset(bundle, monkeypatch):
    monkeypatch.setattr(values.cases, "BUNDLE", bundle)
    (case,) = (x for x in json.loads((bundle / "cases.json").read_text()) if x["name"] == MODULE)
    assert values.check(case, "gpu-sim")["wrong"] == []
    reset = Session.reset
    monkeypatch.setattr(Session, "reset", lambda self: self._program.device == "cpu" and reset(self))
    found = values.check(case, "gpu-sim")["wrong"]
    assert sum("logits after a reset" in problem for problem in found) == 2 * len(decoder.PROMPTS)
    assert not any("prompt:" in problem and "later" not in problem for problem in found)


def test_weights_are_made_there_and_counted_as_packed(bundle):
    status, text = check(bundle, QUANTIZED, "--device=gpu-sim")
    assert (status, "2 of 2 right" in text) == (0, True), text
    assert file(bundle, QUANTIZED, "program.mlir.gz").stat().st_size < 4096
    assert rows(bundle)[QUANTIZED]["traffic"] < 256 * 192 * 0.7
    assert "xla_seconds" in rows(bundle)[f"de{QUANTIZED}"].keys() - rows(bundle)[QUANTIZED].keys()


def test_candidates_are_timed_beside_their_costs_and_resumed(bundle):
    options = NARROW, "--device=gpu-sim", "--no-xla", "--resume"
    assert check(bundle, *options)[0] == 0
    before = rows(bundle)[NARROW]
    status, text = check(bundle, *options, "--limit=0", tunes=True)
    assert (status, rows(bundle)[f"{NARROW}#1"]["status"]) == (0, "not run"), text
    status, text = check(bundle, *options, tunes=True)
    found = rows(bundle)
    default, other = found[f"{NARROW}#0"], found[f"{NARROW}#1"]
    assert (status, found[NARROW]) == (0, before), text
    assert other["stamp"] != default["stamp"] and other["cost"] >= other["default_cost"]
    assert f"the default takes {max(1, default['seconds'] / other['seconds']):.2f}x the best time" in text
    assert f"{other['cost']:>11.4g}{other['seconds'] * 1e6:>10.1f}  {other['choice']}" in text
    check(bundle, *options, tunes=True)
    assert rows(bundle) == found


def test_a_wrong_candidate_fails_it_and_those_for_another_gpu_are_left(bundle):
    listed, path = json.loads((bundle / "cases.json").read_text()), file(bundle, TANH, "candidates.xz")
    (case,), files = (x for x in listed if x["name"] == TANH), lzma.decompress(path.read_bytes())
    text = gzip.decompress(file(bundle, TANH, "program.mlir.gz").read_bytes()).decode()

    def check_with(number, other):
        path.write_bytes(lzma.compress(files + other.to_bytes()))
        case["candidates"][number]["span"] = [len(files), None]
        (bundle / "cases.json").write_text(json.dumps(listed))
        status, _ = check(bundle, TANH, "--device=gpu-sim", "--no-xla", tunes=True)
        return status, [row["status"] for row in rows(bundle).values()]

    wrong = tk.compile(text.replace("stablehlo.tanh", "stablehlo.sine"), "gpu-sim")
    assert check_with(1, wrong) == (1, ["ok", "ok", "wrong"])
    assert check_with(0, tk.compile(text)) == (0, ["ok", "not run", "not run"])


def test_the_sweeps_shift_by_amounts_whose_low_bits_look_small():
    specs = [ArraySpec(DType.U64, None)] * 2
    assert (5, 2**32 + 1) in zip(
        *(x.tolist() for x in sweep_data.make(["left", "right"], specs)), strict=True
    )


def test_an_update_adds_a_label_and_resuming_runs_only_that(bundle):
    options = "--device=gpu-sim", "--no-xla", "--resume"
    assert check(bundle, TANH, *options)[0] == 0
    before, reference = rows(bundle)[TANH], file(bundle, TANH, "expected.npz").stat().st_mtime
    done = python(SCRIPT, TANH, "--update", "--target=wide=gpu-sim-wave64", "--output", bundle)
    assert done.returncode == 0, done.stderr
    assert file(bundle, TANH, "expected.npz").stat().st_mtime == reference
    for library in Path(tk.__file__).parent.glob("runtime/*.so"):  # Quicker than building it again.
        shutil.copy(library, bundle / "tensorkiln" / "runtime")
    assert "2 of 2 right" in check(bundle, TANH, *options)[1]
    assert rows(bundle)[TANH] == before
    assert rows(bundle)[f"{TANH}@wide"]["targets"] == "gpu-sim-wave64"


def test_it_replaces_no_folder_but_a_bundle(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert "is in the way" in python(SCRIPT, TANH, "--output", tmp_path).stderr
    assert (tmp_path / "notes.txt").exists()
