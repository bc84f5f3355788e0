"""Times a case on each engine. A call with no seconds leaves the peer compiled and loaded for the next."""

import time
from contextlib import ExitStack

import numpy as np

import tensorkiln as tk
from scripts.gpu_check import cases

COPY_BYTES = 1 << 30  # Far more than any cache holds.
_jitted = {}


def seconds_per_call(function, arguments, carried, wait, seconds):
    """The best of three rounds of calls, each waited for only at its end."""
    arguments = list(arguments)

    def time_round(calls):
        start = time.perf_counter()
        for _ in range(calls):
            results = function(*arguments)
            for argument, result in carried:
                arguments[argument] = results[result]
        wait(results)
        return (time.perf_counter() - start) / calls

    def calls_in(span, each):
        return max(1, round(span / each))

    time_round(1)
    each = time_round(1)
    if each > seconds:  # More rounds of something so slow would tell little.
        return each
    calls = calls_in(seconds / 3, time_round(calls_in(seconds / 6, each)))
    return min(time_round(calls) for _ in range(3))


def _wait_for_ours(results):
    if not isinstance(results[0], np.ndarray):
        results[0].block_until_ready()


def describe(case, device):
    exe = cases.load(case, device)
    gpu = exe._program.load().gpu
    return {"device": exe.device, "target": exe.target, "name": gpu.name if gpu else "CPU"}


def fits(case, device):
    try:
        cases.load(case, device)
    except tk.LoadError:
        return False
    return True


def copy_speed(case, device):
    """In bytes read and written each second."""
    exe = cases.load(case, device)
    gpu = exe._program.load().gpu
    size = min(COPY_BYTES, gpu.memory_bytes // 16)
    source = exe.to_device(np.zeros(size, np.uint8))

    def copy():  # `to_device` would wait for each.
        return [source._copy_of(gpu, source.dtype, source)]

    return 2 * size / seconds_per_call(copy, [], [], _wait_for_ours, 0.1)


def ours(case, device, seconds):
    exe, donated = cases.load(case, device), [argument for argument, _ in case["carried"]]
    call = (lambda *arrays: exe(*arrays, donate=donated)) if donated else exe
    arrays = map(exe.to_device, cases.without_weights(case, cases.inputs(case)))
    return {"seconds": seconds_per_call(call, arrays, case["carried"], _wait_for_ours, seconds)}


def xla(case, device, seconds):
    """Products of float32 keep their full precision, as ours do, unless the case asks for less."""
    import jax

    from benchmarks.workloads.large import for_xla

    name, inputs = case["source"], cases.inputs(case)
    with ExitStack() as settings:
        settings.enter_context(jax.enable_x64(any(array.dtype == np.float64 for array in inputs)))
        is_narrow = case["kind"] == "narrow" and inputs[0].dtype != np.float32
        if not is_narrow and "precision" not in case.get("options", {}):
            settings.enter_context(jax.default_matmul_precision("highest"))
        if name not in _jitted:
            program = cases.workload(name)
            structure = jax.tree.structure(program.arguments)
            _jitted[name] = jax.jit(
                lambda *arrays: jax.tree.leaves(for_xla(program)(*structure.unflatten(arrays))),
                keep_unused=True,
                donate_argnums=tuple(program.carried),
            )
        arrays = jax.device_put(inputs, _jax_device(jax, device))
        each = seconds_per_call(_jitted[name], arrays, case["carried"], jax.block_until_ready, seconds)
    return {"xla_seconds": each, "xla_platform": jax.default_backend()}


def _jax_device(jax, device):
    return jax.devices()[int(device.partition(":")[2] or 0) if jax.default_backend() == "gpu" else 0]


def torch(case, device, seconds):
    import torch

    place = torch.device(device.replace("hip", "cuda") if ":" in device else "cpu")

    def wait(_):
        if place.type == "cuda":
            torch.cuda.synchronize(place)

    tensors = [cases.to_torch(array, place) for array in cases.inputs(case)]
    call = cases.workload(case["source"]).in_torch(torch, *tensors)
    return {"torch_seconds": seconds_per_call(call, [], [], wait, seconds)}
