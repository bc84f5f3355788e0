"""Puts the units of one region into groups, each of which becomes a kernel.

Units are taken in order. Each tries to join a stage of a group that it depends on or shares an
input with, then to follow it as a further stage on the same rows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count
from math import isqrt

from tensorkiln.base.families import TargetFamily
from tensorkiln.fusion import policy
from tensorkiln.fusion.storage import is_stack, storage_of, updated_by
from tensorkiln.fusion.units import Read, Unit
from tensorkiln.ir import graph as g
from tensorkiln.ir.graph import Node, Value
from tensorkiln.ir.index import Index, estimate, exact_quotient, product
from tensorkiln.ir.kernel import Kind


@dataclass(eq=False)
class Group:
    """A kernel to be, or a `control` node: a loop, a branch or a user's kernel."""

    turn: int  # All that it needs has a lower one.
    control: Node | None = None
    stages: list[list[Unit]] = field(default_factory=list)
    rows: Index = 1  # Matters only with several stages.
    reads: dict[Value, None] = field(default_factory=dict)
    is_needed: bool = False  # By another group, so that it cannot be put off any more.
    after: int = -1  # The turn of the latest group that it needs.

    def units(self) -> Iterator[Unit]:
        return (unit for stage in self.stages for unit in stage)

    def results(self) -> list[Value]:
        nodes = [self.control] if self.control else [unit.node for unit in self.units()]
        return [result for node in nodes for result in node.results]


class Grouper:
    def __init__(
        self, family: TargetFamily, *, in_loop: bool, refuse: Callable[[Unit, Group, str], None]
    ) -> None:
        self.groups: list[Group] = []
        self._family, self._in_loop = family, in_loop
        self._refuse = refuse
        self._turns = count()
        self._home: dict[Value, tuple[Group, int]] = {}  # The group and the stage that compute a value.
        self._last_reader: dict[Value, Group] = {}
        self._last_tiny: Group | None = None
        self._overwritten: dict[Value, int] = {}  # The turn in which a large value is changed in place.

    def add_control(self, node: Node, reads: Iterable[Value]) -> None:
        group = Group(next(self._turns), node)
        self.groups.append(group)
        self._record(group, 0, node, reads)

    def add(self, unit: Unit) -> None:
        values = list(dict.fromkeys(read.value for read in unit.reads))
        producers = {self._home[value][0]: None for value in values if value in self._home}
        latest = max((group.turn for group in producers), default=-1)
        siblings = [
            self._last_reader[x] for x in values if x in self._last_reader and _is_main_input(unit, x)
        ]
        if self._in_loop and self._last_tiny and _is_tiny(unit):
            siblings.append(self._last_tiny)
        candidates = [*sorted(producers, key=lambda group: -group.turn), *siblings]
        for group in dict.fromkeys(candidates):
            outcome = self._join(unit, group, is_late_enough=group.turn >= latest or not group.is_needed)
            if isinstance(outcome, int):
                stage = outcome
                if group.turn < latest:
                    group.turn = next(self._turns)
                break
            self._refuse(unit, group, outcome)
        else:
            group, stage = Group(next(self._turns), stages=[[unit]], rows=unit.most_rows), 0
            self.groups.append(group)
        self._record(group, stage, unit.node, values)
        self._last_reader.update(dict.fromkeys(values, group))
        if all(map(_is_tiny, group.units())):
            self._last_tiny = group

    def _record(self, group: Group, stage: int, node: Node, reads: Iterable[Value]) -> None:
        bases = node.operands[: len(node.results)] if isinstance(node.op, g.Update | g.Scatter) else ()
        for value in (*reads, *map(storage_of, bases)):
            producer = self._home.get(value, (None,))[0]
            if producer is not group:
                group.reads[value] = None
                if producer:
                    producer.is_needed = True
                    group.after = max(group.after, producer.turn)
        if self._in_loop:
            large = (x for x in updated_by(node) if estimate(x.size) > policy.COPIED_ELEMENTS)
            self._overwritten.update(dict.fromkeys(large, group.turn))
        self._home.update(dict.fromkeys(node.results, (group, stage)))

    def _delays_a_read(self, unit: Unit, group: Group) -> bool:
        """Whether one of the two reads a value ahead of an update, for which the other may have to wait."""
        values = [read.value for read in unit.reads]
        producers = (self._home[x][0] for x in values if x in self._home)
        after = max((x.after if x is group else x.turn for x in producers), default=-1)
        early = values if after < group.after else group.reads
        first, last = sorted((after, group.after))
        return any(first < self._overwritten.get(x, -1) <= last for x in early)

    def _join(self, unit: Unit, group: Group, *, is_late_enough: bool) -> int | str:
        """Adds the unit and returns the number of its stage, or says why not."""
        if group.control or unit.is_update or group.stages[0][0].is_update:
            return "loops, branches, users' kernels and updates in place stand alone"
        if not is_late_enough:
            return "it needs a kernel that runs later"
        if self._delays_a_read(unit, group):
            return "an update in place would need a copy"
        if sum(member.ops for member in group.units()) + unit.ops > policy.KERNEL_OPS:
            return "the kernel would be too long"
        inside = [
            (read, home[1])
            for read in unit.reads
            if (home := self._home.get(read.value)) and home[0] is group
        ]
        first = max((stage for _, stage in inside), default=0)
        for number in range(first, len(group.stages)):
            own = [read for read, stage in inside if stage == number]
            earlier = [read for read, stage in inside if stage < number]
            if _fits_stage(unit, group.stages[number], own, self._in_loop) and all(
                unit.reads_own_row(read, group.rows) for read in earlier
            ):
                group.stages[number].append(unit)
                return number
        if not inside and not (self._in_loop and _is_tiny(unit) and all(map(_is_tiny, group.units()))):
            return "it shares an input, but not the loops"
        rows = _choose_rows(unit, group, [read for read, _ in inside], self._family)
        if rows == 1 and not self._in_loop and not _continues(unit, group):
            return "it would save one call, but make a kernel that nothing else shares"
        if isinstance(rows, str):
            return rows
        group.rows = rows
        group.stages.append([unit])
        return len(group.stages) - 1


