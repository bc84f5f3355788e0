"""What the emitters ask of a block of Loops."""

from __future__ import annotations

from tensorkiln.ir.loops import (
    Block,
    ControlOp,
    Instruction,
    Register,
)


def used_registers(body: Block) -> set[Register]:
    """The registers that something with an effect depends on."""
    used: set[Register] = set()

    def visit(block: Block) -> None:
        used.update(block.results)
        for instruction in reversed(block.instructions):
            if is_needed(instruction, used):
                for inner in instruction.blocks:
                    visit(inner)
                used.update(instruction.operands)

    visit(body)
    return used


def is_needed(instruction: Instruction, used: set[Register]) -> bool:
    return bool(instruction.blocks) or not instruction.results or not used.isdisjoint(instruction.results)


def contains(block: Block, op: ControlOp) -> bool:
    return any(x.op == op or any(contains(inner, op) for inner in x.blocks) for x in block.instructions)


def only_launches(block: Block) -> bool:
    """Whether all the work is in tasks, so that the rest gains nothing from being optimised."""
    work = [x for x in block.instructions if x.blocks or not x.results]
    return bool(work) and all(x.op == "tasks" or (x.op == "for" and only_launches(*x.blocks)) for x in work)


def multiples(body: Block, used: set[Register]) -> dict[Register, Register]:
    """The products of a loop's counter, each with the factor that the loop does not change."""
    counter, found = body.parameters[0], {}
    for op, results, operands, _ in body.instructions:
        if op == "mul" and counter in operands and results[0] in used:
            factor = operands[operands[0] is counter]
            if factor.depth < counter.depth:
                found[results[0]] = factor
    return found
