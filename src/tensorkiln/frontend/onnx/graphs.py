"""Graphs and functions in plain Python: the nodes that their outputs need, each after its inputs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx

from tensorkiln.frontend.onnx.tensors import DamagedError


@dataclass(frozen=True, eq=False)
class Node:
    kind: str  # The op type, after its domain unless that is ONNX's own.
    inputs: Sequence[str]  # An empty name is one that is left out.
    outputs: Sequence[str]  # Here too one that nothing uses.
    graphs: dict[str, Graph]  # By attribute.
    reads: Sequence[str]  # The inputs, and what its graphs use from outside.
    proto: onnx.NodeProto

    @property
    def label(self) -> str:
        if self.proto.name:
            return f"node {printable(self.proto.name)} ({printable(self.kind)})"
        return f"the {printable(self.kind)} node of {printable(next(filter(None, self.outputs), ''))}"


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: Sequence[str]
    outputs: Sequence[str]
    nodes: Sequence[Node]
    initializers: Sequence[onnx.TensorProto | onnx.SparseTensorProto]
    captures: Sequence[str]


def printable(name: str) -> str:
    """For a message, in which braces would stand for sizes."""
    return (name if isinstance(name, str) and name.isprintable() else ascii(name)).replace("{", "(")


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def name_of(tensor: Any) -> str:
    return str(tensor.values.name if isinstance(tensor, onnx.SparseTensorProto) else tensor.name)


def read_graph(proto: onnx.GraphProto | onnx.FunctionProto) -> Graph:
    inputs, outputs = ([getattr(x, "name", x) for x in side] for side in (proto.input, proto.output))
    own = [*proto.initializer, *proto.sparse_initializer] if isinstance(proto, onnx.GraphProto) else []
    nodes = _needed(list(map(_read_node, proto.node)), outputs)
    used = dict.fromkeys([*(name for node in nodes for name in node.reads), *outputs])
    defined = {"", *inputs, *map(name_of, own), *(name for node in nodes for name in node.outputs)}
    own = [x for x in own if name_of(x) in used]
    nodes = [replace(node, outputs=[x if x in used else "" for x in node.outputs]) for node in nodes]
    return Graph(inputs, outputs, nodes, own, [name for name in used if name not in defined])


def _read_node(proto: onnx.NodeProto) -> Node:
    if not isinstance(proto.op_type, str) or not isinstance(proto.domain, str):
        raise DamagedError(f"the type of the node {proto.name!r} is no text")
    graphs = {x.name: read_graph(x.g) for x in proto.attribute if x.HasField("g")}
    inputs, domain = list(proto.input), domain_of(proto.domain)
    reads = [*filter(None, inputs), *(name for graph in graphs.values() for name in graph.captures)]
    kind = f"{domain}.{proto.op_type}" if domain else proto.op_type
    return Node(kind, inputs, list(proto.output), graphs, reads, proto)


def _needed(nodes: Sequence[Node], outputs: Sequence[str]) -> list[Node]:
    """In the file's order where that is a valid one, since it keeps lives short."""
    makers: dict[str, Node] = {}
    for node in nodes:
        for name in filter(None, node.outputs):
            if name in makers:
                raise DamagedError(f"two nodes give the value {name!r}")
            makers[name] = node
    live = set(_in_order([makers[name] for name in outputs if name in makers], makers))
    return list(_in_order([node for node in nodes if node in live], makers))


def _in_order(roots: Sequence[Node], makers: dict[str, Node]) -> Iterator[Node]:
    is_done: dict[Node, bool] = {}
    pending = [(node, False) for node in reversed(roots)]
    while pending:
        node, is_ready = pending.pop()
        if is_ready:
            is_done[node] = True
            yield node
        elif node not in is_done:
            is_done[node] = False
            pending += [(node, True), *((makers[name], False) for name in node.reads if name in makers)]
        elif not is_done[node]:
            raise DamagedError(f"{node.label} depends on its own output")
