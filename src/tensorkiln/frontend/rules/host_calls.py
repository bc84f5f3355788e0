"""Custom calls that the JAX process serves: Python callbacks, and XLA's foreign handlers."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from tensorkiln.base import hosting
from tensorkiln.base.dtypes import BY_MLIR_NAME, DType
from tensorkiln.frontend.ops.tensor import Item, Tensor, deinterleave, interleave, part_type
from tensorkiln.frontend.reading.jaxlib_internals import foreign_handlers
from tensorkiln.frontend.reading.program import Instruction, TensorType
from tensorkiln.frontend.refusals import UnsupportedError, fixed
from tensorkiln.frontend.rules import effects
from tensorkiln.frontend.translator import Translator
from tensorkiln.ir import graph as g

_TYPED_INTERFACE = 4  # Of `api_version`.


def is_served(translator: Translator, op: Instruction) -> bool:
    target = op.value("call_target_name")
    return translator.is_hosted and (target in hosting.PYTHON_TARGETS or bool(foreign_handlers(target)))


def call_host(translator: Translator, op: Instruction, *operands: Item) -> list[Any]:
    target = op.value("call_target_name")
    given = [TensorType(x.dtype, x.shape) if isinstance(x, Tensor) else None for x in operands]  # type: ignore[arg-type]
    wanted = [x if isinstance(x, TensorType) else None for x in op.types]
    site = hosting.Site(target, _attributes(op), tuple(map(_operand, given)), tuple(map(_operand, wanted)))
    if target not in hosting.PYTHON_TARGETS and any(x and 1 < x.dtype.bits < 8 for x in (*given, *wanted)):
        raise UnsupportedError("a foreign call cannot take or give elements of less than a byte")
    orders = _orders(op, "result_layouts", wanted)
    values = [
        interleave(x.transpose(order)).value
        for x, order in zip(operands, _orders(op, "operand_layouts", given), strict=True)
        if isinstance(x, Tensor)
    ]
    types = [
        g.Type(part_type(x.dtype), (*(x.shape[axis] or 0 for axis in order), *[2] * x.dtype.is_complex))
        for x, order in zip(wanted, orders, strict=True)
        if x
    ]
    if effects.has_effect(op):
        values.append(effects.latest(translator))
        types.append(values[-1].type)
    if not types:
        return [() for _ in wanted]
    made = translator.builder.emit(g.HostCall(site, _aliases(op, given, wanted)), values, types)
    if effects.has_effect(op):
        effects.go_on_from(translator, made[-1])
    supply = map(translator.tensor, made)
    return [
        (deinterleave(next(supply)) if x.dtype.is_complex else next(supply)).transpose(
            np.argsort(order).tolist()
        )
        if x
        else ()
        for x, order in zip(wanted, orders, strict=True)
    ]


def _operand(type: TensorType | None) -> hosting.Operand:
    if type is None:
        return hosting.TOKEN, ()
    return type.dtype.numpy_name, tuple(fixed(size, "the sizes of its arrays") for size in type.shape)  # type: ignore[arg-type]


def _orders(op: Instruction, name: str, types: Sequence[TensorType | None]) -> list[list[int]]:
    """Each array's axes as they lie in memory, the outermost first."""
    if layouts := op.attribute(name):
        return [[int(x) for x in re.findall(r"\d+", str(each).partition(">")[0])][::-1] for each in layouts]
    return [list(range(len(x.shape))) if x else [] for x in types]


def _aliases(
    op: Instruction, given: Sequence[TensorType | None], wanted: Sequence[TensorType | None]
) -> tuple[tuple[int, int], ...]:
    pairs = []
    for alias in map(stablehlo.OutputOperandAlias, op.attribute("output_operand_aliases") or ()):
        operand, result = alias.operand_index, (*alias.output_tuple_indices, 0)[0]
        if given[operand]:
            pairs.append((sum(map(bool, given[:operand])), sum(map(bool, wanted[:result]))))
    return tuple(pairs)


def _attributes(op: Instruction) -> str:
    found = op.attribute("mhlo.backend_config")
    if found is None:
        if op.value("api_version") != _TYPED_INTERFACE:
            raise UnsupportedError("its handler has XLA's old, untyped interface; use jax.ffi's own")
        found = op.attribute("backend_config")
    if isinstance(found, ir.StringAttr):
        found = ir.Attribute.parse(found.value or "{}", found.context)
    return json.dumps({} if found is None else _attribute(found), sort_keys=True)


def _attribute(attribute: Any) -> object:
    if isinstance(attribute, ir.DictAttr):
        return {x.name: _attribute(x.attr) for x in map(attribute.__getitem__, range(len(attribute)))}
    if isinstance(attribute, ir.StringAttr):
        return "string", DType.U8.numpy_name, attribute.value_bytes.hex()
    if isinstance(attribute, ir.BoolAttr):
        return _numbers("scalar", "i1", attribute.value)
    if isinstance(attribute, ir.IntegerAttr | ir.FloatAttr):
        return _numbers("scalar", str(attribute.type), attribute.value)
    if isinstance(attribute, ir.DenseElementsAttr):
        return _numbers("array", str(attribute.type.element_type), np.array(attribute))
    if found := re.match(r"array<(\w+)", str(attribute)):
        return _numbers("array", found[1], list(attribute))
    raise UnsupportedError(f"a foreign call cannot take the attribute {attribute!s:.200}")


def _numbers(kind: str, type: str, numbers: object) -> object:
    dtype = BY_MLIR_NAME[type.removeprefix("s")]
    return kind, dtype.numpy_name, np.asarray(numbers).astype(dtype.numpy).tobytes().hex()
