"""One function of a `Source` in, and a `Program` out."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tensorkiln.base.errors import CompileError
from tensorkiln.base.options import ShapeOptions
from tensorkiln.base.signature import ArraySpec, Signature
from tensorkiln.frontend.broadcasting import import_broadcasting
from tensorkiln.frontend.naming import argument_names, name_results, name_unused
from tensorkiln.frontend.ops.tensor import Item, Tensor, deinterleave, from_array, full, interleave, part_type
from tensorkiln.frontend.reading.convention import read_convention
from tensorkiln.frontend.reading.objects import hoist_objects
from tensorkiln.frontend.reading.program import (
    DeclaredType,
    Function,
    Program,
    TensorType,
    TupleType,
    UnknownType,
)
from tensorkiln.frontend.reading.source import Source
from tensorkiln.frontend.reading.trial_parse import parse_safely
from tensorkiln.frontend.rules import RULES, effects
from tensorkiln.frontend.scaffolding import remove_scaffolding
from tensorkiln.frontend.shapes.given_shapes import require_same_shape, settled, specialize
from tensorkiln.frontend.shapes.sizes import Sizes, StaleSizesError
from tensorkiln.frontend.translator import Translator
from tensorkiln.ir import module
from tensorkiln.ir.graph import Graph, Type, Value

_MOST_PLATFORMS = 4  # cpu, cuda, rocm and tpu.


def import_graph(
    source: Source, entry: str | None = None, options: ShapeOptions | None = None, lifted: Sequence[int] = ()
) -> module.Program:
    """`entry` defaults to `main`, or to the only public function.

    The source's constants at the positions `lifted` become further arguments, after the others.
    """
    try:
        text = source.data if source.may_list_objects else None
        program = Program(parse_safely(source), source.name, source.weights)
        objects = () if text is None else hoist_objects(program, text)
        function, axes = remove_scaffolding(program, program.entry(entry))
        options = options or ShapeOptions()
        options = replace(options, max_supported_rank=max(options.max_supported_rank, axes))
        entry_for = partial(_Entry, source, program, function, options, lifted)
        if not _takes_platform_index(function):
            return replace(entry_for(None).translate(), objects=objects)
        errors = []
        # Bare text does not say which platform has which index, so take the first that compiles.
        for platform in range(_MOST_PLATFORMS) if source.platform is None else [source.platform]:
            try:
                return replace(entry_for(platform).translate(), objects=objects)
            except CompileError as error:
                errors.append(error)
        raise errors[0]
    except RecursionError:
        raise CompileError(f"{source.name} is nested too deeply") from None
    except (RuntimeError, UnicodeError) as error:
        if isinstance(error, RuntimeError) and "conversion error" not in str(error):
            raise
        # That is how the bindings say that they cannot make a `str`.
        raise CompileError(f"{source.name} is damaged: it holds a name that is not UTF-8") from None


class _Entry:
    """The calling convention: flat arrays outside; tuples, tokens, complex pairs and JAX's extras inside."""

    def __init__(
        self,
        source: Source,
        program: Program,
        function: Function,
        options: ShapeOptions,
        lifted: Sequence[int],
        platform: int | None,
    ) -> None:
        self._source, self._program, self._function, self._platform = source, program, function, platform
        self._options, self._lifted = options, lifted
        self._bound = len(source.constants) + (platform is not None)
        self._sizes = Sizes()
        names = argument_names(program, function)
        self._arguments = [
            spec
            for type, name in list(zip(function.body.types, names, strict=True))[self._bound :]
            for spec in self._specs(type, name)
        ]
        for position, spec in source.unused:
            self._arguments.insert(position, spec)
        self._arguments = specialize(name_unused(self._arguments, source), options.shapes)
        self._own = len(self._arguments)
        leading = function.body.types[platform is not None :]
        self._arguments += [spec for position in lifted for spec in self._specs(leading[position], None)]

    def translate(self) -> module.Program:
        found = self._translate()
        results = name_results(found.signature.results, self._program, self._function)
        return replace(found, signature=replace(found.signature, results=tuple(results)))

    def _translate(self) -> module.Program:
        has_open_shapes = any(spec.shape is None or None in spec.shape for spec in self._arguments)
        is_plain = not self._bound and not self._source.unused
        if has_open_shapes and is_plain:
            found = import_broadcasting(self._program, self._function, self._arguments, self._options)
            if found is not None:
                return found
        graph = self._translate_ranked()
        specs = list(map(settled, self._arguments, graph.body.parameters))
        if self._options.shapes and specs != self._arguments:  # What was given has decided other sizes.
            self._arguments, self._sizes = specs, Sizes()
            return self._translate_ranked()
        return graph

    def _translate_ranked(self) -> Graph:
        while True:
            self._sizes.has_news = False
            try:
                return self._attempt()
            except StaleSizesError:
                continue

    def _attempt(self) -> Graph:
        translator = Translator(self._program, RULES, self._sizes, self._source.is_hosted)
        results: list[Tensor] = []

        def body(*parameters: Value) -> list[Value]:
            results.extend(_leaves(translator.call(self._function, self._items(translator, parameters))))
            if not translator.refusals:
                arguments = zip(self._arguments[: self._own], parameters, strict=False)
                shapes = [x.shape[: len(spec.shape or ())] for spec, x in arguments]
                require_same_shape(
                    self._sizes, [*shapes, *(x.shape for x in results)], self._options.same_shape
                )
            results.extend(map(translator.tensor, effects.last_results(translator)))
            return [interleave(result).value for result in results]

        region = translator.builder.region(list(self._parameter_types()), body)
        if self._sizes.has_news:
            raise StaleSizesError
        translator.check_refusals()
        specs = [
            ArraySpec(x.dtype, tuple(n if isinstance(n, int) else None for n in x.shape)) for x in results
        ]
        signature = Signature(self._function.name, tuple(self._arguments), tuple(specs))
        convention = read_convention(self._program, self._function) if self._source.is_hosted else None
        return Graph(signature, region, tuple(self._sizes.checks.values()), convention=convention)

    def _specs(self, type: DeclaredType, name: str | None) -> list[ArraySpec]:
        if isinstance(type, UnknownType):
            raise CompileError(f"{self._source.name}: an argument of {self._function.name!r}: {type.reason}")
        if isinstance(type, TupleType):
            return [spec for member in type.members for spec in self._specs(member, None)]
        return [ArraySpec(type.dtype, type.shape if type.is_ranked else None, name)]

    def _parameter_types(self) -> Iterator[Type]:
        numbers = itertools.count()
        for spec in self._arguments:
            if spec.shape is None:
                raise CompileError(
                    f"{self._source.name}: an argument has no rank; give its shape with --shape"
                )
            shape = tuple(self._sizes.argument_size(next(numbers)) if n is None else n for n in spec.shape)
            yield Type(part_type(spec.dtype), (*shape, 2) if spec.dtype.is_complex else shape)

    def _items(self, translator: Translator, parameters: tuple[Value, ...]) -> list[Item]:
        unused, own = dict(self._source.unused), parameters[: self._own]
        supply = (translator.tensor(value) for position, value in enumerate(own) if position not in unused)
        lifted = dict(zip(self._lifted, parameters[self._own :], strict=True))

        def gather(type: Any, supply: Iterator[Tensor] = supply) -> Item:
            if isinstance(type, TensorType):
                return deinterleave(next(supply)) if type.dtype.is_complex else next(supply)
            return tuple(map(gather, type.members))

        types, builder = self._function.body.types, translator.builder
        items: list[Item] = (
            [] if self._platform is None else [full(builder, (), self._platform, types[0].dtype)]
        )
        for number, (data, type) in enumerate(zip(self._source.constants, types[len(items) :], strict=False)):
            if number in lifted:
                items.append(gather(type, iter([translator.tensor(lifted[number])])))
            else:
                items.append(from_array(builder, np.frombuffer(data, type.dtype.numpy).reshape(type.shape)))
        return [*items, *map(gather, types[self._bound :])]


def _leaves(items: Any) -> Iterator[Tensor]:
    for item in items:
        yield from [item] if isinstance(item, Tensor) else _leaves(item)


def _takes_platform_index(function: Function) -> bool:
    attributes = function.mlir.attributes
    if "arg_attrs" not in attributes or not len(attributes["arg_attrs"]):
        return False
    first = attributes["arg_attrs"][0]
    return "jax.global_constant" in first and first["jax.global_constant"].value == "_platform_index"
