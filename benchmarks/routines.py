"""Factorisations and FFTs beside the libraries that XLA calls: `python -m benchmarks.routines`."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import click
import jax
import jax.numpy as jnp
import numpy as np

import tensorkiln as tk
from benchmarks import report
from benchmarks.flexibility import burst

FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(jnp.linalg, name) for name in ("eigh", "eigvalsh", "svdvals", "inv", "cholesky")},
    **{name: getattr(jnp.fft, name) for name in ("fft", "rfft", "irfft", "fft2", "rfft2")},
    "svd": partial(jnp.linalg.svd, full_matrices=False),
    "solve": lambda a: jnp.linalg.solve(a, a[..., :1]),
}
TYPES = {"f32": np.float32, "f64": np.float64, "c64": np.complex64, "c128": np.complex128}
CASES = (
    *(
        f"{name}/{shape}/{dtype}"
        for name in ("eigh", "eigvalsh", "svd", "svdvals")
        for shape in ("32x32", "128x128", "512x512", "16x64x64")
        for dtype in ("f32", "f64")
    ),
    *(f"{name}/{shape}/f32" for name in ("inv", "solve", "cholesky") for shape in ("128x128", "256x256")),
    "svd/2048x128/f32",
    *(f"fft/{shape}/c64" for shape in ("1024x64", "256x256", "64x4096", "128x1000", "64x1009", "65536")),
    *("rfft/256x1024/f32", "irfft/256x513/c64", "fft2/256x256/c64", "rfft2/512x512/f32"),
)


def argument(name: str, shape: str, dtype: str) -> np.ndarray:
    real, imaginary = np.random.default_rng(0).standard_normal((2, *map(int, shape.split("x"))))
    x = real + 1j * imaginary if dtype.startswith("c") else real
    if name in ("eigh", "eigvalsh", "cholesky"):
        x = x @ x.conj().mT + np.eye(x.shape[-1])
    return x.astype(TYPES[dtype])


def timed(function: Callable[[], Any]) -> tuple[Any, float]:
    started = time.perf_counter()
    return function(), time.perf_counter() - started


def measure(case: str, rounds: int) -> list[tuple[float, float]]:
    """Our time and XLA's: to run, and to compile."""
    name, shape, dtype = case.split("/")
    x = argument(name, shape, dtype)
    lowered = jax.jit(FUNCTIONS[name]).lower(x)
    (own, own_compile), (peer, peer_compile) = (
        timed(lambda: tk.compile(lowered, cache=False)),
        timed(lowered.compile),
    )
    # They do not take turns, since LAPACK's threads keep spinning after a call.
    own_run = min(burst(own, [x]) for _ in range(rounds))
    peer_run = min(burst(lambda x: jax.block_until_ready(peer(x)), [jnp.asarray(x)]) for _ in range(rounds))
    return [(own_run, peer_run), (own_compile, peer_compile)]


@click.command(context_settings={"show_default": True})
@click.argument("cases", nargs=-1)
@click.option("--rounds", type=click.IntRange(min=1), default=5)
def main(cases: Sequence[str], rounds: int) -> None:
    """A case is like `svd/16x64x64/f32`. A run's time is its best round's. Above 1, tensorkiln is faster."""
    jax.config.update("jax_enable_x64", True)
    measure("cholesky/2x2/f32", 1)  # Takes start-up out of the first compile.
    print(f"{'':24}" + "".join(f"{title:>10}{'XLA':>10}{'ratio':>8}" for title in ("run", "compile")))
    for case in cases or CASES:
        cells = (
            f"{report.duration(own):>10}{report.duration(peer):>10}{report.times(peer / own):>8}"
            for own, peer in measure(case, rounds)
        )
        print(f"{case:24}{''.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
