"""The JAX primitive behind `tk.extern`: how a call is typed, lowered, batched and run outside a trace."""

from __future__ import annotations

import functools
import importlib
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from tensorkiln.base.errors import ArgumentError
from tensorkiln.base.objects import UserObject
from tensorkiln.frontend.reading.jax_internals import allow_export
from tensorkiln.tracing.jit import jit

ir: Any = importlib.import_module("jax.extend.mlir.ir")

# The objects of each symbol, by the MLIR context of the module that is being lowered.
_LOWERED: WeakKeyDictionary[Any, dict[str, tuple[UserObject, ...]]] = WeakKeyDictionary()


class Call(NamedTuple):
    symbol: str
    kind: str
    objects: tuple[UserObject, ...]
    geometry: tuple[tuple[str, int], ...]
    identity: object  # Each `extern` reads its files afresh, since they may have been edited.


def traceable(call: Call, result: Any) -> Callable[..., Any]:
    symbol, kind = call.symbol, call.kind
    allow_export(symbol)

    def function(*arguments: Any) -> Any:
        arrays = [jnp.asarray(argument) for argument in arguments]
        arrays = list(jnp.broadcast_arrays(*arrays)) if kind == "elementwise" else arrays
        is_dtype = isinstance(result, type)
        described = result(*arrays) if callable(result) and not is_dtype else result
        is_several = isinstance(described, tuple | list)
        types = tuple(_result_type(x, arrays, symbol) for x in (described if is_several else [described]))
        for each in types if kind == "elementwise" and arrays else ():
            if each.shape != arrays[0].shape:
                raise ArgumentError(
                    f"{symbol} is elementwise, so it gives the shape {arrays[0].shape}, not {each.shape}"
                )
        results = _PRIMITIVE.bind(*arrays, call=call, types=types)
        return tuple(results) if is_several else results[0]

    return function


def _result_type(described: Any, arrays: Sequence[Any], symbol: str) -> Any:
    if isinstance(getattr(described, "shape", None), tuple) and hasattr(described, "dtype"):
        shape, dtype = described.shape, described.dtype
    elif arrays:
        shape, dtype = arrays[0].shape, arrays[0].dtype if described is None else described
    else:
        raise ArgumentError(f"{symbol} has no argument, so its result must be a jax.ShapeDtypeStruct")
    try:
        return jax.core.ShapedArray(shape, jax.dtypes.canonicalize_dtype(dtype))
    except TypeError:
        raise ArgumentError(
            f"a result of {symbol} must be a dtype or a jax.ShapeDtypeStruct, but is {described!r:.60}"
        ) from None


def _lower(context: Any, *operands: Any, call: Call, types: Sequence[Any]) -> Any:
    known = _LOWERED.setdefault(context.module_context.context, {})
    if call.objects and set(known.setdefault(call.symbol, call.objects)).isdisjoint(call.objects[:1]):
        raise ArgumentError(
            f"two externs with different code are both named {call.symbol}, but a program has one function "
            "of each name; rename one"
        )
    results: Any = jax.ffi.ffi_lowering(call.symbol)(context, *operands)
    attributes = results[0].owner.attributes
    attributes["tensorkiln.kind"] = ir.StringAttr.get(call.kind)
    attributes["tensorkiln.objects"] = ir.ArrayAttr.get([_as_attribute(x) for x in call.objects])
    for name, number in call.geometry:
        attributes[f"tensorkiln.{name}"] = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), number)
    return results


def _as_attribute(given: UserObject) -> Any:
    fields = {"path": given.path, "data": given.data, "targets": ",".join(given.targets) or None}
    return ir.DictAttr.get(
        {name: ir.StringAttr.get(value) for name, value in fields.items() if value is not None}
    )


def _batch(arrays: Sequence[Any], axes: Sequence[int | None], *, call: Call, types: Sequence[Any]) -> Any:
    size = next(x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None)
    moved = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(arrays, axes, strict=True)]
    ranks = [x.ndim - (axis is not None) for x, axis in zip(arrays, axes, strict=True)]
    is_shared = [call.kind == "row" and rank < ranks[0] for rank in ranks]
    if call.kind == "kernel" or any(
        shared and axis is not None for shared, axis in zip(is_shared, axes, strict=True)
    ):
        # The function cannot be told of another axis, so it is called for each position along it.
        def one(each: Iterable[Any]) -> Any:
            own = (whole if part is None else part for part, whole in zip(each, moved, strict=True))
            return _PRIMITIVE.bind(*own, call=call, types=types)

        results = jax.lax.map(one, [None if axis is None else x for x, axis in zip(moved, axes, strict=True)])
    else:
        moved = [
            jnp.broadcast_to(x, (size, *x.shape)) if axis is None and not shared else x
            for x, axis, shared in zip(moved, axes, is_shared, strict=True)
        ]
        larger = tuple(jax.core.ShapedArray((size, *type.shape), type.dtype) for type in types)
        results = _PRIMITIVE.bind(*moved, call=call, types=larger)
    return results, [0] * len(results)


def _refuse_derivative(*arguments: Any, call: Call, types: Sequence[Any]) -> Any:
    raise ArgumentError(f"the derivative of {call.symbol} is not known; give it with jax.custom_jvp")


@functools.lru_cache(maxsize=256)
def _compiled(call: Call, types: Sequence[Any]) -> Callable[..., Any]:
    return jit(lambda *arrays: _PRIMITIVE.bind(*arrays, call=call, types=types))


source_info_util.register_exclusion(os.path.dirname(__file__))  # A message then names the caller's line.
_PRIMITIVE: Any = Primitive("tensorkiln_extern")
_PRIMITIVE.multiple_results = True
_PRIMITIVE.def_abstract_eval(lambda *operands, call, types: types)
_PRIMITIVE.def_impl(lambda *arrays, call, types: [jnp.asarray(x) for x in _compiled(call, types)(*arrays)])
mlir.register_lowering(_PRIMITIVE, _lower)
batching.primitive_batchers[_PRIMITIVE] = _batch
ad.primitive_jvps[_PRIMITIVE] = _refuse_derivative
