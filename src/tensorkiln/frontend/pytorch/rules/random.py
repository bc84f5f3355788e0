"""ATen's ops that draw random numbers. Only `torch.compile` has a seed for them, from PyTorch's generator."""

from __future__ import annotations

import math
from typing import Any

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.ops.bits import FRACTION_BITS
from tensorkiln.frontend.ops.random_bits import fraction_of
from tensorkiln.frontend.ops.reductions import cumulative
from tensorkiln.frontend.ops.sorting import search_sorted, sorted_order
from tensorkiln.frontend.ops.tensor import Tensor
from tensorkiln.frontend.pytorch.numbers import Number
from tensorkiln.frontend.pytorch.table import Call, Rules
from tensorkiln.ir.index import Index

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
    standard = (-2 * (1 - radius).apply("log")).apply("sqrt") * (2 * math.pi * turn).apply("cos")
    return call.wide(mean) + call.wide(std) * standard


@RULES.add("normal_functional")
def normal_like(call: Call, x: Tensor, mean: Number = 0, std: Number = 1, generator: Any = None) -> Tensor:
    return normal(call, mean=mean, std=std)


@RULES.add("multinomial")
def multinomial(
    call: Call, x: Tensor, count: Index, replacement: bool = False, generator: Any = None
) -> Tensor:
    x = x.to(DType.F64)
    if replacement:
        ends, shares = cumulative(x, "add", -1), 1 - fraction_of(call.draw(call.shape), DType.F64)
        return search_sorted(ends, shares * ends.fold("max", 0, [-1], keep=True), is_right=False)
    waits = -(1 - fraction_of(call.draw(x.shape), DType.F64)).apply("log") / x  # The first to come win.
    return sorted_order(waits, -1, count=count)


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
