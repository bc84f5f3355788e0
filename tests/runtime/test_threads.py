import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.runtime import cpu
from tests.support.native import CORE, cc, f32, i64, program, run_python, save

COUNT_TASKS = """static void count(const void *closure, int64_t begin, int64_t end, int64_t worker) {
                   for (int64_t i = begin; i < end; i++) ((int64_t *)closure)[i]++;
                 }"""
# No task ends until all have begun, so this returns only if every thread really takes part.
# Each is long enough to be worth a thread.
MEET = """static void meet(const void *closure, int64_t begin, int64_t end, int64_t worker) {
            void *const *b = closure;
            for (volatile int i = 0; i < 100000; i++) continue;
            ((int64_t *)b[2])[begin] = worker;
            ((float *)b[3])[begin] = ((float *)b[1])[0] * ((float *)b[1])[1];
            __atomic_fetch_sub((int64_t *)b[4], 1, __ATOMIC_SEQ_CST);
            while (__atomic_load_n((int64_t *)b[4], __ATOMIC_SEQ_CST)) continue;
          }"""


def counter():
    main = """for (int64_t i = 0; i < sizes[0]; i++) ((int64_t *)b[1])[i] = 0;
              for (int i = 0; i < 100; i++) c->api->launch(c, count, b[1], sizes[0])"""
    return program([i64(None)], [i64(None)], main, "*result_sizes = *sizes", COUNT_TASKS)


def meeting(ftz=False):
    """Three threads each report their number, and the product of two floats."""
    main = "*(int64_t *)b[4] = 3; c->api->launch(c, meet, b, 3)"
    return program([i64(), f32(2)], [i64(3), f32(3), i64()], main, prelude=MEET, ftz=ftz)


@pytest.mark.parametrize("threads", [1, 2, 3, 8, 67])
def test_every_task_runs_once(threads):
    executable = tk.Executable(counter(), threads=threads)
    for count in (0, 1, 2, 3, 7, 31, 33, 64, 257, 10_001):
        assert executable(np.zeros(count, np.int64))[0].tolist() == [100] * count


def test_calls_from_several_threads_do_not_mix():
    executable = tk.Executable(counter(), threads=3)
    sizes = range(1000, 1200)
    with ThreadPoolExecutor(4) as callers:
        sums = callers.map(lambda size: executable(np.zeros(size, np.int64))[0].sum(), sizes)
    assert list(sums) == [100 * size for size in sizes]


@pytest.mark.parametrize("size", [(256 << 10) - 1, 256 << 10, 3_000_001])
def test_large_copies_are_exact(size):
    main = "c->api->copy(c, b[2], b[1], *(int64_t *)b[0])"
    copy = tk.Executable(program([i64(), i64(400_000)], [i64(400_000)], main), threads=3)
    source, out = np.random.default_rng(0).integers(1 << 62, size=400_000), np.zeros(400_000, np.int64)
    copy(size, source, out=out)
    assert out.tobytes() == source.tobytes()[:size].ljust(out.nbytes, b"\0")


def test_workers_take_part_after_parking_and_after_a_fork(tmp_path):
    save(meeting(), tmp_path / "m.kiln")
    script = """
        import os, signal, sys, time, numpy as np, tensorkiln as tk
        executable = tk.load(sys.argv[1], threads=3)
        def meet():
            signal.alarm(60)
            assert sorted(executable(0, np.ones(2, "f"))[0]) == [0, 1, 2]
        meet(), time.sleep(0.1), meet()
        child = os.fork()
        meet()
        if child:
            print(os.waitpid(child, 0)[1])
    """
    assert run_python(script, tmp_path / "m.kiln") == "0"


def test_a_child_has_the_whole_pool_though_its_parent_was_in_a_call(tmp_path):
    save(meeting(), tmp_path / "meet.kiln")
    save(counter(), tmp_path / "count.kiln")
    script = """
        import os, signal, sys, threading, numpy as np, tensorkiln as tk
        meet, count = (tk.load(path, threads=3) for path in sys.argv[1:])
        def keep_calling():
            while True: count(np.zeros(100_000, np.int64))
        for _ in range(2): threading.Thread(target=keep_calling, daemon=True).start()
        for _ in range(10):
            count(np.zeros(100_000, np.int64))
            if not (child := os.fork()):
                signal.alarm(60)
                os._exit(sorted(meet(0, np.ones(2, "f"))[0]) != [0, 1, 2])
            assert os.waitpid(child, 0)[1] == 0
        os._exit(0)
    """
    run_python(script, tmp_path / "meet.kiln", tmp_path / "count.kiln")


def test_two_callers_at_once_each_get_workers(tmp_path):
    """Once both are in the pool, a task of either ends only when all tasks of both have begun."""
    prelude = """static void nothing(const void *closure, int64_t begin, int64_t end, int64_t worker) {}
                 static void meet(int64_t *arrived, int64_t all) {
                   __atomic_fetch_add(arrived, 1, __ATOMIC_SEQ_CST);
                   while (__atomic_load_n(arrived, __ATOMIC_SEQ_CST) < all) continue;
                 }
                 static void task(const void *closure, int64_t begin, int64_t end, int64_t worker) {
                   void *const *b = closure;
                   ((int64_t *)b[1])[begin] = worker;
                   meet((int64_t *)b[0] + 1, 8);
                 }"""
    main = """c->api->launch(c, nothing, b, 2);
              meet(b[0], 2);
              c->api->launch(c, task, b, 4);
              meet((int64_t *)b[0] + 2, 2)"""
    save(program([i64(3)], [i64(4)], main, prelude=prelude), tmp_path / "m.kiln")
    script = """
        import signal, sys, numpy as np, tensorkiln as tk
        from concurrent.futures import ThreadPoolExecutor
        signal.alarm(60)
        executable, arrived = tk.load(sys.argv[1], threads=8), np.zeros(3, np.int64)
        with ThreadPoolExecutor(2) as callers:
            print([sorted(x.tolist()) for x, in callers.map(executable, [arrived] * 2)])
    """
    assert run_python(script, tmp_path / "m.kiln") == "[[0, 1, 2, 3], [0, 1, 2, 3]]"


