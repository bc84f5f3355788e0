"""The front end's entry point: sources in, and a Module out, with state and weights matched by name."""

from __future__ import annotations

import gc
from collections.abc import Sequence
from dataclasses import replace

from tensorkiln.base.errors import CompileError
from tensorkiln.base.names import quoted, without_positions
from tensorkiln.base.signature import EntrySpec, Outline, Signature
from tensorkiln.frontend.models import import_model
from tensorkiln.frontend.reading.roles import Roles
from tensorkiln.frontend.reading.source import EntrySource, Held
from tensorkiln.frontend.state import StateTable
from tensorkiln.frontend.weights import WeightTable
from tensorkiln.ir.graph import Graph, Value
from tensorkiln.ir.module import Entry, Module, Program

_DROPPED = "; an export drops the names of unused arguments, unless jax.jit has keep_unused=True"


def import_module(sources: Sequence[EntrySource], roles: Roles) -> Module:
    builder = _Builder(sources, roles)
    specs, entries = zip(*map(builder.entry, sources), strict=True)
    choices = quoted(list(dict.fromkeys(builder.names))) + _DROPPED * builder.has_dropped_names
    has_own = any(x.is_weight for each in sources for x in each.source.held)
    builder.weights.check_found(builder.names, choices, has_own)
    initial = builder.state.initial_values(choices)
    return Module(Outline(specs, tuple(builder.state.specs), *builder.weights.finish()), entries, initial)


def _import(given: EntrySource, lifted: Sequence[int]) -> Program:
    source = given.source
    if source.model is not None:
        if given.function not in (None, "main"):
            raise CompileError(f"{source.name} has no function {given.function!r}")
        return import_model(source, source.model, given.shapes, lifted)
    if given.shapes.check_indices:
        raise CompileError("check_indices is for PyTorch and ONNX; StableHLO says what any index means")
    from tensorkiln.frontend.importer import import_graph  # Other sources need no jaxlib.

    return import_graph(source, given.function, given.shapes, lifted)


