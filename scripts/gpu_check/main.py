"""Checks tensorkiln's values on this machine's GPU, and then times it beside XLA and PyTorch.

It needs NumPy, ml_dtypes, a C compiler and Python's headers; some cases need SciPy or JAX.
It writes results.json as it goes, and exits with 1 unless every value is right.
"""

import argparse
import json
import math
import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from scripts.gpu_check import BUNDLE, matches, report
from scripts.gpu_check.workers import TaskError, Worker, share_out

# These also pass arrays to and from JAX and PyTorch.
EXCHANGED = ("tanh/30011", "mlp_training/37x101", "matmul/1024")
MANY_CANDIDATES = 24  # Such programs come last: they take long, and one kernel says little about their time.


def candidates(case):
    """Cases with this one's inputs and reference. The first is the default, for their one target."""
    shared = {key: value for key, value in case.items() if key != "candidates"}
    return [
        shared | own | {"name": f"{case['name']}#{number}", "of": case["name"], "targets": case["tuned"]}
        for number, own in enumerate(case.get("candidates", []))
    ]


def build_runtime():
    core = BUNDLE / "tensorkiln" / "runtime" / "core"
    output = core.parent / f"_native{sysconfig.get_config_var('EXT_SUFFIX')}"
    if output.exists():
        return
    headers = [f"-I{sysconfig.get_paths()['include']}", f"-I{np.get_include()}"]
    flags = ["-fPIC", "-std=gnu11", "-O2", "-pthread", "-fvisibility=hidden", *headers]

    def cc(*arguments):
        subprocess.run([*shlex.split(os.environ.get("CC", "cc")), *flags, *arguments], check=True)

    try:
        with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = {source: f"{scratch}/{n}.o" for n, source in enumerate(sorted(core.rglob("*.c")))}
            list(pool.map(lambda source: cc("-c", source, "-o", objects[source]), objects))
            cc("-shared", *objects.values(), "-ldl", "-o", output)
    except (OSError, subprocess.CalledProcessError):
        sys.exit("cannot build the runtime: it needs a C compiler (set CC) and Python's headers")


def find_device(cases, worker, device):
    """By the first case that loads, so that one broken file stops nothing."""
    problem = "no case was compiled"
    for case in [case for case in cases if "failure" not in case][:5]:
        try:
            facts = worker.do("timing.describe", case, device)
        except TaskError as error:
            problem = str(error)
            continue
        if device == "auto" and ":" not in facts["device"]:
            sys.exit(f"no GPU can run the programs; name --device {facts['device']} to go on without one")
        return facts
    sys.exit(problem)


class Visit:
    """The stages of a run. Each does only what `results` lacks, which is what makes it resumable."""

    def __init__(self, options, cases, workers, results, deadline):
        self.options, self.cases, self.workers, self.results = options, cases, workers, results
        self.deadline, self.device = deadline, results.facts["device"]

    def attempt(self, worker, case, task, *arguments):
        """Runs our code. A fault spoils the GPU for its whole process, so the next task gets a new one."""
        try:
            if "failure" in case:
                raise TaskError(f"it did not compile: {case['failure']}")
            news = worker.do(task, case, self.device, *arguments) or {}
            if "wrong" in news:
                problems = news.pop("wrong")
                news |= {"status": "wrong" if problems else "ok", "problems": problems}
        except TaskError as error:
            worker.stop()
            news = {"status": "failed", "problems": [f"{task}: {error}"]}
        self.results.add(case, news)
        if news.get("problems"):
            print(*report.problems(self.results[case]), sep="\n", flush=True)

    def check_values(self):
        def check(worker, case):
            self.attempt(worker, case, "values.check")
            for library in libraries if case["source"] in EXCHANGED else ():
                if self.results[case]["status"] == "ok":
                    self.attempt(worker, case, f"values.exchange_with_{library}")

        unwanted = {"jax": self.options.no_xla, "torch": self.options.no_torch}
        libraries = [name for name in unwanted if not unwanted[name] and find_spec(name)]
        left = [case for case in self.cases if self.results[case]["status"] == "not run"]
        left.sort(key=lambda case: case["kind"] != "narrow")  # They take longest.
        share_out(left, self.workers, check, self.deadline)

    def peers(self, case):
        is_comparable = "quantize" not in case.get("options", {})  # XLA would read the unquantised weights.
        wanted = {"xla": is_comparable and not self.options.no_xla and find_spec("jax")}
        wanted["torch"] = (
            case.get("in_torch") and not self.options.no_torch and find_spec("torch") and find_spec("jax")
        )
        return [peer for peer, is_wanted in wanted.items() if is_wanted]

    def time_peer(self, worker, case, peer, seconds):
        try:
            return worker.do(f"timing.{peer}", case, self.device, seconds)
        except TaskError as error:  # Our own result stands.
            return {f"{peer}_failure": str(error)}

    def take_times(self):
        """The worker that compiled a workload's peers also times it, while all others are idle."""
        groups, homes, failures = {}, {}, {}
        for case in self.cases:
            if (
                "traffic" in case
                and self.results[case]["status"] == "ok"
                and "seconds" not in self.results[case]
            ):
                groups.setdefault(case["source"], []).append(case)

        def prepare(worker, name):
            case = groups[name][0]
            answers = [self.time_peer(worker, case, peer, 0) for peer in self.peers(case)]
            failures[name] = {
                key: text for x in answers for key, text in x.items() if key.endswith("_failure")
            }
            homes[name] = worker

        # Half of the time that is left is kept for timing what has been prepared.
        share_out(groups, self.workers, prepare, (time.monotonic() + self.deadline) / 2)
        if homes and ":" in self.device:
            self.measure_copy(next(iter(groups.values()))[0])
        for name, group in groups.items():
            if name not in homes or time.monotonic() > self.deadline:
                continue
            news = dict(failures[name])
            for peer in self.peers(group[0]):
                if f"{peer}_failure" not in news:
                    news |= self.time_peer(homes[name], group[0], peer, self.options.seconds)
            for case in group:
                self.results.add(case, news)
                self.attempt(homes[name], case, "timing.ours", self.options.seconds)
                if "seconds" in (row := self.results[case]):
                    print(report.line(row, self.results.facts.get("copy_bytes_per_second")), flush=True)

    def try_candidates(self):
        """In turns, so that a limit leaves some timed: each worker checks one case's, then times them."""

        def is_left(case):
            row = self.results[case]
            is_untimed = row["status"] == "ok" and self.options.seconds and "seconds" not in row
            return row["status"] == "not run" or is_untimed

        def check(worker, group):
            with suppress(TaskError):  # The attempts will report it.
                if not worker.do("timing.fits", group[0], self.device):
                    return
            for case in group:
                if self.results[case]["status"] == "not run" and time.monotonic() < self.deadline:
                    self.attempt(worker, case, "values.check")
            checked.extend((worker, case) for case in group if self.results[case]["status"] == "ok")

        groups = [candidates(case) for case in self.cases if self.results[case]["status"] == "ok"]
        groups = [group for group in groups if any(map(is_left, group))]
        groups.sort(key=lambda group: len(group) > MANY_CANDIDATES)
        for start in range(0, len(groups), len(self.workers)):
            checked = []
            share_out(groups[start : start + len(self.workers)], self.workers, check, self.deadline)
            for worker, case in checked:
                if is_left(case) and time.monotonic() < self.deadline:
                    self.attempt(worker, case, "timing.ours", self.options.seconds)

    def measure_copy(self, case):
        try:
            self.results.facts["copy_bytes_per_second"] = self.workers[0].do(
                "timing.copy_speed", case, self.device
            )
        except TaskError as error:
            print(f"cannot time a copy: {error}", flush=True)


