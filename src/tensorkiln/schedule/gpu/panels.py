"""An operand of a tensor-core product on its way through shared memory.

Each step of the sum has a slot there, made of lines of 128 bytes, in chunks of 16. A line runs along the sum
for one row or column; or, if the operand is `transposed`, along rows or columns for one term. A chunk's
number is XORed with its line's, so that neither a line nor the same chunk of eight lines conflicts in banks.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce

from tensorkiln.base.dtypes import DType, unsigned
from tensorkiln.ir.gpu_builder import VECTOR_BYTES, GpuBuilder
from tensorkiln.ir.index import Index, Var, leaves, substitute
from tensorkiln.ir.loops import Register
from tensorkiln.ir.loops_builder import State
from tensorkiln.ir.scalar import Access, Expr
from tensorkiln.schedule.gpu import tuning
from tensorkiln.schedule.gpu.accesses import Accesses
from tensorkiln.schedule.gpu.points import Binding, Context, Points, access_width, lane_of
from tensorkiln.schedule.gpu.spaces import FlatAxes
from tensorkiln.schedule.stages import variables_of

LINE_BYTES = 128
CHUNKS = LINE_BYTES // VECTOR_BYTES


class Panel:
    def __init__(
        self, context: Context, operand: Expr, own: Sequence[Var], inner: Sequence[Var], side: int
    ) -> None:
        self.context, self.b = context, context.b
        self.operand = operand
        self.side = side
        self.depth = LINE_BYTES // operand.dtype.itemsize  # The terms of one step.
        self.chunk = VECTOR_BYTES // operand.dtype.itemsize
        accesses = Accesses([operand])
        self.is_along_own = accesses.weight_along(own[-1]) > accesses.weight_along(inner[-1])
        # Fragments of bytes cannot be read across lines, so those are rearranged as they are stored.
        self.is_transposed = self.is_along_own and operand.dtype.bits > 8
        extent = (own if self.is_along_own else inner)[-1].extent
        self.lanes = next(n for n in (16, 8, 4, 2, 1) if n <= self.chunk and extent % n == 0)
        self.own = FlatAxes(own, self.lanes if self.is_along_own else 1)
        self.inner = FlatAxes(inner, 1 if self.is_along_own else self.lanes)
        self.buffer = context.shared(operand.dtype, 0)

    @property
    def is_turned(self) -> bool:
        """Whether its lines run across those of memory."""
        return self.is_along_own != self.is_transposed

    def reserve(self, slots: int) -> None:
        self.buffer = self.context.shared(self.operand.dtype, slots * self.side * self.depth)

    def place(self, slot: Index, position: Index, term: Index) -> Index:
        """Of an element of the buffer."""
        b, depth = self.b, self.depth
        line, within = position, term
        if self.is_transposed:
            line, within = position // depth * depth + term, position % depth
        chunk = b.variable(b.apply("xor", b.index(within // self.chunk), self._swizzle(line)), CHUNKS)
        return (slot * self.side + line) * depth + chunk * self.chunk + within % self.chunk

    def _swizzle(self, line: Index) -> Register:
        # A warp reads transposed words from two chunks of four lines.
        return self.b.index(line * (2 if self.is_transposed and self.chunk == 4 else 1) % CHUNKS)

    def pointer(self, place: Index) -> Register:
        return self.b.address(self.context.pointer(self.buffer), place)

    def _item(self, number: Index) -> tuple[Index, Index]:
        """The position and the term at which an item starts. Neighbouring items lie together in memory."""
        if not self.is_along_own:
            count = self.depth // self.lanes
            return number // count, number % count * self.lanes
        width = math.gcd(self.side, self.depth)
        line, within = number // (width // self.lanes), number % (width // self.lanes)
        return line // self.depth * width + within * self.lanes, line % self.depth

    def _locate(self, at: Binding, position: Index, term: Index) -> tuple[Points, list[Index]]:
        """An item of the whole operand, and the guards that hold if it is inside."""
        b, along, summed = self.b, position // self.own.lanes, term // self.inner.lanes
        points = Points(
            self.context, {**at, **self.own.bind(b, along), **self.inner.bind(b, summed)}, self.lanes
        )
        return points, [self.own.guard(along), self.inner.guard(summed)]

    def fill(self, at: Binding, tile: Index, step: Index, slot: Index) -> None:
        """Starts to copy a step into a slot, with zeros outside the operand."""
        b = self.b
        count = self.side * self.depth // self.lanes // b.threads
        batch = min(count, tuning.STAGED_ITEMS)

        def locate(number: Index) -> tuple[Points, list[Index], Index]:
            position, term = self._item(number * b.threads + b.thread)
            points, guards = self._locate(at, tile * self.side + position, step * self.depth + term)
            return points, guards, self.place(slot, position, term)

        def through_registers(trip: Index) -> None:
            items = [locate(trip * batch + n) for n in range(batch)]
            zeros = [b.bits(0, self.operand.dtype)] * self.lanes
            values = [b.when_all(guards, zeros, partial(self._read, points)) for points, guards, _ in items]
            for n, ((*_, place), lanes) in enumerate(zip(items, values, strict=True)):
                if not self.is_turned:
                    b.store(self.pointer(place), b.vector(lanes))
                    continue
                position, term = self._item((trip * batch + n) * b.threads + b.thread)
                for lane, x in enumerate(lanes):
                    b.store(self.pointer(self.place(slot, position + lane, term)), x)

        if not self._is_plain(locate(0)[0]) or self.lanes < self.chunk or self.is_turned:
            b.loop(count // batch, through_registers)
            return
        (buffer, index, own_guards), offset = self.operand.access, next(iter(self.operand.operands), None)
        for points, guards, place in map(locate, range(count)):
            is_inside = b.all_hold([*guards, *map(points.condition, own_guards)])
            (source,) = points.places(buffer, index, offset)
            b.effect("copy_async", self.pointer(place), source.pointer, is_inside)

    def _read(self, points: Points) -> State:
        return points.values([self.operand])[0]

    def _is_plain(self, points: Points) -> bool:
        """Whether each item is one aligned vector of memory, wholly inside the operand or wholly outside."""
        op, offset = self.operand.op, next(iter(self.operand.operands), None)
        if not isinstance(op, Access):
            return False
        is_uniform = offset is None or not variables_of([offset])
        width = access_width(substitute(op.index, points.binding), offset, op.buffer.dtype, self.lanes)
        guards = (leaves(points.condition(guard)) for guard in op.guards)
        return is_uniform and width == self.lanes and all(lane_of(self.lanes) not in x for x in guards)


class StagedPanel(Panel):
    """For AMD, which has neither asynchronous copies nor transposing reads. A step waits in registers until
    its slot is free, and lines always run along the sum: a thread transposes a chunk of several at once.
    """

    def __init__(
        self, context: Context, operand: Expr, own: Sequence[Var], inner: Sequence[Var], side: int
    ) -> None:
        super().__init__(context, operand, own, inner, side)
        self.is_transposed = False
        if self.is_turned:
            self.lanes = min(self.lanes, CHUNKS, side * CHUNKS // self.b.threads)
            self.own = FlatAxes(own, self.lanes)
        self._word = unsigned(min(32, self.lanes * operand.dtype.bits))
        self._words = self.lanes * operand.dtype.bits // self._word.bits  # Of an item.

    def _swizzle(self, line: Index) -> Register:
        """Neighbours that transpose write lines that are up to eight apart."""
        low = super()._swizzle(line)
        return self.b.apply("xor", low, self.b.index(line // CHUNKS % CHUNKS)) if self.is_turned else low

    def _start(self, number: Index) -> tuple[Index, Index]:
        """The position and the term of one of this thread's items, or of a chunk of them if it turns them."""
        number, count = number * self.b.threads + self.b.thread, self.side // self.lanes
        return (
            (number % count * self.lanes, number // count * self.chunk)
            if self.is_turned
            else self._item(number)
        )

    def read(self, at: Binding, tile: Index, step: Index) -> Callable[[Index], object]:
        """Gives what writes the step to a slot, with zeros outside the operand."""
        b, terms = self.b, self.chunk if self.is_turned else 1
        count = self.side * self.depth // (self.lanes * terms * b.threads)
        batch = min(count, max(tuning.STAGED_ITEMS // terms, 1))

        def fetch(trip: Index) -> Callable[[Index], object]:
            starts = [self._start(trip * batch + n) for n in range(batch)]
            items = {
                (position, term): [
                    self._item_words(at, tile * self.side + position, step * self.depth + term + n)
                    for n in range(terms)
                ]
                for position, term in starts
            }
            return partial(self._write, items)

        # The many narrow items of a misaligned operand would not fit the registers, so they are read late.
        return (
            fetch(0)
            if batch == count
            else lambda slot: b.loop(count // batch, lambda trip: fetch(trip)(slot))
        )

    def _item_words(self, at: Binding, position: Index, term: Index) -> Register:
        """Nothing touches what a plain operand loads, so nothing waits for it."""
        b, (points, guards) = self.b, self._locate(at, position, term)

        def load() -> State:
            if not is_plain:
                return [b.vector(packed(b, self._read(points), self._word))]
            (source,) = points.places(*self.operand.access[:2], next(iter(self.operand.operands), None))
            return [b.load(b.retyped(source.pointer, self._word), self._words)]

        if is_plain := self._is_plain(points):
            guards += map(points.condition, self.operand.access[2])
        return b.when_all(guards, [b.bits(0, self._word, self._words)], load)[0]

    def _write(self, items: Mapping[tuple[Index, Index], State], slot: Index) -> None:
        b = self.b
        for (position, term), vectors in items.items():
            if self.is_turned:
                terms = (unpacked(b, b.scalars(x), unsigned(self.operand.dtype.bits)) for x in vectors)
                vectors = [b.vector(line) for line in zip(*terms, strict=True)]
            for line, x in enumerate(vectors):
                b.store(b.retyped(self.pointer(self.place(slot, position + line, term)), x.dtype), x)

    def fill(self, at: Binding, tile: Index, step: Index, slot: Index) -> None:
        self.read(at, tile, step)(slot)


def packed(b: GpuBuilder, elements: State, word: DType) -> State:
    bits = elements[0].dtype.bits
    wide = [b.apply("convert", b.apply("bitcast", x, dtype=unsigned(bits)), dtype=word) for x in elements]
    moved = [b.apply("shift_left", x, b.constant(n * bits % word.bits, word)) for n, x in enumerate(wide)]
    count = word.bits // bits
    return [reduce(partial(b.apply, "or"), moved[n : n + count]) for n in range(0, len(moved), count)]


def unpacked(b: GpuBuilder, words: State, element: DType) -> State:
    """The unsigned elements of the words, from the low bits up."""
    return [
        b.apply("convert", b.apply("shift_right_logical", x, b.constant(shift, x.dtype)), dtype=element)
        for x in words
        for shift in range(0, x.dtype.bits, element.bits)
    ]
