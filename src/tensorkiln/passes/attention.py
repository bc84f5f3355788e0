"""Finds attention, however it is spelled, and makes it an `Attend`.

That is any product of `exp(scores - shift) * factor` with values, in which the scores are a function of each
element of another product, and the shift and the factor are functions of each row's maximum and sum.
"""

from __future__ import annotations

from typing import NamedTuple

from tensorkiln.base.dtypes import DType
from tensorkiln.ir import graph as g
from tensorkiln.ir.graph import Graph, Node, Type, Value
from tensorkiln.ir.index import Shape, Var, bounds, leaves
from tensorkiln.ir.positions import source_position
from tensorkiln.passes.rewriting import Rewriter, count_uses

_LEAST_KEYS = 48  # With fewer, one kernel of several stages holds all the scores in L1 anyway.
_MOST_STEPS = 12  # From the scores back to their product, and from a factor back to the maximum and the sum.
_MOVES = (g.Reshape, g.Transpose, g.Slice)


class _At(NamedTuple):
    """An element of a value that is no view; and the views that were passed, the last first."""

    value: Value
    position: Shape
    views: tuple[Value, ...] = ()

    def operand(self, number: int, *, is_rounded: bool = False) -> _At:
        return _traced(_At(self.value.operands[number], self.position, self.views), is_rounded)

    def applies(self, opcode: str) -> bool:
        return isinstance(self.value.op, g.Elementwise) and self.value.op.opcode == opcode

    def depends_on(self, var: Var) -> bool:
        return any(var in leaves(index) for index in self.position)


def _traced(at: _At, is_rounded: bool = False) -> _At:
    """With `is_rounded`, also through conversions between floats, which streaming leaves out."""
    value, position, views = at
    while True:
        if isinstance(value.op, (*_MOVES, g.Broadcast)):
            position, views = source_position(value, position), (value, *views)
        elif not (is_rounded and value.op == g.Elementwise("convert") and value.operands[0].dtype.is_float):
            return _At(value, position, views)
        value = value.operands[0]


