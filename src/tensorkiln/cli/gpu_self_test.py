"""Runs every family of kernels on a GPU, and compares it with the CPU."""

from collections.abc import Iterator
from functools import cache

import numpy as np

import tensorkiln as tk
from tensorkiln.base.signature import ArraySpec
from tensorkiln.base.targets import GPU_TARGETS
from tensorkiln.cli.array_files import Array
from tensorkiln.cli.families import FAMILIES
from tensorkiln.cli.interrupting import interruptibly
from tensorkiln.pipeline.selection import select_targets
from tensorkiln.runtime import _native
from tensorkiln.runtime.comparing import compare
from tensorkiln.runtime.cpu import host_target
from tensorkiln.runtime.gpus import Gpu

_TOLERANCE = 1e-5  # For the math functions. The inputs make every other sum exact.
_LOOSER = {"bf16 attention": 2**-5}  # Its shares may be rounded at another point.


def choose_targets(gpu: Gpu) -> list[str]:
    """The best that fits and that the installed tools can make. A CompileError says why there is none."""
    ours = [name for name, target in GPU_TARGETS.items() if target.platform == gpu.platform]
    problem = tk.CompileError(f"this version has no target for {gpu.architecture}")
    merits = {x: merit for x in ours if (merit := _native.gpu_merit(x, gpu.architecture)) is not None}
    for name in sorted(merits, key=merits.__getitem__, reverse=True):
        try:
            select_targets(name, host_target())
        except tk.CompileError as error:
            problem = error
        else:  # `sm_90a` may use instructions that `sm_90` does not, and files hold either.
            return [name[:-1], name] if gpu.platform == "cuda" and name.endswith("a") else [name]
    raise problem


def problems(gpu: Gpu, target: str) -> Iterator[str]:
    """What is wrong, by family."""
    for family in FAMILIES:
        try:
            data = _compiled(family, target)
            on_cpu, random = tk.load(data, "cpu"), np.random.default_rng(0)
            inputs = [_draw(spec, random) for spec in on_cpu.signature.arguments]
            found = _run(tk.load(data, gpu.label), inputs)
        except tk.Error as error:
            yield f"{family}: {error}"
            if not isinstance(error, tk.CompileError):  # A fault spoils the GPU for the whole process.
                yield "the families after that one were not run"
                return
        else:
            tolerance = _LOOSER.get(family, _TOLERANCE)
            if problem := compare(found, _run(on_cpu, inputs), tolerance).problem:
                yield f"{family}: {problem}"


@cache
def _compiled(family: str, target: str) -> bytes:
    return tk.compile(FAMILIES[family], ["host", target], cache=False, tune=False).to_bytes()


def _run(executable: tk.Executable, inputs: list[Array]) -> Array:
    return np.asarray(interruptibly(lambda: executable(*inputs))[0])


def _draw(spec: ArraySpec, random: np.random.Generator) -> Array:
    shape = [size or 1 for size in spec.shape or ()]
    values = random.integers(-16, 16, shape) / 4 if spec.dtype.is_float else random.integers(-9, 1010, shape)
    return values.astype(spec.dtype.numpy)
