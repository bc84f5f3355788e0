"""Loops over tensors, and reads and writes at a loop's position."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.ops.tensor import Tensor, flatten, full, regroup, size_as, sizes_of, stack
from tensorkiln.ir.graph import Value
from tensorkiln.ir.index import Index, bounds


def loop(
    state: Sequence[Tensor], condition: Callable[..., Tensor], step: Callable[..., Sequence[Tensor]]
) -> list[Tensor]:
    results = state[0].builder.while_loop(
        flatten(state),
        lambda *values: condition(*regroup(state, values)).parts,
        lambda *values: flatten(step(*regroup(state, values))),
    )
    return regroup(state, results)


def repeat(count: Index, state: Sequence[Tensor], step: Callable[..., Sequence[Tensor]]) -> list[Tensor]:
    """`step` takes the trip's number, from 0, and the state."""
    builder = state[0].builder
    dtype = DType.I64 if isinstance(count, int) and bounds(count)[1] >> 31 else DType.I32
    first, limit = full(builder, (), 0, dtype), Tensor(builder, builder.size(count, dtype))
    if count in (0, 1):
        return list(step(first, *state) if count else state)
    return loop([first, *state], lambda i, *_: i < limit, lambda i, *rest: [i + 1, *step(i, *rest)])[1:]


def read_at(x: Tensor, axis: int, start: Tensor, size: Index = 1) -> Tensor:
    """A slice along one axis, whose start is a scalar."""
    axis %= x.rank
    window = [size if i == axis else extent for i, extent in enumerate(x.shape)]
    return x.map(lambda part: x.builder.gather(part, [axis], [start.value], window))


def write_at(x: Tensor, window: Tensor, axis: int, start: Tensor) -> Tensor:
    starts = [(start if i == axis % x.rank else start.like(0)).value for i in range(x.rank)]
    pairs = zip(x.parts, window.parts, strict=True)
    return Tensor(x.builder, *(x.builder.update(part, new, starts) for part, new in pairs))


def scan(
    step: Callable[[list[Tensor], list[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]],
    state: Sequence[Tensor],
    inputs: Sequence[Tensor],
    is_reversed: bool = False,
) -> tuple[list[Tensor], list[Tensor]]:
    """`step` maps the state and a slice of each input to the next state and outputs, which are stacked."""
    builder, count, models = inputs[0].builder, inputs[0].shape[0], list[Tensor]()
    for x in inputs:
        sizes_of(x).require_equal(count, x.shape[0])

    def probe() -> list[Value]:
        models.extend(step(list(state), [full(builder, x.shape[1:], 0, x.dtype) for x in inputs])[1])
        return []

    builder.region((), probe, is_conditional=True)  # Only to learn the outputs' types.

    def trip(number: Tensor, *values: Tensor) -> list[Tensor]:
        at = size_as(number, count - 1) - number if is_reversed else number
        following, outputs = step(list(values[: len(state)]), [read_at(x, 0, at).take(0, 0) for x in inputs])
        pairs = zip(values[len(state) :], outputs, strict=True)
        return [*following, *(write_at(old, stack([new], 0), 0, at) for old, new in pairs)]

    first = [*state, *(full(builder, (count, *x.shape), 0, x.dtype) for x in models)]
    results = repeat(count, first, trip) if first else []
    return results[: len(state)], results[len(state) :]


def branch(
    condition: Tensor, chosen: Callable[[], Sequence[Tensor]], otherwise: Callable[[], Sequence[Tensor]]
) -> list[Tensor]:
    models: list[Tensor] = []

    def body(make: Callable[[], Sequence[Tensor]]) -> Callable[[], list[Value]]:
        def run() -> list[Value]:
            models[:] = make()
            return flatten(models)

        return run

    results = condition.builder.case(
        condition.reshape(()).to(DType.I32).value, [body(otherwise), body(chosen)]
    )
    return regroup(models, results)
