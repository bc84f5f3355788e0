"""The Graph's verifier takes each op's valid forms, and names what is wrong with the others."""

from dataclasses import replace

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.base.dtypes import BY_MLIR_NAME, DType
from tensorkiln.base.hosting import Failure
from tensorkiln.base.signature import ArraySpec, Signature
from tensorkiln.ir import graph as g
from tensorkiln.ir.index import Symbol
from tensorkiln.ir.verifying import graph as verifier
from tensorkiln.ir.verifying import verify_graph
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

SIZES = {"n": Symbol(0).value, "m": Symbol(1).value}
ADD = "| f32[] f32[] -> f32[]"
LESS = "| f32[] f32[] i8[] i8[] -> i1[]"
MATMUL = g.Dot((0, 2), (2, 1))

OPS = {
    g.Scalar(256): [
        ("-> i16[]", VALID),
        ("-> i16[1]", "is not of rank 0"),
        ("-> i8[]", "has bits that do not fit its type"),
        ("-> complex<f32>[]", "gives complex elements"),
        ("->", "has no result"),
        ("i16[] -> i16[]", "has the wrong number of operands"),
        ("-> i16[] i16[]", "has the wrong number of results"),
        ("-> i16[] | ->", "has the wrong number of regions"),
    ],
    g.Constant(np.zeros(3, np.int8), 0): [
        ("-> i8[3]", VALID),
        ("-> i8[4]", "is unlike its array"),
        ("-> ui8[3]", "is unlike its array"),
    ],
    g.Prepared(g.Value(g.Type(DType.I8, (3,)), None, 0)): [
        ("-> i8[3]", VALID),
        ("-> i8[4]", "is unlike what the set-up gives"),
    ],
    g.Size(SIZES["n"]): [("-> i32[]", VALID), ("-> f32[]", "is not an integer of rank 0")],
    g.Iota(): [
        ("-> i32[n-1]", VALID),
        ("-> i32[2,2]", "is not a vector of integers"),
        ("-> i32[-1]", "gives a negative size"),
    ],
    g.Elementwise("add"): [
        ("bf16[n] bf16[m] -> bf16[4]", VALID),
        ("f32[3] f32[4] -> f32[4]", "mixes shapes"),
        ("f32[n] f32[n+1] -> f32[n]", "mixes shapes"),
        ("f32[] f32[4] -> f32[4]", "mixes shapes"),
        ("f32[4] i32[4] -> f32[4]", "mixes types"),
    ],
    g.Apply(CALLEE): [
        ("f32[4] -> i32[4]", VALID),
        ("f32[4] -> i32[5]", "mixes shapes"),
        ("i32[4] -> i32[4]", "passes elements that the function does not take"),
    ],
    INVOKE: [
        ("f32[3,4,2] -> i1[3,4]", VALID),
        ("f32[3,4,2] -> i8[3,4]", "passes buffers that the function does not take"),
    ],
    g.Broadcast((0, 2)): [
        ("f32[2,4] -> f32[2,3,4]", VALID),
        ("f32[2,4] -> f32[2,4]", "needs ascending axes"),
        ("f32[1,4] -> f32[2,3,4]", "resizes an axis"),
    ],
    g.Broadcast((1, 0)): [("f32[2,2] -> f32[2,2]", "needs ascending axes")],
    g.Reshape(): [
        ("f32[n,6] -> f32[m,4]", VALID),
        ("f32[2,3] -> f32[7]", "changes the number of elements"),
        ("f32[2,3] -> i32[6]", "changes the type of what it moves"),
    ],
    g.Transpose((1, 2, 0)): [
        ("f32[2,3,4] -> f32[3,4,2]", VALID),
        ("f32[2,3,4] -> f32[4,2,3]", "gives the wrong shape"),
        ("f32[2,3] -> f32[3,2]", "needs a permutation of the axes"),
    ],
    g.Slice((1, 4), (2, -1)): [
        ("f32[6,5] -> f32[3,5]", VALID),
        ("f32[1,1] -> f32[n,5]", VALID),
        ("f32[5,5] -> f32[3,5]", "reads outside"),
        ("f32[6,4] -> f32[3,2]", "reads outside"),
        ("f32[6,5] -> f32[3,6]", "reads outside"),
        ("f32[n,5] -> f32[n+1,5]", "reads outside"),
        ("f32[6] -> f32[3]", "needs a start and a step per axis"),
    ],
    g.Windows((2,), (3,)): [
        ("f32[10] -> f32[4,2]", VALID),
        ("f32[1] -> f32[0,2]", VALID),
        ("f32[9] -> f32[4,2]", "has a window that lies outside"),
        ("f32[10] -> f32[4]", "does not double the rank"),
        ("f32[9,9] -> f32[1,1,1,1]", "needs a step and a dilation per axis"),
    ],
    g.HostCall(Failure("no"), ((0, 0),)): [
        ("f32[4] i64[] -> i32[2,2]", VALID),
        ("f32[4] -> f32[5]", "aliases arrays of different sizes"),
    ],
    g.Strided((0, 1)): [
        ("f32[n] -> f32[3,m]", VALID),
        ("f32[2,2] -> f32[3,4]", "needs a flat operand"),
        ("f32[4] -> f32[4]", "needs a stride per axis"),
    ],
    g.Pad((-1,), (2,)): [
        ("f32[4] f32[] -> f32[9]", VALID),
        ("f32[4] i32[] -> f32[9]", "needs a scalar of its type to fill with"),
        ("f32[4] f32[] -> f32[9,1]", "needs a low edge and a step per axis"),
    ],
    g.Pad((0,), (0,)): [("f32[4] f32[] -> f32[4]", "needs positive steps")],
    g.Concatenate(1): [
        ("f32[2,n] f32[2,3] -> f32[2,n+3]", VALID),
        ("f32[2,n] f32[2,3] -> f32[2,n+4]", "is not as long as its parts"),
        ("f32[2,1] f32[3,3] -> f32[2,4]", "joins a part of another shape"),
        ("f32[2,1] f32[2] -> f32[2,4]", "joins a part of another shape"),
        ("f32[2,1] i32[2,3] -> f32[2,4]", "joins a part of another type"),
        ("f32[2] f32[2] -> f32[4]", "joins along an axis that it lacks"),
    ],
    g.Stored(): [("f32[2,3] -> f32[2,3]", VALID), ("f32[2,3] -> f32[3,2]", "gives the wrong shape")],
    g.Gather((1,)): [
        ("f32[5,6] ui8[7] -> f32[7,5,1]", VALID),
        ("f32[5,6] i32[7] -> f32[7,5,7]", "reads too large a window"),
        ("f32[5,6] f32[7] -> f32[7,5,1]", "needs integer starts"),
        ("f32[5,6] i32[8] -> f32[7,5,1]", "has starts that are not of its batch's shape"),
        ("f32[5,6] i32[] -> f32[5]", "has a window of too few axes"),
        ("f32[5] i32[] -> f32[5]", "indexes an axis twice, or one that is not there"),
    ],
    g.Update(): [
        ("f32[5] f32[2] i32[] -> f32[5]", VALID),
        ("f32[5] f32[6] i32[] -> f32[5]", "writes too large a window"),
        ("f32[5] i32[2] i32[] -> f32[5]", "writes a window of another type"),
        ("f32[5] f32[1,2] i32[1] -> f32[5]", "writes a window of another rank"),
        ("f32[5] f32[2] i32[1] -> f32[5]", "has starts that are not of its batch's shape"),
        ("f32[5] f32[2] i32[] -> f32[2]", "gives the wrong shape"),
    ],
    g.Scatter((0,)): [
        (f"f32[5,6] f32[7,1,6] i32[7] -> f32[5,6] {ADD}", VALID),
        (f"f32[5,6] f32[7,1,7] i32[7] -> f32[5,6] {ADD}", "has updates larger than their target"),
        (f"f32[5,6] i32[7,1,6] i32[7] -> f32[5,6] {ADD}", "takes tensors of other types than it gives"),
        (f"f32[5,6] f32[7,1,6] i32[8] -> f32[5,6] {ADD}", "has starts that are not of its batch's shape"),
        (f"f32[5,6] f32[7,1,6] i32[7] -> f32[6,5] {ADD}", "gives the wrong shape"),
        ("f32[5] f32[1] i32[] -> f32[5] | f32[] -> f32[]", "has a region that takes the wrong types"),
    ],
    g.Reduce((1,)): [
        (f"f32[4,5] f32[] -> f32[4] {ADD}", VALID),
        (f"f32[4,5] f32[] -> f32[5] {ADD}", "gives the wrong shape"),
        (f"f32[4] f32[] -> f32[4] {ADD}", "combines an axis twice, or one that is not there"),
        (f"f32[4,5] f32[4] -> f32[4] {ADD}", "needs an initial scalar of each type"),
        ("f32[4,5] f32[] -> f32[4] | f32[] f32[] -> i1[]", "has a region that gives the wrong types"),
    ],
    g.Scan(0, False): [
        (f"f32[4,5] f32[] -> f32[4,5] {ADD}", VALID),
        (f"f32[4,5] f32[] -> f32[5] {ADD}", "gives the wrong shape"),
    ],
    g.Sort(0): [
        (f"f32[4] i8[4] -> f32[4] i8[4] {LESS}", VALID),
        (f"f32[4] i8[5] -> f32[4] i8[5] {LESS}", "takes tensors of different shapes"),
        (f"f32[] i8[] -> f32[] i8[] {LESS}", "sorts along an axis that it lacks"),
        (f"i8[4] f32[4] -> i8[4] f32[4] {LESS}", "has a region that takes the wrong types"),
    ],
    g.Sort(0, kept=3): [
        (f"f32[n] i8[n] -> f32[3] i8[3] {LESS}", VALID),
        (f"f32[4] i8[4] -> f32[3] i8[4] {LESS}", "gives the wrong shape"),
        (f"f32[2] i8[2] -> f32[3] i8[3] {LESS}", "keeps more than there is"),
    ],
    g.WordDot((0, 2), (1, 2), Words.BYTES): [
        ("ui32[4,2,8] ui32[3,2,8] i32[4,2] -> i32[4,3]", VALID),
        ("ui32[4,2,8] ui32[3,2,8] i32[4,2] f32[4,2] f32[3,2] -> f32[4,3]", VALID),
        ("ui32[4,2,8] ui32[3,2,8] i32[4,2] -> f32[4,3]", "sums in the wrong type"),
        ("ui32[4,2,8] ui32[3,2,9] i32[4,2] -> i32[4,3]", "has factors of the wrong types"),
        ("ui32[4,2] ui32[3,2] i32[4,2] -> i32[4,3]", "needs a label for each axis but the last"),
    ],
    g.Scores((0, 2), (1, 2)): [
        ("f32[4,5] f32[3,5] -> f32[4,3]", VALID),
        ("f32[4,5] f32[3,5] -> f32[3,4]", "gives the wrong shape"),
    ],
    g.Attend(8, 1): [
        ("f32[4,n] i1[4,n] f32[4,3,n] -> f32[4,3] f32[4,3] f32[4,3]", VALID),
        ("f32[4,n] i1[4,n] f32[3,n] -> f32[4,3] f32[4,3] f32[4,3]", "needs scores, their mask and values"),
    ],
    MATMUL: [
        ("f32[4,n] f32[m,3] -> f32[4,3]", VALID),
        ("f32[4,5] f32[5,3] i32[] i32[] -> f32[4,3]", VALID),
        ("f32[4,5] i8[6,3] -> f64[7,9]", "multiplies other types than it gives"),
        ("f32[4,5] f32[6,3] -> f32[4,3]", "gives a label two sizes"),
        ("f32[4,5] f32[5,3] -> f32[7,9]", "gives the wrong shape"),
        ("f32[4,5,1] f32[5] -> f32[4,3]", "needs a label per axis"),
        ("f32[4,5] f32[5,3] -> f32[4,3,5,1]", "leaves out a label"),
        ("f32[4,5] f32[5,3] -> f32[4]", "sums one operand alone"),
        ("f32[4,5] f32[5,3] i64[] i64[] -> f32[4,3]", "needs i32 scalars for its start and stop"),
        ("f32[4,5] f32[5,3] i32[] i32[] -> f32[4,3,5]", "has a start and a stop, but not one summed axis"),
    ],
    g.While(): [
        ("f32[n] -> f32[n] | f32[n] -> i1[] | f32[n] -> f32[m]", VALID),
        ("f32[3] -> f32[4] | f32[4] -> i1[] | f32[4] -> f32[4]", "starts from a state of other types"),
        ("f32[4] -> f32[4] | f32[4] -> i32[] | f32[4] -> f32[4]", "has a region that gives the wrong types"),
        ("f32[4] -> f32[4] | f32[4] -> i1[] | f32[4] -> f32[3]", "has a region that gives the wrong types"),
    ],
    g.Case(): [
        ("i32[] -> f32[4] | -> f32[4] | -> f32[4]", VALID),
        ("i1[] -> f32[4] | -> f32[4]", "needs an i32 scalar to choose by"),
        ("i32[] -> f32[4] | -> f32[4] | -> f32[3]", "has a region that gives the wrong types"),
        ("i32[] -> f32[4]", "has the wrong number of regions"),
    ],
}


