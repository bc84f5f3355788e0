"""Packs the last axis of a tensor into words, and quantises it on the way.

A sum may be taken in any order, so a word takes one number from each quarter of its group. Packing is then
shifts of whole vectors, with no shuffles.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tensorkiln.base.dtypes import DType, unsigned
from tensorkiln.ir.graph import Reduce, Type, Value
from tensorkiln.ir.graph_builder import GraphBuilder
from tensorkiln.ir.index import Index
from tensorkiln.ir.opcodes import Opcode
from tensorkiln.ir.words import Words

_WORD_BITS = 32
# In its sum with a small number, that is rounded, and is the low bits.
_ROUNDER = 1.5 * 2**23
_LEAST_PEAK = 2.0**-100
# The codes that a group's largest weight may be given, of which the one with the least error is taken.
_NIBBLE_PEAKS = (-8, -7, -7.5, -8.5)


def in_groups(b: GraphBuilder, x: Value, size: int) -> Value:
    """The last axis as two, padded with zeros."""
    *others, length = x.shape
    x = b.pad(x, b.full((), 0, x.dtype), [0] * x.rank, [*[0] * len(others), -length % size])
    return b.reshape(x, [*others, x.shape[-1] // size, size])


def fold_last(b: GraphBuilder, x: Value, opcode: Opcode, initial: float = 0) -> Value:
    region = b.region([Type(x.dtype, ())] * 2, lambda first, second: [b.apply(opcode, first, second)])
    operands = [x, b.full((), initial, x.dtype)]
    op = Reduce((x.rank - 1,), commutative=True)
    return b.emit(op, operands, [Type(x.dtype, x.shape[:-1])], [region])[0]


def spread(b: GraphBuilder, x: Value, shape: Sequence[Index]) -> Value:
    """Along further axes."""
    return b.broadcast(x, shape, range(x.rank))


def _parts(b: GraphBuilder, x: Value, count: int) -> list[Value]:
    *others, length = x.shape
    size, zeros = length // count, [0] * len(others)
    return [b.slice(x, [*zeros, n * size], [*others, (n + 1) * size]) for n in range(count)]


def _shifts(count: int) -> range:
    return range(0, _WORD_BITS, _WORD_BITS // count)


def _joined(b: GraphBuilder, fields: Sequence[Value]) -> Value:
    pairs = zip(fields, _shifts(len(fields)), strict=True)
    shifted = (b.apply("shift_left", x, shift) if shift else x for x, shift in pairs)
    return functools.reduce(functools.partial(b.apply, "add"), shifted)


def as_words(b: GraphBuilder, x: Value, bits: int) -> Value:
    """Each element has its field in its own low bits, and no others."""
    parts = _parts(b, b.bitcast(x, unsigned(x.dtype.bits)), _WORD_BITS // bits)
    return _joined(b, [b.convert(part, DType.U32) for part in parts])


def sums_of_bytes(b: GraphBuilder, words: Value) -> Value:
    """For each group, of signed ones."""
    x = b.bitcast(words, DType.I32)
    raised = (b.apply("shift_left", x, shift) if shift else x for shift in _shifts(4))
    fields = (b.apply("shift_right_arithmetic", each, 24) for each in raised)
    return fold_last(b, functools.reduce(functools.partial(b.apply, "add"), fields), "add")


def quantize_activations(b: GraphBuilder, x: Value) -> tuple[Value, Value]:
    """Words of signed bytes, and each group's scale. A NaN or an infinity shows in the scale."""
    # As integers, magnitudes have a maximum that costs one instruction.
    magnitudes = b.apply("and", b.bitcast(x, DType.I32), DType.I32.limits[1])
    peak = b.bitcast(fold_last(b, magnitudes, "max"), DType.F32)
    factor = b.apply("div", 127, b.apply("max", peak, _LEAST_PEAK))
    parts = _parts(b, x, 4)
    fields = [b.apply("fma", part, spread(b, factor, part.shape), _ROUNDER + 128) for part in parts]
    excess = sum((0x4B400000 << shift) for shift in _shifts(4))  # The rounder's own bits.
    words = b.apply("sub", _joined(b, [b.bitcast(each, DType.U32) for each in fields]), excess)
    return b.apply("xor", words, 0x80808080), b.apply("mul", peak, 1 / 127)


def _codes(b: GraphBuilder, x: Value, scale: Value, low: int, high: int) -> Value:
    factor = b.apply("select", b.apply("gt", b.apply("abs", scale), _LEAST_PEAK), b.apply("div", 1, scale), 0)
    steps = b.apply("round_even", b.apply("mul", x, spread(b, factor, x.shape)))
    return b.apply("min", b.apply("max", steps, low), high)


def quantize_to_bytes(b: GraphBuilder, x: Value) -> tuple[Value, Value]:
    """Words, and each group's scale as a bf16, which is rounded up so that the largest weight has a code."""
    scale = b.convert(b.apply("mul", fold_last(b, b.apply("abs", x), "max"), (1 + 2**-8) / 127), DType.BF16)
    codes = b.apply("add", _codes(b, x, b.convert(scale, DType.F32), -127, 127), Words.BYTES.zero)
    return as_words(b, b.convert(codes, DType.U8), 8), scale


def quantize_to_nibbles(b: GraphBuilder, x: Value) -> tuple[Value, Value]:
    """Words, and each group's scale as a bf16. Its sign gives the largest weight the extra code, -8."""
    least, most = fold_last(b, x, "min"), fold_last(b, x, "max")
    peak = b.apply("select", b.apply("gt", b.apply("neg", least), most), least, most)
    best = fit = None
    for code in _NIBBLE_PEAKS:
        codes = _codes(b, x, b.apply("div", peak, code), -8, 7)
        along, length = (fold_last(b, b.apply("mul", codes, y), "add") for y in (x, codes))
        scale = b.apply("div", along, b.apply("max", length, 1))  # By least squares.
        gain = b.apply("mul", scale, along)
        best = (
            scale if best is None or fit is None else b.apply("select", b.apply("gt", gain, fit), scale, best)
        )
        fit = gain if fit is None else b.apply("max", gain, fit)
    assert best is not None
    scale = b.convert(best, DType.BF16)
    codes = b.apply("add", _codes(b, x, b.convert(scale, DType.F32), -8, 7), Words.NIBBLES.zero)
    return as_words(b, b.convert(codes, DType.U8), 4), scale


def unpacked(b: GraphBuilder, words: Value, kind: Words) -> Value:
    """The numbers of right words, as f32, in their first order."""
    *others, count = words.shape
    fields = 8 if kind is Words.NIBBLES else 4
    shape = [*others, fields, count]
    shift = b.apply("mul", b.iota(shape, len(others), DType.U32), _WORD_BITS // fields)
    copies = b.broadcast(words, shape, [*range(len(others)), len(others) + 1])
    codes = b.apply("and", b.apply("shift_right_logical", copies, shift), 2 * kind.zero - 1)
    numbers = b.apply("sub", b.bitcast(codes, DType.I32), kind.zero)
    return b.reshape(b.convert(numbers, DType.F32), [*others, fields * count])
