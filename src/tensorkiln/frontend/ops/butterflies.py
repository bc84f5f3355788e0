"""Small Fourier transforms written out as arithmetic, and the passes of an FFT that are made of them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkiln.frontend.ops.tensor import Tensor, complex_from, concatenate

# Larger butterflies no longer fit in registers.
LARGEST_PRIME = 13
_FINE_TURNS = 1024


def roots_of_unity(turns: np.ndarray[Any, Any], order: int, sign: int) -> np.ndarray[Any, Any]:
    """`exp(sign 2πi turns / order)`. Whole quarter turns are taken out first, so they come out exact."""
    if turns.size > 4 * (_FINE_TURNS + order // _FINE_TURNS):  # Products of two short tables cost far less.
        coarse, fine = np.divmod(turns % order, _FINE_TURNS)
        coarse_roots = roots_of_unity(np.arange(0, order, _FINE_TURNS), order, sign)
        return np.asarray(coarse_roots[coarse] * roots_of_unity(np.arange(_FINE_TURNS), order, sign)[fine])
    quarters, rest = np.divmod(8 * (turns % order) + order, 2 * order)
    small = np.exp(0.25j * np.pi * sign * (rest - order) / order)
    roots: np.ndarray[Any, Any] = small * np.array([1, sign * 1j, -1, -sign * 1j])[quarters % 4]
    return roots


def table_like(model: Tensor, numbers: np.ndarray[Any, Any]) -> Tensor:
    parts = (numbers.real, numbers.imag) if numbers.dtype.kind == "c" else (numbers,)
    dtype = model.value.dtype.numpy
    return Tensor(model.builder, *(model.builder.constant(np.ascontiguousarray(x, dtype)) for x in parts))


def stored(x: Tensor) -> Tensor:
    return x.map(x.builder.stored)


def butterfly_radices(length: int) -> list[int] | None:
    """The largest is last, since the last pass has no twiddle factors, which are half of the others' code."""
    radices = []
    for radix in (8, 4, 2, *range(3, LARGEST_PRIME + 1, 2)):
        while length % radix == 0 and not (radix == 8 and length % 32 == 16):  # 4 x 4 beats 8 x 2.
            radices.append(radix)
            length //= radix
    return sorted(radices) if length == 1 else None


def transform_by_butterflies(x: Tensor, radices: Sequence[int], sign: int) -> Tensor:
    """Along the middle one of three axes. Each pass is elementwise along the last, which fills vectors."""
    outer, length, inner = x.shape
    if x.is_complex or len(radices) == 1:
        return _passes(x, radices, sign, radices[0]).reshape([outer, length, inner])
    # Of real input, bin `length - k` is the conjugate of bin k, so about half of the first digits will do.
    first, *others = reversed(radices)
    kept = first // 2 + 1
    half = _passes(x, [first, *others], sign, kept).reshape([outer, math.prod(others), kept, inner])
    mirrored = half.slice(2, 1, first - kept + 1).reverse(1, 2).conjugate()
    return concatenate([half, mirrored], 2).reshape([outer, length, inner])


def _passes(x: Tensor, radices: Sequence[int], sign: int, kept: int) -> Tensor:
    """The bins, in order, whose remainder by the first radix is less than `kept`."""
    outer, _, inner = x.shape
    rest, done = math.prod(radices), 1
    for radix, count in zip(radices, [kept, *radices[1:]], strict=True):
        rest //= radix
        x = x.reshape([outer, radix, rest, 1, done, 1, inner])
        outputs = _butterfly([x.slice(1, digit, digit + 1) for digit in range(radix)], sign)[:count]
        if rest > 1:
            roots = roots_of_unity(np.outer(np.arange(rest), np.arange(count)), radix * rest, sign)
            # Stored, it stays one table. An address for each factor would not fit in registers.
            table = stored(table_like(x, roots.view(np.float64).reshape([rest, 2 * count, 1, 1, 1])))
            for digit in range(1, count):
                outputs[digit] *= complex_from(
                    *(table.slice(1, at, at + 1) for at in (2 * digit, 2 * digit + 1))
                )
        # One tensor for all the parts, so that one stage computes them together.
        # A number's parts lie side by side, so that a pass is done with each cache line in one visit.
        data = stored(concatenate([concatenate([y.real, y.imag], 5) for y in outputs], 3))
        x = complex_from(data.slice(5, 0, 1), data.slice(5, 1, 2))
        done *= count
    return x


def _plus_and_minus(a: Tensor, b: Tensor, sign: int) -> tuple[Tensor, Tensor]:
    """`a + sign i b` and `a - sign i b`."""
    if not b.is_complex:
        plus, minus = complex_from(a, b), complex_from(a, -b)
    else:
        plus = complex_from(a.real - b.imag, a.imag + b.real)
        minus = complex_from(a.real + b.imag, a.imag - b.real)
    return (plus, minus) if sign > 0 else (minus, plus)


def _butterfly(xs: Sequence[Tensor], sign: int) -> list[Tensor]:
    """The transform of a few tensors, all real or all complex."""
    count = len(xs)
    if count == 1:
        return list(xs)
    if count % 2:
        return _odd_butterfly(xs, sign)
    evens, odds = _butterfly(xs[::2], sign), _butterfly(xs[1::2], sign)
    pairs = []
    for k, (even, odd) in enumerate(zip(evens, odds, strict=True)):
        if 4 * k == count:
            pairs.append(_plus_and_minus(even, odd, sign))
            continue
        if k:  # An odd eighth of a turn, as no even radix is above 8.
            turned = _plus_and_minus(odd, odd, sign)[0 if k == 1 else 1]
            odd = turned * math.copysign(math.sqrt(0.5), 2 - k)
        pairs.append((even + odd, even - odd))
    return [pair[half] for half in range(2) for pair in pairs]


def _odd_butterfly(xs: Sequence[Tensor], sign: int) -> list[Tensor]:
    """Outputs k and n - k share their sums of cosines and of sines."""
    count, halfway = len(xs), range(1, len(xs) // 2 + 1)
    sums, differences = [xs[j] + xs[-j] for j in halfway], [xs[j] - xs[-j] for j in halfway]
    outputs = [sum(sums, xs[0])] * count
    for k in halfway:
        roots = roots_of_unity(k * np.array(halfway), count, 1)
        cosines = sum((x * float(root.real) for x, root in zip(sums, roots, strict=True)), xs[0])
        first, *others = (x * float(root.imag) for x, root in zip(differences, roots, strict=True))
        outputs[k], outputs[-k] = _plus_and_minus(cosines, sum(others, first), sign)
    return outputs
