"""ONNX Runtime's fused attention. ONNX's own is compiled from its definition."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.onnx.table import Op, along, plus, require, rule
from tensorkiln.frontend.ops.attention import by_head, scores_of, weights_of
from tensorkiln.frontend.ops.indexing import checked, scatter_at, take
from tensorkiln.frontend.ops.movement import counting, split, swap_axes, unsqueeze
from tensorkiln.frontend.ops.products import matmul
from tensorkiln.frontend.ops.tensor import Tensor, concatenate, stack, where
from tensorkiln.frontend.refusals import fixed
from tensorkiln.ir.index import Index, maximum


def _heads(x: Tensor, count: Index) -> Tensor:
    """To [batch, head, position, feature], unless it is so."""
    return x if x.rank == 4 else swap_axes(x.reshape((*x.shape[:2], count, x.shape[2] // count)), 1, 2)


def _joined(x: Tensor) -> Tensor:
    batch, heads, length, depth = x.shape
    return swap_axes(x, 1, 2).reshape((batch, length, heads * depth))


def _scores(op: Op, query: Tensor, key: Tensor) -> Tensor:
    scale = op.get("scale") or 1 / math.sqrt(fixed(query.shape[-1], "the size of a head"))
    return scores_of(query, key, scale, None, False)


def _refuse_further(op: Op, inputs: Sequence[Tensor | None], *attributes: str) -> None:
    require(all(x is None for x in inputs), "one of its last optional inputs is not supported")
    for name in attributes:
        op.choice(name, 0)


def _attend(
    op: Op, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, bias: Tensor | None
) -> Tensor:
    """The queries are the last of the keys' positions."""
    scores, (batch, _, length, _), total = plus(_scores(op, query, key), bias), query.shape, key.shape[2]
    keys = counting(op.builder, total, DType.I32)
    if mask is not None:
        if mask.rank > 1:
            require(mask.rank < 4, "a mask of rank 4 is not supported")
            is_kept = (
                unsqueeze(mask, 1) if mask.rank == 3 else mask.reshape((mask.shape[0], 1, 1, mask.shape[1]))
            ) > 0
        elif mask.shape[0] == 2 * batch:
            ends, starts = (along(x, 0, 4) for x in split(mask, 0, [batch, batch]))
            is_kept = (keys < ends) & (keys >= starts)
        else:
            is_kept = keys < along(mask, 0, 4)
        scores += where(is_kept, 0, op.scalar(1, scores.dtype) * op.get("mask_filter_value", -10000.0))
    if op.get("unidirectional"):
        queries = counting(op.builder, length, DType.I32) + op.scalar(total - length, DType.I32)
        scores = where(keys <= unsqueeze(queries, 1), scores, -math.inf)
    return _joined(by_head(weights_of(scores), value))


