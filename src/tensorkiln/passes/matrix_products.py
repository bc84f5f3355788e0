"""A `Dot` seen as rows times a matrix of columns, and that matrix in panels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tensorkiln.base.dtypes import DType
from tensorkiln.ir import graph as g
from tensorkiln.ir.graph import Node, Type, Value
from tensorkiln.ir.graph_builder import GraphBuilder
from tensorkiln.ir.index import Index, Shape, product
from tensorkiln.ir.scalar import from_bits
from tensorkiln.passes.constants import is_widening, static

PANEL_COLUMNS = 16  # Of words, a cache line.


class MatrixProduct(NamedTuple):
    """Lists of labels. The matrix is [batch..., column, summed...], with all its own axes as one."""

    node: Node
    side: int  # The matrix's.
    batch: list[int]
    columns: list[int]
    summed: list[int]

    @property
    def labels(self) -> tuple[int, ...]:
        assert isinstance(self.node.op, g.Dot)
        return self.node.op.right_labels if self.side else self.node.op.left_labels

    @property
    def row_labels(self) -> tuple[int, ...]:
        return self._replace(side=1 - self.side).labels

    @property
    def order(self) -> tuple[int, ...]:
        return tuple(map(self.labels.index, (*self.batch, *self.columns, *self.summed)))

    @property
    def shape(self) -> tuple[int, ...]:
        sizes = dict(zip(self.labels, self.node.operands[self.side].shape, strict=True))
        width = product(map(sizes.__getitem__, self.columns))
        shape = static([*map(sizes.__getitem__, self.batch), width, *map(sizes.__getitem__, self.summed)])
        assert shape is not None
        return shape

    @property
    def width(self) -> int:
        return self.shape[len(self.batch)]

    @property
    def rows(self) -> Index:
        return product(size for n, size in enumerate(self.node.results[0].shape) if n not in self.labels)

    def as_matrix(self, b: GraphBuilder, operand: Value) -> Value:
        return b.reshape(b.transpose(operand, self.order), self.shape)

    def as_operand(self, b: GraphBuilder, matrix: Value) -> Value:
        shape = self.node.operands[self.side].shape
        return b.transpose(b.reshape(matrix, [shape[axis] for axis in self.order]), inverse(self.order))


def matrix_product(node: Node, side: int) -> MatrixProduct | None:
    """None unless that operand has a fixed shape, and enough columns to fill a panel."""
    if not isinstance(node.op, g.Dot) or node.operands[2:] or static(node.operands[side].shape) is None:
        return None
    rank, sides = node.results[0].rank, (node.op.left_labels, node.op.right_labels)
    own, others = sorted(sides[side]), sides[1 - side]
    batch, columns = (
        [x for x in own if x < rank and (x in others) == is_shared] for is_shared in (True, False)
    )
    found = MatrixProduct(node, side, batch, columns, [x for x in own if x >= rank])
    return found if found.summed and found.width >= PANEL_COLUMNS else None


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def in_panels(b: GraphBuilder, x: Value, axis: int, width: int = PANEL_COLUMNS) -> Value:
    """That axis counts the panels, and a new last one the columns in each."""
    spare = [-size % width * (n == axis) for n, size in enumerate(x.shape)]
    x = b.pad(x, b.full((), 0, x.dtype), [0] * x.rank, spare)
    x = b.reshape(x, (*x.shape[:axis], x.shape[axis] // width, width, *x.shape[axis + 1 :]))
    return b.transpose(x, [*range(axis + 1), *range(axis + 2, x.rank), axis + 1])


def from_panels(b: GraphBuilder, x: Value, axis: int, columns: Index) -> Value:
    """Undoes `in_panels`, as a view."""
    before, after = x.shape[:axis], x.shape[axis + 1 : -1]
    x = b.transpose(x, [*range(axis + 1), x.rank - 1, *range(axis + 1, x.rank - 1)])
    x = b.reshape(x, (*before, x.shape[axis] * x.shape[axis + 1], *after))
    return b.slice(x, [0] * x.rank, (*before, columns, *after))


class NarrowForm(NamedTuple):
    """An operand as `views(source - zero)`, with its widenings left out. The views may pad with zeros."""

    source: Value
    views: tuple[Value, ...] = ()
    zero: Value | None = None  # A scalar that the source's type can hold.

    def viewed(self, b: GraphBuilder) -> Value:
        """In the source's type, and with `zero` still in it."""
        x = self.source
        for view in self.views:
            assert view.op is not None
            fill = [b.convert(self.zero or view.operands[1], x.dtype)] if isinstance(view.op, g.Pad) else []
            (x,) = b.emit(view.op, [x, *fill], [Type(x.dtype, view.shape)])
        return x


