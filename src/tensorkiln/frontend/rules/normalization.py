"""Batch normalisation, as the specification decomposes it."""

from __future__ import annotations

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.ops.tensor import Tensor
from tensorkiln.frontend.reading.program import Instruction
from tensorkiln.frontend.translator import Rules, Translator
from tensorkiln.ir.index import product

RULES = Rules()


class _Features:
    """Moves between a tensor and its per-feature statistics."""

    def __init__(self, op: Instruction, x: Tensor) -> None:
        self.x, self._axis, self._epsilon = x.widened(), op.value("feature_index"), op.value("epsilon")
        self._others = [axis for axis in range(x.rank) if axis != self._axis]
        self.count = Tensor(x.builder, x.builder.size(product(x.shape[i] for i in self._others), DType.I64))

    def spread(self, statistic: Tensor) -> Tensor:
        return statistic.widened().broadcast(self.x.shape, [self._axis])

    def sum(self, x: Tensor) -> Tensor:
        return x.sum(*self._others)

    def mean(self, x: Tensor) -> Tensor:
        return self.sum(x) / self.count.to(x.dtype)

    def over_deviation(self, x: Tensor, variance: Tensor) -> Tensor:
        return x / self.spread((variance.widened() + self._epsilon).apply("sqrt"))

    def normalized(self, mean: Tensor, variance: Tensor) -> Tensor:
        return self.over_deviation(self.x - self.spread(mean), variance)


@RULES.add("batch_norm_inference")
def inference(
    translator: Translator,
    op: Instruction,
    x: Tensor,
    scale: Tensor,
    offset: Tensor,
    mean: Tensor,
    variance: Tensor,
) -> Tensor:
    features = _Features(op, x)
    return (features.normalized(mean, variance) * features.spread(scale) + features.spread(offset)).to(
        x.dtype
    )


@RULES.add("batch_norm_training")
def training(
    translator: Translator, op: Instruction, x: Tensor, scale: Tensor, offset: Tensor
) -> list[Tensor]:
    features = _Features(op, x)
    mean = features.mean(features.x)
    variance = features.mean((features.x - features.spread(mean)).squared_magnitude())
    return [
        inference(translator, op, x, scale, offset, mean, variance),
        mean.to(x.dtype),
        variance.to(x.dtype),
    ]


@RULES.add("batch_norm_grad")
def gradient(
    translator: Translator,
    op: Instruction,
    x: Tensor,
    scale: Tensor,
    mean: Tensor,
    variance: Tensor,
    slope: Tensor,
) -> list[Tensor]:
    features, slope = _Features(op, x), slope.widened()
    normalized = features.normalized(mean, variance)
    shared = features.spread(features.mean(slope)) + normalized * features.spread(
        features.mean(slope * normalized)
    )
    of_x = features.over_deviation((slope - shared) * features.spread(scale), variance)
    return [result.to(x.dtype) for result in (of_x, features.sum(slope * normalized), features.sum(slope))]
