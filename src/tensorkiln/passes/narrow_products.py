"""Makes products narrow where they are so already, or where the caller allows it.

For a CPU, a product of bytes or bf16 becomes a `WordDot`. With `quantize`, weights are stored as words for
every family: a CPU then quantises the other operand too, and a GPU unpacks the weights as it reads them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial

import numpy as np

from tensorkiln.base.dtypes import DType
from tensorkiln.base.families import TargetFamily
from tensorkiln.base.options import Precision
from tensorkiln.ir import graph as g
from tensorkiln.ir.graph import Graph, Node, Type, Value
from tensorkiln.ir.graph_builder import GraphBuilder
from tensorkiln.ir.index import estimate, product
from tensorkiln.ir.words import Words
from tensorkiln.passes import words
from tensorkiln.passes.matrix_products import (
    PANEL_COLUMNS,
    MatrixProduct,
    along,
    from_panels,
    in_panels,
    inverse,
    matrix_product,
    narrow_form,
)
from tensorkiln.passes.rewriting import Rewriter
from tensorkiln.passes.weights import Weight, WeightStore, weight_behind

# A smaller matrix, or a shorter last summed axis, gains nothing. So an image's first layer stays as it is.
_LEAST_ELEMENTS = 4096
_LEAST_TERMS = 16
# A matrix that is no weight is packed at each call, which pays from so many rows on.
_LEAST_ROWS = {DType.I32: 4, DType.F32: 32}
# Bytes share a scale in groups of one of these sizes. An outlier spoils only its own group.
_GROUPS = (128, 64, 32, 16)
_NIBBLE_GROUP = 32

_Packing = Callable[[GraphBuilder, Value], Sequence[Value]]


class Narrower:
    """A rule for all the graphs of a module."""

    def __init__(
        self,
        graphs: Iterable[Graph],
        family: TargetFamily,
        precision: Precision,
        store: WeightStore,
        set_up: GraphBuilder,
    ) -> None:
        self._family, self.precision, self._store, self._set_up = family, precision, store, set_up
        nodes = [node for graph in graphs for node in graph.body.walk()] if precision.quantize else []
        tables = {store.identity(x) for node in nodes if (x := _table_read_by(node))}
        # A table of embeddings that is also a product's weight is stored once, and never in nibbles.
        self._tied: dict[Hashable, tuple[MatrixProduct, Weight]] = {}
        for found, weight in filter(None, map(_weighted, nodes)):
            if store.identity(weight) in tables and _layout(found, weight) == ((), (0, 1), 0, 1):
                self._tied[store.identity(weight)] = found, weight

    def __call__(self, rewriter: Rewriter, node: Node, operands: list[Value]) -> list[Value] | None:
        b = rewriter.b
        if (table := _table_read_by(node)) and (tied := self._tied.get(self._store.identity(table))):
            return [b.convert(self._rows_of(b, *tied, operands[1]), node.results[0].dtype)]
        if not isinstance(node.op, g.Dot):
            return None
        weighted = _weighted(node)
        if weighted and self.precision.quantize:
            return [self._quantized(b, *weighted, operands)]
        found = weighted[0] if weighted else _by_columns(node)
        if found and self._family.multiplies_words and (result := self._in_words(b, found, operands)):
            return [result]
        return self._rounded(b, node, operands) if self.precision.products == "bf16" else None

    def _derive(
        self, b: GraphBuilder, found: MatrixProduct, purpose: Hashable, operand: Value, pack: _Packing
    ) -> list[Value]:
        """A function of the matrix, in panels."""

        def packed(b: GraphBuilder, x: Value) -> list[Value]:
            x = x if operand.dtype.is_float else b.convert(x, operand.dtype)  # That may change its values.
            return [b.stored(in_panels(b, y, len(found.batch))) for y in pack(b, found.as_matrix(b, x))]

        if weight := weight_behind(operand):
            return self._store.derive(b, self._set_up, weight, (purpose, _layout(found, weight)), packed)
        return packed(b, operand)

    def _in_words(self, b: GraphBuilder, found: MatrixProduct, operands: list[Value]) -> Value | None:
        forms = [narrow_form(operands[side]) for side in (1 - found.side, found.side)]
        rows, matrix = (form.viewed(b) for form in forms)
        dtype, length = found.node.results[0].dtype, found.shape[-1]
        is_weight = weight_behind(matrix) is not None
        if dtype not in _LEAST_ROWS or not (is_weight or estimate(found.rows) >= _LEAST_ROWS[dtype]):
            return None
        axis = found.row_labels.index(found.summed[-1])
        if dtype is DType.I32 and all(x.dtype.is_integer and x.dtype.bits <= 8 for x in (rows, matrix)):
            return self._exact(b, found, rows, matrix, axis, [form.zero for form in forms])
        are_halves = self.precision.products == "bf16" or rows.dtype is matrix.dtype is DType.BF16
        if dtype is not DType.F32 or not (are_halves and self._family.multiplies_halves):
            return None

        def pack(b: GraphBuilder, x: Value) -> list[Value]:
            return [words.as_words(b, words.in_groups(b, b.convert(x, DType.BF16), length + length % 2), 16)]

        left = along(b, rows, axis, lambda x: list(map(partial(_ungrouped, b), pack(b, x))))
        return _word_dot(b, found, Words.HALVES, left, self._derive(b, found, Words.HALVES, matrix, pack))

    def _exact(
        self,
        b: GraphBuilder,
        found: MatrixProduct,
        rows: Value,
        matrix: Value,
        axis: int,
        zeros: list[Value | None],
    ) -> Value:
        """Signed bytes are multiplied. Sums make up for zero points, and for the 128 of unsigned ones."""
        size = found.shape[-1] + -found.shape[-1] % 4
        is_left_raised, is_right_raised = rows.dtype is DType.U8, matrix.dtype is DType.U8

        def flipped(b: GraphBuilder, x: Value, is_raised: bool) -> Value:
            x = b.apply("xor", x, 128) if is_raised else b.convert(x, DType.I8)
            return words.as_words(b, words.in_groups(b, x, size), 8)

        def pack(b: GraphBuilder, x: Value) -> list[Value]:
            sums = b.convert(x, DType.I32)
            for _ in found.summed:
                sums = words.fold_last(b, sums, "add")
            return [b.apply("xor", flipped(b, x, is_right_raised), 0x80808080), sums]

        def pack_rows(x: Value) -> list[Value]:
            packed = flipped(b, x, is_left_raised)
            sums = words.sums_of_bytes(b, packed)
            return [_ungrouped(b, packed), b.apply("mul", sums, -Words.BYTES.zero), sums]

        right, column_sums = self._derive(b, found, Words.BYTES, matrix, pack)
        *left, row_sums = along(b, rows, axis, pack_rows)
        kind = Words.BOUNDED_BYTES if _has_no_zero_code(right, found) else Words.BYTES
        result = _word_dot(b, found, kind, left, [right])
        left_zero, right_zero = (b.convert(x, DType.I32) if x else b.full((), 0, DType.I32) for x in zeros)

        def plus(total: Value, factor: Value, x: Value) -> Value:
            return b.apply("add", total, b.apply("mul", x, b.broadcast(factor, x.shape, ())))

        if is_left_raised or zeros[0]:
            sums, count = _by_column(b, found, column_sums), math.prod(found.shape[len(found.batch) + 1 :])
            sums = plus(sums, right_zero, b.full(sums.shape, -count, DType.I32)) if zeros[1] else sums
            result = plus(result, b.apply("sub", 128 * is_left_raised, left_zero), sums)
        if is_right_raised or zeros[1]:
            kept = [label for label in found.row_labels if label not in found.summed]
            sums = b.transpose(row_sums, list(map(found.row_labels.index, (*kept, *found.summed))))
            for _ in found.summed:
                sums = words.fold_last(b, sums, "add")
            sums = b.broadcast(sums, result.shape, kept)
            result = plus(result, b.apply("sub", 128 * is_right_raised, right_zero), sums)
        return result

    def _codes(self, b: GraphBuilder, found: MatrixProduct, weight: Weight) -> tuple[Words, int, list[Value]]:
        """The kind, the size of a group, and the panels of words and of scales."""
        length = found.shape[-1]
        is_nibbles = self.precision.quantize == "int4" and self._store.identity(weight) not in self._tied
        kind = Words.NIBBLES if is_nibbles else Words.BOUNDED_BYTES
        little_padded = (size for size in _GROUPS if -length % size <= length // 16)
        size = _NIBBLE_GROUP if is_nibbles else next(little_padded, _GROUPS[-1])

        def pack(b: GraphBuilder, x: Value) -> Sequence[Value]:
            quantize = words.quantize_to_nibbles if is_nibbles else words.quantize_to_bytes
            return quantize(b, words.in_groups(b, b.convert(x, DType.F32), size))

        return kind, size, self._derive(b, found, kind, found.node.operands[found.side], pack)

    def _quantized(
        self, b: GraphBuilder, found: MatrixProduct, weight: Weight, operands: list[Value]
    ) -> Value:
        kind, size, (codes, scales) = self._codes(b, found, weight)
        if not self._family.multiplies_words:
            codes, scales = (from_panels(b, x, len(found.batch), found.width) for x in (codes, scales))
            operands[found.side] = found.as_operand(b, _dequantized(b, codes, scales, kind, found.shape[-1]))
            return b.emit(g.Dot(*_labels(found.node)), operands, [found.node.results[0].type])[0]

        def pack_rows(x: Value) -> list[Value]:
            packed, scale = words.quantize_activations(b, words.in_groups(b, b.convert(x, DType.F32), size))
            return [_ungrouped(b, packed), b.apply("mul", words.sums_of_bytes(b, packed), -kind.zero), scale]

        rows = narrow_form(operands[1 - found.side]).viewed(b)
        left = along(b, rows, found.row_labels.index(found.summed[-1]), pack_rows)
        return _word_dot(b, found, kind, left, [codes, scales])

    def _rows_of(self, b: GraphBuilder, found: MatrixProduct, weight: Weight, rows: Value) -> Value:
        kind, _, (codes, scales) = self._codes(b, found, weight)
        rows = b.apply("min", b.apply("max", b.convert(rows, DType.I64), 0), found.width - 1)
        starts = [b.apply("div", rows, PANEL_COLUMNS), b.apply("rem", rows, PANEL_COLUMNS)]
        codes, scales = (
            b.reshape(
                b.gather(x, [0, x.rank - 1], starts, [1, *x.shape[1:-1], 1]), (*rows.shape, 1, *x.shape[1:-1])
            )
            for x in (codes, scales)
        )
        return _dequantized(b, codes, scales, kind, found.shape[-1])

    def _rounded(self, b: GraphBuilder, node: Node, operands: list[Value]) -> list[Value] | None:
        """Without an instruction for them, only weights gain from bf16: there is less to read."""
        if node.results[0].dtype is not DType.F32 or (_by_columns(node) is None and _weighted(node) is None):
            return None
        for side, old in enumerate(node.operands[:2]):
            weight = weight_behind(old)
            if weight and weight.root.dtype is DType.F32:
                whole = Weight(weight.root, ())
                (x,) = self._store.derive(
                    b, self._set_up, whole, DType.BF16, lambda b, x: [b.convert(x, DType.BF16)]
                )
                operands[side] = b.convert(weight.viewed(b, x), DType.F32)
            elif not self._family.multiplies_words:
                summed = _labels(node)[side].index(max(_labels(node)[0]))
                (x,) = along(b, operands[side], summed, lambda x: [b.convert(x, DType.BF16)])
                operands[side] = b.convert(x, DType.F32)
        return list(b.emit(node.op, operands, [node.results[0].type]))


def _labels(node: Node) -> tuple[tuple[int, ...], tuple[int, ...]]:
    assert isinstance(node.op, g.Dot)
    return node.op.left_labels, node.op.right_labels


def _is_worthwhile(found: MatrixProduct | None) -> bool:
    return (
        found is not None
        and math.prod(found.shape[len(found.batch) :]) >= _LEAST_ELEMENTS
        and found.shape[-1] >= _LEAST_TERMS
    )


def _weighted(node: Node) -> tuple[MatrixProduct, Weight] | None:
    """If it is a product with a weight of floats."""
    for side in (1, 0) if isinstance(node.op, g.Dot) and node.results[0].dtype is DType.F32 else ():
        found, weight = matrix_product(node, side), weight_behind(node.operands[side])
        if found and weight and _is_worthwhile(found) and weight.root.dtype.is_float:
            return found, weight
    return None


def _by_columns(node: Node) -> MatrixProduct | None:
    """With the operand that has the result's last axis as the matrix."""
    side = int(node.results[0].rank - 1 in _labels(node)[1])
    return found if _is_worthwhile(found := matrix_product(node, side)) else None


