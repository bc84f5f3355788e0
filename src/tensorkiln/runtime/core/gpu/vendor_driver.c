/* NVIDIA's and AMD's GPUs. HIP mirrors the CUDA driver API closely enough for one file to do both. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "driver.h"
#include "vendor_api.h"

enum {
  OLDEST_CUDA = 12000, /* Machine code from one major version of the tools needs a driver of it. */
  OLDEST_HIP_FOR_GRAPHS = 60200000, /* Early versions' graphs cannot take a module's kernels. */
  UNASKED_SHARED_BYTES = 48 << 10,
  PORTABLE_CLUSTER_BLOCKS = 8,
  PARAMETER_BYTES = 4096,
  LOG_BYTES = 4096,
};

typedef struct {
  tk_driver driver;
  bool is_hip;
#define X(name, cuda, hip, parameters) \
  int(*name) parameters;               \
  const char *name##_symbol;
  TK_COMMON_FUNCTIONS(X)
  TK_GRAPH_FUNCTIONS(X)
#undef X
#define X(result, name, parameters) result(*name) parameters;
  TK_CUDA_FUNCTIONS(X)
  TK_HIP_FUNCTIONS(X)
#undef X
} Vendor;

static const Vendor *vendor_of(const tk_gpu *gpu) { return (const Vendor *)gpu->driver; }

static int check_with(const Vendor *v, const char *function, int code, const char *detail) {
  if (!code) return TK_OK;
  const char *name = NULL;
  if (v->is_hip) {
    name = v->hipGetErrorName(code);
    v->hipGetLastError(); /* Or the next library to ask would take our error for its own. */
  } else if (v->cuGetErrorName(code, &name)) {
    name = NULL;
  }
  return tk_fail(code == TK_VENDOR_OUT_OF_MEMORY ? TK_OUT_OF_MEMORY : TK_DEVICE_ERROR,
                 "%s failed with %s (%d)%s%s", function, name ? name : "an unknown error", code,
                 *detail ? ": " : "", detail);
}

/* These need `v`, the vendor. */
#define COMMON(name, ...) check_with(v, v->name##_symbol, v->name(__VA_ARGS__), "")
#define OWN(name, ...) check_with(v, #name, v->name(__VA_ARGS__), "")
#define TRY(call)               \
  do {                          \
    int status_ = (call);       \
    if (status_) return status_; \
  } while (0)

static int attribute(const tk_gpu *gpu, int which, int64_t *value) {
  const Vendor *v = vendor_of(gpu);
  int narrow;
  TRY(OWN(cuDeviceGetAttribute, &narrow, which, gpu->handle));
  *value = narrow;
  return TK_OK;
}

static int describe_cuda(tk_gpu *gpu) {
  tk_limits *limits = &gpu->limits;
  int64_t major, minor, has_clusters;
  TRY(attribute(gpu, TK_CUDA_MAJOR, &major));
  TRY(attribute(gpu, TK_CUDA_MINOR, &minor));
  snprintf(gpu->architecture, sizeof gpu->architecture, "sm_%d%d", (int)major, (int)minor);
  for (int axis = 0; axis < 3; axis++) {
    TRY(attribute(gpu, TK_CUDA_GRID_X + axis, &limits->grid[axis]));
    TRY(attribute(gpu, TK_CUDA_BLOCK_X + axis, &limits->block[axis]));
  }
  TRY(attribute(gpu, TK_CUDA_BLOCK_THREADS, &limits->block_threads));
  TRY(attribute(gpu, TK_CUDA_MOST_SHARED_BYTES, &limits->shared_bytes));
  TRY(attribute(gpu, TK_CUDA_HAS_CLUSTERS, &has_clusters));
  limits->axis_threads = INT64_MAX;
  limits->cluster_blocks = has_clusters ? PORTABLE_CLUSTER_BLOCKS : 1;
  limits->parameter_bytes = PARAMETER_BYTES;
  return TK_OK;
}

/* HIP has moved its properties and renumbered its attributes between versions. So the architecture is
 * found by its text, and the limits are those of every AMD GPU; HIP itself checks shared memory. */
static int describe_hip(tk_gpu *gpu) {
  const Vendor *v = vendor_of(gpu);
  _Alignas(16) char properties[TK_HIP_PROPERTIES_ROOM] = {0};
  TRY(OWN(hipGetDeviceProperties, properties, gpu->index));
  const char *found = memmem(properties + TK_HIP_NAME_BYTES, sizeof properties - TK_HIP_NAME_BYTES, "gfx", 3);
  if (!found) return tk_fail(TK_DEVICE_ERROR, "HIP names no architecture for device %d", gpu->index);
  snprintf(gpu->architecture, sizeof gpu->architecture, "%.255s", found);
  gpu->limits = (tk_limits){.grid = {INT32_MAX, UINT16_MAX, UINT16_MAX},
                            .block = {1024, 1024, 1024},
                            .block_threads = 1024,
                            .axis_threads = UINT32_MAX,
                            .cluster_blocks = 1,
                            .shared_bytes = INT32_MAX,
                            .parameter_bytes = PARAMETER_BYTES};
  return TK_OK;
}

