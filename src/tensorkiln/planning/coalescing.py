"""Lets slots share memory, which removes copies and makes updates happen in place."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tensorkiln.ir.plan import Copy, HostCall, Launch, Space, Step, Switch, While, walk_steps
from tensorkiln.planning.aliasing import overwritable_pairs
from tensorkiln.planning.liveness import Liveness
from tensorkiln.planning.ranges import Ranges
from tensorkiln.planning.slots import Program, Slot


@dataclass(eq=False)
class Storage:
    """Slots that share memory. The first says where it is."""

    slots: list[Slot]
    moments: Ranges
    # Slots that a kernel reads while it writes one of ours, or the reverse, in an order that matters.
    rivals: set[Slot] = field(default_factory=set)

    def can_share_with(self, other: Storage) -> bool:
        if self.slots[0].nbytes != other.slots[0].nbytes or self.moments.overlaps(other.moments):
            return False
        return self.rivals.isdisjoint(other.slots)


def coalesce(program: Program, liveness: Liveness) -> dict[Slot, Storage]:
    storages = {slot: Storage([slot], moments) for slot, moments in liveness.moments.items()}
    storages.update({slot: Storage([slot], Ranges()) for slot in program.arguments if slot not in storages})
    known: dict[str, set[tuple[int, int]]] = {}
    in_place: list[tuple[Slot, Slot]] = []
    for step in (x for x in walk_steps(program.steps) if isinstance(x, Launch | HostCall)):
        pairs: set[tuple[int, int]] = set()
        if isinstance(step, Launch) and not step.is_partial:
            if step.kernel.fingerprint not in known:
                known[step.kernel.fingerprint] = overwritable_pairs(step.kernel)
            pairs = known[step.kernel.fingerprint]
        for i, source in enumerate(step.inputs):
            for o, output in enumerate(step.outputs):
                if (i, o) in pairs:
                    in_place.append((output, source))
                else:
                    storages[source].rivals.add(output)
                    storages[output].rivals.add(source)

    def merge(first: Slot, second: Slot, allowed: tuple[Space, ...]) -> None:
        kept, added = storages[first], storages[second]
        if kept.slots[0].space is Space.ARENA:
            kept, added = added, kept
        if (
            added.slots[0].space is Space.ARENA
            and kept.slots[0].space in allowed
            and kept.can_share_with(added)
        ):
            kept.slots += added.slots
            kept.moments.update(added.moments)
            kept.rivals |= added.rivals
            storages.update(dict.fromkeys(added.slots, kept))

    for _, copy in sorted(_copies(program.steps, 0), key=lambda pair: -pair[0]):
        merge(copy.to, copy.source, (Space.ARENA, Space.RESULT))
    # Writing over a dying input keeps the cache warm. In a result, that could spoil a donation.
    for output, source in in_place:
        merge(output, source, (Space.ARENA,))
    return storages


def _copies(steps: Sequence[Step[Slot]], depth: int) -> Iterator[tuple[int, Copy[Slot]]]:
    """Each copy with the number of loops around it."""
    for step in steps:
        if isinstance(step, Copy):
            yield depth, step
        elif isinstance(step, While):
            yield from _copies((*step.condition, *step.body), depth + 1)
        elif isinstance(step, Switch):
            for branch in step.branches:
                yield from _copies(branch, depth)
