"""Counts ONNX's own node tests, from the installed package: `python -m tests.onnx.node_tests [PATTERN]`."""

import collections
import functools
import re
import sys
import warnings

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.runner import Runner

import tensorkiln as tk

# They expect 1.9e-7, a rounding error of NumPy's, where the answer is 0, and allow 1e-7.
ROUNDED_ZEROS = {"test_dft_inverse", "test_dft_inverse_opset19"}
_MOST_CONSTANT_ELEMENTS = 16
_DECIDED_BY_AN_INPUT = re.compile("depends on data|may draw random|its branches give")


@functools.cache
def numeric_cases():
    """Those whose inputs and outputs are all tensors, and none of strings."""

    def is_numeric(value):
        return value.type.tensor_type.elem_type not in (onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING)

    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    return {x.name: x for x in cases if all(map(is_numeric, [*x.model.graph.input, *x.model.graph.output]))}


def _array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def results_of(model, given):
    """If sizes depend on inputs, small ones become constants: first integers, then floats too."""
    inputs = dict(zip((x.name for x in model.graph.input), map(_array, given), strict=True))
    for kinds in ("", "ib", "ibfV"):
        chosen = [
            name
            for n, (name, x) in enumerate(inputs.items())
            if x.dtype.kind in kinds and x.size <= _MOST_CONSTANT_ELEMENTS and (n or x.ndim < 2)
        ]
        copy = onnx.ModelProto.FromString(model.SerializeToString())
        copy.graph.initializer.extend(onnx.numpy_helper.from_array(inputs[name], name) for name in chosen)
        try:
            return list(tk.compile(copy)(*(x for name, x in inputs.items() if name not in chosen)))
        except tk.CompileError as error:
            if kinds == "ibfV" or not _DECIDED_BY_AN_INPUT.search(str(error)):
                raise


def run_case(case):
    """With ONNX's own comparison. A refusal is a `CompileError`, and a wrong value an `AssertionError`."""
    for inputs, expected in case.data_sets:
        results = results_of(case.model, inputs)
        Runner.assert_similar_outputs(list(map(_array, expected)), results, case.rtol, case.atol)


def main(pattern=""):
    counts, is_wrong = collections.Counter(), False
    for name, case in numeric_cases().items():
        if re.search(pattern, name):
            try:
                run_case(case)
                counts["pass"] += 1
            except Exception as error:
                outcome = "refused" if isinstance(error, tk.CompileError) else "differs"
                counts[outcome] += 1
                is_wrong |= outcome == "differs" and name not in ROUNDED_ZEROS
                print(outcome, name, type(error).__name__, " ".join(str(error).split())[:400], flush=True)
    print(f"onnx {onnx.__version__}: {dict(counts)}; {counts['pass'] / counts.total():.1%} pass")
    return is_wrong


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
