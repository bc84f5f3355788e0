"""Joins compiled kernels and host programs into the variants of a file."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from tensorkiln.artifact.model import EntryCode, LinkedObject, Variant
from tensorkiln.base import abi
from tensorkiln.base.targets import CpuTarget, Target
from tensorkiln.codegen.broadcasting import SOURCE
from tensorkiln.codegen.host import emit_host
from tensorkiln.ir.kernel import Kernel
from tensorkiln.ir.plan import Plan, kernels_of
from tensorkiln.pipeline.backends import KernelCode, Remember, symbol_of
from tensorkiln.pipeline.lowering import FamilyPlans
from tensorkiln.pipeline.selection import Selection, compiled_as
from tensorkiln.pipeline.work import list_work
from tensorkiln.toolchain.linker import link_library
from tensorkiln.toolchain.llvm import compile_object
from tensorkiln.toolchain.relocating import NotPlainError, relocate
from tensorkiln.toolchain.zig import compile_freestanding


def compile_cpu_hosts(plans: Mapping[Target, FamilyPlans], remember: Remember) -> dict[CpuTarget, bytes]:
    """The host program of each CPU target, which knows its kernels only by number.

    So most programs of one kernel have the same, and find it in the cache.
    """
    cpus = [target for target in plans if isinstance(target, CpuTarget)]
    own = plans[cpus[0]].plans if cpus else ()
    text = emit_host(own, {kernel.fingerprint: alias for alias, kernel in _numbered(own).items()})
    return {cpu: _compile_host(text, own, cpu, cpu, remember) for cpu in cpus}


def assemble_variants(
    plans: Mapping[Target, FamilyPlans],
    selection: Selection,
    cpu_hosts: Mapping[CpuTarget, bytes],
    codes: Mapping[Target, Mapping[str, KernelCode]],
    objects_of: Callable[[Target], Sequence[LinkedObject]],
    remember: Remember,
) -> tuple[Variant, ...]:
    """`codes` has each target's kernels by fingerprint, in the plans' order."""

    def variant(target: Target, cpu: CpuTarget, objects: list[bytes]) -> Variant:
        (own, prepared), kernels, target = plans[target], len(codes[target]), compiled_as(target)
        if any(plan.broadcasting for plan in own):
            build = partial(compile_freestanding, cpu.triple, "-Os", "-c", SOURCE)
            objects.append(remember("broadcast", target, [cpu.name.encode()], build))
        entries = (
            EntryCode(x.overwritable, x.arena_bytes if isinstance(x.arena_bytes, int) else None, list_work(x))
            for x in (own[:-1] if prepared else own)
        )
        aliases = {x: symbol_of(kernel) for x, kernel in _numbered(own).items() if target == cpu}
        try:
            code = relocate(objects, aliases)
        except NotPlainError:
            code = remember("link", target, objects, partial(link_library, objects, aliases))
        return Variant(
            target=target.name,
            architecture=cpu.architecture,
            features=cpu.features,
            abi_version=abi.ABI_VERSION,
            imports=abi.CPU_IMPORTS + ("call_host",) * any(plan.sites for plan in own),
            code=code,
            entries=tuple(entries),
            kernels=kernels,
            prepared=prepared,
        )

    variants = [
        replace(
            variant(cpu, cpu, [host, *(code.binary for code in codes[cpu].values())]),
            objects=tuple(objects_of(cpu)),
        )
        for cpu, host in cpu_hosts.items()
    ]
    if len(cpu_hosts) < len(selection.targets):
        from tensorkiln.pipeline.gpu_images import build_images  # A compile for CPUs needs none of its tools.

        for image in build_images(selection, codes, remember):
            gpu = image.targets[0]
            symbols = {x.fingerprint: symbol_of(x) for x in kernels_of(plans[gpu].plans)}
            text = emit_host(plans[gpu].plans, symbols, image.launchers)
            launching = (
                variant(gpu, cpu, [_compile_host(text, plans[gpu].plans, compiled_as(gpu), cpu, remember)])
                for cpu in image.hosts
            )
            listed = tuple(dict.fromkeys(x for target in image.targets for x in objects_of(target)))
            variants += [
                replace(x, target=image.label, imports=abi.GPU_IMPORTS, device=image.device, objects=listed)
                for x in launching
            ]
    return tuple(variants)


def _numbered(plans: Sequence[Plan]) -> dict[str, Kernel]:
    return {f"kernel{number}": kernel for number, kernel in enumerate(kernels_of(plans))}


def _compile_host(
    text: str, plans: Sequence[Plan], target: Target, cpu: CpuTarget, remember: Remember
) -> bytes:
    # With open sizes, it has arithmetic that a small call would notice.
    is_run_once = all(plan.is_straight and not plan.sizes for plan in plans)
    build = partial(compile_object, text, cpu, is_run_once=is_run_once)
    return remember("host", target, [cpu.name.encode(), text.encode()], build)
