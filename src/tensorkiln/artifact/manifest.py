"""Turns an Artifact into named members with a JSON manifest, and back."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeAlias, TypeVar

from tensorkiln.artifact.model import Artifact, Constants, DeviceCode, EntryCode, LinkedObject, Variant
from tensorkiln.artifact.work import describe_work, read_work
from tensorkiln.base.dtypes import BY_NUMPY_NAME
from tensorkiln.base.errors import LoadError
from tensorkiln.base.signature import ArraySpec, EntrySpec, Outline, Signature, WeightSpec

FORMAT_VERSION = 2

MANIFEST = "manifest.json"
PROGRAM = "program.txt"
WEIGHTS = "weights.bin"

IMAGE_SUFFIXES = {"cuda": "fatbin", "hip": "hipfb", "gpu-sim": "so"}

Members: TypeAlias = Callable[[str], memoryview]  # Of a file that the runtime's C core has accepted.
_T = TypeVar("_T")


def describe(artifact: Artifact) -> dict[str, Any]:
    """The manifest, as plain data."""
    outline = artifact.outline
    names: dict[bytes, str] = {}  # Variants share the members that would be equal.
    return {
        "format": "kiln",
        "format_version": FORMAT_VERSION,
        "entries": [
            {
                "name": signature.name,
                "arguments": [_describe_array(spec) for spec in signature.arguments],
                "results": [_describe_array(spec) for spec in signature.results],
                "reads": reads,
                "writes": writes,
                **({"updates": updates} if updates else {}),
            }
            for signature, reads, writes, updates in outline.entries
        ],
        "state": [
            _describe_array(spec) | ({} if offset is None else {"offset": offset})
            for spec, offset in zip(outline.state, artifact.initial, strict=True)
        ],
        "external_weights": [_describe_array(x.spec) | {"aliases": x.aliases} for x in outline.weights],
        "unused_weights": outline.unused_weights,
        "ftz": bool(artifact.ftz),
        "weights_bytes": artifact.constants.size,
        "variants": [
            {
                "target": variant.target,
                "architecture": variant.architecture,
                "features": variant.features,
                "abi_version": variant.abi_version,
                "imports": variant.imports,
                "code": _name_code(variant, names),
                "entries": [
                    x._asdict() | {"work": list(map(describe_work, x.work))} for x in variant.entries
                ],
                "prepared": variant.prepared,
                "kernels": variant.kernels,
                "objects": [linked._asdict() for linked in variant.objects],
                **({"device": _describe_device(variant, variant.device, names)} if variant.device else {}),
            }
            for variant in artifact.variants
        ],
    }


def to_members(artifact: Artifact) -> dict[str, Sequence[memoryview]]:
    manifest = describe(artifact)
    members: dict[str, Sequence[memoryview]] = {
        MANIFEST: [memoryview(json.dumps(manifest).encode() + b"\n")],
        PROGRAM: [memoryview(artifact.program.encode(errors="replace"))],
    }
    for entry, variant in zip(manifest["variants"], artifact.variants, strict=True):
        members[entry["code"]] = [memoryview(variant.code)]
        if variant.device:
            members[entry["device"]["image"]] = [memoryview(variant.device.image)]
    members[WEIGHTS] = list(_with_gaps(artifact.constants))
    return members


def read_manifest(members: Members) -> dict[str, Any]:
    """In the form of the newest format, but with its own version number."""
    with _as_damage():
        manifest: dict[str, Any] = json.loads(bytes(members(MANIFEST)))
        if manifest["format_version"] == 1:
            manifest["entries"] = [manifest["signature"]]
            manifest["variants"] = [variant | {"entries": [variant]} for variant in manifest["variants"]]
        return manifest


def read_outline(manifest: dict[str, Any]) -> Outline:
    with _as_damage():
        return Outline(
            tuple(map(_read_entry, manifest["entries"])),
            tuple(map(_read_array, manifest.get("state", ()))),
            tuple(
                WeightSpec(_read_array(x), tuple(x.get("aliases", ())))
                for x in manifest.get("external_weights", ())
            ),
            tuple(manifest.get("unused_weights", ())),
        )


def from_members(members: Members) -> Artifact:
    """Its weights are a view of the file."""
    manifest, weights, code = read_manifest(members), members(WEIGHTS), cache(lambda x: bytes(members(x)))
    outline = read_outline(manifest)
    with _as_damage():
        return Artifact(
            outline,
            str(members(PROGRAM), errors="replace"),
            Constants(len(weights), ((0, weights),)),
            tuple(_read_variant(variant, outline, code) for variant in manifest["variants"]),
            manifest["ftz"],
            tuple(state.get("offset") for state in manifest.get("state", ())),
        )


@contextmanager
def _as_damage() -> Iterator[None]:
    """The C core checks only what running needs."""
    try:
        yield
    except KeyError as error:
        raise LoadError(f"the file is damaged: its manifest lacks {error}") from None
    except (AttributeError, RecursionError, TypeError, ValueError) as error:
        raise LoadError(f"the file is damaged: its manifest is wrong: {error}") from None


def file_stem(target: str) -> str:
    """A target's name without the colons, which some file systems refuse."""
    return target.replace(":", "_")


