"""Emits any opcode: as instructions, or as a call to a function of the math library."""

import functools
import hashlib
from collections.abc import Sequence

from tensorkiln.base.dtypes import DType
from tensorkiln.base.targets import GpuTarget, Target
from tensorkiln.codegen import math
from tensorkiln.codegen.arithmetic import emit_arithmetic
from tensorkiln.codegen.math import avx512
from tensorkiln.codegen.writer import Function, Module, Operand, element_type, literal, type_of
from tensorkiln.ir.externs import Callee
from tensorkiln.ir.opcodes import Opcode
from tensorkiln.ir.scalar import Access, Argument, Avx512, Constant, Expr, Holds, Position, Table, argument

# Without this, LLVM splits 512-bit vectors in two.
FUNCTION_ATTRIBUTES = 'nounwind "min-legal-vector-width"="512"'

# Beside this many operations a call costs little, and the body is then compiled once for all uses.
# A slow path this long runs a lane at a time, since scalar code compiles several times faster.
_LONG_BODY = 56


def emit_operation(
    f: Function, op: Opcode, dtype: DType, operands: Sequence[Operand], target: Target
) -> Operand:
    lanes = operands[-1].lanes
    found = _library_function(op, tuple([operand.dtype for operand in operands]), dtype, lanes, target)
    if found is None:
        return emit_arithmetic(f, op, dtype, operands, target)
    name, definitions = found
    f.module.definitions.update(definitions)
    return _call(f, name, dtype, operands)


@functools.cache
def _library_function(
    op: Opcode, dtypes: tuple[DType, ...], result: DType, lanes: int, target: Target
) -> tuple[str, dict[str, str]] | None:
    """The name of the function for an opcode, and the definitions that it needs."""
    body = math.expand(op, [argument(n, dtype) for n, dtype in enumerate(dtypes)], result, target)
    if body is None:
        return None
    name = f"{op}.{dtypes[0]}.{result}.x{lanes}"
    module = Module()
    inlining = "noinline" if _is_long(body) else "alwaysinline"
    _define(module, name, body, _parameters(dtypes, lanes), target, inlining)
    return name, module.definitions


def _parameters(dtypes: Sequence[DType], lanes: int) -> list[Operand]:
    return [Operand(f"%x{n}", dtype, lanes) for n, dtype in enumerate(dtypes)]


def _usual_operands(node: Expr) -> tuple[Expr, ...]:
    return node.operands[::2] if node.op == "rarely" else node.operands


def _usual_path(body: Expr) -> list[Expr]:
    """The nodes that are always computed, operands first."""
    order: dict[Expr, None] = {}
    stack = [body]
    while stack:
        missing = [operand for operand in _usual_operands(stack[-1]) if operand not in order]
        if missing:
            stack.append(missing[0])
        else:
            order[stack.pop()] = None
    return list(order)


def _is_long(body: Expr) -> bool:
    return sum(bool(node.operands) and node.op != "bitcast" for node in _usual_path(body)) > _LONG_BODY


def _call(f: Function, name: str, dtype: DType, operands: Sequence[Operand]) -> Operand:
    lanes = operands[-1].lanes
    return f.value(f"call {type_of(dtype, lanes)} @{name}({', '.join(map(str, operands))})", dtype, lanes)


def _finish(f: Function, name: str, parameters: Sequence[Operand], result: Operand, inlining: str) -> None:
    f.do(f"ret {result}")
    listed = ", ".join(map(str, parameters))
    # Without `norecurse`, an AMD kernel that calls this has HIP set up a stack for every thread.
    f.define(name, f"internal {result.type} @{name}({listed}) {inlining} norecurse {FUNCTION_ATTRIBUTES}")


