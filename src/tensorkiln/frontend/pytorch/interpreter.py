"""Walks a graph of ATen ops, and applies the rules."""

from __future__ import annotations

import operator
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.ops.tensor import Tensor, from_array, full
from tensorkiln.frontend.pytorch import control
from tensorkiln.frontend.pytorch.arrays import as_array
from tensorkiln.frontend.pytorch.decomposing import TRACED, Decompositions
from tensorkiln.frontend.pytorch.mutation import pure_twin
from tensorkiln.frontend.pytorch.numbers import as_tensor, calculate
from tensorkiln.frontend.pytorch.rules import RULES, TAKE_OFFSETS
from tensorkiln.frontend.pytorch.symbols import DEPENDS_ON_DATA, Symbols
from tensorkiln.frontend.pytorch.table import RANDOM, Call, Noise, element_type
from tensorkiln.frontend.refusals import UnsupportedError
from tensorkiln.frontend.shapes.checked_builder import CheckedBuilder
from tensorkiln.ir.index import Index, Sum

_STORAGE_OPTIONS = {"device", "dtype", "layout", "memory_format"}
_STORAGE_OPTIONS |= {"non_blocking", "pin_memory", "requires_grad"}
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
# ATen has thousands of overloads. With one that a rule does not expect, it trips in one of these ways.
_TRIPS = (ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


class Interpreter:
    def __init__(
        self, builder: CheckedBuilder, symbols: Symbols, noise: Noise | None, known: Decompositions
    ) -> None:
        self.refusals: list[str] = []
        self._builder, self._symbols, self._noise, self._decompositions = builder, symbols, noise, known
        self._expanding: list[Any] = []  # The ops whose decompositions lie around the current one.

    def run(self, module: Any, arguments: Sequence[Any]) -> list[Any]:
        values: dict[Any, Any] = {}
        supply = iter(arguments)
        for node in module.graph.nodes:
            given, named = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "placeholder":
                values[node] = next(supply)
                self._symbols.define(node.meta.get("val"), values[node])
            elif node.op == "get_attr":
                held = operator.attrgetter(node.target)(module)
                is_tensor = isinstance(held, torch.Tensor)
                values[node] = from_array(self._builder, as_array(held)) if is_tensor else held
            elif node.op == "output":
                return list(given[0]) if isinstance(given[0], list | tuple) else [given[0]]
            elif self._expanding:
                values[node] = self._call(node, given, named)
            else:
                values[node] = self._call_or_refuse(node, given, named)
        raise AssertionError("a graph ends in its output")

    def _call_or_refuse(self, node: Any, given: Any, named: Any) -> Any:
        name = str(node.target) if isinstance(node.target, torch._ops.OpOverload) else node.target.__name__
        self._builder.sizes.place = name
        try:
            return self._call(node, given, named)
        except UnsupportedError as error:
            inner = self._expanding[-1] if self._expanding else node.target
            is_own = inner is node.target or str(error) in (RANDOM, DEPENDS_ON_DATA)
            self.refusals.append(f"{_place(node)}{name}: {'' if is_own else f'it needs {inner}: '}{error}")
        except _TRIPS as error:
            if not self.refusals:  # Otherwise it may only have tripped over a stand-in.
                reason = (str(error).strip() or type(error).__name__).splitlines()[0]
                self.refusals.append(f"{_place(node)}{name}: this use of it is not supported ({reason})")
        self._expanding.clear()
        self._builder.sizes.is_misled = True
        return pytree.tree_map(self._stand_in, node.meta.get("val"))

    def _stand_in(self, example: Any) -> Any:
        """Takes the place of what was refused, so that the walk goes on and finds every other refusal."""
        if not isinstance(example, torch.Tensor):
            return 1
        shape = [self._traced_size(size) or 1 for size in example.shape]
        for size, chosen in zip(example.shape, shape, strict=True):
            self._symbols.define(size, chosen)
        return full(self._builder, shape, 0, DType.BOOL if example.dtype is torch.bool else DType.F32)

    def _call(self, node: Any, given: Any, named: Any) -> Any:
        target = node.target
        if target is operator.getitem:
            return given[0][given[1]]
        if isinstance(target, torch._ops.HigherOrderOperator):
            return control.apply(target.name(), self._builder, self.run, given)
        if not isinstance(target, torch._ops.OpOverload):
            return calculate(self._builder, target.__name__, *given)
        examples, tree = pytree.tree_flatten(node.meta.get("val"))
        tensors = (x for x in examples if isinstance(x, torch.Tensor))
        if any(x.layout is not torch.strided or x.is_nested for x in tensors):
            raise UnsupportedError("sparse and nested tensors are not supported")
        found = self._apply(node, given, named, examples)
        # A rule may serve a twin of the op that has more results, and a check has none.
        results = [*(found if isinstance(found, list | tuple) else [found]), None]
        return tree.unflatten([self._conformed(*pair) for pair in zip(results, examples, strict=False)])

    def _apply(self, node: Any, given: Any, named: Any, results: list[Any]) -> Any:
        op = pure_twin(node.target) or node.target
        overload = str(op).removeprefix("aten.")
        name = overload.rpartition(".")[0]
        examples, options = torch.fx.node.map_arg((node.args, node.kwargs), lambda x: x.meta.get("val"))
        if rule := RULES.get(overload) or RULES.get(name):
            if name not in TAKE_OFFSETS and _has_data_as_size(op, given):
                raise UnsupportedError(DEPENDS_ON_DATA)
            names = op.namespace, op.overloadpacket.__name__
            call = Call(self._builder, self._symbols, self._noise, *names, examples, results)
            found = rule(call, *given, **{key: x for key, x in named.items() if key not in _STORAGE_OPTIONS})
            if found is not NotImplemented:
                return found
        is_repeated = op in self._expanding
        self._expanding.append(op)
        if is_repeated:
            raise UnsupportedError("this op is not supported")
        if torch.Tag.nondeterministic_seeded in op.tags and not self._noise and not op._can_decompose():
            raise UnsupportedError(RANDOM)
        module = self._decompositions.find(op, examples, options)
        pairs = zip(pytree.tree_leaves((given, named)), pytree.tree_leaves((examples, options)), strict=True)
        found = self.run(module, [x for x, example in pairs if isinstance(example, TRACED)])
        self._expanding.pop()
        return found

    def _conformed(self, x: Any, example: Any) -> Any:
        """With the traced type, and with each traced size that is spelled more simply than ours."""
        if not isinstance(example, torch.Tensor):
            self._symbols.define(example, x)
            return x
        if x is None:
            return x
        x = as_tensor(self._builder, x, element_type(example.dtype))
        shape = []
        for ours, size in zip(x.shape, example.shape, strict=True):
            self._symbols.define(size, ours)
            traced = ours if isinstance(ours, int) and not isinstance(size, int) else self._traced_size(size)
            is_simpler = isinstance(traced, int) or len(str(traced or ours)) < len(str(ours))
            shape.append(traced if is_simpler else ours)
        return x.map(lambda part: self._builder.conform(part, shape))

    def _traced_size(self, size: Any) -> Index | None:
        found = self._symbols.value(size) if isinstance(size, int) or size in self._symbols else None
        return found if isinstance(found, int | Sum) else None


def _has_data_as_size(op: Any, given: Sequence[Any]) -> bool:
    return any(
        isinstance(x, Tensor) and "int" in str(argument.type)
        for argument, value in zip(op._schema.arguments, given, strict=False)
        for x in (value if isinstance(value, list) else [value])
    )


def _place(node: Any) -> str:
    """The innermost line outside PyTorch itself, if there is one."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not frame[0].startswith(torch.__path__[0])] or frames
    return f"{own[-1][0]}:{own[-1][1]}: " if own else ""
