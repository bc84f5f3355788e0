"""These run twice: through `tk.jit` beside XLA, and through `jax.jit` with JAX_PLATFORMS=tensorkiln."""

import jax
import pytest

import tensorkiln as tk


@pytest.fixture
def jit():
    return jax.jit if "tensorkiln" in jax.devices()[0].client.platform_version else tk.jit
