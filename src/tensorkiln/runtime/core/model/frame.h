/* One call of an entry, for any client. It checks the arrays, finds the results' shapes, lets results take
 * arguments' memory where that is safe, and moves what is not where the code can use it.
 *
 *     begin, `argument` for each in order, shapes, [`result` for some, settle], run, end
 *
 * Before `run`, the client gives fresh memory to each result's slot that has none. */
#ifndef TENSORKILN_FRAME_H
#define TENSORKILN_FRAME_H

#include "../profile.h"
#include "model.h"

typedef struct {
  char *data;
  int64_t bytes, rank;
  const int64_t *shape; /* Of a result. */
  uintptr_t begin, end; /* What the caller's array spans. A client that had to copy it says so here. */
  int64_t twin;         /* For a result, one more than the argument whose memory it has. */
  bool on_device, is_given, is_donated, is_claimed, overlaps;
  bool keeps_spare; /* A result with no memory gets some on the device, which is the client's after a good run. */
  tk_room spare;
} tk_slot;

typedef struct {
  const tk_model *model;
  tk_session *session;
  const tk_entry *entry;
  tk_slot *slots, **order; /* As the entry's specs. */
  void **buffers;
  int64_t *sizes, *next_size;

  /* The client may set these. The first three are as in `tk_call`. */
  bool (*interrupted)(void *host);
  void *host;
  const void *callbacks;
  tk_profile *profile;
  bool says_out; /* Messages call the memory for result N `out[N]`. */

  _Alignas(16) char room[4096];
} tk_frame;

/* `tk_frame_end` must follow even after a failure. */
int tk_frame_begin(tk_frame *frame, const tk_model *model, tk_session *session, const tk_entry *entry);
void tk_frame_end(tk_frame *frame);

int tk_frame_argument(tk_frame *frame, int64_t position, const tk_array *array);
int tk_frame_shapes(tk_frame *frame);
int tk_frame_result(tk_frame *frame, int64_t position, const tk_array *array);
/* Needed if a result was given, or an argument `is_donated`. It gives results the donors that they can take. */
int tk_frame_settle(tk_frame *frame);
int tk_frame_run(tk_frame *frame);

/* Such as "argument 0 (x)", for a position among the slots. */
void tk_say_slot(tk_report *report, const tk_frame *frame, int64_t slot);

#endif
