"""Sizes that outgrow a GPU's cache and its cost of launching. They are too slow for the CPU's suite.

Given float64 arguments, each of the narrow workloads' functions computes its own reference.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.workloads import dense, reductions, streaming
from benchmarks.workloads.program import Program, Random, Workloads, normal

TYPES = {"bf16": jnp.bfloat16, "f16": jnp.float16, "int8": jnp.int8, "f32": jnp.float32}
# One rounding of the result, and a little for sums in float32.
_TOLERANCES = {"bf16": 2**-8 + 1e-4, "f16": 2**-11 + 1e-4, "int8": 0.0, "f32": 2e-5}
_GROUPS = {"int8": 128, "int4": 32}
_PERIOD = 1_000_003  # Drawing every element would take seconds. A prime, so that no two rows are alike.


@dataclass(frozen=True)
class Narrow(Program):
    # Given the module `torch` and the arguments as tensors, returns the call of the vendor's library.
    in_torch: Callable[..., Callable[[], Any]] | None = None
    options: dict[str, Any] = field(default_factory=dict)  # For `tk.compile`.


@dataclass(frozen=True)
class Ordered(Program):
    # The same function for XLA, whose own reductions may swap their operands.
    in_order: Callable[..., Any] | None = None


def for_xla(program: Program) -> Callable[..., Any]:
    return getattr(program, "in_order", program.function)


def _draw(random: Random, kind: str, *shape: int, scale: float = 1.0) -> np.ndarray:
    count = min(_PERIOD, int(np.prod(shape)))
    start = random.integers(-128, 128, count) if kind == "int8" else normal(random, count, scale=scale)
    return np.resize(start.astype(TYPES[kind]), shape)


def _wide(x: jax.Array) -> Any:
    return jnp.int32 if x.dtype == jnp.int8 else jnp.promote_types(x.dtype, jnp.float32)


def matmul(kind: str, layout: str, sizes: tuple[int, ...], random: Random) -> Program:
    """The sizes are any batch, then rows, terms and columns. A "t" in the layout transposes that operand."""
    *batch, rows, terms, columns = sizes
    shapes = [
        x[:: -1 if how == "t" else 1]
        for x, how in zip([(rows, terms), (terms, columns)], layout, strict=True)
    ]
    axes = list(range(len(batch)))
    summed = [len(batch) + (layout[0] == "n")], [len(batch) + (layout[1] == "t")]

    def function(a, b):
        result = jnp.int32 if a.dtype == jnp.int8 else a.dtype
        return jax.lax.dot_general(a, b, (summed, (axes, axes)), preferred_element_type=result)

    def in_torch(torch, *operands):
        a, b = (x.mT if how == "t" else x for x, how in zip(operands, layout, strict=True))
        return partial(torch._int_mm if kind == "int8" else torch.matmul, a, b)

    has_peer = kind != "int8" or (rows > 16 and terms % 8 == columns % 8 == 0)
    arguments = tuple(_draw(random, kind, *batch, *shape) for shape in shapes)
    return Narrow(function, arguments, _TOLERANCES[kind], in_torch=in_torch if has_peer else None)


def matmul_gelu(kind: str, sizes: tuple[int, ...], random: Random) -> Program:
    rows, terms, columns = sizes

    def function(x, matrix, bias):
        return jax.nn.gelu(jnp.matmul(x, matrix, preferred_element_type=_wide(x)) + bias).astype(x.dtype)

    def in_torch(torch, x, matrix, bias):
        return partial(torch._addmm_activation, bias, x, matrix, use_gelu=True)

    matrix = _draw(random, kind, terms, columns, scale=terms**-0.5)
    arguments = _draw(random, kind, rows, terms), matrix, _draw(random, kind, columns)
    return Narrow(function, arguments, _TOLERANCES[kind], in_torch=in_torch)


def convolution(kind: str, sizes: tuple[int, ...], random: Random) -> Program:
    def function(x, kernel):
        result, layouts = jnp.int32 if x.dtype == jnp.int8 else x.dtype, ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(
            x, kernel, (1, 1), "SAME", dimension_numbers=layouts, preferred_element_type=result
        )

    def in_torch(torch, x, kernel):
        kernel = kernel.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
        return partial(torch.nn.functional.conv2d, x.permute(0, 3, 1, 2), kernel, padding=1)

    arguments = _draw(random, kind, *sizes), _draw(random, kind, 3, 3, sizes[-1], sizes[-1])
    return Narrow(function, arguments, _TOLERANCES[kind], in_torch=in_torch)


def causal_attention(kind: str, sizes: tuple[int, ...], random: Random) -> Program:
    _, length, depth = sizes

    def function(query, key, value):
        scores = jnp.einsum("hqd,hkd->hqk", query, key, preferred_element_type=_wide(query)) / depth**0.5
        scores = jnp.where(jnp.tril(jnp.ones((length, length), bool)), scores, -jnp.inf)
        return jnp.einsum("hqk,hkd->hqd", jax.nn.softmax(scores).astype(value.dtype), value)

    def in_torch(torch, *operands):
        attend = torch.nn.functional.scaled_dot_product_attention
        return partial(attend, *(x[None] for x in operands), is_causal=True)

    # The shares are rounded too, and their errors add up.
    arguments = tuple(_draw(random, kind, *sizes) for _ in range(3))
    return Narrow(function, arguments, 3 * _TOLERANCES[kind], in_torch=in_torch)


def grouped_attention(kind: str, sizes: tuple[int, ...], random: Random) -> Program:
    """Several heads of queries share each head of keys. One query, as in decoding, sees every key."""
    heads, shared, queries, keys, depth = sizes

    def function(query, key, value):
        query = query.reshape(shared, -1, queries, depth)
        scores = jnp.einsum("hgqd,hkd->hgqk", query, key, preferred_element_type=_wide(query)) / depth**0.5
        if queries > 1:
            scores = jnp.where(jnp.tril(jnp.ones((queries, keys), bool)), scores, -jnp.inf)
        shares = jax.nn.softmax(scores).astype(value.dtype)
        return jnp.einsum("hgqk,hkd->hgqd", shares, value).reshape(heads, queries, depth)

    def in_torch(torch, *operands):
        attend = torch.nn.functional.scaled_dot_product_attention
        return partial(attend, *(x[None] for x in operands), is_causal=queries > 1, enable_gqa=True)

    cache = (_draw(random, kind, shared, keys, depth) for _ in range(2))
    arguments = _draw(random, kind, heads, queries, depth), *cache
    return Narrow(function, arguments, 3 * _TOLERANCES[kind], in_torch=in_torch)


def matmul_tf32(sizes: tuple[int, ...], random: Random) -> Program:
    def in_torch(torch, a, b):
        torch.backends.cuda.matmul.allow_tf32 = True
        return partial(torch.matmul, a, b)

    program = matmul("f32", "nn", sizes, random)
    return Narrow(jnp.matmul, program.arguments, 2**-8, in_torch=in_torch, options={"precision": "tf32"})


def _codes(kind: str, random: Random, *shape: int) -> np.ndarray:
    most = 127 if kind == "int8" else 7
    return np.resize(random.integers(-most, most + 1, _PERIOD, np.int8), shape)


def _packed_bytes(kind: str, rows: int, terms: int, columns: int) -> int:
    """The codes, a bf16 scale for each group, and the bf16 operand and result."""
    codes = terms * columns // (1 if kind == "int8" else 2)
    return codes + 2 * (terms // _GROUPS[kind] * columns + rows * (terms + columns))


def quantized(kind: str, sizes: tuple[int, ...], random: Random) -> Program:
    """The weights are whole numbers that span each group's range, so quantising loses next to nothing."""
    rows, terms, columns = sizes
    codes = _codes(kind, random, terms, columns)
    codes[::32] = 127 if kind == "int8" else -8
    arguments = _draw(random, "bf16", rows, terms), codes.astype(jnp.bfloat16)
    options = {"quantize": kind, "external_weights": ["weights"]}
    traffic = _packed_bytes(kind, *sizes)
    return Narrow(lambda x, weights: x @ weights, arguments, 2**-6, traffic=traffic, options=options)


