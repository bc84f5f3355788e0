"""Rearranges elements."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.ops.tensor import (
    Operand,
    Tensor,
    common_shape,
    concatenate,
    full,
    size_as,
    sizes_of,
    where,
)
from tensorkiln.frontend.refusals import UnsupportedError
from tensorkiln.ir.graph_builder import GraphBuilder
from tensorkiln.ir.index import Index, exact_quotient, maximum, minimum, product

_BEYOND_ANY_SIZE = 2**31 - 1  # Exporters write an open end as the greatest integer of 32 or 64 bits.


def pad_with(
    x: Tensor, fill: Tensor, lows: Sequence[Index], highs: Sequence[Index], interiors: Sequence[int]
) -> Tensor:
    pairs = zip(x.parts, fill.parts, strict=True)
    return Tensor(x.builder, *(x.builder.pad(part, value, lows, highs, interiors) for part, value in pairs))


def move_axis(x: Tensor, source: int, place: int) -> Tensor:
    order = list(range(x.rank))
    order.insert(place % x.rank, order.pop(source))
    return x.transpose(order)


def swap_axes(x: Tensor, first: int, second: int) -> Tensor:
    order = list(range(x.rank))
    order[first], order[second] = order[second], order[first]
    return x.transpose(order)


def unsqueeze(x: Tensor, axis: int) -> Tensor:
    axis %= x.rank + 1
    return x.reshape((*x.shape[:axis], 1, *x.shape[axis:]))


def squeeze(x: Tensor, axes: Sequence[int]) -> Tensor:
    dropped = {axis % x.rank for axis in axes}
    for axis in dropped:
        sizes_of(x).require_equal(1, x.shape[axis])
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in dropped])


def reshape(x: Tensor, shape: Sequence[Index]) -> Tensor:
    """One size may be -1, for whatever is left."""
    sizes = [sizes_of(x).simplify(size) for size in shape]
    if -1 in sizes:
        known, whole = product(size for size in sizes if size != -1), x.value.size
        if known == 0:
            raise UnsupportedError("a size of -1 could be anything beside one of 0")
        rest = exact_quotient(whole, known)
        sizes[sizes.index(-1)] = whole // known if rest is None else rest
    return x.reshape(sizes)


def broadcast_together(*xs: Tensor) -> list[Tensor]:
    shape = common_shape([x.shape for x in xs])
    return [x.broadcast(shape) for x in xs]


def repeat_each(x: Tensor, axis: int, times: Index) -> Tensor:
    """`a, a, b, b` along an axis."""
    axis %= x.rank
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    copies = unsqueeze(x, axis + 1).broadcast((*before, size, times, *after))
    return x if times == 1 else copies.reshape((*before, size * times, *after))


def tile(x: Tensor, counts: Sequence[Index]) -> Tensor:
    """`a, b, a, b` along each axis. Further counts add axes in front."""
    pairs = list(zip(counts, (1,) * (len(counts) - x.rank) + x.shape, strict=True))
    spaced = x.reshape([n for _, size in pairs for n in (1, size)])
    return spaced.broadcast([n for pair in pairs for n in pair]).reshape([n * size for n, size in pairs])


def place_within(x: Tensor, position: Index, length: Index, least: int = 0) -> Index:
    """As a bound of a Python slice: it counts from the end if it is negative, and is then clamped."""
    sizes = sizes_of(x)
    if isinstance(position, int) and abs(position) >= _BEYOND_ANY_SIZE:
        return length if position > 0 else least
    if sizes.is_at_most(position, -1) or (sizes.is_at_most(position, 0) and position != 0):
        sizes.require_at_most(position, -1)  # Zero would mean the other end.
        return sizes.simplify(maximum(position + length, least))
    sizes.require_at_most(0, position)
    return sizes.simplify(minimum(position, length))


def slice_within(x: Tensor, axis: int, start: Index, end: Index, step: int = 1) -> Tensor:
    """As `x[start:end:step]` along an axis."""
    length, sizes = x.shape[axis], sizes_of(x)
    if step > 0:
        first, last = (place_within(x, position, length) for position in (start, end))
    else:
        first, last = (length - 1 - place_within(x, position, length, -1) for position in (start, end))
        x, first, last = x.reverse(axis), maximum(first, 0), maximum(last, 0)
    return x.slice(axis, first, first + sizes.simplify(maximum(last - first, 0)), abs(step))


def split(x: Tensor, axis: int, lengths: Sequence[Index]) -> list[Tensor]:
    ends = list(itertools.accumulate(lengths, initial=0))
    sizes_of(x).require_equal(ends[-1], x.shape[axis])
    return [x.slice(axis, start, end) for start, end in itertools.pairwise(ends)]


def pad_from_itself(x: Tensor, axis: int, low: Index, high: Index, mode: str) -> Tensor:
    """`mode` is "reflect", "edge" or "wrap". A negative amount cuts the padded tensor."""
    length, sizes = x.shape[axis], sizes_of(x)
    before, after = (sizes.simplify(maximum(amount, 0)) for amount in (low, high))
    if low == 0 and high == 0:
        return x
    if mode == "edge":
        parts = [
            repeat_each(x.slice(axis, at, at + 1), axis, n) for at, n in ((0, before), (length - 1, after))
        ]
    elif mode == "wrap":
        parts = [x.slice(axis, length - before, length), x.slice(axis, 0, after)]
    else:
        parts = [
            x.slice(axis, at, at + n).reverse(axis) for at, n in ((1, before), (length - 1 - after, after))
        ]
    return concatenate([parts[0], x, parts[1]], axis).slice(axis, before - low, before + length + high)


def triangle(x: Tensor, offset: Operand, is_lower: bool) -> Tensor:
    """Zeros beyond that diagonal of the last two axes."""
    plane = full(x.builder, x.shape[-2:], 0, DType.I64)
    distance = plane.iota(1, DType.I64) - plane.iota(0, DType.I64)
    return where(distance <= offset if is_lower else distance >= offset, x, x.like(0))


def diagonal(x: Tensor, first: int, second: int, offset: int = 0) -> Tensor:
    """It becomes the last axis."""
    pair = first % x.rank, second % x.rank
    x = x.transpose([*(axis for axis in range(x.rank) if axis not in pair), *pair])
    *rest, rows, columns = x.shape
    count = sizes_of(x).simplify(maximum(minimum(rows + min(offset, 0), columns - max(offset, 0)), 0))
    if count == 0:
        return full(x.builder, (*rest, 0), 0, x.dtype)
    start = max(offset, 0) + max(-offset, 0) * columns
    padded = x.reshape((*rest, rows * columns)).pad(-1, 0, start + count * (columns + 1) - rows * columns)
    return padded.slice(-1, start, padded.shape[-1]).reshape((*rest, count, columns + 1)).take(-1, 0)


def counting(builder: GraphBuilder, count: Index, dtype: DType = DType.I64) -> Tensor:
    """0, 1, 2 and so on."""
    return Tensor(builder, builder.iota([count], 0, dtype))


def evenly_spaced(first: Tensor, last: Tensor, count: Index) -> Tensor:
    """Each half counts from its own end, so that both ends are exact."""
    at, steps = counting(first.builder, count, first.dtype), size_as(first, count - 1)
    step = (last - first) / steps.apply("max", 1)
    return where(at < size_as(first, maximum(count // 2, 1)), first + step * at, last - step * (steps - at))
