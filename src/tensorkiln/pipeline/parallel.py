"""Decides where kernels compile: here, in our own threads and processes, or on the caller's executor."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Executor, Future, as_completed

from tensorkiln.base.errors import CompileError
from tensorkiln.cache.settings import whole_number
from tensorkiln.pipeline import workers
from tensorkiln.pipeline.backends import KernelCode
from tensorkiln.pipeline.jobs import Job, run_message
from tensorkiln.runtime import _native

# A rough fit on one machine. Only their ratio matters.
_START_SECONDS = 0.3  # Of a worker.
_KERNEL_SECONDS = 0.008
_CHARACTER_SECONDS = 15e-6  # Of a kernel's text.
_MOST_JOBS = 16  # A process takes about 100 MB.
_MOST_THREADS = 3  # Beside the caller. A quarter of a job is Python, so more would only wait for each other.


def run_jobs(
    jobs: Sequence[Job], executor: Executor | None, meanwhile: Callable[[], None]
) -> Generator[tuple[Job, KernelCode], None, None]:
    """Yields results as they come. Closing it cancels what has not started.

    This thread calls `meanwhile` once, while its own helpers work if it has any.
    """
    # The largest go out first, so that no worker is left with a long job at the end.
    ordered = sorted(jobs, key=_estimate, reverse=True)
    futures: dict[Job, Future[KernelCode]] = {}
    try:
        if executor is None:
            _hand_out(ordered, futures)
            meanwhile()
            yield from _here(ordered, futures)
        else:
            yield from _on_executor(ordered, futures, executor)
            meanwhile()
    finally:
        for future in futures.values():
            future.cancel()


def _estimate(job: Job) -> float:
    return _KERNEL_SECONDS + _CHARACTER_SECONDS * len(job.kernel.text)


def workers_worth_starting(seconds: float) -> int:
    """Each must find at least as much work left as it took to start."""
    return max(int(seconds / _START_SECONDS) - 1, 0)


def _hand_out(jobs: list[Job], futures: dict[Job, Future[KernelCode]]) -> None:
    helpers = whole_number("TENSORKILN_COMPILE_JOBS", min(_native.usable_processors(), _MOST_JOBS)) - 1
    threads = min(helpers, _MOST_THREADS, len(jobs))
    if (processes := min(helpers, len(jobs) - 1) - threads) > 0:
        workers.POOL.grow(min(processes, workers_worth_starting(sum(map(_estimate, jobs)) / (threads + 1))))
    if threads > 0 or (processes > 0 and workers.POOL.size):
        futures.update((job, workers.POOL.submit(job)) for job in jobs)
        workers.POOL.help_in_threads(threads)


def _here(jobs: list[Job], futures: dict[Job, Future[KernelCode]]) -> Iterator[tuple[Job, KernelCode]]:
    """Helpers take jobs from the front, and this thread from the back. It never waits for one to start."""
    reported = 0
    while len(jobs) > reported:
        job = jobs[-1]
        if job in futures and not futures[job].cancel():
            break
        yield jobs.pop(), job.run()
        while reported < len(jobs) and (first := jobs[reported]) in futures and futures[first].done():
            yield first, _collect(first, futures[first])
            reported += 1
    # A worker that went away may have left a job to nobody.
    unclaimed = [job for job in jobs[reported:] if futures[job].cancel()]
    for job in unclaimed:
        yield job, job.run()
    claimed = {futures[job]: job for job in jobs[reported:] if job not in unclaimed}
    for future in as_completed(claimed):
        yield claimed[future], _collect(claimed[future], future)


def _collect(job: Job, future: Future[KernelCode]) -> KernelCode:
    try:
        return future.result()
    except workers.DeclinedError:
        pass
    return job.run()  # It succeeds here, or fails with its own traceback.


def _on_executor(
    jobs: list[Job], futures: dict[Job, Future[KernelCode]], executor: Executor
) -> Iterator[tuple[Job, KernelCode]]:
    try:
        for job in jobs:
            futures[job] = executor.submit(run_message, job.to_message())
        for job in jobs:
            yield job, futures[job].result()
    except Exception as error:
        cause = error if isinstance(error, CompileError) else f"{type(error).__name__}: {error}"
        raise CompileError(f"the executor could not compile {job}: {cause}") from error
