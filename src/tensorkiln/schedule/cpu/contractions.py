"""Contract stages: a register-tiled matrix product, which convolutions share.

A task computes one block of the result. It packs its block of the right operand into strips, unless
that is already laid out well, and reads the left operand where it lies, through its index
expression. Finished tiles pass through a small buffer to the epilogue, which is an ordinary map.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from tensorkiln.base.dtypes import DType
from tensorkiln.ir.index import (
    Index,
    Var,
    bounds,
    ceil_divide,
    estimate,
    is_at_most,
    leaves,
    maximum,
    minimum,
    product,
    substitute,
    unflatten,
)
from tensorkiln.ir.kernel import Stage, Store, holds, load, reindexer
from tensorkiln.ir.loops import Register
from tensorkiln.ir.loops_builder import State
from tensorkiln.ir.scalar import Access, Buffer, Expr, select, walk
from tensorkiln.schedule.cpu import tuning
from tensorkiln.schedule.cpu.dividing import Blocks, Division, Parts, Task
from tensorkiln.schedule.cpu.maps import emit_map
from tensorkiln.schedule.cpu.narrowing import changing, emptied_unless, may_hold, narrowed
from tensorkiln.schedule.cpu.nests import Span, block_of, nest, points, size_of, whole
from tensorkiln.schedule.cpu.operands import (
    Left,
    Operands,
    Product,
    Right,
    clear,
    feedings,
)
from tensorkiln.schedule.cpu.point import Binding, Context, Lanes, Point
from tensorkiln.schedule.cpu.tiling import Demand, block_costs, registers_of, tile_costs
from tensorkiln.schedule.masks import where_results_are_used, where_stores_change, without_masked_terms
from tensorkiln.schedule.powers import power_of_two_above
from tensorkiln.schedule.stages import Roles, lane_stride, with_results


class ContractSchedule:
    def __init__(
        self,
        context: Context,
        stage: Stage,
        roles: Roles,
        *,
        is_parallel: bool,
        has_few_rows: bool = False,
        dtype: DType | None = None,
        demand: Demand = Demand(),  # noqa: B008
    ) -> None:
        """With `has_few_rows`, an open number of rows is taken one at a time."""
        self.context = context
        self.batch = roles.batch
        self.is_transposed = stage.axes[-1] in roles.rows
        self.dtype, self.demand = dtype or roles.left.dtype, demand
        self.row = Var("row", product(axis.extent for axis in roles.rows))
        self.column = Var("column", product(axis.extent for axis in roles.columns))
        flat: dict[Var, Index] = {}
        for var, axes in ((self.row, roles.rows), (self.column, roles.columns)):
            flat.update(zip(axes, unflatten(var.value, [axis.extent for axis in axes]), strict=True))
        new = reindexer(lambda index: substitute(index, flat), {}, [roles.left, roles.right])
        self.counted = without_masked_terms(stage)[1]
        self.flattened = stage.substituted(flat)
        self.stores, self.used = self.flattened.stores, where_results_are_used(self.flattened)

        lanes = context.lanes_of(self.dtype)
        if isinstance(self.column.extent, int):
            lanes = min(lanes, power_of_two_above(self.column.extent))
        height = 1 if has_few_rows else self.row.extent
        tiles = tile_costs(height, self.column.extent, lanes, context.target, demand)
        self.tile = context.chooser.cheapest("its register tile", tiles)
        work = Product(new(roles.left), new(roles.right), self.row, self.column, stage.inner)
        self.operands = self._feed(work, height == 1)
        self.feeding = self.operands.feeding
        sizes = (*self.batch, self.row, self.column, *stage.inner)
        cycles = points(whole(sizes)) / lanes if is_parallel else 0
        cycles *= self._vector_cycles(estimate(height)) * estimate(height) / estimate(self.row.extent)
        is_static = all(isinstance(axis.extent, int) for axis in sizes)
        self.is_parallel = is_parallel and (cycles >= tuning.PARALLEL_CYCLES or not is_static)
        # Few rows wait for the right operand, and so have more time to share than their arithmetic shows.
        waits = 1 + tuning.STREAMED_WORD_CYCLES / max(estimate(height), 1) * (stage.words is None)
        tasks = int(cycles * waits) // (2 * tuning.TASK_CYCLES)
        self.most_tasks = min(tasks, tuning.MOST_TASKS) if is_static else tuning.MOST_TASKS
        spare = context.target.vector_registers - registers_of(self.tile, context.target, demand)
        self.is_apart = spare < tuning.SPARE_REGISTERS and points(whole(stage.inner)) >= tuning.APART_TERMS
        blocks = block_costs(
            self.tile,
            points(whole(self.batch)),
            height,
            self.column.extent,
            estimate(self.operands.depth) * self.dtype.itemsize,
            cycles,
            packs_left=self.feeding.left is not Left.IN_PLACE,
            packs_right=self.feeding.right is Right.PACKED,
        )
        self.block_rows, self.block_columns = context.chooser.cheapest("its blocks", blocks)

    def _vector_cycles(self, rows: int) -> float:
        """For one term of one vector of sums."""
        return 1

    def _feed(self, work: Product, has_one_row: bool) -> Operands:
        feeding = self.context.chooser.by_rule("its operands", *feedings(work, self.tile, has_one_row))
        return Operands(self.context, work, self.tile, feeding)

    def run(self, binding: Binding | None = None) -> None:
        b, tile, chunks = self.context.b, self.tile, self.operands.chunks.pieces
        may_split = isinstance(chunks, int) and not (self.operands.is_long or self.used or self.counted)
        may_split &= estimate(self.operands.depth) >= tuning.LEAST_PART_TERMS
        division = Division(
            [axis.extent for axis in self.batch],
            Blocks(self.row, tile.rows, self.block_rows // tile.rows),
            Blocks(self.column, tile.columns, self.block_columns // tile.columns),
            self.feeding,
            self.most_tasks,
            bounds(chunks)[1] if may_split and not where_stores_change(self.stores)[0] else 1,
            self.dtype,
        )

        def run_task(task: Task) -> None:
            at, spans = {**(binding or {}), **dict(zip(self.batch, task.batch, strict=True))}, [*task[1:3]]
            grains = {self.row: tile.rows, self.column: tile.columns}
            with b.fence():
                rows, columns = changing(self.context, self.stores, spans, at, grains.__getitem__)
                is_busy = 0 if [rows, columns] == spans else size_of([rows, columns]) - 1
                b.when(is_busy, (), lambda: self._block(task._replace(rows=rows, columns=columns), at))

        if self.is_parallel:
            division.run_in_parallel(self.context, run_task)
        else:
            division.run_in_turn(b, run_task)

    def _block(self, task: Task, at: Binding) -> None:
        b, tile, operands, chunks = self.context.b, self.tile, self.operands, self.operands.chunks
        _, rows, columns, step, parts = task
        is_chunked = chunks.pieces != 1 or self.is_transposed  # Then the epilogue takes the whole block.
        height = self.block_rows if is_chunked else tile.rows
        sums = self.context.scratch(self.dtype, height * self.block_columns)
        may_move = (
            not is_chunked and self.feeding.left is Left.IN_PLACE and is_at_most(tile.rows, self.row.extent)
        )
        has_runs = operands.is_long and bounds(chunks.pieces)[1] > tuning.SUMMED_CHUNKS

        kept, count = self.context.pointers[sums], chunks.pieces
        if parts:
            own = b.address(self.context.pointers[parts.buffer], parts.start + parts.chunk * parts.distance)
            kept = b.apply("select", b.holds(parts.are_made - 1), own, kept)
            count = b.variable(
                b.index((1 - parts.are_made - parts.are_added) * count + parts.are_made), count + 1
            )

        def chunk(turn: Index) -> None:
            number = b.variable(b.index(parts.chunk + turn), chunks.pieces) if parts else turn
            in_run = turn % tuning.SUMMED_CHUNKS if has_runs else turn
            inner = narrowed(self.context, self.counted, operands.summed(number), at)
            if any(x.scalar is not None for x in self.used):  # An unused block need not be packed.
                inner = emptied_unless(
                    self.context, may_hold(self.context, self.used, [rows, columns], at), inner
                )
            left = operands.left_block(rows, self.block_rows, inner, at)
            right = operands.right_block(columns, self.block_columns, inner, at)

            def band(band_number: Index) -> None:
                part = block_of(rows, band_number, tile.rows)
                first = band_number * tile.rows * self.block_columns if is_chunked else 0
                # A last band that is moved back is whole, so one address serves all its rows.
                moved = Span(self.row, minimum(part.start, self.row.extent - tile.rows), tile.rows)
                summed = moved if may_move and part.length != tile.rows else part

                def strip(n: Index) -> None:
                    own = block_of(columns, n, tile.columns)
                    b.when(number + 1 - chunks.pieces, (), lambda: self._warm_epilogue(part, own, at))
                    ahead = operands.next_block(own.start, step, number, band_number)
                    sum_tile = partial(self._tile, left, right, summed, own, inner, at)
                    totals = b.when(
                        may_hold(self.context, self.used, [part, own], at),
                        self._zeros(),
                        lambda: self._with_prefetching(sum_tile, ahead, inner, at, band_number, rows),
                    )
                    self._keep(totals, kept, first + n * tile.columns, in_run)

                strips = partial(b.loop, ceil_divide(columns.length, tile.columns), strip)
                b.apart(strips) if self.is_apart else strips()
                if not is_chunked:
                    self._epilogue(sums, part, columns, at, summed.start)

            with b.fence():
                b.loop(ceil_divide(rows.length, tile.rows), band)
            if has_runs:
                self._end_run(sums, rows, columns, number)

        if bounds(chunks.pieces)[0] < 1:
            b.when(-chunks.pieces, (), lambda: clear(self.context, sums, 0, sums.size))
        b.loop(count, chunk)
        if parts:
            b.loop(parts.are_added * chunks.pieces, partial(self._add_part, sums, rows, columns, parts))
        if is_chunked:
            is_last = -parts.are_made if parts else 0
            b.when(is_last, (), lambda: self._epilogue(sums, rows, columns, at, rows.start))

    def _add_part(self, sums: Buffer, rows: Span, columns: Span, parts: Parts, chunk: Index) -> None:
        """Whole vectors, since the tiles have stored those."""
        columns = columns._replace(length=ceil_divide(columns.length, self.tile.lanes) * self.tile.lanes)
        place = self._place(rows.start, columns)
        part = load(parts.buffer, parts.start + chunk * parts.distance + place)
        emit_map(
            self.context,
            [rows, columns],
            [Store(sums, place, select(holds(chunk - 1), load(sums, place) + part, part))],
        )

    def _zeros(self) -> State:
        return [self.context.b.constant(0, self.dtype, self.tile.lanes)] * (
            self.tile.rows * self.tile.vectors
        )

    def _places(self, rows: Span, columns: Span) -> tuple[list[Index], list[tuple[Index, Lanes]]]:
        """Of a tile's rows and vectors. Past an edge, the last is computed again, and then ignored."""
        b, tile = self.context.b, self.tile
        lane = Var("lane", tile.lanes)
        last_vector = ceil_divide(columns.length, tile.lanes) - 1
        last_row = tile.rows if self.feeding.left is Left.SIDE_BY_SIDE else rows.length - 1
        vectors = []
        for number in range(tile.vectors):
            first = minimum(number, last_vector) * tile.lanes
            is_masked = self.feeding.right is Right.MASKED
            used = minimum(columns.length - first, tile.lanes) if is_masked else tile.lanes
            lanes = Lanes(lane, tile.lanes, b.first_lanes(used, tile.lanes))
            vectors.append((columns.start + first + lane.value, lanes))
        return [rows.start + minimum(i, last_row) for i in range(tile.rows)], vectors

    def _prefetch(self, ahead: Access | None, at: Binding) -> None:
        if ahead is not None:
            b = self.context.b
            b.effect("prefetch", b.address(self.context.pointers[ahead.buffer], substitute(ahead.index, at)))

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
        context, b = self.context, self.context.b
        row_places, vectors = self._places(rows, columns)

        def step(at: Binding, totals: State) -> State:
            across = [
                Point(context, {**at, self.column: x}, lanes).vectors([right])[0] for x, lanes in vectors
            ]
            self._prefetch(ahead, at)
            previous, results = iter(totals), []
            for place in row_places:
                (factor,) = Point(context, {**at, self.row: place}).values([left])
                results += [self._add_product(factor, vector, next(previous)) for vector in across]
            return results

        zeros = self._zeros()
        return nest(b, inner, at, step, zeros, unroll=max(tuning.UNROLLED_TILE_OPS // len(zeros), 1))

    def _add_product(self, left: Register, right: Register, total: Register) -> Register:
        b = self.context.b
        if self.dtype.is_float:
            return b.apply("fma", left, right, total)
        return b.apply("add", b.apply("mul", left, right), total)

    def _with_prefetching(
        self,
        sum_tile: Callable[[Access | None], State],
        ahead: Access | None,
        inner: Sequence[Span],
        at: Binding,
        band: Index,
        rows: Span,
    ) -> State:
        """A few bands prefetch at every step. Many would fetch each line again and again, so they share."""
        if ahead is None:
            return sum_tile(self.operands.next_band(rows.start + band * self.tile.rows))
        b, tile, lines = self.context.b, self.tile, self.operands.lines
        height = min(self.row.extent, self.block_rows) if isinstance(self.row.extent, int) else rows.length
        turns = ceil_divide(height, tile.rows) // lines
        spare = turns - tuning.PREFETCHING_BANDS

        def fetch(at: Binding, state: State) -> State:
            self._prefetch(ahead, at)
            return state

        def after_own_share() -> State:
            var, start, length = max(inner, key=lambda span: estimate(span.length))
            share = ceil_divide(minimum(var.extent, bounds(length)[1]), maximum(turns, 1))
            nest(
                b,
                [Span(var, start + band // lines * share, share) if x.var == var else x for x in inner],
                at,
                fetch,
            )
            return sum_tile(None)

        return b.when(-1 - spare, b.when(spare, self._zeros(), after_own_share), lambda: sum_tile(ahead))

    def _warm_epilogue(self, rows: Span, columns: Span, at: Binding) -> None:
        """Fetches what a tile's epilogue will read and write while the tile is still being summed."""
        b, tile = self.context.b, self.tile
        if (
            points(whole([*self.batch, self.row, self.column])) * self.dtype.itemsize
            < tuning.PREFETCHED_BYTES
        ):
            return
        loads = [
            node.op
            for node in walk(x.value for x in self.stores)
            if isinstance(node.op, Access) and not node.operands
        ]
        places = [
            (x.buffer, x.index)
            for x in (*loads, *(Access(store.buffer, store.index) for store in self.stores))
            if self.row in leaves(x.index) and lane_stride(x.index, self.column, tile.lanes) == 1
        ]

        def row(number: Index) -> None:
            for buffer, index in dict.fromkeys(places):
                for column in range(0, tile.columns, 64 // buffer.dtype.itemsize):
                    point = {**at, self.row: rows.start + number, self.column: columns.start + column}
                    b.effect("prefetch", b.address(self.context.pointers[buffer], substitute(index, point)))

        b.loop(rows.length, row)

    def _keep(self, totals: State, sums: Register, first: Index, chunk: Index) -> None:
        b, tile = self.context.b, self.tile
        places = [
            first + i * self.block_columns + j * tile.lanes
            for i in range(tile.rows)
            for j in range(tile.vectors)
        ]
        pointers = [b.address(sums, place) for place in places]

        def with_earlier() -> State:
            with b.fence():
                return [
                    b.apply("add", b.load(p, tile.lanes), x) for p, x in zip(pointers, totals, strict=True)
                ]

        for pointer, total in zip(pointers, b.when(chunk - 1, totals, with_earlier), strict=True):
            b.store(pointer, total)

    def _place(self, first_row: Index, columns: Span) -> Index:
        return (self.row.value - first_row) * self.block_columns + self.column.value - columns.start

    def _end_run(self, sums: Buffer, rows: Span, columns: Span, chunk: Index) -> None:
        """After each of several runs of chunks, adds the sums to totals in f64, and rounds those back."""
        pieces, run, place = (
            self.operands.chunks.pieces,
            tuning.SUMMED_CHUNKS,
            self._place(rows.start, columns),
        )
        totals = self.context.scratch(DType.F64, sums.size)
        total = load(sums, place).to(DType.F64)
        total = select(holds(chunk - run), total + load(totals, place), total)
        stores = [Store(totals, place, total), Store(sums, place, total.to(DType.F32))]
        is_last = maximum(chunk % run + 1 - run, chunk + 1 - pieces)
        with self.context.b.fence():
            self.context.b.when(
                minimum(is_last, pieces - 1 - run),
                (),
                lambda: emit_map(self.context, [rows, columns], stores),
            )

    def _epilogue(self, sums: Buffer, rows: Span, columns: Span, at: Binding, first_row: Index) -> None:
        total = load(sums, self._place(first_row, columns))
        emit_map(self.context, [rows, columns], with_results(self.stores, [total]), at)
