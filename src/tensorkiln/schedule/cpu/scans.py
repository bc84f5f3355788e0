"""Scan stages: a lane for each line, or doubling steps within a vector along the line."""

from __future__ import annotations

from functools import partial

from tensorkiln.base.dtypes import DType
from tensorkiln.ir.index import Index, bounds, ceil_divide, maximum, minimum, unflatten
from tensorkiln.ir.kernel import Stage
from tensorkiln.ir.loops_builder import State
from tensorkiln.schedule.cpu import tuning
from tensorkiln.schedule.cpu.combining import combine, running_totals
from tensorkiln.schedule.cpu.nests import Span, block_of, nest, points, size_of, vector_loop, whole
from tensorkiln.schedule.cpu.point import SCALAR, Binding, Context, Lanes, Point
from tensorkiln.schedule.cpu.tasks import in_parallel, positive
from tensorkiln.schedule.cpu.vectorising import Body, choose_vectors
from tensorkiln.schedule.stages import neutral_initials, simple_op


def scan_in_parallel(context: Context, stage: Stage) -> None:
    scan, spans, line = _Scan(context, stage), whole(stage.axes), whole(stage.inner)
    choice, (few, most) = scan.choice, bounds(size_of(spans))
    is_long = choice.var in stage.inner and bounds(size_of(line))[1] >= tuning.LONG_SCAN_LENGTH
    if is_long and few > 0 and most <= tuning.DIVIDED_LINES:
        scan.run_in_blocks(most)
        return
    in_parallel(
        context.b,
        sorted(spans, key=lambda span: span.var == choice.var),
        2 * scan.point_cycles * points(line),
        lambda var: choice.lanes if var == choice.var else 1,
        scan.run,
        work=size_of(line),
    )


