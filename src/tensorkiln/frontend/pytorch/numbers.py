"""Python's arithmetic on the numbers in a graph. What depends only on sizes stays in the index algebra."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, TypeAlias

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.ops import arithmetic
from tensorkiln.frontend.ops.tensor import Tensor, complex_from, full, where
from tensorkiln.frontend.refusals import UnsupportedError
from tensorkiln.frontend.shapes.checked_builder import CheckedBuilder
from tensorkiln.ir.index import Index, Sum, maximum, minimum, product
from tensorkiln.ir.opcodes import is_opcode

_LARGEST_DENOMINATOR = 1 << 24
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


@dataclass(frozen=True)
class Fact:
    """A condition on sizes: `holds >= 0`."""

    holds: Index
    equal: tuple[Index, Index] | None = None  # If it says just that.
    parts: tuple[Fact, ...] = ()  # If it says that all of these hold.


@dataclass(frozen=True)
class Ratio:
    """A float that was computed from sizes, and the fraction that it stands for."""

    value: Tensor
    above: Index
    below: Index  # Positive.
    error: float = 0  # Relative, of constants such as 0.7, which no float holds.


# A Tensor here has rank 0: it was read with `.item()`, or is more than a ratio of sizes.
Number: TypeAlias = bool | int | float | complex | Sum | Fact | Ratio | Tensor


def as_tensor(builder: CheckedBuilder, x: Number, dtype: DType | None = None) -> Tensor:
    """By default, of the type in which Python holds it."""
    if isinstance(x, complex):
        whole = complex_from(*(full(builder, (), part, DType.F64) for part in (x.real, x.imag)))
        return converted(whole, dtype or DType.C128)
    if isinstance(x, int | float):
        own = DType.F64 if isinstance(x, float) else DType.BOOL if isinstance(x, bool) else DType.I64
        if dtype is not None and not (own.is_float and dtype.is_integer):
            return full(builder, (), x, dtype)
        x = full(builder, (), x, own)
    elif isinstance(x, Sum):
        x = Tensor(builder, builder.size(x, DType.I64))
    elif isinstance(x, Fact):
        x = as_tensor(builder, x.holds) >= 0
    elif isinstance(x, Ratio):
        x = x.value
    return x if dtype is None else converted(x, dtype)


def converted(x: Tensor, dtype: DType) -> Tensor:
    """As PyTorch converts on x86, where a float beyond an integer type gives its least value."""
    if x.dtype is dtype:
        return x
    if dtype is DType.BOOL:
        return x.unequal(0)
    if x.value.dtype.is_float and (dtype.is_signed or dtype is DType.U8):
        word, x = DType.I64 if dtype in (DType.I64, DType.U8) else DType.I32, x.real.widened()
        return where(x < -float(word.limits[0]), x.to(word), word.limits[0]).to(dtype)
    if dtype is DType.F8E4M3FN:  # Alone among the floats, it saturates.
        return arithmetic.clamp(x.to(DType.F32), -448, 448).to(dtype)
    return x.to(dtype.wide).to(dtype) if dtype.is_float else x.to(dtype)


def calculate(builder: CheckedBuilder, name: str, *xs: Any) -> Number:
    """`name` is that of a function in `operator` or `math`, a builtin, or one of PyTorch's twins of them."""
    name = name.strip("_").removeprefix("sym_")
    if name == "sum":
        return functools.reduce(functools.partial(calculate, builder, "add"), *xs)  # type: ignore[no-any-return]
    if name in ("max", "min", "and", "or") and len(xs) > 2:
        return functools.reduce(functools.partial(calculate, builder, name), xs)  # type: ignore[no-any-return]
    if name not in _PLAIN:
        raise UnsupportedError(f"{name} of a number is not supported")
    if all(isinstance(x, int | float | complex) for x in xs):
        return _PLAIN[name](*xs)  # type: ignore[no-any-return]
    found: Number | None = None
    if all(isinstance(x, bool | Fact) for x in xs):
        found = _of_facts(name, *(x if isinstance(x, Fact) else Fact(x - 1) for x in xs))
    if found is None and all(isinstance(x, int | Sum | Fact) for x in xs):
        found = _of_sizes(builder, name, *map(_as_size, xs))
    if found is None and not any(isinstance(x, Tensor | Fact | complex) for x in xs):
        found = _of_ratios(builder, name, xs)
    if isinstance(found, Fact) and isinstance(found.holds, int):
        return found.holds >= 0
    return _of_tensors(builder, name, xs) if found is None else found


