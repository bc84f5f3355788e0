"""What `.lower` and `.compile` give for a `tk.jit` function."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax

from tensorkiln.base.errors import ArgumentError

if TYPE_CHECKING:
    from tensorkiln.tracing.specialising import Specialised


class Lowered:
    """JAX's own in all but `compile`, which would be XLA's."""

    def __init__(self, lowered: Any, specialise: Callable[[], Specialised]) -> None:
        self._lowered, self._specialise = lowered, specialise

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lowered, name)

    def compile(self, compiler_options: object = None) -> Compiled:
        return Compiled(self._specialise(), self._lowered.in_tree)


class Compiled:
    """As in JAX, a call leaves out the static arguments."""

    def __init__(self, specialised: Specialised, in_tree: Any) -> None:
        self._run, self.executable, self.in_tree = specialised.run, specialised.executable, in_tree

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        leaves, tree = jax.tree_util.tree_flatten((args, kwargs))
        if tree != self.in_tree:
            raise ArgumentError(f"it was compiled for the arguments {self.in_tree}, but got {tree}")
        return self._run(leaves)
