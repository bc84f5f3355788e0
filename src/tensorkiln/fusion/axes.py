"""Gives a kernel its canonical axes and names.

An axis is split where that removes a division, and neighbours that only ever appear as one number
are merged. So a reshape costs nothing, and a plain elementwise kernel of any rank is one flat loop.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import count

from tensorkiln.ir.index import (
    Atom,
    Binary,
    Index,
    Symbol,
    Var,
    atoms_in,
    exact_quotient,
    leaves,
    stride_of,
    substitute,
)
from tensorkiln.ir.kernel import Kernel, Kind
from tensorkiln.ir.scalar import Buffer


class _Axes:
    """Lists of axes being rewritten, with the indices that use them and the way back to the first axes."""

    def __init__(self, lists: Sequence[Sequence[Var]], indices: Sequence[Index]) -> None:
        self.lists = [[axis for axis in axes if axis.extent != 1] for axes in lists]
        self.indices = list(dict.fromkeys(indices))
        self.values: dict[Atom, Index] = {axis: axis.value for axes in lists for axis in axes}
        self._names = count()

    def _replace(self, values: dict[Var, Index]) -> None:
        self.indices = [substitute(index, values) for index in self.indices]
        self.values = {axis: substitute(value, values) for axis, value in self.values.items()}

    def _fresh(self, extent: Index) -> Var:
        return Var(f"new{next(self._names)}", extent)

    def split(self, axes: list[Var]) -> None:
        while found := self._find_split(axes):
            position, high, low = found
            old, axes[position : position + 1] = axes[position], [high, low]
            self._replace({old: high.value * low.extent + low.value})

    def _find_split(self, axes: list[Var]) -> tuple[int, Var, Var] | None:
        for atom in (atom for index in self.indices for atom in atoms_in(index)):
            if isinstance(atom, Binary) and atom.op in ("div", "mod"):
                for position, axis in enumerate(axes):
                    if atom.left == axis.value and (high := exact_quotient(axis.extent, atom.right)) not in (
                        None,
                        1,
                    ):
                        return position, self._fresh(high or 0), self._fresh(atom.right)
        return None

    def merge(self, axes: list[Var]) -> None:
        for position in range(len(axes) - 2, -1, -1):
            high, low = axes[position : position + 2]
            if all(_is_one_number(index, high, low) for index in self.indices):
                merged = self._fresh(high.extent * low.extent)
                axes[position : position + 2] = [merged]
                self._replace({high: 0, low: merged.value})


def _is_one_number(index: Index, high: Var, low: Var) -> bool:
    high_stride, low_stride = stride_of(index, high), stride_of(index, low)
    return low_stride is not None and high_stride == low_stride * low.extent


def canonicalize(kernel: Kernel) -> tuple[Kernel, tuple[Index, ...]]:
    """Also numbers the run-time sizes from zero, and returns what to pass for them."""
    # Every stage has variables of its own, so that all can be rewritten together.
    own = [
        {x: Var(f"{x.name}.{n}", x.extent) for x in (*s.axes, *s.inner)} for n, s in enumerate(kernel.stages)
    ]
    lists: list[Sequence[Var]] = [kernel.axes]
    indices: list[Index] = []
    for stage, renamed in zip(kernel.stages, own, strict=True):
        lists += [[renamed[axis] for axis in stage.axes], [renamed[axis] for axis in stage.inner]]
        values = {old: new.value for old, new in renamed.items()}
        indices += [substitute(index, values) for index in dict.fromkeys(stage.indices())]
    axes = _Axes(lists, indices)
    is_line = [
        False,
        *(x for stage in kernel.stages for x in (False, stage.kind in (Kind.SCAN, Kind.SORT, Kind.ATTEND))),
    ]
    free = [each for each, fixed in zip(axes.lists, is_line, strict=True) if not fixed]
    for each in free:
        axes.split(each)
    for each in free:
        axes.merge(each)

    buffers = (*kernel.inputs, *kernel.outputs, *kernel.temporaries)
    extents = [axis.extent for each in axes.lists for axis in each]
    mentioned = (*extents, *(buffer.size for buffer in buffers), *axes.indices)
    symbols = dict.fromkeys(x for index in mentioned for x in sorted(leaves(index)) if isinstance(x, Symbol))
    sizes: dict[Atom, Index] = {symbol: Symbol(number).value for number, symbol in enumerate(symbols)}
    names = dict(sizes)
    final: list[tuple[Var, ...]] = []
    for prefix, each in zip(["r", *"ik" * len(kernel.stages)], axes.lists, strict=True):
        final.append(
            tuple(Var(f"{prefix}{n}", substitute(axis.extent, sizes)) for n, axis in enumerate(each))
        )
        names.update({old: new.value for old, new in zip(each, final[-1], strict=True)})
    new_buffers = {old: Buffer(old.name, old.dtype, substitute(old.size, sizes)) for old in buffers}

    stages = []
    for number, (stage, renamed) in enumerate(zip(kernel.stages, own, strict=True)):
        pairs = [*((axis, axis) for axis in kernel.axes), *renamed.items()]
        changes = dict(sizes)
        changes.update((old, substitute(axes.values[middle], names)) for old, middle in pairs)
        stage = stage.substituted(changes, new_buffers)
        stages.append(replace(stage, axes=final[2 * number + 1], inner=final[2 * number + 2]))
    inputs, outputs, temporaries = (
        tuple(new_buffers[old] for old in part)
        for part in (kernel.inputs, kernel.outputs, kernel.temporaries)
    )
    canonical = Kernel(inputs, outputs, temporaries, len(symbols), final[0], tuple(stages))
    return canonical, tuple(symbol.value for symbol in symbols)
