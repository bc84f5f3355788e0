"""From a module to plans: one for each entry in each family of targets, all over one block of constants."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tensorkiln.artifact.model import Constants
from tensorkiln.base.families import TargetFamily
from tensorkiln.base.options import Precision
from tensorkiln.base.signature import ArraySpec, EntrySpec, Signature
from tensorkiln.frontend.ops.tensor import part_type
from tensorkiln.fusion.fuse import fuse
from tensorkiln.ir.contents import Array
from tensorkiln.ir.graph import Graph, Prepared, Type, Value
from tensorkiln.ir.graph_builder import GraphBuilder
from tensorkiln.ir.index import bounds
from tensorkiln.ir.module import Module, Program, graphs_of, map_graphs
from tensorkiln.ir.plan import Plan
from tensorkiln.ir.printing import print_program
from tensorkiln.ir.verifying import verify_graph, verify_plan
from tensorkiln.passes.narrow_products import Narrower
from tensorkiln.passes.optimize import finish, narrow, simplify, stream_attention
from tensorkiln.passes.packing import Packer
from tensorkiln.passes.rewriting import Rule
from tensorkiln.passes.set_up import bind_weights
from tensorkiln.passes.symmetric_products import mirror_products
from tensorkiln.passes.transposed_weights import TransposeSharer
from tensorkiln.passes.weights import WeightStore
from tensorkiln.passes.winograd import use_winograd
from tensorkiln.pipeline.dumping import dump_program, part_folder
from tensorkiln.planning.arena import aligned
from tensorkiln.planning.constants import Pool
from tensorkiln.planning.joining import join_plans
from tensorkiln.planning.plan_memory import plan_memory


class FamilyPlans(NamedTuple):
    plans: tuple[Plan, ...]  # For each entry, and then for the set-up, if there are external weights.
    prepared: tuple[int, ...]  # As in `Variant`.


class LoweredModule(NamedTuple):
    families: dict[TargetFamily, FamilyPlans]
    constants: Constants
    initial: tuple[int | None, ...]  # As in `Artifact`.
    text: str  # The first family's graphs, for people.


def lower_module(
    module: Module,
    families: Sequence[TargetFamily],
    dump_dir: Path | None = None,
    precision: Precision | None = None,
) -> LoweredModule:
    # A lone entry keeps the copies that it was given, since each can then be packed.
    sharing = [TransposeSharer()] if len(module.entries) > 1 else []
    simplified = [map_graphs(x.program, lambda graph: simplify(graph, *sharing)) for x in module.entries]
    # Weights lie in the file once, so every family reads the panels that any of them wants.
    packed, pool = WeightStore(max(family.panel_bytes for family in families)), Pool()
    drafts: dict[TargetFamily, tuple[list[Plan], list[Prepared]]] = {}
    text = ""
    for family in families:
        programs, prepared = _finish(module, simplified, family, packed, precision or Precision())
        folder = dump_dir and (dump_dir / family.name if drafts else dump_dir)
        imported = [*(entry.program for entry in module.entries), *programs[-1:]]
        plans = [
            plan_program(program, family, folder and part_folder(folder, module.outline, n), imported[n])
            for n, program in enumerate(programs)
        ]
        plans[: len(simplified)] = map(_with_state_in_place, plans, module.outline.entries)
        for plan in plans:
            pool.add_all(plan)
        drafts[family], text = (plans, prepared), text or _describe(programs)
    initial = tuple(None if x is None else pool.add(_as_bytes(x)) for x in module.initial)
    lowered = {}
    for family, (plans, prepared) in drafts.items():
        offsets = [bounds(aligned(pool.nbytes))[1]] if module.outline.weights else []
        for op in prepared:
            offsets.append(bounds(aligned(offsets[-1] + op.nbytes))[1])
        places = dict(zip(prepared, offsets, strict=False))
        lowered[family] = FamilyPlans(tuple(pool.moved(plan, places) for plan in plans), tuple(offsets))
    pieces = tuple((offset, _as_bytes(array).data) for offset, array in pool.placed.values())
    return LoweredModule(lowered, Constants(pool.nbytes, pieces), initial, text)


def _finish(
    module: Module,
    simplified: Sequence[Program],
    family: TargetFamily,
    packed: WeightStore,
    precision: Precision,
) -> tuple[list[Program], list[Prepared]]:
    """The entries' programs and then the set-up's; and what the set-up gives, in order."""
    set_up = GraphBuilder()
    programs: list[Program] = []
    prepared: list[Prepared] = []

    def finish_entries(*weights: Value) -> list[Value]:
        bound = [
            map_graphs(program, partial(bind_weights, weights=[weights[n] for n in own], set_up=set_up))
            if own
            else program
            for program, (_, own) in zip(simplified, module.entries, strict=True)
        ]
        bound = [map_graphs(x, stream_attention) for x in bound]
        narrower = Narrower(
            (graph for x in bound for graph in graphs_of(x)), family, precision, packed, set_up
        )
        bound = [map_graphs(program, partial(narrow, narrower=narrower)) for program in bound]
        if family.uses_winograd:
            bound = [map_graphs(x, partial(use_winograd, weights=packed, set_up=set_up)) for x in bound]
        packer = Packer((graph for program in bound for graph in graphs_of(program)), family, packed, set_up)
        rules: list[Rule] = [mirror_products, packer] if family.skips_masked_sums else [packer]
        programs.extend(map_graphs(program, lambda graph: finish(graph, *rules)) for program in bound)
        ops = (node.op for program in programs for graph in graphs_of(program) for node in graph.body.nodes)
        prepared.extend(dict.fromkeys(op for op in ops if isinstance(op, Prepared)))
        return [op.value for op in prepared]

    body = set_up.region([_type_of(weight.spec) for weight in module.outline.weights], finish_entries)
    if module.outline.weights:
        programs.append(finish(simplify(Graph(Signature("set-up", (), ()), body))))
    return programs, prepared


def plan_program(
    program: Program, family: TargetFamily, dump_dir: Path | None = None, imported: Program | None = None
) -> Plan:
    plans, refusals = [], {}
    for graph in graphs_of(program):
        verify_graph(graph)
        calls, refusals[graph] = fuse(graph, family)
        plans.append(plan_memory(graph, calls))
    verify_plan(plan := join_plans(program, plans))
    if dump_dir:
        dump_program(dump_dir, imported or program, program, refusals, plan)
    return plan


def _with_state_in_place(plan: Plan, entry: EntrySpec) -> Plan:
    """State may be written only over itself, and no result over state."""
    first, results = len(entry.signature.arguments), len(entry.signature.results)
    own = [first + entry.reads.index(state) for state in entry.writes]
    overwritable = (
        tuple(x for x in donors if (x < first if number < results else x == own[number - results]))
        for number, donors in enumerate(plan.overwritable)
    )
    return replace(plan, overwritable=tuple(overwritable)) if entry.reads else plan


def _type_of(spec: ArraySpec) -> Type:
    return Type(
        part_type(spec.dtype), (*(size or 0 for size in spec.shape or ()), *[2] * spec.dtype.is_complex)
    )


def _as_bytes(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _describe(programs: Sequence[Program]) -> str:
    if len(programs) == 1:
        return print_program(programs[0])
    return "".join(f"{program.signature.name!a}\n{print_program(program)}" for program in programs)
