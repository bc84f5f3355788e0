"""Python callbacks: each runs as often as the program says, in its order, and with its values."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback
from jax.experimental.sparse.linalg import spsolve

X = np.arange(6, dtype=np.float32)


class Log(list):
    def note(self, label, value=0, ordered=False):
        jax.debug.callback(lambda x: self.append((label, x.tolist())), value, ordered=ordered)


@pytest.mark.parametrize("ordered", [False, True])
def test_effects_keep_their_order_in_loops_and_branches(jit, ordered):
    log = Log()

    def trip(i, total):
        log.note("trip", i, ordered)
        lax.cond(i % 2 == 1, lambda: log.note("odd", total, ordered), lambda: None)
        return total + i

    @jit
    def function(n):
        log.note("first", n, ordered)
        total = lax.fori_loop(0, n, trip, 10)
        log.note("last", 0, ordered)
        return total

    for _ in range(2):
        assert function(4) == 16
        trips = [("trip", 0), ("trip", 1), ("odd", 10), ("trip", 2), ("trip", 3), ("odd", 13)]
        assert log == [("first", 4), *trips, ("last", 0)]
        log.clear()


@pytest.mark.parametrize("trips", [0, 1, 3, 20])
def test_an_effect_is_neither_merged_nor_hoisted_nor_dropped(jit, trips):
    log = Log()

    def body(carry, _):
        log.note("same")
        log.note("same")
        return carry, None

    assert jit(lambda: (lax.scan(body, 0, length=trips), None)[1])() is None
    assert log == [("same", 0)] * 2 * trips


def test_a_loops_condition_has_its_effects_once_more_than_its_body(jit):
    log = Log()

    def condition(i):
        log.note("ask", i)
        return i < 2

    assert jit(lambda: lax.while_loop(condition, lambda i: log.note("do", i) or i + 1, 0))() == 2
    assert log == [("ask", 0), ("do", 0), ("ask", 1), ("do", 1), ("ask", 2)]


def test_print_prints(jit, capsys):
    jit(lambda x: jax.debug.print("{} and {y}", x[0], y=x[1]))(X)
    assert capsys.readouterr().out == "0.0 and 1.0\n"


@pytest.mark.parametrize(
    "dtype", [bool, np.int8, np.uint32, np.float16, np.complex64, ml_dtypes.bfloat16, ml_dtypes.int4]
)
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_values_go_out_and_come_back(jit, dtype, shape):
    x = np.arange(1, 1 + np.prod(shape, dtype=int)).reshape(shape).astype(dtype)
    turned = jax.ShapeDtypeStruct(shape[::-1], dtype)
    found = jit(lambda x: jax.pure_callback(lambda y: np.asarray(y).T, turned, x))(x)
    np.testing.assert_array_equal(np.asarray(found), x.T, strict=True)


def test_a_callback_may_keep_what_it_was_given(jit):
    kept = []
    jit(lambda x: lax.fori_loop(0, 12, lambda _, y: jax.debug.callback(kept.append, y) or y + 1, x))(X)
    np.testing.assert_array_equal(kept, X + np.arange(12)[:, None])


def test_what_an_io_callback_gives_is_fresh_at_each_trip(jit):
    supply = iter(range(100))

    def draw(*_):
        return 0, io_callback(
            lambda: np.int32(next(supply)), jax.ShapeDtypeStruct((), np.int32), ordered=True
        )

    function = jit(lambda: lax.scan(draw, 0, length=3)[1])
    assert [function().tolist(), function().tolist()] == [[0, 1, 2], [3, 4, 5]]


def test_an_exception_reaches_the_caller_and_ends_the_call(jit):
    log = Log()

    def check(i):
        if i == 2:
            raise ZeroDivisionError("at the third trip")

    function = jit(
        lambda n: lax.fori_loop(0, n, lambda i, _: jax.debug.callback(check, i) or log.note("ok", i), None)
    )
    with pytest.raises(
        jax.errors.JaxRuntimeError if jit is jax.jit else ZeroDivisionError, match="third trip"
    ):
        function(5)
    function(1)
    assert log == [("ok", 0), ("ok", 1), ("ok", 0)]


def test_a_callback_may_run_jax_and_even_its_own_program(jit):
    big = np.ones((300, 300), np.float32)

    @jit
    def depth(n, x):
        def deeper(n, x):
            return np.asarray(depth(n - 1, x)) + jnp.ones(())

        y = x @ x / 300
        return lax.cond(n > 0, lambda: jax.pure_callback(deeper, y[0, 0], n, y), lambda: y[0, 0])

    for n in (1, 3):  # JAX refuses to enter a signature while its first call is running.
        assert depth(np.int32(n), big) == pytest.approx(n + 1)


def test_a_callback_may_write_its_results_in_place(jit):
    def double(_, out, x):
        np.asarray(out)[...] = 2 * np.asarray(x)

    found = jit(lambda x: buffer_callback(double, jax.ShapeDtypeStruct(x.shape, x.dtype))(x + 1))(X)
    assert found.tolist() == (2 * X + 2).tolist()


def test_a_library_may_call_back_unasked(jit):
    found = jit(lambda d: spsolve(d, jnp.arange(6), jnp.arange(7), 3 * d))(X + 1)
    np.testing.assert_allclose(found, 3)


def test_effects_survive_transformations(jit):
    log = Log()
    function = jit(lambda x: log.note("x", x) or x * x)
    assert jax.grad(function)(3.0) == 6
    assert jax.vmap(function)(X[:2]).tolist() == [0, 1]
    constant = jax.jit(lambda: function(5.0))
    assert [constant(), constant()] == [25, 25]
    jax.effects_barrier()
    assert [value for _, value in log] == [3, 0, 1, 5, 5]