class _MismatchError(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _MismatchError


class Attention:
    """Raises `_MismatchError` unless that operand of the product is such weights."""

    def __init__(self, node: Node, side: int) -> None:
        assert isinstance(node.op, g.Dot)
        self._node, self._side, sides = node, side, (node.op.left_labels, node.op.right_labels)
        weights, result = node.operands[side], node.results[0]
        self._labels, self._value_labels = sides[side], sides[1 - side]
        summed = [axis for axis, label in enumerate(self._labels) if label >= result.rank]
        own = [label for label in self._value_labels if label not in self._labels]
        _require(len(summed) == len(own) == 1 and result.dtype is DType.F32 and not node.operands[2:])
        self._key_axis, self._width_label = summed[0], own[0]
        axes = [Var(f"axis{n}", size) for n, size in enumerate(weights.shape)]
        self._key = axes[self._key_axis]
        _require(bounds(self._key.extent)[1] >= _LEAST_KEYS and _is_head(result.shape[own[0]]))

        at, self._factors = (
            _traced(_At(weights, tuple(x.value for x in axes)), True),
            list[tuple[bool, _At]](),
        )
        while at.applies("mul") or at.applies("div"):
            first, second = (at.operand(n, is_rounded=True) for n in range(2))
            if at.applies("mul") and second.depends_on(self._key):
                first, second = second, first
            self._factors.append((at.applies("div"), second))
            at = first
        _require(at.applies("exp") and (difference := at.operand(0, is_rounded=True)).applies("sub"))
        self._powers, self._shift = at, difference.operand(1)
        self._scores = _At(difference.value.operands[0], difference.position, difference.views)
        _require(all(isinstance(view.op, _MOVES) for view in difference.views))
        self._between: set[Value] = set()
        products = self._products_behind(self._scores, _MOST_STEPS)
        _require(len(products) == 1)
        ((self.product, position),) = products
        self._check_product(position)
        self._statistics: set[str] = set()
        for each in (self._shift, *(factor for _, factor in self._factors)):
            self._check_by_row(each, _MOST_STEPS)
        _require("max" in self._statistics)
        self.end_with(result)

    def end_with(self, end: Value) -> bool:
        """Whether the result can be made at once in this one's order of axes, and in its type."""
        axes = [Var(f"end{n}", size).value for n, size in enumerate(end.shape)]
        value, position, views = _traced(_At(end, tuple(axes)), is_rounded=end.dtype.is_float)
        is_plain = all(isinstance(x.op, g.Transpose | g.Reshape) for x in views) and set(position) <= {
            0,
            *axes,
        }
        is_rounded_twice = end.op == g.Elementwise("convert") and end.operands[0].dtype is not DType.F32
        if value.node is not self._node or not is_plain or is_rounded_twice:
            return False
        self._end, self._order = end, sorted(range(value.rank), key=lambda n: [0, *axes].index(position[n]))
        return True

    def _products_behind(self, at: _At, steps: int) -> set[tuple[Value, Shape]]:
        value, position, _ = at
        if isinstance(value.op, g.Dot):
            return {(value, position)} if at.depends_on(self._key) else set()
        if steps == 0 or not isinstance(value.op, (*_MOVES, g.Elementwise)):
            return set()
        inner = position if isinstance(value.op, g.Elementwise) else source_position(value, position)
        found = set().union(*(self._products_behind(_At(x, inner), steps - 1) for x in value.operands))
        self._between |= {value} if found else set()
        return found

    def _check_product(self, position: Shape) -> None:
        """One of its operands must have the keys, and it must sum one short axis."""
        dot, rank = self.product.op, self.product.rank
        assert isinstance(dot, g.Dot)
        keyed = [label for label in range(rank) if self._key in leaves(position[label])]
        depths = [
            size
            for label, size in zip(dot.left_labels, self.product.operands[0].shape, strict=True)
            if label >= rank
        ]
        _require(
            len(keyed) == len(depths) == 1 and (keyed[0] in dot.left_labels) != (keyed[0] in dot.right_labels)
        )
        _require(self.product.dtype is DType.F32 and len(self.product.operands) == 2 and _is_head(depths[0]))
        self._depth = bounds(depths[0])[0]

    def _check_by_row(self, at: _At, steps: int) -> None:
        if isinstance(at.value.op, g.Reduce):
            self._statistics.add(self._statistic(at))
        elif at.position:
            _require(steps and isinstance(at.value.op, g.Elementwise))
            for number in range(len(at.value.operands)):
                self._check_by_row(at.operand(number), steps - 1)

    def _statistic(self, at: _At) -> str:
        """Whether a reduction is this row's "max" of the scores, or its "add" of their powers."""
        op, node = at.value.op, at.value.node
        assert isinstance(op, g.Reduce) and node is not None
        _require(op.commutative and len(op.axes) == len(node.results) == 1)
        (axis,), combiner = op.axes, node.regions[0].results[0].op
        _require(node.operands[0].shape[axis] == self._key.extent)
        operand = _At(node.operands[0], (*at.position[:axis], self._key.value, *at.position[axis:]))
        for name, wanted in (("max", self._scores), ("add", self._powers)):
            if combiner == g.Elementwise(name) and _traced(operand, True)[:2] == _traced(wanted, True)[:2]:  # type: ignore[arg-type]
                return name
        raise _MismatchError

    def streamed(self, rewriter: Rewriter) -> Value:
        b, result = rewriter.b, self._node.results[0]
        labels = [*self._order, result.rank]
        in_order = [self._labels.index(label) for label in labels if label != self._width_label]
        scores, is_masked = self._copied(rewriter, self._scores.value)
        operands = []
        for x in (b.convert(scores, DType.F32), is_masked):
            for view in self._scores.views:
                assert view.op is not None
                (x,) = b.emit(view.op, [x], [Type(x.dtype, view.shape)])
            operands.append(b.transpose(x, in_order))
        keys, values = self._key.extent, self._node.operands[1 - self._side]
        shape = tuple(result.shape[label] for label in self._order)
        spread = b.broadcast(
            rewriter.new[values], (*shape, keys), list(map(labels.index, self._value_labels))
        )
        op = g.Attend(self._depth, labels.index(self._width_label))
        sums, total, top = b.emit(op, [*operands, spread], [Type(DType.F32, shape)] * 3)

        known = {"max": top}
        own_shift = b.apply("max", top, g.LEAST_SCORE)
        factor = b.apply("exp", b.apply("sub", own_shift, self._by_row(rewriter, self._shift, known)))
        known["add"] = b.apply("mul", total, factor)
        for is_divisor, at in self._factors:
            factor = b.apply("div" if is_divisor else "mul", factor, self._by_row(rewriter, at, known))
        if bounds(keys)[0] <= 0:  # An empty product is zero, though the factor is then no number.
            has_keys = b.apply("gt", b.size(keys, DType.I64), 0)
            factor = b.apply("select", b.broadcast(has_keys, factor.shape, ()), factor, 0)
        scaled = b.convert(b.apply("mul", sums, factor), self._end.dtype)
        return b.reshape(b.stored(scaled), self._end.shape)  # Being stored, it is the epilogue.

    def _by_row(
        self, rewriter: Rewriter, at: _At, known: dict[str, Value], dtype: DType = DType.F32
    ) -> Value:
        b, value, shape = rewriter.b, at.value, known["max"].shape
        if isinstance(value.op, g.Reduce):
            name = self._statistic(at)
            _require(name in known)
            x = b.apply(
                "max" if name == "max" else "add",
                known[name],
                b.convert(rewriter.new[value.operands[1]], DType.F32),
            )
        elif at.position:
            assert value.op is not None
            operands = [
                self._by_row(rewriter, at.operand(n), known, x.dtype) for n, x in enumerate(value.operands)
            ]
            (x,) = b.emit(value.op, operands, [Type(value.dtype, shape)])
        else:
            x = b.broadcast(rewriter.new[value], shape, ())
        return b.convert(x, dtype)

    def _copied(self, rewriter: Rewriter, value: Value) -> tuple[Value, Value]:
        """With `Scores` for the product; and where it is masked, whatever the product is."""
        b, op = rewriter.b, value.op
        never = b.full(value.shape, False, DType.BOOL)
        if value is self.product:
            assert isinstance(op, g.Dot)
            operands = [rewriter.new[x] for x in value.operands]
            return b.emit(g.Scores(op.left_labels, op.right_labels), operands, [value.type])[0], never
        if value not in self._between:
            x = rewriter.new[value]
            return x, b.apply("le", b.convert(x, DType.F32), g.MASKED_SCORE) if x.dtype.is_float else never
        assert op is not None
        parts, masks = zip(*(self._copied(rewriter, x) for x in value.operands), strict=True)
        (x,) = b.emit(op, parts, [value.type])
        match op:
            case g.Elementwise("select") if value.operands[0] not in self._between:
                return x, b.apply("select", parts[0], *masks[1:])
            case g.Elementwise("add"):
                return x, b.apply("or", *masks)
            case g.Elementwise(opcode):
                return x, masks[0] if opcode == "convert" else never
        return x, b.emit(op, masks, [never.type])[0]


def _is_head(size: object) -> bool:
    return isinstance(size, int) and 1 < size <= g.MOST_FEATURES


def _attention_at(node: Node) -> Attention | None:
    for side in (0, 1) if isinstance(node.op, g.Dot) else ():
        try:
            return Attention(node, side)
        except _MismatchError:
            continue
    return None


def find_attention(graph: Graph) -> dict[Node, Attention]:
    """By the node that each replaces: its product, or the last that only transposes or rounds that."""
    found = {node: attention for node in graph.body.walk() if (attention := _attention_at(node))}
    uses = count_uses(graph) if found else {}
    for node in graph.body.walk() if found else ():
        earlier = node.operands[0].node if len(node.operands) == 1 else None
        if earlier in found and uses[node.operands[0]] == 1 and found[earlier].end_with(node.results[0]):
            found[node] = found.pop(earlier)
    return found
