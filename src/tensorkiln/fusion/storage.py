"""Chooses the values that are computed once, by a stage of their own. All others are inlined.

Storing is cheap to undo: grouping can still put a value in its consumer's stage, where it stays in
a register. So anything that would be computed twice is stored, unless it is nearly free.
"""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from operator import add
from typing import NamedTuple

from tensorkiln.fusion import policy
from tensorkiln.ir import graph as g
from tensorkiln.ir.graph import Node, Region, Value, shared_column
from tensorkiln.ir.index import Index, Shape, estimate, product
from tensorkiln.ir.opcodes import CALL_COST, OPCODES
from tensorkiln.ir.unpacking import unpacking_behind

# Consumers always inline these, even when something else needs them in memory.
FREE = (g.Scalar, g.Size, g.Iota, g.Broadcast)
_VIEWS = (g.Reshape, g.Transpose, g.Slice, g.Windows, g.Strided, g.Stored)
_PRODUCTS = (g.Dot, g.WordDot, g.Attend)
_INLINABLE = (*FREE, *_VIEWS, g.Elementwise, g.Apply, g.Pad, g.Concatenate, g.Gather, g.Scores)


def is_inlinable(value: Value) -> bool:
    return isinstance(value.op, _INLINABLE)


def storage_of(value: Value) -> Value:
    """The value whose bytes these are."""
    while isinstance(value.op, g.Reshape | g.Stored):
        value = value.operands[0]
    return value


def is_stack(node: Node) -> bool:
    """Whether a concatenation, if stored, computes its parts together at each point, sharing their work."""
    if not isinstance(node.op, g.Concatenate) or len(node.operands) > policy.STACKED_PARTS:
        return False
    parts = [part for part, _ in stacked_parts(node)]
    shape = parts[0].shape
    is_computed = any(isinstance(storage_of(part).op, g.Elementwise) for part in parts)
    is_wide = estimate(product(shape[node.op.axis :])) >= policy.STACKED_RUN
    return is_computed and is_wide and all(part.shape == shape for part in parts)


def stacked_parts(node: Node) -> list[tuple[Value, Shape]]:
    """The parts of a concatenation, and where each starts. Those of a stack of stacks form a grid."""
    assert isinstance(node.op, g.Concatenate)
    axis, parts = node.op.axis, []
    inner = [x.node for x in node.operands if x.node and isinstance(x.op, g.Concatenate) and x.op.axis > axis]
    is_grid = (
        len(inner) == len(node.operands)
        and sum(len(x.operands) for x in inner) <= policy.STACKED_PARTS
        and not any(isinstance(cell.op, g.Concatenate) for x in inner for cell in x.operands)
        and all(map(is_stack, inner))
    )
    corner: list[Index] = [0] * node.results[0].rank
    for number, part in enumerate(node.operands):
        cells = stacked_parts(inner[number]) if is_grid else [(part, (0,) * part.rank)]
        parts += [(cell, tuple(map(add, corner, start))) for cell, start in cells]
        corner[axis] += part.shape[axis]
    return parts


def updated_by(node: Node) -> tuple[Value, ...]:
    """The operands that the node would like to change in place."""
    if isinstance(node.op, g.Update | g.Scatter | g.While):
        return tuple(map(storage_of, node.operands[: len(node.results)]))
    if isinstance(node.op, g.HostCall):
        return tuple(storage_of(node.operands[operand]) for operand, _ in node.op.aliases)
    return ()


class _Use(NamedTuple):
    """One way of reading a value. Reads that are the same use are at the same place, so they are shared."""

    stage: Node
    path: int  # Stands for the chain of movement ops between the stage and the value.
    repeats: bool  # Whether elements are read more than once.


class _Recomputation(NamedTuple):
    cost: int
    sources: frozenset[Value]  # The stored tensors of full size that it reads.


def choose_stored(body: Region) -> set[Value]:
    return _Chooser(body).choose()


