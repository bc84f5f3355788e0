"""`tensorkiln bench`."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import click

from tensorkiln.base.errors import ArgumentError
from tensorkiln.cli import options, text

if TYPE_CHECKING:
    from tensorkiln.cli.array_files import Array
    from tensorkiln.cli.calling import Callee

_SAMPLE_SECONDS = 1e-3  # Quick calls are timed in batches this long, so that the clock does not count.
_LEAST_SAMPLES = 3


@click.command("bench")
@options.to_call_a_model
@click.option(
    "--seconds", type=click.FloatRange(0), default=1.0, show_default=True, help="How long to keep timing."
)
@click.option("--profile", is_flag=True, help="Also time each kernel, with its GB/s and GFLOP/s.")
@click.option(
    "--trace", type=options.path, metavar="FILE", help="Write one call's kernels to this file, for Perfetto."
)
@click.option(
    "--against",
    type=options.path,
    metavar="FILE",
    help="Compare the results and the time with this .kiln file's.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with times in seconds.")
def command(
    model: str,
    inputs: tuple[str, ...],
    entry: str | None,
    weights: str | None,
    state: str | None,
    random: bool,
    seed: int,
    size: int,
    threads: int | None,
    device: str,
    seconds: float,
    profile: bool,
    trace: str | None,
    against: str | None,
    as_json: bool,
) -> None:
    """Time calls of a .kiln file.

    INPUTS are as for `run`. With none, the arguments are random. Each call continues from the state
    that the one before it left.
    """
    import json
    import statistics

    from tensorkiln.cli import calling, matching
    from tensorkiln.cli.interrupting import interruptibly
    from tensorkiln.cli.profile import describe, table, write_trace
    from tensorkiln.runtime.executable import Executable
    from tensorkiln.runtime.files import open_file
    from tensorkiln.runtime.profiling import Profiler

    def load(path: str) -> Callee:
        executable = Executable(open_file(path, threads), device=device, threads=threads)
        outline = executable._program.outline
        given = calling.read_weights(outline, weights if path == model or outline.weights else None)
        return calling.Callee(executable, entry, given, calling.read_state(outline, state))

    if trace is not None:
        options.check_output(trace, [model, *inputs, weights, state, against], "--trace")
    start = time.perf_counter()
    callee = load(model)
    loading, call, executable = time.perf_counter() - start, callee.entry, callee.executable
    arrays = matching.gather(call, inputs, seed if random or not inputs else None, size)
    profiler = Profiler(call, arrays) if profile or trace else None
    other = None if against is None else load(against)
    # Timing may change arguments in place.
    originals = [array.copy() for array in arrays] if other else []

    seconds_per_call = _timer(callee, arrays)
    first, (samples, calls) = interruptibly(lambda: (seconds_per_call(1), _sample(seconds_per_call, seconds)))
    times = {
        "load": loading,
        "first_call": first,
        "median": statistics.median(samples),
        "fastest": min(samples),
        "slowest": max(samples),
    }
    comparison: dict[str, Any] = {}
    if other and against:
        comparison = interruptibly(lambda: _compare(callee, other, against, originals, seconds))
    rows = []
    if profiler and profile:
        callee.restart()
        rows = profiler.rows(seconds)
    if profiler and trace:
        callee.restart()
        write_trace(trace, call.signature.name, profiler.events())
    if as_json:
        report: dict[str, Any] = {
            "entry": call.signature.name,
            "target": executable.target,
            "device": executable.device,
            "threads": executable.threads,
            "calls": calls,
        } | times
        report |= {"against": comparison} if comparison else {}
        click.echo(json.dumps(report | ({"kernels": describe(rows)} if profile else {})))
        return
    place = executable.device if executable.device != "cpu" else text.counted(executable.threads, "thread")
    click.echo(f"{executable.target}, {place}, {calls} calls")
    for name, value in times.items():
        click.echo(f"{name.replace('_', ' '):<11} {text.duration(value):>10}")
    if against:
        _show(comparison, against)
    if profile:
        click.echo("\n".join(["", *table(rows)]))


def _timer(callee: Callee, arrays: Sequence[object]) -> Callable[[int], float]:
    executable, call = callee.executable, callee.entry
    if executable.device != "cpu":  # So that the times are the GPU's, and not those of the copies.
        arrays = [executable.to_device(array) for array in arrays]

    def seconds_per_call(calls: int) -> float:
        start = time.perf_counter()
        for _ in itertools.repeat(None, calls):
            call(*arrays)
        executable._wait()
        return (time.perf_counter() - start) / calls

    return seconds_per_call


def _batch(seconds_per_call: Callable[[int], float]) -> int:
    batch = 1
    while seconds_per_call(batch) * batch < _SAMPLE_SECONDS:
        batch *= 2
    return batch


def _sample(seconds_per_call: Callable[[int], float], seconds: float) -> tuple[list[float], int]:
    """The mean time of a call in each batch, and the number of calls."""
    batch = _batch(seconds_per_call)
    samples: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(samples) < _LEAST_SAMPLES or time.perf_counter() < deadline:
        samples.append(seconds_per_call(batch))
    return samples, batch * len(samples)


def _compare(
    ours: Callee, other: Callee, path: str, arrays: Sequence[Array], seconds: float
) -> dict[str, Any]:
    """The errors of one call from the starting state, and then times from calls in turn."""
    import statistics

    ours.restart()
    try:
        found, expected = ours.run(arrays), other.run(arrays)
    except ArgumentError as error:
        raise ArgumentError(f"{path} does not take the same arguments: {error}") from None
    if [x.shape for x in found] != [x.shape for x in expected]:
        raise ArgumentError(f"{path} does not give results of the same shapes")
    names = [spec.name for spec in ours.result_specs]
    results = [{"name": name} | _errors(x, y) for name, x, y in itertools.zip_longest(names, found, expected)]

    timers = [_timer(callee, arrays) for callee in (ours, other)]
    batches = [_batch(timer) for timer in timers]
    turns: list[list[float]] = []
    deadline = time.perf_counter() + seconds
    while len(turns) < _LEAST_SAMPLES or time.perf_counter() < deadline:
        turns.append([timer(batch) for timer, batch in zip(timers, batches, strict=True)])
    return {
        "median": statistics.median(theirs for _, theirs in turns),
        "ratio": statistics.median(theirs / own for own, theirs in turns),
        "results": results,
    }


def _errors(found: Array, expected: Array) -> dict[str, Any]:
    """None stands for an error that is not finite, which JSON cannot say."""
    import numpy as np

    with np.errstate(all="ignore"):
        x, y = (each.astype(complex if each.dtype.kind == "c" else float) for each in (found, expected))
        gaps = np.where((x == y) | (np.isnan(x) & np.isnan(y)), 0, abs(x - y))
        largest = gaps.max(initial=0)
        relative = np.linalg.norm(gaps) / np.linalg.norm(y[np.isfinite(y)]) if largest else 0
    errors = {"relative_error": float(relative), "largest_difference": float(largest)}
    return {name: error if math.isfinite(error) else None for name, error in errors.items()}


def _show(comparison: dict[str, Any], path: str) -> None:
    median, ratio = text.duration(comparison["median"]), comparison["ratio"]
    click.echo(text.printable(f"{path} takes {median}, {ratio:.2f} times as long"))
    for position, result in enumerate(comparison["results"]):
        relative, largest = (
            "infinite" if result[key] is None else f"{result[key]:.1e}"
            for key in ("relative_error", "largest_difference")
        )
        title = text.printable(result["name"] or f"result {position}")
        click.echo(f"{title}: relative error {relative}, largest difference {largest}")
