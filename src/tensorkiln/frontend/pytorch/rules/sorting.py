"""ATen's ops that order elements. Any NaN is the greatest."""

from __future__ import annotations

from typing import Any

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.ops.arithmetic import is_nan
from tensorkiln.frontend.ops.indexing import take_along
from tensorkiln.frontend.ops.movement import squeeze
from tensorkiln.frontend.ops.reductions import cumulative, place_of_extreme
from tensorkiln.frontend.ops.sorting import search_sorted, sort_along
from tensorkiln.frontend.ops.tensor import Tensor, size_as, where
from tensorkiln.frontend.pytorch.numbers import Number
from tensorkiln.frontend.pytorch.table import Call, Rules, common_type, with_an_axis
from tensorkiln.ir.index import Index

RULES = Rules()


def _sorted(x: Tensor, dim: int, is_descending: bool = False, count: Index | None = None) -> list[Tensor]:
    return sort_along(x, dim, is_descending, count) if x.rank else [x, x.like(0)]


@RULES.add("sort")
def sort(call: Call, x: Tensor, dim: int = -1, descending: bool = False, stable: Any = None) -> list[Tensor]:
    return _sorted(x, dim, descending)


@RULES.add("topk")
def top_k(call: Call, x: Tensor, k: Index, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    return _sorted(x, dim, largest, k)


def _ranked(x: Tensor, dim: int, rank: Tensor, keeps: bool) -> list[Tensor]:
    """The element of that rank in each row, and its position."""
    if not x.rank:
        return _sorted(x, dim)
    rank = rank.broadcast([1 if axis == dim % x.rank else size for axis, size in enumerate(x.shape)])
    found = [take_along(part, dim, rank) for part in _sorted(x, dim)]
    return found if keeps else [squeeze(part, [dim]) for part in found]


@RULES.add("kthvalue")
def kth_value(call: Call, x: Tensor, k: Index, dim: int = -1, keepdim: bool = False) -> list[Tensor]:
    return _ranked(x, dim, call.tensor(k - 1, DType.I64), keepdim)


@RULES.add("median", "nanmedian")
def median(call: Call, x: Tensor, dim: int | None = None, keepdim: bool = False) -> list[Tensor]:
    if dim is None and 0 in x.shape:
        return [call.tensor(float("nan"))]
    x, dim = (x.reshape([x.value.size]), 0) if dim is None else (x, dim)
    row = with_an_axis(x)
    count = (~is_nan(row)).to(DType.I64).sum(dim, keep=True)
    middle = ((count - 1) >> 1).apply("max", 0)
    keeps_nan = (count < size_as(count, row.shape[dim])) & (call.name == "median")
    return _ranked(x, dim, where(keeps_nan, count, middle), keepdim)


@RULES.add("mode")
def mode(call: Call, x: Tensor, dim: int = -1, keepdim: bool = False) -> list[Tensor]:
    """The least of the commonest values, at its last position."""
    values = _sorted(with_an_axis(x), dim)[0]
    at = values.iota(dim, DType.I64)
    starts = cumulative(where(values.equal(take_along(values, dim, at - 1)), 0, at), "max", dim)
    return _ranked(x, dim, place_of_extreme(at - starts, "max", dim, keep=True), keepdim)


@RULES.add("searchsorted")
def searchsorted(
    call: Call,
    rows: Tensor,
    x: Number,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    dtype = common_type(*call.examples[:2])
    rows = rows if sorter is None else take_along(rows, -1, sorter)
    return search_sorted(call.tensor(rows, dtype), call.tensor(x, dtype), right or side == "right")


@RULES.add("bucketize")
def bucketize(
    call: Call, x: Number, boundaries: Tensor, out_int32: bool = False, right: bool = False
) -> Tensor:
    return searchsorted(call, boundaries, x, right=right)
