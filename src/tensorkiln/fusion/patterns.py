"""What a stored node computes, apart from the values that it reads. Equal layers are worked out once."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from tensorkiln.fusion.storage import FREE, is_inlinable, is_stack, stacked_parts
from tensorkiln.ir.graph import Node, Value


class Pattern(NamedTuple):
    number: int  # Equal for nodes whose stages differ only in their `values`.
    values: list[Value]  # The results, and then all that the stage inlines or reads.


class Patterns:
    def __init__(self, stored: set[Value]) -> None:
        self._stored = stored
        self._numbers: dict[Hashable, int] = {}

    def of(self, node: Node) -> Pattern:
        parts = stacked_parts(node) if is_stack(node) else []
        roots = [part for part, _ in parts] or list(node.operands)
        roots += (x for region in node.regions for x in (*region.parameters, *region.results))
        values = list(dict.fromkeys((*node.results, *roots)))
        places = {value: place for place, value in enumerate(values)}
        key: list[Hashable] = [node.op, *(start for _, start in parts), *map(places.__getitem__, roots)]
        for place, value in enumerate(values):  # It grows meanwhile.
            key += value.dtype, value.shape
            if place < len(node.results) or not is_inlinable(value):
                continue
            if value not in self._stored or isinstance(value.op, FREE):
                key.append(value.op)
                for operand in value.operands:
                    if operand not in places:
                        places[operand] = len(values)
                        values.append(operand)
                    key.append(places[operand])
        return Pattern(self._numbers.setdefault(tuple(key), len(self._numbers)), values)
