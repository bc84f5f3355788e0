"""The machines that code is compiled for."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TypeAlias

from tensorkiln.base.errors import CompileError


@dataclass(frozen=True)
class CpuTarget:
    name: str
    architecture: str  # As `platform.machine()` spells it on Linux.
    features: tuple[str, ...]  # What the code may use, and so what the loader demands. LLVM's names.
    vector_bytes: int
    vector_registers: int
    base: str | None = None  # If it only adds instructions for narrow products to another target.

    @property
    def triple(self) -> str:
        return f"{self.architecture}-unknown-linux-gnu"

    @property
    def has_fma(self) -> bool:
        return self.architecture == "aarch64" or "fma" in self.features

    @property
    def adds_bytes(self) -> bool:
        """Whether one instruction sums four products of bytes."""
        return not {"avx512vnni", "avxvnni", "dotprod"}.isdisjoint(self.features)

    @property
    def adds_halves(self) -> bool:
        """Whether one instruction sums two products of bf16."""
        return not {"avx512bf16", "bf16"}.isdisjoint(self.features)


_V2 = ("cx16", "popcnt", "sahf", "sse3", "sse4.1", "sse4.2", "ssse3")
_V3 = (*_V2, "avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_V4 = (*_V3, "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl")

# Within an architecture, the best comes first.
CPU_TARGETS = {
    target.name: target
    for target in (
        CpuTarget("x86-64-v4", "x86_64", _V4, vector_bytes=64, vector_registers=32),
        CpuTarget("x86-64-v3", "x86_64", _V3, vector_bytes=32, vector_registers=16),
        CpuTarget("x86-64-v2", "x86_64", _V2, vector_bytes=16, vector_registers=16),
        CpuTarget("aarch64", "aarch64", ("neon",), vector_bytes=16, vector_registers=32),
    )
}
# `host` and the group `cpu` add those of these that a program has a use for.
EXTENDED_TARGETS = {
    name: replace(CPU_TARGETS[base], name=name, features=(*CPU_TARGETS[base].features, *more), base=base)
    for name, base, more in (
        ("x86-64-v4-bf16", "x86-64-v4", ("avx512vnni", "avx512bf16")),
        ("x86-64-v4-vnni", "x86-64-v4", ("avx512vnni",)),
        ("x86-64-v3-vnni", "x86-64-v3", ("avxvnni",)),
        ("aarch64-bf16", "aarch64", ("dotprod", "bf16")),
        ("aarch64-dot", "aarch64", ("dotprod",)),
    )
}
# The best first. Each has more features than those after it, which is how the runtime ranks them.
RANKED_TARGETS = {
    target.name: target
    for base in CPU_TARGETS.values()
    for target in (*(x for x in EXTENDED_TARGETS.values() if x.base == base.name), base)
}


@dataclass(frozen=True)
class GpuTarget:
    name: str
    platform: str  # "cuda", "hip" or "gpu-sim".
    processor: str  # LLVM's name for it.
    warp_size: int
    features: tuple[str, ...] = ()  # What an AMD target's name fixes, as in "xnack+".

    has_fma = True

    @property
    def is_ptx(self) -> bool:
        return self.name.startswith("compute_")

    @property
    def capability(self) -> int:
        """Of an NVIDIA target: 90 for `sm_90a`."""
        return int(self.processor.removeprefix("sm_").removesuffix("a"))

    @property
    def has_tensor_cores(self) -> bool:
        """NVIDIA's, of the kind that we use."""
        return self.platform == "cuda" and self.capability >= 80

    @property
    def matrix_unit(self) -> str | None:
        """Which instructions for matrix products it has, whoever made it."""
        if self.platform == "gpu-sim":
            return "simulated" if self.warp_size == 64 else None
        return "mma" if self.has_tensor_cores else _AMD_MATRIX_UNITS.get(self.processor)

    @property
    def has_warp_groups(self) -> bool:
        return self.processor == "sm_90a"

    @property
    def shared_bytes(self) -> int:
        """The most for one block, on every GPU that runs this target's kernels."""
        if self.platform == "hip":
            return 64 * 1024
        return (
            227 * 1024 if self.has_warp_groups else 99 * 1024 if self.has_tensor_cores else MOST_SHARED_BYTES
        )


Target: TypeAlias = CpuTarget | GpuTarget

# What every GPU target allows with no special request, so that one schedule suits them all.
MOST_BLOCK_THREADS = 1024
MOST_SHARED_BYTES = 48 * 1024
MOST_PARAMETER_BYTES = 4096
MOST_BLOCKS = 1 << 21  # AMD counts a grid's threads in 32 bits.

