"""ATen's ops that move elements. A view is only a new tensor, since nothing changes in place."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.ops import bits, indexing, loops, movement
from tensorkiln.frontend.ops.movement import counting, move_axis
from tensorkiln.frontend.ops.tensor import (
    Tensor,
    concatenate,
    deinterleave,
    full,
    interleave,
    part_type,
    stack,
)
from tensorkiln.frontend.pytorch.numbers import Number, as_tensor, calculate
from tensorkiln.frontend.pytorch.table import Axes, Call, Rules, axes_of, for_each_axis, with_an_axis
from tensorkiln.frontend.refusals import UnsupportedError, fixed
from tensorkiln.ir.index import Index, minimum, product

RULES = Rules()

_NO_END = 2**63 - 1


@RULES.add("view.default", "reshape", "_unsafe_view", "_reshape_alias", "prims.reshape")
def reshape(call: Call, x: Tensor, size: Sequence[Index], *strides: Any) -> Tensor:
    return movement.reshape(x, size)


@RULES.add("flatten.using_ints", "unflatten.int", "view_as", "reshape_as", "ravel")
@RULES.add("prims.collapse", "prims.collapse_view", "prims.split_dim")
def reshape_as_traced(call: Call, x: Tensor, *_: Any) -> Tensor:
    return x.reshape(call.shape)


@RULES.add("resize")
def resize(call: Call, x: Tensor, size: Sequence[Index]) -> Tensor:
    return x.reshape([x.value.size]).pad(0, 0, product(size) - x.value.size).reshape(size)


@RULES.add("squeeze", "prims.squeeze")
def squeeze(call: Call, x: Tensor, dim: Axes = None) -> Tensor:
    axes = [] if dim == [] else axes_of(x, dim)
    ones = [axis for axis in axes if str(call.examples[0].shape[axis]) == "1"]
    for axis in set(axes).difference(ones):
        fact: Any = calculate(call.builder, "ne", x.shape[axis], 1)
        call.symbols.require_fact(
            fact, f"torch.export assumed that squeeze keeps axis {axis}, but its size is 1"
        )
    return movement.squeeze(x, ones)


RULES["unsqueeze"] = lambda call, x, dim: movement.unsqueeze(x, dim)
RULES["permute"] = RULES["prims.transpose"] = lambda call, x, dims: x.transpose([n % x.rank for n in dims])
RULES["t"] = RULES["numpy_T"] = lambda call, x: x.transpose(range(x.rank)[::-1])
RULES["transpose.int"] = lambda call, x, first, second: movement.swap_axes(x, first, second) if x.rank else x
RULES["flip"] = RULES["prims.rev"] = lambda call, x, dims: x.reverse(*axes_of(x, dims)) if dims else x
RULES["repeat"] = lambda call, x, repeats: movement.tile(x, repeats)
RULES["expand_as"] = lambda call, x, other: x.broadcast(other.shape)
RULES["prims.broadcast_in_dim"] = lambda call, x, shape, axes: x.broadcast(shape, axes)
RULES["prims.copy_strided"] = lambda call, x, strides: x
RULES["stack"] = lambda call, tensors, dim=0: stack(list(map(call.tensor, tensors)), dim)
RULES["diagonal.default"] = lambda call, x, offset=0, dim1=0, dim2=1: movement.diagonal(x, dim1, dim2, offset)


@RULES.add("view.dtype", "prims.view_of_dtype")
def reinterpret(call: Call, x: Tensor, dtype: Any) -> Tensor:
    x, part = interleave(x.to(DType.U8) if x.dtype is DType.BOOL else x), part_type(call.dtype)
    stored = DType.U8 if part is DType.BOOL else part
    shape = (*call.shape, *[2] * call.dtype.is_complex)
    if stored.bits > x.dtype.bits:
        x = x.reshape((*shape, stored.bits // x.dtype.bits))
    x = bits.reinterpret(x, stored).reshape(shape)
    return deinterleave(x) if call.dtype.is_complex else x


@RULES.add("expand")
def expand(call: Call, x: Tensor, size: Sequence[Index], implicit: bool = False) -> Tensor:
    old = (1,) * (len(size) - x.rank) + x.shape
    return x.broadcast([had if new == -1 else new for had, new in zip(old, size, strict=True)])


@RULES.add("cat", "concat", "concatenate", "prims.cat")
def join(call: Call, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    parts = [call.tensor(x) for x in tensors if x.shape != (0,)]  # Such a part fits any rank.
    return concatenate(parts, dim) if parts else tensors[0]


def _offset(call: Call, x: Tensor, dim: int, start: Number, length: Index) -> Tensor:
    """A start that was read from a tensor."""
    at = call.tensor(start, DType.I64).reshape(())
    at = at + (at < 0).to(DType.I64) * call.tensor(x.shape[dim], DType.I64)
    return indexing.checked(at, x.shape[dim] - length + 1, may_be_negative=False)


@RULES.add("narrow")
def narrow(call: Call, x: Tensor, dim: int, start: Index | Tensor, length: Index) -> Tensor:
    if isinstance(start, Tensor):
        length = call.symbols.size(call.examples[3])
        return loops.read_at(x, dim, _offset(call, x, dim, start, length), length)
    first = start + x.shape[dim] if call.builder.sizes.is_at_most(start, -1) else start
    return x.slice(dim, first, first + length)


@RULES.add("select")
def select(call: Call, x: Tensor, dim: int, index: Index | Tensor) -> Tensor:
    if isinstance(index, Tensor):
        return loops.read_at(x, dim, _offset(call, x, dim, index, 1)).take(dim, 0)
    return x.take(dim, _from_start(call, x, dim, index))


def _from_start(call: Call, x: Tensor, dim: int, index: Index) -> Index:
    sizes = call.builder.sizes
    index = index + x.shape[dim] if sizes.is_at_most(index, -1) else index
    sizes.require_at_most(0, index)
    sizes.require_at_most(index + 1, x.shape[dim])
    return index


@RULES.add("slice")
def slice_(call: Call, x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Tensor:
    if isinstance(start, Tensor) or isinstance(end, Tensor):
        length = call.symbols.size(call.examples[3] - (call.examples[2] if start is not None else 0))
        return loops.read_at(x, dim, _offset(call, x, dim, start, length), length).slice(dim, 0, length, step)
    return movement.slice_within(x, dim, start or 0, _NO_END if end is None else end, fixed(step, "the step"))


@RULES.add("slice_scatter")
def slice_scatter(
    call: Call, x: Tensor, src: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Tensor:
    if isinstance(start, Tensor):
        first = _offset(call, x, dim, start, (src.shape[dim] - 1) * step + 1)
    else:
        first = call.tensor(movement.place_within(x, start or 0, x.shape[dim]), DType.I64)
    if step == 1:
        return loops.write_at(x, call.tensor(src), dim, first)
    places = first + counting(call.builder, src.shape[dim]) * step
    return indexing.scatter_at(x, {dim % x.rank: places}, move_axis(call.tensor(src), dim, 0))


@RULES.add("select_scatter")
def select_scatter(call: Call, x: Tensor, src: Tensor, dim: int, index: Index | Tensor) -> Tensor:
    start = index if isinstance(index, Tensor) else _from_start(call, x, dim, index)
    return slice_scatter(call, x, movement.unsqueeze(src, dim), dim, start)


@RULES.add("split_with_sizes", "split.sizes", "unsafe_split_with_sizes")
def split_with_sizes(call: Call, x: Tensor, sizes: Sequence[Index], dim: int = 0) -> list[Tensor]:
    return movement.split(x, dim, sizes)


@RULES.add("split.Tensor", "unsafe_split", "chunk", "unsafe_chunk")
def split(call: Call, x: Tensor, count: Index, dim: int = 0) -> list[Tensor]:
    return movement.split(x, dim, [call.symbols.size(part.shape[dim]) for part in call.results])


@RULES.add("unbind.int")
def unbind(call: Call, x: Tensor, dim: int = 0) -> list[Tensor]:
    return [part.take(dim, 0) for part in movement.split(x, dim, [1] * len(call.results))]


@RULES.add("roll")
def roll(call: Call, x: Tensor, shifts: Sequence[Index], dims: Sequence[int] = ()) -> Tensor:
    y = x if dims and x.rank else x.reshape([x.value.size])
    for axis, shift in zip(dims or [0], shifts, strict=True):
        if (length := y.shape[axis]) != 0:
            cut = length - call.builder.sizes.simplify(shift % length)
            y = concatenate([y.slice(axis, cut, length), y.slice(axis, 0, cut)], axis)
    return y.reshape(x.shape)


@RULES.add("tril", "triu")
def triangle(call: Call, x: Tensor, diagonal: Number = 0) -> Tensor:
    return movement.triangle(x, as_tensor(call.builder, diagonal), call.name == "tril")


@RULES.add("diagonal_scatter")
def diagonal_scatter(
    call: Call, x: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    along = counting(call.builder, src.shape[-1])
    places = {dim1 % x.rank: along + max(-offset, 0), dim2 % x.rank: along + max(offset, 0)}
    return indexing.scatter_at(x, places, move_axis(src, -1, 0))


@RULES.add("unfold")
def unfold(call: Call, x: Tensor, dimension: int, size: Index, step: int) -> Tensor:
    if not x.rank or size == 0:
        return with_an_axis(x).slice(0, 0, size) if size else call.zeros(0)
    sizes, steps, ones = (
        [n if axis == dimension % x.rank else 1 for axis in range(x.rank)] for n in (size, step, 1)
    )
    call.builder.sizes.require_at_most(size, x.shape[dimension])
    windows = x.map(lambda part: call.builder.windows(part, sizes, steps, ones))  # type: ignore[arg-type]
    return windows.reshape((*windows.shape[: x.rank], size))


def _memory_order(example: Any) -> list[int]:
    order = list(example.dim_order())
    if not example.permute(order).is_contiguous():
        raise UnsupportedError("it reads the memory around a view; call .contiguous() first")
    return order


def _addresses(
    call: Call, x: Tensor, size: Sequence[Index], stride: Sequence[Index], offset: Index | None
) -> Tensor:
    """Within the operand's own memory."""
    first = 0 if offset is None else offset - call.symbols.size(call.examples[0].storage_offset())
    last = first + sum((n - 1) * step for n, step in zip(size, stride, strict=True))
    for gap in (first, x.value.size - 1 - last) if 0 not in size else ():
        call.builder.sizes.require(
            gap * minimum(product(size), 1), "as_strided reads the memory around a view"
        )
    grid = full(call.builder, size, 0, DType.I64)
    terms = (grid.iota(axis, DType.I64) * call.tensor(step, DType.I64) for axis, step in enumerate(stride))
    return functools.reduce(Tensor.__add__, terms, grid + call.tensor(first, DType.I64))


