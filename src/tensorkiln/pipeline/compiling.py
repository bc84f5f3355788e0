"""`tk.compile`."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tensorkiln.base.errors import CompileError
from tensorkiln.base.hosting import Hosting
from tensorkiln.base.installing import require_compiler
from tensorkiln.base.memory import memory_errors_as
from tensorkiln.base.objects import read_linking
from tensorkiln.base.options import read_options, read_precision
from tensorkiln.cache.settings import RemoteCache, read_tuning
from tensorkiln.frontend.reading.roles import read_roles
from tensorkiln.pipeline.caching import NoCaching, open_caching
from tensorkiln.pipeline.listing import listed
from tensorkiln.pipeline.request import Request, read_entries
from tensorkiln.pipeline.selection import select_targets
from tensorkiln.runtime.cpu import host_target
from tensorkiln.runtime.executable import Executable

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from tensorkiln.artifact.model import Artifact
    from tensorkiln.runtime._native import File


@memory_errors_as(CompileError)
def compile(
    source: object,
    targets: str | Iterable[str] = ("host",),
    entry: str | Sequence[str] | None = None,
    cache: bool | str | os.PathLike[str] = True,
    link: Iterable[str | os.PathLike[str] | Mapping[str, object]] = (),
    ftz: bool = False,
    *,
    state: str | Iterable[str] | Mapping[str, object] = (),
    external_weights: bool | str | Iterable[str] = False,
    precision: str | None = None,
    quantize: str | None = None,
    tune: bool | None = None,
    tune_seconds: float | None = None,
    shapes: Mapping[int | str, object] | Sequence[Sequence[int | None]] | None = None,
    same_shape: Iterable[int] = (),
    max_supported_rank: int = 5,
    check_indices: bool = False,
    tile_sizes: int | Iterable[int] = (),
    unroll_factors: int | Iterable[int] = (),
    index_64bit: bool = False,
    object_path: Iterable[str | os.PathLike[str]] = (),
    substitute: Mapping[str, str | os.PathLike[str]] | Iterable[tuple[str, str | os.PathLike[str]]] = (),
    dump_dir: str | os.PathLike[str] | None = None,
    print_ptx: bool = False,
    print_llvmir: bool = False,
    progress: Callable[[str, int, int], None] | None = None,
    executor: Executor | None = None,
    remote_cache: RemoteCache | str | os.PathLike[str] | None = None,
    fail_on_miss: bool | None = None,
    explain_misses: bool = False,
    ptxas: str | os.PathLike[str] | None = None,
) -> Executable:
    """Compile a program for the targets, into an executable that can be called or saved.

    `source` may be a mapping from names to programs, which become the entries of one module.
    """
    started = time.perf_counter()
    require_compiler()
    if executor is not None and not hasattr(executor, "submit"):
        raise CompileError(f"executor must be a concurrent.futures executor, but is {executor!r}")
    chosen = select_targets(targets, host_target(), ptxas)
    options = read_options(ftz, tile_sizes, unroll_factors, index_64bit)
    losses, tuning_seconds = read_precision(precision, quantize), read_tuning(tune, tune_seconds)
    roles, linking = read_roles(state, external_weights), read_linking(link, object_path, substitute)
    if progress:
        progress("reading", 0, 1)
    entries = read_entries(source, entry, shapes, same_shape, max_supported_rank, check_indices)
    request = Request(entries, roles, linking, chosen, options, losses, tuning_seconds)
    with (
        open_caching(cache, remote_cache, chosen.compiled, options, fail_on_miss, explain_misses) as caching,
        listed(None if dump_dir is None else Path(dump_dir), chosen, print_ptx, print_llvmir) as folder,
    ):
        contents, _ = find_or_build(request, caching, folder, executor, progress)
    return Executable(contents, report=caching.report(time.perf_counter() - started))


def find_or_build(
    request: Request,
    caching: NoCaching,
    dump_dir: Path | None,
    executor: Executor | None = None,
    progress: Callable[[str, int, int], None] | None = None,
) -> tuple[Artifact | File, Hosting | None]:
    if not dump_dir and (found := caching.find_program(request.sources, request.key_parts())):
        return found
    from tensorkiln.pipeline.building import build  # A cached program needs no compiler.

    artifact, files, hosting = build(request, caching, executor, dump_dir, progress)
    caching.keep_program(artifact, files.digests, hosting)
    return artifact, hosting
