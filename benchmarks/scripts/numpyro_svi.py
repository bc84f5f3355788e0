"""Variational inference for a logistic regression with a horseshoe prior."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal

ROWS, FEATURES = 2000, 50

rng = np.random.default_rng(0)
x = jnp.asarray(rng.normal(size=(ROWS, FEATURES)))
y = jnp.asarray(rng.random(ROWS)) < jax.nn.sigmoid(2 * x[:, 0] - x[:, 1] + 0.5 * x[:, 2])


def model(x, y=None):
    overall = numpyro.sample("overall", dist.HalfCauchy(1))
    with numpyro.plate("features", FEATURES):
        local = numpyro.sample("local", dist.HalfCauchy(1))
        unscaled = numpyro.sample("unscaled", dist.Normal(0, 1))
    bias = numpyro.sample("bias", dist.Normal(0, 5))
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", dist.Bernoulli(logits=x @ (overall * local * unscaled) + bias), obs=y)


svi = SVI(model, AutoNormal(model), numpyro.optim.Adam(0.005), Trace_ELBO())
state = svi.init(jax.random.key(0), x, y)
update = jax.jit(svi.update)  # svi.run would compile again for each epoch
for epoch in range(6):
    losses = []
    for _ in range(1000):
        state, loss = update(state, x, y)
        losses.append(float(loss))
    print(f"epoch {epoch}, loss {np.mean(losses):.2f}")
