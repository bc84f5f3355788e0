"""Programs written with Flax, Optax, Diffrax and NumPyro, by every route that JAX has to us."""

import os

os.environ["EQX_ON_ERROR"] = "nan"  # Equinox reads it on import. Its default is a callback into Python.

import subprocess
import sys

import diffrax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as distributions
import optax
import pytest
import scipy.integrate
from flax import nnx
from jaxlib import _hlo
from numpyro import infer

import tensorkiln as tk
from tests.support.jax_programs import assert_near, normal

KEY = np.array([0, 7], np.uint32)


def compile_flat(source_of):
    """Runs a function of pytrees as a program of arrays, which `source_of(jitted, *arguments)` gives."""

    def route(function, *arguments):
        executable = tk.compile(source_of(jax.jit(function, keep_unused=True), *arguments))
        return executable(*jax.tree.leaves(arguments))

    return route


def export_bytes(jitted, *arguments):
    leaves, tree = jax.tree.flatten(arguments)  # Serializing a library's own containers needs registration.
    flat = jax.jit(lambda *leaves: jax.tree.leaves(jitted(*tree.unflatten(leaves))))
    return jax.export.export(flat)(*leaves).serialize()


def optimized_hlo(jitted, *arguments):
    """`Compiled.as_text()` leaves out the data of all but the smallest constants."""
    options = _hlo.HloPrintOptions()
    options.print_large_constants = True
    (module,) = jitted.lower(*arguments).compile().runtime_executable().hlo_modules()
    return module.to_string(options)


ROUTES = {
    "jit": lambda function, *arguments: jax.tree.leaves(tk.jit(function)(*arguments)),
    "export": compile_flat(export_bytes),
    "hlo": compile_flat(lambda jitted, *arguments: jitted.lower(*arguments).as_text("hlo")),
    "optimized-hlo": compile_flat(optimized_hlo),
}


def assert_as_jax(route, function, *arguments, roundings=256):
    expected = jax.tree.leaves(jax.jit(function)(*arguments))
    for got, want in zip(ROUTES[route](function, *arguments), expected, strict=True):
        assert_near(got, want, roundings)


def weights_for(initialize, *arguments):
    """Random ones of the right shapes, without the wait for XLA to compile each initializer."""
    leaves, tree = jax.tree.flatten(jax.eval_shape(initialize, KEY, *arguments))
    return tree.unflatten(0.3 * normal(leaf.shape, seed=seed) for seed, leaf in enumerate(leaves))


class Reader(nn.Module):
    """Reads the columns of an image in turn."""

    @nn.compact
    def __call__(self, images, is_training):
        x = nn.Conv(4, (3, 3), use_bias=False)(images)
        x = nn.max_pool(nn.gelu(nn.BatchNorm(not is_training)(x)), (2, 2), (2, 2))
        x = nn.RNN(nn.OptimizedLSTMCell(8))(x.reshape(*x.shape[:2], -1))
        x = x + nn.remat(nn.MultiHeadDotProductAttention)(2, use_bias=False)(nn.LayerNorm()(x))
        return nn.Dense(5)(nn.Dropout(0.2, deterministic=not is_training)(x).mean(1))


@pytest.mark.parametrize("route", ROUTES)
def test_a_flax_training_step(route):
    model, images, labels = Reader(), normal([6, 8, 6, 2]), np.arange(6, dtype=np.int32) % 5
    variables = weights_for(lambda key, x: model.init(key, x, False), images)
    rate = optax.warmup_cosine_decay_schedule(0.01, 0.1, 5, 50)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate, eps=1e-3))

    def step(variables, state, key):
        def loss(parameters):
            given = variables | {"params": parameters}
            logits, changed = model.apply(given, images, True, rngs={"dropout": key}, mutable="batch_stats")
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), changed

        results, gradients = jax.value_and_grad(loss, has_aux=True)(variables["params"])
        updates, state = optimizer.update(gradients, state, variables["params"])
        return results, optax.apply_updates(variables["params"], updates), state

    assert_as_jax(route, step, variables, jax.jit(optimizer.init)(variables["params"]), KEY)


def test_a_flax_model_takes_any_batch_and_length():
    model = Reader()
    variables = weights_for(lambda key, x: model.init(key, x, False), normal([1, 8, 6, 2]))
    variables["batch_stats"] = jax.tree.map(abs, variables["batch_stats"])
    predict = jax.jit(lambda images: model.apply(variables, images, False))
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 2*n, 6, 2"), np.float32)
    executable = tk.compile(jax.export.export(predict)(spec).serialize())
    for images in (normal([1, 2, 6, 2]), normal([3, 22, 6, 2])):
        assert_near(executable(images)[0], predict(images), 256)


def test_an_nnx_model_learns_with_its_state_donated():
    rngs = nnx.Rngs(0)
    layers = (
        nnx.Linear(3, 16, rngs=rngs),
        nnx.tanh,
        nnx.Dropout(0.01, rngs=rngs),
        nnx.Linear(16, 1, rngs=rngs),
    )
    model = nnx.Sequential(*layers)
    structure, state = nnx.split((model, nnx.Optimizer(model, optax.adam(0.02), wrt=nnx.Param)))

    @tk.jit(donate_argnums=0)
    def step(state, x, y):
        model, optimizer = nnx.merge(structure, state)
        loss, gradients = nnx.value_and_grad(lambda model: ((model(x) - y) ** 2).mean())(model)
        optimizer.update(model, gradients)
        return nnx.state((model, optimizer)), loss

    x, losses = normal([64, 3]), []
    for _ in range(300):
        state, loss = step(state, x, x[:, :1] * x[:, 1:2])
        losses.append(loss)
    assert losses[-1] < 0.1 * losses[0]


