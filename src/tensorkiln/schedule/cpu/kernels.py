"""Schedules a kernel for a CPU."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

from tensorkiln.base.dtypes import DType
from tensorkiln.base.options import Options
from tensorkiln.base.targets import CpuTarget
from tensorkiln.ir.externs import ExternKind
from tensorkiln.ir.graph import Invoke
from tensorkiln.ir.index import Index, Var, ceil_divide, estimate, maximum, total
from tensorkiln.ir.kernel import Kernel, Kind, Stage, load
from tensorkiln.ir.loops import Procedure
from tensorkiln.ir.loops_builder import LoopsBuilder, State
from tensorkiln.ir.scalar import Access, Buffer, Expr, rewrite
from tensorkiln.schedule.choosing import Chooser
from tensorkiln.schedule.cpu import tuning
from tensorkiln.schedule.cpu.attention import attend_in_parallel
from tensorkiln.schedule.cpu.borders import map_in_parallel
from tensorkiln.schedule.cpu.contractions import ContractSchedule, choose_roles, orientations
from tensorkiln.schedule.cpu.maps import MapSchedule
from tensorkiln.schedule.cpu.nests import Span, block_of, cut, nest, points, size_of, whole
from tensorkiln.schedule.cpu.operands import is_unpacked
from tensorkiln.schedule.cpu.pieces import cut_at_conditions
from tensorkiln.schedule.cpu.point import Binding, Context
from tensorkiln.schedule.cpu.reductions import ReduceSchedule, reduce_in_parallel
from tensorkiln.schedule.cpu.scans import scan_in_parallel
from tensorkiln.schedule.cpu.scatters import scatter_in_parallel
from tensorkiln.schedule.cpu.sorts import sort_in_parallel
from tensorkiln.schedule.cpu.tasks import in_parallel
from tensorkiln.schedule.cpu.temporaries import share_temporaries
from tensorkiln.schedule.cpu.word_products import WordSchedule, word_roles
from tensorkiln.schedule.invocations import invoke
from tensorkiln.schedule.powers import power_of_two_below
from tensorkiln.schedule.stages import as_reduction, is_elementwise


def schedule_kernel(
    kernel: Kernel, target: CpuTarget, options: Options, chooser: Chooser | None = None
) -> Procedure:
    buffers = (*kernel.inputs, *kernel.outputs)
    b = LoopsBuilder([buffer.dtype for buffer in buffers], kernel.sizes)
    context = Context(b, target, dict(zip(buffers, b.buffers, strict=True)), chooser or Chooser())
    stages = (piece for stage in kernel.stages for piece in cut_at_conditions(stage))
    if kernel.invocation:
        _run_invocation(b, kernel.invocation)
    elif kernel.axes:
        _run_by_rows(context, kernel, list(stages))
    elif is_elementwise(kernel) and (options.tile or options.unroll):
        for stage in stages:
            with b.fence():
                MapSchedule(context, whole(stage.axes), stage.stores).run_as_told(whole(stage.axes), options)
    else:
        context.pointers.update({x: b.allocate(x.dtype, x.size) for x in kernel.temporaries})
        if len(kernel.stages) > 1:
            context.fresh = {*kernel.outputs, *kernel.temporaries}
        for stage in kernel.stages:
            with b.fence():
                _run_stage(context, stage)
    return b.finish()


def _run_stage(context: Context, stage: Stage) -> None:
    """A whole stage, on all the threads if that pays."""
    match stage.kind:
        case Kind.MAP:
            map_in_parallel(context, cut_at_conditions(stage))
        case Kind.REDUCE:
            reduce_in_parallel(context, stage)
        case Kind.CONTRACT:
            _run_contraction(context, stage)
        case Kind.ATTEND:
            attend_in_parallel(context, stage)
        case Kind.SCAN:
            scan_in_parallel(context, stage)
        case Kind.SCATTER:
            scatter_in_parallel(context, stage)
        case Kind.SORT:
            sort_in_parallel(context, stage)


def _run_contraction(context: Context, stage: Stage) -> None:
    roles = word_roles(stage) if stage.words else choose_roles(context, stage)
    if roles is None:
        reduce_in_parallel(context, as_reduction(stage))
        return
    schedule = partial(
        WordSchedule if stage.words else ContractSchedule, context, stage, roles, is_parallel=True
    )
    spare = size_of(whole(roles.rows)) - tuning.FEW_ROWS - 1
    if isinstance(spare, int) or not (stage.words or is_unpacked(roles.right)):
        schedule().run()
        return
    context.b.when(-1 - spare, (), schedule(has_few_rows=True).run)
    context.b.when(spare, (), schedule().run)


def _run_invocation(b: LoopsBuilder, call: Invoke) -> None:
    blocks, _, shared_bytes = call.extern.geometry

    def block(number: Index) -> None:
        invoke(b, call, 0, b.index(number), b.index(0), b.allocate(DType.U8, shared_bytes))

    def some_rows(piece: list[Span]) -> None:
        b.loop(piece[0].length, lambda number: invoke(b, call, piece[0].start + number))

    if call.extern.kind is ExternKind.KERNEL:
        b.tasks(blocks, block)
    else:
        work = total(call.steps) + 1
        in_parallel(b, whole([Var("row", call.rows)]), estimate(work), lambda _: 1, some_rows, work=work)


class _RowStage(NamedTuple):
    cycles: float  # For each row.
    run: Callable[[Span, Binding], None]  # On a block of rows.


def _run_by_rows(context: Context, kernel: Kernel, stages: list[Stage]) -> None:
    """Each task takes blocks of rows through all the stages.

    A stage finishes a block before the next begins, so the latencies of different rows overlap, and
    work on one value for each row runs in vectors too.
    """
    b, last = context.b, kernel.axes[-1]
    is_tiled = any(stage.kind is Kind.CONTRACT and orientations(context, stage) for stage in stages)
    largest = max((whole((*stage.axes, *stage.inner)) for stage in stages), key=points)
    fitting = 1 if is_tiled else max(tuning.ROW_BLOCK_BYTES // (4 * max(points(largest), 1)), 1)
    block = cut(whole([last]), power_of_two_below(fitting)).block
    # The stages count rows from the start of the block, which is also how temporaries hold them.
    first, within = Var("first_row", last.extent), Var("row_in_block", block)
    temporaries = {x: x._replace(size=x.size * block) for x in kernel.temporaries}
    shifted = [stage.substituted({last: first.value + within.value}) for stage in stages]
    runs = points(whole(kernel.axes)) // block
    schedules = [
        _row_stage(context, _in_blocks(stage, temporaries, within), within, runs) for stage in shifted
    ]

    sharings = share_temporaries(kernel)

    def task(piece: list[Span]) -> None:
        for sharing in sharings:
            memory = b.allocate(sharing[0].dtype, reduce(maximum, (x.size for x in sharing)) * block)
            context.pointers.update({temporaries[x]: memory for x in sharing})

        def blocks(at: Binding, state: State) -> State:
            def one(number: Index) -> None:
                rows = block_of(piece[-1], number, block)
                for schedule in schedules:
                    schedule.run(Span(within, 0, rows.length), {**at, first: rows.start})

            b.loop(ceil_divide(piece[-1].length, block), one)
            return state

        nest(b, piece[:-1], {}, blocks)

    cycles = sum(schedule.cycles for schedule in schedules)
    in_parallel(
        b, whole(kernel.axes), cycles, lambda var: block if var == last else 1, task, work=size_of(largest)
    )


def _in_blocks(stage: Stage, temporaries: dict[Buffer, Buffer], row: Var) -> Stage:
    """The stage with temporaries that hold a block of rows."""

    def moved(node: Expr) -> Expr:
        if not isinstance(node.op, Access) or node.op.buffer not in temporaries:
            return node
        buffer, index, guards = node.op
        return load(temporaries[buffer], row.value * buffer.size + index, guards, *node.operands)

    new = rewrite(stage.expressions(), moved)
    stores = tuple(
        x._replace(
            buffer=temporaries[x.buffer], index=row.value * x.buffer.size + x.index, value=new[x.value]
        )
        if x.buffer in temporaries
        else x._replace(value=new[x.value])
        for x in stage.stores
    )
    inputs, initials, combiner = (
        tuple(new[x] for x in part) for part in (stage.inputs, stage.initials, stage.combiner)
    )
    return replace(stage, stores=stores, inputs=inputs, initials=initials, combiner=combiner)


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
