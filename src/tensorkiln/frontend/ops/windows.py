"""Windows that slide over a tensor, and pooling over them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.ops.movement import counting, pad_with
from tensorkiln.frontend.ops.reductions import least_of
from tensorkiln.frontend.ops.tensor import Tensor, full, size_as, sizes_of, where
from tensorkiln.ir.index import Index, ceil_divide, minimum, product
from tensorkiln.ir.opcodes import Opcode


@dataclass(frozen=True)
class Window:
    sizes: Sequence[Index]
    steps: Sequence[int]
    base_dilations: Sequence[int]
    dilations: Sequence[int]
    lows: Sequence[Index]
    highs: Sequence[Index]

    def over(self, x: Tensor, fill: Tensor) -> Tensor:
        """Axes for the window's place, then axes for the place within it."""
        padded = pad_with(x, fill, self.lows, self.highs, [step - 1 for step in self.base_dilations])
        return padded.map(lambda part: x.builder.windows(part, self.sizes, self.steps, self.dilations))

    def running_axis(self, shape: Sequence[Index]) -> tuple[int, bool] | None:
        """The axis and whether it is reversed, if the windows are all the prefixes or suffixes along one."""
        spans = zip(self.sizes, self.lows, self.highs, strict=True)
        axes = [axis for axis, span in enumerate(spans) if span != (1, 0, 0)]
        if len(axes) != 1 or any(step != 1 for step in (*self.steps, *self.base_dilations, *self.dilations)):
            return None
        axis = axes[0]
        edges, reach = (self.lows[axis], self.highs[axis]), shape[axis] - 1
        is_running = self.sizes[axis] == shape[axis] and edges in ((reach, 0), (0, reach))
        return (axis, edges[0] == 0) if is_running else None


class Pooling:
    """Windows over the last axes. With `is_ceiled`, a last, partial one counts if it starts inside."""

    def __init__(
        self,
        x: Tensor,
        sizes: Sequence[Index],
        steps: Sequence[int],
        dilations: Sequence[int],
        lows: Sequence[Index],
        highs: Sequence[Index],
        is_ceiled: bool,
    ) -> None:
        self._x, self._lengths = x, x.shape[x.rank - len(sizes) :]
        self._sizes, self._steps, self._dilations = sizes, steps, dilations
        self._lows, self._highs = lows, highs
        self._overhangs: list[Index] = []
        for length, size, step, dilation, low, high in zip(
            self._lengths, sizes, steps, dilations, lows, highs, strict=True
        ):
            room = length + low + high - dilation * (size - 1) - 1
            last = sizes_of(x).simplify(minimum(ceil_divide(room, step), (length + low - 1) // step))
            self._overhangs.append(last * step - room if is_ceiled else 0)
            sizes_of(x).require_at_most(0, room + self._overhangs[-1])

    def windows(self, x: Tensor, fill: int | float, is_padded: bool = False) -> Tensor:
        """The axes of `x`, for each window's place, and then one for each pooled axis."""
        ones, none = [1] * (x.rank - len(self._sizes)), [0] * len(self._sizes)
        lows, highs = (none, none) if is_padded else (self._lows, self._highs)
        highs = [high + more for high, more in zip(highs, self._overhangs, strict=True)]
        zeros = [0] * len(ones)
        window = Window(
            [*ones, *self._sizes],
            [*ones, *self._steps],
            [1] * x.rank,
            [*ones, *self._dilations],
            [*zeros, *lows],
            [*zeros, *highs],
        )
        windows = window.over(x, full(x.builder, (), fill, x.dtype))
        return windows.reshape((*windows.shape[: x.rank], *self._sizes))

    def fold(self, x: Tensor, opcode: Opcode, initial: int | float, is_padded: bool = False) -> Tensor:
        return self.windows(x, initial, is_padded).fold(opcode, initial, range(-len(self._sizes), 0))

    def greatest(self) -> Tensor:
        return self.fold(self._x, "max", least_of(self._x.dtype))

    def place_of_greatest(self, places: Tensor | None = None) -> Tensor:
        """The first such place, or the last NaN's. By default they count through the pooled axes."""
        x, axes, nowhere = self._x, range(-len(self._sizes), 0), DType.I64.limits[1]
        places = (
            counting(x.builder, product(self._lengths)).reshape(self._lengths) if places is None else places
        )
        windows, best = self.windows(x, least_of(x.dtype)), self.greatest()
        at = self.windows(places, nowhere)
        first = where(windows.equal(best.reshape((*best.shape, *[1] * len(axes)))), at, nowhere)
        last_nan = where(windows.unequal(windows), at, -1).fold("max", -1, axes)
        return where(best.unequal(best), last_nan, first.fold("min", nowhere, axes))

    def counts(self, has_padding: bool, dtype: DType) -> Tensor:
        """How many elements each window holds."""
        builder = self._x.builder
        if all(n == 0 for n in (*self._overhangs, *(() if has_padding else (*self._lows, *self._highs)))):
            return size_as(self._x, product(self._sizes), dtype)
        ones, padding = full(builder, self._lengths, 1, dtype), full(builder, (), int(has_padding), dtype)
        return self.fold(
            pad_with(ones, padding, self._lows, self._highs, [0] * ones.rank), "add", 0, is_padded=True
        )
