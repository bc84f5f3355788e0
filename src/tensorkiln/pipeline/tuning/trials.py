"""Runs one kernel alone, on made-up data.

A kernel clamps the indices that it reads, and holds no loop that data could prolong, so any data is safe.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator, Sequence
from itertools import cycle
from typing import NamedTuple

import numpy as np

from tensorkiln.artifact.model import Artifact, Constants
from tensorkiln.base.abi import ALIGNMENT
from tensorkiln.base.dtypes import DType
from tensorkiln.base.memory import require_memory
from tensorkiln.base.signature import ArraySpec, EntrySpec, Outline, Signature
from tensorkiln.ir.contents import Array
from tensorkiln.ir.index import Symbol, estimate
from tensorkiln.ir.kernel import Kind
from tensorkiln.ir.plan import Launch, Place, Plan, Space, Step, Switch, While, walk_steps
from tensorkiln.ir.resident import ResidentLoop
from tensorkiln.ir.scalar import Access, Buffer, walk
from tensorkiln.pipeline.backends import KernelCode
from tensorkiln.pipeline.caching import NoCaching
from tensorkiln.pipeline.jobs import Job
from tensorkiln.pipeline.lowering import FamilyPlans
from tensorkiln.pipeline.selection import Selection
from tensorkiln.pipeline.variants import assemble_variants, compile_cpu_hosts
from tensorkiln.runtime.executable import Executable

_TURN_SECONDS = 0.003
_LEAST_CALL_SECONDS = 1e-4  # A call launches a small kernel so often that Python's share vanishes.
_USUAL_TRIPS = 100  # Of a loop that has no count.
_CACHED_BYTES = 1 << 20  # So many weights stay in a core's own cache from one call to the next.
_MOST_COPIED_BYTES = 128 << 20
_MOST_COPIES = 64
_SAMPLE = 10007
_REMEMBER = NoCaching(False).remember  # Candidates would only crowd the cache.


class Use(NamedTuple):
    """How a program uses a kernel."""

    launches: int  # In a call.
    fixed: frozenset[Buffer]  # Its inputs that are the program's arguments and constants.
    fixed_bytes: int  # Of all such data that the program reads before it returns to that launch.


def uses_in(steps: Sequence[Step[Place]], trips: int = 1) -> Iterator[tuple[str, Use]]:
    """By the kernel's fingerprint, once for each launch."""
    launches = (x for x in walk_steps(steps) if isinstance(x, Launch))
    fixed_bytes = sum(map(_nbytes, {at: x for launch in launches for at, x in _fixed(launch)}.values()))
    for step in steps:
        if isinstance(step, Launch):
            yield step.kernel.fingerprint, Use(trips, frozenset(x for _, x in _fixed(step)), fixed_bytes)
        elif isinstance(step, While):
            count = _USUAL_TRIPS if step.trips is None else estimate(step.trips)
            yield from uses_in((*step.condition, *step.body), trips * count)
        elif isinstance(step, Switch):
            yield from uses_in([x for branch in step.branches for x in branch], trips)


def _fixed(launch: Launch[Place]) -> list[tuple[Place, Buffer]]:
    pairs = zip(launch.inputs, launch.kernel.inputs, strict=True)
    return [(place, x) for place, x in pairs if place.space in (Space.ARGUMENT, Space.CONSTANT)]


def _nbytes(buffer: Buffer) -> int:
    return estimate(buffer.size) * buffer.dtype.itemsize


def can_be_timed(job: Job) -> bool:
    """Not if users' code would run, or if sizes, keys, indices or a loop's state decide its time."""
    kernel = job.kernel
    if isinstance(kernel, ResidentLoop):
        return False
    if job.user or kernel.sizes or any(stage.kind in (Kind.SORT, Kind.SCATTER) for stage in kernel.stages):
        return False
    nodes = walk(root for stage in kernel.stages for root in stage.expressions())
    offsets = walk(offset for x in nodes if isinstance(x.op, Access) for offset in x.operands)
    for_each_row = kernel.temporaries if kernel.axes else ()
    loads = (x.op for x in offsets if isinstance(x.op, Access))
    return all(isinstance(x.index, int) and x.buffer not in for_each_row for x in loads)


