"""Counter-based random bits (Salmon et al., 2011), laid out so that a state gives JAX's bits."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.ops.tensor import Tensor, stack
from tensorkiln.ir.index import Index, Shape, bounds, ceil_divide, product

_THREEFRY_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_THREEFRY_PARITY = 0x1BD11BDA
_PHILOX_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_PHILOX_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def _halves(x: Tensor) -> list[Tensor]:
    return [x.to(DType.U32), (x >> 32).to(DType.U32)]


def joined(low: Tensor, high: Tensor) -> Tensor:
    return low.to(DType.U64) | high.to(DType.U64) << 32


def _counting(start: Tensor, count: Index) -> tuple[Tensor, Tensor]:
    """`count` successive counters, and the one after them."""
    builder = start.builder
    steps, total = builder.iota([count], 0, DType.U64), builder.size(count, DType.U64)
    return start + Tensor(builder, steps), start + Tensor(builder, total)


def threefry(key: Tensor, counters: Tensor) -> tuple[Tensor, Tensor]:
    keys, (x, y) = _halves(key), _halves(counters)
    keys.append(keys[0] ^ keys[1] ^ _THREEFRY_PARITY)
    x, y = x + keys[0], y + keys[1]
    for group in range(1, 6):
        for rotation in _THREEFRY_ROTATIONS[(group - 1) % 2]:
            x = x + y
            y = (y << rotation | y >> 32 - rotation) ^ x
        x, y = x + keys[group % 3], y + (keys[(group + 1) % 3] + group)
    return x, y


def wide_bits(key: Tensor, counter: Tensor, shape: Shape) -> Tensor:
    return threefry_bits([key, counter], shape, is_wide=True)[1]


def threefry_bits(state: Sequence[Tensor], shape: Shape, is_wide: bool) -> tuple[list[Tensor], Tensor]:
    key, counter = state[:2]
    if is_wide:
        counters, following = _counting(counter, product(shape))
        return [key, following, *state[2:]], joined(*threefry(key, counters)).reshape(shape)
    # The two words of a block are neighbours along the first even axis, or else the longest.
    sizes = shape or (1,)
    evens = [axis for axis, size in enumerate(sizes) if size % 2 == 0]
    axis = evens[0] if evens else max(range(len(sizes)), key=lambda i: bounds(sizes[i])[1])
    before, half, after = sizes[:axis], ceil_divide(sizes[axis], 2), sizes[axis + 1 :]
    counters, following = _counting(counter, product((*before, half, *after)))
    words = stack([word.reshape((*before, half, *after)) for word in threefry(key, counters)], axis + 1)
    bits = words.reshape((*before, 2 * half, *after)).slice(axis, 0, sizes[axis]).reshape(shape)
    return [key, following, *state[2:]], bits


def philox_bits(state: Sequence[Tensor], shape: Shape, is_wide: bool) -> tuple[list[Tensor], Tensor]:
    key, low, high = state[0], state[1], state[2 % len(state)]
    per_block = 2 if is_wide else 4
    blocks = ceil_divide(product(shape), per_block)
    counters, following = _counting(low, blocks)
    words, keys = [*_halves(counters), *_halves(high + (counters < low).to(DType.U64))], _halves(key)
    for _ in range(10):
        (low_0, high_0), (low_2, high_2) = (
            _halves(word.to(DType.U64) * factor)
            for word, factor in zip(words[::2], _PHILOX_MULTIPLIERS, strict=True)
        )
        words = [high_2 ^ words[1] ^ keys[0], low_2, high_0 ^ words[3] ^ keys[1], low_0]
        keys = [part + step for part, step in zip(keys, _PHILOX_KEY_STEPS, strict=True)]
    words = [joined(*words[:2]), joined(*words[2:])] if is_wide else words
    bits = stack(words, 1).reshape([blocks * per_block]).slice(0, 0, product(shape)).reshape(shape)
    return [key, following, high + (following < low).to(DType.U64)][: len(state)], bits


def fraction_of(bits: Tensor, dtype: DType) -> Tensor:
    """Uniform in [0, 1)."""
    digits = 53 if dtype is DType.F64 else 24
    return (bits >> 64 - digits).to(dtype) * 2.0**-digits
