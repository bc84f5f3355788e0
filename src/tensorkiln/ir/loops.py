"""The Loops level: how a kernel runs. Structured SSA with explicit vectors, masks and memory.

An instruction's `op` is an opcode, applied to operands of equal lanes, or a class below, or:

    splat x                      x in every lane
    offset pointer, count        the pointer moved by that many elements
    load pointer [, mask]        consecutive elements; lanes that are masked off read as zero
    store pointer, x [, mask]
    gather pointer, offsets, mask
    scatter pointer, offsets, x, mask
    prefetch pointer             a hint: the address need not be valid
    address pointer              the pointer as a u64
    settled x                    x, with a hint: it is made as well as it can be, so do not look into it
    retype pointer               the same address, for elements of another type
    zeros                        a pointer to a vector's worth of readable zeros
    threads                      the value of `FURTHER_THREADS`, as an i64; not inside a task
    for count, state...          a serial loop; its block takes the trip's number and the state
    tasks count                  a parallel loop; its block takes the task's number
    apart                        runs its block as a function of its own, which has all the registers
    if condition                 runs its first block, or else its second

For a GPU, the body is host code that only computes sizes and launches. These are for GPUs alone:

    barrier                      waits for the block's threads, and shows them each other's stores
    exchange x, lane             the u32 that this lane of the warp gives; the whole warp must take part
    vector x...                  the vector of these scalars; in memory, one is aligned to its whole size
    copy_async to, from, flag    starts to copy 16 bytes to shared memory, or zeros unless the flag is set
    commit_copies                closes a group of this thread's copies
    keep_order                   a hint: move no instruction across this point
    pointer address              the reverse of `address`, for device memory
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from tensorkiln.base.dtypes import DType
from tensorkiln.ir.externs import Callee, Extern
from tensorkiln.ir.index import Index, Var
from tensorkiln.ir.opcodes import Combiner, Opcode

FURTHER_THREADS = Var("further_threads", 1024)  # How many may share a call's tasks with its caller.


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


@dataclass(frozen=True, slots=True)
class Lanes:
    """The vector of these bit patterns."""

    items: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Shuffle:
    """Lane i is lane `picks[i]` of the two operands joined; a scalar if there is one."""

    picks: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class WordProduct:
    """In each lane, adds the products of the numbers in a left and a right u32 to a sum. For a CPU.

    They are pairs of bf16; or the left are signed bytes, and the right ones are as `factors` says: "small"
    are from 0 to 127, and "bounded" from -127 to 127.
    """

    factors: Literal["unsigned", "small", "signed", "bounded", "halves"]


@dataclass(frozen=True, slots=True)
class Stack:
    """A pointer to elements of the running thread's own."""

    count: int


@dataclass(frozen=True, slots=True)
class Scratch:
    """A pointer to the operand's byte of the workspace's shared part, or of the thread's private one."""

    is_shared: bool


@dataclass(frozen=True, slots=True)
class Shared:
    """A pointer to this byte of a GPU block's shared memory."""

    start: int


@dataclass(frozen=True, slots=True)
class Atomic:
    """Operands: a pointer to a GPU's memory, and a value to combine into it."""

    combiner: Combiner


@dataclass(frozen=True, slots=True)
class AwaitCopies:
    """Waits for this thread's groups of copies, but for the latest so many."""

    pending: int


@dataclass(frozen=True, slots=True)
class LoadFragments:
    """A warp reads four matrices of 8 x 16 bytes; each thread points to one line, and gets a u32 of each."""

    is_transposed: bool


@dataclass(frozen=True, slots=True)
class WarpProduct:
    """Adds 32 bytes of terms to a warp's 16 x 8 sums. Operands: 4 u32 of the left, 2 of the right, 4 sums."""

    dtype: DType  # The bits of an f32 are rounded to TF32.


@dataclass(frozen=True, slots=True)
class WaveProduct:
    """Adds to the 16 x 16 sums of AMD's wave. Operands: u32 of the left, as many of the right, the sums."""

    dtype: DType


@dataclass(frozen=True, slots=True)
class GroupProduct:
    """Four warps start to add to 64 rows of sums. Operands: two descriptors (u64) a step, then the sums.

    Until an `AwaitProducts`, its results may only be the sums of another such product.
    """

    dtype: DType
    is_transposed: tuple[bool, bool]
    steps: int


@dataclass(frozen=True, slots=True)
class AwaitProducts:
    """Passes the sums on, once all but the latest so many of the group's products are done."""

    pending: int


class LaunchShape(NamedTuple):
    """Runs as many GPU blocks as the operand says. Its block takes the block and thread numbers."""

    threads: int  # In each block.
    shared_bytes: int
    cluster: int = 1  # Blocks in each cluster; 1 for no clusters.


# A `Callee` is the user's scalar function, on each lane. An `Extern` is the user's function of pointers and
# sizes; a kernel takes its block, its thread and shared memory first.
ValueOp: TypeAlias = (
    Opcode
    | Literal["splat", "offset", "load", "gather", "address", "zeros", "threads", "settled"]
    | Literal["exchange", "vector", "pointer", "retype"]
    | Lanes
    | Shuffle
    | WordProduct
    | Callee
    | Stack
    | Scratch
    | Shared
)
EffectOp: TypeAlias = (
    Literal["store", "scatter", "prefetch", "barrier", "copy_async", "commit_copies", "keep_order"]
    | Extern
    | Atomic
    | AwaitCopies
)
# Whole warps take part in these, which stay where they are put.
WarpOp: TypeAlias = LoadFragments | WarpProduct | WaveProduct | GroupProduct | AwaitProducts
ControlOp: TypeAlias = Literal["for", "tasks", "if", "apart"] | LaunchShape

_NAMES: dict[type, str] = {Callee: "call", Extern: "invoke", LaunchShape: "launch"}


class Instruction(NamedTuple):
    op: ValueOp | EffectOp | WarpOp | ControlOp
    results: tuple[Register, ...]
    operands: tuple[Register, ...]
    blocks: tuple[Block, ...] = ()

    @property
    def name(self) -> str:
        kind = type(self.op)
        return self.op if isinstance(self.op, str) else _NAMES.get(kind, kind.__name__.lower())


@dataclass(eq=False)
class Block:
    parameters: tuple[Register, ...] = ()
    instructions: list[Instruction] = field(default_factory=list)
    results: tuple[Register, ...] = ()


@dataclass(frozen=True)
class Procedure:
    """A scheduled kernel. Its parameters are the buffers, then the run-time sizes."""

    body: Block
    # The workspace: one shared part, then a private part for each thread. In terms of the sizes and threads.
    shared_bytes: Index
    private_bytes: Index
