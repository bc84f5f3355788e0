"""What `.trace`, `.lower` and `.compile` give for a `tk.jit` function."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax

from tensorkiln.artifact.work import evaluate
from tensorkiln.base.errors import ArgumentError
from tensorkiln.tracing.leaves import kind_of

if TYPE_CHECKING:
    from tensorkiln.artifact.model import Artifact
    from tensorkiln.tracing.specialising import Specialised


def total_work(artifact: Artifact) -> tuple[int, int]:
    """Operations and bytes moved, counting each kernel once. Its sizes must be fixed."""
    work = artifact.variants[0].entries[0].work
    return sum(evaluate(x.operations or 0, ()) for x in work), sum(evaluate(x.nbytes or 0, ()) for x in work)


class _Stage:
    """JAX's own in all but the way to the next stage, which would lead to XLA."""

    def __init__(self, stage: Any, specialise: Callable[[], Specialised]) -> None:
        self._stage, self._specialise = stage, specialise

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_stage"), name)  # A copy starts without one.


class Traced(_Stage):
    def lower(self, *, lowering_platforms: tuple[str, ...] | None = None, **options: Any) -> Lowered:
        lowered = self._stage.lower(lowering_platforms=lowering_platforms or ("cpu",), **options)
        return Lowered(lowered, self._specialise)


class Lowered(_Stage):
    def compile(self, compiler_options: object = None) -> Compiled:
        return Compiled(self._specialise(), self._stage)


class Compiled:
    """As in JAX, a call leaves out the static arguments."""

    def __init__(self, specialised: Specialised, lowered: Any) -> None:
        self._run, self.executable = specialised.run, specialised.executable
        self.in_tree, self.args_info, self.as_text = lowered.in_tree, lowered.args_info, lowered.as_text
        self.out_tree, self.out_info = lowered.out_tree, lowered.out_info
        self._accepted: set[tuple[object, ...]] = set()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        leaves, tree = jax.tree_util.tree_flatten((args, kwargs))
        if tree != self.in_tree:
            raise ArgumentError(f"it was compiled for the arguments {self.in_tree}, but got {tree}")
        if (kinds := tuple(map(kind_of, leaves))) not in self._accepted:
            self._check_types(leaves)
            self._accepted.add(kinds)
        return self._run(leaves)

    def cost_analysis(self) -> dict[str, float] | None:
        """None if sizes vary."""
        if any(None in x.shape for x in self.executable.signature.arguments if x.shape):
            return None
        operations, moved = total_work(self.executable._program.artifact)
        return {"flops": float(operations), "bytes accessed": float(moved)}

    def _check_types(self, leaves: list[Any]) -> None:
        """A run would convert them. The executable checks their shapes."""
        for number, (leaf, wanted) in enumerate(zip(leaves, jax.tree.leaves(self.args_info), strict=True)):
            if isinstance(leaf, jax.core.Tracer):
                raise ArgumentError("a compiled function cannot be transformed; use the jitted one")
            if (found := jax.typeof(leaf).dtype) != wanted.dtype:
                raise ArgumentError(f"argument {number} was compiled as {wanted.dtype}, but is {found}")
