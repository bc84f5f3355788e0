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
from tensorkiln.schedule.cpu.vectorising import Body


def map_in_parallel(context: Context, pieces: Sequence[Stage]) -> None:
    largest = max(range(len(pieces)), key=lambda n: points(whole(pieces[n].axes)))
    borders = [n for n, piece in enumerate(pieces) if _is_border(piece, pieces[largest])]

    def beside(task: list[Span]) -> None:
        for number in borders:
            _run_beside(context, pieces[number], task, is_first=number < largest)

    for number, piece in enumerate(pieces):
        if number not in borders:
            with context.b.fence():
                schedule = MapSchedule(context, spans := whole(piece.axes), piece.stores)
                schedule.run_in_parallel(spans, also=beside if number == largest else None)


def _is_border(piece: Stage, largest: Stage) -> bool:
    size, most = (size_of(whole(x.axes)) for x in (piece, largest))
    if not isinstance(size, int) or not isinstance(most, int) or size >= most * tuning.BORDER_SHARE:
        return False
    thickness = points(whole([axis for axis in piece.axes if axis not in largest.axes]))
    return (
        thickness <= tuning.BORDER_THICKNESS or size * (1 + Body((), piece.stores).ops) <= tuning.BORDER_OPS
    )


def _run_beside(context: Context, border: Stage, task: list[Span], *, is_first: bool) -> None:
    """It has the task's part of the axes that they share. Along the others, it goes with the nearer end."""
    parts = {span.var: span for span in task}
    distance: Index = 0
    for var, start, length in task:
        if var not in border.axes:
            distance = maximum(distance, start if is_first else var.extent - start - length)
    spans = [parts.get(span.var, span) for span in whole(border.axes)]
    context.b.when(-distance, (), partial(emit_map, context, spans, border.stores))
