"""Makes worker processes take part in a compile, however small it is."""

import threading

from tensorkiln.pipeline import parallel, workers
from tensorkiln.pipeline.jobs import Job


def insist_on_workers(set_attribute=setattr):
    """This process holds back until a worker has finished a job. Returns the futures, as they come."""
    pool, futures, one_is_done = workers.Pool(), [], threading.Event()

    def submit(job, submit=pool.submit):
        futures.append(submit(job))
        futures[-1].add_done_callback(lambda future: future.cancelled() or one_is_done.set())
        return futures[-1]

    def run(job, run=Job.run):
        assert one_is_done.wait(120)
        return run(job)

    pool.submit = submit
    set_attribute(workers, "POOL", pool)
    set_attribute(parallel, "workers_worth_starting", lambda seconds: 1)
    set_attribute(parallel, "_MOST_THREADS", 0)
    set_attribute(Job, "run", run)
    return futures


def done_by_workers(futures):
    return sum(not future.cancelled() and future.exception() is None for future in futures)