def _is_tiny(unit: Unit) -> bool:
    return isinstance(unit.size * product(unit.space.inner), int) and unit.work <= policy.TINY_WORK


def _is_main_input(unit: Unit, value: Value) -> bool:
    return value.size == unit.size * product(unit.space.inner) and value.size != 1


def _continues(unit: Unit, group: Group) -> bool:
    """Whether the unit goes over a tensor that the group's first stage reads, or that the group makes."""
    familiar = {*(read.value for read in group.stages[0][0].reads), *group.results()}
    return any(read.value in familiar and _is_main_input(unit, read.value) for read in unit.reads)


def _fits_stage(unit: Unit, stage: list[Unit], own: list[Read], in_loop: bool) -> bool:
    """`own` are the unit's reads of values that the stage computes."""
    leader = stage[0]
    if is_stack(unit.node):
        return False
    if unit.size != leader.size or sum(member.ops for member in stage) + unit.ops > policy.STAGE_OPS:
        return False
    if unit.space.kind is Kind.MAP and own:
        return leader.space.kind in (Kind.MAP, Kind.REDUCE, Kind.CONTRACT, Kind.ATTEND) and all(
            map(unit.reads_own_point, own)
        )
    if own or unit.space != leader.space or sum(len(x.node.results) for x in stage) >= policy.STAGE_STORES:
        return False
    shares_input = any(
        read in member.reads for member in stage for read in unit.reads if _is_main_input(unit, read.value)
    )
    if unit.space.kind is Kind.MAP:
        return shares_input or (in_loop and unit.size == 1)
    return shares_input and all(
        isinstance(x.node.op, g.Reduce) and x.node.op.commutative for x in (unit, leader)
    )


