"""Map stages: vector loops, with square tiles where an operand is read transposed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from tensorkiln.base.options import Options
from tensorkiln.base.targets import CpuTarget
from tensorkiln.ir.index import Index, Sum, Var, bounds, ceil_divide, estimate, minimum, stride_of, substitute
from tensorkiln.ir.kernel import Stage, Store, load
from tensorkiln.ir.loops import Register
from tensorkiln.ir.loops_builder import LoopsBuilder, State
from tensorkiln.ir.scalar import Buffer, Expr
from tensorkiln.schedule.cpu import tuning
from tensorkiln.schedule.cpu.interleaving import shares_of, short_spans, store_interleaved
from tensorkiln.schedule.cpu.narrowing import changing
from tensorkiln.schedule.cpu.nests import Span, block_of, nest, points, size_of, vector_loop, whole
from tensorkiln.schedule.cpu.point import SCALAR, Binding, Context, Lanes, Point
from tensorkiln.schedule.cpu.records import is_shuffled
from tensorkiln.schedule.cpu.tasks import in_parallel, in_strips
from tensorkiln.schedule.cpu.vectorising import Body, Vectors, fit_lanes, vector_costs
from tensorkiln.schedule.powers import power_of_two_below
from tensorkiln.schedule.stages import replace_in_stores, written_by

# A tile's rows are whole cache lines of f32.
_TILE = 16
# Tiles are taken a few lines of the source at a time, since memory delivers neighbouring lines together.
_BAND = 64
# A long band is shared among tasks, in strips of at least so many columns.
_STRIP = 512
# Beyond L2, a tile is a whole band, and so wide that the other operands and the result stream along it.
_LARGE_BYTES = 8 << 20
_LARGE_WIDTH = 256
_WIDE_RECORD_MARGIN = 0.5

_Tile: TypeAlias = Callable[[Span, Span], None]  # Takes the rows and the columns.


class MapChoice(NamedTuple):
    var: Var | None
    lanes: int
    across: Var | None = None  # The axis along which loads run that are transposed in tiles.
    short: tuple[Span, ...] = ()  # Innermost axes that are unrolled.

    def __str__(self) -> str:
        tiles = f", transposing tiles across {self.across.name}" if self.across else ""
        return f"{Vectors(self.var, self.lanes)}{tiles}{', interleaved' if self.short else ''}"


def _transposed(body: Body, var: Var | None, across: Var | None) -> list[Expr]:
    return [node for node in body.loads if body.is_transposed(node, var, across)] if var and across else []


def _interleaving(target: CpuTarget, body: Body, spans: Sequence[Span]) -> tuple[MapChoice, float] | None:
    if not (short := short_spans(spans, body.stores)):
        return None
    along, width, shares = spans[-len(short) - 1], points(short), shares_of(body, short)
    lanes, share = fit_lanes(along, body.native_lanes(along.var, target))
    ops = width * sum(node.cost * part for node, part in shares.items())
    if not is_shuffled(width, lanes) or (width > tuning.SHORT_RECORD and ops > tuning.RECORD_OPS):
        return None
    cycles = body.cycles(along.var, lanes, shares=shares, is_masked=estimate(along.length) < lanes)
    return MapChoice(along.var, lanes, short=short), (cycles + 1) * share


def _candidates(
    target: CpuTarget, body: Body, spans: Sequence[Span], runs: int
) -> tuple[MapChoice, dict[MapChoice, float]]:
    """The best, and each one's cycles for a point."""
    vectors, vector_cycles = vector_costs(body, spans, target, may_tile=True)
    choices: dict[Vectors, MapChoice] = {}
    for each in vector_cycles:
        counts = {x.var: len(_transposed(body, each.var, x.var)) for x in spans if x.length != 1}
        choices[each] = MapChoice(
            *each, max(counts, key=counts.__getitem__) if any(counts.values()) else None
        )
    best, costs = choices[vectors], {choices[each]: cycles for each, cycles in vector_cycles.items()}
    if found := _interleaving(target, body, spans):
        interleaved, costs[interleaved] = found
        # Wide records make long code, so they must be far better.
        margin = 1 if points(interleaved.short) <= tuning.SHORT_RECORD else _WIDE_RECORD_MARGIN
        best = interleaved if costs[interleaved] < costs[best] * margin else best
    is_long_chain = body.ops >= tuning.PAIRED_OPS and (
        runs * points(spans) >= tuning.PAIRED_POINTS
        or isinstance(size_of(whole([x.var for x in spans])), Sum)
    )
    if is_long_chain and best.var is not None and best.across is None and not best.short:
        along = next(span for span in spans if span.var == best.var)
        if estimate(along.length) >= 8 * best.lanes:
            single, best = best, best._replace(lanes=2 * best.lanes)
            costs[best] = costs[single]
    return best, costs


