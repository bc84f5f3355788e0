"""Ops that work on each element alone."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.ops import complex_math
from tensorkiln.frontend.ops.arithmetic import compute
from tensorkiln.frontend.ops.bits import total_order_key
from tensorkiln.frontend.ops.loops import read_at, repeat, write_at
from tensorkiln.frontend.ops.tensor import Tensor, complex_from, flatten, full, regroup
from tensorkiln.frontend.reading.program import Instruction
from tensorkiln.frontend.translator import Rule, Rules, Translator
from tensorkiln.ir import graph as g
from tensorkiln.ir.graph import Type, Value
from tensorkiln.ir.opcodes import COMPARISONS, Opcode

RULES = Rules()

_SAME_NAME: tuple[Opcode, ...] = (
    *("abs", "add", "and", "atan2", "cbrt", "ceil", "floor", "log", "logistic", "not", "or", "rsqrt", "sign"),
    *("sqrt", "tan", "tanh", "xor", "shift_left", "shift_right_arithmetic", "shift_right_logical"),
)
OPCODES: dict[str, Opcode] = {
    **{name: name for name in _SAME_NAME},
    "cosine": "cos",
    "count_leading_zeros": "leading_zeros",
    "divide": "div",
    "exponential": "exp",
    "exponential_minus_one": "expm1",
    "fma": "fma",
    "log_plus_one": "log1p",
    "maximum": "max",
    "minimum": "min",
    "multiply": "mul",
    "negate": "neg",
    "popcnt": "popcount",
    "power": "pow",
    "remainder": "rem",
    "round_nearest_afz": "round_away",
    "round_nearest_even": "round_even",
    "sine": "sin",
    "subtract": "sub",
}


def opcode_rule(opcode: Opcode) -> Rule:
    return lambda translator, op, *operands: compute(opcode, *operands)


RULES.update({f"stablehlo.{name}": opcode_rule(opcode) for name, opcode in OPCODES.items()})


@RULES.add("compare")
def compare(translator: Translator, op: Instruction, a: Tensor, b: Tensor) -> Tensor:
    opcode = next(x for x in COMPARISONS if x.upper() == op.choice("comparison_direction"))
    if a.is_complex:
        return complex_math.compare(opcode, a, b)
    if a.dtype.is_float and op.choice("compare_type") == "TOTALORDER":
        a, b = total_order_key(a), total_order_key(b)
    return compute(opcode, a, b)


@RULES.add("select")
def select(translator: Translator, op: Instruction, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    builder, pairs = translator.builder, zip(a.parts, b.parts, strict=True)
    return Tensor(builder, *(builder.apply("select", condition.value, x, y) for x, y in pairs))


@RULES.add("exp2")
def exp2(translator: Translator, op: Instruction, x: Tensor) -> Tensor:
    return compute("pow", x.like(2), x)


@RULES.add("clamp")
def clamp(translator: Translator, op: Instruction, low: Tensor, x: Tensor, high: Tensor) -> Tensor:
    return compute("min", compute("max", x, low), high)


@RULES.add("convert")
def convert(translator: Translator, op: Instruction, x: Tensor) -> Tensor:
    return x.to(op.dtype)


@RULES.add("is_finite")
def is_finite(translator: Translator, op: Instruction, x: Tensor) -> Tensor:
    return abs(x.widened()) < math.inf


@RULES.add("real")
def real(translator: Translator, op: Instruction, x: Tensor) -> Tensor:
    return x.real


@RULES.add("imag")
def imag(translator: Translator, op: Instruction, x: Tensor) -> Tensor:
    return x.imag


@RULES.add("complex")
def make_complex(translator: Translator, op: Instruction, x: Tensor, y: Tensor) -> Tensor:
    return complex_from(x, y)


@RULES.add("map")
def map_elements(translator: Translator, op: Instruction, *xs: Tensor) -> Tensor:
    return vectorize(lambda *scalars: translator.run(op.blocks[0], scalars)[0], xs)


def vectorize(function: Callable[..., Tensor], xs: Sequence[Tensor]) -> Tensor:
    """Applies a function of scalars to each element: to all at once, if it is elementwise inside."""
    builder, shape, inputs = xs[0].builder, xs[0].shape, flatten(xs)
    types = [Type(value.dtype, ()) for value in inputs]
    region = builder.region(types, lambda *values: function(*regroup(xs, values)).parts)
    if not all(isinstance(node.op, g.Elementwise | g.Apply) for node in region.nodes):
        outline = Tensor(builder, *region.results)
        return _map_in_loop(function, xs, outline.dtype)
    whole = dict(zip(region.parameters, inputs, strict=True))

    def expand(value: Value) -> Value:
        return whole.get(value) or builder.broadcast(value, shape, ())

    for node in region.nodes:
        operands = [expand(operand) for operand in node.operands]
        whole[node.results[0]] = builder.emit(node.op, operands, [Type(node.results[0].dtype, shape)])[0]
    return Tensor(builder, *map(expand, region.results))


def _map_in_loop(function: Callable[..., Tensor], xs: Sequence[Tensor], dtype: DType) -> Tensor:
    builder, count = xs[0].builder, xs[0].value.size
    if count == 0:
        return full(builder, xs[0].shape, 0, dtype)
    flat = [x.reshape([count]) for x in xs]

    def step(position: Tensor, result: Tensor) -> list[Tensor]:
        return [
            write_at(
                result,
                function(*(read_at(x, 0, position).reshape(()) for x in flat)).reshape([1]),
                0,
                position,
            )
        ]

    return repeat(count, [full(builder, [count], 0, dtype)], step)[0].reshape(xs[0].shape)
