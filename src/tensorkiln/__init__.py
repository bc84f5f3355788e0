"""tensorkiln compiles tensor programs to native code, and runs them.

Each part is imported on first use, so that running a `.kiln` file never loads the compiler.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from tensorkiln.base import forking as _forking  # noqa: F401 (It must be in place before any import below.)
from tensorkiln.base.errors import ArgumentError, CompileError, Error, LoadError, RunError

__all__ = [
    "ArgumentError",
    "CompileError",
    "DeviceArray",
    "Error",
    "Executable",
    "LoadError",
    "RemoteCache",
    "RunError",
    "__version__",
    "compile",
    "enable_jax",
    "extern",
    "jit",
    "load",
]

__version__ = "0.1.0"

_HOMES = {
    "compile": "tensorkiln.pipeline",
    "DeviceArray": "tensorkiln.runtime.device_arrays",
    "Executable": "tensorkiln.runtime.executable",
    "enable_jax": "tensorkiln.tracing.plugin",
    "extern": "tensorkiln.tracing.externs",
    "jit": "tensorkiln.tracing.jit",
    "RemoteCache": "tensorkiln.cache.settings",
    "load": "tensorkiln.runtime.executable",
}

if TYPE_CHECKING:
    from tensorkiln.cache.settings import RemoteCache
    from tensorkiln.pipeline import compile
    from tensorkiln.runtime.device_arrays import DeviceArray
    from tensorkiln.runtime.executable import Executable, load
    from tensorkiln.tracing.externs import extern
    from tensorkiln.tracing.jit import jit
    from tensorkiln.tracing.plugin import enable_jax
else:

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(_HOMES[name]), name)
        return value

    def __dir__():
        return sorted({*globals(), *__all__})
