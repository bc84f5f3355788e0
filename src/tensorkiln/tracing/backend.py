"""Python's half of the PJRT plug-in, which only compiles. The other half is `runtime/core/jax`."""

from __future__ import annotations

import functools
import hashlib
import logging
import math
import os
import traceback
from typing import Any, NamedTuple

import jax
from jax.extend import backend

import tensorkiln
from tensorkiln.artifact.model import Artifact
from tensorkiln.base import hosting
from tensorkiln.base.errors import Error
from tensorkiln.frontend.reading import jax_internals, jaxlib_internals
from tensorkiln.frontend.reading.source import Source
from tensorkiln.pipeline.hosted import compile_hosted
from tensorkiln.runtime import _native, cpu, files
from tensorkiln.tracing.plugin import NAME
from tensorkiln.tracing.stages import total_work

# As `runtime/core/jax/programs.h` has them.
_ROLES = {hosting.KEPT: ord("k"), hosting.DONATED: ord("d"), hosting.TOKEN: ord("t")}
_HOMES = {"device": 0, "pinned_host": 1, "unpinned_host": 2, hosting.TOKEN: ord("t")}


class JaxProgram(NamedTuple):
    model: _native.Model
    name: str
    fingerprint: str
    source: bytes
    options: bytes
    roles: bytes
    homes: bytes
    kept: tuple[_native.File, object]

    def measure(self) -> tuple[int, ...]:
        """Operations and bytes moved, counting each kernel once; then the bytes of code, arguments, results,
        donations and temporaries.
        """
        artifact = files.artifact_of(self.kept[0])
        (variant,), signature = artifact.variants, artifact.outline.entries[0].signature
        arguments, results = (
            [math.prod(n or 0 for n in x.shape or ()) * x.dtype.itemsize for x in specs]
            for specs in (signature.arguments, signature.results)
        )
        roles = [role for role in self.roles if role != _ROLES[hosting.TOKEN]]
        donated = sum(
            size for size, role in zip(arguments, roles, strict=True) if role == _ROLES[hosting.DONATED]
        )
        (entry,) = variant.entries
        return (
            *total_work(artifact),
            len(variant.code),
            sum(arguments),
            sum(results),
            donated,
            entry.arena_bytes or 0,
        )


def _compile(data: bytes, options: bytes) -> JaxProgram:
    compiled = compile_hosted(Source(data, "the JAX program", is_from_jax=True))
    contents, (name, arguments, results) = compiled.contents, compiled.hosting.convention
    file = files.join(contents) if isinstance(contents, Artifact) else contents
    model = _native.Model(file, "cpu", cpu.thread_count(None))
    roles, homes = bytes(_ROLES[x] for x in arguments), bytes(_HOMES[x] for x in results)
    fingerprint = hashlib.sha256(data).hexdigest()
    return JaxProgram(model, name, fingerprint, data, options, roles, homes, (file, compiled.bind(model)))


def _describe(error: BaseException) -> bytes:
    text = f"tensorkiln: {error}" if isinstance(error, Error) else "".join(traceback.format_exception(error))
    return text.rstrip().replace("\0", " ").encode(errors="backslashreplace")


@functools.cache
def _load() -> None:
    version = f"{NAME} {tensorkiln.__version__}"
    jaxlib_internals.load_plugin(
        NAME, version, _native.open_plugin(_compile, _describe, version, jaxlib_internals.stablehlo_version())
    )


def _start() -> Any:
    _load()
    if jax.config.values["jax_num_cpu_devices"] > 1 or "host_platform_device_count" in os.getenv(
        "XLA_FLAGS", ""
    ):
        logging.getLogger(NAME).warning("tensorkiln has one device, however many are asked for")
    client = jaxlib_internals.start_client(NAME)
    jax_internals.answer_for_cpu(client)
    return client


def register() -> None:
    backend.register_backend_factory(NAME, _start, priority=-1, fail_quietly=False)
    # A script may choose "cpu" for itself, and that means us unless the user has listed both.
    if (
        "cpu" not in os.environ.get("JAX_PLATFORMS", "").split(",")
        and jax.config.values["jax_platforms"] == "cpu"
    ):
        backend.register_backend_factory("cpu", _start, fail_quietly=False)


def switch() -> None:
    if jax_internals.has_started(NAME) and jax.devices() == jax.devices(NAME):
        return
    backend.clear_backends()  # type: ignore[no-untyped-call]
    jax.config.update("jax_platforms", NAME)  # type: ignore[no-untyped-call]
    register()
