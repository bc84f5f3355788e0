"""ATen's matrix products and distances. Narrow floats are summed in f32."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorkiln.frontend.ops import products
from tensorkiln.frontend.ops.indexing import gather_at
from tensorkiln.frontend.ops.movement import counting, unsqueeze
from tensorkiln.frontend.ops.reductions import cumulative, vector_norm
from tensorkiln.frontend.ops.sorting import search_sorted
from tensorkiln.frontend.ops.tensor import Tensor, size_as
from tensorkiln.frontend.pytorch.numbers import Number
from tensorkiln.frontend.pytorch.table import Call, Rules

RULES = Rules()


@RULES.add("matmul", "mm", "bmm", "mv", "dot", "_int_mm")
def matmul(call: Call, left: Tensor, right: Tensor, *result_type: Any) -> Tensor:
    return products.matmul(left, right, call.dtype.wide)


@RULES.add("linear")
def linear(call: Call, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    y = einsum(call, "...i,oi->...o", [x, weight]) if weight.rank == 2 else matmul(call, x, weight)
    return y if bias is None else y + call.wide(bias)


@RULES.add("addmm", "addmv", "baddbmm", "addbmm")
def add_product(
    call: Call, x: Tensor, left: Tensor, right: Tensor, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    y = einsum(call, "bij,bjk->ik", [left, right]) if call.name == "addbmm" else matmul(call, left, right)
    y = y if alpha == 1 else call.wide(alpha) * y
    return y if beta == 0 else y + (call.wide(x) if beta == 1 else call.wide(beta) * call.wide(x))


@RULES.add("einsum")
def einsum(call: Call, equation: str, tensors: Sequence[Tensor], path: Any = None) -> Tensor:
    return products.einsum(equation, tensors, call.dtype.wide)


@RULES.add("bilinear")
def bilinear(call: Call, left: Tensor, right: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    y = einsum(call, "...i,oij,...j->...o", [left, weight, right])
    return y if bias is None else y + call.wide(bias)


@RULES.add("_cdist_forward", "cdist")
def distances(call: Call, left: Tensor, right: Tensor, p: float = 2, compute_mode: Any = None) -> Tensor:
    gaps = unsqueeze(left.widened(), -2) - unsqueeze(right.widened(), -3)
    return vector_norm(gaps, p, [-1]).apply("max", 0)  # Also with no coordinates.


@RULES.add("_pdist_forward", "pdist")
def pairwise_distances(call: Call, x: Tensor, p: float = 2) -> Tensor:
    rows, pairs = counting(call.builder, x.shape[0]), counting(call.builder, call.shape[0])
    last = size_as(rows, x.shape[0] - 1)
    ends = cumulative(last - rows, "add", 0)
    row = search_sorted(ends, pairs, is_right=True)
    return gather_at(distances(call, x, x, p), {0: row, 1: pairs - gather_at(ends, {0: row}) + last + 1})
