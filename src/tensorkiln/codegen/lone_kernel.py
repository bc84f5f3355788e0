"""Elementwise steps as one GPU function that needs no host program, and that a grid of any size completes.

What the host would work out, each thread works out for itself, and a launch becomes a loop over its blocks.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from tensorkiln.base import abi
from tensorkiln.base.dtypes import DType
from tensorkiln.base.options import Options
from tensorkiln.base.targets import GpuTarget
from tensorkiln.codegen.blocks import used_registers
from tensorkiln.codegen.launches import DeviceEmitter, with_float_mode
from tensorkiln.codegen.runtime_calls import emit_size
from tensorkiln.codegen.writer import Module, Operand
from tensorkiln.ir.index import Atom, Symbol
from tensorkiln.ir.loops import Instruction, LaunchShape, Procedure
from tensorkiln.ir.plan import Copy, Launch, Place, Space

_AMD_GRID_OFFSET = 12  # In an HSA dispatch packet, of the number of threads along x.


def emit_lone_kernel(
    name: str,
    steps: Sequence[Launch[Place] | Copy[Place]],
    procedures: Mapping[str, Procedure],
    counts: tuple[int, int],
    sizes: Sequence[Sequence[int]],
    target: GpuTarget,
    options: Options,
) -> str:
    """Its parameters are the `counts` arguments and results, then one for each of `sizes`.

    Each of those lists the symbols that have its value. `procedures` are by fingerprint, with `options.tile`
    threads in a block. No step may read what another writes.
    """
    used = set().union(*(used_registers(procedure.body) for procedure in procedures.values()))
    emitter = _LoneEmitter(Module(), name, target, used)
    emitter.threads, pointer = options.tile, emitter.dialect.global_pointer
    symbols: dict[Atom, str] = {Symbol(x): f"%size{n}" for n, equal in enumerate(sizes) for x in equal}

    def address(place: Place) -> str:
        return f"%buffer{place.at + (counts[0] if place.space is Space.RESULT else 0)}"

    for step in steps:
        if isinstance(step, Copy):
            emitter.copy(address(step.to), address(step.source), emit_size(emitter.f, step.nbytes, symbols))
            continue
        body = procedures[step.kernel.fingerprint].body
        given = [*map(address, (*step.inputs, *step.outputs))]
        given += [emit_size(emitter.f, size, symbols) for size in step.sizes]
        emitter.names = dict(zip(body.parameters, given, strict=True))
        emitter.block(body)
    emitter.f.do("ret void")
    parameters = [(pointer, f"%buffer{n}") for n in range(sum(counts))]
    parameters += [("i64", f"%size{n}") for n in range(len(sizes))]
    parameters += [("i64", "%blocks")] * (target.platform == "gpu-sim")  # Its threads cannot ask.
    emitter.dialect.define(parameters, options.tile)
    return with_float_mode(emitter.f.module.text().replace('"amdgpu-no-dispatch-ptr" ', ""), options)


class _LoneEmitter(DeviceEmitter):
    threads: int

    def _wide(self, number: str) -> str:
        return self.f.let(f"zext i32 {number} to i64")

    def _blocks(self) -> str:
        f = self.f
        assert isinstance(self.target, GpuTarget)
        if self.target.platform == "cuda":
            return self._wide(f.intrinsic("nvvm.read.ptx.sreg.nctaid.x", "i32"))
        if self.target.platform == "gpu-sim":
            return "%blocks"
        packet = f.intrinsic("amdgcn.dispatch.ptr", "ptr addrspace(4)")
        field = f.let(f"getelementptr i8, ptr addrspace(4) {packet}, i64 {_AMD_GRID_OFFSET}")
        return self._wide(f.let(f"udiv i32 {f.let(f'load i32, ptr addrspace(4) {field}')}, {self.threads}"))

    def _repeat(self, first: str, step: str, stop: str, body: Callable[[str], None]) -> None:
        f, before = self.f, self.f.block
        head, turn, latch, after = map(f.fresh, ("head", "turn", "latch", "after"))
        number, following = f.fresh("%number"), f.fresh("%number")
        f.do(f"br label %{head}")
        f.begin(head)
        f.do(f"{number} = phi i64 [{first}, %{before}], [{following}, %{latch}]")
        f.do(f"br i1 {f.let(f'icmp slt i64 {number}, {stop}')}, label %{turn}, label %{after}")
        f.begin(turn)
        body(number)
        f.do(f"br label %{latch}")
        f.begin(latch)
        f.do(f"{following} = add i64 {number}, {step}")
        f.do(f"br label %{head}")
        f.begin(after)

    def _parallel(self, instruction: Instruction) -> None:
        f, (body,), count = self.f, instruction.blocks, self.operand(instruction.operands[0])
        assert isinstance(instruction.op, LaunchShape) and instruction.op.threads == self.threads

        def turn(block: str) -> None:
            numbers = block, self._wide(self.dialect.number("thread"))
            for register, x in zip(body.parameters, numbers, strict=True):
                self.names[register] = f.let(f"trunc i64 {x} to i32") if register.dtype is DType.I32 else x
            self.block(body)

        stop = self._wide(count.name) if count.dtype is DType.I32 else count.name
        self._repeat(self._wide(self.dialect.number("block")), self._blocks(), stop, turn)

    def copy(self, to: str, source: str, nbytes: str) -> None:
        f, pointer = self.f, self.dialect.global_pointer

        def turn(number: str) -> None:
            places = [f.let(f"getelementptr i8, {pointer} {base}, i64 {number}") for base in (source, to)]
            for place, kind in zip(places, (abi.ACCESS_READ, abi.ACCESS_WRITE), strict=True):
                self.dialect.announce(Operand(place, DType.U8, 1), 1, kind)
            f.do(f"store i8 {f.let(f'load i8, {pointer} {places[0]}')}, {pointer} {places[1]}")

        block, thread = (self._wide(self.dialect.number(of)) for of in ("block", "thread"))
        first = f.let(f"add i64 {f.let(f'mul i64 {block}, {self.threads}')}, {thread}")
        self._repeat(first, f.let(f"mul i64 {self._blocks()}, {self.threads}"), nbytes, turn)
