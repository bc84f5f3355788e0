"""Makes a loop one kernel, where launching its body's kernels would cost more than their work."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

from tensorkiln.base.dtypes import DType, unsigned
from tensorkiln.ir.index import Index, Symbol, Var, bounds, product
from tensorkiln.ir.kernel import Kernel, Kind, Stage, Store, load
from tensorkiln.ir.plan import Copy, Launch, Place, Space, Step, Switch, While, map_steps, walk_steps
from tensorkiln.ir.resident import ResidentLoop, Span
from tensorkiln.ir.scalar import Buffer, walk

# These bound the kernel's parameters, the time that it takes to compile, and how long it cannot be stopped.
_MOST_BUFFERS = 256
_MOST_TEXT = 60_000
_MOST_TRIPS = 1 << 20


def as_launch(copy: Copy[Place]) -> Launch[Place]:
    return Launch(_copying(bounds(copy.nbytes)[1]), (copy.source,), (copy.to,), (), is_partial=False)


@lru_cache(maxsize=256)
def _copying(nbytes: int) -> Kernel:
    dtype = unsigned(8 * math.gcd(nbytes, 4))
    axis = Var("i0", nbytes // dtype.itemsize)
    source, to = (Buffer(name, dtype, axis.extent) for name in ("in0", "out0"))
    stage = Stage(Kind.MAP, (axis,), (Store(to, axis.value, load(source, axis.value)),))
    return Kernel((source,), (to,), (), 0, (), (stage,))


def _without_copies(steps: Sequence[Step[Place]]) -> Iterator[Step[Place]]:
    for step in steps:
        if isinstance(step, While):
            parts = step.condition, (*step.body, *step.exchanges)
            condition, body = (tuple(_without_copies(part)) for part in parts)
            yield replace(step, condition=condition, body=body, exchanges=())
        elif isinstance(step, Switch):
            yield replace(step, branches=tuple(tuple(_without_copies(x)) for x in step.branches))
        else:
            yield as_launch(step) if isinstance(step, Copy) else step


def _is_static(step: Step[Place], outermost: While[Place]) -> bool:
    if isinstance(step, Launch):
        attends = any(stage.kind is Kind.ATTEND for stage in step.kernel.stages)
        return not (step.sizes or step.kernel.externs or attends)
    if isinstance(step, While):
        is_brief = step.trips <= _MOST_TRIPS if isinstance(step.trips, int) else step is outermost
        return is_brief and all(_is_static(copy, outermost) for copy in step.exchanges)
    return isinstance(step, Switch) or (isinstance(step, Copy) and isinstance(step.nbytes, int))


def _work(kernel: Kernel) -> int:
    total = 0
    for stage in kernel.stages:
        points = bounds(product(x.extent for x in (*kernel.axes, *stage.axes, *stage.inner)))[1]
        ops = 2 if stage.kind is Kind.CONTRACT else sum(max(x.cost, 1) for x in walk(stage.expressions()))
        total += points * ops * (points.bit_length() ** 2 if stage.kind in (Kind.SORT, Kind.SCATTER) else 1)
    return total


def resident(original: While[Place], work_of_a_launch: int) -> Step[Place] | None:
    """None unless its body's work is less than that of the launches which are saved."""
    if not all(_is_static(step, original) for step in walk_steps([original])):
        return None
    (loop,) = _without_copies([original])
    launches = [step for step in walk_steps([loop]) if isinstance(step, Launch)]
    # Reading a condition back costs as much as several launches.
    saved = len(launches) + 4 * (original.trips is None)
    if sum(_work(x.kernel) for x in launches) > saved * work_of_a_launch:
        return None
    regions = _Regions(loop, launches)
    if not regions.are_few() or sum(len(x.kernel.text) for x in launches) > _MOST_TEXT:
        return None
    (inner,) = map_steps([loop], regions.span)
    assert isinstance(inner, While)
    sizes = () if original.trips is None or isinstance(original.trips, int) else (original.trips,)
    inner = replace(inner, trips=Symbol(0).value) if sizes else inner
    kernel = ResidentLoop(*regions.buffers(), (), len(sizes), (), (), loop=inner)
    launch = Launch(kernel, tuple(regions.inputs), tuple(regions.outputs), sizes, is_partial=True)
    return launch if original.trips is not None else While((launch,), original.predicate, ())


class _Regions:
    """The memory that a loop touches. Places that use the same bytes at different times form one region."""

    def __init__(self, loop: Step[Place], launches: Sequence[Launch[Place]]) -> None:
        nbytes: dict[Place, int] = {}
        uses: list[tuple[Place, Index]] = [
            (place, buffer.size * buffer.dtype.itemsize)
            for x in launches
            for place, buffer in zip(
                (*x.inputs, *x.outputs), (*x.kernel.inputs, *x.kernel.outputs), strict=True
            )
        ]
        for step in walk_steps([loop]):
            uses += [(step.selector, 4)] if isinstance(step, Switch) else []
            uses += [(step.predicate, 1)] if isinstance(step, While) and step.predicate else []
        for place, size in uses:
            nbytes[place] = max(nbytes.get(place, 0), bounds(size)[1])
        self._is_static = all(isinstance(place.at, int) for place in nbytes)
        self._heads: dict[Place, Place] = {}
        self._sizes: dict[Place, int] = {}
        head = None
        for place in sorted(nbytes, key=lambda x: (x.space, bounds(x.at)[0], x.number)):
            start = bounds(place.at - head.at)[0] if head else 0
            if not (head and head.space is place.space is Space.ARENA and start < self._sizes[head]):
                head, start = place, 0
            self._heads[place] = head
            self._sizes[head] = max(self._sizes.get(head, 0), start + nbytes[place])
        written = {self._heads[place] for x in launches for place in x.outputs}
        # In order of first use, so that equal loops make equal kernels wherever they lie.
        heads = dict.fromkeys(self._heads[place] for place in nbytes)
        self.inputs, self.outputs = ([x for x in heads if (x in written) == side] for side in (False, True))
        self._numbers = {head: number for number, head in enumerate((*self.inputs, *self.outputs))}

    def are_few(self) -> bool:
        return self._is_static and len(self._sizes) <= _MOST_BUFFERS

    def span(self, place: Place) -> Span:
        head = self._heads[place]
        return Span(self._numbers[head], bounds(place.at - head.at)[0])

    def buffers(self) -> tuple[tuple[Buffer, ...], tuple[Buffer, ...]]:
        inputs, outputs = (
            tuple(Buffer(f"{prefix}{n}", DType.U8, self._sizes[x]) for n, x in enumerate(heads))
            for prefix, heads in (("in", self.inputs), ("out", self.outputs))
        )
        return inputs, outputs
