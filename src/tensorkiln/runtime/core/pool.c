/* A launch splits its tasks into one contiguous share for each thread, so that consecutive kernels
 * find their data in the same core's cache. A thread takes chunks from the front of its own share,
 * and then from the back of a few others, so even what is stolen tends to stay with one thief. The
 * launch is over when its tasks are done, whoever did them: it never waits for a worker to wake,
 * join or leave.
 *
 * A worker may therefore hold the description of a launch that has ended. That is harmless, since
 * each share's cursor carries the number of the launch that last took from it, and only grows: a
 * late worker finds every share used up or numbered after its own launch, and runs nothing.
 *
 * Each caller has a team, and recruits from its own range of the workers. It takes them with no lock,
 * even from a running launch, since a launch needs none of them to finish. */
#define _GNU_SOURCE
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <unistd.h>

#include "float_mode.h"
#include "shares.h"
#include "system.h"

enum {
  LINE = 128, /* Cores fetch 64-byte cache lines in pairs. */
  /* Waking a thread costs its waker microseconds and the thread tens of them, so an idle worker
   * first spins: long enough for Python to make the next call, and longer within a call, where
   * the next launch is all but certain. */
  SPIN_BETWEEN_CALLS_NS = 60000,
  SPIN_WITHIN_CALL_NS = 500000,
  /* After this long a spinning thread offers its core, which the awaited thread may be queued on. */
  YIELD_AFTER_NS = 30000,
  SLEEP_AFTER_NS = 5000000,
  SPINS_PER_CLOCK_READ = 32,
  STACK_BYTES = 8 << 20,
  TEAMS = 64,
  GROUP = 8,     /* So many workers count their tasks in one place, where they must take turns. */
  UNIT_BITS = 7, /* A share is at most 64 units of tasks. */
  HISTORY_BITS = 12,
};

enum { ABSENT, PARKED, AWAKE };

typedef struct {
  tk_team *team;
  uint64_t number;
  tk_task task;
  const void *closure;
  int64_t count, threads;
  int64_t first; /* The thread of rank N is the pool's worker `first + N`, except that the caller has rank 0. */
  bool is_brief; /* Each share is one chunk, which only the caller steals. */
  tk_float_mode mode;
} launch;

typedef struct {
  uint32_t tag, threads_worth;
} history;

struct tk_team {
  /* The current launch, under a sequence lock: `number` is odd while the rest is being written. */
  _Alignas(LINE) _Atomic uint64_t number;
  _Atomic(tk_task) task;
  _Atomic(const void *) closure;
  _Atomic int64_t count, threads, first;
  atomic_bool is_brief;
  _Atomic tk_float_mode mode;

  _Alignas(LINE) uint64_t seat; /* Its bit in the pool's `seats`. */

  /* The caller's alone. The copy of the number spares it reading a line that other cores have. */
  _Alignas(LINE) uint64_t last_number;
  uint64_t scale;
  bool was_alone;
  history histories[1 << HISTORY_BITS];

  struct {
    _Alignas(LINE) _Atomic uint64_t tasks; /* That a group's workers have done, ever. */
  } finished[TK_MAX_THREADS / GROUP];
  struct {
    _Alignas(LINE) _Atomic uint64_t cursor; /* A launch's number, and the units taken from the back and the front. */
  } shares[TK_MAX_THREADS];
};

typedef struct {
  _Alignas(LINE) _Atomic(tk_team *) team;
  _Atomic uint32_t state;
} worker;

static struct {
  _Alignas(LINE) _Atomic uint64_t seats; /* A bit for each team that has a caller. */
  _Alignas(LINE) _Atomic int64_t processors;
  tk_team *teams[TEAMS]; /* Never freed, since a late worker may read one. */
  worker workers[TK_MAX_THREADS];
} pool;

#define LOAD(place) atomic_load_explicit(&(place), memory_order_acquire)
#define STORE(place, value) atomic_store_explicit(&(place), value, memory_order_release)

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

