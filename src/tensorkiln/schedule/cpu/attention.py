"""Attend stages: a task takes a few rows through the keys, a block at a time, with an online softmax.

With many rows, they lie in the lanes. Keys and values are then read where they lie, one number at a time, and
nothing is reduced across lanes. With few, the lanes go along the features. A block that is masked for all the
rows is skipped.
"""

from __future__ import annotations

import math

import numpy as np

from tensorkiln.base.dtypes import DType
from tensorkiln.ir.graph import MASKED_SCORE
from tensorkiln.ir.index import (
    Index,
    Var,
    bounds,
    ceil_divide,
    estimate,
    flatten,
    leaves,
    minimum,
    product,
    substitute,
    unflatten,
)
from tensorkiln.ir.kernel import Kind, Stage, Store, load
from tensorkiln.ir.loops import Register
from tensorkiln.ir.loops_builder import State
from tensorkiln.ir.opcodes import Combiner
from tensorkiln.ir.scalar import Argument, Expr, argument, call, constant, rewrite, select
from tensorkiln.schedule.cpu import tuning
from tensorkiln.schedule.cpu.maps import emit_map
from tensorkiln.schedule.cpu.nests import Span, block_of, whole
from tensorkiln.schedule.cpu.operands import clear
from tensorkiln.schedule.cpu.point import Binding, Context, Lanes, Point
from tensorkiln.schedule.cpu.reductions import ReduceSchedule
from tensorkiln.schedule.stages import variables_of, with_results

_LEAST = float(np.finfo(np.float32).min)


def attend_in_parallel(context: Context, stage: Stage) -> None:
    key = stage.inner[0]
    first, second, values, _ = stage.inputs
    queries, keys = (second, first) if key in variables_of([first]) else (first, second)
    rows = sorted(
        (x for x in stage.axes if x not in variables_of([keys, values])), key=lambda x: estimate(x.extent)
    )
    spare = rows[-1].extent - tuning.FEW_QUERIES - 1 if rows else -1
    context.b.when(-1 - spare, (), lambda: _Stream(context, stage, queries, keys, rows, False).run())
    context.b.when(spare, (), lambda: _Stream(context, stage, queries, keys, rows, True).run())


