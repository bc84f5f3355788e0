"""Loads, stores and shuffles."""

from collections.abc import Sequence

from tensorkiln.base.dtypes import DType
from tensorkiln.codegen.writer import Function, Operand, element_type, intrinsic_suffix, literal, type_of


def in_memory(dtype: DType) -> DType:
    """A bool is a bit in a register and a byte in memory."""
    return DType.U8 if dtype is DType.BOOL else dtype


def _read_as(f: Function, name: str, dtype: DType, lanes: int) -> str:
    return (
        f.let(f"icmp ne {type_of(DType.U8, lanes)} {name}, zeroinitializer") if dtype is DType.BOOL else name
    )


def _written(f: Function, x: Operand) -> Operand:
    return (
        f.value(f"zext {x} to {type_of(DType.U8, x.lanes)}", DType.U8, x.lanes)
        if x.dtype is DType.BOOL
        else x
    )


def offset(f: Function, pointer: Operand, count: Operand) -> str:
    return f.let(f"getelementptr {element_type(in_memory(pointer.dtype))}, ptr {pointer.name}, {count}")


def load(f: Function, pointer: Operand, lanes: int, mask: Operand | None = None) -> str:
    dtype = in_memory(pointer.dtype)
    type = type_of(dtype, lanes)
    if mask is None:
        name = f.let(f"load {type}, ptr {pointer.name}, align {dtype.itemsize}")
    else:
        address = f"ptr align {dtype.itemsize} {pointer.name}"
        name = f.intrinsic(
            f"masked.load.{intrinsic_suffix(dtype, lanes)}.p0", type, address, mask, f"{type} zeroinitializer"
        )
    return _read_as(f, name, pointer.dtype, lanes)


def store(f: Function, pointer: Operand, x: Operand, mask: Operand | None = None) -> None:
    x = _written(f, x)
    if mask is None:
        f.do(f"store {x}, ptr {pointer.name}, align {x.dtype.itemsize}")
    else:
        address = f"ptr align {x.dtype.itemsize} {pointer.name}"
        f.intrinsic(f"masked.store.{intrinsic_suffix(x.dtype, x.lanes)}.p0", "void", x, address, mask)


def _addresses(f: Function, pointer: Operand, offsets: Operand) -> tuple[str, str]:
    """The vector of pointers, and the suffix of the intrinsics that take it."""
    dtype, lanes = in_memory(pointer.dtype), offsets.lanes
    return (
        f"<{lanes} x ptr> align {dtype.itemsize} {offset(f, pointer, offsets)}",
        f"{intrinsic_suffix(dtype, lanes)}.v{lanes}p0",
    )


def gather(f: Function, pointer: Operand, offsets: Operand, mask: Operand) -> str:
    addresses, suffix = _addresses(f, pointer, offsets)
    type = type_of(in_memory(pointer.dtype), offsets.lanes)
    name = f.intrinsic(f"masked.gather.{suffix}", type, addresses, mask, f"{type} zeroinitializer")
    return _read_as(f, name, pointer.dtype, offsets.lanes)


def scatter(f: Function, pointer: Operand, offsets: Operand, x: Operand, mask: Operand) -> None:
    addresses, suffix = _addresses(f, pointer, offsets)
    f.intrinsic(f"masked.scatter.{suffix}", "void", _written(f, x), addresses, mask)


def splat(f: Function, x: Operand, lanes: int) -> str:
    type = type_of(x.dtype, lanes)
    first = f.let(f"insertelement {type} poison, {x}, i32 0")
    return f.let(f"shufflevector {type} {first}, {type} poison, <{lanes} x i32> zeroinitializer")


def vector_literal(bits: Sequence[int], dtype: DType) -> str:
    return (
        f"<{', '.join(str(literal(x, dtype)) for x in bits)}>"
        if len(bits) > 1
        else literal(bits[0], dtype).name
    )


def shuffle(f: Function, x: Operand, y: Operand, picks: Sequence[int]) -> str:
    if len(picks) == 1:
        return f.let(f"extractelement {x if picks[0] < x.lanes else y}, i32 {picks[0] % x.lanes}")
    return f.let(
        f"shufflevector {x}, {y}, <{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
    )


def settled(f: Function, x: Operand) -> str:
    """LLVM would spend long on trying to merge the shuffles before this with those after."""
    if x.dtype.itemsize < 4:
        return x.name
    dtype = DType.F32 if x.dtype.itemsize == 4 else DType.F64
    type = type_of(dtype, x.lanes)
    floats = f.value(f"bitcast {x} to {type}", dtype, x.lanes)
    fenced = f.intrinsic(f"arithmetic.fence.{intrinsic_suffix(dtype, x.lanes)}", type, floats)
    return f.let(f"bitcast {type} {fenced} to {x.type}")
