#include "batches.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum {
  LEAST_LAUNCHES = 3, /* Fewer start sooner one by one. */
  MOST_LAUNCHES = 360, /* Many loops' bodies divide it, so that all of such a loop's batches are alike. */
  REMEMBERED = 48,
  MOST_ALIKE = 3, /* Callers often go round two or three sets of arrays, and each set gets a graph. */
};

typedef struct {
  tk_batch batch;
  void *graph; /* It is made when the batch comes a second time. */
  uint64_t last_use;
} Past;

struct tk_history {
  atomic_bool is_busy;
  uint64_t now;
  Past past[REMEMBERED];
};

static size_t size_of(const tk_launch *launch) {
  return sizeof *launch + ((size_t)launch->parameter_bytes + 7) / 8 * 8;
}

static tk_launch *first(const tk_batch *batch) { return (tk_launch *)batch->bytes; }
static tk_launch *next(const tk_launch *launch) { return (tk_launch *)((char *)launch + size_of(launch)); }

tk_history *tk_history_create(const tk_gpu *gpu) {
  return gpu->driver->graphs ? calloc(1, sizeof(tk_history)) : NULL;
}

static void forget(Past *past, tk_gpu *gpu) {
  if (past->graph && gpu) gpu->driver->graphs->destroy(gpu, past->graph);
  free(past->batch.bytes);
  *past = (Past){0};
}

void tk_history_destroy(tk_history *history, tk_gpu *gpu) {
  for (int i = 0; history && i < REMEMBERED; i++) forget(&history->past[i], gpu);
  free(history);
}

static int blame(int status, const tk_module *module, const tk_launch *launch) {
  return status ? tk_fail(status, "kernel %s: %s", module->names[launch->kernel], tk_problem()) : TK_OK;
}

static int run_each(const tk_batch *batch, tk_gpu *gpu, const tk_module *module) {
  int status = TK_OK;
  const tk_launch *launch = first(batch);
  for (int i = 0; i < batch->count && !status; i++, launch = next(launch))
    status = blame(gpu->driver->launch(gpu, module, launch, launch + 1), module, launch);
  return status;
}

/* How many launches have other parameters; or -1 if the batches differ in more than those. */
static int distance(const tk_batch *a, const tk_batch *b) {
  if (a->count != b->count || a->used != b->used) return -1;
  int found = 0;
  const tk_launch *x = first(a), *y = first(b);
  for (int i = 0; i < a->count; i++, x = next(x), y = next(y)) {
    if (memcmp(x, y, sizeof *x)) return -1;
    found += !!memcmp(x + 1, y + 1, (size_t)x->parameter_bytes);
  }
  return found;
}

/* Arguments and results move from call to call, so the graph that needs the fewest changes is amended. */
static Past *find_like(tk_history *history, const tk_batch *batch, bool can_amend) {
  Past *best = NULL;
  int least = batch->count + 1, alike = 0;
  for (Past *past = history->past; past < history->past + REMEMBERED && least; past++) {
    int found = distance(&past->batch, batch);
    alike += found >= 0;
    if (found >= 0 && found < least) least = found, best = past;
  }
  if (!can_amend) return least ? NULL : best;
  return least <= batch->count / 16 || alike >= MOST_ALIKE ? best : NULL;
}

static int replay(Past *past, const tk_batch *batch, tk_gpu *gpu, const tk_module *module) {
  const tk_graphs *graphs = gpu->driver->graphs;
  bool is_new = !past->graph;
  int status = is_new ? graphs->create(gpu, batch->count, &past->graph) : TK_OK;
  const tk_launch *launch = first(batch), *old = first(&past->batch);
  for (int i = 0; i < batch->count && !status; i++, launch = next(launch), old = next(old))
    if (is_new || memcmp(launch + 1, old + 1, (size_t)launch->parameter_bytes))
      status = blame(graphs->set(gpu, past->graph, i, module, launch, launch + 1), module, launch);
  memcpy(past->batch.bytes, batch->bytes, batch->used);
  if (!status) status = graphs->run(gpu, past->graph);
  if (status) forget(past, gpu);
  return status;
}

static Past *remember(tk_history *history, const tk_batch *batch, tk_gpu *gpu) {
  Past *oldest = history->past;
  for (Past *past = oldest; past < history->past + REMEMBERED; past++)
    if (past->last_use < oldest->last_use) oldest = past;
  forget(oldest, gpu);
  char *bytes = malloc(batch->used);
  if (bytes)
    oldest->batch = (tk_batch){memcpy(bytes, batch->bytes, batch->used), batch->used, batch->used, batch->count};
  return oldest;
}

int tk_batch_run(tk_batch *batch, tk_history *history, tk_gpu *gpu, const tk_module *module) {
  int status;
  if (batch->count < LEAST_LAUNCHES || atomic_exchange(&history->is_busy, true)) {
    status = run_each(batch, gpu, module);
  } else {
    Past *past = find_like(history, batch, gpu->driver->graphs->can_amend);
    status = past ? replay(past, batch, gpu, module) : run_each(batch, gpu, module);
    if (!status) (past ? past : remember(history, batch, gpu))->last_use = ++history->now;
    history->is_busy = false;
  }
  batch->used = batch->count = 0;
  return status;
}

int tk_batch_add(tk_batch *batch, tk_history *history, tk_gpu *gpu, const tk_module *module,
                 const tk_launch *launch, const void *parameters) {
  if (!history || launch->cluster[0] * launch->cluster[1] * launch->cluster[2] > 1) {
    int status = tk_batch_run(batch, history, gpu, module);
    return status ? status : blame(gpu->driver->launch(gpu, module, launch, parameters), module, launch);
  }
  size_t used = batch->used + size_of(launch);
  if (used > batch->room) {
    char *grown = realloc(batch->bytes, 4 * used);
    if (!grown) return tk_fail(TK_OUT_OF_MEMORY, "out of memory");
    batch->bytes = grown, batch->room = 4 * used;
  }
  tk_launch *place = memcpy(batch->bytes + batch->used, launch, sizeof *launch);
  if (launch->parameter_bytes) memcpy(place + 1, parameters, (size_t)launch->parameter_bytes);
  batch->used = used;
  return ++batch->count < MOST_LAUNCHES ? TK_OK : tk_batch_run(batch, history, gpu, module);
}
