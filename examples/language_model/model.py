"""A Llama-style model of `transformers`, with its keys, values and position in buffers of a fixed size."""

import torch
from transformers import AttentionInterface, AutoModelForCausalLM

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


class LayerCache(torch.nn.Module):
    def __init__(self, heads: int, capacity: int, width: int) -> None:
        super().__init__()
        self.register_buffer("keys", torch.zeros(1, heads, capacity, width))
        self.register_buffer("values", torch.zeros(1, heads, capacity, width))


def attend(layer, query, key, value, mask, *, scaling, layer_caches, positions, **_):
    """Stores the new keys and values, and attends to the whole cache. The mask hides its unused tail."""
    cache = layer_caches[layer.layer_idx]
    keys, values = cache.keys.index_copy_(2, positions, key), cache.values.index_copy_(2, positions, value)
    mixed = torch.nn.functional.scaled_dot_product_attention(
        query, keys, values, mask, scale=scaling, enable_gqa=True
    )
    return mixed.transpose(1, 2), None


AttentionInterface.register("fixed_cache", attend)


class CachedModel(torch.nn.Module):
    """Appends tokens to those that it has seen, and gives the logits that follow the last, or each."""

    def __init__(self, name: str, capacity: int) -> None:
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, attn_implementation="fixed_cache"
        )
        config, self.capacity = self.model.config, capacity
        if not 2 < capacity <= config.max_position_embeddings:
            raise ValueError(f"the capacity must be from 3 to {config.max_position_embeddings}")
        self.cache = torch.nn.ModuleList(
            LayerCache(config.num_key_value_heads, capacity, config.head_dim)
            for _ in range(config.num_hidden_layers)
        )
        self.register_buffer("position", torch.tensor(0))
        self.eval().requires_grad_(False)

    def forward(self, tokens: torch.Tensor, every_position: bool = False) -> dict[str, torch.Tensor]:
        positions = self.position + torch.arange(tokens.shape[0])
        visible = torch.arange(self.capacity) <= positions[:, None]
        logits = self.model(
            tokens[None],
            attention_mask=visible[None, None],
            position_ids=positions[None],
            use_cache=False,
            logits_to_keep=0 if every_position else 1,
            layer_caches=self.cache,
            positions=positions,
        ).logits[0]
        self.position.add_(tokens.shape[0])
        return {"logits": logits if every_position else logits[0]}

    def export(self, entry: str) -> torch.export.ExportedProgram:
        """`decode` takes one token and `prefill` any number. `score` is `prefill` for every position."""
        tokens = torch.zeros(1 if entry == "decode" else 2, dtype=torch.int64)
        sizes = None if entry == "decode" else {0: torch.export.Dim("length", max=self.capacity)}
        return torch.export.export(self, (tokens, entry == "score"), dynamic_shapes=[sizes, None])
