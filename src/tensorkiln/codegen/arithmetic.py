"""The opcodes that are a few LLVM instructions. No fast-math flag is ever set."""

from collections.abc import Sequence

from tensorkiln.base.dtypes import DType, unsigned
from tensorkiln.base.targets import CpuTarget, GpuTarget, Target
from tensorkiln.codegen.writer import Function, Operand, intrinsic_suffix, literal, type_of, vector_of
from tensorkiln.ir.opcodes import Opcode

_FLOAT_INSTRUCTIONS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_FLOAT_INTRINSICS = {
    "abs": "fabs",
    "max": "maximum",
    "min": "minimum",
    "round_even": "roundeven",
    **{name: name for name in ("sqrt", "floor", "ceil", "copysign", "fma")},
}
_FLOAT_PREDICATES = {"eq": "oeq", "ne": "une", "lt": "olt", "le": "ole", "gt": "ogt", "ge": "oge"}
_BOOL_INSTRUCTIONS = {"add": "or", "max": "or", "mul": "and", "min": "and", "sub": "xor"}
_SHIFTS = {"shift_left": "shl", "shift_right_logical": "lshr", "shift_right_arithmetic": "ashr"}


def emit_arithmetic(
    f: Function, op: Opcode, dtype: DType, operands: Sequence[Operand], target: Target
) -> Operand:
    first = operands[0]
    if op == "select":
        name = f.let(f"select {operands[0]}, {operands[1]}, {operands[2]}")
    elif op == "bitcast":
        name = f.let(f"bitcast {first} to {type_of(dtype, first.lanes)}")
    elif op == "convert":
        if dtype is DType.F16 and _is_amd(target):
            # Or LLVM would round a product as `a * b + 0` in one instruction, which turns -0 into +0.
            first = _hidden(f, first)
        name = _convert(f, first, dtype)
    elif first.dtype.is_float:
        name = _float(f, op, operands, target)
    else:
        name = _integer(f, op, operands, target)
    return Operand(name, dtype, operands[-1].lanes)


def _intrinsic(f: Function, name: str, first: Operand, *others: object) -> str:
    return f.intrinsic(f"{name}.{intrinsic_suffix(first.dtype, first.lanes)}", first.type, first, *others)


def _is_amd(target: Target) -> bool:
    return isinstance(target, GpuTarget) and target.platform == "hip"


def _hidden(f: Function, x: Operand) -> Operand:
    """The same 32 or 64 bits, at no cost, but LLVM no longer knows where they came from."""
    # Not `llvm.arithmetic.fence`, on which LLVM aborts if every thread has the same value.
    return f.value(f'call {x.type} asm "", "=v,0"({x}) memory(none) nounwind', x.dtype, x.lanes)


def _float(f: Function, op: str, operands: Sequence[Operand], target: Target) -> str:
    x, y = operands[0], operands[-1]
    if op == "neg":
        return f.let(f"fneg {x}")
    if op == "fma" and not target.has_fma:
        return f.let(f"fadd {x.type} {f.let(f'fmul {x}, {operands[1].name}')}, {y.name}")
    if op in _FLOAT_PREDICATES:
        return f.let(f"fcmp {_FLOAT_PREDICATES[op]} {x}, {y.name}")
    if op in _FLOAT_INSTRUCTIONS:
        return f.let(f"{_FLOAT_INSTRUCTIONS[op]} {x}, {y.name}")
    is_x86 = isinstance(target, CpuTarget) and target.architecture == "x86_64"
    if op in ("max", "min") and is_x86 and x.bits is None and y.bits is None:
        return _extremum(f, op, x, y)
    return _intrinsic(f, _FLOAT_INTRINSICS[op], *operands)


def _extremum(f: Function, op: str, x: Operand, y: Operand) -> str:
    """x86 gives the second operand for a NaN or a tie. The bits of both orders together are the right result.

    That is half as long as LLVM's own way. For `max`, it is a clear sign bit that wins.
    """
    bits, predicate, parts = unsigned(x.dtype.bits), "ogt" if op == "max" else "olt", []
    type, sign = type_of(bits, x.lanes), literal((op == "max") << bits.bits - 1, bits, x.lanes).name
    for first, second in ((x, y), (y, x)):
        wins = f.value(f"fcmp {predicate} {first}, {second.name}", DType.BOOL, x.lanes)
        chosen = f.let(f"bitcast {x.type} {f.let(f'select {wins}, {first}, {second}')} to {type}")
        parts.append(f.let(f"xor {type} {chosen}, {sign}"))
    joined = f.let(f"xor {type} {f.let(f'or {type} {parts[0]}, {parts[1]}')}, {sign}")
    return f.let(f"bitcast {type} {joined} to {x.type}")


