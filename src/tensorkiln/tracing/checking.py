"""`jax_debug_nans` and `jax_debug_infs` for `tk.jit`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

OfLeaves = Callable[[list[Any]], Any]


def with_checks(run: OfLeaves, function: OfLeaves, name: str) -> OfLeaves:
    """As in JAX, a call with a bad result is repeated op by op, to find the one that made it."""
    settings = {"nan": jax.config.jax_debug_nans, "inf": jax.config.jax_debug_infs}  # type: ignore[attr-defined]

    def checked(leaves: list[Any]) -> Any:
        results = run(list(leaves))
        floats = [np.asarray(x) for x in jax.tree.leaves(results) if jnp.issubdtype(x.dtype, jnp.inexact)]
        for kind, test in (("nan", np.isnan), ("inf", np.isinf)):
            if settings[kind] and any(test(x).any() for x in floats):
                function([x if isinstance(x, jax.Ref) else jnp.asarray(x) for x in leaves])
                raise FloatingPointError(f"invalid value ({kind}) encountered in {name}")
        return results

    return checked
