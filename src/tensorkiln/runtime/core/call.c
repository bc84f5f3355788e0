#include "call.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "problem.h"
#include "system.h"

enum {
  POLL_INTERVAL_MS = 50,
  COPY_TASK_BYTES = 16 << 10,
  PARALLEL_COPY_BYTES = 256 << 10, /* Less takes one core about as long as waking another. */
};

static void fail(tk_context *context, int32_t status, const char *message, const int64_t *values,
                 int64_t count) {
  tk_call *call = (tk_call *)context;
  if (call->status) return;
  call->status = status;
  enum { NUMBER_ROOM = 24 };
  char *to = call->message, *limit = to + sizeof call->message - NUMBER_ROOM;
  while (*message && to < limit) {
    if (message[0] == '{' && message[1] >= '0' && message[1] <= '9') {
      char *end;
      long long index = strtoll(message + 1, &end, 10);
      if (*end == '}' && index < count) {
        to += snprintf(to, NUMBER_ROOM, "%" PRId64, values[index]);
        message = end + 1;
        continue;
      }
    }
    *to++ = *message++;
  }
  *to = 0;
}

static void *allocate(tk_context *context, int64_t bytes) {
  tk_call *call = (tk_call *)context;
  void *memory = tk_memory_take(bytes);
  if (!memory) {
    fail(context, TK_OUT_OF_MEMORY, "out of memory: the program needs a block of {0} bytes", &bytes, 1);
    return NULL;
  }
  tk_block *block = tk_block_of(memory);
  block->previous = NULL;
  block->next = call->blocks;
  if (block->next) block->next->previous = block;
  call->blocks = block;
  return memory;
}

static void release(tk_context *context, void *memory) {
  if (!memory) return;
  tk_block *block = tk_block_of(memory);
  *(block->previous ? &block->previous->next : &((tk_call *)context)->blocks) = block->next;
  if (block->next) block->next->previous = block->previous;
  tk_memory_give(memory);
}

static void *workspace(tk_context *context, int64_t bytes) {
  tk_call *call = (tk_call *)context;
  if (!call->workspace || (uint64_t)tk_block_of(call->workspace)->capacity < (uint64_t)bytes) {
    release(context, call->workspace);
    call->workspace = allocate(context, bytes);
  }
  return call->workspace;
}

static void launch(tk_context *context, tk_task task, const void *closure, int64_t count) {
  tk_call *call = (tk_call *)context;
  if (count > 1 && context->threads > 1 && (call->team || (call->team = tk_pool_enter(call->scale))))
    tk_pool_launch(call->team, task, closure, count, context->threads);
  else if (count > 0)
    task(closure, 0, count, 0);
}

static void leave_pool(tk_call *call) {
  if (call->team) tk_pool_leave(call->team);
  call->team = NULL;
}

typedef struct {
  char *to;
  const char *from;
  int64_t bytes;
} transfer;

static void copy_task(const void *closure, int64_t begin, int64_t end, int64_t worker) {
  (void)worker;
  const transfer *job = closure;
  begin *= COPY_TASK_BYTES;
  end *= COPY_TASK_BYTES;
  memcpy(job->to + begin, job->from + begin, (size_t)((end < job->bytes ? end : job->bytes) - begin));
}

static void copy(tk_context *context, void *to, const void *from, int64_t bytes) {
  if (to == from || bytes <= 0) return;
  if (bytes < PARALLEL_COPY_BYTES)
    memcpy(to, from, (size_t)bytes);
  else
    launch(context, copy_task, &(transfer){to, from, bytes}, (bytes - 1) / COPY_TASK_BYTES + 1);
}

static int32_t poll_host(tk_context *context) {
  tk_call *call = (tk_call *)context;
  if (!call->interrupted || call->status) return call->status;
  int64_t now = tk_rough_milliseconds();
  if (!call->next_poll) call->next_poll = now + POLL_INTERVAL_MS;
  if (now < call->next_poll) return TK_OK;
  call->next_poll = now + POLL_INTERVAL_MS;
  tk_float_mode mode = tk_float_mode_swap(call->caller_mode); /* The host may run code of its own. */
  if (call->interrupted(call->host)) fail(context, TK_INTERRUPTED, "the call was interrupted", NULL, 0);
  tk_float_mode_swap(mode);
  return call->status;
}

static void record_nothing(tk_context *context, int64_t kernel) { (void)context, (void)kernel; }

static int32_t call_host(tk_context *context, int64_t site, void *const *buffers) {
  tk_call *call = (tk_call *)context;
  if (!call->outside) return fail(context, TK_HOST_ERROR, "the program needs the process that compiled it", NULL, 0), 1;
  leave_pool(call); /* A callback may run programs of its own. */
  tk_float_mode mode = tk_float_mode_swap(call->caller_mode);
  int status = call->outside->call(call->outside, call->callbacks, site, buffers);
  tk_float_mode_swap(mode);
  if (status) fail(context, status, tk_problem(), NULL, 0);
  return status;
}

static const tk_api API = {allocate, release, workspace, launch, copy, fail, poll_host, NULL, NULL,
                           record_nothing, call_host};

void tk_call_prepare(tk_call *call, int64_t threads) {
  call->context = (tk_context){&API, threads};
  call->interrupted = NULL;
  call->outside = NULL;
  call->status = TK_OK;
  call->scale = 0;
  call->team = NULL;
  call->next_poll = 0;
  call->workspace = NULL;
  call->blocks = NULL;
}

static int32_t finish(tk_call *call, int32_t returned) {
  leave_pool(call);
  while (call->blocks) release(&call->context, call->blocks + 1);
  call->workspace = NULL;
  if (returned) fail(&call->context, -1, "the program failed with status {0}", &(int64_t){returned}, 1);
  return call->status;
}

int32_t tk_call_shapes(tk_call *call, tk_shapes_function shapes, const int64_t *sizes,
                       int64_t *result_sizes) {
  return finish(call, shapes(&call->context, sizes, result_sizes));
}

int32_t tk_call_main(tk_call *call, tk_main_function run, bool ftz, void *const *buffers,
                     const int64_t *sizes, const void *constants) {
  call->caller_mode = tk_float_mode_swap(tk_float_mode_for(ftz));
  int32_t returned = run(&call->context, buffers, sizes, constants);
  tk_float_mode_swap(call->caller_mode);
  return finish(call, returned);
}
