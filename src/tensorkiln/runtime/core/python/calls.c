/* `Caller`: Python's values in and out of a frame. A call runs no Python code if its arguments are arrays, given
 * by position. Whatever else comes goes to methods of the subclass, which `entries.py` has. */
#include "shared.h"

#include "../model/frame.h"
#include "../system.h"

enum { HELD_ON_STACK = 8 };

typedef struct {
  PyObject_HEAD
  vectorcallfunc vectorcall;
  Model *model; /* NULL until `_bind` has attached it. */
  Session *session;
  const tk_entry *entry;
  PyObject *dtypes; /* As the entry's specs. */
  PyObject *results_type, *device, *array_type, *loans; /* Each may be None. */
  int has_updates;
} Caller;

typedef struct {
  Caller *self;
  PyObject **held; /* For each slot, what keeps its memory alive. */
  PyObject *out, *type_name;
  bool has_device_arguments, meets_other_libraries;
  tk_frame frame;
} Call;

static PyArray_Descr *dtype_of(const Call *call, int64_t slot) {
  return (PyArray_Descr *)PyTuple_GET_ITEM(call->self->dtypes, slot);
}

static bool is_on_our_gpu(const Call *call, PyObject *value) {
  return PyObject_TypeCheck(value, &ArrayType) && ((Array *)value)->device->device == call->frame.model->choice.device;
}

static bool describe(Call *call, int64_t slot, PyObject *value, tk_array *array) {
  return describe_array(value, dtype_of(call, slot), call->frame.entry->specs[slot].type, array, &call->type_name);
}

/* Gives the slot dense memory in place of an array that is strided or in the other byte order. */
static bool stand_in_for(Call *call, int64_t position, PyArrayObject *array) {
  tk_slot *slot = &call->frame.slots[position];
  slot->end = slot->begin + (uintptr_t)(slot->bytes ? PyArray_ITEMSIZE(array) : 0);
  for (int axis = 0; slot->bytes && axis < PyArray_NDIM(array); axis++) {
    npy_intp reach = (PyArray_DIM(array, axis) - 1) * PyArray_STRIDE(array, axis);
    *(reach < 0 ? &slot->begin : &slot->end) += (uintptr_t)reach;
  }
  PyObject *dense = new_array(dtype_of(call, position), PyArray_NDIM(array), PyArray_DIMS(array), slot->bytes);
  if (!dense) return false;
  slot->data = PyArray_DATA((PyArrayObject *)dense);
  bool good = slot->is_given || !PyArray_CopyInto((PyArrayObject *)dense, array);
  Py_SETREF(call->held[position], dense);
  return good;
}

static bool is_dense(PyArrayObject *array) { return PyArray_IS_C_CONTIGUOUS(array) && PyArray_ISNOTSWAPPED(array); }

/* NumPy's kind of a buffer's native format, or 0. */
static char kind_of_format(const char *format) {
  if (*format == '=' || *format == '@') format++;
  if (*format == 'Z') return 'c';
  if (!format[0] || format[1]) return 0;
  if (strchr("efd", *format)) return 'f';
  if (strchr("bhilq", *format)) return 'i';
  if (strchr("BHILQ", *format)) return 'u';
  return *format == '?' ? 'b' : 0;
}

/* JAX arrays and NumPy scalars lend their memory this way, far faster than through DLPack. */
static bool take_buffer(Call *call, int64_t position, PyObject *value) {
  PyArray_Descr *dtype = dtype_of(call, position);
  if (dtype->type_num >= NPY_USERDEF || !PyObject_CheckBuffer(value)) return false;
  PyObject *owner = PyMemoryView_FromObject(value);
  if (!owner) return PyErr_Clear(), false;
  Py_buffer *view = PyMemoryView_GET_BUFFER(owner);
  tk_array array = {view->buf, NULL, view->ndim, view->ndim ? view->shape : &(int64_t){0}};
  if (kind_of_format(view->format) != dtype->kind || view->itemsize != PyDataType_ELSIZE(dtype) ||
      !PyBuffer_IsContiguous(view, 'C') || tk_frame_argument(&call->frame, position, &array))
    return Py_DECREF(owner), false;
  call->held[position] = owner;
  return true;
}

