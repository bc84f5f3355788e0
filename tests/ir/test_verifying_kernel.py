"""The Kernel's verifier takes each op and each kind of stage, and names what is wrong with broken ones."""

from dataclasses import replace

import pytest

from tensorkiln.base.dtypes import BY_MLIR_NAME, DType
from tensorkiln.ir import scalar
from tensorkiln.ir.index import Symbol, Var
from tensorkiln.ir.kernel import Kernel, Kind, Stage, Store, load
from tensorkiln.ir.plan import Launch, While
from tensorkiln.ir.resident import ResidentLoop, Span
from tensorkiln.ir.scalar import Access, Buffer, Expr, argument, constant
from tensorkiln.ir.verifying import kernel as verifier
from tensorkiln.ir.verifying import verify_kernel
from tensorkiln.ir.words import Words
from tests.ir.test_verifying import (
    CALLEE,
    INVOKE,
    VALID,
    assert_each_op_has_cases,
    assert_each_rule_is_broken,
    expecting,
    rows,
    signatures,
)

F32 = DType.F32
AT, OVER, SIZE = Var("at", 4), Var("over", 8), Symbol(0).value
IN, OUT, TEMPORARY = Buffer("in0", F32, 32), Buffer("out0", F32, 32), Buffer("tmp0", F32, 4)
X, ZERO, INTEGER = load(IN, 8 * AT.value + OVER.value), constant(0, F32), constant(0, DType.I32)
A, B = argument(0, F32), argument(1, F32)
STORE = Store(OUT, AT.value, A)

MAP = Stage(Kind.MAP, (AT,), (STORE._replace(value=ZERO),))
REDUCE = Stage(Kind.REDUCE, (AT,), (STORE,), (OVER,), (X,), (ZERO,), (A + B,))
CONTRACT = Stage(Kind.CONTRACT, (AT,), (STORE,), (OVER,), (X, X))
ATTEND = Stage(Kind.ATTEND, (AT,), (STORE,), (OVER, Var("depth", 2)), (X, X, X, X > 0), (), (A,))
SCAN = replace(REDUCE, kind=Kind.SCAN, stores=(Store(OUT, X.access.index, A),))
SORT = replace(SCAN, kind=Kind.SORT, initials=(), combiner=(A < B,), kept=2)
SCATTER = replace(REDUCE, kind=Kind.SCATTER, initials=(), stores=(Store(OUT, 0, A, X.to(DType.I64), X > 0),))
KERNEL = Kernel((IN,), (OUT,), (TEMPORARY,), 0, (), (MAP,))
INVOKING = Kernel((IN,), (Buffer("out0", DType.BOOL, 12),), (), 0, (), (), INVOKE)

# Each is stored by a reduction of one f32.
OPS = {
    "add": [
        ("f32 f32 -> f32", VALID),
        ("f32 i32 -> f32", "mixes types"),
        ("f16 f16 -> f16", "computes in a narrow type"),
    ],
    scalar.Constant(256): [
        ("-> i16", VALID),
        ("-> i8", "has bits that do not fit its type"),
        ("i16 -> i16", "takes no operands"),
    ],
    scalar.Argument(0): [("-> f32", VALID), ("-> i32", "is not of its argument's type")],
    scalar.Argument(1): [("-> f32", "is not an argument here")],
    scalar.Position(AT.value): [("-> i32", VALID), ("-> f32", "is not an integer")],
    scalar.Position(OVER.value): [("-> i32", "uses an unknown variable")],
    scalar.Holds(AT.value - 1): [("-> i1", VALID), ("-> i32", "is not a bool")],
    Access(IN, AT.value): [
        ("-> f32", VALID),
        ("i64 -> f32", VALID),
        ("i32 -> f32", "takes at most an i64 offset"),
        ("-> i32", "reads another type than its buffer's"),
    ],
    Access(IN, AT.value + 32): [("-> f32", "reads out of range"), ("i64 -> f32", VALID)],
    Access(IN, 0, (SIZE,)): [("-> f32", "uses an unknown variable")],
    Access(TEMPORARY, 0): [("-> f32", "reads a buffer before it is written")],
    CALLEE: [("f32 -> i32", VALID), ("-> i32", "passes elements that the function does not take")],
    "rarely": [("i1 f32 f32 -> f32", "is for math functions only")],
    scalar.Table((0,)): [("i32 -> f32", "is for math functions only")],
    scalar.Avx512("getexp"): [("f32 -> f32", "is for math functions only")],
}


def storing(**fields):
    return {"stores": (STORE._replace(**fields),)}


