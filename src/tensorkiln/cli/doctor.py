"""`tensorkiln doctor`."""

from typing import TYPE_CHECKING

import click

from tensorkiln import __version__
from tensorkiln.cli import text

if TYPE_CHECKING:
    from tensorkiln.runtime.gpus import Gpu

# Each package, what needs it, and the extra that has it.
_PACKAGES = (
    ("numpy", "running", None),
    ("ml_dtypes", "bfloat16 and narrower types", None),
    ("safetensors", ".safetensors files", None),
    ("jaxlib", "compiling", None),
    ("llvmlite", "compiling", None),
    ("ziglang", "compiling", None),
    ("jax", "tensorkiln.jit", "jax"),
    ("obstore", "a remote cache", "remote"),
)

_PROBE = """
func.func @main(%x: tensor<3xf32>) -> tensor<3xf32> {
  %y = stablehlo.multiply %x, %x : tensor<3xf32>
  return %y : tensor<3xf32>
}
"""


@click.command("doctor")
@click.option(
    "--device",
    default="auto",
    help="Test only this: cpu, cuda, cuda:N, hip, hip:N or gpu-sim. [default: all]",
)
def command(device: str) -> None:
    """Describe this machine and installation, and test the CPU and each GPU with small programs."""
    import platform
    from importlib import metadata

    from tensorkiln.artifact.manifest import FORMAT_VERSION
    from tensorkiln.base.abi import ABI_VERSION
    from tensorkiln.runtime import _native, cpu
    from tensorkiln.runtime.programs import check_device
    from tensorkiln.toolchain.tools import nvidia_tools

    check_device(device)
    machine = cpu.this_machine()
    _row("tensorkiln", f"{__version__}, file format {FORMAT_VERSION}, runtime ABI {ABI_VERSION}")
    _row("python", f"{platform.python_version()} on {platform.system()} {machine.architecture}")
    _row("targets", f"{', '.join([*machine.extended_targets, *machine.targets]) or 'none'} can run here")
    _row("features", " ".join(sorted(machine.features)))
    _row("threads", str(cpu.thread_count()))
    _row("memory", text.size(_native.usable_memory()))
    _describe_gpus()
    can_compile = True
    for package, purpose, extra in _PACKAGES:
        try:
            _row(package, metadata.version(package))
        except metadata.PackageNotFoundError:
            _row(package, _missing(purpose, extra))
            can_compile &= purpose != "compiling"
    for tool, found in nvidia_tools().items():
        _row(tool, text.printable(found) if found else _missing("NVIDIA targets", "cuda"))
    _row("self-test", _self_test() if can_compile else "not run: this installation cannot compile")
    if failed := [gpu.label for gpu in _chosen_gpus(device) if not _test_gpu(gpu, can_compile)]:
        raise click.ClickException(f"the self-test failed on {', '.join(failed)}")


def _row(name: str, value: str) -> None:
    click.echo(f"{name:<12} {value}")


def _missing(purpose: str, extra: str | None) -> str:
    from tensorkiln.base.installing import install_command

    return text.printable(f"missing, and needed for {purpose}: {install_command(extra)}")


def _describe_gpus() -> None:
    from tensorkiln.runtime import gpus

    for platform in ("cuda", "hip"):
        driver = gpus.driver(platform)
        found = f"{driver.version} driver in {driver.library}"
        _row(platform, text.printable(f"no GPU: {driver.problem}" if driver.problem else found))
        for gpu in driver.gpus:
            _row(gpu.label, text.printable(f"{gpu.name}, {gpu.architecture}, {text.size(gpu.memory_bytes)}"))


def _chosen_gpus(device: str) -> "list[Gpu]":
    from tensorkiln.runtime import gpus

    if device in ("auto", "cpu"):
        return [gpu for platform in ("cuda", "hip") if device == "auto" for gpu in gpus.driver(platform).gpus]
    found = [x for x in gpus.driver(device.partition(":")[0]).gpus if device in (x.platform, x.label)]
    if not found:
        raise click.ClickException(f"there is no {device} to test")
    return found


def _test_gpu(gpu: "Gpu", can_compile: bool) -> bool:
    """False if something is wrong. That it cannot be tested is only said."""
    from tensorkiln.base.errors import CompileError

    if not can_compile:
        _row(gpu.label, "not tested: this installation cannot compile; `run --check` tests a compiled file")
        return True
    from tensorkiln.cli import families, gpu_self_test

    try:
        targets = gpu_self_test.choose_targets(gpu)
    except CompileError as error:
        _row(gpu.label, text.printable(f"not tested: {error}"))
        return True
    for target in targets:
        is_ptx = target.startswith("compute_")
        title = f"{target} (PTX, as no ptxas here knows this GPU)" if is_ptx else target
        problems = list(gpu_self_test.problems(gpu, target))
        for problem in problems:
            _row(gpu.label, text.printable(f"FAILED for {title}: {' '.join(problem.split())}"))
        if problems:
            return False
        _row(gpu.label, f"passed for {title}: {', '.join(families.FAMILIES)}")
    return True


def _self_test() -> str:
    import numpy as np

    import tensorkiln as tk

    executable = tk.load(tk.compile(_PROBE, cache=False, tune=False).to_bytes())
    (squares,) = executable(np.array([1, 2, 3], np.float32))
    if squares.tolist() != [1, 4, 9]:
        raise tk.Error(f"the self-test gave {squares} as the squares of 1, 2 and 3")
    return f"passed on {executable.target}"
