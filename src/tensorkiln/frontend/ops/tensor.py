"""Real and complex tensors with NumPy's operators, for writing expansions as ordinary formulas."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.shapes.checked_builder import CheckedBuilder
from tensorkiln.frontend.shapes.sizes import Sizes
from tensorkiln.ir.graph import Value
from tensorkiln.ir.graph_builder import GraphBuilder
from tensorkiln.ir.index import Index, Shape
from tensorkiln.ir.opcodes import Opcode

Operand: TypeAlias = "Tensor | int | float"
Item: TypeAlias = "Tensor | tuple[Item, ...]"  # What an MLIR value stands for.

_COMPLEX_TYPES = {DType.F32: DType.C64, DType.F64: DType.C128}
_PART_TYPES = {DType.C64: DType.F32, DType.C128: DType.F64}


class Tensor:
    """One graph value, or a real and an imaginary one. `==` stays identity: use `equal`."""

    __slots__ = ("builder", "parts")

    def __init__(self, builder: GraphBuilder, *parts: Value) -> None:
        self.builder = builder
        self.parts = parts

    @property
    def value(self) -> Value:
        return self.parts[0]

    @property
    def shape(self) -> Shape:
        return self.parts[0].shape

    @property
    def rank(self) -> int:
        return len(self.parts[0].shape)

    @property
    def is_complex(self) -> bool:
        return len(self.parts) == 2

    @property
    def dtype(self) -> DType:
        return _COMPLEX_TYPES[self.value.dtype] if self.is_complex else self.value.dtype

    @property
    def real(self) -> Tensor:
        return Tensor(self.builder, self.parts[0])

    @property
    def imag(self) -> Tensor:
        return Tensor(self.builder, self.parts[1]) if self.is_complex else self.like(0)

    def map(self, function: Callable[[Value], Value]) -> Tensor:
        return Tensor(self.builder, *map(function, self.parts))

    def like(self, number: int | float) -> Tensor:
        return full(self.builder, self.shape, number, self.dtype)

    def to(self, dtype: DType) -> Tensor:
        if dtype.is_complex:
            real = self.real.to(part_type(dtype))
            # The zero is made in the new type, since f8E8M0 has none.
            return complex_from(real, self.imag.to(real.dtype) if self.is_complex else real.like(0))
        return Tensor(self.builder, self.builder.convert(self.value, dtype))

    def bitcast(self, dtype: DType) -> Tensor:
        return Tensor(self.builder, self.builder.bitcast(self.value, dtype))

    def widened(self) -> Tensor:
        """In f32, if it is a narrower float."""
        return self.to(DType.F32) if self.dtype.is_float and self.dtype.is_narrow else self

    # Movement

    def reshape(self, shape: Sequence[Index]) -> Tensor:
        return self.map(lambda part: self.builder.reshape(part, shape))

    def transpose(self, order: Sequence[int]) -> Tensor:
        return self.map(lambda part: self.builder.transpose(part, order))

    def broadcast(self, shape: Sequence[Index], axes: Sequence[int] | None = None) -> Tensor:
        """Without `axes`, the last axes line up."""
        targets = range(len(shape) - self.rank, len(shape)) if axes is None else axes
        if axes is None and self.shape == tuple(shape):
            return self
        return self.map(lambda part: self.builder.broadcast(part, shape, targets))

    def slice(self, axis: int, start: Index, limit: Index, step: int = 1) -> Tensor:
        starts: list[Index] = [0] * self.rank
        ends, steps = list(self.shape), [1] * self.rank
        starts[axis], ends[axis], steps[axis] = start, limit, step
        return self.map(lambda part: self.builder.slice(part, starts, ends, steps))

    def take(self, axis: int, position: Index) -> Tensor:
        """One position along an axis, without that axis."""
        axis %= self.rank
        return self.slice(axis, position, position + 1).reshape(self.shape[:axis] + self.shape[axis + 1 :])

    def reverse(self, *axes: int) -> Tensor:
        return self.map(lambda part: self.builder.reverse(part, [axis % self.rank for axis in axes]))

    def pad(self, axis: int, low: Index, high: Index) -> Tensor:
        """With zeros."""
        lows: list[Index] = [0] * self.rank
        highs = lows.copy()
        lows[axis], highs[axis] = low, high
        zero = self.builder.full((), 0, self.value.dtype)
        return self.map(lambda part: self.builder.pad(part, zero, lows, highs))

    def iota(self, axis: int, dtype: DType = DType.I32) -> Tensor:
        """Each element's position along an axis."""
        return Tensor(self.builder, self.builder.iota(self.shape, axis % self.rank, dtype))

    # Arithmetic

    def apply(self, opcode: Opcode, *others: Operand) -> Tensor:
        return apply(opcode, self, *others)

    def conjugate(self) -> Tensor:
        return complex_from(self.real, -self.imag) if self.is_complex else self

    def squared_magnitude(self) -> Tensor:
        return self.real * self.real + self.imag * self.imag if self.is_complex else self * self

    def equal(self, other: Operand) -> Tensor:
        if self.is_complex:
            return apply("eq", self.real, _real(other)) & apply("eq", self.imag, _imag(other))
        return apply("eq", self, other)

    def unequal(self, other: Operand) -> Tensor:
        return ~self.equal(other) if self.is_complex else apply("ne", self, other)

    def fold(self, opcode: Opcode, initial: int | float, axes: Sequence[int], keep: bool = False) -> Tensor:
        """Reduces each part on its own. With `keep`, the axes stay with size 1."""
        builder, folded = self.builder, [axis % self.rank for axis in axes]
        first = builder.full((), initial, self.value.dtype)

        def combine(a: Value, b: Value) -> list[Value]:
            return [builder.apply(opcode, a, b)]

        result = self.map(lambda part: builder.reduce([part], [first], folded, combine)[0])
        kept = [1 if axis in folded else size for axis, size in enumerate(self.shape)]
        return result.reshape(kept) if keep else result

    def sum(self, *axes: int, keep: bool = False) -> Tensor:
        return self.fold("add", 0, axes, keep)

    def __abs__(self) -> Tensor:
        return hypot(self.real, self.imag) if self.is_complex else self.apply("abs")

    def __neg__(self) -> Tensor:
        return self.map(lambda part: self.builder.apply("neg", part))

    def __add__(self, other: Operand) -> Tensor:
        if _is_complex(other):
            return complex_from(self.real + _real(other), self.imag + _imag(other))
        return complex_from(self.real + other, self.imag) if self.is_complex else apply("add", self, other)

    def __sub__(self, other: Operand) -> Tensor:
        if _is_complex(other):
            return complex_from(self.real - _real(other), self.imag - _imag(other))
        return complex_from(self.real - other, self.imag) if self.is_complex else apply("sub", self, other)

    def __rsub__(self, other: int | float) -> Tensor:
        return self.like(other) - self

    def __mul__(self, other: Operand) -> Tensor:
        if not _is_complex(other):
            return (
                complex_from(self.real * other, self.imag * other)
                if self.is_complex
                else apply("mul", self, other)
            )
        a, c, d = self.real, _real(other), _imag(other)
        if not self.is_complex:
            return complex_from(a * c, a * d)
        return complex_from(a * c - self.imag * d, a * d + self.imag * c)

    def __truediv__(self, other: Operand) -> Tensor:
        if isinstance(other, Tensor) and other.is_complex:
            return _divide_complex(self, other)
        return (
            complex_from(self.real / other, self.imag / other)
            if self.is_complex
            else apply("div", self, other)
        )

    def __rtruediv__(self, other: int | float) -> Tensor:
        return self.like(other) / self

    __radd__ = __add__
    __rmul__ = __mul__

    def __invert__(self) -> Tensor:
        return apply("not", self)

    def __and__(self, other: Operand) -> Tensor:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Tensor:
        return apply("or", self, other)

    def __xor__(self, other: Operand) -> Tensor:
        return apply("xor", self, other)

    def __lshift__(self, other: Operand) -> Tensor:
        return apply("shift_left", self, other)

    def __rshift__(self, other: Operand) -> Tensor:
        return apply("shift_right_arithmetic" if self.dtype.is_signed else "shift_right_logical", self, other)

    def __lt__(self, other: Operand) -> Tensor:
        return apply("lt", self, other)

    def __le__(self, other: Operand) -> Tensor:
        return apply("le", self, other)

    def __gt__(self, other: Operand) -> Tensor:
        return apply("gt", self, other)

    def __ge__(self, other: Operand) -> Tensor:
        return apply("ge", self, other)

    def __bool__(self) -> bool:
        raise TypeError("a tensor has no truth value while compiling; use where")


