"""The Graph level: a small closed set of tensor ops in SSA form.

Ops are pure, and tensors are dense and row-major. A region may use any value of the regions
around it. Result types live on the values, so an op holds only what its types do not say.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensorkiln.base.dtypes import DType
from tensorkiln.base.hosting import Convention, Failure, Site
from tensorkiln.base.objects import UserObject
from tensorkiln.base.signature import Signature
from tensorkiln.ir.externs import Callee, Extern
from tensorkiln.ir.index import Index, Shape, bounds, product
from tensorkiln.ir.opcodes import Opcode
from tensorkiln.ir.words import Words


class _Shared(type):
    """Equal ops of such a class are one object, which spares the commonest ones hashing and comparing."""

    _made: dict[tuple[Any, ...], Any] = {}  # noqa: RUF012

    def __call__(cls, *fields: Any) -> Any:
        key = cls, *fields
        return cls._made.get(key) or cls._made.setdefault(key, super().__call__(*fields))


class Type(NamedTuple):
    dtype: DType
    shape: Shape


@dataclass(frozen=True)
class Scalar:
    """A constant of rank 0. Unlike a `Constant`, it becomes part of the kernels that use it."""

    bits: int


@dataclass(frozen=True)
class Constant:
    """Data that stays outside the kernels. The array may be any strided view."""

    array: np.ndarray[Any, Any] = field(compare=False)
    identity: object  # Constants with equal identities have equal contents.


@dataclass(frozen=True)
class Prepared:
    """Data that the module's set-up makes from external weights, once, and that is then as a `Constant`."""

    value: Value  # In the set-up's graph.

    @property
    def nbytes(self) -> int:
        return bounds(self.value.size)[1] * self.value.dtype.itemsize


Data: TypeAlias = Constant | Prepared


@dataclass(frozen=True)
class Size:
    """A run-time size as an integer of rank 0."""

    index: Index


@dataclass(frozen=True)
class Iota:
    """The integers 0, 1, 2, ... along the only axis."""


@dataclass(frozen=True, eq=False)
class Elementwise(metaclass=_Shared):
    """One of `OPCODES`, on operands of the result's shape."""

    opcode: Opcode


@dataclass(frozen=True)
class Apply:
    """A user's scalar function, on operands of the result's shape."""

    callee: Callee


@dataclass(frozen=True)
class Invoke:
    """A user's function of whole buffers, once for each of `rows`, or once for each thread of its geometry.

    From row to row, the pointer to each operand and result moves on by its one of `steps`.
    """

    extern: Extern
    rows: Index
    steps: Shape
    sizes: Shape


@dataclass(frozen=True)
class HostCall:
    """A function of the process, on whole buffers. One with an effect has a token as a last operand and
    result.

    For each pair in `aliases`, the function finds that operand in the memory of that result.
    """

    site: Site | Failure
    aliases: tuple[tuple[int, int], ...] = ()


@dataclass(frozen=True, eq=False)
class Broadcast(metaclass=_Shared):
    """Operand axis `i` becomes result axis `axes[i]`, of the same size. The axes ascend."""

    axes: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Reshape(metaclass=_Shared):
    pass


@dataclass(frozen=True, eq=False)
class Transpose(metaclass=_Shared):
    """Result axis `i` is operand axis `order[i]`."""

    order: tuple[int, ...]


@dataclass(frozen=True)
class Slice:
    """`result[i] = operand[starts + i * steps]`. A negative step reverses."""

    starts: Shape
    steps: tuple[int, ...]


@dataclass(frozen=True)
class Windows:
    """`result[i..., w...] = operand[i * steps + w * dilations]`, with twice the operand's rank.

    A convolution is a `Dot` of windows, and pooling is a `Reduce` of them.
    """

    steps: tuple[int, ...]
    dilations: tuple[int, ...]


@dataclass(frozen=True)
class Strided:
    """`result[i...] = operand[Σ i * strides]`, of a flat operand. Nothing checks that it stays inside."""

    strides: Shape


@dataclass(frozen=True)
class Pad:
    """Operands: a tensor, and a scalar for the rest. `result[lows + i * steps] = operand[i]`."""

    lows: Shape
    steps: tuple[int, ...]


@dataclass(frozen=True)
class Concatenate:
    axis: int


@dataclass(frozen=True)
class Stored:
    """The operand, laid out in memory as its shape says: no pass or fusion looks through this."""


@dataclass(frozen=True)
class Gather:
    """Operands: a tensor, then for each of `axes` integer starts, all of one batch shape.

    `result[b..., w...] = tensor[start(b) + w]`, where the window `w` has the tensor's rank, and
    each start is clamped so that the window fits. With an empty batch it is a dynamic slice.
    """

    axes: tuple[int, ...]


@dataclass(frozen=True)
class Update:
    """Operands: a tensor, a window to write into it, and a clamped scalar start for each axis."""


@dataclass(frozen=True)
class Scatter:
    """Operands: n tensors, n updates of shape `[b..., w...]`, then starts as in `Gather`.

    The region maps n old elements and n updates to n new ones. Updates apply in row-major order,
    and a window is dropped whole if any of it is out of range.
    """

    axes: tuple[int, ...]


@dataclass(frozen=True)
class Reduce:
    """Operands: n tensors, then n initial scalars. The region maps n + n scalars to n.

    Elements are combined in row-major order, unless the region is known to be `commutative`.
    """

    axes: tuple[int, ...]
    commutative: bool = False


@dataclass(frozen=True)
class Scan:
    """Every inclusive prefix (or suffix) of a `Reduce` along one axis."""

    axis: int
    reverse: bool


