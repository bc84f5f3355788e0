"""An engine in a process of its own, which is stopped whenever it has nothing to do."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from benchmarks.engines import NEWEST_XLA

ROOT = Path(__file__).parent.parent
# The newest jaxlib needs a newer Python than the oldest that we support, and so an environment of its own.
NEWEST_PYTHON = os.path.abspath(os.environ.get("NEWEST_XLA_PYTHON") or ROOT / ".venv-3.13/bin/python")
LOG_LINES, LOG_WIDTH = 60, 200
# Whether glibc hands a freed result's pages back to the system depends on what the process did earlier, and
# faulting them in again can triple a peer's time. Peers get the good case always; tensorkiln gets no help.
PEER_ENVIRONMENT = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}


def installed(engines: Sequence[str]) -> list[str]:
    """Leaves out the newest XLA, and says so, if its environment is missing."""
    if NEWEST_XLA not in engines or os.path.exists(NEWEST_PYTHON):
        return list(engines)
    print(f"{NEWEST_XLA} is left out: {NEWEST_PYTHON} is missing (see NEWEST_XLA_PYTHON)", file=sys.stderr)
    return [name for name in engines if name != NEWEST_XLA]


class Failure(Exception):
    """An engine gave no answer. `kind` is "failed", "crashed" or "timed out"; `log` is what it printed."""

    def __init__(self, kind: str, message: str, log: str) -> None:
        super().__init__(message)
        self.kind, self.log = kind, log


class Worker:
    """Starts in the background. After a failure, the next request gets a fresh process."""

    def __init__(self, name: str, timeout: float = 120, warm_up: bool = True, **options: Any) -> None:
        self.name, self._timeout, self._start_arguments = name, timeout, (name, options, warm_up)
        self._python = NEWEST_PYTHON if name == NEWEST_XLA else sys.executable
        self.start_up_seconds: float | None = None
        self._spawn()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def wait_until_ready(self) -> None:
        if self._process is None:
            self._spawn()
        if self.start_up_seconds is None:
            self.start_up_seconds = self._receive()

    def request(self, method: str, *arguments: Any) -> Any:
        """Calls a method of `server.Server`."""
        self.wait_until_ready()
        self._signal(signal.SIGCONT)
        with contextlib.suppress(OSError):  # a dead process is reported when its answer is read
            self._connection.send((method, arguments))
        return self._receive()

    def close(self) -> None:
        if self._process is not None:
            self._signal(signal.SIGKILL)
            self._process.wait()
            self._connection.close()
            self._log.close()
            self._process = None

    def _spawn(self) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        self._log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115 (closed with the process)
        with theirs:
            self._process: subprocess.Popen | None = subprocess.Popen(
                [self._python, "-X", "faulthandler", "-m", "benchmarks.server", str(theirs.fileno())],
                cwd=ROOT,
                env=None if self.name.startswith("tensorkiln") else os.environ | PEER_ENVIRONMENT,
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                process_group=0,  # so that signals reach whatever it starts
            )
        self.start_up_seconds = None
        self._connection.send(("start", self._start_arguments))

    def _receive(self) -> Any:
        if not self._connection.poll(self._timeout):
            raise self._fail("timed out", f"no answer in {self._timeout:g} s")
        try:
            succeeded, answer = self._connection.recv()
        except (EOFError, OSError):
            status = self._process.wait()
            raise self._fail(
                "crashed", signal.strsignal(-status) if status < 0 else f"exit {status}"
            ) from None
        if not succeeded:
            raise self._fail("failed", answer)
        self._signal(signal.SIGSTOP)  # its threads must not spin while another engine is timed
        return answer

    def _fail(self, kind: str, message: str) -> Failure:
        self._log.seek(0)
        lines = [line.rstrip()[:LOG_WIDTH] for line in self._log]
        if len(lines) > LOG_LINES:
            lines[LOG_LINES // 4 : -3 * LOG_LINES // 4] = ["..."]
        self.close()
        return Failure(kind, message, "\n".join(lines))

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)
