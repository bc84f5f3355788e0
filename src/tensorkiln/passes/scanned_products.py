"""Multiplies all that a loop will scan at once, before it, as a recurrent network's inputs are.

A few rows at a time would read the matrix on every trip, and crowd the loop's own out of the cache.
"""

from __future__ import annotations

from tensorkiln.ir import graph as g
from tensorkiln.ir.graph import Graph, Node, Value
from tensorkiln.ir.graph_builder import GraphBuilder
from tensorkiln.ir.index import estimate, is_at_most, maximum, product
from tensorkiln.passes.control_flow import trip_count
from tensorkiln.passes.rewriting import Rewriter, rewrite

_FEW_ROWS = 64  # More are multiplied about as fast in the loop.
_LEAST_MATRIX = 256  # Elements. A smaller product costs less than reading its result.
_MOST_BYTES = 32 << 20  # Of all the results.


def hoist_scanned_products(graph: Graph) -> Graph:
    found: dict[Node, tuple[int, Value]] = {}
    room = _MOST_BYTES
    for loop in graph.body.walk():
        trips = isinstance(loop.op, g.While) and trip_count(loop.regions[0], loop.regions[1], loop.operands)
        for node in loop.regions[1].nodes if trips and isinstance(trips, int) else ():
            for side in (0, 1) if isinstance(node.op, g.Dot) and len(node.operands) == 2 else ():
                nbytes = (
                    estimate(trips or 0) * estimate(node.results[0].size) * node.results[0].dtype.itemsize
                )
                if nbytes <= room and (step := _scanned(node, side)) and step.operands[0].shape[0] == trips:
                    found[node], room = (side, step), room - nbytes

    def hoist(rewriter: Rewriter, node: Node, operands: list[Value]) -> list[Value] | None:
        if node not in found:
            return None
        assert isinstance(node.op, g.Dot)
        b, (side, step), (result,) = rewriter.b, found[node], node.results
        sequence, start = (rewriter.new[x] for x in step.operands[:2])
        labels = [[x + 1 for x in own] for own in (node.op.left_labels, node.op.right_labels)]
        labels[side].insert(0, 0)
        operands[side] = b.reshape(sequence, (sequence.shape[0], *operands[side].shape))
        products = b.dot(operands[0], operands[1], labels[0], labels[1], result.rank + 1)
        return [b.reshape(b.gather(products, [0], [start], (1, *result.shape)), result.shape)]

    return rewrite(graph, GraphBuilder(), hoist) if found else graph


def _scanned(node: Node, side: int) -> Value | None:
    """The slice that is this operand, if it is one step of a sequence that the loop does not change."""
    assert isinstance(node.op, g.Dot)
    x, matrix, (result,) = node.operands[side], node.operands[1 - side], node.results
    while isinstance(x.op, g.Reshape):
        x = x.operands[0]
    if not isinstance(x.op, g.Gather) or x.op.axes[0] != 0 or x.shape != (1, *x.operands[0].shape[1:]):
        return None
    own = node.op.left_labels if side else node.op.right_labels
    rows = product(size for axis, size in enumerate(result.shape) if axis not in own)
    # It saves reading the matrix, and costs writing and reading the result.
    is_worth_it = is_at_most(rows, _FEW_ROWS) and is_at_most(
        maximum(2 * result.size, _LEAST_MATRIX), matrix.size
    )
    is_fixed = max(matrix.depth, x.operands[0].depth) < result.depth
    return x if is_worth_it and is_fixed and isinstance(result.size, int) else None
