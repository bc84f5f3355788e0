"""Lays out a weight that is written as arithmetic on small integers, such as `(codes - zero) * scale`.

The arithmetic stays, and fusion leaves it to the product. Each constant in it gets panels of its own: codes
take a byte or half of one, and scales keep one number for each run of equal ones.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tensorkiln.base.dtypes import BY_NUMPY_NAME, DType
from tensorkiln.ir import graph as g
from tensorkiln.ir.contents import Array
from tensorkiln.ir.graph import Node, Value
from tensorkiln.ir.graph_builder import GraphBuilder
from tensorkiln.ir.unpacking import unpacking_behind
from tensorkiln.passes.constants import static
from tensorkiln.passes.matrix_products import (
    PANEL_COLUMNS,
    MatrixProduct,
    from_panels,
    in_panels,
    matrix_product,
)
from tensorkiln.passes.rewriting import Rewriter
from tensorkiln.passes.weights import compute, evaluate

_VIEWS = (g.Reshape, g.Transpose, g.Slice, g.Broadcast)
# NumPy gives these the meaning that we do.
_FOLDED = (
    "and",
    "or",
    "xor",
    "add",
    "sub",
    "mul",
    "neg",
    "bitcast",
    "convert",
    "select",
    "gt",
    "ge",
    "lt",
    "le",
)


def lay_out_codes(rewriter: Rewriter, node: Node, operands: list[Value]) -> Sequence[Value] | None:
    for side in (1, 0) if isinstance(node.op, g.Dot) else ():
        operand = node.operands[side]
        if (
            operand.dtype.is_float
            and unpacking_behind(operand)
            and _is_constant(operand)
            and (found := matrix_product(node, side))
        ):
            operands[side] = found.as_operand(rewriter.b, _relaid(rewriter.b, found, operand, ()))
            return rewriter.b.emit(node.op, operands, [node.results[0].type])
    return None


def _is_constant(x: Value) -> bool:
    match x.op:
        case g.Constant() | g.Scalar():
            return True
        case g.Elementwise(opcode) if not x.dtype.is_float:
            is_plain_shift = opcode == "shift_left" or opcode == (
                "shift_right_arithmetic" if x.dtype.is_signed else "shift_right_logical"
            )
            if not (opcode in _FOLDED or is_plain_shift) or any(y.dtype.is_float for y in x.operands):
                return False
        case g.Concatenate() if x.dtype.is_float:
            return False
        case g.Elementwise() | g.Concatenate() | g.Reshape() | g.Transpose() | g.Broadcast() | g.Iota():
            pass
        case g.Slice(starts) if static(starts) is not None:
            pass
        case _:
            return False
    return static(x.shape) is not None and all(map(_is_constant, x.operands))


def _array(x: Value) -> Array:
    assert x.node is not None
    return compute(x.node, list(map(_array, x.operands)))


def _relaid(b: GraphBuilder, found: MatrixProduct, x: Value, views: tuple[Value, ...]) -> Value:
    """As a matrix. `views` lead from it to the operand."""
    if x.dtype.is_float and isinstance(x.op, _VIEWS):
        return _relaid(b, found, x.operands[0], (x, *views))
    if x.dtype.is_float and isinstance(x.op, g.Elementwise):
        parts = [_relaid(b, found, y, views) for y in x.operands]
        is_converted = x.op.opcode == "convert" and x.operands[0].dtype.is_integer
        if is_converted:
            return b.convert(parts[0], x.dtype)
        return b.emit(
            x.op,
            [b.convert(*each) for each in zip(parts, (y.dtype for y in x.operands), strict=True)],
            [g.Type(x.dtype, found.shape)],
        )[0]
    array = _array(x)
    if array.size == 1:
        return b.broadcast(b.constant(array.reshape(())), found.shape, ())
    for view in views:
        assert view.node is not None
        array = compute(view.node, [array])
    return _in_runs(b, found, array.transpose(found.order).reshape(found.shape), x.dtype)


def _in_runs(b: GraphBuilder, found: MatrixProduct, array: Array, dtype: DType) -> Value:
    """It may come back as an i32."""
    axis, runs = len(found.batch), [1] * array.ndim
    for summed in range(axis + 1, array.ndim):
        runs[summed] = _run_length(array, summed)
        array = array[(slice(None),) * summed + (slice(None, None, runs[summed]),)]
    low, high = (int(array.min()), int(array.max())) if dtype.is_integer else (0, 1 << 8)
    if high - low < 16 and abs(low) < 1 << 8:
        panels = _panels((array.astype(np.int16) - low).astype(np.uint8), axis, 2 * PANEL_COLUMNS)
        x = b.convert(b.constant(panels[..., :PANEL_COLUMNS] | panels[..., PANEL_COLUMNS:] << 4), DType.I32)
        shape = (*x.shape[:-1], 2, PANEL_COLUMNS)
        x = b.broadcast(x, shape, [*range(x.rank - 1), x.rank])
        x = b.apply("shift_right_logical", x, b.apply("mul", b.iota(shape, x.rank - 2, DType.I32), 4))
        x = b.reshape(b.apply("and", x, 15), (*shape[:-2], 2 * PANEL_COLUMNS))
        x = b.apply("add", x, low) if low else x
    else:
        fitting = (each for each in (DType.I8, DType.U8) if each.limits[0] <= low and high <= each.limits[1])
        x = b.constant(_panels(array.astype(next(fitting, dtype).numpy, copy=False), axis, PANEL_COLUMNS))
    x = from_panels(b, x, axis, found.width)
    repeated = [n for pair in zip(x.shape, runs, strict=True) for n in pair]
    x = b.reshape(
        b.broadcast(x, repeated, range(0, 2 * x.rank, 2)),
        [n * run for n, run in zip(x.shape, runs, strict=True)],
    )
    return b.slice(x, [0] * x.rank, found.shape)


def _run_length(array: Array, axis: int) -> int:
    """The most elements along the axis that are always equal. The last run may be cut short."""
    lines = np.moveaxis(array.view(f"u{array.itemsize}"), axis, 0)
    if len(lines) > 1 and (lines[0] != lines[1]).any():
        return 1
    changes = np.flatnonzero((lines[1:] != lines[:-1]).any(tuple(range(1, lines.ndim)))) + 1
    return math.gcd(*changes.tolist()) or len(lines)


def _panels(array: Array, axis: int, width: int) -> Array:
    b = GraphBuilder()
    region = b.region(
        [g.Type(BY_NUMPY_NAME[array.dtype.name], array.shape)],
        lambda x: [b.stored(in_panels(b, x, axis, width))],
    )
    return evaluate(region, array)[0]
