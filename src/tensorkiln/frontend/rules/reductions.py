"""Ops that combine or order many elements: reductions, windows, scans and sorts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.ops.sorting import top_k
from tensorkiln.frontend.ops.tensor import Tensor, flatten, full, regroup, where
from tensorkiln.frontend.ops.windows import Window
from tensorkiln.frontend.reading.program import Block, Instruction
from tensorkiln.frontend.refusals import fixed
from tensorkiln.frontend.translator import Rules, Translator
from tensorkiln.ir import graph as g
from tensorkiln.ir.graph import Value
from tensorkiln.ir.index import Index, bounds
from tensorkiln.ir.scalar import from_bits

RULES = Rules()

_IDENTITIES = {"stablehlo.add": 0, "stablehlo.multiply": 1, "stablehlo.xor": 0}


def read_padding(op: Instruction, rank: int) -> tuple[list[Index], list[Index]]:
    attribute = op.attribute("padding")
    pairs = [[0, 0]] * rank if attribute is None or not rank else np.array(attribute).tolist()
    return [low for low, _ in pairs], [high for _, high in pairs]


def _read_window(op: Instruction, rank: int) -> Window:
    names = ("window_dimensions", "window_strides", "base_dilations", "window_dilations")
    sizes, steps, base_dilations, dilations = (op.integers(name) or [1] * rank for name in names)
    return Window(sizes, steps, base_dilations, dilations, *read_padding(op, rank))


def _promoted(block: Block, operands: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """The inputs and the initial values, in the types that the body works in, which may be wider."""
    converted = [x.to(type.dtype) for x, type in zip(operands, block.types, strict=True)]
    return converted[: len(converted) // 2], converted[len(converted) // 2 :]


@RULES.add("reduce")
def reduce(translator: Translator, op: Instruction, *operands: Tensor) -> list[Any]:
    xs, initials = _promoted(op.blocks[0], operands)
    body = translator.body(op.blocks[0], xs * 2)
    return regroup(
        xs, translator.builder.reduce(flatten(xs), flatten(initials), op.integers("dimensions"), body)
    )


@RULES.add("reduce_window")
def reduce_window(translator: Translator, op: Instruction, *operands: Tensor) -> list[Any]:
    return _reduce_window(translator, op.blocks[0], operands, _read_window(op, operands[0].rank))


@RULES.add("@stablehlo.dynamic_reduce_window")
def dynamic_reduce_window(translator: Translator, op: Instruction, *operands: Tensor) -> list[Any]:
    sizes, *rates, padding = map(translator.indices, operands[-5:])
    steps, base_dilations, dilations = ([fixed(n, "a stride or dilation") for n in row] for row in rates)
    window = Window(sizes, steps, base_dilations, dilations, padding[0::2], padding[1::2])
    reducer = translator.program.function(op.attribute("called_computations")[0].value)
    with translator.inside(reducer):
        return _reduce_window(translator, reducer.body, operands[:-5], window)


def _reduce_window(
    translator: Translator, block: Block, operands: Sequence[Tensor], window: Window
) -> list[Any]:
    builder, (xs, initials) = translator.builder, _promoted(block, operands)
    body, rank = translator.body(block, xs * 2), xs[0].rank
    running = window.running_axis(xs[0].shape)
    if running and not _counts_padding(block, initials[0]):
        return regroup(xs, builder.scan(flatten(xs), flatten(initials), *running, body))
    windows = [window.over(x, initial) for x, initial in zip(xs, initials, strict=True)]
    sizes = [size for size in window.sizes if size != 1]
    windows = [x.reshape((*x.shape[:rank], *sizes)) for x in windows]
    return regroup(
        xs, builder.reduce(flatten(windows), flatten(initials), range(rank, rank + len(sizes)), body)
    )


def _counts_padding(block: Block, initial: Tensor) -> bool:
    """Whether it plainly matters how many copies of the initial value a window holds."""
    if len(block.instructions) != 1 or block.instructions[0].name not in _IDENTITIES:
        return False
    op = initial.value.op
    identity = _IDENTITIES[block.instructions[0].name]
    return not (isinstance(op, g.Scalar) and from_bits(op.bits, initial.value.dtype) == identity)


@RULES.add("select_and_scatter")
def select_and_scatter(
    translator: Translator, op: Instruction, x: Tensor, source: Tensor, initial: Tensor
) -> Tensor:
    builder, window, count = translator.builder, _read_window(op, x.rank), x.value.size
    counter = DType.I64 if bounds(count)[1] >> 31 else DType.I32
    places = translator.tensor(builder.iota([count], 0, counter)).reshape(x.shape)
    nothing = [full(builder, (), 0, x.dtype), full(builder, (), -1, counter)]  # Padding has no place.

    def choose(*values: Value) -> list[Value]:
        held, held_place, offered, offered_place = regroup(nothing * 2, values)
        (is_preferred,) = translator.run(op.blocks[0], [held, offered])
        keeps = (offered_place < 0) | ((held_place >= 0) & is_preferred)
        return flatten([where(keeps, held, offered), where(keeps, held_place, offered_place)])

    windows = flatten([window.over(x, nothing[0]), window.over(places, nothing[1])])
    chosen = builder.reduce(windows, flatten(nothing), range(x.rank, 2 * x.rank), choose)[-1]
    result = initial.to(op.dtype).broadcast([count])
    if 0 in (count, chosen.size):
        return result.reshape(x.shape)
    updates = source.to(op.dtype).reshape((*source.shape, 1))
    body = translator.body(op.blocks[1], [result, result])
    return Tensor(builder, *builder.scatter(result.parts, updates.parts, [0], [chosen], body)).reshape(
        x.shape
    )


@RULES.add("sort")
def sort(translator: Translator, op: Instruction, *xs: Tensor) -> list[Any]:
    def is_less(*values: Value) -> list[Value]:
        pairs = zip(regroup(xs, values[0::2]), regroup(xs, values[1::2]), strict=True)
        return flatten(translator.run(op.blocks[0], [x for pair in pairs for x in pair]))

    return regroup(xs, translator.builder.sort(flatten(xs), op.value("dimension", -1) % xs[0].rank, is_less))


@RULES.add("chlo.top_k", "mhlo.topk")
def static_top_k(translator: Translator, op: Instruction, x: Tensor) -> list[Tensor]:
    return top_k(x, op.value("k"), "gt" if op.value("largest", True) else "lt")


@RULES.add("composite.chlo.top_k", "@mhlo.topk", "@TopK")
def wrapped_top_k(translator: Translator, op: Instruction, x: Tensor) -> list[Tensor]:
    count = op.shape[-1]
    if count is None:
        count = (op.attribute("composite_attributes") or op.attribute("mhlo.attributes"))["k"].value
    return top_k(x, count)


@RULES.add("@stablehlo.dynamic_top_k")
def dynamic_top_k(translator: Translator, op: Instruction, x: Tensor, count: Tensor) -> list[Tensor]:
    return top_k(x, translator.indices(count)[0])


@RULES.add("@ApproxTopK", "@stablehlo.dynamic_approx_top_k")
def approximate_top_k(
    translator: Translator, op: Instruction, x: Tensor, places: Tensor, *rest: Tensor
) -> list[Any]:
    """The exact answer is as good an approximation as any."""
    axis = op.attribute("mhlo.backend_config")["reduction_dim"].value
    count = translator.indices(rest[2])[0] if len(rest) > 2 else op.shape[axis] or 0
    comparator = translator.program.function(op.attribute("called_computations")[0].value)
    with translator.inside(comparator):
        body = translator.body(comparator.body, [x, x, places, places])
        ordered = translator.builder.sort(flatten([x, places]), axis, body)
    return [translator.tensor(value).slice(axis, 0, count) for value in ordered]