static int describe(tk_gpu *gpu) {
  const Vendor *v = vendor_of(gpu);
  TRY(COMMON(get_device, &gpu->handle, gpu->index));
  TRY(COMMON(get_name, gpu->name, sizeof gpu->name - 1, gpu->handle));
  TRY(COMMON(get_memory, &gpu->memory_bytes, gpu->handle));
  return v->is_hip ? describe_hip(gpu) : describe_cuda(gpu);
}

static int enter(tk_gpu *gpu, int *saved) {
  const Vendor *v = vendor_of(gpu);
  if (!v->is_hip) return OWN(cuCtxPushCurrent_v2, gpu->context);
  TRY(OWN(hipGetDevice, saved));
  return *saved == gpu->index ? TK_OK : OWN(hipSetDevice, gpu->index);
}

static int leave(tk_gpu *gpu, int saved) {
  const Vendor *v = vendor_of(gpu);
  if (!v->is_hip) return OWN(cuCtxPopCurrent_v2, &(void *){NULL});
  return saved == gpu->index ? TK_OK : OWN(hipSetDevice, saved);
}

/* The primary context is the one that PyTorch and JAX use, so their memory is valid in it. A blocking
 * stream takes turns with the default stream, so PyTorch cannot overwrite what we have yet to read. */
static int open_gpu(tk_gpu *gpu) {
  const Vendor *v = vendor_of(gpu);
  if (!v->is_hip) TRY(OWN(cuDevicePrimaryCtxRetain, &gpu->context, gpu->handle));
  int saved = 0, status = enter(gpu, &saved);
  if (!status) {
    status = COMMON(create_stream, &gpu->stream, TK_VENDOR_BLOCKING_STREAM);
    int left = leave(gpu, saved);
    if (!status) status = left;
  }
  if (status && !v->is_hip) TRY(OWN(cuDevicePrimaryCtxRelease_v2, gpu->handle));
  return status;
}

static int allocate(tk_gpu *gpu, int64_t bytes, void **memory) {
  const Vendor *v = vendor_of(gpu);
  return COMMON(allocate, memory, (size_t)bytes);
}

static int release(tk_gpu *gpu, void *memory) {
  const Vendor *v = vendor_of(gpu);
  return COMMON(release, memory);
}

static int make_read_only(tk_gpu *gpu, void *memory) { return TK_OK; }

static int copy(tk_gpu *gpu, tk_direction direction, void *to, const void *from, int64_t bytes) {
  const Vendor *v = vendor_of(gpu);
  if (direction == TK_TO_DEVICE) return COMMON(copy_to_device, to, from, (size_t)bytes, gpu->stream);
  if (direction == TK_TO_HOST) return COMMON(copy_to_host, to, from, (size_t)bytes, gpu->stream);
  return COMMON(copy_within, to, from, (size_t)bytes, gpu->stream);
}

static int load_container(const Vendor *v, const void *container, void **place) {
  char log[LOG_BYTES] = "";
  int options[] = {TK_CUDA_ERROR_LOG, TK_CUDA_ERROR_LOG_BYTES};
  void *values[] = {log, (void *)(sizeof log - 1)}, *handle;
  int code = v->load_module(&handle, container, v->is_hip ? 0 : 2, options, values);
  if (v->is_hip) strcpy(log, "set AMD_LOG_LEVEL=1 to have HIP print why");
  if (!*log && code == TK_CUDA_UNSUPPORTED_PTX) strcpy(log, "the driver is older than the PTX");
  TRY(check_with(v, v->load_module_symbol, code, log));
  *place = handle;
  return TK_OK;
}

/* The module's handle is a list of the driver's: one for each container in the image, and then null. */
static int load(tk_gpu *gpu, tk_module *module) {
  const Vendor *v = vendor_of(gpu);
  void **first = calloc((size_t)module->kernel_count + 2, sizeof(void *)), **last = first;
  if (!first) return tk_fail(TK_OUT_OF_MEMORY, "out of memory");
  int status = load_container(v, module->image, first);
  if (status) {
    free(first);
    return status;
  }
  module->handle = first;
  size_t last_start = 0;
  for (int64_t i = 0; i < module->kernel_count; i++) {
    char name[256];
    const char *mark = strchrnul(module->names[i], '@');
    size_t start = *mark ? (size_t)atoll(mark + 1) : 0;
    if (start >= module->image_bytes) return tk_fail(TK_DEVICE_ERROR, "the image has no kernel %s", module->names[i]);
    if (start && start != last_start)
      TRY(load_container(v, (const char *)module->image + (last_start = start), ++last));
    snprintf(name, sizeof name, "%.*s", (int)(mark - module->names[i]), module->names[i]);
    TRY(check_with(v, v->get_kernel_symbol, v->get_kernel(&module->kernels[i], start ? *last : *first, name), name));
  }
  return TK_OK;
}

