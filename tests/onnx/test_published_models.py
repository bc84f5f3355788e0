"""MiniLM and a Piper voice from Hugging Face, against ONNX Runtime. `-s` shows the differences."""

import numpy as np
import onnx
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download

import tensorkiln as tk
from tests.onnx.support import floats, integers, reference

pytestmark = pytest.mark.slow

FLOAT, INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64


def minilm(name="model"):
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx")


def sentences():
    for batch, length in ((1, 1), (1, 16), (3, 50), (2, 512)):
        mask = np.arange(length) < length - 7 * np.arange(batch)[:, None]
        yield (
            integers(np.int64, 1000, 20000, batch, length),
            mask.astype(np.int64),
            np.zeros(mask.shape, np.int64),
        )


def pairs(model, calls, source=None):
    executable, expected = tk.compile(source or model), reference(model)
    return [pair for call in calls for pair in zip(executable(*call), expected(*call), strict=True)]


def difference(found):
    assert all(ours.shape == theirs.shape for ours, theirs in found)
    largest = np.max([abs(ours - theirs).max() for ours, theirs in found])
    print(f"largest difference: {largest:.2g}")
    return largest


def test_minilm():
    assert difference(pairs(onnx.load(minilm()), sentences(), minilm())) < 1e-4


def test_minilm_as_onnx_runtime_fuses_it(tmp_path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(minilm(), options)
    model = onnx.load(options.optimized_model_filepath)
    assert "com.microsoft" in {node.domain for node in model.graph.node}
    assert difference(pairs(model, sentences())) < 1e-4


def test_minilm_in_four_bits():
    model = onnx.load(minilm())
    weights = {x.name: x for x in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type == "MatMul" and (weight := weights.get(node.input[1])):
            depth, width = weight.dims
            blocks = onnx.numpy_helper.to_array(weight).T.reshape(width, -1, 32)
            scales = abs(blocks).max(2, keepdims=True) / 7
            codes = np.rint(blocks / scales + 8).astype(np.uint8)
            weight.CopyFrom(
                onnx.numpy_helper.from_array(codes[..., ::2] | codes[..., 1::2] << 4, weight.name)
            )
            model.graph.initializer.append(
                onnx.numpy_helper.from_array(scales.ravel(), f"{weight.name}.scales")
            )
            inputs, sizes = [*node.input, f"{weight.name}.scales"], {"K": depth, "N": width, "block_size": 32}
            node.CopyFrom(
                onnx.helper.make_node("MatMulNBits", inputs, node.output, domain="com.microsoft", **sizes)
            )
    model.opset_import.add(domain="com.microsoft", version=1)
    assert difference(pairs(model, sentences())) < 1e-4


def test_minilm_in_bytes():
    """An activation that a last bit takes to the next code moves all later ones, in any runtime.

    So each quantisation is given ONNX Runtime's own input, and all that lies between two is compared.
    """
    model, calls = onnx.load(minilm("model_quantized")), list(sentences())
    nodes = [node for node in model.graph.node if node.op_type == "DynamicQuantizeLinear"]
    whole, unquantized = tk.compile(model), reference(onnx.load(minilm()))
    model.graph.output.extend(onnx.helper.make_tensor_value_info(x.input[0], FLOAT, None) for x in nodes)
    expected = list(map(reference(model), *zip(*calls, strict=True)))
    for node, value in zip(nodes, expected[0][1:], strict=True):
        node.input[0] += ".given"
        shape = ["batch_size", "sequence_length", value.shape[2]]
        model.graph.input.append(onnx.helper.make_tensor_value_info(node.input[0], FLOAT, shape))
    assert (
        difference(pairs(model, [[*call, *each[1:]] for call, each in zip(calls, expected, strict=True)]))
        < 1e-4
    )
    for call, (theirs, *_) in zip(calls, expected, strict=True):
        ours, (exact,) = whole(*call)[0], unquantized(*call)
        gap, our_error, their_error = (abs(x).mean() for x in (ours - theirs, ours - exact, theirs - exact))
        print(f"mean difference: {gap:.2g}; from the model in floats: {our_error:.2g} and {their_error:.2g}")
        assert our_error < 1.2 * their_error


@pytest.fixture(scope="module")
def voice():
    return hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")


def cut(path, inputs, outputs):
    """The model between those values. `inputs` has the type and shape of each new one."""
    model = onnx.load(path)
    model.graph.value_info.extend(onnx.helper.make_tensor_value_info(name, *x) for name, x in inputs.items())
    model.graph.value_info.extend(onnx.helper.make_tensor_value_info(name, FLOAT, None) for name in outputs)
    return onnx.utils.Extractor(model).extract_model(["input", "input_lengths", "scales", *inputs], outputs)


def phonemes(batch, length):
    return [integers(np.int64, 1, 100, batch, length), length - np.arange(batch), np.float32([0.667, 1, 0.8])]


def test_what_stops_the_whole_voice(voice):
    with pytest.raises(tk.CompileError) as caught:
        tk.compile(voice)
    kinds = [line.split("(")[1].split(")")[0] for line in str(caught.value).splitlines()[1:]]
    assert {x: kinds.count(x) for x in kinds} == {"RandomNormalLike": 2, "NonZero": 21, "Range": 1}


def test_the_voice_before_its_durations(voice):
    model = cut(voice, {}, ["/enc_p/Split_output_0", "/enc_p/Split_output_1", "/dp/Mul_output_0"])
    assert difference(pairs(model, [phonemes(1, 40), phonemes(2, 7), phonemes(1, 5), phonemes(1, 1)])) < 1e-3


def test_the_voice_given_its_durations_and_noise(voice):
    inputs = {
        "/Ceil_output_0": (FLOAT, ["batch_size", 1, "phonemes"]),
        "/Range_output_0": (INT64, ["frames"]),
        "/RandomNormalLike_output_0": (FLOAT, ["batch_size", 192, "frames"]),
    }
    calls = []
    for batch, length in ((1, 30), (2, 7)):
        durations = integers(np.float32, 1, 5, batch, 1, length)
        frames = int(durations.sum(2).max())
        calls.append([*phonemes(batch, length), durations, np.arange(frames), floats(batch, 192, frames)])
    assert difference(pairs(cut(voice, inputs, ["output"]), calls)) < 1e-3
