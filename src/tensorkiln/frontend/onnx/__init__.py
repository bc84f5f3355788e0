"""ONNX models, as a table over the op library. The only user of the `onnx` package."""
