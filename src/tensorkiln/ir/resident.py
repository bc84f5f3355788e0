"""A loop of a plan as one kernel, where a launch costs more than a small body's work."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from tensorkiln.ir.kernel import Kernel
from tensorkiln.ir.plan import Launch, While, map_steps, walk_steps
from tensorkiln.ir.printing import print_steps


class Span(NamedTuple):
    """Memory from a byte of one of the kernel's buffers on."""

    buffer: int
    start: int

    def __str__(self) -> str:
        return f"buffer{self.buffer}+{self.start}"


@dataclass(frozen=True, eq=False)
class ResidentLoop(Kernel):
    """It has no stages of its own, and its buffers hold bytes. The loop has no copies or exchanges.

    A loop that is not counted may stop early, just after its condition has held: the host must launch it
    again. So no launch runs for ever, and the call can be interrupted.
    """

    loop: While[Span] = field(kw_only=True)

    def parts(self) -> Iterator[Kernel]:
        return (step.kernel for step in walk_steps([self.loop]) if isinstance(step, Launch))

    def with_parts(self, change: Callable[[Kernel], Kernel]) -> ResidentLoop:
        (loop,) = map_steps([self.loop], lambda span: span, change)
        assert isinstance(loop, While)
        return replace(self, loop=loop)

    @cached_property
    def text(self) -> str:
        buffers = (f"  {x.name}: {x.size} bytes" for x in (*self.inputs, *self.outputs))
        parts = dict.fromkeys(f"{kernel.name} = {kernel.text}" for kernel in self.parts())
        return "\n".join([f"resident sizes={self.sizes}", *buffers, *print_steps([self.loop]), *parts])

    @property
    def name(self) -> str:
        return f"loop_{self.fingerprint[:8]}"
