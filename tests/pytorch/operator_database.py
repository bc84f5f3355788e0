"""Judges the ATen rules by PyTorch's own database of operators, against eager PyTorch.

python -m tests.pytorch.operator_database [NAME ...] prints a line for each op and type, and then the counts.
"""

import contextlib
import io
import logging
import random
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from itertools import islice

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo
from torch.utils import _pytree as pytree

import tensorkiln as tk
from tensorkiln.frontend.pytorch.arrays import from_numpy
from tests.support.torch_programs import Function

TYPES = {"f32": torch.float32, "int64": torch.int64, "bf16": torch.bfloat16}
OPS = {op.full_name: op for op in op_db}
CASES = [(name, key) for name, op in OPS.items() for key, x in TYPES.items() if op.supports_dtype(x, "cpu")]

_SAMPLES, _EXTREME_SAMPLES, _MOST_ELEMENTS = 5, 3, 20_000
# Relative to each element, and to the result's largest.
_TOLERANCES = {torch.bfloat16: (1.6e-2, 8e-3), torch.float16: (2e-3, 1e-3)}
_USUAL_TOLERANCE = (2e-5, 2e-6)


def _tensors(tree):
    return [x for x in pytree.tree_leaves(tree) if isinstance(x, torch.Tensor)]


def _samples(op, dtype):
    """Some ordinary ones; and for functions of each element, some with NaN, infinities, or huge values."""

    def some(samples, count, is_wanted):
        trees = ((x.input, x.args, x.kwargs) for x in islice(samples, 400))
        small = [x for x in trees if all(t.numel() < _MOST_ELEMENTS for t in _tensors(x)) and is_wanted(x)]
        return random.Random(op.full_name).sample(small, min(count, len(small)))

    def is_extreme(tree):
        return any(not (x.double().abs() < 500).all() for x in _tensors(tree) if not x.is_complex())

    torch.manual_seed(0)
    chosen = some(op.sample_inputs("cpu", dtype), _SAMPLES, lambda _: True)
    if isinstance(op, UnaryUfuncInfo | BinaryUfuncInfo):
        chosen += some(op.reference_inputs("cpu", dtype), _EXTREME_SAMPLES, is_extreme)
    return chosen


def _function_of_tensors(op, samples):
    leaves, tree = pytree.tree_flatten(samples)

    def function(*tensors):
        supply = iter(tensors)
        filled = tree.unflatten([next(supply) if isinstance(x, torch.Tensor) else x for x in leaves])
        return [_determined(op.name, op(x, *more, **named), x) for x, more, named in filled]

    return function, tuple(x.clone() for x in _tensors(samples))


def _determined(name, result, operand):
    """Without what the op leaves open: fresh memory, the signs and order of vectors, and places of ties."""
    if "empty" in name or name in ("resize_", "resize_as_"):
        return torch.zeros_like(result)
    if name in ("svd", "linalg.svd", "linalg.eigh") and isinstance(result, tuple):
        count = result[name != "linalg.eigh"].shape[-1]
        if name == "linalg.svd" and result[0].ndim > 1:
            return result[0][..., :count].abs(), result[1], result[2][..., :count, :].abs()
        return [x[..., :count].abs() if x.ndim else x for x in result]
    if name in ("linalg.eig", "linalg.eigvals"):
        values = result[0] if name == "linalg.eig" else result
        return values.real.sort().values, values.imag.sort().values
    if name in ("topk", "kthvalue", "mode", "median", "nanmedian") and isinstance(result, tuple):
        return result[0]
    return result


def _export(op, samples):
    function, tensors = _function_of_tensors(op, samples)
    try:
        wanted = pytree.tree_leaves(function(*(x.clone() for x in tensors)))
        with contextlib.redirect_stderr(io.StringIO()):  # A failure prints the graph.
            return torch.export.export(Function(function), tensors), function, tensors, wanted
    except Exception:
        return None


def _is_close(got, wanted, exact):
    """`exact` is eager's result in f64, if any. A result as near to that as eager's own is right too."""
    if not (wanted.is_floating_point() or wanted.is_complex()):
        return torch.equal(got, wanted)
    relative, overall = _TOLERANCES.get(wanted.dtype, _USUAL_TOLERANCE)
    got, wanted = (x.to(torch.complex128 if x.is_complex() else torch.float64) for x in (got, wanted))
    sizes = wanted.abs()[wanted.isfinite()]
    scale = min(float(sizes.max()), 1e3) if len(sizes) else 0
    is_near = torch.isclose(got, wanted, relative, overall * scale + 1e-38, equal_nan=True)
    if exact is not None and exact.shape == wanted.shape:
        errors = (wanted - exact).abs().nan_to_num(0, 0, 0)
        margin = 2 * float(errors.clamp(max=scale).max()) if errors.numel() else 0
        is_near |= torch.isclose(got, exact.to(got.dtype), relative, overall * scale + margin, equal_nan=True)
    return bool(is_near.all())


def judge(case):
    """One of "passed", "refused", "wrong" and "not exported", and what was seen."""
    op = OPS[case[0]]
    with warnings.catch_warnings(action="ignore"):
        samples = _samples(op, TYPES[case[1]])
        exported = _export(op, samples) or _export(op, [x for x in samples if _export(op, [x])])
        if not exported or not exported[3]:
            return "not exported", ""
        program, function, tensors, wanted = exported
        try:
            results = tk.compile(program)(*(x.clone() for x in tensors))
        except tk.CompileError as error:
            return "refused", str(error).splitlines()[-1].split(": ", 1)[-1]
        try:
            exact = pytree.tree_leaves(
                function(*(x.double() if x.is_floating_point() else x for x in tensors))
            )
        except RuntimeError:
            exact = [None] * len(wanted)
    pairs = [
        (torch.as_tensor(x, dtype=torch.float64 if isinstance(x, float) else None), y)
        for x, y in zip(wanted, exact, strict=True)
        if x is not None
    ]
    for number, (array, (want, best)) in enumerate(zip(results, pairs, strict=False)):
        got = from_numpy(array, want.dtype)
        is_alike = (got.dtype, got.shape) == (want.dtype, want.shape) and len(results) >= len(pairs)
        if not (is_alike and _is_close(got, want.detach(), best if isinstance(best, torch.Tensor) else None)):
            return "wrong", f"result {number}: {_differences(got, want)}"
    return "passed", ""


def _differences(got, wanted):
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return f"{got.dtype}{list(got.shape)} for {wanted.dtype}{list(wanted.shape)}"
    places = ~torch.isclose(got, wanted, 1e-2 if got.itemsize == 2 else 1e-5, 0, equal_nan=True)
    return f"{got[places][:4].tolist()} for {wanted[places][:4].tolist()}"


def _judge_safely(case):
    try:
        return judge(case)
    except Exception as error:
        return "crashed", repr(error)[:300]


def main(names):
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    cases, counts = [x for x in CASES if not names or x[0] in names or ":".join(x) in names], Counter()
    with ProcessPoolExecutor() as pool:
        for case, (verdict, detail) in zip(cases, pool.map(_judge_safely, cases), strict=True):
            print(":".join(case), verdict, detail, flush=True)
            counts[case[1], verdict] += 1
    print(*(f"{key} {verdict}: {count}" for (key, verdict), count in sorted(counts.items())), sep="\n")
    return any(verdict in ("wrong", "crashed") for _, verdict in counts)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
