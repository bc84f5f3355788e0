"""Sort stages. Threads divide the lines, or each line if those are few and long."""

from __future__ import annotations

import math
from functools import partial

from tensorkiln.ir.index import Index, bounds, estimate, minimum
from tensorkiln.ir.kernel import Stage
from tensorkiln.ir.loops_builder import State
from tensorkiln.ir.scalar import Expr
from tensorkiln.schedule.cpu import tuning
from tensorkiln.schedule.cpu.key_sort import key_sort_line
from tensorkiln.schedule.cpu.merge_sort import merge_sort_line
from tensorkiln.schedule.cpu.nests import Span, nest, size_of, whole
from tensorkiln.schedule.cpu.point import Binding, Context
from tensorkiln.schedule.cpu.sample_sort import SampleSort
from tensorkiln.schedule.cpu.tasks import in_parallel
from tensorkiln.schedule.sort_keys import sort_key

_MERGING = "by merging"


def sort_in_parallel(context: Context, stage: Stage) -> None:
    b, lines = context.b, whole(stage.axes)
    length = stage.inner[0].extent if stage.inner else 1
    key = sort_key(stage) if stage.inner else None
    if (
        context.chooser.by_rule("sort", _MERGING if key is None else "by its integer key", _MERGING)
        == _MERGING
    ):
        key = None

    def run(piece: list[Span], most: Index = length, is_parallel: bool = False) -> None:
        def line(at: Binding, state: State) -> State:
            _sort_line(context, stage, key, at, most, is_parallel)
            return state

        nest(b, piece, {}, line)

    cycles = estimate(length) * (10 * math.log2(estimate(length) + 1) if key is None else 10)
    # A line is worth dividing if that gives more tasks than the lines are.
    count = bounds(size_of(lines))[1]
    long = max(tuning.LONG_SORT_LENGTH, count * tuning.BUCKET_LENGTH)
    if count > tuning.DIVIDED_LINES or (key is not None and stage.kept is not None):
        in_parallel(b, lines, cycles, lambda _: 1, run, work=length)
        return
    short = partial(run, most=minimum(length, long))
    b.when(long - 1 - length, (), lambda: in_parallel(b, lines, cycles, lambda _: 1, short, work=length))
    b.when(length - long, (), partial(run, lines, is_parallel=True))


def _sort_line(
    context: Context, stage: Stage, key: Expr | None, at: Binding, most: Index, is_parallel: bool
) -> None:
    """`most` is at least the line's length."""
    if key is None:
        merge_sort_line(context, stage, most, at, is_parallel=is_parallel)
    elif is_parallel or (stage.kept is None and bounds(most)[0] >= tuning.CACHED_SORT_LENGTH):
        SampleSort(context, stage, key, at, is_parallel=is_parallel).run()
    else:
        key_sort_line(context, stage, key, at, most)
