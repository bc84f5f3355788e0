"""`@tk.jit`: compiles a JAX function on its first call with each signature."""

from __future__ import annotations

import functools
import operator
import os
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from threading import RLock
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from tensorkiln.base.errors import ArgumentError, CompileError
from tensorkiln.base.installing import lacking
from tensorkiln.base.memory import memory_errors_as
from tensorkiln.frontend.reading import jax_internals
from tensorkiln.tracing.selection import Selection, Static, rejoin

if TYPE_CHECKING:
    from tensorkiln.runtime.executable import Executable
    from tensorkiln.tracing.specialising import Specialised
    from tensorkiln.tracing.stages import Lowered, Traced

Function = Callable[..., Any]

_MOST_REMEMBERED_SHAPES = 4096  # Past these, a call with varying axes takes longer to find its code.

# They say how XLA is to place or compile a program, so they bear only on `lower`.
_XLAS_OPTIONS = (
    "in_shardings",
    "out_shardings",
    "keep_unused",
    "device",
    "backend",
    "inline",
    "compiler_options",
)

_CHECKS = operator.attrgetter("jax_debug_nans", "jax_debug_infs")


@overload
def jit(function: Function, /, **options: Any) -> Jitted: ...
@overload
def jit(function: None = None, /, **options: Any) -> Callable[[Function], Jitted]: ...
def jit(function: Function | None = None, /, **options: Any) -> Jitted | Callable[[Function], Jitted]:
    """Compile a JAX function when it is called: `@jit`, `@jit(static_argnums=1)` or `jit(f, ...)`.

    The options are those of `jax.jit`, and `cache`, `link`, `object_path`, `ftz`, `dump_dir`, `tune` and
    `tune_seconds` as in `compile`. `symbolic_shapes={"x": "batch, _"}` says which axes vary, so that one
    compile serves all their sizes. Results are NumPy arrays, unless `results="jax"`.
    """
    return functools.partial(Jitted, **options) if function is None else Jitted(function, **options)


