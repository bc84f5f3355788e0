"""Reads a case of the bundle: an entry of cases.json, and its folder."""

import gzip
import lzma
from functools import cache, lru_cache

import numpy as np

import tensorkiln as tk
from scripts.gpu_check import BUNDLE, decoder


def folder(case):
    return BUNDLE / "cases" / case["folder"]


def read(case, name):
    return gzip.decompress((folder(case) / name).read_bytes())


@lru_cache(1)
def _candidates(path):
    return lzma.decompress(path.read_bytes())


def program(case):
    if "span" in case:
        return _candidates(folder(case) / case["file"])[slice(*case["span"])]
    return read(case, case["file"])


def _weight_names(case):
    """A workload's external weights are its last arguments."""
    return case.get("options", {}).get("external_weights", [])


def load(case, device):
    weights = decoder.weights() if case["kind"] == "module" else None
    if names := _weight_names(case):
        weights = dict(zip(names, inputs(case)[-len(names) :], strict=True))
    return tk.load(program(case), device, threads=1, weights=weights)


def without_weights(case, arrays):
    return arrays[: len(arrays) - len(_weight_names(case))]


@cache
def workload(name):
    from benchmarks import workloads
    from benchmarks.workloads import large

    return (workloads.ALL | large.WORKLOADS)[name](np.random.default_rng(0))


def inputs(case):
    if case["kind"] == "narrow":
        return list(workload(case["source"]).arguments)
    with np.load(folder(case) / "inputs.npz") as starts:
        return list(map(np.resize, starts.values(), case["shapes"]))


def to_torch(array, place):
    import torch

    raw = torch.from_numpy(array.reshape(-1).view(np.uint8))  # PyTorch cannot take NumPy's bfloat16.
    return raw.to(place).view(getattr(torch, array.dtype.name)).reshape(array.shape)


def poison(exe):
    """Results are written over set bits, since memory that is used again may hold the right ones already."""
    out = [np.empty(spec.shape, spec.dtype.numpy) for spec in exe.signature.results]
    for array in out:
        array.reshape(-1).view(np.uint8).fill(255)
    return out


def run_over_poison(exe, arrays):
    out = list(map(exe.to_device, poison(exe)))
    return list(map(np.asarray, exe(*map(exe.to_device, arrays), out=out)))
