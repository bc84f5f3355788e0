"""Dynamic sizes give eager's shapes or an ArgumentError, from an export in memory and from its file."""

import io

import pytest
import torch
from torch import nn
from torch.export import Dim, export
from torch.nn import functional

import tensorkiln as tk
from tests.support.torch_programs import Function, assert_agrees

ANY = Dim.DYNAMIC
ones, randn = torch.ones, torch.randn


@pytest.fixture(params=["in memory", "saved"])
def build(request):
    def compile_(function, arguments, sizes, **options):
        program = export(Function(function), arguments, dynamic_shapes=[sizes])
        if request.param == "saved":
            torch.export.save(program, file := io.BytesIO())
        return tk.compile(file.getvalue() if request.param == "saved" else program, **options)

    return compile_


def strided(x):
    for taps, step in ((10, 5), (3, 2), (2, 2)):
        x = functional.conv1d(x, ones(4, x.shape[1], taps) / taps, stride=step)
    x = x.transpose(1, 2).contiguous()
    return x.view(*x.shape[:-1], -1, 2)


def u_net(x):
    low = functional.interpolate(functional.max_pool2d(x, 2), scale_factor=2.0)
    low = functional.pad(low, (0, x.shape[3] - low.shape[3], 0, x.shape[2] - low.shape[2]))
    half = functional.interpolate(x, scale_factor=0.5, mode="bilinear")
    return torch.cat([x, low, functional.interpolate(half, x.shape[2:], mode="bicubic")], 1)


def thumbnails(x):
    return [
        *(functional.interpolate(x, (7, 9), mode=mode, antialias=True) for mode in ("bilinear", "bicubic")),
        functional.interpolate(x, scale_factor=0.3, mode="bilinear", antialias=True),
        *functional.adaptive_max_pool2d(x, (3, 5), return_indices=True),
    ]


