"""The CPUs' instructions that multiply the numbers in two words, and add the products to a sum."""

from __future__ import annotations

from tensorkiln.base.targets import CpuTarget
from tensorkiln.codegen.writer import Function, Operand
from tensorkiln.ir.loops import WordProduct

# By the bytes in a vector.
_PAIRS_OF_BYTES = {16: "ssse3.pmadd.ub.sw.128", 32: "avx2.pmadd.ub.sw", 64: "avx512.pmaddubs.w.512"}
_PAIRS_OF_SHORTS = {16: "sse2.pmadd.wd", 32: "avx2.pmadd.wd", 64: "avx512.pmaddw.d.512"}
_WITH_SIGN = {16: "ssse3.psign.b.128", 32: "avx2.psign.b"}


def emit_word_product(f: Function, op: WordProduct, *operands: Operand, target: CpuTarget) -> str:
    """LLVM shares what neighbouring products work out from one operand."""
    left, right, total = operands
    size = 4 * total.lanes
    bytes_, shorts = f"<{size} x i8>", f"<{size // 2} x i16>"

    def seen_as(type: str) -> list[str]:
        return [f"{type} {f.let(f'bitcast {x} to {type}')}" for x in (left, right)]

    def call(name: str, type: str, *operands: object) -> str:
        return f"{type} {f.intrinsic(name, type, *operands)}"

    def add(total: str, terms: str) -> str:
        return f.let(f"add {terms}, {total}")

    is_x86 = target.architecture == "x86_64"
    if op.factors == "halves":
        name = f"x86.avx512bf16.dpbf16ps.{8 * size}" if is_x86 else "aarch64.neon.bfdot.v4f32.v8bf16"
        return f.intrinsic(name, total.type, total, *seen_as(f"<{size // 2} x bfloat>"))
    if target.adds_bytes:
        assert op.factors != ("signed" if is_x86 else "unsigned")
        name = f"x86.avx512.vpdpbusd.{8 * size}" if is_x86 else "aarch64.neon.sdot.v4i32.v16i8"
        return f.intrinsic(name, total.type, total, *seen_as(bytes_)[::-1])
    if is_x86 and (op.factors == "small" or (op.factors == "bounded" and size in _WITH_SIGN)):
        # A pair of these products cannot saturate.
        signed, unsigned = seen_as(bytes_)
        if op.factors == "bounded":
            magnitudes = call(f"abs.v{size}i8", bytes_, signed, "i1 false")
            signed, unsigned = call(f"x86.{_WITH_SIGN[size]}", bytes_, unsigned, signed), magnitudes
        pairs = call(f"x86.{_PAIRS_OF_BYTES[size]}", shorts, unsigned, signed)
        ones = f"{shorts} splat (i16 1)"
        return add(total.name, call(f"x86.{_PAIRS_OF_SHORTS[size]}", total.type, pairs, ones))
    assert op.factors != "unsigned"
    result, odd = total.name, seen_as(shorts)
    for sides in (odd, [f"{shorts} {f.let(f'shl {x}, splat (i16 8)')}" for x in odd]):
        first, second = (f.let(f"ashr {x}, splat (i16 8)") for x in sides)
        if is_x86:
            terms = call(
                f"x86.{_PAIRS_OF_SHORTS[size]}", total.type, f"{shorts} {first}", f"{shorts} {second}"
            )
        else:
            products = f.let(f"mul {shorts} {first}, {second}")
            terms = call("aarch64.neon.saddlp.v4i32.v8i16", total.type, f"{shorts} {products}")
        result = add(result, terms)
    return result
