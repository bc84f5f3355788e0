"""The two products of a step of attention, on tensor cores or by ordinary multiply-adds."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

from tensorkiln.base.dtypes import DType
from tensorkiln.ir.index import Index, Var, bounds, ceil_divide, estimate
from tensorkiln.ir.kernel import Stage, load
from tensorkiln.ir.loops import AwaitCopies
from tensorkiln.ir.loops_builder import State
from tensorkiln.ir.scalar import Expr, constant
from tensorkiln.schedule.gpu import tuning
from tensorkiln.schedule.gpu.fragments import SIDE, layout_of
from tensorkiln.schedule.gpu.panels import LINE_BYTES, Panel, StagedPanel, packed
from tensorkiln.schedule.gpu.points import Binding, Context, in_runs
from tensorkiln.schedule.gpu.register_tiles import Part, Slab
from tensorkiln.schedule.gpu.spaces import size_of
from tensorkiln.schedule.powers import power_of_two_above
from tensorkiln.schedule.stages import AttentionRoles, written_by

KEYS = 64  # Of one step.
_WARPS = 4
_SIDE, _DEPTH = tuning.PRODUCT_SIDE, tuning.PRODUCT_DEPTH

Lines: TypeAlias = Sequence[State]  # One for each of a thread's rows.


class AttentionTiling(NamedTuple):
    height: int
    width: int
    threads: int
    on_tensor_cores: bool

    def __str__(self) -> str:
        where = "on tensor cores" if self.on_tensor_cores else "in registers"
        return f"tiles of {self.height} by {self.width} {where}"

    def at(
        self, context: Context, roles: AttentionRoles, at: Binding, down: Index, across: Index
    ) -> Products:
        return (_OnTensorCores if self.on_tensor_cores else _InRegisters)(
            context, self, roles, at, down, across
        )


def choose_tiling(context: Context, stage: Stage, roles: AttentionRoles, *, are_few: bool) -> AttentionTiling:
    width = min(power_of_two_above(bounds(roles.width.extent)[1]), tuning.ATTENDED_COLUMNS)
    tilings = _tensor_tilings(context, roles, max(width, KEYS)) if _may_round(stage, roles) else []
    if not tilings:
        heights = [_SIDE] if are_few else [4 * _SIDE, 2 * _SIDE]
        tilings = [AttentionTiling(height, max(width, _SIDE), _SIDE * _SIDE, False) for height in heights]
    elif are_few:
        tilings = tilings[:1]
    elif estimate(size_of([*roles.batch, *roles.rows])) >= tilings[-1].height * context.multiprocessors:
        tilings.reverse()
    return context.chooser.by_rule(f"attention into {written_by(stage.stores)}", *tilings)


def _may_round(stage: Stage, roles: AttentionRoles) -> bool:
    """Tensor cores round the powers to the operands' type, which is fair only if the results have it too."""
    operands = roles.queries, roles.keys, roles.values
    types = {x.operands[0].dtype if x.op == "convert" else x.dtype for x in operands}
    return types | {store.buffer.dtype for store in stage.stores} in ({DType.F16}, {DType.BF16})


def _slots(roles: AttentionRoles) -> int:
    return bounds(ceil_divide(2 * roles.depth.extent, LINE_BYTES))[1]


def _tensor_tilings(context: Context, roles: AttentionRoles, width: int) -> list[AttentionTiling]:
    """Those whose panels fit in shared memory, and whose sums fit in registers. The lowest is first."""
    target, slots = context.target, _slots(roles)
    heights = (64, 128) if target.has_tensor_cores and width == KEYS else (64,) if target.matrix_unit else ()
    return [
        AttentionTiling(height, width, _WARPS * target.warp_size, True)
        for height in heights
        if ((height + KEYS) * slots + width + height) * LINE_BYTES < target.shared_bytes
    ]


