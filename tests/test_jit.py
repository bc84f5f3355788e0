import copy
import gc
import pickle
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import tensorkiln as tk
from tensorkiln.pipeline import hosted

X = np.arange(6, dtype=np.float32)


@pytest.fixture(autouse=True)
def compiles(monkeypatch):
    """The options of each compile so far."""
    seen, real = [], hosted.compile_hosted

    def compile(lowered, **options):
        seen.append(options)
        return real(lowered, **options | {"cache": False})

    monkeypatch.setattr(hosted, "compile_hosted", compile)
    return seen


def assert_same(result, expected):
    assert jax.tree.structure(result) == jax.tree.structure(expected)
    for found, wanted in zip(jax.tree.leaves(result), jax.tree.leaves(expected), strict=True):
        assert type(found) is np.ndarray
        np.testing.assert_array_equal(found, np.asarray(wanted), strict=True)


class Pair(NamedTuple):
    first: object
    second: object


@tk.jit
def double(x):
    """Twice x."""
    return 2 * x


def test_pytrees_and_keywords_go_in_and_out():
    def function(parameters, unused, *, shift):
        scaled = parameters["w"] * parameters["pair"].first
        return {"sum": scaled.sum() + shift, "rest": Pair(None, [parameters["w"], 3])}

    parameters = {"w": X, "pair": Pair(jnp.asarray(X), None)}
    assert_same(tk.jit(function)(parameters, X, shift=1.5), jax.jit(function)(parameters, X, shift=1.5))


def test_a_function_may_take_and_return_nothing():
    assert tk.jit(lambda: None)() is None
    assert_same(tk.jit(lambda: jnp.arange(3))(), np.arange(3, dtype=np.int32))


def test_each_signature_compiles_once(compiles):
    function = tk.jit(lambda x: x + 1)
    for x in (X, X + 1, X[::-1], X[:3], X.astype(np.int32), X):
        assert_same(function(x), x + 1)
    assert len(compiles) == 3


@pytest.mark.parametrize("x64", [False, True])
def test_types_are_those_that_jax_would_give(x64):
    def function(x, y):
        return x * y

    ours = tk.jit(function)
    values = [3, 2.5, True, np.float32(2), np.float64(2), np.arange(6), jnp.asarray(2.0), jnp.float32(2)]
    with jax.enable_x64(x64):
        for y in values:
            assert_same(ours(X.astype(np.float16), y), jax.jit(function)(X.astype(np.float16), y))


def test_a_change_of_precision_compiles_again():
    function, x = tk.jit(lambda x: x + x), X.astype(">f8")
    with jax.enable_x64(True):
        assert_same(function(x), 2 * X.astype(np.float64))
    with jax.enable_x64(False):
        assert_same(function(x), 2 * X)


def test_a_number_out_of_range_is_refused():
    function = tk.jit(lambda x: x + 1)
    assert function(1) == 2
    with pytest.raises(tk.ArgumentError, match="out of range"):
        function(1 << 40)


def test_typed_keys_go_in_and_out():
    def function(key):
        key, other = jax.random.split(key)
        return key, jax.random.bits(other, (3,))

    key, bits = tk.jit(function)(jax.random.key(7))
    expected_key, expected_bits = function(jax.random.key(7))
    assert key == expected_key
    assert_same(bits, expected_bits)


def test_arrays_on_a_gpu_are_copied_to_the_cpu(monkeypatch):
    def function(x, key):
        return 2 * x, jax.random.key_data(key)

    arguments, jitted = (jnp.asarray(X), jax.random.key(1)), tk.jit(function, donate_argnums=0)
    expected = function(*arguments)
    assert_same(jitted(*arguments), expected)
    monkeypatch.setattr(type(arguments[0]), "__dlpack_device__", lambda _: (2, 0))
    assert_same(jitted(*arguments), expected)
    halve = tk.extern("halve", source="float halve(float x) { return x / 2; }")
    np.testing.assert_array_equal(halve(X), X / 2)


def test_a_deleted_array_is_refused():
    (x := jnp.asarray(X) + 1).delete()
    with pytest.raises(tk.ArgumentError, match="deleted"):
        double(x)


def test_an_integers_gradient_is_float0():
    gradient = jax.grad(lambda x, n: (x * n).sum(), argnums=(0, 1), allow_int=True)
    by_x, by_n = tk.jit(gradient)(X, np.full(6, 2, np.int32))
    assert (by_x.tolist(), by_n.dtype, by_n.shape) == ([2] * 6, jax.dtypes.float0, (6,))


