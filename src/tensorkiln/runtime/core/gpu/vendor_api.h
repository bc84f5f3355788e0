/* The parts of the CUDA driver API and of HIP that we call, so that building needs neither. A test
 * holds every name, prototype, constant and structure here to the vendors' own headers. */
#ifndef TENSORKILN_VENDOR_API_H
#define TENSORKILN_VENDOR_API_H

#include <stddef.h>

#define TK_LAUNCH_PARAMETERS \
  (void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **, void **)

/* Functions that the two have alike: our name, CUDA's, HIP's, the parameters. Each returns an int. */
#define TK_COMMON_FUNCTIONS(X) \
  X(start, cuInit, hipInit, (unsigned)) \
  X(get_version, cuDriverGetVersion, hipRuntimeGetVersion, (int *)) \
  X(count_devices, cuDeviceGetCount, hipGetDeviceCount, (int *)) \
  X(get_device, cuDeviceGet, hipDeviceGet, (int *, int)) \
  X(get_name, cuDeviceGetName, hipDeviceGetName, (char *, int, int)) \
  X(get_memory, cuDeviceTotalMem_v2, hipDeviceTotalMem, (size_t *, int)) \
  X(wait_for_device, cuCtxSynchronize, hipDeviceSynchronize, (void)) \
  X(create_stream, cuStreamCreate, hipStreamCreateWithFlags, (void **, unsigned)) \
  X(wait_for_stream, cuStreamSynchronize, hipStreamSynchronize, (void *)) \
  X(make_stream_wait, cuStreamWaitEvent, hipStreamWaitEvent, (void *, void *, unsigned)) \
  X(create_event, cuEventCreate, hipEventCreateWithFlags, (void **, unsigned)) \
  X(record_event, cuEventRecord, hipEventRecord, (void *, void *)) \
  X(query_event, cuEventQuery, hipEventQuery, (void *)) \
  X(destroy_event, cuEventDestroy_v2, hipEventDestroy, (void *)) \
  X(allocate, cuMemAlloc_v2, hipMalloc, (void **, size_t)) \
  X(release, cuMemFree_v2, hipFree, (void *)) \
  X(copy_to_device, cuMemcpyHtoDAsync_v2, hipMemcpyHtoDAsync, (void *, const void *, size_t, void *)) \
  X(copy_to_host, cuMemcpyDtoHAsync_v2, hipMemcpyDtoHAsync, (void *, const void *, size_t, void *)) \
  X(copy_within, cuMemcpyDtoDAsync_v2, hipMemcpyDtoDAsync, (void *, const void *, size_t, void *)) \
  X(load_module, cuModuleLoadDataEx, hipModuleLoadDataEx, (void **, const void *, unsigned, int *, void **)) \
  X(get_kernel, cuModuleGetFunction, hipModuleGetFunction, (void **, void *, const char *)) \
  X(unload_module, cuModuleUnload, hipModuleUnload, (void *)) \
  X(launch, cuLaunchKernel, hipModuleLaunchKernel, TK_LAUNCH_PARAMETERS)

/* Likewise, but an old HIP need not have them. */
#define TK_GRAPH_FUNCTIONS(X) \
  X(create_graph, cuGraphCreate, hipGraphCreate, (void **, unsigned)) \
  X(add_node, cuGraphAddKernelNode_v2, hipGraphAddKernelNode, (void **, void *, void *const *, size_t, const void *)) \
  X(instantiate, cuGraphInstantiateWithFlags, hipGraphInstantiateWithFlags, (void **, void *, unsigned long long)) \
  X(launch_graph, cuGraphLaunch, hipGraphLaunch, (void *, void *)) \
  X(destroy_instance, cuGraphExecDestroy, hipGraphExecDestroy, (void *)) \
  X(destroy_graph, cuGraphDestroy, hipGraphDestroy, (void *))

/* Each vendor's own: the result, the name, the parameters. */
#define TK_CUDA_FUNCTIONS(X) \
  X(int, cuGetErrorName, (int, const char **)) \
  X(int, cuDeviceGetAttribute, (int *, int, int)) \
  X(int, cuDevicePrimaryCtxRetain, (void **, int)) \
  X(int, cuDevicePrimaryCtxRelease_v2, (int)) \
  X(int, cuCtxPushCurrent_v2, (void *)) \
  X(int, cuCtxPopCurrent_v2, (void **)) \
  X(int, cuFuncSetAttribute, (void *, int, int)) \
  X(int, cuLaunchKernelEx, (const tk_cuda_launch *, void *, void **, void **)) \
  X(int, cuGraphExecKernelNodeSetParams_v2, (void *, void *, const tk_cuda_node *))

#define TK_HIP_FUNCTIONS(X) \
  X(const char *, hipGetErrorName, (int)) \
  X(int, hipGetLastError, (void)) \
  X(int, hipGetDeviceProperties, (void *, int)) \
  X(int, hipGetDevice, (int *)) \
  X(int, hipSetDevice, (int))

enum {
  TK_VENDOR_OUT_OF_MEMORY = 2,
  TK_VENDOR_NOT_READY = 600,
  TK_VENDOR_BLOCKING_STREAM = 0,
  TK_VENDOR_EVENT_WITHOUT_TIMING = 2,
  TK_VENDOR_PARAMETER_BUFFER = 1,
  TK_VENDOR_PARAMETER_BYTES = 2,
  TK_CUDA_PARAMETERS_END = 0,
  TK_HIP_PARAMETERS_END = 3,

  TK_CUDA_UNSUPPORTED_PTX = 222,
  TK_CUDA_BLOCK_THREADS = 1,
  TK_CUDA_BLOCK_X = 2, /* Then y and z, and the same for the grid. */
  TK_CUDA_GRID_X = 5,
  TK_CUDA_MAJOR = 75,
  TK_CUDA_MINOR = 76,
  TK_CUDA_MOST_SHARED_BYTES = 97,
  TK_CUDA_HAS_CLUSTERS = 120,
  TK_CUDA_KERNEL_SHARED_BYTES = 8,
  TK_CUDA_ERROR_LOG = 5,
  TK_CUDA_ERROR_LOG_BYTES = 6,
  TK_CUDA_CLUSTER_SIZES = 4,

  TK_HIP_NAME_BYTES = 256,        /* The device's name comes first among its properties. */
  TK_HIP_PROPERTIES_ROOM = 16384, /* Ten times what ROCm 6 writes. */
};

typedef struct {
  int id;
  union {
    unsigned cluster[3];
    void *room[8];
  } value;
} tk_cuda_attribute;

typedef struct {
  unsigned grid[3], block[3], shared_bytes;
  void *stream;
  tk_cuda_attribute *attributes;
  unsigned attribute_count;
} tk_cuda_launch;

typedef struct {
  void *function;
  unsigned grid[3], block[3], shared_bytes;
  void **parameters, **extra;
  void *kernel, *context;
} tk_cuda_node;

typedef struct {
  unsigned block[3];
  void **extra, *function;
  unsigned grid[3];
  void **parameters;
  unsigned shared_bytes;
} tk_hip_node;

#endif
