"""TensorFlow's elementwise ops, in one table. The dialect is not registered, so nothing has verified them.

A result's shape comes from the operands alone: its declared type may have no rank.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Flag, auto

from jaxlib.mlir import ir

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.constants import read_constant
from tensorkiln.frontend.ops import arithmetic, gamma
from tensorkiln.frontend.ops import tensorflow_math as tf
from tensorkiln.frontend.ops.arithmetic import compute
from tensorkiln.frontend.ops.tensor import Item, Tensor, common_shape, complex_from, from_array, full, where
from tensorkiln.frontend.reading.program import Instruction, TensorType
from tensorkiln.frontend.refusals import UnsupportedError
from tensorkiln.frontend.translator import Rule, Rules, Translator
from tensorkiln.ir.index import Shape
from tensorkiln.ir.opcodes import Opcode

_TYPE_OF_VALUE = re.compile(r"\bvalue = dense\w*<[^>]*> : (tensor<\w+(?:<\w+>)?>)")


class Kind(Flag):
    BOOL = auto()
    INTEGER = auto()
    FLOAT = auto()
    COMPLEX = auto()


BOOL, INTEGER, FLOAT, COMPLEX = Kind
REAL, INEXACT = INTEGER | FLOAT, FLOAT | COMPLEX
NUMBER = REAL | COMPLEX
ANY = NUMBER | BOOL


@dataclass(frozen=True)
class _Op:
    arity: int
    takes: Kind  # The operands all have one type, of these kinds.
    rule: Rule  # Gets operands of one shape.
    conditions: int = 0  # How many of the first operands are bool instead.


def _formula(arity: int, takes: Kind, function: Callable[..., Tensor]) -> _Op:
    """Narrow floats are computed in f32 and rounded once."""

    def rule(translator: Translator, op: Instruction, *xs: Tensor) -> Tensor:
        result = function(*(x.widened() for x in xs))
        return result.to(xs[0].dtype) if result.dtype.is_float and xs[0].dtype.is_float else result

    return _Op(arity, takes, rule)


def _core(arity: int, takes: Kind, opcode: Opcode) -> _Op:
    return _formula(arity, takes, lambda *xs: compute(opcode, *xs))


def _same_as(arity: int, takes: Kind, name: str) -> _Op:
    return _Op(arity, takes, lambda translator, op, *xs: translator.rules[name](translator, op, *xs))


def _cast(translator: Translator, op: Instruction, x: Tensor) -> Tensor:
    return tf.cast(x, op.dtype, _flag(op, "Truncate", default=False))


def _complex(translator: Translator, op: Instruction, real: Tensor, imag: Tensor) -> Tensor:
    if real.dtype.is_narrow:
        raise UnsupportedError(f"it takes f32 or f64 operands, not {real.dtype}")
    return complex_from(real, imag)


_TABLE = {
    "Identity": _Op(1, ANY, lambda translator, op, x: x),
    "Cast": _Op(1, ANY, _cast),
    "OnesLike": _formula(1, ANY, lambda x: x.like(1)),
    "ZerosLike": _formula(1, ANY, lambda x: x.like(0)),
    "SelectV2": _Op(3, ANY, lambda translator, op, condition, x, y: where(condition, x, y), conditions=1),
    # Signs and rounding
    "Abs": _formula(1, REAL, arithmetic.absolute),
    "Neg": _core(1, NUMBER, "neg"),
    "Sign": _formula(1, NUMBER, tf.sign),
    "Ceil": _core(1, FLOAT, "ceil"),
    "Floor": _core(1, FLOAT, "floor"),
    "Rint": _core(1, FLOAT, "round_even"),
    "Round": _formula(1, REAL, arithmetic.round_to_even),
    "IsFinite": _formula(1, FLOAT, lambda x: abs(x) < math.inf),
    "IsInf": _formula(1, FLOAT, arithmetic.is_infinite),
    "IsNan": _formula(1, FLOAT, lambda x: x.unequal(x)),
    "NextAfter": _same_as(2, FLOAT, "chlo.next_after"),
    # Arithmetic
    "Add": _core(2, NUMBER, "add"),
    "AddV2": _core(2, NUMBER, "add"),
    "BiasAdd": _core(2, NUMBER, "add"),
    "Sub": _core(2, NUMBER, "sub"),
    "Mul": _core(2, NUMBER, "mul"),
    "Div": _core(2, NUMBER, "div"),
    "RealDiv": _core(2, NUMBER, "div"),
    "TruncateDiv": _formula(2, REAL, arithmetic.truncated_quotient),
    "FloorDiv": _formula(2, REAL, tf.floored_quotient),
    "FloorMod": _formula(2, REAL, arithmetic.floored_remainder),
    "DivNoNan": _formula(2, NUMBER, lambda x, y: where(y.equal(0), 0, x / y)),
    "MulNoNan": _formula(2, NUMBER, lambda x, y: where(y.equal(0), 0, x * y)),
    "Xdivy": _formula(2, INEXACT, lambda x, y: where(x.equal(0), 0, x / y)),
    "Reciprocal": _formula(1, NUMBER, lambda x: 1 / x),
    "Square": _same_as(1, NUMBER, "chlo.square"),
    "SquaredDifference": _formula(2, NUMBER, tf.squared_difference),
    "Maximum": _core(2, REAL, "max"),
    "Minimum": _core(2, REAL, "min"),
    # Powers and logarithms
    "Pow": _core(2, NUMBER, "pow"),
    "Sqrt": _core(1, INEXACT, "sqrt"),
    "Rsqrt": _core(1, INEXACT, "rsqrt"),
    "Exp": _core(1, INEXACT, "exp"),
    "Expm1": _core(1, INEXACT, "expm1"),
    "Log": _core(1, INEXACT, "log"),
    "Log1p": _core(1, INEXACT, "log1p"),
    "Xlogy": _formula(2, INEXACT, lambda x, y: where(x.equal(0), 0, x * compute("log", y))),
    "Xlog1py": _formula(2, INEXACT, lambda x, y: where(x.equal(0), 0, x * compute("log1p", y))),
    # Trigonometric and hyperbolic functions
    "Sin": _core(1, INEXACT, "sin"),
    "Cos": _core(1, INEXACT, "cos"),
    "Tan": _core(1, INEXACT, "tan"),
    "Asin": _same_as(1, INEXACT, "chlo.asin"),
    "Acos": _same_as(1, INEXACT, "chlo.acos"),
    "Atan": _same_as(1, INEXACT, "chlo.atan"),
    "Atan2": _core(2, FLOAT, "atan2"),
    "Sinh": _same_as(1, INEXACT, "chlo.sinh"),
    "Cosh": _same_as(1, INEXACT, "chlo.cosh"),
    "Tanh": _core(1, INEXACT, "tanh"),
    "Asinh": _same_as(1, INEXACT, "chlo.asinh"),
    "Acosh": _same_as(1, INEXACT, "chlo.acosh"),
    "Atanh": _same_as(1, INEXACT, "chlo.atanh"),
    # Special functions
    "Erf": _core(1, FLOAT, "erf"),
    "Erfc": _core(1, FLOAT, "erfc"),
    "Lgamma": _formula(1, FLOAT, gamma.lgamma),
    "Digamma": _formula(1, FLOAT, lambda x: where(x.equal(0), -math.inf, gamma.digamma(x))),
    "Polygamma": _formula(2, FLOAT, gamma.polygamma),
    "Zeta": _formula(2, FLOAT, gamma.zeta),
    # Comparisons, logic and bits
    "Equal": _formula(2, ANY, Tensor.equal),
    "NotEqual": _formula(2, ANY, Tensor.unequal),
    "Less": _core(2, REAL, "lt"),
    "LessEqual": _core(2, REAL, "le"),
    "Greater": _core(2, REAL, "gt"),
    "GreaterEqual": _core(2, REAL, "ge"),
    "LogicalAnd": _core(2, BOOL, "and"),
    "LogicalOr": _core(2, BOOL, "or"),
    "LogicalNot": _core(1, BOOL, "not"),
    "BitwiseAnd": _core(2, INTEGER, "and"),
    "BitwiseOr": _core(2, INTEGER, "or"),
    "BitwiseXor": _core(2, INTEGER, "xor"),
    "Invert": _core(1, INTEGER, "not"),
    "LeftShift": _formula(2, INTEGER, lambda x, y: x << tf.shift_amount(y)),
    "RightShift": _formula(2, INTEGER, lambda x, y: x >> tf.shift_amount(y)),
    # Activations
    "Relu": _formula(1, REAL, lambda x: x.apply("max", 0)),
    "ReluGrad": _formula(2, REAL, lambda gradient, feature: where(feature > 0, gradient, 0)),
    "Elu": _formula(1, FLOAT, tf.elu),
    "Selu": _formula(1, FLOAT, tf.selu),
    "Sigmoid": _core(1, INEXACT, "logistic"),
    "Softplus": _formula(1, FLOAT, arithmetic.softplus),
    "Softsign": _formula(1, FLOAT, lambda x: x / (abs(x) + 1)),
    # Complex numbers
    "Complex": _Op(2, FLOAT, _complex),
    "ComplexAbs": _formula(1, COMPLEX, abs),
    "Real": _formula(1, NUMBER, lambda z: z.real),
    "Imag": _formula(1, NUMBER, lambda z: z.imag),
    "Angle": _formula(1, INEXACT, lambda z: z.imag.apply("atan2", z.real)),
    "Conj": _formula(1, NUMBER, Tensor.conjugate),
}


def _translate(translator: Translator, op: Instruction, *operands: Item) -> Tensor:
    entry = _TABLE[op.name.removeprefix("tf.")]
    xs = _checked(entry, op, operands)
    if op.name == "tf.BiasAdd":
        xs[1] = _along_channels(op, *xs)
    shapes = [x.shape for x in xs]
    if _can_broadcast(shapes):
        result = entry.rule(translator, op, *(x.broadcast(common_shape(shapes)) for x in xs))
    elif op.name in ("tf.Equal", "tf.NotEqual") and not _flag(op, "incompatible_shape_error", default=True):
        result = full(translator.builder, (), op.name == "tf.NotEqual", DType.BOOL)
    else:
        raise _incompatible(shapes)
    assert isinstance(result, Tensor)
    if result.dtype is not op.dtype:
        raise UnsupportedError(f"its result is of {result.dtype}, but is declared as of {op.dtype}")
    return result


def _checked(entry: _Op, op: Instruction, operands: Sequence[Item]) -> list[Tensor]:
    xs = [x for x in operands if isinstance(x, Tensor)]
    if not (entry.arity == len(xs) == len(operands) and _makes_one_tensor(op)):
        raise UnsupportedError(f"it takes {entry.arity} tensor{'s' * (entry.arity > 1)} and gives one")
    if any(x.dtype is not DType.BOOL for x in xs[: entry.conditions]):
        raise UnsupportedError(f"its condition must be of i1, not {xs[0].dtype}")
    dtype, *others = dict.fromkeys(x.dtype for x in xs[entry.conditions :])
    if others:
        raise UnsupportedError(f"its operands must have one element type, not {dtype} and {others[0]}")
    if _kind(dtype) not in entry.takes:
        kinds = " or ".join(str(kind.name).lower() for kind in entry.takes)
        raise UnsupportedError(f"it takes {kinds} operands, not {dtype}")
    return xs


def _makes_one_tensor(op: Instruction) -> bool:
    return len(op.types) == 1 and hasattr(op.types[0], "dtype")


def _kind(dtype: DType) -> Kind:
    return COMPLEX if dtype.is_complex else FLOAT if dtype.is_float else INTEGER if dtype.is_integer else BOOL


def _flag(op: Instruction, name: str, default: bool) -> bool:
    attribute = op.attribute(name)
    if attribute is not None and str(attribute) not in ("true", "false"):
        raise UnsupportedError(f"its attribute {name} must be true or false, not {attribute}")
    return default if attribute is None else str(attribute) == "true"


def _along_channels(op: Instruction, x: Tensor, bias: Tensor) -> Tensor:
    layout = str(op.attribute("data_format") or '"NHWC"')
    if layout not in ('"NHWC"', '"NCHW"'):
        raise UnsupportedError(f'its data_format must be "NHWC" or "NCHW", not {layout}')
    if bias.shape in (x.shape, ()):  # Already broadcast.
        return bias
    if x.rank < 2 or bias.rank != 1:
        raise UnsupportedError(f"it adds rank 1 to rank 2 or more, not rank {bias.rank} to rank {x.rank}")
    axis = 1 if layout == '"NCHW"' else x.rank - 1
    channels, count = x.shape[axis], bias.shape[0]
    if isinstance(channels, int) and isinstance(count, int) and channels != count:
        raise UnsupportedError(f"it has {count} biases for {channels} channels")
    return bias.broadcast(x.shape, [axis])


def _can_broadcast(shapes: Sequence[Shape]) -> bool:
    """As far as is known when compiling."""
    return all(
        len({s[-axis] for s in shapes if len(s) >= axis and isinstance(s[-axis], int)} - {1}) < 2
        for axis in range(1, max(map(len, shapes)) + 1)
    )


def _incompatible(shapes: Sequence[Shape]) -> UnsupportedError:
    listed = (", ".join(str(size) if isinstance(size, int) else "?" for size in shape) for shape in shapes)
    return UnsupportedError(f"incompatible shapes: [{'] and ['.join(listed)}]")


RULES = Rules({f"tf.{name}": _translate for name in _TABLE})
ELEMENTWISE = frozenset(RULES)
BROADCAST = "tensorkiln.broadcast"  # The name given to an op whose operands have lost what made them fit.


@RULES.add(BROADCAST)
def broadcast(translator: Translator, op: Instruction, *xs: Tensor) -> Item | list[Item]:
    shapes, own = [x.shape for x in xs], replace(op, name=op.mlir.name)
    if not _can_broadcast(shapes):
        raise _incompatible(shapes)
    return translator.rules[own.name](translator, own, *(x.broadcast(common_shape(shapes)) for x in xs))


@RULES.add("tf.Const")
def constant(translator: Translator, op: Instruction, *operands: Item) -> Tensor:
    if operands or not _makes_one_tensor(op) or "value" not in op.mlir.attributes:
        raise UnsupportedError("it takes the attribute `value`, and gives one tensor")
    type = _type_of_value(translator, op)
    if not isinstance(type, TensorType) or type.dtype is not op.dtype:
        raise UnsupportedError(f"its value must be a dense tensor of {op.dtype}")
    data = from_array(
        translator.builder, read_constant(replace(op, types=[type]), translator.program.weights)
    )
    return data.broadcast([size or 0 for size in type.shape])


def _type_of_value(translator: Translator, op: Instruction) -> object:
    """From the printed op, since the bindings cannot hand over a complex attribute."""
    text = op.mlir.get_asm(large_elements_limit=0, use_local_scope=True, assume_verified=True)
    found = _TYPE_OF_VALUE.search(text)
    return found and translator.program.declared_type(ir.Type.parse(found[1], op.mlir.context))
