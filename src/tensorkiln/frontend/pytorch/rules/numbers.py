"""ATen's ops that give Python numbers, or that only check something."""

from __future__ import annotations

from typing import Any

import torch

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.ops.tensor import Tensor
from tensorkiln.frontend.pytorch.numbers import Fact, Number
from tensorkiln.frontend.pytorch.table import Call, Rules
from tensorkiln.frontend.shapes.size_arithmetic import SizeArithmetic

RULES = Rules()

# A compiled program does not raise these. Conditions on sizes are checked before it runs.
CHECKS = (
    *("_assert_async", "_assert_tensor_metadata", "_linalg_check_errors"),
    *("sym_constrain_range", "sym_constrain_range_for_size"),
)
RULES.update(dict.fromkeys(CHECKS, lambda *_, **__: None))
RULES["sym_size.int"] = RULES["size.int"] = lambda call, x, axis: x.shape[axis]
RULES["sym_numel"] = lambda call, x: x.value.size
RULES["sym_stride.int"] = RULES["sym_storage_offset"] = lambda call, *_: call.symbols.size(call.results[0])


@RULES.add("_assert_scalar")
def assert_scalar(call: Call, fact: Any, message: str) -> None:
    if isinstance(fact, bool | Fact):
        call.symbols.require_fact(fact, f"torch.export assumed that {call.symbols.spelled(call.examples[0])}")


@RULES.add("item", "_local_scalar_dense")
def item(call: Call, x: Tensor) -> Number:
    x, example = x.reshape(()), call.results[0]
    if isinstance(example, bool | torch.SymBool):
        return x
    if isinstance(example, int | torch.SymInt):
        known = SizeArithmetic(call.builder.sizes).evaluate(x.value)
        return x.to(DType.I64) if known is None else known[0]
    return x.to(DType.C128 if x.is_complex else DType.F64)
