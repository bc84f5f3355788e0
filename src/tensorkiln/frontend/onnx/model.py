"""What an ONNX model takes and gives."""

from __future__ import annotations

from collections.abc import Sequence

import onnx

from tensorkiln.base.dtypes import DType
from tensorkiln.base.errors import CompileError
from tensorkiln.base.signature import ArraySpec
from tensorkiln.frontend.onnx.graphs import Graph, printable, read_graph
from tensorkiln.frontend.onnx.tensors import DamagedError, dtype_of
from tensorkiln.frontend.ops.tensor import Tensor
from tensorkiln.frontend.reading import limits
from tensorkiln.frontend.refusals import RefusalsError, UnsupportedError
from tensorkiln.frontend.shapes.checked_builder import CheckedBuilder
from tensorkiln.frontend.shapes.sizes import Sizes, StaleSizesError
from tensorkiln.ir.index import Index

_NO_NAMES = ("", "?", "None")  # What exporters call a size that has none.
# Ops for which a float among their inputs, from this position on, decides a size or the code.
_DECIDED_BY_FLOATS = {"Resize": 1, "Upsample": 1, "Range": 0, "OneHot": 1, "Pow": 1, "Dropout": 1}


class OnnxModel:
    def __init__(self, proto: onnx.ModelProto, held: Sequence[ArraySpec], name: str) -> None:
        self._proto, self._name = proto, name
        self._graph: Graph | None = None  # A program that is in the cache never needs it.
        self._refused: dict[str, str] = {}
        graph = proto.graph
        if not all(isinstance(x.name, str) and x.name for x in (*graph.input, *graph.output)):
            raise DamagedError("an input or an output has no name")
        if len({x.name for x in graph.input}) < len(graph.input):
            raise DamagedError("two inputs have one name")
        given = {x.name for x in (*held, *graph.initializer)}
        self._inputs = [x for x in graph.input if x.name not in given]
        self.arguments: Sequence[ArraySpec] = list(map(self._argument, self._inputs))
        self.held = held
        names = [x.name for x in graph.output]
        self.result_names: Sequence[str | None] = [None if x in names[:n] else x for n, x in enumerate(names)]

    def _argument(self, value: onnx.ValueInfoProto) -> ArraySpec:
        kind, tensor = value.type.WhichOneof("value"), value.type.tensor_type
        try:
            if kind != "tensor_type":
                what = (kind or "missing_type").removesuffix("_type").replace("_", " ")
                raise UnsupportedError(f"its type is {what}; export the model with plain tensors")
            dtype = dtype_of(tensor.elem_type)
        except UnsupportedError as error:
            self._refused[value.name] = f"the input {value.name!r}: {error}"
            return ArraySpec(DType.BOOL, (), value.name)
        shape = tuple(
            x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else None for x in tensor.shape.dim
        )
        if not limits.is_within_limits(shape):
            raise DamagedError(
                f"the input {value.name!r} is past the limit of {limits.RANK} axes "
                f"and {limits.ELEMENTS:,} elements"
            )
        return ArraySpec(dtype, shape if tensor.HasField("shape") else None, value.name)

    def translate(self, builder: CheckedBuilder, arguments: list[Tensor], held: list[Tensor]) -> list[Tensor]:
        from tensorkiln.frontend.onnx.translator import Missing, Translator  # Nor does it need the rules.

        self._equate_named_sizes(builder.sizes, arguments)
        values: dict[str, Tensor | Missing] = {x.name or "": y for x, y in zip(self.held, held, strict=True)}
        for declared, x in zip(self._inputs, arguments, strict=True):
            values[declared.name] = Missing(True) if declared.name in self._refused else x
        try:
            self._graph = self._graph or read_graph(self._proto.graph)
            translator = Translator(builder, self._proto)
            results = translator.run_main(self._graph, values)
        except DamagedError as error:
            raise CompileError(f"cannot read {self._name}: {error}") from None
        if refusals := [*self._refused.values(), *translator.refusals]:
            raise RefusalsError(*refusals)
        return [x for x in results if isinstance(x, Tensor)]

    def _equate_named_sizes(self, sizes: Sizes, arguments: Sequence[Tensor]) -> None:
        first: dict[str, tuple[str, Index]] = {}
        for declared, x in zip(self._inputs, arguments, strict=True):
            for axis, (dim, size) in enumerate(
                zip(declared.type.tensor_type.shape.dim, x.shape, strict=False)
            ):
                if dim.dim_param not in _NO_NAMES:
                    here = f"axis {axis} of {printable(declared.name)}"
                    there, other = first.setdefault(dim.dim_param, (here, size))
                    message = (
                        f"{there} and {here} are both {printable(dim.dim_param)}, but are {{0}} and {{1}}"
                    )
                    sizes.require_equal(other, size, message, (other, size))
        if sizes.has_news:
            raise StaleSizesError


def size_deciders(graph: onnx.GraphProto) -> set[str]:
    """The names of the values from which sizes may be computed, by way of floats."""
    names: set[str] = set()
    for node in reversed(graph.node):
        is_to_size = node.op_type == "Cast" and any(x.i == onnx.TensorProto.INT64 for x in node.attribute)
        if node.op_type not in ("Shape", "Size") and (is_to_size or not names.isdisjoint(node.output)):
            names.update(node.input)
        elif node.op_type in _DECIDED_BY_FLOATS:
            names.update(node.input[_DECIDED_BY_FLOATS[node.op_type] :])
    return names