class _Stream:
    def __init__(
        self, context: Context, stage: Stage, queries: Expr, keys: Expr, rows: list[Var], is_tiled: bool
    ) -> None:
        self.context, self.stage, self.is_tiled = context, stage, is_tiled
        self.queries, self.keys, (self.values, self.is_masked) = queries, keys, stage.inputs[2:]
        self.key, self.depth, self.width = stage.inner
        self.lanes = context.lanes_of(DType.F32)
        self.vectors = 4 if context.target.vector_registers > 4 * self.lanes else 2
        self.tile_rows = 8 if self.lanes == 16 else 6
        # How much of each axis a task takes. Heads that share their keys go together, if they are few.
        self.box = {
            x: self.vectors * self.lanes if is_tiled else min(bounds(x.extent)[1], tuning.FEW_QUERIES)
            for x in rows[-1:]
        }
        if not is_tiled and bounds(product(x.extent for x in rows[:-1]))[1] <= tuning.SHARING_HEADS:
            self.box = {x: bounds(x.extent)[1] for x in rows[:-1]} | self.box
        self.height = math.prod(self.box.values())
        self.outer = [x for x in stage.axes if x not in self.box]

    def run(self) -> None:
        b = self.context.b
        shape = [*(x.extent for x in self.outer), *(ceil_divide(x.extent, n) for x, n in self.box.items())]

        def task(number: Index) -> None:
            digits = unflatten(number, shape)
            blocks = zip(whole(list(self.box)), digits[len(self.outer) :], self.box.values(), strict=True)
            self._task([block_of(*each) for each in blocks], dict(zip(self.outer, digits, strict=False)))

        work = product(x.extent for x in (*self.stage.axes, self.key, self.depth)) // self.lanes
        (b.loop if bounds(work)[1] < tuning.PARALLEL_CYCLES else b.tasks)(product(shape), task)

    def _task(self, rows: list[Span], at: Binding) -> None:
        context, b, block = self.context, self.context.b, tuning.STREAMED_KEYS
        row = flatten([span.var.value - span.start for span in rows], list(self.box.values()))

        def scratch(count: Index, place: Index = 0) -> Expr:
            """So many for each row."""
            buffer = context.scratch(DType.F32, self.height * count)
            clear(context, buffer, 0, buffer.size)
            return load(buffer, place * self.height + row if self.is_tiled else row * count + place)

        def put(target: Expr, value: Expr) -> Store:
            return Store(target.access.buffer, target.access.index, value)

        top, total, shift, decay = (scratch(1) for _ in range(4))
        queries, sums = (scratch(x.extent, x.value) for x in (self.depth, self.width))
        within = Var("key_in_block", block)
        room = scratch(block, within.value).access
        emit_map(
            context,
            rows,
            [put(top, constant(-math.inf, DType.F32)), put(shift, constant(_LEAST, DType.F32))],
            at,
        )
        emit_map(context, [*rows, *whole([self.depth])], [put(queries, self.queries)], at)

        def stream(keys: Span) -> None:
            scores = load(room.buffer, substitute(room.index, {within: self.key.value - keys.start}))
            self._multiply(rows, keys, whole([self.depth])[0], self.keys, queries, scores, None, at)
            (score,) = self.stage.combiner
            score = rewrite([score], lambda x: scores if isinstance(x.op, Argument) else x)[score]
            emit_map(context, [*rows, keys], [put(scores, score)], at)
            self._reduce("max", scores, top, rows, [keys], [put(top, argument(0, DType.F32))], at)
            following = call("max", top, _LEAST)
            emit_map(context, rows, [put(decay, call("exp", shift - following)), put(shift, following)], at)
            emit_map(context, [*rows, keys], [put(scores, call("exp", scores - shift))], at)
            self._reduce("add", scores, total * decay, rows, [keys], [put(total, argument(0, DType.F32))], at)
            self._multiply(rows, whole([self.width])[0], keys, self.values, scores, sums, decay, at)

        def step(number: Index) -> None:
            keys = block_of(whole([self.key])[0], number, block)
            b.when(self._is_needed(rows, keys, top, at), (), lambda: stream(keys))

        b.loop(ceil_divide(self.key.extent, block), step)
        stores = with_results(self.stage.stores, [sums, total, top])
        for is_wide in (True, False):
            own = [x for x in stores if (self.width in leaves(x.index)) == is_wide]
            emit_map(context, [*rows, *whole([self.width] * is_wide)], own, at) if own else None

    def _is_needed(self, rows: list[Span], keys: Span, top: Expr, at: Binding) -> Register | Index:
        """A masked score adds nothing only to a row that has met an unmasked one."""
        if self.is_masked.bits == 0:
            return 0
        flag = self.context.scratch(DType.I32, 1)
        is_idle = self.is_masked & (top > MASKED_SCORE / 10)
        stores = [Store(flag, 0, argument(0, DType.I32))]
        self._reduce(
            "or",
            select(is_idle, constant(0, DType.I32), 1),
            constant(0, DType.I32),
            [],
            [*rows, keys],
            stores,
            at,
        )
        with self.context.b.fence():
            return Point(self.context, {}).values([load(flag, 0).unequal(0)])[0]

    def _reduce(
        self,
        op: Combiner,
        term: Expr,
        first: Expr,
        spans: list[Span],
        inner: list[Span],
        stores: list[Store],
        at: Binding,
    ) -> None:
        combiner = call(op, argument(0, term.dtype), argument(1, term.dtype))
        axes, summed = (tuple(span.var for span in part) for part in (spans, inner))
        stage = Stage(
            Kind.REDUCE, axes, tuple(stores), summed, (term,), (first,), (combiner,), commutative=True
        )
        ReduceSchedule(self.context, stage, spans, inner).run(spans, inner, at)

    def _multiply(
        self,
        rows: list[Span],
        own: Span,
        summed: Span,
        given: Expr,
        held: Expr,
        target: Expr,
        decay: Expr | None,
        at: Binding,
    ) -> None:
        """`target[row, own] = decay[row] * target[row, own] + Σ given[own, summed] * held[row, summed]`."""
        context, b, (buffer, index, _) = self.context, self.context.b, target.access
        if not self.is_tiled:
            first = constant(0, DType.F32) if decay is None else target * decay
            stores = [Store(buffer, index, argument(0, DType.F32))]
            self._reduce("add", given * held, first, [*rows, own], [summed], stores, at)
            return
        lane, (row,) = Var("lane", self.lanes), rows
        across = [{row.var: row.start + n * self.lanes + lane.value} for n in range(self.vectors)]

        def vectors(at: Binding) -> list[Point]:
            return [Point(context, {**at, **x}, Lanes(lane, self.lanes)) for x in across]

        def tile(start: Index, count: int, last: Index) -> None:
            places = [{**at, own.var: own.start + minimum(start + n, last)} for n in range(count)]

            def step(number: Index, sums: State) -> State:
                here, previous = {summed.var: summed.start + number}, iter(sums)
                parts = [point.vectors([held])[0] for point in vectors({**at, **here})]
                factors = (Point(context, {**place, **here}).values([given])[0] for place in places)
                return [b.apply("fma", factor, part, next(previous)) for factor in factors for part in parts]

            points_ = [point for place in places for point in vectors(place)]
            first = constant(0, DType.F32) if decay is None else target * decay
            with b.fence():
                sums = b.fold(summed.length, [point.vectors([first])[0] for point in points_], step)
            for point, total in zip(points_, sums, strict=True):
                point.write(buffer, index, total)

        if isinstance(own.length, int):
            whole_tiles, rest = divmod(own.length, self.tile_rows)
            b.loop(whole_tiles, lambda n: tile(n * self.tile_rows, self.tile_rows, own.length - 1))
            tile(own.length - rest, rest, own.length - 1) if rest else None
        else:
            b.loop(
                ceil_divide(own.length, self.tile_rows),
                lambda n: tile(n * self.tile_rows, self.tile_rows, own.length - 1),
            )
