"""Makes tensorkiln JAX's back end, if asked. Every JAX process imports this file, so it is light."""

import os

NAME = "tensorkiln"


def initialize() -> None:
    """JAX calls it before it starts its first back end. It would start all that are registered."""
    import jax

    asked = f"{os.environ.get('JAX_PLATFORMS')},{jax.config.values['jax_platforms']}"
    if NAME in asked.split(","):
        from tensorkiln.tracing.backend import register

        register()


def enable_jax() -> None:
    """Run all later JAX work on tensorkiln, as `JAX_PLATFORMS=tensorkiln` does from the start."""
    from tensorkiln.base.errors import CompileError
    from tensorkiln.base.installing import lacking

    try:
        from tensorkiln.tracing.backend import switch
    except ModuleNotFoundError as error:
        raise CompileError(lacking("tensorkiln.enable_jax", "JAX", "jax")) from error
    switch()
