"""A bootstrap particle filter in plain JAX scores eight stochastic volatility models at once."""

import jax
import jax.numpy as jnp
from jax.scipy.special import logsumexp
from jax.scipy.stats import norm

DAYS, PARTICLES, SHOCK = 250, 1000, 0.3


def simulate(key, persistence):
    def day(volatility, key):
        shock, noise = jax.random.normal(key, (2,))
        volatility = persistence * volatility + SHOCK * shock
        return volatility, jnp.exp(volatility / 2) * noise

    return jax.lax.scan(day, 0.0, jax.random.split(key, DAYS))[1]


def log_likelihood(key, persistence, returns):
    def day(particles, inputs):
        key, observed = inputs
        move_key, resample_key = jax.random.split(key)
        particles = persistence * particles + SHOCK * jax.random.normal(move_key, (PARTICLES,))
        log_weights = norm.logpdf(observed, scale=jnp.exp(particles / 2))
        particles = jax.random.choice(resample_key, particles, (PARTICLES,), p=jax.nn.softmax(log_weights))
        return particles, logsumexp(log_weights) - jnp.log(PARTICLES)

    return jax.lax.scan(day, jnp.zeros(PARTICLES), (jax.random.split(key, DAYS), returns))[1].sum()


score = jax.jit(jax.vmap(log_likelihood, in_axes=(0, 0, None)))
returns = simulate(jax.random.key(0), 0.95)
candidates = jnp.linspace(0.8, 0.99, 8)
for trial in range(6):
    scores = score(jax.random.split(jax.random.key(trial + 1), len(candidates)), candidates, returns)
    print(f"trial {trial}, best log likelihood {scores.max():.2f}")