class Jitted:
    """A function, and its compiled code for each signature seen so far."""

    def __init__(
        self,
        function: Function,
        *,
        static_argnums: int | Iterable[int] = (),
        static_argnames: str | Iterable[str] = (),
        donate_argnums: int | Iterable[int] = (),
        donate_argnames: str | Iterable[str] = (),
        symbolic_shapes: Mapping[int | str, Any] | None = None,
        constraints: Sequence[str] = (),
        cache: bool | str | os.PathLike[str] = True,
        link: Sequence[str | os.PathLike[str]] = (),
        object_path: Sequence[str | os.PathLike[str]] = (),
        ftz: bool = False,
        dump_dir: str | os.PathLike[str] | None = None,
        tune: bool | None = None,
        tune_seconds: float | None = None,
        results: str = "numpy",
        **for_xla: Any,
    ) -> None:
        try:
            with memory_errors_as(CompileError):
                import jax
        except ImportError as error:
            raise CompileError(lacking("tensorkiln.jit", "JAX", "jax")) from error

        from tensorkiln.tracing.leaves import kind_of

        if unknown := sorted(for_xla.keys() - _XLAS_OPTIONS):
            raise TypeError(f"jit got an unexpected keyword argument {unknown[0]!r}")
        if any(len(getattr(x, "device_set", ())) > 1 for x in jax.tree.leaves(list(for_xla.values()))):
            raise ArgumentError("a sharding spans several devices, and tensorkiln has one")
        if results not in ("numpy", "jax"):
            raise ArgumentError(f'results must be "numpy" or "jax", but is {results!r:.60}')
        if not callable(function):
            raise ArgumentError(f"jit takes a function, but got {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._name = getattr(function, "__qualname__", "function")
        self._static = Selection(function, "static", static_argnums, static_argnames)
        self._donated = Selection(function, "donate", donate_argnums, donate_argnames)
        if self._static.numbers & self._donated.numbers or self._static.names & self._donated.names:
            raise ArgumentError("an argument cannot be both static and donated")
        self._options: dict[str, Any] = {"cache": cache, "link": link, "ftz": ftz, "dump_dir": dump_dir}
        self._options |= {"object_path": object_path, "tune": tune, "tune_seconds": tune_seconds}
        self._varying = None
        if symbolic_shapes:
            from tensorkiln.tracing.varying_axes import VaryingAxes

            self._varying = VaryingAxes(function, symbolic_shapes, constraints)
        static = {
            "static_argnums": sorted(self._static.numbers),
            "static_argnames": sorted(self._static.names),
        }
        donated = {
            "donate_argnums": sorted(self._donated.numbers),
            "donate_argnames": sorted(self._donated.names),
        }
        self._static_options, self._jax_options = static, static | donated | for_xla
        self._own_options = {
            "symbolic_shapes": symbolic_shapes,
            "constraints": constraints,
            "results": results,
        }
        self._jax: Any = jax
        self._kind_of = kind_of
        self._is_tracing, self._settings = jax_internals.state_readers()
        self._compiled: dict[Hashable, Specialised] = {}
        self._locks: dict[Hashable, RLock] = {}
        jax_internals.clear_with_jax(self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Even with no tracer among the arguments, `checkify` or an axis's name may apply.
        if self._is_tracing():
            return self._transformable(*args, **kwargs)
        jax, ndarray, kind_of = self._jax, np.ndarray, self._kind_of
        dynamic, static = self._static.split(args, kwargs)
        leaves, tree = jax.tree_util.tree_flatten(dynamic)
        kinds = [(leaf.dtype, leaf.shape) if type(leaf) is ndarray else kind_of(leaf) for leaf in leaves]
        key = (tree, static, self._settings(), *kinds)
        try:
            compiled = self._compiled.get(key)
        except TypeError as error:
            raise ArgumentError(f"the static arguments of {self._name} must be hashable: {error}") from None
        if compiled is None:
            if jax.config.jax_disable_jit:
                return self._function(*args, **kwargs)
            compiled = None if None in kinds else self._find(key, leaves)
        return self._transformable(*args, **kwargs) if compiled is None else compiled.run(leaves)

    def executable(self, /, *args: Any, **kwargs: Any) -> Executable:
        """What a call with these arguments runs. It takes their leaves, and gives those of the results."""
        return self._specialised(args, kwargs).executable

    def lower(self, /, *args: Any, **kwargs: Any) -> Lowered:
        return self.trace(*args, **kwargs).lower()

    def trace(self, /, *args: Any, **kwargs: Any) -> Traced:
        from tensorkiln.tracing.stages import Traced

        specialise = functools.partial(self._specialised, args, kwargs, is_exact=False)
        return Traced(self._on_jax.trace(*args, **kwargs), specialise)

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._on_jax.eval_shape(*args, **kwargs)

    def clear_cache(self) -> None:
        """Forget all that was traced. The kernel cache stays."""
        self._compiled.clear()
        for name in ("_transformable", "_on_jax"):
            if jitted := vars(self).pop(name, None):
                jitted.clear_cache()

    cache_clear = clear_cache  # As `jax.clear_caches` calls it.

    def _cache_size(self) -> int:
        return len(self._compiled)

    def __get__(self, instance: object, owner: type | None = None) -> Function:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """By name if another process can import it, as a plain function is."""
        is_named = _named(self.__module__, self._name) is self
        if is_named and (self.__module__ != "__main__" or not isinstance(self._function, FunctionType)):
            return self._name
        options = self._jax_options | self._options | self._own_options
        return _restore, (self._twin if is_named else self._function, options)

    def __repr__(self) -> str:
        return f"<tensorkiln.jit of {self._name}>"

    @functools.cached_property
    def _twin(self) -> Function:
        """We have the function's name. pickle finds this copy under its own, and cloudpickle sends it."""
        f = self._function
        twin = FunctionType(f.__code__, f.__globals__, f.__name__, f.__defaults__, f.__closure__)
        twin.__kwdefaults__, twin.__qualname__ = f.__kwdefaults__, f"{self._name}._twin"
        return twin

    @functools.cached_property
    def _on_jax(self) -> Any:
        return self._jax.jit(self._function, **self._jax_options)

    @functools.cached_property
    def _transformable(self) -> Any:
        from tensorkiln.tracing.transformed import marked

        compiler = functools.partial(Jitted, results="jax", **self._options)
        return marked(self._function, self._options, compiler, **self._static_options)

    def _specialised(self, args: Sequence[Any], kwargs: dict[str, Any], is_exact: bool = True) -> Specialised:
        """Unless `is_exact`, it takes any kind of array of the arguments' types."""
        jax = self._jax
        dynamic, static = self._static.split(args, kwargs)
        leaves, tree = jax.tree_util.tree_flatten(dynamic)
        if not is_exact:
            leaves = [x if isinstance(x, jax.Ref) else jax.eval_shape(lambda y: y, x) for x in leaves]
        kinds = list(map(self._kind_of, leaves))
        key = (tree, static, self._settings(), *kinds)
        if None in kinds or not (found := self._compiled.get(key) or self._find(key, leaves)):
            raise ArgumentError(f"{self._name} cannot be compiled alone while JAX is tracing its arguments")
        return found

    def _find(self, key: tuple[Any, ...], leaves: list[Any]) -> Specialised | None:
        tree, static = key[:2]
        if self._varying is None:
            return self._compile_once(key, lambda: self._compile(leaves, tree, static, ()))
        args, kwargs = rejoin(tree.unflatten(range(tree.num_leaves)), static)
        shapes = self._varying.shapes(leaves, *self._static.split(args, kwargs)[0])
        kinds = [
            kind if shape is None else (*kind[:1], str(shape), *kind[2:])
            for kind, shape in zip(key[3:], shapes, strict=True)
        ]
        shapes = shapes if any(shape is not None for shape in shapes) else []
        compiled = self._compile_once((*key[:3], *kinds), lambda: self._compile(leaves, tree, static, shapes))
        if compiled and len(self._compiled) < _MOST_REMEMBERED_SHAPES:
            self._compiled[key] = compiled
        return compiled

    def _compile_once(self, key: Hashable, build: Callable[[], Specialised | None]) -> Specialised | None:
        ticket = (os.getpid(), key)  # A forked child must not wait for its parent's threads.
        with self._locks.setdefault(ticket, RLock()):
            compiled = self._compiled.get(key) or build()
            if compiled is not None:
                self._compiled[key] = compiled
                self._locks.pop(ticket, None)
            return compiled

    def _compile(
        self, leaves: list[Any], tree: Any, static: Static, shapes: Sequence[Any]
    ) -> Specialised | None:
        from tensorkiln.tracing.checking import with_checks
        from tensorkiln.tracing.specialising import specialise

        function, as_jax = self._function, self._own_options["results"] == "jax"

        def of_leaves(values: list[Any]) -> Any:
            args, kwargs = rejoin(tree.unflatten(values), static)
            return function(*args, **kwargs)

        is_checked = any(_CHECKS(self._jax.config))
        donated = () if is_checked else self._donated_leaves(tree, static)  # A check may need them again.
        found = specialise(of_leaves, self._name, leaves, shapes, donated, as_jax, self._options)
        return (
            found._replace(run=with_checks(found.run, of_leaves, self._name))
            if found and is_checked
            else found
        )

    def _donated_leaves(self, tree: Any, static: Static) -> tuple[int, ...]:
        args, kwargs = rejoin(tree.unflatten(range(tree.num_leaves)), static)
        places = [place for place, *_ in self._donated.split(args, kwargs)[1]]
        chosen = [kwargs[place] if isinstance(place, str) else args[place] for place in places]
        return tuple(self._jax.tree_util.tree_leaves(chosen))


def _named(module: str, name: str) -> object:
    return functools.reduce(lambda x, part: getattr(x, part, None), name.split("."), sys.modules.get(module))


def _restore(function: Function, options: dict[str, Any]) -> Jitted:
    owner = _named("__main__", getattr(function, "__qualname__", "").removesuffix("._twin"))
    return owner if isinstance(owner, Jitted) and owner._twin is function else Jitted(function, **options)
