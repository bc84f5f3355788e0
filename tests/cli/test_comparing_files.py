"""`bench --against`."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tensorkiln as tk

X = np.array([3, 0, 0, 4], np.float32)


def save(path, function, *examples, **options):
    tk.compile(jax.jit(function).lower(*examples or [X]), **options).save(path)


def compared(command, *options):
    np.save("x.npy", X)
    printed = command("bench", "a.kiln", "x.npy", "--against=b.kiln", "--seconds=0", "--json", *options)
    return json.loads(printed)["against"]


def test_each_result_has_its_error(command):
    save("a.kiln", lambda x: {"moved": x.at[1].add(0.5), "place": x.argmin(), "same": x, "void": x / x})
    save("b.kiln", lambda x: {"moved": x, "place": x.argmax(), "same": x, "void": x})
    moved, place, same, void = compared(command)["results"]
    assert moved == {"name": "moved", "relative_error": pytest.approx(0.1), "largest_difference": 0.5}
    assert (place["largest_difference"], same["relative_error"], void["relative_error"]) == (2, 0, None)
    printed = command("bench", "a.kiln", "x.npy", "--against=b.kiln", "--seconds=0")
    assert "moved" in printed and "1.0e-01" in printed


def test_equal_infinities_and_nans_are_no_error(command):
    save("a.kiln", lambda x: jnp.stack([1 / x, x / x]))
    save("b.kiln", lambda x: jnp.stack([1 / x, x / x]))
    assert compared(command)["results"][0]["relative_error"] == 0


def test_the_ratio_is_the_other_time_over_ours(command):
    save("a.kiln", lambda x: x)
    save("b.kiln", lambda x: jax.lax.fori_loop(0, 100_000, lambda _, y: jnp.sin(y), x))
    assert compared(command)["ratio"] > 10


def test_both_start_from_the_same_state(command):
    for path in "a.kiln", "b.kiln":
        save(path, lambda x, total: {"y": total + x, "total": total + x}, X, X, state=["total"])
    np.savez("state.npz", total=X)
    assert compared(command, "--state=state.npz")["results"][0]["relative_error"] == 0


def test_files_that_do_not_match_are_refused(command):
    save("a.kiln", lambda x: x)
    for function, example, complaint in [
        (lambda x: x, X[:2], "b.kiln does not take the same arguments"),
        (lambda x: x[:2], X, "b.kiln does not give results of the same shapes"),
        (lambda x: (x, x), X, "b.kiln does not give results of the same shapes"),
    ]:
        save("b.kiln", function, example)
        command("bench", "a.kiln", "--against=b.kiln", "--seconds=0", fails=complaint)
    command("bench", "a.kiln", "--against=b.kiln", "--trace=b.kiln", fails="would replace the input")
