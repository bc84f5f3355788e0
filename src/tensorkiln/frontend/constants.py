"""Reads the data of constant ops. No array refers to the module, so that its memory can be freed."""

from __future__ import annotations

import binascii
import math
import re
from types import SimpleNamespace
from typing import Any

import numpy as np
from jaxlib.mlir import ir

from tensorkiln.base.dtypes import DType
from tensorkiln.base.memory import require_memory
from tensorkiln.frontend.ops.tensor import part_type
from tensorkiln.frontend.reading.program import Instruction
from tensorkiln.frontend.reading.program_text import ALIGNMENT_BYTES, Weights
from tensorkiln.frontend.refusals import UnsupportedError
from tensorkiln.ir.scalar import to_bits

_NUMBER = re.compile(rb"[-+\w.]+")
_RESOURCE = re.compile(rb"dense_resource<([^>]*)>")
_LARGE_BYTES = 4096


def read_constant(op: Instruction, weights: Weights) -> np.ndarray[Any, Any]:
    """A splat comes back with rank 0."""
    dtype = op.dtype
    if 0 in op.shape:
        return np.zeros((), dtype.numpy)
    if not dtype.is_complex:  # The bindings cannot even hand over a complex attribute.
        attribute = op.attribute("value")
        if isinstance(attribute, ir.DenseElementsAttr) and (not dtype.is_narrow or dtype is DType.F16):
            try:
                array = np.asarray(memoryview(attribute))
                array = array[(0,) * array.ndim + (...,)] if attribute.is_splat else array
                require_memory(array.nbytes, "a constant")
                return array.copy()
            except (BufferError, TypeError, ValueError):
                pass
    data = _read_set_aside(op, weights)
    flat = _read_from_module(op) if data is None else _from_bytes(data, op)
    return flat.reshape([size or 0 for size in op.shape] if flat.size > 1 else ())


def _read_set_aside(op: Instruction, weights: Weights) -> memoryview | None:
    if not weights:
        return None
    text = op.mlir.get_asm(binary=True, large_elements_limit=1, use_local_scope=True, assume_verified=True)
    found = _RESOURCE.search(text)
    return weights.get(found[1].decode(errors="replace")) if found else None


def _read_from_module(op: Instruction) -> np.ndarray[Any, Any]:
    """By way of a module that holds only this value, whose data it shares.

    MLIR writes only whole programs safely: for one op, it follows the uses of its result out of bounds.
    """
    if op.operands or op.blocks:
        raise UnsupportedError("a constant has no operands and no regions")
    with op.mlir.context, ir.Location.unknown() as nowhere:
        module = ir.Module.create()
        twin = op.mlir.clone(ir.InsertionPoint(module.body)).operation
    twin.location, attributes = nowhere, twin.attributes
    for name in {attributes[i].name for i in range(len(attributes))} - {"value"}:
        del attributes[name]
    data = _read_written(module, math.prod(size or 0 for size in op.shape) * op.dtype.itemsize)
    return _read_printed(module, op) if data is None else _from_bytes(data, op)


def _read_written(module: Any, nbytes: int) -> bytes | None:
    """MLIR's bytecode writer hands over a large constant's bytes as one piece, far sooner than it prints."""
    if nbytes < _LARGE_BYTES:
        return None
    pieces: list[bytes] = []
    module.operation.write_bytecode(SimpleNamespace(write=pieces.append))
    rest = sum(map(len, pieces)) - nbytes
    return next((piece for piece in pieces if len(piece) == nbytes > rest), None)


def _read_printed(module: Any, op: Instruction) -> np.ndarray[Any, Any]:
    """A list of numbers if it is short, else hexadecimal, in place or as a resource."""
    text = module.operation.get_asm(binary=True, assume_verified=True)
    start = text.find(b"dense<") + len(b"dense<")
    if start < len(b"dense<"):
        start = text.find(b'"0x', text.find(b"dialect_resources"))
        if start < 0:
            raise UnsupportedError(
                "its data was left out when the program was printed; save it without eliding"
            )
        return _from_bytes(_unhex(text, start)[ALIGNMENT_BYTES:], op)
    if text.startswith(b'"0x', start):
        return _from_bytes(_unhex(text, start), op)
    part = part_type(op.dtype)
    words = _NUMBER.findall(text, start, text.index(b">", start))
    bits = [_to_bits(word, part) for word in words]
    return _from_bytes(np.array(bits, f"u{part.itemsize}").tobytes(), op)


def _unhex(text: bytes, quote: int) -> memoryview:
    return memoryview(binascii.unhexlify(memoryview(text)[quote + 3 : text.index(b'"', quote + 1)]))


def _to_bits(word: bytes, dtype: DType) -> int:
    if word.startswith(b"0x"):
        return int(word, 16)
    return to_bits(float(word) if dtype.is_float else word == b"true" if word.isalpha() else int(word), dtype)


def _from_bytes(data: bytes | memoryview, op: Instruction) -> np.ndarray[Any, Any]:
    dtype, count = op.dtype, math.prod(size or 0 for size in op.shape)
    if dtype is DType.BOOL and count > len(data) == -(-count // 8) > 1:  # Older versions of MLIR pack them.
        return np.unpackbits(np.frombuffer(data, np.uint8), count=count, bitorder="little").view(bool)
    if len(data) not in (dtype.itemsize, count * dtype.itemsize):
        raise UnsupportedError(f"it holds {len(data)} bytes, which does not fit its type")
    if dtype.bits < 8:
        return (np.frombuffer(data, np.uint8) & (1 << dtype.bits) - 1).view(dtype.numpy)
    return np.frombuffer(data, dtype.numpy)
