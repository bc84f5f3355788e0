"""Judges the ATen rules by PyTorch's own database of operators, against eager PyTorch.

`python -m tests.pytorch.operator_database` prints a line for each op and type, and then the counts.
"""

import argparse
import contextlib
import io
import logging
import math
import os
import random
import re
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import islice

import torch
from torch.testing._internal.common_methods_invocations import ReductionOpInfo, op_db
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo
from torch.utils import _pytree as pytree

import tensorkiln as tk
from tensorkiln.frontend.pytorch.arrays import from_numpy
from tests.support.torch_programs import Function, as_numpy

TYPES = {"f32": torch.float32, "int64": torch.int64, "bf16": torch.bfloat16}
OPS = {op.full_name: op for op in op_db}
CASES = [(name, key) for name, op in OPS.items() for key, x in TYPES.items() if op.supports_dtype(x, "cpu")]

_SAMPLES, _EXTREME_SAMPLES, _SPOILT_SAMPLES, _MOST_ELEMENTS = 5, 4, 2, 20_000
# Besides reductions and functions of each element, these say what becomes of a NaN or an infinity.
_TAKES_NAN = re.compile(
    r"sort|topk|kthvalue|median|quantile|cum|pool|softmax|logsumexp|elu|^(a?min|a?max|std|var|clamp|norm)"
    r"|^nn.functional.(hard|soft|glu|logsig|layer_norm|normalize)|vector_norm|_reduce|search|bucket"
)
# Where each op whose positions are open among ties takes its axis.
_AXIS_PLACES = {"topk": 1, "kthvalue": 1, "mode": 0, "median": 0, "nanmedian": 0}
# Relative to each element, and to the result's largest.
_TOLERANCES = {torch.bfloat16: (1.6e-2, 8e-3), torch.float16: (2e-3, 1e-3)}
_USUAL_TOLERANCE = (2e-5, 2e-6)


def _tensors(tree):
    return [x for x in pytree.tree_leaves(tree) if isinstance(x, torch.Tensor)]


def _is_elementwise(op):
    return isinstance(op, UnaryUfuncInfo | BinaryUfuncInfo)


