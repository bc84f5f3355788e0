"""Kernels of several stages: a task takes a block of rows through each in turn, within its own cache."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from tensorkiln.base.dtypes import DType
from tensorkiln.ir.index import Index, Var, bounds, ceil_divide, estimate, maximum
from tensorkiln.ir.kernel import Kernel, Kind, Stage, load
from tensorkiln.ir.loops_builder import State
from tensorkiln.ir.scalar import Access, Buffer, Expr, rewrite
from tensorkiln.schedule.choosing import Chooser
from tensorkiln.schedule.cpu import tuning
from tensorkiln.schedule.cpu.contractions import ContractSchedule
from tensorkiln.schedule.cpu.maps import MapSchedule
from tensorkiln.schedule.cpu.nests import Span, block_of, cut, nest, points, size_of, whole
from tensorkiln.schedule.cpu.orienting import choose_roles, orientations
from tensorkiln.schedule.cpu.point import Binding, Context
from tensorkiln.schedule.cpu.reductions import ReduceSchedule
from tensorkiln.schedule.cpu.tasks import in_parallel
from tensorkiln.schedule.cpu.temporaries import share_temporaries
from tensorkiln.schedule.powers import power_of_two_below
from tensorkiln.schedule.stages import as_reduction


class _RowStage(NamedTuple):
    cycles: float  # For each row.
    run: Callable[[Span, Binding], None]  # On a block of rows.


def run_by_rows(context: Context, kernel: Kernel, stages: list[Stage]) -> None:
    """Each task takes blocks of rows through all the stages.

    A stage finishes a block before the next begins, so the latencies of different rows overlap, and
    work on one value for each row runs in vectors too.
    """
    b, last = context.b, kernel.axes[-1]
    is_tiled = any(stage.kind is Kind.CONTRACT and orientations(context, stage) for stage in stages)
    largest = max((whole((*stage.axes, *stage.inner)) for stage in stages), key=points)
    fitting = 1 if is_tiled else max(tuning.ROW_BLOCK_BYTES // (4 * max(points(largest), 1)), 1)
    lanes = context.lanes_of(DType.F32)  # Many short rows may lie in the lanes.
    grain = lanes if min(fitting, estimate(last.extent) // 4) >= lanes else 1
    block = cut(whole([last]), power_of_two_below(fitting), lambda _: grain).block
    # The stages count rows from the start of the block, which is also how temporaries hold them.
    first, within = Var("block", ceil_divide(last.extent, block)), Var("row_in_block", block)
    temporaries = {x: x._replace(size=x.size * block) for x in kernel.temporaries}
    shifted = [stage.substituted({last: first.value * block + within.value}) for stage in stages]
    runs = points(whole(kernel.axes)) // block

    def scheduled(context: Context, layout: str) -> list[_RowStage]:
        moved = (_in_blocks(stage, temporaries, within, layout == "by columns") for stage in shifted)
        return [_row_stage(context, stage, within, runs) for stage in moved]

    layout, widest = "by rows", max((bounds(x.size)[1] for x in kernel.temporaries), default=1)
    if 1 < widest <= tuning.SHORT_ROW < block:
        # Across so short rows the lanes are better filled, if the temporaries have the rows side by side.
        trials = {x: scheduled(replace(context, chooser=Chooser()), x) for x in ("by rows", "by columns")}
        costs = {name: sum(x.cycles for x in trial) for name, trial in trials.items()}
        layout = context.chooser.cheapest("the temporaries' layout", costs)
    schedules = scheduled(context, layout)

    sharings = share_temporaries(kernel)

    def task(piece: list[Span]) -> None:
        for sharing in sharings:
            memory = b.allocate(sharing[0].dtype, reduce(maximum, (x.size for x in sharing)) * block)
            context.pointers.update({temporaries[x]: memory for x in sharing})

        def blocks(at: Binding, state: State) -> State:
            def one(number: Index) -> None:
                rows = block_of(piece[-1], number, block)
                for schedule in schedules:
                    schedule.run(Span(within, 0, rows.length), {**at, first: rows.start // block})

            b.loop(ceil_divide(piece[-1].length, block), one)
            return state

        nest(b, piece[:-1], {}, blocks)

    cycles = sum(schedule.cycles for schedule in schedules)
    in_parallel(
        b, whole(kernel.axes), cycles, lambda var: block if var == last else 1, task, work=size_of(largest)
    )


def _in_blocks(stage: Stage, temporaries: dict[Buffer, Buffer], row: Var, is_by_columns: bool) -> Stage:
    """The stage with temporaries that hold a block of rows."""

    def place(buffer: Buffer, index: Index) -> Index:
        return index * row.extent + row.value if is_by_columns else row.value * buffer.size + index

    def moved(node: Expr) -> Expr:
        if not isinstance(node.op, Access) or node.op.buffer not in temporaries:
            return node
        buffer, index, guards = node.op
        return load(
            temporaries[buffer],
            place(buffer, index),
            guards,
            *(x * estimate(row.extent) if is_by_columns else x for x in node.operands),
        )

    stage = stage.with_expressions(rewrite(stage.expressions(), moved).__getitem__)
    stores = (
        x._replace(buffer=temporaries[x.buffer], index=place(x.buffer, x.index))
        if x.buffer in temporaries
        else x
        for x in stage.stores
    )
    return replace(stage, stores=tuple(stores))


def _row_stage(context: Context, stage: Stage, row: Var, runs: int) -> _RowStage:
    spans, inner = whole(stage.axes), whole(stage.inner)
    if stage.kind is Kind.MAP:
        maps = MapSchedule(context, [*whole([row]), *spans], stage.stores, runs)
        return _RowStage(maps.cycles * points(spans), lambda rows, at: maps.run([rows, *spans], at))
    if stage.kind is Kind.CONTRACT:
        if roles := choose_roles(context, stage):
            product = ContractSchedule(context, stage, roles, is_parallel=False)
            return _RowStage(points([*spans, *inner]) / product.tile.lanes, lambda _, at: product.run(at))
        stage = as_reduction(stage)
    reduction = ReduceSchedule(context, stage, [*whole([row]), *spans], inner)
    return _RowStage(
        reduction.cycles * points(spans), lambda rows, at: reduction.run([rows, *spans], inner, at)
    )
