"""Lets a reduction or a scan with any associative combiner be cut into parts, which stay in order.

StableHLO allows that for every combiner. But one that is not associative would then give other results than
on a CPU, so each is first tried on random numbers.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkiln.base.dtypes import DType
from tensorkiln.ir.contents import Array
from tensorkiln.ir.in_numpy import ARITHMETIC, BITWISE, IN_NUMPY
from tensorkiln.ir.index import bounds
from tensorkiln.ir.kernel import Stage
from tensorkiln.ir.scalar import (
    Access,
    Argument,
    Constant,
    Expr,
    argument,
    constant,
    from_bits,
    rewrite,
    select,
    walk,
)
from tensorkiln.schedule.gpu import tuning
from tensorkiln.schedule.gpu.spaces import size_of
from tensorkiln.schedule.stages import with_results

_TRIALS = 4096
_ROUNDING = 1e-9  # The trials are in f64.
_TRIED = ARITHMETIC | BITWISE | {"fma", "exp", "expm1", "log", "log1p"}


class Monoid(Stage):
    """Its combiner is associative and its initials are neutral. What `replace` makes of it is one too."""


def _type(dtype: DType) -> Any:
    return np.float64 if dtype.is_float else dtype.numpy


def _tests_for_nan(x: Expr) -> bool:
    return x.op in ("eq", "ne") and x.operands[0] is x.operands[1] and x.operands[0].dtype.is_float


def _is_associative(combiner: Sequence[Expr]) -> bool:
    """But for rounding. False if it has an op that cannot be tried."""
    nodes, random = walk(combiner), np.random.default_rng(0)
    if not all(isinstance(x.op, Access | Argument | Constant) or x.op in _TRIED for x in nodes):
        return False
    # A combiner that saturates, or starts again at a marker, shows that only near the numbers that it names.
    named = [(from_bits(x.bits, x.dtype), x.dtype) for x in nodes if x.bits is not None]
    named += [(math.nan, x.operands[0].dtype) for x in nodes if _tests_for_nan(x)]
    scales = random.choice([1.0, *(abs(float(x)) for x, _ in named if x and math.isfinite(x))], _TRIALS)

    def sample(dtype: DType) -> Array:
        """Many are small multiples of their trial's scale, so that they tie."""
        powers = random.integers(0, 2 if dtype.is_float else 8, _TRIALS)
        any_size = random.standard_normal(_TRIALS) * 16.0**powers
        numbers = scales * np.where(random.random(_TRIALS) < 0.5, random.integers(-2, 3, _TRIALS), any_size)
        if dtype is DType.BOOL:
            return np.asarray(numbers > 0)
        numbers = (numbers if dtype.is_float else np.fmod(numbers, 2.0**63).astype(int)).astype(_type(dtype))
        own = np.array([0, *(x for x, kind in named if kind is dtype)], _type(dtype))
        return np.where(random.random(_TRIALS) < 0.2, random.choice(own, _TRIALS), numbers)

    captured = {x: sample(x.dtype) for x in nodes if isinstance(x.op, Access)}

    def combine(*arguments: Array) -> list[Array]:
        values = dict(captured)
        for x in (x for x in nodes if x not in captured):
            if isinstance(x.op, Argument | Constant):
                found = (
                    arguments[x.op.number] if isinstance(x.op, Argument) else from_bits(x.op.bits, x.dtype)
                )
            else:
                found = IN_NUMPY[str(x.op)](*(values[operand] for operand in x.operands))
            values[x] = np.asarray(found).astype(_type(x.dtype))
        return [values[x] for x in combiner]

    with np.errstate(all="ignore"):
        a, b, c = ([sample(x.dtype) for x in combiner] for _ in range(3))
        pairs = zip(combine(*combine(*a, *b), *c), combine(*a, *combine(*b, *c)), strict=True)
        # A division by zero, as in a mean of no elements, says nothing.
        return all(
            np.all(
                (np.isclose(x, y, _ROUNDING, _ROUNDING * scales) | ~np.isfinite(x + y))
                if x.dtype.kind == "f"
                else x == y
            )
            for x, y in pairs
        )


def as_monoid(stage: Stage) -> Monoid | None:
    """The same stage with neutral initials, if it is long and may be regrouped.

    One more result says whether there has been an element. The given initials move into the stores.
    """
    if isinstance(stage, Monoid):
        return stage
    if bounds(size_of(stage.inner))[1] < tuning.LEAST_REGROUPED or not _is_associative(stage.combiner):
        return None
    dtypes, true = [*(x.dtype for x in stage.inputs), DType.BOOL], constant(True, DType.BOOL)
    first, second = ([argument(side * len(dtypes) + n, x) for n, x in enumerate(dtypes)] for side in range(2))

    def combined(first: Sequence[Expr], second: Sequence[Expr]) -> tuple[Expr, ...]:
        given = [*first[:-1], *second[:-1]]
        new = rewrite(stage.combiner, lambda x: given[x.op.number] if isinstance(x.op, Argument) else x)
        triples = zip(stage.combiner, first, second, strict=False)
        values = (select(second[-1], select(first[-1], new[both], y), x) for both, x, y in triples)
        return (*values, first[-1] | second[-1])

    return Monoid(
        stage.kind,
        stage.axes,
        inner=stage.inner,
        stores=tuple(with_results(stage.stores, combined([*stage.initials, true], first))),
        inputs=(*stage.inputs, true),
        initials=tuple(constant(0, x) for x in dtypes),
        combiner=combined(first, second),
    )
