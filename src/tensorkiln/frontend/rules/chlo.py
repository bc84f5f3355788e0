"""CHLO: our own opcodes where they exist, and otherwise upstream's decomposition of the scalar function."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from jaxlib.mlir import ir

from tensorkiln.base.dtypes import DType, signed, unsigned
from tensorkiln.frontend.ops import bits, complex_math, gamma
from tensorkiln.frontend.ops.arithmetic import compute
from tensorkiln.frontend.ops.loops import read_at, repeat, write_at
from tensorkiln.frontend.ops.tensor import Tensor, common_shape, complex_from, full, part_type, stack, where
from tensorkiln.frontend.reading.parser import run_passes
from tensorkiln.frontend.reading.program import Function, Instruction, Program
from tensorkiln.frontend.refusals import UnsupportedError
from tensorkiln.frontend.rules.elementwise import opcode_rule, vectorize
from tensorkiln.frontend.translator import Rule, Rules, Translator
from tensorkiln.ir.opcodes import OPCODES
from tensorkiln.ir.scalar import from_bits

RULES = Rules()

_CIRCULAR = ("acos", "acosh", "asin", "asinh", "atan", "atanh", "cosh", "sinh")
_DECOMPOSED = (
    *_CIRCULAR,
    *("_asin_acos_kernel", "bessel_i1e", "digamma", "erf_inv", "lgamma", "polygamma", "zeta"),
)
# Upstream's lose most digits near zeros, and those of the zeta function are wrong below zero.
_OWN_FORMULAS: dict[str, Callable[..., Tensor]] = {
    **{f.__name__: f for f in (gamma.lgamma, gamma.digamma, gamma.polygamma, gamma.zeta)},
    # Upstream's overflow or underflow too soon.
    **{name: getattr(complex_math, name) for name in _CIRCULAR},
}
_BROADCASTING = (
    *("add", "and", "atan2", "compare", "complex", "divide", "maximum", "minimum", "multiply", "next_after"),
    *("or", "polygamma", "power", "remainder", "select", "shift_left", "shift_right_arithmetic"),
    *("shift_right_logical", "subtract", "xor", "zeta"),
)


def _spellings(name: str) -> tuple[str, ...]:
    """As an op, as `jax.export` has wrapped it at one time or another, and as it comes from HLO text."""
    return f"chlo.{name}", f"composite.chlo.{name}", f"@mhlo.{name}", f"mhlo.{name}"


def _scalar_function(translator: Translator, name: str, dtype: DType, arity: int) -> Function:
    key = (name, dtype)
    if key not in translator.cache:
        scalar, names = f"tensor<{dtype}>", [f"%x{i}" for i in range(arity)]
        text = f"""func.func @main({", ".join(f"{x}: {scalar}" for x in names)}) -> {scalar} {{
            %y = "chlo.{name}"({", ".join(names)}) : ({", ".join([scalar] * arity)}) -> {scalar}
            return %y : {scalar}
        }}"""
        try:
            module = ir.Module.parse(text, translator.program.module.context)
            run_passes(module, "func.func(chlo-legalize-to-stablehlo)")
        except ir.MLIRError:
            raise UnsupportedError(f"it is not supported for {dtype}") from None
        translator.cache[key] = Program(module, f"chlo.{name}", {}).entry(None)
    function: Function = translator.cache[key]
    return function


def _decomposed(name: str) -> Rule:
    def rule(translator: Translator, op: Instruction, *operands: Tensor) -> Tensor:
        if name in OPCODES and not operands[0].is_complex:
            return compute(name, *operands)
        xs = [x.widened() for x in operands]
        if name in _OWN_FORMULAS:
            return _OWN_FORMULAS[name](*xs).to(op.dtype)
        function = _scalar_function(translator, name, xs[0].dtype, len(xs))
        return vectorize(lambda *scalars: translator.call(function, scalars)[0], xs).to(op.dtype)

    return rule


def _broadcasting(name: str) -> Rule:
    def rule(translator: Translator, op: Instruction, *xs: Tensor) -> Any:
        rank, axes = max(x.rank for x in xs), op.integers("broadcast_dimensions")
        operands = list(xs)
        for position, x in enumerate(xs):
            if len(axes) == x.rank < rank:
                operands[position] = x.broadcast(
                    [x.shape[axes.index(i)] if i in axes else 1 for i in range(rank)], axes
                )
        shape = common_shape([x.shape for x in operands])
        plain = translator.rules.get(f"stablehlo.{name}") or translator.rules[f"chlo.{name}"]
        return plain(translator, op, *(x.broadcast(shape) for x in operands))

    return rule


RULES.update(
    {spelling: opcode_rule(name) for name in ("erf", "erfc", "tan") for spelling in _spellings(name)}
)
RULES.update({spelling: _decomposed(name) for name in _DECOMPOSED for spelling in _spellings(name)})
RULES.update(
    {f"@{p}_{name}_ffi": _decomposed(name) for p in ("cpu", "cu", "hip") for name in ("lgamma", "digamma")}
)
RULES.update({f"chlo.broadcast_{name}": _broadcasting(name) for name in _BROADCASTING})


@RULES.add(*_spellings("square"))
def square(translator: Translator, op: Instruction, x: Tensor) -> Tensor:
    return complex_math.square(x) if x.is_complex else compute("mul", x, x)


@RULES.add("chlo.conj")
def conjugate(translator: Translator, op: Instruction, x: Tensor) -> Tensor:
    return x.conjugate()


@RULES.add("chlo.is_inf", "chlo.is_pos_inf", "chlo.is_neg_inf")
def is_infinite(translator: Translator, op: Instruction, x: Tensor) -> Tensor:
    x = x.widened()
    return (abs(x) if op.name == "chlo.is_inf" else -x if "neg" in op.name else x).equal(math.inf)


@RULES.add("chlo.constant_like")
def constant_like(translator: Translator, op: Instruction, x: Tensor) -> Tensor:
    if not op.dtype.is_complex:
        return full(translator.builder, x.shape, op.value("value"), op.dtype)
    numbers = str(op.attribute("value")).partition(" ")[2].partition(">")[0].split(",")  # <:type real, imag>
    part = part_type(op.dtype)
    values = [from_bits(int(n, 16), DType.F64) if "0x" in n else float(n) for n in numbers]
    return complex_from(*(full(translator.builder, x.shape, value, part) for value in values))


@RULES.add(*_spellings("next_after"))
def next_after(translator: Translator, op: Instruction, x: Tensor, toward: Tensor) -> Tensor:
    return bits.next_after(x, toward)


@RULES.add(*_spellings("mulhi"))
def high_product(translator: Translator, op: Instruction, a: Tensor, b: Tensor) -> Tensor:
    width = a.dtype.bits
    if width < 64:
        wide = (signed if a.dtype.is_signed else unsigned)(max(2 * width, 8))
        return (a.to(wide) * b.to(wide) >> width).to(a.dtype)
    x, y, low = a.bitcast(DType.U64), b.bitcast(DType.U64), 0xFFFFFFFF
    middle = (x >> 32) * (y & low) + ((x & low) * (y & low) >> 32)
    other = (x & low) * (y >> 32) + (middle & low)
    high = ((x >> 32) * (y >> 32) + (middle >> 32) + (other >> 32)).bitcast(a.dtype)
    return high - where(a < 0, b, 0) - where(b < 0, a, 0) if a.dtype.is_signed else high


@RULES.add("chlo.scan")
def scan(translator: Translator, op: Instruction, *operands: Tensor) -> list[Tensor]:
    """The body maps a slice of each input, then the carries, to a slice of each output, then the carries."""
    builder, axis = translator.builder, op.value("dimension")
    count = op.integers("operandSegmentSizes")[0]
    inputs, carries = operands[:count], operands[count:]
    length = inputs[0].shape[axis] if inputs else op.value("scan_dim_size", op.shape[axis])
    types = op.types[: len(op.types) - len(carries)]
    shapes = [(*type.shape[:axis], length, *type.shape[axis + 1 :]) for type in types]
    if any(None in shape for shape in shapes):
        raise UnsupportedError("only the scanned axis may have a symbolic size")
    outputs = [full(builder, shape, 0, type.dtype) for shape, type in zip(shapes, types, strict=True)]

    def step(number: Tensor, *state: Tensor) -> list[Tensor]:
        at = (
            translator.tensor(builder.size(length - 1, number.dtype)) - number
            if op.value("is_reverse")
            else number
        )
        slices = [read_at(x, axis, at).take(axis, 0) for x in inputs]
        results = translator.run(op.blocks[0], [*slices, *state[len(outputs) :]])
        pairs = zip(state[: len(outputs)], results, strict=False)
        return [
            *(write_at(old, stack([new], axis), axis, at) for old, new in pairs),
            *results[len(outputs) :],
        ]

    return repeat(length, [*outputs, *carries], step)