static int unload(tk_gpu *gpu, tk_module *module) {
  const Vendor *v = vendor_of(gpu);
  int status = TK_OK;
  for (void **each = module->handle; *each && !status; each++) status = COMMON(unload_module, *each);
  free(module->handle);
  return status;
}

/* A launch in the drivers' words. It points into itself. */
typedef struct {
  tk_cuda_node node;
  size_t bytes;
  void *packed[5];
} Described;

static int describe_launch(const Vendor *v, const tk_module *module, const tk_launch *launch,
                           const void *parameters, Described *d) {
  *d = (Described){{module->kernels[launch->kernel], .shared_bytes = (unsigned)launch->shared_bytes},
                   (size_t)launch->parameter_bytes,
                   {(void *)TK_VENDOR_PARAMETER_BUFFER, (void *)parameters, (void *)TK_VENDOR_PARAMETER_BYTES,
                    &d->bytes, v->is_hip ? (void *)TK_HIP_PARAMETERS_END : (void *)TK_CUDA_PARAMETERS_END}};
  d->node.extra = d->bytes ? d->packed : NULL;
  for (int axis = 0; axis < 3; axis++) {
    d->node.grid[axis] = (unsigned)launch->grid[axis];
    d->node.block[axis] = (unsigned)launch->block[axis];
  }
  if (v->is_hip || launch->shared_bytes <= UNASKED_SHARED_BYTES) return TK_OK;
  return OWN(cuFuncSetAttribute, d->node.function, TK_CUDA_KERNEL_SHARED_BYTES, (int)launch->shared_bytes);
}

static int launch(tk_gpu *gpu, const tk_module *module, const tk_launch *launch, const void *parameters) {
  const Vendor *v = vendor_of(gpu);
  Described d;
  TRY(describe_launch(v, module, launch, parameters, &d));
  const unsigned *grid = d.node.grid, *block = d.node.block;
  const int64_t *sizes = launch->cluster;
  if (sizes[0] * sizes[1] * sizes[2] == 1)
    return COMMON(launch, d.node.function, grid[0], grid[1], grid[2], block[0], block[1], block[2],
                  d.node.shared_bytes, gpu->stream, NULL, d.node.extra);
  tk_cuda_attribute cluster = {TK_CUDA_CLUSTER_SIZES, {{(unsigned)sizes[0], (unsigned)sizes[1], (unsigned)sizes[2]}}};
  tk_cuda_launch c = {{grid[0], grid[1], grid[2]}, {block[0], block[1], block[2]}, d.node.shared_bytes,
                      gpu->stream, &cluster, 1};
  return OWN(cuLaunchKernelEx, &c, d.node.function, NULL, d.node.extra);
}

typedef struct {
  void *description, *instance, *nodes[];
} Graph;

static int create_graph(tk_gpu *gpu, int count, void **handle) {
  const Vendor *v = vendor_of(gpu);
  Graph *graph = *handle = calloc(1, sizeof(Graph) + (size_t)count * sizeof(void *));
  return graph ? COMMON(create_graph, &graph->description, 0) : tk_fail(TK_OUT_OF_MEMORY, "out of memory");
}

static int set_in_graph(tk_gpu *gpu, void *handle, int position, const tk_module *module,
                        const tk_launch *launch, const void *parameters) {
  const Vendor *v = vendor_of(gpu);
  Graph *graph = handle;
  void **node = &graph->nodes[position];
  Described d;
  TRY(describe_launch(v, module, launch, parameters, &d));
  if (graph->instance) return OWN(cuGraphExecKernelNodeSetParams_v2, graph->instance, *node, &d.node);
  const unsigned *grid = d.node.grid, *block = d.node.block;
  tk_hip_node for_hip = {{block[0], block[1], block[2]}, d.node.extra, d.node.function,
                         {grid[0], grid[1], grid[2]},    NULL,         d.node.shared_bytes};
  return COMMON(add_node, node, graph->description, position ? node - 1 : NULL, position > 0,
                v->is_hip ? (void *)&for_hip : &d.node);
}

static int run_graph(tk_gpu *gpu, void *handle) {
  const Vendor *v = vendor_of(gpu);
  Graph *graph = handle;
  if (!graph->instance) TRY(COMMON(instantiate, &graph->instance, graph->description, 0));
  return COMMON(launch_graph, graph->instance, gpu->stream);
}

