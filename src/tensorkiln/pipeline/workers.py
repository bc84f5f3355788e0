"""Threads and processes that compile kernels. The latter stay a while, in case another compile follows.

`multiprocessing` would run the main script again, or fork a process that has threads, and it
refuses daemons. So each worker is a fresh interpreter, which one thread here feeds.
"""

from __future__ import annotations

import importlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING

from tensorkiln.base.errors import CompileError
from tensorkiln.base.installing import PACKAGE_HOME
from tensorkiln.pipeline.backends import KernelCode
from tensorkiln.pipeline.jobs import Job, run_message

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

_IDLE_SECONDS = 10.0
_START_SECONDS = 60.0
# Ctrl-C reaches the whole group of processes, and is the parent's to handle.
_SCRIPT = """
import sys
sys.path[:] = sys.argv[1:]
import signal
signal.signal(signal.SIGINT, signal.SIG_IGN)
from tensorkiln.pipeline.workers import serve
serve()
"""


class DeclinedError(Exception):
    """The job raised an exception in the worker, which lives on."""


def serve() -> None:
    """A worker's whole life. Its standard input is a socket, and it ends when that closes."""
    from multiprocessing.connection import Connection

    for name in ("codegen.procedures", "ir.verifying", "schedule.cpu.kernels", "toolchain.llvm"):
        importlib.import_module(f"tensorkiln.{name}")
    with suppress(EOFError, OSError), Connection(0) as connection:
        connection.send_bytes(b"ready")
        while True:
            message = connection.recv_bytes()
            try:
                answer = pickle.dumps(run_message(message))
            except Exception:
                answer = b""
            connection.send_bytes(answer)


class Pool:
    def __init__(self) -> None:
        self._connections: set[Connection] = set()
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        for connection in self._connections:  # The workers belong to the parent.
            with suppress(OSError):
                connection.close()
        self._connections = set()
        self._lock = threading.Lock()
        self._queue: queue.SimpleQueue[tuple[Job, Future[KernelCode]]] = queue.SimpleQueue()
        # An application that embeds Python may name itself as the executable.
        self._can_start = "python" in Path(sys.executable or "").name and not hasattr(sys, "frozen")
        self.size = 0

    def grow(self, size: int) -> None:
        with self._lock, suppress(RuntimeError):  # There may be no thread to be had.
            while self._can_start and self.size < size:
                threading.Thread(target=self._keep_worker, name="tensorkiln-worker", daemon=True).start()
                self.size += 1

    def submit(self, job: Job) -> Future[KernelCode]:
        """No worker need ever take it: the caller cancels it and does it, unless it is running."""
        future: Future[KernelCode] = Future()
        self._queue.put((job, future))
        return future

    def help_in_threads(self, count: int) -> None:
        """Starts threads that do the waiting jobs in this process, and end when there are none."""
        with suppress(RuntimeError):
            for _ in range(count):
                threading.Thread(target=self._do_waiting_jobs, name="tensorkiln-compiler").start()

    def _do_waiting_jobs(self) -> None:
        with suppress(queue.Empty):
            while True:
                job, future = self._queue.get_nowait()
                if future.set_running_or_notify_cancel():
                    try:
                        future.set_result(job.run())
                    except BaseException:
                        future.set_exception(DeclinedError())

    def _keep_worker(self) -> None:
        from multiprocessing.connection import Pipe

        has_started = False
        try:
            ours, theirs = Pipe()
            self._connections.add(ours)
            with suppress(EOFError), ours, theirs, tempfile.TemporaryFile() as log:
                process = subprocess.Popen(
                    [sys.executable, "-S", "-c", _SCRIPT, PACKAGE_HOME, *map(str, sys.path)],
                    stdin=theirs.fileno(),
                    stdout=log,
                    stderr=log,
                    env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
                )
                theirs.close()
                try:
                    has_started = ours.poll(_START_SECONDS) and ours.recv_bytes() == b"ready"
                    while has_started and self._feed(process, ours, log):
                        pass
                finally:
                    process.kill()
                    process.wait()
        except OSError:
            pass  # The caller does the work.
        finally:
            with self._lock:
                self._connections = {each for each in self._connections if not each.closed}
                self._can_start &= has_started
                self.size -= 1
                with suppress(queue.Empty):
                    while not self.size:  # Let go of the kernels.
                        self._queue.get_nowait()

    def _feed(self, process: subprocess.Popen[bytes], connection: Connection, log: IO[bytes]) -> bool:
        """Have one job done. Returns whether the worker should stay."""
        try:
            job, future = self._queue.get(timeout=_IDLE_SECONDS)
        except queue.Empty:
            return False
        if process.poll() is not None:  # It died idle, which is no kernel's fault.
            return False
        if not future.set_running_or_notify_cancel():
            return True
        try:
            connection.send_bytes(job.to_message())
            answer = connection.recv_bytes()
        except (EOFError, OSError):
            future.set_exception(CompileError(f"a worker died while compiling {job}: {_cause(process, log)}"))
            return False
        except Exception:
            answer = b""
        try:
            future.set_result(pickle.loads(answer))
        except Exception:
            future.set_exception(DeclinedError())
        return True


def _cause(process: subprocess.Popen[bytes], log: IO[bytes]) -> str:
    process.kill()
    status = process.wait()
    cause = f"signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exit status {status}"
    with suppress(OSError):
        log.seek(0)
        cause += f"\n{log.read()[-1000:].decode(errors='replace')}"
    return cause.strip()


POOL = Pool()
