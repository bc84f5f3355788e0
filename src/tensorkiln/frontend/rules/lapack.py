"""Chooses, for a program that stays in its JAX process, our own factorisations or jaxlib's LAPACK."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

from tensorkiln.frontend.ops.tensor import Item, Tensor
from tensorkiln.frontend.reading.program import Instruction
from tensorkiln.frontend.translator import Translator

_ROUTINE = re.compile(r"lapack_[sdcz](\w+)_ffi")
# Ours take 10 to 300 ms longer to compile, which pays only if they run often: in a loop, or on a large batch.
_LARGE_BATCH = 64
# The most rows at which ours were then faster, in f32 on a Zen 3. The routines that are not here are always
# LAPACK's.
_MOST_ROWS = {
    "potrf": 64,
    "trsm": 64,
    "getrf": 24,
    "geqrf": 128,
    "orgqr": 128,
    "syevd": 6,
    "gesdd": 12,
    "gtsv": math.inf,
}


def is_better_left_to_lapack(translator: Translator, op: Instruction, operands: Sequence[Item]) -> bool:
    routine = _ROUTINE.fullmatch(op.value("call_target_name"))
    if (
        not routine
        or not operands
        or not translator.is_hosted
        or op.attribute("indices_of_shape_operands") is not None
    ):
        return False
    shapes: list[Any] = [x.shape for x in operands if isinstance(x, Tensor)]
    if not all(isinstance(size, int) for shape in shapes for size in shape):
        return False  # A call of the host has fixed sizes.
    core = 1 if routine[1] == "gtsv" else 2
    runs_often = translator.loops or math.prod(shapes[0][:-core]) >= _LARGE_BATCH
    return not runs_often or max(shapes[0][-core:]) > _MOST_ROWS.get(routine[1], 0)
