"""Eigenvalues of tridiagonal matrices and singular values of bidiagonal ones, by divide and conquer.

A tridiagonal matrix is a diagonal one plus, for each pair of neighbours, a *link* `r r^T` whose r has two
elements. So is `B^T B`, whose links are the rows of B. Blocks start as single places, and each level joins
them in pairs by adding the links between them. All blocks of a level are solved at once.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.ops.linalg import matrices as m
from tensorkiln.frontend.ops.linalg import secular
from tensorkiln.frontend.ops.loops import loop
from tensorkiln.frontend.ops.tensor import Tensor, full, where
from tensorkiln.ir.index import Index

# Levels share a loop, and so its code, by working on tiles that hold several blocks. Each loop joins this
# many tiles of the one before: more would waste arithmetic on the zeros between blocks.
_JOINED_TILES = 4
_FIRST_TILE = 36  # At most.
_PADDING = 4.0  # Above every value of a band whose elements are at most 1, so that it ends up last.
_NEGLIGIBLE = 2.0**-64  # Only what `secular` adds is this small.


class _Level(NamedTuple):
    """For each place in a tile, its pair of blocks."""

    pair: Tensor
    link: Tensor  # The first block's last place. Where there is no second block, it is `end` or past it.
    end: Tensor  # The pair's last place.


# From the values and the link in terms of their vectors: the new values, and what multiplies each basis.
_Join = Callable[[_Level, Tensor, Tensor], Sequence[Tensor]]


def tridiagonal_eigh(middle: Tensor, beside: Tensor) -> tuple[Tensor, Tensor]:
    """Ascending values, and vectors as columns. The bands are [batch, size]. `beside` ends with a zero."""
    size, dtype, epsilon = middle.shape[1], middle.dtype, m.epsilon(middle)
    tiles = _tiles(size)
    middle, beside, scale = _scaled_and_padded(middle, beside, tiles[-1])
    poles = middle - abs(beside) - abs(beside).pad(1, 1, 0).slice(1, 0, tiles[-1])
    root = abs(beside).apply("sqrt")

    def join(level: _Level, values: Tensor, z: Tensor) -> list[Tensor]:
        values, vectors, _ = secular.solve(values, z, level.pair, epsilon)
        return [values, _normalised(vectors)]

    values, vectors = _merge(poles, (root, root.apply("copysign", beside)), tiles, join, [dtype])
    values = where(abs(values) < _NEGLIGIBLE, 0, values) * scale
    return values.slice(1, 0, size).to(dtype), m.corner(vectors, size, size)


def bidiagonal_svd(middle: Tensor, above: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`(s, u, v)` with s descending. The bands are [batch, size], and `above` ends with a zero.

    A block has one row fewer than it has columns, and keeps its null vector in its last place. So the
    matrix gets a column of zeros.
    """
    size, dtype, epsilon = middle.shape[1], middle.dtype, m.epsilon(middle)
    tiles = _tiles(size + 1)
    middle, above, scale = _scaled_and_padded(middle, above, tiles[-1])

    def join(level: _Level, squares: Tensor, z: Tensor) -> list[Tensor]:
        column, at = m.transposed, m.positions(z, 2)
        is_null, is_new = at.equal(level.end), at.equal(level.link) & (at < level.end)
        # A rotation of the two null vectors leaves one that the new row does not touch.
        first, second = secular.at_places(z, level.link), secular.at_places(z, level.end)
        weight = first * first + second * second
        length, turns = weight.apply("sqrt"), weight > secular.LEAST_WEIGHT
        cosine, sine = where(turns, first / length, 1), where(turns, second / length, 0)
        squares, vectors, poles = secular.solve(
            where(is_new, 0, squares.apply("max", secular.SPACING)),
            where(is_new, length, where(is_null, 0, z)),
            2 * level.pair + is_null.to(DType.I32),
            epsilon,
        )
        is_paired = column(level.pair).equal(level.pair)
        u = where(column(is_new), (is_paired & ~is_null).to(DType.F64), column(poles.apply("sqrt")) * vectors)
        v, null = _normalised(vectors), is_null.to(DType.F64)
        new = where(column(is_new), v, 0).sum(1, keep=True)
        v = where(is_paired & column(is_new), cosine * new - sine * null, v)
        return [squares, where(is_paired & column(is_null), sine * new + cosine * null, v), _normalised(u)]

    squares, v, u = _merge(middle.like(0), (middle, above), tiles, join, [dtype, dtype])
    values = where(squares < _NEGLIGIBLE**2, 0, squares).apply("sqrt") * scale
    u, v = (m.corner(x, size, size).reverse(2) for x in (u, v))
    return values.slice(1, 0, size).reverse(1).to(dtype), u, v


