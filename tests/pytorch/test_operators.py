"""Each family of ATen rules against PyTorch, on the cases where its conventions are not NumPy's."""

import itertools
import math

import pytest
import torch
from torch import fft, linalg
from torch.nn import functional

from tests.support.torch_programs import Function, assert_agrees, compile_module


def promotion(x, i, a):
    return [
        *(
            i / 2,
            i * 0.5,
            i // -3,
            i % -3,
            i.fmod(3),
            i.div(-3, rounding_mode="trunc"),
            i.sin(),
            i > 1.5,
            i**2,
        ),
        *(
            x.half() + i,
            x.double() * x,
            (x > 0) + (i > 0),
            (x > 0).sum(),
            i.int().cumsum(1),
            i.to(torch.uint8) + 250,
        ),
        *(x.add(i, alpha=2), 2**x, abs(x) ** 0.5, x.clamp(-0.5, None), i.clamp(0.5, 2), x.round(decimals=1)),
        *(
            torch.where(x > 0, i, 0.5),
            x.sign(),
            (x / 0 * 0).sign(),
            i << 2,
            ~i,
            x.long(),
            x.view(torch.int32),
        ),
    ]


def movement(x, i, a):
    written = x.clone()
    written[1:, ::2] = 7
    written[0] += x[-1]
    written.diagonal(1).mul_(3)
    return [
        *(
            written,
            x[-3:, 1:99:2],
            x[3:1],
            x.T.flip(0),
            x.roll(2, 1),
            x.repeat(2, 1, 2),
            x[:, None].expand(-1, 3, -1),
        ),
        *(*x.chunk(3, 1), *x.unbind(), torch.cat([x, i, torch.empty(0)]), x.unfold(1, 3, 2), x.triu(1)),
        *(functional.pad(x, (-1, 2, 1, 0), value=3), functional.pad(x, (2, 1), "circular"), torch.eye(3)),
        *(
            torch.arange(9, 0, -2),
            torch.arange(0, 1, 0.3),
            torch.linspace(0, 1, 5),
            x.as_strided((2, 2), (1, 3), 2),
        ),
    ]


def indexing(x, i, a):
    rows, places, masked = i[0] % 4, i % 7, x.clone()
    masked[x > 0] = 5
    return [
        *(x[rows], x[rows - 4, places[1]], x[None, :, places], x.gather(1, places[:3, :2]), masked),
        *(x.scatter(1, places[:, :1], 2.0), x.scatter_add(1, places[:3], x), x.index_add(1, places[0], x)),
        *(x.scatter_reduce(1, places, x, how, include_self=False) for how in ("mean", "amax", "prod")),
        *(x.index_put([rows], x[0], accumulate=True), functional.one_hot(rows, 4), x.index_select(0, rows)),
        *(torch.searchsorted(x.sort().values, x.flip(0)), torch.bucketize(x, torch.tensor([-1, 0, 0.5]))),
        functional.embedding_bag(places[0], x.T, torch.tensor([0, 2, 2]), mode="max"),
    ]


def reductions(x, i, a):
    holed = x.masked_fill(i == 2, -math.nan)
    return [
        *(x.sum(), x.mean((0, 1), keepdim=True), x.prod(1), x.var(1), *torch.std_mean(x, 0, correction=0)),
        *(*holed.max(1), *i.min(0), x.argmin(), (x > 1).any(1), (x > -1).all(), x.logsumexp(1), x.norm(1, 0)),
        *(
            *i.sort(stable=True, descending=True),
            *x.topk(2, 0),
            *x.topk(3, largest=False),
            holed.topk(2).values,
        ),
        *(*i.cummax(1), x.cumprod(0), x.logcumsumexp(1), *x.median(0), *x.kthvalue(2), x.sum().softmax(0)),
        functional.cross_entropy(x, i[:, 0] % 7, ignore_index=3, label_smoothing=0.1),
    ]


def algebra(x, i, a):
    square = a @ a.T
    factor, (u, s, vh), (values, vectors) = linalg.cholesky(square), linalg.svd(x, False), linalg.eigh(square)
    return [
        *(
            torch.addmm(x, a, x, beta=0.5, alpha=2),
            torch.einsum("ij,kj,kl->il", x, x, a),
            torch.cdist(x, x + 1, 1),
        ),
        *(factor, torch.cholesky_solve(x, factor), linalg.solve(a, x), linalg.inv(a), a.det(), *a.slogdet()),
        *(*linalg.qr(x), u * s @ vh, vectors * values @ vectors.T, linalg.pinv(x), linalg.matrix_exp(a / 4)),
        *(fft.rfft2(x, norm="ortho"), fft.ifft(x * 1j + 1), fft.irfft(fft.rfft(x), 7), fft.fft(x).abs()),
        functional.bilinear(x, a, x.T[None].repeat(2, 1, 1), x[0, :2]),
    ]


def images(x, i, a):
    image = torch.stack([x, -x])[None]
    return [
        *(functional.interpolate(image, (5, 9), mode=mode) for mode in ("nearest", "bicubic", "area")),
        functional.grid_sample(image, image.permute(0, 2, 3, 1) / 2, align_corners=False),
        *functional.adaptive_max_pool2d(image, (3, 2), return_indices=True),
        *functional.max_pool2d(image, 2, 3, 1, 2, ceil_mode=True, return_indices=True),
        *(functional.avg_pool2d(image, 3, 2, 1, ceil_mode=True), functional.unfold(image, 2)),
        *(functional.softplus(image), functional.selu(image), functional.gelu(image, approximate="tanh")),
    ]


@pytest.mark.parametrize("family", [promotion, movement, indexing, reductions, algebra, images])
def test_a_family_agrees_with_pytorch(family):
    torch.manual_seed(0)
    module, arguments = (
        Function(family),
        (torch.randn(4, 7), torch.randint(-5, 9, (4, 7)), torch.randn(4, 4) + 3 * torch.eye(4)),
    )
    assert_agrees(compile_module(module, *arguments), module, *arguments)


def halves(x, i):
    half = x.bfloat16()
    scaled = half * 0.1234567, half / 0.1234567, half // 0.1234567
    return *scaled, half + 0.1234567, half % 0.1234567, half + i * 37, half**3, (half * 300).to(torch.uint8)


def edges(x, i):
    zero, picture = -torch.zeros(1), torch.arange(6.0).reshape(1, 1, 2, 3)
    return (
        *(zero.angle(), (zero // 1).signbit(), zero.ldexp(torch.tensor([130])), i.abs() ** (i + 69)),
        *(
            (10.0 ** i.abs()).log10(),
            (2.0**i).log2(),
            torch.full((2, 2), 1e20).det(),
            (i > 0).index_put([i[0] % 4], i[0] < 0, True),
        ),
        *(functional.interpolate(picture, scale_factor=scale) for scale in (1.25, 2.2, (70, 2.2))),
        functional.interpolate(picture, scale_factor=(1.25, 2.0), mode="bilinear"),
    )


def bytes_resized(x, i):
    picture = (x.repeat(3, 2)[None, None].sin() * 127 + 128).to(torch.uint8)
    options = itertools.product([(5, 4), (17, 14)], ["bilinear", "bicubic"], [False, True])
    return [functional.interpolate(picture, size, mode=mode, antialias=flag) for size, mode, flag in options]


@pytest.mark.parametrize("family", [halves, edges, bytes_resized])
def test_what_eager_gives_exactly_is_exact(family):
    torch.manual_seed(0)
    arguments = torch.randn(4, 7), torch.randint(-5, 9, (4, 7))
    assert_agrees(compile_module(Function(family), *arguments), family, *arguments, roundings=0)
