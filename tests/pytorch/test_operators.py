"""Each family of ATen rules against PyTorch, on the cases where its conventions are not NumPy's."""

import itertools
import math

import pytest
import scipy.special
import torch
from torch import fft, linalg, special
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


def sampled(x, i, a):
    image, shifts = torch.stack([x, -x])[None], a.sigmoid()[None, :2]
    volume, grid = torch.stack([image, image * 2, image + 1], 2), x.T[:, :3].reshape(1, 1, 1, 7, 3)
    options = itertools.product(["bilinear", "nearest"], ["zeros", "border", "reflection"], [False, True])
    return [
        *(functional.grid_sample(volume, grid, *each) for each in options),
        *functional.fractional_max_pool2d(image, 2, (3, 4), None, True, shifts[..., :2]),
        *functional.fractional_max_pool3d(volume, 2, (1, 2, 4), None, True, shifts[..., :3]),
        *(torch.histogram(x, 5, weight=x * x, density=True), torch.histogramdd(x.T[:, :2], [2, 3])),
        torch.histogram(x, torch.tensor([0.5, -1, 0, 1, 0.8])),
        functional.embedding(i % 4, x.clone(), max_norm=2.5),
    ]


@pytest.mark.parametrize("family", [promotion, movement, indexing, reductions, algebra, images, sampled])
def test_a_family_agrees_with_pytorch(family):
    torch.manual_seed(0)
    module, arguments = (
        Function(family),
        (torch.randn(4, 7), torch.randint(-5, 9, (4, 7)), torch.randn(4, 4) + 3 * torch.eye(4)),
    )
    assert_agrees(compile_module(module, *arguments), module, *arguments)


def halves(x, i):
    half = x.bfloat16()
    scaled = half * 0.1234567, half / 0.1234567, half // 0.1234567, half.xlogy(half.abs())
    scaled += (special.xlog1py(half, half.abs()),)
    return *scaled, half + 0.1234567, half % 0.1234567, half + i * 37, half**3, (half * 300).to(torch.uint8)


def edges(x, i):
    zero, picture = -torch.zeros(1), torch.arange(6.0).reshape(1, 1, 2, 3)
    return (
        *(zero.angle(), (zero // 1).signbit(), zero.ldexp(torch.tensor([130])), i.abs() ** (i + 69)),
        *(
            (10.0 ** i.abs()).log10(),
            (2.0**i).log2(),
            (x * 300).to(torch.float8_e4m3fn).float(),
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


EXTREMES = torch.tensor(
    [-math.inf, -1e20, -501.5, -3, -2.5, 0, 1e-3, 0.5, 1, 2, 501, 1e20, math.inf, math.nan]
)


def assert_each_agrees(function, wanted, *arguments, **tolerances):
    results = compile_module(Function(function), *arguments)(*arguments)
    torch.testing.assert_close(list(map(torch.from_numpy, results)), wanted, equal_nan=True, **tolerances)


def test_special_functions_at_every_pair_of_extremes():
    def functions(a, x):
        derivatives = (a.polygamma(n) for n in (0, 2, 3))
        return [special.zeta(a, x), a.igamma(x), a.igammac(x), *derivatives]

    pairs = torch.cartesian_prod(EXTREMES, EXTREMES).T.contiguous()
    assert_each_agrees(
        functions, [x.float() for x in functions(*pairs.double())], *pairs, rtol=1e-5, atol=1e-12
    )


def test_nan_and_infinity_pass_through_as_in_eager():
    def functions(x):
        pooled = functional.adaptive_max_pool1d(x, 2, True)
        return [
            *torch.var_mean(x, 1),
            *x.sort(stable=True),
            *pooled,
            *x.cummax(1),
            x.softmax(1),
            x.polygamma(1),
        ]

    x = torch.cartesian_prod(*[torch.tensor([-math.inf, 0.5, math.inf, math.nan])] * 3)
    assert_each_agrees(functions, functions(x), x)


def test_bessel_functions_are_exact_in_doubles():
    """Eager's J, Y and Ai have only six digits, even in f64."""
    x = torch.cat([torch.linspace(-20, 20, 401), torch.tensor([1e-30, 300])]).double()
    names = {f"bessel_{n}": n for n in ("j0", "j1", "y0", "y1")}
    for n in ("k0", "k1"):
        names |= {f"modified_bessel_{n}": n, f"scaled_modified_bessel_{n}": f"{n}e"}
    arrays = [
        *(getattr(scipy.special, n)(x.numpy()) for n in names.values()),
        scipy.special.airy(x.numpy())[0],
    ]
    wanted = list(map(torch.from_numpy, arrays))
    functions = [getattr(special, name) for name in (*names, "airy_ai")]
    assert_each_agrees(lambda x: [each(x) for each in functions], wanted, x, rtol=1e-12, atol=1e-13)