def _describe_array(spec: ArraySpec) -> dict[str, Any]:
    return {"name": spec.name, "dtype": spec.dtype.numpy_name, "shape": spec.shape}


def _name_code(variant: Variant, names: dict[bytes, str]) -> str:
    if variant.device is None:
        return f"code/{variant.target}.so"
    return names.setdefault(variant.code, f"code/{file_stem(variant.target)}.{variant.architecture}.so")


def _describe_device(variant: Variant, device: DeviceCode, names: dict[bytes, str]) -> dict[str, Any]:
    stem = file_stem(variant.target) + f".{variant.architecture}" * (device.platform == "gpu-sim")
    return {
        "platform": device.platform,
        "image": names.setdefault(
            device.image, f"device/{stem}.{IMAGE_SUFFIXES.get(device.platform, 'bin')}"
        ),
        "holds": device.holds,
        "kernel_names": device.kernel_names,
        "warp_size": device.warp_size,
        "alignment": device.alignment,
    }


def _with_gaps(constants: Constants) -> Iterator[memoryview]:
    position = 0
    for offset, piece in [*sorted(constants.pieces, key=lambda item: item[0]), (constants.size, None)]:
        if piece is not None and not piece.nbytes:
            continue
        if offset != position:
            yield memoryview(bytes(offset - position))
        if piece is not None:
            yield piece
            position = offset + piece.nbytes


def _read_entry(entry: dict[str, Any]) -> EntrySpec:
    arguments, results = (tuple(map(_read_array, entry[side])) for side in ("arguments", "results"))
    signature = Signature(entry["name"], arguments, results)
    reads, writes, updates = (tuple(entry.get(name, ())) for name in ("reads", "writes", "updates"))
    if len(updates) > len(results) or not all(x in range(len(arguments)) for x in updates):
        raise ValueError("an entry updates an argument that it lacks")
    return EntrySpec(signature, reads, writes, updates)


def _read_array(array: dict[str, Any]) -> ArraySpec:
    if array["dtype"] not in BY_NUMPY_NAME:
        raise ValueError(f"there is no element type {array['dtype']!r:.40}")
    shape = None if array["shape"] is None else tuple(array["shape"])
    return ArraySpec(BY_NUMPY_NAME[array["dtype"]], shape, array["name"])


def _read_variant(variant: dict[str, Any], outline: Outline, code: Callable[[str], bytes]) -> Variant:
    return Variant(
        target=variant["target"],
        architecture=variant["architecture"],
        features=tuple(variant["features"]),
        abi_version=variant["abi_version"],
        imports=tuple(variant["imports"]),
        code=code(variant["code"]),
        entries=tuple(map(_read_entry_code, variant["entries"], outline.entries)),
        kernels=_count(variant["kernels"]),
        device=_read_device(variant["device"], code) if "device" in variant else None,
        objects=tuple(
            LinkedObject(_typed(str, x["name"]), _typed(str, x["sha256"])) for x in variant.get("objects", ())
        ),
        prepared=tuple(variant.get("prepared", ())),
    )


def _read_entry_code(entry: dict[str, Any], spec: EntrySpec) -> EntryCode:
    sizes = sum(x.shape.count(None) for x in spec.signature.arguments if x.shape)
    return EntryCode(
        tuple(map(tuple, entry["overwritable"])),
        None if entry["arena_bytes"] is None else _count(entry["arena_bytes"]),
        tuple(read_work(work, sizes) for work in entry.get("work", ())),
    )


def _read_device(device: dict[str, Any], code: Callable[[str], bytes]) -> DeviceCode:
    return DeviceCode(
        platform=device["platform"],
        image=code(device["image"]),
        holds=tuple(device["holds"]),
        kernel_names=tuple(device["kernel_names"]),
        warp_size=device["warp_size"],
        alignment=device["alignment"],
    )


def _count(value: object) -> int:
    if not 0 <= (number := _typed(int, value)) < 1 << 63:
        raise ValueError(f"{number!r:.40} is out of range")
    return number


def _typed(kind: type[_T], value: object) -> _T:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, found {value!r:.40}")
    return value
