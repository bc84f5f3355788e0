"""Contract stages as matrix products, which convolutions share: a block computes one tile of the result."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tensorkiln.ir.index import Index, Var, ceil_divide, estimate
from tensorkiln.ir.kernel import Stage
from tensorkiln.schedule.gpu import tuning
from tensorkiln.schedule.gpu.accesses import Accesses
from tensorkiln.schedule.gpu.coded_products import as_unrolled_reduction, coded_product
from tensorkiln.schedule.gpu.narrowing import busy_steps
from tensorkiln.schedule.gpu.points import Context
from tensorkiln.schedule.gpu.reductions import launch_reduction, split
from tensorkiln.schedule.gpu.register_tiles import register_tilings
from tensorkiln.schedule.gpu.spaces import FlatAxes, size_of
from tensorkiln.schedule.gpu.tensor_cores import narrow_roles, tensor_tilings, with_bytes_along_the_sum
from tensorkiln.schedule.gpu.tiles import Tile, Tiling
from tensorkiln.schedule.stages import Roles, as_reduction, factors_of, written_by


def find_roles(stage: Stage) -> Roles | None:
    """None if the stage is better run as a reduction."""
    if (factors := factors_of(stage)) is None:
        return None
    roles = factors.roles(stage.axes, [x for x in stage.axes if x in factors.in_right - factors.in_left])
    is_thin = min(estimate(size_of(roles.rows)), estimate(size_of(roles.columns))) < tuning.LEAST_PRODUCT_SIDE
    is_small = estimate(size_of([*stage.axes, *stage.inner])) < tuning.LEAST_PRODUCT_WORK
    return None if is_thin or is_small else roles


@dataclass(frozen=True)
class Choice:
    tiling: Tiling
    share: int | None  # The steps that one block takes, if the sum is split among blocks.

    def __str__(self) -> str:
        return f"{self.tiling}" + (
            f", with {self.share} steps of the sum for each block" if self.share else ""
        )


def _costs(context: Context, stage: Stage, roles: Roles, tilings: Sequence[Tiling]) -> dict[Choice, float]:
    batch, height, width = (estimate(size_of(axes)) for axes in roles[:3])
    terms, costs = size_of(stage.inner), {}
    for tiling in tilings:
        is_known = isinstance(terms, int)
        length = ceil_divide(terms, tiling.depth) if is_known else tuning.UNKNOWN_PRODUCT_STEPS
        tiles = batch * math.ceil(height / tiling.height) * math.ceil(width / tiling.width)
        steps = estimate(length)
        for share in (None, *(1 << power for power in range(1 if is_known else 5, (steps - 1).bit_length()))):
            chunks = math.ceil(steps / share) if share else 1
            partials = 2 * chunks * batch * height * width * stage.inputs[0].dtype.itemsize
            joining = tuning.LAUNCH_CYCLES + partials / tuning.BYTES_PER_CYCLE if share else 0
            cycles = tiling.cycles(chunks * tiles, share or steps, context.multiprocessors)
            costs[Choice(tiling, share)] = cycles + joining
    return costs


def launch_contraction(context: Context, stage: Stage) -> None:
    if (coded := coded_product(stage)) is None:
        _launch_product(context, stage)
        return
    spare = size_of(coded.rows) - tuning.FEW_ROWS - 1
    context.b.when(-1 - spare, (), lambda: launch_reduction(context, as_unrolled_reduction(stage, coded)))
    context.b.when(spare, (), lambda: _launch_product(context, stage))


def _launch_product(context: Context, stage: Stage) -> None:
    wide = find_roles(stage)
    if wide is None:
        launch_reduction(context, as_reduction(stage))
        return
    narrow = narrow_roles(context, stage, wide)
    inner = Accesses(stage.inputs).ordered(stage.inner)
    narrow = narrow and with_bytes_along_the_sum(context, narrow, inner)
    roles, tilings = narrow or wide, tensor_tilings(context, narrow) if narrow else register_tilings(wide)
    subject = f"product into {written_by(stage.stores)}"
    choice = context.chooser.cheapest(subject, _costs(context, stage, roles, tilings))
    tiling, share = choice.tiling, choice.share
    b, all_steps = context.b, ceil_divide(size_of(stage.inner), tiling.depth)
    downs = ceil_divide(size_of(roles.rows), tiling.height)
    within = Var("within", math.gcd(downs, tuning.BAND_TILES) if isinstance(downs, int) else 1)
    band = Var("band", downs // within.extent)
    across = Var("across", ceil_divide(size_of(roles.columns), tiling.width))
    chunk = Var("chunk", ceil_divide(all_steps, share) if share else 1)
    stores, rest = split(context, as_reduction(stage), chunk) if share else (stage.stores, None)
    blocks = FlatAxes([chunk, *roles.batch, band, across, within])
    steps = share or all_steps

    def run(block: Index) -> None:
        at = blocks.bind(b, block)
        down = at[band] * within.extent + at[within]
        sides = ((roles.rows, down, tiling.height), (roles.columns, at[across], tiling.width))
        covered = {axes[0]: (number * side, side) for axes, number, side in sides if len(axes) == 1}
        first, count = busy_steps(context, stage, covered, at[chunk] * steps, steps, tiling.depth)
        tiling.compute(
            context, replace(stage, stores=stores), roles, Tile(at, down, at[across], inner, first, count)
        )

    b.launch(blocks.items, tiling.threads, run)
    if rest is not None:
        launch_reduction(context, rest, levels=0)
