"""Small models in ONNX's text form, and their comparison with ONNX Runtime."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime

import tensorkiln as tk

onnxruntime.set_default_logger_severity(4)


def parse(text, opset=17, **initializers):
    """`text` starts at the graph's inputs. A tuple for an initializer is the shape of random floats."""
    domains = f'"": {opset}, "com.microsoft": 1, "local": 1'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{domains}]> main {text}")
    for name, x in initializers.items():
        array = floats(*x) if isinstance(x, tuple) else np.asarray(x)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def integers(dtype, low, high, *shape):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def reference(model):
    """Without its optimiser, which would change what is computed."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = [x.name for x in session.get_inputs()]
    return lambda *arguments: session.run(None, dict(zip(names, arguments, strict=True)))


def check(model, *calls, tolerance=2e-5):
    """Each call is a list of arrays, or of the shapes of random floats."""
    executable, expected = tk.compile(model), reference(model)
    for call in calls:
        arguments = [floats(*x) if isinstance(x, tuple) else np.asarray(x) for x in call]
        for ours, theirs in zip(executable(*arguments), expected(*arguments), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance, strict=True)
    return executable