static inline bool take_argument(Call *call, int64_t position, PyObject *value) {
  if (PyArray_Check(value) || is_on_our_gpu(call, value))
    Py_INCREF(value);
  else if (take_buffer(call, position, value))
    return true;
  else if (!(value = PyObject_CallMethod((PyObject *)call->self, "_convert", "LO", (long long)position, value)))
    return false;
  call->held[position] = value;
  tk_array array;
  if (!describe(call, position, value, &array)) return false;
  if (tk_frame_argument(&call->frame, position, &array)) return raise_as(ArgumentError);
  if (!array.on_device) return is_dense((PyArrayObject *)value) || stand_in_for(call, position, (PyArrayObject *)value);
  call->has_device_arguments = true;
  call->meets_other_libraries |= !((Array *)value)->buffer;
  return true;
}

static bool is_shared(const Array *array) { return !array->buffer || array->buffer->lent; }

static bool read_donations(Call *call, PyObject *donate) {
  PyObject *items = PySequence_Tuple(donate);
  Py_ssize_t count = call->frame.entry->arguments;
  bool good = items;
  for (Py_ssize_t i = 0; good && i < PyTuple_GET_SIZE(items); i++) {
    PyObject *item = PyTuple_GET_ITEM(items, i);
    Py_ssize_t position = PyBool_Check(item) ? -1 : PyNumber_AsSsize_t(item, NULL);
    if (!(good = position >= 0 && position < count)) break;
    PyObject *held = call->held[position];
    tk_slot *slot = &call->frame.slots[position];
    slot->is_donated = slot->on_device ? !is_shared((Array *)held)
                                       : PyArray_Check(held) && PyArray_ISWRITEABLE((PyArrayObject *)held);
  }
  Py_XDECREF(items);
  if (good) return true;
  PyErr_Clear();
  return PyErr_Format(ArgumentError, "donate must list positions of arguments, each below %zd, but is %.100R",
                      count, donate);
}

static bool read_out(Call *call, PyObject *out) {
  const tk_entry *entry = call->frame.entry;
  PyObject *self = (PyObject *)call->self;
  call->out = PyTuple_Check(out) || PyList_Check(out) ? PySequence_Tuple(out) : PyTuple_Pack(1, out);
  if (!call->out) return false;
  if (PyTuple_GET_SIZE(call->out) != entry->results)
    return PyErr_Format(ArgumentError, "out must have an entry for each result: expected %zd, got %zd",
                        (Py_ssize_t)entry->results, PyTuple_GET_SIZE(call->out));
  bool has_stand_ins = false;
  for (int64_t i = 0, position = entry->first_result; i < entry->results; i++, position++) {
    PyObject *value = PyTuple_GET_ITEM(call->out, i);
    if (value == Py_None) continue;
    bool is_ready = PyArray_Check(value) ? PyArray_ISWRITEABLE((PyArrayObject *)value) : is_on_our_gpu(call, value);
    value = is_ready ? Py_NewRef(value) : PyObject_CallMethod(self, "_convert_out", "LO", (long long)i, value);
    tk_array array;
    if (!(call->held[position] = value) || !describe(call, position, value, &array)) return false;
    if (tk_frame_result(&call->frame, i, &array)) return raise_as(ArgumentError);
    if (array.on_device)
      call->meets_other_libraries |= is_shared((Array *)value);
    else if (!is_dense((PyArrayObject *)value) &&
             !(has_stand_ins = stand_in_for(call, position, (PyArrayObject *)value)))
      return false;
  }
  PyObject *none = has_stand_ins ? PyObject_CallMethod(self, "_check_out", "(O)", call->out) : Py_NewRef(Py_None);
  Py_XDECREF(none);
  return none;
}

static PyObject *make_result(Call *call, int64_t position) {
  tk_slot *slot = &call->frame.slots[position];
  PyArray_Descr *dtype = dtype_of(call, position);
  PyObject *donor = slot->twin ? call->held[slot->twin - 1] : NULL;
  if (donor && !slot->on_device)
    return array_over(Py_NewRef(donor), slot->data, dtype, (int)slot->rank, slot->shape, NULL, NPY_ARRAY_WRITEABLE);
  if (!call->has_device_arguments) {
    PyObject *array = new_array(dtype, slot->rank, slot->shape, slot->bytes);
    if (array) slot->data = PyArray_DATA((PyArrayObject *)array);
    return array;
  }
  const Caller *self = call->self;
  Array *array =
      new_device_array((PyTypeObject *)self->array_type, (Device *)self->device, dtype, slot->rank, slot->shape);
  if (array && donor) {
    array->buffer = ((Array *)donor)->buffer, array->data = slot->data;
    array->buffer->holders++;
  }
  slot->keeps_spare = !donor;
  return (PyObject *)array;
}

