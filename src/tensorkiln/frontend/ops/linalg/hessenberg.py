"""The Hessenberg form, and the implicitly shifted QR steps that take it towards a triangle."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.ops.linalg import matrices as m
from tensorkiln.frontend.ops.linalg.qr import form_q, householder
from tensorkiln.frontend.ops.loops import loop, read_at, repeat, write_at
from tensorkiln.frontend.ops.tensor import Tensor, full, where
from tensorkiln.ir.index import maximum

_STEPS_PER_VALUE = 30  # Two or three are usual.
_SPARE_VALUES = 10  # A defective value takes many steps, however small the matrix.
_STEPS_BETWEEN_KICKS = 11

# Of the 2x2 block [[a, b], [c, d]], in this order.
Block: TypeAlias = tuple[Tensor, Tensor, Tensor, Tensor]
# From the matrix, a unit column at the first unfinished row, and the block whose eigenvalues are to be the
# shifts: the column that the step's first reflection must clear.
Bulge: TypeAlias = Callable[[Tensor, Tensor, Block], Tensor]


def hessenberg(a: Tensor) -> tuple[Tensor, Tensor]:
    """`Q^H a Q` with zeros below the first subdiagonal, where Q's reflections are stored, and their taus."""
    steps = maximum(a.shape[1] - 1, 0)

    def step(number: Tensor, a: Tensor, taus: Tensor) -> list[Tensor]:
        column, row = m.transposed(read_at(a, 2, number)), number + 1
        vector, tau, stored = householder(column, row)
        turned = a - m.multiply(a, m.transposed(vector)) * (tau * vector.conjugate())
        turned = turned - m.transposed(vector) * (tau.conjugate() * m.multiply(vector.conjugate(), turned))
        a = write_at(where(m.positions(a, 2) > number, turned, a), m.transposed(stored), 2, number)
        return [a, write_at(taus, tau.take(2, 0), 1, number)]

    # One spare tau gives the loop something to write to if a symbolic size turns out to be 1.
    packed, taus = repeat(0 if 0 in a.shape else steps, [a, full(a.builder, a.shape[:2], 0, a.dtype)], step)
    return packed, taus.slice(1, 0, steps)


