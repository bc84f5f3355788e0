/* Has Python compile a program, and answers JAX's questions about it. */
#include "programs.h"

#include "../file/arena.h"

static PyObject *compile, *describe;
static Program *spent;

void tk_pjrt_use_python(PyObject *compiler, PyObject *describer) {
  Py_XSETREF(compile, Py_NewRef(compiler));
  Py_XSETREF(describe, Py_NewRef(describer));
}

Error *tk_pjrt_python_error(int code) {
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  if (traceback) PyException_SetTraceback(value, traceback);
  PyObject *text = PyObject_CallOneArg(describe, value);
  Error *error = text ? tk_pjrt_error(code, PyBytes_AS_STRING(text)) : &tk_pjrt_no_memory;
  PyErr_Clear();
  Py_XDECREF(text), Py_XDECREF(type), Py_XDECREF(value), Py_XDECREF(traceback);
  return error;
}

/* A destructor may hold locks of XLA's, so it must not wait for the GIL. */
static void free_spent(void) {
  tk_pjrt_lock();
  Program *program = spent, *next;
  spent = NULL;
  tk_pjrt_unlock();
  for (; program; program = next) next = program->next, Py_XDECREF(program->owner), tk_arena_free(program->arena),
      free(program);
}

void tk_program_drop(Program *program) {
  if (!program || --program->holders) return;
  tk_pjrt_lock();
  program->next = spent, spent = program;
  tk_pjrt_unlock();
  if (Py_IsInitialized() && PyGILState_Check()) free_spent();
}

static bool list_arrays(Program *p) {
  const tk_entry *entry = p->model->file->entries;
  size_t count = (size_t)p->outputs + 1, axes = 0;
  for (int64_t i = 0; i < entry->results; i++) axes += (size_t)entry->specs[entry->first_result + i].rank;
  if (!(p->types = tk_arena_take(&p->arena, count, sizeof(int))) ||
      !(p->dims = tk_arena_take(&p->arena, axes + 1, 8)) ||
      !(p->ranks = tk_arena_take(&p->arena, count, 8)) || !(p->kinds = tk_arena_take(&p->arena, count, 8)) ||
      !(p->kind_sizes = tk_arena_take(&p->arena, count, 8)) ||
      !(p->layouts = tk_arena_take(&p->arena, count + (size_t)p->inputs, 8)))
    return PyErr_NoMemory();
  static const tk_spec A_TOKEN = {.type = "token"};
  const tk_spec *next = entry->specs + entry->first_result;
  int64_t *dims = p->dims;
  for (Py_ssize_t i = 0; i < p->outputs; i++) {
    const tk_spec *spec = p->homes[i] == TOKEN ? &A_TOKEN : next++;
    p->types[i] = tk_pjrt_type(spec->type), p->ranks[i] = (size_t)spec->rank,
        p->layouts[i] = tk_pjrt_layout(p->ranks[i]);
    for (int64_t axis = 0; axis < spec->rank; axis++) *dims++ = spec->shape[axis];
    p->kind_sizes[i] = strlen(p->kinds[i] = tk_pjrt_memories[p->homes[i] == TOKEN ? 0 : p->homes[i]].kind);
  }
  next = entry->specs;
  for (Py_ssize_t i = 0; i < p->inputs; i++)
    p->layouts[p->outputs + i] = tk_pjrt_layout(p->roles[i] == TOKEN ? 0 : (size_t)next++->rank);
  return true;
}

static Error *build(const char *source, size_t bytes, const char *options, size_t options_bytes, Program **made) {
  Program *p = *made = calloc(1, sizeof *p);
  if (!p) return &tk_pjrt_no_memory;
  p->holders = 1;
  PyGILState_STATE gil = PyGILState_Ensure();
  free_spent();
  Model *model;
  PyObject *kept;
  p->owner = PyObject_CallFunction(compile, "y#y#", source, (Py_ssize_t)bytes, options ?
      options : "", (Py_ssize_t)options_bytes);
  bool good = p->owner && PyArg_ParseTuple(p->owner, "O!ssy#y#y#y#O", &ModelType, &model, &p->name, &p->fingerprint,
      &p->source,
                                           &p->source_bytes, &p->options, &p->options_bytes, &p->roles, &p->inputs,
     &p->homes,
                                           &p->outputs, &kept);
  Error *error = good && (p->model = model->model, list_arrays(p)) ? NULL : tk_pjrt_python_error(INVALID_ARGUMENT);
  if (error) tk_program_drop(p);
  PyGILState_Release(gil);
  return error;
}