def _samples(op, dtype, seed):
    """Ordinary ones; the database's with NaN, infinities or huge values; and ordinary ones given those."""
    chooser = random.Random(f"{op.full_name} {seed}")

    def some(source, count, is_wanted=lambda _: True):
        trees = ((x.input, x.args, x.kwargs) for x in islice(source("cpu", dtype, set_seed=False), 400))
        small = [x for x in trees if all(t.numel() < _MOST_ELEMENTS for t in _tensors(x)) and is_wanted(x)]
        return chooser.sample(small, min(count, len(small)))

    def is_extreme(tree):
        return any(not (x.double().abs() < 500).all() for x in _tensors(tree) if not x.is_complex())

    def spoilt(tree, values):
        flat = tree[0].flatten().clone()
        for value in values * (1 + len(flat) // 30):
            flat[chooser.randrange(len(flat))] = value
        return flat.reshape(tree[0].shape), *tree[1:]

    torch.manual_seed(seed)
    chosen = some(op.sample_inputs, _SAMPLES)
    if _is_elementwise(op):
        chosen += some(op.reference_inputs, _EXTREME_SAMPLES, is_extreme)
    if dtype.is_floating_point and (
        _is_elementwise(op) or isinstance(op, ReductionOpInfo) or _TAKES_NAN.search(op.name)
    ):
        large = some(op.sample_inputs, _SPOILT_SAMPLES, lambda x: _tensors(x[0]) and x[0].numel() > 3)
        chosen += map(spoilt, large, ([math.inf, -math.inf, 0, math.nan], [math.inf, -math.inf, 0]))
    return chosen


def _function_of_tensors(op, samples):
    leaves, tree = pytree.tree_flatten(samples)

    def function(*tensors):
        supply = iter(tensors)
        filled = tree.unflatten([next(supply) if isinstance(x, torch.Tensor) else x for x in leaves])
        return [_determined(op.name, op(x, *more, **named), x, more, named) for x, more, named in filled]

    return function, tuple(x.clone() for x in _tensors(samples))


def _determined(name, result, operand, more, named):
    """Without what the op leaves open: fresh memory, the signs and order of vectors, and places of ties."""
    if "empty" in name or name in ("resize_", "resize_as_"):
        return torch.zeros_like(result)
    if "_polynomial_" in name:  # For a NaN, eager returns a variable that it never set.
        return result.masked_fill(torch.as_tensor(operand).isnan() & (more[0] >= 2), math.nan)
    if name in ("svd", "linalg.svd", "linalg.eigh") and isinstance(result, tuple):
        count = result[name != "linalg.eigh"].shape[-1]
        if name == "linalg.svd" and result[0].ndim > 1:
            return result[0][..., :count].abs(), result[1], result[2][..., :count, :].abs()
        return [x[..., :count].abs() if x.ndim else x for x in result]
    if name in ("linalg.eig", "linalg.eigvals"):
        values = result[0] if name == "linalg.eig" else result
        return values.real.sort().values, values.imag.sort().values
    if name in _AXIS_PLACES and isinstance(result, tuple) and operand.ndim:
        (values, places), axis = result, (*more[_AXIS_PLACES[name] :], named.get("dim", -1))[0]
        return values, operand.gather(axis, places if places.ndim == operand.ndim else places.unsqueeze(axis))
    return result


def _export(op, samples):
    function, tensors = _function_of_tensors(op, samples)
    try:
        wanted = pytree.tree_leaves(function(*(x.clone() for x in tensors)))
        with contextlib.redirect_stderr(io.StringIO()):  # A failure prints the graph.
            return torch.export.export(Function(function), tensors), function, tensors, wanted
    except Exception:
        return None


def _is_close(got, wanted, exact, is_elementwise):
    """`exact` is eager's result in f64, if any. A result as near to that as eager's own is right too."""
    if not (wanted.is_floating_point() or wanted.is_complex()):
        return torch.equal(got, wanted)
    relative, overall = _TOLERANCES.get(wanted.dtype, _USUAL_TOLERANCE)
    if exact is not None and exact.shape == wanted.shape:  # What the type cannot hold is infinite, or 0.
        rounded = exact.to(wanted.dtype)
        exact = torch.where(rounded.isinf(), rounded, exact)
    got, wanted = (x.to(torch.complex128 if x.is_complex() else torch.float64) for x in (got, wanted))
    sizes = wanted.abs()[wanted.isfinite()]
    scale = min(float(sizes.max()), 1 if is_elementwise else 1e3) if len(sizes) else 0
    is_near = torch.isclose(got, wanted, relative, overall * scale + 1e-38, equal_nan=True)
    if exact is not None and exact.shape == wanted.shape and exact.numel():
        errors = (wanted - exact).abs().nan_to_num(0, 0, 0)
        # Rounding errors spread through a sum, but one wild element of eager's must not excuse the others.
        margin = 2 * (errors if is_elementwise else errors.clamp(min=min(errors.max(), 50 * overall * scale)))
        is_near |= torch.isclose(got, exact.to(got.dtype), 0, 0, equal_nan=True)
        is_near |= exact.isfinite() & (
            (got - exact).abs() <= relative * exact.abs() + overall * scale + margin
        )
    return bool(is_near.all())


def judge(case, seed=0):
    """One of "passed", "refused", "wrong" and "not exported", and what was seen."""
    op = OPS[case[0]]
    with warnings.catch_warnings(action="ignore"):
        samples = _samples(op, TYPES[case[1]], seed)
        verdict = _judge_together(op, samples)
        if verdict[0] == "not exported":
            samples = [x for x in samples if _export(op, [x])]
            verdict = _judge_together(op, samples)
        if verdict[0] == "refused":  # One refusal must not hide a wrong result of another sample.
            return next((x for one in samples if (x := _judge_together(op, [one]))[0] == "wrong"), verdict)
    return verdict


def _judge_together(op, samples):
    if not (exported := _export(op, samples)) or not exported[3]:
        return "not exported", ""
    program, function, tensors, wanted = exported
    try:
        results = tk.compile(program)(*(x.clone() for x in tensors))
    except tk.CompileError as error:
        return "refused", str(error).splitlines()[-1].split(": ", 1)[-1]
    try:
        exact = pytree.tree_leaves(function(*(x.double() if x.is_floating_point() else x for x in tensors)))
    except RuntimeError:
        exact = [None] * len(wanted)
    pairs = [
        (torch.as_tensor(x, dtype=torch.float64 if isinstance(x, float) else None), y)
        for x, y in zip(wanted, exact, strict=True)
        if x is not None
    ]
    for number, (array, (want, best)) in enumerate(zip(results[: len(pairs)], pairs, strict=True)):
        got, best = from_numpy(array, want.dtype), best if isinstance(best, torch.Tensor) else None
        is_alike = (array.dtype, got.shape) == (as_numpy(want).dtype, want.shape)
        if not (is_alike and _is_close(got, want.detach(), best, _is_elementwise(op))):
            return "wrong", f"result {number}: {_differences(got, want)}"
    return "passed", ""


def _differences(got, wanted):
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return f"{got.dtype}{list(got.shape)} for {wanted.dtype}{list(wanted.shape)}"
    places = ~torch.isclose(got, wanted, 1e-2 if got.itemsize == 2 else 1e-5, 0, equal_nan=True)
    return f"{got[places][:4].tolist()} for {wanted[places][:4].tolist()}"


def _judge_safely(seed, case):
    try:
        return judge(case, seed)
    except Exception as error:
        return "crashed", repr(error)[:300]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME[:TYPE]")
    parser.add_argument("--seed", type=int, default=0, help="picks the samples, and their values")
    options = parser.parse_args()
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    cases = [x for x in CASES if not options.names or {x[0], ":".join(x)} & {*options.names}]
    counts = Counter()
    with ProcessPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        verdicts = pool.map(partial(_judge_safely, options.seed), cases)
        for case, (verdict, detail) in zip(cases, verdicts, strict=True):
            print(":".join(case), verdict, detail, flush=True)
            counts[case[1], verdict] += 1
    print(*(f"{key} {verdict}: {count}" for (key, verdict), count in sorted(counts.items())), sep="\n")
    return any(verdict in ("wrong", "crashed") for _, verdict in counts)


if __name__ == "__main__":
    sys.exit(main())
