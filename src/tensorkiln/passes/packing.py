"""Lays out a product's right operand in panels, where that can be done once rather than at every use.

A panel is one cache line wide and holds the whole sum: `[columns / width][summed...][width]`. That
suits every CPU target, so weights are packed while compiling, stored once, and read straight from the
mapped file. An operand that a loop does not change is packed before the loop, if that is worth a copy.
"""

from __future__ import annotations

import math

import numpy as np

from tensorkiln.base.memory import require_memory
from tensorkiln.ir import graph as g
from tensorkiln.ir.graph import Node, Value
from tensorkiln.ir.index import estimate, is_at_most, product
from tensorkiln.passes.constants import Array, move, static
from tensorkiln.passes.rewriting import Rewriter

_PANEL_BYTES = 64
# Smaller operands stay in L1 in any layout.
_LEAST_BYTES = 8 * 1024
# So few rows read an operand where it lies nearly as fast, which is better than a copy of this size.
_FEW_ROWS = 56
_LARGE_BYTES = 512 * 1024


def pack_operand(rewriter: Rewriter, node: Node, operands: list[Value]) -> list[Value] | None:
    if not isinstance(node.op, g.Dot):
        return None
    b, result, labels = rewriter.b, node.results[0], (node.op.left_labels, node.op.right_labels)
    wide = [axis for axis, size in enumerate(result.shape) if size != 1]
    if not wide or (wide[-1] in labels[0]) == (wide[-1] in labels[1]):
        return None
    side = 0 if wide[-1] in labels[0] else 1
    old, shape = node.operands[side], static(node.operands[side].shape)
    rows = product(size for axis, size in enumerate(result.shape) if axis not in labels[side])
    width, column = _PANEL_BYTES // old.dtype.itemsize, labels[side].index(wide[-1])
    if (
        shape is None
        or rows == 1
        or shape[column] < width
        or estimate(old.size) * old.dtype.itemsize < _LEAST_BYTES
    ):
        return None
    array = _unshared_constant(rewriter, old)
    if array is None and (old.depth == result.depth or _is_view_of_many(old)):
        return None
    if array is None and is_at_most(rows, _FEW_ROWS) and _is_large_and_laid_out_well(old, column):
        return None

    # Panels are [other result axes..., columns / width, summed axes..., width].
    others = sorted((axis for axis in range(old.rank) if axis != column), key=labels[side].__getitem__)
    leading = sum(labels[side][axis] < result.rank for axis in others)
    panels = -(-shape[column] // width)
    padded = [*(shape[axis] for axis in others), panels * width]
    last = len(others)
    order = [*range(leading), last, *range(leading, last), last + 1]
    if array is None:
        x = b.transpose(operands[side], [*others, column])
        x = b.pad(x, b.full((), 0, x.dtype), [0] * x.rank, [*[0] * last, padded[-1] - shape[column]])
        packed = b.stored(b.transpose(b.reshape(x, [*padded[:-1], panels, width]), order))
    else:
        packed = b.convert(
            b.constant(_in_panels(array.transpose([*others, column]), width, order)), old.dtype
        )
    x = b.reshape(b.transpose(packed, np.argsort(order).tolist()), padded)
    x = b.slice(x, [0] * x.rank, [*padded[:-1], shape[column]])
    operands[side] = b.transpose(x, np.argsort([*others, column]).tolist())
    return list(b.emit(node.op, operands, [result.type]))


def _in_panels(array: Array, width: int, order: list[int]) -> Array:
    """Cuts the last axis into panels, padded with zeros, and puts the axes in order, all in one copy."""
    *others, columns = array.shape
    whole, rest = divmod(columns, width)
    cut = [*others, whole + bool(rest), width]
    require_memory(math.prod(cut) * array.itemsize, "packing the weights")
    packed = np.zeros([cut[axis] for axis in order], array.dtype)
    view = packed.transpose(np.argsort(order))
    view[..., :whole, :] = array[..., : whole * width].reshape([*others, whole, width])
    view[..., -1, :rest] = array[..., whole * width :]
    return packed


def _unshared_constant(rewriter: Rewriter, value: Value) -> Array | None:
    """The array that the value is a view of, or a widening of, if nothing else needs it as it is."""
    op, shape = value.op, static(value.shape)
    if rewriter.uses[value] > 1 or shape is None:
        return None
    if isinstance(op, g.Constant):
        return op.array
    is_widening = (
        op == g.Elementwise("convert") and value.operands[0].dtype.is_narrow and not value.dtype.is_narrow
    )
    if not is_widening and not isinstance(op, g.Reshape | g.Transpose | g.Slice):
        return None
    array = _unshared_constant(rewriter, value.operands[0])
    return array if array is None or op is None or is_widening else move(op, array, shape)


def _is_large_and_laid_out_well(value: Value, column: int) -> bool:
    is_plain = column == value.rank - 1 and not isinstance(value.op, g.Transpose)
    return is_plain and estimate(value.size) * value.dtype.itemsize >= _LARGE_BYTES


def _is_view_of_many(value: Value) -> bool:
    """Whether storing the value would take far more memory than what it is made of."""
    while isinstance(value.op, g.Reshape | g.Transpose | g.Slice):
        value = value.operands[0]
    return isinstance(value.op, g.Windows | g.Broadcast)
