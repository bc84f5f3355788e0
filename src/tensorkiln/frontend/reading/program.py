"""An MLIR module as plain Python data, so that a function is read once however often it is inlined."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from jaxlib.mlir import ir

from tensorkiln.base.dtypes import BY_MLIR_NAME, DType
from tensorkiln.base.errors import CompileError
from tensorkiln.base.memory import require_memory
from tensorkiln.frontend.reading import limits
from tensorkiln.frontend.reading.program_text import Weights
from tensorkiln.frontend.reading.quantization import Quantization, read_quantization
from tensorkiln.frontend.refusals import UnsupportedError

# The ops that stand for the body of a function, and the attribute that names it.
_CALLEE_ATTRIBUTES = {"func.call": "callee", "stablehlo.composite": "decomposition"}
QUANTIZED = "tensorkiln.quantized"  # The name given to any other op that takes or makes a quantized tensor.
_RETURNS = {"func.return", "stablehlo.return", "sdy.return", "mhlo.return", "scf.yield"}
_FUTURE = "!stablehlo.future<"
_OTHER_ELEMENT_TYPES = {"index": DType.I64, "tf32": DType.F32}
# TensorFlow's own names. Its quantized types carry no scale: they are their stored integers.
_OTHER_ELEMENT_TYPES |= {
    f"!{dialect}.{prefix}{dtype.numpy_name}": dtype
    for dialect in ("tf", "tf_type")
    for prefix in ("", "q")
    for dtype in DType
    if dtype.is_integer or (dtype.is_complex and not prefix)
}


class TensorType(NamedTuple):
    dtype: DType
    shape: tuple[int | None, ...]
    quantization: Quantization | None = None  # With it, `dtype` is that of the stored integers.
    is_ranked: bool = True  # If not, `shape` says nothing.


@dataclass(frozen=True)
class TupleType:
    members: tuple[DeclaredType, ...]


@dataclass(frozen=True)
class UnknownType:
    reason: str


DeclaredType: TypeAlias = TensorType | TupleType | UnknownType
TOKEN = TupleType(())  # It carries nothing: `rules/effects.py` keeps effects in order.


@dataclass(slots=True, eq=False)
class Instruction:
    """Values are numbered within their function."""

    name: str
    operands: list[int]
    results: list[int]
    types: list[Any]  # A `DeclaredType` for each result.
    blocks: Sequence[Block]
    callee: str | None
    mlir: Any

    @property
    def dtype(self) -> DType:
        dtype: DType = self.types[0].dtype
        return dtype

    @property
    def shape(self) -> tuple[int | None, ...]:
        if not self.types[0].is_ranked:
            raise UnsupportedError("its result must have a known rank, as only elementwise ops need not")
        shape: tuple[int | None, ...] = self.types[0].shape
        return shape

    def attribute(self, name: str) -> Any:
        """None if the op does not have it."""
        attributes = self.mlir.attributes
        return attributes[name] if name in attributes else None  # noqa: SIM401

    def value(self, name: str, default: Any = None) -> Any:
        """An integer, float, boolean or string attribute."""
        attribute = self.attribute(name)
        return default if attribute is None else attribute.value

    def integers(self, name: str, default: Sequence[int] = ()) -> list[int]:
        attribute = self.attribute(name)
        return list(default) if attribute is None else [attribute[i] for i in range(len(attribute))]

    def choice(self, name: str) -> str:
        """The name of an enumerator, which prints as `#dialect<kind NAME>` or `#dialect.kind<NAME>`."""
        attribute = self.attribute(name)
        return "" if attribute is None else str(attribute)[:-1].replace("<", " ").rpartition(" ")[2]


@dataclass(slots=True, eq=False)
class Block:
    parameters: list[int]
    types: list[Any]  # A `DeclaredType` for each parameter.
    instructions: list[Instruction]
    results: list[int]


@dataclass(eq=False)
class Function:
    name: str
    mlir: Any
    module: Any  # Its ops are freed with it, whatever refers to them.
    body: Block = field(init=False)
    values: int = 0
    ops: int = 0
    calls: Counter[str] = field(default_factory=Counter)


class Program:
    def __init__(self, module: Any, name: str, weights: Weights) -> None:
        self.module = module
        self.weights = weights
        self.name = name
        self._types: dict[Any, DeclaredType] = {}
        self.has_open_sizes = False  # Whether a type that has been read holds a `?`.
        self.has_open_ranks = False
        self._has_quantized_types = False
        self._functions: dict[str, Function] = {}
        self._definitions = {
            op.attributes["sym_name"].value: op
            for op in (view.operation for view in module.body.operations)
            if op.name == "func.func" and len(op.regions[0].blocks)
        }

    def entry(self, name: str | None) -> Function:
        """The function to compile, once it is known to inline to a program of bounded size."""
        marked = [name for name, op in self._definitions.items() if "tf_entry" in op.attributes]
        if name is None and len(marked) == 1:
            name = marked[0]
        if name is None and "main" in self._definitions:
            name = "main"
        if name is None or name not in self._definitions:
            name = self._only_public_function(name)
        self._check_calls(name)
        return self.function(name)

    def function(self, name: str) -> Function:
        if name not in self._functions:
            if name not in self._definitions:
                raise CompileError(f"{self.name} calls the function {name!r}, which has no body")
            function = Function(name, self._definitions[name], self.module)
            numbers: dict[Any, int] = {}
            function.body = self._read_region(function.mlir.regions[0], function, numbers, 0)
            function.values = len(numbers)
            if len(function.body.results) != len(function.mlir.attributes["function_type"].value.results):
                raise CompileError(f"{self.name}: the function {name!r} does not end in a `return`")
            self._functions[name] = function
        return self._functions[name]

    def holds(self, blocks: Sequence[Block], test: Callable[[Instruction], bool]) -> bool:
        """Whether any op passes the test, at any depth of regions and calls."""
        waiting, seen = list(blocks), set()
        while waiting:
            for op in waiting.pop().instructions:
                if test(op):
                    return True
                waiting += op.blocks
                if op.callee is not None and op.callee not in seen:
                    seen.add(op.callee)
                    waiting.append(self.function(op.callee).body)
        return False

    def declared_type(self, mlir: Any) -> DeclaredType:
        known = self._types.get(mlir)
        if known is None:
            known = self._types[mlir] = self._read_type(mlir)
        return known

    def _only_public_function(self, wanted: str | None) -> str:
        public = [
            name
            for name, op in self._definitions.items()
            if "sym_visibility" not in op.attributes or op.attributes["sym_visibility"].value == "public"
        ]
        if wanted is None and len(public) == 1:
            return str(public[0])
        if not self._definitions:
            raise CompileError(f"{self.name} defines no function")
        choices = ", ".join(map(repr, (public or list(self._definitions))[:20]))
        wanted = "main" if wanted is None else wanted
        raise CompileError(f"{self.name} has no function {wanted!r}; as the entry, name one of {choices}")

    def _check_calls(self, entry: str) -> None:
        inlined_ops: dict[str, int] = {}
        path = {entry: iter(self.function(entry).calls)}
        while path:
            name = next(reversed(path))
            callee = next((callee for callee in path[name] if callee not in inlined_ops), None)
            if callee in path:
                raise CompileError(
                    f"{self.name}: the function {callee!r} is recursive, which is not supported"
                )
            if callee is not None:
                path[callee] = iter(self.function(callee).calls)
                continue
            del path[name]
            function = self.function(name)
            inlined_ops[name] = function.ops + sum(inlined_ops[f] * n for f, n in function.calls.items())
            if inlined_ops[name] > limits.OPS:
                raise CompileError(
                    f"{self.name} has more than {limits.OPS:,} ops once calls are inlined, which is the limit"
                )
        require_memory(inlined_ops[entry] * limits.BYTES_PER_OP, f"compiling {inlined_ops[entry]:,} ops")

    def _read_region(self, region: Any, function: Function, numbers: dict[Any, int], depth: int) -> Block:
        if depth > limits.REGION_DEPTH:
            raise nesting_error(self.name)
        blocks = region.blocks
        if len(blocks) > 1:
            raise CompileError(
                f"{self.name}: {function.name!r} branches between blocks, which StableHLO does not"
            )
        if not len(blocks):
            return Block([], [], [], [])
        block = blocks[0]
        arguments = list(block.arguments)
        parameters = [numbers.setdefault(value, len(numbers)) for value in arguments]
        parameter_types = [self.declared_type(value.type) for value in arguments]
        instructions = []
        for view in block.operations:
            op = view.operation
            name, inputs, outputs, regions = op.name, op.operands, op.results, op.regions
            # Indexing avoids the C++ exception that ends each iteration over these lists.
            operands = [numbers.setdefault(inputs[i], len(numbers)) for i in range(len(inputs))]
            inner = [self._read_region(regions[i], function, numbers, depth + 1) for i in range(len(regions))]
            results, types = [], []
            for i in range(len(outputs)):
                value = outputs[i]
                results.append(numbers.setdefault(value, len(numbers)))
                types.append(self.declared_type(value.type))
            callee = op.attributes[_CALLEE_ATTRIBUTES[name]].value if name in _CALLEE_ATTRIBUTES else None
            if callee is not None:
                function.calls[callee] += 1
            elif self._has_quantized_types and name not in _RETURNS and self._is_quantized(op):
                name = QUANTIZED
            instructions.append(Instruction(name, operands, results, types, inner, callee, op))
        function.ops += len(instructions)
        returned = instructions.pop().operands if instructions and instructions[-1].name in _RETURNS else []
        return Block(parameters, parameter_types, instructions, returned)

    def _is_quantized(self, op: Any) -> bool:
        types = (self.declared_type(value.type) for value in (*op.operands, *op.results))
        return any(isinstance(type, TensorType) and type.quantization for type in types)

    def _read_type(self, mlir: Any) -> DeclaredType:
        if isinstance(mlir, ir.TupleType):
            members = tuple(self.declared_type(mlir.get_type(i)) for i in range(mlir.num_types))
            return next((member for member in members if isinstance(member, UnknownType)), TupleType(members))
        if not isinstance(mlir, ir.RankedTensorType | ir.UnrankedTensorType):
            if str(mlir).startswith(_FUTURE) and ", " not in str(mlir):  # It is ready at once.
                return self.declared_type(ir.Type.parse(str(mlir)[len(_FUTURE) : -1], mlir.context))
            is_token = str(mlir) == "!stablehlo.token"
            return TOKEN if is_token else UnknownType(f"the type {mlir} is not a tensor")
        element = str(mlir.element_type)
        dtype = BY_MLIR_NAME.get(element.removeprefix("s")) or _OTHER_ELEMENT_TYPES.get(element)
        if quantization := read_quantization(element):
            dtype, self._has_quantized_types = quantization.storage, True
        if dtype is None:
            return UnknownType(f"the element type {element} is not supported")
        if isinstance(mlir, ir.UnrankedTensorType):
            self.has_open_sizes = self.has_open_ranks = True
            return TensorType(dtype, (), quantization, is_ranked=False)
        shape = tuple(size if size >= 0 else None for size in mlir.shape)
        self.has_open_sizes |= None in shape
        if not limits.is_within_limits(shape):
            return UnknownType(
                f"{mlir} is past the limit of {limits.RANK} axes and {limits.ELEMENTS:,} elements"
            )
        return TensorType(dtype, shape, quantization)


def nesting_error(name: str) -> CompileError:
    return CompileError(f"{name} nests regions more than {limits.REGION_DEPTH} deep, which is the limit")
