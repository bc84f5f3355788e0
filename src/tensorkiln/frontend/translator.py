"""Walks a program, inlining calls, and hands each op to its rule."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar

from tensorkiln.base.errors import CompileError
from tensorkiln.frontend.ops.tensor import Item, Tensor, flatten, full, regroup
from tensorkiln.frontend.reading import limits
from tensorkiln.frontend.reading.parser import describe_origin
from tensorkiln.frontend.reading.program import (
    TOKEN,
    Block,
    DeclaredType,
    Function,
    Instruction,
    Program,
    TensorType,
    TupleType,
    UnknownType,
    nesting_error,
)
from tensorkiln.frontend.refusals import UnsupportedError, listing
from tensorkiln.frontend.shapes.checked_builder import CheckedBuilder
from tensorkiln.frontend.shapes.size_arithmetic import SizeArithmetic
from tensorkiln.frontend.shapes.sizes import Sizes, StaleSizesError
from tensorkiln.ir.graph import Value
from tensorkiln.ir.graph_builder import Body, GraphBuilder
from tensorkiln.ir.index import Index, Shape

# Takes the translator, the op and its operands. Returns the result, or a list of the results.
Rule: TypeAlias = Callable[..., "Item | list[Any]"]
_SomeRule = TypeVar("_SomeRule", bound=Rule)

_TRIPS = (
    ArithmeticError,
    AttributeError,
    LookupError,
    TypeError,
    ValueError,
)  # A rule on operands it cannot expect.
_MISFIT = "its operands, attributes or results are not what that name calls for"


class Rules(dict[str, Rule]):
    """By the name of the op, or `@target` for a custom call."""

    def add(self, *names: str) -> Callable[[_SomeRule], _SomeRule]:
        """A name without a dialect is StableHLO's."""

        def register(rule: _SomeRule) -> _SomeRule:
            self.update(
                {name if "." in name or name[0] == "@" else f"stablehlo.{name}": rule for name in names}
            )
            return rule

        return register


