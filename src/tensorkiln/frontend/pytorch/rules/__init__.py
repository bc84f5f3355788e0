"""A rule for each ATen op that is common, or that PyTorch cannot restate well in others."""

from tensorkiln.frontend.pytorch.rules import (
    attention,
    convolutions,
    creation,
    elementwise,
    factorisations,
    indexing,
    movement,
    normalization,
    numbers,
    pooling,
    products,
    quantized,
    random,
    recurrent,
    reductions,
    resampling,
    sorting,
    special,
)

_FAMILIES = (
    *(attention, convolutions, creation, elementwise, factorisations, indexing, movement, normalization),
    *(numbers, pooling, products, quantized, random, recurrent, reductions, resampling, sorting, special),
)
RULES = {name: rule for family in _FAMILIES for name, rule in family.RULES.items()}
# These take a position that was read from a tensor.
TAKE_OFFSETS = {"narrow", "slice", "select", "slice_scatter", "select_scatter", "tril", "triu"}