static PyObject *collect_results(Call *call) {
  const tk_entry *entry = call->frame.entry;
  PyTypeObject *type = (PyTypeObject *)call->self->results_type;
  PyObject *results = Py_IsNone((PyObject *)type) ? PyTuple_New(entry->results) : type->tp_alloc(type, entry->results);
  for (int64_t i = 0; i < entry->results; i++) {
    tk_slot *slot = &call->frame.slots[entry->first_result + i];
    PyObject *held = call->held[entry->first_result + i];
    PyObject *result = slot->is_given ? PyTuple_GET_ITEM(call->out, i) : held;
    if (slot->keeps_spare) ((Array *)held)->buffer = slot->spare.buffer, ((Array *)held)->data = slot->spare.data;
    if (results) PyTuple_SET_ITEM(results, i, Py_NewRef(result));
    bool is_stand_in = result != held && !slot->on_device;
    if (results && is_stand_in && PyArray_CopyInto((PyArrayObject *)result, (PyArrayObject *)held)) Py_CLEAR(results);
  }
  return results;
}

static PyObject *list_held(const Call *call, int64_t first, int64_t count) {
  PyObject *tuple = PyTuple_New(count);
  for (int64_t i = 0; tuple && i < count; i++) PyTuple_SET_ITEM(tuple, i, Py_NewRef(call->held[first + i]));
  return tuple;
}

static bool settle_loans(Call *call) {
  const tk_entry *entry = call->frame.entry;
  if (!call->meets_other_libraries && (call->self->loans == Py_None || !PyObject_IsTrue(call->self->loans)))
    return true;
  PyObject *none = PyObject_CallMethod((PyObject *)call->self, "_settle_loans", "NN",
                                       list_held(call, 0, entry->arguments),
                                       list_held(call, entry->first_result, entry->results));
  Py_XDECREF(none);
  return none;
}

static bool run_signal_handlers(void *state) {
  if (!tk_is_main_thread()) return false; /* Python runs them there only. */
  PyEval_RestoreThread(state);
  bool raised = PyErr_CheckSignals() < 0;
  PyEval_SaveThread();
  return raised;
}

static PyObject *run(Call *call, PyObject *const *args, PyObject *donate, PyObject *out) {
  tk_frame *frame = &call->frame;
  const tk_entry *entry = frame->entry;
  for (int64_t i = 0; i < entry->arguments; i++)
    if (!take_argument(call, i, args[i])) return NULL;
  if (donate && !read_donations(call, donate)) return NULL;
  int status = tk_frame_shapes(frame);
  if (!status && out && !read_out(call, out)) return NULL;
  if (status || ((donate || out) && (status = tk_frame_settle(frame)))) return raise_for(status);
  for (int64_t i = entry->first_result; i < entry->first_result + entry->results; i++)
    if (!call->held[i] && !(call->held[i] = make_result(call, i))) return NULL;

  frame->interrupted = run_signal_handlers;
  frame->host = PyEval_SaveThread();
  status = tk_frame_run(frame);
  PyEval_RestoreThread(frame->host);
  if (status) return raise_for(status);
  PyObject *results = collect_results(call);
  if (results && !settle_loans(call)) Py_CLEAR(results);
  return results;
}

static PyObject *run_with_updates(Call *call, PyObject *const *args, PyObject *donate, PyObject *out) {
  PyObject *values = PyTuple_New(call->frame.entry->arguments);
  for (int64_t i = 0; values && i < call->frame.entry->arguments; i++) PyTuple_SET_ITEM(values, i, Py_NewRef(args[i]));
  out = values ? PyObject_CallMethod((PyObject *)call->self, "_with_updates", "NO", values, out ? out : Py_None) : NULL;
  PyObject *results = out ? run(call, args, donate, out) : NULL;
  Py_XDECREF(out);
  return results ? PyObject_CallMethod((PyObject *)call->self, "_without_updates", "(N)", results) : NULL;
}

