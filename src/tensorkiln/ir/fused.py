"""A graph after fusion: kernel calls and control flow over the values that live in memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from tensorkiln.ir.graph import HostCall, Value
from tensorkiln.ir.index import Index
from tensorkiln.ir.kernel import Kernel


@dataclass(frozen=True, eq=False)
class Call:
    kernel: Kernel
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    sizes: tuple[Index, ...]
    # For a kernel that writes only part of its outputs: what each must hold beforehand.
    bases: tuple[Value, ...] = ()


@dataclass(frozen=True, eq=False)
class Outcall:
    op: HostCall
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]


@dataclass(frozen=True, eq=False)
class Block:
    parameters: tuple[Value, ...]
    steps: tuple[Step, ...]
    results: tuple[Value, ...]


@dataclass(frozen=True, eq=False)
class Loop:
    state: tuple[Value, ...]
    condition: Block
    body: Block
    outputs: tuple[Value, ...]
    trips: Index | None  # If set, the condition is empty.


@dataclass(frozen=True, eq=False)
class Branch:
    selector: Value
    blocks: tuple[Block, ...]
    outputs: tuple[Value, ...]


Step: TypeAlias = Call | Outcall | Loop | Branch
