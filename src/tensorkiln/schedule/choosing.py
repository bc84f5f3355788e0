"""A kernel's schedule as data: a list of decisions, each among frozen choices that print.

A schedule lists its candidates and their estimated costs, asks the `Chooser`, and writes what it is told.
Later candidates may depend on earlier choices. Every candidate gives right results, so any can be pinned.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

_Choice = TypeVar("_Choice", bound=Hashable)

_MOST_SHOWN = 6


class Pin(NamedTuple):
    """A candidate as it prints, so that it outlives the compiler's version. One that is gone is ignored."""

    subject: str
    repeat: int  # How many earlier decisions have the same subject.
    choice: str


Pins: TypeAlias = tuple[Pin, ...]


class Decision(NamedTuple):
    subject: str
    repeat: int
    costs: Mapping[Any, float | None]  # Of each candidate; None where a rule decides.
    chosen: Any

    def pin(self, choice: Any) -> Pin:
        return Pin(self.subject, self.repeat, str(choice))

    def losers(self) -> list[Any]:
        """The most promising first."""
        others = [choice for choice in self.costs if choice != self.chosen]
        return sorted(others, key=lambda choice: math.inf if (cost := self.costs[choice]) is None else cost)


class Chooser:
    def __init__(self, pins: Pins = ()) -> None:
        self.decisions: list[Decision] = []
        self._pins = {(pin.subject, pin.repeat): pin.choice for pin in pins}
        self._seen: Counter[str] = Counter()

    def cheapest(self, subject: str, costs: Mapping[_Choice, float]) -> _Choice:
        return self.decide(subject, min(costs, key=costs.__getitem__), costs)

    def by_rule(self, subject: str, best: _Choice, *others: _Choice) -> _Choice:
        return self.decide(subject, best, dict.fromkeys((best, *others)))

    def decide(self, subject: str, best: _Choice, costs: Mapping[_Choice, float | None]) -> _Choice:
        """`best` is one of `costs`, and is taken unless another is pinned."""
        repeat = self._seen[subject]
        self._seen[subject] += 1
        if (pinned := self._pins.get((subject, repeat))) is not None:
            best = next((choice for choice in costs if str(choice) == pinned), best)
        self.decisions.append(Decision(subject, repeat, costs, best))
        return best


def alternatives(decisions: Sequence[Decision], most: int) -> Iterator[Pins]:
    """The schedules that differ from this one in one decision, with up to `most` for each."""
    return ((decision.pin(choice),) for decision in decisions for choice in decision.losers()[:most])


def print_decisions(decisions: Sequence[Decision]) -> str:
    lines = []
    for decision in decisions:
        losers = decision.losers()
        lines.append(decision.subject)
        for verdict, choice in (("chosen", decision.chosen), *(("lost", x) for x in losers[:_MOST_SHOWN])):
            cost = decision.costs[choice]
            lines.append(f"  {verdict:<6}  {'by rule' if cost is None else f'{cost:.4g}':>9}  {choice}")
        lines += [f"  and {len(losers) - _MOST_SHOWN} more"] * (len(losers) > _MOST_SHOWN)
    return "".join(f"{line}\n" for line in lines)