def read_options():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("patterns", nargs="*", help="only the cases whose names contain one of these")
    add("--device", default="auto", help="as for tensorkiln.load; auto demands a GPU")
    add("--output", type=Path, default=BUNDLE, help="the folder for results.json")
    add("--resume", action="store_true", help="keep what is there, but for programs that have changed")
    add("--seconds", type=float, default=0.1, help="to time each case for; 0 only checks")
    add("--timeout", type=float, default=60, help="seconds for each step of a case")
    add("--limit", type=float, default=math.inf, help="seconds after which no more is started")
    add("--jobs", type=int, default=min(len(os.sched_getaffinity(0)), 16), help="processes, but for timing")
    add("--no-xla", action="store_true", help="do not time XLA, or exchange arrays with JAX")
    add("--no-torch", action="store_true", help="do not time PyTorch, or exchange arrays with it")
    add("--no-candidates", action="store_true", help="do not try the schedules that the compiler passed over")
    options = parser.parse_intermixed_args()
    cases = [
        x for x in json.loads((BUNDLE / "cases.json").read_text()) if matches(x["name"], options.patterns)
    ]
    if not cases:
        parser.error("no case has such a name")
    return options, cases


def main():
    started, (options, cases) = time.monotonic(), read_options()
    for name, value in {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "OPENBLAS_NUM_THREADS": "1"}.items():
        os.environ.setdefault(name, value)  # The workers share the GPU's memory and the cores.
    build_runtime()
    workers = [Worker(options.timeout) for _ in range(max(options.jobs, 1))]
    try:
        facts = find_device(cases, workers[0], options.device)
        print(f"{facts['target']} on {facts['device']} ({facts['name']})", flush=True)
        others = [] if options.no_candidates else [x for case in cases for x in candidates(case)]
        results = report.Results(options.output, cases + others, facts, options.resume)
        visit = Visit(options, cases, workers, results, started + options.limit)
        visit.check_values()
        rows = [results[case] for case in cases]
        print(
            f"{sum(x['status'] == 'ok' for x in rows)} right after {time.monotonic() - started:.0f} s",
            flush=True,
        )
        if options.seconds:
            visit.take_times()
        if tried := [results[case] for case in others]:
            print(f"Trying other candidates after {time.monotonic() - started:.0f} s", flush=True)
            visit.try_candidates()
            print(report.decisions(tried), flush=True)
        print(f"\n{report.summary(rows, tried, facts)}, in {time.monotonic() - started:.0f} s", flush=True)
    finally:
        with ThreadPoolExecutor(len(workers)) as pool:
            pool.map(Worker.stop, workers)
    sys.exit(any(row["status"] != "ok" for row in rows) or any(row.get("problems") for row in tried))
