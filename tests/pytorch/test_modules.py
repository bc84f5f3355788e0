"""Ordinary modules give PyTorch's own results, at fixed and at dynamic sizes."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

import tensorkiln as tk
from tests.support.torch_programs import Function, assert_agrees, compile_module


def randomized(module):
    """In evaluation mode, with statistics and scales other than the initial zeros and ones."""
    for name, tensor in module.state_dict().items():
        if tensor.ndim == 1 and tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5) if "var" in name else tensor.uniform_(-1, 1)
    return module.eval()


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 8, 5, 2, 2), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
        )
        self.block = nn.Sequential(
            nn.Conv2d(8, 8, 3, padding="same", groups=8), nn.Hardswish(), nn.Conv2d(8, 8, 1)
        )
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(8, 5))

    def forward(self, image):
        x = self.stem(image)
        return self.head(x + self.block(x))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(50, 16), nn.Parameter(torch.randn(40, 16))
        layer = nn.TransformerEncoderLayer(16, 4, 32, activation="gelu", batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(16, 50)
        self.head.weight = self.words.weight

    def forward(self, tokens):
        x = self.words(tokens) + self.places[: tokens.shape[1]]
        logits = self.head(self.encoder(x, src_key_padding_mask=tokens == 0))
        return {"scores": logits.log_softmax(-1), "last": logits[:, -1].argmax(-1)}


def tokens(*shape):
    return torch.randint(0, 50, shape).index_fill(1, torch.tensor(0), 1)


MODULES = {
    "decoder": lambda: (
        nn.Sequential(
            *(nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), nn.GroupNorm(3, 6), nn.SiLU()),
            *(
                nn.Upsample(scale_factor=2, mode="bilinear"),
                nn.ReflectionPad2d(1),
                nn.Conv2d(6, 8, 3, dilation=2),
            ),
            *(
                nn.InstanceNorm2d(8, affine=True),
                nn.PReLU(8),
                nn.PixelShuffle(2),
                nn.Upsample(scale_factor=1.5),
            ),
            *(nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False), nn.AdaptiveAvgPool2d((5, 7))),
        ),
        [torch.randn(2, 4, 5, 6)],
    ),
    "audio": lambda: (
        nn.Sequential(
            nn.Conv1d(2, 8, 7, 3), nn.BatchNorm1d(8), nn.GLU(1), nn.MaxPool1d(2), nn.RMSNorm(8), nn.Mish()
        ),
        [torch.randn(3, 2, 54)],
    ),
    "volume": lambda: (
        nn.Sequential(nn.Conv3d(1, 4, 3), nn.ELU(), nn.MaxPool3d(2, ceil_mode=True, return_indices=True)),
        [torch.randn(2, 1, 7, 6, 5)],
    ),
    "lstm": lambda: (nn.LSTM(5, 8, 2, bidirectional=True, proj_size=3), [torch.randn(9, 2, 5)]),
    "gru": lambda: (
        nn.GRU(5, 8, 2, batch_first=True, bias=False),
        [torch.randn(2, 9, 5), torch.randn(2, 2, 8)],
    ),
    "rnn": lambda: (nn.RNN(5, 8, nonlinearity="relu"), [torch.randn(9, 5)]),
    "transformer": lambda: (nn.Transformer(16, 2, 1, 1, 24), [torch.randn(7, 2, 16), torch.randn(5, 2, 16)]),
    "bags": lambda: (nn.EmbeddingBag(50, 6), [tokens(4, 3)]),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", MODULES)
def test_a_module_agrees_with_pytorch(name):
    module, arguments = MODULES[name]()
    assert_agrees(compile_module(randomized(module), *arguments), module, *arguments)


def test_one_file_serves_every_batch_and_image_size():
    module, sizes = randomized(Residual()), {0: Dim.DYNAMIC, 2: Dim.DYNAMIC, 3: Dim.DYNAMIC}
    executable = compile_module(module, torch.randn(2, 3, 32, 24), dynamic_shapes=[sizes])
    assert [(x.name, x.shape) for x in executable.signature.arguments] == [("image", (None, 3, None, None))]
    for shape in [(1, 3, 32, 24), (5, 3, 17, 41)]:
        assert_agrees(executable, module, torch.randn(shape))


def test_one_file_serves_every_batch_and_length_within_its_range():
    module, sizes = randomized(Tagger()), {0: Dim("batch"), 1: Dim("length", max=40)}
    executable = compile_module(module, tokens(2, 9), dynamic_shapes=[sizes])
    for shape in [(1, 1), (3, 17), (2, 40)]:
        assert_agrees(executable, module, tokens(*shape))
    with pytest.raises(tk.ArgumentError, match="tokens_axis_1 <= 40"):
        executable(tokens(1, 41).numpy())


def test_sizes_may_pass_through_pooling_and_upsampling():
    module = nn.Sequential(
        *(nn.Conv2d(3, 4, 4, 2, 1), nn.MaxPool2d(2, ceil_mode=True), nn.GroupNorm(2, 4)),
        *(
            nn.Upsample(scale_factor=2, mode="bilinear"),
            nn.ConvTranspose2d(4, 2, 3, 2),
            nn.AdaptiveAvgPool2d(3),
        ),
    )
    sizes = {2: Dim.DYNAMIC, 3: Dim.DYNAMIC}
    executable = compile_module(module, torch.randn(1, 3, 20, 30), dynamic_shapes=[sizes])
    for shape in [(1, 3, 11, 14), (1, 3, 37, 26)]:
        assert_agrees(executable, module, torch.randn(shape))


def test_a_recurrent_layer_takes_any_batch():
    module = nn.LSTM(5, 8, batch_first=True)
    executable = compile_module(module, torch.randn(2, 30, 5), dynamic_shapes=[{0: Dim.DYNAMIC}])
    assert_agrees(executable, module, torch.randn(7, 30, 5))


def test_what_the_export_assumed_of_a_size_is_checked():
    module = Function(lambda x: x + 1 if x.shape[0] % 3 == 0 else x - 1)
    executable = compile_module(module, torch.randn(6), dynamic_shapes=[({0: Dim.AUTO},)])
    assert_agrees(executable, module, torch.randn(9))
    with pytest.raises(tk.ArgumentError, match="assumed"):
        executable(np.ones(7, np.float32))


def test_tied_weights_are_stored_once():
    table = nn.Embedding(1000, 256)
    twin = nn.Embedding(1000, 256, _weight=table.weight.data)
    module = Function(lambda i: table(i) + twin(i + 1))
    module.tables = nn.ModuleList([table, twin])
    executable = compile_module(module, torch.arange(4))
    assert_agrees(executable, module, torch.arange(4) * 7)
    assert len(executable.to_bytes()) < 1.5 * table.weight.nbytes


def test_a_weight_is_not_tied_to_its_conjugate():
    weight = torch.randn(3, dtype=torch.complex64)
    module = Function(lambda x: [x * each for each in module.buffers()])
    for number, view in enumerate((weight, weight.conj(), weight.imag, weight.conj().imag)):
        module.register_buffer(f"view_{number}", view)
    assert_agrees(compile_module(module, torch.ones(3)), module, torch.randn(3))


@pytest.mark.parametrize(
    ("dtype", "roundings"), [(torch.bfloat16, 4), (torch.float16, 4), (torch.float64, 64)]
)
def test_a_module_keeps_its_type(dtype, roundings):
    module = randomized(nn.Sequential(nn.Linear(9, 20), nn.GELU(), nn.LayerNorm(20), nn.Softmax(-1))).to(
        dtype
    )
    x = torch.randn(4, 9).to(dtype)
    assert_agrees(compile_module(module, x), module, x, roundings=roundings)


def test_tensors_are_taken_as_they_are_and_constants_are_not_arguments():
    module = Function(lambda pair, times, unused: (pair["a"] * times + pair["b"], None))
    pair = {"a": torch.randn(3), "b": torch.arange(3)}
    (got,) = compile_module(module, pair, 4, torch.ones(2))(pair["a"], pair["b"], torch.ones(2))
    torch.testing.assert_close(torch.from_numpy(got), pair["a"] * 4 + pair["b"])


def test_branches_and_loops_stay_in_the_program():
    def halve_until_small(x):
        x = torch.cond(x.sum() > 0, lambda x: x.exp(), lambda x: x * -3, [x])
        return torch.while_loop(lambda n, x: x.max() > 1, lambda n, x: (n + 1, x / 2), (torch.tensor(0), x))

    module = Function(halve_until_small)
    executable = compile_module(module, torch.ones(3))
    for x in ([1.0, 5, 2], [-1.0, -7, 2]):
        assert_agrees(executable, module, torch.tensor(x))


def test_grouped_causal_attention_and_a_wholly_masked_row():
    def attend(q, k, mask):
        causal = functional.scaled_dot_product_attention(q, k, k, is_causal=True, enable_gqa=True)
        return causal, functional.scaled_dot_product_attention(k, k, k, mask)

    arguments = torch.randn(2, 4, 5, 8), torch.randn(2, 2, 5, 8), torch.ones(5, 5, dtype=bool).tril(-1)
    assert_agrees(compile_module(Function(attend), *arguments), Function(attend), *arguments)


def test_one_error_lists_each_refused_op_with_its_line_and_remedy():
    class Unfit(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(3)

        def forward(self, x):
            noisy = functional.dropout(self.norm(x.add_(1)))
            return noisy, x[x > 0]

    with pytest.raises(tk.CompileError) as refusal:
        compile_module(Unfit(), torch.randn(4, 3))
    first, text = Unfit.forward.__code__.co_firstlineno, str(refusal.value)
    assert (
        f"test_modules.py:{first + 1}: aten.native_dropout.default: it draws random numbers; call .eval()"
        in text
    )
    assert f"test_modules.py:{first + 2}: aten.index.Tensor: a mask selects" in text


def test_a_bare_module_is_told_to_export_itself():
    with pytest.raises(tk.CompileError, match=r"torch\.export\.export\(module"):
        tk.compile(nn.ReLU())
