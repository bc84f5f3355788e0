/* PJRT's buffers in and out of a frame. It needs no GIL unless the program calls Python, runs long or fails. */
#include "queue.h"

#include "../system.h"

typedef enum { HERE, QUEUED, NOWHERE } Road;
typedef struct { const void *callbacks; } Context;
typedef struct {
  PJRT_HEADER; void *send_callbacks; void *recv_callbacks; size_t num_send_ops; size_t num_recv_ops; int launch_id;
  const int64_t *non_donatable_input_indices; size_t num_non_donatable_input_indices; Context *context;
} pjrt_ExecuteOptions;

PJRT(98, ExecuteContext_Create, Context *context;) {
  return (a->context = calloc(1, sizeof(Context))) ? NULL : &tk_pjrt_no_memory;
}

PJRT(99, ExecuteContext_Destroy, Context *context;) { return free(a->context), NULL; }
/* The only user data that JAX gives is its list of callbacks. */
PJRT(FOREIGN + 1, FFI_UserData_Add, Context *context; struct { int64_t type_id; void *data; } user_data;) {
  return a->context->callbacks = a->user_data.data, NULL;
}

static bool is_donated(const Program *program, const pjrt_ExecuteOptions *options, int64_t input) {
  if (program->roles[input] != DONATED) return false;
  for (size_t i = 0; i < options->num_non_donatable_input_indices; i++)
    if (options->non_donatable_input_indices[i] == input) return false;
  return true;
}

static bool run_signal_handlers(void *unused) {
  if (!tk_is_main_thread()) return false; /* Python runs them there only. */
  PyGILState_STATE gil = PyGILState_Ensure();
  bool raised = PyErr_CheckSignals() < 0;
  PyGILState_Release(gil);
  return raised;
}

/* The caller of these three has the lock.
 *
 * Waits for room in the queue, or else for the arguments. Another library's memory is never queued, since its owner
 * may change it after the call, and giving it back may need the GIL. */
static Road choose_road(const Program *program, Buffer *const *inputs) {
  for (;;) {
    bool may_queue = tk_queue_may_take(program), is_early = false;
    for (int64_t i = 0; i < program->inputs; i++)
      if (program->roles[i] != TOKEN && inputs[i]->storage)
        may_queue &= inputs[i]->storage->is_ours, is_early |= !!inputs[i]->storage->writer;
    bool queues = may_queue && (is_early || tk_queue_would_pay(program));
    if (queues ? tk_queue_has_room() : !is_early) return queues ? QUEUED : HERE;
    tk_pjrt_wait(true);
    tk_pjrt_unlock();
    bool is_interrupted = run_signal_handlers(NULL);
    tk_pjrt_lock();
    if (is_interrupted) return NOWHERE;
  }
}

static Error *describe_arguments(tk_frame *frame, const Program *program, const pjrt_ExecuteOptions *options,
    Buffer *const *inputs) {
  static uint64_t turn;
  turn += 2;
  for (int64_t i = 0, slot = 0; i < program->inputs; i++) {
    Buffer *buffer = inputs[i];
    if (program->roles[i] == TOKEN) continue;
    if (buffer->is_deleted) return tk_pjrt_error(INVALID_ARGUMENT, "Buffer has been deleted or donated.");
    if (buffer->storage->failure) return buffer->storage->failure;
    bool donates = is_donated(program, options, i);
    if (buffer->used_in >= turn && (donates || buffer->used_in & 1))
      return tk_pjrt_error(INVALID_ARGUMENT, "Attempt to donate a buffer which is used by the same call to Execute().");
    buffer->used_in = turn + donates;
    tk_array array = {buffer->storage->data, tk_pjrt_type_name(buffer->type), (int64_t)buffer->rank, buffer->shape};
    if (tk_frame_argument(frame, slot++, &array)) return tk_pjrt_error(INVALID_ARGUMENT, tk_problem());
  }
  return NULL;
}

/* A donor is deleted unless it is lent, as on XLA, and is written only if nobody else will have its memory. */
static bool hold_arguments(Job *job, Buffer *const *inputs, Road road) {
  const Program *program = job->program;
  bool has_donors = false;
  for (int64_t i = 0, slot = 0; i < program->inputs; i++) {
    if (program->roles[i] == TOKEN) continue;
    Storage *storage = job->held[slot] = inputs[i]->storage;
    if (inputs[i]->used_in & 1 && !inputs[i]->lent) {
      inputs[i]->is_deleted = true, inputs[i]->storage = NULL;
      bool is_free = storage->is_ours && storage->holders == 1 + (road == QUEUED ? storage->queued : 0);
      has_donors |= job->frame.slots[slot].is_donated = is_free;
    } else {
      storage->holders++;
    }
    slot++;
  }
  return has_donors;
}