def _is_complex(x: Operand) -> bool:
    return isinstance(x, Tensor) and x.is_complex


def _real(x: Operand) -> Operand:
    return x.real


def _imag(x: Operand) -> Operand:
    return x.imag


def part_type(dtype: DType) -> DType:
    return _PART_TYPES.get(dtype, dtype)


def full(builder: GraphBuilder, shape: Sequence[Index], number: int | float, dtype: DType) -> Tensor:
    numbers = (number, 0) if dtype.is_complex else (number,)
    return Tensor(builder, *(builder.full(shape, number, part_type(dtype)) for number in numbers))


def size_as(model: Tensor, size: Index, dtype: DType | None = None) -> Tensor:
    """A size as a scalar, by default of the type of the model's parts."""
    dtype = dtype or model.value.dtype
    if isinstance(size, int):
        return full(model.builder, (), size, dtype)
    return Tensor(model.builder, model.builder.size(size, DType.I64)).to(dtype)


def sizes_of(x: Tensor) -> Sizes:
    """Where to say what an op needs of its sizes. Of fixed ones, that fails at once or not at all."""
    return x.builder.sizes if isinstance(x.builder, CheckedBuilder) else Sizes()


def common_shape(shapes: Sequence[Shape]) -> Shape:
    """As NumPy broadcasts. A size that is known only at run time never counts as 1."""
    if all(shape == shapes[0] for shape in shapes):
        return shapes[0]
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(next((size for size in column if size != 1), 1) for column in columns)


