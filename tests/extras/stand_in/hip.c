/* Stands in for libamdhip64. AMD's header gives each function its exported name and its prototype. */
#define _GNU_SOURCE
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#include <hip/hip_version.h>

#define FAIL(code) (stand_in_last_error = (code))
#define INVALID hipErrorInvalidValue
#define FAULT hipErrorIllegalAddress
#define OUT_OF_MEMORY hipErrorOutOfMemory
#define NOT_READY hipErrorNotReady

int stand_in_last_error;
static _Thread_local int chosen;

static int current(void) { return chosen; }

#include "machine.h"

#define REQUIRE_DEVICE(device) REQUIRE(started && device >= 0 && device < stand_in_devices)

const char *hipGetErrorName(hipError_t error) {
#define NAME(code) error == code ? #code:
  return NAME(hipErrorInvalidValue) NAME(hipErrorOutOfMemory) NAME(hipErrorNoDevice)
      NAME(hipErrorInvalidImage) NAME(hipErrorNoBinaryForGpu) NAME(hipErrorNotFound)
          NAME(hipErrorIllegalAddress) "hipErrorUnknown";
}

hipError_t hipGetLastError(void) {
  hipError_t error = stand_in_last_error;
  stand_in_last_error = hipSuccess;
  return error;
}

hipError_t hipInit(unsigned flags) {
  CALL;
  REQUIRE(flags == 0);
  return (started = stand_in_devices > 0) ? hipSuccess : FAIL(hipErrorNoDevice);
}

hipError_t hipRuntimeGetVersion(int *version) {
  CALL;
  *version = stand_in_version ? stand_in_version : HIP_VERSION;
  return hipSuccess;
}

hipError_t hipGetDeviceCount(int *count) {
  CALL;
  *count = stand_in_devices;
  return hipSuccess;
}

hipError_t hipDeviceGet(hipDevice_t *device, int number) {
  CALL;
  REQUIRE_DEVICE(number);
  *device = number;
  return hipSuccess;
}

hipError_t hipDeviceGetName(char *name, int room, hipDevice_t device) {
  CALL;
  REQUIRE_DEVICE(device);
  snprintf(name, (size_t)room, "Stand-in");
  return hipSuccess;
}

hipError_t hipDeviceTotalMem(size_t *bytes, hipDevice_t device) {
  CALL;
  REQUIRE_DEVICE(device);
  *bytes = 8000000000;
  return hipSuccess;
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t *properties, int device) {
  CALL;
  REQUIRE_DEVICE(device);
  *properties = (hipDeviceProp_t){.name = "Not a gfx000", .totalGlobalMem = 8000000000};
  strcpy(properties->gcnArchName, stand_in_architectures[device]);
  return hipSuccess;
}

hipError_t hipGetDevice(int *device) {
  CALL;
  *device = chosen;
  return hipSuccess;
}

hipError_t hipSetDevice(int device) {
  CALL;
  REQUIRE_DEVICE(device);
  chosen = device;
  return hipSuccess;
}

hipError_t hipDeviceSynchronize(void) {
  DEVICE_CALL;
  return finish_all();
}

hipError_t hipStreamCreateWithFlags(hipStream_t *stream, unsigned flags) {
  DEVICE_CALL;
  *stream = (hipStream_t)new_stream(flags == hipStreamDefault);
  return hipSuccess;
}

hipError_t hipStreamSynchronize(hipStream_t stream) {
  DEVICE_CALL;
  REQUIRE_OWN(stream);
  return finish((Stream *)stream);
}

hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned flags) {
  DEVICE_CALL;
  REQUIRE(flags == 0);
  return await_event(stream ? (Stream *)stream : streams, (Event *)event);
}

hipError_t hipEventCreateWithFlags(hipEvent_t *event, unsigned flags) {
  DEVICE_CALL;
  REQUIRE(flags == hipEventDisableTiming);
  return create_event(event);
}

hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
  DEVICE_CALL;
  return record_event((Event *)event, (Stream *)stream);
}

hipError_t hipEventQuery(hipEvent_t event) {
  DEVICE_CALL;
  return query_event((Event *)event);
}

hipError_t hipEventDestroy(hipEvent_t event) {
  DEVICE_CALL;
  return destroy_event(event);
}

hipError_t hipMalloc(void **memory, size_t bytes) {
  DEVICE_CALL;
  return allocate(memory, bytes);
}

hipError_t hipFree(void *memory) {
  DEVICE_CALL;
  return release(memory);
}

hipError_t hipMemcpyHtoDAsync(hipDeviceptr_t to, void *from, size_t bytes, hipStream_t stream) {
  DEVICE_CALL;
  return copy(to, true, from, false, bytes, stream);
}

hipError_t hipMemcpyDtoHAsync(void *to, hipDeviceptr_t from, size_t bytes, hipStream_t stream) {
  DEVICE_CALL;
  return copy(to, false, from, true, bytes, stream);
}

