"""Shares a reduction among the threads: by its outputs, or through partial results."""

from __future__ import annotations

import math
from dataclasses import replace

from tensorkiln.ir.index import (
    Index,
    Var,
    flatten,
    product,
)
from tensorkiln.ir.kernel import Stage, Store, load
from tensorkiln.ir.loops_builder import State
from tensorkiln.ir.scalar import argument
from tensorkiln.schedule.cpu import tuning
from tensorkiln.schedule.cpu.nests import (
    Span,
    cut,
    nest,
    points,
    size_of,
    whole,
)
from tensorkiln.schedule.cpu.point import Binding, Context
from tensorkiln.schedule.cpu.reductions import ReduceSchedule
from tensorkiln.schedule.cpu.tasks import in_parallel, task_points
from tensorkiln.schedule.stages import neutral_initials

_LEVELS = 3  # How often a reduction may be split into partial results.


def reduce_in_parallel(context: Context, stage: Stage, *, levels: int = _LEVELS) -> None:
    """Splits a reduction that is long, or has too few outputs for the threads, into partial results first.

    The split depends on the sizes alone, so the result is the same at every thread count.
    """
    b, spans, inner = context.b, whole(stage.axes), whole(stage.inner)
    schedule = ReduceSchedule(context, stage, spans, inner)
    length, outputs, cycles = points(inner), points(spans), schedule.cycles
    width = schedule.choice.lanes * schedule.chains
    chunk: float = tuning.LONGEST_CHAIN * (width if schedule.is_horizontal else 1)
    least_task = 1 if schedule.is_horizontal else max((schedule.grain(span.var) for span in spans), default=1)
    least_chunk = 4 * width if schedule.is_horizontal else 8 * tuning.STREAMED_ROWS
    is_parallel = task_points(outputs, cycles) < math.inf
    if is_parallel and outputs < least_task * tuning.FEW_TASKS:
        chunk = min(chunk, max(task_points(length, cycles * outputs / length), least_chunk))
    is_static = all(isinstance(span.length, int) for span in inner)
    # A size that is known only at run time may be huge; rows of a matrix are rarely so.
    may_be_long = (
        not is_static
        and levels > 1
        and (outputs < least_task * tuning.FEW_TASKS or not schedule.is_horizontal)
    )
    if not stage.commutative or levels == 0 or not (length > chunk or may_be_long):
        ordered = sorted(spans, key=lambda span: span.var == schedule.choice.var)

        def grain(var: Var) -> int:
            """Partial results lie in the cache, so their rows need not be long to be read fast."""
            return schedule.grain(var) if levels == _LEVELS else min(schedule.grain(var), width)

        in_parallel(b, ordered, cycles, grain, lambda piece: schedule.run(piece, inner), work=size_of(inner))
        return

    chunks = cut(sorted(inner, key=lambda span: span.var == schedule.choice.var), chunk, schedule.grain)
    number = Var(f"chunk{levels}", chunks.pieces)
    shape = [axis.extent for axis in stage.axes]
    output = flatten([axis.value for axis in stage.axes], shape)
    place: Index = (
        output * number.extent + number.value
        if schedule.is_horizontal
        else number.value * product(shape) + output
    )
    partials = [context.scratch(x.dtype, number.extent * product(shape), shared=True) for x in stage.inputs]
    stores = tuple(Store(buffer, place, argument(n, buffer.dtype)) for n, buffer in enumerate(partials))
    schedule.stage = replace(schedule.stage, initials=neutral_initials(stage), stores=stores)

    def some_chunks(piece: list[Span]) -> None:
        def one(at: Binding, state: State) -> State:
            schedule.run(piece[1:], chunks.piece(at[number]), at)
            return state

        nest(b, piece[:1], {}, one)

    ordered = [*whole([number]), *sorted(spans, key=lambda span: span.var == schedule.choice.var)]
    in_parallel(b, ordered, cycles * min(chunk / length, 1), schedule.grain, some_chunks)
    inputs = tuple(load(buffer, place) for buffer in partials)
    reduce_in_parallel(context, replace(stage, inner=(number,), inputs=inputs), levels=levels - 1)
