/* The contract between a compiled program and whatever runs it.
 *
 * A program is a shared library with no undefined symbols: it reaches the outside only through
 * the table below, so it needs no C library and loads on any Linux of its architecture. Released
 * fields never move or change meaning; a later version may only append to the table. */
#ifndef TENSORKILN_ABI_H
#define TENSORKILN_ABI_H

#include <stdint.h>

#define TK_ABI_VERSION 1
#define TK_ALIGNMENT 64
#define TK_MOST_RANK 64

enum tk_status {
  TK_OK = 0,
  TK_INVALID_ARGUMENT = 1,
  TK_OUT_OF_MEMORY = 2,
  TK_INTERRUPTED = 3,
  TK_DEVICE_ERROR = 4,
  TK_HOST_ERROR = 5,
};

typedef struct tk_context tk_context;

/* Runs tasks [begin, end) of one launch. `worker` is below `context->threads`, and no two threads
 * of a launch share it, so it can select private memory. */
typedef void (*tk_task)(const void *closure, int64_t begin, int64_t end, int64_t worker);

/* One launch of a GPU kernel. A grid with a size of zero launches nothing. */
typedef struct tk_launch {
  int64_t kernel;       /* Its position among the variant's kernel names. */
  int64_t grid[3];      /* In blocks. */
  int64_t block[3];     /* In threads. */
  int64_t cluster[3];   /* In blocks; all ones for no clusters. */
  int64_t shared_bytes; /* Dynamic shared memory for each block. */
  int64_t parameter_bytes;
} tk_launch;

/* A GPU variant's program runs on the CPU too, but its buffers, its constants and all that it gets
 * from `allocate` and `workspace` are device memory, which it must not touch. Its launches and copies
 * run in order, some time after they were asked for, and it does not call `launch`. */
typedef struct tk_api {
  /* Aligned, uninitialised memory; or NULL, with the error recorded. */
  void *(*allocate)(tk_context *context, int64_t bytes);
  void (*release)(tk_context *context, void *memory);
  /* A kernel's scratch memory, valid until the next request; or NULL, with the error recorded. */
  void *(*workspace)(tk_context *context, int64_t bytes);
  /* Runs tasks [0, count), each once, in any order, and returns when all are done. */
  void (*launch)(tk_context *context, tk_task task, const void *closure, int64_t count);
  /* The two ranges are disjoint or the same. */
  void (*copy)(tk_context *context, void *to, const void *from, int64_t bytes);
  /* Records an error. Each `{N}` in the message with N below `count` stands for `values[N]`. */
  void (*fail)(tk_context *context, int32_t status, const char *message, const int64_t *values,
               int64_t count);
  /* Loops call this now and then. Nonzero, with the error recorded, asks the program to stop. */
  int32_t (*poll)(tk_context *context);

  /* For GPU variants only. Each returns nonzero if an error is recorded, be it an earlier one. */
  /* `parameters` holds the kernel's parameters as its device lays them out, and is copied at once. */
  int32_t (*launch_kernel)(tk_context *context, const tk_launch *launch, const void *parameters);
  /* Waits for all earlier work, and copies device memory to the CPU's. */
  int32_t (*read)(tk_context *context, void *to, const void *from, int64_t bytes);

  /* A CPU variant calls this after each kernel, with the kernel's position in the variant's `work`.
   * It does nothing unless the call is being profiled. */
  void (*record)(tk_context *context, int64_t kernel);

  /* Only for a program that stays in the process that compiled it. Calls the Python callback or foreign handler
   * of that number on its operands and results. Returns nonzero if an error is recorded. */
  int32_t (*call_host)(tk_context *context, int64_t site, void *const *buffers);
} tk_api;

/* One call's state. The runtime keeps its own fields after these. */
struct tk_context {
  const tk_api *api;
  int64_t threads;
};

/* A program exports the two functions below for its first entry, and the same with `_N` appended for entry N;
 * its set-up, if it has one, counts as one more entry. Each returns zero, or nonzero after an error was
 * recorded in the context.
 *
 * `sizes` holds the run-time sizes of all arguments, in order: each `?`
 * of the signature, or for an unranked array its rank, at most TK_MOST_RANK, and then every size. */

/* `tk_shapes` checks the sizes against the program's assumptions, and writes the run-time sizes of
 * all results, in order. It must succeed before `tk_main` is called. */
typedef int32_t (*tk_shapes_function)(tk_context *context, const int64_t *sizes,
                                      int64_t *result_sizes);

/* `tk_main` computes. `buffers` holds the arguments and then the results, each dense, row-major and
 * aligned to its element. Arguments are never written, unless a result is given the same address,
 * which is allowed only for the pairs that the file lists. The state that an entry reads counts as its
 * last arguments, and the state that it writes as its last results. */
typedef int32_t (*tk_main_function)(tk_context *context, void *const *buffers,
                                    const int64_t *sizes, const void *constants);

#endif
