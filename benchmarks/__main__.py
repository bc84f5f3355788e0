"""The command `python -m benchmarks`."""

import json
import platform
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import click
import numpy as np

from benchmarks import report
from benchmarks.engines import NEWEST_XLA, THREADS
from benchmarks.floor import Machine
from benchmarks.measure import measure
from benchmarks.worker import Failure, Worker, installed

PACKAGES = {"tensorkiln": "tensorkiln", "xla": "jaxlib", NEWEST_XLA: "jaxlib", "iree": "iree-base-compiler"}


def parse_engines(_context: click.Context, _parameter: click.Parameter, text: str) -> list[str]:
    names = list(dict.fromkeys("tensorkiln" if name == "tk" else name for name in text.split(",")))
    if unknown := [name for name in names if name not in PACKAGES]:
        raise click.BadParameter(f"no engine is called {unknown[0]!r}; choose from {', '.join(PACKAGES)}")
    return installed(names)


@click.command(context_settings={"show_default": True})
@click.argument("patterns", nargs=-1)
@click.option(
    "--engines", default=",".join(PACKAGES), callback=parse_engines, help="tk is short for tensorkiln."
)
@click.option("--suite", type=click.Choice(["core", "all"]), help="[default: core, or all with patterns]")
@click.option("--rounds", type=click.IntRange(min=1), default=11, help="Turns that each engine gets.")
@click.option("--timeout", type=click.FloatRange(min=0), default=120, help="Seconds for a compile or a turn.")
@click.option(
    "--json", "json_path", type=click.Path(dir_okay=False, path_type=Path), help="Save every figure."
)
@click.option(
    "--write",
    type=click.Path(file_okay=False, path_type=Path),
    help="Only write each workload's StableHLO, inputs and expected results under this folder.",
)
@click.option("--fresh", is_flag=True, help="Restart the engines for each workload, to measure peak memory.")
@click.option("--list", "list_only", is_flag=True, help="Only print the names.")
@click.option("--verbose", "-v", is_flag=True, help="Show what a failing engine printed.")
def main(patterns, engines, suite, rounds, timeout, json_path, write, fresh, list_only, verbose) -> None:
    """Runs the workloads whose names contain any of the shell-style PATTERNS through each engine.

    Exits with 1 if tensorkiln fails or is wrong on any.
    """
    with ExitStack() as stack:
        # The engines start while this process imports JAX.
        workers = [] if write or list_only else [stack.enter_context(Worker(x, timeout)) for x in engines]
        from benchmarks import workloads

        names = workloads.select(patterns, suite or ("all" if patterns else "core"))
        if not names:
            raise click.UsageError("no workload matches; `--suite all --list` prints the names")
        if list_only:
            print("\n".join(names))
        elif write:
            write_workloads(names, write)
        else:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            rows = run_workloads(names, workers, rounds, fresh, scratch, json_path)
            for row in rows:
                for line in report.problems(row.name, row.cells, verbose):
                    print(line)
            sys.exit(report.OURS in engines and not all(row.cells[report.OURS].ok for row in rows))


def write_workloads(names: Sequence[str], root: Path) -> None:
    from benchmarks import lowering, workloads

    for name in names:
        program = workloads.ALL[name](np.random.default_rng(0))
        lowering.lower(program, root / name)
        np.savez(root / name / "expected.npz", *lowering.evaluate_in_float64(program))
        print(root / name)


def run_workloads(
    names: Sequence[str],
    workers: Sequence[Worker],
    rounds: int,
    fresh: bool,
    scratch: Path,
    json_path: Path | None,
) -> list[report.Row]:
    from benchmarks import lowering, workloads

    machine, rows, versions = Machine(scratch), [], {}
    for worker in workers:
        with suppress(Failure):  # Its cells will say why.
            versions[worker.name] = worker.request("version", PACKAGES[worker.name])
    table = report.Table(names, [worker.name for worker in workers])
    print(table.header())
    for name in names:
        program = workloads.ALL[name](np.random.default_rng(0))
        case, work = lowering.lower(program, scratch)
        expected = lowering.evaluate_in_float64(program)
        cells = measure(dict.fromkeys(workers, case), expected, program.tolerance, rounds)
        if fresh:
            for worker in workers:
                worker.close()
        floor = machine.floor(work.operations, work.traffic, work.double_precision)
        rows.append(report.Row(name, workloads.KINDS[name], cells, floor))
        print(table.row(rows[-1]), flush=True)
        if json_path:  # after each row, so that an interrupted run keeps what it measured
            save(json_path, rows, machine, versions)
    print(f"\n{THREADS} threads, {machine.peak / 1e9:.0f} GFLOP/s peak in float32")
    for line in table.summary(rows):
        print(line)
    return rows


def save(path: Path, rows: Sequence[report.Row], machine: Machine, versions: dict[str, str]) -> None:
    document = {
        "machine": {"platform": platform.platform(), "threads": THREADS, "peak_flops": machine.peak},
        "versions": versions,
        "workloads": [row.to_json() for row in rows],
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document, indent=1) + "\n")


if __name__ == "__main__":
    main()