class _Chooser:
    def __init__(self, body: Region) -> None:
        self.body = body
        self.nodes = list(body.walk())
        self.stored: set[Value] = set()
        self.uses: dict[Value, set[_Use]] = defaultdict(set)
        self.paths: dict[object, int] = {}
        self.stage_ops: Counter[Node] = Counter()
        self.stage_parts: Counter[Node] = Counter()
        self.reshapes: Counter[Value] = (
            Counter()
        )  # The most that lie between a value and a stage that reads it.
        self.scalar_code = {
            inner
            for node in self.nodes
            if not isinstance(node.op, g.While | g.Case)
            for region in node.regions
            for inner in region.walk()
        }
        self.updated = {
            value: node
            for node in self.nodes
            if not isinstance(node.op, g.OPAQUE)
            for value in updated_by(node)
        }
        self.overhung: set[Value] = set()  # Evaluated past their edges, for a padding or a concatenation.
        # A product computes these as it goes: what it unpacks from far less memory, and attention's scores.
        self.never_stored: set[Value] = set()
        self.recomputation: dict[Value, _Recomputation] = {}
        self.reads_updated: dict[Value, frozenset[Value]] = {
            value: frozenset([value]) for value in self.updated
        }
        for node in self.nodes:
            if isinstance(node.op, _INLINABLE):
                self._measure(node)
                if isinstance(node.op, g.Scores) or not self.never_stored.isdisjoint(node.operands):
                    self.never_stored.update(node.results)

    def _measure(self, node: Node) -> None:
        (value,) = node.results
        operands = () if isinstance(node.op, g.Broadcast) else dict.fromkeys(node.operands)
        parts = [self.recomputation.get(x) or _Recomputation(0, frozenset([x])) for x in operands]
        if isinstance(node.op, g.Pad) and isinstance(node.operands[0].op, g.Stored):
            parts = [_Recomputation(0, frozenset(node.operands[:1]))]
        cost = min(_own_cost(node) + sum(part.cost for part in parts), 1000)
        sources = frozenset().union(*(part.sources for part in parts)) if cost < 1000 else frozenset()
        self.recomputation[value] = _Recomputation(cost, sources)
        reads = [self.reads_updated[x] for x in node.operands if x in self.reads_updated]
        if reads and value not in self.updated:
            self.reads_updated[value] = frozenset().union(*reads)

    def choose(self) -> set[Value]:
        self._require(*self.body.results)
        for node in reversed(self.nodes):
            if node in self.scalar_code:
                continue
            if isinstance(node.op, _INLINABLE):
                self._place(node)
            elif not isinstance(node.op, g.Data):
                self._begin_stage(node)
        return self.stored

    def _require(self, *values: Value) -> None:
        self.stored.update(map(storage_of, values))

    def _begin_stage(self, node: Node) -> None:
        if isinstance(node.op, g.OPAQUE):
            self._require(*node.operands, *(result for region in node.regions for result in region.results))
            return
        targets = updated_by(node)
        self._require(*targets)
        for number, operand in enumerate(node.inputs()[len(targets) :]):
            if padding := _padding_to_skip(node, operand):
                self.never_stored.add(padding)
                self._require(padding.operands[0])
            elif isinstance(node.op, g.Dot) and (unpacking := unpacking_behind(operand)):
                self.never_stored |= unpacking
            elif isinstance(node.op, g.Attend) and number < 2:
                pass  # Each score and each element of the mask is computed once.
            elif isinstance(node.op, _PRODUCTS):
                self._require_behind_views(operand, is_attended=isinstance(node.op, g.Attend))
            elif not self.reads_updated.get(operand, frozenset()).isdisjoint(targets):
                self._require(operand)  # Reading the target while writing it would force a whole copy.
            elif isinstance(node.op, g.Scatter) and self._is_dear_one_by_one(node, operand):
                self._require(operand)
            path = (
                self.paths.setdefault(("operand", number), len(self.paths))
                if isinstance(node.op, _PRODUCTS)
                else -1
            )
            self.uses[operand].add(_Use(node, path, repeats=operand.rank == 0))

    def _is_dear_one_by_one(self, scatter: Node, operand: Value) -> bool:
        """A scatter takes its updates in turn, so it has no vectors or threads for one value of each."""
        is_single = operand.size == scatter.operands[-1].size and estimate(operand.size) > policy.TINY_WORK
        found = self.recomputation.get(operand)
        return is_single and found is not None and found.cost > policy.SCATTERED_COST

    def _require_behind_views(self, value: Value, *, is_attended: bool) -> None:
        """A product reads each element many times, so all that it may fuse is addressing and widening."""
        in_windows = False
        while True:
            op = value.op
            in_windows = in_windows or isinstance(op, g.Windows)
            is_widening = op == g.Elementwise("convert") and value.operands[0].dtype.bits < value.dtype.bits
            if in_windows and isinstance(op, g.Transpose):
                break  # A convolution wants its channels last in memory.
            if isinstance(op, g.Gather) and value.operands[1].rank == 0:
                return
            if isinstance(op, g.Stored) or not (isinstance(op, (*_VIEWS, g.Broadcast)) or is_widening):
                break
            if is_attended and is_widening:  # Its broadcasts repeat nothing that a product would not.
                self.never_stored.add(value)
            value = value.operands[0]
        if not isinstance(value.op, FREE):
            self._require(value)

    def _place(self, node: Node) -> None:
        (value,) = node.results
        uses = self.uses.pop(value, set())
        if isinstance(node.op, g.Stored):
            self._require(value)
            return
        if (
            not isinstance(node.op, FREE)
            and value not in self.never_stored
            and self._is_worth_storing(value, uses)
        ):
            self._require(value)
        if value in self.stored:
            uses = {_Use(node, -1, repeats=False), *(uses if isinstance(node.op, FREE) else ())}
        for use in () if isinstance(node.op, (*FREE, *_VIEWS)) else uses:
            self.stage_ops[use.stage] += 1
            self.stage_parts[use.stage] += len(node.operands) if isinstance(node.op, g.Concatenate) else 0
        if isinstance(node.op, g.Gather):
            self._require(node.operands[0])
        for operand in node.operands if isinstance(node.op, g.Scores) else ():
            self._require_behind_views(operand, is_attended=True)
        is_stacked = value in self.stored and is_stack(node)
        operands = [part for part, _ in stacked_parts(node)] if is_stacked else node.operands
        reshapes = (0 if value in self.stored else self.reshapes[value]) + _regroups(value)
        if isinstance(node.op, g.Pad | g.Concatenate) or (
            value in self.overhung and value not in self.stored
        ):
            self.overhung.update(operands)
        for number, operand in enumerate(operands):
            self.reshapes[operand] = max(self.reshapes[operand], reshapes)
            if isinstance(node.op, g.Elementwise | g.Apply | g.Reshape) or is_stacked:
                self.uses[operand] |= uses
            elif not (isinstance(node.op, g.Gather) and number == 0):
                repeats = _repeats(node, number)
                for use in uses:
                    key = (use.path, node.op, value.shape, operand.shape, number)
                    path = self.paths.setdefault(key, len(self.paths))
                    self.uses[operand].add(_Use(use.stage, path, use.repeats or repeats))

    def _is_worth_storing(self, value: Value, uses: set[_Use]) -> bool:
        op = value.op
        in_inner_loop = any(use.stage.results[0].depth > value.depth for use in uses)
        if isinstance(op, g.Apply) and value in self.overhung:
            return True  # A user's function may trap on a made-up value.
        if isinstance(op, g.Slice | g.Gather):
            # Read late, a small part of a tensor would keep all of its old contents alive.
            whole = storage_of(value.operands[0])
            is_small_part = whole in self.updated and 4 * estimate(value.size) <= estimate(whole.size)
            if is_small_part and not {use.stage for use in uses} <= _near_sources(self.updated[whole]):
                return True
        if self.reshapes[value] >= policy.INLINED_RESHAPES and not isinstance(op, g.Elementwise | g.Reshape):
            return True
        if isinstance(op, _VIEWS):
            # A product reads through any layout, and its packed operands are transposed views.
            repeated = (use.stage for use in uses if use.stage.results[0].depth > value.depth)
            return isinstance(op, g.Transpose) and not all(
                isinstance(stage.op, _PRODUCTS) for stage in repeated
            )
        if any(self.stage_ops[use.stage] >= policy.STAGE_OPS for use in uses):
            return True
        if isinstance(op, g.Concatenate):
            parts = max((self.stage_parts[use.stage] for use in uses), default=0)
            if parts + len(uses) * len(value.operands) > policy.STAGE_PARTS:
                return True
        repeats = in_inner_loop or any(use.repeats for use in uses)
        if len(uses) <= 1 and not repeats:
            return False
        cost, sources = self.recomputation[value]
        if len(uses) > policy.RECOMPUTED_COPIES * (4 if isinstance(op, g.Pad) else 1):
            return True
        if not sources and cost <= policy.RECOMPUTED_INDEX_COST:
            return False
        if repeats and value.size != 1:
            # Padding under a pooling window is a few comparisons, and a copy would cost more.
            return in_inner_loop or not (isinstance(op, g.Pad) and cost <= policy.RECOMPUTED_COST)
        # Right after a product or a reduction, storing costs nothing: it becomes the epilogue.
        is_epilogue = any(isinstance(source.op, (*_PRODUCTS, g.Reduce)) for source in sources)
        return cost > policy.RECOMPUTED_COST or len(sources) > 1 or is_epilogue


