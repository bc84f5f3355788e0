"""Applies what the caller of the compiler says of a program's shapes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from tensorkiln.base.errors import CompileError
from tensorkiln.base.options import OpenShape
from tensorkiln.base.signature import ArraySpec, most_open_sizes
from tensorkiln.frontend.reading import limits
from tensorkiln.frontend.refusals import UnsupportedError
from tensorkiln.frontend.shapes.sizes import Sizes
from tensorkiln.ir.graph import Value
from tensorkiln.ir.index import Shape


def specialize(
    arguments: Sequence[ArraySpec], shapes: Sequence[tuple[int | str | None, OpenShape]]
) -> list[ArraySpec]:
    positions = _positions(arguments, [key for key, _ in shapes])
    result = list(arguments)
    for position, (_, shape) in zip(positions, shapes, strict=True):
        spec = arguments[position]
        declared = (None,) * len(shape) if spec.shape is None else spec.shape
        pairs = list(zip(declared, shape, strict=False))
        given = ArraySpec(spec.dtype, shape)
        if len(declared) != len(shape) or any(None not in pair and pair[0] != pair[1] for pair in pairs):
            raise CompileError(f"argument {position} is {spec}, so it cannot be given the shape of {given}")
        if not limits.is_within_limits(shape):
            raise CompileError(
                f"{given} is past the limit of {limits.RANK} axes and {limits.ELEMENTS:,} elements"
            )
        result[position] = replace(spec, shape=tuple(old if new is None else new for old, new in pairs))
    return result


def _positions(arguments: Sequence[ArraySpec], keys: Sequence[int | str | None]) -> list[int]:
    names = [spec.name for spec in arguments]
    is_complete = len(keys) == len(arguments)
    unnamed = (n for n, spec in enumerate(arguments) if is_complete or most_open_sizes([spec]))
    positions: list[int] = []
    for key in keys:
        if isinstance(key, str) and key not in names:
            known = ", ".join(repr(name) for name in names[:20] if name) or "none has a name"
            raise CompileError(f"a shape is given for {key!r}, but no argument has that name ({known})")
        position = names.index(key) if isinstance(key, str) else next(unnamed, None) if key is None else key
        if position is None:
            raise CompileError("more shapes are given than there are arguments with open sizes")
        if position >= len(arguments):
            raise CompileError(f"a shape is given for argument {position}, but there are {len(arguments)}")
        if position in positions:
            raise CompileError(f"two shapes are given for argument {position}")
        positions.append(position)
    return positions


def check_same_shape(positions: Sequence[int], count: int) -> None:
    if max(positions, default=-1) >= count:
        raise CompileError(
            f"same_shape has {max(positions)}, but there are {count} arguments and results, numbered from 0"
        )


def require_same_shape(sizes: Sizes, shapes: Sequence[Shape], positions: Sequence[int]) -> None:
    """`shapes` are those of the arguments and then the results."""
    check_same_shape(positions, len(shapes))
    sizes.place = "same_shape"
    for first, second in pairwise(positions):
        try:
            for left, right in zip(shapes[first], shapes[second], strict=True):
                sizes.require_equal(left, right)
        except (UnsupportedError, ValueError):
            raise CompileError(f"same_shape has {first} and {second}, whose shapes cannot be equal") from None


def settled(spec: ArraySpec, parameter: Value) -> ArraySpec:
    sizes = parameter.shape[: len(spec.shape or ())]
    return replace(spec, shape=tuple(size if isinstance(size, int) else None for size in sizes))
