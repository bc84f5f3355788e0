"""Scan stages: a warp or a thread for each line.

A few long lines are cut into chunks, whose totals are scanned first. A combiner that is not
associative runs in order on one thread.
"""

from __future__ import annotations

from dataclasses import replace

from tensorkiln.ir.index import Index, Var, ceil_divide, estimate, flatten, maximum
from tensorkiln.ir.kernel import Kind, Stage, Store, holds, load
from tensorkiln.ir.loops_builder import State
from tensorkiln.ir.scalar import Expr, argument, select
from tensorkiln.schedule.gpu import tuning
from tensorkiln.schedule.gpu.accesses import Accesses
from tensorkiln.schedule.gpu.monoids import Monoid, as_monoid
from tensorkiln.schedule.gpu.points import Context, Points, combine, in_runs, transposed
from tensorkiln.schedule.gpu.reductions import launch_reduction
from tensorkiln.schedule.gpu.spaces import FlatAxes, Team, launch_threads, size_of
from tensorkiln.schedule.powers import power_of_two_above
from tensorkiln.schedule.stages import neutral_initials, simple_op


def launch_scan(context: Context, stage: Stage) -> None:
    _launch_scan(context, stage if _is_simple(stage) else as_monoid(stage) or stage, levels=2)


def _is_simple(stage: Stage) -> bool:
    return all(simple_op(stage, number) for number in range(len(stage.inputs)))


def _launch_scan(context: Context, stage: Stage, levels: int) -> None:
    is_monoid = isinstance(stage, Monoid) or _is_simple(stage)
    b, line = context.b, stage.inner[0] if stage.inner else Var("line", 1)
    accesses, lines = Accesses([*stage.inputs, *stage.combiner], stage.stores), estimate(size_of(stage.axes))
    is_across = lines >= context.warp_size and accesses.weight_along(stage.axes[-1]) > accesses.weight_along(
        line
    )
    steps = accesses.space([line], 1 if is_across else 4)
    threads = min(power_of_two_above(steps.items), context.warp_size) if is_monoid and not is_across else 1
    threads = context.chooser.by_rule("threads for each line of the scan", threads, 1)
    trips, initials, chunk = ceil_divide(steps.items, threads), stage.initials, Var("chunk", 1)
    most = tuning.SCAN_THREAD_STEPS if threads == 1 else tuning.SCAN_WARP_STEPS
    is_long = not isinstance(trips, int) or trips > 4 * most
    if is_monoid and levels and is_long and 32 * lines * threads < context.busy_threads:
        trips, chunk = most, Var("chunk", ceil_divide(steps.items, most * threads))
        initials = _chunk_starts(context, stage, chunk, most * threads * steps.lanes, levels)
    teams = FlatAxes([chunk, *stage.axes] if is_across else [*stage.axes, chunk])

    def run(thread: Index) -> None:
        team, at = Team(threads, thread % threads), teams.bind(b, thread // threads)
        is_active = teams.guard(thread // threads)

        def trip(number: Index, before: State) -> State:
            item = (at[chunk] * trips + number) * threads + team.rank
            points = Points(context, {**at, **steps.bind(b, item)}, steps.lanes)
            return _scan_items(context, stage, team, points, [is_active, steps.guard(item)], before)

        unused = [b.bits(0, x.dtype) for x in stage.inputs]
        b.fold(trips, b.when(is_active, unused, lambda: Points(context, at).scalars(initials)), trip)

    launch_threads(context, teams.items * threads, run)


def _scan_items(
    context: Context, stage: Stage, team: Team, points: Points, guards: list[Index], before: State
) -> State:
    """Each thread of the team takes its lanes. Returns the total so far."""
    b, count = context.b, len(stage.inputs)

    def elements() -> State:
        return [x for lane in transposed(points.values(stage.inputs)) for x in lane]

    def running(total: State, flat: State) -> list[State]:
        totals = [total]
        for element in in_runs(flat, count):
            totals.append(combine(context, stage, totals[-1], element))
        return totals

    def store(before: State, flat: State) -> State:
        results = running(before, flat)[1:]
        points.with_arguments(transposed(results)).store(stage.stores)
        return results[-1]

    if team.threads == 1:
        return b.when_all(guards, before, lambda: store(before, elements()))

    def from_rank(values: State, rank: Index) -> State:
        lane = b.index((b.thread - b.thread % team.threads + rank) % context.warp_size)
        return [b.exchange(x, lane) for x in values]

    def after(earlier: State, following: State, distance: int, otherwise: State) -> State:
        pairs = zip(combine(context, stage, earlier, following), otherwise, strict=True)
        return [b.apply("select", b.holds(team.rank - distance), *pair) for pair in pairs]

    flat = b.when_all(guards, Points(context, {}).scalars(neutral_initials(stage)) * points.lanes, elements)
    prefix = running(flat[:count], flat[count:])[-1]
    for distance in (1 << power for power in range(team.threads.bit_length() - 1)):
        prefix = after(from_rank(prefix, team.rank + context.warp_size - distance), prefix, distance, prefix)
    start = after(before, from_rank(prefix, team.rank + context.warp_size - 1), 1, before)
    b.when_all(guards, start, lambda: store(start, flat))
    return combine(context, stage, before, from_rank(prefix, team.threads - 1))


def _chunk_starts(context: Context, stage: Stage, chunk: Var, length: int, levels: int) -> tuple[Expr, ...]:
    """What comes before each chunk. The last one's total is not needed, so only whole chunks are reduced."""
    earlier, within = Var(f"earlier{levels}", maximum(chunk.extent - 1, 0)), Var(f"within{levels}", length)
    axes = (*stage.axes, earlier)
    shape, position = [axis.extent for axis in axes], [axis.value for axis in axes]
    totals = [context.workspace(x.dtype, size_of(axes)) for x in stage.inputs]
    place = flatten(position, shape)
    stores = tuple(Store(buffer, place, argument(n, buffer.dtype)) for n, buffer in enumerate(totals))
    chunks = stage.substituted({stage.inner[0]: earlier.value * length + within.value})
    reduction = replace(
        stage,
        kind=Kind.REDUCE,
        axes=axes,
        stores=stores,
        inner=(within,),
        inputs=chunks.inputs,
        initials=neutral_initials(stage),
        commutative=_is_simple(stage),
    )
    launch_reduction(context, reduction, levels=0)
    inputs = tuple(load(buffer, place) for buffer in totals)
    _launch_scan(context, replace(stage, inner=(earlier,), inputs=inputs, stores=stores), levels - 1)
    previous = chunk.value - 1
    place = flatten([*position[:-1], previous], shape)
    pairs = zip(totals, stage.initials, strict=True)
    return tuple(
        select(holds(previous), load(buffer, place, (previous,)), initial) for buffer, initial in pairs
    )