PJRT(20, Client_Compile, void *client; const pjrt_Program *program; const char *compile_options;
     size_t compile_options_size;
     Program *executable;) {
  if (a->program->format_size != 4 || memcmp(a->program->format, "mlir", 4))
    return tk_pjrt_error(UNIMPLEMENTED, "tensorkiln's JAX back end compiles only StableHLO");
  return build(a->program->code, a->program->code_size, a->compile_options, a->compile_options_size, &a->executable);
}

/* A serialised executable is only its source, since our own cache has the code. */
PJRT(49, Executable_Serialize, Program *executable; const char *serialized_bytes; size_t serialized_bytes_size;
     void *serialized_executable; void (*serialized_executable_deleter)(void *);) {
  a->serialized_bytes = a->executable->source, a->serialized_bytes_size = (size_t)a->executable->source_bytes;
  return a->serialized_executable = a->executable, a->serialized_executable_deleter = tk_pjrt_keep, NULL;
}

PJRT(56, Executable_DeserializeAndLoad, void *client; const char *serialized_executable;
     size_t serialized_executable_size;
     Program *loaded_executable; const char *overridden_serialized_compile_options;
     size_t overridden_serialized_compile_options_size;) {
  return build(a->serialized_executable, a->serialized_executable_size, a->overridden_serialized_compile_options,
               a->overridden_serialized_compile_options_size, &a->loaded_executable);
}

PJRT(124, Executable_GetCompileOptions, Program *executable; const char *serialized_bytes; size_t serialized_bytes_size;
     void *serialized_compile_options; void (*serialized_compile_options_deleter)(void *);) {
  a->serialized_bytes = a->executable->options, a->serialized_bytes_size = (size_t)a->executable->options_bytes;
  return a->serialized_compile_options = a->executable, a->serialized_compile_options_deleter = tk_pjrt_keep, NULL;
}

/* For `as_text`. It is asked first for the size. */
PJRT(48, Executable_OptimizedProgram, Program *executable; pjrt_Program *program;) {
  a->program->format = "mlir", a->program->format_size = 4, a->program->code_size = (size_t)a->executable->source_bytes;
  if (a->program->code) memcpy(a->program->code, a->executable->source, a->program->code_size);
  return NULL;
}

/* Operations, bytes moved, and bytes of code, arguments, results, donations and temporaries. */
static Error *measure(const Program *program, int64_t n[7]) {
  PyGILState_STATE gil = PyGILState_Ensure();
  PyObject *found = PyObject_CallMethod(program->owner, "measure", NULL);
  bool good = found && PyArg_ParseTuple(found, "lllllll", n, n + 1, n + 2, n + 3, n + 4, n + 5, n + 6);
  Error *error = good ? NULL : tk_pjrt_python_error(INTERNAL);
  Py_XDECREF(found);
  PyGILState_Release(gil);
  return error;
}

PJRT(46, Executable_GetCostAnalysis, Program *executable; size_t num_properties; const pjrt_NamedValue *properties;) {
  static const char *const NAMES[] = {"flops", "bytes accessed"};
  int64_t n[7] = {0};
  Error *error = measure(a->executable, n);
  for (int i = 0; i < 2; i++)
    a->executable->costs[i] = (pjrt_NamedValue){sizeof(pjrt_NamedValue), NULL, NAMES[i], strlen(NAMES[i]), 3,
        {.number = (float)n[i]}, 1};
  return a->properties = a->executable->costs, a->num_properties = 2, error;
}

PJRT(96, Executable_GetCompiledMemoryStats, Program *executable; int64_t generated_code_size_in_bytes;) {
  int64_t n[7] = {0}, *first = &a->generated_code_size_in_bytes;
  Error *error = measure(a->executable, n);
  memset(first, 0, a->struct_size - (size_t)((char *)first - (char *)a));
  return memcpy(first, n + 2, 5 * sizeof *n), error;
}

PJRT(45, Executable_SizeOfGeneratedCodeInBytes, Program *executable; size_t size_in_bytes;) {
  return a->size_in_bytes = a->executable->model->library.code_bytes, NULL;
}

