"""Lays out a product's right operand in panels, where that can be done once rather than at every use.

A panel is one cache line wide and holds the whole sum: `[columns / width][summed...][width]`. That
suits every CPU target, so weights are packed while compiling, stored once, and read straight from the
mapped file; external ones are packed by the set-up. A weight has one layout in a whole module, so it is
packed only if every use can read the same panels. An operand that a loop does not change is packed before
the loop, if that is worth a copy.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tensorkiln.base.families import TargetFamily
from tensorkiln.ir import graph as g
from tensorkiln.ir.graph import Graph, Node, Value, shared_column
from tensorkiln.ir.graph_builder import GraphBuilder
from tensorkiln.ir.index import Index, Var, estimate, flatten, is_at_most, product, stride_of
from tensorkiln.ir.positions import source_position
from tensorkiln.passes.constants import is_widening, static
from tensorkiln.passes.control_flow import trip_count
from tensorkiln.passes.matrix_products import in_panels
from tensorkiln.passes.rewriting import Rewriter
from tensorkiln.passes.weights import Weight, WeightStore, is_view, weight_behind

# Smaller operands stay in L1 in any layout.
_LEAST_BYTES = 8 * 1024
# For few rows, a copy of this size costs more than panels save.
_LARGE_BYTES = 512 * 1024
# A depthwise filter that is read more often than this is worth a copy with its channels last.
_FEW_READS = 4
# For a single row, so few trips do not pay for a copy.
_FEW_TRIPS = 16


class _Panels(NamedTuple):
    """They are [other result axes..., columns / width, summed axes..., width]."""

    side: int
    axes: list[int]  # The operand's, with its columns last.
    leading: int  # How many of those are the result's other axes.
    width: int
    rows: Index  # That read each element.

    @property
    def order(self) -> list[int]:
        last = len(self.axes) - 1
        return [*range(self.leading), last, *range(self.leading, last), last + 1]


class Packer:
    """A rule for all the graphs of a module."""

    def __init__(
        self, graphs: Iterable[Graph], family: TargetFamily, shared: WeightStore, set_up: GraphBuilder
    ) -> None:
        self._family, self._shared, self._set_up = family, shared, set_up
        graphs = list(graphs)
        self._seldom_run = {node for graph in graphs for node in _in_short_loops(graph)}
        layouts: dict[object, set[object]] = defaultdict(set)
        for weight, panels in (use for graph in graphs for use in self._uses_of_weights(graph)):
            layouts[self._shared.identity(weight)].add(panels and _layout(weight, panels))
        self._packed = {identity for identity, own in layouts.items() if len(own) == 1 and None not in own}

    def __call__(self, rewriter: Rewriter, node: Node, operands: list[Value]) -> list[Value] | None:
        b, panels = rewriter.b, _panels_for(node, self._shared.panel_bytes)
        if panels is None:
            return None
        old = node.operands[panels.side]
        if (weight := weight_behind(old)) and self._shared.identity(weight) in self._packed:
            packed = b.convert(self._packed_weight(b, weight, panels), old.dtype)
        elif self._family.panel_bytes and (
            shared_column(node) is not None or self._pays_before_a_loop(old, node, panels)
        ):
            packed = _by_columns(b, operands[panels.side], panels)
            packed = b.stored(in_panels(b, packed, panels.leading, panels.width))
        else:
            return None
        shape = [old.shape[axis] for axis in panels.axes]
        x = b.transpose(packed, np.argsort(panels.order).tolist())
        x = b.slice(b.reshape(x, [*shape[:-1], x.shape[-2] * panels.width]), [0] * old.rank, shape)
        operands[panels.side] = b.transpose(x, np.argsort(panels.axes).tolist())
        return list(b.emit(node.op, operands, [node.results[0].type]))

    def _uses_of_weights(self, graph: Graph) -> Iterator[tuple[Weight, _Panels | None]]:
        uses: list[tuple[Value, _Panels | None]] = [(x, None) for x in graph.body.results]
        for node in graph.body.walk() if self._shared.panel_bytes else ():
            if not is_view(node.results[0]):
                panels = _panels_for(node, self._shared.panel_bytes)
                uses += [
                    (x, panels if panels and n == panels.side else None) for n, x in enumerate(node.operands)
                ]
                uses += [(x, None) for region in node.regions for x in region.results]
        return ((weight, panels) for x, panels in uses if (weight := weight_behind(x)))

    def _packed_weight(self, b: GraphBuilder, weight: Weight, panels: _Panels) -> Value:
        def pack(b: GraphBuilder, x: Value) -> list[Value]:
            """Padded whole, a weight would be copied twice."""
            x, zeros = _by_columns(b, x, panels), [0] * x.rank
            axis, limits = panels.leading, list(x.shape)
            limits[axis] = whole = limits[axis] - limits[axis] % panels.width
            parts = b.slice(x, zeros, limits), b.slice(x, [*zeros[:axis], whole, *zeros[axis + 1 :]], x.shape)
            return [b.concatenate([in_panels(b, part, axis, panels.width) for part in parts], axis)]

        return self._shared.derive(b, self._set_up, weight, _layout(weight, panels), pack)[0]

    def _pays_before_a_loop(self, old: Value, node: Node, panels: _Panels) -> bool:
        if old.depth == node.results[0].depth or (panels.rows == 1 and node in self._seldom_run):
            return False
        is_plain = panels.axes[-1] == old.rank - 1 and not isinstance(old.op, g.Transpose)
        is_large = estimate(old.size) * old.dtype.itemsize >= _LARGE_BYTES
        is_seldom_read = panels.rows == 1 or (
            is_plain and is_at_most(panels.rows, self._family.unpacked_rows)
        )
        return not _is_view_of_many(old) and not (is_large and is_seldom_read)


def _in_short_loops(graph: Graph) -> Iterator[Node]:
    for loop in graph.body.nodes:
        if isinstance(loop.op, g.While):
            trips = trip_count(loop.regions[0], loop.regions[1], loop.operands)
            yield from loop.regions[1].nodes if trips is not None and is_at_most(trips, _FEW_TRIPS) else ()


def _panels_for(node: Node, panel_bytes: int) -> _Panels | None:
    if not isinstance(node.op, g.Dot) or not panel_bytes:
        return None
    result, labels = node.results[0], (node.op.left_labels, node.op.right_labels)
    wide = [axis for axis, size in enumerate(result.shape) if size != 1]
    if not wide:
        return None
    is_shared = shared_column(node) is not None
    side = int(
        estimate(node.operands[1].size) < estimate(node.operands[0].size)
        if is_shared
        else wide[-1] in labels[1]
    )
    old, own = node.operands[side], labels[side]
    shape, width, column = static(old.shape), panel_bytes // old.dtype.itemsize, own.index(wide[-1])
    if shape is None:
        return None
    others = sorted((axis for axis in range(old.rank) if axis != column), key=own.__getitem__)
    rows = product(size for axis, size in enumerate(result.shape) if axis not in own)
    leading = sum(own[axis] < result.rank for axis in others)
    if is_shared:  # Nothing is tiled, so one panel has all the columns.
        is_worth_it = not (
            is_at_most(rows, _FEW_READS) or _is_view_of_many(old) or _is_contiguous(old, column)
        )
        return _Panels(side, [*others, column], leading, shape[column], rows) if is_worth_it else None
    is_worth_it = shape[column] >= width and math.prod(shape) * old.dtype.itemsize >= _LEAST_BYTES
    return _Panels(side, [*others, column], leading, width, rows) if is_worth_it else None


def _layout(weight: Weight, panels: _Panels) -> Hashable:
    """Equal for uses of one weight that read the same panels."""
    return weight.untransposed(panels.axes), panels.leading, panels.width


def _by_columns(b: GraphBuilder, x: Value, panels: _Panels) -> Value:
    *others, column = panels.axes
    return b.transpose(x, [*others[: panels.leading], column, *others[panels.leading :]])


def _is_contiguous(value: Value, axis: int) -> bool:
    """In the memory that it is a view of."""
    along = Var("along", value.shape[axis])
    position = tuple(along.value if n == axis else 0 for n in range(value.rank))
    while is_view(value):
        position, value = (
            position if is_widening(value) else source_position(value, position),
            value.operands[0],
        )
    return stride_of(flatten(position, value.shape), along) == 1


def _is_view_of_many(value: Value) -> bool:
    """Whether storing the value would take far more memory than what it is made of."""
    while isinstance(value.op, g.Reshape | g.Transpose | g.Slice):
        value = value.operands[0]
    return isinstance(value.op, g.Windows | g.Broadcast)
