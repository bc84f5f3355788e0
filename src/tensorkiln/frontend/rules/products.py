"""Matrix products, and the Fourier transform."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jaxlib.mlir.dialects import chlo, stablehlo

from tensorkiln.frontend.ops.fourier import fft
from tensorkiln.frontend.ops.products import contract
from tensorkiln.frontend.ops.tensor import Tensor, full, where
from tensorkiln.frontend.reading.program import Instruction
from tensorkiln.frontend.refusals import UnsupportedError
from tensorkiln.frontend.translator import Rules, Translator
from tensorkiln.ir.graph import Value
from tensorkiln.ir.index import Index

RULES = Rules()


def _labels(
    numbers: Any, left_rank: int, right_rank: int, rank: int, skipped: Sequence[int] = ()
) -> list[list[int]]:
    """Batch axes first, then each side's free axes. The right side's `skipped` axes get the last label."""
    free = iter(range(len(numbers.lhs_batching_dimensions), rank))
    sides = (
        (left_rank, numbers.lhs_batching_dimensions, numbers.lhs_contracting_dimensions),
        (right_rank, numbers.rhs_batching_dimensions, [*numbers.rhs_contracting_dimensions, *skipped]),
    )
    return [
        [
            batch.index(i) if i in batch else rank + summed.index(i) if i in summed else next(free)
            for i in range(count)
        ]
        for count, batch, summed in sides
    ]


def _asks_for_tf32(op: Instruction) -> bool:
    """An algorithm of several TF32 products is meant to be about as accurate as f32."""
    if (attribute := op.attribute("algorithm")) is None:
        return False
    x = stablehlo.DotAlgorithm(attribute)
    counts = x.lhs_component_count, x.rhs_component_count, x.num_primitive_operations
    return str(x.lhs_precision_type) == str(x.rhs_precision_type) == "tf32" and counts == (1, 1, 1)


@RULES.add("dot_general")
def dot_general(translator: Translator, op: Instruction, left: Tensor, right: Tensor) -> Tensor:
    numbers, rank = stablehlo.DotDimensionNumbers(op.attribute("dot_dimension_numbers")), len(op.shape)
    left_labels, right_labels = _labels(numbers, left.rank, right.rank, rank)
    return contract(left, right, left_labels, right_labels, rank, op.dtype, allows_tf32=_asks_for_tf32(op))


@RULES.add("chlo.ragged_dot")
def ragged_dot(
    translator: Translator, op: Instruction, left: Tensor, right: Tensor, counts: Tensor
) -> Tensor:
    """A copy of the left side for each group, with zeros outside the group, in one dense product."""
    numbers = chlo.RaggedDotDimensionNumbers(op.attribute("ragged_dot_dimension_numbers"))
    builder, (ragged,) = translator.builder, numbers.lhs_ragged_dimensions
    batch, summed = numbers.lhs_batching_dimensions, numbers.lhs_contracting_dimensions
    rank = len(op.shape) - (ragged in summed)
    left_labels, right_labels = _labels(numbers, left.rank, right.rank, rank, numbers.rhs_group_dimensions)
    if ragged in batch:
        return contract(left, right, left_labels, right_labels, rank, op.dtype)
    kin = summed if ragged in summed else [axis for axis in range(left.rank) if axis not in batch + summed]
    axes = [*[*batch, *kin[: kin.index(ragged)]][: counts.rank - 1], left.rank]
    shape, zero = (*left.shape, counts.shape[-1]), builder.full((), 0, counts.dtype)
    (totals,) = builder.scan(
        counts.parts, [zero], counts.rank - 1, False, lambda a, b: [builder.apply("add", a, b)]
    )
    ends, copies = translator.tensor(totals), left.broadcast(shape, range(left.rank))
    at = copies.iota(ragged, counts.dtype)
    copies = where(
        (at >= (ends - counts).broadcast(shape, axes)) & (at < ends.broadcast(shape, axes)), copies, 0
    )
    if ragged not in summed:
        return contract(copies, right, [*left_labels, rank + len(summed)], right_labels, rank, op.dtype)
    left_labels, right_labels = ([label + 1 for label in side] for side in (left_labels, right_labels))
    return contract(copies, right, [*left_labels, 0], right_labels, rank + 1, op.dtype)


@RULES.add("@cpu_csr_sparse_dense_ffi")
def sparse_product(
    translator: Translator, op: Instruction, values: Tensor, starts: Tensor, columns: Tensor, dense: Tensor
) -> Tensor:
    """Of a matrix in compressed rows. Values past the last row's end are padding, and are dropped."""
    builder, rest = translator.builder, dense.shape[1:]

    def add(a: Value, b: Value) -> list[Value]:
        return [builder.apply("add", a, b)]

    def summed_at(places: Value, terms: Tensor, count: Index) -> Tensor:
        zeros = builder.full((count, *terms.shape[2:]), 0, terms.value.dtype)
        return terms.map(lambda part: builder.scatter([zeros], [part], [0], [places], add)[0])

    marks = summed_at(starts.value, starts.like(1).reshape((*starts.shape, 1)), values.shape[0])
    (counts,) = builder.scan(marks.parts, [builder.full((), 0, marks.dtype)], 0, False, add)
    picked = dense.map(lambda part: builder.gather(part, [0], columns.parts, (1, *rest)))
    terms = picked * values.broadcast(picked.shape, [0])
    return summed_at((translator.tensor(counts) - 1).value, terms, starts.shape[0] - 1)


@RULES.add("dot")
def plain_dot(translator: Translator, op: Instruction, left: Tensor, right: Tensor) -> Tensor:
    rank = left.rank + right.rank - 2
    return contract(
        left, right, [*range(left.rank - 1), rank], [rank, *range(left.rank - 1, rank)], rank, op.dtype
    )


@RULES.add("einsum", "unary_einsum")
def einsum(translator: Translator, op: Instruction, *xs: Tensor) -> Tensor:
    inputs, _, output = op.value("einsum_config").replace(" ", "").partition("->")
    terms, operands = inputs.split(","), list(xs)
    if len(xs) == 1:
        terms, operands = [*terms, ""], [xs[0], full(translator.builder, (), 1, xs[0].dtype)]
    sizes: dict[str, Index] = {}
    is_plain = (
        [len(term) for term in terms] == [len(set(term)) for term in terms] == [x.rank for x in operands]
    )
    if not is_plain or len(set(output)) != len(output) or not set(output) <= set(inputs):
        raise UnsupportedError("the equation must name each axis of each operand once")
    for side, term in enumerate(terms):
        for letter, size in zip(term, operands[side].shape, strict=True):
            translator.sizes.require_equal(sizes.setdefault(letter, size), size)
        lone = [axis for axis, letter in enumerate(term) if letter not in output + terms[1 - side]]
        if lone:
            operands[side] = operands[side].sum(*lone)
            terms[side] = "".join(letter for axis, letter in enumerate(term) if axis not in lone)
    letters = list(dict.fromkeys(output + terms[0]))
    left_labels, right_labels = ([letters.index(letter) for letter in term] for term in terms)
    return contract(operands[0], operands[1], left_labels, right_labels, len(output), op.dtype)


@RULES.add("fft")
def fourier_transform(translator: Translator, op: Instruction, x: Tensor) -> Tensor:
    return fft(x, op.choice("fft_type"), op.integers("fft_length"))
