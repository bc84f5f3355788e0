"""Scalar expressions: the bodies of kernels and of math functions.

An expression is a node of a DAG, compared by identity. Its `op` is one of `OPCODES`, or:

    constant   `detail` is the bit pattern
    argument   `detail` is a number: a function's parameter, or a reduction's result
    index      the value of the Index in `detail`
    holds      whether the Index in `detail` is at least zero
    load       `detail` is an Access; an operand, if any, is a further offset in elements (i64)
    call       a user's function of the operands; `detail` is a Callee
    table      element `operands[0]` (i32, in range) of the bit patterns in `detail`
    rarely     a `select` whose first choice is computed only when some lane needs it

The last two are for math functions only.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tensorkiln.base.dtypes import DType
from tensorkiln.ir.opcodes import COMPARISONS

Operand: TypeAlias = "Expr | int | float"


class Expr:
    """Operators build nodes, and turn Python numbers into constants. `==` stays identity: use `equal`."""

    __slots__ = ("detail", "dtype", "op", "operands")

    def __init__(self, op: str, dtype: DType, operands: tuple[Expr, ...] = (), detail: Any = None) -> None:
        self.op = op
        self.dtype = dtype
        self.operands = operands
        self.detail = detail

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value while compiling; use select")

    def to(self, dtype: DType) -> Expr:
        return self if dtype is self.dtype else Expr("convert", dtype, (self,))

    def bitcast(self, dtype: DType) -> Expr:
        return self if dtype is self.dtype else Expr("bitcast", dtype, (self,))

    def equal(self, other: Operand) -> Expr:
        return call("eq", self, other)

    def unequal(self, other: Operand) -> Expr:
        return call("ne", self, other)

    def __add__(self, other: Operand) -> Expr:
        return call("add", self, other)

    def __sub__(self, other: Operand) -> Expr:
        return call("sub", self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return call("sub", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return call("mul", self, other)

    def __truediv__(self, other: Operand) -> Expr:
        return call("div", self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return call("div", other, self)

    def __and__(self, other: Operand) -> Expr:
        return call("and", self, other)

    def __or__(self, other: Operand) -> Expr:
        return call("or", self, other)

    def __xor__(self, other: Operand) -> Expr:
        return call("xor", self, other)

    def __lshift__(self, other: Operand) -> Expr:
        return call("shift_left", self, other)

    def __rshift__(self, other: Operand) -> Expr:
        return call("shift_right_arithmetic" if self.dtype.is_signed else "shift_right_logical", self, other)

    def __lt__(self, other: Operand) -> Expr:
        return call("lt", self, other)

    def __le__(self, other: Operand) -> Expr:
        return call("le", self, other)

    def __gt__(self, other: Operand) -> Expr:
        return call("gt", self, other)

    def __ge__(self, other: Operand) -> Expr:
        return call("ge", self, other)

    def __neg__(self) -> Expr:
        return call("neg", self)

    def __abs__(self) -> Expr:
        return call("abs", self)

    def __invert__(self) -> Expr:
        return call("not", self)

    __radd__ = __add__
    __rmul__ = __mul__


def to_bits(number: int | float, dtype: DType) -> int:
    """The bit pattern of the number, rounded or wrapped into the type."""
    if not dtype.is_float:
        return int(bool(number)) if dtype is DType.BOOL else int(number) & (1 << dtype.bits) - 1
    if dtype is DType.F64:
        return int.from_bytes(struct.pack("<d", number), "little")
    with np.errstate(over="ignore"):
        return int.from_bytes(np.array(float(number)).astype(dtype.numpy).tobytes(), "little")


def from_bits(bits: int, dtype: DType) -> int | float:
    if dtype.is_float:
        return float(np.frombuffer(bits.to_bytes(dtype.itemsize, "little"), dtype.numpy)[0])
    return bits - (1 << dtype.bits) if dtype.is_signed and bits >> dtype.bits - 1 else bits


def constant(number: int | float, dtype: DType) -> Expr:
    return Expr("constant", dtype, (), to_bits(number, dtype))


def argument(number: int, dtype: DType) -> Expr:
    return Expr("argument", dtype, (), number)


def _lift(operands: Sequence[Operand]) -> tuple[Expr, ...]:
    dtype = next(operand.dtype for operand in operands if isinstance(operand, Expr))
    return tuple(operand if isinstance(operand, Expr) else constant(operand, dtype) for operand in operands)


def call(op: str, *operands: Operand) -> Expr:
    """An opcode whose operands all have one type."""
    lifted = _lift(operands)
    return Expr(op, DType.BOOL if op in COMPARISONS else lifted[0].dtype, lifted)


def select(condition: Expr, if_true: Operand, if_false: Operand) -> Expr:
    choices = _lift((if_true, if_false))
    return Expr("select", choices[0].dtype, (condition, *choices))


def rarely(condition: Expr, slow: Expr, usual: Expr) -> Expr:
    return Expr("rarely", usual.dtype, (condition, slow, usual))


def table(numbers: Iterable[int | float], dtype: DType, position: Expr) -> Expr:
    return Expr("table", dtype, (position,), tuple(to_bits(number, dtype) for number in numbers))


def walk(roots: Iterable[Expr], known: Iterable[Expr] = ()) -> list[Expr]:
    """Each node once, operands first, stopping at `known` ones. Chains are too long for recursion."""
    order: list[Expr] = []
    seen = set(known)
    stack: list[Any] = list(roots)[::-1]  # None lies on a node whose operands are under way.
    while stack:
        node = stack.pop()
        if node is None:
            order.append(stack.pop())
        elif node not in seen:
            seen.add(node)
            if node.operands:
                stack += node, None, *node.operands[::-1]
            else:
                order.append(node)
    return order


def rewrite(roots: Iterable[Expr], rule: Callable[[Expr], Expr]) -> dict[Expr, Expr]:
    """Rebuild from the leaves up, passing each node through `rule`. Maps old nodes to new."""
    new: dict[Expr, Expr] = {}
    for node in walk(roots):
        operands = tuple(new[operand] for operand in node.operands)
        same = operands == node.operands
        new[node] = rule(node if same else Expr(node.op, node.dtype, operands, node.detail))
    return new
