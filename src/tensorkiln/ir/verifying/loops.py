"""Checks Loops: the scopes, where each op may run, and each instruction's types, lanes and pointers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Literal, NamedTuple, TypeAlias, assert_never

from tensorkiln.base.dtypes import DType
from tensorkiln.ir.externs import Callee, Extern, ExternKind
from tensorkiln.ir.index import Symbol, leaves
from tensorkiln.ir.loops import (
    FURTHER_THREADS,
    Atomic,
    AwaitCopies,
    AwaitProducts,
    Block,
    ControlOp,
    EffectOp,
    GroupProduct,
    Instruction,
    Lanes,
    LaunchShape,
    LoadFragments,
    Procedure,
    Register,
    Scratch,
    Shared,
    Shuffle,
    Stack,
    ValueOp,
    WarpOp,
    WarpProduct,
    WaveProduct,
    WordProduct,
)
from tensorkiln.ir.opcodes import Opcode, is_opcode
from tensorkiln.ir.scalar import from_bits
from tensorkiln.ir.verifying.operations import real_type, verify_bits, verify_callee, verify_opcode
from tensorkiln.ir.verifying.rules import Broken, require

# What runs a block: the thread that called the kernel, one of the pool, or a GPU's.
_Runner: TypeAlias = Literal["caller", "task", "gpu"]


class _Type(NamedTuple):
    dtype: DType
    lanes: int = 1
    is_pointer: bool = False


_Fields: TypeAlias = tuple[DType, int, bool]  # Equal to a `_Type`, and much quicker to make.
_type: Callable[[Register], _Fields] = attrgetter(*_Type._fields)

_I64, _BYTES = _Type(DType.I64), _Type(DType.U8, is_pointer=True)
_INDEX_TYPES = (_I64, _Type(DType.I32))


def verify_loops(procedure: Procedure) -> None:
    body = procedure.body
    try:
        sizes = [x for x in body.parameters if not x.is_pointer]
        last = body.parameters[len(body.parameters) - len(sizes) :]
        require(_types(last) == [_I64] * len(sizes), "takes other than pointers and then i64 sizes")
        used = leaves(procedure.shared_bytes) | leaves(procedure.private_bytes)
        require(used <= {FURTHER_THREADS, *map(Symbol, range(len(sizes)))}, "has a workspace of unknown size")
        require(not body.results, "returns a value")
        _verify_block(body, set(), "caller")
    except Broken as broken:
        raise broken.by("a procedure") from None


def _verify_block(block: Block, defined: set[Register], runner: _Runner) -> None:
    """Leaves `defined` as it was."""
    own = list(block.parameters)
    defined.update(own)
    for instruction in block.instructions:
        op, results, operands, blocks = instruction
        try:
            # This loop is most of the verifiers' time, so it spares itself the calls of `require`.
            for x in operands:
                if x not in defined and x.bits is None:
                    raise Broken("uses a register that is not in scope")
            if blocks:
                _verify_instruction(instruction, runner)
                _verify_inner_blocks(instruction, defined, runner)
            else:
                _verify_by_types(op, runner, len(results), *map(_type, results + operands))
            for x in results:
                if x in defined or x.bits is not None:
                    raise Broken("defines a register that has a value")
                defined.add(x)
            own += results
        except Broken as broken:
            raise broken.by(f"{instruction.name} of ({_listed(operands)}) -> ({_listed(results)})") from None
    require(all(x in defined or x.bits is not None for x in block.results), "yields an unknown register")
    defined.difference_update(own)


def _verify_inner_blocks(instruction: Instruction, defined: set[Register], runner: _Runner) -> None:
    if instruction.op == "tasks" or isinstance(instruction.op, LaunchShape):
        defined = {x for x in defined if x.lanes == 1}  # Other threads are passed 8 bytes of each.
        runner = "task" if instruction.op == "tasks" else "gpu"
    for block in instruction.blocks:
        _verify_block(block, defined, runner)


def _listed(registers: Sequence[Register]) -> str:
    return ", ".join(f"{x.dtype}{f'x{x.lanes}' * (x.lanes != 1)}{'*' * x.is_pointer}" for x in registers)


@lru_cache(maxsize=4096)
def _verify_by_types(
    op: ValueOp | EffectOp | WarpOp | ControlOp, runner: _Runner, results: int, *types: _Fields
) -> None:
    """Most instructions are like an earlier one. So an op without blocks is not shown its constants' bits."""
    registers = tuple(Register(dtype, lanes, 0, None, is_pointer) for dtype, lanes, is_pointer in types)
    _verify_instruction(Instruction(op, registers[:results], registers[results:]), runner)