@RULES.add("as_strided", "prims.as_strided")
def as_strided(call: Call, x: Tensor, size: Any, stride: Any, storage_offset: Index | None = None) -> Tensor:
    memory = x.transpose(_memory_order(call.examples[0])).reshape([x.value.size])
    return indexing.take(memory, 0, _addresses(call, x, size, stride, storage_offset))


@RULES.add("as_strided_scatter", "prims.as_strided_scatter")
def as_strided_scatter(
    call: Call, x: Tensor, src: Tensor, size: Any, stride: Any, storage_offset: Index | None = None
) -> Tensor:
    order = _memory_order(call.examples[0])
    memory, places = x.transpose(order), _addresses(call, x, size, stride, storage_offset)
    changed = indexing.scatter_at(memory.reshape([x.value.size]), {0: places}, src)
    return changed.reshape(memory.shape).transpose([order.index(axis) for axis in range(x.rank)])


def _edges(pad: Sequence[Index], rank: int) -> tuple[list[Index], list[Index]]:
    """ATen lists the last axis first."""
    others: list[Index] = [0] * (rank - len(pad) // 2)
    return [*others, *pad[::2][::-1]], [*others, *pad[1::2][::-1]]


@RULES.add("constant_pad_nd")
def constant_pad(call: Call, x: Tensor, pad: Sequence[Index], value: Number | None = None) -> Tensor:
    return movement.pad_with(
        x, call.tensor(0 if value is None else value), *_edges(pad, x.rank), [0] * x.rank
    )


@RULES.add(*(f"{kind}_pad{rank}d" for kind in ("reflection", "replication") for rank in (1, 2, 3)))
def pad_from_itself(call: Call, x: Tensor, padding: Sequence[Index], mode: str = "") -> Tensor:
    mode = {"refl": "reflect", "repl": "edge", "circ": "wrap"}[(mode or call.name)[:4]]
    for axis, (low, high) in enumerate(zip(*_edges(for_each_axis(padding, 2), x.rank), strict=True)):
        x = movement.pad_from_itself(x, axis, low, high, mode)
    return x


@RULES.add("pad")
def pad(
    call: Call, x: Tensor, pad: Sequence[Index], mode: str = "constant", value: Number | None = None
) -> Any:
    if mode == "circular":
        return NotImplemented
    return constant_pad(call, x, pad, value) if mode == "constant" else pad_from_itself(call, x, pad, mode)


@RULES.add("repeat_interleave.self_int")
def repeat_each(
    call: Call, x: Tensor, repeats: Index, dim: int | None = None, output_size: Any = None
) -> Tensor:
    return movement.repeat_each(x.reshape([x.value.size]) if dim is None else x, dim or 0, repeats)
