/* Runs calls on a thread of its own, in order, so that Python can prepare the next one meanwhile.
 *
 * Handing a call over costs tens of microseconds if its result is wanted at once. So each program is queued only
 * while that has been seen to pay: when it takes a while, and the main thread then goes on to other work. */
#ifndef TENSORKILN_QUEUE_H
#define TENSORKILN_QUEUE_H

#include "../model/frame.h"
#include "programs.h"

/* One call, queued or not. */
typedef struct Job {
  struct Job *next;
  Program *program;
  Event *events; /* Those that wait for it. */
  int64_t fresh_bytes;
  tk_frame frame;
  Storage *held[]; /* As the frame's slots, or NULL. */
} Job;

/* A queued call cannot be interrupted, nor fail but for lack of memory. */
bool tk_queue_may_take(const Program *program);
bool tk_queue_would_pay(const Program *program);
bool tk_queue_has_room(void); /* The caller has the lock. */
/* It takes over the job, whose frame is ready to run. */
void tk_queue_add(Job *job);

/* Runs it here, and learns how long it takes. Returns a tk_status. */
int tk_job_run(Job *job);
void tk_job_end(Job *job);

/* Starts the clock of the time that the caller spends before it next needs us. */
void tk_queue_note_return(Program *program);
void tk_queue_note_call(const Program *program);

#endif
