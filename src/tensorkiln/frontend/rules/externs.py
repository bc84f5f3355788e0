"""Custom calls of users' own functions: those that have a `tensorkiln.kind`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jaxlib.mlir import ir

from tensorkiln.base.targets import MOST_BLOCK_THREADS, MOST_BLOCKS, MOST_SHARED_BYTES
from tensorkiln.frontend.ops.tensor import Tensor, deinterleave, interleave, part_type
from tensorkiln.frontend.reading.parser import describe_location
from tensorkiln.frontend.reading.program import Instruction, TensorType
from tensorkiln.frontend.refusals import UnsupportedError
from tensorkiln.frontend.translator import Translator
from tensorkiln.ir import graph as g
from tensorkiln.ir.externs import Callee, Extern, ExternKind, Geometry
from tensorkiln.ir.graph import Type
from tensorkiln.ir.index import Index, Shape, product

KIND = "tensorkiln.kind"

_SYMBOL = re.compile(r"[A-Za-z_][A-Za-z0-9_$]*")
_LIMITS = {
    "blocks": (1, MOST_BLOCKS),
    "threads": (1, MOST_BLOCK_THREADS),
    "shared_bytes": (0, MOST_SHARED_BYTES),
}


def call_extern(translator: Translator, op: Instruction, *xs: Tensor) -> list[Any]:
    kind = {f'"{kind}"': kind for kind in ExternKind}.get(str(op.attribute(KIND)))
    if kind is None:
        raise UnsupportedError(f'{KIND} must be "elementwise", "row" or "kernel", not {op.attribute(KIND)}')
    symbol = op.value("call_target_name")
    if not _SYMBOL.fullmatch(symbol):
        raise UnsupportedError("its name is not one that a C function can have")
    if not op.types or not all(isinstance(x, TensorType) for x in op.types):
        raise UnsupportedError("it must give one or more tensors")
    if not all(isinstance(x, Tensor) for x in xs) or not (xs or kind is ExternKind.KERNEL):
        raise UnsupportedError("it must take one or more tensors")
    place = f"{describe_location(op.mlir.location, translator.program.name)}: custom call @{symbol}"
    extern = Extern(symbol, kind, tuple(x.dtype for x in xs), tuple(x.dtype for x in op.types), place=place)
    if kind is ExternKind.ELEMENTWISE:
        return _apply(translator, extern, xs, op.types)
    _check_memory(op)
    shapes = [_result_shape(type, xs) for type in op.types]
    everything = [*(x.shape for x in xs), *shapes]
    if kind is ExternKind.ROW:
        rows, steps = _rows(translator, everything, len(xs))
        sizes = xs[0].shape[-1:]
    else:
        rows, steps, sizes = 1, [0] * len(everything), everything[0]
        extern = replace(extern, geometry=_geometry(op))
    pairs = zip(steps, (*extern.operands, *extern.results), strict=True)
    call = g.Invoke(
        replace(extern, sizes=len(sizes)),
        rows,
        tuple(x * (1 + dtype.is_complex) for x, dtype in pairs),
        sizes,
    )
    types = [
        Type(part_type(x.dtype), shape + (2,) * x.dtype.is_complex)
        for x, shape in zip(op.types, shapes, strict=True)
    ]
    results = map(translator.tensor, translator.builder.emit(call, [interleave(x).value for x in xs], types))
    return [
        deinterleave(x) if type.dtype.is_complex else x for x, type in zip(results, op.types, strict=True)
    ]


def _apply(
    translator: Translator, extern: Extern, xs: tuple[Tensor, ...], types: Sequence[TensorType]
) -> list[Any]:
    """As for any other op, arithmetic on a narrow type is done in a wider one."""
    if any(dtype.is_complex for dtype in (*extern.operands, *extern.results)):
        raise UnsupportedError("an elementwise function takes and gives real numbers; pass the two parts")
    shape = max((x.shape for x in xs), key=len)
    for x in xs:
        if x.rank and not _may_be_equal(translator, x.shape, shape):
            raise UnsupportedError("the operands of an elementwise function must have one shape, or rank 0")
    if not all(not x.is_ranked or _admits(x.shape, shape) for x in types):
        raise UnsupportedError("the results of an elementwise function must have its operands' shape")
    operands = [(x if x.rank else x.broadcast(shape)).to(x.dtype.wide).value for x in xs]
    wide = replace(
        extern, operands=tuple(x.wide for x in extern.operands), results=tuple(x.wide for x in extern.results)
    )
    if wide != extern:
        wide = replace(wide, narrowed=(*extern.operands, *extern.results))
    results = (
        translator.builder.emit(g.Apply(Callee(wide, number)), operands, [Type(dtype, shape)])[0]
        for number, dtype in enumerate(wide.results)
    )
    return [translator.tensor(x).to(dtype) for x, dtype in zip(results, extern.results, strict=True)]


def _admits(declared: Sequence[int | None], shape: Shape) -> bool:
    return len(declared) == len(shape) and all(
        size in (None, actual) or not isinstance(actual, int)
        for size, actual in zip(declared, shape, strict=True)
    )


def _may_be_equal(translator: Translator, first: Shape, second: Shape) -> bool:
    """Whatever depends on run-time sizes becomes a check of each call."""
    try:
        for left, right in zip(first, second, strict=True):
            translator.sizes.require_equal(left, right)
    except (UnsupportedError, ValueError):
        return False
    return True


def _result_shape(type: TensorType, xs: tuple[Tensor, ...]) -> Shape:
    """An open size is that of the first operand along the same axis."""
    model = xs[0].shape if xs else ()
    if None in type.shape[len(model) :] or not type.is_ranked:
        raise UnsupportedError("a result has an open size along an axis that the first operand lacks")
    return tuple(model[axis] if size is None else size for axis, size in enumerate(type.shape))


def _rows(translator: Translator, shapes: list[Shape], operands: int) -> tuple[Index, list[Index]]:
    """How many rows there are, and each array's elements in one. An operand of lower rank serves them all."""
    if not shapes[0]:
        raise UnsupportedError("the first operand of a row function needs an axis")
    leading = shapes[0][:-1]
    steps: list[Index] = []
    for number, shape in enumerate(shapes):
        is_shared = number < operands and len(shape) <= len(leading)
        if not is_shared and not _may_be_equal(translator, shape[: len(leading)], leading):
            which = f"operand {number}" if number < operands else f"result {number - operands}"
            raise UnsupportedError(f"its {which} does not have the rows of its first operand")
        steps.append(0 if is_shared else product(shape[len(leading) :]))
    return product(leading), steps


def _geometry(op: Instruction) -> Geometry:
    numbers = []
    for name, (least, most) in _LIMITS.items():
        given = op.attribute(f"tensorkiln.{name}")
        if given is not None and not (isinstance(given, ir.IntegerAttr) and least <= given.value <= most):
            raise UnsupportedError(
                f"tensorkiln.{name} must be an integer from {least} to {most}, not {given}"
            )
        numbers.append(least if given is None else given.value)
    return Geometry(*numbers)


def _check_memory(op: Instruction) -> None:
    if len(op.attribute("output_operand_aliases") or ()):
        raise UnsupportedError(
            "its results have memory of their own, so it cannot have output_operand_aliases"
        )
    for name in ("operand_layouts", "result_layouts"):
        for layout in op.attribute(name) or ():
            order = [int(axis) for axis in re.findall(r"\d+", str(layout).partition(">")[0])]
            if order != sorted(order, reverse=True):
                raise UnsupportedError(f"its buffers are row-major, but its {name} say otherwise")