def value(text):
    name, shape = text.split("[")
    return g.Value(g.Type(BY_MLIR_NAME[name], tuple(eval(f"[{shape}", dict(SIZES)))), None, 0)


def graph_of(op, text):
    """One node. Its regions return values that they capture."""
    (operands, results), *inner = signatures(text, value)
    node = g.Node(op, operands, tuple(g.Region(takes, (), gives, gives) for takes, gives in inner))
    node.results = tuple(g.Value(x.type, node, x.depth) for x in results)
    return g.Graph(Signature("f", (), ()), g.Region(node.inputs(), (node,), node.results, ()))


@pytest.mark.parametrize(("op", "text", "problem"), rows(OPS))
def test_ops(op, text, problem):
    with expecting(problem):
        verify_graph(graph_of(op, text))
    if problem is VALID:
        for changed in (f"f32[] {text}", f"{text} | ->"):  # An operand or a region too many.
            with pytest.raises(tk.CompileError):
                verify_graph(graph_of(op, changed))


def whole_graphs():
    graph = graph_of(g.Stored(), "f32[n,2] -> f32[n,2]")
    branching = graph_of(g.Case(), "i32[] -> f32[] | -> f32[]")

    def changed(graph, **fields):
        return replace(graph, body=replace(graph.body, **fields))

    def declared(argument, result):
        return replace(graph, signature=Signature("f", (ArraySpec(*argument),), (ArraySpec(*result),)))

    return [
        (changed(graph, parameters=()), "uses a value that is not in scope"),
        (changed(graph, nodes=()), "returns a value that is not in scope"),
        (changed(graph, nodes=graph.body.nodes * 2), "shares a result with another node"),
        (
            changed(branching, parameters=branching.body.parameters[:1]),
            "captures a value that is not in scope",
        ),
        (declared((DType.C64, (None,)), (DType.F32, None)), VALID),
        (declared((DType.F32, (None,)), (DType.F32, None)), "takes other than its signature says"),
        (declared((DType.F32, None), (DType.F32, (None, 3))), "gives other than its signature says"),
    ]


@pytest.mark.parametrize(("graph", "problem"), whole_graphs())
def test_scopes_and_signatures(graph, problem):
    with expecting(problem):
        verify_graph(graph)


def test_a_failure_names_the_node():
    with pytest.raises(tk.CompileError, match=r"^internal error: Dot.*\(f32\[4, 5\], i8\[6, 3\]\) -> \(f64"):
        verify_graph(graph_of(MATMUL, "f32[4,5] i8[6,3] -> f64[7,9]"))


def test_each_op_and_rule_has_a_case():
    assert_each_op_has_cases(g.Op, rows(OPS))
    assert_each_rule_is_broken(verifier, [row[-1] for row in (*rows(OPS), *whole_graphs())])