def _table_read_by(node: Node) -> Weight | None:
    """If it picks whole rows of a weight."""
    if node.op != g.Gather((0,)) or node.results[0].shape[-2:] != (1, *node.operands[0].shape[1:]):
        return None
    weight = weight_behind(node.operands[0])
    return weight if weight and not weight.views and weight.root.rank == 2 else None


def _layout(found: MatrixProduct, weight: Weight) -> Hashable:
    views, order = weight.untransposed(found.order)
    return views, order, len(found.batch), len(found.columns)


def _has_no_zero_code(panels: Value, found: MatrixProduct) -> bool:
    if not isinstance(panels.op, g.Constant):
        return False
    codes, padding = panels.op.array.view("u1"), -found.width % PANEL_COLUMNS
    zeros_in_padding = codes.size // (found.width + padding) * padding
    return bool(codes.size - np.count_nonzero(codes) == zeros_in_padding)


def _ungrouped(b: GraphBuilder, x: Value) -> Value:
    return b.reshape(x, (*x.shape[:-2], product(x.shape[-2:])))


def _dequantized(b: GraphBuilder, codes: Value, scales: Value, kind: Words, length: int) -> Value:
    numbers = words.unpacked(b, codes, kind)
    x = _ungrouped(b, b.apply("mul", numbers, words.spread(b, b.convert(scales, DType.F32), numbers.shape)))
    return b.slice(x, [0] * x.rank, (*x.shape[:-1], length))


