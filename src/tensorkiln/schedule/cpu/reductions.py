"""Reduce stages: several accumulators along a contiguous reduced axis, or a lane for each output."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from tensorkiln.ir.index import (
    Index,
    Var,
    bounds,
    ceil_divide,
    estimate,
    stride_of,
    substitute,
)
from tensorkiln.ir.kernel import Stage, Store, load
from tensorkiln.ir.loops_builder import State
from tensorkiln.schedule.cpu import tuning
from tensorkiln.schedule.cpu.combining import accumulate, combine, combine_each, halve, in_parts
from tensorkiln.schedule.cpu.long_sums import in_runs, long_sums
from tensorkiln.schedule.cpu.maps import emit_map
from tensorkiln.schedule.cpu.narrowing import may_hold, narrowed
from tensorkiln.schedule.cpu.nests import (
    Span,
    VectorBody,
    block_of,
    cut,
    full_vectors,
    nest,
    points,
    size_of,
    vector_loop,
    whole,
)
from tensorkiln.schedule.cpu.pieces import unpadded
from tensorkiln.schedule.cpu.point import SCALAR, Binding, Context, Lanes, Point
from tensorkiln.schedule.cpu.vectorising import Body, Vectors, fit_lanes
from tensorkiln.schedule.masks import where_results_are_used, without_masked_terms
from tensorkiln.schedule.powers import power_of_two_below
from tensorkiln.schedule.stages import neutral_initials, with_results, written_by

_LATENCY_CYCLES = 3


class Accumulation(NamedTuple):
    chains: int  # Independent vectors of totals.
    unroll: int
    is_streamed: bool  # Whether a few rows at a time are added to totals in memory.
    parts: int = 1  # Totals for each output, where there are too few outputs for the chains.

    def __str__(self) -> str:
        text = f"{self.chains} chains, unrolled {self.unroll} times" + ", streaming rows" * self.is_streamed
        return text + f", in {self.parts} parts" * (self.parts > 1)


class ReduceChoice(NamedTuple):
    var: Var | None
    lanes: int
    outputs: Var | None = None  # Along it, as many outputs as there are lanes are finished together.

    def __str__(self) -> str:
        together = f", finishing along {self.outputs.name}" if self.outputs else ""
        return f"{Vectors(self.var, self.lanes)}{together}"


class ReduceSchedule:
    def __init__(self, context: Context, stage: Stage, spans: Sequence[Span], inner: Sequence[Span]) -> None:
        self.context = context
        is_long = points(whole(stage.inner)) > tuning.UNROLLED_TRIPS
        stage, self.counted = without_masked_terms(stage) if is_long else (stage, ())
        self.used = where_results_are_used(stage) if is_long else ()
        self.stage = stage
        variables = [span.var for span in (*spans, *inner)]
        self.step = Body([*stage.inputs, *stage.combiner], arguments=variables)
        self.finish = Body((), stage.stores, arguments=variables)
        costs = self._vector_costs(spans, inner)
        self.choice = context.chooser.cheapest(f"reduction into {written_by(stage.stores)}", costs)
        self.cycles = costs[self.choice]
        self.is_horizontal = any(span.var == self.choice.var for span in inner)
        accumulation = context.chooser.by_rule("its totals", *self._accumulations(spans, inner))
        self.chains, self.unroll, self.is_streamed, self.parts = accumulation

    def _vector_costs(self, spans: Sequence[Span], inner: Sequence[Span]) -> dict[ReduceChoice, float]:
        """In cycles for each output."""
        length, target, ops = points(inner), self.context.target, len(self.stage.combiner)
        finish = self.finish.cycles(None, 1)
        costs = {ReduceChoice(None, 1): max(self.step.cycles(None, 1), _LATENCY_CYCLES) * length + finish}
        may_join = length <= tuning.JOINED_LENGTH and not self.used and not long_sums(self.stage, inner, 1)
        joined = [x for x in spans[-1:] if may_join and isinstance(size_of(inner), int) and x.length != 1]
        for span in (*reversed(spans), *(reversed(inner) if self.stage.commutative else ())):
            if span.length == 1:
                continue
            lanes, share = fit_lanes(span, self.step.native_lanes(span.var, target))
            step = self.step.cycles(span.var, lanes, is_masked=estimate(span.length) < lanes)
            cycles, choice = step * share * length, ReduceChoice(span.var, lanes)
            if span not in inner:
                costs[choice] = cycles + self.finish.cycles(span.var, lanes) * share
                continue
            costs[choice] = cycles + finish + math.log2(lanes) * (1 + ops)
            for var, _, count in joined:
                each = math.ceil(estimate(count) / lanes) / max(estimate(count), 1)
                together = self.finish.cycles(var, lanes) + lanes * 3 * ops
                costs[choice._replace(outputs=var)] = cycles + ops + together * each
        return costs

    def _accumulations(self, spans: Sequence[Span], inner: Sequence[Span]) -> list[Accumulation]:
        """The best first."""
        inputs, length = self.stage.inputs, points(inner)
        most = power_of_two_below(
            min(tuning.ACCUMULATORS, self.context.target.vector_registers // 4 // len(inputs))
        )
        is_light = self.step.ops <= 24 and (self.is_horizontal or self.finish.ops <= 24)
        is_short = length <= tuning.UNROLLED_TRIPS and not self.is_horizontal
        distance = min((self._distance(span) for span in inner if span.length != 1), default=0)
        may_stream = (
            self.choice.var is not None and not self.is_horizontal and length > 4 * tuning.STREAMED_ROWS
        )
        best = Accumulation(
            most if is_light and not is_short else 1,
            tuning.UNROLLED_TRIPS if is_short and length * self.step.ops <= tuning.UNROLLED_OPS else 1,
            may_stream and distance * inputs[0].dtype.itemsize >= tuning.STREAMED_DISTANCE_BYTES,
        )
        others = [best._replace(chains=chains) for chains in (1, most) if self.choice.var is not None]
        others += [best._replace(is_streamed=may_stream and not best.is_streamed)]
        along = next((estimate(x.length) for x in spans if x.var == self.choice.var), None)
        is_narrow = along is not None and along < best.chains * self.choice.lanes
        if is_narrow and self.stage.commutative and length >= 3 * most and not best.is_streamed:
            return [best._replace(chains=1, parts=most), best, *others]
        return [best, *others]

    def grain(self, var: Var) -> int:
        if var != self.choice.var:
            return self.choice.lanes if var == self.choice.outputs else 1
        return tuning.STREAMED_COLUMNS if self.is_streamed else self.choice.lanes * self.chains

    def run(self, spans: Sequence[Span], inner: Sequence[Span], binding: Binding | None = None) -> None:
        b, binding = self.context.b, binding or {}
        with b.fence():
            inner = narrowed(self.context, self.counted, inner, binding)
        along = next((span for span in (*spans, *inner) if span.var == self.choice.var), None)
        joined = next((span for span in spans if span.var == self.choice.outputs), None)
        outer, inner = ([span for span in part if span not in (along, joined)] for part in (spans, inner))
        if self.stage.commutative:
            inner = sorted(inner, key=self._distance, reverse=True)

        def outputs(at: Binding, lanes: Lanes, state: State) -> State:
            initial = Point(self.context, at, lanes).vectors(self.stage.initials)

            def step(at: Binding, so_far: State) -> State:
                return accumulate(self.context, self.stage, at, lanes, so_far)

            def reduce(part: Sequence[Span], so_far: State) -> State:
                if self.parts == 1 or not isinstance(part[-1].length, int):
                    return nest(b, part, at, step, so_far, self.unroll)
                return in_parts(self.context, self.stage, self.parts, part, at, step, so_far)

            totals = self._if_used(
                at, lanes, initial, partial(in_runs, self.context, self.stage, inner, 1, at, initial, reduce)
            )
            Point(self.context, at, lanes, totals).store(self.stage.stores)
            return state

        def line(at: Binding, state: State) -> State:
            if along is None:
                return outputs(at, SCALAR, state)
            if joined:
                self._together(joined, [*inner, along], at)
            elif self.is_horizontal:
                initial = Point(self.context, at).values(self.stage.initials)
                width, reduce = self.choice.lanes * self.chains, partial(self._along, at)
                total = partial(
                    in_runs, self.context, self.stage, [*inner, along], width, at, initial, reduce
                )
                totals = self._if_used(at, SCALAR, initial, total)
                Point(self.context, at, SCALAR, totals).store(self.stage.stores)
            elif self.is_streamed and not long_sums(self.stage, inner, 1):
                blocks = cut([along], tuning.STREAMED_COLUMNS, self.grain)
                b.loop(blocks.pieces, lambda number: self._stream(blocks.piece(number)[0], inner, at))
            else:
                self._across(along, at, outputs)
            return state

        def line_or_edge(at: Binding, state: State) -> State:
            """Away from the edges of padding, nothing need be checked."""
            whole_stage, (plain, room) = self.stage, unpadded(self.stage, outer, inner)
            b.when(-1 - substitute(room, at), (), lambda: line(at, ()))
            self.stage = plain
            b.when(substitute(room, at), (), lambda: line(at, ()))
            self.stage = whole_stage
            return state

        with b.fence():
            nest(b, outer, binding, line if self.is_horizontal or along is None else line_or_edge)

    def _together(self, outputs: Span, inner: Sequence[Span], binding: Binding) -> None:
        """The lanes of several outputs' totals are combined at once, which leaves those in one vector."""
        context, b, stage, count = self.context, self.context.b, self.stage, self.choice.lanes
        rooms = [context.pointers[context.scratch(x.dtype, count * count)] for x in stage.inputs]

        def block(number: Index) -> None:
            var, start, length = block_of(outputs, number, count)

            def one(n: Index) -> None:
                for room, x in zip(rooms, self._lanes({**binding, var: start + n}, inner), strict=True):
                    b.store(b.address(room, n * count), x)

            b.loop(length, one)
            with b.fence():
                states = [[b.load(b.address(x, n * count), count) for x in rooms] for n in range(count)]
            lanes = Lanes(Var("lane", count), count, b.first_lanes(length, count))
            at = {**binding, var: start + lanes.var.value}
            initial = Point(context, at, lanes).vectors(stage.initials)
            totals = combine(
                context, stage, initial, combine_each(b, states, partial(combine, context, stage))
            )
            if lanes.mask is not None:  # Stale bytes could be subnormal, which is slow on some CPUs.
                totals = [b.apply("select", lanes.mask, *x) for x in zip(totals, initial, strict=True)]
            Point(context, at, lanes, totals).store(stage.stores)

        b.loop(ceil_divide(outputs.length, count), block)

    def _if_used(self, at: Binding, lanes: Lanes, initial: State, reduce: Callable[[], State]) -> State:
        limits = [x._replace(position=substitute(x.position, at)) for x in self.used]
        return self.context.b.when(
            may_hold(self.context, tuple(limits), whole([lanes.var]), {}), initial, reduce
        )

    def _across(self, span: Span, binding: Binding, body: VectorBody) -> None:
        if self.chains > 1:
            _, span = full_vectors(self.context.b, span, self.choice.lanes * self.chains, binding, body)
        vector_loop(self.context.b, span, self.choice.lanes, binding, body)

    def _stream(self, columns: Span, inner: Sequence[Span], binding: Binding) -> None:
        """Reads a few long rows at a time, as prefetchers like, and keeps the totals in memory."""
        context, stage, b = self.context, self.stage, self.context.b
        buffers = [context.scratch(x.dtype, tuning.STREAMED_COLUMNS) for x in stage.inputs]
        place = columns.var.value - columns.start
        totals = [load(buffer, place) for buffer in buffers]
        emit_map(
            context,
            [columns],
            [Store(x, place, y) for x, y in zip(buffers, stage.initials, strict=True)],
            binding,
        )
        bands = cut(inner, tuning.STREAMED_ROWS)

        def band(number: Index) -> None:
            def add(at: Binding, lanes: Lanes, state: State) -> State:
                def step(at: Binding, so_far: State) -> State:
                    return accumulate(context, stage, at, lanes, so_far)

                point = Point(context, at, lanes)
                results = nest(b, bands.piece(number), at, step, point.vectors(totals))
                for buffer, result in zip(buffers, results, strict=True):
                    point.write(buffer, place, result)
                return state

            with b.fence():
                self._across(columns, binding, add)

        b.loop(bands.pieces, band)
        emit_map(context, [columns], with_results(stage.stores, totals), binding)

    def _distance(self, span: Span) -> int:
        strides = (stride_of(node.access.index, span.var) for node in self.step.loads)
        return max((abs(estimate(stride)) for stride in strides if stride is not None), default=0)

    def _along(self, binding: Binding, inner: Sequence[Span], initial: State) -> State:
        total = halve(self.context, self.stage, self._lanes(binding, inner), 1)
        return combine(self.context, self.stage, initial, total)

    def _lanes(self, binding: Binding, inner: Sequence[Span]) -> State:
        """One output's totals. Several accumulators are one wide vector, which LLVM splits into registers."""
        b, stage, count = self.context.b, self.stage, len(self.stage.inputs)
        *others, along = inner
        narrow, wide = self.choice.lanes, self.choice.lanes * self.chains
        if bounds(along.length)[1] < wide:
            wide = narrow
        needs_narrow = wide > narrow and along.length % wide != 0
        neutral = Point(self.context, binding).values(neutral_initials(stage))
        state = [b.splat(x, lanes) for lanes in ([wide, narrow] if needs_narrow else [wide]) for x in neutral]

        def step(at: Binding, lanes: Lanes, so_far: State) -> State:
            results = accumulate(self.context, stage, at, lanes, so_far)
            if lanes.mask is None:
                return results
            return [b.apply("select", lanes.mask, new, old) for new, old in zip(results, so_far, strict=True)]

        def line(at: Binding, state: State) -> State:
            if not needs_narrow:
                return vector_loop(b, along, wide, at, step, state)
            first, rest = full_vectors(b, along, wide, at, step, state[:count])
            return [*first, *vector_loop(b, rest, narrow, at, step, state[count:])]

        final = nest(b, others, binding, line, state)
        total = halve(self.context, stage, final[:count], narrow)
        return combine(self.context, stage, total, final[count:]) if needs_narrow else total
