"""Shows how a program's kernels are scheduled for a CPU, and runs them on a set number of threads."""

from dataclasses import replace

import tensorkiln as tk
from tensorkiln.base.options import Options
from tensorkiln.base.targets import CPU_TARGETS
from tensorkiln.pipeline.jobs import _with_equal_nodes_shared
from tensorkiln.schedule.choosing import Chooser
from tensorkiln.schedule.cpu.kernels import schedule_kernel
from tests.support.guard_pages import guarded
from tests.support.jax_programs import compiled
from tests.support.levels import planned


def on_threads(threads, source, target="host"):
    return tk.load(compiled(source, targets=[target]).to_bytes(), threads=threads)


def at_every_thread_count(source, *arrays, target="host", donate=()):
    """The results, which must have the same bits at each count."""
    data = compiled(source, targets=[target]).to_bytes()
    first, *others = (
        tk.load(data, threads=threads)(*map(guarded, arrays), donate=donate) for threads in (1, 2, 5, 16, 67)
    )
    for results in others:
        assert [x.tobytes() for x in results] == [x.tobytes() for x in first]
    return first


def kernels_of(source):
    """As the schedules get them."""
    kernels = planned(source).kernels()
    return [replace(x, stages=tuple(map(_with_equal_nodes_shared, x.stages))) for x in kernels]


def procedures(source, target="x86-64-v3"):
    return [schedule_kernel(kernel, CPU_TARGETS[target], Options()) for kernel in kernels_of(source)]


def choices(source, target="x86-64-v4"):
    """Each decision of the program's kernels, as "subject: choice"."""
    found = []
    for kernel in kernels_of(source):
        schedule_kernel(kernel, CPU_TARGETS[target], Options(), chooser := Chooser())
        found += [f"{x.subject}: {x.chosen}" for x in chooser.decisions]
    return "\n".join(found)


def _within(block):
    for instruction in block.instructions:
        yield instruction
        for inner in instruction.blocks:
            yield from _within(inner)


def instructions(source, *ops, target="x86-64-v3"):
    """Every instruction of those kinds in the program's distinct kernels."""
    return [x for procedure in procedures(source, target) for x in _within(procedure.body) if x.name in ops]


def steered_by(source, op, target="x86-64-v3"):
    """Which of "for" and "if" have a count or a condition that is computed from the result of such an op."""
    derived, steered = set(), set()
    for procedure in procedures(source, target):
        for x in _within(procedure.body):
            if x.op in ("for", "if"):
                steered |= {x.op} if x.operands[0] in derived else set()
            elif x.name == op or not derived.isdisjoint(x.operands):
                derived.update(x.results)
    return steered
