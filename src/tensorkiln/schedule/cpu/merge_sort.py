"""A stable, branch-free merge sort, for any comparator."""

from __future__ import annotations

from tensorkiln.base.dtypes import DType
from tensorkiln.ir.index import Index, bounds, ceil_divide
from tensorkiln.ir.kernel import Stage, Store, load
from tensorkiln.ir.loops import Register
from tensorkiln.ir.loops_builder import State
from tensorkiln.schedule.cpu.maps import emit_map
from tensorkiln.schedule.cpu.nests import size_of, whole
from tensorkiln.schedule.cpu.point import Binding, Context, Point
from tensorkiln.schedule.cpu.tasks import Each
from tensorkiln.schedule.stages import with_results


def merge_sort_line(context: Context, stage: Stage, most: Index, at: Binding, *, is_parallel: bool) -> None:
    """`most` is at least the line's length. Threads share out a pass's merges, so the last few use few."""
    b, line = context.b, whole(stage.inner)
    length = size_of(line)
    place = stage.inner[0].value if stage.inner else 0
    first, second = (
        [context.scratch(x.dtype, most, shared=is_parallel) for x in stage.inputs] for _ in range(2)
    )
    emit_map(
        context, line, [Store(buffer, place, x) for buffer, x in zip(first, stage.inputs, strict=True)], at
    )
    count = len(first)

    def one_pass(_: Index, state: State) -> State:
        width, source, target = state[0], state[1 : 1 + count], state[1 + count :]

        def merge_all() -> State:
            _merge_runs(context, stage, length, width, source, target, b.tasks if is_parallel else b.loop)
            return [b.apply("add", width, width), *target, *source]

        return b.when(b.apply("lt", width, b.index(length)), state, merge_all)

    start = [b.index(1), *(context.pointers[buffer] for buffer in (*first, *second))]
    final = b.fold(max(bounds(length)[1] - 1, 0).bit_length(), start, one_pass)
    context.pointers.update(zip(first, final[1:], strict=False))
    kept = line if stage.kept is None else [line[0]._replace(length=stage.kept)]
    emit_map(context, kept, with_results(stage.stores, [load(buffer, place) for buffer in first]), at)


def _merge_runs(
    context: Context, stage: Stage, length: Index, width: Register, source: State, target: State, each: Each
) -> None:
    b = context.b
    end, one = b.index(length), b.index(1)
    pair = 2 * (b.variable(b.apply("sub", width, one), length + 1) + 1)

    def merge(number: Index) -> None:
        start = b.index(number * pair)
        middle, stop = (
            b.apply("min", b.apply("add", start, width), end),
            b.apply("min", b.index(number * pair + pair), end),
        )

        def step(written: Index, state: State) -> State:
            left, right = state
            last = b.apply("sub", stop, one)
            lefts = [b.load(b.offset(pointer, b.apply("min", left, last))) for pointer in source]
            rights = [b.load(b.offset(pointer, b.apply("min", right, last))) for pointer in source]
            compared = [x for both in zip(rights, lefts, strict=True) for x in both]
            (is_less,) = Point(context, {}, arguments=compared).values(stage.combiner)
            wants_right = b.apply("or", b.apply("ge", left, middle), is_less)
            takes_right = b.apply("and", b.apply("lt", right, stop), wants_right)
            for pointer, x, y in zip(target, lefts, rights, strict=True):
                b.store(b.address(pointer, number * pair + written), b.apply("select", takes_right, y, x))
            moved = b.apply("convert", takes_right, dtype=DType.I64)
            return b.apply("sub", b.apply("add", left, one), moved), b.apply("add", right, moved)

        with b.fence():
            b.fold(b.variable(b.apply("sub", stop, start), length + 1), [start, middle], step)

    each(ceil_divide(length, pair), merge)
