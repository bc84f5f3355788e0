"""The command `python -m benchmarks.many_cores`: speed-ups on 16 and 64 cores, modelled on one."""

import ctypes
import os
import statistics
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from ctypes import c_double, c_int64, c_void_p
from dataclasses import dataclass
from pathlib import Path

import click
import jax
import numpy as np

import tensorkiln
from benchmarks import lowering, workloads
from benchmarks.engines import Tensorkiln
from benchmarks.workloads.program import Program
from tensorkiln.artifact.model import Artifact

CORES = (16, 64)
# What a launch is taken to cost for each doubling of its threads: 2 microseconds on 16, and 3 on 64.
DOUBLING_NANOSECONDS = 500
LEAST_NANOSECONDS = 1e6
COPY, END, LAUNCH, TASK = -1, -2, -3, -4  # As in many_cores.c.


@dataclass
class Kernel:
    """All of one kernel's runs in a call, in nanoseconds."""

    serial: float = 0
    parallel: float = 0  # Until the last thread of each launch finishes.
    work: float = 0  # In tasks.
    launches: int = 0
    tasks: int = 0

    @property
    def time(self) -> float:
        return self.serial + self.parallel


class Model:
    """Builds many_cores.c in the given folder, with $CC or cc, around the runtime's own side of a call."""

    def __init__(self, folder: Path) -> None:
        core = Path(tensorkiln.__file__).parent / "runtime" / "core"
        sources = [Path(__file__).with_suffix(".c"), *(x for x in core.glob("*.c") if x.name != "pool.c")]
        flags = ["-O2", "-shared", "-fPIC", "-pthread", "-iquote", core, "-o", folder / "model.so"]
        subprocess.run([*os.environ.get("CC", "cc").split(), *flags, *sources, "-lm", "-ldl"], check=True)
        self._library = ctypes.CDLL(str(folder / "model.so"))
        self._trace, self._deal = self._library.trace, self._library.deal
        self._trace.argtypes = [c_void_p, c_void_p, c_void_p, c_int64, c_void_p, c_int64]
        self._deal.argtypes = [c_void_p, c_int64, c_int64, c_double]
        self._trace.restype, self._deal.restype = c_int64, c_double
        self._spans = np.full((1 << 22, 2), 0, np.int64)
        self._clock_cost = np.median(self.spans((self._library.idle, None, None), 2)[:, 1])

    def spans(self, call: tuple[object, ...], threads: int) -> np.ndarray:
        """One call's spans of time, each with what ended it. On one thread, the whole call is one span."""
        count = self._trace(*call, threads, self._spans.ctypes.data, len(self._spans))
        if not 0 < count <= len(self._spans):
            raise click.ClickException("the call failed, or has too many tasks")
        return self._spans[:count].copy()

    def kernels(self, rounds: Sequence[np.ndarray], threads: int) -> dict[int, Kernel]:
        """Takes the median of each span, and deals out each launch's tasks."""
        endings = rounds[0][:, 0]
        times = np.maximum(np.median([spans[:, 1] for spans in rounds], axis=0) - self._clock_cost, 0)
        serial = np.flatnonzero(endings != TASK)
        kernels: dict[int, Kernel] = defaultdict(Kernel)
        following, kernel = len(times), kernels[END]
        for position in serial[::-1]:  # A kernel's number comes after its launches.
            if endings[position] == LAUNCH:
                tasks = times[position + 1 : following]
                kernel.parallel += self._deal(tasks.ctypes.data, len(tasks), threads, DOUBLING_NANOSECONDS)
                kernel.work += tasks.sum()
                kernel.launches += 1
                kernel.tasks += len(tasks)
            else:
                kernel = kernels[endings[position]]
            kernel.serial += times[position]
            following = position
        return kernels


