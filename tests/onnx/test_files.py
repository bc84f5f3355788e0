"""Reading a model: its forms, its external data, the cache, and what is refused."""

import os
import random
import subprocess
import sys

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from tests.onnx.support import floats, parse

X = floats(2, 30)


def layer(scale=1):
    text = """(float[n, 30] x, float[30, 20] w) => (y) {
        p = MatMul(x, w)  a = Add(p, bias)  r = Reshape(a, shape)  y = Resize(r, , scales)
    }"""
    return parse(text, w=floats(30, 20) * scale, bias=(20,), shape=[-1, 4], scales=np.float32([1, 2]))


def expected(scale=1):
    return pytest.approx((X @ floats(30, 20) * scale + floats(20)).reshape(-1, 4).repeat(2, 1), abs=1e-4)


def save_apart(model, folder, **entries):
    folder.mkdir(exist_ok=True)
    path = folder / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, location="model.data", size_threshold=1000)
    model = onnx.load(path, load_external_data=False)
    for entry in model.graph.initializer[0].external_data:
        entry.value = entries.get(entry.key, entry.value)
    path.write_bytes(model.SerializeToString())
    return path


def test_a_path_bytes_and_a_proto_are_one_program(tmp_path):
    model, path = layer(), tmp_path / "no suffix"
    path.write_bytes(data := model.SerializeToString())
    for source in (model, data, path, save_apart(layer(), tmp_path)):
        assert tk.compile(source)(x=X)["y"] == expected()
    assert model.SerializeToString() == data


def test_the_cache_tells_weights_apart_and_a_hit_loads_no_rules(tmp_path):
    for scale in (1, 2):
        assert tk.compile(save_apart(layer(scale), tmp_path / str(scale)))(X)[0] == expected(scale)
    code = "import sys, tensorkiln as tk; tk.compile(sys.argv[1], fail_on_miss=True); print(*sys.modules)"
    command = [sys.executable, "-c", code, tmp_path / "2" / "model.onnx"]
    modules = subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()
    assert not {"jaxlib", "onnxruntime", "tensorkiln.frontend.onnx.rules"} & set(modules)


def test_external_weights_leave_shapes_in_the_program(tmp_path):
    executable = tk.compile(layer(), external_weights=True)
    assert list(executable.external_weights) == ["w", "bias"]
    executable.save(tmp_path / "m.kiln")
    assert tk.load(tmp_path / "m.kiln", weights={"w": floats(30, 20) * 3, "bias": floats(20)})(X)[
        0
    ] == expected(3)


def test_a_constant_node_may_have_external_data(tmp_path):
    model = parse("(float[2] x) => (y) { c = Constant<value = float[2] {0, 0}>()  y = Add(x, c) }")
    model.graph.node[0].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(floats(2)))
    onnx.save(
        model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0, convert_attribute=True
    )
    assert tk.compile(tmp_path / "m.onnx")(floats(2))[0] == pytest.approx(2 * floats(2))


@pytest.mark.parametrize("way", ["absolute", "parent", "link", "linked folder"])
def test_external_data_stays_inside_the_folder(way, tmp_path):
    outside = save_apart(layer(), tmp_path / "other").with_suffix(".data")
    places = {
        "absolute": str(outside),
        "parent": "../other/model.data",
        "link": "a",
        "linked folder": "b/model.data",
    }
    path = save_apart(layer(), tmp_path / "own", location=places[way])
    (path.parent / "a").symlink_to(outside)
    (path.parent / "b").symlink_to(outside.parent)
    with pytest.raises(tk.CompileError, match="outside the model's folder"):
        tk.compile(path)


