"""Shape arithmetic as exporters write it, at run-time sizes, against ONNX Runtime."""

import numpy as np
import pytest

import tensorkiln as tk
from tests.onnx.support import check, floats, integers, parse

SIZES = [[(2, 5, 6)], [(1, 1, 6)], [(3, 8, 6)]]
EMPTY = [[(0, 5, 6)], [(2, 0, 6)]]
CONSTANTS = (
    {f"i{n}": n for n in range(4)} | {f"v{n}": [n] for n in range(4)} | {"last": [-1], "end": [2**63 - 1]}
)
ON_SEQUENCES = {
    "heads, in opset 11": (
        11,
        """s = Shape(x)  n = Gather(s, i0)  m = Gather(s, i1)
        a = Unsqueeze<axes = [0]>(n)  c = Unsqueeze<axes = [0]>(m)  t = Concat<axis = 0>(a, c, v2, v3)
        r = Reshape(x, t)  y = Transpose<perm = [0, 2, 1, 3]>(r)""",
        EMPTY,
    ),
    "the top of each row": (13, "t, i = TopK(x, v2)  f = Cast<to = 1>(i)  y = Add(t, f)", EMPTY),
    "sizes of 0 and -1": (13, "t = Concat<axis = 0>(v0, last, v3)  y = Reshape(x, t)", []),
    "a product of sizes, in i32": (
        13,
        """s = Shape(x)  w = Cast<to = 6>(s)  f = Slice(w, v0, v2)  p = ReduceProd(f)  n = Cast<to = 7>(p)
        t = Concat<axis = 0>(n, last)  y = Reshape(x, t)""",
        [],
    ),
    "a shape by way of floats, and a far end": (
        11,
        """s = Shape(x)  w = Cast<to = 6>(s)  f = Cast<to = 1>(w)  g = Slice(f, v0, v2)
        c = Constant<value = float[2] {3, 2}>()  t = Concat<axis = 0>(g, c)  u = Cast<to = 7>(t)
        r = Reshape(x, u)  far = Constant<value = int64[1] {1000000000}>()  a = Slice(r, v0, far, v1)
        y = Add(a, r)""",
        EMPTY,
    ),
    "expand with -1": (
        13,
        """s = Shape(x)  f = Slice(s, v0, v2)  t = Concat<axis = 0>(f, last)  r = Shape(t)
        ones = ConstantOfShape<value = int64[1] {1}>(r)  minus = Mul(ones, last)  e = Equal(t, minus)
        u = Where(e, ones, t)  row = ReduceSum(x, v1)  y = Expand(row, u)""",
        [[(2, 0, 6)]],
    ),
    "a causal mask": (
        14,
        """s = Shape(x)  m = Gather(s, i1)  r = Range(i0, m, i1)  c = Unsqueeze(r, v1)  k = LessOrEqual(r, c)
        f = Cast<to = 1>(k)  u = Trilu<upper = 0>(f)  y = MatMul(u, x)""",
        EMPTY,
    ),
    "a range that counts down": (
        11,
        """s = Shape(x)  m = Gather(s, i1)  d = Neg(i2)  e = Sub(m, i1)  z = Neg(i1)  r = Range(e, z, d)
        y = Gather<axis = 1>(x, r)""",
        [],
    ),
    "a range of floats": (
        11,
        """s = Shape(x)  m = Gather(s, i1)  f = Cast<to = 1>(m)  z = Constant<value = float {0}>()
        h = Constant<value = float {0.5}>()  y = Range(z, f, h)""",
        EMPTY,
    ),
    "the root of a size": (
        13,
        "s = Shape(x)  m = Gather(s, i1)  f = Cast<to = 1>(m)  r = Sqrt(f)  y = Div(x, r)",
        EMPTY,
    ),
    "the root of a fixed size as a size": (
        13,
        """s = Shape(x)  m = Gather(s, v2)  f = Cast<to = 1>(m)  r = Sqrt(f)  n = Cast<to = 7>(r)
        t = Concat<axis = 0>(last, n)  y = Reshape(x, t)""",
        [],
    ),
    "the second half": (
        13,
        "s = Shape(x)  m = Gather(s, v1)  h = Div(m, v2)  y = Slice(x, h, end, v1)",
        EMPTY,
    ),
    "all but the last, backwards": (
        13,
        "a = Slice(x, v0, last, v1)  n = Neg(end)  y = Slice(a, last, n, v1, last)",
        [],
    ),
    "the last position": (13, "y = Gather<axis = 1>(x, last)", [[(0, 5, 6)]]),
    "padding to a multiple": (
        13,
        """s = Shape(x)  m = Gather(s, v1)  r = Mod(m, v3)  d = Sub(v3, r)  p = Mod(d, v3)
        t = Concat<axis = 0>(v0, v0, v0, v0, p, v0)  a = Pad(x, t)  u = Concat<axis = 0>(v0, last, v3, v2)
        y = Reshape(a, u)""",
        [],
    ),
    "tiles": (13, "s = Shape(x)  n = Gather(s, v0)  t = Concat<axis = 0>(v1, v2, n)  y = Tile(x, t)", EMPTY),
    "a size as a result": (13, "y = Size(x)", EMPTY),
    "softmax over the later axes": (11, "y = Softmax<axis = 1>(x)", EMPTY),
    "reductions with attributes": (
        11,
        "a = ReduceMean<axes = [-1]>(x)  c = ReduceSum<axes = [1]>(x)  y = Add(a, c)",
        [],
    ),
    "split and squeeze with attributes": (
        11,
        "a, c = Split<axis = 2, split = [1, 5]>(x)  y = Squeeze<axes = [2]>(a)",
        EMPTY,
    ),
    "an exclusive sum": (14, "y = CumSum<exclusive = 1, reverse = 1>(x, i1)", EMPTY),
    "the best few": (12, "s = Shape(x)  m = Gather(s, v1)  k = Min(m, v3)  a, y = TopK<axis = 1>(x, k)", []),
    "elements by position": (
        13,
        """a = ArgMax<axis = 1>(x)  g = GatherElements<axis = 1>(x, a)  n = Neg(g)
        y = ScatterElements<axis = 1>(x, a, n)""",
        [],
    ),
    "one-hot of a run-time depth": (
        13,
        """s = Shape(x)  m = Gather(s, i1)  a = ArgMin<axis = 1, keepdims = 0>(x)
        w = Constant<value = float[2] {1, 5}>()  y = OneHot<axis = 1>(a, m, w)""",
        [],
    ),
    "einsum": (13, 'y = Einsum<equation = "bik,bjk->bij">(x, x)', []),
    "attention by its definition": (
        23,
        "y = Attention<q_num_heads = 2, kv_num_heads = 2, is_causal = 1>(x, x, x)",
        [],
    ),
}


