"""Schur forms: the complex one by single shifts, and the real one by Francis's double shifts."""

from __future__ import annotations

from tensorkiln.frontend.ops import complex_math
from tensorkiln.frontend.ops.linalg import matrices as m
from tensorkiln.frontend.ops.linalg.balancing import permute_to_blocks
from tensorkiln.frontend.ops.linalg.hessenberg import Block, converge, diagonal_blocks, moved_down, moved_up
from tensorkiln.frontend.ops.tensor import Tensor, complex_from, hypot, where


def schur(a: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`(t, z, eigenvalues, has_failed)` in double precision, with `a = z t z^H` and z unitary.

    As in LAPACK, t is upper triangular but for a 2x2 block, with equal diagonal elements, for each conjugate
    pair of a real matrix. Balancing would leave z not unitary, so this only permutes.
    """
    size = a.shape[1]
    if 0 in a.shape or size == 1:
        return a, m.identity(a, size, size), m.diagonal(a, size), m.is_broken(a)
    permuted, places, _ = permute_to_blocks(m.finite_doubles(a))
    t, z, scale, has_failed = scaled_schur(permuted)
    return t * scale, m.pick(z, 1, places), (eigenvalues(t) * scale).take(2, 0), has_failed | m.is_broken(a)


def scaled_schur(a: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """As `converge`, with t in its final form."""
    if a.is_complex:
        return converge(a, _single_bulge, 2)
    t, z, scale, has_failed = converge(a, _double_bulge, 3)
    return *_standardize(t, z), scale, has_failed


def eigenvalues(t: Tensor) -> Tensor:
    """Of a Schur form, as a column. The first of a conjugate pair is the one above the real axis."""
    a, b, c, _ = diagonal_blocks(t)
    if t.is_complex:
        return a
    height = where(abs(b).equal(abs(c)), abs(b), abs(b).apply("sqrt") * abs(c).apply("sqrt"))
    return complex_from(a, height - moved_down(height))


def rotate(t: Tensor, z: Tensor, is_turned: Tensor, cosine: Tensor, sine: Tensor) -> tuple[Tensor, Tensor]:
    """`G^H t G` and `z G`. In each chosen row, G has a block whose first column is `(cosine, sine)`."""
    cosine = where(is_turned, cosine, where(moved_down(is_turned), moved_down(cosine), 1))
    sine = where(is_turned, sine, 0)

    def turn_rows(x: Tensor) -> Tensor:
        return cosine * x + sine.conjugate() * moved_up(x) - moved_down(sine * x)

    return turn_rows(m.adjoint(turn_rows(m.adjoint(t)))), m.adjoint(turn_rows(m.adjoint(z)))


def _split(block: Block) -> tuple[Tensor, Tensor, Tensor]:
    """`(root, pull, is_pair)`: the eigenvalues are `(a + d) / 2 ± root`, or `a + pull` and `d - pull`.

    For a real block's conjugate pair they are `(a + d) / 2 ± i root`.
    """
    a, b, c, d = block
    gap = (a - d) * 0.5
    scale = m.power_of_two(m.taxicab(gap) + m.taxicab(b).apply("sqrt") * m.taxicab(c).apply("sqrt"))
    unit_gap = gap / scale
    square = unit_gap * unit_gap + where(b.equal(0) | c.equal(0), 0, (b / scale) * (c / scale))
    root = complex_math.sqrt(square) if a.is_complex else abs(square).apply("sqrt")
    root = where((unit_gap.conjugate() * root).real < 0, -root, root) * scale
    return root, where((gap + root).equal(0), 0, b / (gap + root) * c), square.real < 0


def _single_bulge(h: Tensor, unit: Tensor, block: Block) -> Tensor:
    """Wilkinson's shift is the block's eigenvalue that is nearer to its last element."""
    return m.multiply(h, unit) - (block[3] - _split(block)[1]) * unit


def _double_bulge(h: Tensor, unit: Tensor, block: Block) -> Tensor:
    """Of two real eigenvalues the nearer is taken twice, as both together can stall."""
    (a, _, _, d), (root, pull, is_pair) = block, _split(block)
    shift, height = where(is_pair, (a + d) * 0.5, d - pull), where(is_pair, abs(root), 0)
    once = m.multiply(h, unit) - shift * unit
    scale = m.safe_scale(once, 1) + height
    shifted = where(m.positions(h, 1).equal(m.positions(h, 2)), h - shift, h)
    return m.multiply(shifted, once / scale) + height / scale * height * unit


def _standardize(t: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
    """Turns each 2x2 block to a triangle if its eigenvalues are real, and else until its diagonal is equal.

    The new blocks come from formulas, since turning them would drown a small element in a large one's error.
    """
    a, b, c, d = block = diagonal_blocks(t)
    (root, pull, is_pair), is_block = _split(block), c.unequal(0)
    # A rotation keeps `b - c`, the length of `(b + c, a - d)`, and the determinant.
    spread = hypot(b + c, a - d).apply("copysign", b + c)
    x = where(is_pair, where(spread.equal(0), 1, abs(spread + (b + c))), (a - d) * 0.5 + root)
    y = where(is_pair, (d - a) * spread.like(1).apply("copysign", spread), c)
    t, z = rotate(t, z, is_block, x / hypot(x, y), y / hypot(x, y))
    large = (abs(spread) + abs(b - c)) * 0.5
    small = root / large * root
    is_top_large = spread.apply("copysign", b - c).equal(spread)
    above = where(is_pair, where(is_top_large, large, small).apply("copysign", b - c), b - c)
    below = where(is_pair, where(is_top_large, small, large).apply("copysign", c - b), 0)
    first, second = (where(is_pair, (a + d) * 0.5, value) for value in (a + pull, d - pull))
    depth = m.positions(t, 1) - m.positions(t, 2)
    top = where(depth.equal(0), first, where(depth.equal(-1), above, t))
    bottom = where(depth.equal(0), moved_down(second), where(depth.equal(1), moved_down(below), t))
    return where(is_block, top, where(moved_down(is_block), bottom, t)), z
