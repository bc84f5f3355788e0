"""Finds the weight behind a value, and works things out from it once: while compiling, or in the set-up."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorkiln.base.memory import require_memory
from tensorkiln.ir import graph as g
from tensorkiln.ir.contents import Array, Contents
from tensorkiln.ir.graph import Node, Region, Value
from tensorkiln.ir.graph_builder import GraphBuilder
from tensorkiln.ir.in_numpy import IN_NUMPY
from tensorkiln.ir.index import bounds
from tensorkiln.passes.constants import is_widening, move, static
from tensorkiln.passes.set_up import prepared


class Weight(NamedTuple):
    """A constant or a prepared array, and the views that lead from it to a value, widenings aside."""

    root: Value
    views: tuple[Value, ...]

    def untransposed(self, axes: Sequence[int]) -> tuple[Hashable, tuple[int, ...]]:
        """The views but for any last transposes, and where these axes were before those."""
        views = list(self.views)
        while views and isinstance(last := views[-1].op, g.Transpose):
            axes = [last.order[axis] for axis in axes]
            views.pop()
        return tuple((x.op, x.shape) for x in views), tuple(axes)

    def viewed(self, b: GraphBuilder, x: Value) -> Value:
        """The same views of another value."""
        for view in self.views:
            assert view.op is not None
            (x,) = b.emit(view.op, [x], [g.Type(x.dtype, view.shape)])
        return x


class WeightStore:
    """What has been made of a module's constants, which its entries and its families of targets share."""

    def __init__(self, panel_bytes: int) -> None:
        self.panel_bytes = panel_bytes
        self.contents = Contents()
        self.arrays: dict[object, list[Array]] = {}

    def identity(self, weight: Weight) -> Hashable:
        op = weight.root.op
        return id(self.contents.first_like(op.array)) if isinstance(op, g.Constant) else op

    def derive(
        self,
        b: GraphBuilder,
        set_up: GraphBuilder,
        weight: Weight,
        purpose: Hashable,
        function: Callable[[GraphBuilder, Value], Sequence[Value]],
    ) -> list[Value]:
        """The function of the viewed weight. For one weight, equal purposes must give equal results."""
        op = weight.root.op
        if isinstance(op, g.Prepared):
            return [prepared(b, x) for x in function(set_up, weight.viewed(set_up, op.value))]
        assert isinstance(op, g.Constant)
        if (key := (self.identity(weight), purpose)) not in self.arrays:
            own = GraphBuilder()
            region = own.region([weight.root.type], lambda x: function(own, weight.viewed(own, x)))
            self.arrays[key] = [np.ascontiguousarray(x) for x in evaluate(region, op.array)]
        return [b.constant(array) for array in self.arrays[key]]


def is_view(value: Value) -> bool:
    op = value.op
    if isinstance(op, g.Reshape | g.Transpose | g.Slice):
        return static((*value.shape, *(op.starts if isinstance(op, g.Slice) else ()))) is not None
    return is_widening(value)


def weight_behind(value: Value) -> Weight | None:
    views: list[Value] = []
    while is_view(value):
        views += [] if is_widening(value) else [value]
        value = value.operands[0]
    return Weight(value, tuple(reversed(views))) if isinstance(value.op, g.Data) else None


def evaluate(region: Region, *arguments: Array) -> list[Array]:
    """Only for what the passes themselves do to weights. Each array is freed after its last use."""
    arrays = dict(zip(region.parameters, arguments, strict=True))
    uses = Counter([*region.results, *(x for node in region.nodes for x in node.operands)])
    for node in region.nodes:
        arrays[node.results[0]] = compute(node, [arrays[x] for x in node.operands])
        uses.subtract(node.operands)
        for x in node.operands:
            if not uses[x]:
                arrays.pop(x, None)
    return [arrays[x] for x in region.results]


def compute(node: Node, arrays: Sequence[Array]) -> Array:
    (result,) = node.results
    shape, dtype = tuple(bounds(size)[1] for size in result.shape), result.dtype.numpy
    match node.op:
        case g.Constant(array):
            return array
        case g.Scalar(bits):
            return np.array(bits, f"u{dtype.itemsize}").view(dtype)
        case g.Iota():
            return np.arange(shape[0], dtype=dtype)
        case g.Broadcast(axes):
            return np.broadcast_to(
                arrays[0].reshape([n if i in axes else 1 for i, n in enumerate(shape)]), shape
            )
        case g.Concatenate(axis):
            return np.concatenate(arrays, axis, out=np.empty(shape, dtype))
        case g.Reduce(axes):
            combiner = node.regions[0].results[0].op
            assert isinstance(combiner, g.Elementwise)
            function: Any = IN_NUMPY[combiner.opcode]
            return np.asarray(function.reduce(arrays[0], axes, dtype, initial=arrays[1]))
        case g.Slice() | g.Transpose() | g.Reshape():
            return move(node.op, arrays[0], shape)  # type: ignore[return-value]
    require_memory(bounds(result.size)[1] * dtype.itemsize, "packing the weights")
    if isinstance(node.op, g.Pad):
        padded = np.full(shape, arrays[1])
        padded[tuple(map(slice, arrays[0].shape))] = arrays[0]
        return padded
    if not isinstance(node.op, g.Elementwise):
        return np.ascontiguousarray(arrays[0])
    with np.errstate(all="ignore"):
        if node.op.opcode in ("convert", "bitcast"):
            return arrays[0].astype(dtype) if node.op.opcode == "convert" else arrays[0].view(dtype)
        return np.asarray(IN_NUMPY[node.op.opcode](*arrays))
