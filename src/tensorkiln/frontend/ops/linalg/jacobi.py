"""Eigenvalues and singular values by Jacobi rotations of rows.

Each step rotates disjoint pairs of rows all at once, which suits wide machines, and the pairs
change as in a round-robin tournament. The method is accurate even for small values. A large matrix
starts from the vectors that bisection finds, which mostly leaves little or nothing to do.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.ops.linalg import matrices as m
from tensorkiln.frontend.ops.linalg.bisection import likely_eigenvectors
from tensorkiln.frontend.ops.linalg.qr import apply_q, form_q, qr
from tensorkiln.frontend.ops.loops import loop, repeat
from tensorkiln.frontend.ops.tensor import Tensor, concatenate, full, hypot, where
from tensorkiln.ir.index import ceil_divide, is_at_most

_MOST_SWEEPS = 60  # Convergence is quadratic, and takes about ten.
_LARGE = 48
_TOLERATED_EPSILONS = 16  # Of the greatest eigenvalue, in an element of `V a V^H` that should be zero.

# Of two rows: the Hermitian matrix [[a, g], [conj g, b]] to make diagonal, and the noise level of g.
_Measure: TypeAlias = Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor, Tensor]]


def _inner(x: Tensor, y: Tensor) -> Tensor:
    return (x * y.conjugate()).sum(2, keep=True)


def _rotate_until_settled(rows: Tensor, measure: _Measure, is_needed: Tensor | None = None) -> Tensor:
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
        full(builder, (), 1, DType.BOOL) if is_needed is None else is_needed,
    ]
    return loop(first, lambda number, _, has_turned: has_turned & (number < _MOST_SWEEPS), sweep)[1].slice(
        1, 0, size
    )


def _restore_orthogonality(rows: Tensor) -> Tensor:
    """One Newton step removes the drift that rounding leaves after many rotations."""
    return rows - 0.5 * m.multiply(_drift(rows), rows)


def _drift(rows: Tensor) -> Tensor:
    return m.multiply(rows, m.adjoint(rows)) - m.identity(rows, *rows.shape[1:])


def _first_rotation(a: Tensor) -> Tensor:
    """Orthonormal rows that make a Hermitian matrix nearly diagonal, or failing that the identity."""
    rows = m.adjoint(likely_eigenvectors(a / m.safe_scale(a, 1, 2)))
    # So near, that a Newton step leaves only rounding.
    limit = m.epsilon(a) ** 0.5 / m.size_like(a.real, a.shape[1]).apply("sqrt")
    is_sound = (m.taxicab(_drift(rows)) < limit).fold("and", 1, [1, 2], keep=True)
    return where(is_sound, _restore_orthogonality(rows), m.identity(a, *a.shape[1:]))


def eigh(a: Tensor, *, is_lower: bool) -> tuple[Tensor, Tensor]:
    """The eigenvectors as columns, and the eigenvalues in ascending order. Only one triangle is read."""
    if 0 in a.shape:
        return a, full(a.builder, a.shape[:2], 0, a.value.dtype)
    size, epsilon = a.shape[1], m.epsilon(a)
    a = m.hermitian(a, is_lower=is_lower)
    scale = m.working_scale(a)
    a = a / scale

    def measure(top: Tensor, bottom: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        # Each row is a row v of the rotation so far, beside `v a`; that gives any element of `V a V^H`.
        (v, va), (w, wa) = ((x.slice(2, 0, size), x.slice(2, size, 2 * size)) for x in (top, bottom))
        first, second = _inner(va, v).real, _inner(wa, w).real
        terms = va * w.conjugate() + v * wa.conjugate()
        # The terms bound their sum's error. In a graded matrix they are far below the larger value.
        bound, least = m.taxicab(terms).sum(2, keep=True), abs(first).apply("min", abs(second))
        level = (abs(first) + abs(second)).apply("max", bound).apply("min", 4 * bound + least)
        return first, second, terms.sum(2, keep=True) * 0.5, epsilon * level + m.negligible(a)

    if is_at_most(_LARGE, size):
        first = _first_rotation(a)
        image = m.multiply(first, a)
        turned = m.multiply(image, m.adjoint(first))
        is_off = m.taxicab(turned) > _TOLERATED_EPSILONS * epsilon * m.safe_scale(turned, 1, 2)
        is_needed = (is_off & m.positions(a, 1).unequal(m.positions(a, 2))).fold("or", 0, [0, 1, 2])
        settled = _rotate_until_settled(concatenate([first, image], 2), measure, is_needed)
    else:
        settled = _rotate_until_settled(concatenate([m.identity(a, size, size), a], 2), measure)
    vectors = _restore_orthogonality(settled.slice(2, 0, size))
    values, order = m.sort_order((_inner(m.multiply(vectors, a), vectors).real * scale).take(2, 0), "lt")
    return m.adjoint(m.pick(vectors, 1, order)), values


def svd(a: Tensor, *, is_tall: bool, is_full: bool, wants_vectors: bool) -> tuple[Tensor, Tensor, Tensor]:
    """`(s, u, vh)` with s descending. The vectors are zeros unless they are wanted."""
    if not is_tall:
        values, u, vh = svd(m.adjoint(a), is_tall=True, is_full=is_full, wants_vectors=wants_vectors)
        return values, m.adjoint(vh), m.adjoint(u)
    (batch, rows, size), epsilon = a.shape, m.epsilon(a)
    u, vh = m.identity(a, rows, rows if is_full else size), m.identity(a, size, size)
    if 0 in a.shape:
        return full(a.builder, [batch, size], 0, a.value.dtype), u, vh
    scale = m.working_scale(a)
    packed, taus = qr(a / scale, size)
    r = where(m.positions(vh, 1) <= m.positions(vh, 2), packed.slice(1, 0, size), 0)
    # A row that has shrunk far below where any began is made of rounding errors, and would shrink for ever.
    squares = r.squared_magnitude().sum(2, keep=True)
    shortest = where(r.unequal(0).fold("or", 0, [2], keep=True), squares, math.inf).fold(
        "min", math.inf, [1], keep=True
    )
    floor = shortest * epsilon**3 + m.negligible(a)

    def measure(top: Tensor, bottom: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        x, y = top.slice(2, 0, size), bottom.slice(2, 0, size)
        first, second = (z.squared_magnitude().sum(2, keep=True) for z in (x, y))
        noise = 2 * epsilon * (first + floor).apply("sqrt") * (second + floor).apply("sqrt")
        return first, second, _inner(x, y), noise

    # The rotations turn R into `S V^H`. Beside it they turn the identity into the adjoint of U.
    first = vh
    if is_at_most(_LARGE, size):
        first = _first_rotation(m.multiply(r, m.adjoint(r)))
        r = m.multiply(first, r)
    settled = _rotate_until_settled(concatenate([r, first], 2) if wants_vectors else r, measure)
    units = m.power_of_two(m.safe_scale(settled.slice(2, 0, size), 2))
    lengths = (settled.slice(2, 0, size) / units).squared_magnitude().sum(2)
    if wants_vectors:  # Rounding has stretched both halves of each row alike.
        lengths = lengths / settled.slice(2, size, 2 * size).squared_magnitude().sum(2)
    values, order = m.sort_order(lengths.apply("sqrt") * units.take(2, 0) * scale.take(2, 0), "gt")
    if not wants_vectors:
        return values, u.like(0), vh.like(0)
    settled = m.pick(settled, 1, order)
    small_u = m.adjoint(_restore_orthogonality(settled.slice(2, size, 2 * size)))
    is_inside = m.positions(u, 2) < m.size_like(order, size)
    u = apply_q(packed, taus, where(is_inside, m.grow(small_u, *u.shape[1:]), u))
    # Dividing the rows by their lengths would fail where those are zero. QR completes the basis instead.
    packed, taus = qr(m.adjoint(settled.slice(2, 0, size)), size)
    v, is_flipped = form_q(packed, taus), m.diagonal(packed, size).real.reshape([batch, 1, size]) < 0
    return values, u, m.adjoint(where(is_flipped, -v, v))
