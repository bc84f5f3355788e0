"""The process in which one engine runs. `worker.Worker` starts it and calls the methods of `Server`."""

import gc
import statistics
import sys
import time
import traceback
from importlib import metadata
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from benchmarks.case import Case
from benchmarks.engines import ENGINES, Engine
from benchmarks.resident import reset_peak, resident

# Compiled once and never timed, so that lazy imports and LLVM's start-up count for no engine.
WARM_UP = """
func.func @main(%x: tensor<19x19xf32>) -> tensor<19xf32> {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %product = stablehlo.dot_general %x, %x, contracting_dims = [1] x [0]
      : (tensor<19x19xf32>, tensor<19x19xf32>) -> tensor<19x19xf32>
  %power = stablehlo.exponential %product : tensor<19x19xf32>
  %sum = stablehlo.reduce(%power init: %zero) applies stablehlo.add across dimensions = [1]
      : (tensor<19x19xf32>, tensor<f32>) -> tensor<19xf32>
  return %sum : tensor<19xf32>
}
"""


class Server:
    has_run = False

    def start(self, name: str, options: dict[str, Any], warm_up: bool) -> float:
        """Returns the seconds that importing and warming up took."""
        start = time.perf_counter()
        self.engine: Engine = ENGINES[name](**options)
        if warm_up:
            if options.get("cache"):  # A hit would leave the compiler's imports to the timed compile.
                ENGINES[name]().compile(WARM_UP, [])
            self.engine.compile(WARM_UP, [])
            self.engine.call([self.engine.place(np.zeros((19, 19), np.float32))])
        return time.perf_counter() - start

    def compile(self, case: Case, fallback: bool = False) -> tuple[float, dict[str, int]]:
        self.case, program = case, case.read_program()
        compile_ = self.engine.compile_fallback if fallback else self.engine.compile
        gc.collect()
        start = time.perf_counter()
        counts = compile_(program, list(case.carried))
        return time.perf_counter() - start, counts

    def run(self) -> tuple[list[np.ndarray], int | None]:
        """The first call: its results, and how far it raised resident memory, where that is known."""
        self.inputs = [self.engine.place(array) for array in self.case.read_inputs()]
        # An engine may reuse memory that it kept from an earlier program, which would go unseen.
        before = None if self.has_run else _reset_peak_memory()
        self.has_run = True
        results = self._call()
        memory = None if before is None else max(0, resident("VmHWM") - before)
        return [self.engine.fetch(result) for result in results], memory

    def time(self, seconds: float) -> float:
        """The median time of the calls that fit in `seconds`, after a fifth of that to refill the caches."""
        settling = self._time_calls(seconds / 5)
        # Caches make no difference to a call that outlasts the round.
        return statistics.median(settling if settling[0] > seconds else self._time_calls(seconds))

    def version(self, package: str) -> str:
        return metadata.version(package)

    def ask(self, method: str, *arguments: Any) -> Any:
        """For an engine with measurements of its own."""
        return getattr(self.engine, method)(*arguments)

    def _time_calls(self, seconds: float) -> list[float]:
        times = []
        start = first = time.perf_counter()
        while not times or start - first < seconds:
            self._call()
            end = time.perf_counter()
            times.append(end - start)
            start = end
        return times

    def _call(self):
        results = self.engine.call(self.inputs)
        for argument, result in self.case.carried.items():
            self.inputs[argument] = results[result]
        return results


def _reset_peak_memory() -> int | None:
    """None without Linux and glibc."""
    try:
        return reset_peak()
    except (AttributeError, OSError):
        return None


def serve(connection: Connection) -> None:
    server = Server()
    while True:
        try:
            method, arguments = connection.recv()
        except EOFError:
            return
        try:
            connection.send((True, getattr(server, method)(*arguments)))
        except Exception as error:
            traceback.print_exc()
            connection.send((False, f"{type(error).__name__}: {error}"))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