# The first version of PTX that knows each NVIDIA architecture.
PTX_VERSIONS = {
    **{"70": "6.3", "72": "6.3", "75": "6.3", "80": "7.0", "86": "7.1", "87": "7.4", "89": "7.8"},
    **{"90": "7.8", "90a": "8.0", "100": "8.6", "100a": "8.6", "103": "8.8", "103a": "8.8"},
    **{"110": "9.0", "110a": "9.0", "120": "8.7", "120a": "8.7", "121": "8.8", "121a": "8.8"},
}
# Each AMD processor's wavefront size, and the settings that a target's name may fix.
_AMD_PROCESSORS: dict[str, tuple[int, tuple[str, ...]]] = {
    "gfx900": (64, ("xnack",)),
    **{f"gfx{number}": (64, ("sramecc", "xnack")) for number in ("906", "908", "90a", "942", "950")},
    **{f"gfx{number}": (32, ("xnack",)) for number in (1010, 1011, 1012)},
    **{f"gfx{number}": (32, ()) for number in (1030, 1031, 1032, 1034, 1035, 1036)},
    **{f"gfx{number}": (32, ()) for number in (1100, 1101, 1102, 1103, 1150, 1151, 1200, 1201)},
}
_AMD_MATRIX_UNITS = {
    **{"gfx90a": "cdna2", "gfx942": "cdna3", "gfx950": "cdna4"},
    **{name: "rdna3" for name in _AMD_PROCESSORS if name.startswith("gfx11")},
    **{name: "rdna4" for name in _AMD_PROCESSORS if name.startswith("gfx12")},
}
# Within a family, the oldest comes first.
GPU_TARGETS = {
    target.name: target
    for target in (
        *(GpuTarget(f"sm_{x}", "cuda", f"sm_{x}", 32) for x in PTX_VERSIONS),
        *(GpuTarget(f"compute_{x}", "cuda", f"sm_{x}", 32) for x in PTX_VERSIONS if x.isdigit()),
        *(GpuTarget(name, "hip", name, size) for name, (size, _) in _AMD_PROCESSORS.items()),
        GpuTarget("gpu-sim", "gpu-sim", "gpu-sim", 32),
        GpuTarget("gpu-sim-wave64", "gpu-sim", "gpu-sim", 64),
    )
}

GROUPS = {
    "cpu": tuple(CPU_TARGETS),
    # A cubin also runs on later minor versions, and the PTX on all later GPUs.
    "cuda": ("sm_70", "sm_80", "sm_90", "sm_90a", "sm_100", "sm_120", "compute_90"),
    "rocm": ("gfx90a", "gfx942", "gfx950", "gfx1030", "gfx1100", "gfx1201"),
}
GROUPS["all"] = (*GROUPS["cpu"], *GROUPS["cuda"], *GROUPS["rocm"])


def gpu_target(name: str) -> GpuTarget:
    """The target of that name, with its settings in their canonical order."""
    base, *settings = name.split(":")
    if base not in GPU_TARGETS:
        families = [family for family in ("sm_", "compute_", "gfx") if base.startswith(family)]
        known = [x for x in GPU_TARGETS if x.startswith(tuple(families))]
        known = known or ["host", *RANKED_TARGETS, "sm_XX", "compute_XX", "gfxXXX", "gpu-sim", *GROUPS]
        raise CompileError(f"unknown target {name!r}; the targets are {', '.join(known)}")
    target = GPU_TARGETS[base]
    allowed = [feature + sign for feature in _AMD_PROCESSORS.get(base, (0, ()))[1] for sign in "+-"]
    if not set(settings) <= set(allowed) or len({setting[:-1] for setting in settings}) < len(settings):
        takes = f"each setting once, out of {', '.join(allowed)}" if allowed else "no settings"
        raise CompileError(f"unknown target {name!r}; {base} takes {takes}")
    features = tuple(sorted(settings))
    return replace(target, name=":".join([base, *features]), features=features)


def names_target(name: str, target: Target | None) -> bool | None:
    """Whether the name is the target's, or its kind's. None if the name means nothing."""
    kinds = ("all", "cpu", "x86_64", "gpu", "cuda", "rocm")
    if name not in (*kinds, *RANKED_TARGETS) and name.split(":")[0] not in GPU_TARGETS:
        return None
    if not isinstance(target, GpuTarget):
        return target is not None and name in ("all", "cpu", target.architecture, target.name, target.base)
    own = ["all", "gpu", target.name, target.processor, {"hip": "rocm"}.get(target.platform, target.platform)]
    if target.platform == "cuda":  # Machine code is made from the PTX of the same number.
        own += [f"sm_{target.capability}", f"compute_{target.capability}"]
    return name in own


def listed_names(names: str | Iterable[str]) -> list[str]:
    if not isinstance(names, Iterable):
        raise CompileError(f"targets must be a name such as 'host', or a list of names, but is {names!r}")
    return list(
        filter(None, (str(x).strip() for x in (names.split(",") if isinstance(names, str) else names)))
    )


def resolve_targets(names: str | Iterable[str], host: str) -> tuple[Target, ...]:
    """Expand groups and `host`, drop repeats, and put the targets in one fixed order."""
    wanted: dict[str, None] = {}
    for name in listed_names(names):
        wanted.update(dict.fromkeys(GROUPS.get(name, [host if name == "host" else name])))
    if not wanted:
        raise CompileError("the list of targets is empty; name at least one, such as 'host'")
    order = list(GPU_TARGETS)
    gpus = sorted(
        {gpu_target(name) for name in wanted if name not in RANKED_TARGETS},
        key=lambda target: (order.index(target.name.split(":")[0]), target.name),
    )
    for first, second in pairwise(gpus):
        # An offload bundle forbids this: both would match one GPU.
        fixed = [[setting[:-1] for setting in target.features] for target in (first, second)]
        if first.processor == second.processor and fixed[0] != fixed[1]:
            raise CompileError(
                f"the targets {first.name} and {second.name} overlap; fix the same settings in both"
            )
    return (*(target for name, target in RANKED_TARGETS.items() if name in wanted), *gpus)
