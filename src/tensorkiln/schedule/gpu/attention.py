"""Attend stages: a block takes a tile of rows through the keys, with an online softmax in its registers.

Masked steps at either end of the keys are skipped. With few tiles, blocks share the keys, and a second
launch joins their results.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

from tensorkiln.base.dtypes import DType
from tensorkiln.ir.graph import LEAST_SCORE, MASKED_SCORE
from tensorkiln.ir.index import Index, Var, bounds, ceil_divide, maximum, minimum
from tensorkiln.ir.kernel import Kind, Stage
from tensorkiln.ir.loops import Register
from tensorkiln.ir.loops_builder import State
from tensorkiln.ir.opcodes import Combiner
from tensorkiln.ir.scalar import Expr, argument, call, constant
from tensorkiln.schedule.gpu import tuning
from tensorkiln.schedule.gpu.accesses import Accesses
from tensorkiln.schedule.gpu.attention_products import KEYS, Lines, Products, choose_tiling
from tensorkiln.schedule.gpu.points import Binding, Context, Points, in_runs
from tensorkiln.schedule.gpu.reductions import launch_reduction, split
from tensorkiln.schedule.gpu.spaces import FlatAxes, Team, deal, size_of
from tensorkiln.schedule.masks import Limit, where_unmasked
from tensorkiln.schedule.narrowing import Narrower
from tensorkiln.schedule.stages import AttentionRoles, attention_roles, variables_of

_PADDING = 8  # After each row of sums, which spreads a warp's rows over the banks.
_ENDS: tuple[Combiner, ...] = ("max", "min")  # How the starts and the ends of several ranges are combined.


def launch_attention(context: Context, stage: Stage) -> None:
    roles = attention_roles(stage)
    # With the longest axis outermost, a tile has few positions, of all the heads that share their keys.
    roles = roles._replace(rows=roles.rows[::-1] or [Var("row", 1)])
    spare = size_of(roles.rows) - tuning.FEW_QUERIES - 1
    context.b.when(-1 - spare, (), partial(_launch, context, stage, roles, are_few=True))
    context.b.when(spare, (), partial(_launch, context, stage, roles, are_few=False))


def _launch(context: Context, stage: Stage, roles: AttentionRoles, *, are_few: bool) -> None:
    b, tiling = context.b, choose_tiling(context, stage, roles, are_few=are_few)
    down = Var("down", 1 if are_few else ceil_divide(size_of(roles.rows), tiling.height))
    across = Var("across", ceil_divide(roles.width.extent, tiling.width))
    tiles, most = size_of([*roles.batch, across, down]), ceil_divide(roles.key.extent, tuning.SHARED_KEYS)
    chunks = maximum(minimum(2 * context.multiprocessors // maximum(tiles, 1), most), 1)
    chunk = Var("chunk", chunks if are_few or isinstance(chunks, int) else 1)
    rest = None
    if chunk.extent != 1:
        stores, rest = split(context, _joining(stage), chunk)
        stage = replace(stage, stores=stores)
    blocks = FlatAxes([*roles.batch, across, down, chunk])

    def run(block: Index) -> None:
        at = blocks.bind(b, block)
        # Under a causal mask the last rows take longest, so they start first.
        place = down.extent - 1 - at[down], at[across]
        _Block(context, stage, roles, tiling.at(context, roles, at, *place), are_few).run(chunk)

    b.launch(blocks.items, tiling.threads, run)
    if rest is not None:
        launch_reduction(context, rest, levels=0)


def _joining(stage: Stage) -> Stage:
    """The reduction of the results for parts of the keys. Its inputs are yet to be set."""
    first, second = ([argument(3 * side + n, DType.F32) for n in range(3)] for side in range(2))
    top = call("max", first[2], second[2])
    decays = [
        call("exp", call("max", x[2], LEAST_SCORE) - call("max", top, LEAST_SCORE)) for x in (first, second)
    ]
    combiner = (*(first[n] * decays[0] + second[n] * decays[1] for n in range(2)), top)
    initials = tuple(constant(x, DType.F32) for x in (0, 0, -math.inf))
    return Stage(Kind.REDUCE, stage.axes, stage.stores, (), initials, initials, combiner, commutative=True)


class _Block:
    def __init__(
        self, context: Context, stage: Stage, roles: AttentionRoles, products: Products, are_few: bool
    ) -> None:
        self.context, self.b, self.stage, self.roles = context, context.b, stage, roles
        self.products, self.are_few = products, are_few
        self.rows, self.first_row = FlatAxes(roles.rows), products.down * products.tiling.height
        self.steps = ceil_divide(roles.key.extent, KEYS)

    def _at_row(self, row: Index) -> Binding:
        """Past the edge, the last row is computed again, and then ignored."""
        return {
            **self.products.at,
            **self.rows.bind(self.b, minimum(self.first_row + row, self.rows.items - 1)),
        }

    def _lines(self, state: State) -> Lines:
        """For each of the thread's rows: the greatest score, its part of the total, and its sums."""
        return in_runs(state, 2 + len(self.products.columns))

    def run(self, chunk: Var) -> None:
        b, products, own = self.b, self.products, self.products.at[chunk]
        first, needed = self._needed_steps()
        # Only the blocks that have a needed step take part. They take the steps in turn, from the first.
        takers = b.variable(b.index(maximum(minimum(needed, chunk.extent), 1)), chunk.extent + 1)
        takers = 1 if chunk.extent == 1 else takers

        def turns(steps: Index) -> Register:
            count = b.index(ceil_divide(maximum(steps - own, 0), takers))
            return b.apply("select", b.holds(takers - 1 - own), count, b.index(0))

        def take(start: Register, end: Register, state: State) -> State:
            done, count = (b.variable(x, self.steps + 1) for x in (start, b.apply("sub", end, start)))

            def step(turn: Index) -> Index:
                return b.variable(b.index((first + own + (done + turn) * takers) % self.steps), self.steps)

            def one(turn: Index, state: State) -> State:
                return self._step(step(turn), step(turn + 1), count - turn - 2, state)

            b.when(count - 1, (), lambda: products.begin(step(0)))
            return b.fold(count, state, one)

        def needed_then_others(number: Index, state: State) -> State:
            """A masked score adds nothing only to a row that has met an unmasked one."""
            least = b.constant(MASKED_SCORE / 10, DType.F32)
            doubts = [b.apply("not", b.apply("gt", line[0], least)) for line in self._lines(state)]
            doubt = b.apply("convert", reduce(partial(b.apply, "or"), doubts), dtype=b.index_type)
            is_second, middle = b.holds(number - 1), turns(needed)
            is_in_doubt = b.apply("ne", self._greatest([doubt])[0], b.index(0))
            end = b.apply("select", b.apply("and", is_second, is_in_doubt), turns(self.steps), middle)
            return take(b.apply("select", is_second, middle, b.index(0)), end, state)

        with b.borrowing_shared():
            products.reserve()
            zeros = [b.constant(0, DType.F32)] * (1 + len(products.columns))
            state: State = [b.constant(-math.inf, DType.F32), *zeros] * len(products.rows)
            if needed == self.steps:
                state = take(b.index(0), turns(self.steps), state)
            else:
                state = b.fold(2, state, needed_then_others)
            products.end()
        self._finish(self._lines(state))

    def _needed_steps(self) -> tuple[Index, Index]:
        """The first and the number of the steps outside which all of the tile's scores are masked."""
        context, b, key, at = self.context, self.b, self.roles.key, self.products.at
        terms, in_rows = where_unmasked(self.roles.is_masked), set(self.roles.rows)
        # Looking through a mask of each row's own would cost as much as it could save, unless rows are few.
        scanned = [
            x for x in terms if isinstance(x, Expr) and (self.are_few or not variables_of([x]) & in_rows)
        ]
        (longest, *others), height = self.roles.rows, self.products.tiling.height
        start = self.first_row // size_of(others)
        end = minimum((self.first_row + height - 1) // size_of(others) + 1, longest.extent)
        box = [(longest, start, end - start), *((x, 0, x.extent) for x in others)]
        narrower = Narrower(b, lambda scalar: Points(context, {}).scalars([scalar])[0])
        found = [narrower.ends([x for x in terms if isinstance(x, Limit)], (key, 0, key.extent), box, at)]
        found += [self._unmasked_ends(reduce(Expr.__and__, scanned))] if scanned else []
        if not (ends := [x for x in found if x is not None]):
            return 0, self.steps
        low, high = (
            reduce(partial(b.apply, op), [b.apply("convert", x[n], dtype=DType.I64) for x in ends])
            for n, op in enumerate(_ENDS)
        )
        kept = (b.apply("select", b.apply("lt", low, high), x, narrower.wide(0)) for x in (low, high))
        start, end = (b.variable(b.apply("convert", x, dtype=b.index_type), key.extent + 1) for x in kept)
        count = b.index(ceil_divide(end, KEYS) - start // KEYS)
        return start // KEYS, b.variable(count, self.steps + 1)

    def _unmasked_ends(self, is_unmasked: Expr) -> tuple[Register, Register]:
        b, key = self.b, self.roles.key

        def row(number: Index, state: State) -> State:
            def look(keys: Sequence[Index], state: State) -> State:
                (found,) = Points(self.context, {**self._at_row(number), key: keys[0]}).scalars([is_unmasked])
                pairs = zip(state, (key.extent - keys[0], keys[0] + 1), strict=True)
                return [b.apply("select", found, b.apply("max", x, b.index(y)), x) for x, y in pairs]

            return deal(b, key.extent, Team(b.threads, b.thread), state, look)

        count = self.rows.items if variables_of([is_unmasked]) & set(self.roles.rows) else 1
        to_the_end, end = self._greatest(b.fold(count, [b.index(0)] * 2, row))
        return b.apply("sub", b.index(key.extent), to_the_end), end

    def _among(self, lanes: Sequence[int], op: Combiner, x: Register) -> Register:
        """Combines the threads of a warp whose numbers differ in those bits."""
        b = self.b
        for bit in lanes:
            x = b.apply(
                op, x, b.exchange(x, b.apply("xor", b.index(b.thread % self.context.warp_size), b.index(bit)))
            )
        return x

    def _greatest(self, values: State) -> State:
        """Of each, in the whole block."""
        b, size, here = self.b, self.context.warp_size, Points(self.context, {})
        bits, warps = [1 << n for n in range(size.bit_length() - 1)], b.threads // size
        buffers = [self.context.shared(x.dtype, warps) for x in values]
        for buffer, x in zip(buffers, values, strict=True):
            write = partial(here.write, buffer, b.thread // size, [self._among(bits, "max", x)])
            b.when(-(b.thread % size), (), write)
        b.barrier()
        found = [reduce(partial(b.apply, "max"), (here.load(x, n)[0] for n in range(warps))) for x in buffers]
        b.barrier()
        return found

    def _score(self, at: Binding, key: Index, product: Register) -> Register:
        b, extent = self.b, self.roles.key.extent
        is_ragged = extent % KEYS != 0
        place = {**at, self.roles.key: minimum(key, extent - 1) if is_ragged else key}
        (score,) = Points(self.context, place, 1, [[product]]).scalars(self.stage.combiner)
        nothing = b.constant(-math.inf, DType.F32)
        return b.apply("select", b.holds(extent - 1 - key), score, nothing) if is_ragged else score

    def _step(self, step: Index, following: Index, has_following: Index, state: State) -> State:
        b, products = self.b, self.products
        heads, powers, sums = [], [], []
        found = products.scores(step, following, has_following)
        for row, line, (top, total, *own) in zip(products.rows, found, self._lines(state), strict=True):
            at, pairs = self._at_row(row), zip(products.keys, line, strict=True)
            scores = [self._score(at, step * KEYS + key, x) for key, x in pairs]
            new_top = self._among(products.sharers, "max", reduce(partial(b.apply, "max"), scores, top))
            old, shift = (b.apply("max", x, b.constant(LEAST_SCORE, DType.F32)) for x in (top, new_top))
            decay, *weights = (b.apply("exp", b.apply("sub", x, shift)) for x in (old, *scores))
            heads.append([new_top, b.apply("fma", total, decay, reduce(partial(b.apply, "add"), weights))])
            powers.append(weights)
            sums.append([b.apply("mul", x, decay) for x in own])
        lines = zip(heads, products.add_values(step, powers, sums), strict=True)
        return [x for head, own in lines for x in (*head, *own)]

    def _finish(self, lines: Lines) -> None:
        """The results pass through shared memory, so that the epilogue is a map with whole vectors."""
        context, b, products, here = self.context, self.b, self.products, Points(self.context, {})
        height, width = products.tiling.height, products.tiling.width
        pitch, run = width + _PADDING, products.run
        buffer = context.shared(DType.F32, height * pitch)
        is_first = -(b.thread % context.warp_size % (2 * products.sharers[-1]) // products.sharers[0])
        for row, (top, total, *sums) in zip(products.rows, lines, strict=True):
            for n in range(0, len(sums), run):
                place = b.address(context.pointer(buffer), row * pitch + products.columns[n])
                b.store(place, b.vector(sums[n : n + run]))
            pair = b.vector([self._among(products.sharers, "add", total), top])
            b.when(
                is_first, (), partial(b.store, b.address(context.pointer(buffer), row * pitch + width), pair)
            )
        b.barrier()
        columns = Accesses((), self.stage.stores).space([self.roles.width], 4)
        lanes, count = columns.lanes, min(width // columns.lanes, bounds(columns.items)[1])

        def one(numbers: Sequence[Index], state: State) -> State:
            row, within = numbers[0] // count, numbers[0] % count
            item = products.across * count + within
            sums = b.scalars(b.load(b.address(context.pointer(buffer), row * pitch + within * lanes), lanes))
            others = ([*here.load(buffer, row * pitch + width + n)] * lanes for n in range(2))
            at = {**products.at, **self.rows.bind(b, self.first_row + row), **columns.bind(b, item)}
            store = partial(Points(context, at, lanes, [sums, *others]).store, self.stage.stores)
            return b.when_all([self.rows.guard(self.first_row + row), columns.guard(item)], state, store)

        deal(b, height * count, Team(b.threads, b.thread), (), one)
