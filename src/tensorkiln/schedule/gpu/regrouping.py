"""Regroups a kernel's stages and rows, which were chosen for a few cores, into what suits a GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from tensorkiln.ir.index import Index, Var, estimate, exact_quotient, flatten, unflatten
from tensorkiln.ir.kernel import Stage, Store, load
from tensorkiln.ir.scalar import Access, Buffer, Expr, rewrite
from tensorkiln.schedule.gpu.accesses import Accesses, Reference
from tensorkiln.schedule.gpu.points import Context
from tensorkiln.schedule.gpu.spaces import size_of


class Rows(NamedTuple):
    """Stages that run in order for each point of `axes`, and the temporaries that only they use."""

    axes: Sequence[Var]
    stages: Sequence[Stage]
    temporaries: Sequence[Buffer]

    @property
    def number(self) -> Index:
        return flatten([axis.value for axis in self.axes], [axis.extent for axis in self.axes])

    def accesses(self) -> Iterator[Reference]:
        for stage in self.stages:
            yield from Accesses(stage.expressions(), stage.stores).all


def _relocated(stage: Stage, moves: dict[Buffer, tuple[Buffer, Index]]) -> Stage:
    """Each of those buffers is replaced by another, with its indices shifted."""

    def locate(buffer: Buffer, index: Index) -> tuple[Buffer, Index]:
        other, shift = moves.get(buffer, (buffer, 0))
        return other, index + shift

    def moved(node: Expr) -> Expr:
        if not isinstance(node.op, Access) or node.op.buffer not in moves:
            return node
        return load(*locate(*node.op[:2]), node.op.guards, *node.operands)

    new = rewrite(stage.expressions(), moved)
    stage = stage.with_expressions(new.__getitem__)
    return replace(
        stage,
        stores=tuple(Store(*locate(x.buffer, x.index), x.value, x.offset, x.condition) for x in stage.stores),
    )


def spill(context: Context, rows: Rows, temporaries: Sequence[Buffer]) -> Rows:
    """Moves those temporaries to the workspace, which holds every row's."""
    moves = {
        x: (context.workspace(x.dtype, size_of(rows.axes) * x.size), rows.number * x.size)
        for x in temporaries
    }
    stages = [_relocated(stage, moves) for stage in rows.stages] if moves else rows.stages
    return Rows(rows.axes, stages, [x for x in rows.temporaries if x not in moves])


def split_rows(context: Context, rows: Rows, stands_alone: Callable[[Rows, Stage], bool]) -> list[Rows]:
    """Cuts before and after each stage that stands alone. What passes a cut goes through the workspace."""
    runs: list[list[int]] = []
    for is_alone, group in groupby(range(len(rows.stages)), lambda n: stands_alone(rows, rows.stages[n])):
        numbers = list(group)
        runs += [[number] for number in numbers] if is_alone else [numbers]
    if len(runs) == 1:
        return [rows]
    used = [
        {x.buffer for x in rows._replace(stages=[rows.stages[n] for n in run]).accesses()} for run in runs
    ]
    axes, stages, kept = spill(
        context, rows, [x for x in rows.temporaries if sum(x in own for own in used) > 1]
    )
    return [
        Rows(axes, [stages[n] for n in run], [x for x in kept if x in own])
        for run, own in zip(runs, used, strict=True)
    ]


def refine_rows(rows: Rows) -> Rows:
    """Cuts each row into independent parts, if it has any: attention scores into their lines, say."""
    count = min((size_of(stage.axes) for stage in rows.stages), key=estimate)
    if len(rows.stages) == 1 or count in (0, 1):
        return rows
    part = Var("part_of_row", count)
    stages = [cut for stage in rows.stages if (cut := _within_part(stage, part))]
    finer = Rows([*rows.axes, part], stages, rows.temporaries)
    if len(stages) < len(rows.stages) or not _are_independent(finer, part):
        return rows
    smaller = {x: x._replace(size=x.size // count) for x in rows.temporaries}
    moves = {old: (new, -part.value * new.size) for old, new in smaller.items()}
    return Rows(finer.axes, [_relocated(stage, moves) for stage in stages], list(smaller.values()))


def _within_part(stage: Stage, part: Var) -> Stage | None:
    """The stage with its leading axes, and perhaps the high digit of one more, given by `part`."""
    for position, axis in enumerate(stage.axes):
        leading = stage.axes[:position]
        high = exact_quotient(part.extent, size_of(leading))
        if high is not None and (low := exact_quotient(axis.extent, high)) is not None:
            rest = Var(f"{axis.name}.rest", low)
            *digits, last = unflatten(part.value, [*(x.extent for x in leading), high])
            values = {**dict(zip(leading, digits, strict=True)), axis: last * low + rest.value}
            axes = (*([] if low == 1 else [rest]), *stage.axes[position + 1 :])
            return replace(stage.substituted(values), axes=axes)
    return None


def _are_independent(rows: Rows, part: Var) -> bool:
    """Whether each row keeps to its share of what is written, and of any input that may lie under that."""
    written = {
        (x.buffer.size, x.buffer.dtype.itemsize)
        for stage in rows.stages
        for x in stage.stores
        if x.buffer not in rows.temporaries
    }
    for buffer, index, offset in rows.accesses():
        is_temporary = buffer in rows.temporaries
        if is_temporary or (buffer.size, buffer.dtype.itemsize) in written:
            count, number = (part.extent, part.value) if is_temporary else (size_of(rows.axes), rows.number)
            width = exact_quotient(buffer.size, count)
            if offset is not None or not width or index // width != number:
                return False
    return True
