"""Describes each stored node as the stage that would compute it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from operator import add

from tensorkiln.base.dtypes import DType
from tensorkiln.fusion.expansion import Expander, clamp_start, index_value, offset_of
from tensorkiln.fusion.storage import is_stack, stacked_parts
from tensorkiln.ir import graph as g
from tensorkiln.ir.graph import Node
from tensorkiln.ir.index import Index, Shape, bounds, maximum, product, strides
from tensorkiln.ir.kernel import Kind
from tensorkiln.ir.scalar import Expr, argument, select
from tensorkiln.ir.words import Words


@dataclass(frozen=True)
class Domain:
    """The loops of a node's stage."""

    kind: Kind
    parallel: Shape
    inner: Shape = ()


@dataclass(frozen=True)
class Work:
    """What a node's stage does at one point. `results[i]` is stored at `position` of result i.

    A stack has one result, with an element for each of its parts, at the places in `parts`.
    """

    position: Shape
    results: tuple[Expr, ...]
    inputs: tuple[Expr, ...] = ()
    initials: tuple[Expr, ...] = ()
    combiner: tuple[Expr, ...] = ()
    offset: Expr | None = None
    condition: Expr | None = None
    parts: tuple[Shape, ...] = ()


def space_of(node: Node) -> Domain:
    shape = node.results[0].shape
    match node.op:
        case g.Reduce(axes):
            return Domain(Kind.REDUCE, shape, tuple(node.operands[0].shape[axis] for axis in axes))
        case g.Dot(labels):
            sizes = dict(zip(labels, node.operands[0].shape, strict=True))
            return Domain(
                Kind.CONTRACT, shape, tuple(sizes[label] for label in sorted(sizes) if label >= len(shape))
            )
        case g.Attend(depth):
            return Domain(Kind.ATTEND, shape, (node.operands[0].shape[-1], depth))
        case g.WordDot(_, labels):
            *extents, words = node.operands[1].shape
            summed = (
                size for label, size in sorted(zip(labels, extents, strict=True)) if label >= len(shape)
            )
            return Domain(Kind.CONTRACT, shape, (*summed, words))
        case g.Scan(axis) | g.Sort(axis):
            kind = Kind.SCAN if isinstance(node.op, g.Scan) else Kind.SORT
            return Domain(kind, (*shape[:axis], *shape[axis + 1 :]), (node.operands[0].shape[axis],))
        case g.Concatenate() if is_stack(node):
            return Domain(Kind.MAP, stacked_parts(node)[0][0].shape)
        case g.Update():
            return Domain(Kind.MAP, node.operands[1].shape)
        case g.Scatter(axes):
            (batch, window), ordered = _scatter_shapes(node), _overlapping_axes(node, axes)
            apart = tuple(size for axis, size in enumerate(window) if axis not in ordered)
            return Domain(Kind.SCATTER, apart, (*batch, *(window[axis] for axis in ordered)))
    return Domain(Kind.MAP, shape)