def test_tiny_tasks_come_to_be_left_to_the_caller():
    """Only the caller, alone, gets all the tasks in one piece."""
    prelude = """static void note(const void *closure, int64_t begin, int64_t end, int64_t worker) {
                   if (end - begin == 64) ++*(int64_t *)closure;
                 }"""
    main = "*(int64_t *)b[0] = 0; for (int i = 0; i < 10000; i++) c->api->launch(c, note, b[0], 64)"
    assert tk.Executable(program([], [i64()], main, prelude=prelude), threads=64)()[0] > 0


def test_the_floating_point_mode_is_set_on_every_thread_and_restored(tmp_path):
    save(meeting(), tmp_path / "exact.kiln")
    save(meeting(ftz=True), tmp_path / "ftz.kiln")
    script = """
        import ctypes, platform, sys, numpy as np, tensorkiln as tk
        exact, ftz = (tk.load(path, threads=3) for path in sys.argv[1:])
        tiny = np.array([2.0**-140, 0.5], "f")
        for executable, product in [(ftz, 0), (exact, 2.0**-141), (ftz, 0)]:
            assert executable(0, tiny)[1].tolist() == [product] * 3
            assert float(tiny[0] * tiny[1]) == 2.0**-141

        pair = np.array([1 + 2.0**-23] * 2, "f")
        nearest = pair[0] * pair[1]
        ctypes.CDLL("libm.so.6").fesetround({"x86_64": 0x800, "aarch64": 0x400000}[platform.machine()])
        assert (exact(0, pair)[1] == nearest).all()
        assert pair[0] * pair[1] > nearest
    """
    run_python(script, tmp_path / "exact.kiln", tmp_path / "ftz.kiln")


def test_a_call_releases_the_gil_and_ctrl_c_stops_it(tmp_path):
    main = "*(volatile int64_t *)b[1] = 1; while (*(int64_t *)b[0]) if (c->api->poll(c)) return 1"
    save(program([i64()], [i64()], main), tmp_path / "m.kiln")
    script = """
        import os, signal, sys, threading, numpy as np, tensorkiln as tk
        signal.signal(signal.SIGINT, signal.default_int_handler)
        executable, started = tk.load(sys.argv[1]), np.array(0)
        def interrupt():
            while not started: pass
            os.kill(os.getpid(), signal.SIGINT)
        threading.Thread(target=interrupt).start()
        try:
            executable(1, out=started)
        except KeyboardInterrupt:
            print("stopped", executable(0)[0])
    """
    assert run_python(script, tmp_path / "m.kiln") == "stopped 1"


def test_a_failure_that_is_not_the_arguments_is_a_run_error():
    with pytest.raises(tk.RunError, match="failed with status 9"):
        tk.Executable(program([], [], "return 9"))()


def test_the_thread_count_follows_the_option_then_the_environment_then_affinity(monkeypatch):
    seen = program([], [i64()], "*(int64_t *)b[0] = c->threads")
    monkeypatch.setenv("TENSORKILN_THREADS", " 5")
    assert (tk.Executable(seen, threads=3)(), tk.Executable(seen)()) == ((3,), (5,))
    monkeypatch.delenv("TENSORKILN_THREADS")
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        assert tk.Executable(seen)() == (1,)
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize("value", ["0", "-1", "two", "1.5", "99999"])
def test_a_wrong_thread_count_is_refused(monkeypatch, value):
    monkeypatch.setenv("TENSORKILN_THREADS", value)
    with pytest.raises(tk.Error, match="TENSORKILN_THREADS must be a whole number"):
        cpu.thread_count()


@pytest.fixture(scope="module")
def core_driver(tmp_path_factory):
    """The C core, built with no Python."""
    output = tmp_path_factory.mktemp("core") / "driver"
    sources = [*CORE.glob("*.c"), CORE / "file" / "crc.c"]
    cc(
        "-Wall",
        "-Werror",
        Path(__file__).with_name("core_driver.c"),
        *sources,
        "-pthread",
        "-ldl",
        "-o",
        output,
    )
    return output


def test_the_pool_holds_under_stress(core_driver):
    subprocess.run([core_driver], check=True, timeout=120)


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, "-1 -1"),
        ("0::/", {"cpu.max": "150000 100000", "memory.max": "4096"}, "2 4096"),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "300000 100000"}, "3 -1"),
        (
            "3:cpuset:/\n2:cpu,cpuacct:/a",
            {"cpu/a/cpu.cfs_quota_us": "5", "cpu/a/cpu.cfs_period_us": "10"},
            "1 -1",
        ),
        ("2:cpu:/unseen", {"cpu/cpu.cfs_quota_us": "40", "cpu/cpu.cfs_period_us": "10"}, "4 -1"),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "10"}, "-1 -1"),
        ("4:memory:/a", {"memory/a/memory.limit_in_bytes": "8192"}, "-1 8192"),
    ],
)
def test_control_group_limits_are_read(core_driver, tmp_path, groups, files, expected):
    tree = {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in tree.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert subprocess.check_output([core_driver, tmp_path], text=True).strip() == expected