/* With `only` set, `args` is one value, which is checked as that argument. */
static PyObject *in_a_frame(Caller *self, PyObject *const *args, PyObject *donate, PyObject *out, tk_profile *profile,
                            int64_t only) {
  PyObject *stack[HELD_ON_STACK] = {0}, *results;
  size_t count = (size_t)self->entry->count;
  Call call;
  call.self = self, call.out = call.type_name = NULL, call.has_device_arguments = call.meets_other_libraries = false;
  call.held = count <= HELD_ON_STACK ? stack : PyMem_Calloc(count, sizeof *stack);
  if (!call.held) return PyErr_NoMemory();
  tk_session *session = self->session ? self->session->session : NULL;
  int status = tk_frame_begin(&call.frame, self->model->model, session, self->entry);
  call.frame.profile = profile, call.frame.says_out = true;
  if (status)
    results = raise_for(status);
  else if (only < 0)
    results = self->has_updates ? run_with_updates(&call, args, donate, out) : run(&call, args, donate, out);
  else
    results = take_argument(&call, only, *args) ? Py_NewRef(call.held[only]) : NULL;
  tk_frame_end(&call.frame);
  for (size_t i = 0; i < count; i++) Py_XDECREF(call.held[i]);
  Py_XDECREF(call.out);
  Py_XDECREF(call.type_name);
  if (call.held != stack) PyMem_Free(call.held);
  return results;
}

static bool is_bound(Caller *self) {
  if (self->model) return true;
  Py_XDECREF(PyObject_CallMethod((PyObject *)self, "_bind", NULL));
  return !PyErr_Occurred() && (self->model || PyErr_Format(PyExc_SystemError, "_bind attached no entry"));
}

static inline bool is_word(PyObject *key, const char *word) {
  return PyUnicode_Check(key) && PyUnicode_IS_ASCII(key) && (size_t)PyUnicode_GET_LENGTH(key) == strlen(word) &&
         !memcmp(PyUnicode_DATA(key), word, strlen(word));
}

/* False if the keyword is no option, and so names an argument. */
static inline bool take_option(PyObject *key, PyObject *value, PyObject **donate, PyObject **out) {
  PyObject **option = is_word(key, "out") ? out : is_word(key, "donate") ? donate : NULL;
  if (option) *option = value == Py_None ? NULL : value;
  return option;
}

static PyObject *call_entry(Caller *self, PyObject *args, PyObject *keywords, tk_profile *profile) {
  if (!is_bound(self)) return NULL;
  PyObject *donate = NULL, *out = NULL, *key, *value;
  bool has_names = false;
  for (Py_ssize_t position = 0; keywords && PyDict_Next(keywords, &position, &key, &value);)
    has_names |= !take_option(key, value, &donate, &out);
  if (!has_names && PyTuple_GET_SIZE(args) == self->entry->arguments)
    return in_a_frame(self, PySequence_Fast_ITEMS(args), donate, out, profile, -1);
  args = PyObject_CallMethod((PyObject *)self, "_arrange", "OO", args, keywords ? keywords : Py_None);
  if (!args) return NULL;
  bool fits = PyTuple_Check(args) && PyTuple_GET_SIZE(args) == self->entry->arguments;
  Py_SETREF(args, fits ? in_a_frame(self, PySequence_Fast_ITEMS(args), donate, out, profile, -1)
                       : PyErr_Format(PyExc_SystemError, "_arrange gave a misfit"));
  return args;
}

static PyObject *caller_call(Caller *self, PyObject *args, PyObject *keywords) {
  return call_entry(self, args, keywords, NULL);
}

static PyObject *call_with_containers(PyObject *self, PyObject *const *args, Py_ssize_t count, PyObject *names) {
  PyObject *tuple = PyTuple_New(count), *keywords = tuple ? PyDict_New() : NULL;
  for (Py_ssize_t i = 0; tuple && i < count; i++) PyTuple_SET_ITEM(tuple, i, Py_NewRef(args[i]));
  for (Py_ssize_t i = 0; keywords && names && i < PyTuple_GET_SIZE(names); i++)
    if (PyDict_SetItem(keywords, PyTuple_GET_ITEM(names, i), args[count + i])) Py_CLEAR(keywords);
  PyObject *results = keywords ? Py_TYPE(self)->tp_call(self, tuple, keywords) : NULL;
  Py_XDECREF(tuple);
  Py_XDECREF(keywords);
  return results;
}

/* Spares the usual call a tuple and a dictionary, which would be a tenth of a small program's time. */
static PyObject *caller_vectorcall(PyObject *callable, PyObject *const *args, size_t flags, PyObject *names) {
  Caller *self = (Caller *)callable;
  Py_ssize_t count = PyVectorcall_NARGS(flags);
  PyObject *donate = NULL, *out = NULL;
  bool is_usual = count == self->entry->arguments && Py_TYPE(self)->tp_call == (ternaryfunc)caller_call;
  for (Py_ssize_t i = 0; names && i < PyTuple_GET_SIZE(names); i++)
    is_usual &= take_option(PyTuple_GET_ITEM(names, i), args[count + i], &donate, &out);
  return is_usual ? in_a_frame(self, args, donate, out, NULL, -1) : call_with_containers(callable, args, count, names);
}