class _Scan:
    def __init__(self, context: Context, stage: Stage) -> None:
        self.context, self.b, self.stage, self.line = context, context.b, stage, whole(stage.inner)
        is_simple = all(simple_op(stage, number) for number in range(len(stage.inputs)))
        body = Body([*stage.inputs, *stage.combiner], stage.stores, arguments=[*stage.axes, *stage.inner])
        spans = [*(self.line if is_simple else ()), *whole(stage.axes)]
        self.choice, self.point_cycles = choose_vectors(context, "scan", body, spans)
        chain = tuning.LONGEST_CHAIN * (self.choice.lanes if self.choice.var in stage.inner else 1)
        is_long = any(bounds(span.length)[1] > chain for span in self.line)
        # The totals of long f32 sums are carried in f64, which keeps them accurate.
        self.sums = [
            n
            for n, x in enumerate(stage.inputs)
            if is_long and x.dtype is DType.F32 and simple_op(stage, n) == "add"
        ]

    def _converted(self, state: State, dtype: DType) -> State:
        return [self.b.apply("convert", x, dtype=dtype) if n in self.sums else x for n, x in enumerate(state)]

    def _carry(self, totals: State, following: State) -> State:
        narrow = (self._converted(x, DType.F32) for x in (totals, following))
        results, wide = combine(self.context, self.stage, *narrow), self._converted(following, DType.F64)
        for n in self.sums:
            results[n] = self.b.apply("add", totals[n], wide[n])
        return results

    def _initial(self, at: Binding) -> State:
        return self._converted(Point(self.context, at).values(self.stage.initials), DType.F64)

    def run(self, piece: list[Span]) -> None:
        b, choice = self.b, self.choice

        def body(at: Binding, state: State) -> State:
            if choice.var is None:
                return self._lines(at, SCALAR, state)
            if choice.var in self.stage.axes:
                return vector_loop(b, piece[-1], choice.lanes, at, self._lines)
            self._along(at)
            return state

        nest(b, [span for span in piece if span.var != choice.var], {}, body)

    def _lines(self, at: Binding, lanes: Lanes, state: State) -> State:
        context, stage = self.context, self.stage

        def step(at: Binding, so_far: State) -> State:
            totals = self._carry(so_far, Point(context, at, lanes).vectors(stage.inputs))
            Point(context, at, lanes, self._converted(totals, DType.F32)).store(stage.stores)
            return totals

        initial = self._converted(Point(context, at, lanes).vectors(stage.initials), DType.F64)
        nest(self.b, self.line, at, step, initial)
        return state

    def _prefixes(self, at: Binding, lanes: Lanes) -> State:
        point, join = Point(self.context, at, lanes), partial(combine, self.context, self.stage)
        return running_totals(
            self.b, point.vectors(self.stage.inputs), point.vectors(neutral_initials(self.stage)), join
        )

    def _store(self, at: Binding, lanes: Lanes, before: State, prefixes: State) -> None:
        starts = [self.b.splat(x, lanes.count) for x in self._converted(before, DType.F32)]
        Point(self.context, at, lanes, combine(self.context, self.stage, starts, prefixes)).store(
            self.stage.stores
        )

    def _along(self, at: Binding) -> None:
        b, count, initial = self.b, self.choice.lanes, self._initial(at)

        def step(at: Binding, lanes: Lanes, before: State) -> State:
            self._store(at, lanes, before, prefixes := self._prefixes(at, lanes))
            return self._carry(before, [b.shuffle(x, x, [count - 1] * before[0].lanes) for x in prefixes])

        vector_loop(
            b, self.line[0], count, at, step, initial if self.sums else [b.splat(x, count) for x in initial]
        )

    def _block(self, span: Span, at: Binding, before: State | None) -> State:
        """Returns the block's own total. Given the total before it, it stores its results too."""
        b, count, join = self.b, self.choice.lanes, partial(combine, self.context, self.stage)

        def step(at: Binding, lanes: Lanes, so_far: State) -> State:
            prefixes = self._prefixes(at, lanes)
            if before is not None:
                self._store(at, lanes, before, join(so_far, prefixes))
            return join(so_far, [b.shuffle(x, x, [count - 1] * count) for x in prefixes])

        neutral = [b.splat(x, count) for x in Point(self.context, at).values(neutral_initials(self.stage))]
        return [b.shuffle(x, x, [0]) for x in vector_loop(b, span, count, at, step, neutral)]

    def run_in_blocks(self, lines: int) -> None:
        """Each block is totalled by itself, so its results are the same however it learns what precedes it.

        That is from the block before; or from a first pass, if there are more threads than lines.
        """
        b, stage, (line,) = self.b, self.stage, self.line
        size = -(-tuning.SCAN_BLOCK // self.choice.lanes) * self.choice.lanes
        blocks = positive(b, ceil_divide(line.length, size))
        is_split = maximum(
            minimum(minimum(b.thread_count() - lines, line.length // tuning.LONG_SCAN_LENGTH), 1), 0
        )
        parts = positive(b, is_split * blocks)
        room = lines * (line.length // size + 1)
        types = [DType.F64 if n in self.sums else x.dtype for n, x in enumerate(stage.inputs)]
        tables = [b.allocate(dtype, room, shared=True) for dtype in types]  # What goes before each part.

        def binding(number: Index) -> Binding:
            return dict(zip(stage.axes, unflatten(number, [x.extent for x in stage.axes]), strict=True))

        def read(number: Index) -> State:
            return [b.load(b.address(table, number)) for table in tables]

        def write(number: Index, totals: State) -> None:
            for table, x in zip(tables, self._converted(totals, DType.F64), strict=True):
                b.store(b.address(table, number), x)

        def total(task: Index) -> None:
            """Of every block but a line's last, which may be short and precedes nothing."""
            number, block = unflatten(task, [lines, maximum(parts - 1, 1)])
            span = Span(line.var, block * size, size)
            write(number * parts + block + 1, self._block(span, binding(number), None))

        def add_up(number: Index) -> None:
            def step(block: Index, before: State) -> State:
                place = number * parts + block + 1
                write(place, after := self._carry(before, read(place)))
                return after

            write(number * parts, initial := self._initial(binding(number)))
            b.fold(parts - 1, initial, step)

        def scan(task: Index) -> None:
            number, first = unflatten(task, [lines, parts])

            def step(n: Index, before: State) -> State:
                span = block_of(line, b.variable(b.index(first + n), blocks), size)
                return self._carry(before, self._block(span, binding(number), before))

            b.fold(blocks - parts + 1, read(task), step)

        b.tasks(lines * (parts - 1), total)
        with b.fence():
            b.loop(lines, add_up)
        with b.fence():
            b.tasks(lines * parts, scan)
