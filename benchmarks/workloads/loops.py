"""Programs whose time goes into many trips of a small body."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.workloads.program import Program, Random, Workloads, linear, normal


def lstm(steps: int, batch: int, width: int, random: Random) -> Program:
    def run(input_matrix, state_matrix, bias, inputs):
        def step(state, x):
            hidden, cell = state
            admit, forget, candidate, emit = jnp.split(x @ input_matrix + hidden @ state_matrix + bias, 4, -1)
            cell = jax.nn.sigmoid(forget) * cell + jax.nn.sigmoid(admit) * jnp.tanh(candidate)
            hidden = jax.nn.sigmoid(emit) * jnp.tanh(cell)
            return (hidden, cell), hidden

        return jax.lax.scan(step, (jnp.zeros_like(inputs[0]),) * 2, inputs)

    weights = linear(random, width, 4 * width)[0], *linear(random, width, 4 * width)
    return Program(run, (*weights, normal(random, steps, batch, width)))


def kalman(size: int, steps: int, random: Random) -> Program:
    """A Kalman filter with one measurement a step, so that its update needs no solver."""

    def run(transition, process_noise, sensor, measurements):
        def step(state, measurement):
            mean, covariance = state
            mean = transition @ mean
            covariance = transition @ covariance @ transition.T + process_noise
            gain = covariance @ sensor / (sensor @ covariance @ sensor + 0.5)
            mean += gain * (measurement - sensor @ mean)
            covariance = (jnp.eye(size) - jnp.outer(gain, sensor)) @ covariance
            return (mean, covariance), mean

        return jax.lax.scan(step, (jnp.zeros(size), jnp.eye(size)), measurements)

    transition = 0.95 * np.linalg.qr(normal(random, size, size))[0]
    noise = 0.1 * np.eye(size, dtype=np.float32)
    return Program(run, (transition, noise, normal(random, size), normal(random, steps)))


def rk4_gradient(steps: int, batch: int, size: int, width: int, random: Random) -> Program:
    """The gradient of a small neural differential equation's path with respect to its weights."""
    interval = 2 / steps

    def loss(weights, start):
        (first, first_bias), (second, second_bias) = weights

        def slope(y):
            return jnp.tanh(y @ first + first_bias) @ second + second_bias

        def step(y, _):
            k1 = slope(y)
            k2 = slope(y + interval / 2 * k1)
            k3 = slope(y + interval / 2 * k2)
            k4 = slope(y + interval * k3)
            y += interval / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
            return y, y

        return jnp.mean(jax.lax.scan(step, start, length=steps)[1] ** 2)

    weights = linear(random, size, width), linear(random, width, size)
    return Program(jax.value_and_grad(loss), (weights, normal(random, batch, size)))


def heat(rows: int, columns: int, steps: int, random: Random) -> Program:
    def step(_, u):
        laplacian = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1]
        return u.at[1:-1, 1:-1].add(0.2 * laplacian)

    return Program(lambda u: jax.lax.fori_loop(0, steps, step, u), (normal(random, rows, columns),))


def sampler(size: int, moves: int, random: Random) -> Program:
    """A Metropolis chain on a Gaussian, which runs until it has accepted `moves` proposals."""

    def run(key, factor, start):
        def log_density(x):
            return -0.5 * jnp.sum((factor @ x) ** 2)

        def step(state):
            key, x, density, accepted, trips = state
            key, move_key, accept_key = jax.random.split(key, 3)
            proposal = x + jax.random.normal(move_key, (size,), jnp.float32) / size**0.5
            proposed_density = log_density(proposal)
            accept = jnp.log(jax.random.uniform(accept_key, (), jnp.float32)) < proposed_density - density
            x, density = jnp.where(accept, proposal, x), jnp.where(accept, proposed_density, density)
            return key, x, density, accepted + accept, trips + 1

        state = key, start, log_density(start), 0, 0
        return jax.lax.while_loop(lambda state: state[3] < moves, step, state)[1:]

    key = random.integers(2**32, size=2, dtype=np.uint32)
    factor = np.eye(size, dtype=np.float32) + normal(random, size, size, scale=0.3 / size**0.5)
    return Program(run, (key, factor, normal(random, size)), tolerance=1e-4, trips=moves)


def leapfrog(rows: int, features: int, steps: int, random: Random) -> Program:
    """What NUTS spends its time on: a Hamiltonian path through the posterior of a logistic regression."""
    interval = 0.05 / rows**0.5

    def run(data, labels, start, momentum):
        @jax.value_and_grad
        def potential(weights):
            logits = data @ weights
            return jnp.sum(jax.nn.softplus(logits) - labels * logits) + weights @ weights / 2

        def step(state, _):
            weights, momentum, gradient = state
            momentum -= interval / 2 * gradient
            weights += interval * momentum
            energy, gradient = potential(weights)
            momentum -= interval / 2 * gradient
            return (weights, momentum, gradient), energy + momentum @ momentum / 2

        (*end, _), energies = jax.lax.scan(step, (start, momentum, potential(start)[1]), length=steps)
        return end, energies

    data, truth = normal(random, rows, features), normal(random, features, scale=features**-0.5)
    labels = (random.logistic(size=rows) < data @ truth).astype(np.float32)
    return Program(run, (data, labels, truth, normal(random, features)), tolerance=1e-4)


WORKLOADS: Workloads = {
    "lstm/100x16x256": partial(lstm, 100, 16, 256),
    "lstm/301x1x50": partial(lstm, 301, 1, 50),
    "kalman/7x1000": partial(kalman, 7, 1000),
    "kalman/16x500": partial(kalman, 16, 500),
    "rk4_gradient/100x32x8x64": partial(rk4_gradient, 100, 32, 8, 64),
    "rk4_gradient/301x1x3x19": partial(rk4_gradient, 301, 1, 3, 19),
    "heat/512x512x50": partial(heat, 512, 512, 50),
    "heat/67x101x301": partial(heat, 67, 101, 301),
    "sampler/64x500": partial(sampler, 64, 500),
    "sampler/5x1000": partial(sampler, 5, 1000),
    "leapfrog/10000x54x63": partial(leapfrog, 10000, 54, 63),
    "leapfrog/1000x25x255": partial(leapfrog, 1000, 25, 255),
}
