"""Fourier transforms. A complex number is a last axis of 2, and a real one a last axis of 1."""

from __future__ import annotations

from tensorkiln.frontend.onnx.table import Op, require, rule, within
from tensorkiln.frontend.ops.fourier import fft
from tensorkiln.frontend.ops.movement import move_axis, unsqueeze
from tensorkiln.frontend.ops.tensor import Tensor, deinterleave, interleave
from tensorkiln.frontend.ops.windows import Pooling
from tensorkiln.frontend.refusals import fixed


def _numbers(x: Tensor) -> Tensor:
    require(x.shape[-1] in (1, 2), "the last size of its input must be 1 or 2")
    return deinterleave(x) if x.shape[-1] == 2 else x.take(-1, 0)


def _transform(x: Tensor, length: int, is_inverse: bool, is_halved: bool) -> Tensor:
    require(length > 0, "its length must be positive")
    bins = length // 2 + 1
    x = x.pad(-1, 0, (bins if is_inverse and is_halved else length) - x.shape[-1])
    if is_inverse and is_halved:
        return fft(x, "IRFFT", [length])
    if is_halved and not x.is_complex:
        return fft(x, "RFFT", [length])
    return fft(x, "IFFT" if is_inverse else "FFT", [length]).slice(-1, 0, bins if is_halved else length)


@rule("DFT", needs=[1, 2], is_wide=True)
def _fourier(op: Op, x: Tensor, length: Tensor | None = None, axes: Tensor | None = None) -> Tensor:
    (axis,) = within(op.integers(axes) or [op.get("axis", -2)], x.rank)
    natural = 2 * (x.shape[axis] - 1) if op["inverse"] and op["onesided"] else x.shape[axis]
    (size,) = op.sizes(length) or [natural]
    y = _transform(move_axis(_numbers(x), axis, -1), fixed(size, "its length"), op["inverse"], op["onesided"])
    y = move_axis(y, -1, axis)
    return interleave(y) if y.is_complex else unsqueeze(y, -1)


@rule("STFT", needs=[1, 3], is_wide=True)
def _short_time(
    op: Op, x: Tensor, step: Tensor, window: Tensor | None = None, length: Tensor | None = None
) -> Tensor:
    x, (hop,) = x if x.rank == 2 else _numbers(x), op.integers(step)
    require(hop > 0, "its step must be positive")
    size = fixed(
        (op.sizes(length) or (x if window is None else window).shape)[-1], "the length of its frames"
    )
    frames = Pooling(x, [size], [hop], [1], [0], [0], False).windows(x, 0)
    return interleave(_transform(frames if window is None else frames * window, size, False, op["onesided"]))
