"""Schedules a kernel for a GPU, as one launch or as several with a workspace between them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial, reduce

from tensorkiln.base.dtypes import DType
from tensorkiln.base.options import Options
from tensorkiln.base.targets import MOST_PARAMETER_BYTES, MOST_SHARED_BYTES, GpuTarget
from tensorkiln.ir.externs import ExternKind
from tensorkiln.ir.gpu_builder import GpuBuilder
from tensorkiln.ir.graph import Invoke
from tensorkiln.ir.index import Binary, Index, Symbol, atoms_in, bounds, estimate, leaves, maximum
from tensorkiln.ir.kernel import Kernel, Kind, Stage
from tensorkiln.ir.loops import Procedure, Register
from tensorkiln.ir.resident import ResidentLoop
from tensorkiln.ir.scalar import Access, Buffer, Holds, Position, walk
from tensorkiln.schedule.choosing import Chooser
from tensorkiln.schedule.gpu import tuning
from tensorkiln.schedule.gpu.attention import launch_attention
from tensorkiln.schedule.gpu.coded_products import coded_product
from tensorkiln.schedule.gpu.contractions import find_roles, launch_contraction
from tensorkiln.schedule.gpu.maps import launch_map
from tensorkiln.schedule.gpu.points import Context, in_memory
from tensorkiln.schedule.gpu.reductions import launch_reduction
from tensorkiln.schedule.gpu.regrouping import Rows, refine_rows, spill, split_rows
from tensorkiln.schedule.gpu.resident import launch_resident
from tensorkiln.schedule.gpu.rows import launch_rows, row_work
from tensorkiln.schedule.gpu.scans import launch_scan
from tensorkiln.schedule.gpu.scatters import launch_scatter
from tensorkiln.schedule.gpu.sorts import launch_sort
from tensorkiln.schedule.gpu.spaces import launch_threads, size_of
from tensorkiln.schedule.invocations import invoke
from tensorkiln.schedule.stages import is_elementwise

# Half of what an i32 holds, which leaves room for tiles that overhang.
_SMALL = 1 << 30
# The rest of a launch's parameters are for sizes and for parts of the workspace.
_MOST_BUFFERS = MOST_PARAMETER_BYTES // 8 * 3 // 4


def schedule_kernel(
    kernel: Kernel, target: GpuTarget, options: Options, chooser: Chooser | None = None
) -> Procedure:
    """It depends on the target's warp size and tensor cores alone."""
    chooser = chooser or Chooser()
    if isinstance(kernel, ResidentLoop):
        return _schedule_resident(kernel, target, options, chooser)
    if _has_small_indices(kernel) and not options.index_64bit and not kernel.invocation:
        procedure = _schedule(kernel, target, options, DType.I32, chooser)
        if bounds(procedure.shared_bytes)[1] < _SMALL:
            return procedure
    return _schedule(kernel, target, options, DType.I64, chooser)


