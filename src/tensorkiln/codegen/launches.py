"""Loops for a GPU to LLVM IR: a host function, as for a CPU, and a device function for each launch in it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from tensorkiln.base import abi
from tensorkiln.base.dtypes import DType
from tensorkiln.base.errors import CompileError
from tensorkiln.base.options import Options
from tensorkiln.base.targets import CPU_TARGETS, MOST_BLOCK_THREADS, MOST_PARAMETER_BYTES, GpuTarget
from tensorkiln.codegen import tensor_cores
from tensorkiln.codegen.blocks import used_registers
from tensorkiln.codegen.dialects import dialect_of
from tensorkiln.codegen.externs import call_extern
from tensorkiln.codegen.procedures import Emitter
from tensorkiln.codegen.runtime_calls import call_runtime, leave_if
from tensorkiln.codegen.writer import Module, element_type
from tensorkiln.ir.externs import Extern
from tensorkiln.ir.loops import (
    Atomic,
    AwaitCopies,
    AwaitProducts,
    Block,
    GroupProduct,
    Instruction,
    LaunchShape,
    LoadFragments,
    Procedure,
    Register,
    Shared,
    WarpOp,
    WarpProduct,
    WaveProduct,
)
from tensorkiln.ir.opcodes import Combiner

_HEADER = re.compile(r"^(define .*) \{$", re.MULTILINE)


class GpuCode(NamedTuple):
    """The host code needs `define_first_number`, as only the whole program can number functions."""

    host: str
    device: str
    launches: dict[str, LaunchShape]  # By device function, in order.


def emit_gpu_procedure(procedure: Procedure, name: str, target: GpuTarget, options: Options) -> GpuCode:
    host = _HostEmitter(name, target, used_registers(procedure.body))
    host.procedure(procedure)
    return GpuCode(host.f.module.text(), with_float_mode(host.device.text(), options), host.launches)


def with_float_mode(device: str, options: Options) -> str:
    """A GPU has no mode to switch: each instruction says it."""
    flushing = r'\1 "denormal-fp-math-f32"="preserve-sign,preserve-sign" {'
    return _HEADER.sub(flushing, device) if options.ftz else device


def define_first_number(name: str, number: int) -> str:
    return f"@{name}.first = private constant i64 {number}\n"


class _HostEmitter(Emitter):
    def __init__(self, name: str, target: GpuTarget, used: set[Register]) -> None:
        # One text serves every host, so its arithmetic is that of the plainest CPU.
        super().__init__(Module(), name, CPU_TARGETS["x86-64-v2"], used)
        self.gpu = target
        self.device = Module()
        self.launches: dict[str, LaunchShape] = {}

    def _parallel(self, instruction: Instruction) -> None:
        f, shape, number = self.f, instruction.op, len(self.launches)
        assert isinstance(shape, LaunchShape)
        kernel = DeviceEmitter(self.device, f"{self.name}_{number}", self.gpu, self.used)
        kernel.kernel(instruction.blocks[0], shape)
        self.launches[kernel.name] = shape
        parameter_bytes = 8 * len(kernel.captured)
        for what, amount, most in (
            ("threads in a block", shape.threads, MOST_BLOCK_THREADS),
            ("bytes of shared memory", shape.shared_bytes, self.gpu.shared_bytes),
            ("bytes of parameters", parameter_bytes, MOST_PARAMETER_BYTES),
        ):
            if amount > most:
                raise CompileError(f"a kernel needs {amount} {what}, but {self.gpu.name} allows {most}")
        function = f.let(f"add i64 {f.let(f'load i64, ptr @{self.name}.first')}, {number}")
        sizes = (shape.threads, 1, 1, shape.cluster, 1, 1, shape.shared_bytes, parameter_bytes)
        fields = [
            f"i64 {function}",
            self._slot(instruction.operands[0]),
            *(f"i64 {x}" for x in (1, 1, *sizes)),
        ]
        arrays = self._array(fields), self._array([self._slot(x) for x in kernel.captured])
        status = call_runtime(f, "launch_kernel", "i32", *arrays)
        leave_if(f, f.let(f"icmp ne i32 {status}, 0"), "failed")

    def _slot(self, register: Register) -> str:
        if register.is_pointer or register.dtype.bits == 64:
            return self.typed(register)
        return f"i64 {self.f.let(f'sext {self.typed(register)} to i64')}"

    def _array(self, values: list[str]) -> str:
        f, array = self.f, self.f.fresh("%array")
        f.lines.insert(1, f"  {array} = alloca [{len(values)} x i64]")
        for number, value in enumerate(values):
            f.do(f"store {value}, ptr {f.let(f'getelementptr i64, ptr {array}, i64 {number}')}")
        return f"ptr {array}"


class DeviceEmitter(Emitter):
    def __init__(self, module: Module, name: str, target: GpuTarget, used: set[Register]) -> None:
        super().__init__(module, name, target, used)
        self.gpu = target
        self.dialect = dialect_of(target, self.f, name)
        self.in_shared: set[Register] = set()  # All other pointers are to global memory.

    def type(self, register: Register) -> str:
        if not register.is_pointer:
            return super().type(register)
        return self.dialect.shared_pointer if register in self.in_shared else self.dialect.global_pointer

    def kernel(self, body: Block, shape: LaunchShape) -> None:
        f = self.f
        for register, of in zip(body.parameters, ("block", "thread"), strict=True):
            number = self.dialect.number(of)
            self.names[register] = (
                number if register.dtype is DType.I32 else f.let(f"zext i32 {number} to i64")
            )
        self.block(body)
        f.do("ret void")
        parameters = []
        for register in self.captured:
            name, type = self.names[register], self.type(register)
            if not register.is_pointer and type != "i64":
                f.lines.insert(1, f"  {name} = trunc i64 {name}.wide to {type}")
                name, type = f"{name}.wide", "i64"
            parameters.append((type, name))
        self.dialect.define(parameters, shape.threads)

    def _access(self, pointer: Register, lanes: int, kind: int) -> tuple[str, str]:
        """The operand and the alignment of an access."""
        nbytes = lanes * pointer.dtype.itemsize
        self.dialect.announce(self.operand(pointer), nbytes, kind)
        return self.typed(pointer), f"align {nbytes}"

    def _as_in_c(self, x: Register) -> str:
        """C's pointers name no memory space."""
        if not x.is_pointer or self.type(x) == "ptr":
            return self.typed(x)
        return f"ptr {self.f.let(f'addrspacecast {self.typed(x)} to ptr')}"

    def _instruction(self, instruction: Instruction) -> str | None:
        f, (op, results, operands, _) = self.f, instruction
        match op:
            case "offset" | "retype":
                if operands[0] in self.in_shared:
                    self.in_shared.add(results[0])
                if op == "retype":
                    return self.operand(operands[0]).name
                element = element_type(results[0].dtype)
                return f.let(f"getelementptr {element}, {', '.join(map(self.typed, operands))}")
            case Shared(start):
                self.in_shared.add(results[0])
                return f.let(
                    f"getelementptr i8, {self.type(results[0])} {self.dialect.shared()}, i32 {start}"
                )
            case "load":
                place, alignment = self._access(operands[0], results[0].lanes, abi.ACCESS_READ)
                return f.let(f"load {self.type(results[0])}, {place}, {alignment}")
            case "store":
                place, alignment = self._access(operands[0], operands[1].lanes, abi.ACCESS_WRITE)
                f.do(f"store {self.typed(operands[1])}, {place}, {alignment}")
            case Atomic(combiner):
                self._atomic(combiner, *operands)
            case "vector":
                vector, type = "poison", self.type(results[0])
                for lane, x in enumerate(operands):
                    vector = f.let(f"insertelement {type} {vector}, {self.typed(x)}, i32 {lane}")
                return vector
            case "exchange":
                return self.dialect.exchange(*map(self.operand, operands))
            case "pointer":
                return f.let(f"inttoptr {self.typed(operands[0])} to {self.type(results[0])}")
            case "barrier":
                self.dialect.barrier()
            case "keep_order":
                self.dialect.keep_order()
            case Extern():
                call_extern(f, op, list(map(self._as_in_c, operands)), self.dialect.thread_state)
            case "copy_async":
                tensor_cores.copy_async(
                    f, self.typed(operands[0]), self.typed(operands[1]), self.operand(operands[2])
                )
            case "commit_copies":
                tensor_cores.commit_copies(f)
            case AwaitCopies():
                tensor_cores.await_copies(f, op, self.gpu.has_warp_groups)
            case LoadFragments() | WarpProduct() | WaveProduct() | GroupProduct() | AwaitProducts():
                self.names.update(zip(results, self._together(op, operands), strict=True))
            case _:
                return super()._instruction(instruction)
        return None

    def _together(self, op: WarpOp, registers: Sequence[Register]) -> list[str]:
        operands = [self.operand(x) for x in registers]
        match op:
            case LoadFragments():
                return tensor_cores.load_fragments(self.f, op, self.typed(registers[0]))
            case WarpProduct():
                return tensor_cores.warp_product(self.f, op, operands)
            case WaveProduct():
                self.dialect.has_wave_products = True
                return tensor_cores.wave_product(self.f, op, operands, self.gpu)
            case GroupProduct():
                return tensor_cores.group_product(self.f, op, operands)
            case AwaitProducts():
                return tensor_cores.await_products(self.f, op, operands)

    def _atomic(self, combiner: Combiner, pointer: Register, x: Register) -> None:
        op = "u" * (combiner in ("min", "max") and not x.dtype.is_signed) + combiner
        place, alignment = self._access(pointer, 1, abi.ACCESS_ATOMIC)
        self.f.let(
            f"atomicrmw {op} {place}, {self.typed(x)} {self.dialect.atomic_scope} monotonic, {alignment}"
        )
