"""Compiles, checks and times one program on several engines, which take turns."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import truediv

import numpy as np

from benchmarks import accuracy
from benchmarks.case import Case
from benchmarks.engines import ENGINES
from benchmarks.worker import Failure, Worker

ROUND_SECONDS = 0.04


@dataclass
class Cell:
    """One engine on one workload."""

    status: str = "ok"  # or "wrong", or the kind of a Failure
    message: str = ""
    log: str = ""
    compile_seconds: float | None = None
    counts: dict[str, int] = field(default_factory=dict)
    error: float | None = None
    memory_bytes: int | None = None
    round_seconds: list[float] = field(default_factory=list)
    run_seconds: float | None = None

    @property
    def ok(self) -> bool:
        return self.status == "ok"


def measure(
    cases: Mapping[Worker, Case], expected: Sequence[np.ndarray], tolerance: float, rounds: int
) -> dict[str, Cell]:
    """A cell for each engine. One that fails or gives wrong results is not timed."""
    cells = {worker: Cell() for worker in cases}

    def healthy() -> list[tuple[Worker, Cell]]:
        return [(worker, cell) for worker, cell in cells.items() if cell.ok]

    for worker, cell in healthy():
        with _recording_failure(cell):
            worker.wait_until_ready()
    for worker, _ in healthy():
        cell = _compile_and_check(worker, cases[worker], expected, tolerance, fallback=False)
        if not cell.ok and cell.status != "timed out" and hasattr(ENGINES[worker.name], "compile_fallback"):
            cell = _compile_and_check(worker, cases[worker], expected, tolerance, fallback=True)
        cells[worker] = cell
    for index in range(rounds):
        for worker, cell in healthy()[:: -1 if index % 2 else 1]:
            with _recording_failure(cell):
                cell.round_seconds.append(worker.request("time", ROUND_SECONDS))
    timed = [cell for _, cell in healthy()]
    for cell, seconds in zip(timed, at_one_pace([cell.round_seconds for cell in timed]), strict=True):
        cell.run_seconds = seconds
    return {worker.name: cell for worker, cell in cells.items()}


def in_turns(workers: Sequence[Worker], turn: Callable[[Worker], float], rounds: int) -> list[float]:
    """Each worker's time, from rounds that go forwards and backwards."""
    times: dict[Worker, list[float]] = {worker: [] for worker in workers}
    for index in range(rounds):
        for worker in workers[:: -1 if index % 2 else 1]:
            times[worker].append(turn(worker))
    return at_one_pace(list(times.values()))


def at_one_pace(engines: Sequence[Sequence[float]]) -> list[float]:
    """Each engine's time, from its rounds, on a machine whose speed changes from round to round.

    Comparing the engines' best rounds would reward whichever was lucky. So each is compared with the mean of
    its own round, and its median share is scaled to the median round.
    """
    paces = [statistics.geometric_mean(round) for round in zip(*engines, strict=True)]
    return [statistics.median(map(truediv, rounds, paces)) * statistics.median(paces) for rounds in engines]


def _compile_and_check(
    worker: Worker, case: Case, expected: Sequence[np.ndarray], tolerance: float, fallback: bool
) -> Cell:
    cell = Cell()
    with _recording_failure(cell):
        cell.compile_seconds, cell.counts = worker.request("compile", case, fallback)
        results, cell.memory_bytes = worker.request("run")
        cell.error = accuracy.error(results, expected)
        if cell.error > tolerance:
            cell.status, cell.message = "wrong", f"error {cell.error:.1e}, tolerance {tolerance:.0e}"
    return cell


@contextmanager
def _recording_failure(cell: Cell) -> Iterator[None]:
    try:
        yield
    except Failure as failure:
        cell.status, cell.message, cell.log = failure.kind, str(failure), failure.log
