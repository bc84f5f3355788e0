"""`LSTM`, `GRU` and `RNN` as loops over time, where PyTorch's decompositions would repeat the cell."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tensorkiln.frontend.ops.loops import scan
from tensorkiln.frontend.ops.movement import split, swap_axes
from tensorkiln.frontend.ops.tensor import Tensor, concatenate, stack
from tensorkiln.frontend.pytorch.rules.products import linear
from tensorkiln.frontend.pytorch.rules.random import dropout
from tensorkiln.frontend.pytorch.table import Call, Rules

RULES = Rules()

Cell = Callable[[Tensor, Tensor, Sequence[Tensor]], list[Tensor]]  # From the two products, and the state.


def _gates(x: Tensor, count: int) -> list[Tensor]:
    return split(x, -1, [x.shape[-1] // count] * count)


def _lstm(given: Tensor, recurrent: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    enter, forget, candidate, leave = _gates(given + recurrent, 4)
    memory = forget.apply("logistic") * state[1] + enter.apply("logistic") * candidate.apply("tanh")
    return [leave.apply("logistic") * memory.apply("tanh"), memory]


def _gru(given: Tensor, recurrent: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    x, h = _gates(given, 3), _gates(recurrent, 3)
    candidate = (x[2] + (x[0] + h[0]).apply("logistic") * h[2]).apply("tanh")
    return [candidate + (x[1] + h[1]).apply("logistic") * (state[0] - candidate)]


_CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda given, recurrent, _: [(given + recurrent).apply("tanh")],
    "rnn_relu": lambda given, recurrent, _: [(given + recurrent).apply("max", 0)],
}


def _layer(
    call: Call, x: Tensor, first: list[Tensor], weights: Sequence[Tensor], has_biases: bool, is_reversed: bool
) -> tuple[list[Tensor], list[Tensor]]:
    biases = weights[2:4] if has_biases else (None, None)

    def step(state: list[Tensor], given: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        hidden, *rest = _CELLS[call.name](given[0], linear(call, state[0], weights[1], biases[1]), state)
        hidden = linear(call, hidden, weights[-1]) if len(weights) % 2 else hidden  # A projection.
        return [hidden, *rest], [hidden]

    return scan(step, first, [linear(call, x, weights[0], biases[0])], is_reversed)


@RULES.add(*(f"{name}.input" for name in _CELLS))
def recurrent(
    call: Call,
    x: Tensor,
    first: Any,
    parameters: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    p: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Tensor]:
    directions, x = 1 + bidirectional, swap_axes(x, 0, 1) if batch_first else x
    each, last = len(parameters) // (layers * directions), []
    for layer in range(layers):
        x, outputs = dropout(call, x, p, train and layer > 0)[0], []
        for number in range(layer * directions, (layer + 1) * directions):
            state = [
                part.take(0, number).widened() for part in (first if isinstance(first, list) else [first])
            ]
            weights = parameters[number * each : (number + 1) * each]
            state, output = _layer(call, x, state, weights, has_biases, number % directions == 1)
            last.append(state)
            outputs += output
        x = concatenate(outputs, -1)
    return [swap_axes(x, 0, 1) if batch_first else x, *(stack(parts, 0) for parts in zip(*last, strict=True))]
