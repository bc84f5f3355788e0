"""The elementary functions are within 3 ULP, stay in range, and follow C on special values."""

import functools
import re

import numpy as np
import pytest

from tensorkiln.base.dtypes import DType
from tensorkiln.base.targets import CPU_TARGETS
from tensorkiln.toolchain.llvm import compile_assembly
from tests.support.accuracy import BINARY, RANGES, UNARY, inputs, reference, ulp_errors
from tests.support.operations import RUNNABLE, Loop, build, link, module_text

F32, F64 = DType.F32, DType.F64
FUNCTIONS = [*UNARY, *BINARY]
INF = np.inf
EXACT = {
    "exp": {0: 1, -INF: 0, -1e9: 0},
    "expm1": {-INF: -1, -50: -1},
    "tanh": {INF: 1, -25: -1},
    "logistic": {0: 0.5, INF: 1, 50: 1, -INF: 0},
    "erf": {INF: 1, -7: -1},
    "erfc": {0: 1, INF: 0, -INF: 2},
    "cos": {0: 1},
    "cosh": {0: 1, -INF: INF},
    "acos": {1: 0},
    "acosh": {1: 0},
    "atanh": {1: INF, -1: -INF},
    "cbrt": {1: 1, -27: -3, 1000: 10, 0.125: 0.5},
    "rsqrt": {4: 0.5},
}

on_each_target = pytest.mark.parametrize("target", RUNNABLE, ids=lambda target: target.name)
in_each_type = pytest.mark.parametrize("dtype", [F32, F64], ids=str)


def loop(op, dtype, lanes):
    return Loop(op, (dtype,) * (1 if op in UNARY else 2), dtype, lanes)


@functools.cache
def library(dtype, target):
    loops = [loop(op, dtype, target.vector_bytes // dtype.itemsize) for op in FUNCTIONS]
    return {key.op: function for key, function in build(loops, target).items()}


@functools.cache
def cases(op, dtype):
    needs_mpmath = dtype is F64 and op in ("erf", "erfc")
    arrays = inputs(op, dtype.numpy, 3000 if needs_mpmath else 60_000)
    return arrays, reference(op, *arrays)


@on_each_target
@in_each_type
@pytest.mark.parametrize("op", FUNCTIONS)
def test_within_three_ulp_and_in_range(op, dtype, target):
    arrays, exact = cases(op, dtype)
    got = library(dtype, target)[op](*arrays)
    errors = ulp_errors(got, exact)
    worst = errors.argmax()
    assert errors[worst] <= 3, f"{op}{[x[worst] for x in arrays]} gave {got[worst]}, not {exact[worst]}"
    low, high = RANGES.get(op, (-INF, INF))
    assert not np.any((got < low) | (got > high))


@on_each_target
@in_each_type
def test_simple_values_are_exact(dtype, target):
    functions = library(dtype, target)
    for op, known in EXACT.items():
        assert functions[op](np.array(list(known), dtype.numpy)).tolist() == list(known.values()), op
    x, y, expected = np.array(
        [
            (-3, 5, -243),
            (np.nan, 0, 1),
            (1, np.nan, 1),
            (-1, INF, 1),
            (2, -20, 2**-20),
            (10, 3, 1000),
            (9, 0.5, 3),
        ],
        dtype.numpy,
    ).T
    assert functions["pow"](x, y).tolist() == expected.tolist()


@on_each_target
@pytest.mark.parametrize(("dtype", "lanes"), [(F32, 1), (F32, 3), (F32, 64), (F64, 1), (F64, 12)], ids=str)
def test_the_lane_count_changes_no_result(dtype, lanes, target):
    ops = FUNCTIONS if lanes == 1 else ["exp", "log", "erf", "sin"]
    for key, function in build([loop(op, dtype, lanes) for op in ops], target).items():
        arrays, _ = cases(key.op, dtype)
        np.testing.assert_array_equal(function(*arrays), library(dtype, target)[key.op](*arrays), key.op)


@pytest.mark.parametrize(
    "target", [t for t in CPU_TARGETS.values() if t not in RUNNABLE], ids=lambda t: t.name
)
def test_other_targets_link_without_a_c_library(target):
    assert link([loop(op, dtype, 4) for op in [*FUNCTIONS, "rem"] for dtype in (F32, F64)], target)


@in_each_type
def test_avx512_has_formulas_of_its_own_only_where_the_manual_says(dtype):
    """`scalef` does not count: it rounds as the two multiplications that it replaces."""
    texts = {op: module_text([loop(op, dtype, 8)], CPU_TARGETS["x86-64-v4"]) for op in FUNCTIONS}
    own = {op for op, text in texts.items() if re.search(r"x86\.avx512\.(?!mask\.scalef)", text)}
    assert own == ({"log", "erf", "erfc", "rsqrt"} if dtype is F32 else {"log"})


@pytest.mark.parametrize(
    ("op", "on_avx512", "on_avx2"),
    [("exp", 12, 17), ("tanh", 15, 17), ("logistic", 15, 15), ("erf", 17, 24), ("log", 15, 20)],
)
def test_hot_functions_stay_short(op, on_avx512, on_avx2):
    for name, budget in (("x86-64-v4", on_avx512), ("x86-64-v3", on_avx2)):
        target = CPU_TARGETS[name]
        assembly = compile_assembly(module_text([loop(op, F32, target.vector_bytes // 4)], target), target)
        usual = re.split(r"retq|\bje\b", assembly.split("loop0:")[1])[0]  # Up to any branch to a slow path.
        words = [line.split()[0] for line in usual.splitlines() if line.startswith("\tv")]
        work = [word for word in words if not any(move in word for move in ("mov", "broadcast", "zeroupper"))]
        assert 0 < len(work) <= budget, work