@pytest.mark.parametrize(
    "option", [{"static_argnums": 1}, {"static_argnums": [-1]}, {"static_argnames": "how"}]
)
def test_static_arguments_work_by_position_and_by_name(compiles, option):
    @tk.jit(**option)
    def function(x, how="up"):
        return x + 1 if how == "up" else x - 1

    results = [
        function(X, "up"),
        function(X, "down"),
        function(X, how="down"),
        function(X),
        function(X, "up"),
    ]
    assert_same(results, [X + 1, X - 1, X - 1, X + 1, X + 1])
    assert len(compiles) == 4


def test_equal_static_values_of_different_types_stay_apart():
    function = tk.jit(lambda value: jnp.asarray(value), static_argnums=0)
    assert [function(value).dtype.kind for value in (1, 1.0, True)] == ["i", "f", "b"]


def test_donated_arguments_are_updated_in_place():
    step = tk.jit(lambda rate, x, state: {"w": state["w"] + rate * x}, static_argnums=0, donate_argnums=2)
    for call in (lambda x, state: step(2, x, state), lambda x, state: step(2, state=state, x=x)):
        x, w = X.copy(), X.copy()
        result = call(x, {"w": w})["w"]
        assert np.shares_memory(result, w)
        assert_same([result, x], [3 * X, X])


def test_methods_work_on_static_and_on_pytree_instances():
    @dataclass(frozen=True)
    class Static:
        scale: int

        @tk.jit(static_argnums=0)
        def apply(self, x):
            return self.scale * x

    class Tree(NamedTuple):
        scale: object

        @tk.jit
        def apply(self, x):
            return self.scale * x

    assert_same([Static(2).apply(X), Static(3).apply(x=X), Tree(X).apply(X)], [2 * X, 3 * X, X * X])


def test_an_outer_jit_takes_it_in(compiles):
    np.testing.assert_array_equal(jax.jit(double)(X), 2 * X)
    assert not compiles
    assert_same(tk.jit(lambda x: double(x) + 1)(X), 2 * X + 1)
    assert len(compiles) == 1


@pytest.mark.parametrize(
    "transform",
    [
        jax.grad,
        jax.hessian,
        jax.jacfwd,
        lambda f: lambda x: jax.vmap(f)(np.stack([x, -x])),
        lambda f: jax.grad(lambda x: jax.vmap(f)(x[:, None]).sum()),
        lambda f: lambda x: jax.vjp(f, x)[1](np.float32(2)),
    ],
)
def test_it_stays_ours_when_it_is_transformed(compiles, transform):
    def function(x, key, count):
        noise = jax.random.uniform(key, x.shape) * count
        return jax.lax.scan(lambda c, _: (jnp.sin(c * x) + noise, None), x, length=9)[0].sum()

    ours, theirs = (
        transform(partial(jit(function), key=jax.random.key(1), count=2)) for jit in (tk.jit, jax.jit)
    )
    np.testing.assert_allclose(ours(X / 9), theirs(X / 9), atol=1e-5)
    count = len(compiles)
    ours(X)
    assert len(compiles) == count > 0


def test_a_transformed_function_keeps_its_options_and_may_close_over_tracers():
    tiny = np.full((2, 4), 2.0**-140, np.float32)
    for ftz in (False, True):
        assert np.asarray(jax.vmap(tk.jit(lambda x: x + x, ftz=ftz))(tiny)).any() != ftz
    assert jax.grad(lambda scale: tk.jit(lambda x: (scale * x).sum())(X))(1.0) == X.sum()


def test_a_trace_takes_it_in_though_no_argument_is_traced(compiles):
    logarithm = tk.jit(jnp.log)
    assert np.isnan(logarithm(-1.0))
    assert "log" in checkify.checkify(logarithm, errors=checkify.float_checks)(-1.0)[0].get()
    place = tk.jit(lambda: jax.lax.axis_index("i"))
    assert jax.vmap(lambda x: x + place(), axis_name="i")(X).tolist() == (2 * X).tolist()
    compiles.clear()
    assert jax.eval_shape(lambda: double(X)).shape == (6,) and not compiles


