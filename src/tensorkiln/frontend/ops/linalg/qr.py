"""QR factorisation by Householder reflections, stored as LAPACK stores them.

Reflection j is `I - tau[j] v v^H`, where v has zeros above row j, a one at it, and below it the
elements under the diagonal of column j. Q is their product, and R the upper triangle.
"""

from __future__ import annotations

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.ops.linalg import matrices as m
from tensorkiln.frontend.ops.linalg.triangular import solve
from tensorkiln.frontend.ops.loops import read_at, repeat, write_at
from tensorkiln.frontend.ops.tensor import Tensor, full, where
from tensorkiln.ir.index import Index, maximum


def qr(a: Tensor, steps: Index) -> tuple[Tensor, Tensor]:
    """The packed factors, and the taus of the `steps` reflections: [batch, steps]."""
    batch, rows, columns = a.shape
    count, block = m.blocks(steps)
    taus = full(a.builder, [batch, count * block], 0, a.dtype)
    if 0 in a.shape:
        return a, taus

    def step(number: Tensor, a: Tensor, taus: Tensor) -> list[Tensor]:
        start = number * m.size_like(number, block)
        panel, new = repeat(
            block,
            [m.transposed(read_at(a, 2, start, block)), read_at(taus, 1, start, block)],
            lambda column, panel, taus: _reflect(panel, taus, column, start + column),
        )
        panel = m.transposed(panel)
        if block != a.shape[2]:
            is_right = m.positions(a, 2) >= start + m.size_like(start, block)
            a = _apply_block(panel, new, start, a, is_adjoint=True, is_wanted=is_right)
        return [write_at(a, panel, 2, start), write_at(taus, new, 1, start)]

    # Where only zeros lie below the diagonal, the reflection is the identity.
    grown = m.grow(a, maximum(rows, count * block), maximum(columns, count * block))
    packed, taus = repeat(count, [grown, taus], step)
    return m.corner(packed, rows, columns), taus.slice(1, 0, steps)


