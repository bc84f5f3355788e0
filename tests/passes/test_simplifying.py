"""Each rewrite of straight-line code, beside a case in which it must not fire."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tensorkiln.ir import graph as g
from tensorkiln.passes.constants import FOLDED_ELEMENTS
from tests.support.jax_programs import normal
from tests.support.levels import ops_in, optimized

FLOATS, INTEGERS = normal((6, 10)), np.ones((6, 10), np.int32)


def ops(function, *arguments):
    return ops_in(optimized(function, *arguments).body)


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: x * 1, FLOATS),
        (lambda x: x + -0.0, FLOATS),
        (lambda x: x - 0.0, FLOATS),
        (lambda x: x + 0, INTEGERS),
        (lambda x: lax.neg(-x), FLOATS),
        (lambda x: x.astype(np.float64).astype(np.float32), FLOATS),
        (lambda x: x.astype(np.int64).astype(np.int32), INTEGERS),
        (lambda x: x.T.T, FLOATS),
        (lambda x: x.reshape(-1).reshape(6, 10), FLOATS),
        (lambda x: jnp.concatenate([x + 1, x])[6:], FLOATS),
        (lambda x: jnp.where(x > 0, x, x), FLOATS),
    ],
)
def test_identities_vanish(function, x):
    assert not ops(function, x)


@pytest.mark.parametrize(
    ("function", "x", "op"),
    [
        (lambda x: x + 0.0, FLOATS, "add"),  # It turns -0 into +0.
        (lambda x: x * 0, FLOATS, "mul"),  # NaN and infinity give NaN.
        (lambda x: x - x, FLOATS, "sub"),
        (lambda x: x / 3, FLOATS, "div"),  # A third is not exact.
        (lambda x: x.astype(np.float16).astype(np.float32), FLOATS, "convert"),
        (lambda x: x.astype(np.int8).astype(np.int32), INTEGERS, "convert"),
        (lambda x: x.astype(np.float32).astype(np.int32), INTEGERS, "convert"),
        (lambda x: x.astype(np.uint32).astype(np.int64) + x, INTEGERS, "convert"),
        (lambda x: jnp.concatenate([x + 1, x])[5:], FLOATS, "concatenate"),
    ],
)
def test_what_only_looks_like_an_identity_stays(function, x, op):
    assert ops(function, x)[op]


def test_division_by_a_power_of_two_is_a_multiplication():
    found = ops(lambda x: x / 8, FLOATS)
    assert (found["div"], found["mul"]) == (0, 1)


def test_equal_work_is_done_once_in_either_order():
    assert ops(lambda x, y: (jnp.exp(x + y), jnp.exp(y + x)), FLOATS, FLOATS)["exp"] == 1
    assert ops(lambda x, y: (jnp.exp(x - y), jnp.exp(y - x)), FLOATS, FLOATS)["exp"] == 2


@pytest.mark.parametrize(("size", "left"), [(FOLDED_ELEMENTS, 0), (FOLDED_ELEMENTS + 1, 1)])
def test_constants_are_folded_within_a_budget(size, left):
    assert ops(lambda: jnp.sqrt(lax.optimization_barrier(np.arange(size, dtype=np.float32))))["sqrt"] == left


def test_a_function_whose_rounding_is_our_own_is_not_folded():
    assert ops(lambda: jnp.exp(lax.optimization_barrier(FLOATS)))["exp"] == 1


def test_work_on_a_broadcast_is_done_before_it():
    body = optimized(lambda x: jnp.exp(jnp.broadcast_to(x, (50, 10))), FLOATS[0]).body
    assert [node.results[0].shape for node in body.nodes if node.op == g.Elementwise("exp")] == [(10,)]


def test_transposes_cancel_across_elementwise_work():
    assert not ops(lambda x, y: jnp.tanh(x.T + y.T).T, FLOATS, FLOATS)["transpose"]


def test_a_product_is_fused_into_its_only_sum():
    assert ops(lambda x, y: x * y + x, FLOATS, FLOATS) == {"fma": 1}


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x, y: (x * y + x, x * y), FLOATS),
        (lambda x, y: x * y - y * y, FLOATS),
        (lambda x, y: x * y + x, FLOATS.astype(np.float16)),
        (lambda x, y: x * y + x, INTEGERS),
    ],
    ids=["shared", "difference of products", "rounded between", "integers"],
)
def test_no_fused_multiply_add(function, x):
    assert not ops(function, x, x)["fma"]


@pytest.mark.parametrize(
    ("function", "is_free"),
    [
        (lambda x: x.sum(1), True),
        (lambda x: x.argmax(1), True),
        (lambda x: lax.reduce(x, np.float32(0), lambda a, b: jnp.where(b != 0, b, a), [1]), False),
        (lambda x: lax.reduce(x, np.float32(0), lambda a, b: b + b, [1]), False),
    ],
)
def test_only_commutative_reductions_are_reordered(function, is_free):
    nodes = optimized(function, FLOATS).body.nodes
    assert [node.op.commutative for node in nodes if isinstance(node.op, g.Reduce)] == [is_free]


def test_constant_weights_are_packed_unless_that_would_store_them_twice():
    x, weights = normal((40, 128)), normal((128, 64))

    def constants(function):
        return [
            node.op.array.shape
            for node in optimized(function, x).body.nodes
            if isinstance(node.op, g.Constant)
        ]

    assert constants(lambda x: x @ weights) not in ([], [weights.shape])
    assert constants(lambda x: (x @ weights) @ jnp.tanh(weights).T) == [weights.shape]


@pytest.mark.parametrize(
    ("rows", "side", "is_transposed", "is_packed"),
    [(16, 512, False, False), (16, 128, False, True), (16, 512, True, True), (100, 512, False, True)],
)
def test_a_loop_copies_large_weights_only_if_that_saves_much(rows, side, is_transposed, is_packed):
    def function(x, weights):
        return jax.lax.fori_loop(0, 20, lambda _, x: x @ (weights.T if is_transposed else weights), x)

    nodes = optimized(function, normal((rows, side)), normal((side, side))).body.nodes
    assert any(isinstance(node.op, g.Stored) for node in nodes) == is_packed
