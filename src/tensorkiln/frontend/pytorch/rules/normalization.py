"""ATen's normalisation layers. Those that learn statistics are left to PyTorch's decompositions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkiln.frontend.ops.reductions import mean, standardize
from tensorkiln.frontend.ops.tensor import Tensor
from tensorkiln.frontend.pytorch.rules.convolutions import by_channel
from tensorkiln.frontend.pytorch.table import Call, Rules
from tensorkiln.ir.index import Index

RULES = Rules()


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight.to(x.dtype)
    return x if bias is None else x + bias.to(x.dtype)


def _by_channel(x: Tensor, *values: Tensor | None) -> list[Any]:
    return [None if each is None else by_channel(each, x.rank) for each in values]


@RULES.add("layer_norm", "native_layer_norm")
def layer_norm(
    call: Call,
    x: Tensor,
    shape: Sequence[Index],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *_: Any,
) -> list[Tensor]:
    y, *statistics = standardize(x.widened(), range(-len(shape), 0), eps)
    return [_affine(y, weight, bias), *statistics]


@RULES.add("rms_norm")
def rms_norm(
    call: Call, x: Tensor, shape: Sequence[Index], weight: Any = None, eps: float | None = None
) -> Tensor:
    x = x.widened()
    eps = float(np.finfo(x.value.dtype.numpy).eps) if eps is None else eps
    power = mean(x.squared_magnitude(), range(-len(shape), 0), keep=True)
    return _affine(x * (power + eps).apply("rsqrt"), weight, None)


@RULES.add("group_norm")
def group_norm(
    call: Call, x: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> list[Tensor]:
    grouped = x.widened().reshape([x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]])
    y, *statistics = standardize(grouped, range(2, grouped.rank), eps)
    return [
        _affine(y.reshape(x.shape), *_by_channel(x, weight, bias)),
        *(each.reshape(y.shape[:2]) for each in statistics),
    ]


@RULES.add("native_group_norm")
def native_group_norm(call: Call, x: Tensor, weight: Any, bias: Any, *more: Any) -> list[Tensor]:
    return group_norm(call, x, more[3], weight, bias, more[4])


@RULES.add("batch_norm", "_native_batch_norm_legit_no_training")
def batch_norm(call: Call, x: Tensor, weight: Any, bias: Any, middle: Any, variance: Any, *more: Any) -> Any:
    is_learning, _, eps = more[:3] if call.name == "batch_norm" else (False, *more)
    if is_learning:
        return NotImplemented
    weight, bias, middle, variance = _by_channel(x, weight, bias, middle, variance)
    scale = _affine((variance + eps).apply("rsqrt"), weight, None)
    return [
        _affine(x.widened(), scale, _affine(-middle * scale, None, bias)),
        *map(call.zeros, range(1, len(call.results))),
    ]
