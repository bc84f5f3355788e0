"""How far results are from a reference."""

import math
from collections.abc import Sequence

import numpy as np


def error(results: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """The largest |result - expected| / (|expected| + the root mean square of that expected array).

    The second term forgives cancellation in elements near zero. A wrong shape, a NaN or any difference in
    integers gives infinity.
    """
    if len(results) != len(expected):
        return math.inf
    return max(map(_array_error, results, expected))


def relative_error(result: np.ndarray, expected: np.ndarray) -> float:
    """The norm of the difference over the norm of what is expected, which suits narrow types' even noise."""
    if result.shape != expected.shape:
        return math.inf
    return float(np.linalg.norm(result.astype(float) - expected) / np.linalg.norm(expected.astype(float)))


def _array_error(result: np.ndarray, expected: np.ndarray) -> float:
    if result.shape != expected.shape or not np.isfinite(result).all():
        return math.inf
    if np.array_equal(result, expected):
        return 0.0
    if expected.dtype.kind not in "fc" or not np.isfinite(expected).all() or not expected.any():
        return math.inf
    size = np.abs(expected)
    return float(np.max(np.abs(result - expected) / (size + np.sqrt(np.mean(np.square(size))))))