@pytest.mark.parametrize("name", ON_SEQUENCES)
def test_on_sequences(name):
    opset, nodes, empty = ON_SEQUENCES[name]
    check(parse(f"(float[b, n, 6] x) => (y) {{ {nodes} }}", opset, **CONSTANTS), *SIZES, *empty)


def _scaled(factor):
    return {"scales": np.float32([1, 1, factor, factor])}


ON_IMAGES = {
    "same convolution": ('y = Conv<auto_pad = "SAME_UPPER", strides = [2, 3]>(x, w)', {"w": (3, 4, 3, 2)}),
    "grouped transposed convolution": (
        """y = ConvTranspose<group = 2, strides = [2, 2], pads = [1, 0, 0, 1], output_padding = [1, 0]>(
        x, w, c)""",
        {"w": (4, 3, 3, 3), "c": (6,)},
    ),
    "ceiled maximum": (
        "a, y = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1>(x)",
        {},
    ),
    "ceiled average": (
        """y = AveragePool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1,
        count_include_pad = 1>(x)""",
        {},
    ),
    "instance normalisation": ("y = InstanceNormalization(x, a, a)", {"a": (4,)}),
    "edges, cut and repeated": ('y = Pad<mode = "edge">(x, p)', {"p": [0, -1, 2, 0, 0, 2, 1, 3]}),
    "nearest, twice": (
        'y = Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(x, , scales)',
        _scaled(2),
    ),
    "nearest, a fraction": ("y = Resize(x, , scales)", _scaled(1.7)),
    "linear": ('y = Resize<mode = "linear">(x, , scales)', _scaled(1.5)),
    "cubic": ('y = Resize<mode = "cubic", exclude_outside = 1>(x, , scales)', _scaled(2.5)),
    "sizes by way of floats": (
        """s = Shape(x)  f = Cast<to = 1>(s)  m = Mul(f, scales)  r = Floor(m)  t = Cast<to = 7>(r)
        y = Resize<mode = "linear", coordinate_transformation_mode = "align_corners">(x, , , t)""",
        _scaled(1.25),
    ),
    "scales by way of sizes": (
        """s = Shape(x)  f = Cast<to = 1>(s)  m = Div(f, scales)  r = Ceil(m)  t = Cast<to = 7>(r)
        y = Resize<mode = "linear", coordinate_transformation_mode = "pytorch_half_pixel">(x, , , t)""",
        _scaled(3),
    ),
    "pixel shuffle": ('y = DepthToSpace<blocksize = 2, mode = "CRD">(x)', {}),
    "a classifier's head": (
        "p = GlobalAveragePool(x)  f = Flatten(p)  y = Gemm<transB = 1, alpha = 0.5>(f, w, c)",
        {"w": (3, 4), "c": (3,)},
    ),
}


