"""What a compile did."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Miss:
    """A kernel that was not in the cache."""

    kernel: str
    target: str
    reason: str

    def __str__(self) -> str:
        return f"{self.kernel} for {self.target}: {self.reason}"


@dataclass(frozen=True)
class Winner:
    """A candidate that tuning found to be faster than the default."""

    kernel: str
    decision: str
    default: str
    choice: str
    before: float  # The seconds of a launch, with the kernel's earlier winners.
    after: float

    def __str__(self) -> str:
        change = f"{self.choice}, not {self.default}"
        return f"{self.kernel}, {self.decision}: {change} ({self.before / self.after:.2f}x)"


@dataclass(frozen=True)
class Report:
    kernels: int  # Distinct kernels.
    compiled: int  # This and the next count each kernel once for each target.
    cache_hits: int
    seconds: float
    misses: tuple[Miss, ...] = ()  # Only if they were asked for.
    winners: tuple[Winner, ...] = ()  # Of tuning, in this compile or an earlier one.
