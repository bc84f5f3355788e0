"""The verifier of Loops takes each op's valid forms, and names what is wrong with the others."""

import re
from dataclasses import replace

import pytest

import tensorkiln as tk
from tensorkiln.base.dtypes import BY_MLIR_NAME, DType
from tensorkiln.ir import loops
from tensorkiln.ir.externs import ExternKind
from tensorkiln.ir.index import Symbol
from tensorkiln.ir.loops import Block, Instruction, LaunchShape, Procedure, Register
from tensorkiln.ir.verifying import loops as verifier
from tensorkiln.ir.verifying import verify_loops
from tests.ir.test_verifying import (
    CALLEE,
    ROW_FUNCTION,
    SCALAR_FUNCTION,
    VALID,
    assert_each_op_has_cases,
    assert_each_rule_is_broken,
    expecting,
    rows,
    signatures,
)

LAUNCH = LaunchShape(32, 0)
OUTSIDE = "is outside a launch"
NO_POINTER = "needs a pointer"
NO_INDEX = "needs an i32 or i64 scalar"
WRONG_BLOCK = "has a block that takes the wrong types"
WORDS, SUMS = "ui32 ui32 ui32 ui32", "f32 f32 f32 f32"

# `f32x4` is a vector, `f32*` a pointer, and `gpu:` puts the instruction inside a launch.
OPS = {
    "add": [
        ("f32x4 f32x4 -> f32x4", VALID),
        ("f32 f32x4 -> f32x4", "mixes lanes"),
        ("f32 i32 -> f32", "mixes types"),
        ("i64* i64 -> i64", "has a pointer for a number"),
        ("f32 f32 ->", "has the wrong number of operands, results or blocks"),
    ],
    "select": [("i1 f32* f32* -> f32*", VALID), ("i1 f32 f32* -> f32*", NO_POINTER)],
    "retype": [("gpu: i8* -> f32*", VALID), ("gpu: i64 -> f32*", NO_POINTER)],
    "copy_async": [
        ("gpu: f16* f16* i1 ->", VALID),
        ("gpu: f16* f16* i32 ->", "needs two like pointers and a bool"),
    ],
    "commit_copies": [("gpu: ->", VALID), ("->", OUTSIDE)],
    "keep_order": [("gpu: ->", VALID), ("->", OUTSIDE)],
    loops.AwaitCopies(1): [("gpu: ->", VALID), ("->", OUTSIDE)],
    loops.LoadFragments(False): [
        (f"gpu: f16* -> {WORDS}", VALID),
        (f"gpu: f16* -> {SUMS}", "does not give four u32"),
    ],
    loops.WarpProduct(DType.F16): [
        (f"gpu: {WORDS} ui32 ui32 {SUMS} -> {SUMS}", VALID),
        (f"gpu: {WORDS} {SUMS} -> {SUMS}", "has operands of the wrong types"),
        (f"gpu: {WORDS} ui32 ui32 f32 -> f32", "has an impossible number of sums"),
    ],
    loops.WaveProduct(DType.BF16): [
        (f"gpu: {WORDS} {SUMS} -> {SUMS}", VALID),
        (f"gpu: {WORDS} ui32 {SUMS} -> {SUMS}", "has operands of the wrong types"),
        (f"gpu: {WORDS} f32 -> f32", "has an impossible number of sums"),
    ],
    loops.WarpProduct(DType.F64): [(f"gpu: {SUMS} -> {SUMS}", "multiplies a type that tensor cores lack")],
    loops.GroupProduct(DType.BF16, (False, True), 1): [
        (f"gpu: ui64 ui64 {SUMS} -> {SUMS}", VALID),
        (f"gpu: ui64 {SUMS} -> {SUMS}", "has operands of the wrong types"),
    ],
    loops.AwaitProducts(0): [("gpu: f32 -> f32", VALID), ("gpu: f32 -> i32", "changes the type of its sums")],
    loops.WordProduct("signed"): [
        ("ui32x4 ui32x4 i32x4 -> i32x4", VALID),
        ("ui32x4 ui32x4 f32x4 -> f32x4", "needs two vectors of words, and their sums"),
    ],
    "splat": [("f32 -> f32x4", VALID), ("f32x2 -> f32x4", "needs a scalar of its type")],
    "offset": [
        ("f32* i64 -> f32*", VALID),
        ("f32* i64 -> i8*", "changes the type that is pointed to"),
        ("f32* i64x4 -> f32*", NO_INDEX),
        ("f32 i64 -> f32*", NO_POINTER),
    ],
    "load": [
        ("f32* -> f32x4", VALID),
        ("f32* i1x4 -> f32x4", VALID),
        ("f32* -> i32", "accesses another type than its pointer's"),
        ("f32* i1 -> f32x4", "needs a mask with a bool for each lane"),
        ("gpu: f32* i1x4 -> f32x4", "has a mask, which a GPU would ignore"),
    ],
    "store": [
        ("f32* f32x4 i1x4 ->", VALID),
        ("f32* f64 ->", "accesses another type than its pointer's"),
        ("f32 f32* ->", NO_POINTER),
    ],
    "gather": [
        ("f32* i32x4 i1x4 -> f32x4", VALID),
        ("f32* i32x8 i1x4 -> f32x4", "needs an i32 or i64 offset for each lane"),
    ],
    "scatter": [
        ("f32* i64x4 f32x4 i1x4 ->", VALID),
        ("f32* f32x4 f32x4 i1x4 ->", "needs an i32 or i64 offset for each lane"),
    ],
    "prefetch": [("f32* ->", VALID), ("ui64 ->", NO_POINTER)],
    "apart": [("-> | ->", VALID), ("gpu: -> | ->", "is for a CPU only"), ("-> | i64 ->", WRONG_BLOCK)],
    "settled": [("f32x4 -> f32x4", VALID), ("f32x4 -> i32x4", "changes the type")],
    "threads": [
        ("-> i64", VALID),
        ("-> i32", "does not give an i64"),
        ("gpu: -> i64", "is for the caller only"),
    ],
    "address": [
        ("f32* -> ui64", VALID),
        ("f32* -> i64", "does not give a u64"),
        ("ui64 -> ui64", NO_POINTER),
    ],
    "zeros": [("-> f32*", VALID), ("-> f32x4", NO_POINTER)],
    "for": [
        ("i64 f32* -> f32* | i64 f32* -> f32*", VALID),
        ("f32 -> | f32 ->", NO_INDEX),
        ("i64=0 -> | i64 ->", "has no trips"),
        ("i64 -> | i32 ->", WRONG_BLOCK),
        ("i64 f32 -> f32x4 | i64 f32x4 -> f32x4", "starts from a state of other types"),
        ("i64 f32 -> f32 | i64 f32 -> f32x4", "has a block that gives the wrong types"),
    ],
    "if": [
        ("i1 -> f32 | -> f32 | -> f32", VALID),
        ("i1x4 -> | -> | ->", "needs one bool to choose by"),
        ("i1 -> f32 | -> f32 | -> f32*", "has a block that gives the wrong types"),
    ],
    "tasks": [
        ("i64 -> | i64 ->", VALID),
        ("i64 -> | i32 ->", WRONG_BLOCK),
        ("gpu: i64 -> | i64 ->", "is inside another parallel loop"),
    ],
    "barrier": [("gpu: ->", VALID), ("->", OUTSIDE)],
    "exchange": [
        ("gpu: ui32 i32 -> ui32", VALID),
        ("gpu: f32 i32 -> f32", "moves other than a u32 from an i32 lane"),
        ("ui32 i32 -> ui32", OUTSIDE),
    ],
    "vector": [
        ("gpu: f32 f32 -> f32x2", VALID),
        ("gpu: f32 f32 -> f32x4", "needs a scalar for each lane"),
        ("f32 f32 -> f32x2", OUTSIDE),
    ],
    "pointer": [
        ("gpu: ui64 -> f32*", VALID),
        ("gpu: i32 -> f32*", "does not take a u64"),
        ("ui64 -> f32*", OUTSIDE),
    ],
    loops.Lanes((0, 256)): [
        ("-> i16x2", VALID),
        ("-> i16x4", "needs an item for each lane"),
        ("-> i8x2", "has bits that do not fit its type"),
    ],
    loops.Shuffle((0, 7)): [
        ("f32x4 f32x4 -> f32x2", VALID),
        ("f32x4 f32x8 -> f32x2", "needs two like vectors of its type"),
        ("f32x4 f32x4 -> f32x4", "needs a pick for each lane"),
        ("f32x2 f32x2 -> f32x2", "picks a lane that is not there"),
    ],
    CALLEE: [
        ("f32x4 -> i32x4", VALID),
        ("f32 -> i32x4", "mixes lanes"),
        ("f32 -> f32", "expects what the function does not give"),
    ],
    loops.Stack(4): [("-> f32*", VALID), ("-> f32", NO_POINTER)],
    loops.Stack(-1): [("-> f32*", "has a negative size")],
    loops.Scratch(True): [("i64 -> f32*", VALID), ("i64* -> f32*", NO_INDEX)],
    loops.Shared(4): [
        ("gpu: -> f32*", VALID),
        ("gpu: -> f64*", "starts at no element's place"),
        ("-> f32*", OUTSIDE),
    ],
    loops.Atomic("add"): [
        ("gpu: i32* i32 ->", VALID),
        ("gpu: i32* i64 ->", "accesses another type than its pointer's"),
        ("gpu: i32* i32x2 ->", "combines a vector"),
        ("i32* i32 ->", OUTSIDE),
    ],
    ROW_FUNCTION: [
        ("f32* i1* i64 ->", VALID),
        ("gpu: f32* ui8* i64 ->", VALID),
        ("f32* i1* i32 ->", "passes what the function does not take"),
    ],
    replace(ROW_FUNCTION, kind=ExternKind.KERNEL): [("i64 i64 ui8* f32* i1* i64 ->", VALID)],
    SCALAR_FUNCTION: [("f32* i32* ->", "passes pointers to a function of elements")],
    LAUNCH: [
        ("i64 -> | i32 i32 ->", VALID),
        ("i64 -> | i64 i64 ->", VALID),
        ("i64 -> | i64 i32 ->", WRONG_BLOCK),
    ],
    LaunchShape(0, 0): [("i64 -> | i32 i32 ->", "has an impossible shape")],
}


