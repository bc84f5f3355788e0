"""The slow side of a call: puts named arguments in order, and converts what is not already an array."""

from __future__ import annotations

from collections.abc import Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorkiln.base.dtypes import BY_NUMPY_NAME, DType
from tensorkiln.base.errors import ArgumentError, LoadError
from tensorkiln.base.names import leaves, quoted
from tensorkiln.base.signature import ArraySpec, Signature
from tensorkiln.runtime import _native

if TYPE_CHECKING:
    from numpy.typing import NDArray

DLPACK_HOST_DEVICES = (1, 3, 11)  # Plain memory, and memory pinned by CUDA or ROCm.
_DLPACK_FAMILIES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_DLPACK_BYTE_TYPES = {
    6: DType.BOOL,
    7: DType.F8E3M4,
    8: DType.F8E4M3,
    9: DType.F8E4M3B11FNUZ,
    10: DType.F8E4M3FN,
    11: DType.F8E4M3FNUZ,
    12: DType.F8E5M2,
    13: DType.F8E5M2FNUZ,
    14: DType.F8E8M0FNU,
}


def describe(array: NDArray[Any]) -> str:
    return f"{array.dtype.name}[{','.join(map(str, array.shape))}]"


def label(index: int, spec: ArraySpec) -> str:
    return f"argument {index}" + (
        f" ({spec.name if spec.name.isprintable() else ascii(spec.name)})" if spec.name else ""
    )


def positions_by_name(signature: Signature) -> dict[str, list[int]]:
    positions: dict[str, list[int]] = {}
    for position, spec in enumerate(signature.arguments):
        if spec.name:
            positions.setdefault(spec.name, []).append(position)
    return positions


def arrange(
    signature: Signature,
    positions: Mapping[str, list[int]],
    values: tuple[object, ...],
    keywords: Mapping[str, object],
) -> tuple[object, ...]:
    """A keyword may give one argument, or a container of those under its name."""
    specs, given = signature.arguments, dict(enumerate(values))
    if len(values) > len(specs) or (not keywords and len(values) < len(specs)):
        listed = ", ".join([*map(str, specs[:8]), *["..."] * (len(specs) > 8)])
        wanted = f"{len(specs)} argument{'s' * (len(specs) != 1)}" + (f" ({listed})" if specs else "")
        raise ArgumentError(f"{signature.name} takes {wanted}, but got {len(values)}")
    for keyword, whole in keywords.items():
        for name, value in [(keyword, whole)] if keyword in positions else leaves(keyword, whole):
            if name not in positions:
                known = f"the names are {quoted(list(positions))}" if positions else "they go by position"
                raise ArgumentError(f"{signature.name} has no argument {name!r:.200}; {known}")
            position, *others = positions[name]
            if others:
                raise ArgumentError(f"several arguments are called {name!r}, so they must go by position")
            if position in given:
                raise ArgumentError(f"{label(position, specs[position])} is given twice")
            given[position] = value
    if missing := [label(n, spec) for n, spec in enumerate(specs) if n not in given]:
        raise ArgumentError(f"{signature.name} was not given {quoted(missing)}")
    return tuple([given[position] for position in range(len(specs))])


