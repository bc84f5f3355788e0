"""A GRU in Equinox learns which way a noisy spiral turns."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

SPIRALS, LENGTH, HIDDEN = 2048, 64, 32

data_key, noise_key, model_key = jax.random.split(jax.random.key(0), 3)
t = jnp.linspace(0, 2 * jnp.pi, LENGTH)
labels = (jnp.arange(SPIRALS) % 2).astype(jnp.float32)
angles = (2 * labels[:, None] - 1) * t + jax.random.uniform(data_key, (SPIRALS, 1), maxval=2 * jnp.pi)
spirals = jnp.stack([jnp.sin(angles), jnp.cos(angles)], axis=-1) / (1 + 0.2 * t[:, None])
spirals += 0.3 * jax.random.normal(noise_key, spirals.shape)


class Classifier(eqx.Module):
    cell: eqx.nn.GRUCell
    output: eqx.nn.Linear

    def __init__(self, key):
        cell_key, output_key = jax.random.split(key)
        self.cell = eqx.nn.GRUCell(2, HIDDEN, key=cell_key)
        self.output = eqx.nn.Linear(HIDDEN, "scalar", key=output_key)

    def __call__(self, points):
        last, _ = jax.lax.scan(lambda hidden, x: (self.cell(x, hidden), None), jnp.zeros(HIDDEN), points)
        return self.output(last)


model = Classifier(model_key)
optimizer = optax.adam(1e-3)
state = optimizer.init(eqx.filter(model, eqx.is_array))


def cross_entropy(model, x, y):
    return optax.sigmoid_binary_cross_entropy(jax.vmap(model)(x), y).mean()


@eqx.filter_jit
def step(model, state, x, y):
    loss, gradient = eqx.filter_value_and_grad(cross_entropy)(model, x, y)
    updates, state = optimizer.update(gradient, state)
    return eqx.apply_updates(model, updates), state, loss


rng = np.random.default_rng(0)
for epoch in range(6):
    losses = []
    for rows in rng.permutation(SPIRALS).reshape(-1, 32):
        model, state, loss = step(model, state, spirals[rows], labels[rows])
        losses.append(loss.item())
    print(f"epoch {epoch}, loss {np.mean(losses):.4f}")