def _tiles(size: Index) -> list[Index]:
    """The size of a tile in each loop. The last covers the matrix."""
    if not isinstance(size, int) or size <= _FIRST_TILE:
        return [size]
    smaller = _tiles(-(-size // _JOINED_TILES))
    return [*smaller, smaller[-1] * _JOINED_TILES]


def _scaled_and_padded(middle: Tensor, beside: Tensor, size: Index) -> tuple[Tensor, Tensor, Tensor]:
    """In f64, and the divisor."""
    given, middle, beside = middle.shape[1], middle.to(DType.F64), beside.to(DType.F64)
    scale = 2 * m.power_of_two(m.safe_scale(abs(middle).apply("max", abs(beside)), 1))
    middle, beside = ((x / scale).pad(1, 0, size - given) for x in (middle, beside))
    at = m.positions(middle, 1)
    return where(at < m.size_like(at, given), middle, _PADDING), beside, scale


def _normalised(columns: Tensor) -> Tensor:
    return columns * (1 / (columns * columns).sum(1, keep=True).apply("sqrt"))


def _flushed(x: Tensor, dtype: DType) -> Tensor:
    """Vectors decay so fast that their products would be subnormal, which is slow."""
    return where(abs(x) < m.epsilon(x.to(dtype)) ** 1.5, 0, x).to(dtype)


def _merge(
    poles: Tensor, links: Sequence[Tensor], tiles: Sequence[Index], join: _Join, dtypes: Sequence[DType]
) -> list[Tensor]:
    """The values, and a basis of each type. The links are in terms of the first basis."""
    builder, (batch, size) = poles.builder, poles.shape

    def step(half: Tensor, values: Tensor, tops: Tensor, bottoms: Tensor, *bases: Tensor) -> list[Tensor]:
        at = m.positions(values, 2)
        pair = at / (2 * half)
        start = pair * (2 * half)
        end = (start + 2 * half).apply("min", m.size_like(at, values.shape[2])) - 1
        level = _Level(pair, start + half - 1, end)
        is_first, is_alone = at <= level.link, level.link >= end
        before, after = (secular.at_places(x.reshape(values.shape), level.link) for x in links)
        values, *turns = join(
            level, values, where(is_alone, 0, where(is_first, before * bottoms, after * tops))
        )
        # Links need only each block's first and last rows, so the values alone take no products of matrices.
        rows = where(is_first, tops, 0), where(is_first & ~is_alone, 0, bottoms)
        tops, bottoms = (_flushed((m.transposed(x) * turns[0]).sum(1, keep=True), DType.F64) for x in rows)
        products = (m.multiply(x, _flushed(y, x.dtype)) for x, y in zip(bases, turns, strict=True))
        return [2 * half, values, tops, bottoms, *(_flushed(x, x.dtype) for x in products)]

    rows = [poles, poles.like(1), poles.like(1)]
    bases = [full(builder, [batch * size, 1, 1], 1, dtype) for dtype in dtypes]
    for tile in tiles:
        count = batch if tile == size else batch * (size // tile)
        half = m.size_like(m.positions(poles, 1), bases[0].shape[1])
        state = [half, *(x.reshape([count, 1, tile]) for x in rows), *(_tiled(x, count, tile) for x in bases)]
        state = loop(state, lambda half, values, *_: half < m.size_like(half, values.shape[2]), step)
        rows, bases = state[1:4], state[4:]
    return [rows[0].take(1, 0), *bases]


def _tiled(blocks: Tensor, count: Index, tile: Index) -> Tensor:
    """Down the diagonals of `count` tiles."""
    size = blocks.shape[1]
    across = tile if size == 1 else _JOINED_TILES
    spread = blocks.reshape([count, across, size, 1, size]).broadcast([count, across, size, across, size])
    return where(m.positions(spread, 1).equal(m.positions(spread, 3)), spread, 0).reshape([count, tile, tile])
