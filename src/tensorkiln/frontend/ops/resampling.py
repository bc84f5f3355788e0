"""Reads between elements. Coordinates are floats, in which element `i` lies at `i`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.ops.arithmetic import clamp, floored_remainder
from tensorkiln.frontend.ops.indexing import gather_at, take
from tensorkiln.frontend.ops.movement import counting, move_axis, unsqueeze
from tensorkiln.frontend.ops.tensor import Tensor, size_as, sizes_of, where
from tensorkiln.ir.index import Index

Filter = Callable[[Tensor], Tensor]  # A weight for each distance.


def tent(distance: Tensor) -> Tensor:
    return (1 - abs(distance)).apply("max", 0)


def cubic(distance: Tensor, slope: float) -> Tensor:
    """Keys's filter, with that slope at a distance of 1."""
    t = abs(distance)
    near = ((slope + 2) * t - (slope + 3)) * t * t + 1
    far = ((slope * t - 5 * slope) * t + 8 * slope) * t - 4 * slope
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


def sample(
    x: Tensor,
    planes: Sequence[Tensor],
    coordinates: Sequence[Tensor],
    weigh: Filter = tent,
    reach: int = 1,
    move: Callable[[int, Tensor], Tensor] | None = None,
    combine: Callable[[Tensor, Tensor], Tensor] = Tensor.__add__,
) -> Tensor:
    """`x` has axes for `planes` to pick from, one for channels, which comes out last, and the spatial ones.

    Outside it lie zeros, unless `move` brings each position along a spatial axis inside.
    """
    first, neighbours = len(planes) + 1, []
    for axis, at in enumerate(coordinates):
        places = [at.apply("floor") + step for step in range(1 - reach, reach + 1)] if reach else [at]
        own = [(move(axis, place) if move else place, weigh(at - place)) for place in places]
        limit = size_as(at, x.shape[first + axis])
        neighbours.append([(place.to(DType.I32), (place >= 0) & (place < limit), w) for place, w in own])
    terms = []
    for corner in itertools.product(*neighbours):
        places, insides, weights = map(list, zip(*corner, strict=True))
        read = gather_at(x, dict(enumerate(planes)) | dict(enumerate(places, first)))
        term = read * unsqueeze(functools.reduce(Tensor.__mul__, weights), -1).to(x.dtype)
        terms.append(where(unsqueeze(functools.reduce(Tensor.__and__, insides), -1), term, 0))
    return functools.reduce(combine, terms)


def sample_grid(
    x: Tensor, grid: Tensor, reach: int, padding: str, is_aligned: bool, pads_first: bool
) -> Tensor:
    """`grid` lists coordinates from -1 to 1, the last axis first. A reach of 2 is cubic, and 0 the nearest.

    `padding` is "zeros", "border" or "reflection". It moves each neighbour, or with `pads_first` the point.
    """
    margin, lasts = 0 if is_aligned else 0.5, [size_as(grid, length - 1) for length in x.shape[2:]]
    sizes_of(x).require_equal(x.shape[0], grid.shape[0])
    sizes_of(x).require_equal(len(lasts), grid.shape[-1])

    def move(axis: int, at: Tensor) -> Tensor:
        if padding == "reflection":
            span = lasts[axis] + 2 * margin
            at = where(span > 0, span - abs(floored_remainder(at + margin, 2 * span) - span) - margin, 0)
        return at if padding == "zeros" else clamp(at, 0, lasts[axis])

    coordinates = []
    for axis, last in enumerate(lasts):
        at = (grid.take(-1, len(lasts) - 1 - axis) + 1) / 2 * (last + 2 * margin) - margin
        at = move(axis, at) if pads_first else at
        coordinates.append(at if reach else at.apply("round_even"))
    weigh = functools.partial(cubic, slope=-0.75) if reach == 2 else tent
    y = sample(x, [coordinates[0].iota(0)], coordinates, weigh, reach, None if pads_first else move)
    return move_axis(y, -1, 1)
