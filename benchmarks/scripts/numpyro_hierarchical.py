"""NUTS on a regression with an intercept and a slope for each of 40 groups."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

GROUPS, ROWS = 40, 1000

rng = np.random.default_rng(0)
group = rng.integers(GROUPS, size=ROWS)
x = rng.normal(size=ROWS)
y = rng.normal(3, 1, GROUPS)[group] + rng.normal(-1, 0.5, GROUPS)[group] * x + rng.normal(0, 0.8, ROWS)


def model(group, x, y=None):
    mean_intercept = numpyro.sample("mean_intercept", dist.Normal(0, 10))
    intercept_scale = numpyro.sample("intercept_scale", dist.HalfNormal(5))
    mean_slope = numpyro.sample("mean_slope", dist.Normal(0, 10))
    slope_scale = numpyro.sample("slope_scale", dist.HalfNormal(5))
    noise = numpyro.sample("noise", dist.HalfNormal(5))
    with numpyro.plate("groups", GROUPS):
        intercept = numpyro.sample("intercept", dist.Normal(mean_intercept, intercept_scale))
        slope = numpyro.sample("slope", dist.Normal(mean_slope, slope_scale))
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", dist.Normal(intercept[group] + slope[group] * x, noise), obs=y)


mcmc = MCMC(NUTS(model), num_warmup=500, num_samples=500)
for batch in range(6):
    mcmc.run(jax.random.key(batch), group, x, y)
    mcmc.post_warmup_state = mcmc.last_state  # the next run continues this chain
    print(f"batch {batch}, mean intercept {mcmc.get_samples()['mean_intercept'].mean():.4f}")
