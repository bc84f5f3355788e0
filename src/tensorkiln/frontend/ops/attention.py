"""Scaled dot-product attention, over [..., position, feature]."""

from __future__ import annotations

import math

import numpy as np

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.ops.movement import swap_axes
from tensorkiln.frontend.ops.products import matmul
from tensorkiln.frontend.ops.reductions import reduce
from tensorkiln.frontend.ops.tensor import Operand, Tensor, full, where


def scores_of(query: Tensor, key: Tensor, scale: Operand, mask: Tensor | None, is_causal: bool) -> Tensor:
    """A mask of booleans says what to keep, and any other is added. Causal masks start at the top left."""
    scores = by_head(query, swap_axes(key, -1, -2)) * scale
    if is_causal:
        plane = full(query.builder, scores.shape[-2:], 0, DType.I32)
        scores = where(plane.iota(0) >= plane.iota(1), scores, -math.inf)
    if mask is None:
        return scores
    return where(mask, scores, -math.inf) if mask.dtype is DType.BOOL else scores + mask.to(scores.dtype)


def weights_of(scores: Tensor) -> Tensor:
    """Their softmax, but zeros for a row that is masked throughout."""
    top = scores.fold("max", float(np.finfo(scores.dtype.numpy).min), [-1], keep=True)
    powers = (scores - top).apply("exp")
    return powers * (1 / reduce(powers, "add", [-1], keep=True).apply("max", 1))


def by_head(rows: Tensor, shared: Tensor) -> Tensor:
    """Their product, in f32 at least. If `shared` has fewer heads, each serves a run of the others."""
    dtype = rows.dtype.wide
    if min(rows.rank, shared.rank) < 3 or shared.shape[-3] in (1, rows.shape[-3]) or rows.shape[-3] == 1:
        return matmul(rows, shared, dtype)
    *batch, heads, height, depth = rows.shape
    grouped = rows.reshape((*batch, shared.shape[-3], heads // shared.shape[-3], height, depth))
    result = matmul(grouped, shared.reshape((*shared.shape[:-2], 1, *shared.shape[-2:])), dtype)
    return result.reshape((*result.shape[:-4], heads, *result.shape[-2:]))
