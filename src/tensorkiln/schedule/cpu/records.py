"""Shuffles between short records, as they lie in memory, and a vector for each of their fields.

Each prime factor of the width is one round, so that fields share the earlier ones.
"""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.ir.index import Index
from tensorkiln.ir.loops import Register
from tensorkiln.ir.loops_builder import LoopsBuilder
from tensorkiln.schedule.cpu import tuning


def is_shuffled(width: Index | None, lanes: int) -> bool:
    """Whether so wide records are shuffled, rather than gathered. Each vector should hold a whole one."""
    widest = min(max(lanes, tuning.SHORT_RECORD), tuning.WIDEST_RECORD)
    return isinstance(width, int) and 1 < width <= widest


def field_of(b: LoopsBuilder, vectors: Sequence[Register], field: int) -> Register:
    """The vectors are consecutive, and as many as a record is wide."""
    lanes = vectors[0].lanes
    while len(vectors) > 1:
        ways = _least_factor(len(vectors))
        field, first = divmod(field, ways)
        places = range(first, ways * lanes, ways)
        vectors = [_pick(b, vectors[n : n + ways], places) for n in range(0, len(vectors), ways)]
    return vectors[0]


def interleave(b: LoopsBuilder, fields: Sequence[Register]) -> list[Register]:
    """The consecutive vectors of the records that have these fields."""
    if len(fields) == 1:
        return list(fields)
    ways, lanes = _least_factor(len(fields)), fields[0].lanes
    places = [n % ways * lanes + n // ways for n in range(ways * lanes)]
    streams = (interleave(b, fields[way::ways]) for way in range(ways))
    return [
        _pick(b, vectors, places[start : start + lanes])
        for vectors in zip(*streams, strict=True)
        for start in range(0, len(places), lanes)
    ]


def _least_factor(number: int) -> int:
    return next(n for n in range(2, number + 1) if number % n == 0)


def _pick(b: LoopsBuilder, vectors: Sequence[Register], places: Sequence[int]) -> Register:
    """The elements at these places, counting through all the vectors."""
    lanes = vectors[0].lanes
    first, *others = sorted({place // lanes for place in places})
    result, picks = vectors[first], [place % lanes for place in places]
    for number in others or [first]:
        picks = [lanes + x % lanes if x // lanes == number else y for x, y in zip(places, picks, strict=True)]
        result, picks = b.shuffle(result, vectors[number], picks), list(range(lanes))
    return result
