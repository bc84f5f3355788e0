#define _GNU_SOURCE
#include "ffi.h"

#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "../abi.h"
#include "../problem.h"

enum { NOT_FOUND = 5, RESOURCE_EXHAUSTED = 8, UNIMPLEMENTED = 12, BUFFER = 1, ARRAYS_ON_STACK = 16 };

/* jaxlib's own handlers take an error for XLA's, which starts with a status. `bare` is one that has only a code. */
typedef struct { uintptr_t bare; int code; char message[]; } Error;
typedef struct { sem_t done; Error *error; } Future;
typedef struct { ffi_site *site; const void *user_data; int64_t threads; } Context;
typedef struct { void (*task)(void *); void *data; } Job;

typedef struct { FFI_HEADER; int64_t size; int *types; void **args; } ffi_Args;
typedef struct {
  FFI_HEADER; const void *api; Context *ctx; int stage; ffi_Args args; ffi_Args rets; ffi_Attrs attrs; Future *future;
} ffi_CallFrame;

/* Defines a function of the interface, with the fields of its one parameter. */
#define FFI(name, ...) \
  typedef struct { FFI_HEADER; __VA_ARGS__ } ffi_##name##_Args; \
  static Error *name(ffi_##name##_Args *a)

static Error *new_error(int code, const char *message) {
  Error *error = malloc(sizeof *error + strlen(message) + 1);
  if (!error) abort(); /* NULL would mean success. */
  error->bare = (uintptr_t)code << 2 | 1, error->code = code;
  return strcpy(error->message, message), error;
}

static Error *unimplemented(void *a) {
  return new_error(UNIMPLEMENTED, "tensorkiln lacks that part of XLA's interface");
}

FFI(Error_Create, const char *message; int errc;) { return new_error(a->errc, a->message); }
FFI(Error_Destroy, Error *error;) { return free(a->error), NULL; }

FFI(Error_GetMessage, Error *error; const char *message;) {
  if (a->struct_size > sizeof *a) *(int *)(a + 1) = a->error->code; /* Later versions have this too. */
  return a->message = a->error->message, NULL;
}

FFI(ExecutionContext_Get, Context *ctx; void *type_id; const void *data;) {
  return (a->data = a->ctx->user_data) ? NULL : new_error(NOT_FOUND, "the call has no user data");
}

FFI(State_Set, Context *ctx; int stage; void *type_id; void *state;) { return a->ctx->site->state = a->state, NULL; }

FFI(State_Get, Context *ctx; int stage; void *type_id; void *state;) {
  if ((a->state = a->ctx->site->state)) return NULL;
  return new_error(NOT_FOUND, "a handler with state needs JAX_PLATFORMS=tensorkiln");
}

FFI(DeviceMemory_Allocate, Context *ctx; size_t size; size_t alignment; void *data;) {
  size_t alignment = a->alignment > TK_ALIGNMENT ? a->alignment : TK_ALIGNMENT;
  return posix_memalign(&a->data, alignment, a->size) ? new_error(RESOURCE_EXHAUSTED, "out of memory") : NULL;
}

FFI(DeviceMemory_Free, Context *ctx; size_t size; void *data;) { return free(a->data), NULL; }

static void *do_job(void *given) {
  Job job = *(Job *)given;
  free(given);
  return job.task(job.data), NULL;
}

/* A handler may wait for its tasks, or they for each other, so each needs a thread, and the pool will not do. */
FFI(ThreadPool_Schedule, Context *ctx; void (*task)(void *); void *data;) {
  pthread_t thread;
  Job *job = malloc(sizeof *job);
  if (job) *job = (Job){a->task, a->data};
  if (job && !pthread_create(&thread, NULL, do_job, job)) return pthread_detach(thread), NULL;
  return free(job), new_error(RESOURCE_EXHAUSTED, "no thread can be started");
}

FFI(ThreadPool_NumThreads, Context *ctx; int64_t *num_threads;) { return *a->num_threads = a->ctx->threads, NULL; }

FFI(Future_Create, Future *future;) {
  if (!(a->future = calloc(1, sizeof(Future)))) return new_error(RESOURCE_EXHAUSTED, "out of memory");
  return sem_init(&a->future->done, 0, 0), NULL;
}

FFI(Future_SetAvailable, Future *future;) { return sem_post(&a->future->done), NULL; }

FFI(Future_SetError, Future *future; Error *error;) {
  return a->future->error = a->error, sem_post(&a->future->done), NULL;
}

FFI(RunId_Get, Context *ctx; int64_t run_id;) {
  static _Atomic int64_t latest;
  return a->run_id = ++latest, NULL;
}

FFI(DeviceOrdinal_Get, Context *ctx; int32_t device_ordinal;) { return a->device_ordinal = 0, NULL; }

FFI(InvokeContext_FindExtension, Context *ctx; int64_t extension_type; const void *extension;) {
  return a->extension = NULL, NULL;
}

FFI(CustomOptions_Get, Context *ctx; const ffi_Attrs *attrs;) {
  static const ffi_Attrs NONE = {sizeof NONE};
  return a->attrs = &NONE, NULL;
}

FFI(LogicalDeviceInfo_Get, Context *ctx; int32_t replica_id; int32_t partition_id; int32_t replica_count;
    int32_t partition_count;) {
  return a->replica_id = a->partition_id = 0, a->replica_count = a->partition_count = 1, NULL;
}

static const struct {
  FFI_HEADER;
  struct { FFI_HEADER; int major, minor; } version;
  void *internal, *functions[21];
} API = {sizeof API, NULL, {sizeof API.version, NULL, 0, 3}, NULL,
         {Error_Create, Error_GetMessage, Error_Destroy, unimplemented, unimplemented, unimplemented,
          ExecutionContext_Get, State_Set, State_Get, DeviceMemory_Allocate, DeviceMemory_Free, ThreadPool_Schedule,
          ThreadPool_NumThreads, Future_Create, Future_SetAvailable, Future_SetError, RunId_Get, DeviceOrdinal_Get,
          InvokeContext_FindExtension, CustomOptions_Get, LogicalDeviceInfo_Get}};

static Error *await(Future *future) {
  while (sem_wait(&future->done)) continue;
  Error *error = future->error;
  return sem_destroy(&future->done), free(future), error;
}

int tk_ffi_call(ffi_site *site, void *handler, int stage, void *const *buffers, const void *user_data,
    int64_t threads) {
  enum { EACH = sizeof(ffi_Buffer) + sizeof(void *) + sizeof(int) };
  _Alignas(8) char room[ARRAYS_ON_STACK * EACH];
  int64_t count = site->count, operands = site->operands;
  ffi_Buffer *arrays = count <= ARRAYS_ON_STACK ? (void *)room : malloc((size_t)count * EACH);
  if (!arrays) return tk_fail(TK_OUT_OF_MEMORY, "out of memory");
  void **listed = (void **)(arrays + count);
  int *kinds = (int *)(listed + count);
  for (int64_t i = 0; i < count; i++) {
    arrays[i] = site->arrays[i], listed[i] = &arrays[i], kinds[i] = BUFFER;
    if (buffers && arrays[i].dtype != FFI_TOKEN) arrays[i].data = *buffers++;
  }
  ffi_CallFrame frame = {offsetof(ffi_CallFrame, future), NULL, &API, &(Context){site, user_data, threads}, stage,
                         {sizeof(ffi_Args), NULL, operands, kinds, listed},
                         {sizeof(ffi_Args), NULL, count - operands, kinds + operands, listed + operands},
                         site->attributes};
  Error *error = ((Error *(*)(ffi_CallFrame *))handler)(&frame);
  if (!error && frame.future) error = await(frame.future);
  if (count > ARRAYS_ON_STACK) free(arrays);
  int status = error ? tk_fail(TK_HOST_ERROR, "the foreign call %s failed: %s", site->target, error->message) : TK_OK;
  return free(error), status;
}
