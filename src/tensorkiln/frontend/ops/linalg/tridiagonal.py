"""Tridiagonal systems. The loops run down the rows, with the batch innermost, where it fills vectors."""

from __future__ import annotations

from tensorkiln.frontend.ops.linalg import matrices as m
from tensorkiln.frontend.ops.loops import read_at, repeat, write_at
from tensorkiln.frontend.ops.tensor import Tensor, where


def solve(
    below: Tensor, middle: Tensor, above: Tensor, b: Tensor, *, perturbs: bool = False
) -> tuple[Tensor, Tensor]:
    """Elimination with row exchanges. The bands are [batch, rows]. Also returns the pivots.

    With `perturbs`, pivots are kept clear of zero, as inverse iteration needs.
    """
    batch, size, _ = b.shape
    at = m.positions(above, 1)
    bands = below, middle, where(at < m.size_like(at, size - 1), above, 0)
    # An equation is three coefficients and the right-hand sides, each [1, 1 or width, batch].
    parts = [*(band.reshape([batch, size, 1]) for band in bands), b]
    equations = [part.transpose([1, 2, 0]).pad(0, 0, 1) for part in parts]

    def eliminate(row: Tensor, first: Tensor, second: Tensor, sides: Tensor, *done: Tensor) -> list[Tensor]:
        held, offered = [first, second, first.like(0), sides], [read_at(x, 0, row + 1) for x in equations]
        swaps = m.taxicab(offered[0]) > m.taxicab(first)
        pivot = [where(swaps, x, y) for x, y in zip(offered, held, strict=True)]
        other = [where(swaps, y, x) for x, y in zip(offered, held, strict=True)]
        ratio = where(other[0].equal(0), 0, other[0] / pivot[0])
        return [
            *(x - ratio * y for x, y in zip(other[1:], pivot[1:], strict=True)),
            *(write_at(x, y, 0, row) for x, y in zip(done, pivot, strict=True)),
        ]

    state = [*(x.slice(0, 0, 1) for x in equations[1:]), *(x.like(0) for x in equations)]
    pivots, nearer, further, sides = repeat(size, state, eliminate)[3:]
    if perturbs:
        largest = m.taxicab(pivots).apply("max", m.taxicab(nearer)).apply("max", m.taxicab(further))
        least = m.epsilon(b) * m.safe_scale(largest, 0)
        pivots = where(m.taxicab(pivots) < least, pivots + least.apply("copysign", pivots.real), pivots)

    def substitute(number: Tensor, x: Tensor, last: Tensor, before: Tensor) -> list[Tensor]:
        row = m.size_like(number, size - 1) - number
        known = read_at(nearer, 0, row) * last + read_at(further, 0, row) * before
        new = (read_at(sides, 0, row) - known) / read_at(pivots, 0, row)
        return [write_at(x, new, 0, row), new, last]

    zeros = sides.slice(0, 0, 1).like(0)
    x = repeat(size, [sides.like(0), zeros, zeros], substitute)[0]
    return x.slice(0, 0, size).transpose([2, 0, 1]), pivots.slice(0, 0, size).take(1, 0).transpose([1, 0])
