"""The fusion pass."""

from __future__ import annotations

from tensorkiln.base.families import TargetFamily
from tensorkiln.fusion.grouping import Group, Grouper
from tensorkiln.fusion.kernels import Firsts, build_call, build_invocation
from tensorkiln.fusion.ordering import order
from tensorkiln.fusion.storage import FREE, choose_stored, is_inlinable, storage_of
from tensorkiln.fusion.units import Describer, Unit
from tensorkiln.ir import graph as g
from tensorkiln.ir.fused import Block, Branch, Loop, Outcall, Step
from tensorkiln.ir.graph import Graph, Node, Region, Value

# A node, the first node of the kernel that it did not join, and why.
Refusal = tuple[Node, Node, str]


def fuse(graph: Graph, family: TargetFamily) -> tuple[Block, list[Refusal]]:
    is_forced = family.in_one_pass and all(_is_elementwise(node) for node in graph.body.nodes)
    stored = set(map(storage_of, graph.body.results)) if is_forced else choose_stored(graph.body)
    fuser = _Fuser(stored, family)
    return fuser.block(graph.body, in_loop=False)[0], fuser.refusals


def _is_elementwise(node: Node) -> bool:
    """A last axis of 2 is how the parts of complex numbers are joined."""
    if isinstance(node.op, g.Concatenate):
        return node.results[0].shape[-1] == 2
    return isinstance(node.op, (*FREE, g.Elementwise, g.Reshape, g.Slice, g.Strided))


class _Fuser:
    def __init__(self, stored: set[Value], family: TargetFamily) -> None:
        self.stored, self.family = stored, family
        self.describe = Describer(stored)
        self.firsts: Firsts = {}
        self.refusals: list[Refusal] = []

    def _refuse(self, unit: Unit, group: Group, reason: str) -> None:
        self.refusals.append((unit.node, group.control or group.stages[0][0].node, reason))

    def block(self, region: Region, *, in_loop: bool) -> tuple[Block, list[Value]]:
        """Also returns every value that the block reads."""
        grouper = Grouper(self.family, in_loop=in_loop, refuse=self._refuse)
        controls: dict[Node, Step] = {}
        for node in region.nodes:
            first = node.results[0]
            if isinstance(node.op, g.While | g.Case):
                inner = [self.block(x, in_loop=in_loop or isinstance(node.op, g.While)) for x in node.regions]
                if isinstance(node.op, g.While) and node.op.trips is not None:
                    inner[0] = Block((), (), ()), []
                blocks = tuple(block for block, _ in inner)
                operands = tuple(map(storage_of, node.operands))
                if isinstance(node.op, g.While):
                    controls[node] = Loop(operands, blocks[0], blocks[1], node.results, node.op.trips)
                else:
                    controls[node] = Branch(operands[0], blocks, node.results)
                grouper.add_control(node, [*operands, *(value for _, reads in inner for value in reads)])
            elif isinstance(node.op, g.Invoke):
                controls[node] = call = build_invocation(node, node.op)
                grouper.add_control(node, call.inputs)
            elif isinstance(node.op, g.HostCall):
                operands = tuple(map(storage_of, node.operands))
                controls[node] = Outcall(node.op, operands, node.results)
                grouper.add_control(node, operands)
            elif not isinstance(node.op, g.Data) and (first in self.stored or not is_inlinable(first)):
                grouper.add(self.describe(node))
        results = tuple(map(storage_of, region.results))
        reads = dict.fromkeys((*results, *(value for group in grouper.groups for value in group.reads)))
        steps = [
            controls[group.control] if group.control else build_call(group, self.stored, reads, self.firsts)
            for group in order(grouper.groups)
            if any(value in reads for value in group.results())
        ]
        return Block(region.parameters, tuple(steps), results), list(reads)
