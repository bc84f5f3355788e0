"""Describes to the C core the Python callbacks and foreign handlers that a program calls."""

from __future__ import annotations

import json
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensorkiln.base.dtypes import BY_NUMPY_NAME
from tensorkiln.base.errors import LoadError
from tensorkiln.base.hosting import PYTHON_TARGETS, TOKEN, Site
from tensorkiln.runtime import _native

# XLA's numbers, from 1 on.
_TYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "float16", "float32"),
    *(
        "float64",
        "tuple",
        "opaque",
        "complex64",
        "bfloat16",
        TOKEN,
        "complex128",
        "float8_e5m2",
        "float8_e4m3fn",
    ),
    *(
        "int4",
        "uint4",
        "float8_e4m3b11fnuz",
        "float8_e5m2fnuz",
        "float8_e4m3fnuz",
        "int2",
        "uint2",
        "float8_e4m3",
    ),
    *("float8_e3m4", "int1", "uint1", "float4_e2m1fn", "float8_e8m0fnu"),
)
_KINDS = ("array", "dictionary", "scalar", "string")
_BUFFER_CALLBACK = "xla_buffer_python_cpu_callback"  # A handler of XLA's own, which asks for the callbacks.

Handlers = Callable[[str], Mapping[str, object]]  # From a target, a capsule for each of its stages.


def bind_sites(
    model: _native.Model, sites: Sequence[Site], handlers: Handlers, callbacks: Sequence[object] = ()
) -> object:
    """What it returns must outlive the model's calls."""
    own = tuple(callbacks)
    return _native.Sites(model, tuple(_describe(site, handlers) for site in sites), own), own


def _describe(site: Site, handlers: Handlers) -> tuple[object, ...]:
    attributes, is_python = json.loads(site.attributes), site.target in PYTHON_TARGETS
    stages = {} if is_python else handlers(site.target)
    if not is_python and "execute" not in stages:
        raise LoadError(f"no handler of the foreign call {site.target} is registered for the CPU")
    arrays = tuple(
        (
            None if type == TOKEN else BY_NUMPY_NAME[type].numpy,
            _TYPES.index(type) + 1,
            struct.pack(f"{len(shape)}q", *shape),
        )
        for type, shape in (*site.operands, *site.results)
    )
    index = -1
    if is_python or site.target == _BUFFER_CALLBACK:
        index = int.from_bytes(bytes.fromhex(attributes["index"][2]), "little")
    listed = _attributes(attributes)
    return (
        site.target,
        arrays,
        len(site.operands),
        listed,
        index,
        stages.get("instantiate"),
        stages.get("execute"),
    )


def _attributes(named: dict[str, Any]) -> tuple[object, ...]:
    def described(value: Any) -> tuple[object, ...]:
        if isinstance(value, dict):
            return _KINDS.index("dictionary") + 1, 0, 0, _attributes(value)
        kind, type, data = value[0], value[1], bytes.fromhex(value[2])
        return _KINDS.index(kind) + 1, _TYPES.index(type) + 1, len(data) // BY_NUMPY_NAME[type].itemsize, data

    return tuple((name, *described(value)) for name, value in sorted(named.items()))
