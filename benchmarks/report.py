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
    cells: dict[str, Cell]
    floor: Floor

    def ratio(self, figure: str, peers: Sequence[str]) -> float | None:
        """The figure of the fastest-running of these peers over ours: above 1, tensorkiln is better."""
        ours = self.cells.get(OURS)
        healthy = [self.cells[peer] for peer in peers if peer in self.cells and self.cells[peer].ok]
        if not (ours and ours.ok and healthy):
            return None
        pair = [getattr(cell, figure) for cell in (min(healthy, key=lambda cell: cell.run_seconds), ours)]
        if None in pair:
            return None
        if figure == "memory_bytes":
            pair = [max(value, LEAST_MEMORY) for value in pair]
        return pair[0] / pair[1]

    def to_json(self) -> dict[str, Any]:
        cells = {name: asdict(cell) for name, cell in self.cells.items()}
        for cell in cells.values():
            if cell["error"] == float("inf"):  # which JSON cannot say
                cell["error"] = None
        return {"name": self.name, "floor": asdict(self.floor), "engines": cells}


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
        peers = [engine for engine in engines if engine != OURS] if OURS in engines else []
        self._rivals = {"xla": ["xla"]} if "xla" in peers else {}
        if peers and peers != ["xla"]:
            self._rivals["best"] = peers

    def header(self) -> str:
        columns = [*self._engines, *(f"vs {rival}" for rival in self._rivals)]
        titles = f"{'':{self._width}} | {'run time':{11 * len(columns)}}|{'':23}| cold compile"
        return titles + "\n" + self._line("workload", columns, ["floor", "over floor"], columns)

    def row(self, row: Row) -> str:
        def figures(figure: str) -> list[str]:
            cells = [row.cells[engine] for engine in self._engines]
            own = [duration(getattr(cell, figure)) if cell.ok else cell.status for cell in cells]
            return own + [times(row.ratio(figure, peers)) for peers in self._rivals.values()]

        ours = row.cells.get(OURS)
        over = ours.run_seconds / row.floor.seconds if ours and ours.ok else None
        floor = [duration(row.floor.seconds), times(over)]
        return self._line(row.name, figures("run_seconds"), floor, figures("compile_seconds"))

    def summary(self, rows: Sequence[Row]) -> Iterator[str]:
        for rival, peers in self._rivals.items():
            if not any(row.ratio("run_seconds", peers) for row in rows):
                continue
            yield f"Against {'XLA' if rival == 'xla' else 'the faster peer'} (above 1x is better):"
            for figure, title in FIGURES.items():
                ratios = {row.name: ratio for row in rows if (ratio := row.ratio(figure, peers))}
                if not ratios:
                    continue
                mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.get)
                yield (
                    f"  {title:<13} geometric mean {times(mean)} over {len(ratios)} of {len(rows)}, "
                    f"worst {times(ratios[worst])} ({worst})"
                )

    def _line(self, name: str, *groups: Sequence[str]) -> str:
        return " | ".join(
            [name.ljust(self._width), *(" ".join(f"{x:>10}" for x in group) for group in groups)]
        )
