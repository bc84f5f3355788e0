"""Reads and writes at positions that tensors hold. Out of range, a read is clamped and a write dropped."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from tensorkiln.base.dtypes import DType
from tensorkiln.base.hosting import Failure
from tensorkiln.frontend.ops.movement import broadcast_together
from tensorkiln.frontend.ops.tensor import Tensor, flatten, full, regroup, size_as, where
from tensorkiln.frontend.shapes.checked_builder import CheckedBuilder
from tensorkiln.ir import graph as g
from tensorkiln.ir.graph import Value
from tensorkiln.ir.index import Index

Combine = Callable[[Tensor, Tensor], Tensor]  # From an old element and an update.


def checked(positions: Tensor, size: Index, may_be_negative: bool, always: bool = False) -> Tensor:
    """A program's own positions, from the start. If the caller asked, one out of range ends the call."""
    builder = positions.builder
    at, limit = positions.to(DType.I64), size_as(positions, size, DType.I64)
    wrapped = where(at < 0, at + limit, at) if may_be_negative else at
    if not (isinstance(builder, CheckedBuilder) and (always or builder.checks_indices)):
        return wrapped
    is_wrong, axes = (wrapped < 0) | (wrapped >= limit), range(at.rank)
    example = where(is_wrong, at, DType.I64.limits[0]).fold("max", DType.I64.limits[0], axes)
    failure = g.HostCall(
        Failure(f"{builder.sizes.place}: the index {{0}} is out of range for a size of {{1}}")
    )
    zero = limit.like(0).value
    # The read depends on the outcome, and so no pass drops the check or moves it later.
    (passed,) = builder.case(
        is_wrong.fold("or", 0, axes).to(DType.I32).value,
        [lambda: [zero], lambda: builder.emit(failure, [example.value, limit.value], [zero.type])],
    )
    return wrapped + Tensor(builder, passed)


def gather_at(x: Tensor, positions: Mapping[int, Tensor]) -> Tensor:
    """By axis. They broadcast together to the result's first axes, and the other axes of `x` follow."""
    axes = sorted(positions)
    starts = broadcast_together(*(positions[axis] for axis in axes))
    shape = (*starts[0].shape, *(size for axis, size in enumerate(x.shape) if axis not in axes))
    if 0 in shape or 0 in x.shape:
        return full(x.builder, shape, 0, x.dtype)
    window = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return x.map(lambda part: x.builder.gather(part, axes, flatten(starts), window)).reshape(shape)


def take(x: Tensor, axis: int, positions: Tensor) -> Tensor:
    """The positions' axes take the place of that one."""
    axis, count = axis % x.rank, positions.rank
    picked = gather_at(x, {axis: positions})
    return picked.transpose([*range(count, count + axis), *range(count), *range(count + axis, picked.rank)])


def _along(axis: int, positions: Tensor) -> dict[int, Tensor]:
    """For each element, its own position with that along the axis replaced."""
    return {n: positions if n == axis % positions.rank else positions.iota(n) for n in range(positions.rank)}


def take_along(x: Tensor, axis: int, positions: Tensor) -> Tensor:
    return gather_at(x, _along(axis, positions))


def scatter_at(
    x: Tensor, positions: Mapping[int, Tensor], updates: Tensor, combine: Combine | None = None
) -> Tensor:
    """The updates broadcast to what `gather_at` would give, and are applied in order."""
    axes = sorted(positions)
    starts = broadcast_together(*(positions[axis] for axis in axes))
    batch, rest = starts[0].shape, [size for axis, size in enumerate(x.shape) if axis not in axes]
    if 0 in batch or 0 in x.shape:
        return x
    window = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    updates = updates.to(x.dtype).broadcast((*batch, *rest)).reshape((*batch, *window))

    def body(*values: Value) -> Sequence[Value]:
        old, new = regroup([x, x], values)
        return (new if combine is None else combine(old, new)).parts

    return Tensor(x.builder, *x.builder.scatter(x.parts, updates.parts, axes, flatten(starts), body))


def put_along(
    x: Tensor, axis: int, positions: Tensor, updates: Tensor, combine: Combine | None = None
) -> Tensor:
    return scatter_at(x, _along(axis, positions), updates, combine)
