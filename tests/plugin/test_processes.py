"""Choosing the plug-in, and what lasts from one run of a script to the next."""

import os
import subprocess
import sys

import pytest

START = """
import sys, jax, jax.numpy as jnp
def is_ours():
    return "tensorkiln" in jax.devices()[0].client.platform_version
def loaded():
    return {name for name in sys.modules if name.startswith(("tensorkiln.", "llvmlite"))}
"""


def run(code, platforms="tensorkiln", **variables):
    environment = {**os.environ, "JAX_PLATFORMS": platforms, **variables}
    done = subprocess.run(
        [sys.executable, "-c", START + code], env=environment, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done


def test_it_does_nothing_until_it_is_called_for():
    code = """
before = jnp.arange(3.0) + 1
assert not is_ours() and len(loaded()) <= 5 and not any("runtime" in name for name in loaded()), loaded()
import tensorkiln as tk
for _ in range(2):
    tk.enable_jax()
    assert is_ours() and (jnp.ones(3) + before).tolist() == [2, 3, 4]
"""
    run(code, platforms="")


@pytest.mark.parametrize("setting", ["jax_platforms", "jax_platform_name"])
def test_a_script_that_chooses_the_cpu_gets_us(setting):
    run(f"jax.config.update({setting!r}, 'cpu'); assert is_ours() and jnp.arange(3).sum() == 3")


def test_xla_may_run_beside_it():
    code = """
(ours,), (xla,) = jax.devices(), jax.devices("cpu")
tiny = jnp.float32(2.0**-140)
assert is_ours() and ours != xla
assert [bool(jax.device_put(tiny, x) * 2.0**100 > 0) for x in (ours, xla)] == [True, False]
"""
    run(code, platforms="tensorkiln,cpu")


def test_the_call_puts_it_before_xla():
    run("assert not is_ours(); import tensorkiln as tk; tk.enable_jax(); assert is_ours()", "cpu,tensorkiln")


def test_asking_for_more_devices_gets_a_warning():
    done = run("assert jax.device_count() == 1", XLA_FLAGS="--xla_force_host_platform_device_count=4")
    assert "tensorkiln has one device" in done.stderr


def test_a_second_run_compiles_nothing(tmp_path):
    code = f"""
jax.config.update("jax_compilation_cache_dir", {str(tmp_path / "jax")!r})
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
show = lambda x: jax.debug.print("{{}}", x.sum(), ordered=True)
step = jax.jit(lambda x: show(x) or jnp.linalg.inv(x), donate_argnums=0)
print(step(x := 2 * jnp.eye(2)).tolist(), x.is_deleted(), "llvmlite" in loaded())
"""
    first, second = (run(code, TENSORKILN_CACHE_DIR=str(tmp_path)) for _ in range(2))
    assert first.stdout == "4.0\n[[0.5, 0.0], [0.0, 0.5]] True True\n"
    assert second.stdout == "4.0\n[[0.5, 0.0], [0.0, 0.5]] True False\n"
    assert first.stderr == second.stderr == ""


def test_ctrl_c_stops_a_loop_and_leaves_jax_working():
    code = """
import os, signal, threading
count = jax.jit(lambda n: jax.lax.while_loop(lambda x: x != n, lambda x: (x + 1) % 10, 0))
interrupt = jax.jit(lambda: jax.debug.callback(lambda: signal.raise_signal(signal.SIGINT), ordered=True))
for attempt in (lambda: count(-1), interrupt) * 2:
    assert count(5) == 5
    if attempt is not interrupt:
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        attempt()
        sys.exit("it went on")
    except KeyboardInterrupt:
        pass
jax.effects_barrier()
"""
    run(code)
