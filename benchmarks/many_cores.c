/* Stands in for the runtime's pool: it runs each task alone on the calling thread, and notes its time. */
#include <math.h>
#include <stdlib.h>
#include <time.h>

#include "call.h"
#include "shares.h"

/* What a span of time ends with, unless it is a kernel's number. many_cores.py has the same. */
enum { COPY = -1, END = -2, LAUNCH = -3, TASK = -4 };
enum { LONG_SPAN_NS = 50000 };

static struct {
  int64_t (*spans)[2], count, room;
  int64_t previous, away; /* The wall clock, and how far it is ahead of this thread's own. */
  const tk_api *plain;
} notes;

static int64_t read_clock(clockid_t clock) {
  struct timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec * 1000000000 + time.tv_nsec;
}

static void restart_clocks(void) {
  int64_t own = read_clock(CLOCK_THREAD_CPUTIME_ID);
  notes.previous = read_clock(CLOCK_MONOTONIC);
  notes.away = notes.previous - own;
}

/* A long span may hold other processes' time, which is taken out. The clock that tells is slow to read. */
static void note(int64_t ending) {
  int64_t span = -notes.previous, away = notes.away;
  span += notes.previous = read_clock(CLOCK_MONOTONIC);
  if (span > LONG_SPAN_NS) restart_clocks();
  if (notes.away - away < span) span -= notes.away - away;
  if (notes.count < notes.room) notes.spans[notes.count][0] = ending, notes.spans[notes.count][1] = span;
  notes.count++;
}

tk_team *tk_pool_enter(uint64_t scale) { return (tk_team *)&notes; }

void tk_pool_leave(tk_team *team) {}

void tk_pool_launch(tk_team *team, tk_task task, const void *closure, int64_t count, int64_t threads) {
  note(LAUNCH);
  for (int64_t i = 0; i < count; i++) task(closure, i, i + 1, 0), note(TASK);
}

static void record(tk_context *context, int64_t kernel) { note(kernel); }

static void copy(tk_context *context, void *to, const void *from, int64_t bytes) {
  notes.plain->copy(context, to, from, bytes);
  note(COPY);
}

/* Returns how many spans the call has, which may be more than there is room for; or -1 if it fails. */
int64_t trace(tk_main_function run, void *const *buffers, const void *constants, int64_t threads,
              int64_t (*spans)[2], int64_t room) {
  tk_call call;
  tk_call_prepare(&call, threads);
  tk_api api = *(notes.plain = call.context.api);
  api.record = record, api.copy = copy;
  if (threads > 1) call.context.api = &api;
  notes.spans = spans, notes.room = room, notes.count = 0;
  restart_clocks();
  if (tk_call_main(&call, run, false, buffers, NULL, constants)) return -1;
  note(END);
  return notes.count;
}

/* A program of empty spans, which shows what noting one costs. */
int32_t idle(tk_context *context, void *const *buffers, const int64_t *sizes, const void *constants) {
  for (int i = 0; i < 1000; i++) context->api->record(context, 0);
  return 0;
}

typedef struct {
  double clock;
  int64_t front, back, length, step;
} member;

/* When the last thread would finish tasks of these times. Each takes chunks from the front of its own share,
 * and then from the back of the shares 1, 2, 4... places on. */
double deal(const double *tasks, int64_t count, int64_t threads, double nanoseconds_per_doubling) {
  double work = 0, last = 0;
  for (int64_t i = 0; i < count; i++) work += tasks[i];
  int64_t worth = tk_threads_worth(work), size = fmin(worth, fmin(count, threads));
  int64_t reach = tk_is_brief(worth, size) ? 1 : size;
  member team[size];
  for (int64_t i = 0; i < size; i++) {
    int64_t front = i ? team[i - 1].back : 0, length = count / size + (i < count % size);
    team[i] = (member){0, front, front + length, length, 0};
  }
  for (;;) {
    int64_t next = -1;
    for (int64_t i = 0; i < size; i++)
      if (team[i].step < reach && (next < 0 || team[i].clock < team[next].clock)) next = i;
    if (next < 0) return last + nanoseconds_per_doubling * log2(size);
    member *thread = &team[next], *share = &team[(next + thread->step) % size];
    int64_t chunk = tk_chunk(share->length, share->back - share->front);
    if (!chunk) thread->step = thread->step ? 2 * thread->step : 1;
    while (chunk--) thread->clock += tasks[share == thread ? share->front++ : --share->back];
    last = fmax(last, thread->clock);
  }
}
