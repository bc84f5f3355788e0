"""PyTorch's quantised products and `quantized_decomposed` ops, against PyTorch."""

import os
import subprocess
import sys

import pytest
import torch
import torch.ao.quantization.fx._decomposed

from tests.support.torch_programs import Function, assert_agrees, compile_module

aten, q = torch.ops.aten, torch.ops.quantized_decomposed
BYTE = -128, 127, torch.int8


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def check(function, *arguments, roundings=64):
    module = Function(function)
    assert_agrees(compile_module(module, *arguments), module, *arguments, roundings=roundings)


def codes(*shape, low=-128, high=127, dtype=torch.int8):
    return torch.randint(low, high + 1, shape, dtype=dtype)


@pytest.mark.parametrize(("dtype", "roundings"), [(torch.float32, 64), (torch.bfloat16, 2)])
def test_products_with_packed_weights(dtype, roundings):
    bytes_, scales = codes(48, 64), (torch.rand(48) / 100).to(dtype)
    # 112 rows are whole blocks and a short one, on every CPU.
    nibbles = aten._convert_weight_to_int4pack_for_cpu(codes(112, 64, low=0, high=15, dtype=torch.int32), 1)
    parameters = torch.randn(2, 112, 2).to(dtype)

    def products(x, given):
        return [
            aten._weight_int8pack_mm(x, bytes_, scales),
            *(aten._weight_int4pack_mm_for_cpu(x, each, 32, parameters) for each in (nibbles, given)),
        ]

    check(products, torch.randn(3, 64).to(dtype), nibbles.clone(), roundings=roundings)


@pytest.mark.parametrize("capability", ["default", "avx2"])
def test_the_packing_of_a_lesser_cpu(capability):
    if torch.backends.cpu.get_cpu_capability() not in ("AVX512", "AVX2"):
        pytest.skip("PyTorch has no lesser kernels here")
    script = (
        "from tests.pytorch.test_quantized import *; test_products_with_packed_weights(torch.float32, 64)"
    )
    environment = os.environ | {"ATEN_CPU_CAPABILITY": capability}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


@pytest.mark.parametrize("scale_type", [torch.float32, torch.float64])
def test_quantising_gives_the_same_codes(scale_type):
    def quantize(x, scales, zeros):
        one, zero, limits = scales[0, 0], zeros[0, 0], (torch.tensor(-8), torch.tensor(7))
        return [
            q.quantize_per_tensor(x, 0.25, 3, 0, 255, torch.uint8),
            q.quantize_per_tensor(x.bfloat16(), 0.01, -3, *BYTE),
            q.quantize_per_tensor.tensor(x, one, zero, *BYTE),
            q.quantize_per_tensor.tensor2(x, one, zero, *limits, torch.int8),
            q.quantize_per_channel(x, scales[:, 0], zeros[:, 0], 0, *BYTE),
            q.quantize_per_channel(x.T, scales[:, 0], zeros[:, 0], 1, *BYTE),
            q.quantize_per_token(x, scales[:, :1], zeros[:, :1], *BYTE),
            q.quantize_per_channel_group(x, scales, zeros, -8, 7, torch.int8, 16),
            q.quantize_per_channel_group(x, scales[:, :1], zeros[:, :1], *BYTE, 128),
        ]

    # Ties show whether the zero point is added before rounding or after.
    x, scales = torch.randn(6, 64), (torch.rand(6, 4) / 10 + 0.01).to(scale_type)
    x[0], scales[0] = torch.arange(-32, 32) / 8, 0.25
    check(quantize, x, scales, codes(6, 4, low=-3, high=3, dtype=torch.int64) | 1)


@pytest.mark.parametrize("limits", [(-128, 127), (-8, 7), (0, 15)])
def test_dequantising_constants_and_arguments(limits):
    fixed, kind = codes(6, 64, low=limits[0], high=limits[1]), (*limits, torch.int8)
    scales, zeros = torch.rand(6, 4), codes(6, 4, low=-3, high=3, dtype=torch.int64)

    def dequantize(x):
        return [
            q.dequantize_per_tensor(x, 0.1, 3, *kind),
            q.dequantize_per_tensor(x, 0.1, 3, *kind, out_dtype=torch.float16),
            q.dequantize_per_tensor.tensor(x, scales[0, 0], zeros[0, 0], *kind),
            q.dequantize_per_channel(x, scales[:, 0].double(), None, 0, *kind),
            q.dequantize_per_channel(x.T, scales[:, 0], zeros[:, 0], 1, *kind),
            q.dequantize_per_token(x, scales[:, :1], zeros[:, :1], *kind, torch.float32),
            q.dequantize_per_channel_group(x, scales, zeros, *kind, 16, torch.float32),
            q.dequantize_per_channel_group(x, scales, None, *kind, 16, torch.bfloat16),
        ]

    check(lambda x: [*dequantize(x), *dequantize(fixed)], fixed.flip(0), roundings=2)


@pytest.mark.parametrize("shift", [0, 9, -9])
def test_choosing_parameters(shift):
    def choose(x):
        return [
            *q.choose_qparams.tensor(x, -128, 127, 1e-7, torch.int8),
            *q.choose_qparams.tensor(x * 0, 0, 255, 1e-3, torch.uint8),
            *q.choose_qparams_symmetric.tensor(x, 0, 255, 1e-7, torch.uint8),
            *q.choose_qparams_symmetric.tensor(x, -127, 127, 1e-7, torch.int8),
            *q.choose_qparams_per_token_asymmetric(x, torch.int8),
            # Eager PyTorch gives these other types than its export does.
            *(each.double() for each in q.choose_qparams_per_token(x, torch.int8)),
        ]

    check(choose, torch.randn(2, 3, 32) + shift)


def test_a_dynamically_quantised_layer_at_any_batch():
    weight, scales = codes(32, 64, low=-8, high=7), torch.rand(32, 2)

    def layer(x):
        chosen = q.choose_qparams_per_token_asymmetric(x, torch.int8)
        x = q.dequantize_per_token(q.quantize_per_token(x, *chosen, *BYTE), *chosen, *BYTE, torch.float32)
        return x @ q.dequantize_per_channel_group(weight, scales, None, -8, 7, torch.int8, 32, x.dtype).T

    module = Function(layer)
    executable = compile_module(module, torch.randn(4, 64), dynamic_shapes=[({0: torch.export.Dim.DYNAMIC},)])
    for batch in 1, 9:
        assert_agrees(executable, module, torch.randn(batch, 64))
