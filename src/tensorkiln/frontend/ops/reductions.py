"""Combines the elements along axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.ops.arithmetic import compute
from tensorkiln.frontend.ops.tensor import Operand, Tensor, full, regroup, size_as, sizes_of, where
from tensorkiln.ir.graph import Value
from tensorkiln.ir.index import bounds, product
from tensorkiln.ir.opcodes import Opcode


def least_of(dtype: DType) -> int | float:
    return -math.inf if dtype.is_float else dtype.limits[0]


def greatest_of(dtype: DType) -> int | float:
    return math.inf if dtype.is_float else dtype.limits[1]


def identity(opcode: Opcode, dtype: DType) -> int | float:
    if opcode in ("max", "min"):
        return least_of(dtype) if opcode == "max" else greatest_of(dtype)
    return int(opcode in ("mul", "and"))


def _combiner(
    x: Tensor, combine: Opcode | Callable[[Tensor, Tensor], Tensor]
) -> Callable[..., Sequence[Value]]:
    function = partial(compute, combine) if isinstance(combine, str) else combine
    return lambda *values: function(*regroup([x, x], values)).parts


def reduce(x: Tensor, opcode: Opcode, axes: Sequence[int], keep: bool = False) -> Tensor:
    """With `keep`, the axes stay with size 1. "max" and "min" keep a NaN."""
    if not axes:
        return x
    folded, first = [axis % x.rank for axis in axes], full(x.builder, (), identity(opcode, x.dtype), x.dtype)
    result = Tensor(x.builder, *x.builder.reduce(x.parts, first.parts, folded, _combiner(x, opcode)))
    kept = [1 if axis in folded else size for axis, size in enumerate(x.shape)]
    return result.reshape(kept) if keep else result


def cumulative(
    x: Tensor,
    combine: Opcode | Callable[[Tensor, Tensor], Tensor],
    axis: int,
    is_reversed: bool = False,
    initial: float = 0,
) -> Tensor:
    """`initial` is the identity of a combiner that is no opcode."""
    first = full(x.builder, (), identity(combine, x.dtype) if isinstance(combine, str) else initial, x.dtype)
    return Tensor(
        x.builder, *x.builder.scan(x.parts, first.parts, axis % x.rank, is_reversed, _combiner(x, combine))
    )


def mean(x: Tensor, axes: Sequence[int], keep: bool = False) -> Tensor:
    return reduce(x, "add", axes, keep) / size_as(x, product(x.shape[axis] for axis in axes))


def vector_norm(x: Tensor, order: float, axes: Sequence[int], keep: bool = False) -> Tensor:
    if math.isinf(order):
        return reduce(abs(x), "max" if order > 0 else "min", axes, keep)
    if order in (0, 1):
        return reduce(abs(x) if order else x.unequal(0).to(x.value.dtype), "add", axes, keep)
    if order == 2:
        return reduce(x.squared_magnitude(), "add", axes, keep).apply("sqrt")
    return reduce(abs(x).apply("pow", order), "add", axes, keep).apply("pow", 1 / order)


def place_of_extreme(
    x: Tensor, opcode: Opcode, axis: int, keep: bool = False, is_last: bool = False
) -> Tensor:
    """The first or last position of the "max" or "min", which is any NaN. An i64."""
    x = x.widened()
    sizes_of(x).require_at_most(1, x.shape[axis])
    counter = DType.I64 if isinstance(x.shape[axis], int) and bounds(x.shape[axis])[1] >> 31 else DType.I32
    choice: Opcode = "max" if is_last else "min"
    is_extreme = x.equal(reduce(x, opcode, [axis], keep=True)) | x.unequal(x)
    return reduce(
        where(is_extreme, x.iota(axis, counter), identity(choice, counter)), choice, [axis], keep
    ).to(DType.I64)


def softmax(x: Tensor, axes: Sequence[int]) -> Tensor:
    powers = (x - reduce(x, "max", axes, keep=True)).apply("exp")
    return powers / reduce(powers, "add", axes, keep=True)


def log_softmax(x: Tensor, axes: Sequence[int]) -> Tensor:
    shifted = x - reduce(x, "max", axes, keep=True)
    return shifted - reduce(shifted.apply("exp"), "add", axes, keep=True).apply("log")


def log_sum_exp(x: Tensor, axes: Sequence[int], keep: bool = False) -> Tensor:
    top = reduce(x, "max", axes, keep=True)
    top = where(abs(top) < math.inf, top, 0)
    total = reduce((x - top).apply("exp"), "add", axes, keep).apply("log")
    return total + top.reshape(total.shape)


def standardize(x: Tensor, axes: Sequence[int], epsilon: Operand) -> tuple[Tensor, Tensor, Tensor]:
    """To a mean of 0 and a variance of 1. Then the mean and the scale, with the axes kept."""
    middle = mean(x, axes, keep=True)
    scale = (mean((x - middle).squared_magnitude(), axes, keep=True) + epsilon).apply("rsqrt")
    return (x - middle) * scale, middle, scale