def convert(label: str, spec: ArraySpec, value: object) -> NDArray[Any]:
    """A view of the value, which the C core then checks; or a scalar in the spec's type."""
    try:
        if not spec.shape and isinstance(value, int | float | complex | np.generic):
            return _scalar(spec.dtype, value)
        return _view(value)
    except (BufferError, OverflowError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(f"{label}: expected {spec}, but {error}") from error


def writable(label: str, value: Any) -> NDArray[Any]:
    """A view through which to change a NumPy array or a PyTorch tensor."""
    if isinstance(value, np.ndarray) and value.flags.writeable:
        return value
    if not hasattr(value, "data_ptr") or value.is_neg():
        raise ArgumentError(
            f"{label} is changed in place, so it must be a tensor or a NumPy array that can be"
        )
    view = _view(value.detach())
    interface = {**view.__array_interface__, "data": (view.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, base=view)).view(view.dtype)


def dense(array: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(array, array.dtype if array.dtype.isnative else array.dtype.newbyteorder(), order="C")


def weight(name: str, value: Any) -> tuple[bytes, str, NDArray[Any]]:
    """As the C core takes it. A module's parameters and a GPU's arrays are accepted too."""
    try:
        value = value.detach().cpu() if hasattr(value, "detach") else value
        is_far = (
            hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] not in DLPACK_HOST_DEVICES
        )
        array = dense(np.asarray(value) if is_far else _view(value))
    except (BufferError, OverflowError, RuntimeError, TypeError, ValueError) as error:
        raise LoadError(f"the weight {name!r:.200}: expected an array, but {error}") from error
    return name.encode(errors="replace").replace(b"\0", b" "), array.dtype.name, array


def any_array(value: object) -> NDArray[Any]:
    """A view of a value of any type that programs take."""
    try:
        array = _view(value)
    except (BufferError, OverflowError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(f"expected an array, but {error}") from error
    if array.dtype.name not in BY_NUMPY_NAME:
        raise ArgumentError(f"expected an array of numbers, got {describe(array)}")
    return array


def _scalar(dtype: DType, value: complex | np.generic) -> NDArray[Any]:
    """A scalar may be rounded to the type, but may not lose its fraction or its magnitude."""
    if isinstance(value, np.generic) and value.dtype == dtype.numpy:
        return np.asarray(value)
    number = value.item() if isinstance(value, np.generic) else value
    if dtype.is_float or dtype.is_complex:
        if isinstance(number, int | float) or (dtype.is_complex and isinstance(number, complex)):
            wide = np.array(number, np.complex128 if dtype.is_complex else np.float64)
            with np.errstate(over="ignore"):
                array = wide.astype(dtype.numpy)
            if np.isfinite(array) or not np.isfinite(wide):
                return array
    elif isinstance(number, int) and dtype.limits[0] <= number <= dtype.limits[1]:
        return np.array(number, dtype.numpy)
    raise ValueError(f"{value!r} does not fit that type")


def with_its_sign(value: Any) -> Any:
    """PyTorch may keep a tensor's minus sign aside, which DLPack would drop."""
    return value.resolve_neg() if hasattr(value, "resolve_neg") else value


def _view(value: Any) -> NDArray[Any]:
    if isinstance(value, np.ndarray):
        return value
    value = with_its_sign(value)
    if hasattr(value, "__dlpack__"):
        if value.__dlpack_device__()[0] not in DLPACK_HOST_DEVICES:
            raise BufferError("the array is not in the CPU's memory")
        try:
            return _native.view_dlpack(value.__dlpack__(), dlpack_dtype)
        except (BufferError, RuntimeError, TypeError):
            if not hasattr(value, "__array__"):  # Which can describe more, such as 4-bit integers.
                raise
    if hasattr(value, "__array__") or isinstance(value, int | float | complex | memoryview):
        return np.asarray(value)
    raise TypeError(f"a value of type {type(value).__name__} is not an array")


def dlpack_dtype(code: int, bits: int) -> np.dtype[Any]:
    if code in _DLPACK_FAMILIES:
        dtype = BY_NUMPY_NAME.get(f"{_DLPACK_FAMILIES[code]}{bits}")
    else:
        dtype = _DLPACK_BYTE_TYPES.get(code)
    if dtype is None or bits != 8 * dtype.itemsize:
        raise BufferError(f"the DLPack type with code {code} and {bits} bits is not supported")
    return dtype.numpy


def dlpack_type(dtype: np.dtype[Any]) -> tuple[int, int]:
    """DLPack's code for the type, and its bits."""
    bits = 8 * dtype.itemsize
    codes = {f"{family}{bits}": code for code, family in _DLPACK_FAMILIES.items()}
    codes.update({known.numpy_name: code for code, known in _DLPACK_BYTE_TYPES.items()})
    if dtype.name not in codes:
        raise BufferError(f"DLPack cannot describe {dtype.name} as NumPy stores it")
    return codes[dtype.name], bits
