"""Pretrained models of text, images and speech, each with one input. Import it only to convert them."""

from pydoc_data.topics import topics

import numpy as np
import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention

RATE = 16000

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


class Plain(torch.nn.Module):
    """One tensor in, and the model's first result out."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x)[0]


class FusedAttention(torch.autograd.Function):
    """Exports as ONNX Runtime's own op. Its optimiser does not find attention in these models by itself."""

    @staticmethod
    def forward(context, query, key, value, heads, scale):
        split = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (query, key, value))
        return scaled_dot_product_attention(*split, scale=scale).transpose(1, 2).flatten(2)

    @staticmethod
    def symbolic(graph, query, key, value, heads, scale):
        mixed = graph.op(
            "com.microsoft::MultiHeadAttention", query, key, value, num_heads_i=heads, scale_f=scale
        )
        return mixed.setType(query.type())


def attend_fused(layer, query, key, value, mask, scaling=None, **_):
    """No input is padded, so the mask hides nothing."""
    heads, width = int(query.shape[1]), int(query.shape[3])
    joined = (x.transpose(1, 2).flatten(2) for x in (query, key, value))
    return FusedAttention.apply(*joined, heads, scaling or width**-0.5).reshape(
        len(query), -1, heads, width
    ), None


transformers.AttentionInterface.register("onnxruntime", attend_fused)


def load(name: str | None, kind: str, **options: str) -> Plain:
    maker = getattr(transformers, kind)
    model = maker.from_pretrained(name, dtype=torch.float32, **options) if name else seeded(maker)
    return Plain(model.encoder if kind == "WhisperModel" else model).eval().requires_grad_(False)


@torch.no_grad()
def seeded(maker: type) -> torch.nn.Module:
    """A classifier of images in its default size, with random weights under which every layer matters."""
    torch.manual_seed(0)
    model = maker(maker.config_class(num_labels=1000))
    for weight in model.parameters():
        if weight.ndim == 1:  # Scales and biases start as ones and zeros, which an engine could fold away.
            weight += 0.2 * torch.randn_like(weight)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0  # It takes one batch's statistics. Without any, activations vanish.
    model.train()(torch.from_numpy(image(None, 224)))
    return model


def text(name: str, batch: int, length: int) -> np.ndarray:
    """Passages of Python's manual."""
    prose = topics["objects"] + topics["execmodel"]
    passages = [prose[600 * row :] for row in range(batch)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return np.array(tokenizer(passages, truncation=True, max_length=length)["input_ids"], np.int64)


def image(name: str | None, side: int) -> np.ndarray:
    """Overlapping discs of every size, which have the edges and the spectrum of a photograph."""
    random, pixels = np.random.default_rng(0), np.zeros((side, side, 3))
    rows, columns = np.indices((side, side))
    for rank in range(1, 500):
        row, column = random.uniform(0, side, 2)
        pixels[np.hypot(rows - row, columns - column) < side / rank**0.7] = (
            random.normal(0, 0.5, 3) + random.normal()
        )
    return (
        (pixels + random.normal(0, 0.05, pixels.shape)).transpose(2, 0, 1)[None].astype(np.float32, order="C")
    )


def sound(name: str, seconds: int) -> np.ndarray:
    """Vowels: the harmonics of a gliding pitch, shaped by formants that change four times a second."""
    random, time = np.random.default_rng(0), np.arange(seconds * RATE) / RATE
    pitch = 130 + 25 * np.sin(3 * time)
    formants = random.uniform([300, 900, 2300], [800, 2200, 3000], (4 * seconds, 3))[(4 * time).astype(int)]
    phase, wave = 2 * np.pi * np.cumsum(pitch) / RATE, np.zeros_like(time)
    for n in range(1, 30):
        wave += np.sin(n * phase) / n * (1 / (1 + ((n * pitch[:, None] - formants) / 90) ** 2)).sum(-1)
    wave = wave * np.sin(4 * np.pi * time) ** 2 + random.normal(0, 0.002, time.shape)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    features = extractor(wave.astype(np.float32), sampling_rate=RATE, return_tensors="np")
    return np.ascontiguousarray(features[extractor.model_input_names[0]], np.float32)
