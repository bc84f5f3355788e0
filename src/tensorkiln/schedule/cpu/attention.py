"""Attend stages: a task takes a few rows through the keys, a block at a time, with an online softmax.

A block that is masked for all of the task's rows is skipped. Masked scores do count in a row that has no
others, so a task with such a row starts again, and skips nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import accumulate

from tensorkiln.base.dtypes import DType
from tensorkiln.ir.graph import LEAST_SCORE, MASKED_SCORE
from tensorkiln.ir.index import (
    Index,
    Var,
    bounds,
    ceil_divide,
    flatten,
    minimum,
    product,
    stride_of,
    substitute,
    unflatten,
)
from tensorkiln.ir.kernel import Kind, Stage, Store, holds, load
from tensorkiln.ir.loops import Register
from tensorkiln.ir.loops_builder import State
from tensorkiln.ir.opcodes import Combiner
from tensorkiln.ir.scalar import Access, Argument, Expr, argument, call, constant, rewrite, select, walk
from tensorkiln.schedule.cpu import tuning
from tensorkiln.schedule.cpu.combining import combine_each
from tensorkiln.schedule.cpu.maps import emit_map
from tensorkiln.schedule.cpu.nests import Span, block_of, nest, size_of, vector_loop, whole
from tensorkiln.schedule.cpu.operands import clear
from tensorkiln.schedule.cpu.point import Binding, Context, Lanes, Point
from tensorkiln.schedule.cpu.reductions import ReduceSchedule
from tensorkiln.schedule.cpu.tiling import Tile
from tensorkiln.schedule.cpu.vectorising import Body
from tensorkiln.schedule.stages import AttentionRoles, attention_roles, replace_in_stores, with_results

_NEGLIGIBLE = -75  # Beside the power of 0, those of less are nothing; and subnormal ones would be slow.
_MOST_LINES = 8  # Of a tile.
_LIKELY_ROWS = 48  # Where their number is open.

_Sums = Sequence[tuple[Binding, State]]  # Each line's place, and its vectors of rows.


def attend_in_parallel(context: Context, stage: Stage) -> None:
    roles = attention_roles(stage)
    spare = roles.rows[-1].extent - tuning.FEW_QUERIES - 1 if roles.rows else -1
    context.b.when(-1 - spare, (), lambda: _FewRows(context, stage, roles).run())
    context.b.when(spare, (), lambda: _ManyRows(context, stage, roles).run())


def _put(target: Expr, value: Expr) -> Store:
    return Store(target.access.buffer, target.access.index, value)


def _power(x: Expr) -> Expr:
    is_negligible = x < _NEGLIGIBLE
    return select(is_negligible, 0, call("exp", select(is_negligible, 0, x)))


def _loads(x: Expr) -> list[Expr]:
    return [node for node in walk([x]) if isinstance(node.op, Access)]


class _FewRows:
    """The lanes go along the features or the keys. A few heads that share their keys go together."""

    def __init__(self, context: Context, stage: Stage, roles: AttentionRoles) -> None:
        self.context, self.stage = context, stage
        _, rows, self.width, self.key, self.depth = roles[:5]
        self.given_queries, self.keys, self.values, self.is_masked = roles[5:]
        self.lanes = context.lanes_of(DType.F32)
        self.box = self._box(rows)
        self.height = math.prod(self.box.values())

    def _box(self, rows: list[Var]) -> dict[Var, int]:
        """How much of each of these axes a task takes."""
        are_few = bounds(product(x.extent for x in rows[:-1]))[1] <= tuning.SHARING_HEADS
        shared = {x: bounds(x.extent)[1] for x in rows[:-1] if are_few}
        return shared | {x: min(bounds(x.extent)[1], tuning.FEW_QUERIES) for x in rows[-1:]}

    def _place(self, row: Index, count: Index, number: Index) -> Index:
        return row * count + number

    def run(self) -> None:
        b, outer = self.context.b, [x for x in self.stage.axes if x not in (*self.box, self.width)]
        shape = [*(x.extent for x in outer), *(ceil_divide(x.extent, n) for x, n in self.box.items())]

        def task(number: Index) -> None:
            digits = unflatten(number, shape)
            blocks = zip(whole(list(self.box)), digits[len(outer) :], self.box.values(), strict=True)
            self.rows, self.at = [block_of(*each) for each in blocks], dict(zip(outer, digits, strict=False))
            self._task()

        work = product(x.extent for x in (*outer, *self.box, self.key, self.depth)) // self.lanes
        (b.loop if bounds(work)[1] < tuning.PARALLEL_CYCLES else b.tasks)(product(shape), task)

    def _rooms(self, *axes: Var | None) -> list[Expr]:
        """In one scratch buffer: for each row, an element along each axis, or a single one."""
        row = flatten([span.var.value - span.start for span in self.rows], list(self.box.values()))
        counts = [x.extent if x else 1 for x in axes]
        *starts, size = accumulate((self.height * count for count in counts), initial=0)
        buffer = self.context.scratch(DType.F32, size)
        return [
            load(buffer, start + self._place(row, count, x.value if x else 0))
            for start, count, x in zip(starts, counts, axes, strict=True)
        ]

    def _map(self, spans: Sequence[Span], *stores: Store) -> None:
        emit_map(self.context, [*self.rows, *spans], stores, self.at)

    def _task(self) -> None:
        b, within = self.context.b, Var("key_in_block", tuning.STREAMED_KEYS)
        state = self._rooms(None, None, None, None, self.depth, self.width)
        self.top, self.total, self.shift, self.decay, self.queries, self.sums = state
        buffer, room = self.top.access.buffer, self._rooms(within)[0].access
        # Idle lanes must not be subnormal.
        b.when(self.height - 1 - size_of(self.rows), (), lambda: clear(self.context, buffer, 0, buffer.size))
        least, lowest, zero = (constant(x, DType.F32) for x in (-math.inf, LEAST_SCORE, 0))
        self._map([], _put(self.top, least))
        self._map(whole([self.depth]), _put(self.queries, self.given_queries))

        def stream(keys: Span) -> None:
            scores = load(room.buffer, substitute(room.index, {within: self.key.value - keys.start}))
            self._score(keys, scores)
            following = call("max", self.top, LEAST_SCORE)
            self._map([], _put(self.decay, _power(self.shift - following)), _put(self.shift, following))
            self._weigh(keys, scores)
            self._add_values(keys, scores)

        def step(attempt: Index, number: Index) -> None:
            keys = block_of(whole([self.key])[0], number, tuning.STREAMED_KEYS)
            is_needed = self._unless_all(self.is_masked, [keys], holds(attempt - 1))
            b.when(is_needed, (), lambda: stream(keys))

        def sweep(attempt: Index) -> None:
            self._map([], _put(self.top, least), _put(self.shift, lowest), _put(self.total, zero))
            self._map(whole([self.width]), _put(self.sums, zero))
            b.loop(ceil_divide(self.key.extent, tuning.STREAMED_KEYS), partial(step, attempt))

        if self.is_masked.bits == 0:
            sweep(0)
        else:
            is_done, never = self.top > MASKED_SCORE / 10, constant(False, DType.BOOL)
            b.loop(2, lambda n: b.when(self._unless_all(is_done, [], never), (), lambda: sweep(n)))
        self._finish(with_results(self.stage.stores, [self.sums, self.total, self.top]))

    def _finish(self, stores: Sequence[Store]) -> None:
        """A row's factor is worked out first, once, and in vectors of rows."""
        body = Body((), stores)
        used = (x for node in body.nodes if self.width in body.depends[node] for x in node.operands)
        factors = {
            x: self._rooms(None)[0]
            for x in dict.fromkeys(used)
            if x.cost and x.dtype is DType.F32 and self.width not in body.depends[x]
        }
        if factors:
            self._map([], *(_put(place, x) for x, place in factors.items()))
        self._map(whole([self.width]), *replace_in_stores(stores, factors))

    def _unless_all(self, condition: Expr, spans: list[Span], anyway: Expr) -> Register | Index:
        """Whether the condition fails somewhere in the rows and these spans, or else `anyway`."""
        if condition.bits == 0:
            return 0
        flag, zero = load(self.context.scratch(DType.I32, 1), 0), constant(0, DType.I32)
        first = select(anyway, constant(1, DType.I32), zero)
        self._reduce("or", select(condition, zero, 1), first, [], [*self.rows, *spans], flag)
        with self.context.b.fence():
            return Point(self.context, {}).values([flag.unequal(0)])[0]

    def _reduce(
        self, op: Combiner, term: Expr, first: Expr, spans: list[Span], inner: list[Span], target: Expr
    ) -> None:
        result = argument(0, term.dtype)
        combiner = call(op, result, argument(1, term.dtype))
        axes, summed = (tuple(span.var for span in part) for part in (spans, inner))
        stage = Stage(
            Kind.REDUCE, axes, (_put(target, result),), summed, (term,), (first,), (combiner,), True
        )
        ReduceSchedule(self.context, stage, spans, inner).run(spans, inner, self.at)

    def _finish_scores(self, keys: Span, scores: Expr) -> None:
        """From the products in memory."""
        (score,) = self.stage.combiner
        score = rewrite([score], lambda x: scores if isinstance(x.op, Argument) else x)[score]
        self._map([keys], _put(scores, score))
        self._reduce("max", scores, self.top, self.rows, [keys], self.top)

    def _score(self, keys: Span, scores: Expr) -> None:
        b, (depth,), lane = self.context.b, whole([self.depth]), Var("lane", self.lanes)

        def add(xs: State, ys: State) -> State:
            return [b.apply("add", *xs, *ys)]

        def products(number: Index, at: Binding, state: State) -> State:
            """A vector of keys, each with a vector of sums along the depth."""
            offsets = [number * self.lanes + n for n in range(self.lanes)]
            is_ragged = keys.length % self.lanes != 0
            places = [keys.start + (minimum(x, keys.length - 1) if is_ragged else x) for x in offsets]

            def step(at: Binding, lanes: Lanes, sums: State) -> State:
                (query,) = Point(self.context, at, lanes).vectors([self.queries])
                parts = (
                    Point(self.context, {**at, self.key: x}, lanes).vectors([self.keys])[0] for x in places
                )
                return [b.apply("fma", query, *pair) for pair in zip(parts, sums, strict=True)]

            sums = vector_loop(
                b, depth, self.lanes, at, step, [b.constant(0, DType.F32, self.lanes)] * self.lanes
            )
            point = Point(
                self.context, {**at, self.key: keys.start + offsets[0] + lane.value}, Lanes(lane, self.lanes)
            )
            point.write(
                scores.access.buffer, scores.access.index, combine_each(b, [[x] for x in sums], add)[0]
            )
            return state

        with b.fence():
            if all(stride_of(x.access.index, self.depth) == 1 for x in _loads(self.keys)):
                b.loop(
                    ceil_divide(keys.length, self.lanes),
                    lambda n: nest(b, self.rows, self.at, partial(products, n)),
                )
            else:
                zero = constant(0, DType.F32)
                self._reduce("add", self.keys * self.queries, zero, [*self.rows, keys], [depth], scores)
        self._finish_scores(keys, scores)

    def _weigh(self, keys: Span, scores: Expr) -> None:
        self._map([keys], _put(scores, _power(scores - self.shift)))
        self._reduce("add", scores, self.total * self.decay, self.rows, [keys], self.total)

    def _add_values(self, keys: Span, powers: Expr) -> None:
        spans = [*self.rows, *whole([self.width])]
        self._reduce("add", self.values * powers, self.sums * self.decay, spans, [keys], self.sums)