def dequantized(kind: str, sizes: tuple[int, ...], random: Random) -> Program:
    """The program scales its own codes, by powers of two, which round nothing."""
    rows, terms, columns = sizes
    groups = terms // _GROUPS[kind]

    def function(x, codes, scales):
        return x @ (codes.astype(x.dtype).reshape(groups, -1, columns) * scales[:, None]).reshape(terms, -1)

    scales = (2.0 ** random.integers(-6, -3, (groups, columns))).astype(jnp.bfloat16)
    arguments = _draw(random, "bf16", rows, terms), _codes(kind, random, terms, columns).astype(kind), scales
    options, traffic = {"external_weights": ["codes", "scales"]}, _packed_bytes(kind, *sizes)
    return Narrow(function, arguments, _TOLERANCES["bf16"], traffic=traffic, options=options)


def dequantized_pairs(kind: str, sizes: tuple[int, ...], random: Random) -> Program:
    """As checkpoints hold 4-bit codes: two to a byte, along the sum, with 8 added."""
    plain = dequantized(kind, sizes, random)
    x, codes, scales = plain.arguments

    def function(x, codes, scales):
        pairs = codes.astype(jnp.uint8)
        return plain.function(x, jnp.stack([pairs & 15, pairs >> 4], 1).astype(x.dtype) - 8, scales)

    raised = (codes.astype(np.int8) + 8).view(np.uint8)
    return replace(plain, function=function, arguments=(x, raised[::2] | raised[1::2] << 4, scales))


