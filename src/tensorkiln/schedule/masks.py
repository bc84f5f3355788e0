"""Finds the points of a stage that a mask makes pointless.

Shapes are fixed, so programs say "the rows after this one" with a `select` on positions. The conditions
that can be read as limits on the loops' variables let a schedule skip work, with the same results.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from tensorkiln.base.dtypes import DType
from tensorkiln.ir.externs import Callee
from tensorkiln.ir.graph import MASKED_SCORE
from tensorkiln.ir.index import Index, Var, bounds, leaves, stride_of
from tensorkiln.ir.kernel import Kind, Stage, Store
from tensorkiln.ir.opcodes import Comparison
from tensorkiln.ir.scalar import (
    Access,
    Argument,
    Buffer,
    Constant,
    Expr,
    Position,
    constant,
    from_bits,
    rewrite,
    select,
    to_bits,
    walk,
)
from tensorkiln.schedule.stages import common_mask, simple_op

_OPPOSITES: dict[object, Comparison] = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt"}
_MASKED_BITS = to_bits(MASKED_SCORE, DType.F32)


class Limit(NamedTuple):
    """`position + sign * scalar >= 0`. The scalar is an integer that is the same at every point."""

    position: Index
    scalar: Expr | None = None
    sign: int = 1


Limits: TypeAlias = tuple[Limit, ...]  # All hold.


def _position(x: Expr) -> Index | None:
    if isinstance(x.op, Constant):
        return int(from_bits(x.op.bits, x.dtype))
    if isinstance(x.op, Position):
        position = x.op.index
    elif x.op in ("add", "sub") and (left := _position(x.operands[0])) is not None:
        if (right := _position(x.operands[1])) is None:
            return None
        position = left + right if x.op == "add" else left - right
    else:
        return None
    low, high = bounds(position)
    return position if x.dtype.limits[0] <= low and high <= x.dtype.limits[1] else None


def _is_uniform(x: Expr) -> bool:
    for node in walk([x]):
        varies = any(isinstance(v, Var) for index in node.indices for v in leaves(index))
        if varies or isinstance(node.op, (Argument, Callee)):
            return False
    return True


def _terms(condition: Expr, truth: bool) -> list[Limit | Expr]:
    """What must all hold for the condition to have that truth."""
    op, operands, itself = condition.op, condition.operands, condition if truth else ~condition
    if op == "not":
        return _terms(operands[0], not truth)
    if op == ("and" if truth else "or"):
        return [term for operand in operands for term in _terms(operand, truth)]
    if op == "select" and [x.bits for x in operands[1:]] in ([1, 0], [0, 1]):
        return _terms(operands[0], truth == operands[1].bits)
    if (
        not isinstance(op, str)
        or op not in _OPPOSITES
        or not operands[0].dtype.is_signed
        or operands[0].dtype.is_float
    ):
        return [itself]
    op = op if truth else _OPPOSITES[op]
    larger, smaller = operands if op in ("gt", "ge") else operands[::-1]
    high, low, gap = _position(larger), _position(smaller), int(op in ("gt", "lt"))
    if high is not None and low is not None:
        return [Limit(high - low - gap)]
    if high is not None and _is_uniform(smaller):
        return [Limit(high - gap, smaller, -1)]
    return [Limit(-low - gap, larger) if low is not None and _is_uniform(larger) else itself]


def _with(limits: Limits, condition: Expr, truth: bool) -> Limits:
    return tuple(dict.fromkeys((*limits, *(x for x in _terms(condition, truth) if isinstance(x, Limit)))))


def where_unmasked(is_masked: Expr) -> list[Limit | Expr]:
    """What holds at each of attention's scores that is not masked."""

    def is_low(bias: Expr) -> Expr:
        """So a choice between two numbers is a mask by that choice."""
        if bias.op == "convert" and all(
            x.dtype.is_float and x.dtype.bits >= 16 for x in (bias, *bias.operands)
        ):
            return is_low(bias.operands[0])
        if bias.op == "select" and all(x.bits is not None for x in map(is_low, bias.operands[1:])):
            return select(bias.operands[0], *map(is_low, bias.operands[1:]))
        if bias.bits is None:
            return bias.to(DType.F32) <= MASKED_SCORE
        return constant(from_bits(bias.bits, bias.dtype) <= MASKED_SCORE, DType.BOOL)

    def simplified(node: Expr) -> Expr:
        is_test = (
            node.op == "le" and node.operands[1].dtype is DType.F32 and node.operands[1].bits == _MASKED_BITS
        )
        return is_low(node.operands[0]) if is_test else node

    simple = rewrite([is_masked], simplified)[is_masked]
    return [] if simple.bits == 0 else _terms(simple, False)


