"""A thousand predator-prey systems, each solved with its own adaptive steps."""

import diffrax
import jax
import jax.numpy as jnp


def lotka_volterra(t, y, rates):
    prey, predators = y
    birth, predation, death, growth = rates
    return birth * prey - predation * prey * predators, growth * prey * predators - death * predators


def solve(rates):
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(lotka_volterra),
        diffrax.Tsit5(),
        t0=0,
        t1=140,
        dt0=0.1,
        y0=(10.0, 10.0),
        args=rates,
        saveat=diffrax.SaveAt(ts=jnp.linspace(0, 140, 200)),
        stepsize_controller=diffrax.PIDController(rtol=1e-5, atol=1e-5),
    )
    return solution.ys


solve_all = jax.jit(jax.vmap(solve))
typical = jnp.array([0.1, 0.02, 0.4, 0.02])
for trial, key in enumerate(jax.random.split(jax.random.key(0), 6)):
    prey, predators = solve_all(typical * jnp.exp(0.2 * jax.random.normal(key, (1000, 4))))
    print(f"trial {trial}, mean peak of prey {prey.max(axis=1).mean():.4f}")
