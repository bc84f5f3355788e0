"""LU factorisation with partial pivoting."""

from __future__ import annotations

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.ops.linalg import matrices as m
from tensorkiln.frontend.ops.linalg.triangular import solve
from tensorkiln.frontend.ops.loops import read_at, repeat, write_at
from tensorkiln.frontend.ops.tensor import Tensor, concatenate, full, where
from tensorkiln.ir.index import Index, maximum

# Every step updates the whole matrix, so from this size on a smaller one pays for its further kernels.
_HALVED_STEPS = 320


def lu(a: Tensor, steps: Index) -> tuple[Tensor, Tensor]:
    """Both factors in one matrix, and the row (from 0) that each step swapped in: [batch, steps]."""
    batch, rows, columns = a.shape
    count, block = m.blocks(steps)
    pivots = full(a.builder, [batch, count * block], 0, DType.I32)
    if 0 in a.shape:
        return a, pivots

    def step(number: Tensor, a: Tensor, pivots: Tensor) -> list[Tensor]:
        start = number * m.size_like(number, block)
        panel, order, chosen = _factor_panel(m.transposed(read_at(a, 2, start, block)), start)
        pivots = write_at(pivots, chosen, 1, start)
        if block == a.shape[2]:
            return [panel, pivots]
        a, end = m.pick(a, 1, order), start + m.size_like(start, block)
        is_below, is_right = m.positions(a, 1) >= end, m.positions(a, 2) >= end
        strip = read_at(a, 1, start, block)
        upper = solve(read_at(panel, 1, start, block), strip, is_lower=True, is_unit=True)
        a = where(is_below & is_right, a - m.multiply(panel, upper), a)
        return [write_at(write_at(a, where(is_right, upper, strip), 1, start), panel, 2, start), pivots]

    # Rows and columns of zeros are never chosen as pivots, and change nothing.
    grown = m.grow(a, maximum(rows, count * block), maximum(columns, count * block))
    if not isinstance(steps, int) or steps < _HALVED_STEPS:
        factors, pivots = repeat(count, [grown, pivots], step)
        return m.corner(factors, rows, columns), pivots.slice(1, 0, steps)
    factors, pivots = repeat(count // 2, [grown, pivots], step)
    return _finish(m.corner(factors, rows, columns), pivots.slice(1, 0, count // 2 * block), steps)


def _finish(a: Tensor, pivots: Tensor, steps: Index) -> tuple[Tensor, Tensor]:
    """Takes the remaining steps on the corner that they concern."""
    done, (_, rows, columns) = pivots.shape[1], a.shape
    below = a.slice(1, done, rows)
    corner, later = lu(below.slice(2, done, columns), steps - done)
    below = concatenate([m.pick(below.slice(2, 0, done), 1, permutation(later, rows - done)), corner], 2)
    later = later + m.size_like(later, done)
    return concatenate([a.slice(1, 0, done), below], 1), concatenate([pivots, later], 1)


def _factor_panel(panel: Tensor, start: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Takes a few columns laid as rows. Returns them upright, with the rows' new order and the pivots."""
    batch, block, rows = panel.shape

    # The rows stay where they are until the end. `places` says where the swaps so far would have put each.
    def step(number: Tensor, panel: Tensor, places: Tensor, order: Tensor, pivots: Tensor) -> list[Tensor]:
        row, column = start + number, read_at(panel, 1, number)
        chosen = m.largest_at(m.taxicab(column).take(1, 0), places.take(1, 0), row)
        top = m.pick(panel, 2, m.pick(order, 2, chosen).take(1, 0))
        goal = chosen.reshape([batch, 1, 1])
        places = where(places.equal(goal), row, where(places.equal(row), goal, places))
        pivot, is_left = read_at(top, 1, number), places > row
        multipliers = where(is_left, column / where(pivot.equal(0), 1, pivot), column)
        panel = where(is_left & (m.positions(panel, 1) > number), panel - top * multipliers, panel)
        panel = write_at(panel, multipliers, 1, number)
        return [panel, places, m.exchange(order, 2, row, chosen), write_at(pivots, chosen, 1, number)]

    order = m.positions(panel, 2).broadcast([batch, 1, rows])
    pivots = full(panel.builder, [batch, block], 0, DType.I32)
    panel, _, order, pivots = repeat(block, [panel, order, order, pivots], step)
    return m.pick(m.transposed(panel), 1, order.take(1, 0)), order.take(1, 0), pivots


def permutation(pivots: Tensor, rows: Index) -> Tensor:
    """[batch, rows]: the order that the swaps leave the rows in."""
    batch, steps = pivots.shape
    order = full(pivots.builder, [batch, 1, rows], 0, DType.I32).iota(2)
    if 0 not in (batch, rows):
        (order,) = repeat(
            steps, [order], lambda row, order: [m.exchange(order, 2, row, read_at(pivots, 1, row))]
        )
    return order.take(1, 0)


def determinant_factors(factors: Tensor, pivots: Tensor) -> tuple[Tensor, Tensor]:
    """From what `lu` gives: the permutation's sign, and the diagonal. The determinant is their product."""
    is_odd = pivots.unequal(pivots.iota(1)).fold("xor", 0, [1])
    return where(is_odd, -1, is_odd.to(factors.dtype).like(1)), m.diagonal(factors, pivots.shape[1])
