/* Drives the C core with no Python, so that it can also be built with a sanitizer. With a directory
 * it prints the control group limits found under it; with none it stresses the pools, with far more
 * threads than there are cores. */
#include <assert.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "call.h"
#include "file/crc.h"
#include "system.h"

enum { LAUNCHES = 20, MOST_TASKS = 700, MOST_THREADS = 96 };

static int calls, most_threads;

typedef struct {
  int *counts, *scratch;
  int64_t threads;
} job;

/* Plain writes: a sanitizer reports them unless launches order them and workers' numbers differ. */
static void count(const void *closure, int64_t begin, int64_t end, int64_t worker) {
  const job *work = closure;
  assert(begin < end && worker < work->threads);
  work->scratch[worker] = (int)begin;
  if (begin % 16 == 0) sched_yield();
  for (int64_t i = begin; i < end; i++) work->counts[i]++;
  assert(work->scratch[worker] == begin);
}

static int32_t run(tk_context *context, void *const *buffers, const int64_t *sizes, const void *constants) {
  unsigned *seed = buffers[0];
  int *counts = context->api->allocate(context, MOST_TASKS * sizeof(int));
  for (int launch = 0; launch < LAUNCHES; launch++) {
    int tasks = rand_r(seed) % (launch % 2 ? MOST_TASKS : most_threads);
    for (int i = 0; i < MOST_TASKS; i++) counts[i] = 0;
    job work = {counts, context->api->workspace(context, MOST_THREADS * sizeof(int)), context->threads};
    context->api->launch(context, count, &work, tasks);
    for (int i = 0; i < MOST_TASKS; i++) assert(counts[i] == (i < tasks));
  }
  return 0;
}

static void *call_repeatedly(void *argument) {
  unsigned seed = (unsigned)(uintptr_t)argument;
  for (int i = 0; i < calls; i++) {
    tk_call call;
    tk_call_prepare(&call, 1 + rand_r(&seed) % most_threads);
    assert(tk_call_main(&call, run, i % 2, (void *[]){&seed}, NULL, NULL) == TK_OK);
    if (i % 10 == 0) usleep(rand_r(&seed) % 1000); /* Lets workers park. */
    if (i % 50 == 0) tk_memory_trim();
  }
  return NULL;
}

static void stress(uintptr_t callers, int calls_of_each, int threads) {
  pthread_t started[callers];
  calls = calls_of_each, most_threads = threads;
  for (uintptr_t i = 0; i < callers; i++) pthread_create(&started[i], NULL, call_repeatedly, (void *)i);
  for (uintptr_t i = 0; i < callers; i++) pthread_join(started[i], NULL);
}

static long long shown(int64_t limit) { return limit == INT64_MAX ? -1 : limit; }

int main(int count, char **arguments) {
  if (count > 1) {
    printf("%lld %lld\n", shown(tk_cgroup_processors(arguments[1])), shown(tk_cgroup_memory(arguments[1])));
    return 0;
  }
  assert(tk_crc32("123456789", 9, 1) == 0xcbf43926);
  stress(3, 100, 6);
  stress(1, 15, MOST_THREADS);
  stress(5, 10, MOST_THREADS);
  stress(80, 2, MOST_THREADS); /* More callers than the pool has room for. */
  return 0;
}
