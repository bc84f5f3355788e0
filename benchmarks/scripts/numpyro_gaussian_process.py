"""NUTS on the kernel of a Gaussian process through 25 points, then a prediction from each draw."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS, init_to_median

rng = np.random.default_rng(0)
x = jnp.linspace(-1, 1, 25)
y = x + jnp.sin(4 * x) + 0.15 * rng.normal(size=len(x))
x_new = jnp.linspace(0, 0.6, 100)


def kernel(a, b, variance, length):
    return variance * jnp.exp(-0.5 * ((a[:, None] - b) / length) ** 2)


def covariance(x, variance, length, noise):
    return kernel(x, x, variance, length) + (noise + 1e-4) * jnp.eye(len(x))


def model(x, y):
    variance = numpyro.sample("variance", dist.LogNormal(0, 1))
    length = numpyro.sample("length", dist.LogNormal(0, 1))
    noise = numpyro.sample("noise", dist.LogNormal(-2, 1))
    numpyro.sample("y", dist.MultivariateNormal(0, covariance(x, variance, length, noise)), obs=y)


def predict(variance, length, noise):
    factor = jax.scipy.linalg.cho_factor(covariance(x, variance, length, noise))
    return kernel(x_new, x, variance, length) @ jax.scipy.linalg.cho_solve(factor, y)


mcmc = MCMC(NUTS(model, init_strategy=init_to_median), num_warmup=300, num_samples=300)
for batch in range(6):
    mcmc.run(jax.random.key(batch), x, y)
    mcmc.post_warmup_state = mcmc.last_state  # the next run continues this chain
    predictions = jax.vmap(predict)(**mcmc.get_samples())
    print(f"batch {batch}, mean prediction {predictions.mean():.4f}")
