/* A file's best variant, loaded on one device, with its weights and its sessions. */
#ifndef TENSORKILN_MODEL_H
#define TENSORKILN_MODEL_H

#include <pthread.h>

#include "../call.h"
#include "../library.h"
#include "choice.h"

typedef struct {
  tk_shapes_function shapes;
  tk_main_function main;
  atomic_bool needs_no_shapes; /* All its sizes are fixed, and `shapes` has succeeded once. */
} tk_functions;

/* Memory on a model's device. */
typedef struct tk_room {
  char *data;
  tk_buffer *buffer; /* On a GPU. */
  struct tk_room *next;
} tk_room;

struct tk_model {
  const tk_file *file;
  tk_choice choice;
  int64_t threads;
  tk_library library;
  tk_device_program on_gpu;
  const char *constants; /* On the device, with the prepared weights after them. */
  char *copy;            /* Of the constants, on the CPU, if the file's own will not do. */
  bool has_weights;
  const tk_outside *outside; /* A client may set it. */
  tk_room *given; /* By `tk_allocate`. */
  tk_functions functions[]; /* For each entry, and then the set-up. */
};

struct tk_session {
  const tk_model *model;
  pthread_mutex_t lock;
  atomic_uint forks; /* Tells whether the lock is this process's. */
  bool is_changing;  /* It stays set in a child that was forked in the middle of a change. */
  int64_t count;
  tk_room state[];
};

/* `text` is what was asked for, or NULL for TENSORKILN_THREADS, or else every usable core. */
int tk_count_threads(const char *text, int64_t *threads);

/* The file must outlive it. */
int tk_model_open(const tk_file *file, const char *device, int64_t threads, tk_model **model);
void tk_model_close(tk_model *model);

/* The entry of that name; or for NULL the only one, or "main". */
int tk_model_entry(const tk_file *file, const char *name, const tk_entry **entry);

/* Checks the external weights, and runs the set-up on them. */
int tk_model_set_weights(tk_model *model, const char *const *names, const tk_array *arrays, int64_t count);
int tk_model_load_weights(tk_model *model, const char *path);
/* The failure of a model that has not had them. */
int tk_model_lacks_weights(const tk_file *file);

/* A stretch of work on the model's device. These do nothing more after the visit's first failure. */
static inline tk_visit tk_model_enter(const tk_model *model) {
  return model->choice.device ? tk_device_enter(model->choice.device) : (tk_visit){0};
}
void tk_room_take(tk_visit *visit, const tk_model *model, int64_t bytes, tk_room *room);
void tk_room_give(tk_room *room);
void tk_model_copy(tk_visit *visit, tk_direction direction, void *to, const void *from, int64_t bytes);
/* Waits for the device, even after a failure, so that the caller's memory is its own again. */
void tk_model_wait(tk_visit *visit);

int tk_session_create(const tk_model *model, tk_session **session);
void tk_session_destroy(tk_session *session); /* The model may have gone already. */
/* Waits for the session's turn. `interrupted` and `host` are as in `tk_call`. */
int tk_session_lock(tk_session *session, bool writes, bool (*interrupted)(void *host), void *host);
void tk_session_unlock(tk_session *session);
int tk_session_clear(tk_session *session);
int tk_session_check(const tk_session *session, int64_t position, const tk_array *array);
/* Reads or writes one array of the state. */
int tk_session_copy(tk_session *session, int64_t position, const tk_array *array, bool writes);

#endif