def test_it_has_effects_under_a_named_axis():
    seen = []
    jax.vmap(tk.jit(lambda x: jax.debug.callback(seen.append, x)), axis_name="i")(X)
    assert seen == X.tolist()


def test_it_is_traced_again_in_a_users_own_context():
    scale = jax.make_user_context(1)
    function = tk.jit(lambda x: scale.value * x)
    with scale(2):
        assert function(3) == 6
    assert function(3) == 3


def test_parameters_may_be_only_positional():
    function = tk.jit(lambda x, n, /: (x * n).sum(), static_argnums=1, donate_argnums=0)
    assert jax.grad(function)(X, 2).tolist() == [2] * 6
    assert function.eval_shape(X, 2).shape == ()


def test_refs_are_updated_whether_passed_or_closed_over():
    passed, held = jax.new_ref(jnp.zeros(6)), jax.new_ref(jax.random.key(0))

    @tk.jit
    def function(total, x):
        total[...] += x
        held[...] = jax.random.fold_in(held[...], 1)
        return total[1]

    assert [function(passed, X), function(passed, X)] == [1, 2]
    assert passed[...].tolist() == (2 * X).tolist()
    assert held[...] == jax.random.fold_in(jax.random.fold_in(jax.random.key(0), 1), 1)
    with pytest.raises(tk.ArgumentError, match="one ref twice"):
        tk.jit(lambda a, b: None)(passed, passed)


@pytest.mark.parametrize(("setting", "x"), [(jax.debug_nans, X - 1), (jax.debug_infs, X)])
def test_bad_numbers_are_traced_to_their_op(setting, x):
    function = tk.jit(lambda x: jnp.log(x) * 2, donate_argnums=0)
    assert not np.isfinite(function(x.copy())).all()
    with setting(True):
        assert np.isfinite(function(X + 1)).all()
        with pytest.raises(FloatingPointError, match="log"):
            function(x)
        with pytest.raises(FloatingPointError, match="log"):
            jax.vmap(function)(x)


def test_it_can_be_disabled(compiles):
    seen = []
    function = tk.jit(lambda x: seen.append(x) or x)
    function(X)
    with jax.disable_jit():
        function(X)
    assert seen[1] is X and len(compiles) == 1


def test_jaxs_ways_of_clearing_caches_reach_it():
    scale = [1]
    function = tk.jit(lambda x: scale[0] * x)
    for clear in (function.clear_cache, jax.clear_caches):
        before = function(1), jax.grad(function)(1.0)
        scale[0] += 1
        assert (function(1), jax.grad(function)(1.0)) == before
        clear()
        assert (function(1), jax.grad(function)(1.0)) == (scale[0], scale[0])


def test_one_that_calls_back_is_freed():
    def make():
        function = tk.jit(lambda x: jax.debug.callback(lambda: function) or x)
        function(X)
        return weakref.ref(function)

    alive = make()
    jax.clear_caches()
    gc.collect()
    assert alive() is None


def test_it_lowers_and_compiles_as_jax_does(compiles):
    function = tk.jit(lambda x, n, y: x * n + y, static_argnums=1, keep_unused=True, inline=True)
    lowered = function.lower(jax.ShapeDtypeStruct((6,), np.float32), 3, y=1.0)
    assert "stablehlo.multiply" in lowered.as_text()
    assert function.eval_shape(X, 3, 1.0).shape == (6,)
    compiled = lowered.compile()
    assert_same([compiled(X, y=1.0), compiled(jnp.asarray(X), y=np.float32(2))], [3 * X + 1, 3 * X + 2])
    assert len(compiles) == 1
    assert_same(tk.compile(lowered)(X, np.float32(1))[0], 3 * X + 1)
    with pytest.raises(tk.ArgumentError, match="compiled for the arguments"):
        compiled(X, 3, y=1.0)


