"""Reads and writes at places that data chooses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jaxlib.mlir.dialects import stablehlo

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.ops.tensor import Tensor, flatten, full, regroup
from tensorkiln.frontend.reading.program import Instruction
from tensorkiln.frontend.refusals import UnsupportedError, fixed
from tensorkiln.frontend.shapes.size_arithmetic import operands_of
from tensorkiln.frontend.translator import Rules, Translator
from tensorkiln.ir.graph import Value
from tensorkiln.ir.index import Index, Shape, bounds

RULES = Rules()


@RULES.add("dynamic_slice")
def dynamic_slice(translator: Translator, op: Instruction, x: Tensor, *starts: Tensor) -> Tensor:
    return _slice_at(x, starts, op.integers("slice_sizes"))


def _slice_at(x: Tensor, starts: Sequence[Tensor], window: Sequence[Index]) -> Tensor:
    axes = [axis for axis in range(x.rank) if window[axis] != x.shape[axis]]  # The rest clamp to 0.
    return x.map(lambda part: x.builder.gather(part, axes, [starts[axis].value for axis in axes], window))


@RULES.add("real_dynamic_slice")
def real_dynamic_slice(
    translator: Translator, op: Instruction, x: Tensor, starts: Tensor, ends: Tensor, strides: Tensor
) -> Tensor:
    steps = [fixed(step, "a stride") for step in translator.indices(strides)]
    if min(steps, default=1) < 1:
        raise UnsupportedError("a stride must be positive")
    firsts = translator.arithmetic.evaluate(starts.value)
    if firsts is not None:
        lasts = translator.indices(ends)
        for first, last, extent in zip(firsts, lasts, x.shape, strict=True):
            for small, large in ((0, first), (first, last), (last, extent)):
                translator.sizes.require_at_most(small, large)
        return x.map(lambda part: translator.builder.slice(part, firsts, lasts, steps))
    # JAX writes a dynamic slice of symbolic size as `start : start + size`.
    terms = list(operands_of(ends.value, "add"))
    if starts.value in terms:
        terms.remove(starts.value)
        spans = translator.indices(translator.tensor(terms[0]))
    elif None in op.shape:
        spans = translator.indices(ends)
    else:
        spans = [max(((size or 0) - 1) * step + 1, 0) for size, step in zip(op.shape, steps, strict=True)]
    for span, extent in zip(spans, x.shape, strict=True):
        translator.sizes.require_at_most(0, span)
        translator.sizes.require_at_most(span, extent)
    window = _slice_at(x, [starts.take(0, axis) for axis in range(x.rank)], spans)
    return window.map(lambda part: translator.builder.slice(part, [0] * x.rank, spans, steps))


@RULES.add("dynamic_update_slice")
def dynamic_update_slice(
    translator: Translator, op: Instruction, x: Tensor, window: Tensor, *starts: Tensor
) -> Tensor:
    builder, pairs = translator.builder, zip(x.parts, window.parts, strict=True)
    return Tensor(builder, *(builder.update(part, new, flatten(starts)) for part, new in pairs))


def _starts(
    indices: Tensor, vector_axis: int, axes: Sequence[int], batching: Sequence[tuple[int, int]]
) -> tuple[Shape, dict[int, Value]]:
    """The batch shape, and the starts for each indexed axis of the operand, in ascending order."""
    if vector_axis == indices.rank:
        indices = indices.reshape((*indices.shape, 1))
    batch = indices.shape[:vector_axis] + indices.shape[vector_axis + 1 :]
    starts = {axis: indices.take(vector_axis, position).value for position, axis in enumerate(axes)}
    for axis, index_axis in batching:
        batch_axis = index_axis - (index_axis > vector_axis)
        counter = DType.I64 if bounds(batch[batch_axis])[1] >> 31 else DType.I32
        starts[axis] = indices.builder.iota(batch, batch_axis, counter)
    return batch, dict(sorted(starts.items()))


def _batch_first(rank: int, window_axes: Sequence[int]) -> list[int]:
    return [*(axis for axis in range(rank) if axis not in window_axes), *window_axes]


@RULES.add("gather", "dynamic_gather")
def gather(translator: Translator, op: Instruction, x: Tensor, indices: Tensor, *sizes: Tensor) -> Tensor:
    builder, numbers = (
        translator.builder,
        stablehlo.GatherDimensionNumbers(op.attribute("dimension_numbers")),
    )
    batching = list(zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True))
    batch, starts = _starts(indices, numbers.index_vector_dim, numbers.start_index_map, batching)
    dropped = {*numbers.collapsed_slice_dims, *numbers.operand_batching_dims}
    given: Sequence[Index] = translator.indices(sizes[0]) if sizes else op.integers("slice_sizes")
    window = [1 if axis in dropped else size for axis, size in enumerate(given)]
    shape = (*batch, *(size for axis, size in enumerate(window) if axis not in dropped))
    if 0 in x.shape or 0 in shape:
        result = full(builder, shape, 0, x.dtype)
    else:
        for size, extent in zip(window, x.shape, strict=True):
            translator.sizes.require_at_most(0, size)
            translator.sizes.require_at_most(size, extent)
        starts = {axis: start for axis, start in starts.items() if window[axis] != x.shape[axis]}
        windows = x.map(lambda part: builder.gather(part, list(starts), list(starts.values()), window))
        result = windows.broadcast((*batch, *window)).reshape(shape)
    order = _batch_first(len(shape), numbers.offset_dims)
    return result.transpose([order.index(axis) for axis in range(len(shape))])


@RULES.add("torch_index_select")
def torch_index_select(translator: Translator, op: Instruction, x: Tensor, indices: Tensor) -> Tensor:
    axis, shared = op.value("dim") % x.rank, op.value("batch_dims")
    _, starts = _starts(indices, indices.rank, [axis], [(i, i) for i in range(shared)])
    window = [1 if i in starts else size for i, size in enumerate(x.shape)]
    picked = x.map(lambda part: x.builder.gather(part, list(starts), list(starts.values()), window))
    picked = picked.reshape((*indices.shape, *x.shape[shared:axis], *x.shape[axis + 1 :]))
    between = indices.rank + axis - shared
    order = [*range(shared), *range(indices.rank, between), *range(shared, indices.rank)]
    return picked.transpose([*order, *range(between, picked.rank)])


@RULES.add("scatter")
def scatter(translator: Translator, op: Instruction, *operands: Tensor) -> list[Any]:
    count, block = len(op.types), op.blocks[0]
    numbers = stablehlo.ScatterDimensionNumbers(op.attribute("scatter_dimension_numbers"))
    batching = list(zip(numbers.input_batching_dims, numbers.scatter_indices_batching_dims, strict=True))
    axes = numbers.scattered_dims_to_operand_dims
    batch, starts = _starts(operands[count], numbers.index_vector_dim, axes, batching)
    xs = [x.to(type.dtype) for x, type in zip(operands[:count], block.types, strict=False)]
    shape = xs[0].shape
    order = _batch_first(operands[-1].rank, numbers.update_window_dims)
    updates = [new.to(x.dtype).transpose(order) for new, x in zip(operands[count + 1 :], xs, strict=True)]
    if 0 in shape or 0 in updates[0].shape:
        return xs
    missing, sizes = (
        {*numbers.inserted_window_dims, *numbers.input_batching_dims},
        iter(updates[0].shape[len(batch) :]),
    )
    window = [1 if axis in missing else next(sizes) for axis in range(len(shape))]
    if not starts:  # Every update lands at the origin, of which the core op needs an axis.
        starts = {0: translator.builder.full(batch, 0, DType.I32)}
        xs, window = [x.reshape((1, *shape)) for x in xs], [1, *window]
    updates = [new.reshape((*new.shape[: len(batch)], *window)) for new in updates]
    body = translator.body(block, xs * 2)
    results = translator.builder.scatter(
        flatten(xs), flatten(updates), list(starts), list(starts.values()), body
    )
    return [x.reshape(shape) for x in regroup(xs, results)]