/* CUDA keeps an instance for as long as it is running. HIP does not promise that. */
static void destroy_graph(tk_gpu *gpu, void *handle) {
  const Vendor *v = vendor_of(gpu);
  Graph *graph = handle;
  if (graph->instance && v->is_hip) v->wait_for_stream(gpu->stream);
  if (graph->instance) v->destroy_instance(graph->instance);
  if (graph->description) v->destroy_graph(graph->description);
  free(graph);
}

static const tk_graphs CUDA_GRAPHS = {create_graph, set_in_graph, run_graph, destroy_graph, true};
/* HIP takes more memory for each amendment, until the graph is destroyed. */
static const tk_graphs HIP_GRAPHS = {create_graph, set_in_graph, run_graph, destroy_graph, false};

static int wait_for(tk_gpu *gpu, bool for_every_stream) {
  const Vendor *v = vendor_of(gpu);
  return for_every_stream ? COMMON(wait_for_device) : COMMON(wait_for_stream, gpu->stream);
}

static int mark(tk_gpu *gpu, void **event) {
  const Vendor *v = vendor_of(gpu);
  TRY(COMMON(create_event, event, TK_VENDOR_EVENT_WITHOUT_TIMING));
  int status = COMMON(record_event, *event, gpu->stream);
  if (status) TRY(COMMON(destroy_event, *event));
  return status;
}

static int reached(tk_gpu *gpu, void *event, bool *done) {
  const Vendor *v = vendor_of(gpu);
  int code = v->query_event(event);
  *done = !code;
  if (code == TK_VENDOR_NOT_READY) {
    if (v->is_hip) v->hipGetLastError();
    return TK_OK;
  }
  TRY(check_with(v, v->query_event_symbol, code, ""));
  return COMMON(destroy_event, event);
}

static int hand_over(tk_gpu *gpu, void *stream) {
  const Vendor *v = vendor_of(gpu);
  void *event;
  TRY(mark(gpu, &event));
  int status = COMMON(make_stream_wait, stream, event, 0);
  TRY(COMMON(destroy_event, event)); /* The driver keeps it for as long as the stream needs it. */
  return status;
}

static int find_functions(Vendor *v, void *library, const char *path) {
  const char *missing = NULL;
#define FIND(field, symbol) \
  if (!v->field && !(*(void **)&v->field = dlsym(library, symbol))) missing = symbol;
#define X(name, cuda, hip, parameters)          \
  v->name##_symbol = v->is_hip ? #hip : #cuda; \
  FIND(name, v->name##_symbol)
  TK_COMMON_FUNCTIONS(X)
  if (v->driver.graphs) {
    TK_GRAPH_FUNCTIONS(X)
  }
#undef X
#define X(result, name, parameters) FIND(name, #name)
  if (v->is_hip) {
    *(void **)&v->hipGetDeviceProperties = dlsym(library, "hipGetDevicePropertiesR0600"); /* From ROCm 6. */
    TK_HIP_FUNCTIONS(X)
  } else {
    TK_CUDA_FUNCTIONS(X)
  }
#undef X
  return missing ? tk_fail(TK_DEVICE_ERROR, "%s is too old: it lacks %s", path, missing) : TK_OK;
}

static int start(Vendor *v, void *library, const char *path) {
  TRY(find_functions(v, library, path));
  TRY(COMMON(start, 0));
  TRY(COMMON(get_version, &v->driver.version));
  if (!v->is_hip && v->driver.version < OLDEST_CUDA)
    return tk_fail(TK_DEVICE_ERROR, "the driver is for CUDA %d.%d, and 12.0 or later is needed",
                   v->driver.version / 1000, v->driver.version % 1000 / 10);
  if (v->is_hip && v->driver.version >= OLDEST_HIP_FOR_GRAPHS) {
    v->driver.graphs = &HIP_GRAPHS;
    TRY(find_functions(v, library, path));
  }
  return COMMON(count_devices, &v->driver.device_count);
}

int tk_vendor_driver(bool is_hip, const char *path, const tk_driver **driver) {
  void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (!library) return tk_fail(TK_INVALID_ARGUMENT, "%s", dlerror());
  Vendor *v = malloc(sizeof(Vendor));
  if (!v) return tk_fail(TK_OUT_OF_MEMORY, "out of memory");
  *v = (Vendor){{0, 0, true, describe, open_gpu, enter, leave, allocate, release, make_read_only, copy, load,
                 unload, launch, wait_for, mark, reached, hand_over, is_hip ? NULL : &CUDA_GRAPHS},
                .is_hip = is_hip};
  int status = start(v, library, path);
  if (status)
    free(v);
  else
    *driver = &v->driver;
  return status;
}
