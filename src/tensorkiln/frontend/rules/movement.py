"""Constants, and ops that only rearrange elements."""

from __future__ import annotations

import numpy as np

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.constants import read_constant
from tensorkiln.frontend.ops.bits import reinterpret
from tensorkiln.frontend.ops.movement import pad_with
from tensorkiln.frontend.ops.tensor import (
    Tensor,
    concatenate,
    deinterleave,
    from_array,
    interleave,
    part_type,
)
from tensorkiln.frontend.reading.program import Instruction
from tensorkiln.frontend.refusals import UnsupportedError, fixed
from tensorkiln.frontend.translator import Rules, Translator
from tensorkiln.ir.index import Shape, product

RULES = Rules()


def static_shape(op: Instruction) -> Shape:
    """For ops whose verifier insists on a static result."""
    return tuple(size or 0 for size in op.shape)


@RULES.add("constant", "chlo.constant", "arith.constant", "sdy.constant")
def constant(translator: Translator, op: Instruction) -> Tensor:
    # Equal attributes are one object, so a weight that appears twice is stored once.
    key = op if op.dtype.is_complex else op.attribute("value")
    data: Tensor | None = translator.cache.get(key)
    if data is None:
        data = from_array(translator.builder, read_constant(op, translator.program.weights))
        if all(part.depth == 0 for part in data.parts):
            translator.cache[key] = data
    return data.broadcast(static_shape(op))


def _iota(translator: Translator, op: Instruction, shape: Shape) -> Tensor:
    counts = translator.builder.iota(shape, op.value("iota_dimension"), part_type(op.dtype))
    return translator.tensor(counts).to(op.dtype)


@RULES.add("iota")
def iota(translator: Translator, op: Instruction) -> Tensor:
    return _iota(translator, op, static_shape(op))


@RULES.add("dynamic_iota")
def dynamic_iota(translator: Translator, op: Instruction, shape: Tensor) -> Tensor:
    return _iota(translator, op, _given_shape(translator, op, shape))


def _given_shape(translator: Translator, op: Instruction, shape: Tensor) -> Shape:
    if None not in op.shape:
        return static_shape(op)
    sizes = translator.indices(shape)
    for size in sizes:
        translator.sizes.require_at_most(0, size)
    return translator.result_shape(op, sizes)


@RULES.add("get_dimension_size")
def get_dimension_size(translator: Translator, op: Instruction, x: Tensor) -> Tensor:
    size = x.shape[op.value("dimension")]
    if not isinstance(size, int):
        translator.sizes.require_at_most(size, DType.I32.limits[1])
    return translator.tensor(translator.builder.size(size, op.dtype))


@RULES.add("set_dimension_size")
def set_dimension_size(translator: Translator, op: Instruction, x: Tensor, size: Tensor) -> Tensor:
    axis, (count,) = op.value("dimension"), translator.indices(size)
    translator.sizes.require_at_most(0, count)
    translator.sizes.require_at_most(count, x.shape[axis])
    return x.slice(axis, 0, count)


@RULES.add("broadcast_in_dim")
def broadcast_in_dim(translator: Translator, op: Instruction, x: Tensor) -> Tensor:
    return x.broadcast(static_shape(op), op.integers("broadcast_dimensions"))


@RULES.add("dynamic_broadcast_in_dim")
def dynamic_broadcast_in_dim(translator: Translator, op: Instruction, x: Tensor, shape: Tensor) -> Tensor:
    sizes, axes = _given_shape(translator, op, shape), op.integers("broadcast_dimensions")
    for size, axis in zip(x.shape, axes, strict=True):
        if size != 1:
            translator.sizes.require_equal(sizes[axis], size)
    return x.broadcast(sizes, axes)


@RULES.add("broadcast")
def broadcast(translator: Translator, op: Instruction, x: Tensor) -> Tensor:
    return x.broadcast((*op.integers("broadcast_sizes"), *x.shape))


@RULES.add("reshape")
def reshape(translator: Translator, op: Instruction, x: Tensor) -> Tensor:
    return x.reshape(static_shape(op))


@RULES.add("dynamic_reshape")
def dynamic_reshape(translator: Translator, op: Instruction, x: Tensor, shape: Tensor) -> Tensor:
    result = x.reshape(_given_shape(translator, op, shape))
    translator.sizes.require_equal(x.value.size, result.value.size)
    return result


@RULES.add("transpose")
def transpose(translator: Translator, op: Instruction, x: Tensor) -> Tensor:
    return x.transpose(op.integers("permutation"))


@RULES.add("mhlo.bitcast")
def relayout(translator: Translator, op: Instruction, x: Tensor) -> Tensor:
    """From optimised HLO: the same memory under another shape. A layout lists the axes, innermost first."""
    old, new = (np.array(op.attribute(name)).tolist()[::-1] for name in ("source_layout", "result_layout"))
    shape = static_shape(op)
    if x.value.size * x.dtype.bits != product(shape) * op.dtype.bits:
        raise UnsupportedError("it may change the layout and the type, but not the size")
    in_memory = x.transpose(old)
    if x.dtype is not op.dtype:
        words, part = interleave(in_memory), part_type(op.dtype)
        joined = max(part.bits // words.dtype.bits, 1)
        words = reinterpret(words.reshape([words.value.size // joined, joined]), part)
        in_memory = deinterleave(words.reshape([product(shape), 2])) if op.dtype.is_complex else words
    in_memory = in_memory.reshape([shape[axis] for axis in new])
    return in_memory.transpose([new.index(axis) for axis in range(len(new))])


@RULES.add("reverse")
def reverse(translator: Translator, op: Instruction, x: Tensor) -> Tensor:
    return x.reverse(*op.integers("dimensions"))


@RULES.add("slice")
def static_slice(translator: Translator, op: Instruction, x: Tensor) -> Tensor:
    starts, ends, steps = (op.integers(name) for name in ("start_indices", "limit_indices", "strides"))
    return x.map(lambda part: translator.builder.slice(part, starts, ends, steps))


@RULES.add("concatenate")
def join(translator: Translator, op: Instruction, *xs: Tensor) -> Tensor:
    return concatenate(xs, op.value("dimension"))


@RULES.add("pad")
def pad(translator: Translator, op: Instruction, x: Tensor, fill: Tensor) -> Tensor:
    lows, highs = op.integers("edge_padding_low"), op.integers("edge_padding_high")
    return pad_with(x, fill, lows, highs, op.integers("interior_padding"))


@RULES.add("dynamic_pad")
def dynamic_pad(translator: Translator, op: Instruction, x: Tensor, fill: Tensor, *amounts: Tensor) -> Tensor:
    lows, highs, interiors = map(translator.indices, amounts)
    for amount in interiors:
        translator.sizes.require_at_most(0, amount)
    result = pad_with(x, fill, lows, highs, [fixed(amount, "interior padding") for amount in interiors])
    for size in result.shape:
        translator.sizes.require_at_most(0, size)
    return result