@dataclass(frozen=True)
class Sort:
    """A stable sort of n tensors together. The region takes `a0, b0, a1, b1, ...` and says if a < b."""

    axis: int
    kept: int | None = None  # If set, the results are only so many of the first elements.


@dataclass(frozen=True)
class Dot:
    """A sum of products, as `einsum` has it, of two operands of the result's element type.

    Each operand axis has a label. Labels below the result's rank are its axes; the others, which
    both operands have, are summed over. Two more operands, i32 scalars, may give a start and a stop for the
    only summed axis: the terms outside are left out, whatever they hold.
    """

    left_labels: tuple[int, ...]
    right_labels: tuple[int, ...]
    allows_tf32: bool = False  # Whether a target may round f32 operands to that.


@dataclass(frozen=True)
class WordDot:
    """A `Dot` of u32 words, for a CPU. The operands are the `WordFactors`, but for the last.

    Both operands have a last axis with no label: the words of one group, of which the left has twice as many
    if the right holds nibbles. Offsets and scales have only the labelled axes of their side.
    """

    left_labels: tuple[int, ...]
    right_labels: tuple[int, ...]
    words: Words


@dataclass(frozen=True)
class Scores:
    """A `Dot` over one axis that is never stored: the `Attend` that it leads to computes it in blocks."""

    left_labels: tuple[int, ...]
    right_labels: tuple[int, ...]


MASKED_SCORE = -1e8  # A bias or a score this low is a mask.
LEAST_SCORE = float(np.finfo(np.float32).min)  # Scores are shifted by no less: -inf would give NaN.
MOST_FEATURES = 512  # Of a head of attention, whose sums must stay in L1.


@dataclass(frozen=True)
class Attend:
    """Operands: scores, from one `Scores`; their mask; and values. It sums over their last axis, the keys.

    With `top` as a row's greatest score, and `powers` as `exp(score - max(top, least f32))`, the results are
    the sum of `powers * values`, the sum of `powers`, and `top`. Masked keys need not be read.
    """

    depth: int  # Of the sum in its `Scores`.
    width_axis: int  # The values and the results have it, and the scores and the mask do not.


@dataclass(frozen=True)
class While:
    """Operands: the first state. Regions: the condition and the body, each taking the state."""

    trips: Index | None = None  # If set, the body runs so many times, and the condition is not asked.


@dataclass(frozen=True)
class Case:
    """Operand: an i32 that picks a region; out of range, the last. The regions take nothing."""


Op: TypeAlias = (
    Scalar
    | Data
    | Size
    | Iota
    | Elementwise
    | Apply
    | Invoke
    | HostCall
    | Broadcast
    | Reshape
    | Transpose
    | Slice
    | Windows
    | Strided
    | Pad
    | Concatenate
    | Stored
    | Gather
    | Update
    | Scatter
    | Reduce
    | Scan
    | Sort
    | Dot
    | WordDot
    | Scores
    | Attend
    | While
    | Case
)
# Each is a step of its own, on operands in memory. It may trap or never end, so it stays where it was put.
OPAQUE = (While, Case, Invoke, HostCall)


class Value:
    __slots__ = ("depth", "dtype", "node", "op", "operands", "rank", "shape", "size", "type")

    def __init__(self, type: Type, node: Node | None, depth: int) -> None:
        self.dtype, self.shape = self.type = type
        self.rank, self.size = len(self.shape), product(self.shape)
        self.node = node  # None for a region's parameter.
        self.op: Op | None = node.op if node else None
        self.operands = node.operands if node else ()
        self.depth = depth  # How many regions lie around its definition.


class Node:
    __slots__ = ("op", "operands", "regions", "results")

    def __init__(self, op: Op, operands: tuple[Value, ...], regions: tuple[Region, ...]) -> None:
        self.op = op
        self.operands = operands
        self.regions = regions
        self.results: tuple[Value, ...] = ()

    def inputs(self) -> tuple[Value, ...]:
        """The operands, and what the regions use from outside."""
        if not self.regions:
            return self.operands
        return (*self.operands, *(value for region in self.regions for value in region.captures))


def shared_column(node: Node) -> int | None:
    """A `Dot`'s contiguous axis, if both operands have it, as in a depthwise convolution."""
    wide = [axis for axis, size in enumerate(node.results[0].shape) if size != 1]
    if not isinstance(node.op, Dot) or not wide:
        return None
    return wide[-1] if wide[-1] in node.op.left_labels and wide[-1] in node.op.right_labels else None


@dataclass(frozen=True, eq=False)
class Region:
    parameters: tuple[Value, ...]
    nodes: tuple[Node, ...]  # Each after those that it uses; none is dead.
    results: tuple[Value, ...]
    captures: tuple[Value, ...]

    def walk(self) -> Iterator[Node]:
        """The nodes at every depth, each after the nodes of its regions."""
        for node in self.nodes:
            for region in node.regions:
                yield from region.walk()
            yield node


@dataclass(frozen=True)
class Check:
    """A condition on run-time sizes: `holds >= 0`. In the message, `{N}` stands for `values[N]`."""

    holds: Index
    message: str
    values: tuple[Index, ...] = ()


@dataclass(frozen=True, eq=False)
class Graph:
    """A whole program. `Symbol(n)` is the nth run-time size in the signature's arguments.

    The body's parameters and results match the signature's, except that a complex array is a real
    one with a last axis of 2.
    """

    signature: Signature
    body: Region
    checks: tuple[Check, ...] = ()
    objects: tuple[UserObject, ...] = ()  # Where its externs' code may come from.
    convention: Convention | None = None  # If it is for the JAX process that made it.
