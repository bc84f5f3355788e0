"""ATen's ops that draw random numbers. Only `torch.compile` has a seed for them, from PyTorch's generator."""

from __future__ import annotations

import math
from typing import Any

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.ops.bits import FRACTION_BITS
from tensorkiln.frontend.ops.random_bits import fraction_of
from tensorkiln.frontend.ops.sorting import sorted_order
from tensorkiln.frontend.ops.tensor import Tensor
from tensorkiln.frontend.pytorch.numbers import Number
from tensorkiln.frontend.pytorch.table import Call, Rules

RULES = Rules()


@RULES.add("dropout", "native_dropout")
def dropout(call: Call, x: Tensor, p: float, train: bool | None) -> list[Tensor]:
    if train is False or p == 0:
        return [x, x.like(1).unequal(0)] if len(call.results) > 1 else [x]
    is_kept = fraction_of(call.draw(x.shape), DType.F32) >= p
    return [x.widened() * is_kept.to(x.dtype.wide) * (1 / (1 - p) if p < 1 else 0), is_kept]


@RULES.add("rand", "rand_like")
def uniform(call: Call, *_: Any) -> Tensor:
    digits = FRACTION_BITS[call.dtype] + 1  # With more, rounding could reach 1.
    return (call.draw(call.shape) >> 64 - digits).to(call.dtype.wide) * 2.0**-digits


@RULES.add("prims.uniform")
def between(call: Call, shape: Any, low: Number, high: Number, **_: Any) -> Tensor:
    return call.wide(low) + (call.wide(high) - call.wide(low)) * uniform(call)


@RULES.add("randn", "randn_like", "prims.normal")
def normal(call: Call, *_: Any, mean: Number = 0, std: Number = 1, generator: Any = None) -> Tensor:
    radius, turn = (fraction_of(call.draw(call.shape), call.dtype.wide) for _ in range(2))
    return call.wide(mean) + call.wide(std) * (-2 * (1 - radius).apply("log")).apply("sqrt") * (
        2 * math.pi * turn
    ).apply("cos")


@RULES.add("bernoulli")
def bernoulli(call: Call, x: Tensor, p: Number | None = None, generator: Any = None) -> Tensor:
    return fraction_of(call.draw(x.shape), DType.F32) < call.tensor(x if p is None else p, DType.F32)


@RULES.add("randint", "randint_like")
def integers(call: Call, *given: Any) -> Tensor:
    ends = given[1:] if call.name == "randint_like" else given[:-1]
    low, high = (call.tensor(end, DType.I64) for end in (0, *ends)[-2:])
    return low + call.draw(call.shape).apply("rem", (high - low).bitcast(DType.U64)).bitcast(DType.I64)


@RULES.add("randperm")
def permutation(call: Call, count: Any) -> Tensor:
    return sorted_order(call.draw(call.shape), 0)
