"""Map stages: neighbouring threads take neighbouring vectors, with tiles for transposed operands."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.ir.gpu_builder import VECTOR_BYTES
from tensorkiln.ir.index import Index, Var, ceil_divide, estimate, leaves, minimum
from tensorkiln.ir.kernel import Stage, Store, load
from tensorkiln.ir.loops_builder import State
from tensorkiln.ir.scalar import Expr
from tensorkiln.schedule.gpu import tuning
from tensorkiln.schedule.gpu.accesses import Accesses
from tensorkiln.schedule.gpu.points import Binding, Context, Points
from tensorkiln.schedule.gpu.spaces import BatchBody, FlatAxes, Team, block_threads, deal, visit
from tensorkiln.schedule.powers import power_of_two_below
from tensorkiln.schedule.stages import replace_in_stores, written_by

_IN_TILES = "transposing tiles in shared memory"


def _storing(stores: Sequence[Store]) -> BatchBody:
    def body(batch: Sequence[Points], state: State) -> State:
        for points in batch:
            points.prepare(stores)
        for points in batch:
            points.store(stores)
        return state

    return body


def map_in_team(context: Context, stage: Stage, team: Team, binding: Binding) -> None:
    accesses = Accesses((), stage.stores)
    space = accesses.space(
        stage.axes, max(estimate(FlatAxes(stage.axes).items) // team.threads, 1), may_be_ragged=True
    )
    visit(
        context,
        space,
        team,
        binding,
        _storing(stage.stores),
        batch=accesses.batch(tuning.MAP_BATCH, space.lanes),
    )


def launch_map(context: Context, stage: Stage, threads: int = 0, unroll: int = 0) -> None:
    """The caller may fix the threads in a block, and the elements for each thread."""
    b, accesses = context.b, Accesses((), stage.stores)
    subject, found = f"map into {written_by(stage.stores)}", _find_transposed(accesses, stage.axes)
    if found and context.chooser.by_rule(subject, _IN_TILES, "in place") == _IN_TILES:
        _launch_tiles(context, stage, *found)
        return
    space = accesses.space(stage.axes, unroll & -unroll or VECTOR_BYTES, may_be_ragged=True)
    threads = threads or block_threads(context, space.items)
    batch = unroll // space.lanes or accesses.batch(tuning.MAP_BATCH, space.lanes)
    if isinstance(space.items, int) and not unroll:
        batch = min(batch, power_of_two_below(space.items // context.busy_threads))
    if not unroll:
        batch = context.chooser.by_rule(f"vectors for each thread of the {subject}", batch, 1, 2 * batch)
    share = threads * batch

    def run(block: Index) -> None:
        part = block * share, minimum(share, space.items - block * share)
        visit(context, space, Team(threads, b.thread), {}, _storing(stage.stores), batch=batch, part=part)

    b.launch(ceil_divide(space.items, share), threads, run)


def _find_transposed(accesses: Accesses, axes: Sequence[Var]) -> tuple[Var, list[Expr]] | None:
    """An axis that some loads run along instead of the last, and as many of them as have room for tiles."""
    if not axes or estimate(axes[-1].extent) < tuning.LEAST_TRANSPOSED:
        return None
    across = [
        node
        for node, access in accesses.loads.items()
        if access.offset is None and axes[-1] in leaves(access.place) and not access.runs_along(axes[-1])
    ]
    options = [
        (axis, [node for node in across if accesses.loads[node].runs_along(axis)])
        for axis in reversed(axes[:-1])
        if estimate(axis.extent) >= tuning.LEAST_TRANSPOSED
    ]
    axis, loads = max(options, key=lambda option: len(option[1]), default=(axes[-1], []))
    tile_bytes = tuning.TRANSPOSE_TILE * (tuning.TRANSPOSE_TILE + 1) * 8
    return (axis, loads[: tuning.ROW_SHARED_BYTES // tile_bytes]) if loads else None


def _launch_tiles(context: Context, stage: Stage, across: Var, loads: list[Expr]) -> None:
    """A block reads a square along one axis into shared memory, and then stores along the other."""
    b, side, along = context.b, tuning.TRANSPOSE_TILE, stage.axes[-1]
    corners = {axis: Var(f"{axis.name}.tile", ceil_divide(axis.extent, side)) for axis in (across, along)}
    within = {axis: Var(f"{axis.name}.within", side) for axis in corners}
    tiles = FlatAxes([corners.get(axis, axis) for axis in stage.axes])
    # An odd pitch puts both a row's and a column's elements in different banks.
    place = within[along].value * (side + 1) + within[across].value

    def sweep(at: Binding, slow: Var, fast: Var, stores: Sequence[Store]) -> None:
        accesses = Accesses((), stores)
        square = FlatAxes(
            [within[slow], within[fast]], accesses.space([fast], side * side // b.threads).lanes
        )

        def items(numbers: Sequence[Index], state: State) -> State:
            batch, guards = [], []
            for number in numbers:
                local = square.bind(b, number)
                position = {axis: at[corners[axis]] * side + local[within[axis]] for axis in corners}
                batch.append(Points(context, {**at, **local, **position}, square.lanes))
                guards += [batch[-1].condition(axis.extent - 1 - axis.value) for axis in corners]
            return b.when_all(guards, state, lambda: _storing(stores)(batch, state))

        is_even = all(axis.extent % side == 0 for axis in corners)
        deal(
            b,
            square.items,
            Team(b.threads, b.thread),
            (),
            items,
            accesses.batch(2, square.lanes) if is_even else 1,
        )

    def run(block: Index) -> None:
        at = tiles.bind(b, block)
        buffers = {node: context.shared(node.dtype, side * (side + 1)) for node in loads}
        sweep(at, along, across, [Store(buffer, place, node) for node, buffer in buffers.items()])
        b.barrier()
        replaced = {node: load(buffer, place) for node, buffer in buffers.items()}
        sweep(at, across, along, replace_in_stores(stage.stores, replaced))

    b.launch(tiles.items, block_threads(context, tuning.TRANSPOSE_THREADS), run)
