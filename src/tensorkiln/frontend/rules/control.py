"""Loops, branches, tuples, tokens and assertions, and the ops that stand for another by name."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.ops.tensor import Item, Tensor, flatten, full, regroup
from tensorkiln.frontend.reading.program import Block, Instruction
from tensorkiln.frontend.refusals import UnsupportedError
from tensorkiln.frontend.rules import effects, host_calls, random_samples
from tensorkiln.frontend.rules.externs import KIND, call_extern
from tensorkiln.frontend.rules.lapack import is_better_left_to_lapack
from tensorkiln.frontend.rules.movement import static_shape
from tensorkiln.frontend.shapes.size_arithmetic import operands_of
from tensorkiln.frontend.translator import Rule, Rules, Translator
from tensorkiln.ir.graph import Value
from tensorkiln.ir.graph_builder import Body

RULES = Rules()

_CALLBACK = (
    "it calls back into Python, which a file cannot do; run it with tk.jit or JAX_PLATFORMS=tensorkiln, or "
    "remove jax.debug.print, jax.debug.callback, pure_callback and io_callback (for Equinox and Diffrax, set "
    "EQX_ON_ERROR=nan before exporting)"
)
_PALLAS = "it is a Pallas kernel for another compiler; pass interpret=True to pallas_call"
_FOREIGN_CALLS = (  # A part of the target's name, and why it is refused.
    ("python", _CALLBACK),
    *((part, _PALLAS) for part in ("triton", "mosaic", "tpu_custom_call")),
    ("cudnn", "it calls cuDNN; choose JAX's own implementation, or lower for the CPU"),
    ("", "no function of this name is known; write it in JAX, or lower for the CPU"),
)


@RULES.add("while")
def while_loop(translator: Translator, op: Instruction, *state: Item) -> list[Any]:
    """What the body passes on unchanged is not state, so sizes and constants stay recognisable inside."""
    condition, body = op.blocks
    changing = [
        i for i, (old, new) in enumerate(zip(body.parameters, body.results, strict=True)) if old != new
    ]
    first = [state[i] for i in changing]
    is_keyed = random_samples.is_drawn_within(translator.program, op)
    keys = [random_samples.draw(translator, ())] if is_keyed else []  # It rides behind the state.

    def whole(values: Sequence[Value]) -> list[Item]:
        items = list(state)
        for position, item in zip(changing, regroup(first, values), strict=True):
            items[position] = item
        return items

    def run(block: Block, values: Sequence[Value]) -> list[Any]:
        translator.loops += 1
        with random_samples.keyed_by(translator, translator.tensor(values[key_at]) if is_keyed else None):
            results = translator.run(block, whole(values))
        translator.loops -= 1
        return results

    def step(*values: Value) -> list[Value]:
        results = run(body, values)
        following = [translator.tensor(values[key_at]) + 1] if is_keyed else []
        return flatten([*(results[i] for i in changing), *following])

    def goes_on(*values: Value) -> list[Value]:
        return flatten(run(condition, values))

    values = flatten([*first, *keys])
    key_at = len(values) - 1
    return whole(effects.while_loop(translator, op, values, goes_on, step))


@RULES.add("case")
def case(translator: Translator, op: Instruction, selector: Tensor) -> list[Any]:
    # The branches for other platforms may hold calls that cannot be compiled, so they must not be read.
    known = translator.arithmetic.evaluate(selector.value)
    if known and isinstance(known[0], int):
        return translator.run(op.blocks[known[0] if 0 <= known[0] < len(op.blocks) else -1], ())
    models: list[Item] = []

    def branch(block: Block) -> Body:
        def run() -> list[Value]:
            models[:] = translator.run(block, ())
            return flatten(models)

        return run

    results = effects.case(translator, op, selector.value, [branch(block) for block in op.blocks])
    return regroup(models, results)


@RULES.add("if")
def two_way_branch(translator: Translator, op: Instruction, condition: Tensor) -> list[Any]:
    return case(translator, op, (~condition).to(DType.I32))


@RULES.add("tuple")
def make_tuple(translator: Translator, op: Instruction, *members: Item) -> Item:
    return members


@RULES.add("get_tuple_element")
def get_tuple_element(translator: Translator, op: Instruction, members: tuple[Item, ...]) -> Item:
    return members[int(op.value("index"))]


@RULES.add("after_all", "create_token")
def token(translator: Translator, op: Instruction, *tokens: Item) -> Item:
    return ()


@RULES.add("optimization_barrier", "tensor.cast", "mhlo.copy", "mhlo.domain")
def identity(translator: Translator, op: Instruction, *operands: Item) -> list[Any]:
    return list(operands)


@RULES.add("mhlo.add_dependency")
def add_dependency(translator: Translator, op: Instruction, x: Item, token: Item) -> Item:
    return x


@RULES.add("mhlo.fusion")
def fusion(translator: Translator, op: Instruction, *operands: Item) -> list[Any]:
    return translator.run(op.blocks[0], operands)


@RULES.add("composite")
def composite(translator: Translator, op: Instruction, *operands: Item) -> Item | list[Any]:
    """The translator inlines every composite that has no rule of its own."""
    return translator.run_unverified(translator.rules[f"composite.{op.value('name')}"], op, operands)


@RULES.add("custom_call")
def custom_call(translator: Translator, op: Instruction, *operands: Item) -> Item | list[Any]:
    target = op.value("call_target_name")
    rule = translator.rules.get(f"@{target}") if op.attribute(KIND) is None else call_extern
    if (rule is None or is_better_left_to_lapack(translator, op, operands)) and host_calls.is_served(
        translator, op
    ):
        rule = host_calls.call_host
    if rule is None:
        raise UnsupportedError(next(reason for part, reason in _FOREIGN_CALLS if part in target))
    return translator.run_unverified(partial(_without_shape_operands, rule), op, operands)


def _without_shape_operands(rule: Rule, translator: Translator, op: Instruction, *operands: Tensor) -> Any:
    """With symbolic sizes, a custom call also takes the shape of each result. The rule finds it in `op`."""
    positions = op.integers("indices_of_shape_operands")
    if positions:
        shapes = (tuple(translator.indices(operands[position])) for position in positions)
        op = replace(op, types=[t._replace(shape=shape) for t, shape in zip(op.types, shapes, strict=True)])
    return rule(translator, op, *(x for position, x in enumerate(operands) if position not in positions))


@RULES.add("@AllocateBuffer")
def empty(translator: Translator, op: Instruction) -> Tensor:
    return full(translator.builder, static_shape(op), 0, op.dtype)


@RULES.add("@shape_assertion")
def shape_assertion(translator: Translator, op: Instruction, condition: Tensor, *shown: Tensor) -> list[Any]:
    message, sizes = op.value("error_message", "a shape assertion failed"), translator.sizes
    values = [translator.indices(x)[0] for x in shown]
    pending = [condition.value]
    while pending:
        test = pending.pop()
        pending += operands_of(test, "and")
        for opcode in ("eq", "ge", "gt", "le", "lt"):
            if sides := operands_of(test, opcode):
                left, right = (translator.indices(translator.tensor(side))[0] for side in sides)
                if opcode == "eq":
                    sizes.require_equal(left, right, message, values)
                else:
                    gap = left - right if opcode[0] == "g" else right - left
                    sizes.require(gap - int(opcode[1] == "t"), message, values)
                break
        else:
            if not operands_of(test, "and"):
                sizes.require(translator.indices(translator.tensor(test))[0] - 1, message, values)
    return []