def narrow_form(x: Value) -> NarrowForm:
    found, views, zero = NarrowForm(x), tuple[Value, ...](), None
    while True:
        is_padded = isinstance(x.op, g.Pad) and x.operands[1].op == g.Scalar(0) and zero is None
        if is_padded or isinstance(x.op, g.Reshape | g.Transpose | g.Slice | g.Windows):
            views = (x, *views)
        elif zero is None and (subtracted := _zero_point(x)):
            zero = subtracted
        elif not _is_widened(x):
            return found
        elif zero is None or _is_byte_like(zero, x.operands[0].dtype):
            found = NarrowForm(x.operands[0], views, zero)
        x = x.operands[0]


def _is_widened(x: Value) -> bool:
    if x.op != g.Elementwise("convert"):
        return False
    old, new = x.operands[0].dtype, x.dtype
    if old.is_integer and new.is_integer:
        return new.limits[0] <= old.limits[0] and old.limits[1] <= new.limits[1]
    return old.is_float and new.is_float and is_widening(x)


def _zero_point(x: Value) -> Value | None:
    """The scalar that is subtracted, in a type that holds any difference of bytes."""
    is_difference = x.op == g.Elementwise("sub") and x.dtype in (DType.I16, DType.I32)
    return x.operands[1].operands[0] if is_difference and x.operands[1].op == g.Broadcast(()) else None


def _is_byte_like(zero: Value, dtype: DType) -> bool:
    """Whether that is a type of bytes which holds the scalar."""
    if dtype.bits != 8:
        return False
    if isinstance(zero.op, g.Scalar):
        return dtype.limits[0] <= from_bits(zero.op.bits, zero.dtype) <= dtype.limits[1]
    return _is_widened(zero) and zero.operands[0].dtype is dtype


def along(b: GraphBuilder, x: Value, axis: int, function: Callable[[Value], Sequence[Value]]) -> list[Value]:
    """Applies a function of the last axis to that one, before any windows that merely repeat its work."""
    views, source, at = [], x, axis
    while (inner := axis_beneath(source, at)) is not None:
        views.append((source, at))
        source, at = source.operands[0], inner
        if isinstance(views[-1][0].op, g.Windows):
            break
    else:
        views, source, at = [], x, axis
    order = [*(n for n in range(source.rank) if n != at), at]
    results = [b.transpose(y, inverse(order)) for y in function(b.transpose(source, order))]
    sizes = [y.shape[at] for y in results]
    for view, place in reversed(views):
        assert view.op is not None
        shapes: list[Shape] = [(*view.shape[:place], size, *view.shape[place + 1 :]) for size in sizes]
        results = [
            b.emit(view.op, [y], [Type(y.dtype, shape)])[0] for y, shape in zip(results, shapes, strict=True)
        ]
    return results


def axis_beneath(view: Value, axis: int) -> int | None:
    """Which axis of its operand that one is, if it is one."""
    match view.op:
        case g.Transpose(order):
            return order[axis]
        case g.Windows(steps) if axis < len(steps):
            return axis if view.shape[len(steps) + axis] == steps[axis] == 1 else None
        case g.Reshape():
            shape, wanted = view.operands[0].shape, (product(view.shape[:axis]), view.shape[axis])
            return next((n for n in range(len(shape)) if (product(shape[:n]), shape[n]) == wanted), None)
    return None
