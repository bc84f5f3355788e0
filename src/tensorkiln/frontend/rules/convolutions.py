"""StableHLO's convolutions, with their axes in any order."""

from __future__ import annotations

from jaxlib.mlir.dialects import stablehlo

from tensorkiln.frontend.ops.convolutions import convolve
from tensorkiln.frontend.ops.tensor import Tensor
from tensorkiln.frontend.ops.windows import Window
from tensorkiln.frontend.reading.program import Instruction
from tensorkiln.frontend.refusals import UnsupportedError
from tensorkiln.frontend.rules.reductions import read_padding
from tensorkiln.frontend.translator import Rules, Translator

RULES = Rules()


@RULES.add("convolution", "dynamic_conv")
def convolution(
    translator: Translator, op: Instruction, x: Tensor, kernel: Tensor, *padding: Tensor
) -> Tensor:
    numbers, spatial = stablehlo.ConvDimensionNumbers(op.attribute("dimension_numbers")), x.rank - 2
    x = x.transpose(
        [numbers.input_batch_dimension, *numbers.input_spatial_dimensions, numbers.input_feature_dimension]
    )
    features = [numbers.kernel_input_feature_dimension, numbers.kernel_output_feature_dimension]
    kernel = kernel.transpose([*numbers.kernel_spatial_dimensions, *features])
    reversed_axes = _for_each_axis(op, "window_reversal", spatial, 0)
    kernel = kernel.reverse(*(axis for axis, flag in enumerate(reversed_axes) if flag))

    if padding:
        amounts = translator.indices(padding[0])
        lows, highs = amounts[0::2], amounts[1::2]
    else:
        lows, highs = (edges or [0] * spatial for edges in read_padding(op, spatial))
    names = ("window_strides", "lhs_dilation", "rhs_dilation")
    steps, base_dilations, dilations = ([1, *_for_each_axis(op, name, spatial, 1), 1] for name in names)
    window = Window(
        [1, *kernel.shape[:-2], 1], steps, base_dilations, dilations, [0, *lows, 0], [0, *highs, 0]
    )
    groups = op.value("feature_group_count"), op.value("batch_group_count")
    result = convolve(x, kernel, window, op.dtype, *groups)
    layout = [
        numbers.output_batch_dimension,
        *numbers.output_spatial_dimensions,
        numbers.output_feature_dimension,
    ]
    return result.transpose([layout.index(axis) for axis in range(len(layout))])


def _for_each_axis(op: Instruction, name: str, count: int, least: int) -> list[int]:
    """The verifier lets an empty list stand for the default, and skips these if the padding is computed."""
    values = op.integers(name) or [least] * count
    if len(values) != count or min(values, default=least) < least:
        raise UnsupportedError(
            f"{name} is {values}, but needs a value of at least {least} for each spatial axis"
        )
    return values
