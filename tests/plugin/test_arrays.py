"""JAX's arrays and calls on the plug-in. `make test` runs this folder with JAX_PLATFORMS=tensorkiln."""

import gc
import pickle
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax.experimental import serialize_executable

import tensorkiln.runtime.cpu

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


def aligned(count):
    memory = np.arange(count + 16, dtype=np.float32)
    return memory[-memory.ctypes.data % 64 // 4 :][:count]


def test_it_is_the_only_back_end_and_answers_for_the_cpu():
    (device,) = jax.devices()
    assert "tensorkiln" in device.client.platform_version
    assert jax.devices("cpu") == jax.devices("tensorkiln") == [device]
    assert jnp.ones(2).devices() == {device}


def test_our_arithmetic_is_what_runs():
    tiny = jnp.float32(2.0**-140)  # XLA flushes it to zero.
    assert np.asarray(tiny + tiny).view(np.uint32) == 1 << 10


def test_transformations_and_keys():
    slopes = jax.jit(jax.vmap(jax.grad(lambda x: jnp.sin(x).sum())))(X)
    np.testing.assert_allclose(slopes, np.cos(X), atol=1e-6)
    assert jax.random.key_data(jax.random.split(jax.random.key(0))[1]).tolist() == [928981903, 3453687069]


@pytest.mark.parametrize(
    "dtype", [bool, np.int8, np.uint16, np.float64, np.complex128, ml_dtypes.bfloat16, ml_dtypes.int4]
)
@pytest.mark.parametrize("view", [..., np.s_[:, ::-1], np.s_[1, :, 1], np.s_[:, :0], np.s_[0, 0, 0, ...]])
def test_arrays_of_any_type_and_strides_go_there_and_back(dtype, view):
    with jax.enable_x64(True):
        for x in ((X % 7).astype(dtype)[view], (X % 7).astype(dtype)[view].T):
            np.testing.assert_array_equal(np.asarray(jax.device_put(x)), x, strict=True)
            np.testing.assert_array_equal(np.asarray(jax.jit(jnp.transpose)(x)), x.T, strict=True)


def test_numpy_and_dlpack_need_no_copy():
    x = aligned(64)
    for array in (jax.device_put(x), jnp.from_dlpack(x)):
        assert array.unsafe_buffer_pointer() == x.ctypes.data
    y = jnp.asarray(X) + 1
    assert np.asarray(y).ctypes.data == np.from_dlpack(y).ctypes.data == y.unsafe_buffer_pointer()


def test_dlpack_copies_when_it_must():
    assert jnp.from_dlpack(X.transpose(2, 0, 1)).tolist() == X.transpose(2, 0, 1).tolist()
    copy = jnp.from_dlpack(x := X.copy(), copy=True)
    x[...] = 0
    assert copy.tolist() == X.tolist()


def test_a_borrowed_array_is_given_back():
    x = aligned(64)
    array, alive = jax.device_put(x), weakref.ref(x.base)
    del x
    assert array.sum() > 0 and alive() is not None
    del array
    jnp.ones(1) + 1  # jaxlib lets go at its next call.
    gc.collect()
    assert alive() is None


def test_a_view_outlives_its_array():
    array = jnp.asarray(X) + 1
    view = np.asarray(array)
    array.delete()
    others = [jnp.asarray(X) * 0 for _ in range(4)]
    assert view.tolist() == (X + 1).tolist() and len(others) == 4
    with pytest.raises(RuntimeError, match="deleted"):
        array + 1


def test_a_donor_is_reused_and_deleted():
    x = jnp.asarray(X) + 1
    address = x.unsafe_buffer_pointer()
    y = jax.jit(lambda x: 2 * x, donate_argnums=0)(x)
    assert (x.is_deleted(), y.unsafe_buffer_pointer(), y.tolist()) == (True, address, (2 * X + 2).tolist())


def test_a_donor_is_not_written_while_others_see_it():
    double = jax.jit(lambda x: 2 * x, donate_argnums=0)
    view = np.asarray(x := jnp.asarray(X) + 1)
    assert double(x).tolist() == (2 * X + 2).tolist()
    assert view.tolist() == (X + 1).tolist()
    lent = aligned(64)
    before = lent.copy()
    assert double(jax.device_put(lent)).tolist() == (2 * before).tolist()
    assert lent.tolist() == before.tolist()


def test_a_donor_cannot_also_be_another_argument():
    x = jnp.asarray(X) + 1
    with pytest.raises(Exception, match="donate"):
        jax.jit(lambda x, y: x + y[::-1], donate_argnums=0)(x, x)
    assert x.tolist() == (X + 1).tolist()


def test_refs_are_updated():
    total = jax.new_ref(jnp.zeros(3))
    add = jax.jit(lambda x: jax.ref.addupdate(total, ..., x))
    for x in (1.0, 2.0):
        add(jnp.full(3, x))
    assert total[...].tolist() == [3, 3, 3]


def test_nans_are_hunted():
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="log"):
        jax.jit(lambda x: jnp.log(x - 5) * 2)(X)