PJRT(40, Executable_Destroy, Program *executable;) { return tk_program_drop(a->executable), NULL; }
PJRT(50, LoadedExecutable_Destroy, Program *executable;) { return tk_program_drop(a->executable), NULL; }

PJRT(51, LoadedExecutable_GetExecutable, Program *loaded_executable; Program *executable;) {
  a->loaded_executable->holders++;
  return a->executable = a->loaded_executable, NULL;
}

PJRT(53, LoadedExecutable_Delete, Program *executable;) { return a->executable->is_deleted = true, NULL; }

PJRT(54, LoadedExecutable_IsDeleted, Program *executable; bool is_deleted;) {
  return a->is_deleted = a->executable->is_deleted, NULL;
}

PJRT(41, Executable_Name, Program *executable; const char *executable_name; size_t executable_name_size;) {
  return GIVE_TEXT(executable_name, a->executable->name);
}

PJRT(42, Executable_NumReplicas, Program *executable; size_t num_replicas;) { return a->num_replicas = 1, NULL; }
PJRT(43, Executable_NumPartitions, Program *executable; size_t num_partitions;) { return a->num_partitions = 1, NULL; }

PJRT(44, Executable_NumOutputs, Program *executable; Py_ssize_t num_outputs;) {
  return a->num_outputs = a->executable->outputs, NULL;
}

PJRT(94, Executable_Fingerprint, Program *executable; const char *executable_fingerprint;
     size_t executable_fingerprint_size;) {
  return GIVE_TEXT(executable_fingerprint, a->executable->fingerprint);
}

PJRT(47, Executable_OutputMemoryKinds, Program *executable; Py_ssize_t num_outputs; const char **memory_kinds;
     const size_t *memory_kind_sizes;) {
  return a->num_outputs = a->executable->outputs, a->memory_kinds = a->executable->kinds,
      a->memory_kind_sizes = a->executable->kind_sizes, NULL;
}

PJRT(90, Executable_OutputElementTypes, Program *executable; int *output_types; Py_ssize_t num_output_types;) {
  return a->output_types = a->executable->types, a->num_output_types = a->executable->outputs, NULL;
}

PJRT(91, Executable_OutputDimensions, Program *executable; Py_ssize_t num_outputs; const int64_t *dims;
     const size_t *dim_sizes;) {
  return a->num_outputs = a->executable->outputs, a->dims = a->executable->dims, a->dim_sizes = a->executable->ranks,
      NULL;
}

PJRT(LAYOUTS + 5, Layouts_PJRT_Executable_GetOutputLayouts, Program *executable; Py_ssize_t num_outputs;
     void **layouts;) {
  return a->num_outputs = a->executable->outputs, a->layouts = a->executable->layouts, NULL;
}

PJRT(LAYOUTS + 6, Layouts_PJRT_Executable_GetParameterLayouts, Program *executable; Py_ssize_t num_parameters;
     void **layouts;) {
  return a->num_parameters = a->executable->inputs, a->layouts = a->executable->layouts + a->executable->outputs, NULL;
}

PJRT(52, LoadedExecutable_AddressableDevices, Program *executable; void *const *addressable_devices;
     size_t num_addressable_devices;) {
  return a->addressable_devices = &tk_pjrt_device, a->num_addressable_devices = 1, NULL;
}

PJRT(130, LoadedExecutable_AddressableDeviceLogicalIds, Program *executable; const int *addressable_device_logical_ids;
     size_t num_addressable_device_logical_ids;) {
  static const int FIRST[2];
  return a->addressable_device_logical_ids = FIRST, a->num_addressable_device_logical_ids = 1, NULL;
}

PJRT(117, LoadedExecutable_GetDeviceAssignment, Program *executable; const char *serialized_bytes;
     size_t serialized_bytes_size;
     void *serialized_device_assignment; void (*serialized_device_assignment_deleter)(void *);) {
  static const char ONE_DEVICE[] = {8, 1, 16, 1, 26, 3, 10, 1, 0};
      /* A protobuf: one replica of one part, on device 0. */
  a->serialized_bytes = ONE_DEVICE, a->serialized_bytes_size = sizeof ONE_DEVICE;
  return a->serialized_device_assignment = a->executable, a->serialized_device_assignment_deleter = tk_pjrt_keep, NULL;
}
