"""The least time in which this machine could do a workload's arithmetic and move its bytes."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from benchmarks.engines import THREADS


@dataclass(frozen=True)
class Floor:
    arithmetic_seconds: float
    memory_seconds: float

    @property
    def seconds(self) -> float:
        return max(self.arithmetic_seconds, self.memory_seconds)


class Machine:
    """Builds floor.c in the given folder, with $CC or cc, and runs it."""

    def __init__(self, folder: Path) -> None:
        self._probe = folder / "floor"
        flags = ["-O3", "-march=native", "-ffp-contract=fast", "-pthread"]
        source = Path(__file__).with_suffix(".c")
        subprocess.run([*os.environ.get("CC", "cc").split(), *flags, source, "-o", self._probe], check=True)
        self.peak = 0.0  # float32 operations per second: the best seen so far

    def floor(self, operations: int, traffic: int, double_precision: bool) -> Floor:
        self.peak = max(self.peak, self._measure())
        return Floor(
            operations / self.peak * (2 if double_precision else 1), traffic / self.bandwidth(traffic)
        )

    def bandwidth(self, size: int) -> float:
        """Bytes per second, over that many bytes."""
        return self._measure(size)

    def instruction_peak(self, kind: str) -> float:
        """Operations per second in "f32", "bf16" or "int8"; 0 if this CPU has no dot product for the type."""
        return self._measure() if kind == "f32" else self._measure(kind)

    def _measure(self, *arguments: int | str) -> float:
        return float(subprocess.check_output([self._probe, *map(str, (THREADS, *arguments))]))
