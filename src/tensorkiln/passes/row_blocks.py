"""Takes huge scores a block of rows at a time where they are not streamed, as in attention's gradient.

The products and reductions that use up the scores go in a loop over blocks. Each trip computes its rows of
the scores afresh, and either writes its rows of a result or adds to all of it. So memory stays linear.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from tensorkiln.base.dtypes import DType
from tensorkiln.ir import graph as g
from tensorkiln.ir.graph import Graph, Node, Type, Value
from tensorkiln.ir.index import Index, ceil_divide, estimate, is_at_most, minimum
from tensorkiln.passes.matrix_products import axis_beneath
from tensorkiln.passes.rewriting import Rewriter

_ROWS = 64
_LEAST_SIDE = 512
_LEAST_SCORES = 1 << 24  # Fewer are quicker to store than to compute again.
_MOST_DEPTH = 256
_EARLY_STEPS = 6
_VIEWS = (g.Reshape, g.Transpose, g.Slice, g.Broadcast)

_Cut = tuple[Value, int]  # A value, and its axis that the blocks are cut along.


class _UncuttableError(Exception):
    pass


def _is_long(size: Index) -> bool:
    return not isinstance(size, int) or size >= _LEAST_SIDE


def _may_be_scores(node: Node) -> bool:
    if not isinstance(op := node.op, g.Dot) or node.operands[2:]:
        return False
    result, sides = node.results[0], (op.left_labels, op.right_labels)
    own = ([x for x in first if x not in second] for first, second in (sides, sides[::-1]))
    depths = (
        size for x, size in zip(op.left_labels, node.operands[0].shape, strict=True) if x >= result.rank
    )
    is_huge = not isinstance(result.size, int) or result.size >= _LEAST_SCORES
    is_square = all(any(_is_long(result.shape[x]) for x in labels) for labels in own)
    return is_huge and is_square and all(is_at_most(size, _MOST_DEPTH) for size in depths)


class _Scores:
    """What follows from one product: values as large, those of each row, and the nodes that end them."""

    def __init__(self, product: Value, users: dict[Value, list[Node | None]]) -> None:
        self.product, self.large, self.by_row, self.ends = product, {product}, set[Value](), list[Node]()
        self.escapes, waiting = False, [product]
        while waiting:
            x = waiting.pop()
            for node in users[x]:
                result = node.results[0] if node and len(node.results) == 1 else None
                if node and result and isinstance(node.op, (*_VIEWS, g.Elementwise)):
                    found = self.large if x in self.large else self.by_row
                elif x not in self.large:
                    if result is None or result.size != x.size or not isinstance(result.op, g.Reduce):
                        continue
                    found = self.by_row  # A gradient sums over the axis of size 1 that `keepdims` made.
                elif node and result and (isinstance(node.op, g.Reduce) or _is_plain_dot(node)):
                    self.ends += [node] * (node not in self.ends)
                    if isinstance(node.op, g.Dot):
                        continue
                    found = self.by_row
                else:
                    self.escapes = True
                    continue
                waiting += [result] * (result not in found)
                found.add(result)

    def is_computed(self, x: Value) -> bool:
        """In each trip, rather than read from outside the loop."""
        is_as_large = estimate(x.size) >= estimate(self.product.size) and x.depth == self.product.depth
        is_plain = isinstance(x.op, (*_VIEWS, g.Elementwise)) or (
            x.node is not None and _is_plain_dot(x.node)
        )
        return x in self.large or x in self.by_row or (is_as_large and is_plain)


def _is_plain_dot(node: Node) -> bool:
    return isinstance(node.op, g.Dot) and len(node.operands) == 2


def _operand_axes(x: Value, axis: int) -> Sequence[int | None]:
    """Of each operand, the axis that gives this one. For a `Dot`, it may be a summed label."""
    match x.op:
        case g.Elementwise():
            return [axis] * len(x.operands)
        case g.Broadcast(axes):
            return [axes.index(axis) if axis in axes else None]
        case g.Dot(left, right):
            return [labels.index(axis) if axis in labels else None for labels in (left, right)]
        case g.Reduce(axes):
            return [[n for n in range(x.operands[0].rank) if n not in axes][axis], None]
        case g.Slice(starts, steps) if (starts[axis], steps[axis], x.shape[axis]) == (
            0,
            1,
            x.operands[0].shape[axis],
        ):
            return [axis]
    if (inner := axis_beneath(x, axis)) is None:
        raise _UncuttableError
    return [inner]


class RowBlocks:
    """A rule."""

    def __init__(self, graph: Graph) -> None:
        self._scores: dict[Node, _Scores] = {}
        self._done: dict[Node, Value] = {}
        products = [node.results[0] for node in graph.body.walk() if _may_be_scores(node)]
        users: dict[Value, list[Node | None]] = defaultdict(list)
        for node in graph.body.walk() if products else ():
            for x in node.operands:
                users[x].append(node if node.results[0].depth == x.depth else None)
            for x in (x for region in node.regions for x in region.results):
                users[x].append(None)
        for x in graph.body.results:
            users[x].append(None)
        for scores in (_Scores(x, users) for x in products):
            if not scores.escapes and any(x.op == g.Elementwise("exp") for x in scores.large):
                self._scores.update(dict.fromkeys(scores.ends, scores))

    def __bool__(self) -> bool:
        return bool(self._scores)

    def __call__(self, rewriter: Rewriter, node: Node, operands: list[Value]) -> list[Value] | None:
        if node in self._scores and node not in self._done:
            scores = self._scores[node]
            # Products whose other operands are ready share a loop. A reduction's own is seldom needed.
            others = [x for x in scores.ends if x is not node and x not in self._done and _is_plain_dot(x)]
            loop = _Loop(rewriter, scores)
            if loop.add(node):
                for other in others if _is_plain_dot(node) else ():
                    loop.add(other)
                self._done.update(loop.build())
        return [self._done[node]] if node in self._done else None


class _Loop:
    def __init__(self, rewriter: Rewriter, scores: _Scores) -> None:
        self._rewriter, self._scores = rewriter, scores
        self._ends: dict[Node, int] = {}  # The axis of its result, or its summed label.
        self._cuts: set[_Cut] = set()
        self._rows: Index = 0

    def add(self, node: Node) -> bool:
        """Along the axis that needs the least further work, if there is one."""
        (result,), options = node.results, {}
        sizes = dict(enumerate(result.shape))
        if isinstance(node.op, g.Dot):
            side = int(node.operands[0] not in self._scores.large)
            labels = node.op.right_labels if side else node.op.left_labels
            sizes = dict(zip(labels, node.operands[side].shape, strict=True))
        for axis, size in sizes.items():
            if _is_long(size) and self._rows in (0, size):
                try:
                    options[axis] = self._needs(result, axis, set())
                except _UncuttableError:
                    continue
        if options:
            # Of open axes, the later ones are the lengths and the first is the batch.
            axis = min(reversed(options), key=lambda axis: len(options[axis] - self._cuts))
            self._ends[node], self._rows = axis, sizes[axis]
            self._cuts |= options[axis]
        return bool(options)

    def _needs(self, x: Value, axis: int, found: set[_Cut]) -> set[_Cut]:
        for operand, inner in zip(x.operands, _operand_axes(x, axis), strict=True):
            is_computed = self._scores.is_computed(operand)
            if (inner is None and is_computed) or not (is_computed or self._is_ready(operand)):
                raise _UncuttableError
            if inner is not None and is_computed and (operand, inner) not in found:
                found.add((operand, inner))
                self._needs(operand, inner, found)
        return found

    def _is_ready(self, x: Value, steps: int = _EARLY_STEPS) -> bool:
        """Whether it has been rewritten, or is a little work on what has."""
        if x in self._rewriter.new or self._scores.is_computed(x):
            return not self._scores.is_computed(x)
        is_light = isinstance(
            x.op, (*_VIEWS, g.Elementwise, g.Scalar, g.Size, g.Iota, g.Constant, g.Prepared)
        )
        return is_light and steps > 0 and all(self._is_ready(y, steps - 1) for y in x.operands)

    def _outside(self, x: Value) -> Value:
        if x in self._rewriter.new or x.op is None:
            return self._rewriter.new[x]
        return self._rewriter.b.emit(x.op, list(map(self._outside, x.operands)), [x.type])[0]

    def build(self) -> Iterator[tuple[Node, Value]]:
        b, rows = self._rewriter.b, self._rows
        results = [node.results[0] for node in self._ends]
        trips, height = b.size(ceil_divide(rows, _ROWS), DType.I32), minimum(rows, _ROWS)

        def trip(number: Value, *state: Value) -> list[Value]:
            # The last block starts early, rather than being short.
            first = b.apply("mul", number, _ROWS)
            start = b.apply("min", first, b.size(rows - height, DType.I32))
            known: dict[_Cut, Value] = {}

            def block(x: Value, axis: int, is_end: bool = False) -> Value:
                shape = tuple(height if n == axis else size for n, size in enumerate(x.shape))
                if not is_end and not self._scores.is_computed(x):
                    return b.gather(self._outside(x), [axis], [start], shape)
                if (x, axis) not in known:
                    pairs = list(zip(x.operands, _operand_axes(x, axis), strict=True))
                    parts = [self._outside(y) if n is None else block(y, n) for y, n in pairs]
                    if axis >= x.rank and rows % _ROWS != 0:
                        side = int(x.operands[0] not in self._scores.large)
                        at = b.apply("add", b.iota(parts[side].shape, pairs[side][1] or 0, DType.I32), start)
                        parts[side] = b.apply("select", b.apply("ge", at, first), parts[side], 0)
                    assert x.node is not None
                    (known[x, axis],) = b.emit(
                        x.node.op, parts, [Type(x.dtype, shape)], self._rewriter.regions(x.node)
                    )
                return known[x, axis]

            following = [b.apply("add", number, 1)]
            for x, axis, old in zip(results, self._ends.values(), state, strict=True):
                corner = [start if n == axis else b.full((), 0, DType.I32) for n in range(x.rank)]
                new = block(x, axis, is_end=True)
                following.append(b.update(old, new, corner) if axis < x.rank else b.apply("add", old, new))
            return following

        state = [b.full((), 0, DType.I32), *(b.full(x.shape, 0, x.dtype) for x in results)]
        _, *last = b.while_loop(state, lambda number, *_: [b.apply("lt", number, trips)], trip)
        return zip(self._ends, last, strict=True)