def test_every_stage_leads_to_our_code(compiles):
    function = tk.jit(jnp.matmul)
    compiled = copy.copy(function.trace(X, X).lower()).compile()
    assert_same(compiled(X, X), X @ X)
    assert len(compiles) == 1
    assert compiled.out_info.shape == () and "dot_general" in compiled.as_text()
    assert compiled.cost_analysis()["flops"] == 12
    assert jax.export.export(function)(X, X).call(X, X) == X @ X
    assert tk.jit(abs, symbolic_shapes={0: "n"}).lower(X).compile().cost_analysis() is None


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda f: f(X + 0.5, jax.random.key(0)), "argument 0 was compiled as int32, but is float32"),
        (lambda f: f(np.arange(6), np.zeros(2, np.uint32)), "argument 1 was compiled as key<fry>"),
        (lambda f: f(np.arange(5), jax.random.key(0)), r"expected int32\[6\]"),
        (lambda f: jax.vmap(f)(np.arange(6)[None], jax.random.key(0)[None]), "cannot be transformed"),
    ],
)
def test_a_compiled_function_refuses_other_types(attempt, message):
    compiled = tk.jit(lambda x, key: x).lower(np.arange(6), jax.random.key(0)).compile()
    assert compiled(np.arange(6), jax.random.key(1)).tolist() == X.tolist()
    with pytest.raises(tk.ArgumentError, match=message):
        attempt(compiled)


def test_results_may_be_jax_arrays():
    found = tk.jit(lambda x, y: (x + 1, y * 2), results="jax")(X, 1.5)
    assert [(x.tolist(), x.weak_type) for x in found] == [((X + 1).tolist(), False), (3, True)]


def test_a_key_that_comes_out_serves_everywhere():
    step = tk.jit(lambda key: jax.random.fold_in(key, 1))
    expected = jax.random.fold_in(jax.random.fold_in(jax.random.key(3), 1), 1)
    for use in (
        jax.jit(lambda x: x),
        jax.device_put,
        lambda x: x[None][0],
        lambda x: pickle.loads(pickle.dumps(x)),
    ):
        assert use(step(step(jax.random.key(3)))) == expected
    assert "_base_array" in vars(
        pickle.loads(pickle.dumps(step(expected)))
    )  # Even where we are not installed.


def test_its_executable_is_saved_to_stand_alone(tmp_path):
    a = np.diag(np.arange(1, 41, dtype=np.float32))
    executable = tk.jit(jnp.linalg.inv).executable(a)
    assert "lapack_sgetrf_ffi" in [x.name for x in executable._program.artifact.variants[0].entries[0].work]
    executable.save(tmp_path / "a.kiln")
    for each in (executable, tk.load(tmp_path / "a.kiln"), pickle.loads(pickle.dumps(executable))):
        np.testing.assert_allclose(each(a)[0] @ a, np.eye(40), atol=1e-6)
    with pytest.raises(tk.CompileError, match="calls back into Python"):
        tk.jit(lambda x: jax.debug.print("{}", x)).executable(X).save(tmp_path / "b.kiln")
    assert [path.name for path in tmp_path.iterdir()] == ["a.kiln"]


def test_one_without_a_name_to_import_is_pickled_whole(tmp_path):
    assert_same(pickle.loads(pickle.dumps(tk.jit(jnp.tile, static_argnums=1)))(X, 2), np.tile(X, 2))
    sender = """
import pickle, sys, cloudpickle, tensorkiln as tk
@tk.jit(static_argnums=1)
def times(x, n=3):
    return sum([x] * n)
assert pickle.loads(pickle.dumps(times)) is times
sys.stdout.buffer.write(cloudpickle.dumps(times))
"""
    times = pickle.loads(
        subprocess.run([sys.executable, "-c", sender], stdout=subprocess.PIPE, check=True).stdout
    )
    assert_same([times(X), times(X, 2)], [3 * X, 2 * X])


def test_many_threads_compile_once(compiles):
    function, gate = tk.jit(lambda x, y: x + y), threading.Barrier(6)

    def call(number):
        gate.wait()
        return function(X, number)

    with ThreadPoolExecutor(6) as callers:
        assert_same(list(callers.map(call, range(6))), [X + number for number in range(6)])
    assert len(compiles) == 1


def test_a_failure_is_not_remembered():
    problems = [ZeroDivisionError]

    @tk.jit
    def function(x):
        if problems:
            raise problems.pop()
        return -x

    with pytest.raises(ZeroDivisionError):
        function(X)
    assert_same(function(X), -X)


def test_compile_options_are_passed_on(compiles, tmp_path):
    tiny = np.full(4, 2.0**-140, np.float32)
    assert_same(tk.jit(lambda x: x + x, ftz=True, cache=tmp_path)(tiny), 0 * tiny)
    assert_same(tk.jit(lambda x: x + x)(tiny), 2 * tiny)
    assert [options["cache"] for options in compiles] == [tmp_path, True]


