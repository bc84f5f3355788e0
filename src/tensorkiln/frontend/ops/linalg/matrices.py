"""What the factorisations share.

Their loops keep every shape fixed and mask what is finished, which schedules then skip. So a program's size
does not depend on the matrix's, which may be symbolic. Large matrices go a block at a time, so that most of
the work is in matrix products.
"""

from __future__ import annotations

import math

import numpy as np

from tensorkiln.base.dtypes import DType, signed
from tensorkiln.frontend.ops.tensor import Tensor, dot, flatten, full, where
from tensorkiln.ir.graph import Value
from tensorkiln.ir.index import Index, ceil_divide, is_at_most, maximum
from tensorkiln.ir.opcodes import Opcode

_BLOCK = 32  # Deep enough for a product to run near its peak; a panel of this many rows stays in cache.
_NESTED = 4
_NESTED_SIZE = 768


def blocks(size: Index) -> tuple[Index, Index]:
    """How many blocks cover the size, and the size of each."""
    if not isinstance(size, int):
        return maximum(ceil_divide(size, _BLOCK), 1), _BLOCK  # The loops read a block even if it is 0.
    count = max(size // _BLOCK, 1)
    return count, -(-size // count)


def nested_blocks(size: Index) -> tuple[Index, Index]:
    """As `blocks`, but a matrix that outgrows the caches is cut into blocks of blocks."""
    if not isinstance(size, int) or size < _NESTED_SIZE:
        return blocks(size)
    count = size // (_NESTED * _BLOCK)
    return count, -(-size // (count * _NESTED)) * _NESTED


def inner_blocks(block: Index) -> tuple[Index, Index]:
    """How one of `nested_blocks` is cut in turn."""
    return (_NESTED, block // _NESTED) if is_at_most(_NESTED * _BLOCK, block) else (block, 1)


def transposed(a: Tensor) -> Tensor:
    return a.transpose([0, 2, 1])


def adjoint(a: Tensor) -> Tensor:
    return transposed(a).conjugate()


def hermitian(a: Tensor, *, is_lower: bool) -> Tensor:
    """The whole matrix, from one triangle."""
    rows, columns = positions(a, 1), positions(a, 2)
    is_given = rows > columns if is_lower else rows < columns
    return where(rows.equal(columns), a.real, where(is_given, a, adjoint(a)))


def multiply(a: Tensor, b: Tensor, *, start: Tensor | None = None, stop: Tensor | None = None) -> Tensor:
    """With a `start` or a `stop`, which are scalars, only those columns of `a` and rows of `b` count."""
    terms = []
    if (model := stop if start is None else start) is not None:
        terms = [
            model.like(0) if start is None else start,
            size_like(model, a.shape[2]) if stop is None else stop,
        ]
    return dot(a, b, [0, 1, 3], [0, 3, 2], 3, terms)


def positions(a: Tensor, axis: int) -> Tensor:
    """0, 1, 2, ... along one axis, with size 1 along the others."""
    shape = [size if i == axis % a.rank else 1 for i, size in enumerate(a.shape)]
    return Tensor(a.builder, a.builder.iota(shape, axis % a.rank, DType.I32))


def size_like(x: Tensor, size: Index) -> Tensor:
    return Tensor(x.builder, x.builder.size(size, x.value.dtype))


def identity(model: Tensor, rows: Index, columns: Index) -> Tensor:
    zeros = full(model.builder, (model.shape[0], rows, columns), 0, model.dtype)
    return where(positions(zeros, 1).equal(positions(zeros, 2)), 1, zeros)


def grow(a: Tensor, rows: Index, columns: Index) -> Tensor:
    return a.pad(1, 0, rows - a.shape[1]).pad(2, 0, columns - a.shape[2])


def grow_with_identity(a: Tensor, size: Index) -> Tensor:
    if size == a.shape[1]:
        return a
    grown = grow(a, size, size)
    rows = positions(grown, 1)
    return where(rows.equal(positions(grown, 2)) & (rows >= size_like(rows, a.shape[1])), 1, grown)


def corner(a: Tensor, rows: Index, columns: Index) -> Tensor:
    return a.slice(1, 0, rows).slice(2, 0, columns)


def diagonal(a: Tensor, size: Index) -> Tensor:
    """[batch, size]."""
    flat = corner(a, size, size).reshape([a.shape[0], size * size]).pad(1, 0, size)
    return flat.reshape([a.shape[0], size, size + 1]).take(2, 0)


def pick(a: Tensor, axis: int, choices: Tensor) -> Tensor:
    """Rows or columns by number. `choices` is [batch, count], or [count] for the same in each matrix."""
    builder, window = a.builder, list(a.shape)
    window[axis], other = 1, a.shape[3 - axis]
    if choices.rank == 1:
        picked = a.map(lambda part: builder.gather(part, [axis], [choices.value], window))
        picked = picked.reshape([choices.shape[0], a.shape[0], other]).transpose([1, 0, 2])
    else:
        starts, window[0] = flatten([choices.iota(0), choices]), 1
        picked = a.map(lambda part: builder.gather(part, [0, axis], starts, window))
        picked = picked.reshape([*choices.shape, other])
    return picked if axis == 1 else transposed(picked)


def exchange(a: Tensor, axis: int, first: Tensor, second: Tensor) -> Tensor:
    """Swaps the row or column at the scalar `first` with each matrix's at `second`, which is [batch, 1]."""
    at, other = positions(a, axis), second.reshape([a.shape[0], 1, 1])
    swapped = where(at.equal(other), pick(a, axis, first.reshape([1])), a)
    return where(at.equal(first), pick(a, axis, second), swapped)


def first_true(flags: Tensor) -> Tensor:
    """Along the last axis, counting from 1; 0 if there is none."""
    absent = DType.I32.limits[1]
    first = where(flags, flags.iota(-1), absent).fold("min", absent, [-1])
    return where(first.equal(absent), 0, first + 1)


def largest_at(scores: Tensor, at: Tensor, start: Tensor) -> Tensor:
    """[batch, 1]: the least `at` of the greatest scores, from `start` on. A NaN is never greatest."""
    scores = where(at >= start, where(scores.equal(scores), scores, -1), -2)
    is_best = scores.equal(scores.fold("max", -math.inf, [-1], keep=True))
    return where(is_best, at, DType.I32.limits[1]).fold("min", DType.I32.limits[1], [-1], keep=True)


def epsilon(a: Tensor) -> float:
    return float(np.finfo(a.value.dtype.numpy).eps)


def negligible(a: Tensor) -> float:
    """The rounding errors of anything smaller are subnormal."""
    return float(np.finfo(a.value.dtype.numpy).tiny) / epsilon(a)


def taxicab(x: Tensor) -> Tensor:
    """LAPACK's cheap stand-in for the magnitude."""
    return abs(x.real) + abs(x.imag) if x.is_complex else abs(x)


def safe_scale(x: Tensor, *axes: int) -> Tensor:
    """A divisor that brings the largest element near 1, so that squares neither overflow nor vanish."""
    largest = (abs(x.real).apply("max", abs(x.imag)) if x.is_complex else abs(x)).fold(
        "max", 0, axes, keep=True
    )
    return where(largest.equal(0), 1, largest)


def power_of_two(x: Tensor) -> Tensor:
    """The greatest one up to a positive `x`, but never a subnormal one."""
    limits = np.finfo(x.dtype.numpy)
    exponent = x.bitcast(signed(x.dtype.bits)) & ((1 << limits.nexp) - 1 << limits.nmant)
    return exponent.bitcast(x.dtype).apply("max", float(limits.tiny))


def working_size(a: Tensor) -> float:
    """For a matrix's largest element. Sums of squares stay finite, and small elements have the most room."""
    return 2.0**460 if a.value.dtype is DType.F64 else 2.0**40


def working_scale(a: Tensor) -> Tensor:
    """A divisor that rounds nothing, and takes each matrix to the working size, or as near as it can."""
    return power_of_two(safe_scale(a, 1, 2) / working_size(a))


def is_broken(a: Tensor) -> Tensor:
    """[batch]: whether a matrix holds an infinity or a NaN."""
    return ~(safe_scale(a, 1, 2) < math.inf).reshape(a.shape[:1])


def finite_doubles(a: Tensor) -> Tensor:
    """In double precision, with zeros for a broken matrix, on which an iteration would not end."""
    return where(is_broken(a).reshape([a.shape[0], 1, 1]), 0, a).to(DType.C128 if a.is_complex else DType.F64)


def sort_order(keys: Tensor, opcode: Opcode) -> tuple[Tensor, Tensor]:
    """The keys in order along their last axis, and where each came from."""
    builder = keys.builder

    def is_before(a: Value, b: Value, *_: Value) -> list[Value]:
        return [builder.apply(opcode, a, b)]

    ordered, order = builder.sort(flatten([keys, keys.iota(-1)]), keys.rank - 1, is_before)
    return Tensor(builder, ordered), Tensor(builder, order)
