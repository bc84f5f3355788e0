"""Numbers the points of some axes, and deals them out to threads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from tensorkiln.ir.gpu_builder import GpuBuilder
from tensorkiln.ir.index import Binary, Index, Var, atoms_in, bounds, ceil_divide, minimum, product, unflatten
from tensorkiln.ir.loops_builder import State
from tensorkiln.schedule.gpu import tuning
from tensorkiln.schedule.gpu.points import Binding, Context, Points, lane_of
from tensorkiln.schedule.powers import power_of_two_above

BatchBody: TypeAlias = Callable[[Sequence[Points], State], State]


def size_of(axes: Sequence[Var]) -> Index:
    return product(axis.extent for axis in axes)


class FlatAxes(NamedTuple):
    """Axes whose points are taken in items of `lanes` neighbours along the last."""

    axes: Sequence[Var]
    lanes: int = 1

    @property
    def shape(self) -> list[Index]:
        extents = [axis.extent for axis in self.axes]
        return [*extents[:-1], *(ceil_divide(last, self.lanes) for last in extents[-1:])]

    @property
    def items(self) -> Index:
        return product(self.shape)

    @property
    def is_ragged(self) -> bool:
        return self.lanes > 1 and self.axes[-1].extent % self.lanes != 0

    def guard(self, number: Index) -> Index:
        return self.items - 1 - number

    def digits(self, b: GpuBuilder, number: Index) -> list[Index]:
        """A digit that takes a division is computed here, once, and gets a variable of its own."""
        return [
            b.variable(b.index(digit), extent)
            if any(isinstance(x, Binary) for x in atoms_in(digit))
            else digit
            for digit, extent in zip(unflatten(number, self.shape), self.shape, strict=True)
        ]

    def bind(self, b: GpuBuilder, number: Index) -> dict[Var, Index]:
        """The position of an item. It means nothing where the item's guard fails."""
        return self.at(self.digits(b, number))

    def at(self, digits: Sequence[Index]) -> dict[Var, Index]:
        last = (digit * self.lanes + lane_of(self.lanes).value for digit in digits[-1:])
        return dict(zip(self.axes, [*digits[:-1], *last], strict=True))


class Team(NamedTuple):
    """A power of two of neighbouring threads of a block, and the running thread's rank among them."""

    threads: int
    rank: Index


def block_threads(context: Context, wanted: Index) -> int:
    """Whole warps, and no more of them than there can be work for."""
    if context.b.is_resident:
        return context.b.threads
    return min(max(power_of_two_above(bounds(wanted)[1]), context.warp_size), tuning.BLOCK_THREADS)


def launch_threads(context: Context, count: Index, body: Callable[[Index], object]) -> None:
    """Runs the body on at least `count` threads, each with its own number."""
    b, threads = context.b, block_threads(context, count)
    b.launch(ceil_divide(count, threads), threads, lambda block: body(block * threads + b.thread))


def launch_points(context: Context, space: FlatAxes, body: Callable[[Points], object]) -> None:
    """A thread for each item of a space that is not ragged."""

    def run(number: Index) -> None:
        body(Points(context, space.bind(context.b, number), space.lanes))

    launch_threads(context, space.items, lambda n: context.b.when(space.guard(n), (), lambda: run(n)))


def deal(
    b: GpuBuilder,
    count: Index,
    team: Team,
    state: State,
    body: Callable[[Sequence[Index], State], State],
    batch: int = 1,
) -> State:
    """Deals the numbers below `count` round the team. The body gets `batch` at a time while it can."""
    threads, rank = team
    whole = count // (threads * batch) if batch > 1 else 0
    dealt = whole * threads * batch

    def several(trip: Index, state: State) -> State:
        return body([(trip * batch + n) * threads + rank for n in range(batch)], state)

    def one(trip: Index, state: State) -> State:
        number = dealt + trip * threads + rank
        return b.when(0 if threads == 1 else count - 1 - number, state, lambda: body([number], state))

    left = count % (threads * batch) if batch > 1 else count
    return b.fold(ceil_divide(left, threads), b.fold(whole, state, several), one)


def visit(
    context: Context,
    space: FlatAxes,
    team: Team,
    binding: Binding,
    body: BatchBody,
    state: State = (),
    *,
    batch: int = 1,
    part: tuple[Index, Index] | None = None,
    other_lanes: int = 1,
) -> State:
    """Deals out a space's items, or a part of them: a start and a count.

    With `other_lanes`, the lanes run along an axis that `binding` has bound.
    """
    b, lanes = context.b, space.lanes
    start, count = part or (0, space.items)

    def whole(numbers: Sequence[Index], state: State) -> State:
        bindings = ({**binding, **space.bind(b, start + number)} for number in numbers)
        return body([Points(context, at, lanes * other_lanes) for at in bindings], state)

    def ragged(numbers: Sequence[Index], state: State) -> State:
        digits, last = space.digits(b, start + numbers[0]), space.axes[-1]
        at, first = {**binding, **space.at(digits)}, digits[-1] * lanes

        def single(lane: Index, state: State) -> State:
            return body([Points(context, {**at, last: first + lane})], state)

        after = b.when(last.extent - first - lanes, state, lambda: body([Points(context, at, lanes)], state))
        return b.when(
            first + lanes - 1 - last.extent, after, lambda: b.fold(last.extent % lanes, after, single)
        )

    if not space.is_ragged:
        return deal(b, count, team, state, whole, batch)
    if len(space.axes) > 1:
        return deal(b, count, team, state, ragged)
    # A single line has only one short item, so the others can still go in batches.
    (line,) = space.axes
    full = line.extent // lanes

    def tail(numbers: Sequence[Index], state: State) -> State:
        return body([Points(context, {**binding, line: full * lanes + numbers[0]})], state)

    after = deal(b, minimum(count, full - start), team, state, whole, batch)
    return b.when(start + count - 1 - full, after, lambda: deal(b, line.extent % lanes, team, after, tail))
