/* The process's worker threads. They start when first needed, and again in a forked child. */
#ifndef TENSORKILN_POOL_H
#define TENSORKILN_POOL_H

#include "abi.h"

#define TK_MAX_THREADS 1024

/* A caller's place in the pool. Those who have one divide the cores equally, afresh at each launch. */
typedef struct tk_team tk_team;

/* NULL if there is no room: nobody waits for the pool, so the caller then works alone. Launches of one function
 * are expected to take about as long as before, if their counts are alike and `scale` is the same. */
tk_team *tk_pool_enter(uint64_t scale);
void tk_pool_leave(tk_team *team);

/* Runs tasks [0, count) on up to `threads` threads, in the caller's floating-point mode. The caller is worker 0. */
void tk_pool_launch(tk_team *team, tk_task task, const void *closure, int64_t count, int64_t threads);

#endif
