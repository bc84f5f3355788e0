"""Computes 3 x 3 convolutions by Winograd's F(2 x 2, 3 x 3), with 16 multiplications for each 36.

Its only factors are 1 and 1/2, so it is about as accurate as the plain sum, and each result still depends on
its own window alone. Larger tiles were no faster, and erred ten times as much.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from tensorkiln.base.dtypes import DType
from tensorkiln.ir import graph as g
from tensorkiln.ir.graph import Graph, Node, Value
from tensorkiln.ir.graph_builder import GraphBuilder
from tensorkiln.passes.constants import static
from tensorkiln.passes.rewriting import Rewriter, rewrite
from tensorkiln.passes.weights import WeightStore, weight_behind

_CONVOLUTION = g.Dot((0, 1, 2, 6, 4, 5), (4, 5, 6, 3))
_SIGNS = np.array([[1, 1, 1], [1, -1, -1]], np.float32)  # Of the three products that each result adds.

# The transforms move four times the input and the result, which must pay and stay in the cache.
_LEAST_PRODUCTS_FOR_EACH = 32
_MOST_BYTES = 8 << 20
# Fewer tiles would wait for the larger filter, or for its transform if that is made in every call.
_LEAST_TILES = 36
_LEAST_TILES_FOR_ARGUMENTS = 128

_Line = Callable[[GraphBuilder, Sequence[Value]], list[Value]]


def use_winograd(graph: Graph, weights: WeightStore, set_up: GraphBuilder) -> Graph:
    found = {node for node in graph.body.walk() if node.op == _CONVOLUTION and _pays(node)}

    def rule(rewriter: Rewriter, node: Node, operands: list[Value]) -> list[Value] | None:
        if node not in found:
            return None
        if weight := weight_behind(node.operands[1]):
            (filters,) = weights.derive(
                rewriter.b, set_up, weight, (weight.untransposed(range(4)), "winograd"), _filters
            )
        else:
            (filters,) = _filters(rewriter.b, operands[1])
        return [_convolve(rewriter.b, rewriter.new[node.operands[0].operands[0].operands[0]], filters)]

    return rewrite(graph, GraphBuilder(), rule) if found else graph


def _pays(node: Node) -> bool:
    (left, right), shape = node.operands, static(node.results[0].shape)
    if shape is None or left.op != g.Reshape() or left.operands[0].op != g.Windows((1,) * 4, (1,) * 4):
        return False
    (batch, height, width, outputs), inputs, weight = shape, right.shape[2], weight_behind(right)
    if left.operands[0].shape != (batch, height, width, inputs, 1, 3, 3, 1) or right.shape[:2] != (3, 3):
        return False
    tiles = batch * -(-height // 2) * -(-width // 2)
    return (
        isinstance(inputs, int)
        and (weight.root if weight else right).dtype is right.dtype is DType.F32
        and inputs * outputs >= _LEAST_PRODUCTS_FOR_EACH * (inputs + outputs)
        and (_LEAST_TILES if weight else _LEAST_TILES_FOR_ARGUMENTS) <= tiles
        and 16 * 4 * tiles * (inputs + outputs) <= _MOST_BYTES
    )


def _both_ways(b: GraphBuilder, line: _Line, square: Sequence[Sequence[Value]]) -> Value:
    """The transform of each row and then of each column, along a new first axis."""
    columns = [line(b, column) for column in zip(*(line(b, row) for row in square), strict=True)]
    return b.concatenate([b.reshape(x, (1, *x.shape)) for row in zip(*columns, strict=True) for x in row], 0)


def _filter_line(b: GraphBuilder, taps: Sequence[Value]) -> list[Value]:
    ends = b.apply("add", taps[0], taps[2])
    middle = b.apply("add", ends, taps[1]), b.apply("sub", ends, taps[1])
    return [taps[0], *(b.apply("mul", x, 0.5) for x in middle), taps[2]]


def _input_line(b: GraphBuilder, x: Sequence[Value]) -> list[Value]:
    add, sub = partial(b.apply, "add"), partial(b.apply, "sub")
    return [sub(x[0], x[2]), add(x[1], x[2]), sub(x[2], x[1]), sub(x[1], x[3])]


def _filters(b: GraphBuilder, kernel: Value) -> list[Value]:
    if isinstance(kernel.op, g.Transpose):
        kernel = b.stored(kernel)
    shape = kernel.shape[2:]
    taps = [
        [b.reshape(b.slice(kernel, (i, j, 0, 0), (i + 1, j + 1, *shape)), shape) for j in range(3)]
        for i in range(3)
    ]
    return [_both_ways(b, _filter_line, taps)]


def _convolve(b: GraphBuilder, x: Value, filters: Value) -> Value:
    batch, rows, columns, inputs = x.shape
    outputs, down, across = filters.shape[-1], (rows - 1) // 2, (columns - 1) // 2
    if isinstance(x.op, g.Pad):  # So the padding is only a few comparisons.
        (x,) = b.emit(x.op, [b.stored(x.operands[0]), x.operands[1]], [x.type])
    else:
        x = b.stored(x)
    x = b.pad(x, b.full((), 0, x.dtype), [0] * 4, [0, rows % 2, columns % 2, 0])

    def corner(i: int, j: int) -> Value:
        return b.slice(x, (0, i, j, 0), (batch, i + 2 * down - 1, j + 2 * across - 1, inputs), (1, 2, 2, 1))

    tiles = _both_ways(b, _input_line, [[corner(i, j) for j in range(4)] for i in range(4)])
    products = b.dot(tiles, filters, (0, 1, 2, 3, 5), (0, 5, 4), 5)
    # Each result is a signed sum of a window of the products. As a `Dot`, it takes the old one's epilogue.
    products = b.reshape(products, (4, 4, *products.shape[1:]))
    windows = b.windows(products, (3, 3, 1, 1, 1, 1), (1,) * 6, (1,) * 6)
    signs = b.constant(np.einsum("ai,bj->abij", _SIGNS, _SIGNS))
    sums = b.dot(signs, b.reshape(windows, windows.shape[:8]), (2, 4, 6, 7), (2, 4, 0, 1, 3, 5, 6, 7), 6)
    sums = b.reshape(sums, (batch, 2 * down, 2 * across, outputs))
    return b.slice(sums, [0] * 4, (batch, rows - 2, columns - 2, outputs))
