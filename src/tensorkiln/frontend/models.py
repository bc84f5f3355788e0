"""Imports a model that is no MLIR program: one whose front end is a table over the op library."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from tensorkiln.base.errors import CompileError
from tensorkiln.base.options import ShapeOptions
from tensorkiln.base.signature import ArraySpec, Signature
from tensorkiln.frontend.ops.tensor import Tensor, deinterleave, from_array, interleave, part_type
from tensorkiln.frontend.reading.source import Model, Source
from tensorkiln.frontend.refusals import RefusalsError, UnsupportedError, listing
from tensorkiln.frontend.shapes.checked_builder import CheckedBuilder
from tensorkiln.frontend.shapes.given_shapes import require_same_shape, settled, specialize
from tensorkiln.frontend.shapes.sizes import Sizes, StaleSizesError
from tensorkiln.ir.graph import Graph, Type, Value


def import_model(source: Source, model: Model, options: ShapeOptions, lifted: Sequence[int]) -> Graph:
    """The source's constants at the positions `lifted` become further arguments, after the others."""
    arguments, sizes = specialize(model.arguments, options.shapes), Sizes()
    while True:
        sizes.has_news = sizes.is_misled = False
        try:
            graph = _attempt(source, model, options, arguments, lifted, sizes)
        except StaleSizesError:
            continue
        except (RefusalsError, UnsupportedError) as error:
            raise CompileError(listing(source.name, list(map(str, error.args)))) from None
        except RecursionError:
            raise CompileError(f"{source.name} is nested too deeply") from None
        found = list(map(settled, arguments, graph.body.parameters))
        if not options.shapes or found == arguments:
            return graph
        arguments, sizes = found, Sizes()  # What was given has decided other sizes.


def _attempt(
    source: Source,
    model: Model,
    options: ShapeOptions,
    arguments: Sequence[ArraySpec],
    lifted: Sequence[int],
    sizes: Sizes,
) -> Graph:
    builder, results = CheckedBuilder(sizes, options.check_indices), list[Tensor]()
    specs = [*arguments, *(model.held[number] for number in lifted)]

    def body(*parameters: Value) -> list[Value]:
        given = [Tensor(builder, x) for x in parameters]
        given = [
            deinterleave(x) if spec.dtype.is_complex else x for x, spec in zip(given, specs, strict=True)
        ]
        outside, own = dict(zip(lifted, given[len(arguments) :], strict=True)), given[: len(arguments)]
        held = [
            outside[number] if number in outside else from_array(builder, _array(data, spec))
            for number, (data, spec) in enumerate(zip(source.constants, model.held, strict=True))
        ]
        results.extend(model.translate(builder, own, held))
        require_same_shape(sizes, [x.shape for x in (*own, *results)], options.same_shape)
        return [interleave(x).value for x in results]

    region = builder.region(list(_types(specs, sizes, source.name)), body)
    if sizes.has_news:
        raise StaleSizesError
    given = [ArraySpec(x.dtype, tuple(n if isinstance(n, int) else None for n in x.shape)) for x in results]
    named = tuple(replace(x, name=name) for x, name in zip(given, model.result_names, strict=True))
    return Graph(Signature("main", tuple(specs), named), region, tuple(sizes.checks.values()))


def _array(data: bytes | memoryview, spec: ArraySpec) -> np.ndarray:
    return np.frombuffer(data, spec.dtype.numpy).reshape([size or 0 for size in spec.shape or ()])


def _types(specs: Sequence[ArraySpec], sizes: Sizes, source: str) -> Iterator[Type]:
    numbers = itertools.count()
    for spec in specs:
        if spec.shape is None:
            raise CompileError(
                f"{source}: the argument {spec.name!r} has no rank; give its shape with --shape"
            )
        shape = tuple(sizes.argument_size(next(numbers)) if n is None else n for n in spec.shape)
        yield Type(part_type(spec.dtype), shape + (2,) * spec.dtype.is_complex)
