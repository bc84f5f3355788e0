"""How the operands of a matrix product reach its register tile: read where they lie, or packed first."""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from tensorkiln.base.dtypes import DType
from tensorkiln.ir.index import (
    Index,
    Var,
    bounds,
    ceil_divide,
    estimate,
    flatten,
    is_at_most,
    minimum,
    product,
    stride_of,
    substitute,
    unflatten,
)
from tensorkiln.ir.kernel import Store, load, reindexer
from tensorkiln.ir.scalar import Access, Buffer, Expr, constant, walk
from tensorkiln.schedule.cpu import tuning
from tensorkiln.schedule.cpu.maps import emit_map
from tensorkiln.schedule.cpu.nests import Span, cut, points, whole
from tensorkiln.schedule.cpu.point import Binding, Context
from tensorkiln.schedule.cpu.tiling import Tile
from tensorkiln.schedule.stages import lane_stride


def clear(context: Context, buffer: Buffer, start: Index, count: Index) -> None:
    place = Var("place", count)
    emit_map(context, whole([place]), [Store(buffer, start + place.value, constant(0, buffer.dtype))])


def _data(operand: Expr) -> Expr | None:
    """The load of the operand's data, rather than of a start index or a scale."""
    loads = [node for node in walk([operand]) if isinstance(node.op, Access)]
    return max(reversed(loads), key=lambda x: estimate(x.access.buffer.size), default=None)


def _source(operand: Expr) -> Index:
    return data.access.index if (data := _data(operand)) is not None else 0


def is_unpacked(operand: Expr) -> bool:
    """Whether it is computed from narrower data, so that reading it costs arithmetic."""
    data = _data(operand)
    return data is not None and data.dtype.itemsize < operand.dtype.itemsize


def _vector_loads(operand: Expr, column: Var, lanes: int) -> list[Expr]:
    """The loads that differ from lane to lane, if each of them is one whole vector; otherwise none."""
    nodes = [x for x in walk([operand]) if any(lane_stride(index, column, lanes) != 0 for index in x.indices)]
    is_plain = all(_is_plain(x) and lane_stride(x.access.index, column, lanes) == 1 for x in nodes)
    return nodes if is_plain else []


def _distance(operand: Expr, var: Var) -> int:
    """In bytes."""
    stride = stride_of(_source(operand), var)
    return 1 << 30 if stride is None else abs(estimate(stride)) * operand.dtype.itemsize


def _is_plain(operand: Expr) -> bool:
    return isinstance(operand.op, Access) and not operand.op.guards


def is_dense_along(operand: Expr, var: Var) -> bool:
    return _is_plain(operand) and not operand.operands and stride_of(operand.access.index, var) == 1


