"""Combines the elements along axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.onnx.table import Op, rule, within
from tensorkiln.frontend.ops import reductions
from tensorkiln.frontend.ops.arithmetic import absolute
from tensorkiln.frontend.ops.movement import pad_with, unsqueeze
from tensorkiln.frontend.ops.reductions import reduce, vector_norm
from tensorkiln.frontend.ops.tensor import Tensor, full, where
from tensorkiln.frontend.shapes.size_arithmetic import operands_of
from tensorkiln.ir import graph as g
from tensorkiln.ir.graph import Value
from tensorkiln.ir.index import product


def power(x: Tensor, p: int) -> Tensor:
    return x * x if p == 2 else absolute(x).apply("pow", p)


def root(x: Tensor, p: int) -> Tensor:
    return x.apply("sqrt") if p == 2 else x.apply("pow", 1 / p)


_EXACT: dict[str, Callable[[Tensor, Sequence[int], bool], Tensor]] = {
    "ReduceSum": lambda x, axes, keep: reduce(x, "add", axes, keep),
    "ReduceProd": lambda x, axes, keep: reduce(x, "mul", axes, keep),
    "ReduceMax": lambda x, axes, keep: reduce(x, "max", axes, keep),
    "ReduceMin": lambda x, axes, keep: reduce(x, "min", axes, keep),
    "ReduceMean": reductions.mean,
    "ReduceL1": lambda x, axes, keep: reduce(absolute(x), "add", axes, keep),
    "ReduceSumSquare": lambda x, axes, keep: reduce(x * x, "add", axes, keep),
}
_IN_FLOATS: dict[str, Callable[[Tensor, Sequence[int], bool], Tensor]] = {
    "ReduceL2": lambda x, axes, keep: vector_norm(x, 2, axes, keep),
    "ReduceLogSum": lambda x, axes, keep: reduce(x, "add", axes, keep).apply("log"),
    "ReduceLogSumExp": reductions.log_sum_exp,
}


@rule(*_EXACT, *_IN_FLOATS, needs=[1], is_wide=True)
def _reduce(op: Op, x: Tensor, axes: Tensor | None = None) -> Tensor:
    by_default = range(0 if op.get("noop_with_empty_axes") else x.rank)
    listed = within(op.integers(axes, "axes"), x.rank) or by_default
    if op.kind in _EXACT:
        return _EXACT[op.kind](x, listed, op["keepdims"])
    return _IN_FLOATS[op.kind](x if x.dtype.is_float else x.to(DType.F64), listed, op["keepdims"]).to(x.dtype)


@rule("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool", is_wide=True)
def _global_pool(op: Op, x: Tensor) -> Tensor:
    if op.kind == "GlobalLpPool":
        return vector_norm(x, op["p"], range(2, x.rank), True)
    return _EXACT["ReduceMax" if op.kind == "GlobalMaxPool" else "ReduceMean"](x, range(2, x.rank), True)


@rule("ArgMax", "ArgMin")
def _place_of_extreme(op: Op, x: Tensor) -> Tensor:
    is_last = bool(op.get("select_last_index"))
    return reductions.place_of_extreme(
        x, "max" if op.kind == "ArgMax" else "min", op.axis(x.rank), op["keepdims"], is_last
    )


@rule("CumSum", "CumProd", needs=[1], is_wide=True)
def _cumulative(op: Op, x: Tensor, axes: Tensor) -> Tensor:
    (axis,), is_sum = within(op.integers(axes), x.rank), op.kind == "CumSum"
    if op["exclusive"]:
        shift = [(-1 if op["reverse"] else 1) * (n == axis) for n in range(x.rank)]
        identity = full(op.builder, (), int(not is_sum), x.dtype)
        x = pad_with(x, identity, shift, [-n for n in shift], [0] * x.rank)
    return reductions.cumulative(x, "add" if is_sum else "mul", axis, bool(op["reverse"]))


@rule("Softmax", "LogSoftmax", "Hardmax")
def _softmax(op: Op, x: Tensor) -> Tensor:
    axis, shape = op.axis(x.rank), x.shape
    if op.version < 13:  # All the later axes count as one.
        x = x.reshape((*shape[:axis], product(shape[axis:])))
    if op.kind == "Hardmax":
        is_top = reductions.place_of_extreme(x, "max", axis, keep=True).equal(x.iota(axis, DType.I64))
        return is_top.to(x.dtype).reshape(shape)
    shifted = x - reduce(x, "max", [axis], keep=True)
    if op.kind == "LogSoftmax":
        wide = shifted.widened()
        return (wide - unsqueeze(_log_of_powers(wide, [axis]), axis)).to(x.dtype).reshape(shape)
    powers = shifted.apply("exp")  # Half types are rounded at each step, as the op's definition has it.
    return (powers / reduce(powers.widened(), "add", [axis], keep=True).to(x.dtype)).reshape(shape)


def _log_of_powers(x: Tensor, axes: Sequence[int]) -> Tensor:
    """`log(sum(exp(x)))`. Terms of 1 are counted apart, so that a small sum of the others is not lost."""
    ones = reduce(x.equal(0).to(x.dtype), "add", axes)
    others = reduce(where(x.equal(0), 0, x.apply("exp")), "add", axes)
    return where(ones > 0, (ones - 1 + others).apply("log1p"), others.apply("log"))


@rule("Log", is_wide=True)
def _logarithm(op: Op, x: Tensor) -> Tensor:
    """A log-softmax that is written out is as accurate as the op."""

    def bare(value: Value) -> Value:
        is_same = operands_of(value, "convert") and value.operands[0].dtype.is_float
        return bare(value.operands[0]) if is_same else value

    total = bare(x.value)
    total = total.operands[0] if total.op == g.Reshape() else total
    is_sum = (
        isinstance(total.op, g.Reduce) and total.node and operands_of(total.node.regions[0].results[0], "add")
    )
    if (
        is_sum
        and isinstance(total.op, g.Reduce)
        and (exponents := operands_of(bare(total.operands[0]), "exp"))
    ):
        return _log_of_powers(Tensor(x.builder, *exponents).to(x.dtype), total.op.axes).reshape(x.shape)
    return x.apply("log")
