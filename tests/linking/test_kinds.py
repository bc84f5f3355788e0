"""Each kind of call computes what its C says, on the CPU and on the simulated GPU."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import tensorkiln as tk
from tests.support.externs import call, inline, on
from tests.support.tensorflow_programs import tensor_type

pytestmark = pytest.mark.parametrize("device", ["cpu", "gpu-sim"])
X = np.linspace(-3, 3, 37, dtype=np.float32)

SCALE_ADD = "float scale_add(float a, float b) { return 2.0f * a + b; }"


def lowered(function, *arguments):
    return jax.jit(function).lower(*arguments)


def test_an_elementwise_function_fuses_with_its_neighbours(device):
    f = tk.extern("scale_add", source=SCALE_ADD)
    x = np.outer(X, X[:21])
    exe = on(device, lowered(lambda x: jnp.tanh(f(x * x, x[0])).sum(1), x))
    assert tk.compile(lowered(lambda x: jnp.tanh(f(x * x, x[0])).sum(1), x)).report.kernels == 1
    np.testing.assert_allclose(exe(x)[0], np.tanh(2.0 * x * x + x[0]).sum(1), rtol=1e-5, atol=1e-5)


def test_every_scalar_type_and_several_results(device):
    source = """#include <stdint.h>
    void f(_Bool a, int8_t b, uint16_t c, int64_t d, double e, float h,
           _Bool *odd, double *sum, float *half) {
      *odd = (b + c) & 1; *sum = a + b + c + d + e; *half = h / 2;
    }"""
    dtypes = [bool, np.int8, np.uint16, np.int64, np.float64, ml_dtypes.bfloat16]
    xs = [(np.arange(37) * 5 - 90).astype(dtype) for dtype in dtypes]
    results = [tensor_type(dtype, [37]) for dtype in (bool, np.float64, ml_dtypes.bfloat16)]
    program = call(inline(source), [tensor_type(x.dtype, [37]) for x in xs], results)
    odd, total, half = on(device, program)(*xs)
    assert odd.tolist() == [(int(b) + int(c)) % 2 == 1 for b, c in zip(xs[1], xs[2], strict=True)]
    assert total.tolist() == sum(x.astype(np.float64) for x in xs[:5]).tolist()
    assert half.tolist() == (xs[5].astype(np.float32) / 2).tolist()


def test_a_function_is_never_given_a_made_up_value(device):
    f = tk.extern("f", source="int f(int a) { if (a == 0) __builtin_trap(); return 1000 / a; }")
    x = np.arange(1, 22, dtype=np.int32)
    exe = on(device, lowered(lambda x: (jnp.pad(f(x), 3), jnp.concatenate([f(x + 1), x]), f(x + 2).sum()), x))
    padded, joined, total = exe(x)
    assert padded.tolist() == np.pad(1000 // x, 3).tolist()
    assert joined.tolist() == [*(1000 // (x + 1)), *x]
    assert total == (1000 // (x + 2)).sum()


def test_a_function_is_given_true_sums_even_where_its_result_is_masked(device):
    f = tk.extern("f", source="int f(int a) { if (a == 0) __builtin_trap(); return 1000 / a; }")
    x, k = np.ones((64, 100), np.int32), np.int32(40)
    exe = on(device, lowered(lambda x, k: jnp.where(jnp.arange(64) >= k, f(x.sum(1)), 0), x, k))
    assert exe(x, k)[0].tolist() == [0] * 40 + [10] * 24


def test_loops_tables_recursion_and_memory_functions(device):
    source = """#include <string.h>
    static const int primes[] = {2, 3, 5, 7, 11, 13, 17, 19};
    static int fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }
    int f(int n) {
      int counts[300], copy[300], steps = 0;
      memset(counts, 0, (260 + n) * sizeof(int));
      counts[n] = primes[n % 8];
      memcpy(copy, counts, (260 + n) * sizeof(int));
      memmove(copy + 1, copy, (100 + n) * sizeof(int));
      for (int x = n + 1; x != 1; steps++) x = x % 2 ? 3 * x + 1 : x / 2;
      return copy[n + 1] + 100 * fibonacci(n) + 100000 * steps + (memcmp(copy, counts, 4 * n + 4) == 0);
    }"""
    (found,) = on(device, call(inline(source), ["tensor<7xi32>"], ["tensor<7xi32>"]))(
        np.arange(7, dtype=np.int32)
    )
    parts = zip([2, 3, 5, 7, 11, 13, 17], [0, 1, 1, 2, 3, 5, 8], [0, 1, 7, 2, 5, 8, 16], strict=True)
    assert found.tolist() == [a + 100 * b + 100000 * c + (n == 0) for n, (a, b, c) in enumerate(parts)]


MATH = {
    **{
        name: getattr(np, name)
        for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "cbrt")
    },
    **{
        name: getattr(np, name)
        for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "floor", "fabs", "rint")
    },
    **{"atan": np.arctan, "asinh": np.arcsinh, "pow": np.power, "atan2": np.arctan2, "fmod": np.fmod},
    **{"hypot": np.hypot, "fmax": np.fmax},
}


@pytest.mark.parametrize(
    ("c_type", "suffix", "dtype"), [("float", "f", np.float32), ("double", "", np.float64)]
)
def test_the_math_library(device, c_type, suffix, dtype):
    calls = [f"{name}{suffix}({', '.join('xy'[: f.nin])})" for name, f in MATH.items()]
    source = f"""#include <math.h>
    void f(const {c_type} *p, {c_type} *out) {{
      {c_type} x = p[0], y = p[1];
      {" ".join(f"*out++ = {x};" for x in calls)}
    }}"""
    x = np.array([[0.3, 1.7], [8, 3], [100 / 7, 0.25]], dtype)
    types = [tensor_type(dtype, x.shape)], [tensor_type(dtype, [3, len(MATH)])]
    (found,) = on(device, call(inline(source), *types, kind="row"))(x)
    expected = np.stack([f(*x.T[: f.nin].astype(np.float64)) for f in MATH.values()], 1)
    np.testing.assert_allclose(found, expected, rtol=4 * np.finfo(dtype).eps)


def test_an_unranked_program_can_call(device):
    unranked = "tensor<*xf32>"
    exe = on(device, call(inline(SCALE_ADD), [unranked] * 2, [unranked], symbol="scale_add"))
    np.testing.assert_array_equal(exe(X[:, None], X)[0], 2 * X[:, None] + X)


WEIGHTED = """#include <stdint.h>
void f(const float *x, const float *weights, float *running, int32_t *length, int n) {
  float sum = 0;
  for (int i = 0; i < n; i++) running[i] = sum += x[i] * weights[i];
  *length = n;
}"""


def weighted():
    def result(x, weights):
        return x, jax.ShapeDtypeStruct(x.shape[:-1], np.int32)

    return tk.extern("f", source=WEIGHTED, kind="row", result=result)


def test_rows_of_any_size_with_a_shared_operand(device):
    shape = jax.export.symbolic_shape("a, 3, n")
    specs = [jax.ShapeDtypeStruct(x, np.float32) for x in (shape, shape[2:])]
    exe = on(device, jax.export.export(jax.jit(lambda x, w: weighted()(x + 1, w)))(*specs).serialize())
    for rows, length in ((1, 1), (3, 3), (700, 40)):
        x, w = (
            np.arange(rows * 3 * length, dtype=np.float32).reshape(rows, 3, -1) % 7,
            np.arange(length, dtype="f"),
        )
        running, lengths = exe(x, w)
        np.testing.assert_array_equal(running, np.cumsum((x + 1) * w, -1))
        np.testing.assert_array_equal(lengths, np.full((rows, 3), length))


def test_complex_rows_and_no_rows(device):
    source = "void f(const float *z, float *w, long n) { for (long i = 0; i < 2 * n; i++) w[i] = z[i ^ 1]; }"
    type = ["tensor<?x4xcomplex<f32>>"]
    exe = on(device, call(inline(source), type, type, kind="row"))
    z = (np.arange(12) + 1j * np.arange(12) ** 2).astype(np.complex64).reshape(3, 4)
    np.testing.assert_array_equal(exe(z)[0], z.imag + 1j * z.real)
    assert exe(z[:0])[0].shape == (0, 4)


SUMS = """#include <tensorkiln.h>
void sums(const tk_thread *t, const int32_t *x, int32_t *out, int64_t rows, int64_t columns) {
  int32_t *partial = t->shared;
  for (int64_t row = t->block; row < rows; row += t->blocks) {
    partial[t->thread] = 0;
    for (int64_t i = t->thread; i < columns; i += t->threads) partial[t->thread] += x[row * columns + i];
    for (int64_t half = t->threads / 2; half; half /= 2) {
      tk_barrier(t);
      if (t->thread < half) partial[t->thread] += partial[t->thread + half];
    }
    if (t->thread == 0) out[row] = partial[0];
    tk_barrier(t);
  }
}"""


def sums():
    def result(x):
        return jax.ShapeDtypeStruct(x.shape[:1], x.dtype)

    return tk.extern(
        "sums", source=SUMS, kind="kernel", result=result, blocks=4, threads=64, shared_bytes=256
    )


def test_a_kernel_with_shared_memory_and_barriers_in_a_loop(device):
    x = np.arange(11 * 300, dtype=np.int32).reshape(11, 300) % 13
    exe = on(device, lowered(lambda x: jax.lax.fori_loop(0, 20, lambda i, y: y + sums()(x + i), x[:, 0]), x))
    assert exe(x)[0].tolist() == (x[:, 0] + sum((x + i).sum(1) for i in range(20))).tolist()


def test_a_kernel_sees_its_geometry(device):
    source = """#include <tensorkiln.h>
    void f(const tk_thread *t, int64_t *out) {
      if (t->thread == t->threads - 1) out[t->block] = 100 * t->blocks + t->threads;
    }"""
    more = "tensorkiln.blocks = 3, tensorkiln.threads = 48,"
    (found,) = on(device, call(inline(source), [], ["tensor<3xi64>"], kind="kernel", more=more))()
    assert found.tolist() == [301 if device == "cpu" else 348] * 3


@pytest.mark.parametrize("axes", [(0, 0), (1, None), (None, 0)])
def test_vmap_of_every_kind(device, axes):
    def function(x, w):
        running, _ = weighted()(x, w)
        return tk.extern("scale_add", source=SCALE_ADD)(running, w), sums()((x * w).astype(np.int32))

    whole = np.arange(5 * 5 * 5, dtype=np.float32).reshape(5, 5, 5) % 11
    x, w = whole if axes[0] is not None else whole[0], whole[1] if axes[1] is not None else whole[1, 1]
    found = on(device, lowered(jax.vmap(function, axes), x, w))(x, w)
    for n in range(5):
        a, b = (v if axis is None else v.take(n, axis) for v, axis in zip((x, w), axes, strict=True))
        np.testing.assert_array_equal(found[0][n], 2 * np.cumsum(a * b, 1) + b)
        np.testing.assert_array_equal(found[1][n], (a * b).sum(1))


def test_reflection_gives_the_targets_constants_and_drops_other_targets_code(device):
    source = """#include <tensorkiln.h>
    int only_on_nvidia(void);
    int f(int x) {
      if (tk_reflect("cuda")) return only_on_nvidia();
      int facts[] = {tk_reflect("warp_size"), tk_reflect("vector_bits"), tk_reflect("gpu"),
                     tk_reflect("ftz")};
      return facts[x];
    }"""
    program, x = call(inline(source), ["tensor<4xi32>"], ["tensor<4xi32>"]), np.arange(4, dtype=np.int32)
    exe = on(device, program, ftz=True)
    bits = {"x86-64-v4": 512, "x86-64-v3": 256}.get(exe.target, 128)
    assert exe(x)[0].tolist() == ([1, bits, 0, 1] if device == "cpu" else [32, 0, 1, 1])
    assert on(device, program)(x)[0][3] == 0


def test_a_loop_that_does_not_run_makes_no_call(device):
    f = tk.extern("f", source="int f(int a, int b) { if (b == 0) __builtin_trap(); return a / b; }")
    x = np.arange(9, dtype=np.int32)
    exe = on(device, lowered(lambda x, k: jax.lax.fori_loop(0, k, lambda _, y: y + f(x, k), x), x, x[0]))
    assert exe(x, x[0])[0].tolist() == x.tolist()
    assert exe(x, x[2])[0].tolist() == (x + x // 2 * 2).tolist()


def test_an_unranked_call_can_have_several_results(device):
    source, types = (
        "void f(float a, float b, float *s, float *d) { *s = a + b, *d = a - b; }",
        ["tensor<*xf32>"] * 2,
    )
    found = on(device, call(inline(source), types, types))(X, X[:, None])
    np.testing.assert_array_equal(found, [X + X[:, None], X - X[:, None]])
