"""The example's language model, small and with random weights, from its true PTX."""

import numpy as np
import pytest
import torch
import transformers

import tensorkiln as tk
from examples.language_model.model import CachedModel
from tests.ptx.running import ptx_gpus

TOKENS = np.array([3, 41, 7, 7, 19, 60, 2])


@pytest.fixture(scope="module")
def entries(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("model")
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, **heads, tie_word_embeddings=True, initializer_range=0.1)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    module = CachedModel(folder, 80)
    return {entry: module.export(entry) for entry in ("prefill", "decode")}


def last_logits(executable, *ends):
    session = executable.session()
    for part in np.split(TOKENS, ends):
        logits = session["prefill" if len(part) > 1 else "decode"](part)["logits"]
    return logits


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_prefill_and_decode_agree_with_the_cpu_and_with_each_other(entries, quantize):
    with ptx_gpus():
        data = tk.compile(entries, targets=["host", "compute_80"], quantize=quantize).to_bytes()
        gpu = tk.load(data, device="cuda:1")
        in_steps, at_once = last_logits(gpu, 5, 6), last_logits(gpu)
    np.testing.assert_allclose(in_steps, at_once, atol=2e-5)
    # Only a CPU quantises the activations too.
    wanted = last_logits(tk.load(data, device="cpu"), 5, 6)
    np.testing.assert_allclose(in_steps, wanted, atol=0.1 if quantize else 2e-5)