_PLAIN: dict[str, Callable[..., Any]] = {
    **{x: getattr(operator, x) for x in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "xor")},
    **{x: getattr(operator, x) for x in (*_COMPARISONS, "neg", "pos", "lshift", "rshift")},
    **{x: getattr(operator, f"{x}_") for x in ("and", "or", "not")},
    **{x: getattr(math, x) for x in ("trunc", "floor", "ceil", "sqrt", "log2", "sin", "cos", "tan")},
    **{x: getattr(math, x) for x in ("asin", "acos", "atan", "sinh", "cosh", "tanh")},
    **{x.__name__: x for x in (max, min, abs, round, float, int)},
    "ite": lambda condition, chosen, otherwise: chosen if condition else otherwise,
}


def _as_size(x: Index | Fact) -> Index:
    return maximum(minimum(x.holds + 1, 1), 0) if isinstance(x, Fact) else x + 0


def _of_facts(name: str, *xs: Fact) -> Fact | None:
    if name == "and":
        return Fact(minimum(xs[0].holds, xs[1].holds), parts=xs)
    if name == "or":
        return Fact(maximum(xs[0].holds, xs[1].holds))
    return Fact(-xs[0].holds - 1) if name == "not" else None


def _of_sizes(
    builder: CheckedBuilder, name: str, x: Index, y: Index = 0, z: Index = 0
) -> Index | Fact | None:
    sizes = builder.sizes
    match name:
        case "add" | "sub" | "mul":
            return _PLAIN[name](x, y)  # type: ignore[no-any-return]
        case "floordiv" | "mod":
            sign = -1 if sizes.is_at_most(y, 0) else 1
            sizes.require_at_most(1, y * sign)
            return (x * sign) // (y * sign) if name == "floordiv" else (x * sign) % (y * sign) * sign
        case "pow" if isinstance(y, int) and y >= 0:
            return product([x] * y)
        case "lshift" | "rshift" if isinstance(y, int):
            return x * (1 << y) if name == "lshift" else x // (1 << y)
        case "max" | "min" | "abs":
            return sizes.simplify(minimum(x, y) if name == "min" else maximum(x, y if name == "max" else -x))
        case "pos" | "int" | "trunc" | "floor" | "ceil" | "round" | "neg":
            return -x if name == "neg" else x
        case "ite":
            return z + x * (y - z)
        case "ge" | "gt" | "le" | "lt":
            return Fact(sizes.simplify(x - y if name[0] == "g" else y - x) - (name[1] == "t"))
        case "eq":
            return Fact(sizes.simplify(minimum(x - y, y - x)), equal=(x, y))
        case "ne":
            return Fact(sizes.simplify(maximum(x - y, y - x)) - 1)
    return None


def _as_ratio(builder: CheckedBuilder, x: Index | float | Ratio) -> Ratio | None:
    if not isinstance(x, float):
        return x if isinstance(x, Ratio) else Ratio(as_tensor(builder, x, DType.F64), x, 1)
    if x != 0 and not 1 / _LARGEST_DENOMINATOR < abs(x) < _LARGEST_DENOMINATOR:
        return None
    near = Fraction(x).limit_denominator(_LARGEST_DENOMINATOR)
    error = float(Fraction(x) / near - 1) if x else 0
    return Ratio(as_tensor(builder, x), near.numerator, near.denominator, error)


