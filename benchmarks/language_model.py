"""SmolLM2-135M in 8 and 4 bits, beside llama.cpp: `python -m benchmarks.language_model`."""

import math
import statistics
import sys
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from pydoc_data.topics import topics

import click
import numpy as np

from benchmarks import gguf_files, report
from benchmarks.engines import THREADS
from benchmarks.floor import Machine
from benchmarks.language_engines import CAPACITY, surprise
from benchmarks.measure import in_turns
from benchmarks.stored import compiled, exported, folder_option, stored
from benchmarks.worker import Failure, Worker

FIGURES = "decode", "prefill", "perplexity"
WIDTHS = {"int8": "Q8_0", "int4": "Q4_0", "f32": "F32"}
PROMPT, DECODED, PREFILLED = 16, 32, 256
CHUNKS, CHUNK = 6, 512
TOPICS = "objects", "execmodel", "naming", "exceptions", "try", "class", "import"  # Mostly prose.
# Of logits from PyTorch's, over their spread. Four bits give about 0.3, and ignoring the context about 1.
TOLERANCE = 0.7


@cache
def module():
    from examples.language_model.model import NAME, CachedModel

    return CachedModel(NAME, CAPACITY)


def write_reference(path: Path) -> None:
    """The text's tokens, and what eager PyTorch makes of them in float32."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from examples.language_model.model import NAME

    text = "\n".join(topics[name] for name in TOPICS)
    chunks = np.reshape(
        AutoTokenizer.from_pretrained(NAME).encode(text, verbose=False)[: CHUNKS * CHUNK], (CHUNKS, CHUNK)
    )
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).requires_grad_(False)
    surprises, ends = [], []
    for chunk in chunks:
        logits = model(torch.from_numpy(chunk)[None], use_cache=False).logits[0].numpy()
        surprises.append(surprise(logits, chunk))
        ends.append(logits[[PROMPT + DECODED - 1, PREFILLED - 1]])
    np.savez(path, chunks=chunks, surprises=surprises, decode=ends[0][0], prefill=ends[0][1])


def our_file(folder: Path, width: str, entries: tuple[str, ...]) -> Path:
    def export(entry: str):
        # Each compile would otherwise have PyTorch restate the changes in place.
        return module().export(entry).run_decompositions({})

    def source() -> dict[str, Path]:
        return {entry: exported(folder / f"{entry}.pt2", partial(export, entry)) for entry in entries}

    return compiled(folder / "-".join(entries), source, **({} if width == "f32" else {"quantize": width}))


def their_file(folder: Path, width: str) -> Path:
    whole = stored(folder / "F32.gguf", lambda path: gguf_files.write(path, module().model))
    kind = WIDTHS[width]
    return stored(folder / f"{kind}.gguf", partial(gguf_files.quantize, source=whole, kind=kind))


def start(stack: ExitStack, name: str, path: Path, **options: bool) -> Worker:
    worker = stack.enter_context(Worker(name, warm_up=False, path=str(path), threads=THREADS, **options))
    worker.wait_until_ready()
    return worker


def rates(workers: list[Worker], figure: str, reference, rounds: int) -> list[float]:
    """Tokens a second. An untimed turn warms each engine, and checks it."""
    text, expected = reference["chunks"][0], reference[figure]
    if figure == "decode":
        count, work = DECODED, (text[:PROMPT], list(text[PROMPT : PROMPT + DECODED, None]))
    else:
        count, work = PREFILLED, (text[:0], [text[:PREFILLED]])
    for worker in workers:
        _, logits = worker.request("ask", "time", *work)
        if not (error := np.std(logits - expected) / np.std(expected)) <= TOLERANCE:
            sys.exit(f"{worker.name} is wrong: its logits after {figure} are off by {error:.2f}")
    seconds = in_turns(workers, lambda worker: worker.request("ask", "time", *work)[0], rounds)
    return [count / each for each in seconds]


def show_speed(folder: Path, width: str, figures: list[str], reference, rounds: int) -> None:
    files = our_file(folder, width, ("prefill", "decode")), their_file(folder, width)
    sizes = [file.stat().st_size for file in files]
    show(width, "file, MB", *(f"{size / 1e6:.0f}" for size in sizes))
    with ExitStack() as stack:
        workers = [start(stack, "tensorkiln-language", files[0])]
        workers += [start(stack, "llama.cpp", files[1], flash=flash) for flash in (False, True)]
        for figure in figures:
            ours, plain, flash = rates(workers, figure, reference, rounds)
            theirs = max(plain, flash)
            note = f"flash attention {'on' if flash > plain else 'off'}; otherwise {min(plain, flash):.1f}"
            show(width, f"{figure}, tokens/s", f"{ours:.1f}", f"{theirs:.1f}", ours / theirs, note)
            if figure == "decode":
                machine = Machine(folder)
                limits = [max(machine.bandwidth(size) for _ in range(3)) for size in sizes]
                shares = (
                    f"{r * s / limit:.0%}" for r, s, limit in zip((ours, theirs), sizes, limits, strict=True)
                )
                show(width, "share of bandwidth", *shares, note=f"of {limits[0] / 1e9:.1f} GB/s")


def show_perplexity(folder: Path, width: str, reference, count: int) -> None:
    files = our_file(folder, width, ("score",)), their_file(folder, width)
    with ExitStack() as stack:
        workers = (
            start(stack, "tensorkiln-language", files[0]),
            start(stack, "llama.cpp", files[1], flash=True),
        )
        found = [
            [worker.request("ask", "surprise", x) for x in reference["chunks"][:count]] for worker in workers
        ]
    ours, theirs, exact = (math.exp(statistics.mean(x)) for x in (*found, reference["surprises"][:count]))
    show(width, "perplexity", f"{ours:.3f}", f"{theirs:.3f}", theirs / ours, f"PyTorch in f32: {exact:.3f}")


def show(width: str, figure: str, ours: str, theirs: str, ratio: float | None = None, note: str = "") -> None:
    print(f"{width:6}{figure:20}{ours:>11}{theirs:>11}{report.times(ratio):>8}  {note}".rstrip(), flush=True)


@click.command(context_settings={"show_default": True})
@click.argument("chosen", nargs=-1, type=click.Choice([*FIGURES, *WIDTHS]))
@click.option("--rounds", type=click.IntRange(min=1), default=7)
@click.option(
    "--chunks", type=click.IntRange(1, CHUNKS), default=CHUNKS, help=f"Of {CHUNK} tokens, to score."
)
@folder_option
def main(chosen: tuple[str, ...], rounds: int, chunks: int, folder: Path) -> None:
    """Name figures or widths to take only those. By default it takes every figure, in int8 and int4."""
    figures = [x for x in FIGURES if x in chosen] or FIGURES
    folder /= "language_model"
    reference = dict(np.load(stored(folder / "reference.npz", write_reference)))
    print(f"{f'threads: {THREADS}':26}{'tensorkiln':>11}{'llama.cpp':>11}{'ratio':>8}")
    try:
        for width in [x for x in WIDTHS if x in chosen] or ["int8", "int4"]:
            if timed := [x for x in figures if x != "perplexity"]:
                show_speed(folder, width, timed, reference, rounds)
            if "perplexity" in figures:
                show_perplexity(folder, width, reference, chunks)
    except Failure as failure:
        sys.exit(f"{failure.log}\nan engine {failure.kind}: {failure}")


if __name__ == "__main__":
    main()
