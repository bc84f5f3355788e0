"""A tile of a matrix product by ordinary multiply-adds, with a square of sums in each thread's registers.

At each step a block's threads copy a slab of each operand to shared memory, through the operand's index
expression. They read the next slab while they multiply this one, and write it to a second buffer.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product as all_pairs

from tensorkiln.ir.gpu_builder import VECTOR_BYTES
from tensorkiln.ir.index import Index, Var
from tensorkiln.ir.kernel import Stage
from tensorkiln.ir.loops import Register
from tensorkiln.ir.loops_builder import State
from tensorkiln.ir.scalar import Expr
from tensorkiln.schedule.gpu import tuning
from tensorkiln.schedule.gpu.accesses import Accesses
from tensorkiln.schedule.gpu.points import Binding, Context, Points, lane_of
from tensorkiln.schedule.gpu.spaces import FlatAxes
from tensorkiln.schedule.gpu.tiles import Tile
from tensorkiln.schedule.powers import power_of_two_below
from tensorkiln.schedule.stages import Roles

_SIDE, _DEPTH = tuning.PRODUCT_SIDE, tuning.PRODUCT_DEPTH
_THREADS = _SIDE * _SIDE


@dataclass(frozen=True)
class RegisterTiling:
    rows: int  # Of one thread's sums.
    columns: int

    depth, threads = _DEPTH, _THREADS

    @property
    def height(self) -> int:
        return self.rows * _SIDE

    @property
    def width(self) -> int:
        return self.columns * _SIDE

    def __str__(self) -> str:
        return f"tiles of {self.height} by {self.width} in registers"

    def cycles(self, blocks: int, steps: float, multiprocessors: int) -> float:
        instructions = _THREADS * _DEPTH * (self.rows * self.columns + 2 * (self.rows + self.columns) + 2)
        step = math.ceil(blocks / multiprocessors) * instructions / tuning.THREADS_PER_CYCLE
        return steps * max(step, tuning.MEMORY_CYCLES + step / 8)

    def compute(self, context: Context, stage: Stage, roles: Roles, tile: Tile) -> None:
        left = Slab(context, roles.left, roles.rows, tile.inner, self.rows)
        right = Slab(context, roles.right, roles.columns, tile.inner, self.columns)
        # A warp takes 4 by 8 of the square, so that it reads one line of banks from each slab.
        thread = context.b.thread
        part = Part(
            context, left, right, thread // 64 * 4 + thread % 32 // 8, thread // 32 % 2 * 8 + thread % 8
        )
        part.finish(stage, tile, part.sums(tile.at, (tile.down, tile.across), (tile.first,) * 2, tile.steps))


def register_tilings(roles: Roles) -> list[RegisterTiling]:
    sides = [side for side in (1, 2, 4, 8) if side * roles.left.dtype.itemsize <= tuning.PRODUCT_THREAD_BYTES]
    return [RegisterTiling(*pair) for pair in all_pairs(sides, sides)]


class Slab:
    """An operand's part in one step: `_DEPTH` terms, each a line of the tile's rows or columns."""

    def __init__(
        self, context: Context, operand: Expr, own: list[Var], inner: Sequence[Var], share: int
    ) -> None:
        self.context = context
        self.operand = operand
        self.share = share  # How much of a line one thread multiplies.
        self.side = share * _SIDE
        self.width = min(share, VECTOR_BYTES // operand.dtype.itemsize, 4)
        # The padding keeps vectors aligned, and spreads the stores of a transposing copy over the banks.
        self.pitch = self.side + VECTOR_BYTES // operand.dtype.itemsize
        accesses = Accesses([operand])
        self.is_along_own = accesses.weight_along(own[-1]) > accesses.weight_along(inner[-1])
        self.own = accesses.space(own, share) if self.is_along_own else FlatAxes(own)
        self.inner = FlatAxes(inner) if self.is_along_own else accesses.space(inner, share)
        self.lanes = self.own.lanes * self.inner.lanes
        self.buffer = context.shared(operand.dtype, 2 * _DEPTH * self.pitch)

    def _items(self) -> list[tuple[Index, Index]]:
        """What the running thread copies: items along the line, and along the sum."""
        numbers = [n * _THREADS + self.context.b.thread for n in range(self.share // self.lanes)]
        if self.is_along_own:
            count = self.side // self.lanes
            return [(number % count, number // count) for number in numbers]
        count = _DEPTH // self.lanes
        return [(number // count, number % count) for number in numbers]

    def read(self, at: Binding, tile: Index, step: Index) -> list[Register]:
        """Zero outside the operand."""
        b = self.context.b
        values: list[Register] = []
        for along, term in self._items():
            along, term = (
                tile * (self.side // self.own.lanes) + along,
                step * (_DEPTH // self.inner.lanes) + term,
            )
            points = Points(
                self.context, {**at, **self.own.bind(b, along), **self.inner.bind(b, term)}, self.lanes
            )
            zeros = [b.bits(0, self.operand.dtype)] * self.lanes
            values += b.when_all(
                [self.own.guard(along), self.inner.guard(term)], zeros, partial(self._element, points)
            )
        return values

    def _element(self, points: Points) -> State:
        return points.values([self.operand])[0]

    def publish(self, values: State, half: Index) -> None:
        lane = lane_of(self.lanes).value * (1 if self.is_along_own else self.pitch)
        for n, (along, term) in enumerate(self._items()):
            place = (half * _DEPTH + term * self.inner.lanes) * self.pitch + along * self.own.lanes + lane
            Points(self.context, {}, self.lanes).write(
                self.buffer, place, values[n * self.lanes : (n + 1) * self.lanes]
            )

    def place(self, rank: Index, number: Index) -> Index:
        """Where in a line a thread's share lies: in vectors, each beside those of its neighbours."""
        return (number // self.width * _SIDE + rank) * self.width + number % self.width

    def factors(self, rank: Index, term: Index) -> list[Register]:
        b, pointer = self.context.b, self.context.pointer(self.buffer)
        places = (term * self.pitch + self.place(rank, n) for n in range(0, self.share, self.width))
        return [b.load(b.address(pointer, place), self.width) for place in places]


class Part:
    """One thread's part of a block's tile."""

    def __init__(self, context: Context, left: Slab, right: Slab, row: Index, column: Index) -> None:
        self.context = context
        self.left, self.right = left, right
        self.row, self.column = row, column

    def sums(
        self, at: Binding, tiles: Sequence[Index], firsts: Sequence[Index], steps: Index, before: State = ()
    ) -> State:
        """Row after row, in vectors. Each slab has its own tile, and its own first step."""
        b, left, right = self.context.b, self.left, self.right
        zeros = [b.bits(0, left.operand.dtype, right.width)] * (left.share * right.share // right.width)

        def read(step: Index) -> State:
            return [*left.read(at, tiles[0], firsts[0] + step), *right.read(at, tiles[1], firsts[1] + step)]

        def publish(slabs: State, half: Index) -> None:
            left.publish(slabs[: left.share], half)
            right.publish(slabs[left.share :], half)
            b.barrier()

        def step(number: Index, sums: State) -> State:
            slabs, half = () if steps == 1 else read(number + 1), b.variable(b.index(number % 2), 2)
            unrolled = min(_DEPTH, power_of_two_below(tuning.PRODUCT_OPS // (left.share * right.share)))
            sums = b.fold(_DEPTH // unrolled, sums, partial(self._terms, half * _DEPTH, unrolled))
            if slabs:
                publish(slabs, 1 - half)
            return sums

        publish(read(0), 0)
        return b.fold(steps, before or zeros, step)

    def _terms(self, start: Index, count: int, trip: Index, sums: State) -> State:
        b = self.context.b
        for term in range(count):
            lefts = [
                x
                for vector in self.left.factors(self.row, start + trip * count + term)
                for x in b.scalars(vector)
            ]
            pairs = zip(
                all_pairs(lefts, self.right.factors(self.column, start + trip * count + term)),
                sums,
                strict=True,
            )
            sums = [
                b.apply("fma", x, y, total)
                if x.dtype.is_float
                else b.apply("add", b.apply("mul", x, y), total)
                for (x, y), total in pairs
            ]
        return sums

    def finish(self, stage: Stage, tile: Tile, sums: State) -> None:
        """Each trip stores the first row and rotates the rest, so the epilogue's code is there once."""
        context, b, left, right = self.context, self.context.b, self.left, self.right
        rows = FlatAxes(left.own.axes)
        columns = Accesses((), stage.stores).space(right.own.axes, right.width)
        lanes, vectors = columns.lanes, right.share // right.width

        def one_row(number: Index, sums: State) -> State:
            row = tile.down * left.side + left.place(self.row, number)
            at = {**tile.at, **rows.bind(b, row)}
            results = [x for vector in sums[:vectors] for x in b.scalars(vector)]
            for start in range(0, right.share, lanes):
                item = (tile.across * right.side + right.place(self.column, start)) // lanes
                points = Points(
                    context, {**at, **columns.bind(b, item)}, lanes, [results[start : start + lanes]]
                )
                b.when_all([rows.guard(row), columns.guard(item)], (), partial(points.store, stage.stores))
            return [*sums[vectors:], *sums[:vectors]]

        b.fold(left.share, sums, one_row)