def _padding_to_skip(node: Node, operand: Value) -> Value | None:
    """That under the small windows of pooling or of a depthwise convolution, whose copy would cost most."""
    if not isinstance(node.op, g.Reduce) and shared_column(node) is None:
        return None
    x, in_windows = operand, False
    while isinstance(x.op, g.Reshape | g.Windows):
        x, in_windows = x.operands[0], in_windows or isinstance(x.op, g.Windows)
    if not in_windows or not isinstance(x.op, g.Pad) or set(x.op.steps) != {1}:
        return None
    has_plain_lanes = x.shape[-1] == x.operands[0].shape[-1] and estimate(x.shape[-1]) >= policy.STACKED_RUN
    is_light = estimate(operand.size) <= policy.UNPADDED_READS * estimate(x.size)
    return x if has_plain_lanes and is_light and not isinstance(x.operands[0].op, FREE) else None


def _near_sources(node: Node) -> set[Node]:
    """Some of the nodes that must run before this one. Finding all could take quadratic time."""
    found, waiting = set[Node](), deque([node])
    while waiting and len(found) < policy.NEAR_NODES:
        new = dict.fromkeys(x.node for x in waiting.popleft().operands if x.node and x.node not in found)
        found.update(new)
        waiting += new
    return found


def _regroups(value: Value) -> bool:
    """Whether it is a reshape that does more than add or drop axes of size 1."""
    if not isinstance(value.op, g.Reshape):
        return False
    return [size for size in value.shape if size != 1] != [x for x in value.operands[0].shape if x != 1]


def _own_cost(node: Node) -> int:
    match node.op:
        case g.Elementwise(opcode):
            return OPCODES[opcode].cost
        case g.Apply():
            return CALL_COST
        case g.Pad() | g.Concatenate():
            return len(node.operands)
        case g.Gather():
            return 0 if node.operands[1].rank == 0 else 8
    return 0


def _repeats(node: Node, number: int) -> bool:
    """Whether the node reads elements of that operand more than once."""
    if isinstance(node.op, g.Broadcast | g.Windows | g.Gather) or (
        isinstance(node.op, g.Pad) and number == 1
    ):
        return estimate(node.results[0].size) > estimate(node.operands[number].size)
    return False
