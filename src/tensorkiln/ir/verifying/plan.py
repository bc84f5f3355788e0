"""Checks a Plan: what each step is given, and that its places exist, are large enough and lie apart."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import assert_never

from tensorkiln.base.abi import ALIGNMENT
from tensorkiln.ir.index import Index, Symbol, bounds, leaves
from tensorkiln.ir.plan import Copy, HostCall, Launch, Place, Plan, Space, Step, Switch, While, walk_steps
from tensorkiln.ir.verifying.rules import Broken, may_be_at_most, require


def verify_plan(plan: Plan) -> None:
    verifier = _Verifier(plan)
    try:
        verifier.header()
    except Broken as broken:
        raise broken.by("the plan") from None
    for step in walk_steps(plan.steps):
        try:
            verifier.step(step)
        except Broken as broken:
            name = (
                f"launch of {step.kernel.name}" if isinstance(step, Launch) else type(step).__name__.lower()
            )
            raise broken.by(f"the plan's {name}") from None


class _Verifier:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.symbols = frozenset(map(Symbol, range(plan.sizes)))
        self.constant_bytes: dict[Index, int] = {at: array.nbytes for at, array in plan.constants}

    def header(self) -> None:
        plan = self.plan
        self._sizes([plan.arena_bytes, *plan.result_sizes])
        self._sizes(size for check in plan.checks for size in (check.holds, *check.values))
        end = 0
        for at, array in plan.constants:
            require(at >= end and at % ALIGNMENT == 0, "has constants that overlap or are not aligned")
            end = at + array.nbytes
        require(end <= plan.constant_bytes, "has too little room for its constants")
        donors = (argument for arguments in plan.overwritable for argument in arguments)
        require(all(0 <= x < plan.arguments for x in donors), "would overwrite an argument that is not there")

    def step(self, step: Step[Place]) -> None:
        match step:
            case Launch(kernel, inputs, outputs, sizes):
                counts = len(kernel.inputs), len(kernel.outputs), kernel.sizes
                require((len(inputs), len(outputs), len(sizes)) == counts, "passes what it does not take")
                self._sizes(sizes)
                # The kernel's symbols are its own, so only the least sizes mean anything here.
                nbytes = [bounds(x.size)[0] * x.dtype.itemsize for x in (*kernel.inputs, *kernel.outputs)]
                self._places(inputs, outputs, nbytes)
            case HostCall(_, inputs, outputs):
                self._places(inputs, outputs, [0] * (len(inputs) + len(outputs)))
            case Copy():
                self._copy(step)
            case While():
                is_counted = step.trips is not None and not step.condition
                require(is_counted == (step.predicate is None), "needs either a count or a condition")
                self._sizes([step.trips or 0])
                if step.predicate is not None:
                    self._place(step.predicate, 1)
                for exchange in step.exchanges:
                    self._copy(exchange)
                    require(exchange.source.space is Space.ARENA, "exchanges with what is not in the arena")
                places = {place for x in step.exchanges for place in (x.to, x.source)}
                require(len(places) == 2 * len(step.exchanges), "exchanges a place twice")
            case Switch(selector, branches):
                require(branches, "has no branches")
                if selector.space is Space.SIZE:
                    self._sizes([selector.at])
                else:
                    self._place(selector, 4)
            case _:
                assert_never(step)

    def _sizes(self, sizes: Iterable[Index]) -> None:
        for size in sizes:
            require(leaves(size) <= self.symbols, "uses a size that it is not given")

    def _copy(self, copy: Copy[Place]) -> None:
        self._sizes([copy.nbytes])
        self._places([copy.source], [copy.to], [bounds(copy.nbytes)[0]] * 2)

    def _places(self, read: Sequence[Place], written: Sequence[Place], nbytes: Sequence[int]) -> None:
        """Those of one step. It may use a place twice, but different ones lie apart."""
        for place in written:
            require(place.space in (Space.ARENA, Space.RESULT), "writes to a read-only place")
        ranges: dict[Place, tuple[int, int]] = {}
        for place, size in zip((*read, *written), nbytes, strict=True):
            self._place(place, size)
            if place.space is Space.ARENA and isinstance(place.at, int) and size > 0:
                ranges[place] = place.at, place.at + size
        for (_, end), (start, _) in pairwise(sorted(ranges.values())):
            require(start >= end, "has two buffers that overlap")

    def _place(self, place: Place, nbytes: int) -> None:
        space, at, _ = place
        match space:
            case Space.ARENA:
                self._sizes([at])
                is_inside = bounds(at)[1] >= 0 and may_be_at_most(at + nbytes, self.plan.arena_bytes)
                require(is_inside, "has a buffer outside the arena")
                require(not isinstance(at, int) or at % ALIGNMENT == 0, "has a buffer that is not aligned")
            case Space.CONSTANT:
                require(nbytes <= self.constant_bytes.get(at, -1), "reads what is no constant, or past one")
            case Space.ARGUMENT:
                require(at in range(self.plan.arguments), "uses an argument that is not there")
            case Space.RESULT:
                require(at in range(len(self.plan.overwritable)), "uses a result that is not there")
            case Space.SIZE:
                raise Broken("uses a size as memory")
            case _:
                assert_never(space)
