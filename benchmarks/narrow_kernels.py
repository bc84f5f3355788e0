"""Narrow products beside their peak, and long attention: `python -m benchmarks.narrow_kernels`."""

import statistics
import sys
import tempfile
from pathlib import Path

import click
import numpy as np
import torch

import tensorkiln as tk
from benchmarks import accuracy, report
from benchmarks.case import Case, write_inputs
from benchmarks.floor import Machine
from benchmarks.worker import Failure, Worker

ROWS, DEPTH, COLUMNS = 2048, 1024, 1024
# The instruction that each should use, its options and the relative error that it may have.
PRODUCTS = {
    "f32": ("f32", {}, 1e-5),
    "int8": ("int8", {}, 0),
    "quantize": ("int8", {"quantize": "int8"}, 0.02),
    "bf16": ("bf16", {"precision": "bf16"}, 0.005),
}
HEADS, WIDTH, LENGTHS = 32, 64, (1021, 2048, 8191)
TURN_SECONDS = 0.1


class Product(torch.nn.Module):
    def __init__(self, weight: np.ndarray) -> None:
        super().__init__()
        self.register_buffer("weight", torch.from_numpy(weight))

    def forward(self, x):
        return x @ self.weight if x.is_floating_point() else torch._int_mm(x, self.weight)


class Attention(torch.nn.Module):
    def forward(self, query, key, value):
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)


def run(worker: Worker, module: torch.nn.Module, arrays: list[np.ndarray], folder: Path, **options: str):
    """The first call's result, and how far it raised resident memory."""
    program = torch.export.export(module, tuple(map(torch.from_numpy, arrays)))
    tk.compile(program, **options).save(folder / "program.kiln")
    worker.request("compile", Case(folder / "program.kiln", write_inputs(folder / "inputs.npz", arrays)))
    (result,), memory = worker.request("run")
    return result, memory


def check(name: str, result: np.ndarray, expected: np.ndarray, tolerance: float) -> None:
    if not (error := accuracy.relative_error(result, expected)) <= tolerance:
        sys.exit(f"{name} is wrong: its relative error is {error:.1e}")


def show_product(name: str, machine: Machine, folder: Path, rounds: int) -> None:
    (instruction, options, tolerance), random = PRODUCTS[name], np.random.default_rng(0)
    x, weight = (
        random.integers(-128, 128, shape, np.int8) if name == "int8" else random.standard_normal(shape, "f")
        for shape in ((ROWS, DEPTH), (DEPTH, COLUMNS))
    )
    with Worker("tensorkiln-file", warm_up=False) as worker:
        result, _ = run(worker, Product(weight), [x], folder, **options)
        check(name, result, x.astype(float) @ weight.astype(float), tolerance)
        turns = [
            (worker.request("time", TURN_SECONDS), machine.instruction_peak(instruction))
            for _ in range(rounds)
        ]
    seconds, peak = statistics.median(x for x, _ in turns), statistics.median(x for _, x in turns)
    rate = 2 * ROWS * DEPTH * COLUMNS / seconds
    share = f"{rate / peak:.0%} of {peak / 1e9:.0f}" if peak else "this CPU has no instruction for it"
    print(
        f"{f'product, {name}':20}{report.duration(seconds):>10}{rate / 1e9:>8.0f} Gop/s  {share}", flush=True
    )


def show_attention(length: int, folder: Path, rounds: int) -> None:
    arrays = list(np.random.default_rng(0).standard_normal((3, 1, HEADS, length, WIDTH), "f"))
    with Worker("tensorkiln-file", warm_up=False) as worker:
        result, memory = run(worker, Attention(), arrays, folder)
        last_head = Attention()(*(torch.from_numpy(x[:, -1:]) for x in arrays)).numpy()
        check(f"attention at {length}", result[:, -1:], last_head, 1e-5)
        seconds = statistics.median(worker.request("time", TURN_SECONDS) for _ in range(rounds))
    rate = 2 * HEADS * length * (length + 1) * WIDTH / seconds  # Two products, over the unmasked half.
    temporary = "" if memory is None else f"{max(0, memory - result.nbytes) / 2**20:.1f} MiB temporary"
    print(
        f"{f'attention, {length}':20}{report.duration(seconds):>10}{rate / 1e9:>8.0f} Gop/s  {temporary}",
        flush=True,
    )


@click.command(context_settings={"show_default": True})
@click.argument("chosen", nargs=-1, type=click.Choice([*PRODUCTS, *map(str, LENGTHS)]))
@click.option("--rounds", type=click.IntRange(min=1), default=5)
def main(chosen: tuple[str, ...], rounds: int) -> None:
    """Name products, or lengths of attention, to run only those."""
    with tempfile.TemporaryDirectory() as scratch:
        machine = Machine(folder := Path(scratch))
        try:
            for name in chosen or [*PRODUCTS, *LENGTHS]:
                if name in PRODUCTS:
                    show_product(name, machine, folder, rounds)
                else:
                    show_attention(int(name), folder, rounds)
        except Failure as failure:
            sys.exit(f"{failure.log}\ntensorkiln {failure.kind}: {failure}")


if __name__ == "__main__":
    main()
