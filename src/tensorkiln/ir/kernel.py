"""The Kernel level: what one launch computes, for any target.

For each point of the kernel's outer axes (a *row*), the stages run in order. Rows are independent.
A temporary holds one row's data. A kernel is immutable, and its text is canonical: it holds no
names, addresses, weights or thread counts, so equal text means equal code.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple

from tensorkiln.base.dtypes import DType
from tensorkiln.ir.externs import Callee, Extern
from tensorkiln.ir.graph import Invoke
from tensorkiln.ir.index import Index, Sum, Var, bounds, substitute
from tensorkiln.ir.scalar import (
    Access,
    Argument,
    Buffer,
    Constant,
    Expr,
    Holds,
    Position,
    constant,
    from_bits,
    walk,
)
from tensorkiln.ir.words import Words


class Store(NamedTuple):
    buffer: Buffer
    index: Index  # type: ignore[assignment]  # Distinct for each point of the stage's parallel axes.
    value: Expr
    offset: Expr | None = None  # Added to the index (i64).
    condition: Expr | None = None


class Kind(StrEnum):
    """What a stage does at each point of its axes. Its stores read the n results as arguments."""

    MAP = "map"  # Stores; no results.
    REDUCE = "reduce"  # Combines the inputs over the inner axes, then stores.
    CONTRACT = "contract"  # Sums the product of its two inputs over the inner axes, then stores.
    # As the Graph's `Attend`, over the keys and the depth. The inputs are a score's two
    # factors, a value and the mask. The combiner gives the score from the sum of those products.
    ATTEND = "attend"
    SCAN = "scan"  # As REDUCE along one inner axis, but stores after every step.
    SORT = "sort"  # Sorts the inputs along one inner axis; the combiner is `a0, b0, a1, b1... -> a < b`.
    SCATTER = (
        "scatter"  # In order over the inner axes, combines what is at each store's place with the inputs.
    )


@dataclass(frozen=True, eq=False)
class Stage:
    kind: Kind
    axes: tuple[Var, ...]  # Parallel, outermost in memory first.
    stores: tuple[Store, ...]
    inner: tuple[Var, ...] = ()
    inputs: tuple[Expr, ...] = ()
    initials: tuple[Expr, ...] = ()
    combiner: tuple[Expr, ...] = ()  # Of 2n arguments: the n so far, then the n next.
    commutative: bool = False
    kept: int | None = None  # A sort may store only so many of its first elements.
    words: Words | None = None  # If set, a contraction's inputs are the `WordFactors`.
    allows_tf32: bool = False  # Whether a contraction may round f32 inputs to that.

    def store_expressions(self) -> list[Expr]:
        parts = (part for store in self.stores for part in (store.value, store.offset, store.condition))
        return [part for part in parts if part is not None]

    def expressions(self) -> list[Expr]:
        return [*self.inputs, *self.initials, *self.combiner, *self.store_expressions()]

    def indices(self) -> Iterator[Index]:
        for node in walk(self.expressions()):
            yield from node.indices
        for store in self.stores:
            yield store.index

    def substituted(
        self, values: Mapping[Any, Index], buffers: Mapping[Buffer, Buffer] | None = None
    ) -> Stage:
        """The stage with variables replaced in every index. The caller sets the new axes."""
        renamed = buffers or {}
        new = reindexer(lambda index: substitute(index, values), renamed, self.expressions())
        stage = self.with_expressions(new)
        stores = (
            x._replace(buffer=renamed.get(x.buffer, x.buffer), index=substitute(x.index, values))
            for x in stage.stores
        )
        return replace(stage, stores=tuple(stores))

    def with_expressions(self, new: Callable[[Expr], Expr]) -> Stage:
        stores = tuple(
            Store(x.buffer, x.index, new(x.value), *(None if y is None else new(y) for y in x[3:]))
            for x in self.stores
        )
        inputs, initials, combiner = (
            tuple(map(new, part)) for part in (self.inputs, self.initials, self.combiner)
        )
        return replace(self, stores=stores, inputs=inputs, initials=initials, combiner=combiner)


def holds(condition: Index) -> Expr:
    low, high = bounds(condition)
    return constant(low >= 0, DType.BOOL) if low >= 0 or high < 0 else Expr(Holds(condition), DType.BOOL)


def load(buffer: Buffer, index: Index, guards: tuple[Index, ...] = (), offset: Expr | None = None) -> Expr:
    if any(bounds(guard)[1] < 0 for guard in guards):
        return constant(0, buffer.dtype)
    # Of guards that differ by a constant, as nested padding gives, the least implies the others.
    least: dict[object, Sum] = {}
    for guard in guards:
        if isinstance(guard, Sum) and bounds(guard)[0] < 0:
            least[guard.terms] = min(least.get(guard.terms, guard), guard, key=lambda x: x.constant)
    needed = tuple(least.values())
    return Expr(Access(buffer, index, needed), buffer.dtype, () if offset is None else (offset,))


def reindexer(
    change: Callable[[Index], Index], buffers: Mapping[Buffer, Buffer], roots: list[Expr]
) -> Callable[[Expr], Expr]:
    """Rebuilds the expressions with changed indices, dropping the choices that become certain."""
    new: dict[Expr, Expr] = {}
    for node in walk(roots):
        operands = tuple(new[operand] for operand in node.operands)
        if isinstance(node.op, Access):
            buffer, index, guards = node.op
            new[node] = load(
                buffers.get(buffer, buffer), change(index), tuple(map(change, guards)), *operands
            )
        elif isinstance(node.op, Holds):
            new[node] = holds(change(node.op.index))
        elif isinstance(node.op, Position):
            new[node] = Expr(Position(change(node.op.index)), node.dtype)
        elif node.op == "select" and operands[0].bits is not None:
            new[node] = operands[1] if operands[0].bits else operands[2]
        else:
            new[node] = node if operands == node.operands else Expr(node.op, node.dtype, operands)
    return new.__getitem__


@dataclass(frozen=True, eq=False)
class Kernel:
    """It is called with its inputs, its outputs, and the values of `Symbol(0)` to `Symbol(sizes - 1)`."""

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    temporaries: tuple[Buffer, ...]
    sizes: int
    axes: tuple[Var, ...]
    stages: tuple[Stage, ...]
    invocation: Invoke | None = None  # Instead of stages.

    @cached_property
    def text(self) -> str:
        lines = [f"kernel sizes={self.sizes} rows({', '.join(self.axes)})"]
        lines += [
            f"  {b.name}: {b.dtype}[{b.size}]" for b in (*self.inputs, *self.outputs, *self.temporaries)
        ]
        for stage in self.stages:
            lines += _stage_lines(stage)
        if call := self.invocation:
            lines.append(f"  invoke {call.extern} rows={call.rows} steps={call.steps} sizes={call.sizes}")
        return "\n".join(lines) + "\n"

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()

    @property
    def name(self) -> str:
        """A short name for people."""
        kinds = ["invoke"] if self.invocation else [stage.kind.value for stage in self.stages]
        return "_".join([*dict.fromkeys(kinds), self.fingerprint[:8]])

    @cached_property
    def externs(self) -> tuple[Extern, ...]:
        if self.invocation:
            return (self.invocation.extern,)
        nodes = (
            walk(root for stage in self.stages for root in stage.expressions()) if "call" in self.text else ()
        )
        return tuple(dict.fromkeys(node.op.extern for node in nodes if isinstance(node.op, Callee)))


def _node_text(node: Expr, operands: list[str]) -> str:
    op = node.op
    if isinstance(op, Access):
        guards = "".join(f" if {guard} >= 0" for guard in op.guards)
        return f"{op.buffer.name}[{' + '.join([str(op.index), *operands])}]{guards}"
    match op:
        case Callee():
            return f"call {op} {', '.join(operands)}"
        case Argument(number):
            return f"argument {number} : {node.dtype}"
        case Position(index):
            return f"index {index} : {node.dtype}"
        case Holds(index):
            return f"holds {index} : {node.dtype}"
    return f"{op} {', '.join(operands)} : {node.dtype}"


def _stage_lines(stage: Stage) -> list[str]:
    order = " in any order" if stage.commutative else "" if stage.kept is None else f" keeping {stage.kept}"
    order += f" of {stage.words}" if stage.words else " allowing tf32" * stage.allows_tf32
    lines = [f"  {stage.kind}({', '.join(stage.axes)}) over({', '.join(stage.inner)}){order}"]
    names: dict[Expr | None, str] = {}
    known: dict[str, str] = {}  # Numbering by content makes the text blind to how nodes are shared.
    for node in walk(stage.expressions()):
        operands = [names[operand] for operand in node.operands]
        if isinstance(node.op, Constant):
            names[node] = f"{node.dtype}({from_bits(node.op.bits, node.dtype)}:{node.op.bits:#x})"
            continue
        text = _node_text(node, operands)
        if text not in known:
            known[text] = f"%{len(known)}"
            lines.append(f"    {known[text]} = {text}")
        names[node] = known[text]
    for title, part in (("inputs", stage.inputs), ("initials", stage.initials), ("combiner", stage.combiner)):
        if part:
            lines.append(f"    {title} {', '.join(names[node] for node in part)}")
    for store in stage.stores:
        offset = "" if store.offset is None else f" + {names[store.offset]}"
        condition = "" if store.condition is None else f" if {names[store.condition]}"
        lines.append(f"    {store.buffer.name}[{store.index}{offset}] = {names[store.value]}{condition}")
    return lines