/* A program with effects has one more result, which stands for them and goes nowhere. */
static bool make_results(Job *job, Buffer **outputs) {
  const Program *program = job->program;
  tk_frame *frame = &job->frame;
  static char nowhere;
  tk_slot *slot = frame->slots + frame->entry->first_result, *end = slot + frame->entry->results;
  for (int64_t i = 0; i < program->outputs; i++) {
    if (program->homes[i] == TOKEN) {
      outputs[i] = tk_pjrt_buffer(PJRT_TOKEN, 0, NULL, NULL);
      if (!outputs[i] || !(outputs[i]->storage = tk_storage_take(0))) return false;
      continue;
    }
    outputs[i] = tk_pjrt_buffer(program->types[i], (size_t)slot->rank, slot->shape,
        &tk_pjrt_memories[(int)program->homes[i]]);
    if (!outputs[i]) return false;
    Storage *storage = outputs[i]->storage = slot->twin ? job->held[slot->twin - 1] : tk_storage_take(slot->bytes);
    if (!storage) return false;
    storage->holders += 1 + !!slot->twin;
    job->held[slot - frame->slots] = storage, job->fresh_bytes += slot->twin ? 0 : slot->bytes;
    slot++->data = storage->data;
  }
  if (slot < end && !slot->twin) slot->data = &nowhere;
  return true;
}

static int raise_again(void *exception) {
  PyErr_SetObject((PyObject *)Py_TYPE(exception), exception);
  Py_DECREF(exception);
  return -1;
}

/* JAX would turn a KeyboardInterrupt into an error of its own. So the call seems to succeed, and Python raises it
 * at its next step. */
static Error *explain(int status) {
  PyGILState_STATE gil = PyGILState_Ensure();
  Error *error = NULL;
  if (!PyErr_Occurred()) {
    error = tk_pjrt_error(status == TK_OUT_OF_MEMORY ? RESOURCE_EXHAUSTED : INTERNAL, tk_problem());
  } else if (status != TK_INTERRUPTED && (PyErr_ExceptionMatches(PyExc_Exception) || !tk_is_main_thread())) {
    error = tk_pjrt_python_error(INTERNAL);
  } else {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    Py_XDECREF(type), Py_XDECREF(traceback);
    if (Py_AddPendingCall(raise_again, value)) Py_DECREF(value), error = &tk_pjrt_interrupted;
  }
  PyGILState_Release(gil);
  return error;
}

/* Sets `*queued` if the queue has taken over the job. */
static Error *run(Job *job, const pjrt_ExecuteOptions *options, Buffer *const *inputs, Buffer **outputs, bool *queued) {
  tk_frame *frame = &job->frame;
  tk_pjrt_lock();
  Road road = choose_road(job->program, inputs);
  Error *error = describe_arguments(frame, job->program, options, inputs);
  bool has_donors = !error && hold_arguments(job, inputs, road);
  tk_pjrt_unlock();
  if (!error && (tk_frame_shapes(frame) || (has_donors && tk_frame_settle(frame)))) error = tk_pjrt_error(INTERNAL,
      tk_problem());
  if (!error && !make_results(job, outputs)) error = &tk_pjrt_no_memory;
  if (error) return road == NOWHERE ? (explain(TK_INTERRUPTED), error) : error;
  if ((*queued = road == QUEUED)) return tk_queue_add(job), NULL;
  frame->interrupted = run_signal_handlers;
  frame->callbacks = options->context ? options->context->callbacks : NULL;
  int status = road == NOWHERE ? TK_INTERRUPTED : tk_job_run(job);
  for (int64_t i = frame->entry->first_result; status && i < frame->entry->count; i++)
    if (job->held[i]) job->held[i]->failure = &tk_pjrt_interrupted;
  return status ? explain(status) : NULL;
}

PJRT(55, LoadedExecutable_Execute, Program *executable; pjrt_ExecuteOptions *options;
     Buffer *const *const *argument_lists;
     size_t num_devices; Py_ssize_t num_args; Buffer **const *output_lists; Event **device_complete_events;) {
  Program *program = a->executable;
  const tk_entry *entry = program->model->file->entries;
  if (a->num_devices != 1 || a->num_args != program->inputs || program->is_deleted)
    return tk_pjrt_error(INVALID_ARGUMENT, "the executable is deleted, or was given too few or too many arrays");
  tk_queue_note_call(program);
  Job *job = malloc(sizeof *job + (size_t)entry->count * sizeof(Storage *));
  if (!job) return &tk_pjrt_no_memory;
  job->next = NULL, job->program = program, job->events = NULL, job->fresh_bytes = 0;
  Buffer **outputs = a->output_lists[0];
  for (int64_t i = 0; i < entry->count; i++) job->held[i] = NULL;
  for (int64_t i = 0; i < program->outputs; i++) outputs[i] = NULL;
  bool queued = false;
  Error *error = tk_frame_begin(&job->frame, program->model, NULL, entry)
                     ? &tk_pjrt_no_memory
                     : run(job, a->options, a->argument_lists[0], outputs, &queued);
  if (!queued) tk_job_end(job);
  for (int64_t i = 0; error && i < program->outputs; i++) tk_pjrt_drop(outputs[i]), outputs[i] = NULL;
  /* JAX waits for this event only for the sake of effects, and a call with any is over by now. */
  if (a->device_complete_events && !error) a->device_complete_events[0] = tk_event_ready(NULL);
  return tk_queue_note_return(program), error;
}
