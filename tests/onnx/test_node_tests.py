"""A seeded sample of ONNX's own tests. `node_tests.py` counts them all."""

import random

import numpy as np
import pytest

import tensorkiln as tk
from tests.onnx.node_tests import ROUNDED_ZEROS, numeric_cases, results_of, run_case


@pytest.mark.parametrize("count", [250, pytest.param(None, marks=pytest.mark.slow)])
def test_none_is_wrong_and_few_are_refused(count):
    names = sorted(numeric_cases().keys() - ROUNDED_ZEROS)
    names, refused = random.Random(0).sample(names, count or len(names)), []
    for name in names:
        try:
            run_case(numeric_cases()[name])
        except tk.CompileError:
            refused.append(name)
        except AssertionError as error:
            raise AssertionError(name) from error
    assert len(refused) < 0.06 * len(names), refused


@pytest.mark.parametrize("name", sorted(ROUNDED_ZEROS))
def test_where_the_expected_values_hold_rounding_errors_ours_match_double_precision(name):
    case = numeric_cases()[name]
    ((inputs, _),), model = case.data_sets, case.model
    ours = results_of(model, inputs)[0]
    exact = np.fft.ifft(inputs[0][..., 0].astype(np.float64), axis=1)
    np.testing.assert_allclose(ours, np.stack([exact.real, exact.imag], -1), case.rtol, case.atol)
