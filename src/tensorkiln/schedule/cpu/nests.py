"""Loop nests over parts of axes: serial loops, vector loops, and the cutting of a nest into tasks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from tensorkiln.ir.index import Index, Var, bounds, ceil_divide, estimate, minimum, product, unflatten
from tensorkiln.ir.loops_builder import LoopsBuilder, State
from tensorkiln.schedule.cpu.point import SCALAR, Binding, Lanes
from tensorkiln.schedule.powers import power_of_two_above


class Span(NamedTuple):
    """`count` consecutive values of a variable."""

    var: Var
    start: Index
    length: Index


VectorBody: TypeAlias = Callable[[Binding, Lanes, State], State]


def whole(axes: Sequence[Var]) -> list[Span]:
    return [Span(axis, 0, axis.extent) for axis in axes]


def points(spans: Sequence[Span]) -> int:
    return math.prod(estimate(span.length) for span in spans)


def size_of(spans: Sequence[Span]) -> Index:
    return product(span.length for span in spans)


def nest(
    b: LoopsBuilder,
    spans: Sequence[Span],
    binding: Binding,
    body: Callable[[Binding, State], State],
    state: State = (),
    unroll: int = 1,
) -> State:
    """Serial loops, the first span outermost. Inner loops of at most `unroll` trips in all are unrolled."""
    if not spans:
        return body(binding, state)
    var, start, length = spans[0]

    def trip(number: Index, state: State) -> State:
        return nest(b, spans[1:], {**binding, var: start + number}, body, state, unroll)

    return b.fold(length, state, trip, unroll=max(unroll // max(points(spans[1:]), 1), 1))


def full_vectors(
    b: LoopsBuilder, span: Span, lanes: int, binding: Binding, body: VectorBody, state: State = ()
) -> tuple[State, Span]:
    """Runs the body on each whole vector of the span, and also returns the part that is left."""
    var, start, length = span
    if lanes == 1:
        return nest(b, [span], binding, lambda at, state: body(at, SCALAR, state), state), Span(var, 0, 0)
    lane = Var("lane", lanes)

    def trip(number: Index, state: State) -> State:
        return body({**binding, var: start + number * lanes + lane.value}, Lanes(lane, lanes), state)

    return b.fold(length // lanes, state, trip), Span(var, start + length // lanes * lanes, length % lanes)


def vector_loop(
    b: LoopsBuilder, span: Span, lanes: int, binding: Binding, body: VectorBody, state: State = ()
) -> State:
    """Whole vectors, then a masked one. With no state to carry, the last is as narrow as it can be."""
    state, (var, start, left) = full_vectors(b, span, lanes, binding, body, state)
    most = min(bounds(left)[1], lanes - 1)
    if most <= 0:
        return state
    count = lanes if state else power_of_two_above(most)

    def last() -> State:
        lane = Var("lane", max(most, min(count, 2)))
        mask = b.first_lanes(left, count) if count > 1 else None
        return body({**binding, var: start + lane.value}, Lanes(lane, count, mask), state)

    return b.when(left - 1, state, last)


class Cut(NamedTuple):
    """A nest cut into `pieces`: one span is cut into blocks, and those before it into single values."""

    spans: Sequence[Span]
    position: int
    block: int

    @property
    def shape(self) -> list[Index]:
        if not self.spans:
            return []
        blocks = ceil_divide(self.spans[self.position].length, self.block)
        return [*(span.length for span in self.spans[: self.position]), blocks]

    @property
    def pieces(self) -> Index:
        return product(self.shape)

    def piece(self, number: Index) -> list[Span]:
        if not self.spans:
            return []
        *fixed, block = unflatten(number, self.shape)
        before = [Span(var, start + at, 1) for (var, start, _), at in zip(self.spans, fixed, strict=False)]
        return [
            *before,
            block_of(self.spans[self.position], block, self.block),
            *self.spans[self.position + 1 :],
        ]


def block_of(span: Span, number: Index, block: int) -> Span:
    var, start, length = span
    if isinstance(length, int) and length <= block:
        return span
    # Taking out the common factor lets the simplifier see when no block has a partial vector.
    parts = [length] if isinstance(length, int) else [length.constant, *(x for _, x in length.terms)]
    grain = math.gcd(block, *parts)
    kept = 1 if grain == block else minimum(block // grain, (length - number * block) // grain)
    return Span(var, start + number * block, grain * kept)


def cut(spans: Sequence[Span], size: float, grains: Callable[[Var], int] = lambda _: 1) -> Cut:
    """Cuts a nest into pieces of about `size` points, each a multiple of its grain along the cut."""
    for position, span in enumerate(spans):
        inside = points(spans[position + 1 :])
        if inside <= size or position == len(spans) - 1:
            grain = grains(span.var)
            wanted = max(int(size // max(inside, 1)) // grain, 1)
            if isinstance(span.length, int):
                wanted = _even_block(math.ceil(span.length / grain), wanted)
            return Cut(spans, position, wanted * grain)
    return Cut(spans, 0, 1)


def _even_block(length: int, wanted: int) -> int:
    """A divisor of the length near the wanted size, if any: equal blocks need no code for a short one."""
    for block in range(min(wanted, length), max(wanted // 2, wanted - 256), -1):
        if length % block == 0:
            return block
    return math.ceil(length / math.ceil(length / wanted)) if length else 1
