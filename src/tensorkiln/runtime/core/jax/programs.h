/* PJRT's executables, loaded or not: ours are all loaded. */
#ifndef TENSORKILN_PROGRAMS_H
#define TENSORKILN_PROGRAMS_H

#include "../python/shared.h"

#include "pjrt.h"

enum { KEPT = 'k', DONATED = 'd', TOKEN = 't' };

typedef struct Program {
  atomic_int holders;
  bool is_deleted;
  _Atomic int64_t nanoseconds; /* Of its latest call. */
  int64_t slack;               /* From that call's return, until the caller next needed us. */
  struct Program *next; /* Among those that wait for the GIL to be freed. */
  PyObject *owner;      /* A `JaxProgram`, which holds the model and all text. */
  const tk_model *model;
  const char *name, *fingerprint, *source, *options;
  Py_ssize_t source_bytes, options_bytes;
  /* These count tokens too. */
  Py_ssize_t inputs, outputs;
  const char *roles; /* KEPT, DONATED or TOKEN for each input. */
  const char *homes; /* The number of a memory, or TOKEN, for each output. */
  int *types;
  int64_t *dims;
  size_t *ranks, *kind_sizes;
  const char **kinds;
  void **layouts; /* Of the outputs, and then the inputs. */
  pjrt_NamedValue costs[2];
  tk_arena *arena;
} Program;

void tk_program_drop(Program *program);

/* `compile` makes a `JaxProgram`, and `describe` words an exception. */
void tk_pjrt_use_python(PyObject *compile, PyObject *describe);
/* Takes the exception that is set. The caller holds the GIL. */
Error *tk_pjrt_python_error(int code);

#endif
