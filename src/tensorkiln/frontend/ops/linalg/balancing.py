"""Exact similarities that make a matrix's eigenvalues less sensitive to rounding."""

from __future__ import annotations

import math

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.ops.linalg import matrices as m
from tensorkiln.frontend.ops.loops import loop, read_at, repeat, write_at
from tensorkiln.frontend.ops.tensor import Tensor, full, where

_LIMIT = 2.0**1000  # Scaling takes no factor and no element past this.
_WORTHWHILE = 1.53  # From this wanted factor on, a factor of two takes a twentieth off the lengths' sum.


def permute_to_blocks(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Renumbers rows and columns alike, to a block upper triangle with the smallest possible blocks.

    Returns that matrix, the place that each row went to, and a column that names each new row's block.
    A matrix that already has the form stays as it is.
    """
    rows, base = m.positions(a, 1), m.size_like(m.positions(a, 1).to(DType.I64), a.shape[1] + 1)

    def extend(reaches: Tensor, _: Tensor) -> list[Tensor]:
        further = (m.multiply(reaches, reaches) > 0).to(DType.F32)
        return [further, (further > reaches).fold("or", 0, [0, 1, 2])]

    # Row i must not come after row j if a chain of nonzero elements leads from i to j.
    linked = (a.unequal(0) | rows.equal(m.positions(a, 2))).to(DType.F32)
    reaches = (
        loop([linked, full(a.builder, (), 1, DType.BOOL)], lambda _, has_grown: has_grown, extend)[0] > 0
    )
    last_source, last_member = (
        where(flags, rows, 0).fold("max", 0, [1]).to(DType.I64)
        for flags in (reaches, reaches & m.transposed(reaches))
    )
    # Neither the last source nor their number falls along a chain, and the number stays only in a block.
    blocks, order = m.sort_order(
        (last_source * base + reaches.to(DType.I64).sum(1)) * base + last_member, "lt"
    )
    return (
        m.pick(m.pick(a, 1, order), 2, order),
        m.sort_order(order, "lt")[1],
        blocks.reshape([*blocks.shape, 1]),
    )


def balance(a: Tensor, blocks: Tensor) -> tuple[Tensor, Tensor]:
    """`D^-1 a D`, in which each row is about as long within its block as its column; and D, as a column.

    `a` is finite and of double precision, and D holds powers of two. The lengths include the diagonal, or a
    nearly triangular matrix would be scaled so far that its vectors suffer.
    """

    def step(number: Tensor, a: Tensor, factors: Tensor, has_changed: Tensor) -> list[Tensor]:
        row, column, old = read_at(a, 1, number), read_at(a, 2, number), read_at(factors, 1, number)
        is_inside = blocks.equal(read_at(blocks, 1, number))
        wanted = _root_of_length(where(is_inside, m.transposed(row), 0)) / _root_of_length(
            where(is_inside, column, 0)
        )
        most = _LIMIT / m.safe_scale(column, 1).apply("max", old)
        least = m.safe_scale(row, 2).apply("max", 1 / old) / _LIMIT
        wanted = wanted.apply("min", most.apply("max", 1)).apply("max", least.apply("min", 1))
        changes = (wanted > _WORTHWHILE) | (wanted < 1 / _WORTHWHILE)  # Not for a lone zero's NaN.
        factor = where(changes, m.power_of_two(wanted * math.sqrt(2)), 1)
        a = write_at(a, where(m.positions(a, 2).equal(number), row, row / factor), 1, number)
        a = write_at(a, where(m.positions(a, 1).equal(number), column, column * factor), 2, number)
        return [a, write_at(factors, old * factor, 1, number), has_changed | changes.fold("or", 0, [0, 1, 2])]

    # Each change shrinks the blocks' norm, so this ends.
    a, factors, _ = loop(
        [a, full(a.builder, blocks.shape, 1, DType.F64), full(a.builder, (), 1, DType.BOOL)],
        lambda a, factors, has_changed: has_changed,
        lambda a, factors, has_changed: repeat(a.shape[1], [a, factors, has_changed.like(0)], step),
    )
    return a, factors


def _root_of_length(column: Tensor) -> Tensor:
    """The length itself may overflow."""
    scale = m.safe_scale(column, 1)
    squares = (column / scale).squared_magnitude().sum(1, keep=True)
    return scale.apply("sqrt") * squares.apply("sqrt").apply("sqrt")
