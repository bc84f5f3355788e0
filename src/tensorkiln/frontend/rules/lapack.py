"""Decides, for a program that stays in its JAX process, between our own factorisations and jaxlib's LAPACK."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from tensorkiln.frontend.formulas.tensor import Item, Tensor
from tensorkiln.frontend.reading.program import Instruction
from tensorkiln.frontend.translator import Translator

_ROUTINE = re.compile(r"lapack_[sdcz](\w+)_ffi")
# Ours take up to a second to compile, which pays only if they run often: in a loop, or on a large batch.
_LARGE_BATCH = 64
# The most rows at which ours are then faster. For other routines, they never are by much.
_MOST_ROWS = {"potrf": 16, "trsm": 16, "getrf": 16, "geqrf": 8, "orgqr": 8, "syevd": 4, "gesdd": 4, "gtsv": 1 << 30}


def is_better_left_to_lapack(translator: Translator, op: Instruction, operands: Sequence[Item]) -> bool:
    routine = _ROUTINE.fullmatch(op.value("call_target_name"))
    if not routine or not operands or not translator.is_hosted or op.attribute("indices_of_shape_operands") is not None:
        return False
    shapes = [[n for n in x.shape if isinstance(n, int)] for x in operands if isinstance(x, Tensor)]
    if any(len(shape) < x.rank for shape, x in zip(shapes, operands, strict=True) if isinstance(x, Tensor)):
        return False  # A call of the host has fixed sizes.
    core = 1 if routine[1] == "gtsv" else 2
    runs_often = translator.loops or math.prod(shapes[0][:-core]) >= _LARGE_BATCH
    return not runs_often or max(shapes[0][-core:]) > _MOST_ROWS.get(routine[1], 0)
