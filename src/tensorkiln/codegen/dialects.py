"""The little that differs between GPUs in LLVM IR: a kernel's header, thread numbers and synchronisation."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from tensorkiln.base import abi
from tensorkiln.base.targets import GpuTarget
from tensorkiln.codegen.writer import Function, Operand


class Dialect(ABC):
    """Serves one kernel function."""

    global_pointer = shared_pointer = "ptr"
    atomic_scope = ""
    thread_state = "null"  # What `barrier` needs to have as `%self`.

    def __init__(self, f: Function, name: str) -> None:
        self.f = f
        self.name = name
        self.has_wave_products = False

    def keep_order(self) -> None:  # noqa: B027
        """Only a hint."""

    @abstractmethod
    def number(self, of: str) -> str:
        """Of the running `thread` in its block, or of its `block`. An i32."""

    @abstractmethod
    def shared(self) -> str: ...

    @abstractmethod
    def barrier(self) -> None: ...

    @abstractmethod
    def exchange(self, x: Operand, lane: Operand) -> str: ...

    @abstractmethod
    def define(self, parameters: Sequence[tuple[str, str]], threads: int) -> None:
        """Finishes the function. Each parameter is a type of eight bytes, and a name."""

    @abstractmethod
    def announce(self, pointer: Operand, nbytes: int, kind: int) -> None:
        """Comes before each access to memory."""


class _Hardware(Dialect):
    global_pointer, shared_pointer = "ptr addrspace(1)", "ptr addrspace(3)"
    shared_alignment = 16

    def shared(self) -> str:
        name = f"{self.name}_shared"
        self.f.module.definitions[name] = (
            f"@{name} = external addrspace(3) global [0 x i8], align {self.shared_alignment}"
        )
        return f"@{name}"

    def announce(self, pointer: Operand, nbytes: int, kind: int) -> None:
        pass

    def _define(self, convention: str, parameters: Sequence[tuple[str, str]], attributes: str) -> None:
        listed = ", ".join(map(" ".join, parameters))
        self.f.define(self.name, f"{convention} void @{self.name}({listed}) convergent nounwind {attributes}")


class _Nvidia(_Hardware):
    atomic_scope = 'syncscope("device")'
    shared_alignment = 1024  # The period of the swizzle that Hopper's products undo.

    def number(self, of: str) -> str:
        return self.f.intrinsic(f"nvvm.read.ptx.sreg.{'tid' if of == 'thread' else 'ctaid'}.x", "i32")

    def barrier(self) -> None:
        self.f.intrinsic("nvvm.barrier.cta.sync.aligned.all", "void", "i32 0")

    def exchange(self, x: Operand, lane: Operand) -> str:
        return self.f.intrinsic("nvvm.shfl.sync.idx.i32", "i32", "i32 -1", x, lane, "i32 31")

    def define(self, parameters: Sequence[tuple[str, str]], threads: int) -> None:
        self._define("ptx_kernel", parameters, f'"nvvm.maxntid"="{threads}"')


# Unless it is told that they are not needed, LLVM asks the runtime for all of these.
_AMD_UNUSED = (
    *("completion-action", "default-queue", "dispatch-id", "dispatch-ptr", "heap-ptr", "hostcall-ptr"),
    *("implicitarg-ptr", "lds-kernel-id", "multigrid-sync-arg", "queue-ptr"),
    *("workgroup-id-y", "workgroup-id-z", "workitem-id-y", "workitem-id-z"),
)


class _Amd(_Hardware):
    atomic_scope = 'syncscope("agent")'

    def number(self, of: str) -> str:
        return self.f.intrinsic(f"amdgcn.{'workitem' if of == 'thread' else 'workgroup'}.id.x", "i32")

    def barrier(self) -> None:
        self.f.do('fence syncscope("workgroup") release')
        self.f.intrinsic("amdgcn.s.barrier", "void")
        self.f.do('fence syncscope("workgroup") acquire')

    def keep_order(self) -> None:
        self.f.intrinsic("amdgcn.sched.barrier", "void", "i32 0")

    def exchange(self, x: Operand, lane: Operand) -> str:
        return self.f.intrinsic("amdgcn.ds.bpermute", "i32", f"i32 {self.f.let(f'shl {lane}, 2')}", x)

    def define(self, parameters: Sequence[tuple[str, str]], threads: int) -> None:
        unused = " ".join(f'"amdgpu-no-{name}"' for name in _AMD_UNUSED)
        sizes = f'"amdgpu-flat-work-group-size"="{threads},{threads}" "uniform-work-group-size"="true"'
        # Otherwise LLVM copies the sums to and from a second file of registers at each step.
        waves = ' "amdgpu-waves-per-eu"="2" "amdgpu-agpr-alloc"="0"' * self.has_wave_products
        self._define("protected amdgpu_kernel", parameters, f"{sizes} {unused}{waves}")


class _Simulator(Dialect):
    """See `runtime/core/simulator_abi.h`."""

    thread_state = "%self"

    def _field(self, name: str, type: str) -> str:
        field = self.f.let(f"getelementptr i64, ptr %self, i64 {abi.SIMULATED_THREAD.index(name)}")
        return self.f.let(f"load {type}, ptr {field}")

    def _call(self, name: str, result: str, *arguments: str) -> str:
        return f"call {result} {self._field(name, 'ptr')}(ptr %self, {', '.join(arguments)})"

    def _site(self) -> str:
        return f"i64 {self.f.fresh('')}"

    def number(self, of: str) -> str:
        return self.f.let(f"trunc i64 {self._field(f'{of}_x', 'i64')} to i32")

    def shared(self) -> str:
        return self._field("shared", "ptr")

    def barrier(self) -> None:
        self.f.do(self._call("barrier", "void", self._site()))

    def exchange(self, x: Operand, lane: Operand) -> str:
        wide = (f"i64 {self.f.let(f'zext {each} to i64')}" for each in (x, lane))
        return self.f.let(f"trunc i64 {self.f.let(self._call('shuffle', 'i64', *wide, self._site()))} to i32")

    def announce(self, pointer: Operand, nbytes: int, kind: int) -> None:
        self.f.do(
            self._call("access", "void", f"ptr {pointer.name}", *(f"i64 {x}" for x in (nbytes, nbytes, kind)))
        )

    def define(self, parameters: Sequence[tuple[str, str]], threads: int) -> None:
        for number, (type, name) in enumerate(parameters):
            self.f.lines[1:1] = [
                f"  {name}.slot = getelementptr i64, ptr %parameters, i64 {number}",
                f"  {name} = load {type}, ptr {name}.slot",
            ]
        self.f.define(self.name, f"void @{self.name}(ptr %self, ptr %parameters) nounwind")


def dialect_of(target: GpuTarget, f: Function, name: str) -> Dialect:
    dialects: dict[str, type[Dialect]] = {"cuda": _Nvidia, "hip": _Amd, "gpu-sim": _Simulator}
    return dialects[target.platform](f, name)
