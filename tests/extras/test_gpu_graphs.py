"""What a call asks of a GPU's driver: graphs in place of launches, and few waits."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from jax import lax

import tensorkiln as tk
from tensorkiln.planning import gpu_plans
from tensorkiln.runtime.files import read_artifact
from tests.support.jax_programs import compiled, lower
from tests.support.native import to_bytes
from tests.support.simulation import whole
from tests.support.stand_in import VARIABLES, StandIn

X = whole(6, 6)
on_both = pytest.mark.parametrize("driver", ["cuda", "hip"], indirect=True)


@pytest.fixture
def driver(request, tmp_path, monkeypatch):
    platform = getattr(request, "param", "cuda")
    driver = StandIn(platform, tmp_path, ["sm_90" if platform == "cuda" else "gfx1100"])
    driver["version"] = 60200000 if platform == "hip" else 0
    monkeypatch.setenv(VARIABLES[platform], str(driver.path))
    yield driver
    gc.collect()
    assert (driver.take("complaints"), driver["graphs"]) == ([], 0)


def load(driver, function):
    artifact = read_artifact(compiled(lower(function, X), targets="gpu-sim").to_bytes())
    return tk.load(to_bytes(driver.adopt(artifact)))


def counts(driver, *names):
    calls = driver.take("calls")
    return [sum(name in call for call in calls) for name in names]


def chain(x):
    for _ in range(12):
        x = (x.cumsum(0) + 1) % 5
    return x


@on_both
def test_a_call_that_comes_again_is_one_graph(driver):
    exe = load(driver, chain)
    x, seen = exe.to_device(X), []
    for _ in range(3):
        driver.take("calls")
        np.testing.assert_array_equal(exe(x)[0], chain(X))
        seen.append(counts(driver, "LaunchKernel", "Instantiate", "GraphLaunch", "SetParams"))
    assert seen[0][0] >= 12
    assert seen[1:] == [[0, 1, 1, 0], [0, 0, 1, 0]]


def test_a_graph_is_amended_for_new_arrays_while_its_earlier_runs_are_queued(driver):
    exe = load(driver, chain)
    results = [exe(x)[0] for x in [exe.to_device(X + n) for n in range(9)]]
    graphs, runs, changes = counts(driver, "Instantiate", "GraphLaunch", "SetParams")
    assert graphs <= 3
    assert runs == 6
    assert changes >= 2 * (runs - graphs)
    for n, y in enumerate(results):
        np.testing.assert_array_equal(y, chain(X + n))


@pytest.mark.parametrize("driver", ["hip"], indirect=True)
@pytest.mark.parametrize("version", [50700000, 60200000])
def test_hip_replays_only_the_same_arrays_and_only_if_it_is_new(driver, version):
    driver["version"] = version
    exe = load(driver, chain)
    results = [exe(x)[0] for x in [exe.to_device(X + n) for n in range(9)]]
    assert counts(driver, "Graph") == [0]
    for n, y in enumerate(results):
        np.testing.assert_array_equal(y, chain(X + n))
    for _ in range(3):
        np.testing.assert_array_equal(exe(X)[0], chain(X))
    assert bool(counts(driver, "GraphLaunch")[0]) == (version >= 60200000)


@on_both
def test_threads_share_a_programs_graphs(driver):
    exe = load(driver, chain)
    with ThreadPoolExecutor(4) as pool:
        for n, (y,) in enumerate(pool.map(lambda n: exe(X + n), range(40))):
            np.testing.assert_array_equal(y, chain(X + n))


@pytest.mark.parametrize(
    "call", ["cuGraphCreate", "cuGraphAddKernelNode_v2", "cuGraphInstantiateWithFlags", "cuGraphLaunch"]
)
def test_a_graph_that_fails_is_an_error_and_is_not_kept(driver, call):
    exe = load(driver, chain)
    x = exe.to_device(X)
    exe(x)
    driver.fail(call, 999)
    with pytest.raises(tk.RunError, match=call):
        exe(x)
    assert driver["graphs"] == 0
    driver.fail("", 0)
    for _ in range(3):
        np.testing.assert_array_equal(exe(X)[0], chain(X))


@on_both
@pytest.mark.parametrize("is_small", [True, False])
def test_a_scan_of_a_thousand_trips_waits_only_for_its_result(driver, is_small, monkeypatch):
    monkeypatch.setattr(gpu_plans, "_WORK_OF_A_LAUNCH", 10**6 * is_small)
    exe = load(driver, lambda x: lax.scan(lambda x, _: ((x.T + 1) % 7, None), x, length=1000)[0])
    x = exe.to_device(X)
    np.asarray(exe(x)[0])
    driver.take("calls")
    np.testing.assert_array_equal(exe(x)[0], (X + 1000) % 7)
    waits, launches = counts(driver, "Synchronize", "Launch")
    assert waits == 1
    assert launches <= 8