def register(text):
    """A constant, which is in scope anywhere."""
    name, lanes, star, bits = re.fullmatch(r"(\w+?)(?:x(\d+))?(\*?)(?:=(\d+))?", text).groups()
    return Register(BY_MLIR_NAME[name], int(lanes or 1), 0, int(bits or 1), bool(star))


def variables(*registers):
    return tuple(Register(x.dtype, x.lanes, 0, None, x.is_pointer) for x in registers)


def instruction_of(op, text):
    (operands, results), *inner = signatures(text.removeprefix("gpu:"), register)
    blocks = tuple(Block(variables(*takes), [], gives) for takes, gives in inner)
    instruction = Instruction(op, variables(*results), operands, blocks)
    return around(LAUNCH, "i64 -> | i32 i32 ->", instruction) if text.startswith("gpu:") else instruction


def around(op, text, *instructions):
    outer = instruction_of(op, text)
    outer.blocks[0].instructions += instructions
    return outer


def procedure_of(*instructions, parameters=(), results=(), workspace=0):
    return Procedure(Block(variables(*map(register, parameters)), list(instructions), results), 0, workspace)


@pytest.mark.parametrize(("op", "text", "problem"), rows(OPS))
def test_ops(op, text, problem):
    with expecting(problem):
        verify_loops(procedure_of(instruction_of(op, text)))
    if problem is VALID:
        for changed in (text.replace("->", "i8 ->", 1), text.replace("->", "-> i8", 1), f"{text} | ->"):
            with pytest.raises(tk.CompileError):  # An operand, a result or a block too many.
                verify_loops(procedure_of(instruction_of(op, changed)))