static PyObject *caller_checked(Caller *self, PyObject *args) {
  Py_ssize_t position;
  PyObject *value;
  if (!PyArg_ParseTuple(args, "nO", &position, &value) || !is_bound(self)) return NULL;
  if ((size_t)position >= (size_t)self->entry->arguments)
    return PyErr_Format(PyExc_IndexError, "there is no such argument");
  return in_a_frame(self, &value, NULL, NULL, NULL, position);
}

/* Adds one call to `totals`, and returns how many of `events` it filled in. */
static PyObject *caller_profile(Caller *self, PyObject *args) {
  PyObject *arrays;
  Py_buffer totals, events;
  if (!PyArg_ParseTuple(args, "O!w*w*", &PyTuple_Type, &arrays, &totals, &events)) return NULL;
  tk_profile profile = {.totals = totals.buf, .rows = totals.len / sizeof(tk_total), .events = events.buf};
  if (profile.rows) profile.events_per_row = events.len / sizeof(tk_event) / profile.rows;
  PyObject *results = call_entry(self, arrays, NULL, profile.rows ? &profile : NULL);
  if (results) Py_SETREF(results, PyLong_FromLongLong(profile.event_count));
  PyBuffer_Release(&totals);
  PyBuffer_Release(&events);
  return results;
}

static bool are_dtypes_of(PyObject *dtypes, const tk_entry *entry) {
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(dtypes) && i < entry->count; i++) {
    PyObject *dtype = PyTuple_GET_ITEM(dtypes, i);
    if (!PyArray_DescrCheck(dtype) || PyDataType_ELSIZE((PyArray_Descr *)dtype) != entry->specs[i].element_bytes)
      return false;
  }
  return PyTuple_GET_SIZE(dtypes) == entry->first_result + entry->results;
}

static PyObject *caller_attach(Caller *self, PyObject *args) {
  Model *model;
  Py_ssize_t number;
  int has_updates;
  PyObject *session, *dtypes, *results_type, *device, *array_type, *loans;
  if (!PyArg_ParseTuple(args, "O!OnO!OOOOp", &ModelType, &model, &session, &number, &PyTuple_Type, &dtypes,
                        &results_type, &device, &array_type, &loans, &has_updates))
    return NULL;
  const tk_file *file = model->model->file;
  if ((size_t)number >= (size_t)file->entry_count || !are_dtypes_of(dtypes, &file->entries[number]))
    return PyErr_Format(LoadError, "the file is damaged: its manifest can be read in two ways");
  if (self->model) Py_RETURN_NONE; /* Another thread was quicker. */
  self->entry = &file->entries[number], self->has_updates = has_updates;
  self->session = Py_IS_TYPE(session, &SessionType) ? (Session *)Py_NewRef(session) : NULL;
  self->dtypes = Py_NewRef(dtypes), self->results_type = Py_NewRef(results_type);
  self->device = Py_NewRef(device), self->array_type = Py_NewRef(array_type), self->loans = Py_NewRef(loans);
  self->model = (Model *)Py_NewRef(model);
  self->vectorcall = caller_vectorcall;
#if PY_VERSION_HEX < 0x030c0000 /* Later versions let subclasses inherit it. */
  Py_TYPE(self)->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL;
#endif
  Py_RETURN_NONE;
}

static void caller_dealloc(Caller *self) {
  PyObject *held[] = {self->dtypes, self->results_type, self->device, self->array_type,
                      self->loans,  (PyObject *)self->session, (PyObject *)self->model};
  for (size_t i = 0; i < sizeof held / sizeof *held; i++) Py_XDECREF(held[i]);
  Py_TYPE(self)->tp_free(self);
}

PyTypeObject CallerType = {
    TYPE("Caller", Caller),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_vectorcall_offset = offsetof(Caller, vectorcall),
    .tp_new = PyType_GenericNew,
    .tp_dealloc = (destructor)caller_dealloc,
    .tp_call = (ternaryfunc)caller_call,
    .tp_methods = (PyMethodDef[]){METHOD("_attach", caller_attach, METH_VARARGS),
                                  METHOD("_checked", caller_checked, METH_VARARGS),
                                  METHOD("_profile", caller_profile, METH_VARARGS),
                                  {0}},
};