def is_better_transposed(
    left: Expr, right: Expr, row: Var, column: Var, inner: Sequence[Var], lanes: int
) -> bool:
    """Whether to compute the transpose of `left @ right`, because transposing `right` would cost more."""
    if not (_is_plain(left) and _is_plain(right) and stride_of(right.access.index, inner[-1]) == 1):
        return False
    height, others = row.extent, min(points(whole(inner)), estimate(column.extent))
    if not isinstance(height, int) or -height % lanes > height // 8 or others < tuning.TRANSPOSED_ROWS:
        return False
    return stride_of(left.access.index, row) == 1 or height <= min(tuning.TRANSPOSED_ROWS, others // 2)


def is_in_narrow_panels(right: Expr, columns: Sequence[Var], lanes: int) -> bool:
    """Whether a vector of columns lies side by side in memory, but a few vectors do not."""
    if not (_is_plain(right) or is_unpacked(right)) or not _vector_loads(right, columns[-1], lanes):
        return False
    last, few = columns[-1], lanes * tuning.ACCUMULATORS
    return (len(columns) > 1 and estimate(last.extent) < few) or lane_stride(_source(right), last, few) != 1


def _odd_lines(count: Index) -> Index:
    """A pitch of an odd number of cache lines keeps rows out of each other's cache sets."""
    return (ceil_divide(count, 32) * 2 + 1) * 16


def _rows_that_stay_cached(distance: int) -> int:
    """Rows that lie a large power of two apart compete for the same few sets of L2."""
    fitting = tuning.SAME_SETS_BYTES // math.gcd(distance, tuning.SAME_SETS_BYTES)
    return min(max(fitting, tuning.LEAST_UNPACKED_TERMS), tuning.MOST_UNPACKED_TERMS)


class Left(StrEnum):
    IN_PLACE = "in place"
    PACKED = "packed"
    # It then has whole tiles of rows, which need one address.
    SIDE_BY_SIDE = "packed with its rows side by side"


class Right(StrEnum):
    IN_PLACE = "in place"
    MASKED = "in place, with its last vector masked"
    PACKED = "packed"


class Feeding(NamedTuple):
    left: Left
    right: Right

    def __str__(self) -> str:
        return f"left {self.left}; right {self.right}"


class Product(NamedTuple):
    """One matrix product, with all its rows as one axis and all its columns as another."""

    left: Expr
    right: Expr
    row: Var
    column: Var
    inner: Sequence[Var]

    def has_vectors(self, lanes: int) -> bool:
        """Whether the right operand's columns lie side by side in memory."""
        is_readable = _is_plain(self.right) or is_unpacked(self.right)
        return is_readable and bool(_vector_loads(self.right, self.column, lanes))

    def may_overread(self, lanes: int) -> bool:
        """Whether whole vectors stay inside the right operand, as they do in weights packed ahead of time."""
        padded = {self.column: Var("column", ceil_divide(self.column.extent, lanes) * lanes).value}
        return all(
            not x.operands and bounds(substitute(x.access.index, padded))[1] < bounds(x.access.buffer.size)[0]
            for x in _vector_loads(self.right, self.column, lanes)
        )


def feedings(work: Product, tile: Tile, has_one_row: bool) -> list[Feeding]:
    """The best first. A single row uses each element of the right operand once, so it unpacks as it reads."""
    left, right, row, column, inner = work
    is_near = _distance(left, inner[-1]) <= 128 or estimate(column.extent) <= tile.columns
    packed = Left.SIDE_BY_SIDE if stride_of(_source(left), row) == 1 else Left.PACKED
    lefts = [Left.IN_PLACE, packed] if _is_plain(left) and is_near else [packed, Left.IN_PLACE]
    rights = [Right.PACKED]
    if work.has_vectors(tile.lanes) and (has_one_row or _is_plain(right)):
        is_ragged = column.extent % tile.lanes != 0 and not work.may_overread(tile.lanes)
        is_seldom_read = has_one_row or is_at_most(row.extent, tuning.UNPACKED_ROWS)
        is_handy = _distance(right, inner[-1]) <= 256 or is_seldom_read
        is_small = is_at_most(row.extent, 2 * tile.rows) or bounds(column.extent)[1] <= tile.columns
        is_best = is_handy and (not is_ragged or is_small)
        rights.insert(0 if is_best else 1, Right.MASKED if is_ragged else Right.IN_PLACE)
    return [Feeding(x, y) for x in (lefts if left.bits is None else [Left.IN_PLACE]) for y in rights]


class Operands:
    def __init__(
        self, context: Context, work: Product, tile: Tile, feeding: Feeding, cuts: bool = True
    ) -> None:
        """Without `cuts`, the whole sum is one chunk."""
        self.context, self.tile, self.feeding = context, tile, feeding
        self.left, self.right, self.row, self.column, self.inner = work
        right, column, inner = work.right, work.column, work.inner
        self.lines = -(-tile.columns * right.dtype.itemsize // 64)  # Cache lines in a strip's width.
        self._has_vectors = work.has_vectors(tile.lanes)

        # A long sum is cut along the axis that is outermost in the right operand.
        spans = sorted(whole(inner), key=lambda span: -_distance(right, span.var))
        self._is_large = points(whole([column, *inner])) * right.dtype.itemsize >= tuning.PREFETCHED_BYTES
        most_terms = bounds(product(axis.extent for axis in inner))[1]
        self.is_long = right.dtype is DType.F32 and most_terms > tuning.LONG_PRODUCT_TERMS
        cached = self._cached_terms()
        terms = (
            context.chooser.by_rule("its terms at a time", cached, cached // 2, cached * 2)
            if cuts
            else most_terms
        )
        self.chunks = cut(spans, min(terms, tuning.LONGEST_CHAIN) if self.is_long else terms)
        most = {span.var: 1 if n < self.chunks.position else span.length for n, span in enumerate(spans)}
        cut_axis = spans[self.chunks.position].var
        most[cut_axis] = minimum(cut_axis.extent, self.chunks.block)
        self._depths = [most[axis] for axis in inner]
        self.depth = product(self._depths)  # The most terms in a chunk of the sum.

    def _cached_terms(self) -> int:
        """So many of a strip stay in the cache."""
        right, term = self.right, self.inner[-1]
        is_scattered = self._is_large and _distance(right, term if self._has_vectors else self.column) > 256
        strip_bytes = tuning.SCATTERED_STRIP_BYTES if is_scattered else tuning.PACKED_STRIP_BYTES
        is_far = points(whole([self.column, *self.inner])) * right.dtype.itemsize >= tuning.FAR_BYTES
        if is_scattered and is_far and self.context.target.vector_bytes == 64:
            strip_bytes //= 2
        row_bytes = max(self.tile.columns, 64) * right.dtype.itemsize
        if is_scattered and self.feeding.right is not Right.PACKED:
            strip_bytes = row_bytes * _rows_that_stay_cached(_distance(right, term))
        if self.feeding.left is Left.SIDE_BY_SIDE:
            strip_bytes = min(strip_bytes, tuning.SPREAD_STRIP_BYTES)
        return strip_bytes // row_bytes

    def summed(self, chunk: Index) -> list[Span]:
        """The spans of one chunk of the sum, in the order of its loops."""
        return sorted(self.chunks.piece(chunk), key=lambda span: self.inner.index(span.var))

    def _term(self, inner: Sequence[Span]) -> Index:
        return flatten([span.var.value - span.start for span in inner], self._depths)

    def left_block(self, rows: Span, most: int, inner: Sequence[Span], at: Binding) -> Expr:
        if self.feeding.left is Left.IN_PLACE:
            return self.left
        row, term = self.row.value - rows.start, self._term(inner)
        # The tile reads single elements, so either way round will do: keep the source's.
        if self.feeding.left is Left.SIDE_BY_SIDE:
            spans, place, size = [*inner, rows], term * _odd_lines(most) + row, self.depth * _odd_lines(most)
        else:
            spans, place, size = (
                [rows, *inner],
                row * _odd_lines(self.depth) + term,
                most * _odd_lines(self.depth),
            )
        packed = self.context.scratch(self.left.dtype, size)
        if (
            self.feeding.left is Left.SIDE_BY_SIDE
        ):  # Stale bytes could be subnormal, which is slow on some CPUs.
            padding = Span(self.row, rows.start + rows.length, -rows.length % self.tile.rows)
            zero = Store(packed, place, constant(0, packed.dtype))
            self.context.b.when(
                padding.length - 1, (), lambda: emit_map(self.context, [*inner, padding], [zero], at)
            )
        emit_map(self.context, spans, [Store(packed, place, self.left)], at)
        return load(packed, place)

    def right_block(self, columns: Span, most: int, inner: Sequence[Span], at: Binding) -> Expr:
        if self.feeding.right is not Right.PACKED:
            return self.right
        context, width, lanes = self.context, self.tile.columns, self.tile.lanes
        packed = context.scratch(self.right.dtype, most * self.depth)
        # Stale bytes in the unused lanes could be subnormal, which is slow on some CPUs.
        last_strip = (columns.length - 1) // width * width * self.depth
        context.b.when(
            columns.length % lanes - 1, (), lambda: clear(context, packed, last_strip, width * self.depth)
        )
        within = self.column.value - columns.start
        place = (within // width * self.depth + self._term(inner)) * width + within % width
        # Counting columns from the block's edge lets the vectoriser see that a vector stays in one strip.
        local = Var("local_column", most)
        spans, changes = self._in_source_order(inner)
        changes[self.column] = columns.start + local.value
        value = reindexer(lambda index: substitute(index, changes), {}, [self.right])(self.right)
        emit_map(
            context,
            [*spans, Span(local, 0, columns.length)],
            [Store(packed, substitute(place, changes), value)],
            at,
        )
        return load(packed, place)

    def _in_source_order(self, inner: Sequence[Span]) -> tuple[list[Span], dict[Var, Index]]:
        """The summed axes as one, if they are one run in memory, as in a filter that has its window last."""
        spans = sorted(inner, key=lambda span: -_distance(self.right, span.var))
        if len(spans) > 1 and not self._has_vectors and self.chunks.position == 0:
            shape = [self._depths[self.inner.index(span.var)] for span in spans]
            run = Var("term", product(shape))
            changes = {x.var: x.start + at for x, at in zip(spans, unflatten(run.value, shape), strict=True)}
            if stride_of(substitute(_source(self.right), changes), run) == 1:
                return [Span(run, 0, product(span.length for span in spans))], changes
        return list(inner), {}

    def next_band(self, row: Index) -> Access | None:
        """What a tile should prefetch at each step if a long left operand streams past a few columns."""
        (term, *others), itemsize = self.inner, self.left.dtype.itemsize
        is_in_place = self.feeding.left is Left.IN_PLACE and _is_plain(self.left)
        if self._is_large or not is_in_place or others or self.left.operands:
            return None
        buffer, index, _ = self.left.access
        is_dense = stride_of(index, term) == 1 and stride_of(index, self.row) == term.extent
        is_long = points(whole([self.row, term])) * itemsize >= tuning.PREFETCHED_BYTES
        if not (
            is_dense
            and is_long
            and estimate(self.column.extent) <= tuning.STREAMED_STRIPS * self.tile.columns
        ):
            return None
        first = substitute(index, {self.row: row + self.tile.rows, term: 0})
        return Access(buffer, first + term.value * self.tile.rows)

    def next_block(self, column: Index, block_columns: Index, chunk: Index, band: Index) -> Access | None:
        """What a tile should prefetch at each step, so that the next block comes from memory meanwhile.

        Bands of rows take turns among the cache lines of the strip's width.
        """
        data = _data(self.right) if is_unpacked(self.right) and self._has_vectors else self.right
        if not self._is_large or data is None or not _is_plain(data) or data.operands:
            return None
        (buffer, index, _), pieces = data.access, self.chunks.pieces
        line = 64 // self.right.dtype.itemsize
        column += (chunk + 1) // pieces * block_columns
        column += band % self.lines * line
        now, following = self.summed(chunk), self.summed((chunk + 1) % pieces)
        if self._has_vectors:
            changes = {x.var: x.var.value - x.start + y.start for x, y in zip(now, following, strict=True)}
            return Access(buffer, substitute(index, {**changes, self.column: column}))
        if 1 not in (stride_of(index, axis) for axis in self.inner):
            return None
        # The sum runs along memory, so steps take turns among as many columns as a line has elements.
        term = self._term(now)
        changes = {self.column: column + term % line, **{x.var: x.start for x in following}}
        return Access(buffer, substitute(index, changes) + term // line * line)
