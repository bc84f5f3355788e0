"""Estimates the cost of a stage with each axis as the vector axis."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tensorkiln.base.targets import CpuTarget
from tensorkiln.ir.index import Var, estimate, leaves, stride_of
from tensorkiln.ir.kernel import Store
from tensorkiln.ir.scalar import Access, Argument, Expr, walk
from tensorkiln.schedule.cpu import tuning
from tensorkiln.schedule.cpu.nests import Span
from tensorkiln.schedule.cpu.point import Context
from tensorkiln.schedule.cpu.records import is_shuffled
from tensorkiln.schedule.powers import power_of_two_above
from tensorkiln.schedule.stages import is_zero_or_one, lane_stride

_GATHER_CYCLES_PER_LANE = 2.0
_SCATTER_CYCLES_PER_LANE = 3.0
_TRANSPOSE_CYCLES = 5.0
_SHARED_FIELD_CYCLES = 4  # If all of a record's fields are read, they share most of their shuffles.


class Vectors(NamedTuple):
    var: Var | None  # None: no vectors.
    lanes: int

    def __str__(self) -> str:
        return "no vectors" if self.var is None else f"{self.lanes} lanes along {self.var.name}"


NO_VECTORS = Vectors(None, 1)


class Body:
    """The expressions and stores of a loop's body, with the variables that each depends on."""

    def __init__(
        self, roots: Sequence[Expr], stores: Sequence[Store] = (), arguments: Sequence[Var] = ()
    ) -> None:
        self.stores = stores
        parts = [
            part
            for store in stores
            for part in (store.value, store.offset, store.condition)
            if part is not None
        ]
        self.nodes = walk([*roots, *parts])
        self.depends: dict[Expr | None, frozenset[object]] = {None: frozenset()}
        for node in self.nodes:
            own: frozenset[object] = frozenset(arguments if isinstance(node.op, Argument) else ())
            own = own.union(*map(leaves, node.indices))
            self.depends[node] = own.union(*(self.depends[operand] for operand in node.operands))
        self.loads = [node for node in self.nodes if isinstance(node.op, Access)]
        self.ops = sum(node.cost for node in self.nodes)

    def native_lanes(self, var: Var, target: CpuTarget) -> int:
        """As many lanes as fill a register with the widest data. Indices may take two registers."""
        varying = [node for node in self.nodes if var in self.depends[node]]
        data = [node.dtype.itemsize for node in varying if isinstance(node.op, Access) or node.dtype.is_float]
        data += [store.buffer.dtype.itemsize for store in self.stores]
        widest = max([*data, *(node.dtype.itemsize // 2 for node in varying), 1])
        return target.vector_bytes // widest

    def is_transposed(self, node: Expr, var: Var, other: Var) -> bool:
        """Whether a load runs across `var` but along `other`, so that a tile of it can be transposed."""
        if node.operands or node.access.guards or var == other or stride_of(node.access.index, other) != 1:
            return False
        stride = lane_stride(node.access.index, var, 8)
        return (
            stride is not None and abs(estimate(stride)) > tuning.SHORT_RECORD and estimate(other.extent) >= 4
        )

    def cycles(
        self,
        var: Var | None,
        lanes: int,
        tiled: Sequence[Var] = (),
        *,
        shares: Mapping[Expr, float] | None = None,
        is_masked: bool = False,
    ) -> float:
        """For one vector. Loads that run along one of `tiled` are transposed rather than gathered.

        With `shares`, the stores are interleaved, and only that share of the points computes each node.
        """
        if var is None:
            return 1 + (self.ops + len(self.loads) + len(self.stores)) / 2
        cycles = 1.0
        for node in self.nodes:
            if var not in self.depends[node]:
                own = 0.1
            elif isinstance(node.op, Access):
                own = self._load_cycles(node, var, lanes, tiled, is_masked, are_shared=bool(shares))
            else:
                own = node.cost * 0.7 if node.operands else 1
            cycles += own * shares[node] if shares else own
        for store in self.stores:
            is_dense = (
                lane_stride(store.index, var, lanes) in (1, -1) and var not in self.depends[store.offset]
            )
            cycles += 2 if is_dense or shares else lanes * _SCATTER_CYCLES_PER_LANE + 4
        return cycles

    def _load_cycles(
        self, node: Expr, var: Var, lanes: int, tiled: Sequence[Var], is_masked: bool, *, are_shared: bool
    ) -> float:
        is_indirect = node.operands and var in self.depends[node.operands[0]]
        stride = None if is_indirect else lane_stride(node.access.index, var, lanes)
        if stride in (0, 1, -1):
            return 1 if stride else lanes
        if is_zero_or_one(stride):
            return 2
        if any(self.is_transposed(node, var, other) for other in tiled):
            return _TRANSPOSE_CYCLES
        if stride is not None and is_shuffled(stride, lanes) and not is_masked:
            return min(estimate(stride), _SHARED_FIELD_CYCLES) if are_shared else estimate(stride)
        return lanes * _GATHER_CYCLES_PER_LANE + 4


def fit_lanes(span: Span, native: int) -> tuple[int, float]:
    """The lanes to use along a span, and the vectors for each point."""
    length = max(estimate(span.length), 1)
    lanes = min(native, power_of_two_above(length)) if isinstance(span.length, int) else native
    return lanes, math.ceil(length / lanes) / length


def vector_costs(
    body: Body, spans: Sequence[Span], target: CpuTarget, *, may_tile: bool = False
) -> tuple[Vectors, dict[Vectors, float]]:
    """The best, and each candidate's cycles for a point."""
    best, costs = NO_VECTORS, {NO_VECTORS: body.cycles(None, 1)}
    tiled = [span.var for span in spans if may_tile and span.length != 1]
    for span in reversed(spans):
        if span.length != 1:
            lanes, share = fit_lanes(span, body.native_lanes(span.var, target))
            cycles = body.cycles(span.var, lanes, tiled, is_masked=estimate(span.length) < lanes)
            costs[candidate := Vectors(span.var, lanes)] = cycles * share
            # An inner axis keeps its place unless another is clearly better: it also streams through memory.
            if costs[candidate] < costs[best] * (1 if best.var is None else 0.8):
                best = candidate
    return best, costs


def choose_vectors(
    context: Context, subject: str, body: Body, spans: Sequence[Span]
) -> tuple[Vectors, float]:
    best, costs = vector_costs(body, spans, context.target)
    choice = context.chooser.decide(subject, best, costs)
    return choice, costs[choice]
