/* One call of a program: the runtime's side of abi.h. */
#ifndef TENSORKILN_CALL_H
#define TENSORKILN_CALL_H

#include <stdbool.h>

#include "abi.h"
#include "float_mode.h"
#include "memory.h"
#include "pool.h"

/* The functions of the process that a program calls. A failure leaves its reason in `tk_problem`. */
typedef struct tk_outside {
  int (*call)(const struct tk_outside *self, const void *callbacks, int64_t site, void *const *buffers);
} tk_outside;

typedef struct tk_call {
  tk_context context;
  /* If set, it is asked about every 50 ms of a long loop whether the program should stop. */
  bool (*interrupted)(void *host);
  void *host;
  const tk_outside *outside;
  const void *callbacks; /* For `outside`. */
  uint64_t scale;        /* For `tk_pool_enter`: equal for calls whose run-time sizes are alike. */
  /* The first error. */
  int32_t status;
  char message[1024];

  tk_float_mode caller_mode;
  tk_team *team;
  int64_t next_poll;
  void *workspace;
  tk_block *blocks; /* What the program has not released; a failing one need not. */
} tk_call;

void tk_call_prepare(tk_call *call, int64_t threads);

/* Each returns a tk_status, with `message` filled in unless that is TK_OK. Afterwards the call
 * holds nothing, and the floating-point mode is as it was. */
int32_t tk_call_shapes(tk_call *call, tk_shapes_function shapes, const int64_t *sizes,
                       int64_t *result_sizes);
int32_t tk_call_main(tk_call *call, tk_main_function run, bool ftz, void *const *buffers,
                     const int64_t *sizes, const void *constants);

#endif
