"""Reduce stages. Several threads share an output, and combine their parts by shuffles and shared memory.

They take the elements of a commutative reduction in turn, and those of a monoid in runs. Any other
reduction runs on one thread for each output.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tensorkiln.ir.gpu_builder import VECTOR_BYTES
from tensorkiln.ir.index import Index, Var, ceil_divide, estimate, flatten, minimum, stride_of
from tensorkiln.ir.kernel import Stage, Store, load
from tensorkiln.ir.loops_builder import State
from tensorkiln.ir.scalar import argument
from tensorkiln.schedule.gpu import tuning
from tensorkiln.schedule.gpu.accesses import Accesses, Reference
from tensorkiln.schedule.gpu.monoids import as_monoid
from tensorkiln.schedule.gpu.points import Binding, Context, Points, combine, in_runs, transposed
from tensorkiln.schedule.gpu.spaces import FlatAxes, Team, block_threads, size_of, visit
from tensorkiln.schedule.powers import power_of_two_above, power_of_two_below
from tensorkiln.schedule.stages import neutral_initials, written_by


class ReduceSchedule:
    """For teams of `threads`, of which `busy` in all would keep the GPU busy."""

    def __init__(self, context: Context, stage: Stage, threads: int, busy: int) -> None:
        regroupable = stage if stage.commutative else as_monoid(stage)
        stage = regroupable or stage
        self.context, self.stage, self.may_regroup = context, stage, regroupable is not None
        accesses = Accesses([*stage.inputs, *stage.combiner])
        outputs = accesses.ordered(stage.axes)
        inner = accesses.ordered(stage.inner) if stage.commutative else stage.inner
        # Whether memory runs along what is reduced, so that neighbouring threads should share an output.
        weights = [max(map(accesses.weight_along, axes[-1:]), default=-1) for axes in (inner, outputs)]
        is_short = not inner or estimate(inner[-1].extent) < tuning.LEAST_TRANSPOSED
        self.is_horizontal = weights[0] > weights[1] or (weights[0] == weights[1] and not is_short)
        self.state_bytes = sum(x.dtype.itemsize for x in stage.inputs)
        main = max(accesses.all, key=lambda x: x.weight, default=None)
        if self.is_horizontal:
            self.outputs, self.inner = FlatAxes(outputs), accesses.space(inner, may_be_ragged=True)
        else:
            finish = max(Accesses((), stage.stores).ops, 1)
            most = tuning.LANE_BYTES // self.state_bytes
            if stage.inputs[0].dtype.is_float and (codes := accesses.codes()) is not None:
                most = min(tuning.STATE_BYTES // self.state_bytes, VECTOR_BYTES // codes.dtype.itemsize)
            most = min(most, tuning.REPEATED_OPS // finish)
            most = min(most, estimate(size_of(outputs)) * estimate(size_of(inner)) // threads)
            self.outputs, self.inner = accesses.space(outputs, most), FlatAxes(inner)
        self.run_items = self._run_items(main) if main and not self.is_horizontal else None
        lanes = self.outputs.lanes * self.inner.lanes
        self.batch = accesses.batch(tuning.REDUCE_BATCH, lanes)
        subject = f"threads for each output of the reduction into {written_by(stage.stores)}"
        self.parts = context.chooser.by_rule(subject, *self._sharings(threads, busy))
        count = self.inner.items
        if self.parts == 1 and isinstance(count, int) and 0 < count <= tuning.UNROLLED_TRIPS:
            self.batch = count if count * lanes * accesses.ops <= tuning.REPEATED_OPS else 1

    def _run_items(self, main: Reference) -> int | None:
        """The items of outputs in a panel's line, if memory goes on from there along what is reduced."""
        if len(self.outputs.axes) < 2 or not self.inner.axes or not self.stage.commutative:
            return None
        width = self.outputs.axes[-1].extent
        is_panel = stride_of(main.place, self.inner.axes[-1]) == width
        return (
            power_of_two_above(width // self.outputs.lanes) if is_panel and isinstance(width, int) else None
        )

    def _sharings(self, threads: int, busy: int) -> list[int]:
        """How many threads may share an output, with the best first."""
        has_room = self.state_bytes * tuning.BLOCK_THREADS <= tuning.REDUCE_SHARED_BYTES
        if not self.may_regroup or not has_room:
            return [1]
        outputs, length = max(estimate(self.outputs.items), 1), estimate(self.inner.items)
        if not isinstance(self.inner.items, int):
            length = max(length, tuning.BLOCK_THREADS)
        to_fill = min(power_of_two_above(-(-busy // outputs)), power_of_two_below(length))
        if self.is_horizontal:
            line = min(power_of_two_above(length), tuning.CACHE_LINE_BYTES // (4 * self.inner.lanes))
            best, most = max(to_fill, line, power_of_two_below(length // tuning.THREAD_ITEMS)), threads
        else:
            accurate = max(to_fill, power_of_two_above(length // tuning.LONGEST_CHAIN))
            best = 1 if length <= tuning.UNROLLED_TRIPS else accurate
            # A warp's worth of neighbouring outputs stays together, to read whole cache lines.
            together = min(self.run_items or power_of_two_above(outputs), self.context.warp_size, threads)
            most = threads // together
            if self.run_items:  # So a warp reads neighbouring lines.
                best = max(best, min(self.context.warp_size // together, power_of_two_below(length)))
        best = min(best, most)
        return [best, max(best // 2, 1), min(2 * best, most)]

    def tiles(self, threads: int) -> Index:
        return ceil_divide(self.outputs.items, threads // self.parts)

    def run(
        self,
        team: Team,
        tile: Index,
        binding: Binding,
        guards: Sequence[Index] = (),
        chunk: tuple[Index, Index] | None = None,
    ) -> None:
        """The outputs of one tile. The whole block must get here, whatever the guards."""
        context, stage, b, parts = self.context, self.stage, self.context.b, self.parts
        groups, lanes, count = team.threads // parts, self.outputs.lanes, len(stage.inputs)
        stride = 1 if self.is_horizontal else groups
        part = team.rank // stride % parts
        number = tile * groups + (team.rank // parts if self.is_horizontal else team.rank % groups)
        at, guards = {**binding, **self.outputs.bind(b, number)}, [*guards, self.outputs.guard(number)]
        output = Points(context, at, lanes)

        def step(batch: Sequence[Points], state: State) -> State:
            elements = [lane for points in batch for lane in transposed(points.values(stage.inputs))]
            return [
                x for n, own in enumerate(in_runs(state, count)) for x in self._add(own, elements[n::lanes])
            ]

        def accumulate() -> State:
            start = Points(context, {}).scalars(stage.initials if parts == 1 else neutral_initials(stage))
            add = partial(visit, context, self.inner, batch=self.batch, other_lanes=lanes)
            if stage.commutative or parts == 1:
                return add(Team(parts, part), at, step, start * lanes, part=chunk)
            first, length = chunk or (0, self.inner.items)
            share = ceil_divide(length, parts)
            own = first + part * share, minimum(share, length - part * share)
            return b.when(
                own[1] - 1, start * lanes, lambda: add(Team(1, 0), at, step, start * lanes, part=own)
            )

        def finish(totals: Sequence[State]) -> None:
            if parts > 1 and stage.initials != neutral_initials(stage):
                initials = Points(context, {}).scalars(stage.initials)
                totals = [combine(context, stage, initials, total) for total in totals]
            output.with_arguments(transposed(totals)).store(stage.stores)

        if parts == 1:
            b.when_all(guards, (), lambda: finish(in_runs(accumulate(), count)))
            return
        unused = [b.bits(0, x.dtype) for x in stage.inputs] * lanes
        totals = self._gather(in_runs(b.when_all(guards, unused, accumulate), count), stride, part)
        b.when_all([*guards, -part], (), lambda: finish(totals))

    def _add(self, total: State, elements: Sequence[State]) -> State:
        """Pairs first, where the order is free: that is both quicker and more accurate."""
        context, stage = self.context, self.stage
        while stage.commutative and len(elements) > 1:
            pairs = zip(elements[::2], elements[1::2], strict=False)
            elements = [*(combine(context, stage, *pair) for pair in pairs), *elements[len(elements) & ~1 :]]
        for element in elements:
            total = combine(context, stage, total, element)
        return total

    def _gather(self, totals: Sequence[State], stride: int, part: Index) -> Sequence[State]:
        """Combines the parts of threads that lie `stride` apart. Only the first of them gets the result."""
        context, stage, b = self.context, self.stage, self.context.b
        distance, end = stride, stride * self.parts
        while distance < min(end, context.warp_size):
            other = b.apply("xor", b.index(b.thread % context.warp_size), b.index(distance))
            totals = [combine(context, stage, x, [b.exchange(y, other) for y in x]) for x in totals]
            distance *= 2
        if distance == end:
            return totals
        # Now one thread in each warp has its warp's part of an output.
        here, slots = Points(context, {}), b.threads // distance * stride
        slot = b.thread // distance * stride + b.thread % stride
        flat, count = [x for total in totals for x in total], len(stage.inputs)
        with b.borrowing_shared():
            buffers = [context.shared(x.dtype, slots) for x in flat]

            def publish() -> None:
                for buffer, x in zip(buffers, flat, strict=True):
                    here.write(buffer, slot, [x])

            def collect(number: Index, state: State) -> State:
                others = [here.load(buffer, slot + (number + 1) * stride)[0] for buffer in buffers]
                pairs = zip(in_runs(state, count), in_runs(others, count), strict=True)
                return [x for pair in pairs for x in combine(context, stage, *pair)]

            b.when(stride - 1 - b.thread % distance, (), publish)
            b.barrier()
            result = b.when(-part, flat, lambda: b.fold(end // distance - 1, flat, collect))
            b.barrier()
        return in_runs(result, count)


def reduce_in_team(context: Context, stage: Stage, team: Team, binding: Binding, guard: Index) -> None:
    schedule = ReduceSchedule(context, stage, team.threads, team.threads)
    context.b.loop(schedule.tiles(team.threads), lambda tile: schedule.run(team, tile, binding, [guard]))


def split(context: Context, stage: Stage, chunk: Var) -> tuple[tuple[Store, ...], Stage]:
    """Stores that keep the results for each chunk in the workspace, and the stage that combines those."""
    shape = [chunk.extent, *(axis.extent for axis in stage.axes)]
    place = flatten([axis.value for axis in (chunk, *stage.axes)], shape)
    partials = [context.workspace(x.dtype, size_of([chunk, *stage.axes])) for x in stage.inputs]
    stores = tuple(Store(buffer, place, argument(n, buffer.dtype)) for n, buffer in enumerate(partials))
    return stores, replace(stage, inner=(chunk,), inputs=tuple(load(buffer, place) for buffer in partials))


def launch_reduction(context: Context, stage: Stage, *, levels: int = 2) -> None:
    """A long reduction, or one with few outputs, leaves partial results to another launch."""
    b = context.b
    schedule = ReduceSchedule(context, stage, tuning.BLOCK_THREADS, context.busy_threads)
    stage = schedule.stage
    threads = block_threads(context, schedule.outputs.items * schedule.parts)
    if not schedule.is_horizontal and schedule.parts > 1:
        threads = block_threads(context, power_of_two_above(schedule.outputs.items) * schedule.parts)
    tiles, length = schedule.tiles(threads), schedule.inner.items
    may_split = schedule.may_regroup and levels and not b.is_resident
    share = _chunk_items(schedule, estimate(tiles) * threads) if may_split else None
    if share is None:
        b.launch(tiles, threads, lambda tile: schedule.run(Team(threads, b.thread), tile, {}))
        return
    chunk, tile = Var(f"chunk{levels}", ceil_divide(length, share)), Var("tile", tiles)
    stores, rest = split(context, stage, chunk)
    schedule.stage = replace(stage, initials=neutral_initials(stage), stores=stores)
    blocks = FlatAxes([chunk, tile])

    def run(block: Index) -> None:
        at = blocks.bind(b, block)
        start = at[chunk] * share
        schedule.run(Team(threads, b.thread), at[tile], at, chunk=(start, minimum(share, length - start)))

    b.launch(blocks.items, threads, run)
    launch_reduction(context, rest, levels=levels - 1 if isinstance(length, int) else 0)


def _chunk_items(schedule: ReduceSchedule, threads: int) -> int | None:
    """How much of the reduction a block should take, or None for all of it."""
    length, least = schedule.inner.items, 2 * tuning.THREAD_ITEMS
    if not isinstance(length, int):
        # A size that is known only at run time may be huge; rows of a matrix are rarely so.
        is_many = estimate(schedule.outputs.items) >= tuning.MULTIPROCESSORS // 2
        if schedule.is_horizontal:
            return None if is_many else least * schedule.parts
        return 4 * least * schedule.parts
    chain = -(-length // schedule.parts)
    wanted = power_of_two_above(chain * threads // schedule.context.busy_threads)
    share = min(max(wanted, least), tuning.LONGEST_CHAIN)
    return share * schedule.parts if chain > 2 * share else None