def _choose_rows(unit: Unit, group: Group, reads: list[Read], family: TargetFamily) -> Index | str:
    """The most rows on which the unit can follow the group's stages, or why there are none."""
    leaders = [*(stage[0] for stage in group.stages), unit]
    if len(leaders) > policy.KERNEL_STAGES:
        return "the kernel would have too many stages"
    if any(leader.space.kind in (Kind.SORT, Kind.SCAN, Kind.ATTEND) for leader in leaders):
        return "sorts, scans and attention stand alone"
    if any(isinstance(leader.node.op, g.WordDot) for leader in leaders):
        return "a product of words has a launch of its own"
    is_static = all(isinstance(leader.size * product(leader.space.inner), int) for leader in leaders)
    products = [leader for leader in leaders if leader.batch_axes is not None]
    work = sum(leader.work // (8 if leader in products else 1) for leader in leaders)
    is_serial = is_static and work <= policy.SERIAL_WORK
    if is_serial and (products or not reads or any(leader.reduces_columns for leader in leaders)):
        return 1
    if products and not family.products_share_rows:
        return "a large matrix product has a launch of its own"
    limit: Index | None = group.rows
    if products and len(group.stages) == 1:
        limit = _product_rows(leaders[0]) if leaders[0] in products else None
    if limit is None or (products and products[0] is not leaders[0]):
        return "a matrix product needs larger blocks than the other stages have"
    if unit in products and not _is_narrow(unit):
        return "a large matrix product is better with blocks of its own"
    shape = unit.space.parallel
    for rows in (limit, *(product(shape[:end]) for end in range(len(shape), -1, -1))):
        divides = exact_quotient(limit, rows) is not None and exact_quotient(unit.most_rows, rows) is not None
        if divides and all(unit.reads_own_row(read, rows) for read in reads):
            return (None if is_serial else _objection(leaders, rows)) or rows
    return "it reads across rows"


def _is_narrow(product_unit: Unit) -> bool:
    """Whether a product's other operand is small enough to be packed again for each block of rows."""
    shape, batch_axes = product_unit.space.parallel, product_unit.batch_axes or 0
    return estimate(product(shape[batch_axes + 1 :])) <= policy.FOLLOWING_COLUMNS


def _product_rows(unit: Unit) -> Index | None:
    """The rows into which a product is cut for others to follow it: worth it for attention's scores."""
    shape, batch_axes = unit.space.parallel, unit.batch_axes or 0
    batch, height, width = product(shape[:batch_axes]), shape[batch_axes], product(shape[batch_axes + 1 :])
    if batch == 1 and 8 * estimate(product(unit.space.inner)) > min(estimate(height), estimate(width)):
        return None
    if not isinstance(height, int):
        return batch
    row_bytes = estimate(width) * unit.node.results[0].dtype.itemsize
    divisors = {x for n in range(1, isqrt(height) + 1) if height % n == 0 for x in (n, height // n)}
    cuts = sorted(cut for cut in divisors if cut <= height // policy.CONTRACTION_ROWS) or [1]
    for cut in cuts:
        if height // cut * row_bytes <= policy.ROW_BYTES and estimate(batch) * cut >= policy.LEAST_ROWS:
            return batch * cut
    return batch * cuts[-1]


def _objection(leaders: list[Unit], rows: Index) -> str | None:
    many = estimate(rows)
    if many < policy.LEAST_ROWS:
        return "too few rows to keep the threads busy"
    for leader in leaders:
        elements = estimate(leader.size) if leader.space.kind is Kind.CONTRACT else leader.work
        if elements // many * leader.node.results[0].dtype.itemsize > policy.ROW_BYTES:
            return "a row would not fit in the cache"
        if leader.reduces_columns and estimate(leader.size) // many < min(
            policy.ROW_COLUMNS, estimate(leader.space.parallel[-1])
        ):
            return "a row would take a narrow strip of a matrix's columns"
        if estimate(product(leader.space.inner)) > policy.ROW_REDUCTION:
            return "a long reduction must be split"
        if leader.batch_axes is not None:
            shape = leader.space.parallel
            height = estimate(product(shape[: leader.batch_axes + 1])) // many
            if height < min(policy.CONTRACTION_ROWS, estimate(shape[leader.batch_axes])):
                return "a matrix product needs larger blocks than the other stages have"
    return None
