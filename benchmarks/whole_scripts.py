"""Whole JAX scripts, unmodified on XLA and on tensorkiln: `python -m benchmarks.whole_scripts`.

After each unit of work, a script in `scripts/` prints one line, which ends in a result.
"""

import math
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import timeit
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import click

from benchmarks.report import duration, times

ROOT = Path(__file__).parent.parent
SCRIPTS = {path.stem: path for path in sorted(Path(__file__).with_name("scripts").glob("*.py"))}
XLA, OURS = "cpu", "tensorkiln"
# Loose, since Markov chains diverge and training amplifies rounding.
TOLERANCE = 0.02
TIMEOUT_SECONDS = 300
CALLS = 5000
# These would fill a cache that should be empty, or have Python compile its modules in every process.
UNSET = {"JAX_COMPILATION_CACHE_DIR", "TENSORKILN_REMOTE_CACHE", "PYTHONDONTWRITEBYTECODE"}
PROBES = ["New eager op", "Call of a jitted function on 8 floats", "Eager add of 8 floats"]

Pair = tuple[float, float]  # XLA's seconds and ours, in one round


class Failure(Exception):
    """A process failed, or its results are not XLA's."""


@dataclass(frozen=True)
class Run:
    """The result on each line that a process printed, and the seconds from its start to that line."""

    values: Sequence[float]
    seconds: Sequence[float]

    @property
    def steady(self) -> float:
        return statistics.median(end - start for start, end in pairwise(self.seconds))


def run(platform: str, cache: str, *arguments: str | Path) -> Run:
    environment = {name: value for name, value in os.environ.items() if name not in UNSET}
    environment |= {"JAX_PLATFORMS": platform, "TENSORKILN_CACHE_DIR": cache}
    with tempfile.TemporaryFile() as log:  # a pipe would fill up with progress bars
        start = time.perf_counter()
        with subprocess.Popen(
            [sys.executable, "-u", *arguments], cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=log
        ) as process:
            watchdog = threading.Timer(TIMEOUT_SECONDS, process.kill)
            watchdog.start()
            try:
                lines = [(line, time.perf_counter() - start) for line in process.stdout]
                process.wait()
            finally:
                watchdog.cancel()
        if time.perf_counter() - start >= TIMEOUT_SECONDS:
            raise Failure(f"timed out on {platform}")
        if process.returncode:
            log.seek(0)
            ending = log.read()[-2000:].decode(errors="replace")
            raise Failure(f"exit status {process.returncode} on {platform}\n{ending}")
    return Run([float(line.split()[-1]) for line, _ in lines], [seconds for _, seconds in lines])


def check(expected: Sequence[float], found: Sequence[float]) -> None:
    close = (math.isclose(a, b, rel_tol=TOLERANCE) for a, b in zip(expected, found, strict=True))
    if len(expected) != len(found) or not all(close):
        raise Failure(f"wrong: XLA printed {expected}, tensorkiln {found}")


def time_script(path: Path) -> list[Pair]:
    """Steady state, then the first result with an empty cache and with a warm one."""
    with tempfile.TemporaryDirectory() as cache:
        # XLA runs in the middle, next in time to both of the runs that it is compared with.
        cold, xla, warm = (run(platform, cache, path) for platform in (OURS, XLA, OURS))
    for ours in (cold, warm):
        check(xla.values, ours.values)
    steady = statistics.fmean([cold.steady, warm.steady])
    return [(xla.steady, steady), (xla.seconds[0], cold.seconds[0]), (xla.seconds[0], warm.seconds[0])]


def time_probes() -> list[Pair]:
    with tempfile.TemporaryDirectory() as cache:
        code = "from benchmarks.whole_scripts import probe; probe()"
        xla, ours = (run(platform, cache, "-c", code).values for platform in (XLA, OURS))
    check(xla[len(PROBES) :], ours[len(PROBES) :])
    return list(zip(xla, ours, strict=True))[: len(PROBES)]