def _of_ratios(builder: CheckedBuilder, name: str, given: tuple[Any, ...]) -> Number | None:
    x, y = _as_ratio(builder, given[0]), _as_ratio(builder, given[-1])
    if x is None or y is None:
        return None
    value = functools.partial(_of_tensors, builder, name, tuple(each.value for each in (x, y)[: len(given)]))
    left, right, below = x.above * y.below, y.above * x.below, x.below * y.below
    match name:
        case "float" | "pos":
            return x
        case "neg":
            return Ratio(value(), -x.above, x.below, x.error)
        case "add" | "sub" | "max" | "min":
            return Ratio(value(), _of_sizes(builder, name, left, right), below)  # type: ignore[arg-type]
        case "mul":
            return Ratio(value(), x.above * y.above, below, x.error + y.error)
        case "truediv" if builder.sizes.is_at_most(1, right):
            return Ratio(value(), left, right, x.error - y.error)
        case "floor" | "ceil" | "trunc" | "int":
            if name in ("trunc", "int"):
                builder.sizes.require_at_most(0, x.above)
            whole = -(-x.above // x.below) if name == "ceil" else x.above // x.below
            _require_rounding_to_whole(builder, x, x.error if name == "ceil" else -x.error)
            return whole
        case "round" if len(given) == 1:
            is_odd_tie = 1 - minimum((2 * x.above + 3 * x.below) % (4 * x.below), 1)
            return (2 * x.above + x.below) // (2 * x.below) - is_odd_tie
    return _of_sizes(builder, name, left, right) if name in _COMPARISONS else None


def _require_rounding_to_whole(builder: CheckedBuilder, x: Ratio, shortfall: float) -> None:
    """`int(0.7 * 90)` is 62. No index says so, and so the few sizes at which that happens are refused."""
    if shortfall <= 2.0**-54:
        return
    whole, rest = x.above // x.below, x.above % x.below
    for power in (1 << n for n in range(24)):
        is_apart = maximum(int(power * 2.0**-53 / shortfall) - whole, whole - 2 * power - 1)
        message = f"{builder.sizes.place}: the scale puts a size a rounding error away from {{0}}"
        builder.sizes.require(maximum(rest - 1, is_apart), message, [whole])


def _of_tensors(builder: CheckedBuilder, name: str, given: tuple[Any, ...]) -> Tensor:
    xs = [as_tensor(builder, x) for x in given]
    typed = xs[1:] if name == "ite" else xs
    is_logical = name in ("and", "or", "xor", "not", "ite") and all(x.dtype is DType.BOOL for x in typed)
    is_float = name in ("truediv", "float") or (hasattr(math, name) and name not in _WHOLE and name != "pow")
    dtype = DType.F64 if is_float or any(x.dtype.is_float for x in typed) else DType.I64
    x, *others = (each if is_logical else each.to(dtype) for each in typed)
    if name == "round" and others:
        scale = x.like(10).apply("pow", others[0])
        return arithmetic.round_to_even(x * scale) / scale
    if name in _WHOLE:
        return (x if dtype.is_integer else _WHOLE[name](x)).to(DType.I64)
    if name == "ite":
        return where(xs[0], x, *others)
    if name in _ON_TENSORS:
        return _ON_TENSORS[name](x, *others)
    assert is_opcode(name)
    return x.apply(name, *others)


_WHOLE: dict[str, Callable[[Tensor], Tensor]] = {
    "trunc": arithmetic.truncate,
    "int": arithmetic.truncate,
    "floor": lambda x: x.apply("floor"),
    "ceil": lambda x: x.apply("ceil"),
    "round": arithmetic.round_to_even,
}
_ON_TENSORS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(operator, name) for name in ("truediv", "lshift", "rshift")},
    "floordiv": arithmetic.floor_divide,
    "mod": arithmetic.floored_remainder,
    "float": lambda x: x,
    "pos": lambda x: x,
    "log2": lambda x: x.apply("log") / math.log(2),
}
