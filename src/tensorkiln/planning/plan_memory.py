"""The memory-planning pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkiln.base.signature import most_open_sizes
from tensorkiln.ir import fused
from tensorkiln.ir.graph import Graph, Prepared
from tensorkiln.ir.index import Index, bounds, estimate
from tensorkiln.ir.plan import (
    Copy,
    HostCall,
    Launch,
    Place,
    Plan,
    Space,
    Step,
    Switch,
    While,
    map_steps,
    walk_steps,
)
from tensorkiln.planning.arena import Request, aligned, lay_out
from tensorkiln.planning.coalescing import Storage, coalesce
from tensorkiln.planning.donation import overwritable_arguments
from tensorkiln.planning.liveness import Liveness, slots_of
from tensorkiln.planning.slots import Program, Slot, lower_to_slots

# Below this, copying a part of a loop's state is as quick as keeping its address in a variable.
_EXCHANGE_BYTES = 512


def plan_memory(graph: Graph, block: fused.Block) -> Plan:
    program = lower_to_slots(block)
    liveness = Liveness(program)
    storages = coalesce(program, liveness)
    exchanges = _choose_exchanges(program, liveness, storages)
    layout = _Layout(program, storages)
    result_sizes = tuple(
        size
        for spec, value in zip(graph.signature.results, graph.body.results, strict=False)
        for declared, size in zip(spec.shape or (), value.shape, strict=False)
        if declared is None
    )
    return Plan(
        arguments=len(program.arguments),
        sizes=most_open_sizes(graph.signature.arguments),
        steps=_placed(program.steps, layout.places, exchanges),
        arena_bytes=layout.arena_bytes,
        constants=tuple(layout.constants),
        constant_bytes=layout.constant_bytes,
        overwritable=overwritable_arguments(program, storages),
        checks=graph.checks,
        result_sizes=result_sizes,
    )


def _choose_exchanges(program: Program, liveness: Liveness, storages: dict[Slot, Storage]) -> set[Step[Slot]]:
    """The copies at the end of a trip that can be a swap of addresses."""
    chosen: set[Step[Slot]] = set()
    for loop in (step for step in walk_steps(program.steps) if isinstance(step, While)):
        first, last = liveness.spans[loop]
        touched: set[Storage] = set()
        for step in reversed(loop.body):
            if not isinstance(step, Copy):
                break
            to, source = storages[step.to], storages[step.source]
            if to is source:
                continue
            is_inside = first <= source.moments.start and source.moments.stop <= last + 1
            is_scratch = source.slots[0].space is Space.ARENA and is_inside
            is_spent = source.moments.stop <= liveness.spans[step][0] + 1
            if (
                is_scratch
                and is_spent
                and touched.isdisjoint((to, source))
                and estimate(step.nbytes) >= _EXCHANGE_BYTES
            ):
                chosen.add(step)
                # Either memory may be in use at any time in the loop.
                source.moments.add(first, last + 1)
                to.moments.add(first, last + 1)
            touched.update((to, source))
    return chosen


class _Layout:
    def __init__(self, program: Program, storages: dict[Slot, Storage]) -> None:
        self.constants: list[tuple[int, np.ndarray[Any, Any] | Prepared]] = []
        self.constant_bytes = 0
        # In order of first use, which does not depend on hashing.
        used = dict.fromkeys(storages[slot] for step in walk_steps(program.steps) for slot in slots_of(step))
        at: dict[Storage, Index] = {storage: self._fixed_position(storage.slots[0]) for storage in used}
        in_arena = [storage for storage in used if storage.slots[0].space is Space.ARENA]
        offsets, self.arena_bytes = lay_out([_request(storage) for storage in in_arena])
        at.update(zip(in_arena, offsets, strict=True))
        self.places = {
            slot: Place(storage.slots[0].space, at[storage], number)
            for number, storage in enumerate(used)
            for slot in storage.slots
        }

    def _fixed_position(self, slot: Slot) -> int:
        if slot.array is None:
            return slot.number
        offset = bounds(aligned(self.constant_bytes))[1]
        self.constants.append((offset, slot.array))
        self.constant_bytes = offset + slot.array.nbytes
        return offset


def _request(storage: Storage) -> Request:
    # Widened by a moment each way, so that what a step reads never overlaps what it writes.
    return Request(storage.slots[0].nbytes, storage.moments.start & ~1, storage.moments.stop - 1 | 1)


def _placed(
    steps: Sequence[Step[Slot]], places: dict[Slot, Place], exchanges: set[Step[Slot]]
) -> tuple[Step[Place], ...]:
    def copy(step: Copy[Slot]) -> Copy[Place]:
        return Copy(places[step.to], places[step.source], step.nbytes)

    result: list[Step[Place]] = []
    for step in steps:
        if isinstance(step, Launch | HostCall):
            result += map_steps([step], places.__getitem__)
        elif isinstance(step, While):
            condition, body = (_placed(part, places, exchanges) for part in (step.condition, step.body))
            swapped = tuple(copy(x) for x in step.body if isinstance(x, Copy) and x in exchanges)
            predicate = None if step.predicate is None else places[step.predicate]
            result.append(While(condition, predicate, body, swapped, step.trips))
        elif isinstance(step, Switch):
            result.append(
                Switch(places[step.selector], tuple(_placed(x, places, exchanges) for x in step.branches))
            )
        elif places[step.to] != places[step.source] and step.nbytes != 0 and step not in exchanges:
            result.append(copy(step))
    return tuple(result)
