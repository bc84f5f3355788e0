"""RNN, GRU and LSTM: one product for all inputs, and then a loop over time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.onnx.rules.elementwise import activation
from tensorkiln.frontend.onnx.table import Op, require, rule
from tensorkiln.frontend.ops import loops
from tensorkiln.frontend.ops.arithmetic import clamp
from tensorkiln.frontend.ops.movement import counting, move_axis, split, swap_axes, unsqueeze
from tensorkiln.frontend.ops.products import matmul
from tensorkiln.frontend.ops.tensor import Tensor, full, stack, where


class _Cell(NamedTuple):
    """Of one direction. Each step takes the input's share of the gates and the state, and gives the state."""

    op: Op
    weights: Tensor  # For the hidden state, as is the bias.
    bias: Tensor
    peepholes: Tensor | None
    functions: Sequence[Callable[[Tensor], Tensor]]

    def gate(self, function: int, x: Tensor) -> Tensor:
        limit = self.op.get("clip")
        return self.functions[function](x if limit is None else clamp(x, -limit, limit))

    def share(self, h: Tensor, first: int, last: int) -> Tensor:
        """The hidden state's, of that run of gates."""
        rows, bias = (x.slice(0, first * h.shape[1], last * h.shape[1]) for x in (self.weights, self.bias))
        return matmul(h, swap_axes(rows, 0, 1), h.dtype) + bias

    def plain(self, x: Tensor, h: Tensor) -> list[Tensor]:
        return [self.gate(0, x + self.share(h, 0, 1))]

    def gated(self, x: Tensor, h: Tensor) -> list[Tensor]:
        size, is_linear = h.shape[1], self.op["linear_before_reset"]
        count = 3 if is_linear else 2
        own, hidden = split(x, 1, [size] * 3), split(self.share(h, 0, count), 1, [size] * count)
        update, reset = (self.gate(0, own[n] + hidden[n]) for n in range(2))
        new = self.gate(1, own[2] + (reset * hidden[2] if is_linear else self.share(reset * h, 2, 3)))
        return [(1 - update) * new + update * h]

    def long(self, x: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        entry, way_out, forget, new = split(x + self.share(h, 0, 4), 1, [h.shape[1]] * 4)

        def gate(x: Tensor, number: int, c: Tensor) -> Tensor:
            if self.peepholes is not None:
                x += split(self.peepholes, 0, [h.shape[1]] * 3)[number] * c
            return self.gate(0, x)

        entry = gate(entry, 0, c)
        c = (1 - entry if self.op["input_forget"] else gate(forget, 2, c)) * c + entry * self.gate(1, new)
        return [gate(way_out, 1, c) * self.functions[2](c), c]


_KINDS: dict[str, tuple[Callable[..., list[Tensor]], list[str]]] = {
    "RNN": (_Cell.plain, ["Tanh"]),
    "GRU": (_Cell.gated, ["Sigmoid", "Tanh"]),
    "LSTM": (_Cell.long, ["Sigmoid", "Tanh", "Tanh"]),
}


@rule(*_KINDS, is_wide=True)
def _recur(op: Op, x: Tensor, inputs: Tensor, hiddens: Tensor, *optional: Tensor | None) -> list[Tensor]:
    bias, lengths, h, c, peepholes = (*optional, *[None] * 5)[:5]
    direction = op.choice("direction", "forward", "reverse", "bidirectional")
    is_batch_first, defaults = op.get("layout"), _KINDS[op.kind][1]
    turns = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    require(inputs.shape[0] == hiddens.shape[0] == len(turns), "its weights do not fit its direction")
    if is_batch_first:
        x, h, c = swap_axes(x, 0, 1), *(None if y is None else swap_axes(y, 0, 1) for y in (h, c))
    zeros = full(op.builder, (len(turns), x.shape[1], hiddens.shape[2]), 0, x.dtype)
    firsts = [zeros if y is None else y.broadcast(zeros.shape) for y in (h, c)[: 1 + (op.kind == "LSTM")]]
    bias = full(op.builder, (len(turns), 2 * inputs.shape[1]), 0, x.dtype) if bias is None else bias
    alphas, betas = list(op.get("activation_alpha", ())), list(op.get("activation_beta", ()))
    functions = [activation(name, alphas, betas) for name in op.get("activations") or defaults * 2]
    results = []
    for n, is_reversed in enumerate(turns):
        own, hidden = split(bias.take(0, n), 0, [inputs.shape[1]] * 2)
        peeps = None if peepholes is None else peepholes.take(0, n)
        cell = _Cell(op, hiddens.take(0, n), hidden, peeps, functions[n * len(defaults) :])
        shares = matmul(x, swap_axes(inputs.take(0, n), 0, 1), x.dtype) + own
        results.append(_run(cell, shares, [y.take(0, n) for y in firsts], lengths, is_reversed))
    every, *lasts = (stack(each, 0) for each in zip(*results, strict=True))
    if is_batch_first:
        return [swap_axes(every, 0, 2), *(swap_axes(y, 0, 1) for y in lasts)]
    return [move_axis(every, 0, 1), *lasts]


def _run(
    cell: _Cell, shares: Tensor, first: list[Tensor], lengths: Tensor | None, is_reversed: bool
) -> list[Tensor]:
    """Each step's hidden state, and then the last state. Past a row's length, its state stands still."""

    def step(state: list[Tensor], given: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        following = _KINDS[cell.op.kind][0](cell, given[0], *state)
        if lengths is None:
            return following, following[:1]
        is_on = given[1] < unsqueeze(lengths, 1)
        kept = [where(is_on, new, old) for new, old in zip(following, state, strict=True)]
        return kept, [where(is_on, following[0], 0)]

    times = counting(cell.op.builder, shares.shape[0], DType.I32)
    lasts, every = loops.scan(step, first, [shares, times], is_reversed)
    return [*every, *(y if lengths is None else where(unsqueeze(lengths, 1) > 0, y, 0) for y in lasts)]
