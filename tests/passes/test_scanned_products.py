import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tensorkiln.ir import graph as g
from tests.support.levels import ops_in, optimized
from tests.support.simulation import assert_same, whole
from tests.support.targets import build, cpu_and_gpu


def products_in_loop(function, *arguments):
    (loop,) = (x for x in optimized(function, *arguments).body.nodes if isinstance(x.op, g.While))
    return ops_in(loop.regions[1])["dot"]


@cpu_and_gpu
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("subscripts", "step"), [("bk,kn->bn", (3, 20)), ("k,kn->n", (20,)), ("kb,kn->nb", (20, 3))]
)
def test_the_inputs_of_all_steps_are_multiplied_first(target, reverse, subscripts, step):
    inputs, matrix = whole(11, *step), whole(20, 30, seed=1)
    products = np.stack([np.einsum(subscripts, x, matrix) for x in inputs])

    def run(inputs, matrix):
        def trip(total, x):
            return jnp.abs(total) - jnp.einsum(subscripts, x, matrix), None

        return lax.scan(trip, jnp.zeros_like(products[0]), inputs, reverse=reverse)[0]

    assert products_in_loop(run, inputs, matrix) == 0
    wanted = np.zeros_like(products[0])
    for product in products[:: -1 if reverse else 1]:
        wanted = np.abs(wanted) - product
    assert_same(build(run, inputs, matrix, target=target)(inputs, matrix), [wanted])


def test_not_if_the_matrix_changes_or_few_steps_are_read_or_the_results_are_large():
    def changing(inputs, matrix):
        return lax.scan(lambda matrix, x: (matrix + (x @ matrix)[0], None), matrix, inputs)[0]

    def reading(trips):
        return lambda inputs, matrix: lax.fori_loop(0, trips, lambda n, y: y + inputs[n] @ matrix, matrix[:3])

    small, matrix = np.zeros((100, 3, 20), "f4"), np.zeros((20, 3000), "f4")
    assert products_in_loop(changing, small, matrix) == 1
    assert [products_in_loop(reading(trips), small, matrix) for trips in (100, 20)] == [0, 1]
    assert products_in_loop(reading(100), small[..., :4], matrix[:4]) == 1
    assert products_in_loop(reading(1000), np.zeros((1000, 3, 20), "f4"), matrix) == 1