def test_it_looks_and_pickles_like_the_function():
    assert (double.__name__, double.__doc__, double.__wrapped__(2)) == ("double", "Twice x.", 4)
    assert pickle.loads(pickle.dumps(double)) is double


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: double("text"), "the str 'text'.*static_argnums"),
        (lambda: tk.jit(lambda x: 1, static_argnums=0)([1]), "must be hashable"),
        (lambda: tk.jit(lambda x: x, static_argnums=1), "static_argnums has 1"),
        (lambda: tk.jit(lambda x: x, donate_argnames="y"), "donate_argnames has 'y'"),
        (lambda: tk.jit(lambda x: x, static_argnums=0, donate_argnames="x"), "both static and donated"),
        (lambda: tk.jit(abs, results="torch"), "results must be"),
        (lambda: tk.jit(3), "takes a function"),
    ],
)
def test_misuse_is_explained(attempt, message):
    with pytest.raises(tk.ArgumentError, match=message):
        attempt()


def test_varying_axes_share_one_trace():
    traces = []

    @tk.jit(symbolic_shapes={"batch": {"x": "n, _", "mask": "n"}, 2: "n, ..."}, static_argnames="power")
    def f(weights, batch, bias, key, power=1):
        traces.append(batch["x"].shape)
        y = (batch["x"] @ weights + bias) ** power * batch["mask"][:, None]
        return y.sum(0) / y.shape[0], jax.random.key_data(key)

    for n, width in [(3, 4), (1, 4), (40, 4), (3, 4), (7, 5), (9, 5)]:
        w, x, mask = np.ones((width, 2), "f"), np.full((n, width), 2, "f"), np.arange(n) % 2 == 0
        found, _ = f(w, {"mask": mask, "x": x}, bias=jnp.ones((n, 2)), key=jax.random.key(1), power=2)
        np.testing.assert_allclose(found, [(2 * width + 1) ** 2 * mask.mean()] * 2, rtol=1e-6)
    assert [str(shape) for shape in traces] == ["(n, 4)", "(n, 5)"]
    with pytest.raises(tk.ArgumentError, match="inconsistency between dimension size"):
        f(w, {"mask": mask[1:], "x": x}, bias=jnp.ones((n, 2)), key=jax.random.key(1), power=2)


def test_varying_axes_take_constraints_keys_and_empty_arrays():
    top = tk.jit(lambda x: jax.lax.top_k(x, 2)[0], symbolic_shapes={0: "n"}, constraints=["n >= 2"])
    assert [top(np.arange(n, dtype="f")).tolist() for n in (2, 9)] == [[1, 0], [8, 7]]
    total = tk.jit(lambda x: x.sum(), symbolic_shapes={"x": "n"})
    assert [total(np.ones(n, "f")) for n in (0, 5)] == [0, 5]
    draw = tk.jit(lambda keys: jax.vmap(jax.random.bits)(keys), symbolic_shapes={0: "n"})
    for keys in (jax.random.split(jax.random.key(0), n) for n in (2, 5)):
        assert draw(keys).tolist() == jax.vmap(jax.random.bits)(keys).tolist()


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"y": "n"}, "not a parameter"),
        ({"x": "n, m"}, "does not fit"),
        ({"x": "n +"}, "does not fit"),
        ({"x": "n * m"}, "does not fit.*Cannot solve"),
        ("n", "must be like"),
    ],
)
def test_wrong_varying_axes(shapes, message):
    with pytest.raises(tk.ArgumentError, match=message):
        tk.jit(lambda x: x, symbolic_shapes=shapes)(np.ones(3))


@pytest.mark.parametrize("constraints", [None, ["other >= 2"]])
def test_wrong_constraints(constraints):
    with pytest.raises(tk.ArgumentError, match=r"constraints|'other'"):
        tk.jit(lambda x: x, symbolic_shapes={0: "n"}, constraints=constraints)(np.ones(3))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: jax.debug.print("{}", x), r"test_jit\.py.*calls back into Python"),
        (lambda x: jax.pure_callback(np.sin, x, x), r"test_jit\.py.*calls back into Python"),
        (jnp.fft.fft, r"with varying axes.*FFT"),
    ],
    ids=["print", "callback", "fft"],
)
def test_what_cannot_be_lowered_with_varying_axes_is_refused_by_name(function, message):
    with pytest.raises(tk.CompileError, match=message):
        tk.jit(function, symbolic_shapes={0: "n"})(np.ones(3))
