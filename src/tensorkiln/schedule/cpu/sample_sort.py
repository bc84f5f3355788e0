"""Sorts a long line by an unsigned key: its elements are dealt into buckets, which are then sorted apart.

A bucket fits the cache, and threads exchange data only once. A sample of the keys gives the buckets' borders.
Dealing is stable, so the number of buckets does not show in the result.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from tensorkiln.base.dtypes import DType
from tensorkiln.ir.index import Index, ceil_divide, maximum, minimum
from tensorkiln.ir.kernel import Stage, load
from tensorkiln.ir.loops import Register
from tensorkiln.ir.loops_builder import State
from tensorkiln.ir.scalar import Expr
from tensorkiln.schedule.cpu import tuning
from tensorkiln.schedule.cpu.counting import PADDING, add_up, advance, clear, index_at, position_type
from tensorkiln.schedule.cpu.key_orders import bit_length, order_by_radix, order_by_rank, power_of_two
from tensorkiln.schedule.cpu.key_sort import private_room, store_in_order, write_keys
from tensorkiln.schedule.cpu.nests import Span
from tensorkiln.schedule.cpu.point import Binding, Context, Point
from tensorkiln.schedule.cpu.tasks import Each, positive
from tensorkiln.schedule.sort_keys import sort_key

_MOST_LEVELS = 8
_MOST_BUCKETS = 1 << _MOST_LEVELS
_SAMPLES_PER_BUCKET = 8
_BUCKETS_PER_THREAD = 4  # Since their sizes differ.
_LEAST_BUCKET = 1024
_INTERLEAVED = 8  # So many keys look for their buckets together, which hides each one's waits.
_SCATTERING = 40503  # Moves each sample within its stretch of the line, in case the keys are periodic.


class SampleSort:
    def __init__(self, context: Context, stage: Stage, key: Expr, at: Binding, *, is_parallel: bool) -> None:
        self.context, self.stage, self.key, self.at, self.is_parallel = context, stage, key, at, is_parallel
        self.b = b = context.b
        (self.axis,) = stage.inner
        self.length = length = self.axis.extent
        self.counter = position_type(length)
        self.each: Each = b.tasks if is_parallel else b.loop
        threads = b.thread_count() if is_parallel else 1
        for_threads = minimum(threads * _BUCKETS_PER_THREAD, length // _LEAST_BUCKET)
        wanted = positive(b, maximum(length // tuning.BUCKET_LENGTH, for_threads), _MOST_BUCKETS)
        self.levels = minimum(bit_length(b, wanted - 1), _MOST_LEVELS)
        self.buckets = power_of_two(b, self.levels)
        self.part_length = (
            positive(b, ceil_divide(length, minimum(threads, self.buckets) * PADDING)) * PADDING
        )
        self.parts = positive(b, ceil_divide(length, self.part_length), _MOST_BUCKETS)

    def _allocate(self, dtype: DType, count: Index) -> Register:
        return self.b.allocate(dtype, count + PADDING, shared=self.is_parallel)

    def _part(self, number: Index) -> Span:
        """The stretch of the line that one task deals out."""
        start = number * self.part_length
        return Span(self.axis, start, positive(self.b, self.length - start, self.part_length))

    def run(self) -> None:
        b, context, length = self.b, self.context, self.length
        homes = self._allocate(self.key.dtype, length)
        counts = self._allocate(self.counter, (_MOST_BUCKETS if self.is_parallel else 1) * _MOST_BUCKETS)
        dealt = [context.scratch(x.dtype, length, shared=self.is_parallel) for x in self.stage.inputs]
        tree = self._borders()
        with b.fence():
            self.each(self.parts, lambda part: self._find_homes(part, tree, homes, counts))
        starts = self._starts(counts)

        def deal(part: Index) -> None:
            own, (_, start, count) = b.address(counts, part * _MOST_BUCKETS), self._part(part)

            def move(n: Index) -> None:
                home = index_at(b, homes, start + n, _MOST_BUCKETS)
                elements = Point(context, {**self.at, self.axis: start + n}).values(self.stage.inputs)
                to = index_at(b, starts, home, length) + advance(b, own, home, length)
                for buffer, element in zip(dealt, elements, strict=True):
                    b.store(b.address(context.pointers[buffer], to), element)

            b.loop(count, move)

        with b.fence():
            self.each(self.parts, deal)
        stage = replace(self.stage, inputs=tuple(load(x, self.axis.value) for x in dealt))
        with b.fence():
            self.each(self.buckets, lambda number: self._sort_bucket(stage, starts, number))

    def _borders(self) -> Register:
        """The greatest key of each bucket but the last, as a tree in which node N leads to 2N and 2N + 1."""
        b, count, most = self.b, self.buckets * _SAMPLES_PER_BUCKET, _MOST_BUCKETS * _SAMPLES_PER_BUCKET
        room, stretch = partial(self._allocate, count=most), positive(b, self.length // count)
        samples, tree, order = room(self.key.dtype), room(self.key.dtype), room(DType.U32)

        def take(number: Index) -> None:
            place = minimum(number * stretch + number * _SCATTERING % stretch, self.length - 1)
            position = b.variable(b.index(place), self.length)
            (key,) = Point(self.context, {**self.at, self.axis: position}).values([self.key])
            b.store(b.address(samples, number), key)

        def level(depth: Index) -> None:
            nodes, below = power_of_two(b, depth), power_of_two(b, self.levels - depth)

            def node(n: Index) -> None:
                sample = index_at(b, order, (2 * n + 1) * below * (_SAMPLES_PER_BUCKET // 2), most)
                b.store(b.address(tree, nodes + n), b.load(b.address(samples, sample)))

            b.loop(nodes, node)

        with b.fence():
            b.loop(count, take)
        order_by_rank(self.context, samples, count, order, room, self.each)
        with b.fence():
            b.loop(self.levels, level)
        return tree

    def _find_homes(self, part: Index, tree: Register, homes: Register, counts: Register) -> None:
        """Notes each element's bucket, and how many the part has for each bucket."""
        b, span = self.b, self._part(part)
        homes, counts = b.address(homes, span.start), b.address(counts, part * _MOST_BUCKETS)

        def search(number: Index) -> None:
            places = [b.address(homes, number * _INTERLEAVED + n) for n in range(_INTERLEAVED)]

            def descend(node: Register, place: Register) -> Register:
                is_above = b.apply("lt", b.load(b.offset(tree, node)), b.load(place))
                return b.apply(
                    "add", b.apply("add", node, node), b.apply("convert", is_above, dtype=DType.I64)
                )

            leaves = b.fold(self.levels, [b.index(1)] * len(places), lambda _, x: [*map(descend, x, places)])
            for place, leaf in zip(places, leaves, strict=True):
                b.store(
                    place, b.apply("convert", b.apply("sub", leaf, b.index(self.buckets)), dtype=place.dtype)
                )

        write_keys(self.context, self.key, span, self.at, homes)
        with b.fence():
            b.loop(ceil_divide(span.length, _INTERLEAVED), search)
        clear(b, counts, self.buckets, PADDING)
        with b.fence():
            b.loop(
                span.length, lambda n: advance(b, counts, index_at(b, homes, n, _MOST_BUCKETS), self.length)
            )

    def _starts(self, counts: Register) -> Register:
        """Where each bucket starts, and the last ends. Each count becomes its part's start in the bucket."""
        b, starts = self.b, self._allocate(self.counter, _MOST_BUCKETS)

        def some_buckets(number: Index) -> None:
            def step(part: Index, state: State) -> State:
                own = b.load(pointer := b.address(counts, part * _MOST_BUCKETS + number * PADDING), PADDING)
                b.store(pointer, state[0])
                return [b.apply("add", state[0], own)]

            (sizes,) = b.fold(self.parts, [b.constant(0, self.counter, PADDING)], step)
            b.store(b.address(starts, number * PADDING), sizes)

        with b.fence():
            b.loop(ceil_divide(self.buckets, PADDING), some_buckets)
        add_up(b, starts, self.buckets + 1, self.context.lanes_of(self.counter))
        return starts

    def _sort_bucket(self, stage: Stage, starts: Register, number: Index) -> None:
        b, key = self.b, sort_key(stage)
        assert key is not None
        start, end = (index_at(b, starts, x, self.length + 1) for x in (number, number + 1))
        count = b.variable(b.index(end - start), self.length + 1)
        usual = 4 * maximum(tuning.BUCKET_LENGTH, self.length // _MOST_BUCKETS)

        def room(dtype: DType) -> Register:
            """A bucket may be the whole line, but not every thread's at once."""
            if not self.is_parallel:
                return self._allocate(dtype, self.length)
            own, spare = (
                private_room(b, usual)(dtype),
                self._allocate(dtype, self.length + _MOST_BUCKETS * PADDING),
            )
            return b.apply("select", b.holds(usual - count), own, b.address(spare, start + number * PADDING))

        line, keys = Span(self.axis, start, count), room(key.dtype)
        write_keys(self.context, key, line, self.at, keys)
        store_in_order(self.context, stage, line, self.at, order_by_radix(self.context, keys, count, room))
