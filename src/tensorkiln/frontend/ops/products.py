"""Matrix products, which all become one `Dot`."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.ops.movement import diagonal, squeeze
from tensorkiln.frontend.ops.tensor import Tensor, dot, part_type, sizes_of
from tensorkiln.frontend.refusals import UnsupportedError
from tensorkiln.ir.index import Index


def promote(left: Tensor, right: Tensor, result: DType) -> tuple[Tensor, Tensor]:
    """The operands in the type that their products are summed in: no narrower than any of the three."""
    dtypes = [part_type(result), left.value.dtype, right.value.dtype]
    if any(dtype.is_float for dtype in dtypes):
        working = DType.F64 if DType.F64 in dtypes else DType.F32
    else:
        working = max(dtypes, key=lambda dtype: dtype.bits)
        working = working if working.bits >= 8 else DType.I32
    convert = left.builder.convert
    return left.map(lambda part: convert(part, working)), right.map(lambda part: convert(part, working))


def contract(
    left: Tensor,
    right: Tensor,
    left_labels: Sequence[int],
    right_labels: Sequence[int],
    rank: int,
    dtype: DType,
    *,
    allows_tf32: bool = False,
) -> Tensor:
    left, right = promote(left, right, dtype)
    return dot(left, right, left_labels, right_labels, rank, allows_tf32=allows_tf32).to(dtype)


def matmul(left: Tensor, right: Tensor, dtype: DType) -> Tensor:
    """As NumPy's: a vector stays one, and the axes before the last two broadcast."""
    batch = max(left.rank, right.rank, 2) - 2
    rows, columns, terms = range(batch, batch + 3)
    labels = [
        [*range(batch - x.rank + 2, batch), *own] if x.rank > 1 else [terms]
        for x, own in ((left, (rows, terms)), (right, (terms, columns)))
    ]
    sizes_of(left).require_equal(left.shape[-1], right.shape[labels[1].index(terms)])
    result = [*range(batch), *[rows] * (left.rank > 1), *[columns] * (right.rank > 1)]
    return _product(left, labels[0], right, labels[1], result, dtype)


def einsum(equation: str, operands: Sequence[Tensor], dtype: DType) -> Tensor:
    """As NumPy's. Operands are taken in from left to right."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if len(terms) != len(operands):
        raise UnsupportedError("the equation must have a term for each operand")
    spare = [x.rank - len(term.replace("...", "")) for x, term in zip(operands, terms, strict=True)]
    if not arrow:
        output = "..." + "".join(sorted(x for x in set(inputs) if x.isalpha() and inputs.count(x) == 1))

    def labels_of(term: str, count: int) -> list[int]:
        before, dots, after = term.partition("...")
        return [*map(ord, before), *(range(-count, 0) if dots else ()), *map(ord, after)]

    wanted, labels = labels_of(output, max(spare)), list(map(labels_of, terms, spare))
    pairs = [_without_repeats(x, own) for x, own in zip(operands, labels, strict=True)]
    x, own = pairs[0]
    for number, (other, others) in enumerate(pairs[1:], 2):
        needed = {*wanted, *(label for _, later in pairs[number:] for label in later)}
        kept = [label for label in dict.fromkeys(own + others) if label in needed]
        kept = wanted if number == len(pairs) else kept
        x, own = _product(x, own, other, others, kept, dtype.wide if dtype.is_float else dtype), kept
    x, own = _summed_but(x, own, wanted)
    return x.transpose([own.index(label) for label in wanted]).to(dtype)


def _without_repeats(x: Tensor, labels: list[int]) -> tuple[Tensor, list[int]]:
    if len(labels) != x.rank:
        raise UnsupportedError("the equation must name each axis of each operand")
    for label in dict.fromkeys(labels):
        while labels.count(label) > 1:
            first, second, *_ = (axis for axis, each in enumerate(labels) if each == label)
            x = diagonal(x, first, second)
            labels = [*(each for axis, each in enumerate(labels) if axis not in (first, second)), label]
    return x, labels


def _summed_but(x: Tensor, labels: Sequence[int], kept: Sequence[int]) -> tuple[Tensor, list[int]]:
    lone = [axis for axis, label in enumerate(labels) if label not in kept]
    return x.widened().sum(*lone) if lone else x, [label for label in labels if label in kept]


def _product(
    left: Tensor,
    lefts: Sequence[int],
    right: Tensor,
    rights: Sequence[int],
    wanted: Sequence[int],
    dtype: DType,
) -> Tensor:
    """With any labels. An axis of size 1 broadcasts, and without a copy."""

    def without_ones(x: Tensor, own: Sequence[int], other: dict[int, Index]) -> tuple[Tensor, list[int]]:
        ones = [axis for axis, label in enumerate(own) if x.shape[axis] == 1 and other.get(label, 1) != 1]
        return squeeze(x, ones), [label for axis, label in enumerate(own) if axis not in ones]

    left, lefts = without_ones(left, lefts, dict(zip(rights, right.shape, strict=True)))
    right, rights = without_ones(right, rights, dict(zip(lefts, left.shape, strict=True)))
    left, lefts = _summed_but(left, lefts, [*wanted, *rights])
    right, rights = _summed_but(right, rights, [*wanted, *lefts])
    order = list(dict.fromkeys([*wanted, *lefts]))
    return contract(
        left, right, list(map(order.index, lefts)), list(map(order.index, rights)), len(wanted), dtype
    )
