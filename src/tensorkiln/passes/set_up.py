"""Moves the work on external weights alone into the module's set-up, which runs when they are loaded."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tensorkiln.ir import graph as g
from tensorkiln.ir.graph import Graph, Node, Value
from tensorkiln.ir.graph_builder import GraphBuilder
from tensorkiln.ir.index import estimate
from tensorkiln.passes.constants import FOLDED_ELEMENTS, static
from tensorkiln.passes.rewriting import Rewriter

_STAYING = (*g.OPAQUE, g.Apply, g.Size)  # These may not end, or depend on the call.
_VIEWS = (g.Transpose, g.Slice, g.Strided)
# A result may be so much larger than what it is made from. Quantised weights thus stay small.
_GROWTH = 1.25


def bind_weights(graph: Graph, weights: Sequence[Value], set_up: GraphBuilder) -> Graph:
    """The graph without its last parameters, which are `weights` in the graph that `set_up` is building."""
    count = len(graph.body.parameters) - len(weights)
    folder = _Folder(graph, dict(zip(graph.body.parameters[count:], weights, strict=True)), set_up)
    rewriter = Rewriter(graph, b := GraphBuilder(), [folder])
    body = b.region(
        [x.type for x in graph.body.parameters[:count]],
        lambda *given: rewriter.inline(graph.body, [*given, *(prepared(b, x) for x in weights)]),
    )
    signature = replace(graph.signature, arguments=graph.signature.arguments[:count])
    return replace(graph, signature=signature, body=body)


def prepared(b: GraphBuilder, value: Value) -> Value:
    return b.emit(g.Prepared(value), (), [value.type])[0]


class _Folder:
    """Repeats in the set-up each node that needs no argument. What no entry then reads from there is dead."""

    def __init__(self, graph: Graph, weights: dict[Value, Value], set_up: GraphBuilder) -> None:
        self._twins = Rewriter(graph, set_up, ())
        self._twins.new.update(weights)
        # For each value with a twin, the prepared arrays that an entry would read to compute it.
        self._sources = {x: frozenset([x]) for x in weights}

    def __call__(self, rewriter: Rewriter, node: Node, operands: list[Value]) -> list[Value] | None:
        twins, inner = self._twins, (x for region in node.regions for x in region.nodes)
        if (
            any(x not in self._sources for x in node.inputs())
            or any(isinstance(x.op, _STAYING) for x in (node, *inner))
            or any(static(x.shape) is None for x in node.results)
        ):
            return None
        types = [x.type for x in node.results]
        made = twins.b.emit(node.op, [twins.new[x] for x in node.operands], types, twins.regions(node))
        twins.new.update(zip(node.results, made, strict=True))
        sources = frozenset().union(*(self._sources[x] for x in node.inputs()))
        is_kept = bool(sources) and _is_worth_keeping(node, sources)
        self._sources.update({x: frozenset([x]) if is_kept else sources for x in node.results})
        return [prepared(rewriter.b, x) for x in made] if is_kept else None


def _is_worth_keeping(node: Node, sources: frozenset[Value]) -> bool:
    if isinstance(node.op, g.Broadcast | g.Windows | g.Reshape):
        return False
    if estimate(node.results[0].size) <= FOLDED_ELEMENTS:
        return True
    made, read = (sum(estimate(x.size) * x.dtype.itemsize for x in part) for part in (node.results, sources))
    return not isinstance(node.op, _VIEWS) and made <= _GROWTH * read