class Call:
    """A workload's machine code and memory. Carried arrays are updated in place, where the plan allows."""

    def __init__(self, program: Program, library: Path) -> None:
        executable = tensorkiln.compile(lowering.trace(program)[0])
        artifact: Artifact = executable._program.artifact
        (variant,), place = artifact.variants, Tensorkiln().place
        arguments = [place(array) for array in jax.tree.leaves(program.arguments)]
        results = [place(np.zeros(spec.shape, spec.dtype.numpy)) for spec in executable.signature.results]
        for argument, result in program.carried.items():
            if argument in variant.entries[0].overwritable[result]:
                results[result] = arguments[argument]
        constants = place(np.zeros(artifact.constants.size, np.uint8))
        for offset, piece in artifact.constants.pieces:
            constants[offset : offset + piece.nbytes] = np.frombuffer(piece, np.uint8)
        library.write_bytes(variant.code)
        self._memory = *arguments, *results, constants
        buffers = (c_void_p * len(self._memory))(*(array.ctypes.data for array in self._memory))
        self.arguments = ctypes.CDLL(str(library)).tk_main, buffers, constants.ctypes.data
        self.names = {COPY: "copies", END: "the rest"} | dict(
            enumerate(x.name for x in variant.entries[0].work)
        )


def print_kernels(kernels: dict[int, Kernel], names: dict[int, str]) -> None:
    total = sum(kernel.time for kernel in kernels.values())
    print(f"    {'share':>5} {'µs':>8} {'serial µs':>9} {'tasks µs':>9} {'launches':>8} {'tasks each':>10}")
    for number, kernel in sorted(kernels.items(), key=lambda pair: -pair[1].time):
        if kernel.time >= total / 100:
            print(
                f"    {kernel.time / total:5.0%} {kernel.time / 1e3:8.1f} {kernel.serial / 1e3:9.1f} "
                f"{kernel.work / 1e3:9.1f} {kernel.launches:8} {kernel.tasks / max(kernel.launches, 1):10.0f}"
                f"  {names[number]}"
            )


@click.command(context_settings={"show_default": True})
@click.argument("patterns", nargs=-1)
@click.option("--kernels", "lists_kernels", is_flag=True, help="List each kernel's part on 64 cores.")
@click.option("--short", is_flag=True, help="Also show calls under a millisecond, which the means leave out.")
@click.option("--rounds", type=click.IntRange(min=1), default=7, help="Calls at each thread count.")
def main(patterns, lists_kernels, short, rounds) -> None:
    """Models the workloads whose names contain any of the shell-style PATTERNS, or all of them."""
    names = workloads.select(patterns, "all")
    if not names:
        raise click.UsageError(
            "no workload matches; `python -m benchmarks --suite all --list` prints the names"
        )
    print(
        "Modelled, not measured: each task is timed alone, with no limit on memory bandwidth,\n"
        f"and a launch costs {DOUBLING_NANOSECONDS} ns for each doubling of its threads.\n\n"
        f"{'':36}{'1 thread':>11}" + "".join(f"{cores:5} cores" for cores in CORES)
    )
    counted = []
    with tempfile.TemporaryDirectory() as folder:
        model = Model(Path(folder))
        for number, name in enumerate(names):
            call = Call(workloads.ALL[name](np.random.default_rng(0)), Path(folder, f"{number}.so"))
            traces = {threads: [] for threads in (1, *CORES)}
            for _ in range(1 + rounds):  # The first round only warms up.
                for threads, spans in traces.items():
                    spans.append(model.spans(call.arguments, threads))
            alone = statistics.median(spans[0, 1] for spans in traces[1][1:])
            if alone < LEAST_NANOSECONDS and not short:
                continue
            kernels = [model.kernels(traces[cores][1:], cores) for cores in CORES]
            gains = [alone / sum(kernel.time for kernel in each.values()) for each in kernels]
            print(f"{name:36}{alone / 1e6:8.2f} ms" + "".join(f"{x:10.1f}x" for x in gains), flush=True)
            if lists_kernels:
                print_kernels(kernels[-1], call.names)
            if alone >= LEAST_NANOSECONDS:
                counted.append(gains)
    means = "".join(f"{statistics.geometric_mean(x):10.1f}x" for x in zip(*counted, strict=True))
    print(f"\n{f'Geometric mean of {len(counted)}, modelled':47}{means}")


if __name__ == "__main__":
    main()
