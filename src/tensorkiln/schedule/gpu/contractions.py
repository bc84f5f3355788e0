"""Contract stages: a matrix product tiled in shared memory and in registers, which convolutions share.

A block computes one tile of the result. At each step its threads copy a slab of each operand to shared
memory, through the operand's index expression, and read the next slab while they multiply this one.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import product as all_pairs
from typing import NamedTuple

from tensorkiln.base.dtypes import DType
from tensorkiln.ir.gpu_builder import VECTOR_BYTES
from tensorkiln.ir.index import Index, Var, ceil_divide, estimate
from tensorkiln.ir.kernel import Stage
from tensorkiln.ir.loops import Register
from tensorkiln.ir.loops_builder import State
from tensorkiln.ir.scalar import Expr
from tensorkiln.schedule.gpu import tuning
from tensorkiln.schedule.gpu.accesses import Accesses, variables_of
from tensorkiln.schedule.gpu.narrowing import busy_steps
from tensorkiln.schedule.gpu.points import Binding, Context, Points, lane_of
from tensorkiln.schedule.gpu.reductions import launch_reduction, split
from tensorkiln.schedule.gpu.spaces import Space, size_of
from tensorkiln.schedule.powers import power_of_two_below
from tensorkiln.schedule.stages import Roles, as_reduction

_SIDE, _DEPTH = tuning.PRODUCT_SIDE, tuning.PRODUCT_DEPTH
_THREADS = _SIDE * _SIDE


def find_roles(stage: Stage) -> Roles | None:
    """None if the stage is better run as a reduction."""
    if not stage.axes or not stage.inner or stage.inputs[0].dtype is DType.BOOL:
        return None
    # The result's contiguous axis gives the columns, whichever operand it comes from.
    left, right = stage.inputs if stage.axes[-1] in variables_of(stage.inputs[1:]) else stage.inputs[::-1]
    in_left, in_right = variables_of([left]), variables_of([right])
    rows = [axis for axis in stage.axes if axis not in in_right]
    columns = [axis for axis in stage.axes if axis in in_right and axis not in in_left]
    if min(estimate(size_of(rows)), estimate(size_of(columns))) < tuning.LEAST_PRODUCT_SIDE:
        return None
    if estimate(size_of([*stage.axes, *stage.inner])) < tuning.LEAST_PRODUCT_WORK:
        return None
    return Roles([axis for axis in stage.axes if axis not in (*rows, *columns)], rows, columns, left, right)


class Tiling(NamedTuple):
    rows: int  # Of one thread's sums.
    columns: int
    steps: Index  # That one block takes; where they are not all, the sum is split among blocks.


def choose_tiling(roles: Roles, steps: Index) -> Tiling:
    """The tiling that takes the fewest cycles, counting idle multiprocessors and waits for memory."""
    itemsize = roles.left.dtype.itemsize
    batch, height, width = (estimate(size_of(axes)) for axes in roles[:3])
    length = estimate(steps) if isinstance(steps, int) else tuning.UNKNOWN_PRODUCT_STEPS

    def cycles(tiling: Tiling) -> float:
        rows, columns, _ = tiling
        chunks = 1 if tiling.steps == steps else math.ceil(length / estimate(tiling.steps))
        blocks = chunks * batch * math.ceil(height / (rows * _SIDE)) * math.ceil(width / (columns * _SIDE))
        instructions = _THREADS * _DEPTH * (rows * columns + 2 * (rows + columns) + 2)
        step = math.ceil(blocks / tuning.MULTIPROCESSORS) * instructions / tuning.THREADS_PER_CYCLE
        partials = 2 * chunks * batch * height * width * itemsize
        joining = 0 if chunks == 1 else tuning.LAUNCH_CYCLES + partials / tuning.BYTES_PER_CYCLE
        return length / chunks * max(step, tuning.MEMORY_CYCLES + step / 8) + joining

    sides = [side for side in (1, 2, 4, 8) if side * itemsize <= tuning.PRODUCT_THREAD_BYTES]
    shares = [1 << power for power in range(2 if isinstance(steps, int) else 5, (length - 1).bit_length())]
    return min(
        (
            Tiling(rows, columns, share)
            for rows, columns in all_pairs(sides, sides)
            for share in (steps, *shares)
        ),
        key=cycles,
    )


class _Slab:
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
        self.own = accesses.space(own, share) if self.is_along_own else Space(own)
        self.inner = Space(inner) if self.is_along_own else accesses.space(inner, share)
        self.lanes = self.own.lanes * self.inner.lanes
        self.buffer = context.shared(operand.dtype, _DEPTH * self.pitch)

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

    def publish(self, values: State) -> None:
        lane = lane_of(self.lanes).value * (1 if self.is_along_own else self.pitch)
        for n, (along, term) in enumerate(self._items()):
            place = term * self.inner.lanes * self.pitch + along * self.own.lanes + lane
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


def launch_contraction(context: Context, stage: Stage) -> None:
    roles = find_roles(stage)
    if roles is None:
        launch_reduction(context, as_reduction(stage))
        return
    b, all_steps = context.b, ceil_divide(size_of(stage.inner), _DEPTH)
    rows, columns, steps = choose_tiling(roles, all_steps)
    down = Var("down", ceil_divide(size_of(roles.rows), rows * _SIDE))
    across = Var("across", ceil_divide(size_of(roles.columns), columns * _SIDE))
    chunk = Var("chunk", 1 if steps == all_steps else ceil_divide(all_steps, steps))
    stores, rest = (stage.stores, None) if steps == all_steps else split(context, as_reduction(stage), chunk)
    blocks = Space([chunk, *roles.batch, down, across])
    inner = Accesses(stage.inputs).ordered(stage.inner)

    def run(block: Index) -> None:
        at = blocks.bind(b, block)
        left = _Slab(context, roles.left, roles.rows, inner, rows)
        right = _Slab(context, roles.right, roles.columns, inner, columns)
        tile = _Tile(context, left, right, at, at[down], at[across])
        sides = ((roles.rows, at[down], left.side), (roles.columns, at[across], right.side))
        covered = {axes[0]: (number * side, side) for axes, number, side in sides if len(axes) == 1}
        sums = tile.sums(*busy_steps(context, stage, covered, at[chunk] * steps, steps))
        tile.finish(replace(stage, stores=stores), sums)

    b.launch(blocks.items, _THREADS, run)
    if rest is not None:
        launch_reduction(context, rest, levels=0)


class _Tile:
    """One thread's part of a block's tile."""

    def __init__(
        self, context: Context, left: _Slab, right: _Slab, at: Binding, down: Index, across: Index
    ) -> None:
        self.context = context
        self.left, self.right = left, right
        self.at = at
        self.down, self.across = down, across
        self.row, self.column = context.b.thread // _SIDE, context.b.thread % _SIDE

    def sums(self, first: Index, steps: Index) -> State:
        """Row after row, in vectors."""
        b, left, right = self.context.b, self.left, self.right
        zeros = [b.bits(0, left.operand.dtype, right.width)] * (left.share * right.share // right.width)

        def read(step: Index) -> State:
            return [*left.read(self.at, self.down, step), *right.read(self.at, self.across, step)]

        def step(number: Index, state: State) -> State:
            sums, slabs = state[: len(zeros)], state[len(zeros) :]
            left.publish(slabs[: left.share])
            right.publish(slabs[left.share :])
            b.barrier()
            slabs = slabs if steps == 1 else read(first + number + 1)
            unrolled = min(_DEPTH, power_of_two_below(tuning.REPEATED_OPS // (left.share * right.share)))
            sums = b.fold(_DEPTH // unrolled, sums, partial(self._terms, unrolled))
            b.barrier()
            return [*sums, *slabs]

        return b.fold(steps, [*zeros, *read(first)], step)[: len(zeros)]

    def _terms(self, count: int, trip: Index, sums: State) -> State:
        b = self.context.b
        for term in range(count):
            lefts = [
                x for vector in self.left.factors(self.row, trip * count + term) for x in b.scalars(vector)
            ]
            pairs = zip(
                all_pairs(lefts, self.right.factors(self.column, trip * count + term)), sums, strict=True
            )
            sums = [
                b.apply("fma", x, y, total)
                if x.dtype.is_float
                else b.apply("add", b.apply("mul", x, y), total)
                for (x, y), total in pairs
            ]
        return sums

    def finish(self, stage: Stage, sums: State) -> None:
        """Each trip stores the first row and rotates the rest, so the epilogue's code is there once."""
        context, b, left, right = self.context, self.context.b, self.left, self.right
        rows = Space(left.own.axes)
        columns = Accesses((), stage.stores).space(right.own.axes, right.width)
        lanes, vectors = columns.lanes, right.share // right.width

        def one_row(number: Index, sums: State) -> State:
            row = self.down * left.side + left.place(self.row, number)
            at = {**self.at, **rows.bind(b, row)}
            results = [x for vector in sums[:vectors] for x in b.scalars(vector)]
            for start in range(0, right.share, lanes):
                item = (self.across * right.side + right.place(self.column, start)) // lanes
                points = Points(
                    context, {**at, **columns.bind(b, item)}, lanes, [results[start : start + lanes]]
                )
                b.when_all([rows.guard(row), columns.guard(item)], (), partial(points.store, stage.stores))
            return [*sums[vectors:], *sums[:vectors]]

        b.fold(left.share, sums, one_row)