def complex_from(real: Tensor, imag: Tensor) -> Tensor:
    shape = common_shape([real.shape, imag.shape])
    return Tensor(real.builder, real.broadcast(shape).value, imag.broadcast(shape).value)


def apply(opcode: Opcode, *operands: Operand) -> Tensor:
    """One of the core opcodes on real operands, which broadcast."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    shape = common_shape([x.shape for x in tensors])
    values = [x.broadcast(shape).value if isinstance(x, Tensor) else x for x in operands]
    return Tensor(tensors[0].builder, tensors[0].builder.apply(opcode, *values))


def where(condition: Tensor, chosen: Operand, otherwise: Operand) -> Tensor:
    real = apply("select", condition, _real(chosen), _real(otherwise))
    if _is_complex(chosen) or _is_complex(otherwise):
        return complex_from(real, apply("select", condition, _imag(chosen), _imag(otherwise)))
    return real


def concatenate(tensors: Sequence[Tensor], axis: int) -> Tensor:
    builder, columns = tensors[0].builder, zip(*(x.parts for x in tensors), strict=True)
    return Tensor(builder, *(builder.concatenate(parts, axis % tensors[0].rank) for parts in columns))


def stack(tensors: Sequence[Tensor], axis: int) -> Tensor:
    axis %= tensors[0].rank + 1
    return concatenate([x.reshape((*x.shape[:axis], 1, *x.shape[axis:])) for x in tensors], axis)


def interleave(x: Tensor) -> Tensor:
    """A complex tensor as it lies in memory: a real one with a last axis of 2."""
    return stack([x.real, x.imag], -1) if x.is_complex else x


def deinterleave(x: Tensor) -> Tensor:
    return complex_from(x.take(-1, 0), x.take(-1, 1))


def dot(
    left: Tensor,
    right: Tensor,
    left_labels: Sequence[int],
    right_labels: Sequence[int],
    rank: int,
    terms: Sequence[Tensor] = (),
    *,
    allows_tf32: bool = False,
) -> Tensor:
    def product(a: Tensor, b: Tensor) -> Tensor:
        value = a.builder.dot(
            a.value, b.value, left_labels, right_labels, rank, flatten(terms), allows_tf32=allows_tf32
        )
        return Tensor(a.builder, value)

    real = product(left.real, right.real)
    if left.is_complex and right.is_complex:
        imag = product(left.real, right.imag) + product(left.imag, right.real)
        return complex_from(real - product(left.imag, right.imag), imag)
    if left.is_complex or right.is_complex:
        return complex_from(real, product(left.imag, right) if left.is_complex else product(left, right.imag))
    return real


def hypot(x: Tensor, y: Tensor) -> Tensor:
    """Without needless overflow or underflow."""
    x, y = abs(x), abs(y)
    large, small = x.apply("max", y), x.apply("min", y)
    ratio = small / large
    scaled = where(large.equal(0), 0, large * (1 + ratio * ratio).apply("sqrt"))
    return where(x.equal(math.inf) | y.equal(math.inf), math.inf, scaled)


def moderated(z: Tensor) -> tuple[Tensor, Tensor]:
    """`z` times a power of two, and that power. It is not subnormal, and its parts have a finite sum."""
    size = abs(z.real).apply("max", abs(z.imag))
    factor = where(size > 2.0**100, 0.5, where(size < 2.0**-100, 2.0**54, size.like(1)))
    return z * factor, factor


def _divide_complex(x: Tensor, y: Tensor) -> Tensor:
    """Smith's method, which never squares the divisor, with C's answers for a zero or infinite one."""
    (x, x_factor), (y, y_factor) = moderated(x), moderated(y)
    a, b, c, d = x.real, x.imag, y.real, y.imag
    is_steep = abs(c) < abs(d)
    large, small = where(is_steep, d, c), where(is_steep, c, d)
    ratio = where(abs(small).equal(math.inf), 1, small / large)
    scale = large + small * ratio
    real = where(is_steep, a * ratio + b, a + b * ratio) / scale
    imag = where(is_steep, b * ratio - a, b - a * ratio) / scale
    return where(y.equal(0), complex_from(a / c, b / c), complex_from(real, imag)) * (y_factor / x_factor)


def flatten(items: Iterable[Item]) -> list[Value]:
    return [value for item in items for value in (item.parts if isinstance(item, Tensor) else flatten(item))]


def regroup(models: Iterable[Item], values: Iterable[Value]) -> list[Any]:
    """Undoes `flatten`: items of the models' structure, made of the given values."""
    supply: Iterator[Value] = iter(values)
    return [
        Tensor(model.builder, *(next(supply) for _ in model.parts))
        if isinstance(model, Tensor)
        else tuple(regroup(model, supply))
        for model in models
    ]


def from_array(builder: GraphBuilder, array: np.ndarray[Any, Any]) -> Tensor:
    parts = (array.real, array.imag) if array.dtype.kind == "c" else (array,)
    return Tensor(builder, *map(builder.constant, parts))
