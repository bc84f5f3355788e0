"""Runs the steps of a resident loop, for any target."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from tensorkiln.base.dtypes import DType
from tensorkiln.ir.index import Index
from tensorkiln.ir.kernel import Kernel
from tensorkiln.ir.loops import Register
from tensorkiln.ir.loops_builder import LoopsBuilder, State
from tensorkiln.ir.plan import Launch, Step, Switch, While
from tensorkiln.ir.resident import Span
from tensorkiln.ir.scalar import Buffer

# A loop with a condition stops for the host after so many rounds of so many trips.
_ROUNDS = _TRIPS = 128


@dataclass
class Runner:
    b: LoopsBuilder
    homes: Sequence[Register]  # Of the loop's buffers.
    run_part: Callable[[Kernel, dict[Buffer, Register]], None]  # Takes pointers to the part's own types.
    after_reading: Callable[[], None] = lambda: None

    def _pointer(self, span: Span, dtype: DType) -> Register:
        return self.b.retyped(self.b.address(self.homes[span.buffer], span.start), dtype)

    def _read(self, span: Span, dtype: DType) -> Register:
        with self.b.fence():
            value = self.b.load(self._pointer(span, dtype))
        self.after_reading()  # The next step may use those bytes for something else.
        return value

    def steps(self, steps: Sequence[Step[Span]]) -> None:
        for step in steps:
            if isinstance(step, Launch):
                buffers, spans = (*step.kernel.inputs, *step.kernel.outputs), (*step.inputs, *step.outputs)
                pointers = {x: self._pointer(span, x.dtype) for x, span in zip(buffers, spans, strict=True)}
                self.run_part(step.kernel, pointers)
            elif isinstance(step, Switch):
                self._switch(step)
            else:
                assert isinstance(step, While)
                self._loop(step)

    def _switch(self, step: Switch[Span]) -> None:
        b, last = self.b, len(step.branches) - 1
        chosen = b.apply("min", self._read(step.selector, DType.U32), b.constant(last, DType.U32))
        for number, branch in enumerate(step.branches):
            b.when(b.apply("eq", chosen, b.constant(number, DType.U32)), (), partial(self.steps, branch))

    def _loop(self, step: While[Span]) -> None:
        b, predicate = self.b, step.predicate
        if predicate is None:
            assert step.trips is not None
            b.loop(step.trips, lambda _: self.steps(step.body))
            return

        def trip(round: Index, number: Index) -> State:
            self.steps(step.condition)
            goes_on = b.apply("convert", self._read(predicate, DType.U8), dtype=DType.BOOL)
            is_early = b.holds(_ROUNDS * _TRIPS - 2 - round * _TRIPS - number)
            b.when(b.apply("and", goes_on, is_early), (), partial(self.steps, step.body))
            return [goes_on]

        def repeat(count: int, state: State, body: Callable[[Index, State], State]) -> State:
            return b.fold(count, state, lambda n, now: b.when(now[0], now, lambda: body(n, now)))

        start = [b.constant(True, DType.BOOL)]
        repeat(_ROUNDS, start, lambda round, now: repeat(_TRIPS, now, lambda n, _: trip(round, n)))
