"""What an executable, its entries and its sessions share: a file, and the model that is loaded from it."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from tensorkiln.artifact import manifest
from tensorkiln.artifact.model import Artifact
from tensorkiln.base.errors import LoadError, UnknownNameError
from tensorkiln.base.names import leaves, quoted
from tensorkiln.base.signature import Outline
from tensorkiln.runtime import _native, arguments, cpu, files

if TYPE_CHECKING:
    from tensorkiln.runtime.gpus import Gpu

Weights: TypeAlias = str | os.PathLike[str] | Mapping[str, object]


class Choice(NamedTuple):
    variant: int
    target: str
    device: str


class Loaded(NamedTuple):
    model: _native.Model
    gpu: Gpu | None


class Program:
    """Each is left until needed, so that compiling and saving copy no weights and start no driver."""

    def __init__(self, contents: Artifact | _native.File, device: str, threads: int | None) -> None:
        check_device(device)
        self.device, self.asked_threads, self.threads = device, threads, cpu.thread_count(threads)
        self.outline: Outline = (
            contents.outline
            if isinstance(contents, Artifact)
            else manifest.read_outline(manifest.read_manifest(contents.member))
        )
        self._contents, self._has_checksums = contents, not isinstance(contents, Artifact)
        self._loaded: list[Loaded] = []  # Of threads that race to load, the first wins.
        # If it calls its process: what it calls, and a way to the same program without such calls.
        self.host: object = None
        self.stand_alone: Callable[[], Program] | None = None

    @property
    def file(self) -> _native.File:
        if isinstance(contents := self._contents, Artifact):
            contents = self._contents = files.join(contents)
        return contents

    @property
    def artifact(self) -> Artifact:
        contents = self._contents
        return contents if isinstance(contents, Artifact) else files.artifact_of(contents)

    def pieces(self) -> list[bytes | memoryview]:
        """Of the file. One that was loaded stays as it was, whatever its format."""
        if self.stand_alone:
            return self.stand_alone().pieces()
        return [self.file.whole()] if self._has_checksums else files.pieces_of(self.artifact, self.threads)

    @property
    def choice(self) -> Choice | None:
        """Loading may change it, since a GPU may then refuse."""
        found = self._loaded[0].model.choice() if self._loaded else self.file.choose(self.device)
        return Choice(*found) if found else None

    def entry_number(self, name: str | None) -> int:
        names = [entry.signature.name for entry in self.outline.entries]
        wanted = name if name is not None else names[0] if len(names) == 1 else "main"
        if wanted in names:
            return names.index(wanted)
        if name is None:
            raise UnknownNameError(f"name one of the entries, as [{names[0]!r}] does: {quoted(names)}")
        raise UnknownNameError(f"there is no entry {name!r:.200}; the entries are {quoted(names)}")

    def load(self) -> Loaded:
        if not self._loaded:
            self._loaded.append(self._open())
            del self._loaded[1:]
        return self._loaded[0]

    def _open(self) -> Loaded:
        try:
            model = _native.Model(self.file, self.device, self.threads)
        except LoadError as error:
            if self.choice is None and self.device in ("auto", "cpu"):
                raise LoadError(f"{error}\n{cpu.advice()}") from None
            raise
        if (device := model.choice()[2]) == "cpu":
            return Loaded(model, None)
        from tensorkiln.runtime.gpus import gpu_labelled

        gpu = gpu_labelled(device)
        weakref.finalize(self, gpu.return_all_borrowed)  # No later call may come to do so.
        return Loaded(model, gpu)

    def give_weights(self, weights: Weights | None) -> None:
        model = self.load().model
        if weights is None:
            model.require_weights()
        elif isinstance(weights, str | os.PathLike):
            model.load_weights(files.encoded(weights))
        elif isinstance(weights, Mapping):
            model.set_weights(tuple(arguments.weight(*leaf) for leaf in leaves("", weights)))
        else:
            raise LoadError(
                "weights must be the path of a .safetensors file or a mapping of arrays, "
                f"but is a {type(weights).__name__}"
            )


def check_device(device: object) -> None:
    is_plain = isinstance(device, str) and device.isascii() and device.isprintable()
    _native.check_device(str(device) if is_plain else ascii(device))
