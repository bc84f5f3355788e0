"""The cost model's choices beside tuned ones: `python -m benchmarks.tuning`."""

import statistics
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import click
import numpy as np

import tensorkiln as tk
from benchmarks import accuracy, lowering, workloads
from benchmarks.measure import ROUND_SECONDS, in_turns
from benchmarks.report import duration, times
from benchmarks.worker import Failure, Worker


def compare(name: str, seconds: float, rounds: int, cache: Path, folder: Path) -> float:
    """Prints the workload's times and winners. Returns the default's time over the tuned one's."""
    program = workloads.ALL[name](np.random.default_rng(0))
    (case, _), expected = lowering.lower(program, folder), lowering.evaluate_in_float64(program)
    default = tk.compile(case.program, cache=cache, tune=False)
    tuned = tk.compile(case.program, cache=cache, tune_seconds=seconds)
    with ExitStack() as stack:
        workers = [stack.enter_context(Worker("tensorkiln-file", warm_up=False)) for _ in range(2)]
        for worker, label, executable in zip(workers, ("default", "tuned"), (default, tuned), strict=True):
            executable.save(file := folder / f"{label}.kiln")
            worker.request("compile", replace(case, program=file))
            if (error := accuracy.error(worker.request("run")[0], expected)) > program.tolerance:
                raise Failure("is wrong", f"{label}, error {error:.1e}", "")
        before, after = in_turns(workers, lambda worker: worker.request("time", ROUND_SECONDS), rounds)
    ratio = before / after if tuned.report.winners else 1  # The same code differs only by noise.
    print(
        f"{name:36}{duration(before):>10}{duration(after):>10}{times(ratio):>8}{tuned.report.seconds:>8.1f} s"
    )
    for winner in tuned.report.winners:
        print(f"    {duration(winner.before):>8}  {winner}")
    sys.stdout.flush()
    return ratio


@click.command(context_settings={"show_default": True})
@click.argument("patterns", nargs=-1)
@click.option("--suite", type=click.Choice(["core", "all"]), help="[default: core, or all with patterns]")
@click.option("--seconds", type=click.FloatRange(min=0), default=60, help="The budget for each workload.")
@click.option("--rounds", type=click.IntRange(min=1), default=11)
@click.option(
    "--cache-dir",
    type=click.Path(file_okay=False, path_type=Path),
    help="Keep the winners here, and go on from those that it has.  [default: start afresh]",
)
def main(patterns: tuple[str, ...], suite: str | None, seconds: float, rounds: int, cache_dir: Path | None):
    """Tunes the workloads whose names contain any of the PATTERNS, and times each whole, before and after."""
    names = workloads.select(patterns, suite or ("all" if patterns else "core"))
    if not names:
        raise click.UsageError("no workload matches; `python -m benchmarks --suite all --list` prints them")
    print(f"{'workload':36}{'default':>10}{'tuned':>10}{'ratio':>8}{'tuning':>10}")
    ratios, problems = {}, []
    with tempfile.TemporaryDirectory() as scratch:
        for name in names:
            try:
                ratios[name] = compare(
                    name, seconds, rounds, cache_dir or Path(scratch, "cache"), Path(scratch)
                )
            except Failure as failure:
                problems.append(f"{name} {failure.kind}: {failure}\n{failure.log}")
    if ratios:
        mean, most = statistics.geometric_mean(ratios.values()), max(ratios, key=ratios.get)
        print(f"geometric mean {times(mean)} over {len(ratios)}, most {times(ratios[most])} ({most})")
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