def test_lbfgs_finds_the_minimum_of_rosenbrocks_function():
    def height(p):
        return (100 * (p[1:] - p[:-1] ** 2) ** 2 + (1 - p[:-1]) ** 2).sum()

    optimizer = optax.lbfgs()

    def step(_, carried):
        point, state = carried
        value, slope = optax.value_and_grad_from_state(height)(point, state=state)
        update, state = optimizer.update(slope, state, point, value=value, grad=slope, value_fn=height)
        return point + update, state

    minimize = tk.jit(lambda point: jax.lax.fori_loop(0, 80, step, (point, optimizer.init(point)))[0])
    np.testing.assert_allclose(minimize(np.zeros(5, np.float32)), 1, atol=1e-3)


def oscillator(time, y, stiffness):
    return jnp.stack([y[1], stiffness * (1 - y[0] ** 2) * y[1] - y[0]])


TIMES = np.linspace(0, 4, 9, dtype=np.float32)


def solve(solver, y, stiffness):
    steps, saved = diffrax.PIDController(rtol=1e-6, atol=1e-6), diffrax.SaveAt(ts=TIMES)
    term = diffrax.ODETerm(oscillator)
    return diffrax.diffeqsolve(
        term, solver, 0, 4, None, y, stiffness, saveat=saved, stepsize_controller=steps
    ).ys


def solve_exactly(y, stiffness):
    def slope(time, y):
        return [y[1], stiffness * (1 - y[0] ** 2) * y[1] - y[0]]

    return scipy.integrate.solve_ivp(slope, (0, 4), y, t_eval=TIMES, rtol=1e-11, atol=1e-11).y.T


@pytest.mark.parametrize(
    ("route", "solver"), [*((route, "Tsit5") for route in ROUTES), ("export", "Kvaerno5")]
)
def test_an_adaptive_ode_solve(route, solver):
    y = np.array([2, 0], np.float32)
    (got,) = ROUTES[route](lambda *given: solve(getattr(diffrax, solver)(), *given), y, np.float32(3))
    np.testing.assert_allclose(got, solve_exactly(y, 3), atol=1e-3)


def test_the_gradient_of_an_ode_solve():
    y = np.array([2, 0], np.float32)
    got = tk.jit(jax.grad(lambda stiffness: solve(diffrax.Tsit5(), y, stiffness).sum()))(1.0)
    np.testing.assert_allclose(
        got, (solve_exactly(y, 1.0001) - solve_exactly(y, 0.9999)).sum() / 2e-4, rtol=1e-3
    )


def test_diffrax_as_it_comes_runs_and_saving_it_is_refused_with_the_remedy():
    script = """if True:
        import diffrax, jax, tensorkiln as tk
        term = diffrax.ODETerm(lambda t, y, _: -y)
        solve = lambda y: diffrax.diffeqsolve(term, diffrax.Euler(), 0, 1, 0.1, y).ys
        print(tk.jit(solve)(1.0)[0])
        tk.compile(jax.jit(solve).lower(1.0))"""
    environment = {name: value for name, value in os.environ.items() if name != "EQX_ON_ERROR"}
    ran = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert float(ran.stdout) == pytest.approx(0.9**10, rel=1e-5)
    assert "<string>:4:" in ran.stderr.partition("CompileError")[2]
    assert "set EQX_ON_ERROR=nan" in ran.stderr


X = normal([40, 2])
Y = X @ np.array([1.5, -0.5], np.float32) + normal([40], seed=1)
COVARIANCE = np.linalg.inv(X.T @ X + np.eye(2))  # The posterior is known exactly.
MEAN = COVARIANCE @ X.T @ Y


def regression(y):
    slopes = numpyro.sample("slopes", distributions.Normal().expand([2]).to_event())
    numpyro.sample("y", distributions.Normal(X @ slopes), obs=y)


@pytest.mark.parametrize("route", ["jit", "export"])
def test_nuts_samples_the_posterior(route):
    def sample(key, y):
        chain = infer.MCMC(
            infer.NUTS(regression, dense_mass=True), num_warmup=300, num_samples=3000, progress_bar=False
        )
        chain.run(key, y)
        return chain.get_samples()["slopes"]

    (samples,) = ROUTES[route](sample, KEY, Y)
    np.testing.assert_allclose(samples.mean(0), MEAN, atol=0.02)
    np.testing.assert_allclose(np.cov(samples.T), COVARIANCE, atol=0.2 * COVARIANCE.max())


@pytest.mark.parametrize("route", ["export", "hlo"])
def test_variational_inference_finds_the_posterior(route):
    def fit(key, y):
        guide = infer.autoguide.AutoMultivariateNormal(regression)
        svi = infer.SVI(regression, guide, optax.adam(0.005), infer.Trace_ELBO(16))
        return guide.median(svi.run(key, 3000, y, progress_bar=False).params)["slopes"]

    np.testing.assert_allclose(ROUTES[route](fit, KEY, Y)[0], MEAN, atol=0.05)
