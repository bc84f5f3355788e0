"""ATen's ops that read or write at positions held in tensors."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.ops.arithmetic import compute, floor_divide
from tensorkiln.frontend.ops.indexing import (
    Combine,
    checked,
    gather_at,
    put_along,
    scatter_at,
    take,
    take_along,
)
from tensorkiln.frontend.ops.movement import counting, move_axis, unsqueeze
from tensorkiln.frontend.ops.reductions import cumulative, identity, least_of, vector_norm
from tensorkiln.frontend.ops.sorting import search_sorted
from tensorkiln.frontend.ops.tensor import Tensor, common_shape, full, size_as, where
from tensorkiln.frontend.pytorch.numbers import Number
from tensorkiln.frontend.pytorch.symbols import DEPENDS_ON_DATA
from tensorkiln.frontend.pytorch.table import Call, Rules, with_an_axis
from tensorkiln.frontend.refusals import UnsupportedError
from tensorkiln.ir.index import Index
from tensorkiln.ir.opcodes import Opcode

RULES = Rules()

Subscript = Sequence[Tensor | None]
_COMBINERS: dict[str, Opcode] = {"add": "add", "sum": "add", "mean": "add", "multiply": "mul", "prod": "mul"}
_COMBINERS |= {"amax": "max", "amin": "min", "max": "max", "min": "min"}


def _flat(x: Tensor) -> Tensor:
    return x.reshape([x.value.size])


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (DType.BOOL, DType.U8)


def _positions(x: Tensor, indices: Subscript) -> tuple[dict[int, Tensor], list[int]]:
    """By axis; and where PyTorch's result has each axis of `gather_at`'s."""
    if any(map(_is_mask, indices)):
        raise UnsupportedError("a mask selects a number of elements that depends on data; use torch.where")
    places = {axis: checked(at, x.shape[axis], True) for axis, at in enumerate(indices) if at is not None}
    count = len(common_shape([at.shape for at in places.values()]))
    first = min(places) if max(places) - min(places) < len(places) else 0  # Neighbours keep their place.
    later = range(first + count, x.rank - len(places) + count)
    return places, [*range(first, first + count), *range(first), *later]


@RULES.add("index.Tensor", "_unsafe_index")
def index(call: Call, x: Tensor, indices: Subscript) -> Tensor:
    places, order = _positions(x, indices)
    return gather_at(x, places).transpose([order.index(axis) for axis in range(len(order))])


@RULES.add("index_put", "_unsafe_index_put", "_index_put_impl")
def index_put(
    call: Call, x: Tensor, indices: Subscript, values: Tensor, accumulate: bool = False, *_: Any
) -> Tensor:
    values, (*skipped, last) = call.tensor(values), indices
    if last is not None and _is_mask(last) and all(each is None for each in skipped):
        rest = x.rank - len(skipped) - last.rank
        if all(size == 1 for size in values.shape[: max(values.rank - rest, 0)]):
            values = values.reshape(values.shape[max(values.rank - rest, 0) :])
        elif not skipped:  # A row for each true element.
            values = take(values, 0, _count_before(last))
        else:
            _positions(x, indices)
        mask = last.unequal(0).reshape(last.shape + (1,) * rest)
        return where(mask, x + values if accumulate else values, x)
    places, order = _positions(x, indices)
    values = values.reshape(((1,) * len(order) + values.shape)[values.rank :]).transpose(order)
    return scatter_at(x, places, values, Tensor.__add__ if accumulate else None)


def _count_before(mask: Tensor) -> Tensor:
    """For each true element, how many come before it."""
    return cumulative(_flat(mask.unequal(0)).to(DType.I64), "add", 0).reshape(mask.shape) - 1


@RULES.add("masked_scatter")
def masked_scatter(call: Call, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    mask = mask.broadcast(common_shape([x.shape, mask.shape]))
    return where(mask, take(_flat(source), 0, _count_before(mask)), x)


@RULES.add("nonzero_static")
def nonzero_static(call: Call, x: Tensor, size: Index, fill_value: int = -1) -> Tensor:
    result = full(call.builder, (size, x.rank), fill_value, DType.I64)
    rows = where(x.unequal(0), _count_before(x), call.tensor(size))
    for axis in range(x.rank):
        result = scatter_at(result, {0: rows, 1: rows.like(axis)}, x.iota(axis, DType.I64))
    return result


@RULES.add("embedding")
def embedding(call: Call, weight: Tensor, indices: Tensor, *for_training: Any) -> Tensor:
    return take(weight, 0, checked(indices, weight.shape[0], False))


@RULES.add("embedding_renorm")
def limit_rows(call: Call, weight: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    places = checked(_flat(indices), weight.shape[0], True)
    rows = take(weight, 0, places).widened()
    norms = call.tensor(vector_norm(rows, norm_type, [1], keep=True)).to(DType.F64)
    scales = where(norms > max_norm, max_norm / (norms + 1e-7), 1)
    return scatter_at(weight, {0: places}, rows * scales.to(rows.dtype))


@RULES.add("index_select")
def index_select(call: Call, x: Tensor, dim: int, index: Tensor) -> Tensor:
    return take(x, dim, checked(_flat(index), x.shape[dim], False)) if x.rank else x


@RULES.add("take")
def take_flat(call: Call, x: Tensor, index: Tensor) -> Tensor:
    return take(_flat(x), 0, checked(index, x.value.size, True))


@RULES.add("put")
def put_flat(call: Call, x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return index_put(call, _flat(x), [_flat(index)], _flat(source), accumulate).reshape(x.shape)


@RULES.add("gather")
def gather(call: Call, x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    if 0 in index.shape:
        return call.zeros(0)
    x = with_an_axis(x)
    return take_along(x, dim, checked(with_an_axis(index), x.shape[dim], False)).reshape(index.shape)


def _along(dim: int, index: Tensor, x: Tensor, source: Tensor, combine: Combine | None) -> Tensor:
    if 0 in index.shape:
        return x
    target, index = with_an_axis(x), with_an_axis(index)
    for axis in range(source.rank):
        source = source.slice(axis, 0, index.shape[axis])
    return put_along(target, dim, checked(index, target.shape[dim], False), source, combine).reshape(x.shape)


def _by_slices(dim: int, index: Tensor, x: Tensor, source: Tensor, combine: Combine | None) -> Tensor:
    target = with_an_axis(x)
    places = {dim % target.rank: checked(_flat(index), target.shape[dim], False)}
    slices = move_axis(source, dim, 0) if source.rank else source
    return scatter_at(target, places, slices, combine).reshape(x.shape)


@RULES.add("scatter", "scatter_add")
def scatter(call: Call, x: Tensor, dim: int, index: Tensor, src: Number, reduce: str | None = None) -> Tensor:
    how = "add" if call.name == "scatter_add" else reduce
    if how is None:
        return _along(dim, index, x, call.tensor(src), None)
    return _along(dim, index, x.widened(), call.tensor(src).widened(), partial(compute, _COMBINERS[how]))


@RULES.add("index_copy")
def index_copy(call: Call, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _by_slices(dim, index, x, source, None)


@RULES.add("index_fill")
def index_fill(call: Call, x: Tensor, dim: int, index: Tensor, value: Number) -> Tensor:
    return _by_slices(dim, checked(index, with_an_axis(x).shape[dim], True), x, call.tensor(value), None)


@RULES.add("index_add")
def index_add(call: Call, x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Number = 1) -> Tensor:
    return _by_slices(dim, index, x.widened(), source.widened() * call.wide(alpha), Tensor.__add__)


@RULES.add("scatter_reduce", "index_reduce")
def scatter_reduce(
    call: Call, x: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    put = partial(_along if call.name == "scatter_reduce" else _by_slices, dim, index)
    x, opcode = x.widened(), _COMBINERS[reduce]
    if not include_self:
        x = put(x, call.wide(identity(opcode, x.value.dtype)), None)
    result = put(x, src.widened(), partial(compute, opcode))
    if reduce != "mean":
        return result
    one = call.tensor(1, DType.I64)
    counts = put(one.like(include_self).broadcast(x.shape), one, Tensor.__add__).apply("max", 1)
    counts = counts.to(x.value.dtype)
    return floor_divide(result, counts) if x.dtype.is_integer else result / counts


@RULES.add("repeat_interleave.Tensor")
def repeated_positions(call: Call, repeats: Tensor, output_size: Index | None = None) -> Tensor:
    ends = cumulative(repeats.to(DType.I64), "add", 0)
    return search_sorted(ends, counting(call.builder, call.shape[0]), is_right=True)


def _bags(call: Call, indices: Tensor, offsets: Tensor, rows: Index, padding_idx: int | None) -> Tensor:
    """The bag of each index; or -1, for padding."""
    bags = search_sorted(offsets.to(DType.I64), counting(call.builder, indices.shape[0]), is_right=True) - 1
    if padding_idx is None:
        return bags
    return where(indices.equal(call.tensor(padding_idx % rows, indices.dtype)), -1, bags)


def _sizes_of_bags(call: Call, bags: Tensor, count: Index) -> Tensor:
    return scatter_at(call.wide(0).broadcast((count, 1)), {0: bags}, call.wide(1), Tensor.__add__)


@RULES.add("embedding_bag", "_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    call: Call,
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> list[Tensor]:
    """`mode` is 0 for sums, 1 for means and 2 for maxima. Our gradient needs none of the later results."""
    count, width = offsets.shape[0] - include_last_offset, weight.shape[1]
    is_padded = call.name == "embedding_bag" or padding_idx != -1  # The others say so for no padding.
    bags = _bags(call, indices, offsets, weight.shape[0], padding_idx if is_padded else None)
    rows = embedding(call, weight, indices).widened()
    rows = rows if per_sample_weights is None else rows * unsqueeze(per_sample_weights.widened(), 1)
    first = full(call.builder, (count, width), least_of(rows.dtype) if mode == 2 else 0, rows.dtype)
    result = scatter_at(first, {0: bags}, rows, partial(compute, "max" if mode == 2 else "add"))
    sizes = _sizes_of_bags(call, bags, count)
    return [where(sizes > 0, result / sizes if mode == 1 else result, 0), *map(call.zeros, (1, 2, 3))]


@RULES.add("_embedding_bag_backward")
def embedding_bag_gradient(call: Call, slope: Tensor, indices: Tensor, offsets: Tensor, *more: Any) -> Tensor:
    rows, is_scaled, mode, _, factors, padding_idx = (*more, -1)[3:9]
    if is_scaled or mode == 2:
        raise UnsupportedError("it is supported for sums and means, without scale_grad_by_freq")
    bags = _bags(call, indices, offsets, rows, None if padding_idx == -1 else padding_idx)
    slope = slope.widened() / _sizes_of_bags(call, bags, slope.shape[0]) if mode else slope.widened()
    shares = (
        take(slope, 0, bags) if factors is None else take(slope, 0, bags) * unsqueeze(call.wide(factors), 1)
    )
    is_used = (bags >= 0) & (bags < size_as(bags, slope.shape[0]))
    return scatter_at(call.zeros(0).widened(), {0: where(is_used, indices, -1)}, shares, Tensor.__add__)


@RULES.add("segment_reduce")
def segment_reduce(
    call: Call,
    x: Tensor,
    reduce: str,
    lengths: Any = None,
    offsets: Any = None,
    axis: int = 0,
    initial: Number | None = None,
    **_: Any,
) -> Tensor:
    axis, opcode = axis % x.rank, _COMBINERS[reduce]
    edges = (cumulative(lengths, "add", -1).pad(-1, 1, 0) if offsets is None else offsets).to(DType.I64)
    grid = full(call.builder, x.shape[: axis + 1], 0, DType.I64)
    segments = search_sorted(edges, grid.iota(axis, DType.I64), is_right=True) - 1
    places = {**{n: grid.iota(n) for n in range(axis)}, axis: segments}
    first = call.wide(identity(opcode, x.dtype) if initial is None else initial).broadcast(call.shape)
    result = scatter_at(first, places, x, partial(compute, opcode))
    if reduce != "mean":
        return result
    counts = scatter_at(first.like(0), places, call.wide(1), Tensor.__add__)
    return result / (counts if initial is None else counts.apply("max", 1))


@RULES.add("nonzero", "masked_select", "_unique2", "unique_dim", "unique_consecutive", "bincount")
@RULES.add("nonzero_numpy", "argwhere", "where.default", "_unique")
def data_dependent(call: Call, *arguments: Any, **options: Any) -> Tensor:
    raise UnsupportedError(DEPENDS_ON_DATA)
