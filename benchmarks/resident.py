"""A process's resident memory, on Linux with glibc."""

import ctypes
import gc
import re
from pathlib import Path


def resident(field: str, process: Path = Path("/proc/self")) -> int:
    """In bytes: `VmRSS` now, or `VmHWM` at its peak. A process that has ended has none."""
    found = re.search(rf"{field}:\s*(\d+)", (process / "status").read_text())
    return int(found[1]) * 1024 if found else 0


def reset_peak() -> int:
    """Returns the bytes from which the peak starts again."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Or freed memory would be reused unseen.
    Path("/proc/self/clear_refs").write_text("5")
    return resident("VmHWM")
