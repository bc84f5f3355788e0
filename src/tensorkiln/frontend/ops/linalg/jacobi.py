"""Eigenvalues and singular values by Jacobi rotations of rows.

Each step rotates disjoint pairs of rows all at once, which suits wide machines, and the pairs
change as in a round-robin tournament. The method is accurate even for small values.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.ops.linalg import matrices as m
from tensorkiln.frontend.ops.linalg.qr import form_q, qr
from tensorkiln.frontend.ops.loops import loop, repeat
from tensorkiln.frontend.ops.tensor import Tensor, concatenate, full, hypot, where
from tensorkiln.ir.index import ceil_divide

_MOST_SWEEPS = 60  # Convergence is quadratic, and takes about ten.

# Of two rows: the Hermitian matrix [[a, g], [conj g, b]] to make diagonal, and the noise level of g.
_Measure: TypeAlias = Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor, Tensor]]


def _inner(x: Tensor, y: Tensor) -> Tensor:
    return (x * y.conjugate()).sum(2, keep=True)


def _rotate_until_settled(rows: Tensor, measure: _Measure) -> Tensor:
    builder, size = rows.builder, rows.shape[1]
    half = ceil_divide(size, 2)  # Row i meets row half + i. An added row of zeros never turns.
    at = Tensor(builder, builder.iota([2 * half], 0, DType.I32))
    middle = m.size_like(at, half)
    # Row 0 stays, and the others move one seat round; after a sweep all are back where they began.
    bottom_source = where(at.equal(2 * middle - 1), middle - 1, at + 1)
    source = where(at.equal(0), 0, where(at.equal(1), middle, where(at < middle, at - 1, bottom_source)))
    is_top = source < middle
    partner, pair = where(is_top, source + middle, source - middle), where(is_top, source, source - middle)

    def step(_: Tensor, rows: Tensor, has_turned: Tensor) -> list[Tensor]:
        a, b, g, noise = measure(rows.slice(1, 0, half), rows.slice(1, half, 2 * half))
        turns = abs(g) > noise
        gap = (b - a) * 0.5
        tangent = where(turns, g / (gap + hypot(gap, abs(g)).apply("copysign", gap)), 0)
        cosine = (1 + tangent.squared_magnitude()).apply("rsqrt")
        sine = m.pick(tangent * cosine, 1, pair)
        sine = where(is_top.reshape([1, 2 * half, 1]), -sine, sine.conjugate())
        turned = m.pick(cosine, 1, pair) * m.pick(rows, 1, source) + sine * m.pick(rows, 1, partner)
        return [turned, has_turned | turns.fold("or", 0, [0, 1, 2])]

    def sweep(number: Tensor, rows: Tensor, has_turned: Tensor) -> list[Tensor]:
        return [number + 1, *repeat(2 * half - 1, [rows, has_turned.like(0)], step)]

    first = [
        full(builder, (), 0, DType.I32),
        rows.pad(1, 0, 2 * half - size),
        full(builder, (), 1, DType.BOOL),
    ]
    return loop(first, lambda number, _, has_turned: has_turned & (number < _MOST_SWEEPS), sweep)[1].slice(
        1, 0, size
    )


def _restore_orthogonality(rows: Tensor) -> Tensor:
    """One Newton step removes the drift that rounding leaves after many rotations."""
    drift = m.multiply(rows, m.adjoint(rows)) - m.identity(rows, *rows.shape[1:])
    return rows - 0.5 * m.multiply(drift, rows)


def eigh(a: Tensor) -> list[Tensor]:
    """Ascending values, and vectors as columns. `a` is whole, and of the working size."""
    size, epsilon = a.shape[1], m.epsilon(a)

    def measure(top: Tensor, bottom: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        # Each row is a row v of the rotation so far, beside `v a`; that gives any element of `V a V^H`.
        (v, va), (w, wa) = ((x.slice(2, 0, size), x.slice(2, size, 2 * size)) for x in (top, bottom))
        first, second = _inner(va, v).real, _inner(wa, w).real
        terms = va * w.conjugate() + v * wa.conjugate()
        # The terms bound their sum's error. In a graded matrix they are far below the larger value.
        bound, least = m.taxicab(terms).sum(2, keep=True), abs(first).apply("min", abs(second))
        level = (abs(first) + abs(second)).apply("max", bound).apply("min", 4 * bound + least)
        return first, second, terms.sum(2, keep=True) * 0.5, epsilon * level + m.negligible(a)

    settled = _rotate_until_settled(concatenate([m.identity(a, size, size), a], 2), measure)
    vectors = _restore_orthogonality(settled.slice(2, 0, size))
    values, order = m.sort_order(_inner(m.multiply(vectors, a), vectors).real.take(2, 0), "lt")
    return [values, m.adjoint(m.pick(vectors, 1, order))]


def svd(r: Tensor, wants_vectors: bool) -> list[Tensor]:
    """Descending values, and then u and v if they are wanted. `r` is square, and of the working size."""
    (batch, _, size), epsilon = r.shape, m.epsilon(r)
    # A row that has shrunk far below where any began is made of rounding errors, and would shrink for ever.
    squares = r.squared_magnitude().sum(2, keep=True)
    shortest = where(r.unequal(0).fold("or", 0, [2], keep=True), squares, math.inf).fold(
        "min", math.inf, [1], keep=True
    )
    floor = shortest * epsilon**3 + m.negligible(r)

    def measure(top: Tensor, bottom: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        x, y = top.slice(2, 0, size), bottom.slice(2, 0, size)
        first, second = (z.squared_magnitude().sum(2, keep=True) for z in (x, y))
        noise = 2 * epsilon * (first + floor).apply("sqrt") * (second + floor).apply("sqrt")
        return first, second, _inner(x, y), noise

    # The rotations turn R into `S V^H`. Beside it they turn the identity into the adjoint of U.
    first = concatenate([r, m.identity(r, size, size)], 2) if wants_vectors else r
    settled = _rotate_until_settled(first, measure)
    units = m.power_of_two(m.safe_scale(settled.slice(2, 0, size), 2))
    lengths = (settled.slice(2, 0, size) / units).squared_magnitude().sum(2)
    if wants_vectors:  # Rounding has stretched both halves of each row alike.
        lengths = lengths / settled.slice(2, size, 2 * size).squared_magnitude().sum(2)
    values, order = m.sort_order(lengths.apply("sqrt") * units.take(2, 0), "gt")
    if not wants_vectors:
        return [values]
    settled = m.pick(settled, 1, order)
    u = m.adjoint(_restore_orthogonality(settled.slice(2, size, 2 * size)))
    # Dividing the rows by their lengths would fail where those are zero. QR completes the basis instead.
    packed, taus = qr(m.adjoint(settled.slice(2, 0, size)), size)
    v, is_flipped = form_q(packed, taus), m.diagonal(packed, size).real.reshape([batch, 1, size]) < 0
    return [values, u, where(is_flipped, -v, v)]
