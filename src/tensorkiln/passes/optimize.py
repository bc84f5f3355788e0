"""The graph passes, in order. Each rewrite also shares equal nodes, hoists invariants and drops dead code."""

from collections.abc import Sequence
from dataclasses import replace

from tensorkiln.base.options import Precision
from tensorkiln.ir.graph import Dot, Graph, Node, Value
from tensorkiln.ir.graph_builder import GraphBuilder
from tensorkiln.ir.unpacking import unpacking_behind
from tensorkiln.passes.attention import find_attention
from tensorkiln.passes.batch_last import put_batches_last
from tensorkiln.passes.coded_weights import lay_out_codes
from tensorkiln.passes.combiners import free_the_order
from tensorkiln.passes.concatenations import join_in_rounds
from tensorkiln.passes.control_flow import (
    count_trips,
    scatter_to_known_place,
    simplify_loop,
    take_known_branch,
)
from tensorkiln.passes.layout import orient_product, split_coordinates
from tensorkiln.passes.matrix_products import narrow_form
from tensorkiln.passes.multiply_add import fuse_multiply_add
from tensorkiln.passes.narrow_products import Narrower
from tensorkiln.passes.rewriting import Rewriter, Rule, rewrite
from tensorkiln.passes.row_blocks import RowBlocks
from tensorkiln.passes.scanned_products import hoist_scanned_products
from tensorkiln.passes.simplifier import Simplifier
from tensorkiln.passes.sparse_sums import add_in_place
from tensorkiln.passes.widening import widen


def simplify(graph: Graph, *sharing: Rule) -> Graph:
    """What suits every target."""
    simplifying = (
        widen,
        free_the_order,
        orient_product,
        split_coordinates,
        simplify_loop,
        take_known_branch,
        scatter_to_known_place,
    )
    graph = rewrite(add_in_place(graph), Simplifier(), *sharing, *simplifying)
    return put_batches_last(hoist_scanned_products(graph))


def stream_attention(graph: Graph) -> Graph:
    if found := find_attention(graph):

        def stream(rewriter: Rewriter, node: Node, operands: list[Value]) -> Sequence[Value] | None:
            if node in found:
                return [found[node].streamed(rewriter)]
            if node.regions:
                return None
            return GraphBuilder.emit(
                rewriter.b, node.op, operands, [x.type for x in node.results]
            )  # It is simple.

        graph = rewrite(graph, Simplifier(), stream)
    return rewrite(graph, GraphBuilder(), blocks) if (blocks := RowBlocks(graph)) else graph


def _allow_tf32(rewriter: Rewriter, node: Node, operands: list[Value]) -> list[Value] | None:
    if not isinstance(node.op, Dot):
        return None
    return list(rewriter.b.emit(replace(node.op, allows_tf32=True), operands, [node.results[0].type]))


def narrow(graph: Graph, narrower: Narrower) -> Graph:
    """Most programs have nothing narrow, and are not copied."""
    if narrower.precision.products == "tf32":
        graph = rewrite(graph, GraphBuilder(), _allow_tf32)
    operands = (x for node in graph.body.walk() if isinstance(node.op, Dot) for x in node.operands[:2])
    if narrower.precision == Precision() and not any(
        narrow_form(x).source is not x or unpacking_behind(x) for x in operands
    ):
        return graph
    return rewrite(graph, GraphBuilder(), narrower, lay_out_codes)


def finish(graph: Graph, *packing: Rule) -> Graph:
    return rewrite(graph, GraphBuilder(), fuse_multiply_add, *packing, join_in_rounds, count_trips)