def work_of(
    node: Node, expander: Expander, at: Shape, inner: Shape, *, before: int = 0, after: int = 0
) -> Work:
    """The work at a point. `before` and `after` count the results of the reductions that share the stage."""
    count = len(node.results)
    dtypes = [result.dtype for result in node.results]
    results = tuple(argument(before + number, dtype) for number, dtype in enumerate(dtypes))

    def elements(first: int, position: Sequence[Index]) -> tuple[Expr, ...]:
        return tuple(expander.element(operand, position) for operand in node.operands[first : first + count])

    def combiner() -> tuple[Expr, ...]:
        following = [
            argument(2 * before + count + after + number, dtype) for number, dtype in enumerate(dtypes)
        ]
        return expander.region(node.regions[0], [*results, *following])

    match node.op:
        case g.Reduce(axes):
            kept, reduced = iter(at), iter(inner)
            source = [next(reduced if axis in axes else kept) for axis in range(node.operands[0].rank)]
            return Work(at, results, elements(0, source), elements(count, ()), combiner())
        case g.Dot(left, right):
            point = (*at, *inner)
            pairs = zip(node.operands[:2], (left, right), strict=True)
            factors = [expander.element(x, [point[i] for i in labels]) for x, labels in pairs]
            if node.operands[2:]:
                term = index_value(inner[0], DType.I64 if bounds(inner[0])[1] >> 31 else DType.I32)
                start, stop = (expander.element(x, ()).to(term.dtype) for x in node.operands[2:])
                is_counted = (term >= start) & (term < stop)
                factors = [select(is_counted, x, 0) for x in factors]
            return Work(at, results, tuple(factors))
        case g.Attend(_, axis):
            key, expander.term = inner
            spots = *[(*at[:axis], *at[axis + 1 :], key)] * 2, (*at, key)
            score, is_masked, value = map(expander.element, node.operands, spots)
            inputs = (*expander.factors, value, is_masked)
            return Work(at, results, inputs, (), (score,))
        case g.WordDot(left, right, words):
            *labelled, word = (*at, *inner)
            rows, columns = ([labelled[label] for label in labels] for labels in (left, right))
            places = [*rows, word], [*columns, word], rows, rows, columns
            factors = list(map(expander.element, node.operands, places))
            if words is Words.NIBBLES:
                factors.append(expander.element(node.operands[0], [*rows, node.operands[1].shape[-1] + word]))
            return Work(at, results, tuple(factors))
        case g.Scan(axis, reverse):
            step = node.results[0].shape[axis] - 1 - inner[0] if reverse else inner[0]
            position = (*at[:axis], step, *at[axis:])
            return Work(position, results, elements(0, position), elements(count, ()), combiner())
        case g.Sort(axis):
            position = (*at[:axis], inner[0], *at[axis:])
            compared = [argument(number, dtypes[number // 2]) for number in range(2 * count)]
            return Work(
                position, results, elements(0, position), (), expander.region(node.regions[0], compared)
            )
        case g.Concatenate() if is_stack(node):
            cells = stacked_parts(node)
            parts = tuple(tuple(map(add, start, at)) for _, start in cells)
            return Work(at, tuple(expander.element(cell, at) for cell, _ in cells), parts=parts)
        case g.Update():
            target, window, *corner = node.operands
            rooms = [whole - part for whole, part in zip(target.shape, window.shape, strict=True)]
            axes = tuple(axis for axis, room in enumerate(rooms) if room != 0)
            clamped = [clamp_start(expander.element(corner[axis], ()), rooms[axis]) for axis in axes]
            offset = offset_of(clamped, [strides(target.shape)[axis] for axis in axes])
            return Work(at, elements(1, at), offset=offset)
        case g.Scatter(axes):
            ordered = _overlapping_axes(node, axes)
            batch = inner[: len(inner) - len(ordered)]
            apart, in_turn = iter(at), iter(inner[len(batch) :])
            position = tuple(next(in_turn if x in ordered else apart) for x in range(node.results[0].rank))
            offset, condition = _scatter_place(node, axes, expander, batch)
            return Work(
                position, results, elements(count, (*batch, *position)), (), combiner(), offset, condition
            )
    return Work(at, (expander.definition(node.results[0], at),))


def _scatter_shapes(node: Node) -> tuple[Shape, Shape]:
    """The batch and the window."""
    updates = node.operands[len(node.results)].shape
    batch_rank = len(updates) - node.results[0].rank
    return updates[:batch_rank], updates[batch_rank:]


def _overlapping_axes(node: Node, axes: tuple[int, ...]) -> list[int]:
    """Those along which different positions in two windows can be one place, so that order matters."""
    batch, window = _scatter_shapes(node)
    return [x for x in sorted(axes) if product(batch) != 1 and window[x] != node.results[0].shape[x]]


def _scatter_place(
    node: Node, axes: tuple[int, ...], expander: Expander, batch: Shape
) -> tuple[Expr | None, Expr | None]:
    """Where a window starts, and whether all of it is in range."""
    shape, window = node.results[0].shape, _scatter_shapes(node)[1]
    starts, condition = [], None
    for axis, value in zip(axes, node.operands[2 * len(node.results) :], strict=True):
        start = expander.element(value, batch).to(DType.I64)
        places = maximum(shape[axis] - window[axis] + 1, 0)
        is_inside = start.bitcast(DType.U64) < index_value(places, DType.U64)
        condition = is_inside if condition is None else condition & is_inside
        starts.append(start)
    return offset_of(starts, [strides(shape)[axis] for axis in axes]), condition