@rule("com.microsoft.Attention", is_wide=True)
def _projected_attention(op: Op, x: Tensor, weights: Tensor, *optional: Tensor | None) -> list[Tensor]:
    bias, mask, past, score_bias = (*optional, *[None] * 4)[:4]
    _refuse_further(op, optional[4:], "do_rotary", "past_present_share_buffer")
    widths = op.get("qkv_hidden_sizes") or [weights.shape[1] // 3] * 3
    projected = split(plus(matmul(x, weights, x.dtype), bias), 2, widths)
    query, key, value = (_heads(each, op["num_heads"]) for each in projected)
    if past is not None:
        key, value = (concatenate([past.take(0, n), new], 2) for n, new in enumerate((key, value)))
    return [
        _attend(op, query, key, value, mask, score_bias),
        *([stack([key, value], 0)] if op.wants(1) else []),
    ]


@rule("com.microsoft.MultiHeadAttention", is_wide=True)
def _multiple_heads(op: Op, query: Tensor, *optional: Tensor | None) -> list[Tensor]:
    key, value, bias, mask, score_bias, past_key, past_value = (*optional, *[None] * 7)[:7]
    _refuse_further(op, optional[7:])
    require(key is not None and value is not None, "packed queries, keys and values are not supported")
    assert key is not None and value is not None
    if bias is not None:  # Keys and values that come as heads have had theirs.
        width = query.shape[2]
        pairs = zip(
            (query, key, value), split(bias, 0, [width, width, bias.shape[0] - 2 * width]), strict=True
        )
        query, key, value = (x if x.rank == 4 else x + own for x, own in pairs)
    query, key, value = (_heads(x, op["num_heads"]) for x in (query, key, value))
    if past_key is not None and past_value is not None:
        key, value = concatenate([past_key, key], 2), concatenate([past_value, value], 2)
    return [_attend(op, query, key, value, mask, score_bias), key, value]


def _rotate(x: Tensor, positions: Tensor, tables: Sequence[Tensor], is_interleaved: bool) -> Tensor:
    """Turns the first features of each head in pairs. The positions are [batch, position]."""
    at, half = checked(positions, tables[0].shape[0], False), tables[0].shape[1]
    cosine, sine = (unsqueeze(take(table, 0, at), 1) for table in tables)
    axis = -1 if is_interleaved else -2
    pairs = x.slice(3, 0, 2 * half).reshape((*x.shape[:3], *((half, 2) if is_interleaved else (2, half))))
    a, b = pairs.take(axis, 0), pairs.take(axis, 1)
    turned = stack([a * cosine - b * sine, a * sine + b * cosine], axis).reshape((*x.shape[:3], 2 * half))
    return concatenate([turned, x.slice(3, 2 * half, x.shape[3])], 3)


@rule("com.microsoft.RotaryEmbedding", is_wide=True)
def _rotary(op: Op, x: Tensor, positions: Tensor, *tables: Tensor) -> Tensor:
    _refuse_further(op, [], "is_packed_batching")
    op.choice("scale", 1.0)
    if turned := op.get("rotary_embedding_dim"):
        tables = tuple(table.slice(1, 0, turned // 2) for table in tables)
    heads = _heads(x, op.get("num_heads") or x.shape[-1] // (2 * tables[0].shape[1]))
    if positions.rank < 2:  # Only the first is given.
        positions = unsqueeze(positions.reshape(()) + counting(op.builder, heads.shape[2]), 0)
    y = _rotate(heads, positions, tables, op.get("interleaved"))
    return y if x.rank == 4 else _joined(y)


@rule("com.microsoft.GroupQueryAttention", needs=[6], is_wide=True)
def _grouped_queries(op: Op, query: Tensor, *given: Tensor | None) -> list[Tensor]:
    key, value, past_key, past_value, lasts, total, cosines, sines, positions, bias = (*given, *[None] * 10)[
        :10
    ]
    _refuse_further(op, given[10:], "sliding_window_cache", "kv_cache_bit_width", "qk_output")
    require(op.get("smooth_softmax") != 1 and op.get("causal", 1), "only plain causal attention is supported")
    assert lasts is not None
    heads, shared = op["num_heads"], op["kv_num_heads"]
    if key is None or value is None:
        query, key, value = split(_heads(query, heads + 2 * shared), 1, [heads, shared, shared])
    query, key, value = _heads(query, heads), _heads(key, shared), _heads(value, shared)
    batch, _, length, _ = query.shape
    # Each row's new positions follow its own past. A first prompt may be padded on the right.
    ends = lasts.reshape((batch, 1)).to(DType.I64) + 1
    at = (ends - op.scalar(length)).apply("max", 0) + counting(op.builder, length)
    if op.get("do_rotary"):
        assert cosines is not None and sines is not None
        turns = at if positions is None else positions
        query, key = (_rotate(x, turns, (cosines, sines), op.get("rotary_interleaved")) for x in (query, key))
    (room,) = op.sizes(total)

    def cached(past: Tensor | None, new: Tensor) -> Tensor:
        past = new.slice(2, 0, 0) if past is None else past
        grown = past.pad(2, 0, op.builder.sizes.simplify(maximum(room - past.shape[2], 0)))
        return scatter_at(grown, {0: at.iota(0), 2: checked(at, grown.shape[2], False)}, swap_axes(new, 1, 2))

    key, value = cached(past_key, key), cached(past_value, value)
    scores = _scores(op, query, key.slice(2, 0, room))
    if cap := op.get("softcap"):
        scores = (scores / cap).apply("tanh") * cap
    keys, own = counting(op.builder, room), at.reshape((batch, 1, length, 1))
    is_seen = (keys <= own) & (keys < along(ends, 0, 4))
    if (window := op.get("local_window_size", -1)) >= 0:
        is_seen &= keys > own - window
    weights = weights_of(where(is_seen, plus(scores, bias), -math.inf))
    return [_joined(by_head(weights, value.slice(2, 0, room))), key, value]
