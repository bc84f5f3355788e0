"""How a compile's time and memory grow with the program: `python -m benchmarks.scaling`."""

import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import click
import ml_dtypes
import numpy as np

import tensorkiln as tk
from benchmarks.resident import reset_peak, resident
from benchmarks.scaling_programs import PROGRAMS

OBJECTS, FILES = ("Lowered", "Exported", "export-bytes"), ("export-file", "bytecode-file", "text-file")
_DTYPES = {"f32": np.float32, "bf16": ml_dtypes.bfloat16}
_WIDTH = 2004  # Of each square layer. Packing has to pad it.
_SAMPLE_SECONDS = 0.05
_ONE_PROCESS = {"TENSORKILN_COMPILE_JOBS": "1"}

_source: object = None  # In the process that compiles.


def _children(process: Path) -> Iterator[Path]:
    for other in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            parent = (other / "stat").read_bytes().rpartition(b")")[2].split()[1].decode()
            # A child that has not yet started its own program shares its parent's memory.
            if parent == process.name and len({(x / "cmdline").read_bytes() for x in (process, other)}) > 1:
                yield other


def _peak_memory(pid: int, is_done: Callable[[], bool]) -> int:
    """The most that the process held, alone or together with its children."""
    process, peak = Path(f"/proc/{pid}"), 0
    while True:
        was_done = is_done()
        with suppress(OSError):
            together = sum(resident("VmRSS", each) for each in (process, *_children(process)))
            peak = max(peak, together, resident("VmHWM", process))
        if was_done:
            return peak
        time.sleep(_SAMPLE_SECONDS)


def _processor_seconds(*whose: int) -> float:
    return sum(usage.ru_utime + usage.ru_stime for usage in map(resource.getrusage, whose))


def _fresh_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _prepare(make: Callable[..., object], *arguments: object) -> None:
    global _source
    os.environ.update(_ONE_PROCESS)
    tk.compile(PROGRAMS["chain"](4), cache=False)  # Loads the compiler.
    _source = make(*arguments)


def _forget_peak() -> tuple[int, int]:
    return os.getpid(), reset_peak()


def _compile(target: str, cache: Path | None, output: Path) -> float:
    started = _processor_seconds(resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    tk.compile(_source, target, cache=cache or False).save(output)
    return _processor_seconds(resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN) - started


def _measure_call(
    pool: ProcessPoolExecutor, target: str, cache: Path | None, output: Path
) -> tuple[float, int]:
    """The CPU time of compiling and saving, and how far they raise resident memory."""
    pid, resident = pool.submit(_forget_peak).result()
    seconds = pool.submit(_compile, target, cache, output)
    peak = _peak_memory(pid, seconds.done)
    return seconds.result(), peak - resident


def _measure_command(target: str, cache: Path | None, output: Path, source: Path) -> tuple[float, int]:
    """The CPU time and the memory of the whole command."""
    command = [sys.executable, "-m", "tensorkiln", "compile", source, "-o", output, "--target", target]
    command += ["--cache-dir", cache] if cache else ["--no-cache"]
    started = _processor_seconds(resource.RUSAGE_CHILDREN)
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | _ONE_PROCESS) as process:
        peak = _peak_memory(process.pid, lambda: process.poll() is not None)
    if process.returncode:
        raise click.ClickException(f"the compile ended with status {process.returncode}")
    return _processor_seconds(resource.RUSAGE_CHILDREN) - started, peak


def _network(kind: str, nbytes: float, dtype: str) -> object:
    """Square layers with that many bytes of weights in all."""
    import jax

    element = np.dtype(_DTYPES[dtype])
    first = np.random.default_rng(0).standard_normal((_WIDTH, _WIDTH), np.float32) / _WIDTH**0.5
    layers = [np.roll(first, n).astype(element) for n in range(round(nbytes / first.size / element.itemsize))]

    @jax.jit
    def network(x):
        for weights in layers:
            x = jax.numpy.tanh(x @ weights)
        return x

    argument = jax.ShapeDtypeStruct((8, _WIDTH), element)
    if not kind.lower().startswith("export"):
        return network.lower(argument)
    exported = jax.export.export(network)(argument)
    return exported if kind == "Exported" else exported.serialize()


def _write_network(kind: str, nbytes: float, dtype: str, path: Path) -> None:
    made = _network(kind, nbytes, dtype)
    with open(path, "wb") as file:
        if kind == "bytecode-file":
            made.compiler_ir().operation.write_bytecode(file)
        else:
            file.write(made.as_text().encode() if kind == "text-file" else made)


@click.group()
@click.option("--target", default="host", show_default=True)
@click.pass_context
def main(context: click.Context, target: str) -> None:
    """Each program has a fresh process, with no workers, and its file is saved. It needs Linux and glibc."""
    context.obj = target, Path(context.with_resource(tempfile.TemporaryDirectory()))


@main.command()
@click.argument("names", nargs=-1, type=click.Choice(list(PROGRAMS)))
@click.option("--counts", nargs=2, default=(2000, 20000), show_default=True)
@click.pass_obj
def ops(settings: tuple[str, Path], names: tuple[str, ...], counts: tuple[int, int]) -> None:
    """Each shape of program at two numbers of ops, with an empty cache."""
    target, folder = settings
    print(f"{'':12}" + "".join(f"{f'{count:,} ops':>20}" for count in counts) + f"{'growth':>18}")
    for name in names or PROGRAMS:
        figures = []
        for count in counts:
            with _fresh_process() as pool:
                pool.submit(_prepare, PROGRAMS[name], count).result()
                figures.append(_measure_call(pool, target, folder / f"{name}{count}", folder / "model.kiln"))
        small, large = figures
        cells = "".join(f"{seconds:10.2f} s{peak / 1e6:5.0f} MB" for seconds, peak in (small, large))
        print(f"{name:12}{cells}{large[0] / small[0]:9.1f}x{large[1] / max(small[1], 1e6):7.1f}x", flush=True)


@main.command()
@click.argument("kinds", nargs=-1, type=click.Choice(OBJECTS + FILES))
@click.option("--gigabytes", default=1.0, show_default=True)
@click.option("--dtype", type=click.Choice(list(_DTYPES)), default="f32", show_default=True)
@click.pass_obj
def weights(settings: tuple[str, Path], kinds: tuple[str, ...], gigabytes: float, dtype: str) -> None:
    """A network with its weights compiled in: objects by `tk.compile`, and files by the command."""
    target, folder = settings
    source, output = folder / "source", folder / "model.kiln"
    for kind in kinds or OBJECTS + FILES:
        recipe, caches = (kind, gigabytes * 1e9, dtype), {"off": None, "on": folder / kind}
        with _fresh_process() as pool:
            if kind in OBJECTS:
                pool.submit(_prepare, _network, *recipe).result()
                figures = [_measure_call(pool, target, cache, output) for cache in caches.values()]
            else:
                pool.submit(_write_network, *recipe, source).result()
                pool.shutdown()
                figures = [_measure_command(target, cache, output, source) for cache in caches.values()]
        for state, (seconds, peak) in zip(caches, figures, strict=True):
            cells = f"{seconds:7.2f} s{peak / 1e6:7.0f} MB{peak / output.stat().st_size:6.2f}x the weights"
            print(f"{kind:14} cache {state:3}{cells}", flush=True)


if __name__ == "__main__":
    main()
