"""Moves the batch axis last in loops over many small problems, so that it fills the vectors.

A `vmap` puts the batch first, and leaves innermost an axis of perhaps 3. Here each op of such a loop is
wrapped in transposes. The simplifier cancels those between them, and the ones at the loop's edge remain.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial

from tensorkiln.ir import graph as g
from tensorkiln.ir.graph import Graph, Node, Region, Type, Value
from tensorkiln.ir.index import Index, is_at_most
from tensorkiln.passes.rewriting import Rewriter, rewrite
from tensorkiln.passes.simplifier import Simplifier

_LEAST_BATCH = 32
_LONGEST_ROW = 16
_TILED_SIDE = 8  # A product of matrices this large is better in a register tile.
_WITH_OWN_LAYOUT = (g.Scatter, g.Sort, g.Scan, g.Case, g.Invoke, g.HostCall, g.Stored, g.Windows)


def put_batches_last(graph: Graph) -> Graph:
    batches = dict(_chosen_nodes(graph.body))
    return rewrite(graph, Simplifier(), partial(_turn, batches)) if batches else graph


def _chosen_nodes(region: Region) -> Iterator[tuple[Node, Index]]:
    for node in region.nodes:
        if isinstance(node.op, g.While) and (batch := _batch_of(node)) is not None:
            yield from ((inner, batch) for inner in (node, *_inside(node)))
        else:
            for inner in node.regions:
                yield from _chosen_nodes(inner)


def _inside(loop: Node) -> list[Node]:
    return [node for region in loop.regions for node in region.walk()]


def _is_batched(x: Value, batch: Index) -> bool:
    return x.rank > 1 and x.shape[0] == batch


def _batch_of(loop: Node) -> int | None:
    """The size of the batch, if the loop gains."""
    leading = Counter(x.shape[0] for x in loop.results if x.rank > 1 and x.size != x.shape[0])
    batch = max((size for size in leading if isinstance(size, int)), key=lambda x: (leading[x], x), default=0)
    if batch < _LEAST_BATCH:
        return None
    has_rows = False
    for node in _inside(loop):
        batched = [x for x in (*node.operands, *node.results) if _is_batched(x, batch)]
        if not all(is_at_most(size, _LONGEST_ROW) for x in batched for size in x.shape[1:]):
            return None
        if batched and (isinstance(node.op, _WITH_OWN_LAYOUT) or _is_tiled(node) or _picks_rows(node, batch)):
            return None
        has_rows = has_rows or any(x.size != node.results[0].size for x in batched)
    return batch if has_rows else None  # Elementwise work alone is one flat loop as it is.


def _picks_rows(node: Node, batch: int) -> bool:
    """Then the axis is no batch, but the steps of a scan or the rows of a table."""
    if isinstance(node.op, g.Update):
        return _is_batched(node.operands[0], batch) and not _is_batched(node.operands[1], batch)
    return node.op == g.Gather((0,)) and _is_batched(node.operands[0], batch) and node.operands[1].rank > 0


def _is_tiled(node: Node) -> bool:
    """Whether it is a product that uses each element of both operands many times."""
    if not isinstance(node.op, g.Dot):
        return False
    shape, labels = node.results[0].shape, (node.op.left_labels, node.op.right_labels)
    return all(
        any(axis not in own and is_at_most(_TILED_SIDE, size) for axis, size in enumerate(shape))
        for own in labels
    )


def _turn(
    batches: dict[Node, Index], rewriter: Rewriter, node: Node, operands: list[Value]
) -> Sequence[Value] | None:
    if node not in batches:
        return None
    b, op, batch = rewriter.b, node.op, batches[node]

    def turned(x: Value) -> Value:
        return b.transpose(x, [*range(1, x.rank), 0]) if _is_batched(x, batch) else x

    def back(x: Value, model: Value) -> Value:
        return b.transpose(x, [x.rank - 1, *range(x.rank - 1)]) if _is_batched(model, batch) else x

    def moved(axis: int, x: Value) -> int:
        return (axis - 1) % x.rank

    def emit(op: g.Op, operands: Sequence[Value]) -> list[Value]:
        types = [Type(x.dtype, (*x.shape[1:], x.shape[0])) for x in node.results]
        return list(map(back, b.emit(op, operands, types, rewriter.regions(node)), node.results))

    if isinstance(op, g.While):

        def inline(region: Region, *state: Value) -> list[Value]:
            return list(map(turned, rewriter.inline(region, list(map(back, state, node.results)))))

        condition, body = (partial(inline, x) for x in node.regions)
        state = b.while_loop(list(map(turned, operands)), condition, body)
        return list(map(back, state, node.results))
    result = node.results[0]
    if isinstance(op, g.Gather) and _is_batched(source := operands[0], batch):
        outer = result.rank - source.rank
        window = result.shape[outer:]
        starts = sorted(zip((moved(axis, source) for axis in op.axes), operands[1:], strict=True))
        found = b.gather(
            turned(source), [x for x, _ in starts], [x for _, x in starts], (*window[1:], window[0])
        )
        return [b.transpose(found, [*range(outer), result.rank - 1, *range(outer, result.rank - 1)])]
    if not _is_batched(result, batch):
        return None
    match op:
        case g.Elementwise() | g.Apply():
            return emit(op, list(map(turned, operands)))
        case g.Concatenate(axis) if axis:
            return emit(g.Concatenate(axis - 1), list(map(turned, operands)))
        case g.Update():
            return emit(op, [*map(turned, operands[:2]), *operands[3:], operands[2]])
        case g.Reduce(axes, commutative) if 0 not in axes:
            return emit(g.Reduce(tuple(axis - 1 for axis in axes), commutative), list(map(turned, operands)))
        case g.Dot():
            labels = []
            for number, own in enumerate((op.left_labels, op.right_labels)):
                x, own = operands[number], tuple(moved(a, result) if a < result.rank else a for a in own)
                if _is_batched(x, batch):
                    x, own = turned(x), (*own[1:], own[0])
                    is_fixed = x.depth < result.depth and not isinstance(x.op, g.Broadcast)
                    operands[number] = (
                        b.stored(x) if is_fixed else x
                    )  # A product would read through the view.
                labels.append(own)
            return emit(g.Dot(labels[0], labels[1], op.allows_tf32), operands)
    return None
