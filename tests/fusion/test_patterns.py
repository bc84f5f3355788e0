"""Equal layers are worked out once, and layers that only look equal are not."""

import jax
import jax.numpy as jnp
import numpy as np

from tensorkiln.fusion import kernels, units
from tests.support.jax_programs import run
from tests.support.levels import plan_of
from tests.support.simulation import assert_same, whole


def test_more_layers_expand_nothing_more(monkeypatch):
    calls = []
    for module, name in ((units, "_describe"), (kernels, "canonicalize")):
        original = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given, call=original: calls.append(1) or call(*given))

    def network(x, matrices):
        for matrix in matrices:
            x = jax.nn.standardize(jnp.tanh(x @ matrix))
        return x

    counts = []
    for layers in (3, 12):
        calls.clear()
        plan_of(network, whole(100, 200), [whole(200, 200)] * layers)
        counts.append(len(calls))
    assert 0 < counts[0] == counts[1]


def test_what_tells_kernels_apart():
    def each(xp, a, b, c, d, e, f, g, h):
        shared = xp.abs(g) * g.T
        return [
            a - a.T,  # Which operands are the same,
            b - c.T,
            d.T - c,  # their order,
            e[:-1] + 1,  # a view's start,
            f[1:] + 1,
            (e + f).max(0),  # a combiner,
            (d + h).min(0),
            shared,  # and what is needed outside.
            shared.sum(1),
            (xp.abs(h) * h.T).sum(1),
        ]

    arrays = [whole(20, 20, seed=seed) for seed in range(8)]
    assert_same(run(lambda *xs: each(jnp, *xs), *arrays), each(np, *arrays))