def _verify_instruction(instruction: Instruction, runner: _Runner) -> None:
    op, results, operands, blocks = instruction
    if is_opcode(op):
        _verify_arithmetic(op, operands, _result(instruction, len(operands)))
        return
    match op:
        case "offset":
            result = _result(instruction, 2)
            require(_pointee(result) is _pointee(operands[0]), "changes the type that is pointed to")
            _verify_index(operands[1])
        case "load":
            result = _result(instruction, 2 if operands[1:] else 1)
            _verify_access(operands[0], result, operands[1:], runner)
        case "store":
            _count(instruction, 3 if operands[2:] else 2)
            _verify_access(operands[0], operands[1], operands[2:], runner)
        case "splat":
            result = _result(instruction, 1)
            require(_type(operands[0]) == (_element(result), 1, False), "needs a scalar of its type")
        case "gather":
            _verify_scattered(_result(instruction, 3), operands, runner)
        case "scatter":
            _count(instruction, 4)
            _verify_scattered(operands[2], operands, runner)
        case "prefetch":
            _count(instruction, 1)
            _pointee(operands[0])
        case "apart":
            _count(instruction, 0, 0, 1)
            _verify_signature(blocks[0], [], [])
            require(runner != "gpu", "is for a CPU only")
        case "address":
            require(_type(_result(instruction, 1)) == _Type(DType.U64), "does not give a u64")
            _pointee(operands[0])
        case "zeros":
            _pointee(_result(instruction, 0))
        case "settled":
            require(_type(_result(instruction, 1)) == _type(operands[0]), "changes the type")
        case "threads":
            require(_type(_result(instruction, 0)) == _Type(DType.I64), "does not give an i64")
            require(runner == "caller", "is for the caller only")
        case "for":
            _count(instruction, 1 + len(results), len(results), 1)
            count, state = operands[0], _types(results)
            _verify_index(count)
            # Nothing tests a constant count before the first trip.
            require(count.bits is None or from_bits(count.bits, count.dtype) > 0, "has no trips")
            require(_types(operands[1:]) == state, "starts from a state of other types")
            _verify_signature(blocks[0], [_type(count), *state], state)
        case "if":
            _count(instruction, 1, len(results), 2)
            require(_type(operands[0]) == _Type(DType.BOOL), "needs one bool to choose by")
            for block in blocks:
                _verify_signature(block, [], _types(results))
        case "tasks":
            _verify_parallel(instruction, runner)
            _verify_signature(blocks[0], [_I64], [])
        case "barrier" | "commit_copies" | "keep_order" | AwaitCopies():
            _count(instruction, 0)
            _verify_on_gpu(runner)
        case "exchange":
            word = _Type(DType.U32)
            types = _types([_result(instruction, 2), *operands])
            require(types == [word, word, _Type(DType.I32)], "moves other than a u32 from an i32 lane")
            _verify_on_gpu(runner)
        case "vector":
            result = _result(instruction, len(operands))
            scalars = [_Type(_element(result))] * result.lanes
            require(_types(operands) == scalars, "needs a scalar for each lane")
            _verify_on_gpu(runner)
        case "pointer":
            _pointee(_result(instruction, 1))
            require(_type(operands[0]) == _Type(DType.U64), "does not take a u64")
            _verify_on_gpu(runner)
        case "retype":
            _pointee(_result(instruction, 1))
            _pointee(operands[0])
        case "copy_async":
            _count(instruction, 3)
            is_alike = _pointee(operands[0]) is _pointee(operands[1])
            require(
                is_alike and _type(operands[2]) == _Type(DType.BOOL), "needs two like pointers and a bool"
            )
            _verify_on_gpu(runner)
        case LoadFragments() | WarpProduct() | WaveProduct() | GroupProduct() | AwaitProducts():
            _verify_tensor_op(op, instruction)
            _verify_on_gpu(runner)
        case Shuffle(picks):
            result = _result(instruction, 2)
            source = _element(result), operands[0].lanes, False
            require(_type(operands[0]) == _type(operands[1]) == source, "needs two like vectors of its type")
            require(len(picks) == result.lanes, "needs a pick for each lane")
            require(min(picks) >= 0 and max(picks) < 2 * operands[0].lanes, "picks a lane that is not there")
        case WordProduct(factors):
            result = _result(instruction, 3)
            total = DType.F32 if factors == "halves" else DType.I32
            wanted = [_Type(x, result.lanes) for x in (DType.U32, DType.U32, total, total)]
            require(_types([*operands, result]) == wanted, "needs two vectors of words, and their sums")
        case Lanes(items):
            result = _result(instruction, 0)
            require(len(items) == result.lanes, "needs an item for each lane")
            for bits in items:
                verify_bits(bits, _element(result))
        case Callee():
            result = _result(instruction, len(operands))
            _verify_lanewise(operands, result)
            verify_callee(op, tuple(map(_element, operands)), _element(result))
        case Stack(count):
            _pointee(_result(instruction, 0))
            require(count >= 0, "has a negative size")
        case Scratch():
            _pointee(_result(instruction, 1))
            _verify_index(operands[0])
        case Shared(start):
            itemsize = _pointee(_result(instruction, 0)).itemsize
            require(start >= 0 and start % itemsize == 0, "starts at no element's place")
            _verify_on_gpu(runner)
        case Atomic():
            _count(instruction, 2)
            _verify_access(operands[0], operands[1], (), runner)
            require(operands[1].lanes == 1, "combines a vector")
            _verify_on_gpu(runner)
        case Extern():
            _verify_extern(op, instruction)
        case LaunchShape(threads, shared_bytes, cluster):
            _verify_parallel(instruction, runner)
            require(threads > 0 and shared_bytes >= 0 and cluster > 0, "has an impossible shape")
            narrow = _types(blocks[0].parameters[:1]) != [_I64]
            _verify_signature(blocks[0], [_INDEX_TYPES[narrow]] * 2, [])
        case _:
            assert_never(op)