def _common(first: Limits | None, second: Limits | None) -> Limits | None:
    """What holds in either case. None stands for a case that never comes."""
    if first is None or second is None:
        return second if first is None else first
    return tuple(limit for limit in first if limit in second)


def where_results_are_used(stage: Stage) -> Limits:
    """Elsewhere the stores do not depend on what the stage has summed."""
    roots = stage.store_expressions()
    needed: dict[Expr, Limits | None] = dict.fromkeys(roots, ())
    found = None
    for node in reversed(walk(roots)):
        # A user's function may trap on a made-up value.
        limits = () if isinstance(node.op, Callee) else needed[node] or ()
        found = _common(found, limits) if isinstance(node.op, Argument) else found
        for number, operand in enumerate(node.operands):
            own = _with(limits, node.operands[0], number == 1) if node.op == "select" and number else limits
            needed[operand] = _common(needed.get(operand), own)
    return found or ()


def where_stores_change(stores: Sequence[Store]) -> tuple[Limits, list[tuple[Buffer, Buffer]]]:
    """Elsewhere each store copies an input to an output, which is no change if those are the same memory."""
    found, pairs = None, []
    for store in stores:
        limits: Limits = ()
        value = store.value
        choices = value.operands[1:] if value.op == "select" else ()
        if (old := next((x for x in choices if _is_copy(store, x)), None)) is None:
            return (), []
        while value.op == "select" and old in value.operands[1:]:
            is_first = value.operands[2] is old
            limits, value = _with(limits, value.operands[0], is_first), value.operands[1 if is_first else 2]
        found = _common(found, limits)
        pairs.append((old.access.buffer, store.buffer))
    return found or (), pairs


def _is_copy(store: Store, value: Expr) -> bool:
    is_plain = isinstance(value.op, Access) and not value.operands and store.offset is None
    return (
        is_plain and value.access[1:] == (store.index, ()) and value.access.buffer.size == store.buffer.size
    )


def without_masked_terms(stage: Stage) -> tuple[Stage, Limits]:
    """A reduction or contraction without its mask, if limits on single inner axes can do the mask's work."""
    condition = common_mask(stage.inputs)
    if condition is None or not all(_fill_is_idle(stage, number) for number in range(len(stage.inputs))):
        return stage, ()
    terms = _terms(condition, True)
    limits = tuple(x for x in terms if isinstance(x, Limit) and _is_exact(x, stage.inner))
    if len(limits) < len(terms):
        return stage, ()
    return replace(stage, inputs=tuple(x.operands[1] for x in stage.inputs)), limits


def _fill_is_idle(stage: Stage, number: int) -> bool:
    """Whether the constant that stands for an input's masked terms leaves every result as it is."""
    fill = stage.inputs[number].operands[2].bits
    if stage.kind is Kind.CONTRACT:
        return fill == 0
    op, initial = simple_op(stage, number), stage.initials[number]
    is_initial = initial.bits == fill
    return (
        stage.commutative and is_initial and (op in ("max", "min", "and", "or") or (op, fill) == ("add", 0))
    )


def _is_exact(limit: Limit, inner: Sequence[Var]) -> bool:
    variables = [x for x in leaves(limit.position) if isinstance(x, Var)]
    return (
        len(variables) == 1 and variables[0] in inner and stride_of(limit.position, variables[0]) in (1, -1)
    )
