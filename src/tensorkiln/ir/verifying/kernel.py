"""Checks a Kernel: its buffers, the parts of each kind of stage, and each expression's types."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, assert_never

from tensorkiln.base.dtypes import DType
from tensorkiln.ir.externs import Callee
from tensorkiln.ir.index import Atom, Symbol, is_at_most, leaves
from tensorkiln.ir.kernel import Kernel, Kind, Stage, Store
from tensorkiln.ir.opcodes import is_opcode
from tensorkiln.ir.plan import Launch, walk_steps
from tensorkiln.ir.resident import ResidentLoop
from tensorkiln.ir.scalar import (
    Access,
    Argument,
    Avx512,
    Buffer,
    Constant,
    Expr,
    Holds,
    Position,
    Table,
    walk,
)
from tensorkiln.ir.verifying.operations import (
    DTypes,
    dtypes_of,
    verify_bits,
    verify_callee,
    verify_invocation,
    verify_opcode,
)
from tensorkiln.ir.verifying.rules import Broken, may_be_empty, may_be_inside, require
from tensorkiln.ir.words import WordFactors


class _Scope(NamedTuple):
    """What one part of a stage may use."""

    readable: set[Buffer]
    variables: set[Atom]
    arguments: DTypes
    may_not_run: bool


def verify_kernel(kernel: Kernel) -> None:
    try:
        _verify_kernel(kernel)
    except Broken as broken:
        raise broken.by("a kernel") from None


def _verify_resident(kernel: ResidentLoop) -> None:
    buffers = (*kernel.inputs, *kernel.outputs)
    for step in walk_steps([kernel.loop]):
        if not isinstance(step, Launch):
            continue
        _verify_kernel(step.kernel)
        require(all(x.buffer >= len(kernel.inputs) for x in step.outputs), "has a part that writes an input")
        for span, x in zip(
            (*step.inputs, *step.outputs), (*step.kernel.inputs, *step.kernel.outputs), strict=True
        ):
            is_inside = is_at_most(span.start + x.size * x.dtype.itemsize, buffers[span.buffer].size)
            require(is_inside, "has a part that reaches past its buffer")


def _verify_kernel(kernel: Kernel) -> None:
    buffers = (*kernel.inputs, *kernel.outputs, *kernel.temporaries)
    require(len({x.name for x in buffers}) == len(buffers), "gives two buffers one name")
    if isinstance(kernel, ResidentLoop):
        _verify_resident(kernel)
        return
    sizes = [x.size for x in buffers]
    sizes += [axis.extent for stage in kernel.stages for axis in (*kernel.axes, *stage.axes, *stage.inner)]
    if call := kernel.invocation:
        require(not kernel.stages, "has both stages and an invocation")
        verify_invocation(call, dtypes_of(kernel.inputs), dtypes_of(kernel.outputs))
        sizes += call.rows, *call.steps, *call.sizes
    symbols: set[Atom] = set(map(Symbol, range(kernel.sizes)))
    require(all(leaves(size) <= symbols for size in sizes), "uses a size that it is not given")
    readable, writable = set(kernel.inputs), {*kernel.outputs, *kernel.temporaries}
    for stage in kernel.stages:
        try:
            _verify_stage(stage, kernel, symbols, readable)
            for store in stage.stores:
                require(store.buffer in writable, "writes what is neither an output nor a temporary")
                _verify_store(store)
        except Broken as broken:
            raise broken.by(f"a kernel's {stage.kind} stage") from None
        readable.update(store.buffer for store in stage.stores)
    require(call or readable.issuperset(kernel.outputs), "never writes an output")


def _verify_stage(stage: Stage, kernel: Kernel, symbols: set[Atom], readable: set[Buffer]) -> None:
    axes = (*kernel.axes, *stage.axes, *stage.inner)
    outside = symbols.union(kernel.axes, stage.axes)
    inside = outside.union(stage.inner)
    require(len(inside) == len(symbols) + len(axes), "has an axis twice")
    # What the stores and the combiner take as arguments, and what the combiner and the initials give.
    results = dtypes_of(stage.inputs)
    paired, combined, initials, stored_at = results * 2, results, results, inside
    match stage.kind:
        case Kind.MAP:
            require(not (stage.inner or results), "has inner axes or inputs")
        case Kind.REDUCE:
            stored_at = outside
        case Kind.CONTRACT if stage.words:
            types = DType.U32, DType.U32, DType.I32, DType.F32, DType.F32, DType.U32
            require(len(results) > 1 and results == types[: len(results)], "has factors of the wrong types")
            total = DType.I32 if WordFactors(*results).is_exact else DType.F32
            results, combined, initials, stored_at = (total,), (), (), outside
        case Kind.CONTRACT:
            require(len(results) == 2 and results[0] is results[1], "needs two factors of one type")
            results, combined, initials, stored_at = results[:1], (), (), outside
        case Kind.ATTEND:
            wanted = DType.F32, DType.F32, DType.F32, DType.BOOL
            require(len(stage.inner) == 2 and results == wanted, "needs three factors and a mask")
            results, combined, paired, initials = wanted[:3], wanted[:1], wanted[:1], ()
        case Kind.SCAN:
            require(len(stage.inner) <= 1, "scans several axes")  # An axis of size 1 is dropped.
        case Kind.SORT:
            require(len(stage.inner) <= 1, "sorts several axes")
            paired, combined, initials = tuple(x for x in results for _ in range(2)), (DType.BOOL,), ()
        case Kind.SCATTER:
            require(dtypes_of([x.buffer for x in stage.stores]) == results, "needs a store for each input")
            initials = ()
        case _:
            assert_never(stage.kind)
    require(results or stage.kind is Kind.MAP, "has no inputs")
    require(stage.kept is None or stage.kind is Kind.SORT, "keeps some elements, but is no sort")
    require(dtypes_of(stage.initials) == initials, "has initials of the wrong types")
    require(dtypes_of(stage.combiner) == combined, "has a combiner of the wrong types")
    require(all(leaves(x.index) <= stored_at for x in stage.stores), "stores at an unknown variable")
    may_not_run = may_be_empty([axis.extent for axis in axes])
    for roots, variables, arguments in (
        (stage.inputs, inside, ()),
        (stage.initials, outside, ()),
        (stage.combiner, inside if stage.kind is Kind.ATTEND else outside, paired),
        (stage.store_expressions(), stored_at, results),
    ):
        if roots:
            _verify_expressions(roots, _Scope(readable, variables, arguments, may_not_run))


def _verify_store(store: Store) -> None:
    buffer, index, value, offset, condition = store
    require(value.dtype is buffer.dtype, "stores another type than its buffer's")
    require(offset is None or offset.dtype is DType.I64, "stores at an offset that is not an i64")
    require(condition is None or condition.dtype is DType.BOOL, "stores on a condition that is not a bool")
    require(buffer.size == 0 or may_be_inside(index, buffer.size), "stores out of range")


def _verify_expressions(roots: Sequence[Expr], scope: _Scope) -> None:
    for node in walk(roots):
        try:
            _verify_expression(node, scope)
        except Broken as broken:
            operands = ", ".join(str(x.dtype) for x in node.operands)
            raise broken.by(f"a kernel's {node.op} of ({operands}) -> {node.dtype}") from None


def _verify_expression(node: Expr, scope: _Scope) -> None:
    op, dtype, operands = node.op, node.dtype, dtypes_of(node.operands) if node.operands else ()
    if is_opcode(op):
        verify_opcode(op, operands, dtype)
        return
    for index in node.indices:
        require(leaves(index) <= scope.variables, "uses an unknown variable")
    match op:
        case Access():
            _verify_access(op, dtype, operands, scope)
            return
        case Callee():
            verify_callee(op, operands, dtype)
            return
        case Constant():
            verify_bits(op.bits, dtype)
        case Argument(number):
            require(0 <= number < len(scope.arguments), "is not an argument here")
            require(dtype is scope.arguments[number], "is not of its argument's type")
        case Position():
            require(dtype.is_integer, "is not an integer")
        case Holds():
            require(dtype is DType.BOOL, "is not a bool")
        case "rarely" | Table() | Avx512():
            raise Broken("is for math functions only")
        case _:
            assert_never(op)
    require(not operands, "takes no operands")


def _verify_access(op: Access, dtype: DType, operands: DTypes, scope: _Scope) -> None:
    require(op.buffer in scope.readable, "reads a buffer before it is written")
    require(dtype is op.buffer.dtype, "reads another type than its buffer's")
    require(operands in ((), (DType.I64,)), "takes at most an i64 offset")
    if not (scope.may_not_run or operands or op.guards):
        require(may_be_inside(op.index, op.buffer.size), "reads out of range")