hipError_t hipMemcpyDtoDAsync(hipDeviceptr_t to, hipDeviceptr_t from, size_t bytes, hipStream_t stream) {
  DEVICE_CALL;
  return copy(to, true, from, true, bytes, stream);
}

/* The processor must be the GPU's, and each setting that the target names must be too. */
static bool suits(char *target, const char *gpu) {
  char *part = strtok(target, ":");
  if (strlen(part) != strcspn(gpu, ":") || strncmp(part, gpu, strlen(part))) return false;
  while ((part = strtok(NULL, ":")))
    if (!strstr(gpu, part)) return false;
  return true;
}

hipError_t hipModuleLoadDataEx(hipModule_t *module, const void *image, unsigned count, hipJitOption *options,
                               void **values) {
  DEVICE_CALL;
  static const char MARK[] = "__CLANG_OFFLOAD_BUNDLE__", KIND[] = "hipv4-amdgcn-amd-amdhsa--";
  REQUIRE(count == 0);
  if (strncmp(image, MARK, strlen(MARK))) return FAIL(hipErrorInvalidImage);
  const char *gpu = stand_in_architectures[current()], *at = (const char *)image + strlen(MARK);
  uint64_t entries;
  memcpy(&entries, at, sizeof entries);
  for (at += sizeof entries; entries--;) {
    struct { uint64_t offset, bytes, name_bytes; } entry;
    char name[128] = "";
    memcpy(&entry, at, sizeof entry);
    REQUIRE(entry.name_bytes < sizeof name);
    memcpy(name, at + sizeof entry, entry.name_bytes);
    if (!strncmp(name, KIND, strlen(KIND)) && suits(name + strlen(KIND), gpu))
      return load(module, (const char *)image + entry.offset, entry.bytes, strncmp(gpu, "gfx9", 4) ? 32 : 64);
    at += sizeof entry + entry.name_bytes;
  }
  return FAIL(hipErrorNoBinaryForGpu);
}

hipError_t hipModuleGetFunction(hipFunction_t *kernel, hipModule_t module, const char *name) {
  DEVICE_CALL;
  return find_kernel(kernel, (Module *)module, name, 64 << 10) ? hipSuccess : FAIL(hipErrorNotFound);
}

hipError_t hipModuleUnload(hipModule_t module) {
  DEVICE_CALL;
  return unload((Module *)module);
}

hipError_t hipModuleLaunchKernel(hipFunction_t kernel, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                                 unsigned by, unsigned bz, unsigned shared, hipStream_t stream, void **listed,
                                 void **extra) {
  DEVICE_CALL;
  REQUIRE(!listed && extra[0] == HIP_LAUNCH_PARAM_BUFFER_POINTER && extra[2] == HIP_LAUNCH_PARAM_BUFFER_SIZE);
  REQUIRE(extra[4] == HIP_LAUNCH_PARAM_END);
  tk_launch sizes = {0, {gx, gy, gz}, {bx, by, bz}, {1, 1, 1}, shared, (int64_t) * (size_t *)extra[3]};
  return launch((Kernel *)kernel, sizes, stream, extra[1]);
}

hipError_t hipGraphCreate(hipGraph_t *graph, unsigned flags) {
  DEVICE_CALL;
  REQUIRE(flags == 0);
  return create_graph(graph, NULL);
}

hipError_t hipGraphAddKernelNode(hipGraphNode_t *node, hipGraph_t graph, const hipGraphNode_t *before,
                                 size_t count, const hipKernelNodeParams *x) {
  DEVICE_CALL;
  REQUIRE(!x->kernelParams && x->extra[0] == HIP_LAUNCH_PARAM_BUFFER_POINTER);
  REQUIRE(x->extra[2] == HIP_LAUNCH_PARAM_BUFFER_SIZE && x->extra[4] == HIP_LAUNCH_PARAM_END);
  tk_launch sizes = {0, {x->gridDim.x, x->gridDim.y, x->gridDim.z}, {x->blockDim.x, x->blockDim.y, x->blockDim.z},
                     {1, 1, 1}, x->sharedMemBytes, (int64_t) * (size_t *)x->extra[3]};
  hipError_t status = append_node(node, (Graph *)graph, (Node *const *)before, count);
  return status ? status : set_node((Node *)*node, x->func, sizes, x->extra[1]);
}

hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t *instance, hipGraph_t graph, unsigned long long flags) {
  DEVICE_CALL;
  REQUIRE(graph && flags == 0);
  return create_graph(instance, (Graph *)graph);
}

hipError_t hipGraphLaunch(hipGraphExec_t instance, hipStream_t stream) {
  DEVICE_CALL;
  return launch_graph((Graph *)instance, stream);
}

hipError_t hipGraphDestroy(hipGraph_t graph) {
  CALL;
  return destroy_graph(graph);
}

hipError_t hipGraphExecDestroy(hipGraphExec_t instance) {
  CALL;
  return destroy_graph(instance);
}
