"""What grouping needs to know of each stored node: its loops, its reads and its cost."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from tensorkiln.fusion.expansion import Expander
from tensorkiln.fusion.patterns import Pattern, Patterns
from tensorkiln.fusion.stages import Domain, space_of, work_of
from tensorkiln.fusion.storage import is_stack, updated_by
from tensorkiln.ir import graph as g
from tensorkiln.ir.graph import Node, Value
from tensorkiln.ir.index import (
    Index,
    Shape,
    Var,
    estimate,
    exact_quotient,
    flatten,
    leaves,
    product,
    stride_of,
)
from tensorkiln.ir.kernel import Kind
from tensorkiln.ir.scalar import Access, Buffer, Expr, walk


class Read(NamedTuple):
    value: Value
    index: Index | None  # type: ignore[assignment]  # None if it depends on data.
    guards: Shape = ()  # Where one is negative, the index may be out of range.


@dataclass(frozen=True, eq=False)
class Unit:
    node: Node
    pattern: Pattern
    space: Domain
    point: Index  # The flat number of the parallel point, in terms of the variables in the reads.
    reads: tuple[Read, ...]
    ops: int
    # Of a true matrix product: how many leading axes are batch axes. Else None.
    batch_axes: int | None
    reduces_columns: bool  # Whether it is a reduction whose outputs' inputs lie side by side.

    @cached_property
    def size(self) -> Index:
        return product(self.space.parallel)

    @cached_property
    def work(self) -> int:
        return estimate(self.size * product(self.space.inner))

    @property
    def most_rows(self) -> Index:
        """The finest cut into rows at which it writes only its own row."""
        op = self.node.op
        return (
            product(self.space.parallel[: op.axis])
            if isinstance(op, g.Concatenate) and is_stack(self.node)
            else self.size
        )

    @property
    def is_update(self) -> bool:
        return bool(updated_by(self.node))

    def reads_own_point(self, read: Read) -> bool:
        return read.value.size == self.size and read.index == self.point and not read.guards

    def reads_own_row(self, read: Read, rows: Index) -> bool:
        """Whether the read stays in its row when both tensors are cut into that many rows."""
        if rows == 1:
            return True
        own, other = exact_quotient(self.size, rows), exact_quotient(read.value.size, rows)
        if own is None or other is None or read.index is None:
            return False
        row = self.point // own
        if not read.guards:
            return row == read.index // other
        # If all rows read alike, then a read outside its row would take the first or last out of range.
        return all(leaves(row).isdisjoint(leaves(x)) for x in (read.index - row * other, *read.guards))


class Describer:
    def __init__(self, stored: set[Value]) -> None:
        self._stored, self._patterns = stored, Patterns(stored)
        self._firsts: dict[int, Unit] = {}

    def __call__(self, node: Node) -> Unit:
        pattern = self._patterns.of(node)
        if (first := self._firsts.get(pattern.number)) is None:
            return self._firsts.setdefault(pattern.number, _describe(node, pattern, self._stored))
        own = dict(zip(first.pattern.values, pattern.values, strict=True))
        reads = tuple(Read(own[value], index, guards) for value, index, guards in first.reads)
        return replace(first, node=node, pattern=pattern, reads=reads)


def _describe(node: Node, pattern: Pattern, stored: set[Value]) -> Unit:
    space = space_of(node)
    reads: dict[Read, None] = {}

    def read(value: Value, index: Index, guards: Shape, offset: Expr | None) -> Expr:
        reads[Read(value, index if offset is None else None, guards)] = None
        return Expr(
            Access(Buffer("", value.dtype, 0), index), value.dtype, () if offset is None else (offset,)
        )

    axes = [Var(f"p{number}", size) for number, size in enumerate(space.parallel)]
    at = tuple(axis.value for axis in axes)
    inner = tuple(Var(f"q{number}", size).value for number, size in enumerate(space.inner))
    work = work_of(node, Expander(stored, read), at, inner)
    ops = sum(1 for part in walk([*work.results, *work.inputs, *work.combiner]) if part.operands)
    batch_axes = _batch_axes(axes, work.inputs[:2]) if space.kind is Kind.CONTRACT else None
    last = [axis for axis in axes if axis.extent != 1][-1:]
    strides = (
        stride_of(x.index, axis)
        for x in reads
        for axis in last
        if x.index and not x.guards and x.value.size != axis.extent
    )
    reduces_columns = bool(inner) and batch_axes is None and 1 in strides
    return Unit(
        node, pattern, space, flatten(at, space.parallel), tuple(reads), ops, batch_axes, reduces_columns
    )


def _batch_axes(axes: list[Var], operands: tuple[Expr, ...]) -> int | None:
    left, right = (
        {v for x in walk([side]) if isinstance(x.op, Access) for v in leaves(x.op.index)} for side in operands
    )
    if not any(axis in left - right for axis in axes) or not any(axis in right - left for axis in axes):
        return None
    return next(number for number, axis in enumerate(axes) if (axis in left) != (axis in right))
