"""Narrow numbers packed along a sum into 32-bit words, which is how CPUs multiply them."""

from __future__ import annotations

from enum import StrEnum
from typing import Generic, NamedTuple, TypeVar

_T = TypeVar("_T")


class Words(StrEnum):
    """What a product's words hold. Left integers are signed bytes; a right one is its code less `zero`."""

    BYTES = "bytes"
    BOUNDED_BYTES = "bounded bytes"  # No right code is 0, so each number can be negated.
    NIBBLES = "nibbles"  # The low halves of a right word's bytes meet one left word, the high another.
    HALVES = "halves"  # Two bf16 on each side. Subnormal ones may count as zero.

    @property
    def zero(self) -> int:
        return 8 if self is Words.NIBBLES else 128


class WordFactors(NamedTuple, Generic[_T]):
    """Integers are summed exactly within each group of words. If there are scales, the rest is in f32."""

    left: _T
    right: _T
    offset: _T | None = None  # Of integers: `-zero` times the sum of the group's left ones.
    left_scale: _T | None = None
    right_scale: _T | None = None
    high_left: _T | None = None  # With nibbles, and only then.

    @property
    def is_exact(self) -> bool:
        """Whether the result is an i32."""
        return self.offset is not None and self.left_scale is None
