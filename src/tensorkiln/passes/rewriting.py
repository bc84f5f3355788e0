"""Copies a graph through a builder, letting rules replace nodes on the way."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TypeAlias

from tensorkiln.ir import graph as g
from tensorkiln.ir.graph import Graph, Node, Region, Value
from tensorkiln.ir.graph_builder import GraphBuilder

# Takes an old node and its new operands. Gives its new results, or None to pass.
Rule: TypeAlias = Callable[["Rewriter", Node, list[Value]], Sequence[Value] | None]


def count_uses(graph: Graph) -> Counter[Value]:
    uses = Counter(graph.body.results)
    for node in graph.body.walk():
        uses.update(node.operands)
        for region in node.regions:
            uses.update(region.results)
    return uses


class Rewriter:
    def __init__(self, graph: Graph, builder: GraphBuilder, rules: Sequence[Rule]) -> None:
        self.b = builder
        self.new: dict[Value, Value] = {}
        self._rules = rules
        self._graph = graph

    @cached_property
    def uses(self) -> Counter[Value]:
        """In the old graph."""
        return count_uses(self._graph)

    def inline(self, region: Region, arguments: Sequence[Value]) -> list[Value]:
        """Copies an old region's nodes to where the builder stands."""
        self.new.update(zip(region.parameters, arguments, strict=True))
        for node in region.nodes:
            operands = [self.new[operand] for operand in node.operands]
            for rule in self._rules:
                if (results := rule(self, node, operands)) is not None:
                    break
            else:
                results = self.b.emit(node.op, operands, [x.type for x in node.results], self.regions(node))
            self.new.update(zip(node.results, results, strict=True))
        return [self.new[result] for result in region.results]

    def region(self, region: Region, *, is_conditional: bool = False) -> Region:
        types = [parameter.type for parameter in region.parameters]
        return self.b.region(
            types, lambda *arguments: self.inline(region, arguments), is_conditional=is_conditional
        )

    def regions(self, node: Node) -> list[Region]:
        return [self.region(region, is_conditional=isinstance(node.op, g.Case)) for region in node.regions]


def rewrite(graph: Graph, builder: GraphBuilder, *rules: Rule) -> Graph:
    return replace(graph, body=Rewriter(graph, builder, rules).region(graph.body))
