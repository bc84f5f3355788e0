"""This machine's processor, and how much of it a program may use."""

from contextlib import suppress
from functools import cache
from itertools import takewhile
from numbers import Integral
from typing import TYPE_CHECKING, NamedTuple

from tensorkiln.base.errors import Error
from tensorkiln.runtime import _native

if TYPE_CHECKING:
    from tensorkiln.base.targets import CpuTarget


class Machine(NamedTuple):
    architecture: str
    features: frozenset[str]  # Those that the CPU has and the operating system supports.

    def runs(self, target: "CpuTarget") -> bool:
        return target.architecture == self.architecture and self.features.issuperset(target.features)

    @property
    def targets(self) -> list[str]:
        """The targets that run here, best first."""
        from tensorkiln.base.targets import CPU_TARGETS  # Late, since a load that succeeds needs no target.

        return [name for name, target in CPU_TARGETS.items() if self.runs(target)]

    @property
    def extended_targets(self) -> list[str]:
        """Those that run here, and add to the best target."""
        from tensorkiln.base.targets import EXTENDED_TARGETS

        return [x.name for x in EXTENDED_TARGETS.values() if x.base in self.targets[:1] and self.runs(x)]


@cache
def this_machine() -> Machine:
    return Machine(_native.ARCHITECTURE, frozenset(_native.features()))


@cache
def processor_model() -> str:
    """A virtual machine may give many models one name, so this has their numbers too."""
    wanted = ("model name", "cpu family", "model", "CPU implementer", "CPU part")
    with suppress(OSError), open("/proc/cpuinfo", encoding="ascii", errors="replace") as lines:
        pairs = (line.partition(":") for line in takewhile(str.strip, lines))
        return ", ".join(value.strip() for name, _, value in pairs if name.strip() in wanted)
    return " ".join(sorted(this_machine().features))


def host_target() -> str:
    """The name of the best target that runs here."""
    from tensorkiln.base.targets import CPU_TARGETS

    machine = this_machine()
    if not machine.targets:
        raise Error(f"this {machine.architecture} CPU is older than every target: {', '.join(CPU_TARGETS)}")
    return machine.targets[0]


def advice() -> str:
    """What this machine is, and the flag that would give a variant for it."""
    machine = this_machine()
    if not machine.targets:
        return f"This machine's {machine.architecture} CPU is older than every target."
    best = machine.targets[0]
    return f"This machine is {best}. Compile with --target {best}, or --target cpu for every CPU."


def thread_count(requested: int | None = None) -> int:
    """What was asked for, else TENSORKILN_THREADS, else what affinity and control groups allow."""
    if requested is None:
        return _native.count_threads(None)
    return _native.count_threads(str(int(requested)) if isinstance(requested, Integral) else ascii(requested))
