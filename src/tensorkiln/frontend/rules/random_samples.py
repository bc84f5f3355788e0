"""`rng`, whose state the specification leaves open.

A compiled program keeps nothing between calls, so each call draws the same numbers. Within a call, each
op has its own stream, and each trip of a loop its own key.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.ops.random_bits import fraction_of, wide_bits
from tensorkiln.frontend.ops.tensor import Tensor, full, stack, where
from tensorkiln.frontend.reading.program import Instruction, Program
from tensorkiln.frontend.translator import Rules, Translator
from tensorkiln.ir.index import Shape

RULES = Rules()

_KEY, _STREAMS = "the key of rng", "the streams of rng"  # In the translator's cache.
_STREAM_BITS = 44  # A stream is as long as the largest tensor.


def is_drawn_within(program: Program, op: Instruction) -> bool:
    return program.holds(op.blocks, lambda inner: inner.name in RULES)


@contextmanager
def keyed_by(translator: Translator, key: Tensor | None) -> Iterator[None]:
    outer = translator.cache.get(_KEY)
    translator.cache[_KEY] = outer if key is None else key
    try:
        yield
    finally:
        translator.cache[_KEY] = outer


def draw(translator: Translator, shape: Shape) -> Tensor:
    """64 bits for each element, from a stream that nothing else uses."""
    key = translator.cache.get(_KEY)
    stream = next(translator.cache.setdefault(_STREAMS, itertools.count()))
    start = full(translator.builder, (), (stream << _STREAM_BITS) % 2**64, DType.U64)
    return wide_bits(start.like(0) if key is None else key, start, shape)


@RULES.add("rng")
def rng(translator: Translator, op: Instruction, first: Tensor, second: Tensor, sizes: Tensor) -> Tensor:
    shape = tuple(translator.indices(sizes))
    bits, a, b = draw(translator, shape), first.widened(), second.widened()
    if not op.dtype.is_float:
        a, b = (x.to(DType.I64).bitcast(DType.U64) for x in (a, b))
        return (a + bits.apply("rem", (b - a).apply("max", 1))).to(op.dtype)
    fraction = fraction_of(bits, a.dtype)
    if op.choice("rng_distribution") == "NORMAL":  # Box and Muller's transform.
        angle = 2 * math.pi * fraction_of(draw(translator, shape), a.dtype)
        return (a + b * (-2 * (1 - fraction).apply("log")).apply("sqrt") * angle.apply("cos")).to(op.dtype)
    samples = (a * (1 - fraction) + b * fraction).to(op.dtype)
    return where((samples.widened() >= a) & (samples.widened() < b), samples, first)  # Despite rounding.


@RULES.add("mhlo.xla.rng_get_and_update_state")
def expanded_rng_state(translator: Translator, op: Instruction) -> Tensor:
    return stack([draw(translator, ()), draw(translator, ())], 0)
