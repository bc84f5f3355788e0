"""Cuts a stage where its conditions change, so that padding and concatenation become plain reads."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce

from tensorkiln.base.dtypes import DType
from tensorkiln.base.targets import CpuTarget
from tensorkiln.ir.index import Binary, Index, Var, atoms_in, bounds, leaves, minimum, stride_of, substitute
from tensorkiln.ir.kernel import Kind, Stage, load
from tensorkiln.ir.scalar import Access, Expr, Holds, constant, rewrite, walk
from tensorkiln.schedule.cpu import tuning
from tensorkiln.schedule.cpu.interleaving import short_spans
from tensorkiln.schedule.cpu.maps import is_interleaved
from tensorkiln.schedule.cpu.nests import Span, whole
from tensorkiln.schedule.cpu.vectorising import Body

# Every piece repeats the ops around the choice, so long stages are not cut finely.
_REPEATED_OPS = 400
# Pieces narrower than this, along the innermost axis, waste more than masks do.
_NARROW = 8


def cut_at_conditions(stage: Stage, target: CpuTarget, budget: int = _REPEATED_OPS) -> list[Stage]:
    if stage.kind is not Kind.MAP:
        return [stage]
    for position, axis in enumerate(stage.axes):
        edges = _edges(stage, axis)
        if len(edges) <= 2:
            continue
        is_narrow = position == len(stage.axes) - 1 and edges[-1] < _NARROW and len(stage.axes) > 1
        is_field = any(x.var == axis for x in short_spans(whole(stage.axes), stage.stores))
        if is_field and is_interleaved(stage, target):
            continue
        if is_narrow and (len(edges) <= 3 or (edges[-1] <= tuning.SHORT_RECORD and not is_field)):
            continue
        pieces = _cut(stage, position, edges)
        if sum(map(_length, pieces)) <= max(budget, 2 * _length(stage)):
            share = budget // len(pieces)
            return [part for piece in pieces for part in cut_at_conditions(piece, target, share)]
    return [stage]


def _length(stage: Stage) -> int:
    """A lone copy counts as nothing, so that any number of parts are joined by plain copies."""
    body = Body((), stage.stores)
    return body.ops + 2 * (len(body.loads) + len(stage.stores) - 2)


def _cut(stage: Stage, position: int, edges: list[int]) -> list[Stage]:
    """In halves, since each half drops the other's choices: many parts then take less than quadratic time."""
    if len(edges) == 2:
        return [stage]
    axis, middle, pieces = stage.axes[position], len(edges) // 2, []
    for half in (edges[: middle + 1], edges[middle:]):
        part = Var(axis.name, half[-1] - half[0])
        axes = (*stage.axes[:position], part, *stage.axes[position + 1 :])
        piece = replace(stage.substituted({axis: half[0] + part.value}), axes=axes)
        pieces += _cut(piece, position, [edge - half[0] for edge in half])
    return pieces


def _edges(stage: Stage, axis: Var) -> list[int]:
    """The ends of the axis, and the places at which a condition on it alone changes."""
    if not isinstance(axis.extent, int):
        return []
    edges = {0, axis.extent}
    for condition in _conditions(stage):
        if leaves(condition) == {axis}:
            slope, at_zero = stride_of(condition, axis), substitute(condition, {axis: 0})
            if isinstance(slope, int) and isinstance(at_zero, int):
                edges.add(-(at_zero // slope) if slope > 0 else at_zero // -slope + 1)
    return sorted(edge for edge in edges if 0 <= edge <= axis.extent)


def _conditions(stage: Stage) -> Iterator[Index]:
    """Those of choices, and for a remainder that wraps round once, whether it has."""
    for node in walk(stage.expressions()):
        if isinstance(node.op, Holds):
            yield node.op.index
        for atom in atoms_in(node.op.index) if isinstance(node.op, Access) else ():
            if isinstance(atom, Binary) and atom.op == "mod" and isinstance(atom.right, int):
                first, last = (end // atom.right for end in bounds(atom.left))
                if last == first + 1:
                    yield atom.left - last * atom.right


def unpadded(stage: Stage, outer: Sequence[Span], inner: Sequence[Span]) -> tuple[Stage, Index]:
    """A reduction without its padding, and an index that is negative where a window meets any."""
    least: dict[Index, Index] = {}
    for guard in (x for node in walk(stage.inputs) if isinstance(node.op, Access) for x in node.op.guards):
        slopes = [stride_of(guard, x.var) for x in inner]
        if all(isinstance(x, int) for x in slopes):
            ends = {
                var: 0 if bounds(slope or 0)[0] >= 0 else var.extent - 1
                for (var, _, _), slope in zip(inner, slopes, strict=True)
            }
            own = substitute(guard, ends)
            if bounds(own)[1] >= 0 and leaves(own) and leaves(own) <= {x.var for x in outer}:
                least[guard] = own

    def plain(node: Expr) -> Expr:
        if isinstance(node.op, Access):
            buffer, index, guards = node.op
            return load(buffer, index, tuple(x for x in guards if x not in least), *node.operands)
        if isinstance(node.op, Holds) and node.op.index in least:
            return constant(True, DType.BOOL)
        return node.operands[1] if node.op == "select" and node.operands[0].bits else node

    if not least:
        return stage, 0
    new = rewrite(stage.inputs, plain)
    return replace(stage, inputs=tuple(new[x] for x in stage.inputs)), reduce(minimum, least.values())
