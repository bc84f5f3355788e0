#include "queue.h"

#include <sched.h>
#include <signal.h>

#include "../system.h"

enum {
  LEAST_NS = 20000,   /* Of the overlap that pays for handing a call over. */
  LEAST_SHARE = 16,   /* Nor does less than this part of the call pay for sharing the cores with Python. */
  SPIN_NS = 200000,   /* Before the thread sleeps. */
  MOST_JOBS = 16,     /* Beyond the first two, these bound how far Python runs ahead. */
  MOST_BYTES = 32 << 20,
};

static Job *_Atomic first, *last;
static int64_t jobs, bytes, returned_at;
static bool has_thread;
static Program *watched; /* Only the main thread uses it and `returned_at`. */

static bool is_main_thread(void) {
  static _Thread_local int known;
  return (known ? known : (known = 1 + tk_is_main_thread())) == 2;
}

/* Other threads' calls stay on those threads, and so run side by side. */
bool tk_queue_may_take(const Program *program) {
  return !program->model->outside && program->model->threads > 1 && is_main_thread();
}

bool tk_queue_would_pay(const Program *program) {
  int64_t nanoseconds = program->nanoseconds;
  return nanoseconds > LEAST_NS && program->slack > LEAST_NS && program->slack > nanoseconds / LEAST_SHARE;
}

bool tk_queue_has_room(void) { return jobs < 2 || (jobs < MOST_JOBS && bytes < MOST_BYTES); }

void tk_queue_note_need(void) {
  if (!is_main_thread() || !watched) return;
  Program *program = watched;
  watched = NULL, program->slack = tk_nanoseconds() - returned_at;
  tk_program_drop(program);
}

void tk_queue_note_call(const Program *program) {
  if (program->nanoseconds > LEAST_NS) tk_queue_note_need();
}

void tk_queue_note_return(Program *program) {
  if (program->nanoseconds <= LEAST_NS || !tk_queue_may_take(program)) return;
  tk_queue_note_need();
  program->holders++;
  watched = program, returned_at = tk_nanoseconds();
}

int tk_job_run(Job *job) {
  int64_t start = tk_nanoseconds();
  int status = tk_frame_run(&job->frame);
  atomic_store_explicit(&job->program->nanoseconds, tk_nanoseconds() - start, memory_order_relaxed);
  return status;
}

void tk_job_end(Job *job) {
  for (int64_t i = 0; i < job->frame.entry->count; i++) tk_storage_drop(job->held[i]);
  tk_frame_end(&job->frame);
  free(job);
}

static void run_first(void) {
  Job *job = first;
  const tk_entry *entry = job->frame.entry;
  Error *failure = NULL;
  for (int64_t i = 0; i < entry->arguments && !failure; i++) failure = job->held[i]->failure;
  if (!failure && tk_job_run(job)) failure = &tk_pjrt_no_memory;
  tk_pjrt_lock();
  for (int64_t i = 0; i < entry->count; i++) {
    Storage *storage = job->held[i];
    if (!storage) continue;
    storage->queued--;
    if (i >= entry->first_result) storage->failure = failure;
    if (storage->writer == job) storage->writer = NULL;
  }
  first = job->next;
  jobs--, bytes -= job->fresh_bytes;
  tk_pjrt_tell_waiters();
  tk_pjrt_unlock();
  Program *program = job->program;
  Event *events = job->events;
  tk_job_end(job);
  tk_events_set(events, failure);
  tk_program_drop(program);
}

static void *work(void *unused) {
  tk_name_thread("tensorkiln-jax");
  for (;; run_first()) {
    for (int64_t start = tk_nanoseconds(); !first && tk_nanoseconds() - start < SPIN_NS;) sched_yield();
    tk_pjrt_lock();
    while (!first) tk_pjrt_wait(false);
    tk_pjrt_unlock();
  }
  return NULL;
}

void tk_queue_add(Job *job) {
  job->program->holders++;
  tk_pjrt_lock();
  for (int64_t i = 0; i < job->frame.entry->count; i++) {
    if (job->held[i]) job->held[i]->queued++;
    if (job->held[i] && i >= job->frame.entry->first_result) job->held[i]->writer = job;
  }
  if (first) last->next = job; else first = job;
  last = job, jobs++, bytes += job->fresh_bytes;
  tk_pjrt_tell_waiters();
  tk_pjrt_unlock();
  if (has_thread) return;
  pthread_t thread;
  sigset_t all, before; /* Signals are for Python's thread. */
  sigfillset(&all), pthread_sigmask(SIG_SETMASK, &all, &before);
  has_thread = !pthread_create(&thread, NULL, work, NULL);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  if (!has_thread) run_first();
}

Event *tk_event_of(const Buffer *buffer) {
  Event *event = NULL;
  tk_pjrt_lock();
  const Storage *storage = buffer->storage;
  if (storage && storage->writer) {
    if ((event = tk_event_pending(storage->writer->events))) storage->writer->events = event;
  } else {
    event = tk_event_ready(storage ? storage->failure : NULL);
  }
  tk_pjrt_unlock();
  return event ? event : tk_event_ready(&tk_pjrt_no_memory);
}

static void before_fork(void) {
  for (tk_pjrt_lock(); first;) tk_pjrt_wait(false);
}

static void in_child(void) { has_thread = false, tk_pjrt_reset_lock(); }

/* Later than the handlers of the memory and the pool, so that ours runs before them while the queue needs both. */
void tk_pjrt_watch_forks(void) { pthread_atfork(before_fork, tk_pjrt_unlock, in_child); }
