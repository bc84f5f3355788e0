"""A rule for each ONNX op. Importing a file adds its rules to the table."""

from tensorkiln.frontend.onnx.rules import (  # noqa: F401
    attention,
    control,
    conversions,
    elementwise,
    indexing,
    movement,
    normalization,
    products,
    quantized,
    recurrent,
    reductions,
    resampling,
    signals,
    windows,
)
from tensorkiln.frontend.onnx.table import RULES
from tensorkiln.frontend.onnx.tensors import NO_STRINGS

__all__ = ["REFUSED", "RULES"]

_CAUSES = {
    "NonZero Compress Unique NonMaxSuppression ImageDecoder": (
        "the size of its result depends on data; keep sizes fixed and mask with Where, or cut the model there"
    ),
    "RandomNormal RandomNormalLike RandomUniform RandomUniformLike Multinomial Bernoulli": (
        "it draws random numbers; make its output an input of the model"
    ),
    "SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength SequenceMap "
    "SplitToSequence ConcatFromSequence ai.onnx.ml.ZipMap": (
        "sequences are not compiled; use Split and Concat, or a Loop's stacked outputs"
    ),
    "Optional OptionalGetElement OptionalHasElement": (
        "optionals are not compiled; export the model with the value either given or left out"
    ),
    "StringConcat StringNormalizer StringSplit RegexFullMatch": NO_STRINGS,
}
REFUSED = {kind: cause for kinds, cause in _CAUSES.items() for kind in kinds.split()}
