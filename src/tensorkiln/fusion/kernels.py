"""Writes a group as a Kernel."""

from __future__ import annotations

from collections.abc import Container, Hashable
from itertools import cycle
from typing import TypeAlias

from tensorkiln.fusion.axes import canonicalize
from tensorkiln.fusion.expansion import Expander
from tensorkiln.fusion.grouping import Group
from tensorkiln.fusion.stages import Work, work_of
from tensorkiln.fusion.storage import storage_of, updated_by
from tensorkiln.fusion.units import Unit
from tensorkiln.ir import graph as g
from tensorkiln.ir.fused import Call
from tensorkiln.ir.graph import Node, Value
from tensorkiln.ir.index import Index, Shape, Symbol, Var, exact_quotient, flatten, product, reshape_position
from tensorkiln.ir.kernel import Kernel, Kind, Stage, Store, load
from tensorkiln.ir.scalar import Buffer, Expr

# Each kernel's first call, and its group's values in their order.
Firsts: TypeAlias = dict[Hashable, tuple[Call, list[Value]]]


def build_call(group: Group, stored: set[Value], needed_outside: Container[Value], firsts: Firsts) -> Call:
    places: dict[Value, int] = {}
    key: list[Hashable] = [group.rows, tuple(map(len, group.stages))]
    for unit in group.units():
        key += unit.pattern.number, *(x in needed_outside for x in unit.node.results)
        key += (places.setdefault(x, len(places)) for x in unit.pattern.values)
    if (found := firsts.get(tuple(key))) is None:
        found = firsts[tuple(key)] = _KernelWriter(group, stored, needed_outside).call(), list(places)
    first, own = found[0], dict(zip(found[1], places, strict=True)).__getitem__
    inputs, outputs = (tuple(map(own, part)) for part in (first.inputs, first.outputs))
    return Call(first.kernel, inputs, outputs, first.sizes, updated_by(group.stages[0][0].node))


def build_invocation(node: Node, op: g.Invoke) -> Call:
    """Each size that is open becomes one of the kernel's own."""
    sizes: dict[Index, Index] = {}

    def own(size: Index) -> Index:
        return size if isinstance(size, int) else sizes.setdefault(size, Symbol(len(sizes)).value)

    inputs, outputs = (
        tuple(Buffer(f"{prefix}{number}", x.dtype, own(x.size)) for number, x in enumerate(values))
        for prefix, values in (("in", node.operands), ("out", node.results))
    )
    invocation = g.Invoke(op.extern, own(op.rows), tuple(map(own, op.steps)), tuple(map(own, op.sizes)))
    kernel = Kernel(inputs, outputs, (), len(sizes), (), (), invocation)
    return Call(kernel, tuple(map(storage_of, node.operands)), node.results, tuple(sizes))


def _cut(shape: Shape, rows: Index) -> tuple[Shape, Shape]:
    """The shape as axes that number the rows, and axes within a row."""
    for end in range(len(shape) + 1):
        leading = product(shape[:end])
        if leading == rows:
            return shape[:end], shape[end:]
        part = exact_quotient(rows, leading)
        if part is not None and end < len(shape) and (rest := exact_quotient(shape[end], part)) is not None:
            return (*shape[:end], part), (rest, *shape[end + 1 :])
    return (rows,), (product(shape) // rows,)


class _KernelWriter:
    def __init__(self, group: Group, stored: set[Value], needed_outside: Container[Value]) -> None:
        self.group = group
        self.stored = stored
        self.rows = group.rows if len(group.stages) > 1 else 1
        row_shape = _cut(group.stages[0][0].space.parallel, self.rows)[0]
        self.axes = tuple(Var(f"row{number}", size) for number, size in enumerate(row_shape))
        self.row = flatten([axis.value for axis in self.axes], row_shape)
        self.inputs: dict[Value, Buffer] = {}
        self.outputs: dict[Value, Buffer] = {}
        self.temporaries: dict[Value, Buffer] = {}
        self.in_registers: dict[Value, Expr] = {}
        for number, stage in enumerate(group.stages):
            read_later = {
                read.value for later in group.stages[number + 1 :] for x in later for read in x.reads
            }
            for unit in stage:
                for value in unit.node.results:
                    if value in needed_outside or unit.is_update:
                        self.outputs[value] = Buffer(f"out{len(self.outputs)}", value.dtype, value.size)
                    elif value in read_later:
                        size = value.size // self.rows
                        self.temporaries[value] = Buffer(f"tmp{len(self.temporaries)}", value.dtype, size)

    def call(self) -> Call:
        stages = tuple(map(self._stage, self.group.stages))
        inputs, outputs, temporaries = (
            tuple(x.values()) for x in (self.inputs, self.outputs, self.temporaries)
        )
        kernel, sizes = canonicalize(Kernel(inputs, outputs, temporaries, 0, self.axes, stages))
        return Call(kernel, tuple(self.inputs), tuple(self.outputs), sizes)

    def _locate(self, value: Value, index: Index) -> tuple[Buffer, Index]:
        if value in self.temporaries:
            return self.temporaries[value], index - self.row * self.temporaries[value].size
        if value in self.outputs:
            return self.outputs[value], index
        return self.inputs.setdefault(value, Buffer(f"in{len(self.inputs)}", value.dtype, value.size)), index

    def _read(self, value: Value, index: Index, guards: Shape, offset: Expr | None) -> Expr:
        if value in self.in_registers:
            return self.in_registers[value]
        return load(*self._locate(value, index), guards, offset)

    def _stage(self, units: list[Unit]) -> Stage:
        space = units[0].space
        axes = tuple(
            Var(f"at{number}", size) for number, size in enumerate(_cut(space.parallel, self.rows)[1])
        )
        inner = tuple(Var(f"over{number}", size) for number, size in enumerate(space.inner))
        point, shape = (
            [axis.value for axis in (*self.axes, *axes)],
            [axis.extent for axis in (*self.axes, *axes)],
        )
        remaining = sum(len(unit.node.results) for unit in units if unit.space.kind is Kind.REDUCE)
        before = 0
        works: list[Work] = []
        stores: list[Store] = []
        self.in_registers = {}
        for unit in units:
            count = len(unit.node.results) if unit.space.kind is Kind.REDUCE else 0
            remaining -= count
            at = reshape_position(point, shape, unit.space.parallel)
            expander = Expander(self.stored, self._read)
            work = work_of(
                unit.node, expander, at, tuple(x.value for x in inner), before=before, after=remaining
            )
            before += count
            works.append(work)
            positions = work.parts or [work.position] * len(work.results)
            for value, element, position in zip(cycle(unit.node.results), work.results, positions):
                if not unit.is_update and not work.parts:
                    self.in_registers[value] = element
                if value in self.outputs or value in self.temporaries:
                    place = self._locate(value, flatten(position, value.shape))
                    stores.append(Store(*place, element, work.offset, work.condition))
        op = units[0].node.op
        return Stage(
            space.kind,
            axes,
            tuple(stores),
            inner,
            inputs=tuple(x for work in works for x in work.inputs),
            initials=tuple(x for work in works for x in work.initials),
            combiner=tuple(x for work in works for x in work.combiner),
            commutative=isinstance(op, g.Reduce) and op.commutative,
            kept=op.kept if isinstance(op, g.Sort) else None,
            words=op.words if isinstance(op, g.WordDot) else None,
            allows_tf32=isinstance(op, g.Dot) and op.allows_tf32,
        )
