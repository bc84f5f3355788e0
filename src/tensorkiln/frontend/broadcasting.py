"""Imports an elementwise function whose ranks or broadcasts are known only at run time.

It is translated once for each version (see `ir/broadcasting.py`), with operands that already have one shape.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from tensorkiln.base.options import ShapeOptions
from tensorkiln.base.signature import ArraySpec, Signature
from tensorkiln.frontend.ops.tensor import Tensor, deinterleave, interleave, part_type
from tensorkiln.frontend.reading.program import Function, Instruction, Program, TensorType
from tensorkiln.frontend.rules import RULES, chlo, elementwise, externs, tensorflow
from tensorkiln.frontend.shapes.given_shapes import check_same_shape
from tensorkiln.frontend.shapes.sizes import Sizes
from tensorkiln.frontend.translator import Translator
from tensorkiln.ir import graph as g
from tensorkiln.ir.broadcasting import Broadcasting, Family, Fit, Symbols, Version
from tensorkiln.ir.graph import Graph, Type, Value
from tensorkiln.ir.index import Index, Shape, bounds, strides

_CONSTANTS = {"tf.Const", "stablehlo.constant", "chlo.constant", "arith.constant"}
_ELEMENTWISE = {
    *tensorflow.ELEMENTWISE,
    *(name for name in (*elementwise.RULES, *chlo.RULES) if name.startswith(("stablehlo.", "chlo."))),
    *("stablehlo.reduce_precision", "tensor.cast", tensorflow.BROADCAST),
}
# With more operands than this, there are too many ways for some of them to be scalars to have a version each.
_MOST_TOLD_APART = 3
_NOT_ELEMENTWISE = (
    "a function with unranked arguments may hold only elementwise ops that broadcast as NumPy does; "
    "give the arguments' ranks with --shape"
)


def import_broadcasting(
    program: Program, function: Function, arguments: Sequence[ArraySpec], options: ShapeOptions
) -> Broadcasting | None:
    """None if one Graph can say what the function does."""
    is_ranked = all(spec.shape is not None for spec in arguments)
    if is_ranked and not any(map(_broadcasts, function.body.instructions)) and not function.calls:
        return None
    if not all(isinstance(type, TensorType) for type in function.body.types):
        return None
    ops: list[Instruction] = []
    results = _inline(program, function, range(len(arguments)), itertools.count(len(arguments)), ops)
    others = [op for op in ops if not is_elementwise(op)]
    if is_ranked and (others or not any(map(_broadcasts, ops))):
        return None
    translator = Translator(program, RULES, Sizes())
    for op in others:
        translator.refuse(op, _NOT_ELEMENTWISE if op.name in RULES else "this op is not supported")
    translator.check_refusals()
    check_same_shape(options.same_shape, len(arguments) + len(results))
    importer = _Importer(program, function, arguments, ops, results, options)
    return None if is_ranked and not importer.broadcasts_open_sizes() else importer.translate()


def is_elementwise(op: Instruction) -> bool:
    has_own_axes = op.attribute("broadcast_dimensions") is not None or "NCHW" in str(
        op.attribute("data_format")
    )
    is_plain = len(op.types) == 1 and isinstance(op.types[0], TensorType) and not op.blocks
    if op.name == "stablehlo.custom_call" and str(op.attribute(externs.KIND)) == '"elementwise"':
        return bool(op.types) and all(isinstance(type, TensorType) for type in op.types)
    return is_plain and (op.name in _CONSTANTS or (op.name in _ELEMENTWISE and not has_own_axes))


def _broadcasts(op: Instruction) -> bool:
    """Whether a size of `?` that turns out to be 1 may grow."""
    is_implicit = op.name in tensorflow.ELEMENTWISE or op.name.startswith(
        ("chlo.broadcast_", tensorflow.BROADCAST)
    )
    return is_implicit and len(op.operands) > 1 and op.name != "tf.BiasAdd"


def _inline(
    program: Program, function: Function, given: Sequence[int], fresh: Iterator[int], ops: list[Instruction]
) -> list[int]:
    """Appends the function's ops, with their values numbered afresh, and returns its results."""
    numbers = dict(zip(function.body.parameters, given, strict=True))
    for op in function.body.instructions:
        operands = [numbers[operand] for operand in op.operands]
        if op.callee is None:
            ops.append(replace(op, operands=operands, results=[next(fresh) for _ in op.results]))
        results = _inline(program, program.function(op.callee), operands, fresh, ops) if op.callee else None
        numbers.update(zip(op.results, ops[-1].results if results is None else results, strict=True))
    return [numbers[result] for result in function.body.results]


