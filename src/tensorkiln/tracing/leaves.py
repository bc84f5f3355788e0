"""How each kind of value that JAX has becomes a plain array, and the way back."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from tensorkiln.base.errors import ArgumentError
from tensorkiln.frontend.reading import jax_internals

Convert = Callable[[Any], Any]

_SPEC: Any = jax.ShapeDtypeStruct
_NOTHING = np.zeros(0, bool)  # Stands for an integer's gradient, which holds no data.


class Input(NamedTuple):
    spec: Any  # Of the plain array.
    prepare: Convert | None  # Gets that at a call.
    wrap: Convert | None  # The way back, in a trace.
    is_ref: bool = False


def kind_of(leaf: Any) -> object:
    """All that tracing could learn of a leaf, or None if it is a tracer."""
    if type(leaf).__name__ == "PRNGKeyArray":
        return jax_internals.key_kind(leaf)
    if isinstance(leaf, jax.core.Tracer):
        return None
    if aval := getattr(leaf, "aval", None):
        return aval.dtype, aval.shape, aval.weak_type, type(aval)
    if isinstance(leaf, np.ndarray):
        return leaf.dtype, leaf.shape
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf.dtype, leaf.shape, leaf.weak_type
    return type(leaf), getattr(leaf, "dtype", None)


def _is_key(aval: Any) -> bool:
    return bool(jax.numpy.issubdtype(aval.dtype, jax.dtypes.prng_key))


def read_input(leaf: Any, function: str) -> Input:
    if isinstance(leaf, jax.Ref):
        spec, prepare, wrap, _ = read_input(leaf[...], function)
        assert prepare is not None
        return Input(spec, lambda ref: prepare(ref[...]), lambda x: jax.new_ref(wrap(x) if wrap else x), True)
    is_swapped = isinstance(leaf, np.ndarray) and not leaf.dtype.isnative
    try:
        aval = jax.typeof(leaf.view(leaf.dtype.newbyteorder()) if is_swapped else leaf)
    except (OverflowError, TypeError) as error:
        raise ArgumentError(
            f"{function} got the {type(leaf).__name__} {leaf!r:.60}, which JAX cannot take as an "
            "array; convert it, or name its argument in static_argnums or static_argnames"
        ) from error
    if aval.dtype == jax.dtypes.float0:
        return Input(_SPEC((0,), bool), lambda _: _NOTHING, lambda _: np.zeros(aval.shape, aval.dtype))
    is_key = _is_key(aval)
    plain = jax.eval_shape(jax.random.key_data, leaf) if is_key else aval
    dtype, words = plain.dtype, jax_internals.key_words

    def on_host(value: Any) -> Any:
        """A view if it is in the CPU's memory and has the type; a copy if it is on a GPU, or sharded."""
        try:
            return words(value) if is_key else np.asarray(value, dtype)
        except OverflowError as error:
            raise ArgumentError(f"an argument of {function} is out of range: {error}") from None
        except RuntimeError as error:
            raise ArgumentError(f"an argument of {function} cannot be read: {error}") from error

    is_ready = isinstance(leaf, np.ndarray | np.generic) and not hasattr(leaf, "aval") and leaf.dtype == dtype
    return Input(
        _SPEC(plain.shape, dtype, weak_type=plain.weak_type),
        None if is_ready else on_host,
        functools.partial(jax.random.wrap_key_data, impl=jax_internals.key_impl(aval.dtype))
        if is_key
        else None,
    )


def read_output(result: Any, as_jax: bool) -> tuple[Any, Convert | None]:
    """The plain array that stands for a traced result, and the way back after a call."""
    aval = jax.typeof(result)
    if _is_key(aval):
        return jax.random.key_data(result), jax_internals.key_maker(aval.dtype)
    if aval.dtype == jax.dtypes.float0:
        return _NOTHING, lambda _: np.zeros(aval.shape, aval.dtype)
    return result, jax_internals.array_maker(aval.dtype, aval.weak_type) if as_jax else None
