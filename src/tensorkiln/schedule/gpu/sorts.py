"""Sort stages: a bitonic network, in shared memory as far as a tile reaches.

Only what the comparator reads is moved, with each element's first position. That breaks ties, which
makes the sort stable, and finds the other operands at the end. Every comparison puts the lesser
element first, so a line of any length sorts as if it were padded with elements that never move.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensorkiln.ir.index import HUGE, Index, Var, bounds, ceil_divide, minimum
from tensorkiln.ir.kernel import Stage
from tensorkiln.ir.loops import Register
from tensorkiln.ir.loops_builder import State
from tensorkiln.ir.scalar import Argument, Buffer, walk
from tensorkiln.schedule.gpu import tuning
from tensorkiln.schedule.gpu.points import Context, Points
from tensorkiln.schedule.gpu.spaces import FlatAxes, Team, block_threads, deal, launch_points, size_of
from tensorkiln.schedule.powers import power_of_two_above, power_of_two_below

# Each takes a line's number and a position in it. An element is its keys, then its first position.
_Read = Callable[[Index, Index], State]
_Write = Callable[[Index, Index, State], None]


def launch_sort(context: Context, stage: Stage) -> None:
    sort = _Sort(context, stage, size_of(stage.inner))
    read: _Read = sort.read_inputs
    while (
        stage.kept is not None and isinstance(sort.length, int) and 4 * stage.kept <= sort.tile < sort.length
    ):
        read, length = sort.launch_heats(read, stage.kept)
        sort = _Sort(context, stage, length)
    if sort.tiles == 1:
        sort.launch_tiles(read, sort.write_results, is_merge=False)
    elif sort.tiles != 0:
        sort.launch_long(read)


class _Sort:
    def __init__(self, context: Context, stage: Stage, length: Index) -> None:
        self.context, self.b, self.stage = context, context.b, stage
        self.line = stage.inner[0] if stage.inner else Var("line", 1)
        self.lines, self.length = FlatAxes(stage.axes), length
        self.keys = sorted(
            {node.op.number // 2 for node in walk(stage.combiner) if isinstance(node.op, Argument)}
        )
        self.dtypes = [*(stage.inputs[key].dtype for key in self.keys), self.b.index_type]
        room = tuning.SORT_SHARED_BYTES // sum(dtype.itemsize for dtype in self.dtypes)
        most = min(power_of_two_below(room), tuning.SORT_TILE)
        self.tile = min(power_of_two_above(bounds(self.length)[1]), most)
        self.tiles = ceil_divide(self.length, self.tile)  # In each line.
        wanted = min(
            power_of_two_above(bounds(self.lines.items)[1] * self.tile), tuning.LEAST_SORT_TILE, most
        )
        self.slots = max(self.tile, wanted)  # In each block.

    def _at(self, line: Index, position: Index, results: State = ()) -> Points:
        binding = {**self.lines.bind(self.b, line), self.line: position}
        return Points(self.context, binding, 1, [[x] for x in results])

    def read_inputs(self, line: Index, position: Index) -> State:
        keys = self._at(line, position).scalars([self.stage.inputs[key] for key in self.keys])
        return [*keys, self.b.index(position)]

    def write_results(self, line: Index, position: Index, element: State) -> None:
        def write() -> None:
            source = self._at(line, self.b.variable(element[-1], self.line.extent))
            moved = dict(zip(self.keys, element, strict=False))
            results = [moved.get(n) or source.scalars([x])[0] for n, x in enumerate(self.stage.inputs)]
            self._at(line, position, results).store(self.stage.stores)

        self.b.when(0 if self.stage.kept is None else self.stage.kept - 1 - position, (), write)

    def _read(self, buffers: Sequence[Buffer], place: Index) -> State:
        return [Points(self.context, {}).load(buffer, place)[0] for buffer in buffers]

    def _write(self, buffers: Sequence[Buffer], place: Index, element: State) -> None:
        for buffer, x in zip(buffers, element, strict=True):
            Points(self.context, {}).write(buffer, place, [x])

    def _order(self, buffers: Sequence[Buffer], low: Index, high: Index) -> None:
        """The element that came later goes first only if it is less."""
        b, first, second = self.b, self._read(buffers, low), self._read(buffers, high)
        is_unmoved = b.apply("lt", first[-1], second[-1])
        compared = [[b.bits(0, x.dtype)] for x in self.stage.inputs for _ in range(2)]
        for key, x, y in zip(self.keys, first, second, strict=False):
            compared[2 * key] = [b.apply("select", is_unmoved, y, x)]
            compared[2 * key + 1] = [b.apply("select", is_unmoved, x, y)]
        (is_less,) = Points(self.context, {}, 1, compared).scalars(self.stage.combiner)

        def swap() -> None:
            self._write(buffers, low, second)
            self._write(buffers, high, first)

        b.when(b.apply("eq", is_less, is_unmoved), (), swap)

    def _pair(self, number: Index, distance: Register, mask: Register, extent: Index) -> tuple[Index, Index]:
        b, pair = self.b, self.b.index(number)
        low = b.apply("add", pair, b.apply("and", pair, b.apply("neg", distance)))
        return b.variable(low, extent), b.variable(b.apply("xor", low, mask), extent)

    def _merge(self, half: Register, steps: Index, step: Callable[[Register, Register], None]) -> None:
        """The first steps of merging sorted runs of length `half`: a mirrored one, then ever closer pairs."""
        b = self.b

        def one(number: Index) -> None:
            distance = b.apply("shift_right_logical", half, b.index(number))
            mirror = b.apply("add", half, b.apply("sub", half, b.index(1)))
            step(distance, b.apply("select", b.holds(-number), mirror, distance))

        b.loop(steps, one)

    def _double(self, first: int, levels: int, body: Callable[[Index, Register], None]) -> None:
        """Runs the body for each length of run, from `first` on, that is shorter than the line."""
        b = self.b

        def level(number: Index) -> None:
            half = b.apply("shift_left", b.index(first), b.index(number))
            b.when(b.apply("lt", half, b.index(self.length)), (), lambda: body(number, half))

        b.loop(levels, level)

    def launch_tiles(self, read: _Read, write: _Write, *, is_merge: bool) -> None:
        """Sorts each tile in shared memory, or makes only the last steps of a longer merge."""
        b, tile, slots = self.b, self.tile, self.slots
        threads, levels = block_threads(self.context, slots // 2), tile.bit_length() - 1
        tiles = FlatAxes([Var("line", self.lines.items), Var("tile", self.tiles)])

        def run(block: Index) -> None:
            buffers = [self.context.shared(dtype, slots) for dtype in self.dtypes]

            def at_slot(slot: Index, body: Callable[[Index, Index], None]) -> None:
                number = block * (slots // tile) + slot // tile
                line, part = tiles.digits(b, number)
                position = part * tile + slot % tile
                b.when_all(
                    [tiles.guard(number), self.length - 1 - position], (), lambda: body(line, position)
                )

            def for_each(count: int, body: Callable[[Index], None]) -> None:
                def one(numbers: Sequence[Index], state: State) -> State:
                    body(numbers[0])
                    return state

                deal(b, count, Team(threads, b.thread), (), one)

            def step(distance: Register, mask: Register) -> None:
                def compare(number: Index) -> None:
                    low, high = self._pair(number, distance, mask, slots)
                    at_slot(high, lambda *_: self._order(buffers, low, high))

                for_each(slots // 2, compare)
                b.barrier()

            def closer(number: Index) -> None:
                distance = b.apply("shift_right_logical", b.index(tile // 2), b.index(number))
                step(distance, distance)

            for_each(slots, lambda slot: at_slot(slot, lambda *at: self._write(buffers, slot, read(*at))))
            b.barrier()
            if is_merge:
                b.loop(levels, closer)
            else:
                self._double(1, levels, lambda level, half: self._merge(half, level + 1, step))
            for_each(
                slots,
                lambda slot: at_slot(
                    slot, lambda line, position: write(line, position, self._read(buffers, slot))
                ),
            )

        b.launch(ceil_divide(tiles.items, slots // tile), threads, run)

    def _in_workspace(self, length: Index) -> tuple[list[Buffer], _Read, _Write]:
        buffers = [self.context.workspace(dtype, self.lines.items * length) for dtype in self.dtypes]
        return (
            buffers,
            lambda line, position: self._read(buffers, line * length + position),
            lambda line, position, element: self._write(buffers, line * length + position, element),
        )

    def launch_heats(self, source: _Read, kept: int) -> tuple[_Read, Index]:
        """Only the first `kept` of each tile can be among the line's. Returns the shorter lines of those."""
        length = self.length // self.tile * kept + minimum(self.length % self.tile, kept)
        _, read, write = self._in_workspace(length)

        def keep(line: Index, position: Index, element: State) -> None:
            rank = position % self.tile
            self.b.when(
                kept - 1 - rank, (), lambda: write(line, position // self.tile * kept + rank, element)
            )

        self.launch_tiles(source, keep, is_merge=False)
        return read, length

    def launch_long(self, source: _Read) -> None:
        """Pairs that lie in different tiles take a launch for each step, through the workspace."""
        context, b, length = self.context, self.b, self.length
        buffers, read, write = self._in_workspace(length)
        line = Var("line", self.lines.items)

        def step(distance: Register, mask: Register) -> None:
            span = b.variable(distance, length)
            pair = Var("pair", b.variable(b.index(ceil_divide(length, 2 * span) * span), 2 * length))

            def compare(points: Points) -> None:
                low, high = self._pair(points.binding[pair], distance, mask, 4 * length)
                start = points.binding[line] * length
                b.when(length - 1 - high, (), lambda: self._order(buffers, start + low, start + high))

            launch_points(context, FlatAxes([line, pair]), compare)

        def merge(level: Index, half: Register) -> None:
            self._merge(half, level + 1, step)
            self.launch_tiles(read, write, is_merge=True)

        def finish(points: Points) -> None:
            at = points.binding[line], points.binding[position]
            self.write_results(*at, read(*at))

        self.launch_tiles(source, write, is_merge=False)
        # A product of run-time sizes has a bound past what an index holds, which no real length nears.
        most_tiles = min(bounds(self.tiles)[1], HUGE // self.tile)
        self._double(self.tile, (most_tiles - 1).bit_length(), merge)
        position = Var("position", length if self.stage.kept is None else self.stage.kept)
        launch_points(context, FlatAxes([line, position]), finish)
