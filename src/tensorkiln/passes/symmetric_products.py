"""Computes only one triangle of a matrix times its own transpose, and mirrors it. The bits are the same."""

from __future__ import annotations

from tensorkiln.base.dtypes import DType
from tensorkiln.ir import graph as g
from tensorkiln.ir.graph import Node, Value
from tensorkiln.ir.index import is_at_most, product
from tensorkiln.passes.matrix_products import inverse
from tensorkiln.passes.rewriting import Rewriter

# The triangle must hold several tiles, and the sums saved must pay for a further pass over the result.
_LEAST_ROWS = 256
_LEAST_TERMS = 256


def mirror_products(rewriter: Rewriter, node: Node, operands: list[Value]) -> list[Value] | None:
    b, result = rewriter.b, node.results[0]
    if not isinstance(node.op, g.Dot) or len(operands) > 2 or not result.dtype.is_float:
        return None
    (x, left), (y, right) = map(_source, operands, (node.op.left_labels, node.op.right_labels))
    pairs = [sorted(pair) for pair in zip(left, right, strict=False) if pair[0] != pair[1]]
    if x is not y or len(pairs) != 1 or pairs[0][1] != result.rank - 1:
        return None
    row, column = pairs[0]
    terms = product(size for size, label in zip(x.shape, left, strict=True) if label >= result.rank)
    if not (is_at_most(_LEAST_ROWS, result.shape[row]) and is_at_most(_LEAST_TERMS, terms)):
        return None
    is_lower = b.apply("ge", *(b.iota(result.shape, axis, DType.I32) for axis in (row, column)))
    lower = b.stored(b.apply("select", is_lower, b.emit(node.op, operands, [result.type])[0], 0))
    order = [{row: column, column: row}.get(axis, axis) for axis in range(result.rank)]
    return [b.apply("select", is_lower, lower, b.transpose(lower, order))]


def _source(x: Value, labels: tuple[int, ...]) -> tuple[Value, tuple[int, ...]]:
    if isinstance(x.op, g.Transpose):
        return x.operands[0], tuple(labels[axis] for axis in inverse(x.op.order))
    return x, labels
