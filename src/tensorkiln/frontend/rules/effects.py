"""Keeps a program's effects in the order of its text.

Each call with an effect takes a token and gives the next one, which rides through loops and branches and is
the program's last result. So no pass merges, hoists, reorders or drops such a call, and none has to know why.
That order includes whatever StableHLO's own tokens ask for, so they carry nothing.
"""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.reading.program import Block, Instruction
from tensorkiln.frontend.translator import Translator
from tensorkiln.ir.graph import Value
from tensorkiln.ir.graph_builder import Body

_TOKEN = "the latest token"  # In the translator's cache.


def has_effect(op: Instruction) -> bool:
    return (
        op.name == "stablehlo.custom_call"
        and op.value("has_side_effect", False)
        and op.value("call_target_name") != "shape_assertion"
    )


def _lie_within(translator: Translator, *blocks: Block) -> bool:
    return translator.is_hosted and translator.program.holds(blocks, has_effect)


def latest(translator: Translator) -> Value:
    return translator.cache.get(_TOKEN) or translator.builder.full((), 0, DType.U8)


def go_on_from(translator: Translator, token: Value) -> None:
    translator.cache[_TOKEN] = token


def last_results(translator: Translator) -> list[Value]:
    return [translator.cache[_TOKEN]] if _TOKEN in translator.cache else []


def while_loop(
    translator: Translator, op: Instruction, state: Sequence[Value], condition: Body, body: Body
) -> Sequence[Value]:
    if not _lie_within(translator, *op.blocks):
        return translator.builder.while_loop(state, condition, body)
    # A condition cannot hand on a token, so one with effects is asked before the loop and after each trip.
    asks_early = _lie_within(translator, op.blocks[0])
    count = len(state)

    def with_token(values: Sequence[Value]) -> list[Value]:
        return [*values, *(condition(*values) if asks_early else ()), latest(translator)]

    def goes_on(*values: Value) -> Sequence[Value]:
        return [values[count]] if asks_early else condition(*values[:count])

    def step(*values: Value) -> list[Value]:
        go_on_from(translator, values[-1])
        return with_token(body(*values[:count]))

    results = translator.builder.while_loop(with_token(state), goes_on, step)
    go_on_from(translator, results[-1])
    return results[:count]


def case(
    translator: Translator, op: Instruction, selector: Value, branches: Sequence[Body]
) -> Sequence[Value]:
    if not _lie_within(translator, *op.blocks):
        return translator.builder.case(selector, branches)
    before = latest(translator)

    def with_token(branch: Body) -> Body:
        def run() -> list[Value]:
            go_on_from(translator, before)
            return [*branch(), latest(translator)]

        return run

    *results, token = translator.builder.case(selector, list(map(with_token, branches)))
    go_on_from(translator, token)
    return results
