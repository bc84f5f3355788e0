"""Streams an answer from the file that build.py wrote. It needs neither PyTorch nor JAX."""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import tensorkiln as tk

CHAT = (
    "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n"
    "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="the .kiln file, with its tokenizer's .json beside it")
    parser.add_argument("question")
    parser.add_argument("--tokens", type=int, default=200, help="the longest answer (default: 200)")
    parser.add_argument("--numbers", action="store_true", help="only print the prompt's tokens, for C")
    arguments = parser.parse_args()

    tokenizer = Tokenizer.from_file(str(arguments.file.with_suffix(".json")))
    prompt = tokenizer.encode(CHAT.format(arguments.question)).ids
    if arguments.numbers:
        print(*prompt)
        return

    session = tk.load(arguments.file).session()
    capacity = session.state["cache.0.keys"].shape[2]
    end, stream = tokenizer.token_to_id("<|im_end|>"), DecodeStream(skip_special_tokens=True)
    tokens, entry, position, times = prompt, session["prefill"], 0, []
    while len(times) < arguments.tokens and tokens != [end]:
        position += len(tokens)
        if position > capacity:
            sys.exit(f"\nthe cache holds {capacity} tokens, and {position} are needed: raise --capacity")
        logits = entry(np.array(tokens, np.int64))["logits"]
        tokens, entry = [int(logits.argmax())], session["decode"]
        print(stream.step(tokenizer, tokens[0]) or "", end="", flush=True)
        times.append(time.perf_counter())
    print()
    if len(times) > 1:
        print(f"{(len(times) - 1) / (times[-1] - times[0]):.0f} tokens a second", file=sys.stderr)


if __name__ == "__main__":
    main()
