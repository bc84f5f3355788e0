"""Reads and writes at positions that tensors hold."""

from __future__ import annotations

from collections.abc import Callable

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.onnx.table import Op, along, require, rule, within
from tensorkiln.frontend.ops import indexing
from tensorkiln.frontend.ops.arithmetic import floor_divide, floored_remainder
from tensorkiln.frontend.ops.indexing import Combine, checked
from tensorkiln.frontend.ops.movement import counting, unsqueeze
from tensorkiln.frontend.ops.sorting import sort_along
from tensorkiln.frontend.ops.tensor import Tensor, where
from tensorkiln.frontend.refusals import fixed


@rule("Gather")
def _gather(op: Op, x: Tensor, positions: Tensor) -> Tensor:
    return gather(op, x, op.axis(x.rank), positions)


def gather(op: Op, x: Tensor, axis: int, positions: Tensor) -> Tensor:
    at, length = op.number(positions), x.shape[axis]
    if not isinstance(at, int):
        return indexing.take(x, axis, checked(positions, length, True))
    op.builder.sizes.require_at_most(max(at + 1, -at), length)
    shape = (*x.shape[:axis], *positions.shape, *x.shape[axis + 1 :])
    return x.take(axis, at + length if at < 0 else at).reshape(shape)


def _along_axis(op: Op, x: Tensor, positions: Tensor) -> tuple[int, Tensor]:
    axis = op.axis(x.rank)
    for other, (size, limit) in enumerate(zip(positions.shape, x.shape, strict=True)):
        if other != axis:
            op.builder.sizes.require_at_most(size, limit)
    return axis, checked(positions, x.shape[axis], True)


@rule("GatherElements")
def _gather_elements(op: Op, x: Tensor, positions: Tensor) -> Tensor:
    return indexing.take_along(x, *_along_axis(op, x, positions))


def _tuples(op: Op, x: Tensor, tuples: Tensor, batch: int = 0) -> dict[int, Tensor]:
    """By axis, from the last axis of `tuples`."""
    count = fixed(tuples.shape[-1], "the last size of the indices")
    require(
        0 <= batch < tuples.rank and 0 < count <= x.rank - batch, "the indices do not fit the data's rank"
    )
    for axis in range(batch):
        op.builder.sizes.require_equal(x.shape[axis], tuples.shape[axis])
    own = {batch + n: checked(tuples.take(-1, n), x.shape[batch + n], True) for n in range(count)}
    return {axis: own[batch].iota(axis) for axis in range(batch)} | own


@rule("GatherND")
def _gather_tuples(op: Op, x: Tensor, tuples: Tensor) -> Tensor:
    return indexing.gather_at(x, _tuples(op, x, tuples, op.get("batch_dims", 0)))


def _scatter(
    op: Op, x: Tensor, updates: Tensor, put: Callable[[Tensor, Tensor, Combine | None], Tensor]
) -> Tensor:
    reduction = op.choice("reduction", "none", "add", "mul", "max", "min", "mean")
    if reduction != "mean":
        return put(x, updates, None if reduction == "none" else lambda old, new: old.apply(reduction, new))
    dtype = DType.F64 if x.dtype.is_float else DType.I64 if x.dtype.is_signed else DType.U64
    wide, added = x.to(dtype), updates.to(dtype)  # The sum need not fit the type.
    total, count = put(wide, added, Tensor.__add__), put(wide.like(1), added.like(1), Tensor.__add__)
    return (total / count if dtype.is_float else floor_divide(total, count)).to(x.dtype)


@rule("ScatterElements", "Scatter")
def _scatter_elements(op: Op, x: Tensor, positions: Tensor, updates: Tensor) -> Tensor:
    axis, at = _along_axis(op, x, positions)
    return _scatter(op, x, updates, lambda old, new, combine: indexing.put_along(old, axis, at, new, combine))


@rule("ScatterND")
def _scatter_tuples(op: Op, x: Tensor, tuples: Tensor, updates: Tensor) -> Tensor:
    if tuples.shape[-1] == 0:  # Each tuple stands for the whole tensor.
        return _scatter_tuples(op, unsqueeze(x, 0), tuples.like(0).pad(-1, 0, 1), updates).take(0, 0)
    at = _tuples(op, x, tuples)
    return _scatter(op, x, updates, lambda old, new, combine: indexing.scatter_at(old, at, new, combine))


@rule("TensorScatter")
def _scatter_rows(op: Op, cache: Tensor, rows: Tensor, starts: Tensor | None = None) -> Tensor:
    axis = op.axis(cache.rank)
    require(axis, "the axis cannot be the batch's")
    at = counting(op.builder, rows.shape[axis]).broadcast(rows.shape[: axis + 1])
    at = at if starts is None else at + along(starts, 0, axis + 1)
    if op.choice("mode", "linear", "circular") == "circular":
        at = floored_remainder(at, op.scalar(cache.shape[axis]))
    positions = {n: at.iota(n) for n in range(axis)} | {axis: checked(at, cache.shape[axis], False)}
    return indexing.scatter_at(cache, positions, rows)


@rule("OneHot", needs=[1])
def _one_hot(op: Op, positions: Tensor, depth: Tensor, values: Tensor) -> Tensor:
    (count,), axis, at = op.sizes(depth), op.axis(positions.rank + 1), positions.to(DType.I64)
    at = unsqueeze(where(at < 0, at + op.scalar(count), at), axis)
    return where(
        at.equal(along(counting(op.builder, count), axis, at.rank)), values.take(0, 1), values.take(0, 0)
    )


@rule("ReverseSequence")
def _reverse_sequence(op: Op, x: Tensor, lengths: Tensor) -> Tensor:
    batch, time = within([op["batch_axis"], op["time_axis"]], 2)
    steps = along(counting(op.builder, x.shape[time]), time, 2)
    ends = along(checked(lengths, x.shape[time] + 1, False), batch, 2)
    at = where(steps < ends, ends - 1 - steps, steps)
    return indexing.gather_at(x, {time: at, batch: at.iota(batch)})


@rule("TopK", needs=[1])
def _top(op: Op, x: Tensor, k: Tensor | None = None) -> list[Tensor]:
    axis, (count,) = op.axis(x.rank), [op["k"]] if k is None else op.sizes(k)
    op.builder.sizes.require_at_most(count, x.shape[axis])
    return sort_along(x, axis, bool(op.get("largest", 1)), count)
