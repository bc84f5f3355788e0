/* Stands in for libcuda. NVIDIA's header gives each function its exported name and its prototype. */
#define _GNU_SOURCE
#include <cuda.h>

#define FAIL(code) (code)
#define INVALID CUDA_ERROR_INVALID_VALUE
#define FAULT CUDA_ERROR_ILLEGAL_ADDRESS
#define OUT_OF_MEMORY CUDA_ERROR_OUT_OF_MEMORY
#define NOT_READY CUDA_ERROR_NOT_READY

/* A context is the count of those who hold it, and a device's handle is not its number. */
enum { FIRST_HANDLE = 70 };
int stand_in_contexts[4], stand_in_shared_bytes[4] = {[0 ... 3] = 64 << 10};
static _Thread_local int *pushed[8], depth;

static int current(void) { return depth ? (int)(pushed[depth - 1] - stand_in_contexts) : -1; }

#include "machine.h"

#define REQUIRE_DEVICE(handle) \
  REQUIRE(started && handle >= FIRST_HANDLE && handle < FIRST_HANDLE + stand_in_devices)

static int capability(int device) { return atoi(stand_in_architectures[device] + strlen("sm_")); }

CUresult cuGetErrorName(CUresult error, const char **name) {
#define NAME(code) error == code ? #code:
  *name = NAME(CUDA_ERROR_INVALID_VALUE) NAME(CUDA_ERROR_OUT_OF_MEMORY) NAME(CUDA_ERROR_NO_DEVICE)
      NAME(CUDA_ERROR_INVALID_IMAGE) NAME(CUDA_ERROR_NO_BINARY_FOR_GPU) NAME(CUDA_ERROR_NOT_FOUND)
          NAME(CUDA_ERROR_ILLEGAL_ADDRESS) NULL;
  return *name ? CUDA_SUCCESS : INVALID;
}

