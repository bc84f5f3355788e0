"""Adapts a plan to a CPU: an innermost loop with a small body becomes one kernel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tensorkiln.ir.plan import Place, Plan, Step, Switch, While, walk_steps
from tensorkiln.planning.resident import resident

# Beside more simple operations than this, which run in vectors, the call of a kernel costs nothing.
_WORK_OF_A_LAUNCH = 3000


def plan_for_cpus(plan: Plan) -> Plan:
    return plan if plan.broadcasting else replace(plan, steps=tuple(_adapted(plan.steps)))


def _adapted(steps: Sequence[Step[Place]]) -> Iterator[Step[Place]]:
    for step in steps:
        if isinstance(step, Switch):
            yield replace(step, branches=tuple(tuple(_adapted(x)) for x in step.branches))
        elif not isinstance(step, While):
            yield step
        elif any(isinstance(x, While) for x in walk_steps((*step.condition, *step.body))):
            yield replace(step, condition=tuple(_adapted(step.condition)), body=tuple(_adapted(step.body)))
        else:
            yield resident(step, _WORK_OF_A_LAUNCH) or step