class Entrant(NamedTuple):
    job: Job
    code: KernelCode
    executable: Executable


class Trial:
    """A program that launches the kernel a given number of times, and arrays for all its candidates."""

    def __init__(self, job: Job, use: Use) -> None:
        kernel, inputs, outputs = job.kernel, job.kernel.inputs, job.kernel.outputs
        read = tuple(Place(Space.ARGUMENT, n, n) for n in range(len(inputs)))
        written = tuple(Place(Space.RESULT, n, len(inputs) + n) for n in range(len(outputs)))
        loop = While((), None, (Launch(kernel, read, written, (), True),), trips=Symbol(0).value)
        plan = Plan(len(inputs) + 1, 1, (loop,), 0, (), 0, ((),) * len(outputs), (), ())
        count = ArraySpec(DType.BOOL, (None, 0))
        signature = Signature("main", (*map(_spec, inputs), count), tuple(map(_spec, outputs)))
        self._outline, self._plans = Outline((EntrySpec(signature),)), {job.target: FamilyPlans((plan,), ())}
        self._hosts = compile_cpu_hosts(self._plans, _REMEMBER)

        # Weights that the program would have evicted must not be found in the cache here either.
        evicted = sum(map(_nbytes, use.fixed)) if use.fixed_bytes > _CACHED_BYTES else 0
        wanted = min(use.fixed_bytes, _MOST_COPIED_BYTES) // evicted if evicted else 1
        copies = min(max(wanted, 1), _MOST_COPIES)
        needed = sum(map(_nbytes, (*inputs, *outputs))) + (copies - 1) * evicted
        require_memory(2 * needed, "timing a kernel")  # An array is made twice, and kernels have temporaries.
        shared = {x: _made_up(x) for x in inputs if x not in use.fixed}
        sets = [[shared[x] if x in shared else _made_up(x) for x in inputs] for _ in range(copies)]
        self._inputs, self._outputs = cycle(sets), tuple(map(_made_up, outputs))
        self._most_trips = 1 if copies > 1 else 1 << 12

    def enter(self, job: Job, code: KernelCode) -> Entrant:
        codes = {job.target: {job.kernel.fingerprint: code}}
        selection = Selection((job.target,), ())
        variants = assemble_variants(self._plans, selection, self._hosts, codes, lambda _: (), _REMEMBER)
        artifact = Artifact(self._outline, "", Constants(0, ()), variants, job.options.ftz)
        entrant = Entrant(job, code, Executable(artifact, device="cpu"))
        self._call(entrant, 1)  # It loads, and its pages are touched.
        return entrant

    def turn(self, entrant: Entrant) -> float:
        """The seconds of a launch."""
        trips, times, end = 1, list[float](), time.perf_counter() + _TURN_SECONDS
        while not times or time.perf_counter() < end:
            seconds = self._call(entrant, trips)
            if seconds < _LEAST_CALL_SECONDS and trips < self._most_trips:
                trips, times = 4 * trips, []
            else:
                times.append(seconds / trips)
        return statistics.median_low(times)

    def _call(self, entrant: Entrant, trips: int) -> float:
        inputs, count = next(self._inputs), np.empty((trips, 0), bool)
        start = time.perf_counter()
        entrant.executable(*inputs, count, out=self._outputs)
        return time.perf_counter() - start


def _spec(buffer: Buffer) -> ArraySpec:
    return ArraySpec(DType.U8, (_nbytes(buffer),))


def _made_up(buffer: Buffer) -> Array:
    """As bytes, aligned like the runtime's. Integers may be positions or packed floats, so they are zero."""
    memory = np.empty(_nbytes(buffer) + ALIGNMENT, np.uint8)
    data = memory[-memory.ctypes.data % ALIGNMENT :][: _nbytes(buffer)]
    sample = np.random.default_rng(0).uniform(-0.5, 0.5, _SAMPLE) * buffer.dtype.is_float
    data[:] = np.resize(sample.astype(buffer.dtype.numpy).view(np.uint8), data.size)
    return data