@pytest.mark.parametrize("name", ON_IMAGES)
def test_on_images(name):
    nodes, weights = ON_IMAGES[name]
    model = parse(f"(float[b, 4, h, v] x) => (y) {{ {nodes} }}", **weights)
    check(model, [(2, 4, 10, 7)], [(1, 4, 1, 1)], [(1, 4, 6, 20)], tolerance=1e-4)


def test_antialiasing():
    text = '(float[1, 1, h, w] x) => (y) { y = Resize<mode = "linear", antialias = 1>(x, , , t) }'
    check(parse(text, 18, t=[1, 1, 4, 5]), [(1, 1, 30, 7)], [(1, 1, 3, 21)], tolerance=1e-4)


@pytest.mark.parametrize("factor", [0.7, 0.6, 1 / 3, 1.3, 1.05])
@pytest.mark.parametrize("rounding", ["Floor", "Ceil"])
def test_a_size_in_floats_is_rounded_as_floats_are_or_turned_down(factor, rounding):
    nodes = f"s = Shape(x)  f = Cast<to = 1>(s)  m = Mul(f, c)  r = {rounding}(m)  t = Cast<to = 7>(r)"
    text = f"(float[n] x) => (y) {{ {nodes}  y = ConstantOfShape(t) }}"
    executable, turned_down = tk.compile(parse(text, c=np.float32(factor))), 0
    for size in range(1, 600):
        try:
            length = len(executable(np.zeros(size, np.float32))[0])
            assert length == getattr(np, rounding.lower())(np.float32(size) * np.float32(factor))
        except tk.ArgumentError as error:
            assert "rounding decides" in str(error)
            turned_down += 1
    assert turned_down < 120 and (factor != 0.7 or not turned_down)


def test_equal_names_are_equal_sizes():
    model = parse("(float[batch, n] a, float[m, batch] b) => (y, z) { y = Neg(a)  z = Neg(b) }")
    executable = check(model, [(2, 3), (4, 2)])
    with pytest.raises(tk.ArgumentError, match="axis 0 of a and axis 1 of b are both batch, but are 2 and 3"):
        executable(floats(2, 3), floats(4, 3))
    assert [x.shape for x in tk.compile(model, shapes={"a": (2, None)}).signature.arguments] == [
        (2, None),
        (None, 2),
    ]


def test_a_table_of_positions_bounds_the_length():
    nodes = "s = Shape(x)  n = Gather(s, v1)  p = Slice(table, v0, n)  y = Add(x, p)"
    model = parse(f"(float[b, n, 6] x) => (y) {{ {nodes} }}", table=(8, 6), **CONSTANTS)
    with pytest.raises(tk.ArgumentError, match=r"Add node of y .* 9"):
        check(model, *SIZES, *EMPTY)(floats(1, 9, 6))


def test_a_rank_cannot_depend_on_a_run_time_size():
    executable = check(parse("(float[n, 1] x) => (y) { y = Squeeze(x) }"), [(3, 1)], [(0, 1)])
    with pytest.raises(tk.ArgumentError, match="give it axes"):
        executable(floats(1, 1))


def test_an_index_out_of_range_is_clamped_unless_it_is_checked():
    model = parse('(int64[n] at) => (y) { ["embed"] y = Gather(table, at) }', table=(5, 3))
    clamping = check(model, [integers(np.int64, -5, 5, 9)])
    np.testing.assert_array_equal(clamping(np.int64([99]))[0], floats(5, 3)[-1:])
    with pytest.raises(tk.Error, match=r"embed \(Gather\): the index 99 is out of range for a size of 5"):
        tk.compile(model, check_indices=True)(np.int64([1, 99]))
