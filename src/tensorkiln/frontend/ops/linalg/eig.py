"""Eigenvalues and eigenvectors of general matrices, from the Schur form of the balanced matrix."""

from __future__ import annotations

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.ops import complex_math
from tensorkiln.frontend.ops.linalg import matrices as m
from tensorkiln.frontend.ops.linalg.balancing import balance, permute_to_blocks
from tensorkiln.frontend.ops.linalg.hessenberg import diagonal_blocks, moved_down
from tensorkiln.frontend.ops.linalg.schur import eigenvalues, rotate, scaled_schur
from tensorkiln.frontend.ops.loops import read_at, repeat, write_at
from tensorkiln.frontend.ops.tensor import Tensor, complex_from, hypot, where


def eig(a: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`(values, left vectors, right vectors, has_failed)` in complex128, by descending real part.

    A real matrix's values and vectors are exactly real, or exactly the conjugates of others.
    """
    size = a.shape[1]
    if 0 in a.shape or size == 1:
        vectors = m.identity(a, size, size).to(DType.C128)
        return m.diagonal(a, size).to(DType.C128), vectors, vectors, m.is_broken(a)
    permuted, places, blocks = permute_to_blocks(m.finite_doubles(a))
    balanced, factors = balance(permuted, blocks)
    t, z, scale, has_failed = scaled_schur(balanced)
    values = eigenvalues(t)
    if not a.is_complex:
        t, z = _split_pairs(t, z)
    _, order = m.sort_order(values.imag.take(2, 0), "gt")
    _, reorder = m.sort_order(m.pick(values.real, 1, order).take(2, 0), "gt")
    order = m.pick(order.reshape(values.shape), 1, reorder).take(2, 0)

    def finish(vectors: Tensor) -> Tensor:
        if a.is_complex:
            return m.pick(_normalize(m.pick(vectors, 1, places)), 2, order)
        heights = m.transposed(values.imag)
        vectors = _normalize(m.pick(where(heights.equal(0), vectors.real, vectors), 1, places))
        return m.pick(where(heights < 0, m.adjoint(moved_down(m.transposed(vectors))), vectors), 2, order)

    right = m.multiply(z, _triangle_vectors(t, values))
    left = _triangle_vectors(m.adjoint(t).reverse(1, 2), values.conjugate().reverse(1)).reverse(1, 2)
    return (
        m.pick(values * scale, 1, order).take(2, 0),
        finish(m.multiply(z, left) / factors),
        finish(right * factors),
        has_failed | m.is_broken(a),
    )


def _split_pairs(t: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
    """From the real Schur form to the complex one."""
    _, b, c, _ = diagonal_blocks(t)
    x, y = abs(b).apply("sqrt"), abs(c).apply("sqrt").apply("copysign", b)
    return rotate(t, z, c.unequal(0), x / hypot(x, y), complex_from(y.like(0), y / hypot(x, y)))


def _triangle_vectors(t: Tensor, values: Tensor) -> Tensor:
    """By back substitution, with `values` for the diagonal. Equal values are moved apart by a rounding."""
    size, at, values = t.shape[1], m.positions(t, 2), m.transposed(values)
    least = (m.epsilon(t) * m.taxicab(values)).apply("max", m.negligible(t))

    def step(number: Tensor, x: Tensor) -> list[Tensor]:
        row = m.size_like(number, size - 1) - number
        gaps, sums = values - read_at(values, 2, row), m.multiply(read_at(t, 1, row), x)
        gaps = where(m.taxicab(gaps) < least, least, gaps)
        # Where the new element would pass 1, and might overflow, the others shrink instead.
        gap, larger = m.taxicab(gaps), m.taxicab(gaps).apply("max", m.taxicab(sums))
        new = where(at > row, (sums / larger) / (gaps / gap), at.equal(row).to(DType.F64))
        return [write_at(x * (gap / larger), new, 1, row)]

    return repeat(size, [t.like(0)], step)[0]


def _normalize(vectors: Tensor) -> Tensor:
    """As in LAPACK, each gets length 1 and a real largest element."""
    vectors = vectors / m.safe_scale(vectors, 1)
    sizes, rows, absent = vectors.squared_magnitude(), m.positions(vectors, 1), DType.I32.limits[1]
    is_largest = sizes.equal(sizes.fold("max", 0, [1], keep=True))
    is_chosen = rows.equal(where(is_largest, rows, absent).fold("min", absent, [1], keep=True))
    phase = complex_math.sign(where(is_chosen, vectors, 0).sum(1, keep=True))
    turned = vectors * phase.conjugate() / sizes.sum(1, keep=True).apply("sqrt")
    return where(is_chosen, turned.real, turned)
