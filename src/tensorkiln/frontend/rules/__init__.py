"""How each op becomes core ops: a file for each family, and here their one table."""

from tensorkiln.frontend.rules import (
    bits,
    chlo,
    control,
    convolutions,
    devices,
    elementwise,
    indexing,
    linear_algebra,
    movement,
    normalization,
    products,
    quantized,
    random_bits,
    random_samples,
    reductions,
    tensorflow,
)
from tensorkiln.frontend.translator import Rule

_FAMILIES = (
    *(bits, chlo, control, convolutions, devices, elementwise, indexing, linear_algebra, movement),
    *(normalization, products, quantized, random_bits, random_samples, reductions, tensorflow),
)

RULES: dict[str, Rule] = {name: rule for family in _FAMILIES for name, rule in family.RULES.items()}
