"""Compiles for this JAX process alone, so that the program may call Python, foreign handlers and LAPACK."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorkiln.base.errors import CompileError
from tensorkiln.base.hosting import Hosting
from tensorkiln.base.memory import memory_errors_as
from tensorkiln.base.objects import read_linking
from tensorkiln.base.options import Options, ShapeOptions
from tensorkiln.base.report import Report
from tensorkiln.cache.settings import read_tuning
from tensorkiln.frontend.reading.roles import Roles
from tensorkiln.frontend.reading.source import EntrySource, read_source
from tensorkiln.pipeline.caching import open_caching
from tensorkiln.pipeline.compiling import compile, find_or_build
from tensorkiln.pipeline.request import Request
from tensorkiln.pipeline.selection import Selection, select_targets
from tensorkiln.runtime.cpu import host_target
from tensorkiln.runtime.executable import Executable

if TYPE_CHECKING:
    from tensorkiln.artifact.model import Artifact
    from tensorkiln.runtime._native import File, Model


class Compiled(NamedTuple):
    contents: Artifact | File
    hosting: Hosting
    report: Report

    def bind(self, model: Model, callbacks: Sequence[object] = ()) -> object:
        """What it returns must outlive the model's calls."""
        if not self.hosting.sites:
            return None
        from tensorkiln.frontend.reading.jaxlib_internals import foreign_handlers
        from tensorkiln.runtime.sites import bind_sites

        return bind_sites(model, self.hosting.sites, foreign_handlers, callbacks)


@functools.cache
def _this_machine() -> Selection:
    return select_targets("host", host_target())


@memory_errors_as(CompileError)
def compile_hosted(
    source: object,
    cache: bool | str | os.PathLike[str] = True,
    link: Iterable[str | os.PathLike[str]] = (),
    object_path: Iterable[str | os.PathLike[str]] = (),
    ftz: bool = False,
    dump_dir: str | os.PathLike[str] | None = None,
    tune: bool | None = None,
    tune_seconds: float | None = None,
) -> Compiled:
    started, selection, options = time.perf_counter(), _this_machine(), Options(ftz=bool(ftz))
    entry = EntrySource(None, replace(read_source(source), is_hosted=True), None, ShapeOptions())
    linking, seconds = read_linking(link, object_path, ()), read_tuning(tune, tune_seconds)
    request = Request((entry,), Roles(), linking, selection, options, tuning_seconds=seconds)
    with open_caching(cache, None, selection.compiled, options, None, False) as caching:
        contents, hosting = find_or_build(request, caching, None if dump_dir is None else Path(dump_dir))
    assert hosting is not None
    return Compiled(contents, hosting, caching.report(time.perf_counter() - started))


class HostedExecutable(Executable):
    """If it calls its process, saving it compiles the source again to stand alone, or says why it cannot."""

    def __init__(self, source: object, callbacks: Sequence[object], **options: Any) -> None:
        compiled = compile_hosted(source, **options)
        super().__init__(compiled.contents, report=compiled.report, device="cpu")
        if compiled.hosting.sites:
            self._program.host = compiled.bind(self._program.load().model, callbacks)
            self._program.stand_alone = functools.cache(lambda: compile(source, **options)._program)
