"""Collects the text of an LLVM module and of its functions."""

from __future__ import annotations

import struct
from functools import cache, lru_cache
from typing import NamedTuple

from tensorkiln.base.dtypes import DType


class Operand(NamedTuple):
    """An LLVM value. One lane is a plain scalar."""

    name: str
    dtype: DType
    lanes: int = 1
    bits: int | None = None  # Set if every lane is this constant.

    @property
    def type(self) -> str:
        return type_of(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{type_of(self.dtype, self.lanes)} {self.name}"


@cache
def element_type(dtype: DType) -> str:
    """Narrow floats travel as integers, so that no target needs to know them."""
    if dtype is DType.F32 or dtype is DType.F64:
        return "float" if dtype is DType.F32 else "double"
    return "i1" if dtype is DType.BOOL else f"i{8 * dtype.itemsize}"


@cache
def type_of(dtype: DType, lanes: int) -> str:
    return vector_of(element_type(dtype), lanes)


def vector_of(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


@cache
def intrinsic_suffix(dtype: DType, lanes: int) -> str:
    element = {"float": "f32", "double": "f64"}.get(element_type(dtype), element_type(dtype))
    return element if lanes == 1 else f"v{lanes}{element}"


@lru_cache(maxsize=1024)
def literal(bits: int, dtype: DType, lanes: int = 1) -> Operand:
    if dtype is DType.F32:
        # LLVM spells a float as the double of equal value. Widening by hand keeps a NaN's payload.
        if bits >> 23 & 0xFF == 0xFF:
            wide = bits >> 31 << 63 | 0x7FF << 52 | (bits & 0x7FFFFF) << 29
        else:
            (wide,) = struct.unpack("<Q", struct.pack("<d", *struct.unpack("<f", struct.pack("<I", bits))))
        text = f"0x{wide:016X}"
    elif dtype is DType.F64:
        text = f"0x{bits:016X}"
    elif dtype is DType.BOOL:
        text = "true" if bits else "false"
    else:
        width = 8 * dtype.itemsize
        text = str(bits - (1 << width) if bits >> width - 1 else bits)
    return Operand(text if lanes == 1 else f"splat ({element_type(dtype)} {text})", dtype, lanes, bits)


class Module:
    def __init__(self) -> None:
        self.definitions: dict[str, str] = {}  # By global name.

    def text(self) -> str:
        return "\n".join(self.definitions.values()) + "\n"


class Function:
    """The body of one function, written from top to bottom."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.lines: list[str] = ["entry:"]
        self.block = "entry"
        self._count = 0

    def fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def do(self, text: str) -> None:
        self.lines.append(f"  {text}")

    def let(self, text: str) -> str:
        self._count += 1
        name = f"%v{self._count}"
        self.lines.append(f"  {name} = {text}")
        return name

    def value(self, text: str, dtype: DType, lanes: int = 1) -> Operand:
        return Operand(self.let(text), dtype, lanes)

    def begin(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.block = label

    def intrinsic(self, name: str, result: str, *arguments: object) -> str:
        """Call `llvm.<name>`, whose declaration the parser supplies."""
        text = f"call {result} @llvm.{name}({', '.join(map(str, arguments))})"
        if result == "void":
            self.do(text)
            return ""
        return self.let(text)

    def define(self, name: str, header: str) -> None:
        self.module.definitions[name] = "\n".join([f"define {header} {{", *self.lines, "}"])


class Prologue(Function):
    """Pure values that the rest of a function shares: each is written once, where this was made."""

    def __init__(self, owner: Function) -> None:
        super().__init__(owner.module)
        self._owner = owner
        self._end = f"  ; {owner.fresh('prologue')}"
        self._names: dict[str, str] = {}
        owner.lines.append(self._end)

    def let(self, text: str) -> str:
        if text not in self._names:
            self._names[text] = name = self._owner.fresh("%v")
            self._owner.lines.insert(self._owner.lines.index(self._end), f"  {name} = {text}")
        return self._names[text]
