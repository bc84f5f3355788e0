"""When each slot holds something that will still be read.

Steps are numbered in the order of the program's text. Step t reads at moment 2t and writes at moment
2t + 1, and a slot's life is a set of moments.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from tensorkiln.ir.plan import Copy, HostCall, Launch, Step, Switch, While, walk_steps
from tensorkiln.planning.ranges import Ranges
from tensorkiln.planning.slots import Program, Slot


def _reads(step: Launch[Slot] | HostCall[Slot] | Copy[Slot]) -> tuple[Slot, ...]:
    if isinstance(step, Copy):
        return (step.source,)
    return (*step.inputs, *step.outputs) if isinstance(step, Launch) and step.is_partial else step.inputs


def _writes(step: Launch[Slot] | HostCall[Slot] | Copy[Slot]) -> tuple[Slot, ...]:
    return (step.to,) if isinstance(step, Copy) else step.outputs


def slots_of(step: Step[Slot]) -> tuple[Slot, ...]:
    """Not those of the steps inside it."""
    if isinstance(step, Launch | HostCall):
        return (*step.inputs, *step.outputs)
    if isinstance(step, Copy):
        return step.source, step.to
    if isinstance(step, While):
        return () if step.predicate is None else (step.predicate,)
    return (step.selector,)


def _touched_by(step: Step[Slot]) -> set[Slot]:
    return {slot for inner in walk_steps([step]) for slot in slots_of(inner)}


def _needed_before(steps: Sequence[Step[Slot]], after: set[Slot]) -> set[Slot]:
    live = set(after)
    for step in reversed(steps):
        if isinstance(step, Launch | HostCall | Copy):
            live.difference_update(_writes(step))
            live.update(_reads(step))
            continue
        inside = _touched_by(step) & live
        live -= inside
        if isinstance(step, While):
            live |= _needed_at_head(step, inside)
        else:
            live.update([step.selector], *(_needed_before(branch, inside) for branch in step.branches))
    return live


def _needed_at_head(loop: While[Slot], after: set[Slot]) -> set[Slot]:
    # A second trip needs nothing that the first, or the exit, does not.
    return _needed_before(loop.condition, {*slots_of(loop), *after, *_needed_before(loop.body, set())})


class Liveness:
    def __init__(self, program: Program) -> None:
        self.moments: dict[Slot, Ranges] = defaultdict(Ranges)
        self.spans: dict[Step[Slot], tuple[int, int]] = {}  # Each step's first and last moment.
        # A loop or a switch has a step of its own for its test, and each block one for its end.
        self._now = 4 * sum(2 + len(getattr(step, "branches", ())) for step in walk_steps(program.steps)) + 2
        self._until: dict[Slot, int] = {}
        self._set_live(program.results, among=())
        self._visit(program.steps)
        self._set_live((), among=list(self._until))

    def _end(self, slot: Slot) -> None:
        last = self._until.pop(slot, self._now)
        self.moments[slot].add(self._now, last + 1)

    def _live(self, slots: Iterable[Slot]) -> set[Slot]:
        return {slot for slot in slots if slot in self._until}

    def _set_live(self, slots: Iterable[Slot], among: Iterable[Slot]) -> None:
        """Slots that are not `among` those that may change stay as they are."""
        live = set(slots)
        for slot in self._live(among) - live:
            self._end(slot)
        self._now -= 2
        for slot in live:
            self._until.setdefault(slot, self._now)

    def _visit(self, steps: Sequence[Step[Slot]]) -> None:
        """Walks backwards; `_until` holds the slots that are live, each with its last moment."""
        for step in reversed(steps):
            last = self._now
            if isinstance(step, While):
                touched = _touched_by(step)
                after = self._live(touched)
                self._set_live(_needed_at_head(step, after), touched)
                self._visit(step.body)
                self._set_live([*slots_of(step), *after], among=())
                self._visit(step.condition)
            elif isinstance(step, Switch):
                touched = _touched_by(step)
                after, before = self._live(touched), {step.selector}
                for branch in reversed(step.branches):
                    self._set_live(after, touched)
                    self._visit(branch)
                    before |= self._live(touched)
                self._set_live(before, touched)
            else:
                self._now -= 1
                for slot in _writes(step):
                    self._end(slot)
                self._now -= 1
                for slot in _reads(step):
                    self._until.setdefault(slot, self._now)
            self.spans[step] = self._now, last
