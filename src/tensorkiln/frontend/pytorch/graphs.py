"""A graph of ATen ops as a `Model`, whether `torch.export` or `torch.compile` traced it."""

from __future__ import annotations

import hashlib
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from tensorkiln.base.signature import ArraySpec
from tensorkiln.frontend.ops.tensor import Tensor
from tensorkiln.frontend.pytorch.arrays import as_array
from tensorkiln.frontend.pytorch.decomposing import Decompositions, describe
from tensorkiln.frontend.pytorch.interpreter import Interpreter
from tensorkiln.frontend.pytorch.numbers import as_tensor
from tensorkiln.frontend.pytorch.symbols import SYMBOLIC, Symbols, as_python
from tensorkiln.frontend.pytorch.table import Noise, element_type
from tensorkiln.frontend.refusals import RefusalsError
from tensorkiln.frontend.shapes.checked_builder import CheckedBuilder
from tensorkiln.ir.index import Index

Order = Sequence[int]  # Of a tensor's axes in memory, the outermost first.


@dataclass
class AtenModel:
    module: Any
    # For each argument, the placeholder that it gives. For a size, it is an empty array of that length.
    given: Sequence[Any]
    arguments: Sequence[ArraySpec]  # With a seed after those, if the graph may draw random numbers.
    returned: Sequence[int]  # Positions among the graph's outputs.
    result_names: Sequence[str | None]
    held: Sequence[ArraySpec] = ()
    holders: Mapping[str, int] = field(default_factory=dict)  # From a placeholder to a position in `held`.
    ranges: Sequence[tuple[Any, Any, Any]] = ()  # A size, and its bounds.
    guards: Sequence[str] = ()
    # Arguments and results that are passed with their axes in another order, by position.
    argument_orders: Mapping[int, Order] = field(default_factory=dict)
    result_orders: Mapping[int, Order] = field(default_factory=dict)
    _decompositions: Decompositions = field(default_factory=Decompositions)

    def translate(self, builder: CheckedBuilder, arguments: list[Tensor], held: list[Tensor]) -> list[Tensor]:
        symbols = Symbols(builder)
        values: dict[str, Any] = {name: held[number] for name, number in self.holders.items()}
        axes: list[tuple[Any, Index, str]] = []
        for position, (node, x) in enumerate(zip(self.given, arguments, strict=False)):
            example, order = node.meta["val"], self.argument_orders.get(position, range(x.rank))
            values[node.name] = x = x.transpose([order.index(axis) for axis in range(x.rank)])
            if isinstance(example, torch.Tensor):
                pairs = enumerate(zip(example.shape, x.shape, strict=True))
                axes += [
                    (*pair, f"{node.name}_axis_{n}") for n, pair in pairs if isinstance(pair[0], SYMBOLIC)
                ]
            elif x.rank:
                values[node.name] = x.shape[0]
                axes.append((example, x.shape[0], node.name))
        symbols.bind(axes)
        for limits in self.ranges:
            symbols.require_range(*limits)
        for guard in self.guards:
            symbols.require(guard)
        inputs = [
            values[x.name] if x.name in values else symbols.value(x.meta.get("val"))
            for x in placeholders(self.module)
        ]
        noise = Noise(arguments[-1]) if len(arguments) > len(self.given) else None
        interpreter = Interpreter(builder, symbols, noise, self._decompositions)
        outputs = interpreter.run(self.module, inputs)
        if interpreter.refusals:
            raise RefusalsError(*interpreter.refusals)
        results = [as_tensor(builder, outputs[position]) for position in self.returned]
        return [x.transpose(self.result_orders.get(n, range(x.rank))) for n, x in enumerate(results)]

    def identity(self) -> bytes:
        """All that the translation depends on but the held arrays."""
        ranges = [(as_python(size), str(low), str(high)) for size, low, high in self.ranges]
        facts = [x.name for x in self.given], self.arguments, self.returned, self.result_names, self.held
        layout = self.holders, self.argument_orders, self.result_orders
        lines = [repr((torch.__version__, facts, layout, ranges, self.guards)), *_lines(self.module)]
        return "\n".join(lines).encode(errors="backslashreplace")


def placeholders(module: Any) -> list[Any]:
    return list(module.graph.find_nodes(op="placeholder"))


def outputs(module: Any) -> list[Any]:
    return list(module.graph.output_node().args[0])


def spec_of(example: Any, name: str | None) -> ArraySpec:
    if isinstance(example, SYMBOLIC):
        types = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}
        return ArraySpec(element_type(types[type(example)]), (), name)
    sizes = (
        n if isinstance(n, int) else int(n.node.expr) if n.node.expr.is_Integer else None
        for n in example.shape
    )
    return ArraySpec(element_type(example.dtype), tuple(sizes), name)


def _lines(module: Any) -> Iterator[str]:
    for node in module.graph.nodes:
        target = getattr(node.target, "__name__", node.target)
        yield repr((node, getattr(node.target, "namespace", ""), target, node.args, node.kwargs))
        yield repr(describe(node.meta.get("val")))
        if node.op == "get_attr":
            held = operator.attrgetter(node.target)(module)
            if isinstance(held, torch.Tensor):
                yield hashlib.sha256(as_array(held).tobytes()).hexdigest()
            elif isinstance(held, torch.fx.GraphModule):
                yield from _lines(held)
