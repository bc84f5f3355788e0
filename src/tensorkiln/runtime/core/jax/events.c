/* PJRT's errors and events, and the lock. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "pjrt.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t change = PTHREAD_COND_INITIALIZER;

void tk_pjrt_lock(void) { pthread_mutex_lock(&lock); }
void tk_pjrt_unlock(void) { pthread_mutex_unlock(&lock); }
void tk_pjrt_tell_waiters(void) { pthread_cond_broadcast(&change); }
void tk_pjrt_reset_lock(void) { pthread_mutex_init(&lock, NULL), pthread_cond_init(&change, NULL); }
void tk_pjrt_keep(void *anything) {}

void tk_pjrt_wait(bool is_brief) {
  struct timespec time;
  clock_gettime(CLOCK_REALTIME, &time);
  time.tv_nsec += 50000000, time.tv_sec += time.tv_nsec / 1000000000, time.tv_nsec %= 1000000000;
  is_brief ? pthread_cond_timedwait(&change, &lock, &time) : pthread_cond_wait(&change, &lock);
}

static void destroy(Error *error) {
  if (error != &tk_pjrt_no_memory && error != &tk_pjrt_interrupted) free(error);
}

static void tell(const Error *error, const char **message, size_t *size) { *size = strlen(*message = error->message); }
static int code_of(const Error *error) { return error->code; }

static const struct {
  size_t struct_size, instance_size;
  void *extension_start, *destroy, *message, *get_code, *for_each_payload;
} METHODS = {sizeof METHODS, sizeof(Error), NULL, destroy, tell, code_of, tk_pjrt_keep};

Error tk_pjrt_no_memory = {&METHODS, RESOURCE_EXHAUSTED, "out of memory"};
Error tk_pjrt_interrupted = {&METHODS, CANCELLED, "the call that computed this array was interrupted"};

Error *tk_pjrt_error(int code, const char *message) {
  Error *error = malloc(sizeof *error + strlen(message) + 1);
  if (!error) return &tk_pjrt_no_memory;
  *error = (Error){&METHODS, code, strcpy((char *)(error + 1), message)};
  return error;
}

PJRT(0, Error_Destroy, Error *error;) { return destroy(a->error), NULL; }

PJRT(1, Error_Message, Error *error; const char *message; size_t message_size;) {
  return GIVE_TEXT(message, a->error->message);
}

PJRT(2, Error_GetCode, Error *error; int code;) { return a->code = a->error->code, NULL; }
PJRT(132, Error_ForEachPayload) { return NULL; }

struct Event {
  atomic_bool is_ready;
  Error *error;
  atomic_int holders; /* Zero for those that last for ever. */
  void (*callback)(Error *error, void *argument);
  void *argument;
  Event *next;
};

Event *tk_event_ready(Error *error) {
  static Event ready[] = {{true}, {true, &tk_pjrt_no_memory}, {true, &tk_pjrt_interrupted}};
  return &ready[!!error + (error == &tk_pjrt_interrupted)];
}

Event *tk_event_pending(Event *others) {
  Event *event = calloc(1, sizeof *event);
  if (event) *event = (Event){.holders = 2, .next = others};
  return event;
}

static void let_go(Event *event) {
  if (event && event->holders && !--event->holders) free(event);
}

void tk_events_set(Event *event, Error *error) {
  for (Event *next; event; event = next) {
    tk_pjrt_lock();
    event->error = error, next = event->next;
    event->is_ready = true;
    bool is_awaited = event->callback;
    if (!is_awaited) tk_pjrt_tell_waiters();
    tk_pjrt_unlock();
    if (is_awaited) event->callback(error, event->argument);
    let_go(event);
  }
}

PJRT(5, Event_Destroy, Event *event;) { return let_go(a->event), NULL; }
PJRT(6, Event_IsReady, Event *event; bool is_ready;) { return a->is_ready = a->event->is_ready, NULL; }
PJRT(7, Event_Error, Event *event;) { return a->event->error; }

PJRT(8, Event_Await, Event *event;) {
  for (tk_pjrt_lock(); !a->event->is_ready;) tk_pjrt_wait(true);
  return tk_pjrt_unlock(), a->event->error;
}

PJRT(9, Event_OnReady, Event *event; void (*callback)(Error *, void *); void *user_arg;) {
  tk_pjrt_lock();
  bool is_ready = a->event->is_ready;
  if (!is_ready) a->event->callback = a->callback, a->event->argument = a->user_arg;
  tk_pjrt_unlock();
  if (is_ready) a->callback(a->event->error, a->user_arg);
  return NULL;
}
