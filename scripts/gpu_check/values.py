"""Judges a case's values, in the way of its kind. Each judge returns what is wrong, and perhaps an error."""

from functools import cache
from types import SimpleNamespace
from unittest import mock

import numpy as np

from scripts.gpu_check import cases, decoder, digests, sweep_data
from tensorkiln.runtime.comparing import compare

SMALL_BYTES = 32 << 20  # Cases with less traffic are also run in the ways that only test the runtime.


def check(case, device):
    judges = {
        "benchmark": _benchmark,
        "narrow": _narrow,
        "sweep": _sweep,
        "random": _random,
        "module": _module,
    }
    return judges[case["kind"]](case, device)


def _verdict(case, error):
    is_right = error <= case["tolerance"]
    return {
        "error": error,
        "wrong": [] if is_right else [f"the error is {error:.2g}, over {case['tolerance']:g}"],
    }


def _from_digests(case, results):
    with np.load(cases.folder(case) / "expected.npz") as expected:
        return max(digests.error(np.asarray(x), y) for x, y in zip(results, expected.values(), strict=True))


def _benchmark(case, device):
    exe, inputs = cases.load(case, device), cases.inputs(case)
    runs = [cases.run_over_poison(exe, inputs)]
    if case["traffic"] < SMALL_BYTES:
        runs.append(exe(*inputs))
    if case["carried"]:
        runs.append(exe(*map(exe.to_device, inputs), donate=[argument for argument, _ in case["carried"]]))
    return _verdict(case, max(_from_digests(case, results) for results in runs))


@cache
def _measure(name, tolerance):
    """Compiled once for all of a workload's candidates."""
    import jax
    import jax.numpy as jnp

    function = cases.workload(name).function

    def measure(found, *arrays):
        expected = function(*(x.astype(jnp.float64) for x in arrays))
        typical = jnp.sqrt(jnp.mean(jnp.square(expected), -1, keepdims=True))
        errors = jnp.abs(found.astype(jnp.float64) - expected) / (jnp.abs(expected) + typical)
        errors = jnp.where(jnp.isnan(errors), jnp.inf, errors).ravel()
        worst = errors.argmax()
        return errors[worst], (errors > tolerance).sum(), worst, expected.ravel()[worst]

    return jax.jit(measure)


def _narrow(case, device):
    """Every element, against XLA's float64, which would take too long where the bundle is built."""
    import jax

    inputs, measure = cases.inputs(case), _measure(case["source"], case["tolerance"])
    (result,) = cases.run_over_poison(cases.load(case, device), cases.without_weights(case, inputs))
    with jax.enable_x64(True):
        error, count, worst, wanted = (x.item() for x in measure(result, *inputs))
    verdict, place = _verdict(case, error), list(map(int, np.unravel_index(worst, result.shape)))
    example = (
        f"in {count} of {result.size} elements: at {place}, {result.flat[worst]} instead of {wanted:.9g}"
    )
    return verdict | {"wrong": [f"{problem}, {example}" for problem in verdict["wrong"]]}


def _sweep(case, device):
    exe = cases.load(case, device)
    inputs = sweep_data.make(case["data"], exe.signature.arguments)
    results = zip(cases.run_over_poison(exe, inputs), cases.load(case, "cpu")(*inputs), strict=True)
    wrong = []
    for name, (found, expected) in zip(case["results"], results, strict=True):
        _, problem, place = compare(found, expected)
        if problem:
            is_map = place and case["data"][0] == "left"
            wrong.append(
                f"{name}: {problem}" + is_map * f", for {', '.join(str(x[place]) for x in inputs if is_map)}"
            )
    return {"wrong": wrong}


def _random(case, device):
    """The fuzzer's own check, with the program that was compiled for the bundle."""
    from tests.fuzz import checking, generator

    program = generator.generate(case["seed"])
    if program.text() != cases.read(case, "program.mlir.gz").decode():
        raise RuntimeError("the seed gives another program here than where the bundle was built")
    compiled = SimpleNamespace(to_bytes=lambda: cases.read(case, case["file"]))
    try:
        with mock.patch.object(checking, "compile_to_run", return_value=compiled):
            checking.check_program(program, case["seed"], None, device)
    except AssertionError as problem:
        return {"wrong": [str(problem)]}
    return {"wrong": []}


def _module(case, device):
    """Sessions at once on the GPU, against sessions in turn on the CPU."""
    exe, expected = cases.load(case, device), decoder.converse_in_turn(cases.load(case, "cpu"))
    errors = {}
    for kind, place in {"NumPy's": np.asarray, "device": exe.to_device}.items():
        for number, found in enumerate(decoder.converse_at_once(exe, place)):
            for step, wanted in expected[number].items():
                error = np.abs(found[step] - wanted).max() / (np.abs(wanted).max() or 1)
                errors[f"session {number}, with {kind} arrays: {step}"] = float(
                    np.nan_to_num(error, nan=np.inf)
                )
    wrong = [f"{step}: {x}" for step, error in errors.items() for x in _verdict(case, error)["wrong"]]
    return {"error": max(errors.values()), "wrong": wrong}


def exchange_with_jax(case, device):
    """Takes JAX's arrays on the GPU, and gives it ours."""
    import jax

    inputs = cases.inputs(case)
    if jax.default_backend() != "gpu" or not device.endswith(":0"):
        return None
    with jax.enable_x64(any(array.dtype == np.float64 for array in inputs)):
        results = cases.load(case, device)(*jax.device_put(inputs))
        error = _from_digests(case, map(jax.dlpack.from_dlpack, results))
    return _verdict(case, error) | {"exchanged_with_jax": True}


def exchange_with_torch(case, device):
    """Takes PyTorch's tensors as arguments and as `out`, and gives it ours, on two of its streams."""
    if ":" not in device:
        return None
    import torch

    if not torch.cuda.is_available():
        return None
    exe, place, runs = cases.load(case, device), torch.device(device.replace("hip", "cuda")), []
    for stream in (torch.cuda.default_stream(place), torch.cuda.Stream(place)):
        with torch.cuda.stream(stream):
            # A clone does not wait, so a call that ignored the stream could read too soon.
            inputs = [cases.to_torch(array, place).clone() for array in cases.inputs(case)]
            runs.append([torch.from_dlpack(result).cpu().numpy() for result in exe(*inputs)])
            out = [cases.to_torch(array, place).clone() for array in cases.poison(exe)]
            exe(*inputs, out=out)
            runs.append([tensor.cpu().numpy() for tensor in out])
    error = max(_from_digests(case, results) for results in runs)
    return _verdict(case, error) | {"exchanged_with_torch": True}
