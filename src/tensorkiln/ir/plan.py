"""The Plan level: the host program, with every buffer given a place."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np

from tensorkiln.base.hosting import Failure, Site
from tensorkiln.ir.broadcasting import Broadcasting
from tensorkiln.ir.graph import Check, Prepared
from tensorkiln.ir.index import Index
from tensorkiln.ir.kernel import Kernel


class Space(StrEnum):
    ARGUMENT = "argument"
    RESULT = "result"
    CONSTANT = "constant"
    ARENA = "arena"
    SIZE = "size"  # No memory: the number itself, to select a branch by.


class Place(NamedTuple):
    space: Space
    at: Index  # The number of an argument or result, else an offset in bytes.
    number: int  # Tells apart buffers that use the same bytes at different times.

    def __str__(self) -> str:
        return f"{self.space}[{self.at}]"


# A `Place` in a finished plan; something less settled while memory is being planned.
P = TypeVar("P")
Q = TypeVar("Q")


@dataclass(frozen=True, eq=False)
class Launch(Generic[P]):
    kernel: Kernel
    inputs: tuple[P, ...]
    outputs: tuple[P, ...]
    sizes: tuple[Index, ...]
    is_partial: bool  # Whether it leaves parts of its outputs as they were.


@dataclass(frozen=True, eq=False)
class HostCall(Generic[P]):
    """Each list has a place for each of the site's arrays, and then perhaps one for a token."""

    site: Site | Failure
    inputs: tuple[P, ...]
    outputs: tuple[P, ...]


@dataclass(frozen=True, eq=False)
class Copy(Generic[P]):
    to: P
    source: P
    nbytes: Index


@dataclass(frozen=True, eq=False)
class While(Generic[P]):
    """After each trip, the two places of each of `exchanges` swap addresses instead of copying.

    When the loop ends they get their own addresses back, with `to` keeping its contents.
    """

    condition: tuple[Step[P], ...]
    predicate: P | None
    body: tuple[Step[P], ...]
    exchanges: tuple[Copy[P], ...] = ()
    trips: Index | None = None  # Instead of a condition and a predicate.


@dataclass(frozen=True, eq=False)
class Switch(Generic[P]):
    selector: P
    branches: tuple[tuple[Step[P], ...], ...]


Step: TypeAlias = Launch[P] | HostCall[P] | Copy[P] | While[P] | Switch[P]


def walk_steps(steps: Sequence[Step[P]]) -> Iterator[Step[P]]:
    for step in steps:
        yield step
        if isinstance(step, While):
            yield from walk_steps((*step.condition, *step.body))
        elif isinstance(step, Switch):
            for branch in step.branches:
                yield from walk_steps(branch)


def map_steps(
    steps: Sequence[Step[P]], move: Callable[[P], Q], change: Callable[[Kernel], Kernel] = lambda x: x
) -> tuple[Step[Q], ...]:
    """The same steps, with other places and kernels."""

    def copy(step: Copy[P]) -> Copy[Q]:
        return Copy(move(step.to), move(step.source), step.nbytes)

    def moved(step: Step[P]) -> Step[Q]:
        if isinstance(step, Launch):
            inputs, outputs = tuple(map(move, step.inputs)), tuple(map(move, step.outputs))
            return Launch(change(step.kernel), inputs, outputs, step.sizes, step.is_partial)
        if isinstance(step, HostCall):
            return HostCall(step.site, tuple(map(move, step.inputs)), tuple(map(move, step.outputs)))
        if isinstance(step, While):
            condition, body = (tuple(map(moved, part)) for part in (step.condition, step.body))
            predicate = None if step.predicate is None else move(step.predicate)
            return While(condition, predicate, body, tuple(map(copy, step.exchanges)), step.trips)
        if isinstance(step, Switch):
            return Switch(move(step.selector), tuple(tuple(map(moved, x)) for x in step.branches))
        return copy(step)

    return tuple(map(moved, steps))


@dataclass(frozen=True, eq=False)
class Plan:
    arguments: int
    sizes: int  # How many symbols there are.
    steps: tuple[Step[Place], ...]
    arena_bytes: Index
    constants: tuple[tuple[int, np.ndarray[Any, Any] | Prepared], ...]  # By offset.
    constant_bytes: int
    overwritable: tuple[tuple[int, ...], ...]  # For each result, the arguments whose memory it may take.
    checks: tuple[Check, ...]
    result_sizes: tuple[Index, ...]  # The value of each `?` among the results.
    # If set, it gives the symbols, the checks and the results' sizes. Else symbols are arguments' sizes.
    broadcasting: Broadcasting | None = None

    @cached_property
    def sites(self) -> dict[Site, int]:
        """Numbers the distinct ones."""
        called = (step.site for step in walk_steps(self.steps) if isinstance(step, HostCall))
        sites = dict.fromkeys(site for site in called if isinstance(site, Site))
        return {site: number for number, site in enumerate(sites)}

    @cached_property
    def launch_numbers(self) -> dict[tuple[str, tuple[Index, ...]], int]:
        """Numbers the distinct pairs of a kernel's fingerprint and its sizes: a profile's first rows."""
        launches = (step for step in walk_steps(self.steps) if isinstance(step, Launch))
        pairs = dict.fromkeys((launch.kernel.fingerprint, launch.sizes) for launch in launches)
        return {pair: number for number, pair in enumerate(pairs)}

    @cached_property
    def is_straight(self) -> bool:
        """Whether it has no loop or branch."""
        return not any(isinstance(step, While | Switch) for step in self.steps)

    def kernels(self) -> list[Kernel]:
        """The distinct kernels, in order of first use."""
        launches = (step for step in walk_steps(self.steps) if isinstance(step, Launch))
        return list({launch.kernel.fingerprint: launch.kernel for launch in launches}.values())


def kernels_of(plans: Sequence[Plan]) -> list[Kernel]:
    """The distinct kernels, in order of first use."""
    return list({kernel.fingerprint: kernel for plan in plans for kernel in plan.kernels()}.values())
