"""Five AVX-512 instructions that each save the math functions several others."""

from collections.abc import Iterable, Sequence

from tensorkiln.base.dtypes import DType
from tensorkiln.codegen.writer import Function, Operand, literal, type_of
from tensorkiln.ir.scalar import Avx512, Expr, call, to_bits

_SIGNIFICAND_MODE = "i32 11"  # The interval and the treatment of signs that `significand` describes.
_CURRENT_ROUNDING = "i32 4"


def scale(x: Expr, n: Expr) -> Expr:
    """x * 2^n for a whole float n, rounded once."""
    return call(Avx512("scalef"), x, n)


def exponent(x: Expr) -> Expr:
    """floor(log2 |x|), as a float."""
    return call(Avx512("getexp"), x)


def significand(x: Expr) -> Expr:
    """x times the power of two that puts it in [3/4, 3/2), or NaN if x is negative."""
    return call(Avx512("getmant"), x)


def rough_rsqrt(x: Expr) -> Expr:
    """To 14 bits, and right for zeros, infinities and subnormals."""
    return call(Avx512("rsqrt14"), x)


def pick(numbers: Sequence[float], position: Expr) -> Expr:
    """One of sixteen f32s, held in a register. Only the low four bits of the position count."""
    return Expr(Avx512("permvar", tuple(to_bits(x, DType.F32) for x in numbers)), DType.F32, (position,))


def emit(f: Function, op: Avx512, dtype: DType, operands: Sequence[Operand]) -> Operand:
    """The intrinsics take exactly one register, so other lane counts are split or padded."""
    lanes = operands[0].lanes
    widths = (512,) if op.name == "permvar" else (128, 256, 512)
    step = next((bits for bits in widths if lanes * dtype.bits <= bits), 512) // dtype.bits
    if lanes == step:
        return _on_registers(f, op, dtype, operands)
    if lanes == 1:
        padded = [
            f.value(f"insertelement {type_of(x.dtype, step)} zeroinitializer, {x}, i32 0", x.dtype, step)
            for x in operands
        ]
        return f.value(f"extractelement {_on_registers(f, op, dtype, padded)}, i32 0", dtype)
    whole = Operand("poison", dtype, lanes)
    for start in range(0, lanes, step):
        picks = [min(start + i, lanes - 1) for i in range(step)]
        part = _on_registers(f, op, dtype, [_shuffle(f, x, x, picks) for x in operands])
        spread = _shuffle(f, part, part, (i % step for i in range(lanes)))
        whole = _shuffle(f, whole, spread, (i if i < start else lanes + i for i in range(lanes)))
    return whole


def _on_registers(f: Function, op: Avx512, dtype: DType, operands: Sequence[Operand]) -> Operand:
    lanes = operands[0].lanes
    register, bits = type_of(dtype, lanes), lanes * dtype.bits
    if op.name == "permvar":
        items = ", ".join(str(literal(item, dtype)) for item in op.items)
        name = f.intrinsic("x86.avx512.permvar.sf.512", register, f"{register} <{items}>", *operands)
    else:
        options = [_SIGNIFICAND_MODE] if op.name == "getmant" else []
        options += [f"{register} zeroinitializer", f"i{max(lanes, 8)} -1"]  # No lane is masked.
        options += [_CURRENT_ROUNDING] if bits == 512 and op.name != "rsqrt14" else []
        suffix = "ps" if dtype is DType.F32 else "pd"
        family = op.name if op.name == "rsqrt14" else f"mask.{op.name}"
        name = f.intrinsic(f"x86.avx512.{family}.{suffix}.{bits}", register, *operands, *options)
    return Operand(name, dtype, lanes)


def _shuffle(f: Function, first: Operand, second: Operand, picks: Iterable[int]) -> Operand:
    mask = [f"i32 {index}" for index in picks]
    text = f"shufflevector {first}, {second}, <{len(mask)} x i32> <{', '.join(mask)}>"
    return f.value(text, first.dtype, len(mask))
