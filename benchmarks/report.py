"""The table of results and its summary."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from benchmarks.floor import Floor
from benchmarks.measure import Cell

OURS = "tensorkiln"
FIGURES = {"run_seconds": "run time", "compile_seconds": "cold compile", "memory_bytes": "peak memory"}
# Resident memory is too coarse to compare below this.
LEAST_MEMORY = 1 << 20


@dataclass(frozen=True)
class Row:
    name: str
    kind: str
    cells: dict[str, Cell]
    floor: Floor

    def ratio(self, figure: str) -> float | None:
        """The best of the peers' figures over ours: above 1, tensorkiln is better."""
        least = LEAST_MEMORY if figure == "memory_bytes" else 0
        values = {name: getattr(cell, figure) for name, cell in self.cells.items() if cell.ok}
        known = {name: max(value, least) for name, value in values.items() if value is not None}
        ours = known.pop(OURS, None)
        return min(known.values()) / ours if ours and known else None

    def over_floor(self) -> float | None:
        ours = self.cells.get(OURS)
        return ours.run_seconds / self.floor.seconds if ours and ours.ok else None

    def to_json(self) -> dict[str, Any]:
        cells = {name: asdict(cell) for name, cell in self.cells.items()}
        for cell in cells.values():
            if cell["error"] == float("inf"):  # which JSON cannot say
                cell["error"] = None
        return {"name": self.name, "kind": self.kind, "floor": asdict(self.floor), "engines": cells}


def duration(seconds: float) -> str:
    for unit, size in (("s", 1), ("ms", 1e-3), ("us", 1e-6), ("ns", 1e-9)):
        if seconds >= size or unit == "ns":
            value = float(f"{seconds / size:.3g}")
            return f"{value:.{(value < 10) + (value < 100)}f} {unit}"


def times(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}x"


def problems(name: str, cells: dict[str, Cell], verbose: bool) -> Iterator[str]:
    for engine, cell in cells.items():
        if not cell.ok:
            yield f"{name}: {engine} {cell.status}: {cell.message[:300]}"
            if verbose and cell.log:
                yield cell.log.rstrip()


class Table:
    """Lines to print as the rows arrive."""

    def __init__(self, names: Sequence[str], engines: Sequence[str]) -> None:
        self._width, self._engines = max(map(len, [*names, "workload"])), engines

    def header(self) -> str:
        columns = [*self._engines, "vs best"]
        titles = f"{'':{self._width}} | {'run time':{11 * len(columns)}}|{'':23}| cold compile"
        return titles + "\n" + self._line("workload", columns, ["floor", "over floor"], columns)

    def row(self, row: Row) -> str:
        def figures(figure: str) -> list[str]:
            cells = [row.cells[engine] for engine in self._engines]
            own = [duration(getattr(cell, figure)) if cell.ok else cell.status for cell in cells]
            return [*own, times(row.ratio(figure))]

        floor = [duration(row.floor.seconds), times(row.over_floor())]
        return self._line(row.name, figures("run_seconds"), floor, figures("compile_seconds"))

    def summary(self, rows: Sequence[Row]) -> Iterator[str]:
        for figure, title in FIGURES.items():
            if ratios := {row.name: ratio for row in rows if (ratio := row.ratio(figure))}:
                mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.get)
                yield (
                    f"{title + ',':<13} against the best peer: geometric mean {times(mean)} over "
                    f"{len(ratios)} of {len(rows)}, worst {times(ratios[worst])} ({worst})"
                )

    def _line(self, name: str, *groups: Sequence[str]) -> str:
        return " | ".join(
            [name.ljust(self._width), *(" ".join(f"{x:>10}" for x in group) for group in groups)]
        )
