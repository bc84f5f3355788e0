"""Ops that give random bits."""

from __future__ import annotations

from tensorkiln.base.dtypes import DType, unsigned
from tensorkiln.frontend.ops.bits import reinterpret
from tensorkiln.frontend.ops.random_bits import joined, philox_bits, threefry, threefry_bits
from tensorkiln.frontend.ops.tensor import Tensor, stack
from tensorkiln.frontend.reading.program import Instruction
from tensorkiln.frontend.refusals import UnsupportedError
from tensorkiln.frontend.translator import Rules, Translator

RULES = Rules()


@RULES.add("rng_bit_generator", "@stablehlo.dynamic_rng_bit_generator")
def rng_bit_generator(translator: Translator, op: Instruction, state: Tensor, *sizes: Tensor) -> list[Tensor]:
    dtype, declared = op.types[1].dtype, op.types[1].shape
    shape = tuple(translator.indices(sizes[0])) if sizes else declared
    if (state.dtype.bits, state.shape) not in ((64, (2,)), (64, (3,)), (32, (4,)), (32, (6,))):
        raise UnsupportedError("its state must be two or three 64-bit words")
    is_split = state.dtype.bits == 32
    words = reinterpret(state.reshape([state.shape[0] // 2, 2]) if is_split else state, DType.U64)
    generate = threefry_bits if op.choice("rng_algorithm") == "THREE_FRY" else philox_bits
    following, bits = generate(
        [words.take(0, i) for i in range(2 if words.shape == (2,) else 3)], shape, dtype.bits == 64
    )
    bits = (bits & 1).to(dtype) if dtype is DType.BOOL else bits.to(unsigned(dtype.bits)).bitcast(dtype)
    return [reinterpret(stack(following, 0), state.dtype).reshape(state.shape), bits]


@RULES.add("@cu_threefry2x32_ffi", "@hip_threefry2x32_ffi")
def threefry_kernel(translator: Translator, op: Instruction, *words: Tensor) -> list[Tensor]:
    return list(threefry(joined(*words[:2]), joined(*words[2:])))
