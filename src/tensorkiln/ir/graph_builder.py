"""Builds graphs: infers types, shares equal nodes, hoists invariants out of loops, and drops dead code."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from tensorkiln.base.dtypes import BY_NUMPY_NAME, DType
from tensorkiln.ir import graph as g
from tensorkiln.ir.graph import Node, Region, Type, Value
from tensorkiln.ir.index import Index, ceil_divide, is_at_most, maximum, total
from tensorkiln.ir.opcodes import COMPARISONS, OPCODES, Opcode
from tensorkiln.ir.scalar import to_bits

Body: TypeAlias = Callable[..., Sequence[Value]]  # Takes a region's parameters, returns its results.

_COMPARED_BY_CONTENT_BYTES = 4096
_GLOBAL = (g.Scalar, g.Constant, g.Prepared, g.Size)


@dataclass
class _Scope:
    is_barrier: bool
    nodes: list[Node] = field(default_factory=list)
    known: dict[object, Node] = field(default_factory=dict)


def _may_leave_a_loop(node: Node) -> bool:
    """A loop or a branch was built for its depth, which its inner values record. A user's function may trap
    on operands for which the loop would not have run.
    """
    inner = (x.op for region in node.regions for x in region.nodes)
    return not any(isinstance(op, (*g.OPAQUE, g.Apply)) for op in (node.op, *inner))


class GraphBuilder:
    """Every method must be called from inside `region`. A subclass may override `emit` to rewrite."""

    def __init__(self) -> None:
        self._scopes: list[_Scope] = []

    def region(self, types: Sequence[Type], body: Body, *, is_conditional: bool = False) -> Region:
        """Work never moves out of a conditional region, since that would make it unconditional."""
        depth = len(self._scopes)
        scope = _Scope(is_barrier=is_conditional or depth == 0)
        parameters = tuple(Value(type, None, depth) for type in types)
        self._scopes.append(scope)
        try:
            results = tuple(body(*parameters))
        finally:
            self._scopes.pop()
        used = dict.fromkeys(results)
        live = []
        for node in reversed(scope.nodes):
            if not used.keys().isdisjoint(node.results):
                live.append(node)
                used.update(dict.fromkeys(node.inputs()))
        captures = tuple(value for value in used if value.depth < depth)
        return Region(parameters, tuple(reversed(live)), results, captures)

    def emit(
        self, op: g.Op, operands: Sequence[Value], types: Sequence[Type], regions: Sequence[Region] = ()
    ) -> tuple[Value, ...]:
        node, needed = Node(op, tuple(operands), tuple(regions)), 0
        for value in node.inputs():
            if value.depth > needed:
                needed = value.depth
        is_commutative = isinstance(op, g.Elementwise) and OPCODES[op.opcode].commutative
        key = (
            op,
            frozenset(operands) if is_commutative else node.operands,
            *types,
            *map(_region_key, regions),
        )
        for scope in self._scopes[needed:]:
            if (known := scope.known.get(key)) is not None:
                return known.results
        depth = len(self._scopes) - 1
        if isinstance(op, _GLOBAL):
            depth = 0
        while depth > needed and not self._scopes[depth].is_barrier and _may_leave_a_loop(node):
            depth -= 1
        node.results = tuple([Value(type, node, depth) for type in types])
        self._scopes[depth].nodes.append(node)
        self._scopes[depth].known[key] = node
        return node.results

    def _one(self, op: g.Op, operands: Sequence[Value], dtype: DType, shape: Sequence[Index]) -> Value:
        return self.emit(op, operands, (Type(dtype, tuple(shape)),))[0]

    def _scalar_region(self, dtypes: Sequence[DType], body: Body) -> Region:
        return self.region([Type(dtype, ()) for dtype in dtypes], body)

    # Constants

    def full(self, shape: Sequence[Index], number: int | float, dtype: DType) -> Value:
        return self.broadcast(self._one(g.Scalar(to_bits(number, dtype)), (), dtype, ()), shape, ())

    def constant(self, array: np.ndarray[Any, Any]) -> Value:
        dtype = BY_NUMPY_NAME[array.dtype.name]
        if array.size == 0:
            return self.full(array.shape, 0, dtype)
        bits = array.view(f"u{dtype.itemsize}")
        first = bits.flat[0]
        if first == bits.flat[-1] and first == bits.flat[array.size // 2] and (bits == first).all():
            scalar = self._one(g.Scalar(int(first) & (1 << dtype.bits) - 1), (), dtype, ())
            return self.broadcast(scalar, array.shape, ())
        identity = array.tobytes() if array.nbytes <= _COMPARED_BY_CONTENT_BYTES else object()
        return self._one(g.Constant(array, identity), (), dtype, array.shape)

    def size(self, index: Index, dtype: DType) -> Value:
        return (
            self.full((), index, dtype) if isinstance(index, int) else self._one(g.Size(index), (), dtype, ())
        )

    def iota(self, shape: Sequence[Index], axis: int, dtype: DType) -> Value:
        fits = is_at_most(shape[axis], 1 << 31)
        counter = dtype if dtype.is_integer and not dtype.is_narrow else DType.I32 if fits else DType.I64
        return self.broadcast(
            self.convert(self._one(g.Iota(), (), counter, [shape[axis]]), dtype), shape, [axis]
        )

    # Elementwise

    def apply(self, opcode: Opcode, *operands: Value | int | float) -> Value:
        """Python numbers and values of rank 0 are broadcast to the other operands' shape."""
        shape = max((operand.shape for operand in operands if isinstance(operand, Value)), key=len)
        typed = operands[1:] if opcode == "select" else operands
        dtype = next(operand.dtype for operand in typed if isinstance(operand, Value))
        values = [x if isinstance(x, Value) else self.full((), x, dtype) for x in operands]
        values = [x if x.rank else self.broadcast(x, shape, ()) for x in values]
        return self._one(g.Elementwise(opcode), values, DType.BOOL if opcode in COMPARISONS else dtype, shape)

    def convert(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype is dtype else self._one(g.Elementwise("convert"), [x], dtype, x.shape)

    def bitcast(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype is dtype else self._one(g.Elementwise("bitcast"), [x], dtype, x.shape)

    # Movement

    def broadcast(self, x: Value, shape: Sequence[Index], axes: Sequence[int]) -> Value:
        """As `broadcast_in_dim`: the axes come in any order, and those of size 1 may grow."""
        kept = [i for i, axis in enumerate(axes) if x.shape[i] != 1]
        x = self.reshape(x, [x.shape[i] for i in kept])
        targets = [axes[i] for i in kept]
        x = self.transpose(x, sorted(range(len(kept)), key=targets.__getitem__))
        if all(size == 1 or axis in targets for axis, size in enumerate(shape)) and x.rank:
            return self.reshape(x, shape)
        return self._one(g.Broadcast(tuple(sorted(targets))), [x], x.dtype, shape) if shape else x

    def reshape(self, x: Value, shape: Sequence[Index]) -> Value:
        return x if x.shape == tuple(shape) else self._one(g.Reshape(), [x], x.dtype, shape)

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        if list(order) == sorted(order):
            return x
        return self._one(g.Transpose(tuple(order)), [x], x.dtype, [x.shape[axis] for axis in order])

    def slice(
        self, x: Value, starts: Sequence[Index], limits: Sequence[Index], steps: Sequence[int] | None = None
    ) -> Value:
        steps = [1] * x.rank if steps is None else steps
        shape = tuple(ceil_divide(b - a, step) for a, b, step in zip(starts, limits, steps, strict=True))
        if shape == x.shape:
            return x
        return self._one(g.Slice(tuple(starts), tuple(steps)), [x], x.dtype, shape)

    def reverse(self, x: Value, axes: Sequence[int]) -> Value:
        starts = tuple(size - 1 if axis in axes else 0 for axis, size in enumerate(x.shape))
        steps = tuple(-1 if axis in axes else 1 for axis in range(x.rank))
        return self._one(g.Slice(starts, steps), [x], x.dtype, x.shape) if axes else x

    def windows(
        self, x: Value, sizes: Sequence[Index], steps: Sequence[int], dilations: Sequence[int]
    ) -> Value:
        places = [
            maximum((extent - (size - 1) * dilation - 1) // step + 1, 0)
            for extent, size, step, dilation in zip(x.shape, sizes, steps, dilations, strict=True)
        ]
        return self._one(g.Windows(tuple(steps), tuple(dilations)), [x], x.dtype, [*places, *sizes])

    def pad(
        self,
        x: Value,
        fill: Value,
        lows: Sequence[Index],
        highs: Sequence[Index],
        interiors: Sequence[int] | None = None,
    ) -> Value:
        """As `stablehlo.pad`: the edges may be negative."""
        interiors = [0] * x.rank if interiors is None else interiors
        shape = [
            low + size + maximum(size - 1, 0) * interior + high
            for low, size, interior, high in zip(lows, x.shape, interiors, highs, strict=True)
        ]
        if all(amount == 0 for amount in (*lows, *highs, *interiors)):
            return x
        return self._one(g.Pad(tuple(lows), tuple(i + 1 for i in interiors)), [x, fill], x.dtype, shape)

    def concatenate(self, parts: Sequence[Value], axis: int) -> Value:
        parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
        shape = list(parts[0].shape)
        shape[axis] = total(part.shape[axis] for part in parts)
        return parts[0] if len(parts) == 1 else self._one(g.Concatenate(axis), parts, parts[0].dtype, shape)

    def stored(self, x: Value) -> Value:
        return self._one(g.Stored(), [x], x.dtype, x.shape)

    # Indexing by data

    def gather(
        self, x: Value, axes: Sequence[int], starts: Sequence[Value], window: Sequence[Index]
    ) -> Value:
        if not axes:
            return self.slice(x, [0] * x.rank, window)
        return self._one(g.Gather(tuple(axes)), [x, *starts], x.dtype, [*starts[0].shape, *window])

    def update(self, x: Value, window: Value, starts: Sequence[Value]) -> Value:
        return (
            window
            if window.shape == x.shape
            else self._one(g.Update(), [x, window, *starts], x.dtype, x.shape)
        )

    def scatter(
        self,
        xs: Sequence[Value],
        updates: Sequence[Value],
        axes: Sequence[int],
        starts: Sequence[Value],
        body: Body,
    ) -> tuple[Value, ...]:
        region = self._scalar_region([x.dtype for x in xs] * 2, body)
        return self.emit(g.Scatter(tuple(axes)), [*xs, *updates, *starts], [x.type for x in xs], [region])

    # Combining elements

    def reduce(
        self, xs: Sequence[Value], initials: Sequence[Value], axes: Sequence[int], body: Body
    ) -> tuple[Value, ...]:
        shape = tuple(size for axis, size in enumerate(xs[0].shape) if axis not in axes)
        region = self._scalar_region([x.dtype for x in xs] * 2, body)
        types = [Type(x.dtype, shape) for x in xs]
        return self.emit(g.Reduce(tuple(sorted(axes))), [*xs, *initials], types, [region])

    def scan(
        self, xs: Sequence[Value], initials: Sequence[Value], axis: int, reverse: bool, body: Body
    ) -> tuple[Value, ...]:
        region = self._scalar_region([x.dtype for x in xs] * 2, body)
        return self.emit(g.Scan(axis, reverse), [*xs, *initials], [x.type for x in xs], [region])

    def sort(self, xs: Sequence[Value], axis: int, is_less: Body) -> tuple[Value, ...]:
        region = self._scalar_region([x.dtype for x in xs for _ in range(2)], is_less)
        return self.emit(g.Sort(axis), xs, [x.type for x in xs], [region])

    def dot(
        self,
        left: Value,
        right: Value,
        left_labels: Sequence[int],
        right_labels: Sequence[int],
        rank: int,
        terms: Sequence[Value] = (),
        *,
        allows_tf32: bool = False,
    ) -> Value:
        """`rank` is the result's; see `Dot` for the labels, which must leave no number out."""
        sizes = dict(zip((*left_labels, *right_labels), (*left.shape, *right.shape), strict=True))
        op = g.Dot(tuple(left_labels), tuple(right_labels), allows_tf32)
        return self._one(op, [left, right, *terms], left.dtype, [sizes[label] for label in range(rank)])

    # Control flow

    def while_loop(
        self, state: Sequence[Value], condition: Body, body: Body, trips: Index | None = None
    ) -> tuple[Value, ...]:
        """The condition returns a sequence of one bool."""
        types = [value.type for value in state]
        return self.emit(
            g.While(trips), state, types, [self.region(types, condition), self.region(types, body)]
        )

    def case(self, selector: Value, branches: Sequence[Body]) -> tuple[Value, ...]:
        regions = [self.region((), branch, is_conditional=True) for branch in branches]
        return self.emit(g.Case(), [selector], [result.type for result in regions[0].results], regions)


def _region_key(region: Region) -> object:
    """Equal for regions that compute the same from the same captures."""
    if any(node.regions for node in region.nodes):
        return region
    local = (*region.parameters, *(result for node in region.nodes for result in node.results))
    numbers = {value: number for number, value in enumerate(local)}
    nodes = tuple(
        (node.op, node.results[0].type, *(numbers.get(x, x) for x in node.operands)) for node in region.nodes
    )
    return nodes, tuple(numbers.get(result, result) for result in region.results)
