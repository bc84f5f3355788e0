"""Finds the axis along which a body runs through memory, and how many lanes a thread should take on it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tensorkiln.ir.gpu_builder import VECTOR_BYTES
from tensorkiln.ir.index import Index, Var, estimate, substitute
from tensorkiln.ir.kernel import Store
from tensorkiln.ir.scalar import Access, Buffer, Expr, walk
from tensorkiln.schedule.gpu import tuning
from tensorkiln.schedule.gpu.points import access_width, lane_of
from tensorkiln.schedule.gpu.spaces import FlatAxes
from tensorkiln.schedule.powers import power_of_two_below
from tensorkiln.schedule.stages import lane_stride, variables_of


class Reference(NamedTuple):
    buffer: Buffer
    place: Index
    offset: Expr | None

    @property
    def weight(self) -> int:
        return max(estimate(self.buffer.size), 1) * self.buffer.dtype.itemsize

    def runs_along(self, axis: Var) -> bool:
        is_direct = self.offset is None or axis not in variables_of([self.offset])
        return is_direct and lane_stride(self.place, axis, 4) in (1, -1, 2)


class Accesses:
    """The loads and stores of a body."""

    def __init__(self, roots: Sequence[Expr], stores: Sequence[Store] = ()) -> None:
        nodes = walk([*roots, *(x for store in stores for x in (store.value, store.offset) if x is not None)])
        self.loads = {
            node: Reference(node.op.buffer, node.op.index, node.operands[0] if node.operands else None)
            for node in nodes
            if isinstance(node.op, Access)
        }
        self.all = [*self.loads.values(), *(Reference(x.buffer, x.index, x.offset) for x in stores)]
        self.ops = len(self.all) + sum(node.cost for node in nodes)

    def codes(self) -> Expr | None:
        """The load of the most memory, if that holds integers."""
        most = max(self.loads, key=lambda x: self.loads[x].weight, default=None)
        return most if most is not None and most.dtype.is_integer else None

    def weight_along(self, axis: Var) -> int:
        return sum(access.weight for access in self.all if access.runs_along(axis))

    def ordered(self, axes: Sequence[Var]) -> list[Var]:
        """The axes, with the one that most memory runs along last, so that neighbouring threads take it."""
        best = max(reversed(axes), key=self.weight_along, default=None)
        return sorted(axes, key=lambda axis: axis == best)

    def space(
        self, axes: Sequence[Var], most: int = VECTOR_BYTES, *, may_be_ragged: bool = False
    ) -> FlatAxes:
        """The axes, with as many lanes along the last as most of the memory can be moved in."""
        along = [access for access in self.all if axes and access.runs_along(axes[-1])]
        if not along:
            return FlatAxes(axes)
        last, sizes = axes[-1], [access.buffer.dtype.itemsize for access in along]
        limits = VECTOR_BYTES // min(sizes), tuning.LANE_BYTES // max(sizes), tuning.REPEATED_OPS // self.ops
        lanes = power_of_two_below(min(most, *limits))
        while lanes > 1:
            fits = last.extent % lanes == 0 or (may_be_ragged and estimate(last.extent) >= 16 * lanes)
            if fits and 2 * sum(x.weight for x in along if _is_wide(x, last, lanes)) >= sum(
                x.weight for x in along
            ):
                break
            lanes //= 2
        return FlatAxes(axes, lanes)

    def batch(self, vectors: int, lanes: int) -> int:
        """How many items a thread should read at once. Scalars are smaller than vectors, so it takes more."""
        wanted = vectors * (2 if lanes == 1 else 1)
        return power_of_two_below(min(wanted, tuning.REPEATED_OPS // max(self.ops * lanes * 2, 1)))


def _is_wide(access: Reference, axis: Var, lanes: int) -> bool:
    index = substitute(access.place, {axis: Var("item", axis.extent).value * lanes + lane_of(lanes).value})
    dtype = access.buffer.dtype
    return access_width(index, access.offset, dtype, lanes) == min(lanes, VECTOR_BYTES // dtype.itemsize)
