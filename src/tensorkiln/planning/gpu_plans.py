"""Adapts a plan to a GPU, where each step costs a launch: copies become kernels, and so do small loops."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tensorkiln.ir.plan import Copy, Place, Plan, Space, Step, Switch, While
from tensorkiln.planning.resident import as_launch, resident

# In the time between two launches, one block does about this many simple operations.
_WORK_OF_A_LAUNCH = 96 * 1024


def plan_for_gpus(plan: Plan, *, may_join_kernels: bool) -> Plan:
    """It has the same constants, arena and checks."""
    return plan if plan.broadcasting else replace(plan, steps=tuple(_adapted(plan.steps, may_join_kernels)))


def _adapted(steps: Sequence[Step[Place]], may_join: bool) -> Iterator[Step[Place]]:
    for step in steps:
        if isinstance(step, Copy):
            # The runtime skips the copy of a donated argument, which lies where its result does.
            is_donation = (step.source.space, step.to.space) == (Space.ARGUMENT, Space.RESULT)
            yield step if is_donation or not isinstance(step.nbytes, int) else as_launch(step)
        elif isinstance(step, Switch):
            yield replace(step, branches=tuple(tuple(_adapted(x, may_join)) for x in step.branches))
        elif not isinstance(step, While):
            yield step
        elif may_join and (joined := resident(step, _WORK_OF_A_LAUNCH)):
            yield joined
        else:
            condition, body = (tuple(_adapted(part, may_join)) for part in (step.condition, step.body))
            yield replace(step, condition=condition, body=body)