class _ManyRows(_FewRows):
    """The rows lie in the lanes. So keys and values are read where they lie, and no lanes are combined."""

    def _box(self, rows: list[Var]) -> dict[Var, int]:
        """A wider tile reads the keys and values less often, but may have more idle lanes."""
        registers, length = self.context.target.vector_registers, rows[-1].extent
        costs = {}
        for vectors in range(2, registers // 16 + 3):
            tile = Tile(min((registers - 1) // vectors - 1, _MOST_LINES), vectors, self.lanes)
            padded = length + -length % tile.columns if isinstance(length, int) else 0
            costs[tile] = (padded or _LIKELY_ROWS + tile.columns / 2) * (1 + 1.2 / vectors + 1 / tile.rows)
        self.tile = self.context.chooser.cheapest("attention's register tile", costs)
        return {rows[-1]: self.tile.columns}

    def _place(self, row: Index, count: Index, number: Index) -> Index:
        return number * self.height + row

    def _points(self, at: Binding, values: State = (), is_masked: bool = False) -> list[Point]:
        """One for each vector of rows, with one of the values as its argument."""
        (row,), lane, points = self.rows, Var("lane", self.lanes), []
        for number, first in enumerate(range(0, self.height, self.lanes)):
            mask = self.context.b.first_lanes(row.length - first, self.lanes) if is_masked else None
            binding = {**self.at, **at, row.var: row.start + first + lane.value}
            points.append(
                Point(self.context, binding, Lanes(lane, self.lanes, mask), values[number : number + 1])
            )
        return points

    def _read(self, x: Expr, at: Binding | None = None) -> list[Register]:
        return [point.vectors([x])[0] for point in self._points(at or {})]

    def _write(self, target: Expr, values: State, at: Binding | None = None) -> None:
        for point, value in zip(self._points(at or {}), values, strict=True):
            point.write(target.access.buffer, target.access.index, value)

    def _multiply(
        self, own: Span, summed: Span, given: Expr, held: Expr, first: Expr, finish: Callable[[_Sums], None]
    ) -> None:
        """`first[row, own] + Σ given[own, summed] * held[row, summed]`, a tile at a time."""
        b, height, vectors = self.context.b, self.tile.rows, self.tile.vectors

        def tile(start: Index, count: int) -> None:
            places = [{own.var: own.start + minimum(start + n, own.length - 1)} for n in range(count)]

            def step(number: Index, sums: State) -> State:
                here, previous = {summed.var: summed.start + number}, iter(sums)
                parts = self._read(held, here)
                factors = (Point(self.context, {**self.at, **x, **here}).values([given])[0] for x in places)
                return [b.apply("fma", factor, part, next(previous)) for factor in factors for part in parts]

            with b.fence():
                sums = b.fold(summed.length, [x for place in places for x in self._read(first, place)], step)
                finish([(place, sums[n * vectors : (n + 1) * vectors]) for n, place in enumerate(places)])

        tiles = own.length // height if isinstance(own.length, int) else ceil_divide(own.length, height)
        b.apart(lambda: b.loop(tiles, lambda n: tile(n * height, height)))
        if isinstance(rest := own.length % height, int) and rest:
            tile(own.length - rest, rest)

    def _score(self, keys: Span, scores: Expr) -> None:
        b, (score,) = self.context.b, self.stage.combiner
        # A bias whose rows are not side by side needs a map, which transposes it.
        is_fused = all(
            stride_of(x.access.index, self.rows[0].var) in (0, 1) and not x.operands for x in _loads(score)
        )

        def finish(tile: _Sums) -> None:
            lines = []
            for place, sums in tile:
                lines.append(
                    [x.vectors([score])[0] for x in self._points(place, sums, True)] if is_fused else sums
                )
                self._write(scores, lines[-1], place)
            if is_fused:  # Unlike `max`, this is one instruction. A NaN still shows in the sums.
                columns = zip(*lines, self._read(self.top), strict=True)
                self._write(
                    self.top,
                    [
                        reduce(lambda x, y: b.apply("select", b.apply("gt", x, y), x, y), each)
                        for each in columns
                    ],
                )

        self._multiply(keys, whole([self.depth])[0], self.keys, self.queries, constant(0, DType.F32), finish)
        if not is_fused:
            self._finish_scores(keys, scores)

    def _weigh(self, keys: Span, scores: Expr) -> None:
        b = self.context.b

        def step(number: Index, totals: State) -> State:
            place = {keys.var: keys.start + number}
            powers = self._read(_power(scores - self.shift), place)
            self._write(scores, powers, place)
            return [b.apply("add", *pair) for pair in zip(totals, powers, strict=True)]

        with b.fence():
            self._write(self.total, b.fold(keys.length, self._read(self.total * self.decay), step))

    def _add_values(self, keys: Span, powers: Expr) -> None:
        def finish(tile: _Sums) -> None:
            for place, sums in tile:
                self._write(self.sums, sums, place)

        self._multiply(whole([self.width])[0], keys, self.values, powers, self.sums * self.decay, finish)
