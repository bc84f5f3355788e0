"""Text for people. A Kernel prints itself, since its text is also its identity."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import fields

from tensorkiln.ir import graph as g
from tensorkiln.ir import loops, plan
from tensorkiln.ir.module import Program
from tensorkiln.ir.scalar import from_bits


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _assigned(results: Sequence[str]) -> str:
    return f"{', '.join(results)} = " if results else ""


class GraphPrinter:
    """It keeps the names that it gave, so that other reports can use them."""

    def __init__(self, graph: g.Graph) -> None:
        self.names: dict[g.Value, str] = {}
        checks = [f"check {check.holds} >= 0" for check in graph.checks]
        self.text = "\n".join([*checks, *self._region(graph.body)]) + "\n"

    def _defined(self, value: g.Value) -> str:
        self.names[value] = f"%{len(self.names)}"
        return f"{self.names[value]}: {value.dtype}[{', '.join(map(str, value.shape))}]"

    def _region(self, region: g.Region) -> list[str]:
        lines = [f"({', '.join(map(self._defined, region.parameters))}) {{"]
        for node in region.nodes:
            op = node.op
            details = [f"{x.name}={getattr(op, x.name)}" for x in fields(op) if not isinstance(op, g.Data)]
            if isinstance(op, g.Scalar | g.Elementwise):
                details = [
                    op.opcode
                    if isinstance(op, g.Elementwise)
                    else str(from_bits(op.bits, node.results[0].dtype))
                ]
            if isinstance(op, g.Apply):
                details = [str(op.callee)]
            words = [type(op).__name__.lower(), *details, *(self.names[x] for x in node.operands)]
            lines.append(f"  {_assigned([self._defined(x) for x in node.results])}{' '.join(words)}")
            for inner in node.regions:
                lines += _indented(_indented(self._region(inner)))
        return [*lines, f"  return {', '.join(self.names[x] for x in region.results)}", "}"]


def print_program(program: Program) -> str:
    if isinstance(program, g.Graph):
        return GraphPrinter(program).text
    return "".join(
        f"results {list(family.results)} at rank {x.rank}, of operands {list(family.operands)} "
        f"that are [{', '.join(fit.name.lower() for fit in x.fits)}]\n{GraphPrinter(x.graph).text}"
        for family in program.families
        for x in family.versions
    )


def print_loops(procedure: loops.Procedure) -> str:
    names: dict[loops.Register, str] = {}

    def defined(register: loops.Register) -> str:
        names[register] = f"%{len(names)}"
        lanes = f"x{register.lanes}" if register.lanes > 1 else ""
        return f"{names[register]}: {'*' * register.is_pointer}{register.dtype}{lanes}"

    def used(register: loops.Register) -> str:
        return names[register] if register.bits is None else str(from_bits(register.bits, register.dtype))

    def block(body: loops.Block) -> list[str]:
        lines = [f"({', '.join(map(defined, body.parameters))}) {{"]
        for instruction in body.instructions:
            op, results, operands, blocks = instruction
            words = [instruction.name, *map(used, operands), *([] if isinstance(op, str) else [str(op)])]
            lines.append(f"  {_assigned([defined(x) for x in results])}{' '.join(words)}")
            for inner in blocks:
                lines += _indented(block(inner))
        return [*lines, *([f"  yield {', '.join(map(used, body.results))}"] if body.results else []), "}"]

    header = f"workspace shared={procedure.shared_bytes} private={procedure.private_bytes}"
    return "\n".join([header, *block(procedure.body)]) + "\n"


def print_steps(steps: Sequence[plan.Step[plan.P]]) -> Iterable[str]:
    def listed(items: Iterable[object]) -> str:
        return ", ".join(map(str, items))

    for step in steps:
        if isinstance(step, plan.Launch):
            yield f"{listed(step.outputs)} = {step.kernel.name}({listed((*step.inputs, *step.sizes))})"
        elif isinstance(step, plan.HostCall):
            yield f"{listed(step.outputs)} = host {step.site[0]!a}({listed(step.inputs)})"
        elif isinstance(step, plan.Copy):
            yield f"{step.to} = copy {step.nbytes} bytes of {step.source}"
        elif isinstance(step, plan.While):
            yield "loop" if step.trips is None else f"loop {step.trips} times"
            test = [] if step.predicate is None else [f"leave unless {step.predicate}"]
            yield from _indented([*print_steps(step.condition), *test, *print_steps(step.body)])
            yield from (f"  exchange {copy.to} with {copy.source}" for copy in step.exchanges)
        else:
            for number, branch in enumerate(step.branches):
                yield from (f"case {number} of {step.selector}", *_indented(print_steps(branch)))


def print_plan(program: plan.Plan) -> str:
    header = f"arena {program.arena_bytes} bytes, constants {program.constant_bytes} bytes"
    return "\n".join([header, *print_steps(program.steps)]) + "\n"
