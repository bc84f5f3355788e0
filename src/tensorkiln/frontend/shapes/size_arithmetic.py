"""Reads small integer tensors that depend on sizes alone as index expressions."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.shapes.sizes import Sizes
from tensorkiln.ir import graph as g
from tensorkiln.ir import index as ix
from tensorkiln.ir.graph import Value
from tensorkiln.ir.index import Index
from tensorkiln.ir.opcodes import Opcode
from tensorkiln.ir.scalar import from_bits

_MOST_ELEMENTS = 128  # Shapes and paddings have a few numbers for each axis.
UNDERSTOOD = (
    *(g.Scalar, g.Size, g.Constant, g.Iota, g.Elementwise),
    *(g.Reshape, g.Broadcast, g.Transpose, g.Slice, g.Concatenate),
)


class _NotAnIndexError(Exception):
    pass


class SizeArithmetic:
    """Booleans are the indices 0 and 1. Arithmetic on run-time sizes is taken not to overflow."""

    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self._known: dict[Value, Any] = {}  # An array of indices, or None.

    def evaluate(self, root: Value) -> list[Index] | None:
        """The elements in row-major order, or None if they depend on data."""
        pending = [root]
        while pending:
            value = pending[-1]
            if value not in self._known and is_small(value) and self._understands(value):
                missing = [x for x in value.operands if x not in self._known]
                if missing:
                    pending += missing
                    continue
                self._known[value] = self._compute(value)
            self._known.setdefault(pending.pop(), None)
        return None if self._known[root] is None else list(self._known[root].flat)

    def _understands(self, value: Value) -> bool:
        return not value.dtype.is_float and isinstance(value.op, UNDERSTOOD)

    def _compute(self, value: Value) -> Any:
        inputs = [self._known[operand] for operand in value.operands]
        if any(array is None for array in inputs):
            return None
        shape: Any = value.shape
        result: Any
        match value.op:
            case g.Scalar(bits):
                result = from_bits(bits, value.dtype)
            case g.Size(index):
                result = index
            case g.Constant(array):
                result = [int(number) for number in array.flat]
            case g.Iota():
                result = list(range(shape[0]))
            case g.Broadcast(axes):
                result = np.broadcast_to(
                    inputs[0].reshape([n if i in axes else 1 for i, n in enumerate(shape)]), shape
                )
            case g.Transpose(order):
                result = inputs[0].transpose(order)
            case g.Concatenate(axis):
                result = np.concatenate(inputs, axis)
            case g.Slice(starts, steps) if all(isinstance(start, int) for start in starts):
                spans = zip(starts, steps, shape, strict=True)
                result = inputs[0][(*(slice(start, None, step) for start, step, _ in spans), ...)]
                result = result[(*(slice(size) for size in shape), ...)]
            case g.Reshape():
                result = inputs[0]
            case g.Elementwise(opcode):
                result = self._elementwise(value, opcode, inputs)
            case _:
                result = None
        return None if result is None else np.array(result, object).reshape(shape)

    def _elementwise(self, value: Value, opcode: str, inputs: list[Any]) -> list[Index] | None:
        if opcode == "select" and (floored := _floored_division(value)):
            opcode, inputs = floored[0], [self._known[operand] for operand in floored[1]]
        if value.dtype is DType.BOOL and opcode in ("add", "convert"):
            opcode = "or" if opcode == "add" else "ne"
        if opcode in ("and", "or", "xor", "not") and value.dtype is not DType.BOOL:
            return None
        try:
            rows = zip(*(array.flat for array in inputs), strict=True)
            return [_wrap(self._sizes.simplify(self._apply(opcode, *row)), value.dtype) for row in rows]
        except _NotAnIndexError:
            return None

    def _at_most(self, left: Index, right: Index) -> Index:
        if self._sizes.is_at_most(left, right):
            return 1
        return (
            0 if self._sizes.is_at_most(right + 1, left) else ix.minimum(ix.maximum(right - left + 1, 0), 1)
        )

    def _apply(self, opcode: str, a: Index, b: Index = 0, c: Index = 0) -> Index:
        match opcode:
            case "convert":
                return a
            case "add":
                return a + b
            case "sub":
                return a - b
            case "neg":
                return -a
            case "mul":
                return a * b
            case "min" | "and":
                return ix.minimum(a, b)
            case "max" | "or":
                return ix.maximum(a, b)
            case "not":
                return 1 - a
            case "abs":
                return ix.maximum(a, -a)
            case "sign":
                return self._at_most(1, a) - self._at_most(a, -1)
            case "le" | "ge" | "lt" | "gt":
                small, large = (a, b) if opcode[0] == "l" else (b, a)
                return self._at_most(small + int(opcode[1] == "t"), large)
            case "eq":
                return ix.minimum(self._at_most(a, b), self._at_most(b, a))
            case "ne" | "xor":
                return 1 - self._apply("eq", a, b)
            case "select":
                return a * b + (1 - a) * c
            case "pow" if isinstance(b, int) and 0 <= b <= 8:
                return ix.product([a] * b)
            case "floor_div" | "floor_mod" | "div" | "rem":
                return self._divide(opcode, a, b)
        raise _NotAnIndexError

    def _divide(self, opcode: str, a: Index, b: Index) -> Index:
        if isinstance(b, int) and b <= 0:
            if b == 0:
                raise _NotAnIndexError
            flipped = self._divide(opcode, -a, -b)
            return flipped if opcode.endswith("div") else -flipped
        self._sizes.require_at_most(1, b)
        if opcode.startswith("floor") or self._sizes.is_at_most(0, a):
            return a // b if opcode.endswith("div") else a % b
        quotient = ix.maximum(a, 0) // b - ix.maximum(-a, 0) // b
        return quotient if opcode == "div" else a - quotient * b


def is_small(value: Value) -> bool:
    size = value.size
    return isinstance(size, int) and size <= _MOST_ELEMENTS and all(isinstance(n, int) for n in value.shape)


def _wrap(index: Index, dtype: DType) -> Index:
    if isinstance(index, int):
        least, greatest = dtype.limits
        return (index - least) % (greatest - least + 1) + least
    if dtype.bits < 32 and dtype is not DType.BOOL:
        raise _NotAnIndexError
    return index


def operands_of(value: Value, opcode: Opcode) -> tuple[Value, ...]:
    """Empty unless the value is the result of that elementwise op."""
    return value.operands if value.op == g.Elementwise(opcode) else ()


def _is_number(value: Value, number: int) -> bool:
    return value.op == g.Scalar(number)


def _floored_division(select: Value) -> tuple[str, tuple[Value, ...]] | None:
    """Recognises how JAX corrects a truncating division or remainder so that it rounds down."""
    condition, corrected, plain = select.operands
    tests = [operands_of(test, "ne") for test in operands_of(condition, "and")]
    if len(tests) != 2 or not all(tests):
        return None
    signs, (remainder, zero) = tests
    pair = operands_of(remainder, "rem")
    if not pair or not _is_number(zero, 0):
        return None
    if operands_of(plain, "div") == pair and [operands_of(s, "sign") for s in signs] == [pair[:1], pair[1:]]:
        lowered = operands_of(corrected, "sub")
        if lowered and lowered[0] is plain and _is_number(lowered[1], 1):
            return "floor_div", pair
    negatives = [(plain, zero), (pair[1], zero)]
    is_shifted = plain is remainder and set(operands_of(corrected, "add")) == {plain, pair[1]}
    return ("floor_mod", pair) if is_shifted and [operands_of(s, "lt") for s in signs] == negatives else None