def whole_procedures():
    load = instruction_of("load", "f32* -> f32x4")
    use = Instruction("store", (), (register("f32*"), *load.results))
    loop, size = "i64 -> | i64 ->", Symbol(0).value
    yielding = instruction_of("if", "i1 -> f32x4 | -> f32x4 | -> f32x4")
    yielding.blocks[1].results = load.results
    return [
        (procedure_of(load, around("for", loop, use), yielding), VALID),
        (procedure_of(use, load), "uses a register that is not in scope"),
        (procedure_of(around("for", loop, load), use), "uses a register that is not in scope"),
        (procedure_of(load, around("tasks", loop, use)), "uses a register that is not in scope"),
        (procedure_of(yielding), "yields an unknown register"),
        (procedure_of(load, load), "defines a register that has a value"),
        (procedure_of(load, results=load.results), "returns a value"),
        (procedure_of(parameters=["f32*", "i64"], workspace=size), VALID),
        (procedure_of(parameters=["f32*"], workspace=size), "has a workspace of unknown size"),
        (procedure_of(parameters=["i64", "f32*"]), "takes other than pointers and then i64 sizes"),
    ]


@pytest.mark.parametrize(("procedure", "problem"), whole_procedures())
def test_scopes_and_parameters(procedure, problem):
    with expecting(problem):
        verify_loops(procedure)


def test_each_op_and_rule_has_a_case():
    assert_each_op_has_cases(loops.ValueOp | loops.EffectOp | loops.WarpOp | loops.ControlOp, rows(OPS))
    assert_each_rule_is_broken(verifier, [row[-1] for row in (*rows(OPS), *whole_procedures())])
