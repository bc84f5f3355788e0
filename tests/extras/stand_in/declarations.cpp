// Compiles only if the runtime's declarations agree with the vendors' headers.
#define __HIP_PLATFORM_AMD__
#include <cuda.h>
#include <hip/hip_runtime_api.h>

#include <type_traits>

#include "gpu/vendor_api.h"

// Two types are passed alike if both are integers or pointers of one size, and so is what they point to.
template <class A, class B> constexpr bool alike() {
  if constexpr (std::is_pointer_v<A> && std::is_pointer_v<B>) {
    using Ours = std::remove_pointer_t<A>;
    using Theirs = std::remove_pointer_t<B>;
    if constexpr (std::is_void_v<Ours>) return true;
    else return sizeof(Ours) == sizeof(Theirs);
  } else {
    return std::is_scalar_v<B> && !std::is_floating_point_v<B> && sizeof(A) == sizeof(B);
  }
}

template <class R, class... Ours> struct Prototype;
template <class R, class... Ours> struct Prototype<R(Ours...)> {
  template <class S, class... Theirs> static constexpr bool fits(S (*)(Theirs...)) {
    return alike<R, S>() && (alike<Ours, Theirs>() && ...);
  }
};

// HIP overloads this one with a template.
hipError_t plain_hipMalloc(void **, size_t);
static_assert(sizeof static_cast<decltype(&plain_hipMalloc)>(hipMalloc));
#define hipMalloc plain_hipMalloc

#define OWN(result, name, parameters) static_assert(Prototype<result parameters>::fits(name), #name);
#define COMMON(ours, cuda, hip, parameters) OWN(int, cuda, parameters) OWN(int, hip, parameters)
TK_COMMON_FUNCTIONS(COMMON)
TK_GRAPH_FUNCTIONS(COMMON)
TK_CUDA_FUNCTIONS(OWN)
TK_HIP_FUNCTIONS(OWN)

#define SAME(ours, theirs) static_assert((long)(ours) == (long)(theirs), #ours)
SAME(TK_VENDOR_OUT_OF_MEMORY, CUDA_ERROR_OUT_OF_MEMORY);
SAME(TK_VENDOR_OUT_OF_MEMORY, hipErrorOutOfMemory);
SAME(TK_VENDOR_NOT_READY, CUDA_ERROR_NOT_READY);
SAME(TK_VENDOR_NOT_READY, hipErrorNotReady);
SAME(TK_VENDOR_BLOCKING_STREAM, CU_STREAM_DEFAULT);
SAME(TK_VENDOR_BLOCKING_STREAM, hipStreamDefault);
SAME(TK_VENDOR_EVENT_WITHOUT_TIMING, CU_EVENT_DISABLE_TIMING);
SAME(TK_VENDOR_EVENT_WITHOUT_TIMING, hipEventDisableTiming);
// HIP defines its three as pointers, which only its stand-in can compare.
SAME(TK_VENDOR_PARAMETER_BUFFER, CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT);
SAME(TK_VENDOR_PARAMETER_BYTES, CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT);
SAME(TK_CUDA_PARAMETERS_END, CU_LAUNCH_PARAM_END_AS_INT);
SAME(TK_CUDA_UNSUPPORTED_PTX, CUDA_ERROR_UNSUPPORTED_PTX_VERSION);
SAME(TK_CUDA_BLOCK_THREADS, CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
SAME(TK_CUDA_BLOCK_X, CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X);
SAME(TK_CUDA_BLOCK_X + 2, CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z);
SAME(TK_CUDA_GRID_X, CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X);
SAME(TK_CUDA_GRID_X + 2, CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z);
SAME(TK_CUDA_MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
SAME(TK_CUDA_MINOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
SAME(TK_CUDA_MOST_SHARED_BYTES, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
SAME(TK_CUDA_HAS_CLUSTERS, CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH);
SAME(TK_CUDA_KERNEL_SHARED_BYTES, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
SAME(TK_CUDA_ERROR_LOG, CU_JIT_ERROR_LOG_BUFFER);
SAME(TK_CUDA_ERROR_LOG_BYTES, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES);
SAME(TK_CUDA_CLUSTER_SIZES, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);

SAME(sizeof(tk_cuda_attribute), sizeof(CUlaunchAttribute));
SAME(offsetof(tk_cuda_attribute, value.cluster[2]), offsetof(CUlaunchAttribute, value.clusterDim.z));
SAME(offsetof(tk_cuda_launch, block), offsetof(CUlaunchConfig, blockDimX));
SAME(offsetof(tk_cuda_launch, shared_bytes), offsetof(CUlaunchConfig, sharedMemBytes));
SAME(offsetof(tk_cuda_launch, stream), offsetof(CUlaunchConfig, hStream));
SAME(offsetof(tk_cuda_launch, attributes), offsetof(CUlaunchConfig, attrs));
SAME(offsetof(tk_cuda_launch, attribute_count), offsetof(CUlaunchConfig, numAttrs));
SAME(sizeof(tk_cuda_node), sizeof(CUDA_KERNEL_NODE_PARAMS));
SAME(offsetof(tk_cuda_node, block), offsetof(CUDA_KERNEL_NODE_PARAMS, blockDimX));
SAME(offsetof(tk_cuda_node, shared_bytes), offsetof(CUDA_KERNEL_NODE_PARAMS, sharedMemBytes));
SAME(offsetof(tk_cuda_node, extra), offsetof(CUDA_KERNEL_NODE_PARAMS, extra));

SAME(sizeof(tk_hip_node), sizeof(hipKernelNodeParams));
SAME(offsetof(tk_hip_node, extra), offsetof(hipKernelNodeParams, extra));
SAME(offsetof(tk_hip_node, function), offsetof(hipKernelNodeParams, func));
SAME(offsetof(tk_hip_node, grid), offsetof(hipKernelNodeParams, gridDim));
SAME(offsetof(tk_hip_node, shared_bytes), offsetof(hipKernelNodeParams, sharedMemBytes));
SAME(offsetof(hipDeviceProp_t, name), 0);
SAME(TK_HIP_NAME_BYTES, sizeof(hipDeviceProp_t::name));
static_assert(sizeof(hipDeviceProp_t) <= TK_HIP_PROPERTIES_ROOM);