def composed(keeps_all: bool, rows: int, length: int, random: Random) -> Program:
    """Composes maps `x -> a * x + b` modulo 2^16, one to a word: exact, associative, not commutative."""

    def then(f, g):
        return (f >> 16) * (g >> 16) << 16 | (f * (g >> 16) + g) & 0xFFFF

    def function(maps):
        if keeps_all:
            return jax.lax.reduce_window(maps, identity, then, (1, length), (1, 1), [(0, 0), (length - 1, 0)])
        return jax.lax.reduce(maps, identity, then, [1])

    def in_order(maps):
        if keeps_all:
            return jax.lax.associative_scan(then, maps, axis=1)
        while maps.shape[1] > 1:
            maps = then(maps[:, ::2], maps[:, 1::2])
        return maps[:, 0]

    identity = np.uint32(1 << 16)
    maps = random.integers(0, 1 << 32, (rows, length), np.uint32) | identity  # An odd `a` forgets nothing.
    return Ordered(function, (maps,), in_order=in_order)


def gated(kind: str, sizes: tuple[int, ...], random: Random) -> Program:
    def function(gate, x):
        return (jax.nn.silu(gate.astype(_wide(x))) * x).astype(x.dtype)

    return Narrow(function, (_draw(random, kind, *sizes), _draw(random, kind, *sizes)), _TOLERANCES[kind])


def _narrow(build: Callable[..., Program], kinds: str, *sizes: int, layout: str = "") -> Workloads:
    title = f"{layout and layout + '_'}{'x'.join(map(str, sizes))}"
    given = (layout, sizes) if layout else (sizes,)
    return {f"{build.__name__}_{kind}/{title}": partial(build, kind, *given) for kind in kinds.split()}


NARROW: Workloads = {
    **_narrow(matmul, "bf16 f16 int8", 8192, 8192, 8192, layout="nn"),
    **_narrow(matmul, "bf16 f16 int8", 4096, 4096, 4096, layout="nn"),
    **_narrow(matmul, "bf16 f16 int8", 4096, 4096, 4096, layout="nt"),
    **_narrow(matmul, "bf16 int8", 4096, 4096, 4096, layout="tn"),
    **_narrow(matmul, "bf16 int8", 4096, 4096, 4096, layout="tt"),
    **_narrow(matmul, "bf16 f16", 32, 1024, 512, 1024, layout="nn"),
    **_narrow(matmul, "bf16 f16 int8", 3001, 2003, 4099, layout="nn"),
    **_narrow(matmul, "bf16 f16 int8", 16, 4096, 4096, layout="nn"),
    **_narrow(matmul_gelu, "bf16 f16", 4096, 1024, 4096),
    **_narrow(convolution, "bf16 f16", 32, 56, 56, 128),
    **_narrow(causal_attention, "bf16 f16 f32", 32, 2048, 64),
    **_narrow(causal_attention, "bf16 f32", 16, 2048, 128),
    **_narrow(grouped_attention, "bf16 f32", 32, 8, 2048, 2048, 128),
    **_narrow(grouped_attention, "bf16 f32", 32, 8, 1, 32768, 128),
    "matmul_tf32/4096x4096x4096": partial(matmul_tf32, (4096, 4096, 4096)),
    **_narrow(quantized, "int8 int4", 1, 8192, 16384),
    **_narrow(quantized, "int8 int4", 4, 8192, 16384),
    **_narrow(dequantized, "int8 int4", 1, 8192, 16384),
    **_narrow(dequantized, "int8 int4", 4, 8192, 16384),
    **_narrow(dequantized_pairs, "int4", 1, 8192, 16384),
    **_narrow(dequantized_pairs, "int4", 4, 8192, 16384),
    **_narrow(gated, "bf16", 16384, 4096),
    **_narrow(matmul, "bf16 int8", 136, 264, 200, layout="nt"),  # These are small enough for the simulator.
    **_narrow(grouped_attention, "bf16 f32", 4, 2, 136, 136, 64),
    **_narrow(quantized, "int8 int4", 4, 256, 192),
    **_narrow(dequantized, "int8 int4", 4, 256, 192),
    **_narrow(dequantized_pairs, "int4", 4, 256, 192),
}

WORKLOADS: Workloads = NARROW | {
    "tanh/8192x4096": partial(streaming.tanh, (8192, 4096)),
    "bias_gelu/8192x4096": partial(streaming.bias_gelu, 8192, 4096),
    "transpose_add/8192x4096": partial(streaming.transpose_add, 8192, 4096),
    "softmax/32768x1024": partial(reductions.softmax, 32768, 1024),
    "layer_norm/32768x768": partial(reductions.layer_norm, 32768, 768),
    "column_statistics/32768x1024": partial(reductions.column_statistics, 32768, 1024),
    "matmul/4096x1024x4096": partial(dense.matmul, (4096, 1024), (1024, 4096)),
    "composed_reduction/4x4194304": partial(composed, False, 4, 1 << 22),
    "composed_scan/4x4194304": partial(composed, True, 4, 1 << 22),
    "composed_reduction/3x16384": partial(composed, False, 3, 1 << 14),
    "composed_scan/3x10007": partial(composed, True, 3, 10007),
}
