"""`eigh` and `svd`. Reflections take a large matrix to a band, which `merging` solves."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.ops.linalg import jacobi, merging
from tensorkiln.frontend.ops.linalg import matrices as m
from tensorkiln.frontend.ops.linalg.qr import apply_q, householder, qr
from tensorkiln.frontend.ops.loops import branch, read_at, repeat, write_at
from tensorkiln.frontend.ops.tensor import Tensor, concatenate, full, size_as, where
from tensorkiln.ir.index import is_at_most

# Jacobi rotations compile sooner, and are about as fast below the first size. They also keep the small values
# of a graded matrix, which is worth their time below the second.
_SMALL = 24
_LARGE = 48
_GRADED = 64  # The ratio between the sums of squares of two rows, or of two columns.

_Method = Callable[[Tensor], list[Tensor]]


def eigh(a: Tensor, *, is_lower: bool) -> tuple[Tensor, Tensor]:
    """The eigenvectors as columns, and the eigenvalues in ascending order. Only one triangle is read."""
    if 0 in a.shape:
        return a, full(a.builder, a.shape[:2], 0, a.value.dtype)
    a = m.hermitian(a, is_lower=is_lower)
    scale = m.working_scale(a)
    values, vectors = _by_size(a / scale, jacobi.eigh, _large_eigh)
    return vectors, values * scale.take(2, 0)


def svd(a: Tensor, *, is_tall: bool, is_full: bool, wants_vectors: bool) -> tuple[Tensor, Tensor, Tensor]:
    """`(s, u, vh)` with s descending. The vectors are zeros unless they are wanted."""
    if not is_tall:
        values, u, vh = svd(m.adjoint(a), is_tall=True, is_full=is_full, wants_vectors=wants_vectors)
        return values, m.adjoint(vh), m.adjoint(u)
    batch, rows, size = a.shape
    u, vh = m.identity(a, rows, rows if is_full else size), m.identity(a, size, size)
    if 0 in a.shape:
        return full(a.builder, [batch, size], 0, a.value.dtype), u, vh
    scale = m.working_scale(a)

    def reflected(a: Tensor) -> list[Tensor]:
        return _large_svd(a)[: 3 if wants_vectors else 1]

    def after_qr(method: _Method, a: Tensor) -> list[Tensor]:
        packed, taus = qr(a, size)
        results = method(where(m.positions(vh, 1) <= m.positions(vh, 2), packed.slice(1, 0, size), 0))
        if wants_vectors:
            is_inside = m.positions(u, 2) < size_as(u, size, DType.I32)
            results[1] = apply_q(packed, taus, where(is_inside, m.grow(results[1], *u.shape[1:]), u))
        return results

    rotated = partial(after_qr, partial(jacobi.svd, wants_vectors=wants_vectors))
    values, *vectors = _by_size(
        a / scale, rotated, reflected if rows == size else partial(after_qr, reflected)
    )
    u, v = vectors or (u.like(0), vh.like(0))
    return values * scale.take(2, 0), u, m.adjoint(v)


def _by_size(a: Tensor, rotated: _Method, reflected: _Method) -> list[Tensor]:
    size = a.shape[2]
    if is_at_most(_LARGE, size):
        return reflected(a)
    if is_at_most(size, _SMALL - 1):
        return rotated(a)
    count = size_as(a, size, DType.I64)
    is_rotated = count < _SMALL
    for axis in (1, 2):
        sums = a.squared_magnitude().sum(axis)
        is_graded = sums * _GRADED < sums.fold("max", 0, [1], keep=True)
        is_rotated |= is_graded.fold("or", 0, [0, 1]) & (count < _LARGE)
    return branch(is_rotated, lambda: rotated(a), lambda: reflected(a))


def _large_eigh(a: Tensor) -> list[Tensor]:
    def step(number: Tensor, a: Tensor, done: Tensor, taus: Tensor) -> list[Tensor]:
        vector, tau, stored = householder(read_at(a, 1, number).conjugate(), number + 1)
        is_below, is_right = m.positions(a, 1) > number, m.positions(a, 2) > number
        image = m.transposed(where(is_below, m.multiply(a, m.transposed(vector), start=number), 0)) * tau
        other = image - (image.conjugate() * vector).sum(2, keep=True) * tau * 0.5 * vector
        change = m.transposed(vector) * other.conjugate() + m.transposed(other) * vector.conjugate()
        return [where(is_below & is_right, a - change, a), *_noted(done, taus, stored, tau, number)]

    size = a.shape[1]
    a, done, taus = repeat(size - 1, [a, a.like(0), a.like(0).take(2, 0)], step)
    values, vectors = merging.tridiagonal_eigh(m.diagonal(a, size).real, _beside_diagonal(done))
    return [values, _reflect_all_but_first(done, taus, vectors.to(a.dtype))]


def _large_svd(a: Tensor) -> list[Tensor]:
    """`(s, u, v)` of a square matrix."""

    def step(number: Tensor, a: Tensor, *notes: Tensor) -> list[Tensor]:
        is_below, is_right = m.positions(a, 1) > number, m.positions(a, 2) > number
        left, left_tau, column = householder(m.transposed(read_at(a, 2, number)), number)
        weights = m.multiply(left.conjugate(), a, start=number) * left_tau.conjugate()
        weights = where(m.positions(a, 2) >= number, weights, 0)
        right, right_tau, row = householder((read_at(a, 1, number) - weights).conjugate(), number + 1)
        # Both reflections change the matrix in one pass, so the second allows for the first.
        image = m.multiply(a, m.transposed(right), start=number)
        image = m.transposed(where(m.positions(a, 1) >= number, image, 0)) * right_tau
        image = image - (left.conjugate() * image).sum(2, keep=True) * left_tau.conjugate() * left
        change = m.transposed(left) * weights + m.transposed(image) * right.conjugate()
        return [
            where(is_below & is_right, a - change, a),
            *_noted(notes[0], notes[1], column, left_tau, number),
            *_noted(notes[2], notes[3], row, right_tau, number),
        ]

    size = a.shape[1]
    _, columns, left_taus, rows, right_taus = repeat(size, [a, *[a.like(0), a.like(0).take(2, 0)] * 2], step)
    values, u, v = merging.bidiagonal_svd(m.diagonal(columns, size).real, _beside_diagonal(rows))
    u = apply_q(m.transposed(columns), left_taus, u.to(a.dtype))
    return [values, u, _reflect_all_but_first(rows, right_taus, v.to(a.dtype))]


def _noted(rows: Tensor, taus: Tensor, row: Tensor, tau: Tensor, number: Tensor) -> list[Tensor]:
    return [write_at(rows, row, 1, number), write_at(taus, tau.take(2, 0), 1, number)]


def _beside_diagonal(a: Tensor) -> Tensor:
    """The band above it, and then a zero."""
    size = a.shape[1]
    return m.diagonal(a.real.slice(2, 1, size), size - 1).pad(1, 0, 1)


def _reflect_all_but_first(rows: Tensor, taus: Tensor, c: Tensor) -> Tensor:
    """By reflections that are stored in rows, and start beside the diagonal."""
    size = c.shape[1]
    turned = apply_q(m.transposed(rows).slice(1, 1, size), taus.slice(1, 0, size - 1), c.slice(1, 1, size))
    return concatenate([c.slice(1, 0, 1), turned], 1)
