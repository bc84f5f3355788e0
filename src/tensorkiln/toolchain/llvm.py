"""LLVM IR text to machine code."""

import functools
import platform
import re
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from tensorkiln.base.forking import hold_over_forks
from tensorkiln.base.targets import CPU_TARGETS, PTX_VERSIONS, CpuTarget, Target
from tensorkiln.toolchain import llvmlite_internals as internals

# Guards all use of LLVM but the back end, which has a context and a target machine to itself.
LOCK = threading.RLock()
_running_back_ends: set[AbstractContextManager[Any]] = set()  # A lock each, held while it runs.
_idle_machines: dict[tuple[Target, int], list[Any]] = defaultdict(list)
# Version 5 of AMD's code objects loads on more versions of ROCm than LLVM's default does.
_AMD_FLAGS = (
    '!llvm.module.flags = !{!999999999}\n!999999999 = !{i32 1, !"amdhsa_code_object_version", i32 500}\n'
)


@contextmanager
def _wait_for_llvm() -> Iterator[None]:
    """Or the child of a fork would find LLVM locked by a thread that it does not have."""
    with LOCK:
        for running in _running_back_ends:
            with running:
                pass
        yield


hold_over_forks(_wait_for_llvm)


def llvm_version() -> str:
    return ".".join(map(str, llvm.llvm_version_info))


def simulating_cpu() -> CpuTarget:
    """The simulator's code is for this machine's kind, at the first level that has a GPU's arithmetic."""
    return CPU_TARGETS["aarch64" if platform.machine() == "aarch64" else "x86-64-v3"]


class Machine(NamedTuple):
    """A target, in LLVM's words."""

    triple: str
    cpu: str
    features: tuple[str, ...]


def describe_machine(target: Target) -> Machine:
    if isinstance(target, CpuTarget):
        # The level's name tunes the code; the feature list alone decides what it may use.
        features = [*(f"+{x}" for x in target.features), *["-prefer-256-bit"] * (target.vector_bytes == 64)]
        return Machine(
            target.triple,
            (target.base or target.name) if target.architecture == "x86_64" else "generic",
            tuple(features),
        )
    if target.platform == "gpu-sim":
        return describe_machine(simulating_cpu())
    if target.platform == "cuda":
        version = PTX_VERSIONS[target.processor.removeprefix("sm_")].replace(".", "")
        return Machine("nvptx64-nvidia-cuda", target.processor, (f"+ptx{version}",))
    features = [f"+wavefrontsize{target.warp_size}", *(x[-1] + x[:-1] for x in target.features)]
    return Machine("amdgcn-amd-amdhsa", target.processor, tuple(features))


def _new_machine(target: Target, level: int = 2) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    triple, cpu, features = describe_machine(target)
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=cpu, features=",".join(features), opt=level, reloc="pic", codemodel="small"
    )


_machine = functools.cache(_new_machine)


def parse(text: str, target: Target, context: Any = None) -> Any:
    """The text names no triple and has no module flags. The caller holds `LOCK`."""
    machine = _machine(target)
    if machine.triple.startswith("amdgcn"):
        text += _AMD_FLAGS
    module = llvm.parse_assembly(
        f'target triple = "{machine.triple}"\ntarget datalayout = "{machine.target_data}"\n{text}', context
    )
    module.name = "tensorkiln"
    module.verify()
    return module


def pass_builder(target: Target, **tuning: object) -> Any:
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    for name, value in tuning.items():
        setattr(options, name, value)
    return llvm.create_pass_builder(_machine(target), options)


def run_passes(module: Any, target: Target, *names: str) -> None:
    passes = llvm.create_new_module_pass_manager()
    for name in names:
        getattr(passes, f"add_{name}_pass")()
    passes.run(module, pass_builder(target))


def _prepare(text: str, target: Target) -> tuple[Any, Any]:
    """A module in a context of its own, for `_dispose`. After an exception, the context is never freed."""
    # This class has no finaliser, which could run before the module's, or outside `LOCK`.
    context = internals.new_context()
    module = parse(text, target, context)
    # Our code is already vectorised, unrolled and hoisted, so it needs very few passes.
    run_passes(module, target, "always_inliner", "sroa", "simplify_cfg")
    return module, context


def _dispose(module: Any, context: Any) -> None:
    module.close()
    internals.dispose_context(context)


def _prefix_local_names(module: Any, prefix: str) -> None:
    """So that the PTX of several modules can be joined with no linker."""
    for number, value in enumerate((*module.functions, *module.global_variables)):
        if value.linkage in (llvm.Linkage.internal, llvm.Linkage.private):
            value.name = f"{prefix}_local{number}_{re.sub(r'[^A-Za-z0-9]', '_', value.name)}"


def prepare_text(text: str, target: Target, prefix: str) -> str:
    """All but the back end, which another process runs."""
    with LOCK:
        module, context = _prepare(text, target)
        _prefix_local_names(module, prefix)
        prepared = str(module)
        _dispose(module, context)
        return prepared


def compile_object(text: str, target: Target, *, is_run_once: bool = False) -> bytes:
    """Code that runs once in a call is not optimised, which takes a third of the time."""
    return _run_back_end(text, target, None, 0 if is_run_once else 2)


def compile_assembly(text: str, target: Target, prefix: str = "tk") -> str:
    return _run_back_end(text, target, prefix).decode()


def _run_back_end(text: str, target: Target, assembly_prefix: str | None, level: int = 2) -> bytes:
    """Most of a compile's time goes here, and several threads can be here at once."""
    running, error = threading.Lock(), internals.new_message()
    try:
        with running:
            with LOCK:
                (module, context), idle = _prepare(text, target), _idle_machines[target, level]
                if assembly_prefix is not None:
                    _prefix_local_names(module, assembly_prefix)
                machine, emit = idle.pop() if idle else _new_machine(target, level), internals.unlocked_emit()
                _running_back_ends.add(running)
            buffer = emit(machine, module, assembly_prefix is None, error)
    finally:
        with LOCK:
            _running_back_ends.discard(running)
    with LOCK, error:
        idle.append(machine)
        _dispose(module, context)
        if not buffer:
            raise RuntimeError(str(error))
        return internals.take_bytes(buffer)
