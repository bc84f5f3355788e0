"""The Plan's verifier takes each kind of step, and names what is wrong with broken ones."""

from dataclasses import replace
from typing import get_args, get_origin

import numpy as np
import pytest

from tensorkiln.base.dtypes import DType
from tensorkiln.base.hosting import Failure
from tensorkiln.ir.graph import Check
from tensorkiln.ir.index import Symbol
from tensorkiln.ir.kernel import Kernel
from tensorkiln.ir.plan import Copy, HostCall, Launch, Place, Plan, Space, Step, Switch, While
from tensorkiln.ir.scalar import Buffer
from tensorkiln.ir.verifying import plan as verifier
from tensorkiln.ir.verifying import verify_plan
from tests.ir.test_verifying import VALID, assert_each_rule_is_broken, expecting, rows

KNOWN, UNKNOWN = Symbol(0).value, Symbol(1).value
NOT_GIVEN = "uses a size that it is not given"
ARGUMENT, RESULT, CONSTANT = (Place(x, 0, 0) for x in (Space.ARGUMENT, Space.RESULT, Space.CONSTANT))
WEIGHTS = np.zeros(32, np.float32)
KERNEL = Kernel((Buffer("in0", DType.F32, 32),), (Buffer("out0", DType.F32, 32),), (), 1, (), ())
PLAN = Plan(1, 1, (), 256, ((0, WEIGHTS),), 128, ((0,),), (), (KNOWN,))


def arena(at):
    return Place(Space.ARENA, at, 1)


EXCHANGE = Copy(RESULT, arena(0), 128)
STEPS = {
    Launch(KERNEL, (arena(0),), (arena(128),), (KNOWN,), False): [
        ({}, VALID),
        ({"outputs": (arena(0),)}, VALID),
        ({"inputs": (CONSTANT,)}, VALID),
        ({"inputs": ()}, "passes what it does not take"),
        ({"sizes": ()}, "passes what it does not take"),
        ({"sizes": (UNKNOWN,)}, NOT_GIVEN),
        ({"outputs": (ARGUMENT,)}, "writes to a read-only place"),
        ({"outputs": (arena(64),)}, "has two buffers that overlap"),
        ({"outputs": (arena(192),)}, "has a buffer outside the arena"),
        ({"outputs": (arena(KNOWN + 192),)}, "has a buffer outside the arena"),
        ({"inputs": (arena(-128),)}, "has a buffer outside the arena"),
    ],
    HostCall(Failure("no"), (ARGUMENT,), (arena(0),)): [
        ({}, VALID),
        ({"outputs": (ARGUMENT,)}, "writes to a read-only place"),
    ],
    Copy(RESULT, ARGUMENT, 132): [
        ({}, VALID),
        ({"nbytes": UNKNOWN}, NOT_GIVEN),
        ({"to": CONSTANT}, "writes to a read-only place"),
        ({"to": arena(4)}, "has a buffer that is not aligned"),
        ({"to": RESULT._replace(at=1)}, "uses a result that is not there"),
        ({"source": ARGUMENT._replace(at=1)}, "uses an argument that is not there"),
        ({"source": CONSTANT}, "reads what is no constant, or past one"),
        ({"source": Place(Space.SIZE, KNOWN, 0)}, "uses a size as memory"),
    ],
    While((), arena(128), (), (EXCHANGE,)): [
        ({}, VALID),
        ({"predicate": None, "trips": 3}, VALID),
        ({"trips": 3}, "needs either a count or a condition"),
        ({"predicate": arena(256)}, "has a buffer outside the arena"),
        ({"body": (Copy(ARGUMENT, RESULT, 4),)}, "writes to a read-only place"),
        ({"exchanges": (Copy(RESULT, ARGUMENT, 4),)}, "exchanges with what is not in the arena"),
        ({"exchanges": (EXCHANGE, EXCHANGE)}, "exchanges a place twice"),
    ],
    Switch(ARGUMENT, ((),)): [
        ({}, VALID),
        ({"selector": Place(Space.SIZE, KNOWN, 0)}, VALID),
        ({"selector": Place(Space.SIZE, UNKNOWN, 0)}, NOT_GIVEN),
        ({"selector": arena(256)}, "has a buffer outside the arena"),
        ({"branches": ()}, "has no branches"),
    ],
}

HEADERS = [
    ({"arena_bytes": UNKNOWN}, NOT_GIVEN),
    ({"checks": (Check(KNOWN, "{0}", (UNKNOWN,)),)}, NOT_GIVEN),
    ({"constants": ((0, WEIGHTS), (64, WEIGHTS))}, "has constants that overlap or are not aligned"),
    ({"constant_bytes": 64}, "has too little room for its constants"),
    ({"overwritable": ((1,),)}, "would overwrite an argument that is not there"),
]


@pytest.mark.parametrize(("step", "changes", "problem"), rows(STEPS))
def test_steps(step, changes, problem):
    with expecting(problem):
        verify_plan(replace(PLAN, steps=(replace(step, **changes),)))


@pytest.mark.parametrize(("changes", "problem"), HEADERS)
def test_headers(changes, problem):
    with expecting(problem):
        verify_plan(replace(PLAN, **changes))


def test_each_step_and_rule_has_a_case():
    assert {type(step) for step, _, problem in rows(STEPS) if problem} == set(map(get_origin, get_args(Step)))
    assert_each_rule_is_broken(verifier, [row[-1] for row in (*rows(STEPS), *HEADERS)])