typedef struct {
  int64_t spins, start;
} waiter;

/* Waits a moment, and returns about how many nanoseconds this waiter has spent so far. */
static int64_t wait_a_moment(waiter *wait) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#else
  __asm__ volatile("isb"); /* `yield` does nothing on most cores. */
#endif
  if (++wait->spins % SPINS_PER_CLOCK_READ) return 0;
  int64_t time = tk_nanoseconds();
  if (!wait->start) wait->start = time;
  if (time - wait->start > YIELD_AFTER_NS) sched_yield();
  return time - wait->start;
}

/* ---- Taking tasks ---- */

/* Runs what is left of one share, unless the worker is called to another team. Returns how many tasks it ran. */
static int64_t drain(const launch *job, int64_t share, int64_t rank) {
  int64_t each = job->count / job->threads, extra = job->count % job->threads;
  int64_t first = share * each + least(share, extra), length = each + (share < extra);
  int shift = 64 - __builtin_clzll((uint64_t)(length - 1) | 63) - (UNIT_BITS - 1);
  int64_t units = ((length - 1) >> shift) + 1, done = 0;
  _Atomic uint64_t *cursor = &job->team->shares[share].cursor;
  uint64_t fresh = job->number << 2 * UNIT_BITS, found = LOAD(*cursor);
  while (found >> 2 * UNIT_BITS <= job->number && (!rank || LOAD(pool.workers[job->first + rank].team) == job->team)) {
    int64_t taken = found < fresh ? 0 : (int64_t)(found - fresh);
    int64_t front = taken % (1 << UNIT_BITS), back = units - (taken >> UNIT_BITS);
    if (front == back) break;
    int64_t chunk = job->is_brief ? units : tk_chunk(units, back - front);
    uint64_t next = fresh + (uint64_t)(taken + (share == rank ? chunk : chunk << UNIT_BITS));
    if (!atomic_compare_exchange_weak(cursor, &found, next)) continue;
    int64_t unit = share == rank ? front : back - chunk;
    int64_t begin = unit << shift, end = least((unit + chunk) << shift, length);
    job->task(job->closure, first + begin, first + end, rank);
    done += end - begin;
    found = next;
  }
  return done;
}

/* The shares 1, 2, 4... places on: few enough to cost little, and far enough to reach where the work is heavier. */
static int64_t steal(const launch *job, int64_t rank) {
  int64_t done = 0;
  for (int64_t step = 1; step < job->threads && !job->is_brief && LOAD(job->team->number) == job->number; step *= 2)
    done += drain(job, (rank + step) % job->threads, rank);
  return done;
}

/* ---- Workers ---- */

static void *work(void *argument);

/* If the system refuses, the worker's shares get stolen. */
static void start(worker *new_worker) {
  sigset_t blocked, before;
  sigfillset(&blocked); /* Signals are for the application's threads, except our own faults. */
  sigdelset(&blocked, SIGSEGV);
  sigdelset(&blocked, SIGBUS);
  sigdelset(&blocked, SIGILL);
  pthread_sigmask(SIG_SETMASK, &blocked, &before);
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, STACK_BYTES);
  pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
  pthread_t thread;
  pthread_create(&thread, &attributes, work, new_worker);
  pthread_attr_destroy(&attributes);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
}

/* Threads recruit each other as a binary tree, so that none starts or wakes more than two. */
static void recruit_children(const launch *job, int64_t parent) {
  for (int64_t rank = 2 * parent + 1; rank <= 2 * parent + 2 && rank < job->threads; rank++) {
    worker *child = &pool.workers[job->first + rank];
    if (LOAD(child->team) != job->team) atomic_store(&child->team, job->team);
    uint32_t state = atomic_load(&child->state) == AWAKE ? AWAKE : atomic_exchange(&child->state, AWAKE);
    if (state == ABSENT) start(child);
    if (state == PARKED) tk_wake(&child->state);
  }
}

