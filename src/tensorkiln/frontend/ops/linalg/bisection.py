"""Eigenvectors of a Hermitian matrix from its tridiagonal form, by bisection and inverse iteration.

All eigenvalues are sought side by side. On a large matrix that is far less work than Jacobi rotations, but it
can fail on tight clusters, so the caller must check the result.
"""

from __future__ import annotations

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.ops.linalg import matrices as m
from tensorkiln.frontend.ops.linalg import triangular, tridiagonal
from tensorkiln.frontend.ops.linalg.qr import apply_q, householder
from tensorkiln.frontend.ops.loops import read_at, repeat, write_at
from tensorkiln.frontend.ops.tensor import Tensor, concatenate, full, where

_BITS_PER_STEP = 2  # More would take fewer trips of the loop, but more arithmetic.
_LEAST_PIVOT = 1e-290


def likely_eigenvectors(a: Tensor) -> Tensor:
    """As columns. `a` is whole, at least 2 x 2, and scaled to about 1."""
    size, is_double = a.shape[1], a.value.dtype is DType.F64
    middle, beside, reflections, taus = _tridiagonal_form(a)
    middle, beside = middle.to(DType.F64), beside.to(DType.F64)
    values = _eigenvalues(middle, beside, bits=56 if is_double else 40)
    vectors = _eigenvectors(middle, beside, values, rounds=2 if is_double else 1).to(a.dtype)
    turned = apply_q(reflections.slice(1, 1, size), taus, vectors.slice(1, 1, size))
    return concatenate([vectors.slice(1, 0, 1), turned], 1)


def _tridiagonal_form(a: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The diagonal; the band beside it, after a zero; and the reflections to there, with their taus."""
    batch, size, _ = a.shape

    def step(number: Tensor, a: Tensor, done: Tensor, taus: Tensor) -> list[Tensor]:
        vector, tau, stored = householder(read_at(a, 1, number).conjugate(), number + 1)
        is_below, is_right = m.positions(a, 1) > number, m.positions(a, 2) > number
        image = m.transposed(where(is_below, m.multiply(a, m.transposed(vector), start=number), 0)) * tau
        other = image - (image.conjugate() * vector).sum(2, keep=True) * tau * 0.5 * vector
        change = m.transposed(vector) * other.conjugate() + m.transposed(other) * vector.conjugate()
        a = where(is_below & is_right, a - change, a)
        return [a, write_at(done, stored, 1, number), write_at(taus, tau.take(2, 0), 1, number)]

    a, done, taus = repeat(size - 1, [a, a.like(0), full(a.builder, [batch, size - 1], 0, a.dtype)], step)
    beside = m.diagonal(done.slice(2, 1, size), size - 1).real.pad(1, 1, 0)
    return m.diagonal(a, size).real, beside, m.transposed(done), taus


def _eigenvalues(middle: Tensor, beside: Tensor, bits: int) -> Tensor:
    """Ascending. The negative pivots of `T - x` count the eigenvalues below x."""
    batch, size = middle.shape
    squares, parts = (beside * beside).reshape([batch, size, 1]), 1 << _BITS_PER_STEP
    middle = middle.reshape([batch, size, 1])
    bound = m.safe_scale(abs(middle) + 2 * abs(beside).reshape([batch, size, 1]), 1, 2) * 2
    grid = full(middle.builder, [batch, parts - 1, size], 0, DType.I32)

    def narrow(_: Tensor, low: Tensor, width: Tensor) -> list[Tensor]:
        width = width * (1 / parts)
        points = low + (m.positions(grid, 1) + 1).to(DType.F64) * width

        def eliminate(row: Tensor, pivot: Tensor, count: Tensor) -> list[Tensor]:
            pivot = read_at(middle, 1, row) - points - read_at(squares, 1, row) / pivot
            pivot = where(abs(pivot) < _LEAST_PIVOT, -_LEAST_PIVOT, pivot)
            return [pivot, where(pivot < 0, count + 1, count)]

        _, count = repeat(size, [points.like(1), points.like(0)], eliminate)
        passed = (count <= m.positions(grid, 2).to(DType.F64)).to(DType.F64).sum(1, keep=True)
        return [low + passed * width, width]

    low, width = repeat(bits // _BITS_PER_STEP, [(-bound).broadcast([batch, 1, size]), 2 * bound], narrow)
    return (low + 0.5 * width).take(1, 0)


def _eigenvectors(middle: Tensor, beside: Tensor, values: Tensor, rounds: int) -> Tensor:
    """Each starts from its own noise, so that equal eigenvalues get independent vectors."""
    batch, size = middle.shape
    whole = [batch, size, size]

    def for_each_value(band: Tensor) -> Tensor:
        return band.broadcast(whole, [0, 2]).reshape([batch * size, size])

    below, above = for_each_value(beside), for_each_value(beside.slice(1, 1, size).pad(1, 0, 1))
    shifted = for_each_value(middle) - values.reshape([batch * size, 1])

    def improve(_: Tensor, rows: Tensor) -> list[Tensor]:
        rows = rows.reshape([batch * size, size, 1])
        rows = tridiagonal.solve(below, shifted, above, rows, perturbs=True)[0].reshape(whole)
        rows = rows / m.safe_scale(rows, 2)
        factor = triangular.cholesky(m.multiply(rows, m.transposed(rows)), is_lower=False)
        return [triangular.solve(m.transposed(factor), rows, is_lower=True, is_unit=False)]

    return m.transposed(repeat(rounds, [_noise(full(middle.builder, whole, 0, DType.I32))], improve)[0])


def _noise(model: Tensor) -> Tensor:
    bits = m.positions(model, 1) * 0x1F123BB5 + m.positions(model, 2) + 1
    for factor in (0x2C1B3C6D, 0x297A2D39, 0x45D9F3B):
        bits = (bits ^ (bits >> 15)) * factor
    return (bits.to(DType.F64) * 2.0**-31).broadcast(model.shape)
