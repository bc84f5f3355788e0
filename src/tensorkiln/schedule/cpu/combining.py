"""Applies the combiner of a reduction or a scan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain

from tensorkiln.ir.index import Index, bounds
from tensorkiln.ir.kernel import Stage
from tensorkiln.ir.loops import Register
from tensorkiln.ir.loops_builder import LoopsBuilder, State
from tensorkiln.schedule.cpu.nests import Span, nest
from tensorkiln.schedule.cpu.point import Binding, Context, Lanes, Point
from tensorkiln.schedule.stages import neutral_initials, simple_op


def combine(context: Context, stage: Stage, so_far: State, following: State) -> list[Register]:
    results = Point(context, {}, arguments=[*so_far, *following]).values(stage.combiner)
    lanes = max(x.lanes for x in (*so_far, *following))
    return [context.b.splat(result, lanes) for result in results]


def accumulate(context: Context, stage: Stage, at: Binding, lanes: Lanes, so_far: State) -> list[Register]:
    """Combines the inputs at a point into the state. A sum of products takes one instruction a step."""
    point = Point(context, at, lanes)
    results = combine(context, stage, so_far, point.vectors(stage.inputs))
    for number, element in enumerate(stage.inputs):
        if element.op == "mul" and element.dtype.is_float and simple_op(stage, number) == "add":
            results[number] = context.b.apply("fma", *point.values(element.operands), so_far[number])
    return results


def halve(context: Context, stage: Stage, state: Sequence[Register], lanes: int) -> State:
    """Combines the halves of the vectors until they have that many lanes."""
    b = context.b
    while (count := state[0].lanes) > lanes:
        low = [b.shuffle(x, x, range(count // 2)) for x in state]
        high = [b.shuffle(x, x, range(count // 2, count)) for x in state]
        state = combine(context, stage, low, high)
    return state


def running_totals(
    b: LoopsBuilder, state: State, neutral: State, join: Callable[[State, State], State]
) -> State:
    """Each lane becomes the total of the lanes up to it, in doubling steps."""
    count = state[0].lanes
    for distance in (1 << power for power in range(count.bit_length() - 1)):
        picks = [count + lane - distance if lane >= distance else lane for lane in range(count)]
        state = join([b.shuffle(fill, x, picks) for fill, x in zip(neutral, state, strict=True)], state)
    return state


def combine_each(b: LoopsBuilder, states: Sequence[State], join: Callable[[State, State], State]) -> State:
    """Lane n has the lanes of state n combined. Each round joins pairs of states."""
    lanes = len(states)
    while step := len(states) // 2:
        low = [lanes + lane - step if lane & step else lane for lane in range(lanes)]
        high = [lanes + lane if lane & step else lane + step for lane in range(lanes)]
        pairs = (list(zip(*each, strict=True)) for each in zip(states[:step], states[step:], strict=True))
        states = [
            join([b.shuffle(*x, low) for x in own], [b.shuffle(*x, high) for x in own]) for own in pairs
        ]
    return states[0]


def in_parts(
    context: Context,
    stage: Stage,
    parts: int,
    inner: Sequence[Span],
    binding: Binding,
    step: Callable[[Binding, State], State],
    initial: State,
) -> State:
    """Elements are dealt in turn to several totals, so that an addition need not wait for the last."""
    b, count, (var, start, length) = context.b, len(initial), inner[-1]
    neutral = [b.splat(x, initial[0].lanes) for x in Point(context, binding).values(neutral_initials(stage))]

    def deal(at: Binding, first: Index, elements: int, state: State) -> State:
        totals = (step({**at, var: first + n}, state[n * count : (n + 1) * count]) for n in range(elements))
        return [*chain.from_iterable(totals), *state[elements * count :]]

    def line(at: Binding, state: State) -> State:
        rounds, left = divmod(bounds(length)[0], parts)
        state = b.fold(rounds, state, lambda n, state: deal(at, start + n * parts, parts, state))
        return deal(at, start + rounds * parts, left, state)

    state = nest(b, inner[:-1], binding, line, [*initial, *neutral * (parts - 1)])
    while half := len(state) // count // 2 * count:
        pairs = ((state[n : n + count], state[half + n : half + n + count]) for n in range(0, half, count))
        state = [x for pair in pairs for x in combine(context, stage, *pair)]
    return state
