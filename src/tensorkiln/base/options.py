"""The choices that change generated code."""

import math
import operator
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

from tensorkiln.base.errors import CompileError
from tensorkiln.base.targets import MOST_BLOCK_THREADS

_MOST_UNROLLED = 64
_MOST_SUPPORTED_RANK = 32

PRECISIONS, QUANTIZATIONS = ("bf16", "tf32"), ("int8", "int4")

OpenShape: TypeAlias = tuple[int | None, ...]


@dataclass(frozen=True)
class Options:
    """What a kernel's code depends on. Every field is part of each cache key."""

    ftz: bool = False  # Subnormals may be flushed to zero.
    # For elementwise kernels, which are flat: a tile's threads, and the elements of each. 0 leaves it to us.
    tile: int = 0
    unroll: int = 0
    index_64bit: bool = False


@dataclass(frozen=True)
class ShapeOptions:
    """What the caller says of the shapes. It decides which kernels there are, so it is in a program's key."""

    # By an argument's position or name, or with None for the next argument that has open sizes.
    shapes: tuple[tuple[int | str | None, OpenShape], ...] = ()
    same_shape: tuple[int, ...] = ()  # Positions among the arguments and then the results.
    max_supported_rank: int = 5
    check_indices: bool = False  # An index out of range ends the call.


@dataclass(frozen=True)
class Precision:
    """What the caller lets products lose."""

    products: str | None = None  # They may round their operands to this type.
    quantize: str | None = None  # Their weights are stored in this type.


def read_precision(precision: Any, quantize: Any) -> Precision:
    for name, given, choices in (("precision", precision, PRECISIONS), ("quantize", quantize, QUANTIZATIONS)):
        if given is not None and not (isinstance(given, str) and given in choices):
            raise CompileError(f"{name} must be {', '.join(map(repr, choices))} or None, but is {given!r}")
    return Precision(precision, quantize)


def read_options(ftz: object, tile_sizes: object, unroll_factors: object, index_64bit: object) -> Options:
    tile = _product("tile_sizes", tile_sizes, MOST_BLOCK_THREADS)
    unroll = _product("unroll_factors", unroll_factors, _MOST_UNROLLED)
    return Options(bool(ftz), tile, unroll, bool(index_64bit))


def read_shape_options(
    shapes: Any, same_shape: object, max_supported_rank: object, check_indices: object = False
) -> ShapeOptions:
    # An array would be taken for its own shape, and so would its rows.
    if isinstance(shapes, str) or hasattr(shapes, "ndim") or not isinstance(shapes, Iterable | None):
        raise CompileError(f"shapes must map arguments to shapes, as {{0: (8, 128)}} does, but is {shapes!r}")
    pairs = shapes.items() if isinstance(shapes, Mapping) else ((None, shape) for shape in _items(shapes))
    rank = _whole_number("max_supported_rank", max_supported_rank, least=1)
    if rank > _MOST_SUPPORTED_RANK:
        raise CompileError(f"max_supported_rank must be at most {_MOST_SUPPORTED_RANK}, but is {rank}")
    return ShapeOptions(
        tuple((_argument(key), _shape(shape)) for key, shape in pairs),
        tuple(sorted(set(_whole_numbers("same_shape", same_shape, least=0)))),
        rank,
        bool(check_indices),
    )


def _argument(key: object) -> int | str | None:
    return key if key is None or isinstance(key, str) else _whole_number("a position in shapes", key, least=0)


def _shape(shape: Any) -> OpenShape:
    sizes = getattr(shape, "shape", shape)
    if isinstance(sizes, str) or not isinstance(sizes, Iterable):
        raise CompileError(f"a shape in shapes must be a tuple of sizes, but is {shape!r}")
    return tuple(None if x is None else _whole_number("a size in shapes", x, least=0) for x in sizes)


def _product(name: str, value: object, most: int) -> int:
    numbers = _whole_numbers(name, value, least=1)
    if math.prod(numbers) > most:
        raise CompileError(f"the product of {name} must be at most {most}, but is {math.prod(numbers)}")
    return math.prod(numbers) if numbers else 0


def _whole_numbers(name: str, value: object, least: int) -> list[int]:
    return [_whole_number(f"each of {name}", item, least) for item in _items(value)]


def _items(value: Any) -> list[Any]:
    is_one = isinstance(value, str) or not isinstance(value, Iterable) or getattr(value, "ndim", 1) == 0
    return [] if value is None else [value] if is_one else list(value)


def _whole_number(what: str, value: Any, least: int) -> int:
    with suppress(TypeError):
        if not isinstance(value, bool) and operator.index(value) >= least:
            return operator.index(value)
    raise CompileError(f"{what} must be a whole number of at least {least}, but is {value!r}")
