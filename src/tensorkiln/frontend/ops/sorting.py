"""Sorting and searching along an axis."""

from __future__ import annotations

import math

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.ops.bits import flip_negatives, total_order_key
from tensorkiln.frontend.ops.indexing import take, take_along
from tensorkiln.frontend.ops.loops import repeat
from tensorkiln.frontend.ops.tensor import Tensor, flatten, size_as, sizes_of, where
from tensorkiln.ir.index import Index, bounds
from tensorkiln.ir.opcodes import Comparison

_MOST_HALVINGS = 40


def top_k(x: Tensor, count: Index, before: Comparison = "gt") -> list[Tensor]:
    """The greatest elements along the last axis and their positions. Of equals, the earlier comes first."""
    builder = x.builder
    sizes_of(x).require_at_most(0, count)
    sizes_of(x).require_at_most(count, x.shape[-1])
    wide = x.widened()
    keys = total_order_key(wide) if x.dtype.is_float else x
    ordered = builder.sort(
        flatten([keys, x.iota(-1)]), x.rank - 1, lambda a, b, *_: [builder.apply(before, a, b)]
    )
    keys, positions = (Tensor(builder, value).slice(-1, 0, count) for value in ordered)
    return [flip_negatives(keys).bitcast(wide.dtype).to(x.dtype) if x.dtype.is_float else keys, positions]


def sorted_order(x: Tensor, axis: int, is_descending: bool = False, count: Index | None = None) -> Tensor:
    """The positions in sorted order, or the first `count`. It is stable, and any NaN is the greatest."""
    builder, axis = x.builder, axis % x.rank
    before: Comparison = "gt" if is_descending else "lt"
    is_long = isinstance(x.shape[axis], int) and bounds(x.shape[axis])[1] >> 31
    places = x.iota(axis, DType.I64 if is_long else DType.I32)
    _, order = builder.sort(flatten([_key(x), places]), axis, lambda a, b, *_: [builder.apply(before, a, b)])
    return Tensor(builder, order) if count is None else Tensor(builder, order).slice(axis, 0, count)


def sort_along(x: Tensor, axis: int, is_descending: bool = False, count: Index | None = None) -> list[Tensor]:
    """The elements in `sorted_order`, and their positions as i64."""
    order = sorted_order(x, axis, is_descending, count)
    for each, size in enumerate(x.shape):  # A gather needs an element to read.
        x = x if sizes_of(x).is_at_most(1, size) else x.pad(each, 0, 1)
    return [take_along(x, axis, order), order.to(DType.I64)]


def _key(x: Tensor) -> Tensor:
    if not x.dtype.is_float:
        return x.to(DType.U8) if x.dtype is DType.BOOL else x
    x = x.widened()
    return total_order_key(where(x.unequal(x), math.nan, where(x.equal(0), 0, x)))


def search_sorted(rows: Tensor, values: Tensor, is_right: bool) -> Tensor:
    """Where each value would go in its row. A single row serves values of any shape."""
    length = rows.shape[-1]
    low, high = (size_as(rows, end, DType.I64).broadcast(values.shape) for end in (0, length))

    def halve(_: Tensor, low: Tensor, high: Tensor) -> list[Tensor]:
        middle = (low + high) >> 1
        found = take(rows, 0, middle) if rows.rank == 1 else take_along(rows, -1, middle)
        is_later = ~(found > values if is_right else found >= values) & (low < high)
        return [where(is_later, middle + 1, low), where(is_later, high, middle)]

    return repeat(min(bounds(length)[1].bit_length(), _MOST_HALVINGS), [low, high], halve)[0]
