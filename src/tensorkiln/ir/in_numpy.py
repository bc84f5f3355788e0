"""NumPy's counterparts of opcodes.

Not all are faithful on every type: NumPy's `div` of integers gives floats, its `max` does not order zeros,
and its one right shift goes by the sign of the type. So each user names those that it can rely on.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorkiln.ir.opcodes import COMPARISONS

IN_NUMPY: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("add", "abs", "sign", "floor", "ceil")},
    **{name: getattr(np, name) for name in ("sqrt", "exp", "expm1", "log", "log1p")},
    **{"sub": np.subtract, "mul": np.multiply, "div": np.divide, "rem": np.fmod, "neg": np.negative},
    **{"max": np.maximum, "min": np.minimum, "pow": np.power, "round_even": np.rint, "select": np.where},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"gt": np.greater, "ge": np.greater_equal, "shift_left": np.left_shift},
    **dict.fromkeys(("shift_right_logical", "shift_right_arithmetic"), np.right_shift),
    "fma": lambda x, y, z: x * y + z,
    "convert": np.asarray,  # The caller casts.
}

BITWISE = frozenset({"and", "or", "xor", "not"})
ARITHMETIC = frozenset(
    {"add", "sub", "mul", "div", "rem", "neg", "abs", "sign", "max", "min", "sqrt", "select", "convert"}
).union(COMPARISONS)