class Products(ABC):
    """Of one block. A thread has the scores of its `rows` by its `keys`, and their sums by its `columns`."""

    rows: list[Index]
    keys: list[Index]
    columns: list[Index]
    run: int  # So many of the columns are neighbours.
    sharers: Sequence[int]  # The threads that have the same rows differ in these bits of their numbers.

    def __init__(
        self,
        context: Context,
        tiling: AttentionTiling,
        roles: AttentionRoles,
        at: Binding,
        down: Index,
        across: Index,
    ) -> None:
        self.context, self.b, self.tiling, self.roles = context, context.b, tiling, roles
        self.at, self.down, self.across = at, down, across

    @abstractmethod
    def reserve(self) -> None:
        """Takes shared memory, and sets the thread's places."""

    def begin(self, step: Index) -> None:
        """Ahead of a run of steps."""
        return

    @abstractmethod
    def scores(self, step: Index, following: Index, has_following: Index) -> Lines: ...

    @abstractmethod
    def add_values(self, step: Index, powers: Lines, sums: Lines) -> Lines: ...

    def end(self) -> None:
        """Leaves shared memory free."""
        return


class _InRegisters(Products):
    """Two products of slabs. The powers pass from one to the other through shared memory."""

    sharers = (1, 2, 4, 8)

    def reserve(self) -> None:
        context, b, roles, share = self.context, self.b, self.roles, self.tiling.height // _SIDE
        row, key = Var("row_in_tile", self.tiling.height), Var("key_in_step", KEYS)
        self.pitch, thread = KEYS + _DEPTH, (b.thread // _SIDE, b.thread % _SIDE)
        self.powers = context.shared(DType.F32, self.tiling.height * self.pitch)
        with b.borrowing_shared():
            queries = Slab(context, roles.queries, roles.rows, [roles.depth], share)
            keys = Slab(context, roles.keys, [roles.key], [roles.depth], KEYS // _SIDE)
        powers = Slab(context, load(self.powers, row.value * self.pitch + key.value), [row], [key], share)
        values = Slab(context, roles.values, [roles.width], [roles.key], self.tiling.width // _SIDE)
        b.keep_shared()
        self.scoring, self.weighing = (
            Part(context, queries, keys, *thread),
            Part(context, powers, values, *thread),
        )
        self.rows = [queries.place(thread[0], n) for n in range(queries.share)]
        self.keys, self.columns = ([x.place(thread[1], n) for n in range(x.share)] for x in (keys, values))
        self.run = values.width

    def _lines(self, vectors: State) -> Lines:
        flat = [x for vector in vectors for x in self.b.scalars(vector)]
        return in_runs(flat, len(flat) // len(self.rows))

    def scores(self, step: Index, following: Index, has_following: Index) -> Lines:
        steps = ceil_divide(self.roles.depth.extent, _DEPTH)
        return self._lines(self.scoring.sums(self.at, (self.down, step), (0, 0), steps))

    def add_values(self, step: Index, powers: Lines, sums: Lines) -> Lines:
        b, pointer, steps = self.b, self.context.pointer(self.powers), KEYS // _DEPTH
        for row, line in zip(self.rows, powers, strict=True):
            b.store(b.address(pointer, row * self.pitch + self.keys[0]), b.vector(line))
        b.barrier()
        before = [b.vector(x) for line in sums for x in in_runs(line, self.run)]
        return self._lines(self.weighing.sums(self.at, (0, self.across), (0, step * steps), steps, before))


class _OnTensorCores(Products):
    """Each warp has whole rows, in bands of the layout's squares.

    On NVIDIA's GPUs, the values are copied during one product and the next keys during the other.
    """

    def reserve(self) -> None:
        context, b, roles, tiling = self.context, self.b, self.roles, self.tiling
        self.layout, self.is_nvidia = layout_of(context.target), context.target.has_tensor_cores
        self.sharers, self.run = ((1, 2), 2) if self.is_nvidia else ((1, 2, 4, 8), 1)
        own = tiling.height // _WARPS
        self.tops = [b.thread // context.warp_size * own + n for n in range(0, own, SIDE)]
        places = [self.layout.sum_place(b.thread % context.warp_size, n) for n in range(self.layout.sums)]
        rows, columns = (list(dict.fromkeys(side)) for side in zip(*places, strict=True))
        self.cells = [(rows.index(row), columns.index(column)) for row, column in places]
        self.shape = len(rows), len(columns)
        self.rows = [top + row for top in self.tops for row in rows]
        self.keys, self.columns = (
            [n + x for n in range(0, end, SIDE) for x in columns] for end in (KEYS, tiling.width)
        )

        def panel(operand: Expr, own: Sequence[Var], inner: Var, side: int, slots: int) -> Panel:
            made = (Panel if self.is_nvidia else StagedPanel)(context, operand, own, [inner], side)
            made.reserve(slots)
            return made

        self.slots = _slots(roles)
        queries, keys, values = (x.operands[0] for x in (roles.queries, roles.keys, roles.values))
        self.query_panel = panel(queries, roles.rows, roles.depth, tiling.height, self.slots)
        self.key_panel = panel(keys, [roles.key], roles.depth, KEYS, self.slots)
        self.value_panel = panel(values, [roles.width], roles.key, tiling.width, 1)
        self.dtype = values.dtype
        self.power_panel = panel(
            constant(0, self.dtype), roles.rows, roles.key, tiling.height, not self.is_nvidia
        )
        self._fill(self.query_panel, self.down)

    def _fill(self, panel: Panel, tile: Index) -> None:
        self.b.loop(self.slots, lambda slot: panel.fill(self.at, tile, slot, slot))

    def _wait(self) -> None:
        if self.is_nvidia:
            self.b.effect("commit_copies")
            self.b.effect(AwaitCopies(0))
        self.b.barrier()

    def begin(self, step: Index) -> None:
        self._fill(self.key_panel, step)

    def end(self) -> None:
        self._wait()

    def _square(self, band: int, number: int) -> list[tuple[int, int]]:
        """Where in the thread's lines its sums of a square are."""
        return [(band * self.shape[0] + row, number * self.shape[1] + column) for row, column in self.cells]

    def _multiply(
        self, lefts: Callable[[Index], Lines], panel: Panel, width: Index, parts: int, sums: Lines
    ) -> Lines:
        layout, length = self.layout, len(sums[0])

        def add(part: Index, flat: State) -> State:
            results, own = [list(line) for line in in_runs(flat, length)], lefts(part)
            for number in range(min(bounds(ceil_divide(width, SIDE))[1], panel.side // SIDE)):
                right = layout.load(panel, part // layout.parts, number * SIDE, part % layout.parts, False)
                for band, left in enumerate(own):
                    cells = self._square(band, number)
                    found = layout.multiply(
                        self.b, self.dtype, left, right, [results[i][j] for i, j in cells]
                    )
                    for (i, j), x in zip(cells, found, strict=True):
                        results[i][j] = x
            return [x for line in results for x in line]

        # Unrolled, the parts would spill AMD's registers.
        flat = self.b.fold(
            parts, [x for line in sums for x in line], add, unroll=parts if self.is_nvidia else 1
        )
        return in_runs(flat, length)

    def _lefts(self, panel: Panel, part: Index) -> Lines:
        parts = self.layout.parts
        return [self.layout.load(panel, part // parts, top, part % parts, True) for top in self.tops]

    def scores(self, step: Index, following: Index, has_following: Index) -> Lines:
        self._wait()
        self.value_panel.fill(self.at, self.across, step, 0)
        zeros = [[self.b.constant(0, DType.F32)] * len(self.keys)] * len(self.rows)
        parts = bounds(ceil_divide(2 * self.roles.depth.extent, self.layout.part_bytes))[1]
        sums = self._multiply(partial(self._lefts, self.query_panel), self.key_panel, KEYS, parts, zeros)
        self._wait()
        self.b.when(has_following, (), lambda: self.begin(following))
        return sums

    def add_values(self, step: Index, powers: Lines, sums: Lines) -> Lines:
        b, panel = self.b, self.power_panel
        halves = [[b.apply("convert", x, dtype=self.dtype) for x in line] for line in powers]

        def in_registers(part: Index) -> Lines:
            """On NVIDIA's GPUs, a square of sums lies in the threads just as a left operand must."""
            squares = (self._square(band, bounds(part)[0]) for band in range(len(self.tops)))
            return [packed(b, [halves[i][j] for i, j in cells], DType.U32) for cells in squares]

        if not self.is_nvidia:
            for row, line in zip(self.rows, halves, strict=True):
                for key, x in zip(self.keys, line, strict=True):
                    b.store(panel.pointer(panel.place(0, row, key)), x)
            b.barrier()
        lefts = in_registers if self.is_nvidia else partial(self._lefts, panel)
        return self._multiply(lefts, self.value_panel, self.roles.width.extent, self.layout.parts, sums)
