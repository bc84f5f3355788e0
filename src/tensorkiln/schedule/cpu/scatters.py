"""Scatter stages. Lanes divide the window. Threads divide it, or a large target, and keep the updates' order.

If the order does not matter and the target is small, they divide the updates instead.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tensorkiln.base.dtypes import DType
from tensorkiln.ir.index import Index, Var, ceil_divide, estimate, maximum, minimum, stride_of, substitute
from tensorkiln.ir.kernel import Kind, Stage, Store, load
from tensorkiln.ir.loops_builder import State
from tensorkiln.ir.scalar import Access, Buffer, argument, walk
from tensorkiln.schedule.cpu import tuning
from tensorkiln.schedule.cpu.combining import combine
from tensorkiln.schedule.cpu.counting import (
    PADDING,
    add_up,
    advance,
    clear,
    index_at,
    position_type,
    put_index,
)
from tensorkiln.schedule.cpu.maps import emit_map
from tensorkiln.schedule.cpu.nests import (
    Span,
    block_of,
    cut,
    full_vectors,
    nest,
    points,
    size_of,
    vector_loop,
    whole,
)
from tensorkiln.schedule.cpu.parallel_reductions import reduce_in_parallel
from tensorkiln.schedule.cpu.point import SCALAR, Binding, Context, Lanes, Point
from tensorkiln.schedule.cpu.tasks import in_parallel, positive
from tensorkiln.schedule.cpu.vectorising import Body, choose_vectors
from tensorkiln.schedule.powers import power_of_two_below
from tensorkiln.schedule.stages import neutral_initials, simple_op

# Threads take whole cache lines of a window, several each, so that they never write the same one.
_TASK_ELEMENTS = 64
_PREFETCHED_LINES = 8  # From there on, the CPU sees the stream by itself.
_UPDATE_CYCLES = 4  # At least, however narrow its window.
_COPIED_VECTOR_CYCLES = 16  # To clear it and to add it to the target, beyond L1.
_MOST_OWNERS = 128
_BORDERS = _MOST_OWNERS + PADDING
_FRACTION_BITS = 48  # A start is multiplied by a fraction to find its owner.


class _Updates(NamedTuple):
    """A list of updates, which allows looking ahead."""

    length: Index
    number: Callable[[Index], Index]


def _is_large(buffer: Buffer) -> bool:
    return not isinstance(buffer.size, int) or buffer.size * buffer.dtype.itemsize >= tuning.PREFETCHED_BYTES


def _prefetch_window(context: Context, stage: Stage, body: Body, piece: list[Span], number: Index) -> None:
    """Fetches the first lines of an update's window, and of the rows that it gathers."""
    b, later = context.b, {stage.inner[0]: number, **{span.var: span.start for span in piece}}
    gathers = [node for node in walk(stage.inputs) if isinstance(node.op, Access) and node.operands]
    places = [(store.buffer, store.index, store.offset) for store in stage.stores]
    places += [(x.access.buffer, x.access.index, x.operands[0]) for x in gathers]
    point = Point(context, later)
    for buffer, index, offset in places:
        if _is_large(buffer) and offset is not None and body.depends[offset].isdisjoint(stage.axes):
            first = b.address(context.pointers[buffer], substitute(index, later))
            first, line = b.offset(first, point.values([offset])[0]), 64 // buffer.dtype.itemsize
            run = next((estimate(x.length) for x in piece if stride_of(index, x.var) == 1), 1)
            for element in range(0, min(run, _PREFETCHED_LINES * line), line):
                b.effect("prefetch", b.address(first, element))