STAGES = {
    MAP: [
        ({}, VALID),
        ({"inner": (OVER,)}, "has inner axes or inputs"),
        (storing(), "is not an argument here"),
    ],
    REDUCE: [
        ({}, VALID),
        ({"inputs": ()}, "has no inputs"),
        ({"inputs": (A,)}, "is not an argument here"),
        ({"inner": (AT, OVER)}, "has an axis twice"),
        ({"inner": (Var("over", SIZE),)}, "uses a size that it is not given"),
        ({"initials": (INTEGER,)}, "has initials of the wrong types"),
        ({"initials": (X,)}, "uses an unknown variable"),
        ({"combiner": (A < B,)}, "has a combiner of the wrong types"),
        ({"kept": 2}, "keeps some elements, but is no sort"),
        (storing(index=OVER.value), "stores at an unknown variable"),
        (storing(index=AT.value + 32), "stores out of range"),
        (storing(buffer=IN), "writes what is neither an output nor a temporary"),
        (storing(value=INTEGER), "stores another type than its buffer's"),
        (storing(offset=INTEGER), "stores at an offset that is not an i64"),
        (storing(condition=INTEGER), "stores on a condition that is not a bool"),
    ],
    CONTRACT: [
        ({}, VALID),
        ({"inputs": (X, INTEGER)}, "needs two factors of one type"),
        (storing(value=B), "is not an argument here"),
        ({"words": Words.HALVES, "inputs": (X.to(DType.U32),) * 2}, VALID),
        ({"words": Words.HALVES}, "has factors of the wrong types"),
    ],
    ATTEND: [({}, VALID), ({"inputs": (X, X, X)}, "needs three factors and a mask")],
    SCAN: [({}, VALID), ({"inner": (OVER, Var("more", 2))}, "scans several axes")],
    SORT: [
        ({}, VALID),
        ({"inner": (), "inputs": (ZERO,), **storing()}, VALID),
        ({"inner": (OVER, Var("more", 2))}, "sorts several axes"),
        ({"combiner": (A + B,)}, "has a combiner of the wrong types"),
    ],
    SCATTER: [({}, VALID), ({"stores": SCATTER.stores * 2}, "needs a store for each input")],
}


def resident(read, written):
    launch = Launch(KERNEL, (read,) * len(KERNEL.inputs), (written,), (), False)
    inputs, outputs = ((Buffer(name, DType.U8, 4096),) for name in ("in0", "out0"))
    return ResidentLoop(inputs, outputs, (), 0, (), (), loop=While((), None, (launch,), trips=9))


KERNELS = [
    (resident(Span(0, 0), Span(1, 64)), VALID),
    (resident(Span(1, 0), Span(0, 0)), "has a part that writes an input"),
    (resident(Span(0, 4095), Span(1, 0)), "has a part that reaches past its buffer"),
    (INVOKING, VALID),
    (replace(INVOKING, stages=(MAP,)), "has both stages and an invocation"),
    (replace(INVOKING, inputs=()), "passes buffers that the function does not take"),
    (replace(INVOKING, invocation=replace(INVOKE, rows=SIZE)), "uses a size that it is not given"),
    (replace(KERNEL, stages=()), "never writes an output"),
    (replace(KERNEL, temporaries=(OUT,)), "gives two buffers one name"),
    (
        replace(
            KERNEL,
            stages=(
                replace(REDUCE, **storing(buffer=TEMPORARY)),
                replace(MAP, **storing(value=load(TEMPORARY, 0))),
            ),
        ),
        VALID,
    ),
]


@pytest.mark.parametrize(("op", "text", "problem"), rows(OPS))
def test_ops(op, text, problem):
    ((operands, (result,)),) = signatures(text, BY_MLIR_NAME.get)
    node = Expr(op, result, tuple(constant(0, dtype) for dtype in operands))
    with expecting(problem):
        verify_kernel(replace(KERNEL, stages=(replace(REDUCE, **storing(value=node.to(F32))),)))


@pytest.mark.parametrize(("stage", "changes", "problem"), rows(STAGES))
def test_stages(stage, changes, problem):
    with expecting(problem):
        verify_kernel(replace(KERNEL, stages=(replace(stage, **changes),)))


@pytest.mark.parametrize(("kernel", "problem"), KERNELS)
def test_buffers_and_invocations(kernel, problem):
    with expecting(problem):
        verify_kernel(kernel)


def test_each_op_and_rule_has_a_case():
    assert_each_op_has_cases(scalar.ScalarOp, rows(OPS), never_valid=scalar.MathOp)
    assert {stage.kind for stage, _, problem in rows(STAGES) if problem} == set(Kind)
    assert_each_rule_is_broken(verifier, [row[-1] for row in (*rows(OPS), *rows(STAGES), *KERNELS)])