class Translator:
    def __init__(
        self, program: Program, rules: Mapping[str, Rule], sizes: Sizes, is_hosted: bool = False
    ) -> None:
        self.is_hosted = is_hosted  # As in `Source`.
        self.loops = 0  # How many lie around the current op.
        self.program = program
        self.rules = rules
        self.sizes = sizes
        sizes.is_misled = False
        self.builder = CheckedBuilder(sizes) if program.has_open_sizes else GraphBuilder()
        self.arithmetic = SizeArithmetic(sizes)
        self.refusals: dict[Instruction, str] = {}
        self.cache: dict[object, Any] = {}  # For what rules want to work out once.
        self._values: list[Any] = []
        self._depth = 0
        self._calls: list[Instruction] = []  # Those being inlined, the outermost first.

    @contextmanager
    def inside(self, function: Function) -> Iterator[None]:
        """Makes it the current function, whose blocks `run` and `body` take."""
        outer, self._values = self._values, [None] * function.values
        try:
            yield
        finally:
            self._values = outer

    def call(self, function: Function, arguments: Sequence[Item]) -> list[Any]:
        with self.inside(function):
            return self.run(function.body, arguments)

    def run(self, block: Block, arguments: Sequence[Item]) -> list[Any]:
        """Translates a block of the current function. Calls use no Python stack, so they nest freely."""
        if self._depth > limits.REGION_DEPTH:
            raise nesting_error(self.program.name)
        self._depth += 1
        callers: list[tuple[Instruction, Block, Iterator[Instruction], list[Any]]] = []
        values, remaining = self._values, iter(block.instructions)
        _assign(values, block.parameters, arguments)
        while True:
            for op in remaining:
                operands = [values[number] for number in op.operands]
                if op.callee is None or self._has_own_rule(op):
                    _assign(values, op.results, self.translate(op, operands))
                    continue
                if self.sizes.has_news:
                    raise StaleSizesError
                callers.append((op, block, remaining, values))
                self._calls.append(op)
                callee = self.program.function(op.callee)
                block, remaining = callee.body, iter(callee.body.instructions)
                values = self._values = [None] * callee.values
                _assign(values, block.parameters, operands)
                break
            else:
                results = [values[number] for number in block.results]
                if not callers:
                    self._depth -= 1
                    return results
                op, block, remaining, values = callers.pop()
                self._calls.pop()
                self._values = values
                _assign(values, op.results, results)

    def body(self, block: Block, models: Sequence[Item]) -> Body:
        """The block as a function of flat values, which are grouped like the models."""
        return lambda *values: flatten(self.run(block, regroup(models, values)))

    def tensor(self, value: Value) -> Tensor:
        return Tensor(self.builder, value)

    def indices(self, x: Tensor) -> list[Index]:
        """The elements of a tensor that holds sizes."""
        indices = self.arithmetic.evaluate(x.value)
        if indices is None:
            raise UnsupportedError("a size depends on data; sizes may depend only on the arguments' shapes")
        return indices

    def result_shape(self, op: Instruction, guess: Sequence[Index]) -> Shape:
        """The declared shape of the first result, with the guess for each size that it leaves open."""
        return tuple(guess[axis] if size is None else size for axis, size in enumerate(op.shape))

    def run_unverified(self, rule: Rule, op: Instruction, operands: Sequence[Item]) -> list[Any]:
        """For a custom call or a composite, whose operands and attributes no verifier has looked at."""
        # XLA returns several results as one tuple.
        is_packed = len(op.types) == 1 and isinstance(op.types[0], TupleType) and op.types[0] is not TOKEN
        op = replace(op, types=list(op.types[0].members)) if is_packed else op
        try:
            result = rule(self, op, *operands)
            results = result if isinstance(result, list) else [result]
            if all(_fits(x, type) for x, type in zip(results, op.types, strict=True)):
                return [tuple(results)] if is_packed else results
        except _TRIPS as error:
            raise UnsupportedError(_MISFIT) from error
        raise UnsupportedError(_MISFIT)

    def check_refusals(self) -> None:
        if self.refusals:
            raise CompileError(listing(self.program.name, list(self.refusals.values())))

    def _has_own_rule(self, op: Instruction) -> bool:
        return op.name != "func.call" and f"composite.{op.value('name')}" in self.rules

    def translate(self, op: Instruction, operands: list[Any]) -> list[Any]:
        """One op that is not a call. If it is refused, that is noted, and stand-ins come back."""
        builder, depth = self.builder, self._depth
        try:
            rule = self.rules.get(op.name)
            if rule is None:
                raise UnsupportedError("this op is not supported")
            for type in op.types:
                if isinstance(type, UnknownType):
                    raise UnsupportedError(type.reason)
            if isinstance(builder, CheckedBuilder):
                self.sizes.place = op.name
            result = rule(self, op, *operands)
            results = result if isinstance(result, list) else [result]
            if isinstance(builder, CheckedBuilder):
                return [_conform(builder, x, type) for x, type in zip(results, op.types, strict=True)]
            # The verifier cannot check an op that takes its sizes as operands.
            if isinstance(result, Tensor) and result.shape != op.shape and not self.refusals:
                raise UnsupportedError(f"its result has the shape {list(result.shape)}, not that of its type")
            return results
        except UnsupportedError as error:
            self.refuse(op, str(error))
        except _TRIPS:
            if not self.refusals:  # Otherwise the rule has only tripped over a stand-in.
                raise
        self._depth = depth
        return [self.stand_in(type) for type in op.types]

    def refuse(self, op: Instruction, reason: str) -> None:
        name = (
            f"custom call @{op.value('call_target_name')}"
            if op.name == "stablehlo.custom_call"
            else op.mlir.name
        )
        self.sizes.is_misled = True
        if op not in self.refusals:
            locations = [each.mlir.location for each in (op, *reversed(self._calls))]
            self.refusals[op] = f"{describe_origin(locations, self.program.name)}: {name}: {reason}"

    def stand_in(self, type: DeclaredType) -> Item:
        """Takes the place of what was refused, so that the walk goes on and finds every other refusal."""
        if isinstance(type, TensorType):
            return full(self.builder, [1 if size is None else size for size in type.shape], 0, type.dtype)
        return tuple(map(self.stand_in, type.members)) if isinstance(type, TupleType) else ()


def _assign(values: list[Any], numbers: Sequence[int], items: Sequence[Item]) -> None:
    for number, item in zip(numbers, items, strict=True):
        values[number] = item


def _fits(item: Item, type: DeclaredType) -> bool:
    if not isinstance(item, Tensor) or not isinstance(type, TensorType):
        return not isinstance(item, Tensor) and isinstance(type, TupleType)
    sizes = zip(item.shape, type.shape, strict=True) if type.is_ranked else ()
    return item.dtype is type.dtype and all(b in (None, a) or not isinstance(a, int) for a, b in sizes)


def _conform(builder: CheckedBuilder, item: Item, type: DeclaredType) -> Item:
    if isinstance(item, Tensor) and isinstance(type, TensorType) and type.is_ranked:
        if item.rank != len(type.shape):
            raise UnsupportedError(f"its result has rank {item.rank}, not that of its type")
        return item.map(lambda part: builder.conform(part, type.shape))
    return item
