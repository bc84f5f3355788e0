"""Tells the changes in place that nothing can observe, as in `relu_`, from those that need rewriting."""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch

_KEEPS_STATISTICS = ("batch_norm", "instance_norm", "native_batch_norm", "_batch_norm_impl_index")
_RUNNING_MEAN, _IS_LEARNING = 3, 5  # Among the arguments of those ops.


@functools.cache
def pure_twin(op: Any) -> Any:
    """The op that returns what this one leaves in its first argument; or None."""
    if not op._schema.is_mutable:
        return op
    name, (first, *others) = op.overloadpacket.__name__, op._schema.arguments
    if op.namespace != "aten" or not first.is_write or any(x.is_write for x in others):
        return None
    pure = "__" + name[3:] if name.startswith("__i") else name[:-1] if name.endswith("_") else ""
    packet = getattr(torch.ops.aten, "alias" if pure == "requires_grad" else pure or "-", None)
    twins = (getattr(packet, overload) for overload in (packet.overloads() if packet else ()))
    return next((x for x in twins if pure == "requires_grad" or _types(x) == _types(op)), None)


def _types(op: Any) -> list[str]:
    return [str(argument.type) for argument in op._schema.arguments]


def is_effectively_pure(module: Any) -> bool:
    """Whether each op that changes a tensor, at any depth, is the last to see any view of its memory."""
    graphs = [x.graph for x in module.modules() if isinstance(x, torch.fx.GraphModule)]
    return all(map(_is_effectively_pure, graphs))


def _is_effectively_pure(graph: Any) -> bool:
    places = {node: place for place, node in enumerate(graph.nodes)}
    sharers: dict[Any, list[Any]] = {}  # Nodes that may share memory have the same list.
    for node, place in places.items():
        op = node.target
        if isinstance(op, torch._ops.OpOverload):
            is_norm = op.overloadpacket.__name__ in _KEEPS_STATISTICS
            if is_norm and node.args[_IS_LEARNING] and node.args[_RUNNING_MEAN] is not None:
                return False
            if op._schema.is_mutable and torch.Tag.inplace_view not in op.tags:
                if pure_twin(op) is None or not isinstance(node.args[0], torch.fx.Node):
                    return False
                seen = sharers[node.args[0]]
                if any(x.op != "call_function" or any(places[y] > place for y in x.users) for x in seen):
                    return False
            elif pure_twin(op) is None:
                return False
        elif op is torch.ops.higher_order.wrap_with_autocast and node.args[2]:
            return False  # Only PyTorch's rewriting says which operands it rounds.
        group = [node]
        for viewed in _may_view(node):
            group, other = sorted((group, sharers[viewed]), key=len, reverse=True)
            if other is not group:
                group += other
                sharers.update(dict.fromkeys(other, group))
        sharers[node] = group
    return True


def _may_view(node: Any) -> list[Any]:
    op = node.target
    if not isinstance(op, torch._ops.OpOverload):
        is_container = op is operator.getitem or isinstance(op, torch._ops.HigherOrderOperator)
        return list(node.all_input_nodes) if is_container else []
    is_declared = any(result.alias_info for result in op._schema.returns)
    may_pass_on = torch.Tag.maybe_aliasing_or_mutating in op.tags and "norm" not in op.__name__
    is_view = is_declared or may_pass_on or op is torch.ops.aten.type_as.default
    return list(node.all_input_nodes[:1]) if is_view else []
