"""Naming targets and finding tools. None of this needs NVIDIA's tools."""

import jax.numpy as jnp
import pytest

import tensorkiln as tk
from tensorkiln.base.targets import GPU_TARGETS, resolve_targets
from tensorkiln.pipeline.selection import compiled_as
from tensorkiln.runtime.files import read_artifact
from tensorkiln.toolchain import nvidia
from tests.support.jax_programs import compiled, export

PROGRAM = """func.func @main(%x: tensor<64x64xf32>) -> tensor<64x64xf32> {
  %y = stablehlo.transpose %x, dims = [1, 0] : (tensor<64x64xf32>) -> tensor<64x64xf32>
  return %y : tensor<64x64xf32>
}"""


def names(targets):
    return [target.name for target in resolve_targets(targets, "x86-64-v3")]


def test_targets_have_one_spelling_and_one_order():
    listed = "gfx942:xnack-:sramecc+,sm_100,compute_90,sm_90a,sm_90,host,gfx942:sramecc+:xnack-"
    assert names(listed) == ["x86-64-v3", "sm_90", "sm_90a", "sm_100", "compute_90", "gfx942:sramecc+:xnack-"]


def test_groups():
    assert any(name.startswith("compute_") for name in names("cuda"))
    assert [name for name in names("cuda") if name.startswith("sm_90")] == ["sm_90", "sm_90a"]
    assert names("all") == names("rocm,cuda,cpu")


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        ("sm_91", "unknown target 'sm_91'; the targets are sm_70, "),
        ("compute_90a", "unknown target 'compute_90a'"),
        ("cuda,gfx9999", "the targets are gfx900, "),
        ("metal", "host, .*x86-64-v4, .*gpu-sim, cpu, cuda, rocm, all"),
        ("gfx1100:xnack+", "gfx1100 takes no settings"),
        ("sm_90:xnack+", "sm_90 takes no settings"),
        ("gfx90a:xnack", "out of sramecc\\+, sramecc-, xnack\\+, xnack-"),
        ("gfx90a:xnack+:xnack-", "each setting once"),
        ("gfx90a,gfx90a:xnack+", "overlap"),
        (" , ", "empty"),
    ],
)
def test_a_bad_target_is_refused_before_the_program_is_read(targets, message):
    with pytest.raises(tk.CompileError, match=message):
        compiled("not a program", targets=targets)


def test_launch_code_that_divides_compiles_for_an_aarch64_host():
    source = export(lambda x: jnp.argsort(x.ravel()), "a, b")
    variants = read_artifact(compiled(source, targets="aarch64,gfx942").to_bytes()).variants
    assert ("hip", "aarch64") in [(x.device.platform, x.architecture) for x in variants if x.device]


def test_nvidia_targets_share_their_kernels():
    shared = {compiled_as(target).name for target in GPU_TARGETS.values() if target.platform == "cuda"}
    assert shared == {"compute_70", "compute_80", "compute_90a"}


@pytest.fixture
def install_ptxas(tmp_path, monkeypatch):
    """Leaves no real one to be found, and makes stand-ins that only say what they support."""
    monkeypatch.setattr(nvidia, "_in_wheels", lambda *_: tmp_path.glob("wheel/bin/ptxas"))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", str(tmp_path / "path" / "bin"))

    def install(place, *architectures):
        path = tmp_path / place / "bin" / "ptxas"
        path.parent.mkdir(parents=True)
        path.write_text(f'#!/bin/sh\necho "release 12.9, V12.9.86 {list(architectures)}"\n')
        path.chmod(0o755)
        return str(path)

    return install


def test_the_first_ptxas_that_knows_the_architecture_is_taken(install_ptxas):
    wanted = ["sm_70", "sm_80", "sm_90", "sm_100"]
    paths = [
        install_ptxas(place, *wanted[: n + 1]) for n, place in enumerate(["option", "wheel", "home", "path"])
    ]
    assert [nvidia.choose_assembler(GPU_TARGETS[name], paths[0]).path for name in wanted] == paths


def test_a_missing_ptxas_is_refused_before_the_program_is_read(install_ptxas, tmp_path):
    with pytest.raises(tk.CompileError, match=r"sm_90 needs ptxas.*pip install.*\[cuda\].*compute_90"):
        compiled("not a program", targets="cpu,sm_90")
    install_ptxas("home", "sm_90")
    with pytest.raises(tk.CompileError, match=r"sm_90a needs ptxas.*home/bin/ptxas \(12.9.86\)"):
        compiled("not a program", targets="sm_90a")
    with pytest.raises(tk.CompileError, match="is not a ptxas that runs here"):
        compiled("not a program", targets="sm_90", ptxas=tmp_path)


def test_amd_targets_share_a_variant_for_each_wavefront_size():
    data = compiled(PROGRAM, targets="aarch64,x86-64-v2,gfx90a,gfx942,gfx1100").to_bytes()
    assert data == compiled(PROGRAM, targets="gfx1100,gfx942,gfx90a,x86-64-v2,aarch64").to_bytes()
    found = {
        (x.device.holds, x.device.warp_size, x.architecture) for x in read_artifact(data).variants if x.device
    }
    families = [(("gfx90a", "gfx942"), 64), (("gfx1100",), 32)]
    assert found == {(*family, architecture) for family in families for architecture in ("x86_64", "aarch64")}


def test_a_half_that_every_thread_shares_compiles_for_amd():
    source = """func.func @main(%x: tensor<2xf16>) -> tensor<2xf16> {
      %y = stablehlo.multiply %x, %x : tensor<2xf16>
      return %y : tensor<2xf16>
    }"""
    assert compiled(source, targets=["gfx942"]).report.compiled == 1


def test_a_second_gpu_target_compiles_only_its_own_kernels(tmp_path):
    first = tk.compile(PROGRAM, targets="gfx942", cache=tmp_path)
    second = tk.compile(PROGRAM, targets="gfx942,gfx1100", cache=tmp_path)
    assert [(x.report.compiled, x.report.cache_hits) for x in (first, second)] == [(1, 0), (1, 1)]
    assert second.to_bytes() == compiled(PROGRAM, targets="gfx942,gfx1100").to_bytes()


def test_every_level_is_dumped(tmp_path):
    compiled(PROGRAM, targets="gfx942", dump_dir=tmp_path)
    texts = {
        path.suffix if path.stem != "host" else "host": path.read_text()
        for path in (tmp_path / "gfx942").iterdir()
    }
    assert "barrier" in texts[".loops"]
    assert "amdgpu_kernel" in texts[".ll"]
    assert "global_load_dwordx4" in texts[".s"]
    assert "@tk_main" in texts["host"]
