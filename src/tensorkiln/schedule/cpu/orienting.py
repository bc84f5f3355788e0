"""Chooses which of a contraction's axes are the rows and the columns of its tiles."""

from __future__ import annotations

from tensorkiln.ir.index import (
    Var,
    product,
)
from tensorkiln.ir.kernel import Stage
from tensorkiln.schedule.cpu.nests import points, whole
from tensorkiln.schedule.cpu.operands import (
    is_better_transposed,
    is_in_narrow_panels,
)
from tensorkiln.schedule.cpu.point import Context
from tensorkiln.schedule.masks import without_masked_terms
from tensorkiln.schedule.stages import Roles, factors_of, written_by


def orientations(context: Context, stage: Stage) -> dict[str, Roles]:
    """The best first. With none, it is a reduction: nothing is reused, or there are very few columns."""
    stage, _ = without_masked_terms(stage)
    if (factors := factors_of(stage)) is None:
        return {}
    lanes = context.lanes_of(factors.left.dtype)
    columns: list[Var] = []
    for axis in reversed(stage.axes):
        if axis in factors.in_left or (columns and product(x.extent for x in columns) % lanes != 0):
            break
        columns.insert(0, axis)
    batch, rows, _, left, right = roles = factors.roles(stage.axes, columns)
    others = [axis for axis in stage.axes if axis not in factors.in_left]
    sizes = [points(whole(part)) for part in (rows, others, stage.inner)]
    if columns and 2 * points(whole(columns)) <= lanes and len(rows) == 1 and min(sizes) >= 2 * lanes:
        # A few columns, such as an image's colours, would leave most lanes idle.
        turned = Roles([axis for axis in batch if axis not in others], others, rows, right, left)
        return {"its transpose, in tiles": turned, "in tiles": roles}
    if not columns or (points(whole(columns)) < 3 and points(whole(stage.inner)) >= 4 * lanes):
        return {}
    # In one panel, a reduction would have too few sums under way to hide their latency.
    if not rows and not is_in_narrow_panels(right, columns, lanes):
        return {}
    found = [("in tiles", roles)]
    if len(rows) == len(columns) == 1:
        is_best = is_better_transposed(left, right, rows[0], columns[0], stage.inner, lanes)
        found.insert(
            0 if is_best else 1, ("its transpose, in tiles", Roles(batch, columns, rows, right, left))
        )
    return dict(found)


def choose_roles(context: Context, stage: Stage) -> Roles | None:
    """None for a reduction."""
    found = orientations(context, stage)
    ways = [*found, "as a reduction"]
    return found.get(context.chooser.by_rule(f"product into {written_by(stage.stores)}", *ways))
