"""Contract stages of f16, bf16, int8 or TF32 on tensor cores, and on AMD's matrix units.

A block computes one tile, from a ring of slots in shared memory that copies fill some steps ahead. Each warp
loads fragments and multiplies them; on Hopper, each group of four warps multiplies straight from the slots.
On AMD, threads read the next step into registers while they multiply this one, and then write it to a slot.
The sums then pass through shared memory, so that the epilogue is a map with whole vectors.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Generic, TypeVar

from tensorkiln.base.dtypes import DType
from tensorkiln.base.targets import GpuTarget
from tensorkiln.ir.index import Index, Var, bounds, estimate, flatten, minimum
from tensorkiln.ir.kernel import Kind, Stage, Store, load
from tensorkiln.ir.loops import AwaitCopies, AwaitProducts, GroupProduct, Register
from tensorkiln.ir.loops_builder import State
from tensorkiln.ir.scalar import Access, Expr
from tensorkiln.schedule.gpu import tuning
from tensorkiln.schedule.gpu.accesses import Accesses
from tensorkiln.schedule.gpu.fragments import SIDE, layout_of
from tensorkiln.schedule.gpu.maps import launch_map
from tensorkiln.schedule.gpu.panels import CHUNKS, LINE_BYTES, Panel, StagedPanel
from tensorkiln.schedule.gpu.points import Context, Points
from tensorkiln.schedule.gpu.spaces import FlatAxes, size_of
from tensorkiln.schedule.gpu.tiles import Tile
from tensorkiln.schedule.stages import Roles, variables_of

_AnyPanel = TypeVar("_AnyPanel", bound=Panel)
_PARTS = 4  # The instructions of one of NVIDIA's steps: each takes 32 bytes of a line.
_LONGEST_EXACT_SUM = (1 << 31) // (128 * 128) - 1  # Of products of bytes, in an i32.
_PADDING = 8  # After each row of sums, which spreads a warp's eight rows over the banks.


def narrow_roles(context: Context, stage: Stage, roles: Roles) -> Roles | None:
    """With operands of one type that tensor cores multiply. They round an f32 to TF32."""
    if not context.target.matrix_unit or context.b.is_resident:
        return None
    may_round = stage.allows_tf32 and context.target.has_tensor_cores and roles.left.dtype is DType.F32
    return _exactly_narrow(stage, roles) or (roles if may_round else None)


def _exactly_narrow(stage: Stage, roles: Roles) -> Roles | None:
    operands, dtype = (roles.left, roles.right), roles.left.dtype
    if any(x.op != "convert" for x in operands):
        return None
    left, right = (x.operands[0] for x in operands)
    types = {left.dtype, right.dtype}
    if types == {DType.I8}:
        fits = dtype is DType.I32 or (
            dtype is DType.F32 and bounds(size_of(stage.inner))[1] <= _LONGEST_EXACT_SUM
        )
        return roles._replace(left=left, right=right) if fits else None
    # Either kind of half holds every integer of up to eight bits.
    halves = [x for x in types if not (x.is_integer and x.bits <= 8)]
    if dtype is not DType.F32 or halves not in ([DType.F16], [DType.BF16]):
        return None
    return roles._replace(left=left.to(halves[0]), right=right.to(halves[0]))


def with_bytes_along_the_sum(context: Context, roles: Roles, inner: Sequence[Var]) -> Roles:
    """Tensor cores cannot transpose bytes, so an earlier launch does, rather than each of many tiles."""

    def laid_out(operand: Expr, own: Sequence[Var], others: Sequence[Var]) -> Expr:
        accesses, is_plain = Accesses([operand]), isinstance(operand.op, Access) and not operand.op.guards
        if (
            not is_plain
            or operand.dtype.bits > 8
            or accesses.weight_along(own[-1]) <= accesses.weight_along(inner[-1])
        ):
            return operand
        is_reused = estimate(size_of(others)) >= tuning.TRANSPOSED_BYTE_READERS
        ways = ["transposed ahead", "transposed by each tile"]
        if context.chooser.by_rule("an operand of bytes", *(ways if is_reused else ways[::-1])) != ways[0]:
            return operand
        axes = (*(x for x in roles.batch if x in variables_of([operand])), *own, *inner)
        buffer = context.workspace(operand.dtype, size_of(axes))
        place = flatten([axis.value for axis in axes], [axis.extent for axis in axes])
        launch_map(context, Stage(Kind.MAP, axes, (Store(buffer, place, operand),)))
        return load(buffer, place)

    left = laid_out(roles.left, roles.rows, roles.columns)
    return roles._replace(left=left, right=laid_out(roles.right, roles.columns, roles.rows))


@dataclass(frozen=True)
class TensorTiling:
    height: int
    width: int
    warps: tuple[int, int]  # Down and across.
    slots: int
    dtype: DType
    target: GpuTarget

    @property
    def by_groups(self) -> bool:
        return self.target.has_warp_groups and self.dtype is not DType.F32

    @property
    def is_staged(self) -> bool:
        return self.target.platform != "cuda"

    @property
    def threads(self) -> int:
        return self.target.warp_size * math.prod(self.warps)

    @property
    def depth(self) -> int:
        return LINE_BYTES // self.dtype.itemsize

    @property
    def shared_bytes(self) -> int:
        finished = SIDE * self.warps[0] if self.is_staged else self.height
        return max(
            self.slots * (self.height + self.width) * LINE_BYTES, 4 * finished * (self.width + _PADDING)
        )

    def __str__(self) -> str:
        return f"tiles of {self.height} by {self.width} on tensor cores, through {self.slots} slots"

    def cycles(self, blocks: int, steps: float, multiprocessors: int) -> float:
        room = tuning.AMD_SHARED_BYTES if self.is_staged else tuning.MULTIPROCESSOR_SHARED_BYTES
        together = min(room // self.shared_bytes, -(-blocks // multiprocessors))
        rate = tuning.GROUP_SUMS_PER_CYCLE if self.by_groups else tuning.WARP_SUMS_PER_CYCLE
        copying = (self.height + self.width) * LINE_BYTES / tuning.COPIED_BYTES_PER_CYCLE
        step = max(self.height * self.width / rate, copying)
        ahead = max(self.slots - 1 - self.by_groups, 1)
        overhead = tuning.STEP_CYCLES * (2 if self.slots == 1 else 1)
        finish = self.height * self.width / tuning.FINISHED_PER_CYCLE
        one = steps * max(together * step, step + overhead, tuning.MEMORY_CYCLES / ahead)
        return -(-blocks // (together * multiprocessors)) * (one + finish + 2 * tuning.MEMORY_CYCLES)

    def compute(self, context: Context, stage: Stage, roles: Roles, tile: Tile) -> None:
        if self.is_staged:
            _StagedBlock(context, self, roles, tile, StagedPanel).run(stage)
        else:
            _CopyingBlock(context, self, roles, tile, Panel).run(stage)


def tensor_tilings(context: Context, roles: Roles) -> list[TensorTiling]:
    target, dtype = context.target, roles.left.dtype
    tiles = tuning.GROUP_TILES if target.has_warp_groups and dtype is not DType.F32 else tuning.WARP_TILES
    own = tiles if target.platform == "cuda" else tuning.WAVE_TILES[target.warp_size]
    tilings = (TensorTiling(*x, dtype, target) for x in own)
    return [x for x in tilings if x.shared_bytes <= target.shared_bytes]


class _Block(Generic[_AnyPanel]):
    def __init__(
        self, context: Context, tiling: TensorTiling, roles: Roles, tile: Tile, panel: type[_AnyPanel]
    ) -> None:
        self.context, self.b, self.tiling, self.tile = context, context.b, tiling, tile
        self.layout = layout_of(context.target)
        self.left = panel(context, roles.left, roles.rows, tile.inner, tiling.height)
        self.right = panel(context, roles.right, roles.columns, tile.inner, tiling.width)
        self.lane, warp = self.b.thread % context.warp_size, self.b.thread // context.warp_size
        # Each warp has `rows` by `columns` of the tile, in squares of the layout, row after row.
        self.rows, self.columns = tiling.height // tiling.warps[0], tiling.width // tiling.warps[1]
        self.top, self.edge = warp // tiling.warps[1] * self.rows, warp % tiling.warps[1] * self.columns
        self.dtype = DType.F32 if tiling.dtype.is_float else DType.I32
        self.zeros = [self.b.bits(0, self.dtype)] * (self.rows * self.columns // context.warp_size)

    def _by_warps(self, slot: Index, part: Index, sums: State) -> State:
        layout = self.layout
        lefts = [layout.load(self.left, slot, self.top + x, part, True) for x in range(0, self.rows, SIDE)]
        rights = [
            layout.load(self.right, slot, self.edge + x, part, False) for x in range(0, self.columns, SIDE)
        ]
        squares = (sums[n : n + layout.sums] for n in range(0, len(sums), layout.sums))
        return [
            x
            for (left, right), own in zip(product(lefts, rights), squares, strict=True)
            for x in layout.multiply(self.b, self.tiling.dtype, left, right, own)
        ]

    def _finish(self, stage: Stage, sums: State, band: Index = 0) -> None:
        """Of one band of each warp's rows, which is as high as these sums fill."""
        context, b, tiling, tile, layout = self.context, self.b, self.tiling, self.tile, self.layout
        pitch, dtype = tiling.width + _PADDING, stage.inputs[0].dtype
        high = self.rows * len(sums) // len(self.zeros)
        height, together = high * tiling.warps[0], 1 if tiling.is_staged else 2
        buffer = context.shared(self.dtype, height * pitch)
        for n in range(0, len(sums), together):
            down, across = divmod(n // layout.sums, self.columns // SIDE)
            row, column = layout.sum_place(self.lane, n % layout.sums)
            place = (
                (self.top // self.rows * high + SIDE * down + row) * pitch
                + self.edge
                + SIDE * across
                + column
            )
            b.store(b.address(context.pointer(buffer), place), b.vector(sums[n : n + together]))
        b.barrier()
        accesses, rows = Accesses((), stage.stores), FlatAxes(self.left.own.axes)
        columns = accesses.space(self.right.own.axes, 4)
        lanes, count = columns.lanes, tiling.width // columns.lanes

        def one(trip: Index) -> None:
            number = trip * b.threads + b.thread
            line, item = number // count, tile.across * count + number % count
            row = tile.down * tiling.height + line + line // high * (self.rows - high) + band * high
            place = line * pitch + number % count * lanes
            found = b.scalars(b.load(b.address(context.pointer(buffer), place), lanes))
            at = {**tile.at, **rows.bind(b, row), **columns.bind(b, item)}
            points = Points(context, at, lanes, [[b.apply("convert", x, dtype=dtype) for x in found]])
            b.when_all([rows.guard(row), columns.guard(item)], (), partial(points.store, stage.stores))

        batch = min(accesses.batch(4, lanes), height * count // b.threads)
        trips = height * count // b.threads // batch
        b.loop(trips, lambda trip: b.loop(batch, lambda n: one(trip * batch + n), unroll=batch))


class _StagedBlock(_Block[StagedPanel]):
    """AMD's."""

    def run(self, stage: Stage) -> None:
        b, count = self.b, SIDE * len(self.zeros) // self.rows
        with b.borrowing_shared():
            sums = self._sums()

        def finish(band: Index, sums: State) -> State:
            """All the sums would not fit shared memory. They rotate, so the epilogue's code is there once."""
            self._finish(stage, sums[:count], band)
            b.barrier()
            return [*sums[count:], *sums[:count]]

        b.fold(self.rows // SIDE, sums, finish)

    def _sums(self) -> State:
        b, tile, slots = self.b, self.tile, self.tiling.slots
        panels = {self.left: tile.down, self.right: tile.across}
        for panel in panels:
            panel.reserve(slots)

        def read(number: Index) -> list[Callable[[Index], object]]:
            return [panel.read(tile.at, position, tile.first + number) for panel, position in panels.items()]

        def write(slot: Index, writers: Sequence[Callable[[Index], object]]) -> None:
            for writer in writers:
                writer(slot)
            b.barrier()

        def step(number: Index, sums: State) -> State:
            slot = b.variable(b.index(number % 2), 2) if slots == 2 else 0
            following = read(minimum(number + 1, tile.steps - 1))  # A repeat costs less than branches.
            b.effect("keep_order")
            # Unrolled, the parts' addresses and fragments would spill.
            sums = b.fold(self.layout.parts, sums, partial(self._by_warps, slot))
            b.effect("keep_order")
            if slots == 1:
                b.barrier()
            write(slots - 1 - slot, following)
            return sums

        write(0, read(0))
        return b.fold(tile.steps, self.zeros, step)


class _CopyingBlock(_Block[Panel]):
    """NVIDIA's."""

    def run(self, stage: Stage) -> None:
        with self.b.borrowing_shared():
            sums = self._sums()
        self._finish(stage, sums)

    def _sums(self) -> State:
        b, tile, slots, by_groups = self.b, self.tile, self.tiling.slots, self.tiling.by_groups
        for panel in (self.left, self.right):
            panel.reserve(slots)
        # A group's product is still reading its slot during the next step.
        ahead = slots - 1 - by_groups

        def fill(number: Index) -> None:
            def both() -> None:
                for panel, position in ((self.left, tile.down), (self.right, tile.across)):
                    panel.fill(tile.at, position, tile.first + number, slot)

            slot = b.variable(b.index(number % slots), slots)
            b.when(tile.steps - 1 - number, (), both)
            b.effect("commit_copies")

        def step(number: Index, sums: State) -> State:
            slot = b.variable(b.index(number % slots), slots)
            b.effect(AwaitCopies(ahead - 1))
            b.barrier()
            if not by_groups:
                fill(number + ahead)
                for part in range(_PARTS):
                    sums = self._by_warps(slot, part, sums)
                return sums
            sums = self._by_groups(slot, sums)
            fill(number + ahead)
            return b.together(AwaitProducts(1), sums, sums)

        b.loop(ahead, fill)
        sums = b.fold(tile.steps, self.zeros, step)
        sums = b.together(AwaitProducts(0), sums, sums) if by_groups else sums
        b.effect(AwaitCopies(0))
        b.barrier()
        return sums

    def _descriptor(self, panel: Panel, slot: Index, start: Index, part: int) -> Register:
        """A part's address and its two strides, in units of 16 bytes, and the kind of swizzle."""
        b, group_bytes = self.b, CHUNKS * LINE_BYTES
        address = b.pure("address", [panel.pointer((slot * panel.side + start) * panel.depth)], DType.U64)
        skipped = part * (2 * group_bytes if panel.is_transposed else LINE_BYTES // _PARTS)
        fields = skipped >> 4 | panel.depth * LINE_BYTES >> 4 << 16 | group_bytes >> 4 << 32 | 1 << 62
        bounded = b.apply("and", address, b.constant((1 << 18) - 1, DType.U64))
        units = b.apply("shift_right_logical", bounded, b.constant(4, DType.U64))
        return b.apply("add", units, b.constant(fields, DType.U64))

    def _by_groups(self, slot: Index, sums: State) -> State:
        starts = (self.left, self.top // 64 * 64), (self.right, 0)
        descriptors = [
            self._descriptor(panel, slot, start, part) for part in range(_PARTS) for panel, start in starts
        ]
        op = GroupProduct(self.tiling.dtype, (self.left.is_transposed, self.right.is_transposed), _PARTS)
        return self.b.together(op, [*descriptors, *sums], sums)
