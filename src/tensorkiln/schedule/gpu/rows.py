"""Several stages in one launch: a team of threads takes each row through them, with barriers between."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from tensorkiln.ir.gpu_builder import VECTOR_BYTES
from tensorkiln.ir.index import Index, bounds, ceil_divide, estimate
from tensorkiln.ir.kernel import Kind, Stage
from tensorkiln.ir.scalar import Buffer
from tensorkiln.schedule.gpu import tuning
from tensorkiln.schedule.gpu.maps import map_in_team
from tensorkiln.schedule.gpu.points import Context, in_memory
from tensorkiln.schedule.gpu.reductions import reduce_in_team
from tensorkiln.schedule.gpu.regrouping import Rows, spill
from tensorkiln.schedule.gpu.spaces import FlatAxes, Team, block_threads, size_of
from tensorkiln.schedule.powers import power_of_two_above, power_of_two_below
from tensorkiln.schedule.stages import as_reduction


def _fitting_in_shared(temporaries: Sequence[Buffer]) -> dict[Buffer, int]:
    """The smallest, as far as one row has room, each with a pitch that keeps vectors aligned."""
    fitting, room = {}, tuning.ROW_SHARED_BYTES
    for temporary in sorted(temporaries, key=lambda x: bounds(x.size)[1] * x.dtype.itemsize):
        lanes = VECTOR_BYTES // temporary.dtype.itemsize
        pitch = ceil_divide(temporary.size, lanes) * lanes
        if isinstance(pitch, int) and (room := room - pitch * temporary.dtype.itemsize) >= 0:
            fitting[temporary] = pitch
    return fitting


def row_work(stage: Stage) -> int:
    return estimate(size_of([*stage.axes, *stage.inner]))


def launch_rows(context: Context, work: Rows) -> None:
    shared = _fitting_in_shared(work.temporaries)
    axes, stages, _ = spill(context, work, [x for x in work.temporaries if x not in shared])
    b, rows, widest = context.b, FlatAxes(axes), max(map(row_work, stages))
    row_bytes = sum(pitch * temporary.dtype.itemsize for temporary, pitch in shared.items())
    # A thread takes a few vectors of a row, or less where there are too few rows to fill the GPU.
    to_fill = min(power_of_two_below(context.busy_threads // max(estimate(rows.items), 1)), widest // 4)
    team_threads = min(
        power_of_two_above(max(widest // tuning.ROW_ELEMENTS, min(widest // 4, 8), to_fill)),
        tuning.BLOCK_THREADS,
    )
    nearby = max(team_threads // 2, 1), min(2 * team_threads, tuning.BLOCK_THREADS)
    team_threads = context.chooser.by_rule("the least threads for each row", team_threads, *nearby)
    most_teams = power_of_two_below(tuning.ROW_SHARED_BYTES // max(row_bytes, 1))
    threads = block_threads(context, rows.items * team_threads)
    teams = min(threads // team_threads, most_teams, power_of_two_above(bounds(rows.items)[1]))
    team_threads = threads // teams

    def run(block: Index) -> None:
        slot, team = b.thread // team_threads, Team(team_threads, b.thread % team_threads)
        at, is_active = rows.bind(b, block * teams + slot), rows.guard(block * teams + slot)
        for temporary, pitch in shared.items():
            context.pointers[temporary] = b.address(
                b.shared(in_memory(temporary.dtype), teams * pitch), slot * pitch
            )
        for number, stage in enumerate(stages):
            if number:
                b.barrier()
            if stage.kind is Kind.MAP:
                b.when(is_active, (), partial(map_in_team, context, stage, team, at))
            else:
                reduce_in_team(
                    context,
                    as_reduction(stage) if stage.kind is Kind.CONTRACT else stage,
                    team,
                    at,
                    is_active,
                )

    b.launch(ceil_divide(rows.items, teams), threads, run)
