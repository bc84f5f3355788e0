"""A JAX function at each level of the compiler."""

from collections import Counter

from tensorkiln.base.families import CPUS
from tensorkiln.ir import graph as g
from tensorkiln.ir.graph_builder import GraphBuilder
from tensorkiln.ir.module import module_of
from tensorkiln.ir.plan import Launch, walk_steps
from tensorkiln.passes.optimize import finish, simplify
from tensorkiln.passes.packing import Packer
from tensorkiln.passes.weights import WeightStore
from tensorkiln.pipeline.lowering import lower_module
from tests.support.jax_programs import graph_of, lower


def optimize(graph):
    graph = simplify(graph)
    return finish(graph, Packer([graph], CPUS, WeightStore(CPUS.panel_bytes), GraphBuilder()))


def planned(source, family=CPUS):
    return lower_module(module_of(graph_of(source)), [family]).families[family].plans[0]


def optimized(function, *arguments):
    return optimize(graph_of(lower(function, *arguments)))


def ops_in(region):
    """How often each op occurs at any depth, by its opcode or else its name in lower case."""
    ops = (node.op for node in region.walk())
    return Counter(op.opcode if isinstance(op, g.Elementwise) else type(op).__name__.lower() for op in ops)


def plan_of(function, *arguments):
    return planned(lower(function, *arguments))


def steps_of(steps, kind=Launch):
    return [step for step in walk_steps(steps) if isinstance(step, kind)]
