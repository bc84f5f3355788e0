"""The table of rules for ATen ops, and what the rules share."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import torch

from tensorkiln.base.dtypes import BY_NUMPY_NAME, DType
from tensorkiln.frontend.ops.movement import broadcast_together
from tensorkiln.frontend.ops.random_bits import wide_bits
from tensorkiln.frontend.ops.tensor import Tensor, full
from tensorkiln.frontend.pytorch.numbers import Number, as_tensor
from tensorkiln.frontend.pytorch.symbols import Symbols
from tensorkiln.frontend.refusals import UnsupportedError
from tensorkiln.frontend.shapes.checked_builder import CheckedBuilder
from tensorkiln.ir.index import Index, Shape

RANDOM = "it draws random numbers; call .eval() on the module, or pass the noise in as an argument"
_STREAM_BITS = 44  # A stream of random bits is as long as the largest tensor.

Axes: TypeAlias = int | Sequence[int] | None
# Takes a `Call`, then the op's arguments as its schema orders and names them. Its results are converted to
# their types afterwards, so they may be wider. With `NotImplemented`, PyTorch's decomposition is used.
Rule: TypeAlias = Callable[..., Any]
_SomeRule = TypeVar("_SomeRule", bound=Rule)


class Rules(dict[str, Rule]):
    """By `name.overload`, or by `name` for all of its overloads. Other namespaces than ATen's are spelled."""

    def add(self, *names: str) -> Callable[[_SomeRule], _SomeRule]:
        def register(rule: _SomeRule) -> _SomeRule:
            self.update(dict.fromkeys(names, rule))
            return rule

        return register


class Noise:
    def __init__(self, seed: Tensor) -> None:
        self._key, self._streams = seed.bitcast(DType.U64), itertools.count()

    def draw(self, shape: Shape) -> Tensor:
        return wide_bits(self._key, self._key.like(next(self._streams) << _STREAM_BITS), shape)


@dataclass(frozen=True)
class Call:
    """One use of an op. Examples are what PyTorch traced with: they have types and sizes, but no data."""

    builder: CheckedBuilder
    symbols: Symbols
    noise: Noise | None
    namespace: str
    name: str  # Without its overload.
    examples: Sequence[Any]  # Of the arguments.
    results: Sequence[Any]

    @property
    def dtype(self) -> DType:
        """Of the first result."""
        return element_type(self.results[0].dtype)

    @property
    def shape(self) -> Shape:
        return self.shape_of(0)

    def shape_of(self, result: int) -> Shape:
        return tuple(map(self.symbols.size, self.results[result].shape))

    def tensor(self, x: Number, dtype: DType | None = None) -> Tensor:
        return as_tensor(self.builder, x, dtype or self.dtype)

    def wide(self, x: Number) -> Tensor:
        """In the type in which the result is computed, before it is rounded once."""
        return self.tensor(x, self.dtype.wide)

    def promoted(self, *xs: Number) -> list[Tensor]:
        """Of one shape, rounded to the result's type, and then widened."""
        return broadcast_together(*(self.tensor(x).widened() for x in xs))

    def zeros(self, result: int) -> Tensor:
        return full(self.builder, self.shape_of(result), 0, element_type(self.results[result].dtype))

    def draw(self, shape: Shape) -> Tensor:
        """64 random bits for each element."""
        if self.noise is None:
            raise UnsupportedError(RANDOM)
        return self.noise.draw(shape)


def element_type(dtype: Any) -> DType:
    if (found := BY_NUMPY_NAME.get(str(dtype).removeprefix("torch."))) is None:
        raise UnsupportedError(f"the type {dtype} is not supported")
    return found


def common_type(*examples: Any) -> DType:
    """What PyTorch promotes two operands to."""
    typical = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}
    plain = (
        torch.empty([0] * x.ndim, dtype=x.dtype) if hasattr(x, "ndim") else typical.get(type(x), x)
        for x in examples
    )
    return element_type(torch.result_type(*plain))


def axes_of(x: Tensor, dim: Axes) -> list[int]:
    """ATen takes None or no axes for all of them, and lets a scalar have an axis 0."""
    dims = [dim] if isinstance(dim, int) else dim or range(x.rank)
    return [axis % x.rank for axis in dims] if x.rank else []


def with_an_axis(x: Tensor) -> Tensor:
    return x if x.rank else x.reshape([1])


def for_each_axis(values: Index | Sequence[Index], count: int) -> list[Any]:
    listed = list(values) if isinstance(values, Sequence) else [values]
    return listed * count if len(listed) == 1 else listed


def rank_in(name: str) -> int:
    """That of `max_pool2d` is 2."""
    return next(rank for rank in (1, 2, 3) if f"{rank}d" in name)
