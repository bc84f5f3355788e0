"""Lowers kernel calls to steps over slots, with a copy wherever a value changes its home.

The result is right with every slot in memory of its own; coalescing then makes it fast.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkiln.ir import fused
from tensorkiln.ir import graph as g
from tensorkiln.ir.graph import Value
from tensorkiln.ir.index import Index
from tensorkiln.ir.plan import Copy, HostCall, Launch, Space, Step, Switch, While


@dataclass(eq=False)
class Slot:
    """A variable that holds a tensor. It may be assigned more than once."""

    nbytes: Index
    space: Space = Space.ARENA
    number: int = 0  # Of an argument or a result.
    array: np.ndarray[Any, Any] | g.Prepared | None = None  # Of a constant.


@dataclass(frozen=True)
class Program:
    arguments: tuple[Slot, ...]
    steps: tuple[Step[Slot], ...]
    results: tuple[Slot, ...]


def lower_to_slots(block: fused.Block) -> Program:
    lowering = _Lowering()
    arguments = tuple(Slot(_nbytes(x), Space.ARGUMENT, n) for n, x in enumerate(block.parameters))
    results = tuple(Slot(_nbytes(x), Space.RESULT, n) for n, x in enumerate(block.results))
    steps = lowering.block(block, arguments) + lowering.copies(results, block.results)
    return Program(arguments, tuple(steps), results)


def _nbytes(value: Value) -> Index:
    return value.size * value.dtype.itemsize


class _Lowering:
    def __init__(self) -> None:
        self.slots: dict[Value, Slot] = {}

    def slot(self, value: Value) -> Slot:
        if value not in self.slots:
            op = value.op
            array = op.array if isinstance(op, g.Constant) else op if isinstance(op, g.Prepared) else None
            self.slots[value] = Slot(
                _nbytes(value), Space.ARENA if array is None else Space.CONSTANT, 0, array
            )
        return self.slots[value]

    def copies(self, targets: Sequence[Slot], values: Sequence[Value]) -> list[Step[Slot]]:
        return [Copy(to, self.slot(value), to.nbytes) for to, value in zip(targets, values, strict=True)]

    def block(self, block: fused.Block, parameters: Sequence[Slot]) -> list[Step[Slot]]:
        self.slots.update(zip(block.parameters, parameters, strict=True))
        return [lowered for step in block.steps for lowered in self.step(step)]

    def step(self, step: fused.Step) -> list[Step[Slot]]:
        outputs = tuple(map(self.slot, step.outputs))
        if isinstance(step, fused.Call):
            inputs = tuple(map(self.slot, step.inputs))
            launch = Launch(step.kernel, inputs, outputs, step.sizes, is_partial=bool(step.bases))
            return [*(self.copies(outputs, step.bases) if step.bases else ()), launch]
        if isinstance(step, fused.Outcall):
            homes = {operand: outputs[result] for operand, result in step.op.aliases}
            inputs = tuple(homes.get(number) or self.slot(x) for number, x in enumerate(step.inputs))
            moves = self.copies(list(homes.values()), [step.inputs[number] for number in homes])
            return [*moves, HostCall(step.op.site, inputs, outputs)]
        if isinstance(step, fused.Branch):
            branches = [(*self.block(x, ()), *self.copies(outputs, x.results)) for x in step.blocks]
            return [Switch(self.slot(step.selector), tuple(branches))]
        condition = self.block(step.condition, outputs) if step.trips is None else []
        body = self.block(step.body, outputs)
        # The state changes all at once, so each new part is set aside before any old one is overwritten.
        aside = [Slot(slot.nbytes) for slot in outputs]
        body += self.copies(aside, step.body.results)
        body += [Copy(to, source, to.nbytes) for to, source in zip(outputs, aside, strict=True)]
        predicate = self.slot(step.condition.results[0]) if step.trips is None else None
        loop = While(tuple(condition), predicate, tuple(body), trips=step.trips)
        return [*self.copies(outputs, step.state), loop]
