"""The ways to cut a matrix product into register tiles and cache blocks, and their costs."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from tensorkiln.base.targets import CpuTarget
from tensorkiln.ir.index import Index, estimate
from tensorkiln.schedule.cpu import tuning

# Fused multiply-adds in flight: their latency times the units that run them.
_LEAST_ACCUMULATORS = 8
# Each row of a tile keeps its address in a general register.
_MOST_TILE_ROWS = 10
# An open number of rows is often small, and then a tall tile is mostly waste.
_LIKELY_HEIGHTS = range(6, 66)


@dataclass(frozen=True)
class Tile:
    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    def __str__(self) -> str:
        return f"{self.rows} rows of {self.vectors} vectors of {self.lanes} lanes"


class Block(NamedTuple):
    """What one task computes."""

    rows: int
    columns: int

    def __str__(self) -> str:
        return f"{self.rows} rows by {self.columns} columns"


class Demand(NamedTuple):
    """What a step of the sum needs beyond its accumulators and their multiplications."""

    registers_per_vector: int = 1
    registers: int = 1
    cycles_per_vector: float = 0


def registers_of(tile: Tile, target: CpuTarget, demand: Demand) -> int:
    """The sums, a row of the right operand, a factor, and without fused multiply-adds a product."""
    return (tile.rows + demand.registers_per_vector) * tile.vectors + demand.registers + (not target.has_fma)


def tile_costs(
    rows: Index, columns: Index, lanes: int, target: CpuTarget, demand: Demand
) -> dict[Tile, float]:
    """In cycles for a step of the sum, counting what a tile's edges waste."""
    heights = [rows] if isinstance(rows, int) else _LIKELY_HEIGHTS
    width = math.ceil((columns if isinstance(columns, int) else 240 * lanes) / lanes)

    def cycles(tile: Tile) -> float:
        accumulators, loads = tile.rows * tile.vectors, tile.rows + tile.vectors
        # The right operand comes from L2, which makes its loads the dearer ones.
        step = max(accumulators, _LEAST_ACCUMULATORS, loads) + 0.2 * tile.rows + 0.4 * tile.vectors + 1
        step += demand.cycles_per_vector * tile.vectors
        bands = sum(math.ceil(height / tile.rows) for height in heights)
        return bands * math.ceil(width / tile.vectors) * step

    tiles = [
        Tile(tile_rows, vectors, lanes)
        for vectors in range(1, min(width, 8) + 1)
        for tile_rows in range(1, min(max(heights), _MOST_TILE_ROWS) + 1)
    ]
    return {
        tile: cycles(tile) for tile in tiles if registers_of(tile, target, demand) <= target.vector_registers
    }


def block_costs(
    tile: Tile,
    batch: int,
    rows: Index,
    columns: Index,
    column_bytes: int,
    cycles: float,
    *,
    packs_left: bool,
    packs_right: bool,
) -> dict[Block, float]:
    """The time on a few threads, as a multiple of the ideal. `cycles` is 0 if there is one thread only."""
    height, width = math.ceil(estimate(rows) / tile.rows), math.ceil(estimate(columns) / tile.columns)
    most_strips = min(tuning.PACKED_BLOCK_BYTES // column_bytes, tuning.BLOCK_COLUMNS) // tile.columns
    most_strips = max(most_strips, 64 // tile.columns, 1)
    least_down, least_across = (
        math.ceil(height * tile.rows / tuning.BLOCK_ROWS),
        math.ceil(width / most_strips),
    )
    wanted = (
        min(tuning.PRODUCT_TASKS, cycles / (2 * tuning.TASK_CYCLES))
        if cycles >= tuning.PARALLEL_CYCLES
        else 1
    )

    def cost(tiles: int, strips: int) -> float:
        tasks = batch * math.ceil(height / tiles) * math.ceil(width / strips)
        packing = (8 if packs_right else 1) / (tiles * tile.rows)
        packing += (24 if packs_left else 4) / (strips * tile.columns)
        if wanted <= 1:
            return packing
        waits = [
            math.ceil(tasks / threads) * threads * tiles * strips / (batch * height * width)
            for threads in (2, 4)
        ]
        return packing + waits[0] + 0.25 * waits[1] + 0.1 * max(math.log2(wanted / tasks), 0)

    heights, widths = (
        dict.fromkeys(math.ceil(count / parts) for parts in range(least, min(count, least + 16) + 1))
        for count, least in ((height, least_down), (width, least_across))
    )
    return {Block(x * tile.rows, y * tile.columns): cost(x, y) for x in heights for y in widths}
