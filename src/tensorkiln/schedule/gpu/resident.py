"""A resident loop: one block runs each kernel's blocks in turn, with a barrier where a launch would be."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from tensorkiln.base.dtypes import DType
from tensorkiln.ir.gpu_builder import VECTOR_BYTES
from tensorkiln.ir.index import Index, bounds
from tensorkiln.ir.kernel import Kernel
from tensorkiln.ir.loops import Register
from tensorkiln.ir.loops_builder import State
from tensorkiln.ir.resident import ResidentLoop
from tensorkiln.ir.scalar import Buffer
from tensorkiln.schedule.gpu import tuning
from tensorkiln.schedule.gpu.points import Context, in_memory
from tensorkiln.schedule.gpu.spaces import Team, deal
from tensorkiln.schedule.resident import Runner


def launch_resident(
    context: Context, kernel: ResidentLoop, launch_part: Callable[[Context, Kernel], None], room: int
) -> None:
    """The smallest buffers, up to `room` bytes in all, are copied to shared memory meanwhile."""
    b = context.b
    sizes = [bounds(buffer.size)[1] for buffer in (*kernel.inputs, *kernel.outputs)]

    def run_part(part: Kernel, pointers: dict[Buffer, Register]) -> None:
        pointers = {x: b.retyped(pointer, in_memory(x.dtype)) for x, pointer in pointers.items()}
        launch_part(replace(context, pointers=pointers), part)

    def run(_: Index) -> None:
        homes, left = list(b.buffers), room
        for number in sorted(range(len(sizes)), key=sizes.__getitem__):
            if (left := left - sizes[number] - VECTOR_BYTES) >= 0:
                homes[number] = b.shared(DType.U8, sizes[number])
        moved = [number for number, home in enumerate(homes) if home is not b.buffers[number]]
        for number in moved:
            _copy(context, homes[number], b.buffers[number], sizes[number])
        b.barrier()
        with b.within_one_block():
            Runner(b, homes, run_part, b.barrier).steps([kernel.loop])
        for number in moved:
            if number >= len(kernel.inputs):
                _copy(context, b.buffers[number], homes[number], sizes[number])

    b.launch(1, tuning.BLOCK_THREADS, run)


def _copy(context: Context, to: Register, source: Register, nbytes: int) -> None:
    b, dtype = context.b, DType.U8 if nbytes % 4 else DType.U32

    def move(numbers: Sequence[Index], state: State) -> State:
        places = (b.address(b.retyped(pointer, dtype), numbers[0]) for pointer in (to, source))
        b.store(next(places), b.load(next(places)))
        return state

    deal(b, nbytes // dtype.itemsize, Team(b.threads, b.thread), (), move)
