"""Compiles a pretrained chat model from PyTorch to one file, and checks the file against PyTorch."""

import argparse
import sys
from pathlib import Path

import numpy as np
import torch
from model import NAME, CachedModel
from transformers import AutoTokenizer

import tensorkiln as tk

TEXT = (
    "The kiln is fired twice: once to harden the clay, and once more to melt the glaze. Between the firings "
    "the potter dips each bowl, wipes its foot clean, and leaves it on a shelf to dry."
)
# The tokens of each call: two prompts, so that one is appended, with single tokens after each.
STEPS = (17, 1, 1, 9, *[1] * 12)
# For the mean Kullback-Leibler divergence of the next token from PyTorch's, in nats.
TOLERANCES = {None: 1e-6, "bf16": 0.01, "int8": 0.05, "int4": 0.6}


def divergence(file: Path, module: CachedModel, tokens: list[int]) -> float:
    """The reference is the model as `transformers` runs it, on the whole text and with no cache."""
    module.model.set_attn_implementation("sdpa")
    ends, session = np.cumsum(STEPS), tk.load(file).session()
    expected = module.model(torch.tensor([tokens[: ends[-1]]]), use_cache=False).logits[0, ends - 1]
    parts = np.split(np.array(tokens, np.int64), ends)[:-1]
    found = np.array([session["prefill" if len(part) > 1 else "decode"](part)["logits"] for part in parts])
    ours, theirs = (x.double().log_softmax(-1) for x in (torch.from_numpy(found), expected))
    return float((theirs.exp() * (theirs - ours)).sum(-1).mean())


def write_vocabulary(path: Path, tokenizer) -> None:
    """For C: each token's bytes in hexadecimal, a line each. A special token's line is empty."""
    # Byte-level BPE spells the printable bytes as themselves, and the others as the characters from 256 on.
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    byte_of = {chr(byte): byte for byte in printable} | {chr(256 + n): byte for n, byte in enumerate(others)}
    special = {token.content for token in tokenizer.added_tokens_decoder.values()}
    spellings = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
    lines = ("" if text in special else bytes(map(byte_of.get, text)).hex() for text in spellings)
    path.write_text("".join(f"{line}\n" for line in lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="the .kiln file to write")
    parser.add_argument("--model", default=NAME, help="a SmolLM2 on Hugging Face, or a folder")
    parser.add_argument("--capacity", type=int, default=2048, help="the cache's tokens (default: 2048)")
    parser.add_argument("--quantize", choices=["int8", "int4"], help="store the weights in 8 or 4 bits")
    parser.add_argument("--precision", choices=["bf16"], help="multiply in bfloat16")
    arguments = parser.parse_args()
    if arguments.capacity < sum(STEPS):
        parser.error(f"the check needs a capacity of at least {sum(STEPS)}")

    module = CachedModel(arguments.model, arguments.capacity)
    options = {name: value for name in ("quantize", "precision") if (value := getattr(arguments, name))}
    executable = tk.compile({entry: module.export(entry) for entry in ("prefill", "decode")}, **options)
    executable.save(arguments.file)
    report, megabytes = executable.report, arguments.file.stat().st_size / 1e6
    print(f"{arguments.file}: {megabytes:.0f} MB, {report.kernels} kernels, {report.seconds:.1f} s")

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokenizer.backend_tokenizer.save(str(arguments.file.with_suffix(".json")))
    write_vocabulary(arguments.file.with_suffix(".vocabulary"), tokenizer)

    gap = divergence(arguments.file, module, tokenizer.encode(TEXT))
    print(f"the next token diverges from PyTorch's by {gap:.1e} nats")
    if not gap <= (tolerance := TOLERANCES[arguments.quantize or arguments.precision]):
        sys.exit(f"that is more than {tolerance}")


if __name__ == "__main__":
    main()
