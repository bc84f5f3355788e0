"""What the `onnx` package says of an op: which nodes are valid, and how a function op is defined."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from tensorkiln.frontend.onnx.graphs import Node, domain_of
from tensorkiln.frontend.onnx.table import require
from tensorkiln.frontend.onnx.tensors import CODES, type_name
from tensorkiln.frontend.ops.tensor import Tensor
from tensorkiln.frontend.refusals import UnsupportedError

_OLDEST = 7  # Before it, ops broadcast in another way.
NEWEST = 29  # That the rules were written for.


class Schema:
    """The bindings copy whatever is asked of them, so it is asked once."""

    def __init__(self, schema: Any, opset: int) -> None:
        self._schema, self._opset = schema, opset
        self.version: int = schema.since_version
        attributes = schema.attributes.items()
        self.defaults = {name: x.default_value for name, x in attributes if x.default_value.type}
        self._attribute_types = {name: int(x.type) for name, x in attributes}
        self._inputs = [(x.name, x.type_str, set(x.types), x.is_homogeneous) for x in schema.inputs]
        self._required = [n for n, x in enumerate(schema.inputs) if x.option.name == "Single"]
        self._counts = range(schema.min_input, schema.max_input + 1)
        self.has_definition: bool = schema.has_function or schema.has_context_dependent_function

    def check(self, attributes: Mapping[str, Any], inputs: Sequence[Tensor | None]) -> None:
        for name, attribute in attributes.items():
            is_allowed = self._attribute_types.get(name) == attribute.type or str(name).startswith("_")
            require(is_allowed, f"opset {self._opset} gives it no attribute {name!r} of that type")
        has_all = len(inputs) in self._counts and all(inputs[n] is not None for n in self._required)
        require(has_all, f"opset {self._opset} gives it the inputs {[x[0] for x in self._inputs]}")
        bound: dict[str, str] = {}
        for number, x in enumerate(inputs):
            name, variable, allowed, is_homogeneous = self._inputs[min(number, len(self._inputs) - 1)]
            if x is not None:
                own = type_name(CODES[x.dtype])
                require(f"tensor({own})" in allowed, f"in opset {self._opset} its {name} cannot be {own}")
                first = bound.setdefault(variable, own)
                require(first == own or not is_homogeneous, f"its inputs mix {first} and {own}")

    def definition(
        self, node: Node, attributes: Mapping[str, Any], inputs: Sequence[Tensor | None]
    ) -> onnx.FunctionProto:
        schema = self._schema
        versions = sorted(schema.context_dependent_function_opset_versions or schema.function_opset_versions)
        version = max((x for x in versions if x <= self._opset), default=versions[0])
        if not schema.has_context_dependent_function:
            return _parsed(schema.get_function_with_opset_version(version))
        call = onnx.NodeProto(op_type=node.proto.op_type, domain=schema.domain)
        call.input.extend(f"x{n}" if x else "" for n, x in enumerate(node.inputs))
        call.output.extend(f"y{n}" if x else "" for n, x in enumerate(node.proto.output))
        for name, attribute in attributes.items():
            call.attribute.add().CopyFrom(attribute)
            call.attribute[-1].name = name
        types = [_type_of(x).SerializeToString() for x in inputs]
        define = schema.get_context_dependent_function_with_opset_version
        try:
            return _parsed(define(version, call.SerializeToString(), types))
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError) as error:
            raise UnsupportedError(str(error).split("] ", 1)[-1]) from None


def _parsed(data: bytes) -> onnx.FunctionProto:
    function: onnx.FunctionProto = onnx.FunctionProto.FromString(data)
    require(function.node, "ONNX has no definition for these attributes and sizes; fix sizes with `shapes`")
    return function


def _type_of(x: Tensor | None) -> onnx.TypeProto:
    if x is None:
        return onnx.TypeProto()
    return onnx.helper.make_tensor_type_proto(
        CODES[x.dtype], [n if isinstance(n, int) else None for n in x.shape]
    )


@functools.cache
def find_schema(kind: str, domain: str, opset: int) -> Schema | None:
    def found(version: int) -> Any:
        try:
            return onnx.defs.get_schema(kind, version, domain_of(domain))
        except (onnx.defs.SchemaError, TypeError):
            return None

    # ONNX Runtime had it first, and its optimiser writes it into models of any opset.
    schema = found(max(opset, 17) if kind == "LayerNormalization" else opset)
    if not domain_of(domain):
        newest = onnx.defs.onnx_opset_version()
        require(
            opset <= newest, f"opset {opset} is newer than the onnx package, which knows {newest}; upgrade it"
        )
        require(schema or not found(newest), f"opset {opset} does not have it")
        is_old = schema and opset < _OLDEST and schema.since_version != found(_OLDEST).since_version
        require(not is_old, f"opset {opset} is too old; convert the model with onnx.version_converter")
    return schema and Schema(schema, opset)
