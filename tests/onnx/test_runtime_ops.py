"""Quantised models, and ONNX Runtime's own ops, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import tensorkiln as tk
from tests.onnx.support import check, floats, integers, parse, reference

SIZES = [[(2, 5, 32)], [(1, 1, 32)]]
QUANTIZED = "q = QuantizeLinear(x, s, z)"
# With round scales, many values would lie halfway between two codes, where either is right.
COMMON = {
    **{
        "s": np.float32(0.030713),
        "t": np.float32(0.113171),
        "z": np.uint8(120),
        "v": (32,),
        "u": (32,),
        "m": (32, 8),
    },
    **{"c": (8,), "k": integers(np.int8, -60, 60, 32, 8), "kz": integers(np.int8, -3, 3, 8)},
    "ks": abs(floats(8)) / 50,
}
FOUR_BITS = {"p": integers(np.uint8, 0, 256, 8, 2, 8), "ps": (16,)}
ON_SEQUENCES = {
    "QDQ by axis": (
        f"{QUANTIZED}  d = DequantizeLinear(q, s, z)  w = DequantizeLinear(k, ks, kz)  y = MatMul(d, w)",
        {},
    ),
    "blocks of 4 bits": (
        "w = DequantizeLinear<axis = 0, block_size = 12>(n, ns, nz)  y = MatMul(x, w)",
        {
            "n": integers(ml_dtypes.int4, -8, 8, 32, 8),
            "ns": (3, 8),
            "nz": integers(ml_dtypes.int4, -8, 8, 3, 8),
        },
    ),
    "MatMulInteger": ("q, a, b = DynamicQuantizeLinear(x)  y = MatMulInteger(q, k, b, kz)", {}),
    "QLinearMatMul": (f"{QUANTIZED}  y = QLinearMatMul(q, s, z, k, ks, kz, t, z)", {}),
    "DynamicQuantizeMatMul": ("y = com.microsoft.DynamicQuantizeMatMul(x, k, ks, kz, c)", {}),
    "MatMulIntegerToFloat": (
        f"{QUANTIZED}  y = com.microsoft.MatMulIntegerToFloat(q, k, s, ks, z, kz, c)",
        {},
    ),
    "QGemm": (
        f"{QUANTIZED}  f = Flatten<axis = 2>(q)  y = com.microsoft.QGemm(f, s, z, k, ks, kz, b, t, z)",
        {"b": integers(np.int32, -99, 99, 8)},
    ),
    "QLinearAdd and others": (
        f"""{QUANTIZED}  a = com.microsoft.QLinearSigmoid(q, s, z, s, z)
        b = com.microsoft.QLinearAdd(q, s, z, a, s, z, t, z)
        d = com.microsoft.QLinearMul(q, s, z, b, t, z, t, z)
        y = com.microsoft.QLinearConcat<axis = 1>(t, z, d, t, z, q, s, z)""",
        {},
    ),
    "QLinearSoftmax": (
        f"{QUANTIZED}  y = com.microsoft.QLinearSoftmax<axis = 2, opset = 13>(q, s, z, step, zero)",
        {"step": np.float32(1 / 256), "zero": np.uint8(0)},
    ),
    "MatMulNBits": ("y = com.microsoft.MatMulNBits<K = 32, N = 8, block_size = 16>(x, p, ps)", FOUR_BITS),
    "MatMulNBits with zero points and a partial block": (
        "y = com.microsoft.MatMulNBits<K = 32, N = 8, block_size = 64>(x, p, c, pz, , c)",
        {"p": integers(np.uint8, 0, 256, 8, 1, 32), "pz": integers(np.uint8, 0, 256, 8)},
    ),
    "FusedMatMul": ("y = com.microsoft.FusedMatMul<transB = 1, alpha = 0.3>(x, x)", {}),
    "activations": (
        """a = com.microsoft.Gelu(x)  b = com.microsoft.BiasGelu(a, v)  d = com.microsoft.FastGelu(b, u)
        y = com.microsoft.QuickGelu(d)""",
        {},
    ),
    "normalisations": (
        """a = SimplifiedLayerNormalization(x, v)  b = com.microsoft.SkipLayerNormalization(x, a, v, u, v)
        d, , , e = com.microsoft.SkipSimplifiedLayerNormalization(b, x, u)  y = Add(d, e)""",
        {},
    ),
    "causal Attention": (
        "y = com.microsoft.Attention<num_heads = 2, unidirectional = 1>(x, w, b)",
        {"w": floats(32, 24) / 5, "b": (24,)},
    ),
    "RotaryEmbedding": (
        "y = com.microsoft.RotaryEmbedding<interleaved = 1>(x, at, cosines, sines)",
        {"at": [2], "cosines": (9, 4), "sines": floats(9, 4) / 2},
    ),
}


@pytest.mark.parametrize("name", ON_SEQUENCES)
def test_on_sequences(name):
    nodes, own = ON_SEQUENCES[name]
    check(parse(f"(float[i, j, 32] x) => (y) {{ {nodes} }}", 21, **COMMON | own), *SIZES, tolerance=1e-4)


@pytest.mark.parametrize("name", ["blocks of 4 bits", "MatMulInteger", "MatMulNBits"])
def test_quantized_weights_may_be_external(name, tmp_path):
    nodes, own = ON_SEQUENCES[name]
    model = parse(f"(float[i, j, 32] x) => (y) {{ {nodes} }}", 21, **COMMON | own)
    tk.compile(model, external_weights=True).save(tmp_path / "m.kiln")
    weights = {x.name: onnx.numpy_helper.to_array(x) for x in model.graph.initializer}
    x = floats(2, 3, 32)
    np.testing.assert_allclose(
        tk.load(tmp_path / "m.kiln", weights=weights)(x), reference(model)(x), atol=1e-4
    )


def test_quantized_convolutions():
    text = """(uint8[b, 4, h, w] x) => (y, sums, means) {
        y = QLinearConv<pads = [1, 1, 1, 1], group = 2>(x, s, z, k, ks, kz, t, z, bias)
        sums = ConvInteger<pads = [2, 0, 1, 1], group = 2>(x, u, z, z)
        means = com.microsoft.QLinearGlobalAveragePool(x, s, z, t, z)
    }"""
    own = {"k": integers(np.int8, -60, 60, 8, 2, 3, 3), "u": integers(np.uint8, 0, 256, 8, 2, 3, 3)}
    own |= {"kz": np.zeros(8, np.int8), "bias": integers(np.int32, -999, 999, 8)}
    check(parse(text, 13, **COMMON | own), [integers(np.uint8, 0, 256, 2, 4, 6, 5)])


@pytest.mark.parametrize(
    ("codes", "zeros"),
    [
        (integers(ml_dtypes.uint4, 0, 16, 7, 32), integers(ml_dtypes.uint4, 0, 16, 7, 2)),
        (integers(ml_dtypes.int4, -8, 8, 7, 32), None),
        (integers(ml_dtypes.uint4, 0, 16, 7, 32), None),
        (integers(np.uint8, 0, 256, 7, 16), integers(np.uint8, 0, 256, 7, 1)),
        (integers(np.uint8, 0, 256, 7, 16), None),
    ],
)
def test_a_quantized_embedding(codes, zeros):
    more = {} if zeros is None else {"z": zeros}
    node = f"y = com.microsoft.GatherBlockQuantized<block_size = 16>(codes, at, s{', z' * len(more)})"
    model = parse(f"(int64[b, n] at) => (y) {{ {node} }}", 21, codes=codes, s=(7, 2), **more)
    check(model, [integers(np.int64, -7, 7, 2, 3)])


def test_a_fused_encoder():
    text = """(int32[b, n] tokens, int32[b, n] kinds, int32[b, n] mask) => (y, z, again) {
        x, lengths = com.microsoft.EmbedLayerNormalization(tokens, kinds, words, places, segments, v, v, mask)
        y = com.microsoft.Attention<num_heads = 2>(x, w, bias, lengths)
        z = com.microsoft.Attention<num_heads = 2, qkv_hidden_sizes = [6, 6, 12]>(x, w, bias, mask)
        again = com.microsoft.MultiHeadAttention<num_heads = 4>(x, y, x, bias, mask)
    }"""
    model = parse(text, words=(9, 8), places=(6, 8), segments=(2, 8), v=(8,), w=floats(8, 24) / 3, bias=(24,))
    mask = np.int32([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0]])
    check(model, [integers(np.int32, 0, 9, 2, 5), integers(np.int32, 0, 2, 2, 5), mask], tolerance=1e-4)


def test_attention_with_a_past():
    text = """(float[b, n, 8] x, float[b, 2, p, 4] k, float[b, 2, p, 4] v) => (y, keys, values) {
        y, keys, values = com.microsoft.MultiHeadAttention<num_heads = 2, unidirectional = 1>(
            x, x, x, , , , k, v)
    }"""
    check(parse(text), [(2, 3, 8), (2, 2, 4, 4), (2, 2, 4, 4)], [(1, 1, 8), (1, 2, 5, 4), (1, 2, 5, 4)])


@pytest.mark.parametrize("attributes", ["do_rotary = 1", "local_window_size = 2, softcap = 1.5"])
def test_grouped_queries_with_a_growing_cache(attributes):
    text = f"""(float[b, n, 64] q, float[b, n, 32] k, float[b, 2, p, 16] past, int32[b, t] mask)
    => (y, keys, values) {{
        sums = ReduceSum<keepdims = 0>(mask, second)  lasts = Sub(sums, unit)
        s = Shape(mask)  length = Gather(s, one)  total = Cast<to = 6>(length)  v = Neg(k)
        y, keys, values = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2, {attributes}>(
            q, k, v, past, past, lasts, total, cosines, sines)
    }}"""
    model = parse(text, second=[1], one=1, unit=np.int32(1), cosines=(12, 8), sines=floats(12, 8) / 2)
    calls = [
        [(b, n, 64), (b, n, 32), (b, 2, p, 16), np.ones((b, p + n), np.int32)]
        for b, n, p in ((2, 5, 0), (2, 1, 5), (1, 3, 4))
    ]
    check(model, *calls, tolerance=1e-4)
