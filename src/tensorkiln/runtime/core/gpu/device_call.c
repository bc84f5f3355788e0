/* One call of a GPU variant: the table of abi.h, over device memory and a stream. */
#include <inttypes.h>
#include <stdlib.h>

#include "device.h"

typedef struct {
  tk_call call;
  tk_device *device;
  const tk_module *module;
  tk_history *history;
  tk_batch batch; /* Launches that the driver has yet to hear of. */
  tk_buffer *held; /* What the program has not released. */
  void *workspace;
  int64_t workspace_bytes;
} Call;

static int32_t record(Call *c, int status) {
  if (status) c->call.context.api->fail(&c->call.context, status, tk_problem(), NULL, 0);
  return c->call.status;
}

static int32_t flush(Call *c) {
  if (c->call.status || !c->batch.count) return c->call.status;
  return record(c, tk_batch_run(&c->batch, c->history, &c->device->gpu, c->module));
}

static void *allocate(tk_context *context, int64_t bytes) {
  Call *c = (Call *)context;
  tk_buffer *buffer;
  if (c->call.status || record(c, tk_buffer_take(c->device, bytes, &buffer))) return NULL;
  buffer->next = c->held;
  c->held = buffer;
  return buffer->address;
}

static void release(tk_context *context, void *memory) {
  tk_buffer **link = &((Call *)context)->held, *buffer;
  while (*link && (*link)->address != memory) link = &(*link)->next;
  if (!(buffer = *link)) return;
  flush((Call *)context); /* Or another call's work on that memory could come before ours. */
  *link = buffer->next;
  tk_buffer_drop(buffer);
}

/* On the simulator it is always fresh, so that it is poisoned and has exact bounds. */
static void *workspace(tk_context *context, int64_t bytes) {
  Call *c = (Call *)context;
  if (!c->workspace || (uint64_t)bytes > (uint64_t)c->workspace_bytes ||
      !c->device->gpu.driver->slow_to_allocate) {
    release(context, c->workspace);
    c->workspace = allocate(context, c->workspace_bytes = bytes);
  }
  return c->workspace;
}

static void copy(tk_context *context, void *to, const void *from, int64_t bytes) {
  Call *c = (Call *)context;
  tk_gpu *gpu = &c->device->gpu;
  if (to != from && bytes > 0 && !flush(c))
    record(c, gpu->driver->copy(gpu, TK_WITHIN_DEVICE, to, from, bytes));
}

static int32_t read_back(tk_context *context, void *to, const void *from, int64_t bytes) {
  Call *c = (Call *)context;
  tk_gpu *gpu = &c->device->gpu;
  if (flush(c) || record(c, gpu->driver->copy(gpu, TK_TO_HOST, to, from, bytes))) return c->call.status;
  return record(c, gpu->driver->wait(gpu, false));
}

static bool exceeds(const char *what, int64_t value, int64_t least, int64_t most) {
  if (value >= least && value <= most) return false;
  return tk_fail(TK_DEVICE_ERROR,
                 "%" PRId64 " %s are beyond this GPU's limits of %" PRId64 " to %" PRId64, value, what,
                 least, most);
}

/* Drivers take 32-bit sizes, and not all of them notice when those overflow. */
static bool is_refused(const tk_launch *launch, const tk_limits *limits) {
  const int64_t *grid = launch->grid, *block = launch->block, *cluster = launch->cluster;
  for (int axis = 0; axis < 3; axis++) {
    if (exceeds("blocks along an axis", grid[axis], 1, limits->grid[axis]) ||
        exceeds("threads along an axis of a block", block[axis], 1, limits->block[axis]) ||
        exceeds("threads along an axis of the grid", grid[axis] * block[axis], 1, limits->axis_threads) ||
        exceeds("blocks in a cluster", cluster[axis], 1, limits->cluster_blocks))
      return true;
    if (grid[axis] % cluster[axis])
      return tk_fail(TK_DEVICE_ERROR, "its grid is not made of whole clusters");
  }
  return exceeds("threads in a block", block[0] * block[1] * block[2], 1, limits->block_threads) ||
         exceeds("blocks in a cluster", cluster[0] * cluster[1] * cluster[2], 1, limits->cluster_blocks) ||
         exceeds("bytes of shared memory", launch->shared_bytes, 0, limits->shared_bytes) ||
         exceeds("bytes of parameters", launch->parameter_bytes, 0, limits->parameter_bytes);
}

static int32_t launch_kernel(tk_context *context, const tk_launch *launch, const void *parameters) {
  Call *c = (Call *)context;
  tk_gpu *gpu = &c->device->gpu;
  if (c->call.status || !launch->grid[0] || !launch->grid[1] || !launch->grid[2]) return c->call.status;
  if ((uint64_t)launch->kernel >= (uint64_t)c->module->kernel_count)
    return record(c, tk_fail(TK_DEVICE_ERROR, "the program has no kernel %" PRId64, launch->kernel));
  if (is_refused(launch, &gpu->limits))
    return record(c, tk_fail(TK_DEVICE_ERROR, "kernel %s: %s", c->module->names[launch->kernel], tk_problem()));
  return record(c, tk_batch_add(&c->batch, c->history, gpu, c->module, launch, parameters));
}

int tk_device_call(const tk_device_program *program, tk_main_function run, void *const *buffers,
                   const int64_t *sizes, bool (*interrupted)(void *host), void *host) {
  Call c = {.device = program->device, .module = &program->module, .history = program->history};
  tk_call_prepare(&c.call, 1);
  const tk_api *cpu = c.call.context.api;
  const tk_api api = {allocate,  release,   workspace,     cpu->launch, copy,
                      cpu->fail, cpu->poll, launch_kernel, read_back,   cpu->record, NULL};
  c.call.context.api = &api;
  c.call.interrupted = interrupted;
  c.call.host = host;
  /* A GPU's code never flushes subnormals, so neither may the simulator. */
  tk_call_main(&c.call, run, false, buffers, sizes, program->constants->address);
  int status = flush(&c);
  free(c.batch.bytes);
  while (c.held) release(&c.call.context, c.held->address);
  return status ? tk_fail(status, "%s", c.call.message) : TK_OK;
}
