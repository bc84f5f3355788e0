"""The sizes that PyTorch traced as symbols, and what it assumed of them."""

from __future__ import annotations

import ast
import functools
import re
from typing import Any

import torch
from torch.utils._sympy.printers import PythonPrinter

from tensorkiln.frontend.pytorch.numbers import Fact, Number, calculate
from tensorkiln.frontend.refusals import UnsupportedError
from tensorkiln.frontend.shapes.checked_builder import CheckedBuilder
from tensorkiln.ir.index import Index, Sum

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
DEPENDS_ON_DATA = "a size depends on data; keep the size fixed, and mask with torch.where"

_NO_LIMIT = 2**31
_OPERATORS = {"Mult": "mul", "Div": "truediv", "USub": "neg", "UAdd": "pos", "NotEq": "ne", "LtE": "le"}
_OPERATORS |= {"GtE": "ge", "BitAnd": "and", "BitOr": "or", "BitXor": "xor"}


@functools.lru_cache(maxsize=4096)
def as_python(expression: Any) -> str:
    """A SymPy expression as a saved export spells its guards, so that one reader serves both."""
    return str(PythonPrinter().doprint(expression))


@functools.lru_cache(maxsize=4096)
def _parsed(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


class Symbols:
    def __init__(self, builder: CheckedBuilder) -> None:
        self._builder, self._sizes = builder, builder.sizes
        self._values: dict[str, Number] = {}
        self._labels: dict[str, str] = {}  # For messages: the first axis that has the size.
        self._known: dict[Any, Number] = {}

    def __contains__(self, example: Any) -> bool:
        return all(symbol.name in self._values for symbol in example.node.expr.free_symbols)

    def define(self, example: Any, value: Number) -> None:
        """If the example is one symbol with no value yet."""
        if isinstance(example, SYMBOLIC) and example.node.expr.is_Symbol:
            self._values.setdefault(example.node.expr.name, value)

    def bind(self, axes: list[tuple[Any, Index, str]]) -> None:
        """Each has an argument's traced size, its real one, and a label. Each call checks that they agree."""
        for example, size, label in sorted(axes, key=lambda axis: not axis[0].node.expr.is_Symbol):
            expression = example.node.expr
            if example not in self and len(expression.free_symbols) == 1:
                (symbol,) = expression.free_symbols
                offset, scale = expression.subs(symbol, 0), expression.coeff(symbol)
                if scale.is_Integer and scale > 0 and expression == scale * symbol + offset:
                    self._values[symbol.name] = (size - int(offset)) // int(scale)
                    self._labels[symbol.name] = (
                        label if expression.is_Symbol else f"({label} - {offset}) / {scale}"
                    )
        for example, size, label in axes:
            if example in self:
                text = self.spelled(example)
                message = f"{label} is {{0}}, but the export needs it to be {text}, which is {{1}}"
                self._sizes.require_equal(self.size(example), size, message, (size, self.size(example)))

    def require_range(self, expression: Any, lower: Any, upper: Any) -> None:
        """PyTorch traces as if no size were below 2, and then lets the program run on a size of 1."""
        if all(symbol.name in self._labels for symbol in expression.free_symbols):
            text = as_python(expression)
            if lower > 0:
                self.require(f"{text} >= {lower if lower > 2 else 1}")
            if upper < _NO_LIMIT:
                self.require(f"{text} <= {upper}")

    def require(self, guard: str) -> None:
        try:
            fact = self._evaluate(_parsed(guard))
        except KeyError:
            return  # It is about data, or about strides.
        if not isinstance(fact, bool | Fact):
            if self._labels.keys().isdisjoint(re.findall(r"\w+", guard)):
                return
            raise UnsupportedError(
                f"the export assumed {self._labelled(guard)}, which is no integer arithmetic"
            )
        self.require_fact(fact, f"torch.export assumed that {self._labelled(guard)}")

    def require_fact(self, fact: bool | Fact, message: str) -> None:
        if isinstance(fact, Fact) and fact.equal:
            self._sizes.require_equal(*fact.equal, message)
        elif isinstance(fact, Fact) and fact.parts:
            for part in fact.parts:
                self.require_fact(part, message)
        else:
            self._sizes.require(fact.holds if isinstance(fact, Fact) else fact - 1, message)

    def value(self, example: Any) -> Number:
        if not isinstance(example, SYMBOLIC):
            return example  # type: ignore[no-any-return]
        expression = example.node.expr
        if example not in self:
            raise UnsupportedError(DEPENDS_ON_DATA)
        if expression not in self._known:
            found = self._evaluate(_parsed(as_python(expression)))
            if not isinstance(found, int | Sum):  # A tensor belongs to the region that it was made in.
                return found
            self._known[expression] = found
        return self._known[expression]

    def size(self, example: Any) -> Index:
        if not isinstance(size := self.value(example), int | Sum):
            raise UnsupportedError(DEPENDS_ON_DATA)
        return size

    def spelled(self, example: Any) -> str:
        return self._labelled(as_python(example.node.expr)) if isinstance(example, SYMBOLIC) else str(example)

    def _labelled(self, text: str) -> str:
        return re.sub(r"\w+", lambda word: self._labels.get(word[0], word[0]), text)

    def _evaluate(self, node: ast.expr) -> Number:
        operands: list[ast.expr]
        match node:
            case ast.Constant(int() | float() as number):
                return number
            case ast.Name(name):
                return self._values[name]
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                name, operands = type(op).__name__, [left, right]
            case ast.UnaryOp(op, operand):
                name, operands = type(op).__name__, [operand]
            case ast.BoolOp(op, operands):
                name = type(op).__name__
            case ast.IfExp(test, chosen, otherwise):
                name, operands = "ite", [test, chosen, otherwise]
            case ast.Call(ast.Name(name) | ast.Attribute(attr=name), operands):
                pass
            case _:
                raise KeyError(node)
        return calculate(self._builder, _OPERATORS.get(name, name.lower()), *map(self._evaluate, operands))
