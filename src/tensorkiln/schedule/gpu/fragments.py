"""How a warp holds a product of 16 rows by 16 columns in its lanes' registers, for each kind of matrix unit.

A *fragment* is a lane's u32 words of one operand, for `part_bytes` of the sum. Both operands number their
terms alike, so one wide read may feed several instructions, each with a share of the terms.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

from tensorkiln.base.dtypes import DType, unsigned
from tensorkiln.base.targets import GpuTarget
from tensorkiln.ir.gpu_builder import VECTOR_BYTES, GpuBuilder
from tensorkiln.ir.index import Index
from tensorkiln.ir.loops import LoadFragments, WarpProduct, WaveProduct
from tensorkiln.ir.loops_builder import State
from tensorkiln.schedule.gpu.panels import LINE_BYTES, Panel, unpacked

SIDE = 16


@dataclass(frozen=True)
class Layout(ABC):
    lanes: int
    part_bytes: int

    @property
    def parts(self) -> int:
        """Of one step of a panel."""
        return LINE_BYTES // self.part_bytes

    @property
    def sums(self) -> int:
        """Of one lane."""
        return SIDE * SIDE // self.lanes

    @abstractmethod
    def sum_place(self, lane: Index, number: int) -> tuple[Index, Index]:
        """The row and the column of one of a lane's sums."""

    @abstractmethod
    def word_place(self, lane: Index, number: int, is_left: bool) -> tuple[Index, Index]:
        """The row or column that a word of a fragment belongs to, and which word of the part it is."""

    @abstractmethod
    def load(self, panel: Panel, slot: Index, start: Index, part: Index, is_left: bool) -> State:
        """The fragment of the rows or columns from `start` on."""

    @abstractmethod
    def multiply(self, b: GpuBuilder, dtype: DType, left: State, right: State, sums: State) -> State: ...


class _Mma(Layout):
    """NVIDIA's. Each instruction takes 8 of the columns."""

    def sum_place(self, lane: Index, number: int) -> tuple[Index, Index]:
        return lane // 4 + number // 2 % 2 * 8, lane % 4 * 2 + number % 2 + number // 4 * 8

    def word_place(self, lane: Index, number: Index, is_left: bool) -> tuple[Index, Index]:
        own_half, term_half = (number % 2, number // 2) if is_left else (number // 2, number % 2)
        return lane // 4 + 8 * own_half, lane % 4 + 4 * term_half

    def load(self, panel: Panel, slot: Index, start: Index, part: Index, is_left: bool) -> State:
        b, lane = panel.b, panel.b.thread % self.lanes
        if panel.is_transposed and panel.operand.dtype.bits == 32:  # `LoadFragments` transposes only halves.
            places = (self.word_place(lane, number, is_left) for number in range(4))
            pointers = (panel.pointer(panel.place(slot, start + x, 8 * part + term)) for x, term in places)
            return [b.load(b.retyped(pointer, DType.U32)) for pointer in pointers]
        # Eight lanes point to the lines of each word's matrix.
        line, (own, word) = lane % 8, self.word_place(0, lane // 8, is_left)
        position, term = start + own, (8 * part + word) * (panel.chunk // 4)
        place = panel.place(
            slot, *((position, term + line) if panel.is_transposed else (position + line, term))
        )
        words = [b.bits(0, DType.U32)] * 4
        return b.together(LoadFragments(panel.is_transposed), [panel.pointer(place)], words)

    def multiply(self, b: GpuBuilder, dtype: DType, left: State, right: State, sums: State) -> State:
        halves = (right[:2], sums[:4]), (right[2:], sums[4:])
        return [
            x for words, own in halves for x in b.together(WarpProduct(dtype), [*left, *words, *own], own)
        ]


@dataclass(frozen=True)
class _Wave(Layout):
    """AMD's. A lane has one row or column of each operand, and one column of the sums."""

    groups: int  # Of 16 lanes, which divide a part's terms. Any further lanes repeat them.
    half_words: int  # What one instruction takes of a fragment of halves,
    byte_words: int  # and of bytes.

    @property
    def words(self) -> int:
        return self.part_bytes // 4 // self.groups

    def sum_place(self, lane: Index, number: int) -> tuple[Index, Index]:
        row = 2 * number + lane // SIDE if self.groups == 1 else lane // SIDE * self.sums + number
        return row, lane % SIDE

    def word_place(self, lane: Index, number: int, is_left: bool) -> tuple[Index, Index]:
        return lane % SIDE, lane // SIDE % self.groups * self.words + number

    def load(self, panel: Panel, slot: Index, start: Index, part: Index, is_left: bool) -> State:
        b, words = panel.b, []
        for number in range(0, self.words, VECTOR_BYTES // 4):
            own, word = self.word_place(b.thread % self.lanes, number, is_left)
            place = panel.place(
                slot, start + own, (part * (self.part_bytes // 4) + word) * (panel.chunk // 4)
            )
            words += b.scalars(b.load(b.retyped(panel.pointer(place), DType.U32), 4))
        return words

    def multiply(self, b: GpuBuilder, dtype: DType, left: State, right: State, sums: State) -> State:
        count = self.half_words if dtype.is_float else self.byte_words
        for n in range(0, self.words, count):
            sums = b.together(WaveProduct(dtype), [*left[n : n + count], *right[n : n + count], *sums], sums)
        return sums


class _Simulated(_Wave):
    """`mfma` as shuffles and multiply-adds. It states the layout anew, as AMD's ISA documents give it."""

    def multiply(self, b: GpuBuilder, dtype: DType, left: State, right: State, sums: State) -> State:
        lane, wide = b.thread % self.lanes, sums[0].dtype

        def terms(words: State, source: Index) -> State:
            moved = [b.exchange(word, b.index(source)) for word in words]
            bits = unpacked(b, moved, unsigned(dtype.bits))
            return [b.apply("convert", b.apply("bitcast", x, dtype=dtype), dtype=wide) for x in bits]

        def add(trip: Index, sums: State) -> State:
            """To the first sum, which then goes last."""
            group, row, total = trip // 4, lane // 16 * 4 + trip % 4, sums[0]
            for x, y in zip(terms(left, 16 * group + row), terms(right, 16 * group + lane % 16), strict=True):
                total = b.apply("add", total, b.apply("mul", x, y))
            return [*sums[1:], total]

        return b.fold(16, sums, add)


_LAYOUTS: dict[str, Layout] = {
    "mma": _Mma(32, 32),
    "cdna2": _Wave(64, 64, groups=4, half_words=2, byte_words=1),
    "cdna3": _Wave(64, 64, groups=4, half_words=2, byte_words=2),
    "cdna4": _Wave(64, 64, groups=4, half_words=4, byte_words=4),
    "rdna3": _Wave(32, 32, groups=1, half_words=8, byte_words=4),
    "rdna4": _Wave(32, 32, groups=2, half_words=4, byte_words=2),
    "simulated": _Simulated(64, 64, groups=4, half_words=4, byte_words=4),
}


def layout_of(target: GpuTarget) -> Layout:
    assert target.matrix_unit
    return _LAYOUTS[target.matrix_unit]
