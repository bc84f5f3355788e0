"""Triangular systems, and the Cholesky factorisation."""

from __future__ import annotations

import math

from tensorkiln.frontend.ops.linalg import matrices as m
from tensorkiln.frontend.ops.loops import read_at, repeat, write_at
from tensorkiln.frontend.ops.tensor import Tensor, where
from tensorkiln.ir.index import Index


def solve(a: Tensor, b: Tensor, *, is_lower: bool, is_unit: bool) -> Tensor:
    """The x with `a x = b`. The other triangle of `a` is ignored, and so is its diagonal if `is_unit`."""
    if 0 in b.shape:
        return b
    if not is_lower:
        return solve(a.reverse(1, 2), b.reverse(1), is_lower=True, is_unit=is_unit).reverse(1)
    size, (count, block) = a.shape[1], m.blocks(a.shape[1])
    lower = m.grow_with_identity(a, count * block)
    return _substitute(lower, b.pad(1, 0, count * block - size), count, block, is_unit).slice(1, 0, size)


def _substitute(lower: Tensor, b: Tensor, count: Index, block: Index, is_unit: bool) -> Tensor:
    """Forward substitution by blocks of rows. Those of x replace those of b."""
    if count == 1 and block != 1:
        return _substitute(lower, b, block, 1, is_unit)

    def step(number: Tensor, x: Tensor) -> list[Tensor]:
        start = number * m.size_like(number, block)
        rows = read_at(lower, 1, start, block)
        rest = read_at(x, 1, start, block) - m.multiply(rows, x, stop=start)
        square = read_at(rows, 2, start, block)
        if block != 1:
            return [write_at(x, _substitute(square, rest, block, 1, is_unit), 1, start)]
        return [write_at(x, rest if is_unit else rest / square, 1, start)]

    return repeat(count, [b], step)[0]


def cholesky(a: Tensor, *, is_lower: bool) -> Tensor:
    """The factor, with zeros in the other triangle, and NaN from where `a` stops being positive definite."""
    if 0 in a.shape:
        return a
    if is_lower:
        return m.adjoint(cholesky(m.adjoint(a), is_lower=False))
    size, (count, block) = a.shape[1], m.nested_blocks(a.shape[1])
    upper = m.grow_with_identity(a, count * block)
    return m.corner(_factor_rows(upper, m.size_like(m.positions(a, 1), 0), count, block), size, size)


def _factor_rows(rows: Tensor, offset: Tensor, count: Index, block: Index) -> Tensor:
    """Rows of the upper factor from `offset` on, given those rows less what all earlier ones contribute."""
    if count == 1 and block != 1:
        return _factor_rows(rows, offset, block, 1)

    def step(number: Tensor, factor: Tensor) -> list[Tensor]:
        start = number * m.size_like(number, block)
        column, at = offset + start, m.positions(factor, 2)
        earlier = m.multiply(m.adjoint(read_at(factor, 2, column, block)), factor, stop=start)
        rest = where(at >= column, read_at(factor, 1, start, block) - earlier, 0)
        if block != 1:
            return [write_at(factor, _factor_rows(rest, column, *m.inner_blocks(block)), 1, start)]
        pivot = read_at(rest, 2, column).real
        root = where(pivot > 0, pivot, math.nan).apply("sqrt")
        return [write_at(factor, where(at > column, rest / root, where(at.equal(column), root, 0)), 1, start)]

    return repeat(count, [rows], step)[0]