def test_memory_kinds_are_kept():
    host = jax.sharding.make_single_device_sharding(jax.devices()[0], memory_kind="pinned_host")
    for y in (jax.device_put(jnp.asarray(X), host), jax.jit(lambda x: x + 0, out_shardings=host)(X)):
        assert (y.sharding.memory_kind, y.tolist()) == ("pinned_host", X.tolist())


def test_threads_compile_and_call_at_once():
    step = jax.jit(lambda x, n: x @ jnp.eye(len(x)) + n, donate_argnums=0)

    def count(number):
        x = jnp.zeros((150 + number % 2,) * 2)
        for _ in range(50):
            x = step(x, number)
        return np.unique(x).tolist()

    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(count, range(6))) == [[50 * number] for number in range(6)]


@pytest.mark.parametrize("donated", [(), 0])
def test_calls_that_python_runs_ahead_of_keep_their_order(donated):
    step = jax.jit(
        lambda x: jax.lax.fori_loop(0, 20_000, lambda _, x: (x + 1) % 1009, x), donate_argnums=donated
    )
    x, seen, early = jnp.zeros(64, np.int32), [], 0
    for trip in range(60):
        x = step(x)
        seen.append(x[:2] + 0)
        time.sleep(0.0005)  # Other work, which is what makes queueing pay.
        early += trip % 10 == 9 and not step(x + 0).is_ready()
    assert [y.tolist() for y in seen] == [[20_000 * n % 1009] * 2 for n in range(1, 61)]
    assert np.from_dlpack(step(x))[0] == 20_000 * 61 % 1009
    assert early or tensorkiln.runtime.cpu.thread_count(None) == 1


def test_a_compiled_function_tells_of_itself_and_can_be_sent():
    a, b = np.ones((8, 16), np.float32), np.ones((16, 4), np.float32)
    compiled = jax.jit(jnp.matmul).lower(a, b).compile()
    memory = compiled.memory_analysis()
    assert (memory.argument_size_in_bytes, memory.output_size_in_bytes) == (a.nbytes + b.nbytes, 128)
    assert compiled.cost_analysis()["flops"] == 2 * 8 * 16 * 4
    assert "dot(" in compiled.as_text()
    sent = pickle.loads(pickle.dumps(serialize_executable.serialize(compiled)))
    assert serialize_executable.deserialize_and_load(*sent)(a, b).tolist() == (a @ b).tolist()


def test_too_large_an_array_is_an_error():
    with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED"):
        jax.jit(lambda x: jnp.broadcast_to(x, (1 << 20, 1 << 20)))(1.0)


def test_a_program_for_several_devices_is_refused():
    mesh = jax.sharding.AbstractMesh((4,), ("x",))
    rows = jax.ShapeDtypeStruct((8,), np.float32, sharding=jax.NamedSharding(mesh, jax.P("x")))
    text = jax.jit(jnp.sum).trace(rows).lower(lowering_platforms=("cpu",)).as_text()
    device = jax.devices()[0]
    with pytest.raises(jax.errors.JaxRuntimeError, match="for 4 devices, and tensorkiln has one"):
        device.client.compile_and_load(text, [device])
