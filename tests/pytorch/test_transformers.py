"""Small models of the transformers library, with random weights, at sizes other than the example's."""

import numpy as np
import pytest
import torch
import transformers
from torch.export import Dim, export
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

import tensorkiln as tk
from tests.support.torch_programs import Function, assert_agrees, compile_module

SMALL = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}


def text(batch, length):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[0, 3:] = 0
    return {"input_ids": torch.randint(50, (batch, length)), "attention_mask": mask}


def translation(batch, length):
    return text(batch, length) | {"decoder_input_ids": torch.randint(50, (batch, length // 2 + 1))}


def sound(batch, length):
    return {"input_values": torch.randn(batch, 100 + 37 * length)}


STRIDED = {"conv_dim": (8, 8), "conv_stride": (5, 2), "conv_kernel": (10, 3), "num_conv_pos_embeddings": 4}
MODELS = {
    "bert": (SMALL, text),
    "llama": (SMALL | {"num_key_value_heads": 1}, text),
    "t5": ({"d_model": 16, "d_ff": 24, "d_kv": 8, "num_layers": 1, "num_heads": 2}, translation),
    "wav2vec2": (SMALL | STRIDED, sound),
}


@pytest.mark.parametrize("name", MODELS)
def test_one_file_serves_every_batch_and_length(name):
    torch.manual_seed(0)
    settings, inputs = MODELS[name]
    config = transformers.AutoConfig.for_model(name, vocab_size=50, use_cache=False, **settings)
    example = inputs(2, 7)
    module = Function(lambda *given: module.model(**dict(zip(example, given, strict=True)))[0])
    module.model = transformers.AutoModel.from_config(config).eval()
    sizes = ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},) * len(example)
    executable = compile_module(module, *example.values(), dynamic_shapes=[sizes])
    for shape in [(1, 1), (3, 18)]:
        assert_agrees(executable, module, *inputs(*shape).values())


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("strict", [False, True])
def test_a_static_cache_becomes_state(strict):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **SMALL)).eval()
    model.generation_config.cache_implementation = "static"
    decoder, tokens = TorchExportableModuleWithStaticCache(model, 1, 12, "cpu"), torch.randint(50, (1, 6))
    example = {"input_ids": tokens[:, :3].clone(), "cache_position": torch.arange(3)}
    sizes = {"input_ids": {1: Dim.AUTO}, "cache_position": {0: Dim.AUTO}}
    session = tk.compile(export(decoder, (), example, dynamic_shapes=sizes, strict=strict)).session()
    logits = [session(tokens[:, a:b], torch.arange(a, b))[0] for a, b in ((0, 4), (4, 5), (5, 6))]
    np.testing.assert_allclose(np.concatenate(logits, 1), model(tokens).logits.detach(), atol=1e-6)