def probe() -> None:
    """In a child process, prints the seconds for each of PROBES, and then a check of each op's result."""
    import jax
    import jax.numpy as jnp
    import numpy as np

    operations = [
        *(jnp.exp, jnp.log, jnp.sin, jnp.tanh, jnp.sqrt, jnp.ones_like, jnp.transpose, jnp.ravel, jnp.tril),
        *(jnp.sum, jnp.mean, jnp.std, jnp.argmax, jnp.cumsum, jnp.sort, jnp.diff, jnp.flip, jnp.linalg.norm),
        *(jax.nn.softmax, jax.nn.sigmoid, jax.nn.relu),
        lambda x: x + x,
        lambda x: x * 2,
        lambda x: x**3,
        lambda x: x > 1,
        lambda x: x[1:, :3],
        lambda x: x.astype(jnp.int32),
        lambda x: x.max(axis=0),
        lambda x: jnp.clip(x, 0.8, 1.2),
        lambda x: jnp.where(x, x, 0),
        lambda x: jnp.inner(x, x),
        lambda x: jnp.concatenate([x, x]),
        lambda x: jnp.pad(x, 1),
        lambda x: jnp.roll(x, 1, axis=0),
        lambda x: jnp.take(x, np.array([2, 0]), axis=0),
        lambda x: jax.random.normal(key, x.shape),
    ]
    key, rng = jax.random.key(0), np.random.default_rng(0)
    small = jax.device_put(np.arange(8, dtype=np.float32))
    (small + small).block_until_ready()  # the first compile also loads the compiler
    seconds, results = [], []
    for index, operation in enumerate(operations):
        x = jax.device_put(rng.uniform(0.5, 1.5, (10 + index, 60 - index)).astype(np.float32))
        start = time.perf_counter()
        results.append(operation(x).block_until_ready())
        seconds.append(time.perf_counter() - start)
    print(statistics.fmean(seconds))

    names = {"x": small, "jitted": jax.jit(lambda x: x * 2 + 1)}
    for statement in ("jitted(x).block_until_ready()", "(x + x).block_until_ready()"):
        results.append(eval(statement, names))
        print(min(timeit.repeat(statement, globals=names, number=CALLS)) / CALLS)
    for result in results:
        values = np.asarray(result, np.float64).ravel()
        print(np.abs(values) @ np.arange(1, values.size + 1))  # weighted, so that order counts


def ratio(pairs: Sequence[Pair]) -> float:
    return statistics.median(xla / ours for xla, ours in pairs)


def cells(pairs: Sequence[Pair]) -> list[str]:
    return [*(duration(statistics.median(side)) for side in zip(*pairs, strict=True)), times(ratio(pairs))]


def row(*texts: str) -> None:
    print(f"| {' | '.join(texts)} |", flush=True)


def header(*titles: str) -> None:
    row(*titles)
    print("|---|" + "--:|" * (len(titles) - 1))


def compare_scripts(names: Sequence[str], rounds: int, failures: dict[str, Failure]) -> None:
    header(
        *("Script", "Steady state, XLA", "tensorkiln", "Ratio"),
        *("First result, XLA", "Empty cache", "Ratio", "Warm cache", "Ratio"),
    )
    ratios = {}
    for name in names:
        try:
            steady, cold, warm = zip(*(time_script(SCRIPTS[name]) for _ in range(rounds)), strict=True)
        except Failure as failure:
            failures[name] = failure
            row(name, "failed", *[""] * 7)
        else:
            ratios[name] = [ratio(pairs) for pairs in (steady, cold, warm)]
            row(name, *cells(steady), *cells(cold), *cells(warm)[1:])
    if ratios:
        mean = f"Geometric mean of {len(ratios)}"
        for label, summarise in ((mean, statistics.geometric_mean), ("Worst", min)):
            steady, cold, warm = (times(summarise(column)) for column in zip(*ratios.values(), strict=True))
            row(f"**{label}**", "", "", steady, "", "", cold, "", warm)
    print()


def compare_probes(rounds: int, failures: dict[str, Failure]) -> None:
    try:
        figures = zip(*(time_probes() for _ in range(rounds)), strict=True)
    except Failure as failure:
        failures["eager"] = failure
        return
    header("Cost", "XLA", "tensorkiln", "Ratio")
    for label, pairs in zip(PROBES, figures, strict=True):
        row(label, *cells(pairs))


@click.command(context_settings={"show_default": True})
@click.argument("names", nargs=-1)
@click.option("--rounds", type=click.IntRange(min=1), default=3)
def main(names: Sequence[str], rounds: int) -> None:
    """Runs the scripts whose names contain any of NAMES. The name `eager` selects new ops and calls.

    Prints median times, and the median of the rounds' ratios: above 1x, tensorkiln is faster.
    Exits with 1 if a script fails or the back ends disagree.
    """
    known = [*SCRIPTS, "eager"]
    if unknown := [part for part in names if not any(part in name for name in known)]:
        raise click.UsageError(f"no name contains {unknown[0]!r}; choose from {', '.join(known)}")
    chosen = [name for name in known if not names or any(part in name for part in names)]
    failures: dict[str, Failure] = {}
    if scripts := [name for name in chosen if name in SCRIPTS]:
        compare_scripts(scripts, rounds, failures)
    if "eager" in chosen:
        compare_probes(rounds, failures)
    for name, failure in failures.items():
        print(f"{name}: {failure}", file=sys.stderr)
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
