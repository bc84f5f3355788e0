"""Functions of each element."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.onnx.table import Op, plus, require, rule
from tensorkiln.frontend.ops import arithmetic
from tensorkiln.frontend.ops.arithmetic import clamp, gelu, softplus
from tensorkiln.frontend.ops.tensor import Tensor, full, where
from tensorkiln.ir.opcodes import Opcode

_OPCODES: dict[str, Opcode] = {
    **{"Neg": "neg", "Sign": "sign", "Sqrt": "sqrt", "Erf": "erf", "Sigmoid": "logistic"},
    **{"Exp": "exp", "Expm1": "expm1", "Log1p": "log1p"},
    **{"Floor": "floor", "Ceil": "ceil", "Round": "round_even"},
    **{"Sin": "sin", "Cos": "cos", "Tan": "tan", "Asin": "asin", "Acos": "acos", "Atan": "atan"},
    **{"Sinh": "sinh", "Cosh": "cosh", "Tanh": "tanh", "Asinh": "asinh", "Acosh": "acosh", "Atanh": "atanh"},
    **{"Add": "add", "Sub": "sub", "Mul": "mul", "Div": "div"},
    **{"Equal": "eq", "Less": "lt", "LessOrEqual": "le", "Greater": "gt", "GreaterOrEqual": "ge"},
    **{"Not": "not", "And": "and", "Or": "or", "Xor": "xor"},
    **{"BitwiseNot": "not", "BitwiseAnd": "and", "BitwiseOr": "or", "BitwiseXor": "xor"},
}
_VARIADIC: dict[str, Opcode] = {"Sum": "add", "Mean": "add", "Max": "max", "Min": "min"}

# Each with the defaults of its attributes, in the order in which recurrent ops list them.
ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], dict[str, float]]] = {
    "Relu": (lambda x: x.apply("max", 0), {}),
    "LeakyRelu": (lambda x, alpha: where(x < 0, x * alpha, x), {"alpha": 0.01}),
    "ThresholdedRelu": (lambda x, alpha: where(x > alpha, x, 0), {"alpha": 1}),
    "Elu": (lambda x, alpha: where(x < 0, alpha * x.apply("expm1"), x), {"alpha": 1}),
    "Celu": (lambda x, alpha: where(x < 0, alpha * (x / alpha).apply("expm1"), x), {"alpha": 1}),
    "Selu": (
        lambda x, alpha, gamma: gamma * where(x > 0, x, alpha * x.apply("expm1")),
        {"alpha": 1.67326319, "gamma": 1.05070102},
    ),
    "HardSigmoid": (lambda x, alpha, beta: clamp(x * alpha + beta, 0, 1), {"alpha": 0.2, "beta": 0.5}),
    "Softplus": (softplus, {}),
    "Softsign": (lambda x: x / (1 + abs(x)), {}),
    "Affine": (lambda x, alpha, beta: x * alpha + beta, {"alpha": 1, "beta": 0}),
    "ScaledTanh": (lambda x, alpha, beta: alpha * (x * beta).apply("tanh"), {"alpha": 1, "beta": 1}),
    "Sigmoid": (lambda x: x.apply("logistic"), {}),
    "Tanh": (lambda x: x.apply("tanh"), {}),
}


@rule(*ACTIVATIONS, is_wide=True)
def _activation(op: Op, x: Tensor) -> Tensor:
    function, defaults = ACTIVATIONS[op.kind]
    return function(x, *(op.get(*pair) for pair in defaults.items()))


@rule(*_OPCODES)
def _opcode(op: Op, x: Tensor, *others: Tensor) -> Tensor:
    if op.kind == "Erf" and not x.dtype.is_float:
        return x.to(DType.F32).apply("erf").to(x.dtype)
    return x.apply(_OPCODES[op.kind], *others)


@rule(*_VARIADIC, is_wide=True)
def _variadic(op: Op, *xs: Tensor) -> Tensor:
    result = functools.reduce(lambda a, b: a.apply(_VARIADIC[op.kind], b), xs)
    return result / len(xs) if op.kind == "Mean" else result


_PLAIN: dict[str, Callable[..., Tensor]] = {
    "Identity": lambda x: x,
    "Abs": arithmetic.absolute,
    "Reciprocal": lambda x: 1 / x,
    "IsNaN": lambda x: arithmetic.is_nan(x.widened()),
    "Where": where,
    "PRelu": lambda x, slope: where(x < 0, x * slope, x),
}


@rule(*_PLAIN)
def _plain(op: Op, *xs: Tensor) -> Tensor:
    return _PLAIN[op.kind](*xs)


@rule("Pow", is_wide=True)
def _power(op: Op, x: Tensor, y: Tensor) -> Tensor:
    if x.dtype.is_float or not y.dtype.is_float:
        return x.apply("pow", y.to(x.dtype))
    return x.to(DType.F64).apply("pow", y.to(DType.F64)).to(x.dtype)


@rule("Mod", is_wide=True)
def _modulo(op: Op, x: Tensor, y: Tensor) -> Tensor:
    if op["fmod"]:
        return x.apply("rem", y)
    result = arithmetic.floored_remainder(x, y)
    return result.apply("copysign", y) if x.dtype.is_float else result


@rule("BitShift")
def _shift(op: Op, x: Tensor, y: Tensor) -> Tensor:
    return x << y if op.choice("direction", "LEFT", "RIGHT") == "LEFT" else x >> y


@rule("Clip")
def _clip(op: Op, x: Tensor, *bounds: Tensor | None) -> Tensor:
    low, high = (None if end is None else end.reshape(()) for end in (*bounds, None, None)[:2])
    return clamp(x, op.get("min", low), op.get("max", high))


@rule("IsInf", is_wide=True)
def _is_infinite(op: Op, x: Tensor) -> Tensor:
    above, below = x.equal(math.inf), x.equal(-math.inf)
    return (above & bool(op["detect_positive"])) | (below & bool(op["detect_negative"]))


@rule("Dropout", needs=[1, 2])
def _dropout(op: Op, x: Tensor, ratio: Tensor | None = None, training: Tensor | None = None) -> list[Tensor]:
    is_idle = training is None or op.number(training) == 0 or (ratio is not None and op.number(ratio) == 0)
    require(is_idle, "it may draw random numbers; export the model for inference")
    return [x, full(op.builder, x.shape, 1, DType.BOOL if op.version >= 10 else x.dtype)]


@rule("Gelu", "com.microsoft.Gelu", "com.microsoft.BiasGelu", "com.microsoft.FastGelu", is_wide=True)
def _gelu(op: Op, x: Tensor, bias: Tensor | None = None) -> Tensor:
    x = plus(x, bias)
    if op.kind == "FastGelu" or op.choice("approximate", "none", "tanh") == "tanh":
        # `1 + tanh` would cancel in the negative tail.
        return x * (math.sqrt(8 / math.pi) * (x + 0.044715 * (x * x * x))).apply("logistic")
    return gelu(x, False)


@rule("com.microsoft.QuickGelu", is_wide=True)
def _quick_gelu(op: Op, x: Tensor) -> Tensor:
    return x * (x * float(op.get("alpha", 1.702))).apply("logistic")


def activation(name: str, *parameters: list[float]) -> Callable[[Tensor], Tensor]:
    """By any spelling. It takes each parameter that it has from the front of one of the lists."""
    found = [value for key, value in ACTIVATIONS.items() if key.lower() == name.lower()]
    require(found, f"the activation {name!r} is not supported")
    function, defaults = found[0]
    pairs = zip(parameters, defaults.values(), strict=False)
    numbers = [given.pop(0) if given else default for given, default in pairs]
    return lambda x: function(x, *numbers)
