"""Tells a faster candidate from a lucky one, on a machine whose speed changes from moment to moment."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from statistics import median
from typing import TypeVar

_Entrant = TypeVar("_Entrant")

_HEAT_LIMITS = (1.5, 1.15, 1.0)  # After each round, those that took more than this times as long drop out.
_DUELS, _MOST_LOST = 15, 2  # Equals pass by chance once in 270 times, before the margin.
_MARGIN = 0.97


def race(
    holder: _Entrant, challengers: Sequence[_Entrant], turn: Callable[[_Entrant], float]
) -> tuple[_Entrant, float, float] | None:
    """The challenger that wins clearly, if any, with the holder's seconds and its own."""
    ratios: dict[int, list[float]] = {number: [] for number in range(len(challengers))}
    for limit in _HEAT_LIMITS:
        for number, own in ratios.items():
            own.append(turn(challengers[number]) / turn(holder))
        ratios = {number: own for number, own in ratios.items() if min(own) < limit}
    if not ratios:
        return None
    # The best of several was also the luckiest, so only new turns may decide.
    best = challengers[min(ratios, key=lambda number: median(ratios[number]))]
    held, duels = [], []
    for number in range(_DUELS):
        order = -1 if number % 2 else 1
        before, after = [turn(entrant) for entrant in (holder, best)[::order]][::order]
        held.append(before)
        duels.append(after / before)
        if sum(ratio >= 1 for ratio in duels) > _MOST_LOST:
            return None
    return (best, median(held), median(held) * median(duels)) if median(duels) <= _MARGIN else None
