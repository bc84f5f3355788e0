"""The table of rules, and the node as a rule sees it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.onnx.graphs import Graph
from tensorkiln.frontend.onnx.known import Known
from tensorkiln.frontend.ops.tensor import Tensor, full, stack
from tensorkiln.frontend.refusals import UnsupportedError, fixed
from tensorkiln.frontend.shapes.checked_builder import CheckedBuilder
from tensorkiln.ir.index import Index

# It takes the `Op` and then the inputs, with None for one that is left out.
Function: TypeAlias = Callable[..., Tensor | Sequence[Tensor | None]]
_Function = TypeVar("_Function", bound=Function)

DEPENDS_ON_DATA = (
    "a size or an axis depends on data; make that input a constant, compute it from shapes, "
    "or cut the model there and pass a tensor of that size"
)


class Rule(NamedTuple):
    function: Function
    needs: Sequence[int] = ()  # The inputs that must be known from sizes alone.
    is_wide: bool = False  # It works in f32 at least, and float results go back to the first input's type.


RULES: dict[str, Rule] = {}


def rule(*kinds: str, needs: Sequence[int] = (), is_wide: bool = False) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        RULES.update(dict.fromkeys(kinds, Rule(function, needs, is_wide)))
        return function

    return register


@dataclass
class Op:
    kind: str  # Without its domain.
    version: int  # The opset that brought this definition.
    attributes: dict[str, Any]  # With the schema's defaults.
    outputs: Sequence[str]
    builder: CheckedBuilder
    known: Known
    run: Callable[[Graph, Sequence[Tensor]], list[Tensor]]  # One of its graphs.

    def __getitem__(self, name: str) -> Any:
        if name not in self.attributes:
            raise UnsupportedError(f"it lacks the attribute {name}")
        return self.attributes[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    def choice(self, name: str, *choices: Any) -> Any:
        """The first is the default."""
        value = self.get(name, choices[0])
        require(value in choices, f"{name}={value!r} is not supported")
        return value

    def wants(self, output: int) -> bool:
        return any(self.outputs[output : output + 1])

    def axis(self, rank: int, default: int = 0) -> int:
        return within([self.get("axis", default)], rank)[0]

    def sizes(self, x: Tensor | None, attribute: str = "") -> list[Index]:
        """An input's elements. Without it, those of the attribute that earlier opsets have in its place."""
        if x is None:
            return list(self.get(attribute, ()))
        found = self.known.evaluate(x.to(DType.I64).value)
        if found is None:
            raise UnsupportedError(DEPENDS_ON_DATA)
        return found

    def integers(self, x: Tensor | None, attribute: str = "") -> list[int]:
        return [fixed(size, "an axis or a step") for size in self.sizes(x, attribute)]

    def number(self, x: Tensor) -> Any:
        """The only element, if it follows from sizes alone, or else None."""
        found = self.known.evaluate(x.value) if x.value.size == 1 else None
        return found[0] if found else None

    def scalar(self, size: Index, dtype: DType = DType.I64) -> Tensor:
        return Tensor(self.builder, self.builder.size(size, DType.I64)).to(dtype)

    def vector(self, sizes: Sequence[Index]) -> Tensor:
        return stack(list(map(self.scalar, sizes)), 0) if sizes else full(self.builder, [0], 0, DType.I64)


def require(holds: object, message: str) -> None:
    if not holds:
        raise UnsupportedError(message)


def within(axes: Sequence[int], rank: int) -> list[int]:
    """From the start."""
    require(all(-rank <= axis < rank for axis in axes), f"the axes {list(axes)} do not fit a rank of {rank}")
    result = [axis % rank for axis in axes]
    require(len(set(result)) == len(result), f"the axes {list(axes)} have one twice")
    return result


def along(x: Tensor, axis: int, rank: int) -> Tensor:
    """So that its first axis broadcasts to that one."""
    return x.reshape((*x.shape, *[1] * (rank - axis - x.rank))) if x.rank else x


def plus(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias.to(x.dtype)
