"""What the cache saves on the six-layer encoder: `python -m benchmarks.recompile`."""

import shutil
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import click
import jax
import numpy as np

from benchmarks import accuracy, lowering
from benchmarks.engines import NEWEST_XLA
from benchmarks.report import OURS, duration, times
from benchmarks.worker import Failure, Worker, installed
from benchmarks.workloads import dense
from examples.sentence_embedding.encoder import exact_gelu


class Encoder:
    def __init__(self, activation, folder: Path) -> None:
        program = dense.encoder(1, 128, np.random.default_rng(0), activation)
        self._case, _ = lowering.lower(program, folder)
        self._expected, self._tolerance = lowering.evaluate_in_float64(program), program.tolerance

    def compile_in_fresh_process(self, engine: str, with_start_up: bool, **options) -> tuple[float, dict]:
        with Worker(engine, warm_up=not with_start_up, **options) as worker:
            try:
                seconds, counts = worker.request("compile", self._case)
                results, _ = worker.request("run")
            except Failure as failure:
                sys.exit(f"{failure.log}\n{engine} {failure.kind}: {failure}")
        if (error := accuracy.error(results, self._expected)) > self._tolerance:
            sys.exit(f"{engine} is wrong: error {error:.1e}, tolerance {self._tolerance:.0e}")
        return seconds + (worker.start_up_seconds if with_start_up else 0), counts


@click.command(context_settings={"show_default": True})
@click.option("--rounds", type=click.IntRange(min=1), default=3)
@click.option("--with-start-up", is_flag=True, help="Count each engine's imports and start-up too.")
def main(rounds: int, with_start_up: bool) -> None:
    """Times each compile in a fresh process, checks its results, and prints the best round."""
    samples, peers = defaultdict(list), installed(["xla", NEWEST_XLA])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        original, changed = Encoder(exact_gelu, folder / "original"), Encoder(jax.nn.silu, folder / "changed")
        cache = {"cache": str(folder / "cache")}
        # Each line beside the XLA compiles that it replaces. The first fills the cache for the others.
        steps = {
            **{("original", f"{peer}, cold"): (original, peer, {}) for peer in peers},
            ("original", "tensorkiln, empty cache"): (original, OURS, cache),
            ("original", "tensorkiln, unchanged"): (original, OURS, cache),
            **{("GELU to SiLU", f"{peer}, cold"): (changed, peer, {}) for peer in peers},
            ("GELU to SiLU", "tensorkiln, warm cache"): (changed, OURS, cache),
        }
        for _ in range(rounds):
            for label, (encoder, engine, options) in steps.items():
                samples[label].append(encoder.compile_in_fresh_process(engine, with_start_up, **options))
            shutil.rmtree(folder / "cache")

    best = {label: min(found, key=lambda sample: sample[0]) for label, found in samples.items()}
    print(f"{'program':14}{'':24}{'compile':>10}{'vs best':>9}  kernels compiled")
    for (program, step), (seconds, counts) in best.items():
        ratio = times(min(best[program, f"{peer}, cold"][0] for peer in peers) / seconds)
        kernels = f"  {counts['compiled']} of {counts['kernels']}" if counts else ""
        print(f"{program:14}{step:24}{duration(seconds):>10}{ratio:>9}{kernels}")


if __name__ == "__main__":
    main()
