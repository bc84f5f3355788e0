"""PyTorch's ops that take graphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tensorkiln.frontend.ops import loops
from tensorkiln.frontend.ops.tensor import Tensor
from tensorkiln.frontend.pytorch.numbers import as_tensor
from tensorkiln.frontend.pytorch.rules.numbers import CHECKS
from tensorkiln.frontend.refusals import UnsupportedError
from tensorkiln.frontend.shapes.checked_builder import CheckedBuilder

Run = Callable[[Any, Sequence[Any]], list[Any]]  # Translates a module, for these arguments.


def apply(name: str, builder: CheckedBuilder, run: Run, given: Sequence[Any]) -> list[Any]:
    def tensors(values: Sequence[Any]) -> list[Tensor]:
        return [as_tensor(builder, x) for x in values]

    match name, given:
        case (
            ("wrap_with_set_grad_enabled", [_, body, *operands])
            | ("wrap_with_autocast", [_, _, _, _, body, *operands])
            | ("invoke_subgraph", [body, _, *operands])
        ):
            return run(body, operands)
        case "with_effects", [token, op, *_]:
            if op.overloadpacket.__name__ not in CHECKS:
                raise UnsupportedError(f"{op} has an effect outside the program; remove it")
            return [token, None]
        case "cond", [condition, chosen, otherwise, operands]:
            return loops.branch(
                as_tensor(builder, condition).unequal(0),
                lambda: tensors(run(chosen, operands)),
                lambda: tensors(run(otherwise, operands)),
            )
        case "while_loop", [test, body, first, outer]:
            return loops.loop(
                tensors(first),
                lambda *state: tensors(run(test, [*state, *outer]))[0].reshape(()),
                lambda *state: tensors(run(body, [*state, *outer])),
            )
        case "map_impl", [body, inputs, outer]:
            return loops.scan(lambda _, slices: ([], run(body, [*slices, *outer])), [], inputs)[1]
        case "scan", [body, first, inputs, outer]:

            def step(state: list[Tensor], slices: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
                results = run(body, [*state, *slices, *outer])
                return results[: len(state)], results[len(state) :]

            return [x for part in loops.scan(step, first, inputs) for x in part]
    raise UnsupportedError("this kind of control flow, or custom op, is not supported")
