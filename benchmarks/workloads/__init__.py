"""The workloads by name. Each is a function that builds its program, so that listing them costs nothing."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from benchmarks.workloads import dense, irregular, loops, reductions, streaming

_BY_KIND = {
    "Elementwise": streaming.WORKLOADS,
    "Reductions": reductions.WORKLOADS,
    "Matrix products": dense.PRODUCTS,
    "Neural networks": dense.NETWORKS,
    "Loops": loops.WORKLOADS,
    "Sorts, scans, scatters and transforms": irregular.WORKLOADS,
}
ALL = {name: build for group in _BY_KIND.values() for name, build in group.items()}
KINDS = {name: kind for kind, group in _BY_KIND.items() for name in group}

CORE = (
    "tanh/1024x1024",
    "softmax/1024x1024",
    "layer_norm/2048x768",
    "matmul/1024",
    "encoder/1x128",
    "kalman/7x1000",
)


def select(patterns: Sequence[str], suite: str) -> list[str]:
    """The names in the suite that contain any of the shell-style patterns; with none, all of them."""
    names = CORE if suite == "core" else ALL
    return [name for name in names if any(fnmatchcase(name, f"*{pattern}*") for pattern in patterns or [""])]
