"""ATen's ops that make tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.ops.movement import counting, evenly_spaced
from tensorkiln.frontend.ops.tensor import Tensor, full
from tensorkiln.frontend.pytorch.numbers import Number, as_tensor
from tensorkiln.frontend.pytorch.table import Call, Rules
from tensorkiln.ir.index import Index, Sum, ceil_divide

RULES = Rules()


@RULES.add("full", "prims.full")
def filled(call: Call, size: Sequence[Index], fill_value: Number) -> Tensor:
    return call.tensor(fill_value).broadcast(size)


@RULES.add("zeros", "ones", "empty", "empty_strided", "empty_permuted", "_efficientzerotensor")
@RULES.add("prims.empty", "prims.empty_strided", "prims.empty_permuted")
def blank(call: Call, size: Sequence[Index], *layout: Any, **_: Any) -> Tensor:
    return filled(call, size, int(call.name == "ones"))


@RULES.add("new_zeros", "new_ones", "new_empty", "new_empty_strided", "new_full")
def new(call: Call, model: Tensor, size: Sequence[Index], *more: Any) -> Tensor:
    return filled(call, size, more[0] if call.name == "new_full" else int(call.name == "new_ones"))


@RULES.add("zeros_like", "ones_like", "empty_like", "zero")
def blank_like(call: Call, model: Tensor) -> Tensor:
    return filled(call, model.shape, int(call.name == "ones_like"))


@RULES.add("full_like", "fill", "copy", "prims.fill", "prims.full_like")
def fill(call: Call, model: Tensor, value: Number, non_blocking: bool = False) -> Tensor:
    value = call.tensor(value)
    return value.reshape(value.shape[max(value.rank - model.rank, 0) :]).broadcast(model.shape)


@RULES.add("arange")
def arange(call: Call, *numbers: Number) -> Tensor:
    start, end, step = (0, numbers[0], 1) if len(numbers) == 1 else (*numbers, 1)[:3]
    if isinstance(start, int | Sum) and isinstance(end, int | Sum) and isinstance(step, int):
        count = ceil_divide(end - start, step) if step > 0 else ceil_divide(start - end, -step)
    else:
        (count,) = call.shape
    dtype = DType.I64 if call.dtype.is_integer else DType.F64
    return call.tensor(start, dtype) + call.tensor(step, dtype) * counting(call.builder, count, dtype)


@RULES.add("prims.iota")
def iota(call: Call, length: Index, start: Number, step: Number) -> Tensor:
    return as_tensor(call.builder, start) + as_tensor(call.builder, step) * counting(call.builder, length)


@RULES.add("linspace.default")
def linspace(call: Call, start: Number, end: Number, steps: Index) -> Any:
    if call.dtype.is_complex:
        return NotImplemented
    return evenly_spaced(call.tensor(start).to(DType.F64), call.tensor(end).to(DType.F64), steps)


@RULES.add("eye")
def eye(call: Call, rows: Index, columns: Index | None = None) -> Tensor:
    plane = full(call.builder, (rows, rows if columns is None else columns), 0, DType.I32)
    return plane.iota(0).equal(plane.iota(1))