static void park(worker *self, const launch *seen) {
  atomic_store(&self->state, PARKED);
  if (atomic_load(&self->team) == seen->team && atomic_load(&seen->team->number) == seen->number)
    while (atomic_load(&self->state) == PARKED) tk_sleep_on(&self->state);
  atomic_store(&self->state, AWAKE);
}

static void take_part(const launch *job, int64_t rank) {
  recruit_children(job, rank);
  tk_float_mode_swap(job->mode);
  _Atomic uint64_t *finished = &job->team->finished[rank / GROUP].tasks;
  int64_t done = drain(job, rank, rank);
  if (done) atomic_fetch_add_explicit(finished, (uint64_t)done, memory_order_release);
  if ((done = steal(job, rank))) atomic_fetch_add_explicit(finished, (uint64_t)done, memory_order_release);
}

/* Replaces `seen` if the team has another launch. */
static bool read_launch(tk_team *team, launch *seen) {
  uint64_t number = LOAD(team->number);
  if ((team == seen->team && number == seen->number) || number & 1) return false;
  launch job = {team, number, LOAD(team->task), LOAD(team->closure), LOAD(team->count),
                LOAD(team->threads), LOAD(team->first), LOAD(team->is_brief), LOAD(team->mode)};
  if (LOAD(team->number) != number) return false;
  *seen = job;
  return true;
}

static void *work(void *argument) {
  worker *self = argument;
  launch job = {0};
  tk_name_thread("tensorkiln");
  for (waiter wait = {0};;) {
    tk_team *team = LOAD(self->team);
    if (read_launch(team, &job)) {
      int64_t rank = self - pool.workers - job.first;
      if (rank > 0 && rank < job.threads) {
        take_part(&job, rank);
        wait = (waiter){0};
      }
    }
    int64_t idle = wait_a_moment(&wait);
    if (idle > SPIN_WITHIN_CALL_NS || (idle > SPIN_BETWEEN_CALLS_NS && !(LOAD(pool.seats) & team->seat))) {
      park(self, &job);
      wait = (waiter){0};
    }
  }
  return NULL;
}

/* The teams stay: a launch relies on nothing that one before it left half done. */
static void forget_threads(void) {
  STORE(pool.seats, 0);
  STORE(pool.processors, 0);
  for (worker *each = pool.workers; each < pool.workers + TK_MAX_THREADS; each++)
    if (LOAD(each->state) != ABSENT) STORE(each->state, ABSENT);
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, forget_threads); }

/* ---- Callers ---- */

