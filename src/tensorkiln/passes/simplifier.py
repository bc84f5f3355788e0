"""A builder that simplifies each node as it is made, and then whatever the simplification makes."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.ir import graph as g
from tensorkiln.ir.graph import Region, Type, Value
from tensorkiln.ir.graph_builder import GraphBuilder
from tensorkiln.passes.algebra import simplify_elementwise
from tensorkiln.passes.constants import fold
from tensorkiln.passes.layout import sink_through_elementwise, sink_through_reduce, sink_through_reshape
from tensorkiln.passes.movement import simplify_movement


class Simplifier(GraphBuilder):
    def emit(
        self, op: g.Op, operands: Sequence[Value], types: Sequence[Type], regions: Sequence[Region] = ()
    ) -> tuple[Value, ...]:
        if (results := self._without_empty(op, operands, types)) is not None:
            return tuple(results)
        simpler = self._simplify(op, operands, types[0], regions) if len(types) == 1 and operands else None
        return super().emit(op, operands, types, regions) if simpler is None else (simpler,)

    def _without_empty(
        self, op: g.Op, operands: Sequence[Value], types: Sequence[Type]
    ) -> Sequence[Value] | None:
        """No later pass has to think about tensors that are known to be empty."""
        if op == g.Broadcast(()) or isinstance(op, g.OPAQUE):
            return None
        if 0 in types[0].shape:
            return [self.full(type.shape, 0, type.dtype) for type in types]
        count = len(types)
        if isinstance(op, g.Dot | g.Gather) and 0 in operands[0].shape:
            return [self.full(types[0].shape, 0, types[0].dtype)]
        if isinstance(op, g.Reduce) and 0 in operands[0].shape:
            return [self.broadcast(initial, types[0].shape, ()) for initial in operands[count:]]
        return (
            operands[:count] if isinstance(op, g.Update | g.Scatter) and 0 in operands[count].shape else None
        )

    def _simplify(
        self, op: g.Op, operands: Sequence[Value], type: Type, regions: Sequence[Region]
    ) -> Value | None:
        if isinstance(op, g.Reduce):
            return sink_through_reduce(self, op, operands, regions[0])
        if isinstance(op, g.Elementwise):
            simpler = simplify_elementwise(self, op.opcode, operands, type.dtype)
            simpler = simpler or sink_through_elementwise(self, op, operands, type)
        else:
            simpler = simplify_movement(self, op, operands, type.shape)
            if simpler is None and isinstance(op, g.Reshape):
                simpler = sink_through_reshape(self, operands[0], type.shape)
        if simpler is None and (array := fold(op, operands, type)) is not None:
            return self.constant(array)
        return simpler
