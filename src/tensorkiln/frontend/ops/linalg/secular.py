"""The eigenvalues and vectors of `diag(poles) + z z^T`, from the roots of `1 + sum(z² / (poles - x))`.

Nothing is deflated, so shapes stay fixed. Instead, equal poles are moved apart and zeros of z are raised, by
far less than a rounding. Each root is held as its distance from the nearest pole, so every difference has all
its digits. As Gu and Eisenstat showed, the vectors are then orthogonal if they are made from the z for which
the computed roots are exact.
"""

from __future__ import annotations

import math

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.ops.linalg import matrices as m
from tensorkiln.frontend.ops.loops import loop
from tensorkiln.frontend.ops.tensor import Tensor, full, where

# For a matrix of about 1 in f64. A root of either is still negligible, and no power below leaves the range.
SPACING = 2.0**-150
LEAST_WEIGHT = 2.0**-250
_LEAST_DISTANCE = 2.0**-450
_MODELLED_STEPS = 12  # About four are usual. After so many, every other step halves the bracket.
_MOST_STEPS = 140  # Enough for those halvings alone.


def at_places(row: Tensor, places: Tensor) -> Tensor:
    """Both are [batch or 1, 1, size]."""
    return m.pick(row, 2, places.broadcast(row.shape).take(1, 0))


def solve(poles: Tensor, z: Tensor, groups: Tensor, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """The values, the vectors as columns of any length, and the poles as they were moved.

    The arguments are [batch, 1, size]. `groups` ascends, and each run in it is a problem of its own, whose
    values come out in ascending order.
    """
    column, at = m.transposed, m.positions(poles, 2)
    is_together = column(groups).equal(groups)
    is_lower = (column(poles) < poles) | (column(poles).equal(poles) & (column(at) < at))
    inner_ranks = (is_together & is_lower).to(DType.I32).sum(1, keep=True)
    ranks = inner_ranks + (column(groups) < groups).to(DType.I32).sum(1, keep=True)
    order = where(column(ranks).equal(at), column(at), 0).sum(1, keep=True)
    ordered, weights = at_places(poles, order), (z * z).apply("max", LEAST_WEIGHT)

    def poles_less(places: Tensor) -> Tensor:
        """Each pole, down a column, less the one of that rank."""
        moves = column(ranks.to(DType.F64) * SPACING) - places.to(DType.F64) * SPACING
        return column(poles) - at_places(ordered, places) + moves

    # Root j lies between the poles of ranks j and j + 1. The sign halfway tells which is nearer.
    is_last = at_places(groups, at + 1).unequal(groups) | (at + 1).equal(m.size_like(at, poles.shape[2]))
    reach = 2 * where(is_together, column(weights), 0).sum(1, keep=True)
    halfway = where(is_last, reach, (at_places(ordered, at + 1) - ordered + SPACING) * 0.5)
    is_above = where(is_together, column(weights) / (poles_less(at) - halfway), 0).sum(1, keep=True) < -1
    origins, sign = at + is_above.to(DType.I32), where(is_above, -1, halfway.like(1))
    others = where(is_together & column(ranks).unequal(origins), poles_less(origins) * sign, math.inf)
    own_weights = at_places(weights, at_places(order, origins))
    offsets = sign * _distances(others, column(weights), own_weights, sign, halfway, epsilon)

    gaps = offsets - poles_less(origins)
    ratios = gaps / where(column(ranks).equal(at), 1, -poles_less(at))
    exact = where(is_together, ratios, 1).fold("mul", 1, [2], keep=True).apply("sqrt")
    vectors = where(is_together, where(column(z) < 0, -exact, exact) / gaps, 0)
    return at_places(ordered, origins) + offsets, vectors, poles + inner_ranks.to(DType.F64) * SPACING


def _distances(
    poles: Tensor, weights: Tensor, own_weight: Tensor, constant: Tensor, limit: Tensor, epsilon: float
) -> Tensor:
    """For each column, the x up to `limit` at which `constant + sum(weights / (poles - x)) = own_weight / x`.

    A step takes the left side for one pole and a constant, with the same first two derivatives.
    """

    def step(number: Tensor, x: Tensor, low: Tensor, high: Tensor, is_open: Tensor) -> list[Tensor]:
        inverses = 1 / (poles - x)
        terms = weights * inverses
        rest, noise, slope, bend = (
            y.sum(1, keep=True) for y in (terms, abs(terms), terms * inverses, terms * inverses * inverses)
        )
        rest, bend = rest + constant, where(slope > 0, bend / slope, 0)
        error = rest - own_weight / x
        low, high = where(error < 0, x, low), where(error < 0, high, x)
        # The model's root is that of `a y² + b y - c`.
        scale = (1 + bend * x).apply("max", m.epsilon(x))
        a, b, c = slope - rest * bend, rest * scale - slope * x + own_weight * bend, own_weight * scale
        root = abs(b * b + 4 * a * c).apply("sqrt")
        y = where(b > 0, 2 * c, root - b) / where(b > 0, b + root, 2 * a)
        is_last = abs(y - x) <= epsilon ** (1 / 3) / 4 * x  # The error left is the cube of the step.
        is_moved = is_open & (is_last | (abs(error) > 2 * m.epsilon(x) * (noise + 1)))
        is_trusted = (y > low) & (y < high) & ((number < _MODELLED_STEPS) | (number & 1).equal(1))
        following = where(is_last | is_trusted, y, (low * high).apply("sqrt"))
        return [number + 1, where(is_moved, following, x), low, high, is_moved & ~is_last]

    def goes_on(number: Tensor, *state: Tensor) -> Tensor:
        return state[-1].fold("or", 0, [0, 1, 2]) & (number < _MOST_STEPS)

    zero, is_open = full(limit.builder, (), 0, DType.I32), full(limit.builder, limit.shape, 1, DType.BOOL)
    return loop([zero, limit, limit.like(_LEAST_DISTANCE), limit, is_open], goes_on, step)[1]
