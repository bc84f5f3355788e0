"""A builder for programs with run-time sizes. It checks what the verifier proves for static ones."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.frontend.shapes.sizes import Sizes
from tensorkiln.ir import graph as g
from tensorkiln.ir.graph import Region, Type, Value
from tensorkiln.ir.graph_builder import Body, GraphBuilder
from tensorkiln.ir.index import Index, minimum, product


class CheckedBuilder(GraphBuilder):
    """Shapes that must agree come out identical, and no op can reach outside its operands."""

    def __init__(self, sizes: Sizes, checks_indices: bool = False) -> None:
        super().__init__()
        self.sizes = sizes
        self.checks_indices = checks_indices  # As in `ShapeOptions`.

    def conform(self, x: Value, shape: Sequence[Index | None]) -> Value:
        """The same elements, with the given sizes where there are any."""
        wanted = tuple(old if new is None else new for old, new in zip(x.shape, shape, strict=True))
        if wanted == x.shape:
            return x
        for old, new in zip(x.shape, wanted, strict=True):
            self.sizes.require_equal(new, old)
        return super().emit(g.Slice((0,) * x.rank, (1,) * x.rank), [x], [Type(x.dtype, wanted)])[0]

    def emit(
        self, op: g.Op, operands: Sequence[Value], types: Sequence[Type], regions: Sequence[Region] = ()
    ) -> tuple[Value, ...]:
        types = [Type(dtype, tuple(map(self.sizes.simplify, shape))) for dtype, shape in types]
        for type in types:
            for size in type.shape:
                self.sizes.require_at_most(0, size)
        if types:
            operands = self._conformed(op, operands, types)
            self._check_reach(op, operands, types[0].shape)
        return super().emit(op, operands, types, regions)

    def _conformed(self, op: g.Op, xs: Sequence[Value], types: Sequence[Type]) -> Sequence[Value]:
        shape, count = types[0].shape, len(types)
        match op:
            case g.Elementwise() | g.Apply():
                return [self.conform(x, shape) for x in xs]
            case g.Broadcast(axes):
                return [self.conform(xs[0], [shape[axis] for axis in axes])]
            case g.Concatenate(axis):
                return [self.conform(x, (*shape[:axis], None, *shape[axis + 1 :])) for x in xs]
            case g.Reduce():
                return [*(self.conform(x, xs[0].shape) for x in xs[:count]), *xs[count:]]
            case g.Dot(left_labels, right_labels):
                sizes = dict(zip(right_labels, xs[1].shape, strict=True))
                return [self.conform(xs[0], [sizes.get(label) for label in left_labels]), *xs[1:]]
            case g.Scatter():
                starts = xs[2 * count :]
                update_shape = (*starts[0].shape, *xs[count].shape[starts[0].rank :])
                return [*xs[:count], *(self.conform(x, update_shape) for x in xs[count : 2 * count]), *starts]
        return xs

    def _check_reach(self, op: g.Op, xs: Sequence[Value], shape: Sequence[Index]) -> None:
        sizes = self.sizes
        match op:
            case g.Reshape():
                sizes.require_equal(xs[0].size, product(shape))
            case g.Gather() | g.Update():
                window = xs[1].shape if isinstance(op, g.Update) else shape[len(shape) - xs[0].rank :]
                for size, extent in zip(window, xs[0].shape, strict=True):
                    sizes.require_at_most(size, extent)
            case g.Slice(starts, steps):
                for start, step, size, extent in zip(starts, steps, shape, xs[0].shape, strict=True):
                    if step > 0:
                        is_read = sizes.simplify(minimum(size, 1))
                        sizes.require_at_most(0, start * is_read)
                        if not sizes.is_at_most(start + (size - 1) * step + 1, extent):
                            sizes.require_at_most((start + (size - 1) * step + 1) * is_read, extent)

    def broadcast(self, x: Value, shape: Sequence[Index], axes: Sequence[int]) -> Value:
        x = self.conform(
            x, [None if size == 1 else shape[axis] for size, axis in zip(x.shape, axes, strict=True)]
        )
        return super().broadcast(x, shape, axes)

    def sort(self, xs: Sequence[Value], axis: int, is_less: Body) -> tuple[Value, ...]:
        return super().sort([self.conform(x, xs[0].shape) for x in xs], axis, is_less)

    def while_loop(
        self, state: Sequence[Value], condition: Body, body: Body, trips: Index | None = None
    ) -> tuple[Value, ...]:
        def conforming(*values: Value) -> list[Value]:
            return [self.conform(new, old.shape) for new, old in zip(body(*values), state, strict=True)]

        return super().while_loop(state, condition, conforming, trips)

    def case(self, selector: Value, branches: Sequence[Body]) -> tuple[Value, ...]:
        first: list[Value] = []

        def conforming(branch: Body) -> Body:
            def run() -> list[Value]:
                results = branch()
                first[:] = first or results
                return [self.conform(new, old.shape) for new, old in zip(results, first, strict=True)]

            return run

        return super().case(selector, [conforming(branch) for branch in branches])
