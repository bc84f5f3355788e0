"""Builds Loops. Equal instructions are shared, and each is placed outside every loop that it can leave.

This is why generated code needs almost none of LLVM's optimiser.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count as counter
from operator import attrgetter
from typing import TypeAlias

from tensorkiln.base.abi import ALIGNMENT
from tensorkiln.base.dtypes import DType
from tensorkiln.ir.externs import Callee
from tensorkiln.ir.index import Atom, Binary, Index, Sum, Symbol, Var, bounds, ceil_divide, leaves, total
from tensorkiln.ir.loops import (
    FURTHER_THREADS,
    Block,
    ControlOp,
    EffectOp,
    Instruction,
    Lanes,
    Procedure,
    Register,
    Scratch,
    Shuffle,
    Stack,
    ValueOp,
)
from tensorkiln.ir.opcodes import COMPARISONS, Opcode
from tensorkiln.ir.scalar import to_bits

State: TypeAlias = Sequence[Register]

# Threads may have small stacks, so larger temporaries go to the workspace.
_STACK_ITEM_BYTES = 8 * 1024
_STACK_TOTAL_BYTES = 40 * 1024
# A load stalls behind a recent store to the same place in another page, so large blocks start out of step.
_PAGE_BYTES = 4096
_STAGGER_BYTES = 7 * ALIGNMENT * 4


@dataclass(eq=False)
class _Scope:
    block: Block
    floor: int  # Nothing is moved out to a depth below this.
    visible: int  # Nothing below this depth is reused: a task recomputes rather than captures.
    known: dict[object, Register] = field(default_factory=dict)
    sums: dict[object, list[Register]] = field(default_factory=dict)  # By an index's terms.


class LoopsBuilder:
    index_type = DType.I64

    def __init__(self, buffers: Sequence[DType], sizes: int) -> None:
        self.buffers = tuple(Register(dtype, 1, 0, is_pointer=True) for dtype in buffers)
        self._atoms: dict[Atom, Register] = {Symbol(n): Register(DType.I64, 1, 0) for n in range(sizes)}
        self._scopes = [_Scope(Block((*self.buffers, *self._atoms.values())), 0, 0)]
        self._constants: dict[tuple[int, DType, int], Register] = {}
        self._numbers = counter()
        self._fence = (0, next(self._numbers))
        self._stack_bytes = 0
        self.lanes_in: dict[Register, Index] = {}  # For each mask from `first_lanes`, how many it has.
        self._workspace: dict[str, Index] = {"shared": 0, "private": 0}

    def finish(self) -> Procedure:
        return Procedure(self._scopes[0].block, self._workspace["shared"], self._workspace["private"])

    # Values

    def bits(self, bits: int, dtype: DType, lanes: int = 1) -> Register:
        if (bits, dtype, lanes) not in self._constants:
            self._constants[bits, dtype, lanes] = Register(dtype, lanes, 0, bits)
        return self._constants[bits, dtype, lanes]

    def constant(self, number: int | float, dtype: DType, lanes: int = 1) -> Register:
        is_plain = dtype is DType.I64 and isinstance(number, int) and 0 <= number < 1 << 63
        return self.bits(int(number) if is_plain else to_bits(number, dtype), dtype, lanes)

    def pure(
        self,
        op: ValueOp,
        operands: Sequence[Register],
        dtype: DType,
        lanes: int = 1,
        *,
        is_pointer: bool = False,
        reads_memory: bool = False,
    ) -> Register:
        top = self._scopes[-1]
        needed = top.visible
        for operand in operands:
            if operand.depth > needed:
                needed = operand.depth
        key = (op, *operands, dtype, lanes, self._fence[1] if reads_memory else 0)
        for scope in self._scopes[needed:]:
            if key in scope.known:
                return scope.known[key]
        depth = max(needed, top.floor, self._fence[0] if reads_memory else 0)
        result = Register(dtype, lanes, depth, None, is_pointer)
        self._scopes[depth].block.instructions.append(Instruction(op, (result,), tuple(operands)))
        self._scopes[depth].known[key] = result
        return result

    def effect(self, op: EffectOp, *operands: Register) -> None:
        self._scopes[-1].block.instructions.append(Instruction(op, (), operands))

    def call(self, callee: Callee, operands: Sequence[Register]) -> Register:
        lanes, dtype = max(operand.lanes for operand in operands), callee.extern.results[callee.result]
        return self.pure(callee, [self.splat(operand, lanes) for operand in operands], dtype, lanes)

    def apply(self, op: Opcode, *operands: Register, dtype: DType | None = None) -> Register:
        """An opcode. Scalars among vectors are splatted."""
        last, lanes, is_mixed = operands[-1], operands[0].lanes, False
        for operand in operands:
            if operand.lanes != lanes:
                lanes, is_mixed = max(lanes, operand.lanes), True
        if dtype is None:
            dtype = DType.BOOL if op in COMPARISONS else last.dtype
        elif dtype is last.dtype and op in ("convert", "bitcast"):
            return last
        if op == "select" and operands[0].bits is not None:
            return self.splat(operands[1] if operands[0].bits else last, lanes)
        if is_mixed:
            operands = tuple(self.splat(operand, lanes) for operand in operands)
        return self.pure(op, operands, dtype, lanes, is_pointer=last.is_pointer)

    def splat(self, x: Register, lanes: int) -> Register:
        if x.lanes == lanes:
            return x
        return (
            self.pure("splat", [x], x.dtype, lanes) if x.bits is None else self.bits(x.bits, x.dtype, lanes)
        )

    def lanes(self, numbers: Sequence[int], dtype: DType) -> Register:
        return self.pure(Lanes(tuple(to_bits(n, dtype) for n in numbers)), [], dtype, len(numbers))

    def shuffle(self, x: Register, y: Register, picks: Sequence[int]) -> Register:
        if x.lanes == 1:
            return self.splat(x, len(picks))
        if list(picks) == list(range(x.lanes)):
            return x
        return self.pure(Shuffle(tuple(picks)), [x, y], x.dtype, len(picks))

    def first_lanes(self, count: Index, lanes: int) -> Register | None:
        """The mask of the first `count` lanes, or None if that is all of them."""
        if bounds(count)[0] >= lanes:
            return None
        if isinstance(count, int):
            mask = self.lanes([lane < count for lane in range(lanes)], DType.BOOL)
        else:
            limit = self.apply("convert", self.index(count), dtype=DType.I32)
            mask = self.apply("lt", self.lanes(range(lanes), DType.I32), limit)
        self.lanes_in[mask] = count
        return mask

    # Indices

    def _parts_by_depth(self, index: Index) -> list[Register]:
        """Partial sums, outermost first and the constant last, so that each can be hoisted."""
        if isinstance(index, int):
            return [self.constant(index, self.index_type)] if index else []
        known = self._scopes[-1].sums
        if (parts := known.get(index.terms)) is None:
            parts = known[index.terms] = self._sum_by_depth(index)
        return [*parts, self.constant(index.constant, self.index_type)] if index.constant else parts

    def _sum_by_depth(self, index: Sum) -> list[Register]:
        by_depth: dict[int, Register] = {}
        for atoms, scale in index.terms:
            factors = sorted(map(self._atom, atoms), key=attrgetter("depth"))
            term = (
                factors[0]
                if scale == 1
                else self.apply("mul", factors[0], self.constant(scale, self.index_type))
            )
            for factor in factors[1:]:
                term = self.apply("mul", term, factor)
            earlier = by_depth.get(term.depth)
            by_depth[term.depth] = term if earlier is None else self.apply("add", earlier, term)
        return [by_depth[depth] for depth in sorted(by_depth)]

    def index(self, index: Index) -> Register:
        first, *others = self._parts_by_depth(index) or [self.constant(0, self.index_type)]
        for other in others:
            first = self.apply("add", first, other)
        return first

    def _atom(self, atom: Atom) -> Register:
        if isinstance(atom, Binary):
            return self.index_operation(atom, self.index(atom.left), self.index(atom.right))
        return self._atoms[atom]

    def index_operation(self, atom: Binary, left: Register, right: Register) -> Register:
        """Computes the atom from its two sides."""
        if atom.op in ("min", "max"):
            return self.apply(atom.op, left, right)
        signed = left.dtype
        if bounds(atom.left)[0] >= 0:
            unsigned = DType.U64 if signed is DType.I64 else DType.U32
            sides = [
                self.apply("bitcast", x, dtype=unsigned) if x.bits is None else self.bits(x.bits, unsigned)
                for x in (left, right)
            ]
            return self.apply(
                "bitcast", self.apply("div" if atom.op == "div" else "rem", *sides), dtype=signed
            )
        remainder = self.apply("rem", left, right)
        is_negative = self.apply("lt", remainder, self.constant(0, signed))
        if atom.op == "mod":
            return self.apply("select", is_negative, self.apply("add", remainder, right), remainder)
        return self.apply(
            "sub", self.apply("div", left, right), self.apply("convert", is_negative, dtype=signed)
        )

    def holds(self, condition: Index) -> Register:
        return self.apply("ge", self.index(condition), self.constant(0, self.index_type))

    # Memory

    def offset(self, pointer: Register, count: Register) -> Register:
        return self.pure("offset", [pointer, count], pointer.dtype, is_pointer=True)

    def retyped(self, pointer: Register, dtype: DType) -> Register:
        return pointer if pointer.dtype is dtype else self.pure("retype", [pointer], dtype, is_pointer=True)

    def address(self, pointer: Register, index: Index) -> Register:
        for part in self._parts_by_depth(index):
            pointer = self.offset(pointer, part)
        return pointer

    @contextmanager
    def fence(self) -> Iterator[None]:
        """Loads made inside see all earlier stores. They must not depend on stores made inside."""
        outer, self._fence = self._fence, (len(self._scopes) - 1, next(self._numbers))
        yield
        self._fence = outer[0], next(self._numbers)

    def load(self, pointer: Register, lanes: int = 1, mask: Register | None = None) -> Register:
        operands = [pointer] if mask is None else [pointer, mask]
        return self.pure("load", operands, pointer.dtype, lanes, reads_memory=True)

    def store(self, pointer: Register, x: Register, mask: Register | None = None) -> None:
        self.effect("store", pointer, x, *(() if mask is None else (mask,)))

    def allocate(self, dtype: DType, count: Index, *, shared: bool = False) -> Register:
        """Uninitialised memory of the running thread's own, or one block for all threads."""
        nbytes = ceil_divide(count * dtype.itemsize, ALIGNMENT) * ALIGNMENT
        room = min(_STACK_ITEM_BYTES, _STACK_TOTAL_BYTES - self._stack_bytes)
        if isinstance(count, int) and isinstance(nbytes, int) and not shared and nbytes <= room:
            self._stack_bytes += nbytes
            pointer = Register(dtype, 1, self._scopes[-1].visible, is_pointer=True)
            self._scopes[pointer.depth].block.instructions.append(Instruction(Stack(count), (pointer,), ()))
            return pointer
        assert all(isinstance(x, Symbol) for x in leaves(nbytes) - {FURTHER_THREADS}), (
            "it must be known at once"
        )
        if isinstance(nbytes, int) and nbytes >= 4 * _PAGE_BYTES:
            nbytes += (_STAGGER_BYTES - nbytes) % _PAGE_BYTES
        part = "shared" if shared else "private"
        start, self._workspace[part] = self._workspace[part], total((self._workspace[part], nbytes))
        return self.pure(Scratch(shared), [self.index(start)], dtype, is_pointer=True)

    # Control flow

    def _block(
        self, parameters: Sequence[Register], body: Callable[[], State | None], *, leave: str
    ) -> Block:
        """`leave` says what may pass the block's edge: `work` (it is hoisted), `values` or `nothing`."""
        outer, depth = self._scopes[-1], len(self._scopes)
        floor = outer.floor if leave == "work" else depth
        scope = _Scope(Block(tuple(parameters)), floor, depth if leave == "nothing" else outer.visible)
        self._scopes.append(scope)
        scope.block.results = tuple(body() or ())
        self._scopes.pop()
        return scope.block

    def _control(self, op: ControlOp, operands: Sequence[Register], state: State, *blocks: Block) -> State:
        results = tuple(Register(x.dtype, x.lanes, len(self._scopes) - 1, None, x.is_pointer) for x in state)
        self._scopes[-1].block.instructions.append(Instruction(op, results, tuple(operands), blocks))
        return results

    def _counter(self, count: Index) -> tuple[Index, Register]:
        var = Var(f"t{next(self._numbers)}", count)
        self._atoms[var] = Register(self.index_type, 1, len(self._scopes))
        return var.value, self._atoms[var]

    def variable(self, value: Register, extent: Index) -> Index:
        """An index for a register of the index type that lies in [0, extent)."""
        var = Var(f"t{next(self._numbers)}", extent)
        self._atoms[var] = value
        return var.value

    def thread_count(self) -> Index:
        """Known only at run time. It may decide who does which work, but never a result's bits."""
        if FURTHER_THREADS not in self._atoms:
            inner, self._scopes = self._scopes, self._scopes[:1]
            self._atoms[FURTHER_THREADS], self._scopes = self.pure("threads", [], DType.I64), inner
        return FURTHER_THREADS.value + 1

    def fold(
        self, count: Index, state: State, body: Callable[[Index, State], State], *, unroll: int = 1
    ) -> State:
        """A serial loop that carries state. One of at most `unroll` known trips is unrolled."""
        if isinstance(count, int) and count <= unroll:
            for trip in range(count):
                state = body(trip, state)
            return state
        if bounds(count)[1] <= 1:
            return self.when(count - 1, state, lambda: body(0, state))
        trip_index, trip_register = self._counter(count)
        carried = [Register(x.dtype, x.lanes, len(self._scopes), None, x.is_pointer) for x in state]
        limit = self.index(count)
        block = self._block([trip_register, *carried], lambda: body(trip_index, carried), leave="work")
        return self._control("for", [limit, *state], state, block)

    def loop(self, count: Index, body: Callable[[Index], object], *, unroll: int = 1) -> None:
        def trip(number: Index, state: State) -> State:
            body(number)
            return state

        self.fold(count, (), trip, unroll=unroll)

    def tasks(self, count: Index, body: Callable[[Index], None]) -> None:
        if bounds(count)[1] <= 1:
            self.loop(count, body)
            return
        number, register = self._counter(count)
        limit = self.index(count)
        self._control("tasks", [limit], (), self._block([register], lambda: body(number), leave="nothing"))

    def apart(self, body: Callable[[], None]) -> None:
        """For a loop that needs most registers, where LLVM might keep other loops' constants instead."""
        self._control("apart", [], (), self._block((), body, leave="values"))

    def when(self, condition: Index | Register, state: State, body: Callable[[], State | None]) -> State:
        """What `body` returns if the condition holds (an index: is at least zero), else `state`."""
        if not isinstance(condition, Register):
            low, high = bounds(condition)
            if low >= 0 or high < 0:
                return (body() or ()) if low >= 0 else state
            condition = self.holds(condition)
        taken = self._block((), body, leave="values")
        return self._control("if", [condition], state, taken, Block((), [], tuple(state)))
