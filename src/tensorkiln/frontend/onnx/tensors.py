"""The types and data of ONNX's tensors, wherever a file keeps them."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from tensorkiln.base.dtypes import DType
from tensorkiln.base.memory import require_memory
from tensorkiln.frontend.reading import limits
from tensorkiln.frontend.refusals import UnsupportedError
from tensorkiln.ir.contents import Array

DTYPES = {
    **{1: DType.F32, 2: DType.U8, 3: DType.I8, 4: DType.U16, 5: DType.I16, 6: DType.I32, 7: DType.I64},
    **{9: DType.BOOL, 10: DType.F16, 11: DType.F64, 12: DType.U32, 13: DType.U64, 14: DType.C64},
    **{15: DType.C128, 16: DType.BF16, 17: DType.F8E4M3FN, 18: DType.F8E4M3FNUZ, 19: DType.F8E5M2},
    **{20: DType.F8E5M2FNUZ, 21: DType.U4, 22: DType.I4, 23: DType.F4E2M1FN, 24: DType.F8E8M0FNU},
    **{25: DType.U2, 26: DType.I2},
}
CODES = {dtype: code for code, dtype in DTYPES.items()}
NO_STRINGS = "strings are not compiled; turn them into numbers outside the model"


class DamagedError(Exception):
    """What is wrong with the file as a whole."""


def type_name(code: int) -> str:
    names = onnx.TensorProto.DataType
    return str(names.Name(code)).lower() if code in names.values() else f"number {code}"


def dtype_of(code: int) -> DType:
    if code == onnx.TensorProto.STRING:
        raise UnsupportedError(NO_STRINGS)
    if code not in DTYPES:
        raise UnsupportedError(f"the element type {type_name(code)} is not supported")
    return DTYPES[code]


def read_array(tensor: onnx.TensorProto, raw: bytes | memoryview | None = None) -> Array:
    """If there is `raw` data, a view of it, unless several elements share a byte."""
    dtype, shape = dtype_of(tensor.data_type), tuple(tensor.dims)
    if min(shape, default=0) < 0 or not limits.is_within_limits(shape):
        raise DamagedError(f"the tensor {tensor.name!r} has the shape {list(shape)}")
    if raw is None and tensor.HasField("raw_data"):
        raw = tensor.raw_data
    if raw is None:
        try:
            return onnx.numpy_helper.to_array(tensor)
        except (ValueError, OverflowError):
            raise DamagedError(f"the data of {tensor.name!r} does not fit its shape {list(shape)}") from None
    count = math.prod(shape)
    if len(raw) != (needed := _byte_count(tensor)):
        raise DamagedError(f"the tensor {tensor.name!r} needs {needed:,} bytes, but has {len(raw):,}")
    codes = np.frombuffer(raw, np.uint8)
    if dtype is DType.BOOL:
        return np.asarray(codes != 0).reshape(shape)
    return (unpack(codes, dtype)[:count] if dtype.bits < 8 else codes.view(dtype.numpy)).reshape(shape)


def _byte_count(tensor: onnx.TensorProto) -> int:
    dtype = dtype_of(tensor.data_type)
    return (math.prod(tensor.dims) * (8 if dtype is DType.BOOL else dtype.bits) + 7) // 8


def unpack(packed: Array, dtype: DType) -> Array:
    """Bytes to their elements, the low bits first, along the last axis."""
    codes = packed[..., None] >> np.arange(0, 8, dtype.bits, dtype=np.uint8)
    codes &= (1 << dtype.bits) - 1
    return codes.reshape(*packed.shape[:-1], packed.shape[-1] * 8 // dtype.bits).view(dtype.numpy)


def read_external(tensor: onnx.TensorProto, model: str, folder: str | None) -> bytes:
    """`model` is the path of the file that lies in `folder`."""
    entries: dict[str, Any] = {entry.key: entry.value for entry in tensor.external_data}
    if folder is None:
        raise DamagedError(f"the data of {tensor.name!r} lies in another file; pass the model's path instead")
    location, needed = entries.get("location"), _byte_count(tensor)
    try:
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", needed))
    except ValueError:
        offset = length = -1
    if not isinstance(location, str) or "\0" in location or offset < 0 or length != needed or needed < 0:
        raise DamagedError(f"the place of the external data of {tensor.name!r} makes no sense: {entries}")
    path = _inside(location, Path(model), Path(folder))
    if not path.is_file():  # To open a pipe would wait for ever.
        raise DamagedError(f"its data file {location!r} is missing; keep it beside the model")
    if (size := path.stat().st_size) < offset + length:
        raise DamagedError(
            f"its data file {location!r} is cut short: it has {size:,} bytes, "
            f"but {tensor.name!r} ends at {offset + length:,}"
        )
    require_memory(length, f"reading {tensor.name!r}")
    try:
        with open(path, "rb") as file:
            file.seek(offset)
            return file.read(length)
    except OSError as error:
        raise DamagedError(f"its data file {location!r} cannot be read: {error.strerror}") from None


def _inside(location: str, model: Path, folder: Path) -> Path:
    """Hugging Face's cache makes a model and its data links into one folder of blobs, which is allowed."""
    path, blobs = Path(os.path.realpath(folder / location)), Path(os.path.realpath(model)).parent
    is_plain = not os.path.isabs(location) and ".." not in Path(location).parts
    is_blob = blobs.name == "blobs" and path.parent == blobs
    if not is_plain or not (path.is_relative_to(os.path.realpath(folder)) or is_blob):
        raise DamagedError(f"its data file {location!r} lies outside the model's folder; copy it there")
    return path