def _by_column(b: GraphBuilder, found: MatrixProduct, panels: Value) -> Value:
    """One number for each column, in the result's shape."""
    shape, labels = found.node.results[0].shape, [*found.batch, *found.columns]
    x = from_panels(b, panels, len(found.batch), found.width)
    return b.broadcast(b.reshape(x, [shape[label] for label in labels]), shape, labels)


def _word_dot(
    b: GraphBuilder, found: MatrixProduct, kind: Words, left: list[Value], panels: list[Value]
) -> Value:
    """`left` has the words and then what there is for each group, as the operand has its axes."""
    result, last = found.node.results[0], found.summed[-1]
    others = [label for label in range(result.rank) if label not in found.columns]
    number = {label: n for n, label in enumerate([*others, -1, *found.summed])}
    right = [from_panels(b, x, len(found.batch), found.width) for x in panels]
    axis, groups = found.row_labels.index(last), right[0].shape[-2]
    x = b.reshape(
        left[0], (*left[0].shape[:axis], groups, left[0].shape[axis] // groups, *left[0].shape[axis + 1 :])
    )
    x = b.transpose(x, [*range(axis + 1), *range(axis + 2, x.rank), axis + 1])
    op = g.WordDot(
        tuple(map(number.__getitem__, found.row_labels)),
        tuple(map(number.__getitem__, (*found.batch, -1, *found.summed))),
        kind,
    )
    dtype = DType.I32 if len(left) == 2 else DType.F32
    operands = [x, right[0], *left[1:], *(b.convert(y, DType.F32) for y in right[1:])]
    (y,) = b.emit(op, operands, [Type(dtype, (*(result.shape[label] for label in others), found.width))])
    order = [*others, *found.columns]
    return b.transpose(b.reshape(y, [result.shape[label] for label in order]), inverse(order))
