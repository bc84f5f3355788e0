"""Keys, and the one record that holds an entry.

    record = "TKCACHE1" length header payload checksum

`length` is the header's, as four bytes with the lowest first. The header is a JSON object of the
key's fields and `metadata`. The checksum is the SHA-256 of everything before it.
docs/cache-format.md fixes this layout; another needs another version.
"""

from __future__ import annotations

import hashlib
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import IO, Any

from tensorkiln.base.memory import require_memory

Piece = bytes | memoryview

KERNEL, PROGRAM, TUNING = "kernel", "program", "tuning"
NAME = re.compile(r"[0-9a-f]{16}-[0-9a-f]{64}\.[a-z]{1,16}")

_MAGIC = b"TKCACHE1"
_HEADER_START = len(_MAGIC) + 4
_CHECKSUM_BYTES = 32


def _canonical(value: object) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


@dataclass(frozen=True)
class Key:
    kind: str
    parts: dict[str, str]  # Everything that the payload depends on.
    family: str = ""  # Sixteen hex digits that similar keys share, so that a miss can be explained.

    @cached_property
    def name(self) -> str:
        digest = hashlib.sha256(_canonical([self.kind, self.parts])).hexdigest()
        return f"{self.family or digest[:16]}-{digest}.{self.kind}"


@dataclass(frozen=True)
class Entry:
    key: Key
    payload: bytes = field(repr=False)
    metadata: dict[str, Any] = field(default_factory=dict)


def encode(entry: Entry) -> bytes:
    return b"".join(encode_pieces(entry.key, [entry.payload], entry.metadata))


def encode_pieces(key: Key, payload: Iterable[Piece], metadata: dict[str, Any]) -> Iterator[Piece]:
    """A record piece by piece, which spares a large payload a copy."""
    header = {"kind": key.kind, "parts": key.parts, "family": key.family, "metadata": metadata}
    text = json.dumps(header).encode()  # Unsorted, so that the metadata comes back in its own order.
    start: list[Piece] = [_MAGIC, len(text).to_bytes(4, "little"), text]
    checksum = hashlib.sha256()
    for piece in itertools.chain(start, payload):
        checksum.update(piece)
        yield piece
    yield checksum.digest()


def decode(record: bytes, name: str) -> Entry | None:
    return read_entry(io.BytesIO(record), len(record), name)


def read_entry(file: IO[bytes], size: int, name: str) -> Entry | None:
    """None unless the record is whole, is of this version, and is the one that the name stands for."""
    start = file.read(_HEADER_START)
    header_bytes = int.from_bytes(start[len(_MAGIC) :], "little")
    payload_bytes = size - _HEADER_START - header_bytes - _CHECKSUM_BYTES
    if not start.startswith(_MAGIC) or payload_bytes < 0:
        return None
    require_memory(size, "reading a cache entry")
    text, payload = file.read(header_bytes), file.read(payload_bytes)
    checksum = hashlib.sha256(start + text)
    checksum.update(payload)
    if checksum.digest() != file.read(_CHECKSUM_BYTES):
        return None
    try:
        header = json.loads(text)
    except (RecursionError, ValueError):
        return None
    match header:
        case {"kind": str(kind), "parts": dict(parts), "family": str(family), "metadata": dict(metadata)}:
            key = Key(kind, parts, family)
            if all(isinstance(part, str) for part in parts.values()) and key.name == name:
                return Entry(key, payload, metadata)
    return None
