"""A neural ODE learns a damped oscillator, by gradients through an adaptive solver."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import optax


def integrate(field, ts, y0, controller):
    term, saveat = diffrax.ODETerm(lambda t, y, args: field(y)), diffrax.SaveAt(ts=ts)
    return diffrax.diffeqsolve(
        term, diffrax.Tsit5(), ts[0], ts[-1], ts[1] - ts[0], y0, saveat=saveat, stepsize_controller=controller
    ).ys


class NeuralODE(eqx.Module):
    field: eqx.nn.MLP

    def __init__(self, key):
        self.field = eqx.nn.MLP(2, 2, width_size=64, depth=2, activation=jax.nn.softplus, key=key)

    def __call__(self, ts, y0):
        return integrate(self.field, ts, y0, diffrax.PIDController(rtol=1e-3, atol=1e-6))


def oscillator(y):
    return jnp.stack([y[1], -jnp.sin(y[0]) - 0.3 * y[1]])


data_key, model_key, order_key = jax.random.split(jax.random.key(0), 3)
ts = jnp.linspace(0, 5, 50)
starts = jax.random.uniform(data_key, (512, 2), minval=-1, maxval=1)
paths = jax.vmap(lambda y0: integrate(oscillator, ts, y0, diffrax.ConstantStepSize()))(starts)

model = NeuralODE(model_key)
optimizer = optax.adabelief(3e-3)
state = optimizer.init(eqx.filter(model, eqx.is_inexact_array))


@eqx.filter_value_and_grad
def loss_and_gradient(model, batch):
    return jnp.mean((jax.vmap(model, in_axes=(None, 0))(ts, batch[:, 0]) - batch) ** 2)


@eqx.filter_jit
def step(model, state, batch):
    loss, gradient = loss_and_gradient(model, batch)
    updates, state = optimizer.update(gradient, state)
    return eqx.apply_updates(model, updates), state, loss


for epoch, key in enumerate(jax.random.split(order_key, 6)):
    losses = []
    for rows in jax.random.permutation(key, len(paths)).reshape(-1, 32):
        model, state, loss = step(model, state, paths[rows])
        losses.append(loss.item())
    print(f"epoch {epoch}, loss {sum(losses) / len(losses):.5f}")