tk_team *tk_pool_enter(uint64_t scale) {
  uint64_t seats = LOAD(pool.seats), seat;
  do {
    if (!(seat = ~seats & (seats + 1))) return NULL;
  } while (!atomic_compare_exchange_weak(&pool.seats, &seats, seats | seat));
  tk_team **place = &pool.teams[__builtin_ctzll(seat)], *team = *place;
  if (!team) {
    team = mmap(NULL, sizeof *team, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (team == MAP_FAILED) return atomic_fetch_and(&pool.seats, ~seat), NULL;
    team->seat = seat;
    atomic_signal_fence(memory_order_release); /* Another thread may fork. */
    *place = team;
  }
  team->scale = scale;
  return team;
}

void tk_pool_leave(tk_team *team) { atomic_fetch_and(&pool.seats, ~team->seat); }

/* Keeps the launch within its caller's part of the processors, or of `threads` if that is more. */
static void fit_among_callers(launch *job, int64_t threads) {
  uint64_t seats = LOAD(pool.seats), own = job->team->seat;
  if (seats == own) return;
  if (!LOAD(pool.processors)) STORE(pool.processors, least(tk_usable_processors(), TK_MAX_THREADS));
  int64_t processors = LOAD(pool.processors), cores = threads > processors ? threads : processors;
  int64_t callers = __builtin_popcountll(seats), before = __builtin_popcountll(seats & (own - 1));
  job->first = cores * before / callers;
  job->threads = least(job->threads, cores * (before + 1) / callers - job->first);
}

/* `threads_worth` is zero for a launch that is new, or whose place another has taken. */
static history *recall(tk_team *team, tk_task task, int64_t count) {
  const uint64_t mixer = UINT64_C(0x9e3779b97f4a7c15);
  uint64_t hash = (((uintptr_t)task << 6 | (uint64_t)__builtin_clzll((uint64_t)count)) * mixer ^ team->scale) * mixer;
  history *past = &team->histories[hash >> (64 - HISTORY_BITS)];
  if (past->tag != (uint32_t)(hash >> 20)) *past = (history){(uint32_t)(hash >> 20), 0};
  return past;
}

/* A change moves data between cores, so noise must not cause one, and one interrupted launch must not wake all. */
static void learn(history *past, int64_t nanoseconds) {
  int64_t was = past->threads_worth, worth = least(tk_threads_worth(nanoseconds), 4 * TK_MAX_THREADS);
  if (!was || worth > was)
    past->threads_worth = (uint32_t)(was ? least(worth, 4 * was) : worth);
  else if (tk_threads_worth(nanoseconds + nanoseconds / 2) < was)
    past->threads_worth /= 2;
}

static void publish(const launch *job) {
  tk_team *team = job->team;
  STORE(team->number, job->number - 1);
  STORE(team->task, job->task);
  STORE(team->closure, job->closure);
  STORE(team->count, job->count);
  STORE(team->threads, job->threads);
  STORE(team->first, job->first);
  STORE(team->is_brief, job->is_brief);
  STORE(team->mode, job->mode);
  atomic_store(&team->number, job->number); /* Ordered before the look at who is parked. */
}

static uint64_t finished_by_workers(const launch *job) {
  uint64_t tasks = 0;
  for (int64_t group = 0; group * GROUP < job->threads; group++) tasks += LOAD(job->team->finished[group].tasks);
  return tasks;
}

void tk_pool_launch(tk_team *team, tk_task task, const void *closure, int64_t count, int64_t threads) {
  threads = least(threads, TK_MAX_THREADS);
  history *past = recall(team, task, count);
  int64_t worth = past->threads_worth ? past->threads_worth : 4 * TK_MAX_THREADS;
  launch job = {team, team->last_number += 2, task, closure, count, least(worth, least(threads, count))};
  fit_among_callers(&job, threads);
  if (job.threads < 2) {
    int64_t began = tk_nanoseconds();
    task(closure, 0, count, 0);
    learn(past, tk_nanoseconds() - began);
    return;
  }
  job.is_brief = tk_is_brief(worth, job.threads), job.mode = tk_float_mode_read();

  uint64_t before = finished_by_workers(&job), goal = before + (uint64_t)count;
  publish(&job);
  recruit_children(&job, 0);
  int64_t began = tk_nanoseconds(), done = drain(&job, 0, 0);
  if (done) learn(past, (int64_t)((double)(tk_nanoseconds() - began) * (double)count / (double)done));
  goal -= (uint64_t)done;
  if (finished_by_workers(&job) != goal) goal -= (uint64_t)steal(&job, 0);
  /* Looking at a share takes its cursor from its thread's cache, so the caller looks at them all only if the
   * workers are late, or were too late for the last launch. */
  int64_t unseen = job.threads - 1;
  for (waiter wait = {0}; finished_by_workers(&job) != goal;) {
    if (unseen && (wait.start || team->was_alone))
      goal -= (uint64_t)drain(&job, unseen--, 0);
    else if (wait_a_moment(&wait) > SLEEP_AFTER_NS)
      usleep(50);
  }
  team->was_alone = goal == before;
}