def arithmetic(x):
    n = x.shape[1]
    return (
        *(x * n**-0.5, x / (n * 1.5 + 1), x[:, n // 2 :], x[:, -1], x.roll(n // 3, 1), x.flip(1)[:, ::3]),
        *(torch.arange(n, 0, -2), torch.zeros(-(n // -4)), torch.ones(n, n).tril(2 - n), x.unfold(1, 3, 2)),
    )


def attend(q, k, v, new):
    return functional.scaled_dot_product_attention(q, torch.cat([k, new], 1), torch.cat([v, new], 1))


PAST = Dim("past", min=0, max=99)
PICTURES = [(2, 2, 40, 50)], ({2: ANY, 3: ANY},), [[(2, 2, 37, 61)], [(2, 2, 16, 17)]]
CASES = {
    strided: ([(2, 1, 1600)], ({0: ANY, 2: ANY},), [[(1, 1, 1234)], [(3, 1, 101)]]),
    u_net: PICTURES,
    thumbnails: PICTURES,
    arithmetic: ([(2, 12)], ({0: ANY, 1: ANY},), [[(1, 17)], [(3, 10)]]),
    attend: (
        [(2, 1, 8), (2, 5, 8), (2, 5, 8), (2, 1, 8)],
        (None, {1: ANY}, {1: ANY}, None),
        [[(2, 1, 8), (2, n, 8), (2, n, 8), (2, 1, 8)] for n in (1, 9)],
    ),
    lambda k, new: torch.cat([k, new]).softmax(0): (
        [(5, 8), (3, 8)],
        ({0: PAST}, {0: ANY}),
        [[(0, 8), (3, 8)], [(1, 8), (1, 8)]],
    ),
    lambda x: (*x.sort(0), *x.topk(2)): ([(5, 3)], ({0: PAST},), [[(0, 3)], [(1, 3)]]),
    lambda x: torch.vmap(torch.dot)(x, x.flip(1)): ([(5, 3)], ({0: ANY},), [[(2, 3)]]),
    lambda x, y: x.repeat(2) + y[1:]: ([(3,), (7,)], ({0: PAST}, {0: 2 * PAST + 1}), [[(5,), (11,)]]),
}


@pytest.mark.parametrize("function", CASES)
def test_other_sizes_agree_with_eager(build, function):
    torch.manual_seed(0)
    example, sizes, calls = CASES[function]
    executable = build(function, tuple(map(randn, example)), sizes)
    for shapes in calls:
        assert_agrees(executable, function, *map(randn, shapes), roundings=256)


@pytest.mark.parametrize(
    ("function", "size", "message"),
    [
        (lambda x: x.squeeze(0), 1, "squeeze keeps axis 0"),
        (lambda x: x[-2:] * 2, 1, "1"),
        (lambda x: x.max(), 0, "arguments_0_axis_0 >= 1"),
        (lambda x: x + 1 if x.shape[0] % 3 else x, 6, "assumed that .*arguments_0_axis_0 % 3"),
        (
            lambda x: functional.interpolate(x[None, None], scale_factor=0.7),
            90,
            "a rounding error away from 63",
        ),
    ],
)
def test_a_size_that_would_get_a_wrong_shape_is_an_error(build, function, size, message):
    executable = build(function, (ones(8),), ({0: ANY},))
    assert_agrees(executable, function, randn(10))
    with pytest.raises(tk.ArgumentError, match=message):
        executable(ones(size))


def test_a_mismatch_names_the_arguments():
    class Masked(nn.Linear):
        def forward(self, x, mask):
            return super().forward(x) * mask

    executable = tk.compile(export(Masked(3, 3), (ones(4, 3), ones(4, 1)), dynamic_shapes=[{0: PAST}] * 2))
    with pytest.raises(tk.ArgumentError, match="mask_axis_0 is 2, but the export needs it to be x_axis_0"):
        executable(ones(4, 3), ones(2, 1))


def test_what_was_assumed_is_asked_of_the_right_argument():
    class Alike(nn.Module):
        def forward(self, x, x_0, *, more):
            parts = x[0], x_0, more["a.b"], more["a_b"]
            assert all(
                len_ % n == 0 for (len_,), n in zip((x.shape for x in parts), (2, 3, 5, 7), strict=True)
            )
            return torch.cat(parts)

    free, named = {0: Dim.AUTO}, {"more": {"a.b": ones(10), "a_b": ones(14)}}
    sizes = {"x": [free], "x_0": free, "more": {"a.b": free, "a_b": free}}
    executable = tk.compile(export(Alike(), ([ones(4)], ones(6)), named, dynamic_shapes=sizes))
    assert executable(*map(ones, (8, 9, 25, 49)))[0].shape == (91,)
    with pytest.raises(tk.ArgumentError, match="% 5"):
        executable(*map(ones, (8, 9, 49, 49)))


def test_positions_may_be_read_from_tensors(build):
    def window(x, position):
        at = position.item()
        torch._check(at >= 0)
        torch._check(at + 3 <= x.shape[0])
        written = x.clone()
        written[at : at + 2] = 5
        return x.narrow(0, at, 2) * at, x[at : at + 3], x[at], x.tril(at), written

    executable = build(window, (randn(8, 4), torch.tensor(2)), (None, None), check_indices=True)
    for at in (0, 5):
        assert_agrees(executable, window, randn(8, 4), torch.tensor(at))
    with pytest.raises(tk.Error, match="the index 9 is out of range"):
        executable(randn(8, 4), 9)


def test_a_dynamic_integer_is_an_argument(build):
    executable = build(lambda x, n: x * n + n // 2, (ones(2), 5), (None, ANY))
    assert executable(ones(2), 7)[0].tolist() == [10, 10]


def test_given_shapes_fix_the_sizes(build):
    executable = build(lambda x, y: x[1:] + y[1:], (ones(5), ones(5)), ({0: ANY}, {0: ANY}), shapes={0: (9,)})
    assert [x.shape for x in (*executable.signature.arguments, *executable.signature.results)] == [
        (9,),
        (9,),
        (8,),
    ]
