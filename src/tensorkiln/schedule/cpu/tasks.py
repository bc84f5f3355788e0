"""Cuts a loop nest into the tasks that threads share: at run time, if its sizes are open."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from tensorkiln.ir.index import (
    HUGE,
    Index,
    Var,
    bounds,
    ceil_divide,
    estimate,
    maximum,
    minimum,
    product,
    unflatten,
)
from tensorkiln.ir.loops_builder import LoopsBuilder
from tensorkiln.schedule.cpu import tuning
from tensorkiln.schedule.cpu.nests import Span, cut, points, size_of

Grains: TypeAlias = Callable[[Var], int]  # What the length of a piece along each axis must be a multiple of.
Each: TypeAlias = Callable[[Index, Callable[[Index], None]], None]  # A builder's `loop` or its `tasks`.


def task_points(total_points: int, cycles_per_point: float) -> float:
    """How many points make a task; all of them, if threads would not pay."""
    if total_points * cycles_per_point < tuning.PARALLEL_CYCLES:
        return math.inf
    return max(tuning.TASK_CYCLES / cycles_per_point, total_points / tuning.MOST_TASKS)


def in_parallel(
    b: LoopsBuilder,
    spans: Sequence[Span],
    cycles_per_point: float,
    grains: Grains,
    body: Callable[[list[Span]], None],
    *,
    work: Index = 1,
    size: int = 0,
) -> None:
    """`cycles_per_point` is for the estimate of `work`, and grows with it. `size` fixes a task's points."""
    if all(isinstance(x, int) for x in (work, *(span.length for span in spans))):
        wanted = task_points(points(spans), cycles_per_point)
        if wanted == math.inf:
            body(list(spans))
            return
        pieces = cut(spans, size or wanted, grains)
        b.tasks(pieces.pieces, lambda number: body(pieces.piece(number)))
        return
    total = size_of(spans)
    least, serial = (
        _points_in(cycles, cycles_per_point, work) for cycles in (tuning.TASK_CYCLES, tuning.PARALLEL_CYCLES)
    )
    is_serial = minimum(maximum(serial - total, 0), 1)
    room = maximum(size or maximum(least, total // tuning.MOST_TASKS), is_serial * total)
    uncut = min(tuning.UNCUT_POINTS, tuning.UNCUT_CYCLES / cycles_per_point)
    _in_boxes(b, spans, positive(b, room), uncut, grains, body)


def in_strips(
    b: LoopsBuilder,
    spans: Sequence[Span],
    last: Span,
    cycles_per_point: float,
    grains: Grains,
    least: int,
    body: Callable[[list[Span]], None],
) -> None:
    """For fixed sizes. If a grain of the spans is too much for a task, `last` is cut too, down to `least`."""
    wanted = min(task_points(points([*spans, last]), cycles_per_point), points([*spans, last]))
    bands = cut(spans, wanted / points([last]), grains)
    strips = cut([last], max(wanted / max(points(bands.piece(0)), 1), least), grains)

    def task(number: Index) -> None:
        band, strip = unflatten(number, [bands.pieces, strips.pieces])
        body([*bands.piece(band), *strips.piece(strip)])

    b.tasks(bands.pieces * strips.pieces, task)


def _points_in(cycles: int, cycles_per_point: float, work: Index) -> Index:
    return int(cycles * estimate(work) / cycles_per_point) // maximum(work, 1)


def positive(b: LoopsBuilder, index: Index, most: Index = HUGE) -> Index:
    """`index`, kept within 1 and `most`, and computed once: what is derived from it stays short."""
    index = maximum(minimum(index, most), 1)
    return index if isinstance(index, int) else b.variable(b.index(index - 1), maximum(most, 1)) + 1


def _in_boxes(
    b: LoopsBuilder,
    spans: Sequence[Span],
    room: Index,
    uncut: float,
    grains: Grains,
    body: Callable[[list[Span]], None],
) -> None:
    """Each task is a box of about `room` points, which takes as much of the inner axes as it can."""
    blocks: list[Index] = []
    for var, _, length in reversed(spans):
        grain = grains(var)
        # A short axis of known length is never cut, which keeps its loops plain.
        is_kept = isinstance(length, int) and length * math.prod(bounds(x)[1] for x in blocks) <= uncut
        block = (
            length if is_kept else positive(b, ceil_divide(room, grain), ceil_divide(length, grain)) * grain
        )
        blocks.insert(0, maximum(block, 1))
        room = positive(b, room // maximum(minimum(block, length), 1))
    counts = [ceil_divide(span.length, block) for span, block in zip(spans, blocks, strict=True)]
    counts = [x if isinstance(x, int) else b.variable(b.index(x), HUGE) for x in counts]

    def task(number: Index) -> None:
        piece = []
        for span, block, count, digit in zip(spans, blocks, counts, unflatten(number, counts), strict=True):
            if count == 1:
                piece.append(span)
                continue
            start = b.variable(b.index(digit * block), span.length)
            piece.append(Span(span.var, span.start + start, _length(b, span, start, block, grains(span.var))))
        body(piece)

    b.tasks(product(counts), task)


def _length(b: LoopsBuilder, span: Span, start: Index, block: Index, grain: int) -> Index:
    """Taking out the common factor lets the simplifier see when no piece has a partial vector."""
    factor = math.gcd(span.length, grain) if isinstance(span.length, int) else 1
    return positive(b, minimum(block, span.length - start) // factor, span.length // factor) * factor