def _types(registers: Sequence[Register]) -> list[_Fields]:
    return list(map(_type, registers))


def _count(instruction: Instruction, operands: int, results: int = 0, blocks: int = 0) -> None:
    require(
        (len(instruction.operands), len(instruction.results), len(instruction.blocks))
        == (operands, results, blocks),
        "has the wrong number of operands, results or blocks",
    )


def _result(instruction: Instruction, operands: int) -> Register:
    _count(instruction, operands, 1)
    return instruction.results[0]


def _pointee(x: Register) -> DType:
    require(x.is_pointer and x.lanes == 1, "needs a pointer")
    return x.dtype


def _element(x: Register) -> DType:
    require(not x.is_pointer, "has a pointer for a number")
    return x.dtype


def _verify_index(x: Register) -> None:
    require(_type(x) in _INDEX_TYPES, "needs an i32 or i64 scalar")


def _verify_on_gpu(runner: _Runner) -> None:
    require(runner == "gpu", "is outside a launch")


def _verify_signature(block: Block, parameters: Sequence[_Fields], results: Sequence[_Fields]) -> None:
    require(_types(block.parameters) == parameters, "has a block that takes the wrong types")
    require(_types(block.results) == results, "has a block that gives the wrong types")


def _verify_lanewise(operands: Sequence[Register], result: Register) -> None:
    for x in operands:
        require(x.lanes == result.lanes, "mixes lanes")


def _verify_arithmetic(op: Opcode, operands: Sequence[Register], result: Register) -> None:
    _verify_lanewise(operands, result)
    if op == "select" and result.is_pointer:
        dtypes = (*map(_element, operands[:1]), *map(_pointee, operands[1:]))
        verify_opcode(op, dtypes, result.dtype)
    else:
        verify_opcode(op, tuple(map(_element, operands)), _element(result))


def _verify_access(pointer: Register, x: Register, masks: Sequence[Register], runner: _Runner) -> None:
    require(_pointee(pointer) is _element(x), "accesses another type than its pointer's")
    for mask in masks:
        require(_type(mask) == (DType.BOOL, x.lanes, False), "needs a mask with a bool for each lane")
        require(runner != "gpu", "has a mask, which a GPU would ignore")


def _verify_scattered(x: Register, operands: Sequence[Register], runner: _Runner) -> None:
    pointer, offsets, *_, mask = operands
    _verify_access(pointer, x, [mask], runner)
    is_index = _element(offsets) in (DType.I32, DType.I64)
    require(is_index and offsets.lanes == x.lanes, "needs an i32 or i64 offset for each lane")


def _verify_parallel(instruction: Instruction, runner: _Runner) -> None:
    _count(instruction, 1, 0, 1)
    _verify_index(instruction.operands[0])
    require(runner == "caller", "is inside another parallel loop")


def _verify_tensor_op(op: WarpOp, instruction: Instruction) -> None:
    operands, results, word = _types(instruction.operands), _types(instruction.results), _Type(DType.U32)
    _count(instruction, len(operands), len(results))
    if isinstance(op, LoadFragments):
        _count(instruction, 1, 4)
        _pointee(instruction.operands[0])
        require(results == [word] * 4, "does not give four u32")
        return
    if isinstance(op, AwaitProducts):
        require(operands == results, "changes the type of its sums")
        return
    total, dtypes = _Type(DType.F32 if op.dtype.is_float else DType.I32), [DType.F16, DType.BF16, DType.I8]
    if isinstance(op, GroupProduct):
        factors, most = [_Type(DType.U64)] * 2 * op.steps, 128
    elif isinstance(op, WaveProduct):
        factors, most = [word] * 2 * max((len(operands) - len(results)) // 2, 1), 8
    else:
        factors, most, dtypes = [word] * 6, 4, [*dtypes, DType.F32]
    require(op.dtype in dtypes, "multiplies a type that tensor cores lack")
    require(len(results) in range(4, most + 1, 4), "has an impossible number of sums")
    require(
        results == [total] * len(results) and operands == factors + results, "has operands of the wrong types"
    )


def _verify_extern(extern: Extern, instruction: Instruction) -> None:
    require(extern.kind is not ExternKind.ELEMENTWISE, "passes pointers to a function of elements")
    leading = [_I64, _I64, _BYTES] if extern.kind is ExternKind.KERNEL else []
    buffers = [_Type(real_type(x), is_pointer=True) for x in (*extern.operands, *extern.results)]
    wanted = [*leading, *buffers, *[_I64] * extern.sizes]
    _count(instruction, len(wanted))
    for x, type in zip(instruction.operands, wanted, strict=True):
        is_bytes = type.dtype is DType.BOOL and _type(x) == _BYTES  # As a GPU's schedules see bools.
        require(_type(x) == type or is_bytes, "passes what the function does not take")
