"""`scaled_dot_product_attention`, and the pair of ops that it becomes for training."""

from __future__ import annotations

from tensorkiln.frontend.ops.attention import by_head, scores_of, weights_of
from tensorkiln.frontend.ops.movement import swap_axes, unsqueeze
from tensorkiln.frontend.ops.products import matmul
from tensorkiln.frontend.ops.reductions import log_sum_exp
from tensorkiln.frontend.ops.tensor import Tensor, where
from tensorkiln.frontend.pytorch.numbers import Number, calculate
from tensorkiln.frontend.pytorch.rules.random import dropout
from tensorkiln.frontend.pytorch.table import Call, Rules

RULES = Rules()


def _scale(call: Call, query: Tensor, scale: Number | None) -> Tensor:
    return call.wide(calculate(call.builder, "pow", query.shape[-1] or 1, -0.5) if scale is None else scale)


@RULES.add("scaled_dot_product_attention")
def attention(
    call: Call,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: Number | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    weights = weights_of(scores_of(query, key, _scale(call, query, scale), attn_mask, is_causal))
    return by_head(dropout(call, weights, dropout_p, True)[0], value)


@RULES.add("_scaled_dot_product_flash_attention_for_cpu")
def forward(
    call: Call,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    scale: Number | None = None,
) -> list[Tensor]:
    scores = scores_of(query, key, _scale(call, query, scale), attn_mask, is_causal)
    totals = log_sum_exp(scores, [-1])
    return [by_head(weights_of(scores), value), where(totals.equal(-float("inf")), 0, totals)]


@RULES.add("_scaled_dot_product_flash_attention_for_cpu_backward")
def backward(
    call: Call,
    slope: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    result: Tensor,
    totals: Tensor,
    dropout_p: float,
    is_causal: bool,
    attn_mask: Tensor | None = None,
    scale: Number | None = None,
) -> list[Tensor]:
    factor = _scale(call, query, scale)
    weights = (scores_of(query, key, factor, attn_mask, is_causal) - unsqueeze(totals, -1)).apply("exp")
    common = (slope.widened() * result.widened()).sum(-1, keep=True)
    of_scores = weights * (by_head(slope, swap_axes(value, -1, -2)) - common) * factor

    def for_shared_heads(left: Tensor, right: Tensor) -> Tensor:
        batch, heads, height, _ = left.shape
        left, right = (
            x.reshape([batch, key.shape[1], heads // key.shape[1] * height, x.shape[3]])
            for x in (left, right)
        )
        return matmul(swap_axes(left, -1, -2), right, weights.dtype)

    return [by_head(of_scores, key), for_shared_heads(of_scores, query), for_shared_heads(weights, slope)]
