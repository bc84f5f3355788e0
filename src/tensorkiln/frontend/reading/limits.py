"""The largest programs that are accepted. Each bound lies well above real use."""

import math
from collections.abc import Sequence

BRACKET_DEPTH = 256  # MLIR's parser recurses on brackets, and overflows the stack far beyond this.
ALIAS_DEPTH = 2000  # Aliases that are defined by one another. A location may have one for each Python call.
ALIAS_PARTS = 10_000_000  # In one alias, spelled out.
REGION_DEPTH = 48  # Loops and branches inside one another, after inlining. Our passes recurse on them.
OPS = 2_000_000  # After inlining.
ELEMENTS = 1 << 44  # In one tensor.
RANK = 32

# The least memory that compiling takes, so that a program that cannot fit is refused at the start.
BYTES_PER_OP = 2500


def is_within_limits(shape: Sequence[int | None]) -> bool:
    return len(shape) <= RANK and math.prod(size or 1 for size in shape) <= ELEMENTS
