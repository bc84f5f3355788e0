"""Keeps a `tk.jit` function ours under `grad`, `vmap` and the like.

There it is a `jax.jit` with a marked name. JAX transforms it into further jitted programs of the same name,
and when it comes to run one of those, we compile it instead.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.extend import core

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]

_MARK = "@tensorkiln"
_JIT: Any = core.primitives.jit_p
_compilers: dict[str, Compiler] = {}  # By what follows the mark: one for each set of options.
_numbers: dict[str, str] = {}
_compiled: weakref.WeakKeyDictionary[Any, Callable[..., Any]] = weakref.WeakKeyDictionary()


def marked(
    function: Callable[..., Any], options: Mapping[str, Any], compiler: Compiler, **jax_options: Any
) -> Any:
    _take_over()
    number = _numbers.setdefault(repr(options), str(len(_numbers)))
    _compilers.setdefault(number, compiler)

    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    call.__name__ = f"{getattr(function, '__name__', 'function')}{_MARK}{number}"
    return jax.jit(call, **jax_options)


@functools.cache
def _take_over() -> None:
    on_xla = _JIT.impl

    def run(*arguments: Any, jaxpr: Any, name: str, **rest: Any) -> Any:
        plain, mark, number = name.partition(_MARK)
        if not mark:
            return on_xla(*arguments, jaxpr=jaxpr, name=name, **rest)
        if jaxpr not in _compiled:
            held = weakref.ref(jaxpr)

            def evaluate(*values: Any) -> Any:
                closed: Any = held()  # `jaxpr_as_fun` would turn `debug_nans` off.
                return jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *values)

            evaluate.__qualname__ = plain
            _compiled[jaxpr] = _compilers[number.rstrip(")")](evaluate)
        return _compiled[jaxpr](*arguments)

    _JIT.def_impl(run)
