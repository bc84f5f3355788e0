"""What every target's schedules need to know of a stage, or to change in it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from tensorkiln.base.dtypes import DType
from tensorkiln.ir.graph import MOST_FEATURES
from tensorkiln.ir.index import Atom, Index, Var, bounds, estimate, leaves, stride_of, substitute
from tensorkiln.ir.kernel import Kernel, Kind, Stage, Store
from tensorkiln.ir.opcodes import COMBINERS, Combiner
from tensorkiln.ir.scalar import Argument, Expr, argument, constant, rewrite, select, walk


class Roles(NamedTuple):
    """A contraction as a batch of matrix products."""

    batch: list[Var]
    rows: list[Var]
    columns: list[Var]
    left: Expr
    right: Expr


class Factors(NamedTuple):
    """A contraction's operands, and the variables in each. The right one has the result's contiguous axis."""

    left: Expr
    right: Expr
    in_left: set[Atom]
    in_right: set[Atom]

    def roles(self, axes: Sequence[Var], columns: list[Var]) -> Roles:
        rows = [axis for axis in axes if axis not in self.in_right and axis not in columns]
        return Roles([axis for axis in axes if axis not in (*rows, *columns)], rows, columns, *self[:2])


def factors_of(stage: Stage) -> Factors | None:
    """None if the contraction is no matrix product."""
    if not stage.axes or not stage.inner or stage.inputs[0].dtype is DType.BOOL:
        return None
    left, right = stage.inputs if stage.axes[-1] in variables_of(stage.inputs[1:]) else stage.inputs[::-1]
    return Factors(left, right, variables_of([left]), variables_of([right]))


class AttentionRoles(NamedTuple):
    batch: list[Var]
    rows: list[Var]  # They share their keys and values. The longest is last.
    width: Var  # No score depends on it.
    key: Var
    depth: Var
    queries: Expr
    keys: Expr
    values: Expr
    is_masked: Expr


def attention_roles(stage: Stage) -> AttentionRoles:
    (first, second, values, is_masked), (key, depth) = stage.inputs, stage.inner
    queries, keys = (second, first) if key in variables_of([first]) else (first, second)
    in_scores, shared = (
        variables_of([first, second, is_masked, *stage.combiner]),
        variables_of([keys, values]),
    )
    widths = (x for x in stage.axes[::-1] if x not in in_scores and bounds(x.extent)[1] <= MOST_FEATURES)
    width = next(widths, Var("width", 1))
    rows = sorted((x for x in stage.axes if x not in (*shared, width)), key=lambda x: estimate(x.extent))
    batch = [x for x in stage.axes if x not in (*rows, width)]
    return AttentionRoles(batch, rows, width, key, depth, queries, keys, values, is_masked)


def variables_of(roots: Sequence[Expr]) -> set[Atom]:
    return {leaf for node in walk(roots) for index in node.indices for leaf in leaves(index)}


def common_mask(inputs: Sequence[Expr]) -> Expr | None:
    """The condition without which every one of the inputs is a constant."""
    masks = {x.operands[0] if x.op == "select" and x.operands[2].bits is not None else None for x in inputs}
    return masks.pop() if len(masks) == 1 else None


def as_reduction(stage: Stage) -> Stage:
    """A contraction as a sum of products."""
    left, right = stage.inputs
    add = argument(0, left.dtype) + argument(1, left.dtype)
    zero = constant(0, left.dtype)
    term, mask = left * right, common_mask(stage.inputs)
    if mask is not None and not any(x.operands[2].bits for x in stage.inputs):
        term = select(mask, left.operands[1] * right.operands[1], zero)
    return replace(
        stage, kind=Kind.REDUCE, inputs=(term,), initials=(zero,), combiner=(add,), commutative=True
    )


def simple_op(stage: Stage, number: int) -> Combiner | None:
    """The opcode, if that result is one commutative op on its own two arguments."""
    result = stage.combiner[number]
    own = {Argument(number), Argument(number + len(stage.inputs))}
    op = next((op for op in COMBINERS if op == result.op), None)
    return op if op and {operand.op for operand in result.operands} == own else None


def _identity(op: Combiner, dtype: DType) -> Expr:
    if dtype.is_float:
        return constant({"add": -0.0, "mul": 1.0, "max": -math.inf, "min": math.inf}[op], dtype)
    low, high = dtype.limits
    return constant({"mul": 1, "max": low, "min": high, "and": -1}.get(op, 0), dtype)


def neutral_initials(stage: Stage) -> tuple[Expr, ...]:
    """What partial results start from. The spec lets an initial value be reused; simple ops need not."""
    ops = [simple_op(stage, number) for number in range(len(stage.inputs))]
    return tuple(
        x if op is None else _identity(op, x.dtype) for op, x in zip(ops, stage.initials, strict=True)
    )


def replace_in_stores(stores: Sequence[Store], replaced: dict[Expr, Expr]) -> list[Store]:
    """A key that lies above another is not replaced."""
    roots = [part for store in stores for part in (store.value, store.offset) if part is not None]
    new = rewrite(roots, lambda node: replaced.get(node, node))
    return [
        x._replace(value=new[x.value], offset=None if x.offset is None else new[x.offset]) for x in stores
    ]


def with_results(stores: Sequence[Store], results: Sequence[Expr]) -> list[Store]:
    """A stage's stores, with its results taken from those expressions."""
    nodes = walk(store.value for store in stores)
    return replace_in_stores(stores, {x: results[x.op.number] for x in nodes if isinstance(x.op, Argument)})


def written_by(stores: Sequence[Store]) -> str:
    """For people."""
    return ", ".join(dict.fromkeys(store.buffer.name for store in stores)) or "nothing"


def is_zero_or_one(stride: Index | None) -> bool:
    """As along an axis that may be broadcast at run time."""
    return stride is not None and bounds(stride) == (0, 1)


def is_elementwise(kernel: Kernel) -> bool:
    return not kernel.axes and [stage.kind for stage in kernel.stages] == [Kind.MAP]


def lane_stride(index: Index, var: Var, lanes: int) -> Index | None:
    """The distance between the lanes of an aligned vector along `var`, if it is constant."""
    stride = stride_of(index, var)
    return _aligned_stride(index, var, lanes) if stride is None else stride


@lru_cache(maxsize=1024)
def _aligned_stride(index: Index, var: Var, lanes: int) -> Index | None:
    lane = Var("lane", lanes)
    return stride_of(substitute(index, {var: Var("vector", var.extent).value * lanes + lane.value}), lane)
