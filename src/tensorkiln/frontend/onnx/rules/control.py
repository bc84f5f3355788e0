"""Branches and loops."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.onnx.table import Op, require, rule, within
from tensorkiln.frontend.ops import loops
from tensorkiln.frontend.ops.movement import counting, move_axis
from tensorkiln.frontend.ops.tensor import Tensor, full
from tensorkiln.ir.index import maximum

_UNLIKE_BRANCHES = (
    "its branches give {} and {}; make its condition a constant, "
    "or fix the sizes that decide it with `shapes`"
)
_GROWING_STATE = (
    "a value changes from {} to {} in a trip; keep its size fixed, and write into it with ScatterND"
)


def _require_alike(old: Sequence[Tensor], new: Sequence[Tensor], message: str) -> None:
    require(len(old) == len(new), "its graph has another number of outputs")
    for a, b in zip(old, new, strict=True):
        gaps = (m - n for m, n in zip(a.shape, b.shape, strict=True))
        is_alike = (a.dtype, a.rank) == (b.dtype, b.rank) and not any(isinstance(n, int) and n for n in gaps)
        require(is_alike, message.format(*(f"{x.dtype.numpy_name}{list(x.shape)}" for x in (a, b))))


@rule("If")
def _branch(op: Op, condition: Tensor) -> list[Tensor]:
    if isinstance(known := op.number(condition), int):
        return op.run(op["then_branch" if known else "else_branch"], [])
    both: list[list[Tensor]] = []

    def run(name: str) -> list[Tensor]:
        both.append(op.run(op[name], []))
        _require_alike(both[0], both[-1], _UNLIKE_BRANCHES)
        return both[-1]

    return loops.branch(condition, lambda: run("then_branch"), lambda: run("else_branch"))


@rule("Loop")
def _loop(
    op: Op, most: Tensor | None = None, condition: Tensor | None = None, *state: Tensor
) -> list[Tensor]:
    true = full(op.builder, (), 1, DType.BOOL)
    first = true if condition is None else condition.reshape(())

    def trip(number: Tensor, values: Sequence[Tensor]) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        goes_on, *results = op.run(op["body"], [number, true, *values])
        _require_alike(values, results[: len(values)], _GROWING_STATE)
        return goes_on.reshape(()), results[: len(values)], results[len(values) :]

    if not any(op.outputs[len(state) :]):

        def test(number: Tensor, goes_on: Tensor, *_: Tensor) -> Tensor:
            return goes_on if most is None else goes_on & (number < most.reshape(()))

        def step(number: Tensor, _: Tensor, *values: Tensor) -> list[Tensor]:
            goes_on, following, _outputs = trip(number, values)
            return [number + 1, goes_on, *following]

        return loops.loop([op.scalar(0), first, *state], test, step)[2:]

    unknown = (
        "the length of its stacked outputs depends on data; give it a trip count and no other way to end"
    )
    count, starts = None if most is None else op.number(most), op.number(first)
    require(count is not None and starts is not None, unknown)

    def stacking(values: list[Tensor], numbers: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        goes_on, following, outputs = trip(numbers[0], values)
        require(op.number(goes_on) == 1, unknown)
        return following, outputs

    trips = op.builder.sizes.simplify(maximum(count or 0, 0) * starts)
    last, stacked = loops.scan(stacking, state, [counting(op.builder, trips)])
    return [*last, *stacked]


@rule("Scan")
def _scan(op: Op, *inputs: Tensor) -> list[Tensor]:
    require(op.version > 8, "opset 8 is too old; convert the model with onnx.version_converter")
    count = len(inputs) - op["num_scan_inputs"]

    def layouts(side: str, xs: Sequence[Tensor]) -> list[tuple[Tensor, int, list[int]]]:
        """With the scanned axis of each, and the first axis if it goes backwards."""
        axes, turns = (op.get(f"scan_{side}_{name}") or [0] * len(xs) for name in ("axes", "directions"))
        return [(x, within([a], x.rank)[0], [0] * bool(t)) for x, a, t in zip(xs, axes, turns, strict=True)]

    def step(state: list[Tensor], slices: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results = op.run(op["body"], [*state, *slices])
        _require_alike(state, results[:count], _GROWING_STATE)
        return results[:count], results[count:]

    xs = [move_axis(x, axis, 0).reverse(*turn) for x, axis, turn in layouts("input", inputs[count:])]
    last, stacked = loops.scan(step, inputs[:count], xs)
    return [*last, *(move_axis(y.reverse(*turn), 0, axis) for y, axis, turn in layouts("output", stacked))]
