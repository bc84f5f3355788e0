"""A resident loop: its smallest buffers move to the stack, from which LLVM takes them into registers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from tensorkiln.base.dtypes import DType, unsigned
from tensorkiln.ir.index import bounds
from tensorkiln.ir.kernel import Kernel
from tensorkiln.ir.loops import Register
from tensorkiln.ir.loops_builder import LoopsBuilder
from tensorkiln.ir.resident import ResidentLoop
from tensorkiln.ir.scalar import Buffer
from tensorkiln.schedule.cpu.point import Context
from tensorkiln.schedule.resident import Runner

_SCALAR_BYTES = (1, 2, 4, 8)


def run_resident(
    context: Context, kernel: ResidentLoop, run_kernel: Callable[[Context, Kernel], None]
) -> None:
    b, homes = context.b, list(context.b.buffers)
    sizes = [bounds(buffer.size)[1] for buffer in (*kernel.inputs, *kernel.outputs)]
    moved = [number for number, size in enumerate(sizes) if size in _SCALAR_BYTES]
    for number in moved:
        homes[number] = b.allocate(DType.U8, sizes[number])
        _copy(b, homes[number], b.buffers[number], sizes[number])

    def run_part(part: Kernel, pointers: dict[Buffer, Register]) -> None:
        run_kernel(replace(context, pointers=pointers, fresh={*part.outputs, *part.temporaries}), part)

    Runner(b, homes, run_part).steps([kernel.loop])
    for number in moved:
        if number >= len(kernel.inputs):
            _copy(b, b.buffers[number], homes[number], sizes[number])


def _copy(b: LoopsBuilder, to: Register, source: Register, nbytes: int) -> None:
    with b.fence():
        b.store(b.retyped(to, unsigned(8 * nbytes)), b.load(b.retyped(source, unsigned(8 * nbytes))))
