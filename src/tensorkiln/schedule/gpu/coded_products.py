"""A product of a few rows with a weight of small integers, as a reduction that reads each code once.

The rows, and the fields that share a word of codes, are written out within one term of the reduction.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from itertools import product
from typing import NamedTuple

from tensorkiln.base.dtypes import DType
from tensorkiln.ir.index import Index, Var, bounds, substitute
from tensorkiln.ir.kernel import Kind, Stage, reindexer
from tensorkiln.ir.scalar import Expr, argument, call, constant, from_bits, rewrite
from tensorkiln.schedule.gpu import tuning
from tensorkiln.schedule.gpu.accesses import Accesses
from tensorkiln.schedule.stages import variables_of, with_results

# A small natural number in its low bits adds itself to it.
_CARRIER, _CARRIER_BITS = 2.0**23, 0x4B000000


class CodedProduct(NamedTuple):
    left: Expr
    weight: Expr
    rows: list[Var]
    fields: list[Var]  # The weight depends on them, but the place of its codes does not.


def coded_product(stage: Stage) -> CodedProduct | None:
    """If most of what a product of floats reads is one operand's integers."""
    codes = Accesses(stage.inputs).codes()
    if codes is None or stage.inputs[0].dtype is not DType.F32:
        return None
    left, weight = stage.inputs if codes in Accesses(stage.inputs[1:]).loads else stage.inputs[::-1]
    in_weight, in_codes = variables_of([weight]), variables_of([codes])
    fields = [x for x in (*stage.axes, *stage.inner) if x in in_weight - in_codes]
    fields = fields if _count(fields) <= tuning.MOST_FIELDS else []
    return CodedProduct(left, weight, [x for x in stage.axes if x not in in_weight], fields)


def _count(axes: Sequence[Var]) -> int:
    return math.prod(bounds(x.extent)[1] for x in axes)


def _points(axes: Sequence[Var]) -> list[dict[Var, Index]]:
    return [dict(zip(axes, point, strict=True)) for point in product(*(range(_count([x])) for x in axes))]


def _natural(x: Expr) -> tuple[Expr, int] | None:
    """A small integer as a natural number below 2^16, and what to add to that."""
    number = x.operands[1].bits if len(x.operands) == 2 else None
    if x.dtype.bits in (8, 16):
        lowest = x.dtype.limits[0]
        return x.to(DType.I32) - lowest, lowest
    if x.op == "and" and number is not None and number < 1 << 16:
        return x.to(DType.I32), 0
    if x.dtype is not DType.I32 or not x.operands or not x.operands[0].dtype.is_integer:
        return None
    if (
        x.op in ("add", "sub")
        and number is not None
        and abs(shift := int(from_bits(number, x.dtype))) < 1 << 16
    ):
        found = _natural(x.operands[0])
        return found and (found[0], found[1] + (shift if x.op == "add" else -shift))
    return _natural(x.operands[0]) if x.op in ("convert", "bitcast") else None


def _without_conversion(x: Expr) -> Expr:
    """A GPU converts integers at an eighth of the rate at which it adds."""
    is_conversion = x.op == "convert" and x.dtype is DType.F32 and x.operands[0].dtype.is_integer
    if not is_conversion or (found := _natural(x.operands[0])) is None:
        return x
    return (found[0] | _CARRIER_BITS).bitcast(DType.F32) - (_CARRIER - found[1])


def _factored(x: Expr, summed: Sequence[Var]) -> tuple[Expr, Expr | None]:
    """Without a scale that is the same all along those axes, and that scale."""
    pairs = (x.operands, x.operands[::-1]) if x.op == "mul" else ()
    return next(
        ((rest, scale) for rest, scale in pairs if variables_of([scale]).isdisjoint(summed)), (x, None)
    )


def as_unrolled_reduction(stage: Stage, found: CodedProduct) -> Stage:
    rows = found.rows if all(isinstance(x.extent, int) for x in found.rows) else []
    fields = [x for x in found.fields if isinstance(x.extent, int)]
    outer, summed = [*rows, *(x for x in fields if x in stage.axes)], [x for x in fields if x in stage.inner]
    codes, last_scale = _factored(rewrite([found.weight], _without_conversion)[found.weight], stage.inner)
    codes, scale = _factored(codes, summed) if summed else (codes, None)

    def at(x: Expr, point: Mapping[Var, Index]) -> Expr:
        return reindexer(lambda index: substitute(index, point), {}, [x])(x)

    def term(point: Mapping[Var, Index]) -> Expr:
        first, *others = ([at(x, {**point, **each}) for x in (found.left, codes)] for each in _points(summed))
        total = reduce(lambda total, pair: call("fma", *pair, total), others, first[0] * first[1])
        return total if scale is None else total * at(scale, point)

    points, known = _points(outer), dict[object, Expr]()
    terms, count = list(map(term, points)), len(points)
    shared = rewrite(terms, lambda x: known.setdefault((x.op, x.dtype, x.operands), x))
    results = [argument(n, DType.F32) for n in range(2 * count)]
    totals = (
        x if last_scale is None else x * at(last_scale, point)
        for point, x in zip(points, results, strict=False)
    )
    stores = (
        with_results(stage.substituted(point).stores, [x]) for point, x in zip(points, totals, strict=True)
    )
    return replace(
        stage,
        kind=Kind.REDUCE,
        axes=tuple(x for x in stage.axes if x not in outer),
        inner=tuple(x for x in stage.inner if x not in summed),
        stores=tuple(store for own in stores for store in own),
        inputs=tuple(shared[x] for x in terms),
        initials=(constant(0, DType.F32),) * count,
        combiner=tuple(results[n] + results[count + n] for n in range(count)),
        commutative=True,
    )
