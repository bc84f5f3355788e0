"""`torch.compile(backend="tensorkiln")` gives eager's results and gradients."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from tensorkiln.runtime.entries import Entry
from tests.support.torch_programs import Function


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, backend="tensorkiln", fullgraph=True, **options)


def assert_near(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)


def attention():
    layers = nn.ModuleList([nn.Embedding(20, 32), nn.Linear(32, 64), nn.RMSNorm(32)])

    def attend(tokens):
        heads = layers[1](layers[0](tokens)).unflatten(-1, (8, 8)).transpose(1, 2)
        mixed = functional.scaled_dot_product_attention(
            *heads.split([4, 2, 2], 1), is_causal=True, enable_gqa=True
        )
        logits = layers[2](mixed.transpose(1, 2).flatten(2)) @ layers[0].weight.T
        return functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())

    module = Function(attend)
    module.layers = layers
    return module, lambda n: torch.randint(0, 20, (n, n + 3))


def convolutional():
    layers = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)),
        *(nn.ConvTranspose2d(8, 6, 3, 2, 1, 1, groups=2), nn.GroupNorm(3, 6), nn.SiLU()),
        *(nn.Conv2d(6, 6, 2, dilation=2, groups=6), nn.AvgPool2d(3, 2, 1, True, False)),
        *(
            nn.Upsample(scale_factor=2, mode="bilinear"),
            nn.AdaptiveAvgPool2d(3),
            nn.Flatten(),
            nn.Linear(54, 4),
        ),
    )
    return layers, lambda n: torch.randn(n, 3, 23, 30)


def encoder():
    layer = nn.TransformerEncoderLayer(16, 2, 24, 0, "gelu", batch_first=True)
    return layer, lambda n: torch.randn(n, n + 2, 16)


@pytest.mark.parametrize("make", [attention, convolutional, encoder])
def test_training_follows_eager_as_the_sizes_change(make):
    torch.manual_seed(0)
    (ours, inputs), _ = make(), torch.manual_seed(0)
    theirs, step = make()[0], compiled(ours)
    for size in (2, 3, 5):
        x = inputs(size)
        results = [step(x), theirs(x)]
        for result in results:
            result.sin().sum().backward()
        assert_near(*results)
        assert_near([x.grad for x in ours.parameters()], [x.grad for x in theirs.parameters()])
        assert_near(ours.state_dict(), theirs.state_dict())


def bags(x):
    indices, offsets = torch.tensor([0, 5, 2, 5, 1, 3]), torch.tensor([0, 3, 3, 6])
    means = functional.embedding_bag(indices, x[0, 0], offsets, include_last_offset=True, padding_idx=2)
    return means + functional.embedding_bag(
        indices, x[0, 1], offsets[:3], mode="sum", per_sample_weights=indices / 2
    )


@pytest.mark.parametrize(
    "function",
    [
        bags,
        lambda x: functional.grid_sample(x, x.permute(0, 2, 3, 1)[..., :2] / 2, align_corners=False),
        lambda x: functional.pad(x, (1, 2, 3, 1), "replicate"),
        lambda x: torch.cdist(x[0], x[1, 0]) + torch.cdist(x[0], x[0], 1),
        lambda x: torch.linalg.solve(x + 5 * torch.eye(6), x),
    ],
)
def test_gradients_that_pytorch_does_not_decompose(function):
    x = torch.randn(2, 3, 6, 6, requires_grad=True)
    results = [each(x) for each in (compiled(function), function)]
    assert_near(*((y, torch.autograd.grad(y.sin().sum(), x)) for y in results))


def test_tokens_can_be_sampled():
    def sample(odds):
        return (
            odds.multinomial(20_000, True),
            odds.expand(20_000, -1).multinomial(2),
            odds.clone().normal_(9, 0.1),
        )

    odds = torch.tensor([0, 1, 3.0, 0])
    repeated, pairs, normal = compiled(sample)(odds)
    assert (pairs.sum(1) == 3).all()
    assert (normal - 9).abs().max() < 1
    for drawn in (repeated, pairs[:, 0]):
        torch.testing.assert_close(drawn.bincount(minlength=4) / 20_000, odds / 4, rtol=0.05, atol=0)


def test_an_optimiser_can_be_compiled():
    models = [model := nn.Linear(3, 2), copy.deepcopy(model)]
    optimisers = [torch.optim.Adam(x.parameters(), 0.1) for x in models]
    for _ in range(3):
        for model, step in zip(
            models, [torch.compile(optimisers[0].step, backend="tensorkiln"), optimisers[1].step], strict=True
        ):
            model(torch.ones(3)).square().sum().backward()
            step()
    assert_near(*(x.state_dict() for x in models))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tensors_cross_without_copies_in_any_layout(dtype, monkeypatch):
    x = torch.randn(2, 3, 4, 5).to(dtype).contiguous(memory_format=torch.channels_last)
    seen, call = [], Entry.__call__

    def watch(entry, *arrays):
        seen.extend([*arrays, *call(entry, *arrays)])
        return seen[len(arrays) :]

    monkeypatch.setattr(Entry, "__call__", watch, raising=False)
    y = compiled(lambda x: x * 2 + 1)(x)
    assert [array.ctypes.data for array in seen] == [x.data_ptr(), y.data_ptr()]
    assert all(array.flags.c_contiguous for array in seen)
    assert y.stride() == x.stride()
    torch.testing.assert_close(y, x * 2 + 1)


def test_changes_in_place_views_and_integers():
    def update(cache, x, at):
        cache[at : at + 2] = x
        return cache[1], cache.sum(0) * at, x.T, x.shape[0] + at

    function, ours, theirs = compiled(update), torch.zeros(9, 3), torch.zeros(9, 3)
    for at in (1, 4, 6, -4):
        x = torch.randn(3, 2).T
        got = function(ours, x, at)
        assert_near((got, ours), (update(theirs, x, at), theirs))
        assert got[0].data_ptr() == ours[1].data_ptr()


def test_random_numbers_follow_the_seed():
    def draw(x):
        return (
            functional.dropout(x, 0.25),
            torch.randn_like(x),
            torch.rand_like(x),
            torch.randint(3, 7, x.shape),
        )

    function, x = compiled(draw), torch.ones(40_000, requires_grad=True)
    first, second, _ = function(x), function(x), torch.manual_seed(0)
    assert_near(function(x), first)
    assert not any(map(torch.equal, first, second))
    moments = torch.tensor([torch.std_mean(each.detach().float()) for each in first])
    wanted = torch.tensor([[3**-0.5, 1], [1, 0], [12**-0.5, 0.5], [1.25**0.5, 4.5]])
    torch.testing.assert_close(moments, wanted, rtol=0, atol=0.03)
    assert_near(torch.autograd.grad(first[0].sum(), x)[0], first[0])


def test_autocast():
    model, x = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 2)), torch.randn(4, 8)
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        torch.testing.assert_close(compiled(model)(x), model(x))


def test_a_graph_that_cannot_be_compiled_names_the_op():
    with pytest.raises(Exception, match=r"test_torch_compile.py:\d+: aten.poisson.default: this op is not"):
        compiled(lambda x: torch.poisson(x))(torch.ones(3))


def test_options_reach_the_compiler():
    pick = compiled(lambda x, at: x[at], options={"check_indices": True})
    with pytest.raises(Exception, match="the index 7 is out of range for a size of 3"):
        pick(torch.ones(3), torch.tensor([7]))
