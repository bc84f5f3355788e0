"""One kernel to compile for one target, here or in another process."""

from __future__ import annotations

import pickle
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from tensorkiln.base.errors import CompileError
from tensorkiln.base.options import Options
from tensorkiln.ir.kernel import Kernel, Stage
from tensorkiln.ir.resident import ResidentLoop
from tensorkiln.ir.scalar import Expr, walk
from tensorkiln.pipeline import keys
from tensorkiln.pipeline.backends import KernelCode, Lowered, Target, compile_text, lower_kernel
from tensorkiln.schedule.choosing import Pins

if TYPE_CHECKING:
    from tensorkiln.linking.finishing import UserCode


@dataclass(frozen=True, eq=False)
class Job:
    kernel: Kernel
    target: Target
    options: Options
    user: UserCode | None = None
    pins: Pins = ()  # Choices to take instead of the cost model's.

    def __str__(self) -> str:
        return f"kernel {self.kernel.name} for {self.target.name}"

    def lower(self) -> Lowered:
        return lower_kernel(_canonical(self.kernel), self.target, self.options, self.pins)

    def run(self) -> KernelCode:
        """It may run in another process, so it reads nothing but its fields."""
        from tensorkiln.toolchain.llvm import LOCK

        with LOCK:  # Threads take turns in Python. Otherwise each call of LLVM would wait to regain the GIL.
            _, text, launch, _ = self.lower()
        return KernelCode(compile_text(text, self.kernel, self.target, self.user), launch)

    def to_message(self) -> bytes:
        """Plain bytes, so that no executor looks inside."""
        # Listed operands first, each node finds its operands already pickled, and nothing recurses.
        parts = self.kernel.parts() if isinstance(self.kernel, ResidentLoop) else [self.kernel]
        nodes = walk(root for part in parts for stage in part.stages for root in stage.expressions())
        return pickle.dumps((keys.context(self.target, self.options), nodes, self))


def run_message(message: bytes) -> KernelCode:
    """What another process calls."""
    contents: tuple[dict[str, str], list[Expr], Job] = pickle.loads(message)
    context, _, job = contents
    here = keys.context(job.target, job.options)
    if differing := [name for name in context | here if context.get(name) != here.get(name)]:
        raise CompileError(
            f"the worker's installation differs from this one in: {', '.join(differing)}; "
            "install the same versions of tensorkiln and its tools on both"
        )
    return job.run()


def _canonical(kernel: Kernel) -> Kernel:
    """Equal text must give equal code, and the text does not say which equal nodes are shared."""
    if isinstance(kernel, ResidentLoop):
        return kernel.with_parts(_canonical)
    return replace(kernel, stages=tuple(map(_with_equal_nodes_shared, kernel.stages)))


def _with_equal_nodes_shared(stage: Stage) -> Stage:
    by_content: dict[tuple[Any, ...], Expr] = {}
    new: dict[Expr, Expr] = {}
    for node in walk(stage.expressions()):
        content = (node.op, node.dtype, tuple(new[operand] for operand in node.operands))
        new[node] = by_content.setdefault(content, Expr(*content))
    return stage.with_expressions(new.__getitem__)
