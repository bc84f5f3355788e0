"""The compilers under test, each behind the same four steps. An engine imports its library when created."""

import os
import sys
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from benchmarks.language_engines import KilnModel, LlamaCpp

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

NEWEST_XLA = "xla-newest"
THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Engine(Protocol):
    def compile(self, program: Any, donated: Sequence[int]) -> dict[str, int]:
        """Makes the program ready to call, replacing the last one. Returns any counts worth recording."""

    def place(self, array: np.ndarray) -> Any:
        """Puts an input where the engine reads it fastest."""

    def call(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """Returns when the results are complete."""

    def fetch(self, result: Any) -> np.ndarray: ...


class Tensorkiln:
    def __init__(self, cache: str | bool = False) -> None:
        import tensorkiln

        self._compile, self.cache = tensorkiln.compile, cache

    def compile(self, program, donated):
        self._executable, self._donated = self._compile(program, cache=self.cache), list(donated)
        report = self._executable.report
        return {"kernels": report.kernels, "compiled": report.compiled, "cache_hits": report.cache_hits}

    def place(self, array):
        # On a cache line, as the peers' device buffers are.
        memory = np.empty(array.nbytes + 64, np.uint8)
        placed = np.ndarray(array.shape, array.dtype, memory, offset=-memory.ctypes.data % 64)
        placed[...] = array
        return placed

    def call(self, inputs):
        return self._executable(*inputs, donate=self._donated) if self._donated else self._executable(*inputs)

    def fetch(self, result):
        return np.array(result)


class TensorkilnFile(Tensorkiln):
    """Takes the path of a compiled file."""

    def compile(self, program, donated):
        import tensorkiln

        self._executable, self._donated = tensorkiln.load(program, threads=THREADS), list(donated)
        return {}


class Xla:
    def __init__(self) -> None:
        import jax
        from jax.extend import backend
        from jaxlib import lapack

        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_enable_x64", True)  # or device_put narrows 64-bit inputs
        # Running on the calling thread saves XLA a hand-over on every call.
        jax.config.update("jax_cpu_enable_async_dispatch", False)
        lapack.prepare_lapack_call("potrf_ffi", np.float32)  # JAX would load LAPACK while lowering
        self._jax, self._client = jax, backend.get_backend()
        self._options = backend.get_compile_options(num_replicas=1, num_partitions=1)

    def compile(self, program, donated):
        self._executable = self._client.compile_and_load(program, self._client.devices()[:1], self._options)
        return {}

    def place(self, array):
        return self._jax.device_put(array, may_alias=False).block_until_ready()

    def call(self, inputs):
        results = self._executable.execute(inputs)
        results[0].block_until_ready()  # all results of a call become ready together
        return results

    def fetch(self, result):
        return np.array(result)


class Iree:
    FLAGS = (
        "--iree-input-type=stablehlo",
        "--iree-input-demote-f64-to-f32=false",
        "--iree-hal-target-device=local",
        "--iree-hal-local-target-device-backends=llvm-cpu",
        "--iree-llvmcpu-target-cpu=host",
        "--iree-llvmcpu-stack-allocation-limit=33554432",  # the default refuses some fusions
        "--iree-opt-level=O3",
    )

    def __init__(self) -> None:
        from iree import runtime
        from iree.compiler import api

        runtime.flags.parse_flags(
            "--task_worker_stack_size=67108864", f"--task_topology_max_group_count={THREADS}"
        )
        self._api, self._runtime, self._config = api, runtime, runtime.Config("local-task")

    def compile(self, program, donated):
        self._compile(program, "--iree-opt-data-tiling")
        return {"data_tiling": 1}

    def compile_fallback(self, program, donated):
        """For the programs that data tiling breaks."""
        self._compile(program)
        return {"data_tiling": 0}

    def _compile(self, program, *flags):
        # In this process rather than through iree-compile, whose start-up would count every time.
        api, runtime = self._api, self._runtime
        session = api.Session()
        session.set_flags(*self.FLAGS, *flags)
        invocation, output = session.invocation(), api.Output.open_membuffer()
        invocation.enable_console_diagnostics()
        source = api.Source.wrap_buffer(session, program.encode() + b"\0")
        if not (invocation.parse_source(source) and invocation.execute()):
            raise RuntimeError("IREE did not compile the program")
        invocation.output_vm_bytecode(output)
        module = runtime.VmModule.copy_buffer(self._config.vm_instance, output.map_memory())
        self._function = runtime.load_vm_module(module, self._config).main

    def place(self, array):
        return self._runtime.asdevicearray(self._config.device, array)

    def call(self, inputs):
        results = self._function(*inputs)
        return results if isinstance(results, tuple) else (results,)

    def fetch(self, result):
        return np.array(result.to_host())


class OnnxRuntime:
    """Takes an ONNX model where the others take StableHLO."""

    def __init__(self, dimensions: dict[str, int]) -> None:
        import onnxruntime

        self._library, self._options = onnxruntime, onnxruntime.SessionOptions()
        self._options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
        self._options.intra_op_num_threads = THREADS
        for name, size in dimensions.items():  # the other engines know their shapes too
            self._options.add_free_dimension_override_by_name(name, size)

    def compile(self, program, donated):
        self._session = self._library.InferenceSession(program, self._options, ["CPUExecutionProvider"])
        self._names = [argument.name for argument in self._session.get_inputs()]
        return {}

    def place(self, array):
        return array

    def call(self, inputs):
        return self._session.run(None, dict(zip(self._names, inputs, strict=True)))

    def fetch(self, result):
        return result


class OpenVino:
    """Takes an ONNX model too."""

    def __init__(self, precision: str) -> None:
        sys.modules["openvino_telemetry"] = None  # so that it cannot be imported, even if it is installed
        import openvino

        self._library, self._core = openvino, openvino.Core()
        self._settings = {
            "INFERENCE_PRECISION_HINT": precision,
            "INFERENCE_NUM_THREADS": THREADS,
            "PERFORMANCE_HINT": "LATENCY",
            "ENABLE_HYPER_THREADING": True,  # or it may take fewer threads than the others
        }

    def compile(self, program, donated):
        model = self._core.compile_model(self._core.read_model(program), "CPU", self._settings)
        self._request = model.create_infer_request()
        return {}

    def place(self, array):
        return array

    def call(self, inputs):
        return self._request.infer(list(inputs), share_inputs=True, share_outputs=True).to_tuple()

    def fetch(self, result):
        return np.array(result)


ENGINES = {"tensorkiln": Tensorkiln, "xla": Xla, NEWEST_XLA: Xla, "iree": Iree}
ENGINES |= {"tensorkiln-file": TensorkilnFile, "onnxruntime": OnnxRuntime, "openvino": OpenVino}
ENGINES |= {"tensorkiln-language": KilnModel, "llama.cpp": LlamaCpp}
