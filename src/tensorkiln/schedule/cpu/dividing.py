"""Divides a matrix product among the threads, at run time, with the same bits for any number of them.

The blocks shrink until there are enough. If tasks would then pack the same strip again and again, each takes
one chunk of the sum instead, and a second launch adds the chunks in their order.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tensorkiln.base.dtypes import DType
from tensorkiln.ir.index import (
    Index,
    Shape,
    Var,
    bounds,
    ceil_divide,
    flatten,
    maximum,
    minimum,
    product,
    unflatten,
)
from tensorkiln.ir.loops_builder import LoopsBuilder
from tensorkiln.ir.scalar import Buffer
from tensorkiln.schedule.cpu import tuning
from tensorkiln.schedule.cpu.nests import Span, block_of, whole
from tensorkiln.schedule.cpu.operands import Feeding, Left, Right
from tensorkiln.schedule.cpu.point import Context
from tensorkiln.schedule.cpu.tasks import positive


class Blocks(NamedTuple):
    """An axis in blocks of `size` tiles, each of which is `grain` long."""

    var: Var
    grain: int
    size: Index

    @property
    def tiles(self) -> Index:
        return ceil_divide(self.var.extent, self.grain)

    @property
    def step(self) -> Index:
        return self.size * self.grain

    @property
    def count(self) -> Index:  # type: ignore[override]  # Hides `tuple.count`, which nothing needs.
        return ceil_divide(self.tiles, self.size)

    def shrunk(self, b: LoopsBuilder, tasks: Index, others: Index) -> Blocks:
        """Blocks for up to so many tasks, each making `others`. A few more would take a further round."""
        wanted = positive(b, tasks // positive(b, others))
        return self._replace(size=positive(b, ceil_divide(self.tiles, wanted), self.size))

    def piece(self, b: LoopsBuilder, number: Index) -> Span:
        (span,) = whole([self.var])
        if isinstance(self.step, int):
            return block_of(span, number, self.step)
        start = b.variable(b.index(number * self.size), self.tiles) * self.grain
        # Taking out the common factor lets the simplifier see when no block has a partial tile.
        factor = math.gcd(span.length, self.grain) if isinstance(span.length, int) else 1
        most = min(bounds(self.step)[1], bounds(span.length)[1]) // factor
        return Span(
            self.var, start, positive(b, minimum(self.step, span.length - start) // factor, most) * factor
        )


class Parts(NamedTuple):
    """Where the sums of each chunk lie, if tasks take one each. The flags are 0 or 1."""

    buffer: Buffer
    start: Index  # Of the task's block, in the first chunk.
    distance: int  # From chunk to chunk.
    chunk: Index
    are_made: Index  # By this launch.
    are_added: Index


class Task(NamedTuple):
    batch: Shape
    rows: Span
    columns: Span
    step: Index  # To the next block's columns.
    parts: Parts | None = None


class Division(NamedTuple):
    batch: Sequence[Index]
    down: Blocks
    across: Blocks
    feeding: Feeding
    most_tasks: int
    chunks: int  # Of the sum; 1 if they must stay in one task.
    dtype: DType

    def run_in_turn(self, b: LoopsBuilder, body: Callable[[Task], None]) -> None:
        b.loop(product(self._shape), lambda number: body(self._task(b, number)))

    def run_in_parallel(self, context: Context, body: Callable[[Task], None]) -> None:
        b, batch, (down, across) = context.b, product(self.batch), self[1:3]
        threads = b.thread_count()  # The largest blocks are already right for two.
        wanted = minimum(minimum(threads, 2 * threads - 3) * tuning.TASKS_FOR_A_THREAD, self.most_tasks)
        if bounds(product(self._shape))[0] >= self.most_tasks:
            pass
        elif self.feeding.left is not Left.IN_PLACE and self.feeding.right is not Right.PACKED:
            # Each task packs its own part of an operand, so that operand is divided before the other.
            down = down.shrunk(b, wanted, batch * across.count)
            across = across.shrunk(b, wanted // 2, batch * down.count)
        else:
            across = across.shrunk(b, wanted, batch * down.count)
            if (is_split := self._is_split(wanted)) != 0:
                self._replace(across=across)._run_in_parts(context, wanted, is_split, self.across, body)
                return
            down = down.shrunk(b, self._for_rows(wanted), batch * across.count)
        own = self._replace(down=down, across=across)
        b.tasks(product(own._shape), lambda number: body(own._task(b, number)))

    @property
    def _shape(self) -> list[Index]:
        return [*self.batch, self.down.count, self.across.count]

    def _task(self, b: LoopsBuilder, number: Index) -> Task:
        *batch, i, j = unflatten(number, self._shape)
        return Task(tuple(batch), self.down.piece(b, i), self.across.piece(b, j), self.across.step)

    def _for_rows(self, wanted: Index) -> Index:
        return wanted // 2 if self.feeding.right is Right.PACKED else wanted

    def _part_shape(self, across: Blocks) -> list[Index]:
        """Whole blocks, which keeps the pitch of a task's own sums."""
        return [*self.batch, across.count, self.down.tiles * self.down.grain, across.step]

    def _is_split(self, wanted: Index) -> Index:
        size = product(self._part_shape(self.across)) * self.chunks * self.dtype.itemsize
        if self.chunks < tuning.LEAST_PARTS or not isinstance(size, int) or size > tuning.PARTS_BYTES:
            return 0
        down = self.down.count if self.feeding.right is Right.PACKED else self.down.tiles
        return minimum(maximum(wanted - 2 * product([*self.batch, down, self.across.tiles]), 0), 1)

    def _run_in_parts(
        self, context: Context, wanted: Index, is_split: Index, widest: Blocks, body: Callable[[Task], None]
    ) -> None:
        b, shape = context.b, self._part_shape(widest)
        distance = bounds(product(shape))[1]
        buffer = context.scratch(self.dtype, is_split * self.chunks * distance, shared=True)

        def launch(are_added: Index) -> None:
            are_made = b.variable(b.index(is_split - are_added), 2)
            count = positive(b, are_made * self.chunks, self.chunks)
            others = product(self.batch) * self.across.count * count
            own = self._replace(down=self.down.shrunk(b, self._for_rows(wanted), others))

            def one(number: Index) -> None:
                task = own._task(b, b.variable(b.index(number // count), product(own._shape)))
                first = task.columns.start
                start = flatten(
                    [*task.batch, first // widest.step, task.rows.start, first % widest.step], shape
                )
                body(task._replace(parts=Parts(buffer, start, distance, number % count, are_made, are_added)))

            b.tasks(product(own._shape) * count, one)

        b.loop(is_split + 1, launch)
