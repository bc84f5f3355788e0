"""The names that a source gives to arguments and results."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jaxlib.mlir import ir

from tensorkiln.base.names import result_name
from tensorkiln.base.signature import ArraySpec
from tensorkiln.frontend.reading.parser import argument_name
from tensorkiln.frontend.reading.program import Function, Program, TensorType
from tensorkiln.frontend.reading.source import Source


def argument_names(program: Program, function: Function) -> list[str | None]:
    """Where `jax.export` wraps a function to pass it sizes, only the inner one knows the arguments' names."""
    arguments = list(function.mlir.regions[0].blocks[0].arguments)
    for op in function.body.instructions:
        if op.callee == "_wrapped_jax_export_main":
            inner = dict(
                zip(op.operands, program.function(op.callee).mlir.regions[0].blocks[0].arguments, strict=True)
            )
            arguments = [inner.get(*pair) for pair in zip(function.body.parameters, arguments, strict=True)]
    return list(map(argument_name, arguments))


def name_unused(specs: Sequence[ArraySpec], source: Source) -> list[ArraySpec]:
    """An export keeps no name for an argument that it dropped, but those in the same container tell it."""
    if len(source.paths) != len(specs):
        return list(specs)
    pairs = list(zip(specs, source.paths, strict=True))
    roots = {top: re.split(r"[\[.]", spec.name)[0] for spec, (top, _) in pairs if spec.name}
    roots |= {top: top for _, (top, _) in pairs if isinstance(top, str)}
    return [
        x if x.name or top not in roots else replace(x, name=roots[top] + path) for x, (top, path) in pairs
    ]


def name_results(specs: Sequence[ArraySpec], program: Program, function: Function) -> list[ArraySpec]:
    attributes = function.mlir.attributes
    listed = attributes["res_attrs"] if "res_attrs" in attributes else ()  # noqa: SIM401 (It is no dict.)
    pairs = zip(map(program.declared_type, attributes["function_type"].value.results), listed, strict=False)
    texts = tuple(_result_info(each) for type, each in pairs if isinstance(type, TensorType))
    if len(texts) != len(specs):  # They are in tuples, whose members have no names.
        return list(specs)
    return [replace(spec, name=result_name(text)) for spec, text in zip(specs, texts, strict=True)]


def _result_info(attributes: Any) -> str:
    found = (
        x.attr for x in map(attributes.__getitem__, range(len(attributes))) if x.name == "jax.result_info"
    )
    return next((x.value for x in found if isinstance(x, ir.StringAttr)), "")