class _Importer:
    def __init__(
        self,
        program: Program,
        function: Function,
        arguments: Sequence[ArraySpec],
        ops: Sequence[Instruction],
        results: Sequence[int],
        options: ShapeOptions,
    ) -> None:
        self._program, self._function, self._arguments = program, function, arguments
        self._ops, self._results, self._options = ops, results, options
        self._constants: list[tuple[int, ...]] = []
        # The operands that each value depends on.
        self._sources = {number: frozenset([number]) for number in range(len(arguments))}
        for op in ops:
            own = frozenset[int]().union(*(self._sources[operand] for operand in op.operands))
            if op.name in _CONSTANTS and (shape := self._constant_shape(op)):
                own = frozenset([len(arguments) + len(self._constants)])
                self._constants.append(shape)
            self._sources.update(dict.fromkeys(op.results, own))
        self._shapes = [*(spec.shape for spec in arguments), *self._constants]
        self._families: dict[frozenset[int], list[int]] = {}
        for position, value in enumerate(results):
            self._families.setdefault(self._sources[value], []).append(position)

    def broadcasts_open_sizes(self) -> bool:
        return any(len(self._varying(sorted(operands))) > 1 for operands in self._families)

    def translate(self) -> Broadcasting:
        families: list[Family] = []
        for sources, results in self._families.items():
            operands = sorted(sources)
            choices = list(self._choices(operands, results))
            first = families[-1].symbols.end if families else 0
            family = Family(
                tuple(operands), tuple(results), Symbols(first, choices[-1][0], len(operands)), ()
            )
            versions = (Version(rank, fits, self._graph(family, rank, fits)) for rank, fits in choices)
            families.append(replace(family, versions=tuple(versions)))
        declared = map(
            self._program.declared_type, self._function.mlir.attributes["function_type"].value.results
        )
        specs = (
            ArraySpec(x.dtype, x.shape if x.is_ranked else None)
            for x in declared
            if isinstance(x, TensorType)
        )
        signature = Signature(self._function.name, tuple(self._arguments), tuple(specs))
        return Broadcasting(signature, tuple(self._constants), self._options.same_shape, tuple(families))

    def _constant_shape(self, op: Instruction) -> tuple[int, ...]:
        translator = Translator(self._program, RULES, Sizes())
        region = translator.builder.region([], lambda: translator.translate(op, [])[0].parts)
        translator.check_refusals()
        return tuple(bounds(size)[0] for size in region.results[0].shape)

    def _is_same(self, operand: int) -> bool:
        return operand < len(self._arguments) and operand in self._options.same_shape

    def _varying(self, operands: Sequence[int]) -> list[list[int]]:
        """The operands that may have several elements, with those of one shape together, and first."""
        larger = [x for x in operands if (shape := self._shapes[x]) is None or set(shape) - {1}]
        same = [x for x in larger if self._is_same(x)]
        return [*([same] if same else []), *([x] for x in larger if x not in same)]

    def _choices(
        self, operands: Sequence[int], results: Sequence[int]
    ) -> Iterator[tuple[int, tuple[Fit, ...]]]:
        """Each version's rank and fits, the most special first."""
        groups = self._varying(operands)
        has_same_result = any(len(self._arguments) + x in self._options.same_shape for x in results)
        whole = int(len(groups) == 1 or (has_same_result and any(self._is_same(x[0]) for x in groups)))

        def fits(each: Sequence[Fit]) -> tuple[Fit, ...]:
            known = {
                x: fit
                for group, fit in zip(groups, [Fit.WHOLE] * whole + [*each], strict=True)
                for x in group
            }
            return tuple(known.get(operand, Fit.SCALAR) for operand in operands)

        free = len(groups) - whole
        yield 1, fits([Fit.WHOLE] * free)
        if not free:
            return
        if free <= _MOST_TOLD_APART:
            mixed = itertools.product((Fit.WHOLE, Fit.SCALAR), repeat=free)
            yield from ((1, fits(x)) for x in mixed if Fit.SCALAR in x and (whole or Fit.WHOLE in x))
        else:
            yield 1, fits([Fit.ANY] * free)
        most = self._options.max_supported_rank
        most = min(most, max(most if (shape := self._shapes[x]) is None else len(shape) for x in operands))
        yield from ((rank, fits([Fit.ANY] * free)) for rank in sorted({2, most}) if 2 <= rank <= most)

    def _graph(self, family: Family, rank: int, fits: Sequence[Fit]) -> Graph:
        translator, symbols = Translator(self._program, RULES, Sizes()), family.symbols
        shape = symbols.shape(rank)
        places = {operand: number for number, operand in enumerate(family.operands)}

        def spread(operand: int, x: Tensor) -> Tensor:
            number = places[operand]
            if x.shape == shape:
                return x
            if x.value.size == 1:
                return x.reshape(()).broadcast(shape)
            steps: dict[Fit, Sequence[Index]] = {
                Fit.WHOLE: strides(shape),
                Fit.SCALAR: [0] * rank,
                Fit.ANY: symbols.strides(number, rank),
            }
            op, flat = g.Strided(tuple(steps[fits[number]])), x.reshape([x.value.size])
            return flat.map(lambda part: translator.builder.emit(op, [part], [Type(part.dtype, shape)])[0])

        def stored_shape(argument: int) -> Shape:
            fit = fits[places[argument]] if argument in places else Fit.SCALAR
            return (
                shape
                if fit is Fit.WHOLE
                else ()
                if fit is Fit.SCALAR
                else (symbols.elements(places[argument]),)
            )

        def body(*parameters: Value) -> list[Value]:
            values: dict[int, Any] = {}
            for number, (spec, parameter) in enumerate(zip(self._arguments, parameters, strict=True)):
                if number in places:
                    x = translator.tensor(parameter)
                    values[number] = spread(number, deinterleave(x) if spec.dtype.is_complex else x)
            for op in self._ops:
                sources = self._sources[op.results[0]]
                if op.name in _CONSTANTS and sources <= places.keys():
                    (x,) = translator.translate(op, [])
                    values[op.results[0]] = spread(min(sources), x) if sources else x
                elif sources <= places.keys():
                    unranked = replace(op, types=[type._replace(is_ranked=False) for type in op.types])
                    results = translator.translate(unranked, [values[x] for x in op.operands])
                    values.update(zip(op.results, results, strict=True))
            translator.check_refusals()
            return [interleave(values[self._results[x]].broadcast(shape)).value for x in family.results]

        types = [
            Type(part_type(spec.dtype), stored_shape(number) + (2,) * spec.dtype.is_complex)
            for number, spec in enumerate(self._arguments)
        ]
        region = translator.builder.region(types, body)
        return Graph(Signature(self._function.name, (), ()), region)