def _integer(f: Function, op: str, operands: Sequence[Operand], target: Target) -> str:
    x, y = operands[0], operands[-1]
    sign = "s" if x.dtype.is_signed else "u"
    if x.dtype is DType.BOOL:
        op = _BOOL_INSTRUCTIONS.get(op, op)
    match op:
        case "add" | "sub" | "mul" | "and" | "or" | "xor":
            return f.let(f"{op} {x}, {y.name}")
        case "eq" | "ne":
            return f.let(f"icmp {op} {x}, {y.name}")
        case "lt" | "le" | "gt" | "ge":
            return f.let(f"icmp {sign}{op} {x}, {y.name}")
        case "max" | "min":
            return _intrinsic(f, sign + op, x, y)
        case "neg":
            return f.let(f"sub {_like(x, 0)}, {x.name}")
        case "not":
            return f.let(f"xor {x}, {_like(x, -1).name}")
        case "abs":
            return _intrinsic(f, "abs", x, "i1 false") if x.dtype.is_signed else x.name
        case "popcount":
            return _intrinsic(f, "ctpop", x)
        case "leading_zeros":
            return _intrinsic(f, "ctlz", x, "i1 false")
        case "div" | "rem":
            return _divide(f, op, x, y, target)
    return _shift(f, _SHIFTS[op], x, y, target)


def _like(x: Operand, number: int) -> Operand:
    return literal(number & (1 << x.dtype.bits) - 1, x.dtype, x.lanes)


def _compare(f: Function, predicate: str, x: Operand, number: int) -> Operand:
    return f.value(f"icmp {predicate} {x}, {_like(x, number).name}", DType.BOOL, x.lanes)


def _divide(f: Function, op: str, x: Operand, y: Operand, target: Target) -> str:
    """Never traps: x / 0 is -1, x % 0 is x, and the least integer over -1 is itself."""
    instruction = ("s" if x.dtype.is_signed else "u") + op
    if y.bits not in (None, 0, _like(y, -1).bits):
        return f.let(f"{instruction} {x}, {y.name}")
    if x.dtype.bits >= 32 and _is_amd(target):
        y = _hidden(f, y)  # Where LLVM sees that both fit 24 bits, it divides in f32 and can be off by one.
    is_zero = traps = _compare(f, "eq", y, 0)
    if x.dtype.is_signed:
        overflows = f.let(f"and {_compare(f, 'eq', x, x.dtype.limits[0])}, {_compare(f, 'eq', y, -1).name}")
        traps = f.value(f"or {is_zero}, {overflows}", DType.BOOL, x.lanes)
    divisor = f.let(f"select {traps}, {_like(y, 1)}, {y}")
    if x.lanes > 1 and x.dtype.bits <= 32 and isinstance(target, CpuTarget):
        result = _divide_as_floats(f, op, x, Operand(divisor, y.dtype, y.lanes))
    else:
        result = f.let(f"{instruction} {x}, {divisor}")
    return f.let(f"select {is_zero}, {_like(x, -1) if op == 'div' else x}, {x.type} {result}")


def _divide_as_floats(f: Function, op: str, x: Operand, y: Operand) -> str:
    """Vectors have no integer division. In so wide a float, no quotient rounds up to the next integer."""
    wide = DType.F64 if x.dtype.bits > 16 else DType.F32
    above, below = (Operand(_convert(f, each, wide), wide, x.lanes) for each in (x, y))
    quotient = _convert(f, f.value(f"fdiv {above}, {below.name}", wide, x.lanes), x.dtype)
    return quotient if op == "div" else f.let(f"sub {x}, {f.let(f'mul {y}, {quotient}')}")


def _shift(f: Function, instruction: str, x: Operand, amount: Operand, target: Target) -> str:
    width = x.dtype.bits
    if amount.bits is not None and amount.bits < width:
        return f.let(f"{instruction} {x}, {amount.name}")
    if instruction == "ashr":
        return f.let(f"ashr {x}, {_intrinsic(f, 'umin', amount, _like(x, width - 1))}")
    # For PTX, whose shifts clamp, LLVM would drop the select, and then cut the amount to 32 bits.
    is_cut = width == 64 and isinstance(target, GpuTarget) and target.platform == "cuda"
    bounded = f.let(f"and {amount}, {_like(x, width - 1).name}") if is_cut else amount.name
    shifted = f.let(f"{instruction} {x}, {bounded}")
    return f.let(f"select {_compare(f, 'ult', amount, width)}, {x.type} {shifted}, {_like(x, 0)}")


def _convert(f: Function, x: Operand, dtype: DType) -> str:
    source, result = x.dtype, type_of(dtype, x.lanes)
    # The math library leaves f16 to and from f32, and bf16 from it, only to targets with instructions.
    half = vector_of("bfloat" if dtype is DType.BF16 else "half", x.lanes)
    if source is DType.F16:
        return f.let(f"fpext {half} {f.let(f'bitcast {x} to {half}')} to {result}")
    if dtype is DType.F16 or dtype is DType.BF16:
        return f.let(f"bitcast {half} {f.let(f'fptrunc {x} to {half}')} to {result}")
    if dtype is DType.BOOL:
        return f.let(f"{'fcmp une' if source.is_float else 'icmp ne'} {x}, {_like(x, 0).name}")
    if source.is_float and dtype.is_float:
        return f.let(f"{'fpext' if dtype.bits > source.bits else 'fptrunc'} {x} to {result}")
    if dtype.is_float:
        return f.let(f"{'sitofp' if source.is_signed else 'uitofp'} {x} to {result}")
    if source.is_float:
        # Poison outside the type's range: `math` wraps this in the selects that saturate.
        return f.let(f"{'fptosi' if dtype.is_signed else 'fptoui'} {x} to {result}")
    if dtype.bits == source.bits:
        return x.name
    widen = "sext" if source.is_signed else "zext"
    return f.let(f"{widen if dtype.bits > source.bits else 'trunc'} {x} to {result}")
