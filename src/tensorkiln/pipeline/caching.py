"""One compile's use of the cache: for kernels, for the steps that join them, and for the whole."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple
from typing import TYPE_CHECKING, Any, Self

from tensorkiln.artifact.model import Artifact
from tensorkiln.base.errors import CompileError, LoadError
from tensorkiln.base.files import are_unchanged
from tensorkiln.base.hosting import Hosting, read_hosting
from tensorkiln.base.options import Options
from tensorkiln.base.report import Miss, Report, Winner
from tensorkiln.cache import settings
from tensorkiln.cache.entry import Entry, Key
from tensorkiln.cache.layers import LARGE_BYTES, Cache
from tensorkiln.frontend.reading.source import Source
from tensorkiln.pipeline import keys
from tensorkiln.pipeline.backends import KernelCode, Target
from tensorkiln.pipeline.misses import explain_miss
from tensorkiln.runtime._native import File
from tensorkiln.runtime.files import open_file, pieces_of

if TYPE_CHECKING:
    from tensorkiln.pipeline.jobs import Job

_MOST_LISTED = 20


def open_caching(
    cache: object,
    remote: settings.RemoteCache | str | os.PathLike[str] | None,
    targets: Sequence[Target],
    options: Options,
    fail_on_miss: bool | None,
    explain_misses: bool,
) -> NoCaching:
    if cache is None or cache is False:
        if remote or fail_on_miss:
            raise CompileError("with the cache off, there can be no remote cache and no failing on a miss")
        return NoCaching(explain_misses)
    directory = os.fsdecode(cache) if isinstance(cache, str | os.PathLike) else None
    if cache is not True and (not directory or "\0" in directory):
        raise CompileError(f"cache must be True, False or a directory, but is {cache!r}")
    if directory and "://" in directory:
        raise CompileError("cache must be a local directory; give a URL as remote_cache")
    if fail_on_miss is None:
        fail_on_miss = settings.is_switched_on("TENSORKILN_FAIL_ON_MISS")
    tier = None
    if remote_settings := settings.read_remote(remote):
        from tensorkiln.cache.remote import Remote

        tier = Remote(remote_settings)
    return Caching(
        Cache(directory, settings.read_limits(), tier), targets, options, fail_on_miss, explain_misses
    )


class NoCaching:
    """Finds nothing and keeps nothing, but counts."""

    fails_on_miss = False

    def __init__(self, explains: bool) -> None:
        self._explains = explains
        self._kernels = self._compiled = self._hits = 0
        self._misses: list[Miss] = []
        self._winners: tuple[Winner, ...] = ()
        self._may_improve = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def find_program(
        self, sources: Sequence[Source], tools: dict[str, str]
    ) -> tuple[File, Hosting | None] | None:
        return None

    def keep_program(
        self, artifact: Artifact, files: Mapping[str, str | None], hosting: Hosting | None
    ) -> None:
        pass

    def find_kernels(self, jobs: Sequence[Job]) -> dict[Job, KernelCode]:
        found = self._look_up(jobs)
        self._kernels = len({job.kernel.fingerprint for job in jobs})
        self._compiled, self._hits = len(jobs) - len(found), len(found)
        self._note_misses([job for job in jobs if job not in found])
        return found

    def keep_kernel(self, job: Job, code: KernelCode) -> None:
        pass

    def remember(
        self, step: str, target: Target, inputs: Sequence[bytes], build: Callable[[], bytes]
    ) -> bytes:
        return build()

    def find_tuning(self, job: Job) -> dict[str, Any]:
        return {}

    def keep_tuning(self, job: Job, record: dict[str, Any]) -> None:
        pass

    def note_tuning(self, winners: Sequence[Winner], is_finished: bool) -> None:
        self._winners, self._may_improve = tuple(winners), not is_finished

    def report(self, seconds: float) -> Report:
        return Report(self._kernels, self._compiled, self._hits, seconds, tuple(self._misses), self._winners)

    def _look_up(self, jobs: Sequence[Job]) -> dict[Job, KernelCode]:
        return {}

    def _note_misses(self, jobs: Sequence[Job]) -> None:
        if self._explains:
            self._misses = [Miss(job.kernel.name, job.target.name, "the cache is off") for job in jobs]


class Caching(NoCaching):
    def __init__(
        self, cache: Cache, targets: Sequence[Target], options: Options, fails_on_miss: bool, explains: bool
    ) -> None:
        super().__init__(explains)
        self._cache, self._targets, self.fails_on_miss = cache, targets, fails_on_miss
        self._context = functools.cache(functools.partial(keys.context, options=options))
        self._prints_misses = settings.is_switched_on("TENSORKILN_EXPLAIN_MISSES")
        self._program: Key | None = None
        self._keys: dict[Job, Key] = {}
        self._tunings: list[str] = []

    def __exit__(self, *_: object) -> None:
        self._cache.close()

    def find_program(
        self, sources: Sequence[Source], tools: dict[str, str]
    ) -> tuple[File, Hosting | None] | None:
        if not self._is_worth_keeping([part for source in sources for part in source.parts]):
            return None
        self._program = keys.program_key(sources, [*map(self._context, self._targets), tools])
        if (found := self._cache.get(self._program)) and are_unchanged(found.metadata.get("files", {})):
            with suppress(LoadError):
                file = open_file(found.payload)
                uses = found.metadata["uses"]
                self._kernels, self._hits = found.metadata["kernels"], len(uses)
                self._winners = tuple(Winner(*x) for x in found.metadata["winners"])
                self._cache.touch([*uses, *found.metadata["tunings"]])  # The next edit will want them.
                self._cache.share(self._program, uses)
                hosting = found.metadata.get("hosting")
                return file, hosting and read_hosting(hosting)
        return None

    def keep_program(
        self, artifact: Artifact, files: Mapping[str, str | None], hosting: Hosting | None
    ) -> None:
        uses = [key.name for key in self._keys.values()]
        if (
            self._program
            and not self._may_improve
            and artifact.constants.size <= self._cache.limits.size // 8
        ):
            metadata = {"kernels": self._kernels, "uses": uses, "files": dict(files), "hosting": hosting}
            metadata |= {"winners": list(map(astuple, self._winners)), "tunings": self._tunings}
            self._cache.put_pieces(self._program, pieces_of(artifact), metadata)
        self._cache.share(self._program or Key("kernels", {"uses": " ".join(uses)}), uses)

    def keep_kernel(self, job: Job, code: KernelCode) -> None:
        self._cache.put(Entry(self._keys[job], code.binary, code.launch))

    def remember(
        self, step: str, target: Target, inputs: Sequence[bytes], build: Callable[[], bytes]
    ) -> bytes:
        key = keys.step_key(step, inputs, self._context(target))
        entry = self._cache.get(key)
        if entry is None:
            self._cache.put(entry := Entry(key, build()))
        return entry.payload

    def find_tuning(self, job: Job) -> dict[str, Any]:
        key = keys.tuning_key(job.kernel.text, job.target, job.options)
        self._tunings.append(key.name)
        return entry.metadata if (entry := self._cache.get(key)) else {}

    def keep_tuning(self, job: Job, record: dict[str, Any]) -> None:
        self._cache.put(Entry(keys.tuning_key(job.kernel.text, job.target, job.options), b"", record))

    def _is_worth_keeping(self, parts: Sequence[bytes | memoryview]) -> bool:
        size = sum(map(len, parts))
        if size > self._cache.limits.size // 8:
            return False
        if size <= LARGE_BYTES:
            return True
        # Weights that are still being trained never come again, so neither hash nor copy any until they do.
        sighting = keys.sighting_key(parts)
        was_seen = self._cache.get(sighting) is not None
        if not was_seen:
            self._cache.put(Entry(sighting, b""))
        return was_seen

    def _kernel_key(self, job: Job) -> Key:
        texts = [job.user.linked, job.user.substitute] if job.user else []
        pinned = {"choices": repr(job.pins)} if job.pins else {}
        return keys.kernel_key(job.kernel.text, self._context(job.target) | pinned, texts)

    def _look_up(self, jobs: Sequence[Job]) -> dict[Job, KernelCode]:
        self._keys = {job: self._kernel_key(job) for job in jobs}
        entries = self._cache.get_many(list(self._keys.values()))
        found = ((job, entries.get(key.name)) for job, key in self._keys.items())
        return {job: KernelCode(entry.payload, entry.metadata) for job, entry in found if entry}

    def _note_misses(self, jobs: Sequence[Job]) -> None:
        if not jobs or not (self._explains or self._prints_misses or self.fails_on_miss):
            return
        self._misses = [
            Miss(job.kernel.name, job.target.name, explain_miss(self._cache, self._keys[job])) for job in jobs
        ]
        if self.fails_on_miss:
            lines = [f"  {miss}" for miss in self._misses[:_MOST_LISTED]]
            lines += [f"  and {len(jobs) - _MOST_LISTED} more"] * (len(jobs) > _MOST_LISTED)
            raise CompileError(
                f"failing on a miss, as asked: the cache lacks {len(jobs)} of {len(self._keys)} kernels\n"
                + "\n".join(lines)
            )
        if self._prints_misses and not self._explains:
            print(*(f"tensorkiln: missed {miss}" for miss in self._misses), sep="\n", file=sys.stderr)
