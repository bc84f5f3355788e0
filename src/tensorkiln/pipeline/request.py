"""All that decides a compiled file, apart from the files that it names."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tensorkiln.base.errors import CompileError
from tensorkiln.base.names import quoted
from tensorkiln.base.objects import Linking
from tensorkiln.base.options import Options, Precision, read_shape_options
from tensorkiln.frontend.reading.roles import Roles
from tensorkiln.frontend.reading.source import EntrySource, Source, read_source
from tensorkiln.pipeline.keys import tuned_for
from tensorkiln.pipeline.selection import Selection

_LIBRARY_VARIABLES = ("CUDA_HOME", "HIP_DEVICE_LIB_PATH", "ROCM_PATH")


@dataclass(frozen=True)
class Request:
    entries: tuple[EntrySource, ...]
    roles: Roles
    linking: Linking
    selection: Selection
    options: Options
    precision: Precision = Precision()  # noqa: RUF009
    tuning_seconds: float | None = None

    @property
    def sources(self) -> list[Source]:
        return [entry.source for entry in self.entries]

    def key_parts(self) -> dict[str, str]:
        """What a program's key needs beyond the sources and its kernels' contexts."""
        entries = [(entry.name, entry.function, entry.shapes) for entry in self.entries]
        parts = {**self.selection.key_parts(), "entries": ascii(entries), "roles": self.roles.digest()}
        parts["precision"] = ascii(self.precision)
        parts |= {} if self.tuning_seconds is None else tuned_for()
        if any(source.may_list_objects for source in self.sources) or self.linking != Linking():
            # These say which files are meant. What the files hold is checked when an entry is found.
            folders = [source.folder for source in self.sources]
            where = (os.getcwd(), folders, self.linking, *map(os.environ.get, _LIBRARY_VARIABLES))
            parts["linking"] = hashlib.sha256(ascii(where).encode()).hexdigest()
        return parts


def read_entries(source: object, entry: Any, shapes: Any, *shape_options: Any) -> tuple[EntrySource, ...]:
    """There are several if `source` is a mapping, or `entry` a list of its functions."""
    is_list = isinstance(entry, Iterable) and not isinstance(entry, str | bytes)
    if not isinstance(source, Mapping) and not is_list:
        options = read_shape_options(shapes, *shape_options)
        return (EntrySource(None, read_source(source), entry, options),)
    if isinstance(source, Mapping) and is_list:
        raise CompileError(
            "with a mapping of sources, entry must be one function's name, which all of them have"
        )
    names = list(source if isinstance(source, Mapping) else entry)
    if not names:
        raise CompileError("there must be at least one entry")
    for name in names:
        if not (isinstance(name, str) and name and name.isprintable()) or names.count(name) > 1:
            raise CompileError(f"each entry needs a printable name of its own, but one is {name!r:.200}")
    shapes = shapes or {}
    if not isinstance(shapes, Mapping) or any(name not in names for name in shapes):
        raise CompileError(f"with several entries, shapes must map their names ({quoted(names)}) to shapes")
    options_of = {name: read_shape_options(shapes.get(name), *shape_options) for name in names}
    if isinstance(source, Mapping):
        return tuple(EntrySource(x, read_source(source[x]), entry, options_of[x]) for x in names)
    whole = read_source(source)
    return tuple(EntrySource(x, replace(whole), x, options_of[x]) for x in names)