def test_links_into_one_folder_of_blobs_are_followed(tmp_path):
    save_apart(layer(), tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for number, name in enumerate(["model.onnx", "model.data"]):
        (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / str(number))
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{number}")
    assert tk.compile(tmp_path / "snapshot" / "model.onnx")(X)[0] == expected()


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "gone"}, "is missing"),
        ({"location": "pipe"}, "is missing"),
        ({"offset": "8"}, "is cut short"),
        ({"offset": "x"}, "makes no sense"),
        ({"length": "4"}, "makes no sense"),
    ],
)
def test_faulty_external_data(entries, message, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(tk.CompileError, match=message):
        tk.compile(save_apart(layer(), tmp_path, **entries))


def test_bytes_have_no_folder(tmp_path):
    with pytest.raises(tk.CompileError, match="pass the model's path"):
        tk.compile(save_apart(layer(), tmp_path).read_bytes())


def test_a_file_that_is_cut_short_or_no_model(tmp_path):
    data, path = layer().SerializeToString(), tmp_path / "m.onnx"
    for damaged in (*(data[:n] for n in range(0, len(data) - 40, 37)), b"<html>Not found</html>"):
        path.write_bytes(damaged)
        with pytest.raises(tk.CompileError, match=r"cannot read .*m\.onnx: .*cut short"):
            tk.compile(path)
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(tk.CompileError, match="git lfs pull"):
        tk.compile(path)


def test_changed_bytes_give_a_program_or_a_message(tmp_path):
    text = """(float[n, 2, 4] x) => (y) {
        c = Conv<pads = [1, 1], strides = [2]>(x, w)  t = Transpose<perm = [0, 2, 1]>(c)
        r = Reshape(t, shape)  y = Softmax<axis = 1>(r)
    }"""
    data, generator = parse(text, w=(1, 2, 2), shape=[0, -1]).SerializeToString(), random.Random(0)
    for _ in range(400):
        changed = bytearray(data)
        changed[generator.randrange(len(data))] = generator.choice([0, 1, 2, 7, 127, 255])
        (tmp_path / "m.onnx").write_bytes(changed)
        try:
            tk.compile(tmp_path / "m.onnx")
        except tk.CompileError as error:
            assert "m.onnx" in str(error)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Add(x, nothing)", "reads 'nothing', which nothing gives"),
        ("z = Neg(x)", "nothing gives the output 'y'"),
        ("y = Neg(z)  z = Neg(y)", "depends on its own output"),
        ("y = Neg(x)  y = Abs(x)", "two nodes give"),
        ("y = Add(x, whole)", "mix float and int64"),
        ("y = Add(x)", r"gives it the inputs \['A', 'B'\]"),
        ("y = Add(x, three)", "two sizes to be equal"),
        ("y = Softmax<axis = 2>(x)", "do not fit a rank of 2"),
        ("y = Softmax<axes = [1]>(x)", "no attribute 'axes'"),
        ("y = Gather(three, whole)", "at most 3"),
        ("y = DepthToSpace<blocksize = 2>(x)", "do not fit together"),
        ("y = Gelu(x)", "opset 17 does not have it"),
        ("y = other.Op(x)", "no opset for the domain 'other'"),
    ],
)
def test_an_inconsistent_model(nodes, message):
    with pytest.raises(tk.CompileError, match=message):
        tk.compile(parse(f"(float[n, 2] x) => (y) {{ {nodes} }}", whole=5, three=(3,)))


@pytest.mark.parametrize(("opset", "message"), [(6, "too old"), (999, "newer than the onnx package")])
def test_opsets_out_of_reach(opset, message):
    with pytest.raises(tk.CompileError, match=message):
        tk.compile(parse("(float[2] x) => (y) { y = Add(x, x) }", opset))


def test_a_definition_that_rejects_its_attributes():
    with pytest.raises(tk.CompileError, match="Pack node of y: bits must be"):
        tk.compile(parse("(uint8[8] x) => (y) { y = Pack<bits = 0>(x) }", 29))


def test_a_function_that_calls_itself():
    text = """(float[2] x) => (y) { y = local.f(x) }
    <domain: "local", opset_import: ["local": 1]> f (a) => (b) { b = local.f(a) }"""
    with pytest.raises(tk.CompileError, match="nest more than"):
        tk.compile(parse(text))


def test_one_error_lists_each_refused_node_once():
    text = """(float[n] x, string[1] words, bool c, int64 count) => (a, b, d, e, f, g, h) {
        ["unused"] u = NonZero(x)
        ["find"] k = NonZero(x)  s = Shape(k)  fine = ConstantOfShape(s)  a = Neg(fine)
        ["noise"] r = RandomNormalLike(x)  t = ReduceMax<keepdims = 0>(r)  ["steps"] b = Range(t, t, t)
        ["list"] l = SplitToSequence(x)  ["join"] d = ConcatFromSequence<axis = 0>(l)
        e = If(c) <then_branch = p () => (i) { ["inner"] i = local.Custom(x) },
                   else_branch = q () => (j) { ["other"] j = Unique(x) }>
        ["grow"] f = Loop(count, c, x) <body = w (int64 z, bool go, v) => (on, more) {
            on = Identity(go)  more = Concat<axis = 0>(v, one)
        }>
        ["stack"] g = Loop(count, c) <body = w (int64 z, bool go) => (on, item) {
            on = Not(go)  item = Neg(z)
        }>
        h = Identity(words)
    }"""
    with pytest.raises(tk.CompileError) as caught:
        tk.compile(parse(text, one=(1,)))
    lines = [line.strip() for line in str(caught.value).splitlines()[1:]]
    assert all("; " in line for line in lines)
    assert sorted(line.split(":")[0] for line in lines) == [
        *(
            "node find (NonZero)",
            "node grow (Loop)",
            "node inner (local.Custom)",
            "node join (ConcatFromSequence)",
        ),
        *("node list (SplitToSequence)", "node noise (RandomNormalLike)", "node other (Unique)"),
        *("node stack (Loop)", "node steps (Range)", "the input 'words'"),
    ]
