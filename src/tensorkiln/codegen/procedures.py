"""Loops to LLVM IR.

A kernel becomes `i32 name(context, buffers..., sizes...)`, which returns nonzero if it could not get
its workspace. Each parallel loop becomes a task function that it launches.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import assert_never

from tensorkiln.base.abi import ALIGNMENT, CONTEXT_THREADS_OFFSET
from tensorkiln.base.dtypes import DType
from tensorkiln.base.targets import CpuTarget, Target
from tensorkiln.codegen import memory
from tensorkiln.codegen.blocks import contains, is_needed, multiples, only_launches, used_registers
from tensorkiln.codegen.externs import call_extern, call_scalar_extern
from tensorkiln.codegen.functions import FUNCTION_ATTRIBUTES, emit_operation
from tensorkiln.codegen.runtime_calls import call_runtime, emit_size, leave_if
from tensorkiln.codegen.word_products import emit_word_product
from tensorkiln.codegen.writer import Function, Module, Operand, element_type, literal, type_of
from tensorkiln.ir.externs import Callee, Extern
from tensorkiln.ir.index import Atom, Symbol, leaves
from tensorkiln.ir.loops import (
    FURTHER_THREADS,
    Atomic,
    AwaitCopies,
    AwaitProducts,
    Block,
    GroupProduct,
    Instruction,
    Lanes,
    LaunchShape,
    LoadFragments,
    Procedure,
    Register,
    Scratch,
    Shared,
    Shuffle,
    Stack,
    WarpProduct,
    WaveProduct,
    WordProduct,
)
from tensorkiln.ir.opcodes import Opcode, is_opcode

# Enough for the widest vector that any schedule loads.
_ZEROS_BYTES = 2048
# A multiple of a loop's counter may end the loop in its place, if it cannot wrap as a hash of positions does.
_MOST_TESTED_STEP = 1 << 20
# These stand for the workspace's shared part, its first private part and the thread's own, and their size.
_SHARED, _PRIVATE, _OWN = (Register(DType.U8, 1, 0, is_pointer=True) for _ in range(3))
_PRIVATE_BYTES = Register(DType.I64, 1, 0)


def emit_procedure(procedure: Procedure, name: str, target: CpuTarget) -> str:
    emitter = Emitter(Module(), name, target, used_registers(procedure.body))
    emitter.procedure(procedure)
    return emitter.f.module.text()


def _request_workspace(emitter: Emitter, procedure: Procedure, symbols: dict[Atom, str]) -> None:
    f = emitter.f
    if FURTHER_THREADS in leaves(procedure.shared_bytes) | leaves(procedure.private_bytes):
        symbols[FURTHER_THREADS] = _further_threads(f)
    shared, private = (
        emit_size(f, size, symbols) for size in (procedure.shared_bytes, procedure.private_bytes)
    )
    threads = _threads(f) if contains(procedure.body, "tasks") else "1"
    total = f.let(f"add i64 {shared}, {f.let(f'mul i64 {threads}, {private}')}")
    start = call_runtime(f, "workspace", "ptr", f"i64 {total}")
    leave_if(f, f.let(f"icmp eq ptr {start}, null"), "failed")
    first_private = f.let(f"getelementptr i8, ptr {start}, i64 {shared}")
    emitter.names.update({_SHARED: start, _PRIVATE: first_private, _PRIVATE_BYTES: private})


def _threads(f: Function) -> str:
    field = f.let(f"getelementptr i8, ptr %context, i64 {CONTEXT_THREADS_OFFSET}")
    return f.let(f"load i64, ptr {field}")


def _further_threads(f: Function) -> str:
    count = f.intrinsic("smin.i64", "i64", f"i64 {_threads(f)}", f"i64 {FURTHER_THREADS.extent}")
    return f.let(f"sub i64 {count}, 1")


class Emitter:
    """Writes one function. Those of a GPU build on it."""

    def __init__(self, module: Module, name: str, target: Target, used: set[Register]) -> None:
        self.f = Function(module)
        self.name = name
        self.target = target
        self.used = used
        self.names: dict[Register, str] = {}
        self.captured: list[Register] = []

    def procedure(self, procedure: Procedure) -> None:
        f, parameters = self.f, procedure.body.parameters
        self.names.update({register: f"%p{number}" for number, register in enumerate(parameters)})
        if procedure.shared_bytes != 0 or procedure.private_bytes != 0:
            sizes = [self.names[register] for register in parameters if not register.is_pointer]
            _request_workspace(self, procedure, {Symbol(number): size for number, size in enumerate(sizes)})
        self.block(procedure.body)
        f.do("ret i32 0")
        f.begin("failed")
        f.do("ret i32 1")
        listed = ", ".join(["ptr %context", *map(self.typed, parameters)])
        hurry = " noinline optnone" * only_launches(procedure.body)
        f.define(self.name, f"hidden i32 @{self.name}({listed}) {FUNCTION_ATTRIBUTES}{hurry}")

    def operand(self, register: Register) -> Operand:
        if register.bits is not None:
            return literal(register.bits, register.dtype, register.lanes)
        if register not in self.names:  # Then this is a task or a part, and is passed the value.
            self.names[register] = f"%captured{len(self.captured)}"
            self.captured.append(register)
        return Operand(self.names[register], register.dtype, register.lanes)

    def type(self, register: Register) -> str:
        return "ptr" if register.is_pointer else type_of(register.dtype, register.lanes)

    def typed(self, register: Register) -> str:
        return f"{self.type(register)} {self.operand(register).name}"

    def block(self, block: Block) -> list[str]:
        for instruction in block.instructions:
            if is_needed(instruction, self.used):
                name = self._instruction(instruction)
                if name is not None:
                    self.names[instruction.results[0]] = name
        return [self.operand(result).name for result in block.results]

    def _instruction(self, instruction: Instruction) -> str | None:
        """Returns the name of its result, unless it has none or has named them itself."""
        f, op = self.f, instruction.op
        operands = [self.operand(register) for register in instruction.operands]
        if is_opcode(op):
            return self._opcode(op, instruction.results[0], operands)
        match op:
            case "offset":
                return memory.offset(f, *operands)
            case "load":
                return memory.load(f, operands[0], instruction.results[0].lanes, *operands[1:])
            case "store":
                memory.store(f, *operands)
            case "splat":
                return memory.splat(f, operands[0], instruction.results[0].lanes)
            case Shuffle(picks):
                return memory.shuffle(f, operands[0], operands[1], picks)
            case WordProduct():
                assert isinstance(self.target, CpuTarget)
                return emit_word_product(f, op, *operands, target=self.target)
            case Lanes(items):
                return memory.vector_literal(items, instruction.results[0].dtype)
            case "gather":
                return memory.gather(f, *operands)
            case "scatter":
                memory.scatter(f, *operands)
            case "prefetch":
                f.intrinsic("prefetch.p0", "void", f"ptr {operands[0].name}", "i32 0", "i32 2", "i32 1")
            case "for":
                self._for(instruction)
            case "if":
                self._if(instruction)
            case "tasks" | LaunchShape():
                self._parallel(instruction)
            case Callee():
                return call_scalar_extern(f, op, operands)
            case Extern():
                call_extern(f, op, list(map(self.typed, instruction.operands)), "null")
            case "apart":
                self._apart(instruction.blocks[0])
            case "address":
                return f.let(f"ptrtoint {self.typed(instruction.operands[0])} to i64")
            case "retype":
                return operands[0].name
            case "settled":
                return memory.settled(f, operands[0])
            case "threads":
                return _further_threads(f)
            case "zeros":
                f.module.definitions["zeros"] = (
                    f"@zeros = private constant [{_ZEROS_BYTES} x i8] zeroinitializer, align 64"
                )
                return "@zeros"
            case Stack(count):
                name, element = (
                    f.fresh("%stack"),
                    element_type(memory.in_memory(instruction.results[0].dtype)),
                )
                f.lines.insert(1, f"  {name} = alloca [{count} x {element}], align {ALIGNMENT}")
                return name
            case Scratch(is_shared):
                start = self.operand(_SHARED).name if is_shared else self._own_workspace()
                return f.let(f"getelementptr i8, {self.type(instruction.results[0])} {start}, {operands[0]}")
            case (
                "barrier"
                | "exchange"
                | "vector"
                | "pointer"
                | "copy_async"
                | "commit_copies"
                | "keep_order"
                | Shared()
                | Atomic()
                | AwaitCopies()
                | LoadFragments()
                | WarpProduct()
                | WaveProduct()
                | GroupProduct()
                | AwaitProducts()
            ):
                raise AssertionError(f"{instruction.name} is outside a launch")
            case _:
                assert_never(op)
        return None

    def _opcode(self, op: Opcode, result: Register, operands: Sequence[Operand]) -> str:
        if op == "select" and result.is_pointer:
            return self.f.let(f"select {operands[0]}, ptr {operands[1].name}, ptr {operands[2].name}")
        if op == "bitcast" and element_type(result.dtype) == element_type(operands[0].dtype):
            return operands[0].name
        return emit_operation(self.f, op, result.dtype, operands, self.target).name

    def _apart(self, block: Block) -> None:
        part = _PartEmitter(self.f.module, self.f.fresh(f"{self.name}.part"), self.target, self.used)
        part.block(block)
        part.f.do("ret void")
        if _OWN in part.captured:
            self.names[_OWN] = self._own_workspace()
        formal, actual = (", ".join(map(x.typed, part.captured)) for x in (part, self))
        part.f.define(
            part.name, f"internal fastcc void @{part.name}({formal}) noinline {FUNCTION_ATTRIBUTES}"
        )
        self.f.do(f"call fastcc void @{part.name}({actual})")

    def _own_workspace(self) -> str:
        return self.operand(_PRIVATE).name

    def _for(self, instruction: Instruction) -> None:
        count, *state = (self.operand(register).name for register in instruction.operands)
        self.loop("0", count, state, instruction, may_be_empty=instruction.operands[0].bits is None)

    def loop(
        self, start: str, stop: str, state: Sequence[str], instruction: Instruction, *, may_be_empty: bool
    ) -> None:
        f, (body,) = self.f, instruction.blocks
        counter, *carried = body.parameters
        head, after, type = f.fresh("loop"), f.fresh("after"), self.type(counter)
        is_cpu, is_innermost = isinstance(self.target, CpuTarget), not contains(body, "for")
        # LLVM takes a quarter of its time to reduce strength, which x86's addresses let us do simply.
        reduces = isinstance(self.target, CpuTarget) and self.target.architecture == "x86_64"
        steps = {counter: "1"}
        if reduces and is_innermost:
            steps |= {x: self.operand(step).name for x, step in multiples(body, self.used).items()}

        def times(trips: str, x: Register) -> str:
            if trips.isdigit() and steps[x].isdigit():
                return str(int(trips) * int(steps[x]))
            return trips if x is counter or trips == "0" else f.let(f"mul {type} {trips}, {steps[x]}")

        firsts = [times(start, x) for x in steps]
        constants = {x: int(step) for x, step in steps.items() if x is not counter and step.isdigit()}
        tested = next((x for x, step in constants.items() if 0 < step <= _MOST_TESTED_STEP), counter)
        limit = times(stop, tested)
        before = f.block
        if may_be_empty:
            f.do(f"br i1 {f.let(f'icmp slt {type} {start}, {stop}')}, label %{head}, label %{after}")
        else:
            f.do(f"br label %{head}")
        f.begin(head)
        phis, names = len(f.lines), {x: f.fresh("%v") for x in (*steps, *carried)}
        f.lines += [""] * len(names)
        self.names.update(names)
        marker = f.lines[phis] = f"; {head}"
        if is_cpu and not reduces and not is_innermost:
            # LLVM reduces strength only in innermost loops, but would analyse the others' counters too.
            self.names[counter] = f.let(f"freeze {type} {names[counter]}")
        results = self.block(
            replace(body, instructions=[x for x in body.instructions if steps.keys().isdisjoint(x.results)])
        )
        following = {
            x: f.let(f"add {'' if reduces else 'nuw nsw '}{type} {names[x]}, {steps[x]}") for x in steps
        }
        if reduces:  # It hides the counters from LLVM's analyses.
            following = {x: f.let(f"freeze {type} {name}") for x, name in following.items()}
        f.do(f"br i1 {f.let(f'icmp slt {type} {following[tested]}, {limit}')}, label %{head}, label %{after}")
        latch, phis = f.block, f.lines.index(marker, phis)
        for number, (x, first, later) in enumerate(
            zip(names, [*firsts, *state], [*following.values(), *results], strict=True)
        ):
            f.lines[phis + number] = (
                f"  {names[x]} = phi {self.type(x)} [{first}, %{before}], [{later}, %{latch}]"
            )
        f.begin(after)
        for result, first, last in zip(instruction.results, state, results, strict=True):
            skipped = f", [{first}, %{before}]" if may_be_empty else ""
            self.names[result] = f.let(f"phi {self.type(result)} [{last}, %{latch}]{skipped}")

    def _if(self, instruction: Instruction) -> None:
        f = self.f
        labels, after = [f.fresh("then"), f.fresh("else")], f.fresh("after")
        f.do(f"br {self.typed(instruction.operands[0])}, label %{labels[0]}, label %{labels[1]}")
        arrivals = []
        for label, block in zip(labels, instruction.blocks, strict=True):
            f.begin(label)
            arrivals.append([f"[{name}, %{f.block}]" for name in self.block(block)])
            f.do(f"br label %{after}")
        f.begin(after)
        for result, *sources in zip(instruction.results, *arrivals, strict=True):
            self.names[result] = f.let(f"phi {self.type(result)} {', '.join(sources)}")

    def _parallel(self, instruction: Instruction) -> None:
        f = self.f
        task = _TaskEmitter(f.module, f.fresh(f"{self.name}.task"), self.target, self.used)
        task.loop("%begin", "%end", (), instruction, may_be_empty=True)
        task.f.do("ret void")
        closure = f.fresh("%closure")
        f.lines.insert(1, f"  {closure} = alloca [{len(task.captured)} x i64]")
        for number, register in enumerate(task.captured):
            slot = f.let(f"getelementptr i64, ptr {closure}, i64 {number}")
            f.do(f"store {self.typed(register)}, ptr {slot}")
            task.f.lines[1:1] = [
                f"  %field{number} = getelementptr i64, ptr %closure, i64 {number}",
                f"  %captured{number} = load {self.type(register)}, ptr %field{number}",
            ]
        parameters = "ptr %closure, i64 %begin, i64 %end, i64 %worker"
        task.f.define(task.name, f"internal void @{task.name}({parameters}) {FUNCTION_ATTRIBUTES}")
        call_runtime(
            f, "launch", "void", f"ptr @{task.name}", f"ptr {closure}", self.typed(instruction.operands[0])
        )


class _TaskEmitter(Emitter):
    def _own_workspace(self) -> str:
        skipped = self.f.let(f"mul i64 %worker, {self.operand(_PRIVATE_BYTES).name}")
        return self.f.let(f"getelementptr i8, ptr {self.operand(_PRIVATE).name}, i64 {skipped}")


class _PartEmitter(Emitter):
    def _own_workspace(self) -> str:
        return self.operand(_OWN).name