def is_interleaved(stage: Stage, target: CpuTarget) -> bool:
    spans = whole(stage.axes)
    return bool(
        short_spans(spans, stage.stores) and _candidates(target, Body((), stage.stores), spans, 1)[0].short
    )


class MapSchedule:
    def __init__(
        self, context: Context, spans: Sequence[Span], stores: Sequence[Store], runs: int = 1
    ) -> None:
        """`runs` says about how often a call goes over the spans."""
        self.context = context
        self.stores = stores
        self.body = Body((), stores)
        best, costs = _candidates(context.target, self.body, spans, runs)
        self.choice = context.chooser.decide(f"map into {written_by(stores)}", best, costs)
        self.cycles, self.across, self.short = costs[self.choice], self.choice.across, self.choice.short
        self.transposed = _transposed(self.body, self.choice.var, self.across)

    def grain(self, var: Var) -> int:
        if var == self.across:
            return _BAND if estimate(var.extent) >= 8 * _BAND else _TILE
        return self.choice.lanes if var == self.choice.var else 1

    def run_as_told(self, spans: Sequence[Span], options: Options) -> None:
        """As on a GPU, a tile is a task, and the unroll factor is how much each lane does in one trip."""
        if options.unroll and self.choice.var is not None and self.across is None and not self.short:
            vectors = min(power_of_two_below(options.unroll), tuning.MOST_UNROLLED_VECTORS)
            lanes = self.body.native_lanes(self.choice.var, self.context.target)
            self.choice = self.choice._replace(lanes=min(lanes, self.choice.lanes) * vectors)
        self.run_in_parallel(spans, options.tile * (options.unroll or 1))

    def run_in_parallel(
        self, spans: Sequence[Span], task_size: int = 0, also: Callable[[list[Span]], None] | None = None
    ) -> None:
        """Each task gives `also` its spans."""
        # The axes of a tile go last, so that a task never gets a single row of one.
        ordered = sorted(spans, key=lambda span: (span.var == self.choice.var, span.var == self.across))
        uncut = list(self.short) if self.short else ordered[-1:] if self.across else []
        divided = [span for span in ordered if span not in uncut]
        cycles = self.cycles * points(uncut)

        def task(piece: list[Span]) -> None:
            self.run(piece)
            if also:
                also(piece)

        b, work = self.context.b, size_of(uncut)
        if self.across and not task_size and isinstance(size_of(spans), int) and points(uncut) >= 2 * _STRIP:
            in_strips(b, divided, uncut[0], self.cycles, self.grain, _STRIP, task)
        else:
            in_parallel(
                b, divided, cycles, self.grain, lambda x: task([*x, *uncut]), work=work, size=task_size
            )

    def run(self, spans: Sequence[Span], binding: Binding | None = None) -> None:
        b = self.context.b
        with b.fence():
            spans = changing(self.context, self.stores, spans, binding or {}, self.grain)
        by_var = {span.var: span for span in spans}
        along = by_var.get(self.choice.var) if self.choice.var else None
        inside = (self.choice.var, self.across, *(span.var for span in self.short))
        outer = [span for span in spans if span.var not in inside]

        def body(at: Binding, state: State) -> State:
            if along is None:
                Point(self.context, at, SCALAR).store(self.stores)
            elif self.across is None:
                self._line(along, at, self.stores)
            else:
                self._tiles(by_var[self.across], along, at)
            return state

        with b.fence():
            nest(b, outer, binding or {}, body)

    def _line(self, span: Span, binding: Binding, stores: Sequence[Store]) -> None:
        def body(at: Binding, lanes: Lanes, state: State) -> State:
            if self.short:
                store_interleaved(self.context, stores, self.short, at, lanes)
            else:
                Point(self.context, at, lanes).store(stores)
            return state

        vector_loop(self.context.b, span, self.choice.lanes, binding, body)

    def _tiles(self, across: Span, along: Span, binding: Binding) -> None:
        b = self.context.b
        width = max(_TILE, self.choice.lanes)
        nbytes = points(whole([across.var, along.var])) * self.transposed[0].dtype.itemsize
        is_large = estimate(across.length) >= _BAND and nbytes >= _LARGE_BYTES
        sizes = ("large", "small") if is_large else ("small", "large")
        if self.context.chooser.by_rule("its tiles", *sizes) == "large":
            height, width = _BAND, max(_LARGE_WIDTH, width)
            one_tile = self._buffered_tile(height, width, binding)
        else:
            height = _TILE
            one_tile = self._copied_tile(across, along, binding) or self._buffered_tile(
                height, width, binding
            )

        def band(number: Index) -> None:
            tall = block_of(across, number, _BAND)

            def column_of_tiles(n: Index) -> None:
                columns = block_of(along, n, width)
                b.loop(
                    ceil_divide(tall.length, height), lambda i: one_tile(block_of(tall, i, height), columns)
                )

            b.loop(ceil_divide(along.length, width), column_of_tiles)

        b.loop(ceil_divide(across.length, _BAND), band)

    def _copied_tile(self, across: Span, along: Span, binding: Binding) -> _Tile | None:
        """A plain transpose goes from registers straight to its place. At an edge, the squares overlap."""
        (store, *others), (node, *_) = self.stores, self.transposed
        b, side = self.context.b, min(self.context.lanes_of(node.dtype), _TILE)
        is_dense = stride_of(store.index, along.var) == 1 or along.length % side == 0
        fits = all(x.length % side == 0 or bounds(x.length)[0] >= side for x in (across, along))
        if others or store.value is not node or store.offset is not None or not (is_dense and fits):
            return None
        lane = Var("lane", side)

        def place(part: Span, number: Index, span: Span) -> Index:
            first = part.start + number * side
            return first if span.length % side == 0 else minimum(first, span.start + span.length - side)

        def square(row: Index, column: Index) -> None:
            def point(row: Index, column: Index) -> Point:
                return Point(self.context, {**binding, across.var: row, along.var: column}, Lanes(lane, side))

            vectors = [point(row + lane.value, column + n).vectors([node])[0] for n in range(side)]
            for n, vector in enumerate(transpose(b, vectors)):
                point(row + n, column + lane.value).write(store.buffer, store.index, vector)

        def one_tile(rows: Span, columns: Span) -> None:
            def line(i: Index) -> None:
                row = place(rows, i, across)
                b.loop(ceil_divide(columns.length, side), lambda j: square(row, place(columns, j, along)))

            b.loop(ceil_divide(rows.length, side), line)

        return one_tile

    def _buffered_tile(self, height: int, width: int, binding: Binding) -> _Tile:
        b = self.context.b
        row, column = Var("tile_row", height), Var("tile_column", width)
        width += _TILE * (height > _TILE)  # Its rows then fall in different cache sets.
        tiles = {node: self.context.scratch(node.dtype, height * width) for node in self.transposed}
        place = row.value * width + column.value
        replaced = {node: load(tile, place) for node, tile in tiles.items()}
        stores = replace_in_stores(self.stores, replaced)

        def one_tile(rows: Span, columns: Span) -> None:
            with b.fence():
                for node, tile in tiles.items():
                    self._transpose(node, tile, width, rows, columns, binding)

            def one_row(number: Index) -> None:
                def body(at: Binding, lanes: Lanes, state: State) -> State:
                    inside = {**at, column: at[columns.var] - columns.start}
                    Point(self.context, inside, lanes).store(stores)
                    return state

                at = {**binding, rows.var: rows.start + number, row: number}
                vector_loop(b, columns, self.choice.lanes, at, body)

            with b.fence():
                b.loop(rows.length, one_row)

        return one_tile

    def _transpose(
        self, node: Expr, tile: Buffer, width: int, rows: Span, columns: Span, binding: Binding
    ) -> None:
        """Fills the tile, a square of registers at a time. Past the last column, it is read again."""
        b = self.context.b
        side = min(self.context.lanes_of(node.dtype), _TILE)

        def square(first_row: Index, first_column: Index) -> None:
            lane = Var("lane", side)
            lanes = Lanes(lane, side, b.first_lanes(minimum(rows.length - first_row, side), side))
            vectors = []
            for number in range(side):
                column = columns.start + minimum(first_column + number, columns.length - 1)
                at = {**binding, rows.var: rows.start + first_row + lane.value, columns.var: column}
                vectors += Point(self.context, at, lanes).vectors([node])
                if width > _LARGE_WIDTH:  # No prefetcher follows so many short lines.
                    later = {**binding, rows.var: rows.start + first_row, columns.var: column + side}
                    source = self.context.pointers[node.access.buffer]
                    b.effect("prefetch", b.address(source, substitute(node.access.index, later)))
            for number, vector in enumerate(transpose(b, vectors)):
                b.store(
                    b.address(self.context.pointers[tile], (first_row + number) * width + first_column),
                    vector,
                )

        b.loop(
            ceil_divide(columns.length, side),
            lambda j: b.loop(ceil_divide(rows.length, side), lambda i: square(i * side, j * side)),
        )


def transpose(b: LoopsBuilder, rows: list[Register]) -> list[Register]:
    """Transposes a square of vectors by swapping ever larger blocks across the diagonal."""
    side = len(rows)
    step = 1
    while step < side:
        low = [side + lane - step if lane & step else lane for lane in range(side)]
        high = [side + lane if lane & step else lane + step for lane in range(side)]
        rows = [
            b.shuffle(rows[row - step], rows[row], high)
            if row & step
            else b.shuffle(rows[row], rows[row + step], low)
            for row in range(side)
        ]
        rows = [b.pure("settled", [x], x.dtype, side) for x in rows]
        step *= 2
    return rows


def emit_map(
    context: Context, spans: Sequence[Span], stores: Sequence[Store], binding: Binding | None = None
) -> None:
    MapSchedule(context, spans, stores).run(spans, binding)
