"""Resamples along one axis. Coordinates are floats, in which element `i` lies at `i`."""

from __future__ import annotations

import functools
from collections.abc import Callable

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.ops.indexing import take
from tensorkiln.frontend.ops.movement import counting, unsqueeze
from tensorkiln.frontend.ops.tensor import Tensor, size_as, where
from tensorkiln.ir.index import Index

Filter = Callable[[Tensor], Tensor]  # A weight for each distance.


def tent(distance: Tensor) -> Tensor:
    return (1 - abs(distance)).apply("max", 0)


def cubic(distance: Tensor, slope: float) -> Tensor:
    """Keys's filter, with that slope at a distance of 1."""
    t = abs(distance)
    near, far = (
        ((slope + 2) * t - (slope + 3)) * t * t + 1,
        ((slope * t - 5 * slope) * t + 8 * slope) * t - 4 * slope,
    )
    return where(t <= 1, near, where(t < 2, far, 0))


def _lying_along(values: Tensor, rank: int, axis: int) -> Tensor:
    return values.reshape((*values.shape, *[1] * (rank - 1 - axis % rank)))


def interpolate(x: Tensor, axis: int, coordinates: Tensor, weigh: Filter, reach: int) -> Tensor:
    """From `reach` neighbours on each side. Past the ends, the last element repeats."""
    below = coordinates.apply("floor")
    terms = (
        take(x, axis, below.to(DType.I32) + step)
        * _lying_along(weigh(coordinates - below - step).to(x.dtype), x.rank, axis)
        for step in range(1 - reach, reach + 1)
    )
    return functools.reduce(Tensor.__add__, terms)


def filter_taps(
    length: Index, coordinates: Tensor, weigh: Filter, stretch: Tensor, taps: Index, repeats_ends: bool
) -> tuple[Tensor, Tensor]:
    """[coordinate, tap]: the places and weights of a filter that is widened by `stretch`, against aliasing.

    Weights are scaled to a sum of 1, after leaving out those past the ends unless `repeats_ends`.
    """
    first = coordinates.apply("floor").to(DType.I32) - size_as(coordinates, (taps - 1) // 2, DType.I32)
    places = unsqueeze(first, 1) + counting(first.builder, taps, DType.I32)
    weights = weigh((places.to(coordinates.dtype) - unsqueeze(coordinates, 1)) / stretch)
    if not repeats_ends:
        weights = where((places >= 0) & (places < size_as(places, length)), weights, 0)
    total = weights.sum(1, keep=True)
    return places, where(total.equal(0), weights, weights / total)


def filtered(
    x: Tensor,
    axis: int,
    coordinates: Tensor,
    weigh: Filter,
    stretch: Tensor,
    taps: Index,
    repeats_ends: bool = False,
) -> Tensor:
    """By `filter_taps`. The stretched filter must cover at most `taps` elements."""
    axis %= x.rank
    places, weights = filter_taps(x.shape[axis], coordinates, weigh, stretch, taps, repeats_ends)
    weights = _lying_along(weights.to(x.dtype), x.rank, axis)
    return where(weights.equal(0), 0, take(x, axis, places) * weights).sum(axis + 1)
