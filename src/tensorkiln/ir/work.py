"""Counts the bytes that a launch must move and the arithmetic that it must do, however it is scheduled."""

from __future__ import annotations

from collections import defaultdict

from tensorkiln.ir.index import Index, Symbol, Var, leaves, minimum, product, substitute, total
from tensorkiln.ir.kernel import Kernel, Kind, Stage
from tensorkiln.ir.opcodes import is_opcode
from tensorkiln.ir.scalar import Access, Argument, Buffer, Expr, Holds, Position, walk
from tensorkiln.ir.words import Words

_NOT_ARITHMETIC = ("convert", "bitcast", "select")

_Axes = frozenset[Var]


def count_work(kernel: Kernel, sizes: tuple[Index, ...]) -> tuple[Index, Index]:
    """Bytes and floating-point operations, in terms of the run-time sizes that `sizes` is in."""
    counter = _Counter(kernel)
    for stage in kernel.stages:
        counter.add(stage)
    moved = total(
        # A slice or a gather touches part of a buffer, and no element counts twice in one direction.
        minimum(buffer.size, total(elements)) * buffer.dtype.itemsize
        for touched in (counter.read, counter.written)
        for buffer, elements in touched.items()
        if buffer not in kernel.temporaries
    )
    values = {Symbol(number): size for number, size in enumerate(sizes)}
    return substitute(moved, values), substitute(total(counter.operations), values)


def _axes_of(index: Index) -> _Axes:
    return frozenset(atom for atom in leaves(index) if isinstance(atom, Var))


def _points(axes: _Axes) -> Index:
    return product(axis.extent for axis in axes)


def _is_arithmetic(node: Expr) -> bool:
    return is_opcode(node.op) and node.op not in _NOT_ARITHMETIC and node.operands[0].dtype.is_float


class _Counter:
    """A value counts once for each point of the axes that it depends on, so recomputing it earns nothing."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.read: defaultdict[Buffer, list[Index]] = defaultdict(list)
        self.written: defaultdict[Buffer, list[Index]] = defaultdict(list)
        self.operations: list[Index] = []

    def add(self, stage: Stage) -> None:
        outer = frozenset((*self.kernel.axes, *stage.axes))
        everywhere = outer.union(stage.inner)
        stored = outer if stage.kind in (Kind.REDUCE, Kind.CONTRACT, Kind.ATTEND) else everywhere
        self._add_values([*stage.inputs, *stage.store_expressions()], stored)
        if stage.kind is Kind.ATTEND:
            scored = {x for node in walk(stage.inputs[:2]) for index in node.indices for x in leaves(index)}
            self.operations.append(
                2 * (_points(everywhere & scored) + _points(outer) * stage.inner[0].extent)
            )
        elif stage.words:
            terms = {Words.HALVES: 2, Words.NIBBLES: 8}.get(stage.words, 4)
            self.operations.append(_points(everywhere) * 2 * terms)
        elif stage.kind is Kind.CONTRACT:
            self.operations.append(_points(everywhere) * (2 * stage.inputs[0].dtype.is_float))
        elif stage.kind is not Kind.SORT:
            self.operations.append(_points(everywhere) * sum(map(_is_arithmetic, walk(stage.combiner))))
        for store in stage.stores:
            self.written[store.buffer].append(_points(stored))

    def _add_values(self, roots: list[Expr], stored: _Axes) -> None:
        depends: dict[Expr, _Axes] = {}
        counts: defaultdict[_Axes, int] = defaultdict(int)
        for node in walk(roots):
            axes = frozenset[Var]().union(*(depends[operand] for operand in node.operands))
            if isinstance(node.op, Access):
                buffer = node.op.buffer
                axes |= _axes_of(node.op.index)
                if buffer in self.kernel.temporaries:
                    axes = axes.union(self.kernel.axes)
                elif buffer not in self.written:
                    self.read[buffer].append(_points(axes))
            elif isinstance(node.op, (Position, Holds)):
                axes = _axes_of(node.op.index)
            elif isinstance(node.op, Argument):
                axes = stored
            elif _is_arithmetic(node):
                counts[axes] += 1
            depends[node] = axes
        self.operations += [_points(axes) * count for axes, count in counts.items()]
