"""Recognises a tensor that is only a cheap function of much smaller ones, as a quantised weight is."""

from __future__ import annotations

from tensorkiln.ir import graph as g
from tensorkiln.ir.graph import Value
from tensorkiln.ir.index import estimate
from tensorkiln.ir.opcodes import OPCODES

_VIEWS = (g.Reshape, g.Transpose, g.Slice, g.Broadcast, g.Concatenate, g.Iota, g.Scalar)
_MOST_COST = 24
_MOST_VALUES = 96


def unpacking_behind(value: Value) -> set[Value]:
    """The values on the way, if what they come from takes at most a third of its memory, and has integers."""
    found: set[Value] = set()
    waiting, sources, cost, size = [value], set[Value](), 0, estimate(value.size)
    while waiting and len(found) <= _MOST_VALUES and cost <= _MOST_COST:
        x = waiting.pop()
        # What is small, such as a scale, may be computed in any way.
        is_small = x.dtype.is_float and x.rank > 0 and 16 * estimate(x.size) <= size
        is_widened = x.op == g.Elementwise("convert") and x.operands[0].dtype.bits < x.dtype.bits
        if (is_small and not is_widened) or not isinstance(x.op, (*_VIEWS, g.Elementwise)):
            sources.add(x)
        elif x not in found:
            found.add(x)
            cost += OPCODES[x.op.opcode].cost if isinstance(x.op, g.Elementwise) else 0
            waiting += x.operands
    read = sum(estimate(x.size) * x.dtype.itemsize for x in sources)
    has_codes = any(x.dtype.is_integer and 16 * estimate(x.size) > size for x in sources)
    is_cheap = not waiting and cost <= _MOST_COST and 3 * read <= size * value.dtype.itemsize
    return found if has_codes and is_cheap else set()