class _Builder:
    def __init__(self, sources: Sequence[EntrySource], roles: Roles) -> None:
        self.state, self.weights = StateTable(roles), WeightTable(roles)
        self.names: list[str] = []  # Of all that could be state or a weight.
        self.has_dropped_names = False
        self._roles = roles
        self._changed = {name for each in sources for name in each.source.changes}
        self._needs_prefixes = self._weights_clash(sources)

    def entry(self, given: EntrySource) -> tuple[EntrySpec, Entry]:
        source = given.source
        lifted = [n for n, held in enumerate(source.held) if self._state_name(held) or self._is_weight(held)]
        is_large = source.is_large
        program = _import(given, lifted)
        if is_large:
            gc.collect()  # Frees MLIR's module and its copy of the weights, before packing makes another.
        name = given.name or program.signature.name
        arguments, results = program.signature.arguments, program.signature.results
        own = len(arguments) - len(lifted)
        self.names += [x.name for x in arguments if x.name] + [x for held in source.held for x in held.names]
        self.has_dropped_names |= any(not arguments[position].name for position, _ in source.unused)

        # Each of these goes from a position in the program.
        states: dict[int, int] = {}
        weights: dict[int, Sequence[str]] = {}
        for position, spec in enumerate(arguments[:own]):
            if spec.name and self._roles.is_state(spec.name):
                if self._roles.is_weight(spec.name):
                    raise CompileError(f"{spec.name} cannot be both state and an external weight")
                states[position] = self.state.take(spec.name, spec, name)
            elif spec.name and self._roles.is_weight(spec.name):
                weights[position] = [spec.name]
        for position, number in enumerate(lifted, own):
            held, data = source.held[number], source.constants[number]
            if state := self._state_name(held):
                states[position] = self.state.take(state, arguments[position], name, data)
            else:
                weights[position] = self._weight_names(held, name)
        self.weights.allow([x for each in weights.values() for x in each])
        for held in source.held if self._roles.all_own_weights or self._roles.weights else ():
            if held.is_weight and self._state_name(held):
                self.weights.allow(self._weight_names(held, name))
        written = [self._state_written(x.name) if x.name else None for x in results]
        written[len(results) - len(source.changes) :] = source.changes
        writes = {n: self.state.give(state, results[n], name) for n, state in enumerate(written) if state}

        signature = Signature(
            name,
            tuple(x for n, x in enumerate(arguments) if n not in states and n not in weights),
            tuple(x for n, x in enumerate(results) if n not in writes),
        )
        names = [x.name for x in signature.arguments]
        updates = tuple(names.index(x) for x in source.updates if x in names)
        if not (states or weights or writes):
            return EntrySpec(signature, updates=updates), Entry(replace(program, signature=signature))
        if not isinstance(program, Graph):
            raise CompileError(
                f"{name!r} has state or weights, so it needs its arguments' shapes: give --shape"
            )
        for what, positions in (("arguments", states.values()), ("results", writes.values())):
            if len(set(positions)) < len(positions):
                raise CompileError(f"two {what} of {name!r} have the name of one state")
        outside, entry = self._rearranged(program, signature, states, weights, writes)
        return outside._replace(updates=updates), entry

    def _rearranged(
        self,
        graph: Graph,
        signature: Signature,
        states: dict[int, int],
        weights: dict[int, Sequence[str]],
        writes: dict[int, int],
    ) -> tuple[EntrySpec, Entry]:
        """In the order that `Entry` has, and without the state and the weights that it has no use for."""
        body, specs = graph.body, graph.signature.arguments
        old = {state: body.parameters[position] for position, state in states.items()}
        new = {state: body.results[n] for n, state in writes.items() if body.results[n] is not old.get(state)}
        results = (*(x for n, x in enumerate(body.results) if n not in writes), *new.values())
        used = {*results, *(x for node in body.nodes for x in node.inputs())}
        old = {state: Value(x.type, None, 0) for state, x in new.items()} | old
        old = {state: x for state, x in sorted(old.items()) if state in new or x in used}
        needed = [position for position in weights if body.parameters[position] in used]
        visible = (x for n, x in enumerate(body.parameters) if n not in states and n not in weights)
        parameters = (*visible, *old.values(), *(body.parameters[n] for n in needed))
        whole = Signature(
            signature.name,
            (*signature.arguments, *(self.state.specs[x] for x in old), *(specs[n] for n in needed)),
            (*signature.results, *(self.state.specs[x] for x in new)),
        )
        graph = replace(graph, signature=whole, body=replace(body, parameters=parameters, results=results))
        numbers = tuple(self.weights.take(weights[n], specs[n], signature.name) for n in needed)
        return EntrySpec(signature, tuple(old), tuple(new)), Entry(graph, numbers)

    def _state_written(self, result: str) -> str | None:
        return next(filter(self._roles.is_state, (result, without_positions(result))), None)

    def _state_name(self, held: Held) -> str | None:
        return next((x for x in held.names if x in self._changed or self._roles.is_state(x)), None)

    def _is_weight(self, held: Held) -> bool:
        is_chosen = self._roles.all_own_weights or any(map(self._roles.is_weight, held.names))
        return held.is_weight and is_chosen and not self._state_name(held)

    def _weight_names(self, held: Held, entry: str) -> list[str]:
        return [f"{entry}.{name}" if self._needs_prefixes else name for name in held.names]

    def _weights_clash(self, sources: Sequence[EntrySource]) -> bool:
        """Whether the entries are of different models, which have one name for different arrays."""
        first: dict[str, bytes | memoryview] = {}
        return any(
            first.setdefault(name, data) != data
            for each in sources
            for held, data in zip(each.source.held, each.source.constants, strict=False)
            for name in held.names
            if self._is_weight(held)
        )