CUresult cuInit(unsigned flags) {
  CALL;
  REQUIRE(flags == 0);
  return (started = stand_in_devices > 0) ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDriverGetVersion(int *version) {
  CALL;
  *version = stand_in_version ? stand_in_version : CUDA_VERSION;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
  CALL;
  REQUIRE(started);
  *count = stand_in_devices;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int number) {
  CALL;
  *device = FIRST_HANDLE + number;
  REQUIRE_DEVICE(*device);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int room, CUdevice device) {
  CALL;
  REQUIRE_DEVICE(device);
  snprintf(name, (size_t)room, "Stand-in");
  return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) {
  CALL;
  REQUIRE_DEVICE(device);
  *bytes = 8000000000;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  CALL;
  REQUIRE_DEVICE(device);
  int number = capability(device - FIRST_HANDLE);
#define IS(name, answer) attribute == CU_DEVICE_ATTRIBUTE_##name ? answer:
  *value = IS(COMPUTE_CAPABILITY_MAJOR, number / 10) IS(COMPUTE_CAPABILITY_MINOR, number % 10)
      IS(MAX_THREADS_PER_BLOCK, 1024) IS(MAX_BLOCK_DIM_X, 1024) IS(MAX_BLOCK_DIM_Y, 1024)
      IS(MAX_BLOCK_DIM_Z, 64) IS(MAX_GRID_DIM_X, INT32_MAX) IS(MAX_GRID_DIM_Y, 65535)
      IS(MAX_GRID_DIM_Z, 65535) IS(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, stand_in_shared_bytes[device - FIRST_HANDLE])
      IS(CLUSTER_LAUNCH, number >= 90) - 1;
  REQUIRE(*value >= 0);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  CALL;
  REQUIRE_DEVICE(device);
  stand_in_contexts[device - FIRST_HANDLE]++;
  *context = (CUcontext)&stand_in_contexts[device - FIRST_HANDLE];
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  CALL;
  REQUIRE_DEVICE(device);
  REQUIRE(stand_in_contexts[device - FIRST_HANDLE]-- > 0);
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  CALL;
  REQUIRE(context && *(int *)context > 0 && depth < 8);
  pushed[depth++] = (int *)context;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
  CALL;
  REQUIRE(depth > 0);
  *context = (CUcontext)pushed[--depth];
  return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize(void) {
  DEVICE_CALL;
  return finish_all();
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
  DEVICE_CALL;
  *stream = (CUstream)new_stream(flags == CU_STREAM_DEFAULT);
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
  DEVICE_CALL;
  REQUIRE_OWN(stream);
  return finish((Stream *)stream);
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  DEVICE_CALL;
  REQUIRE(flags == CU_EVENT_WAIT_DEFAULT);
  return await_event(stream == CU_STREAM_LEGACY ? streams : (Stream *)stream, (Event *)event);
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
  DEVICE_CALL;
  REQUIRE(flags == CU_EVENT_DISABLE_TIMING);
  return create_event(event);
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  DEVICE_CALL;
  return record_event((Event *)event, (Stream *)stream);
}

CUresult cuEventQuery(CUevent event) {
  DEVICE_CALL;
  return query_event((Event *)event);
}

CUresult cuEventDestroy(CUevent event) {
  DEVICE_CALL;
  return destroy_event(event);
}

CUresult cuMemAlloc(CUdeviceptr *memory, size_t bytes) {
  DEVICE_CALL;
  return allocate(memory, bytes);
}

CUresult cuMemFree(CUdeviceptr memory) {
  DEVICE_CALL;
  return release((void *)memory);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) {
  DEVICE_CALL;
  return copy((void *)to, true, from, false, bytes, stream);
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream stream) {
  DEVICE_CALL;
  return copy(to, false, (void *)from, true, bytes, stream);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  DEVICE_CALL;
  return copy((void *)to, true, (void *)from, true, bytes, stream);
}

CUresult cuModuleLoadDataEx(CUmodule *module, const void *image, unsigned count, CUjit_option *options,
                            void **values) {
  DEVICE_CALL;
  char *log = NULL;
  size_t room = 0;
  for (unsigned i = 0; i < count; i++) {
    if (options[i] == CU_JIT_ERROR_LOG_BUFFER) log = values[i];
    if (options[i] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES) room = (size_t)values[i];
  }
  REQUIRE(log && room && (uintptr_t)image % 8 == 0);
  const struct { uint32_t mark; uint16_t version, bytes; uint64_t rest; } *header = image;
  if (header->mark != 0xba55ed50) {
    snprintf(log, room, "fatal: this is no fatbin");
    return CUDA_ERROR_INVALID_IMAGE;
  }
  int gpu = capability(current());
  for (const char *at = (const char *)image + header->bytes, *end = at + header->rest; at < end;) {
    const struct {
      uint16_t kind, version;
      uint32_t bytes;
      uint64_t rest;
      uint32_t others[3], gpu;
    } *entry = (const void *)at;
    bool is_ptx = entry->kind == 1;
    if ((int)entry->gpu <= gpu && (is_ptx || (int)entry->gpu / 10 == gpu / 10))
      return load(module, at + entry->bytes, entry->rest, 32);
    at += entry->bytes + entry->rest;
  }
  return CUDA_ERROR_NO_BINARY_FOR_GPU;
}

CUresult cuModuleGetFunction(CUfunction *kernel, CUmodule module, const char *name) {
  DEVICE_CALL;
  return find_kernel(kernel, (Module *)module, name, 48 << 10) ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuModuleUnload(CUmodule module) {
  DEVICE_CALL;
  return unload((Module *)module);
}

CUresult cuFuncSetAttribute(CUfunction kernel, CUfunction_attribute attribute, int value) {
  DEVICE_CALL;
  REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
  REQUIRE(value <= stand_in_shared_bytes[current()]);
  ((Kernel *)kernel)->shared_bytes = value;
  return CUDA_SUCCESS;
}

static CUresult launch_with(const CUlaunchConfig *c, CUfunction kernel, void **listed, void **extra) {
  REQUIRE(!listed && extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER && extra[2] == CU_LAUNCH_PARAM_BUFFER_SIZE);
  REQUIRE(extra[4] == CU_LAUNCH_PARAM_END);
  tk_launch sizes = {0, {c->gridDimX, c->gridDimY, c->gridDimZ}, {c->blockDimX, c->blockDimY, c->blockDimZ},
                     {1, 1, 1}, c->sharedMemBytes, (int64_t) * (size_t *)extra[3]};
  return launch((Kernel *)kernel, sizes, c->hStream, extra[1]);
}

CUresult cuLaunchKernel(CUfunction kernel, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                        unsigned bz, unsigned shared, CUstream stream, void **listed, void **extra) {
  DEVICE_CALL;
  return launch_with(&(CUlaunchConfig){gx, gy, gz, bx, by, bz, shared, stream}, kernel, listed, extra);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction kernel, void **listed, void **extra) {
  DEVICE_CALL;
  REQUIRE(config->numAttrs == 1 && config->attrs->id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
  REQUIRE(capability(current()) >= 90);
  stand_in_cluster[0] = config->attrs->value.clusterDim.x;
  stand_in_cluster[1] = config->attrs->value.clusterDim.y;
  stand_in_cluster[2] = config->attrs->value.clusterDim.z;
  return launch_with(config, kernel, listed, extra);
}

static CUresult describe_node(Node *node, const CUDA_KERNEL_NODE_PARAMS *x) {
  void **extra = x->extra;
  REQUIRE(!x->kernelParams && !x->kern && !x->ctx && extra[4] == CU_LAUNCH_PARAM_END);
  REQUIRE(extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER && extra[2] == CU_LAUNCH_PARAM_BUFFER_SIZE);
  tk_launch sizes = {0, {x->gridDimX, x->gridDimY, x->gridDimZ}, {x->blockDimX, x->blockDimY, x->blockDimZ},
                     {1, 1, 1}, x->sharedMemBytes, (int64_t) * (size_t *)extra[3]};
  return set_node(node, x->func, sizes, extra[1]);
}

CUresult cuGraphCreate(CUgraph *graph, unsigned flags) {
  DEVICE_CALL;
  REQUIRE(flags == 0);
  return create_graph(graph, NULL);
}

CUresult cuGraphAddKernelNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *before, size_t count,
                              const CUDA_KERNEL_NODE_PARAMS *launch) {
  DEVICE_CALL;
  CUresult status = append_node(node, (Graph *)graph, (Node *const *)before, count);
  return status ? status : describe_node((Node *)*node, launch);
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *instance, CUgraph graph, unsigned long long flags) {
  DEVICE_CALL;
  REQUIRE(graph && flags == 0);
  return create_graph(instance, (Graph *)graph);
}

CUresult cuGraphExecKernelNodeSetParams(CUgraphExec instance, CUgraphNode node,
                                        const CUDA_KERNEL_NODE_PARAMS *launch) {
  DEVICE_CALL;
  Graph *graph = (Graph *)instance;
  size_t position = (size_t)((Node *)node - graph->origin->nodes);
  REQUIRE(position < graph->count && graph->nodes[position].kernel == (Kernel *)launch->func);
  return describe_node(&graph->nodes[position], launch);
}

CUresult cuGraphLaunch(CUgraphExec instance, CUstream stream) {
  DEVICE_CALL;
  return launch_graph((Graph *)instance, stream);
}

CUresult cuGraphDestroy(CUgraph graph) {
  CALL;
  return destroy_graph(graph);
}

CUresult cuGraphExecDestroy(CUgraphExec instance) {
  CALL;
  return destroy_graph(instance);
}
