"""What a program takes and returns, as its caller sees it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensorkiln.base.abi import MOST_RANK
from tensorkiln.base.dtypes import DType


@dataclass(frozen=True)
class ArraySpec:
    """One argument or result. A size of None is known only at run time, and so is a shape of None."""

    dtype: DType
    shape: tuple[int | None, ...] | None
    name: str | None = None

    def __str__(self) -> str:
        sizes = "*" if self.shape is None else ",".join("?" if x is None else str(x) for x in self.shape)
        return f"{self.dtype.numpy_name}[{sizes}]"


@dataclass(frozen=True)
class Signature:
    name: str
    arguments: tuple[ArraySpec, ...]
    results: tuple[ArraySpec, ...]


class EntrySpec(NamedTuple):
    signature: Signature  # Its name is the entry's.
    reads: tuple[int, ...] = ()  # Positions in the module's state.
    writes: tuple[int, ...] = ()  # Each is among `reads`.
    # The last results are new values of these arguments, which Python writes there.
    updates: tuple[int, ...] = ()


class WeightSpec(NamedTuple):
    spec: ArraySpec
    aliases: tuple[str, ...] = ()  # Other names under which it may be given.


class Outline(NamedTuple):
    """What a module shows to its callers. State and external weights have names and fixed shapes."""

    entries: tuple[EntrySpec, ...]
    state: tuple[ArraySpec, ...] = ()
    weights: tuple[WeightSpec, ...] = ()
    unused_weights: tuple[str, ...] = ()  # A file of weights may hold these too.


def open_sizes(spec: ArraySpec, shape: Sequence[int]) -> list[int]:
    """What an array of that shape adds to the run-time sizes of a call."""
    if spec.shape is None:
        return [len(shape), *shape]
    return [size for fixed, size in zip(spec.shape, shape, strict=True) if fixed is None]


def most_open_sizes(specs: Sequence[ArraySpec]) -> int:
    return sum(1 + MOST_RANK if spec.shape is None else spec.shape.count(None) for spec in specs)