def _schedule_resident(
    kernel: ResidentLoop, target: GpuTarget, options: Options, chooser: Chooser
) -> Procedure:
    is_small = all(map(_has_small_indices, (kernel, *kernel.parts()))) and not options.index_64bit
    for room in (tuning.RESIDENT_SHARED_BYTES, tuning.RESIDENT_SHARED_BYTES // 3, 0):
        context = _context_of(kernel, target, DType.I32 if is_small else DType.I64, chooser)
        launch_resident(context, kernel, _launch_rows, room)
        if context.b.most_shared_bytes <= MOST_SHARED_BYTES:
            break
    return context.b.finish()


def _has_small_indices(kernel: Kernel) -> bool:
    indices = [buffer.size for buffer in (*kernel.inputs, *kernel.outputs)]
    for stage in kernel.stages:
        outer, inner = size_of([*kernel.axes, *stage.axes]), size_of(stage.inner)
        is_summed = stage.kind in (Kind.REDUCE, Kind.CONTRACT, Kind.ATTEND)
        indices += [outer, inner] if is_summed else [outer * inner]
        indices += dict.fromkeys(stage.indices())
    sides = _operands_in(indices)
    return kernel.sizes == 0 and all(
        abs(bound) < _SMALL for index in (*indices, *sides) for bound in bounds(index)
    )


def _context_of(kernel: Kernel, target: GpuTarget, index_type: DType, chooser: Chooser) -> Context:
    buffers = (*kernel.inputs, *kernel.outputs)
    b = GpuBuilder([in_memory(buffer.dtype) for buffer in buffers], kernel.sizes, index_type)
    chooser.decisions.clear()  # Those of an attempt that did not fit.
    return Context(b, target, dict(zip(buffers, b.buffers, strict=True)), chooser)


def _schedule(
    kernel: Kernel, target: GpuTarget, options: Options, index_type: DType, chooser: Chooser
) -> Procedure:
    context = _context_of(kernel, target, index_type, chooser)
    if kernel.invocation:
        _launch_invocation(context, kernel.invocation)
        return context.b.finish()
    if len(context.pointers) > _MOST_BUFFERS:
        _list_in_memory(context, list(context.pointers))
    if is_elementwise(kernel) and size_of(kernel.stages[0].axes) != 0:
        _launch_elementwise(context, kernel, options)
    else:
        _launch_rows(context, kernel)
    return context.b.finish()


def _launch_rows(context: Context, kernel: Kernel) -> None:
    if size_of(kernel.axes) == 0:
        return
    for part in split_rows(context, Rows(kernel.axes, kernel.stages, kernel.temporaries), _needs_the_grid):
        for rows in split_rows(context, refine_rows(part), _is_large):
            if len(rows.stages) > 1:
                launch_rows(context, rows)
            else:
                (stage,) = spill(context, rows, rows.temporaries).stages
                _launch_stage(context, _over_all_rows(rows, stage))


def _launch_invocation(context: Context, call: Invoke) -> None:
    b, (blocks, threads, shared_bytes) = context.b, call.extern.geometry

    def block(number: Index) -> None:
        invoke(b, call, 0, b.index(number), b.index(b.thread), b.shared(DType.U8, shared_bytes))

    if call.extern.kind is ExternKind.KERNEL:
        b.launch(blocks, threads, block)
    else:
        launch_threads(
            context, call.rows, lambda n: b.when(call.rows - 1 - n, (), partial(invoke, b, call, n))
        )


def _launch_elementwise(context: Context, kernel: Kernel, options: Options) -> None:
    """With open sizes there are two launches, for indices of 32 and of 64 bits, and each call takes one."""
    b, (stage,) = context.b, kernel.stages
    launch = partial(launch_map, context, stage, options.tile, options.unroll)
    if not kernel.sizes or options.index_64bit or not _stays_within_sizes(stage):
        launch()
        return
    sizes = [size_of(stage.axes), *(buffer.size for buffer in (*kernel.inputs, *kernel.outputs))]
    largest = reduce(maximum, dict.fromkeys([*sizes, *(Symbol(n).value for n in range(kernel.sizes))]))

    def launch_narrow() -> None:
        with b.narrow_indices():
            launch()

    b.when(_SMALL - 1 - largest, (), launch_narrow)
    b.when(largest - _SMALL, (), launch)


def _stays_within_sizes(stage: Stage) -> bool:
    """Whether every index is the place of an element, so that none is larger than a buffer."""
    nodes = walk(stage.expressions())
    if any(isinstance(x.op, (Position, Holds)) or (isinstance(x.op, Access) and x.op.guards) for x in nodes):
        return False
    indices = (*stage.indices(), *(axis.extent for axis in stage.axes))
    sides = _operands_in(indices)
    return all(
        abs(x) < _SMALL if isinstance(x, int) else x in (atom.value for atom in leaves(x)) for x in sides
    )


def _over_all_rows(rows: Rows, stage: Stage) -> Stage:
    return replace(stage, axes=(*rows.axes, *stage.axes))


def _needs_the_grid(rows: Rows, stage: Stage) -> bool:
    """Small products run within their rows, where they save a launch."""
    if stage.kind is not Kind.CONTRACT:
        return stage.kind not in (Kind.MAP, Kind.REDUCE)
    is_small = row_work(stage) * estimate(size_of(rows.axes)) <= tuning.ROW_WORK
    whole = _over_all_rows(rows, stage)
    return not is_small and (find_roles(whole) or coded_product(whole)) is not None


def _is_large(rows: Rows, stage: Stage) -> bool:
    return estimate(size_of(rows.axes)) < tuning.MULTIPROCESSORS and row_work(stage) > tuning.ROW_WORK


def _launch_stage(context: Context, stage: Stage) -> None:
    if size_of(stage.axes) == 0:
        return
    match stage.kind:
        case Kind.MAP:
            launch_map(context, stage)
        case Kind.REDUCE:
            launch_reduction(context, stage)
        case Kind.CONTRACT:
            launch_contraction(context, stage)
        case Kind.ATTEND:
            launch_attention(context, stage)
        case Kind.SCAN:
            launch_scan(context, stage)
        case Kind.SCATTER:
            launch_scatter(context, stage)
        case Kind.SORT:
            context.chooser.by_rule("sort", "a bitonic network")
            launch_sort(context, stage)


def _list_in_memory(context: Context, buffers: Sequence[Buffer]) -> None:
    """There are too many buffers to be one launch's parameters, so earlier launches write their addresses."""
    b = context.b
    table = context.pointers[context.workspace(DType.U64, len(buffers))]

    def write(start: int) -> None:
        pointers: list[Register] = [context.pointers[x] for x in buffers[start : start + _MOST_BUFFERS]]
        for number, pointer in enumerate(pointers, start):
            b.store(b.address(table, number), b.pure("address", [pointer], DType.U64))

    def in_first_thread(start: int, thread: Index) -> None:
        b.when(-thread, (), partial(write, start))

    for start in range(0, len(buffers), _MOST_BUFFERS):
        launch_threads(context, 1, partial(in_first_thread, start))
    context.listed = {buffer: (table, number) for number, buffer in enumerate(buffers)}


def _operands_in(indices: Iterable[Index]) -> list[Index]:
    """Of their divisions and the like, which may be larger than any whole index."""
    atoms = (atom for index in indices for atom in atoms_in(index) if isinstance(atom, Binary))
    return [x for atom in atoms for x in (atom.left, atom.right)]
