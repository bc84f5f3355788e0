"""The FFT, as the passes of a Stockham transform.

Many transforms run side by side in vector lanes, through butterflies. For a few short ones, each pass is one
product with a small DFT matrix, and one multiplication by twiddle factors that also reorders. Lengths with
a large prime factor use Bluestein's method.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from tensorkiln.base.memory import require_memory
from tensorkiln.frontend.ops.butterflies import (
    butterfly_radices,
    roots_of_unity,
    stored,
    table_like,
    transform_by_butterflies,
)
from tensorkiln.frontend.ops.tensor import (
    Tensor,
    complex_from,
    concatenate,
    deinterleave,
    dot,
    full,
    interleave,
    sizes_of,
    stack,
    where,
)
from tensorkiln.frontend.refusals import UnsupportedError, fixed
from tensorkiln.ir.index import is_at_most, product

_LONGEST = 1 << 27  # Along one axis. The tables of twiddle factors are about this long.
_BYTES_PER_POINT = 48  # The least memory that compiling takes.
# A pass costs arithmetic in proportion to its radix, and a trip through memory whatever its radix.
_RADIX = 16
# For a whole transform or a prime factor; beyond it Bluestein's two transforms cost less.
_LARGEST_MATRIX = 64
# Transforms that run side by side. With more, a pass's many streams would crowd each other out of L1.
_LANES = 8
# So many transforms pay for the longer compile of butterflies, unless they are this short.
_MANY = 64
_SHORT = 7
_SQUARED_LENGTH = 4096  # From here on, one transform is cut into enough short ones to fill the lanes.


def fft(x: Tensor, kind: str, lengths: Sequence[int]) -> Tensor:
    """Over the last axes. `kind` is "FFT", "IFFT", "RFFT" or "IRFFT", and the inverses are scaled."""
    if max(lengths) > _LONGEST:
        raise UnsupportedError(f"a length of {max(lengths):,} is past the limit of {_LONGEST:,}")
    require_memory(max(lengths) * _BYTES_PER_POINT, f"compiling an FFT of length {max(lengths):,}")
    first = x.rank - len(lengths)
    last_in, last_out = (
        lengths[-1] // 2 + 1 if kind == name and lengths[-1] else lengths[-1] for name in ("IRFFT", "RFFT")
    )
    for size, length in zip(x.shape[first:], [*lengths[:-1], last_in], strict=True):
        if not isinstance(size, int):
            sizes_of(x).require_equal(length, size)
    if 0 in x.shape or 0 in lengths:
        zeros = full(x.builder, (*x.shape[:first], *lengths[:-1], last_out), 0, x.value.dtype)
        return zeros if kind == "IRFFT" else complex_from(zeros, zeros)
    x = x.reshape((*x.shape[:first], *lengths[:-1], last_in))
    sign = 1 if kind.startswith("I") else -1
    steps: list[tuple[int, Callable[[Tensor], Tensor]]] = [
        (axis, partial(_transform, sign=sign)) for axis in range(first, x.rank - kind.endswith("RFFT"))
    ]
    if kind == "RFFT":
        steps.insert(0, (x.rank - 1, _from_real))
    if kind == "IRFFT":
        steps.append((x.rank - 1, partial(_to_real, length=lengths[-1])))
    *earlier, (last_axis, last) = steps
    for axis, transform in earlier:
        x = _along(x, axis, transform)
    # Scaling before the last transpose keeps it in the transform's kernel.
    return _along(x, last_axis, lambda y: last(y) * (1 / math.prod(lengths)) if sign > 0 else last(y))


def _along(x: Tensor, axis: int, transform: Callable[[Tensor], Tensor]) -> Tensor:
    """The transforms below work along the middle one of three axes."""
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    count, length = product(before), x.shape[axis]
    if (
        product(after) == 1
        and isinstance(count, int)
        and count >= _LANES
        and not is_at_most(length, _LARGEST_MATRIX if count < _MANY else _SHORT)
    ):
        result = _side_by_side(x.reshape([count, length]), count, transform)
        shape = (*before, result.shape[1], *after)
        return deinterleave(result.reshape((*shape, 2))) if result.rank == 3 else result.reshape(shape)
    result = transform(x.reshape([count, length, product(after)]))
    return result.reshape((*before, result.shape[1], *after))


def _side_by_side(rows: Tensor, count: int, transform: Callable[[Tensor], Tensor]) -> Tensor:
    """Transposes groups of rows into lanes and back. A complex result has its parts in a last axis."""
    groups, length, parts = -(-count // _LANES), rows.shape[1], len(rows.parts)
    data = stored(interleave(rows).pad(0, 0, groups * _LANES - count)).reshape(
        [groups, _LANES, length * parts]
    )
    data = stored(data.transpose([0, 2, 1])).reshape([groups, length, parts, _LANES])
    result = transform(complex_from(data.take(2, 0), data.take(2, 1)) if parts == 2 else data.take(2, 0))
    shape = (result.shape[1], 2) if result.is_complex else (result.shape[1],)
    data = stored(stack([result.real, result.imag], 2) if result.is_complex else result)
    data = stored(data.reshape([groups, product(shape), _LANES]).transpose([0, 2, 1]))
    return data.reshape([groups * _LANES, *shape]).slice(0, 0, count)


def _radices(length: int) -> list[int] | None:
    """Few factors of even size, or None if a prime factor is too large."""
    if length <= _LARGEST_MATRIX:
        return [length]
    primes = []
    for prime in range(2, _LARGEST_MATRIX + 1):
        while length % prime == 0:
            primes.append(prime)
            length //= prime
    if length > 1:
        return None
    for count in range(2, len(primes)):
        radices = [1] * count
        for prime in reversed(primes):
            radices[radices.index(min(radices))] *= prime
        if all(radix <= _RADIX or radix in primes for radix in radices):
            return radices
    return primes


def _transform(x: Tensor, sign: int) -> Tensor:
    """Unscaled. The input may be real."""
    outer, length, inner = x.shape[0], fixed(x.shape[1], "the length"), x.shape[2]
    if (
        is_at_most(_LANES, inner)
        and length > (_SHORT if is_at_most(_MANY, outer * inner) else _LARGEST_MATRIX // 4)
        and (radices := butterfly_radices(length))
    ):
        return transform_by_butterflies(x, radices, sign)
    if inner == 1 and length >= _SQUARED_LENGTH and butterfly_radices(length):
        return _as_square(x, length, sign)
    radices = _radices(length)
    if radices is None:
        return _bluestein(x, length, sign)
    # The parts share one real tensor, so that a complex product is a single real one.
    data, rest, done = stack([x.real, x.imag] if x.is_complex else [x], 1), length, inner
    for radix in radices:
        rest //= radix
        digits, depth = np.arange(radix), radix * len(x.parts)
        roots = roots_of_unity(np.outer(digits, digits), radix, sign)
        matrix = np.block([[roots.real, -roots.imag], [roots.imag, roots.real]])[:, :depth]
        data = dot(table_like(x, matrix), data.reshape([outer, depth, rest * done]), [1, 3], [0, 3, 2], 3)
        data = data.reshape([outer, 2, radix, rest, done])
        x = complex_from(data.take(1, 0), data.take(1, 1))
        if rest > 1:
            twiddles = roots_of_unity(np.outer(digits, np.arange(rest)), radix * rest, sign)[..., None]
            crossed = data.reverse(1) * table_like(x, np.stack([-twiddles.imag, twiddles.imag]))
            data = (data * table_like(x, twiddles.real) + crossed).transpose([0, 1, 3, 2, 4])
        done *= radix
    return x.reshape([outer, length, inner])


def _as_square(x: Tensor, length: int, sign: int) -> Tensor:
    """A long transform as many short ones: down the columns of a matrix, then of its transpose."""
    outer = x.shape[0]
    height = max(size for size in range(1, math.isqrt(length) + 1) if length % size == 0)
    width = length // height
    columns = _transform(stored(x).reshape([outer, height, width]), sign)
    twiddles = roots_of_unity(np.outer(np.arange(height), np.arange(width)), length, sign)
    rows = stored((columns * table_like(x, twiddles)).transpose([0, 2, 1]))
    return _transform(rows, sign).reshape([outer, length, 1])


def _bluestein(x: Tensor, length: int, sign: int) -> Tensor:
    """With `jk = (j² + k² - (k - j)²) / 2` the transform is a convolution, of any larger length."""
    size = min(factor << (-(-(2 * length - 1) // factor) - 1).bit_length() for factor in (1, 3, 5, 9))
    chirp = roots_of_unity(np.arange(length, dtype=np.int64) ** 2, 2 * length, sign)
    kernel = np.concatenate([chirp, np.zeros(size - 2 * length + 1), chirp[:0:-1]]).conj()
    weights = table_like(x, chirp[:, None])
    spectrum = _transform((x * weights).pad(1, 0, size - length), -1) * table_like(
        x, np.fft.fft(kernel)[:, None] / size
    )
    return _transform(spectrum, 1).slice(1, 0, length) * weights


def _is_halved(x: Tensor, length: int) -> bool:
    is_wide = is_at_most(_LANES, x.shape[2]) and is_at_most(_MANY, x.shape[0] * x.shape[2])
    return length % 2 == 0 and length > (2 * _SHORT if is_wide else _LARGEST_MATRIX)


def _from_real(x: Tensor) -> Tensor:
    """For an even length, the even and odd samples are the two parts of one transform of half the length."""
    length = fixed(x.shape[1], "the length")
    half = length // 2
    if not _is_halved(x, length):
        return _transform(x, -1).slice(1, 0, half + 1)
    packed = _transform(complex_from(x.slice(1, 0, length, 2), x.slice(1, 1, length, 2)), -1)
    outer, _, inner = packed.shape
    if is_at_most(_LANES, inner):  # Wrapping round is then cheaper than a copy.
        twice = packed.broadcast([outer, 2, half, inner], [0, 2, 3]).reshape([outer, length, inner])
        packed = twice.slice(1, 0, half + 1)
    else:
        packed = concatenate([packed, packed.slice(1, 0, 1)], 1)
    mirrored, twiddles = packed.reverse(1).conjugate(), roots_of_unity(np.arange(half + 1), length, -1)
    return (packed + mirrored) * 0.5 + (packed - mirrored) * table_like(x, -0.5j * twiddles[:, None])


def _to_real(x: Tensor, length: int) -> Tensor:
    """Unscaled. The first bin, and for an even length the last, count as real."""
    half, at = length // 2, x.iota(1)
    x = complex_from(x.real, where(at.equal(0) | (2 * at).equal(length), 0, x.imag))
    if not _is_halved(x, length):
        return _transform(concatenate([x, x.slice(1, 1, length - half).reverse(1).conjugate()], 1), 1).real
    head, mirrored = x.slice(1, 0, half), x.reverse(1).conjugate().slice(1, 0, half)
    twiddles = roots_of_unity(np.arange(half), length, 1)[:, None]
    packed = _transform(head + mirrored + (head - mirrored) * table_like(x, 1j * twiddles), 1)
    return stack([packed.real, packed.imag], 2).reshape([x.shape[0], length, x.shape[2]])
