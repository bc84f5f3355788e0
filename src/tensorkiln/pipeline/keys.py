"""What each kind of cache entry depends on."""

from __future__ import annotations

import functools
import hashlib
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, fields

from tensorkiln.base.options import Options
from tensorkiln.cache.entry import KERNEL, PROGRAM, TUNING, Key
from tensorkiln.frontend.reading.source import Source
from tensorkiln.pipeline.backends import Target, key_parts
from tensorkiln.runtime.cpu import processor_model, thread_count
from tensorkiln.toolchain.versions import package_version

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_SAMPLE_BYTES = 4096
_NUMBER = re.compile(r"0x[0-9a-f]+|(?<![\w%])-?[0-9][0-9.]*(?:e[-+]?[0-9]+)?")


def _digest(pieces: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(len(piece).to_bytes(8, "little"))
        digest.update(piece)
    return digest.hexdigest()


@functools.cache
def compiler_digest(package: str = _PACKAGE) -> str:
    """Of our own source, by content, so that it is the same wherever and whenever it was installed."""
    pieces = []
    for folder, subfolders, names in os.walk(package):
        subfolders[:] = sorted(name for name in subfolders if name not in ("__pycache__", "cli"))
        for name in sorted(names):
            # The runtime's library differs between machines, and editors leave files about.
            if not name.startswith((".", "#")) and not name.endswith((".so", "~")):
                with open(os.path.join(folder, name), "rb", buffering=0) as file:
                    pieces += [os.fsencode(f"{folder[len(package) :]}/{name}"), file.read()]
    return _digest(pieces)


def context(target: Target, options: Options) -> dict[str, str]:
    """All that code generation reads, apart from its input."""
    chosen = {option.name: repr(getattr(options, option.name)) for option in fields(options)}
    return {**key_parts(target), **chosen, "compiler": compiler_digest()}


def kernel_key(text: str, context: dict[str, str], user_code: Sequence[str] = ()) -> Key:
    """Kernels that differ only in their numbers are one family."""
    family = hashlib.sha256(_NUMBER.sub("", text).encode()).hexdigest()[:16]
    linked = {"objects": _digest(part.encode() for part in user_code)} if user_code else {}
    return Key(KERNEL, {**context, **linked, "kernel": text}, family)


def tuned_for() -> dict[str, str]:
    """Blocks that suit two threads may leave most of 64 idle, so their number counts too."""
    return {"processor": processor_model(), "threads": str(thread_count())}


def tuning_key(text: str, target: Target, options: Options) -> Key:
    """It holds no version, and only the options that were set, so that later releases find it."""
    chosen = {name: repr(value) for name, value in asdict(options).items() if value}
    return Key(TUNING, {**tuned_for(), **chosen, "target": target.name, "kernel": text})


def step_key(step: str, inputs: Sequence[bytes], context: dict[str, str]) -> Key:
    return Key(step, {**context, "inputs": _digest(inputs)})


def sighting_key(parts: Iterable[bytes | memoryview]) -> Key:
    """From a sample of a source: a hint that it has come before, and never proof."""
    samples = (bytes(part[:: len(part) // _SAMPLE_BYTES | 1]) for part in parts)
    return Key("sighting", {"sample": _digest(samples)})


def program_key(sources: Iterable[Source], contexts: Iterable[dict[str, str]]) -> Key:
    parts = {"source": " ".join(source.digest() for source in sources)}
    # These read the program and fold its constants.
    parts |= {name: package_version(name) for name in ("jaxlib", "ml_dtypes", "numpy")}
    for number, each in enumerate(contexts):
        parts |= {f"{number}.{name}": value for name, value in each.items()}
    return Key(PROGRAM, parts)
