"""Normalisations, with those that ONNX Runtime's optimiser fuses."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.onnx.rules.indexing import gather
from tensorkiln.frontend.onnx.table import Op, along, plus, require, rule
from tensorkiln.frontend.onnx.tensors import dtype_of
from tensorkiln.frontend.ops.movement import move_axis, repeat_each
from tensorkiln.frontend.ops.reductions import mean, standardize, vector_norm
from tensorkiln.frontend.ops.tensor import Tensor, full, where
from tensorkiln.frontend.ops.windows import Pooling

_FUSED_EPSILON = 1e-12


@rule("LayerNormalization")
def _layer(op: Op, x: Tensor, scale: Tensor, bias: Tensor | None = None) -> list[Tensor]:
    y, *moments = standardize(x.widened(), range(op.axis(x.rank), x.rank), op["epsilon"])
    y = plus(y * scale.widened(), bias).to(x.dtype)
    return [y, *(moment.to(dtype_of(op["stash_type"])) for moment in moments)]


def inverse_rms(x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    return (mean(x * x, axes, keep=True) + epsilon).apply("rsqrt")


@rule("RMSNormalization", "SimplifiedLayerNormalization")
def _root_mean_square(op: Op, x: Tensor, scale: Tensor) -> list[Tensor]:
    x = x.widened()
    factor = inverse_rms(x, range(op.axis(x.rank, -1), x.rank), op.get("epsilon", 1e-5))
    return [(x * factor * scale.to(x.dtype)).to(scale.dtype), factor]


@rule("com.microsoft.SkipLayerNormalization", is_wide=True)
def _skip_layer(
    op: Op, x: Tensor, skip: Tensor, scale: Tensor, shift: Tensor | None = None, bias: Tensor | None = None
) -> list[Tensor | None]:
    x = plus(x + skip, bias)
    return [plus(standardize(x, [-1], op.get("epsilon", _FUSED_EPSILON))[0] * scale, shift), None, None, x]


@rule("com.microsoft.SkipSimplifiedLayerNormalization", is_wide=True)
def _skip_rms(
    op: Op, x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None
) -> list[Tensor | None]:
    x = plus(x + skip, bias)
    return [x * inverse_rms(x, [-1], op.get("epsilon", _FUSED_EPSILON)) * scale, None, None, x]


@rule("com.microsoft.EmbedLayerNormalization")
def _embed(
    op: Op,
    tokens: Tensor,
    segments: Tensor | None,
    words: Tensor,
    places: Tensor,
    kinds: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
) -> list[Tensor]:
    batch, length = tokens.shape
    x = gather(op, words, 0, tokens).widened()
    x = plus(x, places.slice(0, 0, length) if positions is None else gather(op, places, 0, positions))
    x = x if kinds is None or segments is None else plus(x, gather(op, kinds, 0, segments))
    y = plus(standardize(x, [-1], op.get("epsilon", _FUSED_EPSILON))[0] * scale.widened(), shift)
    lengths = full(op.builder, [batch], 0, DType.I32) if mask is None else mask.equal(1).to(DType.I32).sum(1)
    return [y.to(words.dtype), lengths, x.to(words.dtype)]


@rule("BatchNormalization")
def _batch(op: Op, given: Tensor, *parameters: Tensor) -> list[Tensor]:
    x, running = given.widened(), []
    scale, bias, middle, variance = (along(each.to(x.dtype), 1, x.rank) for each in parameters)
    if op.get("training_mode"):
        axes, before = [0, *range(2, x.rank)], (middle, variance)
        middle = mean(x, axes, keep=True)
        variance = mean((x - middle).squared_magnitude(), axes, keep=True)
        running = [
            (old * op["momentum"] + new * (1 - op["momentum"])).reshape(model.shape).to(model.dtype)
            for old, new, model in zip(before, (middle, variance), parameters[2:], strict=True)
        ]
    y = (x - middle) * (scale / (variance + op["epsilon"]).apply("sqrt")) + bias
    return [y.to(given.dtype), *running]


@rule("InstanceNormalization", "GroupNormalization", is_wide=True)
def _group(op: Op, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    batch, channels, *rest = x.shape
    groups = op.get("num_groups", channels)
    each = channels // groups if "num_groups" in op.attributes else 1
    y = standardize(x.reshape((batch, groups, each, *rest)), range(2, x.rank + 1), op["epsilon"])[0]
    if op.version == 18:  # It had one for each group.
        scale, bias = (repeat_each(vector, 0, each) for vector in (scale, bias))
    return y.reshape(x.shape) * along(scale, 1, x.rank) + along(bias, 1, x.rank)


@rule("LpNormalization", is_wide=True)
def _unit(op: Op, x: Tensor) -> Tensor:
    length = vector_norm(x, op.choice("p", 2, 1), [op.axis(x.rank)], True)
    return where(length.equal(0), 0, x / length)


@rule("LRN", is_wide=True)
def _local_response(op: Op, x: Tensor) -> Tensor:
    size, squares = op["size"], move_axis(x * x, 1, -1)
    require(size > 0, "its size must be positive")
    sums = Pooling(squares, [size], [1], [1], [(size - 1) // 2], [size // 2], False).fold(squares, "add", 0)
    return x / move_axis(sums * (op["alpha"] / size) + op["bias"], -1, 1).apply("pow", op["beta"])
