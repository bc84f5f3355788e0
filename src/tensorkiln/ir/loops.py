"""The Loops level: how a kernel runs. Structured SSA with explicit vectors, masks and memory.

An instruction's `op` is one of `OPCODES`, applied to operands of equal lanes, or:

    splat x                      x in every lane
    lanes                        the vector of the numbers in `detail`
    shuffle x, y                 lane i is lane `detail[i]` of x and y joined; a scalar if there is one
    offset pointer, count        the pointer moved by that many elements
    load pointer [, mask]        consecutive elements; lanes that are masked off read as zero
    store pointer, x [, mask]
    gather pointer, offsets, mask
    scatter pointer, offsets, x, mask
    call x...                    the user's scalar function `detail`, on each lane
    invoke pointer..., size...   the user's function `detail`; a kernel takes block, thread and shared first
    prefetch pointer             a hint: the address need not be valid
    vacate                       a hint: keep nothing in vector registers across this point
    address pointer              the pointer as a u64
    zeros                        a pointer to a vector's worth of readable zeros
    stack                        `detail` elements of the running thread's own
    scratch bytes                a pointer into the workspace: the `shared` or the thread's `private` part
    for count, state...          a serial loop; its block takes the trip's number and the state
    tasks count                  a parallel loop; its block takes the task's number
    if condition                 runs its first block, or else its second

For a GPU, the body is host code that only computes sizes and launches. These are for GPUs alone:

    launch blocks                runs a grid of shape `detail`; its block takes the block and thread numbers
    shared                       a pointer to byte `detail` of the block's shared memory
    barrier                      waits for the block's threads, and shows them each other's stores
    exchange x, lane             the u32 that this lane of the warp gives; the whole warp must take part
    atomic pointer, x            combines x into memory with the opcode `detail`
    vector x...                  the vector of these scalars; in memory, one is aligned to its whole size
    pointer address              the reverse of `address`, for device memory
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensorkiln.base.dtypes import DType
from tensorkiln.ir.index import Index


class Register:
    """A scalar, a vector, or a pointer to elements of `dtype`."""

    __slots__ = ("bits", "depth", "dtype", "is_pointer", "lanes")

    def __init__(
        self, dtype: DType, lanes: int, depth: int, bits: int | None = None, is_pointer: bool = False
    ) -> None:
        self.dtype = dtype
        self.lanes = lanes
        self.depth = depth  # How many blocks lie around its definition.
        self.bits = bits  # Set for a constant, which no instruction defines.
        self.is_pointer = is_pointer


class Instruction(NamedTuple):
    op: str
    results: tuple[Register, ...]
    operands: tuple[Register, ...]
    detail: Any = None
    blocks: tuple[Block, ...] = ()


@dataclass(eq=False)
class Block:
    parameters: tuple[Register, ...] = ()
    instructions: list[Instruction] = field(default_factory=list)
    results: tuple[Register, ...] = ()


class LaunchShape(NamedTuple):
    threads: int  # In each block.
    shared_bytes: int
    cluster: int = 1  # Blocks in each cluster; 1 for no clusters.


@dataclass(frozen=True)
class Procedure:
    """A scheduled kernel. Its parameters are the buffers, then the run-time sizes."""

    body: Block
    # The workspace: one shared part, then a private part for each thread. In terms of the sizes.
    shared_bytes: Index
    private_bytes: Index