def converge(a: Tensor, bulge: Bulge, width: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`(t, z, scale, has_failed)` with `a = scale z t z^H`, and t's blocks smaller than the bulge's `width`.

    `a` is finite and of double precision. The scale is a power of two.
    """
    batch, size, _ = a.shape
    scale = m.working_scale(a)
    packed, taus = hessenberg(a / scale)
    z = form_q(packed.slice(1, 1, size).slice(2, 0, size - 1), taus).pad(1, 1, 0).pad(2, 1, 0)
    z = where((m.positions(a, 1) + m.positions(a, 2)).equal(0), 1, z)
    zero, noise = full(a.builder, (), 0, DType.I32), m.safe_scale(a, 1, 2) / scale * m.epsilon(a)
    patience = m.size_like(zero, _STEPS_PER_VALUE * (size + _SPARE_VALUES))

    def goes_on(number: Tensor, h: Tensor, z: Tensor) -> Tensor:
        return (_unfinished(h, width)[1] > 0).fold("or", 0, [0, 1, 2]) & (number < 2 * patience)

    def step(number: Tensor, h: Tensor, z: Tensor) -> list[Tensor]:
        rows, (first, last) = m.positions(h, 1), _unfinished(h, width)
        unit = rows.equal(first).to(DType.F64)
        h, z = _chase(h, z, bulge(h, unit, _shifts(h, last, number)), first, last, width)
        # Where a bulge underflows on its way, small values cannot be had, but the others still can.
        return [number + 1, _deflate(h, where(number < patience, m.negligible(h), noise)), z]

    _, t, z = loop([zero, _deflate(packed, noise.like(m.negligible(a))), z], goes_on, step)
    return t, z, scale, (_unfinished(t, width)[1] > 0).reshape([batch])


def moved_down(x: Tensor) -> Tensor:
    return x.pad(1, 1, 0).slice(1, 0, x.shape[1])


def moved_up(x: Tensor) -> Tensor:
    return x.pad(1, 0, 1).slice(1, 1, x.shape[1] + 1)


def diagonal_blocks(t: Tensor) -> Block:
    """As columns, the 2x2 block that starts in each row."""
    batch, size, _ = t.shape
    grown = m.grow(t, size + 1, size + 1)
    a, b, c, d = (
        m.diagonal(grown.slice(1, i, i + size).slice(2, j, j + size), size).reshape([batch, size, 1])
        for i in (0, 1)
        for j in (0, 1)
    )
    return a, b, c, d


def _deflate(h: Tensor, floor: Tensor) -> Tensor:
    """Clears what lies below the subdiagonal, and the elements on it that no longer matter.

    Such an element is small beside its neighbours, and (as Ahues and Tisseur ask) moves the eigenvalue
    below it by less than a rounding, which keeps the small values of a graded matrix.
    """
    block, epsilon = diagonal_blocks(h), m.epsilon(h)
    (a, b, c, d), gap = map(m.taxicab, block), m.taxicab(block[0] - block[3])
    neighbours = where((a + d).equal(0), moved_down(c) + moved_up(c), a + d)
    scale = b + c + d + gap
    is_harmless = _product_over(b, c, scale) <= (epsilon * _product_over(d, gap, scale)).apply("max", floor)
    is_cleared = (c <= floor) | ((c <= epsilon * neighbours) & is_harmless)
    depth = m.positions(h, 1) - m.positions(h, 2)
    return where((depth <= 0) | (depth.equal(1) & ~m.transposed(is_cleared)), h, 0)


def _product_over(x: Tensor, y: Tensor, scale: Tensor) -> Tensor:
    return x.apply("max", y) / scale * x.apply("min", y)


def _unfinished(h: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """[batch, 1, 1]: the first and last rows of the lowest block of at least `width` rows, or zeros."""
    rows, is_joined = m.positions(h, 1), moved_down(diagonal_blocks(h)[2]).unequal(0)
    ends_block = is_joined if width == 2 else is_joined & moved_down(is_joined)
    last = where(ends_block, rows, 0).fold("max", 0, [1], keep=True)
    return where(~is_joined & (rows < last), rows, 0).fold("max", 0, [1], keep=True), last


def _shifts(h: Tensor, last: Tensor, number: Tensor) -> Block:
    """The last unfinished 2x2 block. Now and then another of its magnitude breaks any cycle."""
    block, is_last = diagonal_blocks(h), m.positions(h, 1).equal(last - 1)
    a, b, c, d, higher = (where(is_last, x, 0).sum(1, keep=True) for x in (*block, moved_down(block[2])))
    is_kicked, kick = (
        (number + 1).apply("rem", _STEPS_BETWEEN_KICKS).equal(0),
        m.taxicab(c) + m.taxicab(higher),
    )
    a, d = (where(is_kicked, d + 0.75 * kick, x) for x in (a, d))
    return a, where(is_kicked, -0.5 * kick, b), where(is_kicked, kick, c), d


def _chase(h: Tensor, z: Tensor, bulge: Tensor, first: Tensor, last: Tensor, width: int) -> list[Tensor]:
    """Makes the bulge at row `first`, and reflects it down until it leaves at `last`."""
    size, spare = h.shape[1], width - 1

    def reflect(row: Tensor, h: Tensor, z: Tensor) -> list[Tensor]:
        made = read_at(bulge.pad(1, 0, spare), 1, row, width)
        x = m.transposed(where(row.equal(first), made, read_at(read_at(h, 1, row, width), 2, row - 1)))
        x = where((row >= first) & (row < last) & (row + m.positions(x, 2) <= last), x, 0)
        vector, tau, _ = householder(x, row.like(0))

        def turn(a: Tensor, axis: int, u: Tensor, tau: Tensor) -> Tensor:
            strip = read_at(a, axis, row, width)
            return write_at(a, strip - tau * u * (u.conjugate() * strip).sum(axis, keep=True), axis, row)

        h = turn(h, 1, m.transposed(vector), tau.conjugate())
        return [row + 1, *(turn(a, 2, vector.conjugate(), tau) for a in (h, z))]

    # Spare rows and columns let the last reflections, which are of fewer rows, be like the others.
    stop = last.fold("max", 0, [0, 1, 2])
    start = where(last > 0, first, stop).fold("min", DType.I32.limits[1], [0, 1, 2])
    state = [start, m.grow(h, size + spare, size + spare), m.grow(z, size, size + spare)]
    return [m.corner(x, size, size) for x in loop(state, lambda row, *_: row < stop, reflect)[1:]]
