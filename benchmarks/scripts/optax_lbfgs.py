"""L-BFGS with a line search fits a softmax regression, for each of six penalties."""

import jax
import jax.numpy as jnp
import optax

ROWS, FEATURES, CLASSES = 5000, 100, 10

x_key, weight_key, label_key = jax.random.split(jax.random.key(0), 3)
x = jax.random.normal(x_key, (ROWS, FEATURES)) * jnp.logspace(-1, 1, FEATURES)
y = jax.random.categorical(label_key, x @ (0.1 * jax.random.normal(weight_key, (FEATURES, CLASSES))))


@jax.jit
def fit(x, y, penalty):
    def objective(params):
        losses = optax.softmax_cross_entropy_with_integer_labels(x @ params["weight"] + params["bias"], y)
        return losses.mean() + penalty * jnp.sum(params["weight"] ** 2)

    solver = optax.lbfgs()
    value_and_gradient = optax.value_and_grad_from_state(objective)

    def step(carry):
        params, state = carry
        value, gradient = value_and_gradient(params, state=state)
        updates, state = solver.update(
            gradient, state, params, value=value, grad=gradient, value_fn=objective
        )
        return optax.apply_updates(params, updates), state

    def unfinished(carry):
        count, gradient = (optax.tree.get(carry[1], name) for name in ("count", "grad"))
        return (count == 0) | ((count < 100) & (optax.tree.norm(gradient) > 1e-3))

    params = {"weight": jnp.zeros((FEATURES, CLASSES)), "bias": jnp.zeros(CLASSES)}
    params, _ = jax.lax.while_loop(unfinished, step, (params, solver.init(params)))
    return params, objective(params)


for penalty in (1e-5, 2e-5, 5e-5, 1e-4, 2e-4, 5e-4):
    params, value = fit(x, y, penalty)
    print(f"penalty {penalty}, objective {value:.4f}")
