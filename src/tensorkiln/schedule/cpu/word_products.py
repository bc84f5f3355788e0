"""Contract stages of words. The passes have laid both operands out, so only the register tile is new."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from tensorkiln.base.dtypes import DType
from tensorkiln.base.targets import CpuTarget
from tensorkiln.ir.kernel import Stage
from tensorkiln.ir.loops import Register, WordProduct
from tensorkiln.ir.loops_builder import State
from tensorkiln.ir.opcodes import Opcode
from tensorkiln.ir.scalar import Access, Expr
from tensorkiln.ir.words import WordFactors, Words
from tensorkiln.schedule.cpu import tuning
from tensorkiln.schedule.cpu.contractions import ContractSchedule
from tensorkiln.schedule.cpu.nests import Span, nest
from tensorkiln.schedule.cpu.operands import Feeding, Left, Operands, Product, Right
from tensorkiln.schedule.cpu.point import Binding, Context, Point
from tensorkiln.schedule.cpu.tiling import Demand
from tensorkiln.schedule.stages import Roles, variables_of

_HALVES: tuple[tuple[Opcode, int], ...] = (("shift_left", 16), ("and", 0xFFFF0000))  # Each makes an f32.


class _Way(NamedTuple):
    """How a target multiplies some kind of words."""

    factors: Literal["unsigned", "small", "signed", "bounded", "halves"] | None  # None: as two f32.
    demand: Demand


def _way(words: Words, target: CpuTarget) -> _Way:
    is_native = target.adds_bytes
    if words is Words.HALVES:
        return _Way("halves", Demand()) if target.adds_halves else _Way(None, Demand(2, 3, 1))
    if words is Words.NIBBLES:
        return _Way("small", Demand(2, 2 if is_native else 4, 1.5))
    if is_native and target.architecture == "x86_64":
        return _Way("unsigned", Demand())
    if words is Words.BOUNDED_BYTES and target.architecture == "x86_64" and target.vector_bytes < 64:
        return _Way("bounded", Demand(1, 5, 0.3))
    return _Way("signed", Demand(1, 2, 1) if is_native else Demand(2, 4, 1))


def word_roles(stage: Stage) -> Roles:
    left, right = stage.inputs[:2]
    in_left, in_right = variables_of([left]), variables_of([right])
    rows = [axis for axis in stage.axes if axis not in in_right]
    batch = [axis for axis in stage.axes if axis in in_left & in_right]
    return Roles(batch, rows, [axis for axis in stage.axes if axis not in (*rows, *batch)], left, right)


class WordSchedule(ContractSchedule):
    def __init__(self, context: Context, stage: Stage, roles: Roles, **options: bool) -> None:
        assert stage.words is not None
        self.words, self.way = stage.words, _way(stage.words, context.target)
        dtype = DType.I32 if WordFactors(*stage.inputs).is_exact else DType.F32
        # LLVM cannot split the vectors of an intrinsic.
        widest = 16 << sum(x in context.target.features for x in ("avx2", "avx512bw"))
        context = replace(
            context, target=replace(context.target, vector_bytes=min(context.target.vector_bytes, widest))
        )
        super().__init__(context, stage, roles, dtype=dtype, demand=self.way.demand, **options)
        self.factors = WordFactors(*self.flattened.inputs)

    def _vector_cycles(self, rows: int) -> float:
        return 1 + (self.words is Words.NIBBLES) + tuning.STREAMED_WORD_CYCLES / max(rows, 1)

    def _feed(self, work: Product, has_one_row: bool) -> Operands:
        return Operands(self.context, work, self.tile, Feeding(Left.IN_PLACE, Right.IN_PLACE), cuts=False)

    def _tile(
        self,
        left: Expr,
        right: Expr,
        rows: Span,
        columns: Span,
        inner: Sequence[Span],
        at: Binding,
        ahead: Access | None,
    ) -> State:
        context, b, tile, factors = self.context, self.context.b, self.tile, self.factors
        row_places, vectors = self._places(rows, columns)

        def down(factor: Expr, at: Binding) -> list[Register]:
            return [Point(context, {**at, self.row: place}).values([factor])[0] for place in row_places]

        def across(factor: Expr, at: Binding) -> list[Register]:
            return [
                Point(context, {**at, self.column: x}, lanes).vectors([factor])[0] for x, lanes in vectors
            ]

        def step(at: Binding, sums: State) -> State:
            words = across(right, at)
            self._prefetch(ahead, at)
            for part, own in enumerate([left] if factors.high_left is None else [left, factors.high_left]):
                parts, previous, sums = [self._codes(x, part) for x in words], iter(sums), []
                for place in row_places:
                    (word,) = Point(context, {**at, self.row: place}).values([own])
                    sums += [self._add_product(b.splat(word, tile.lanes), x, next(previous)) for x in parts]
            return sums

        unroll = max(tuning.UNROLLED_WORD_OPS // (tile.rows * tile.vectors), 1)
        if factors.offset is None:
            return nest(b, inner, at, step, self._zeros(), unroll)
        offset, grouped = factors.offset, variables_of([x for x in factors[2:5] if x is not None])
        is_offset = self.way.factors in ("unsigned", "small")
        groups, words = ([span for span in inner if (span.var in grouped) == flag] for flag in (True, False))

        def group_sums(at: Binding, sums: State) -> State:
            if is_offset:
                offsets = [b.splat(x, tile.lanes) for x in down(offset, at) for _ in vectors]
                sums = [
                    y if x.bits == 0 else b.apply("add", x, y) for x, y in zip(sums, offsets, strict=True)
                ]
            return nest(b, words, at, step, sums, unroll)

        left_scale, right_scale = factors.left_scale, factors.right_scale
        if left_scale is None or right_scale is None:
            return nest(b, groups, at, group_sums, self._zeros())
        # The registers hold the integer sums, so the scaled totals stay in memory.
        memory = context.scratch(DType.F32, tile.rows * tile.columns)
        pointers = [
            b.address(context.pointers[memory], n * tile.lanes) for n in range(tile.rows * tile.vectors)
        ]
        for pointer, zero in zip(pointers, self._zeros(), strict=True):
            b.store(pointer, zero)

        def add_group(at: Binding, state: State) -> State:
            sums = iter(group_sums(at, [b.constant(0, DType.I32, tile.lanes)] * len(pointers)))
            places = iter(pointers)
            with b.fence():
                by_column = across(right_scale, at)
                for place in row_places:
                    (scale,) = Point(context, {**at, self.row: place}).values([left_scale])
                    for number in range(tile.vectors):
                        total, pointer = b.apply("convert", next(sums), dtype=DType.F32), next(places)
                        total = b.apply("mul", total, by_column[number])
                        b.store(pointer, b.apply("fma", total, scale, b.load(pointer, tile.lanes)))
            return state

        nest(b, groups, at, add_group)
        with b.fence():
            return [b.load(pointer, tile.lanes) for pointer in pointers]

    def _codes(self, word: Register, part: int) -> Register:
        """A right word as the instruction takes it."""
        b = self.context.b
        if self.words is Words.NIBBLES:
            word = b.apply("shift_right_logical", word, b.constant(4, DType.U32)) if part else word
            return b.apply("and", word, b.constant(0x0F0F0F0F, DType.U32))
        is_signed = self.way.factors in ("signed", "bounded")
        return b.apply("xor", word, b.constant(0x80808080, DType.U32)) if is_signed else word

    def _add_product(self, left: Register, right: Register, total: Register) -> Register:
        b = self.context.b
        if self.way.factors is not None:
            return b.pure(WordProduct(self.way.factors), [left, right, total], total.dtype, total.lanes)
        for opcode, number in _HALVES:
            halves = (b.apply(opcode, x, b.constant(number, DType.U32)) for x in (left, right))
            total = b.apply("fma", *(b.apply("bitcast", x, dtype=DType.F32) for x in halves), total)
        return total