def pivoted_qr(a: Tensor, steps: Index, is_pinned: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the packed factors, the columns' order and the taus.

    The pinned columns, [batch, columns], go first, and then always the longest that remains.
    """
    batch, _, columns = a.shape
    order = m.positions(a, 2).reshape([1, columns, 1]).broadcast([batch, columns, 1])
    taus, pins = full(a.builder, [batch, steps], 0, a.dtype), is_pinned.to(DType.F32)
    pinned = is_pinned.to(DType.I32).sum(1, keep=True)

    def pin(number: Tensor, order: Tensor) -> list[Tensor]:
        flags = m.pick(pins.reshape(order.shape), 1, order.take(2, 0)).take(2, 0)
        return [m.exchange(order, 1, number, m.largest_at(flags, flags.iota(1), number))]

    def step(number: Tensor, panel: Tensor, taus: Tensor, order: Tensor) -> list[Tensor]:
        rest = where((m.positions(panel, 1) >= number) & (m.positions(panel, 2) >= number), panel, 0)
        lengths = (rest / m.safe_scale(rest, 1, 2)).squared_magnitude().sum(2)
        chosen = where(number < pinned, number, m.largest_at(lengths, lengths.iota(1), number))
        panel, order = m.exchange(panel, 1, number, chosen), m.exchange(order, 1, number, chosen)
        return [*_reflect(panel, taus, number, number), order]

    (order,) = repeat(0 if batch == 0 else columns, [order], pin)
    if 0 in a.shape:
        return a, order.take(2, 0), taus
    panel, taus, order = repeat(steps, [m.pick(m.transposed(a), 1, order.take(2, 0)), taus, order], step)
    return m.transposed(panel), order.take(2, 0), taus


def householder(column: Tensor, row: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The v and tau that clear a column, laid as a row, below `row`; and that column as it is then stored."""
    at = m.positions(column, 2)
    # All at a scale of 1: subnormal numbers have too few digits to make a reflection orthogonal.
    scale = m.safe_scale(where(at >= row, column, 0), 2)
    scaled, head = column / scale, read_at(column, 2, row) / scale
    # An element counts even if its square vanishes: all of its row may be as small.
    squares = scaled.squared_magnitude().apply("max", m.epsilon(column) ** 4)
    tail = where((at > row) & scaled.unequal(0), squares, 0).sum(2, keep=True)
    length = (tail + head.squared_magnitude()).apply("sqrt")
    is_clear = tail.equal(0) & head.imag.equal(0)
    new_head = where(is_clear, head.real, -length.apply("copysign", head.real))
    below = scaled / where(is_clear, 1, head - new_head)
    vector = where(at > row, below, at.equal(row).to(head.real.dtype))
    stored = where(at > row, below, where(at.equal(row), new_head * scale, column))
    return vector, where(is_clear, 0, (new_head - head) / new_head), stored


def _reflect(panel: Tensor, taus: Tensor, number: Tensor, row: Tensor) -> list[Tensor]:
    """One step on columns laid as rows: clears column `number` below `row`, and updates those after it."""
    vector, tau, stored = householder(read_at(panel, 1, number), row)
    is_later = m.positions(panel, 1) > number
    weights = where(is_later, m.multiply(panel, m.adjoint(vector), start=row), 0) * tau.conjugate()
    is_changed = (m.positions(panel, 2) >= row) & is_later
    panel = write_at(where(is_changed, panel - weights * vector, panel), stored, 1, number)
    return [panel, write_at(taus, tau.take(2, 0), 1, number)]


def _apply_block(
    panel: Tensor, taus: Tensor, start: Tensor, c: Tensor, *, is_adjoint: bool, is_wanted: Tensor
) -> Tensor:
    """Multiplies the wanted columns of `c` by the product of a panel's reflections, or by its adjoint.

    The result is `c - V y`, where each row of y is `tau v^H` times c as the earlier reflections
    leave it. That is a triangular system.
    """
    rows, heads = m.positions(panel, 1), m.positions(panel, 2) + start
    vectors = where(rows > heads, panel, rows.equal(heads).to(panel.real.dtype))
    scaled = (taus.conjugate() if is_adjoint else taus).reshape([*taus.shape, 1]) * m.adjoint(vectors)
    sides = where(is_wanted, m.multiply(scaled, c, start=start), 0)
    y = solve(m.multiply(scaled, vectors, start=start), sides, is_lower=is_adjoint, is_unit=True)
    return where(is_wanted & (m.positions(c, 1) >= start), c - m.multiply(vectors, y), c)


def apply_q(
    packed: Tensor, taus: Tensor, c: Tensor, *, is_adjoint: bool = False, is_diagonal: bool = False
) -> Tensor:
    """`Q c`, or `Q^H c`. In `Q c` for a diagonal `c`, each block leaves the columns before it as they are."""
    steps = taus.shape[1]
    if 0 in (steps, *c.shape):
        return c
    count, block = m.blocks(steps)
    spare = count * block - steps
    packed, taus = packed.slice(2, 0, steps).pad(2, 0, spare), taus.pad(1, 0, spare)

    def step(number: Tensor, c: Tensor) -> list[Tensor]:
        start = (number if is_adjoint else m.size_like(number, count - 1) - number) * m.size_like(
            number, block
        )
        panel = read_at(packed, 2, start, block)
        is_wanted = m.positions(c, 2) >= (start if is_diagonal else 0)
        return [
            _apply_block(
                panel, read_at(taus, 1, start, block), start, c, is_adjoint=is_adjoint, is_wanted=is_wanted
            )
        ]

    return repeat(count, [c], step)[0]


def form_q(packed: Tensor, taus: Tensor) -> Tensor:
    """As many columns of Q as `packed` has."""
    return apply_q(packed, taus, m.identity(packed, *packed.shape[1:]), is_diagonal=True)
