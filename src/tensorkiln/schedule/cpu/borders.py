"""Runs the pieces of a map stage. Small ones, such as borders of padding, join the tasks of the largest.

By themselves they would run on one thread, which would also take their cache lines from all the others.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from tensorkiln.ir.index import Index, maximum
from tensorkiln.ir.kernel import Stage
from tensorkiln.schedule.cpu import tuning
from tensorkiln.schedule.cpu.maps import MapSchedule, emit_map
from tensorkiln.schedule.cpu.nests import Span, points, size_of, whole
from tensorkiln.schedule.cpu.point import Context


def map_in_parallel(context: Context, pieces: Sequence[Stage]) -> None:
    sizes = [points(whole(piece.axes)) for piece in pieces]
    largest = sizes.index(max(sizes))
    is_fixed = all(isinstance(size_of(whole(piece.axes)), int) for piece in pieces)
    most = min(sizes[largest] * tuning.BORDER_SHARE, tuning.BORDER_POINTS) if is_fixed else -1
    borders = [n for n, size in enumerate(sizes) if size <= most and n != largest]

    def beside(task: list[Span]) -> None:
        for number in borders:
            _run_beside(context, pieces[number], task, is_first=number < largest)

    for number, piece in enumerate(pieces):
        if number not in borders:
            with context.b.fence():
                schedule = MapSchedule(context, spans := whole(piece.axes), piece.stores)
                schedule.run_in_parallel(spans, also=beside if number == largest else None)


def _run_beside(context: Context, border: Stage, task: list[Span], *, is_first: bool) -> None:
    """It has the task's part of the axes that they share. Along the others, it goes with the nearer end."""
    parts = {span.var: span for span in task}
    distance: Index = 0
    for var, start, length in task:
        if var not in border.axes:
            distance = maximum(distance, start if is_first else var.extent - start - length)
    spans = [parts.get(span.var, span) for span in whole(border.axes)]
    context.b.when(-distance, (), partial(emit_map, context, spans, border.stores))
