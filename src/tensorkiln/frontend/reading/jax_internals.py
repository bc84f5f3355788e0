"""All that we use of JAX's private parts. If one is renamed, these fail rather than guess."""

import functools
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

_WORDS = "_tensorkiln_words"


class LoweringFacts(NamedTuple):
    constants: Sequence[Any]  # Arrays that it passes as leading arguments.
    kept: Collection[int]  # The arguments that the module has, by position, counting those arrays.
    names: Sequence[str] | None  # Of all the function's arguments.


def lowering_facts(lowered: Any) -> LoweringFacts:
    """JAX has no public record of the arguments that a lowering dropped or added."""
    lowering = lowered._lowering
    arguments = lowering.compile_args
    return LoweringFacts(
        lowering.const_args, arguments["kept_var_idx"], arguments["all_args_info"].debug_info.arg_names
    )


def key_shape(dtype: Any) -> tuple[int, ...] | None:
    """The shape of the u32 words in one typed random key, or None for any other type."""
    return tuple(dtype._impl.key_shape) if dtype.name.startswith("key<") else None


def callbacks_of(lowered: Any) -> Sequence[object]:
    """By the `index` of their custom calls."""
    return tuple(lowered._lowering.compile_args["host_callbacks"])


def key_impl(dtype: Any) -> Any:
    return dtype._impl


def key_kind(key: Any) -> tuple[object, ...]:
    """Says as much as its type and shape, which take far longer to get."""
    return id(key._impl), _words_of(key).shape


def _words_of(key: Any) -> Any:
    fields = key.__dict__
    return fields["_base_array"] if "_base_array" in fields else fields[_WORDS]


def key_words(key: Any) -> Any:
    return np.asarray(_words_of(key))


def array_maker(dtype: Any, weak_type: bool) -> Callable[[Any], Any]:
    """Gives what `jax.device_put` would for a NumPy array of that type, in a tenth of its time."""
    import jax
    from jaxlib.xla_client import batched_device_put

    device = jax.local_devices(backend="cpu")[0]
    sharding = jax.sharding.make_single_device_sharding(device)  # type: ignore[no-untyped-call]
    avals: dict[tuple[int, ...], Any] = {}

    def make(array: Any) -> Any:
        if (aval := avals.get(array.shape)) is None:
            aval = avals[array.shape] = jax.core.ShapedArray(array.shape, dtype, weak_type)
        return batched_device_put(aval, sharding, [array], [device], False)

    return make


@functools.cache
def _lazy_key_type() -> type:
    """JAX's own, taught to make a key's JAX array from `_WORDS` when it is first needed.

    Making it takes longer than a whole small call, and most keys only come back to the next call.
    """
    import jax

    make = array_maker(np.dtype(np.uint32), False)
    with jax.ensure_compile_time_eval():
        kind: Any = type(jax.random.wrap_key_data(make(np.zeros(2, np.uint32)), impl="threefry2x32"))
    assert not hasattr(kind, "_base_array"), "JAX's keys have changed"
    kind._base_array = functools.cached_property(lambda key: make(key.__dict__[_WORDS]))
    kind._base_array.__set_name__(kind, "_base_array")
    kind.__getstate__ = lambda key: {"_base_array": key._base_array, **key.__dict__}
    return kind  # type: ignore[no-any-return]


def key_maker(dtype: Any) -> Callable[[Any], Any]:
    """As `jax.random.wrap_key_data`, without its checks."""
    kind, impl = _lazy_key_type(), dtype._impl

    def make(words: Any) -> Any:
        key: Any = object.__new__(kind)
        key.__dict__ = {"_impl": impl, "_consumed": False, _WORDS: words}
        return key

    return make


@functools.cache
def state_readers() -> tuple[Callable[[], bool], Callable[[], Hashable]]:
    """One says if this thread is tracing, and one gives all the settings that bear on a call."""
    from jax._src import config, core

    state, plain, context = core.trace_ctx, core.eval_trace, config.trace_context
    nans, infs, generator = config.debug_nans, config.debug_infs, config.default_prng_impl
    return (lambda: state.trace is not plain), (lambda: (context(), nans.value, infs.value, generator.value))


def clear_with_jax(cache: Any) -> None:
    """Has `jax.clear_caches` call its `cache_clear`, for as long as it lives."""
    from jax._src import util

    util.register_cache(cache, "tensorkiln.jit")


def answer_for_cpu(client: Any) -> None:
    """Callbacks, DLPack and `jax.devices("cpu")` look up this name. XLA's takes it back if it starts too."""
    from jax._src import xla_bridge

    xla_bridge._backends.setdefault("cpu", client)


def has_started(backend: str) -> bool:
    from jax._src import xla_bridge

    return backend in xla_bridge._backends


def allow_export(symbol: str) -> None:
    """`jax.export` refuses calls that XLA may not know, and has no public way to allow one for good."""
    from jax._src.export import _export

    _export._CUSTOM_CALL_TARGETS_GUARANTEED_STABLE.add(symbol)
