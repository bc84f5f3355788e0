"""Scalar expressions: the bodies of kernels and of math functions. Each is a node of a DAG."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, NoReturn, TypeAlias

import numpy as np

from tensorkiln.base.dtypes import DType
from tensorkiln.ir.externs import Callee
from tensorkiln.ir.index import Index
from tensorkiln.ir.opcodes import CALL_COST, COMPARISONS, OPCODES, Opcode, is_opcode


class Buffer(NamedTuple):
    name: str
    dtype: DType
    size: Index  # In elements.


class Access(NamedTuple):
    """Reads an element, unless a guard is below zero. An operand, if any, is added to the index (i64)."""

    buffer: Buffer
    index: Index  # type: ignore[assignment]  # Hides `tuple.index`, which nothing needs.
    guards: tuple[Index, ...] = ()


@dataclass(frozen=True, slots=True)
class Constant:
    bits: int


@dataclass(frozen=True, slots=True)
class Argument:
    """A function's parameter, or a reduction's result."""

    number: int


@dataclass(frozen=True, slots=True)
class Position:
    """The value of an index."""

    index: Index


@dataclass(frozen=True, slots=True)
class Holds:
    """Whether an index is at least zero."""

    index: Index


@dataclass(frozen=True, slots=True)
class Table:
    """The one of these bit patterns that the operand (i32, in range) numbers."""

    items: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Avx512:
    name: Literal["scalef", "getexp", "getmant", "rsqrt14", "permvar"]
    items: tuple[int, ...] = ()  # What `permvar` picks from.


# For math functions only. `rarely` is a `select` whose first choice is computed only when some lane needs it.
MathOp: TypeAlias = Literal["rarely"] | Table | Avx512
ScalarOp: TypeAlias = Opcode | Constant | Argument | Position | Holds | Access | Callee | MathOp
Operand: TypeAlias = "Expr | int | float"


class Expr:
    """Operators build nodes, and turn Python numbers into constants. `==` stays identity: use `equal`."""

    __slots__ = ("dtype", "op", "operands")

    def __init__(self, op: ScalarOp, dtype: DType, operands: tuple[Expr, ...] = ()) -> None:
        self.op = op
        self.dtype = dtype
        self.operands = operands

    @property
    def bits(self) -> int | None:
        """Set for a constant."""
        return self.op.bits if isinstance(self.op, Constant) else None

    @property
    def access(self) -> Access:
        """Of a node that is known to be a load."""
        assert isinstance(self.op, Access)
        return self.op

    @property
    def indices(self) -> tuple[Index, ...]:
        """Those that the node itself evaluates."""
        if isinstance(self.op, Access):
            return (self.op.index, *self.op.guards)
        return (self.op.index,) if isinstance(self.op, (Position, Holds)) else ()

    @property
    def cost(self) -> int:
        """Roughly, in vector instructions; 0 if it is no arithmetic."""
        return OPCODES[self.op].cost if is_opcode(self.op) else CALL_COST * isinstance(self.op, Callee)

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


def refuse_math_op(op: MathOp) -> NoReturn:
    """Ends a match over a kernel's ops. Its type makes mypy prove that no other op is left."""
    raise AssertionError(f"{op} is in a kernel")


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
    return Expr(Constant(to_bits(number, dtype)), dtype)


def argument(number: int, dtype: DType) -> Expr:
    return Expr(Argument(number), dtype)


def _lift(operands: Sequence[Operand]) -> tuple[Expr, ...]:
    dtype = next(operand.dtype for operand in operands if isinstance(operand, Expr))
    return tuple(operand if isinstance(operand, Expr) else constant(operand, dtype) for operand in operands)


def call(op: Opcode | Avx512, *operands: Operand) -> Expr:
    """An opcode whose operands all have one type."""
    lifted = _lift(operands)
    return Expr(op, DType.BOOL if op in COMPARISONS else lifted[0].dtype, lifted)


def select(condition: Expr, if_true: Operand, if_false: Operand) -> Expr:
    choices = _lift((if_true, if_false))
    return Expr("select", choices[0].dtype, (condition, *choices))


def rarely(condition: Expr, slow: Expr, usual: Expr) -> Expr:
    return Expr("rarely", usual.dtype, (condition, slow, usual))


def table(numbers: Iterable[int | float], dtype: DType, position: Expr) -> Expr:
    return Expr(Table(tuple(to_bits(number, dtype) for number in numbers)), dtype, (position,))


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
        new[node] = rule(node if same else Expr(node.op, node.dtype, operands))
    return new