def _by_owners(context: Context, stage: Stage, apply: Callable[[_Updates], None]) -> None:
    """Each task applies the updates that start in its part of the target, in their order."""
    b, (store, *_), (update,) = context.b, stage.stores, whole(stage.inner)
    dtype, block = position_type(update.length), tuning.SORTED_UPDATES
    blocks, lanes = ceil_divide(update.length, block), context.lanes_of(dtype)
    owners = positive(b, 2 * maximum(b.thread_count(), 2), _MOST_OWNERS)
    scale = b.index(owners * (1 << _FRACTION_BITS) // maximum(store.buffer.size, 1))
    # For each block, its updates by owner; and a zero, followed by where each owner's end.
    numbers = b.allocate(dtype, blocks * block + PADDING, shared=True)
    borders = b.allocate(dtype, blocks * _BORDERS, shared=True)

    def sort(number: Index) -> None:
        _, first, length = block_of(update, number, block)
        homes, own_borders = b.allocate(DType.U8, block), b.address(borders, number * _BORDERS)
        counts = b.address(own_borders, 1)

        def count(n: Index) -> None:
            """An update that starts outside is dropped, so any owner will do."""
            assert store.offset is not None
            (start,) = Point(context, {update.var: first + n}).values([store.offset])
            part = b.apply("shift_right_logical", b.apply("mul", start, scale), b.index(_FRACTION_BITS))
            home = b.variable(b.apply("min", part, b.index(owners - 1)), owners)
            put_index(b, homes, n, home)
            advance(b, counts, home, block)

        def place(n: Index) -> None:
            put_index(b, numbers, first + advance(b, counts, index_at(b, homes, n, owners), block), first + n)

        clear(b, own_borders, owners + 1, lanes)
        b.loop(length, count)
        add_up(b, counts, owners, lanes)
        with b.fence():
            b.loop(length, place)

    def own(owner: Index) -> None:
        """Joins the blocks' short lists, so that prefetching can look ahead."""
        chosen = b.allocate(dtype, 2 * block + PADDING)

        def take(number: Index, state: State) -> State:
            start, end = (index_at(b, borders, number * _BORDERS + owner + n, block + 1) for n in range(2))
            held = b.variable(state[0], block)

            def copy(n: Index) -> None:
                some = b.load(b.address(numbers, number * block + start + n * lanes), lanes)
                b.store(b.address(chosen, held + n * lanes), some)

            def flush() -> State:
                with b.fence():
                    apply(_Updates(count, lambda n: index_at(b, chosen, n, update.length)))
                return [b.index(0)]

            b.loop(ceil_divide(maximum(end - start, 0), lanes), copy)
            count = b.variable(b.index(held + end - start), 2 * block)
            return b.when(maximum(count - block, number + 1 - blocks), [b.index(count)], flush)

        b.fold(blocks, [b.index(0)], take)

    b.tasks(blocks, sort)
    b.tasks(owners, own)


def _copies(context: Context, stage: Stage, cycles: float) -> int:
    """How many copies of the target should share out the updates. It depends on the sizes alone."""
    sizes = [store.buffer.size for store in stage.stores] + [x.extent for x in (*stage.axes, *stage.inner)]
    if not all(isinstance(x, int) for x in sizes) or not all(
        simple_op(stage, n) for n in range(len(stage.inputs))
    ):
        return 1
    vectors = sum(estimate(x.buffer.size) / context.lanes_of(x.buffer.dtype) for x in stage.stores)
    each = max(vectors * _COPIED_VECTOR_CYCLES / tuning.COPYING_SHARE, tuning.PARALLEL_CYCLES)
    return power_of_two_below(max(int(min(cycles / each, tuning.SCATTER_COPIES)), 1))


def _into_copies(context: Context, stage: Stage, copies: int, apply: Callable[[list[Span]], None]) -> None:
    """Each task applies some updates to a neutral copy of the target. The copies are then reduced into it."""
    b, targets = context.b, [store.buffer for store in stage.stores]
    parts = cut(whole(stage.inner), -(-points(whole(stage.inner)) // copies))
    number, place = Var("copy", parts.pieces), Var("place", targets[0].size)
    stride = ceil_divide(place.extent, PADDING) * PADDING  # So that no two copies share a cache line.
    spares = [context.scratch(x.dtype, number.extent * stride, shared=True) for x in targets]
    pointers = {x: context.pointers[x] for x in targets}
    olds = tuple(load(x, place.value) for x in targets)
    total = Stage(
        Kind.REDUCE,
        (place,),
        tuple(Store(x, place.value, argument(n, x.dtype)) for n, x in enumerate(targets)),
        (number,),
        tuple(load(x, number.value * stride + place.value) for x in spares),
        olds,
        stage.combiner,
    )

    def task(part: Index) -> None:
        for target, spare in zip(targets, spares, strict=True):
            context.pointers[target] = b.address(context.pointers[spare], part * stride)
        neutrals = zip(targets, neutral_initials(total), strict=True)
        emit_map(context, whole([place]), [Store(x, place.value, neutral) for x, neutral in neutrals])
        apply(parts.piece(part))

    b.tasks(parts.pieces, task)
    context.pointers.update(pointers)
    with b.fence():
        reduce_in_parallel(context, total, levels=0)


def scatter_in_parallel(context: Context, stage: Stage) -> None:
    b, updates = context.b, whole(stage.inner)
    offset, condition = stage.stores[0].offset, stage.stores[0].condition
    body = Body([*stage.inputs, *stage.combiner], stage.stores, arguments=stage.axes)
    free = whole(stage.axes)
    choice, point_cycles = choose_vectors(context, "scatter", body, free)

    is_far_flung = len(updates) == 1 and offset is not None and _is_large(stage.stores[0].buffer)

    roots = [*stage.inputs, *([] if offset is None else [offset])]
    same_in_window = [node for node in walk(roots) if body.depends[node].isdisjoint(x.var for x in free)]

    def element(shared: Point, at: Binding, lanes: Lanes, state: State) -> State:
        point = shared.moved(at, lanes)
        start = None if offset is None else point.values([offset])[0]
        incoming = point.vectors(stage.inputs)
        with b.fence():
            old = [
                b.splat(point.load(store.buffer, store.index, start), lanes.count) for store in stage.stores
            ]
            for store, new in zip(stage.stores, combine(context, stage, old, incoming), strict=True):
                point.write(store.buffer, store.index, new, start)
        return state

    def run(piece: list[Span], some: _Updates | list[Span]) -> None:
        def line(shared: Point, at: Binding, state: State) -> State:
            if choice.var is None:
                return element(shared, at, SCALAR, state)
            left, lanes = piece[-1], choice.lanes
            # No mask if it can be avoided: a load that overlaps an earlier store in part must wait for it.
            while lanes > 1 and isinstance(left.length, int):
                _, left = full_vectors(b, left, lanes, at, partial(element, shared), state)
                lanes //= 2
            return vector_loop(b, left, lanes, at, partial(element, shared))

        def window(at: Binding, state: State = ()) -> State:
            shared, lines = Point(context, at), [x for x in piece if x.var != choice.var]
            shared.values(same_in_window)
            is_inside = 0 if condition is None else shared.values([condition])[0]
            return b.when(is_inside, state, lambda: nest(b, lines, at, partial(line, shared)))

        def one(listed: _Updates, n: Index) -> None:
            later = minimum(n + tuning.PREFETCHED_UPDATES, listed.length - 1)
            _prefetch_window(context, stage, body, piece, listed.number(later))
            window({stage.inner[0]: listed.number(n)})

        if isinstance(some, _Updates):
            b.loop(some.length, partial(one, some))
        else:
            nest(b, some, {}, window)

    def grain(var: Var) -> int:
        return max(_TASK_ELEMENTS, choice.lanes) if var in (choice.var, stage.axes[-1]) else 1

    def by_windows() -> None:
        every = _Updates(updates[0].length, lambda n: n) if is_far_flung else updates
        in_parallel(b, ordered, cycles, grain, partial(run, some=every), work=size_of(updates))

    ordered = sorted(free, key=lambda span: span.var == choice.var)
    cycles, width = point_cycles * points(updates), size_of(free)
    copies = _copies(context, stage, max(cycles * points(free), _UPDATE_CYCLES * points(updates)))
    if copies > max(points(free) // _TASK_ELEMENTS, 1) and not is_far_flung:
        _into_copies(context, stage, copies, partial(run, ordered))
    elif is_far_flung and (least := _threads_for_owners(width, points(updates))) is not None:
        spare = b.thread_count() - least
        b.when(spare, (), lambda: _by_owners(context, stage, partial(run, ordered)))
        b.when(-1 - spare, (), by_windows)
    else:
        by_windows()


def _threads_for_owners(width: Index, updates: int) -> int | None:
    """From how many threads on it is better to divide the target than the window, if ever."""
    if (
        not isinstance(width, int)
        or updates < tuning.SORTED_UPDATES
        or width >= _TASK_ELEMENTS * _MOST_OWNERS
    ):
        return None
    if width < tuning.OWNED_WINDOW:
        return tuning.OWNING_THREADS if updates >= tuning.MANY_UPDATES else None
    pieces = width // _TASK_ELEMENTS
    return 1 if pieces < tuning.OWNING_THREADS else pieces + 1
