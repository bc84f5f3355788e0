"""Walks a model's graphs and functions, applying a rule to each node, and collects all refusals."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import onnx

from tensorkiln.frontend.onnx.graphs import Graph, Node, domain_of, name_of, read_graph
from tensorkiln.frontend.onnx.known import Known
from tensorkiln.frontend.onnx.rules import REFUSED, RULES
from tensorkiln.frontend.onnx.schemas import NEWEST, Schema, find_schema
from tensorkiln.frontend.onnx.table import DEPENDS_ON_DATA, Op, Rule, require
from tensorkiln.frontend.onnx.tensors import DamagedError, read_array
from tensorkiln.frontend.ops.tensor import Tensor, flatten, from_array
from tensorkiln.frontend.reading import limits
from tensorkiln.frontend.refusals import UnsupportedError
from tensorkiln.frontend.shapes.checked_builder import CheckedBuilder
from tensorkiln.ir import graph as g
from tensorkiln.ir.verifying.graph import verify_op
from tensorkiln.ir.verifying.rules import Broken

# How a rule fails on ranks, lengths and attributes that ONNX does not allow. Schemas do not state those.
_MISFITS = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, AssertionError, Broken)
_NO_RULE = "there is no rule for this op; export the model without it, or define it as a function"


class Missing(NamedTuple):
    """Stands for what a refused node would have given."""

    is_data: bool  # Rather than a size.


class _AlreadyRefusedError(Exception):
    pass


Item: TypeAlias = Tensor | Missing | None  # None for an optional input that a function was not given.


@dataclass(frozen=True)
class _Scope:
    values: MutableMapping[str, Item]
    opsets: Mapping[str, int]
    attributes: Mapping[str, onnx.AttributeProto] = field(default_factory=dict)  # Of the function's call.
    caller: str = ""  # The node that called the function, for messages.
    is_standard: bool = False  # The function is ONNX's own.
    depth: int = 0


class Translator:
    def __init__(self, builder: CheckedBuilder, model: onnx.ModelProto) -> None:
        self.refusals: list[str] = []
        self._builder, self._known, self._opsets = builder, Known(builder.sizes), _opsets(model.opset_import)
        self._functions = {(domain_of(x.domain), x.name, x.overload): x for x in model.functions}
        self._bodies: dict[bytes, Graph] = {}
        self._verified: set[g.Node] = set()
        self._count = 0

    def run_main(self, graph: Graph, values: Mapping[str, Item]) -> list[Item]:
        results = self._run(graph, _Scope(dict(values), self._opsets))
        if any(x is None for x in results):
            raise DamagedError("a function leaves one of the outputs out")
        return results

    def _run(self, graph: Graph, scope: _Scope) -> list[Item]:
        self._count += len(graph.nodes)
        if scope.depth > limits.REGION_DEPTH or self._count > limits.OPS:
            raise DamagedError(
                f"its graphs and functions nest more than {limits.REGION_DEPTH} deep, "
                f"or expand to more than {limits.OPS:,} nodes"
            )
        for tensor in graph.initializers:
            if name_of(tensor) in graph.inputs and scope.depth:
                continue
            try:
                if isinstance(tensor, onnx.SparseTensorProto):
                    raise UnsupportedError("it is sparse; store it as a dense tensor")
                scope.values[tensor.name] = from_array(self._builder, read_array(tensor))
            except UnsupportedError as error:
                self._refuse(f"the initializer {name_of(tensor)!r}", error)
                scope.values[name_of(tensor)] = Missing(False)
        for node in graph.nodes:
            for name in node.reads:
                if name not in scope.values:
                    raise DamagedError(f"{node.label} reads {name!r}, which nothing gives")
            scope.values.update(zip(node.outputs, self._node(node, scope), strict=False))
        if absent := [name for name in graph.outputs if name not in scope.values and not scope.is_standard]:
            raise DamagedError(f"nothing gives the output {absent[0]!r}")
        return [scope.values.get(name) for name in graph.outputs]

    def _refuse(self, place: str, error: object) -> None:
        self.refusals.append(str(error) if str(error).startswith(place) else f"{place}: {error}")

    def _node(self, node: Node, scope: _Scope) -> Sequence[Item]:
        inputs = [scope.values[name] if name else None for name in node.inputs]
        place = scope.caller if scope.is_standard else node.label + (scope.caller and f" in {scope.caller}")
        self._builder.sizes.place = place
        try:
            results = self._translate(node, inputs, scope, place)
            is_whole = all(
                n < len(results) and results[n] is not None for n, x in enumerate(node.outputs) if x
            )
            require(is_whole, "one of its optional outputs is not supported")
            return results
        except UnsupportedError as error:
            self._refuse(place, error)
        except _MISFITS as error:
            given = ", ".join(f"{x.dtype.numpy_name}{list(x.shape)}" for x in inputs if isinstance(x, Tensor))
            self._refuse(place, f"its attributes and its inputs ({given}) do not fit together: {error}")
        except _AlreadyRefusedError:
            for graph in node.graphs.values():  # Each may hold refusals of its own.
                self._run(graph, _within(scope, dict.fromkeys(graph.inputs, Missing(False))))
        is_data = node.kind not in ("Shape", "Size") and any(map(self._is_data, inputs))
        return [Missing(is_data)] * len(node.outputs)

    def _is_data(self, x: Item) -> bool:
        if not isinstance(x, Tensor):
            return x is not None and x.is_data
        pending, seen = [x.value], {x.value}
        for value in pending:
            if value.node is None:
                return True
            pending += (new := set(value.node.inputs()) - seen)
            seen |= new
        return False

    def _translate(self, node: Node, items: list[Item], scope: _Scope, place: str) -> Sequence[Item]:
        proto, domain = node.proto, domain_of(node.proto.domain)
        attributes = dict(_resolved(proto.attribute, scope.attributes))
        inner = replace(scope, caller=place, depth=scope.depth + 1)
        if not scope.is_standard and (local := self._functions.get((domain, proto.op_type, proto.overload))):
            return self._call(local, items, {x.name: x for x in local.attribute_proto} | attributes, inner)
        require(node.kind not in REFUSED, REFUSED.get(node.kind, ""))
        require(domain in scope.opsets, f"the model imports no opset for the domain {domain!r}")
        schema = find_schema(proto.op_type, domain, scope.opsets[domain])
        found = None if schema and schema.version > NEWEST else RULES.get(node.kind)
        require(found or (schema and schema.has_definition), _NO_RULE)
        if any(isinstance(scope.values[name], Missing) for name in node.reads):
            needed = [items[n] for n in found.needs if n < len(items)] if found else []
            require(not any(map(self._is_data, needed)), DEPENDS_ON_DATA)
            raise _AlreadyRefusedError
        inputs = [x if isinstance(x, Tensor) else None for x in items]
        if schema and not scope.is_standard:
            schema.check(attributes, inputs)
        whole = (schema.defaults if schema else {}) | attributes
        if found:
            return self._apply(found, self._op(node, schema, whole, scope), inputs)
        assert schema
        definition = schema.definition(node, whole, inputs)
        return self._call(definition, inputs, whole, replace(inner, is_standard=True))

    def _call(
        self, function: onnx.FunctionProto, inputs: Sequence[Item], attributes: Any, scope: _Scope
    ) -> list[Item]:
        key = function.SerializeToString()
        graph = self._bodies[key] = self._bodies.get(key) or read_graph(function)
        values = dict.fromkeys(graph.inputs) | dict(zip(graph.inputs, inputs, strict=False))
        opsets = {**scope.opsets, **_opsets(function.opset_import)}
        return self._run(graph, replace(scope, values=values, opsets=opsets, attributes=attributes))

    def _op(self, node: Node, schema: Schema | None, attributes: Mapping[str, Any], scope: _Scope) -> Op:
        decoded = {name: node.graphs.get(name) or _decoded(x) for name, x in attributes.items()}
        version, run = schema.version if schema else 1, partial(self._run_inner, scope)
        return Op(node.proto.op_type, version, decoded, node.outputs, self._builder, self._known, run)

    def _run_inner(self, scope: _Scope, graph: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
        require(len(inputs) == len(graph.inputs), f"its graph must take {len(inputs)} inputs")
        place = self._builder.sizes.place
        results = self._run(graph, _within(scope, dict(zip(graph.inputs, inputs, strict=True))))
        self._builder.sizes.place = place
        if any(isinstance(x, Missing) for x in results):
            raise _AlreadyRefusedError
        return [x for x in results if isinstance(x, Tensor)]

    def _apply(self, found: Rule, op: Op, inputs: list[Tensor | None]) -> list[Tensor | None]:
        while inputs and inputs[-1] is None:
            inputs.pop()
        given = [None if x is None else x.widened() for x in inputs] if found.is_wide else inputs
        made = found.function(op, *given)
        results: list[Tensor | None] = [made] if isinstance(made, Tensor) else list(made)
        if found.is_wide and (first := inputs[0]) is not None and first.dtype.is_float:
            results = [x.to(first.dtype) if x is not None and x.dtype.is_float else x for x in results]
        self._verify(flatten(x for x in results if x is not None))
        return results

    def _verify(self, pending: list[g.Value]) -> None:
        """Here a fault can still be laid at a node of the file."""
        for value in pending:
            require(
                limits.is_within_limits([n if isinstance(n, int) else None for n in value.shape]),
                f"it is past the limit of {limits.RANK} axes and {limits.ELEMENTS:,} elements",
            )
            if value.node and value.node not in self._verified:
                self._verified.add(value.node)
                verify_op(value.node)
                pending += [*value.operands, *(x for region in value.node.regions for x in region.results)]


def _within(scope: _Scope, parameters: dict[str, Any]) -> _Scope:
    return replace(scope, values=ChainMap(parameters, scope.values), depth=scope.depth + 1)


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(x.domain): x.version for x in imports}


def _resolved(attributes: Iterable[Any], given: Mapping[str, Any]) -> Iterable[tuple[str, Any]]:
    """In a function, an attribute may refer to one of the call, and is left out if that is."""
    for x in attributes:
        if not x.ref_attr_name or x.ref_attr_name in given:
            yield x.name, given[x.ref_attr_name] if x.ref_attr_name else x


def _decoded(attribute: onnx.AttributeProto) -> Any:
    match attribute.type:
        case attribute.STRING:
            return attribute.s.decode(errors="replace")
        case attribute.STRINGS:
            return [x.decode(errors="replace") for x in attribute.strings]
        case attribute.TENSOR:
            return read_array(attribute.t)
        case attribute.GRAPH:
            return read_graph(attribute.g)
    return onnx.helper.get_attribute_value(attribute)
