"""`.kiln` files, to and from the C core. Equal artifacts give equal bytes."""

import os
from typing import TypeAlias

from tensorkiln.artifact import container, manifest
from tensorkiln.artifact.model import Artifact
from tensorkiln.base.errors import LoadError
from tensorkiln.runtime import _native
from tensorkiln.runtime.cpu import thread_count

Source: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview


def open_file(source: Source, threads: int | None = None) -> _native.File:
    """Checks every member, and runs none of the code."""
    if isinstance(source, bytes | bytearray | memoryview):
        whole = source if memoryview(source).c_contiguous else bytes(source)
        return _native.join_file((whole,), thread_count(threads))
    if not isinstance(source, str | os.PathLike):
        raise LoadError(f"expected the path or the bytes of a .kiln file, got {type(source).__name__}")
    return _native.read_file(encoded(source), thread_count(threads))


def encoded(path: str | os.PathLike[str]) -> bytes:
    if b"\0" in (name := os.fsencode(path)):
        raise LoadError(f"{os.fspath(path)!r}: cannot read it: its name holds a null character")
    return name


def read_artifact(source: Source) -> Artifact:
    return artifact_of(open_file(source))


def artifact_of(file: _native.File) -> Artifact:
    return manifest.from_members(file.member)


def pieces_of(artifact: Artifact, threads: int | None = None) -> list[bytes | memoryview]:
    """Together they are its file."""
    count = thread_count(threads)
    return list(container.pack(manifest.to_members(artifact), lambda data: _native.crc32(data, count)))


def join(artifact: Artifact) -> _native.File:
    """For this process only, since it has no checksums."""
    return _native.join_file(tuple(container.pack(manifest.to_members(artifact), None)), 0)