def _define(
    module: Module, name: str, body: Expr, parameters: Sequence[Operand], target: Target, inlining: str
) -> None:
    f = Function(module)
    values: dict[Expr, Operand] = {}
    for node in _usual_path(body):
        operands = [values[operand] for operand in _usual_operands(node)]
        match node.op:
            case Constant(bits):
                value = literal(bits, node.dtype, parameters[0].lanes)
            case Argument(number):
                value = parameters[number]
            case Table(items):
                value = _look_up(f, items, node.dtype, operands[0], target)
            case "rarely":
                slow = f.fresh(f"{name}.slow")
                _define_slow_path(module, slow, node.operands[1], parameters, target)
                value = _rarely(f, operands[0], slow, parameters, operands[1])
            case Avx512():
                value = avx512.emit(f, node.op, node.dtype, operands)
            case Position() | Holds() | Access() | Callee():
                raise AssertionError(f"{node.op} is in a math function")
            case op:
                value = emit_arithmetic(f, op, node.dtype, operands, target)
        values[node] = value
    _finish(f, name, parameters, values[body], inlining)


def _define_slow_path(
    module: Module, name: str, body: Expr, parameters: Sequence[Operand], target: Target
) -> None:
    """It is a function of its own, so that it is compiled once however many calls."""
    lanes = parameters[0].lanes
    if lanes == 1 or not _is_long(body):
        _define(module, name, body, parameters, target, "noinline cold")
        return
    scalar = f"{name}.lane"
    _define(module, scalar, body, _parameters([x.dtype for x in parameters], 1), target, "alwaysinline")
    f = Function(module)
    result = Operand("%filled", body.dtype, lanes)
    f.do("br label %each")
    f.begin("each")
    f.do("%lane = phi i32 [0, %entry], [%next, %each]")
    f.do(f"%partial = phi {result.type} [poison, %entry], [%filled, %each]")
    elements = [f.value(f"extractelement {x}, i32 %lane", x.dtype) for x in parameters]
    f.do(
        f"%filled = insertelement {result.type} %partial, {_call(f, scalar, body.dtype, elements)}, i32 %lane"
    )
    f.do("%next = add i32 %lane, 1")
    f.do(f"br i1 {f.let(f'icmp ult i32 %next, {lanes}')}, label %each, label %done")
    f.begin("done")
    _finish(f, name, parameters, result, "noinline cold")


def _rarely(
    f: Function, condition: Operand, slow_path: str, parameters: Sequence[Operand], usual: Operand
) -> Operand:
    # The unused lanes of a partial vector may be poison, and a branch on poison is undefined.
    condition = f.value(f"freeze {condition}", DType.BOOL, condition.lanes)
    anywhere = condition.name
    if condition.lanes > 1:
        anywhere = f.intrinsic(f"vector.reduce.or.v{condition.lanes}i1", "i1", condition)
    before, slow, after = f.block, f.fresh("slow"), f.fresh("after")
    f.do(f"br i1 {anywhere}, label %{slow}, label %{after}")
    f.begin(slow)
    mixed = f.let(f"select {condition}, {_call(f, slow_path, usual.dtype, parameters)}, {usual}")
    f.do(f"br label %{after}")
    f.begin(after)
    text = f"phi {usual.type} [{usual.name}, %{before}], [{mixed}, %{slow}]"
    return f.value(text, usual.dtype, usual.lanes)


def _look_up(f: Function, table: Sequence[int], dtype: DType, position: Operand, target: Target) -> Operand:
    assert position.lanes == 1, "tables belong in long slow paths, which run a lane at a time"
    element = element_type(dtype)
    items = ", ".join(str(literal(bits, dtype)) for bits in table)
    name = f"table.{hashlib.sha256(items.encode()).hexdigest()[:16]}"
    space = f"addrspace({int(isinstance(target, GpuTarget))})"  # A GPU's global memory is number 1.
    f.module.definitions[name] = f"@{name} = private {space} constant [{len(table)} x {element}] [{items}]"
    address = f.let(f"getelementptr {element}, ptr {space} @{name}, {position}")
    return f.value(f"load {element}, ptr {space} {address}", dtype)
