"""Branches, loops, recurrent ops and functions, against ONNX Runtime."""

import numpy as np
import pytest

import tensorkiln as tk
from tests.onnx.support import check, floats, parse


def test_a_branch_on_data_reads_outer_values():
    text = """(float[n] x, bool c) => (y) {
        y = If(c) <then_branch = a () => (float[n] p) { p = Mul(x, w) },
                   else_branch = b () => (float[n] q) <float two = {2}> { q = Add(x, two) }>
    }"""
    check(parse(text, 11, w=(1,)), [(3,), True], [(1,), False], [(0,), True])


def test_a_known_condition_leaves_the_other_branch_unread():
    text = """(float[n, 1] x) => (y) {
        s = Shape(x)  m = Gather(s, one)  c = Equal(m, one)
        y = If(c) <then_branch = a () => (p) { p = Squeeze<axes = [1]>(x) },
                   else_branch = b () => (q) { k = NonZero(x)  q = Cast<to = 1>(k) }>
    }"""
    check(parse(text, 11, one=1), [(3, 1)])


def test_a_loop_that_data_ends():
    text = """(float[n] x, int64 most) => (y) {
        y = Loop(most, yes, x) <body = g (int64 i, bool c, float[n] a) => (bool d, float[n] b) {
            b = Add(a, a)  t = ReduceL1<keepdims = 0>(b)  d = Less(t, limit)
        }>
    }"""
    check(parse(text, yes=True, limit=np.float32(100)), [(3,), 50], [(1,), 2], [(4,), 0])


def test_a_loop_over_a_run_time_size_stacks_its_outputs():
    text = """(float[n, 3] x) => (y, z) {
        s = Shape(x)  m = Gather(s, zero)
        y, z = Loop(m, yes, first) <body = g (int64 i, bool c, float[1, 3] a) => (bool d, b, e) {
            d = Identity(c)  j = Add(i, one)  p = Unsqueeze(i, front)  q = Unsqueeze(j, front)
            row = Slice(x, p, q)  b = Add(a, row)  e = Tanh(b)
        }>
    }"""
    check(parse(text, yes=True, zero=0, one=1, front=[0], first=(1, 3)), [(5, 3)], [(1, 3)])


def test_a_slice_that_data_would_shorten_ends_the_call():
    model = parse("(float[n] x, int64[1] at) => (y) { end = Add(at, two)  y = Slice(x, at, end) }", two=[2])
    executable = check(model, [(5,), [3]], [(2,), [0]])
    with pytest.raises(tk.ArgumentError, match="Slice node of y: the index 4 is out of range"):
        executable(floats(5), np.int64([4]))


def test_a_scan_with_axes_and_directions():
    text = """(float[b] first, float[b, n] x) => (y, z) {
        y, z = Scan(first, x) <num_scan_inputs = 1, scan_input_axes = [-1], scan_input_directions = [1],
            scan_output_axes = [1], scan_output_directions = [1],
            body = g (float[b] a, float[b] e) => (c, d) { c = Add(a, e)  d = Mul(c, a) }>
    }"""
    check(parse(text, 11), [(2,), (2, 5)], [(1,), (1, 1)])


@pytest.mark.parametrize(
    ("kind", "gates", "attributes", "more"),
    [
        ("RNN", 1, 'activations = ["LeakyRelu", "Tanh"], activation_alpha = [0.2]', ""),
        ("GRU", 3, "linear_before_reset = 1", ""),
        ("GRU", 3, "clip = 0.7", ""),
        ("LSTM", 4, "input_forget = 1", ", h"),
        ("LSTM", 4, "clip = 0.9", ", h, p"),
    ],
)
def test_recurrent_ops_in_both_directions_with_lengths(kind, gates, attributes, more):
    outputs = "y, last, cell" if kind == "LSTM" else "y, last"
    text = f"""(float[n, b, 3] x, int32[b] lengths, float[2, b, 4] h) => ({outputs}) {{
        {outputs} = {kind}<hidden_size = 4, direction = "bidirectional", {attributes}>(
            x, w, r, bias, lengths, h{more})
    }}"""
    model = parse(text, 13, w=(2, 4 * gates, 3), r=(2, 4 * gates, 4), bias=(2, 8 * gates), p=(2, 12))
    calls = [(5, 3, 3), np.int32([5, 2, 0]), (2, 3, 4)], [(1, 1, 3), np.int32([1]), (2, 1, 4)]
    check(model, *calls, tolerance=1e-4)


def test_local_functions_pass_attributes_and_optional_inputs_on():
    text = """(float[n] x) => (y, z) { y = local.outer<slope = 0.5>(x, top)  z = local.outer(x) }
    <domain: "local", opset_import: ["": 17, "local": 1]>
    outer <slope: float = 0.25> (a, high) => (b) {
        c = local.inner<alpha: float = @slope>(a)  b = Clip(c, , high)
    }
    <domain: "local", opset_import: ["": 17]>
    inner <alpha> (a) => (b) { b = LeakyRelu<alpha: float = @alpha>(a) }"""
    check(parse(text, top=np.float32(0.1)), [(9,)])
