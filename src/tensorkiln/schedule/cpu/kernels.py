"""Schedules a kernel for a CPU."""

from __future__ import annotations

from functools import partial

from tensorkiln.base.dtypes import DType
from tensorkiln.base.options import Options
from tensorkiln.base.targets import CpuTarget
from tensorkiln.ir.externs import ExternKind
from tensorkiln.ir.graph import Invoke
from tensorkiln.ir.index import Index, Var, estimate, is_at_most, total
from tensorkiln.ir.kernel import Kernel, Kind, Stage
from tensorkiln.ir.loops import Procedure
from tensorkiln.ir.loops_builder import LoopsBuilder
from tensorkiln.ir.resident import ResidentLoop
from tensorkiln.schedule.choosing import Chooser
from tensorkiln.schedule.cpu import tuning
from tensorkiln.schedule.cpu.attention import attend_in_parallel
from tensorkiln.schedule.cpu.borders import map_in_parallel
from tensorkiln.schedule.cpu.contractions import ContractSchedule
from tensorkiln.schedule.cpu.interleaving import short_spans, unrolled
from tensorkiln.schedule.cpu.maps import MapSchedule, is_interleaved
from tensorkiln.schedule.cpu.narrow_tiles import NarrowSchedule
from tensorkiln.schedule.cpu.nests import Span, points, size_of, whole
from tensorkiln.schedule.cpu.operands import is_unpacked
from tensorkiln.schedule.cpu.orienting import choose_roles, orientations
from tensorkiln.schedule.cpu.parallel_reductions import reduce_in_parallel
from tensorkiln.schedule.cpu.pieces import cut_at_conditions
from tensorkiln.schedule.cpu.point import Context
from tensorkiln.schedule.cpu.resident import run_resident
from tensorkiln.schedule.cpu.rows import run_by_rows
from tensorkiln.schedule.cpu.scans import scan_in_parallel
from tensorkiln.schedule.cpu.scatters import scatter_in_parallel
from tensorkiln.schedule.cpu.sorts import sort_in_parallel
from tensorkiln.schedule.cpu.tasks import in_parallel
from tensorkiln.schedule.cpu.word_products import WordSchedule, word_roles
from tensorkiln.schedule.invocations import invoke
from tensorkiln.schedule.stages import as_reduction, is_elementwise


def schedule_kernel(
    kernel: Kernel, target: CpuTarget, options: Options, chooser: Chooser | None = None
) -> Procedure:
    buffers = (*kernel.inputs, *kernel.outputs)
    b = LoopsBuilder([buffer.dtype for buffer in buffers], kernel.sizes)
    context = Context(b, target, dict(zip(buffers, b.buffers, strict=True)), chooser or Chooser())
    if isinstance(kernel, ResidentLoop):
        run_resident(context, kernel, partial(_run_kernel, options=Options()))
    else:
        if len(kernel.stages) > 1 and not kernel.axes:
            context.fresh = {*kernel.outputs, *kernel.temporaries}
        _run_kernel(context, kernel, options)
    return b.finish()


def _run_kernel(context: Context, kernel: Kernel, options: Options) -> None:
    b = context.b
    stages = (piece for stage in kernel.stages for piece in cut_at_conditions(stage, context.target))
    if kernel.invocation:
        _run_invocation(b, kernel.invocation)
    elif kernel.axes:
        run_by_rows(context, kernel, list(stages))
    elif is_elementwise(kernel) and (options.tile or options.unroll):
        for stage in stages:
            with b.fence():
                MapSchedule(context, whole(stage.axes), stage.stores).run_as_told(whole(stage.axes), options)
    else:
        context.pointers.update({x: b.allocate(x.dtype, x.size) for x in kernel.temporaries})
        for stage in kernel.stages:
            with b.fence():
                _run_stage(context, stage)


def _run_stage(context: Context, stage: Stage) -> None:
    """A whole stage, on all the threads if that pays."""
    stage = _as_a_map(context, stage) or stage
    match stage.kind:
        case Kind.MAP:
            map_in_parallel(context, cut_at_conditions(stage, context.target))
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


def _as_a_map(context: Context, stage: Stage) -> Stage | None:
    """Short sums for the fields of many records, as in products of small matrices, are unrolled."""
    terms = size_of(inner := whole(stage.inner))
    if stage.kind not in (Kind.REDUCE, Kind.CONTRACT) or stage.words or not isinstance(terms, int):
        return None
    if terms > tuning.WIDEST_RECORD or not (short := short_spans(whole(stage.axes), stage.stores)):
        return None
    found = unrolled(as_reduction(stage) if stage.kind is Kind.CONTRACT else stage, inner)
    # With so little for each row, a tile would spend most of its time on handing the sums over.
    is_slight = stage.kind is Kind.CONTRACT and len(short) == 1 and terms * points(short) <= tuning.SLIGHT_ROW
    ways = ["unrolled"] * bool(
        (is_slight and orientations(context, stage)) or is_interleaved(found, context.target)
    )
    return found if context.chooser.by_rule("its short sums", *ways, "in loops") == "unrolled" else None


def _run_contraction(context: Context, stage: Stage) -> None:
    roles = word_roles(stage) if stage.words else choose_roles(context, stage)
    if roles is None:
        reduce_in_parallel(context, as_reduction(stage))
        return
    is_narrow = is_at_most(2 * size_of(whole(roles.columns)), context.lanes_of(roles.left.dtype))
    kind = WordSchedule if stage.words else NarrowSchedule if is_narrow else ContractSchedule
    schedule = partial(kind, context, stage, roles, is_parallel=True)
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
