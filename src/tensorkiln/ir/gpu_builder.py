"""Builds Loops for a GPU: host code that launches, and the code of one thread."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce

from tensorkiln.base.dtypes import DType, unsigned
from tensorkiln.base.targets import MOST_BLOCKS
from tensorkiln.ir.index import Index, Symbol, bounds, ceil_divide, minimum
from tensorkiln.ir.loops import Block, EffectOp, Instruction, LaunchShape, Register, Shared, WarpOp
from tensorkiln.ir.loops_builder import LoopsBuilder, State

# The widest load or store of a thread. Every buffer starts at a multiple of it.
VECTOR_BYTES = 16


class GpuBuilder(LoopsBuilder):
    """Other threads write memory too, so a load never leaves its block, nor passes an effect."""

    def __init__(self, buffers: Sequence[DType], sizes: int, index_type: DType) -> None:
        super().__init__(buffers, sizes)
        self.index_type = index_type
        self.thread: Index = 0  # The running thread's number in its block.
        self.threads = 1
        self.is_resident = False  # Whether `launch` is called from inside a launch.
        self._shared_bytes = self.most_shared_bytes = 0

    def _renew_fence(self) -> None:
        self._fence = len(self._scopes) - 1, next(self._numbers)

    def _append(self, instruction: Instruction) -> None:
        self._scopes[-1].block.instructions.append(instruction)

    def effect(self, op: EffectOp, *operands: Register) -> None:
        super().effect(op, *operands)
        self._renew_fence()

    def _block(
        self, parameters: Sequence[Register], body: Callable[[], State | None], *, leave: str
    ) -> Block:
        def fenced() -> State | None:
            self._renew_fence()
            return body()

        block = super()._block(parameters, fenced, leave=leave)
        self._renew_fence()
        return block

    @contextmanager
    def narrow_indices(self) -> Iterator[None]:
        """Inside, indices have 32 bits. The caller has made sure that they and the symbols fit."""
        wide, self.index_type = self._atoms, DType.I32
        self._atoms = {
            atom: self.apply("convert", x, dtype=DType.I32)
            for atom, x in wide.items()
            if isinstance(atom, Symbol)
        }
        yield
        self._atoms, self.index_type = wide, DType.I64

    def launch(self, blocks: Index, threads: int, body: Callable[[Index], object]) -> None:
        """`body` takes the block's number. Beyond the largest grid, each block takes several turns."""
        if bounds(blocks)[1] <= 0:
            return
        if self.is_resident:
            assert threads == self.threads
            self._take_turns(blocks, body)
            return
        grid = minimum(blocks, MOST_BLOCKS)
        count = self.index(grid)
        block, block_register = self._counter(minimum(bounds(blocks)[1], MOST_BLOCKS))
        self.thread, thread_register = self._counter(threads)
        self.threads = threads
        self._shared_bytes = self.most_shared_bytes = 0

        def turn(number: Index) -> None:
            body(number * MOST_BLOCKS + block)
            if self.most_shared_bytes:
                self.barrier()

        def run() -> None:
            if grid == blocks:
                body(block)
            else:
                self.loop(ceil_divide(blocks - block, MOST_BLOCKS), turn)

        code = self._block([block_register, thread_register], run, leave="nothing")
        self._append(Instruction(LaunchShape(threads, self.most_shared_bytes), (), (count,), (code,)))

    @contextmanager
    def within_one_block(self) -> Iterator[None]:
        """Inside, the running block does the work of each launch itself, which must ask for its threads."""
        self.is_resident = True
        yield
        self.is_resident = False

    def _take_turns(self, blocks: Index, body: Callable[[Index], object]) -> None:
        def turn(number: Index) -> None:
            most, self.most_shared_bytes = self.most_shared_bytes, 0
            with self.borrowing_shared():
                body(number)
            if self.most_shared_bytes and blocks != 1:
                self.barrier()
            self.most_shared_bytes = max(self.most_shared_bytes, most)

        self.loop(blocks, turn)
        self.barrier()

    def shared(self, dtype: DType, count: int) -> Register:
        """Uninitialised memory that the block's threads share."""
        start = self._shared_bytes
        self._shared_bytes += -(-count * dtype.itemsize // VECTOR_BYTES) * VECTOR_BYTES
        self.most_shared_bytes = max(self.most_shared_bytes, self._shared_bytes)
        return self.pure(Shared(start), [], dtype, is_pointer=True)

    @contextmanager
    def borrowing_shared(self) -> Iterator[None]:
        """Shared memory taken inside is given back, so a barrier must follow its last use."""
        before = self._shared_bytes
        yield
        self._shared_bytes = before

    def keep_shared(self) -> None:
        """What is taken from now on lies beyond all that was borrowed."""
        self._shared_bytes = self.most_shared_bytes

    def barrier(self) -> None:
        self.effect("barrier")

    def exchange(self, x: Register, lane: Register) -> Register:
        """The `x` of another lane of the warp, moved in 32-bit words."""
        if x.dtype is DType.BOOL or x.dtype.bits < 8:
            wide = DType.F32 if x.dtype.is_float else DType.I32
            return self.apply(
                "convert", self.exchange(self.apply("convert", x, dtype=wide), lane), dtype=x.dtype
            )
        bits = self.apply("bitcast", x, dtype=unsigned(x.dtype.bits))
        moved = self._exchange_word(bits, lane)
        if x.dtype.bits == 64:
            half = self.constant(32, DType.U64)
            high = self._exchange_word(self.apply("shift_right_logical", bits, half), lane)
            moved = self.apply("or", moved, self.apply("shift_left", high, half))
        return self.apply("bitcast", moved, dtype=x.dtype)

    def _exchange_word(self, x: Register, lane: Register) -> Register:
        operands = self.apply("convert", x, dtype=DType.U32), self.apply("convert", lane, dtype=DType.I32)
        result = Register(DType.U32, 1, len(self._scopes) - 1)
        self._append(Instruction("exchange", (result,), operands))
        return self.apply("convert", result, dtype=x.dtype)

    def together(self, op: WarpOp, operands: State, like: State) -> State:
        """Its results have the types of `like`."""
        results = tuple(Register(x.dtype, 1, len(self._scopes) - 1) for x in like)
        self._append(Instruction(op, results, tuple(operands)))
        return results

    def vector(self, scalars: Sequence[Register]) -> Register:
        return (
            scalars[0] if len(scalars) == 1 else self.pure("vector", scalars, scalars[0].dtype, len(scalars))
        )

    def scalars(self, x: Register) -> list[Register]:
        return [self.shuffle(x, x, [lane]) for lane in range(x.lanes)]

    def all_hold(self, guards: Sequence[Index]) -> Register:
        conditions = [self.holds(guard) for guard in guards if bounds(guard)[0] < 0]
        return (
            reduce(partial(self.apply, "and"), conditions) if conditions else self.constant(True, DType.BOOL)
        )

    def when_all(self, guards: Sequence[Index], state: State, body: Callable[[], State | None]) -> State:
        """As `when`, if every guard is at least zero."""
        if any(bounds(guard)[1] < 0 for guard in guards):
            return state
        condition = self.all_hold(guards)
        return self.when(0 if condition.bits else condition, state, body)
