"""An ONNX file as a `Source`: its structure, which is small, and its initializers, which are not copied."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from tensorkiln.base.dtypes import BY_NUMPY_NAME
from tensorkiln.base.errors import CompileError
from tensorkiln.base.signature import ArraySpec
from tensorkiln.frontend.onnx.model import OnnxModel, size_deciders
from tensorkiln.frontend.onnx.tensors import DTYPES, DamagedError, read_array, read_external
from tensorkiln.frontend.reading.source import Held, Source
from tensorkiln.frontend.refusals import UnsupportedError
from tensorkiln.ir.contents import Array

_Initializer: TypeAlias = tuple[onnx.TensorProto, memoryview | None]  # With its raw data, if that is apart.

_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9  # The fields' numbers in a model, a graph and a tensor.
_MOST_SHAPE_ELEMENTS = 64


def read_onnx(given: bytes | onnx.ModelProto, name: str, folder: str | None) -> Source:
    arrays: dict[str, Array] = {}
    try:
        proto, initializers = _parse(given) if isinstance(given, bytes) else _separate(given)
        if not proto.graph.output or not proto.opset_import:
            raise DamagedError("it has no outputs or no opset; it may be cut short, or no ONNX model")
        for tensor in _inner_tensors([proto.graph, *proto.functions]):
            if tensor.data_location == tensor.EXTERNAL:
                tensor.raw_data = read_external(tensor, name, folder)
                tensor.ClearField("data_location")
        for tensor, raw in initializers:
            if tensor.name in arrays or not isinstance(tensor.name, str):
                raise DamagedError(f"the initializer {tensor.name!r} has no name of its own")
            if tensor.data_type not in DTYPES:  # It is refused, with all else, if it is used.
                proto.graph.initializer.append(tensor)
            elif tensor.data_location == tensor.EXTERNAL:
                arrays[tensor.name] = read_array(tensor, read_external(tensor, name, folder))
            else:
                arrays[tensor.name] = read_array(tensor, raw)
        held = [ArraySpec(BY_NUMPY_NAME[x.dtype.name], x.shape, key) for key, x in arrays.items()]
        model = OnnxModel(proto, held, name)
    except (DecodeError, UnicodeDecodeError):
        raise CompileError(f"cannot read {name}: it is damaged, cut short, or no ONNX model") from None
    except (DamagedError, UnsupportedError) as error:
        raise CompileError(f"cannot read {name}: {error}") from None
    deciders = size_deciders(proto.graph)
    # The package defines the function ops, so its version is a part of the program.
    identity = proto.SerializeToString(deterministic=True) + repr((onnx.__version__, held)).encode()
    return Source(
        identity,
        name,
        constants=tuple(x.reshape(-1).view(np.uint8).data for x in arrays.values()),
        folder=folder or "",
        held=tuple(Held((key,), _is_weight(key, x, deciders)) for key, x in arrays.items()),
        model=model,
    )


def _is_weight(name: str, array: Array, deciders: Collection[str]) -> bool:
    """Shapes, axes and the like are a part of the program."""
    return array.size > _MOST_SHAPE_ELEMENTS or not (name in deciders or array.dtype in (np.int64, np.bool_))


def _parse(data: bytes) -> tuple[onnx.ModelProto, list[_Initializer]]:
    """Protobuf would copy each weight once to parse it and once more to hand it over."""
    if data.startswith(b"version https://git-lfs"):
        raise DamagedError("it only points to a file in Git LFS; run `git lfs pull`")
    rest, graphs = _cut(memoryview(data), _GRAPH)
    model, initializers = onnx.ModelProto.FromString(rest), list[_Initializer]()
    for graph in graphs:
        rest, tensors = _cut(graph, _INITIALIZER)
        model.graph.MergeFromString(rest)
        for tensor in tensors:
            rest, raws = _cut(tensor, _RAW_DATA)
            initializers.append((onnx.TensorProto.FromString(rest), raws[-1] if raws else None))
    return model, initializers


def _cut(message: memoryview, field: int) -> tuple[bytes, list[memoryview]]:
    """The message without a field, and the contents of each occurrence of that."""
    kept, found, at, since = [], [], 0, 0
    while (start := at) < len(message):
        tag, at = _varint(message, at)
        if tag & 7 in (0, 2):
            length, at = _varint(message, at)
            at += length if tag & 7 else 0
        elif tag & 7 in (1, 5):
            at += 8 if tag & 7 == 1 else 4
        else:
            raise DecodeError
        if at > len(message):
            raise DecodeError
        if tag == field << 3 | 2:
            kept.append(message[since:start])
            found.append(message[at - length : at])
            since = at
    return b"".join([*kept, message[since:]]), found


def _varint(message: memoryview, at: int) -> tuple[int, int]:
    number = 0
    for count, byte in enumerate(message[at : at + 10]):
        number |= (byte & 127) << 7 * count
        if byte < 128:
            return number, at + count + 1
    raise DecodeError


def _separate(model: onnx.ModelProto) -> tuple[onnx.ModelProto, list[_Initializer]]:
    """It is the caller's, and may be too large to serialise."""

    def without(message: Any, name: str) -> dict[str, Any]:
        return {field.name: value for field, value in message.ListFields() if field.name != name}

    if not isinstance(model, onnx.ModelProto):
        raise DamagedError(f"it is a {type(model).__name__}, and no ModelProto")
    graph = onnx.GraphProto(**without(model.graph, "initializer"))
    return onnx.ModelProto(graph=graph, **without(model, "graph")), [
        (x, None) for x in model.graph.initializer
    ]


def _inner_tensors(graphs: Iterable[Any]) -> Iterator[onnx.TensorProto]:
    for graph in graphs:
        yield from getattr(graph, "initializer", ())
        own = (attribute for node in graph.node for attribute in node.attribute)
        for attribute in (*own, *getattr(graph, "attribute_proto", ())):
            if attribute.HasField("t"):
                yield attribute.t
            if attribute.HasField("g"):
                yield from _inner_tensors([attribute.g])
