"""From the targets that were asked for, to the code that must be compiled and the tools that finish it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from tensorkiln.base.targets import (
    CPU_TARGETS,
    EXTENDED_TARGETS,
    GPU_TARGETS,
    CpuTarget,
    GpuTarget,
    Target,
    listed_names,
    resolve_targets,
)
from tensorkiln.runtime.cpu import this_machine

if TYPE_CHECKING:
    from tensorkiln.toolchain.nvidia import Assembler, Bundler


def compiled_as(target: Target, *, exactly: bool = False) -> Target:
    """NVIDIA's targets share their PTX, except that from sm_80 on it may use newer instructions, and
    `sm_90a` has some of its own.

    Users' code may depend on the very architecture, so it is compiled `exactly`.
    """
    if isinstance(target, GpuTarget) and target.platform == "cuda":
        if exactly or target.has_warp_groups:
            return replace(target, name=target.processor.replace("sm_", "compute_"))
        return GPU_TARGETS["compute_80" if target.capability >= 80 else "compute_70"]
    return target


@dataclass(frozen=True)
class Selection:
    targets: tuple[Target, ...]
    hosts: tuple[CpuTarget, ...]  # What a GPU's host program is compiled for.
    assemblers: Mapping[GpuTarget, Assembler] = field(default_factory=dict)
    bundler: Bundler | None = None
    extensions: tuple[CpuTarget, ...] = ()  # Each is added if some kernel has a use for it.

    @property
    def adds_halves(self) -> bool:
        return any(isinstance(x, CpuTarget) and x.adds_halves for x in (*self.targets, *self.extensions))

    def extended(self, has_bytes: bool, has_halves: bool) -> Selection:
        """For a program with products of those."""
        useful = (x for x in self.extensions if (has_halves if x.adds_halves else has_bytes))
        return replace(self, targets=tuple(dict.fromkeys((*useful, *self.targets))))

    @property
    def compiled(self) -> tuple[Target, ...]:
        """What each kernel is compiled for."""
        return tuple(dict.fromkeys(map(compiled_as, self.targets)))

    def key_parts(self) -> dict[str, str]:
        """What the finished file depends on, beyond its kernels."""
        gpus = [target.name for target in self.targets if isinstance(target, GpuTarget)]
        parts = {"gpus": ",".join(gpus), "hosts": ",".join(x.name for x in self.hosts)} if gpus else {}
        parts |= {f"ptxas for {target.name}": x.version for target, x in self.assemblers.items()}
        parts |= {"extensions": ",".join(x.name for x in self.extensions)} if self.extensions else {}
        return parts | ({"nvFatbin": self.bundler.version} if self.bundler else {})


def select_targets(
    names: str | Iterable[str], host: str, ptxas: str | os.PathLike[str] | None = None
) -> Selection:
    """An unknown target or a missing tool is refused here, before any work."""
    names = listed_names(names)
    targets = resolve_targets(names, host)
    own = this_machine().extended_targets if "host" in names else []
    extensions = tuple(x for x in EXTENDED_TARGETS.values() if x.name in own or {"cpu", "all"} & set(names))
    architectures = {x.architecture for x in (CPU_TARGETS[host], *targets) if isinstance(x, CpuTarget)}
    oldest = {target.architecture: target for target in CPU_TARGETS.values()}
    hosts = tuple(target for architecture, target in oldest.items() if architecture in architectures)
    cuda = [target for target in targets if isinstance(target, GpuTarget) and target.platform == "cuda"]
    if not cuda:
        return Selection(targets, hosts, extensions=extensions)
    from tensorkiln.toolchain.nvidia import choose_assembler, find_bundler

    preferred = None if ptxas is None else os.fsdecode(ptxas)
    assemblers = {target: choose_assembler(target, preferred) for target in cuda if not target.is_ptx}
    return Selection(targets, hosts, assemblers, find_bundler(), extensions)
