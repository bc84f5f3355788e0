/* `Sites`: the Python callbacks and foreign handlers that one program calls. `runtime/sites.py` describes them. */
#include "../python/shared.h"

#include "../file/arena.h"
#include "ffi.h"

/* As XLA hands a plug-in its callbacks. */
typedef struct {
  PyObject **functions;
  uint32_t count;
} Callbacks;

typedef struct {
  ffi_site call;
  void *handler; /* NULL for a plain Python callback. */
  long index;    /* Among the callbacks; or -1 if it uses none. */
  PyObject **dtypes;
} Site;

typedef struct {
  PyObject_HEAD
  tk_outside outside;
  tk_arena *arena;
  PyObject *described; /* It holds all the text and data that the sites point to. */
  Site *sites;
  Callbacks callbacks; /* For a call that brings none. */
  int64_t threads;
} Sites;

static PyObject *view_of(const Site *site, int64_t position, void *data) {
  const ffi_Buffer *array = &site->call.arrays[position];
  return array_over(Py_NewRef(Py_None), data, (PyArray_Descr *)site->dtypes[position], (int)array->rank, array->dims,
                    NULL, NPY_ARRAY_WRITEABLE);
}

/* The callback gets copies, since it may keep them. */
static bool call_python(const Site *site, PyObject *callback, void *const *buffers) {
  int64_t operands = site->call.operands;
  PyObject *arguments = PyTuple_New(operands);
  for (int64_t i = 0; arguments && i < operands; i++) {
    PyObject *array = Py_IsNone(site->dtypes[i]) ? Py_NewRef(Py_None) : view_of(site, i, *buffers++);
    if (array && !Py_IsNone(array)) Py_SETREF(array, PyArray_NewCopy((PyArrayObject *)array, NPY_CORDER));
    PyTuple_SET_ITEM(arguments, i, array);
    if (!array) Py_CLEAR(arguments);
  }
  PyObject *results = arguments ? PyObject_Call(callback, arguments, NULL) : NULL;
  bool good = results;
  for (int64_t i = operands; good && i < site->call.count; i++) {
    if (Py_IsNone(site->dtypes[i])) continue;
    PyObject *result = PySequence_GetItem(results, i - operands), *view = result ? view_of(site, i, *buffers++) : NULL;
    good = view && !PyArray_CopyObject((PyArrayObject *)view, result);
    Py_XDECREF(result);
    Py_XDECREF(view);
  }
  Py_XDECREF(arguments);
  Py_XDECREF(results);
  return good;
}

/* A callback's exception stays set, for the client to find. */
static int call_site(const tk_outside *outside, const void *given, int64_t number, void *const *buffers) {
  const Sites *self = (const Sites *)((const char *)outside - offsetof(Sites, outside));
  const Callbacks *callbacks = given ? given : &self->callbacks;
  Site *site = &self->sites[number];
  if (site->index >= (long)callbacks->count)
    return tk_fail(TK_HOST_ERROR, "the program calls a Python callback that it was not given");
  if (site->handler)
    return tk_ffi_call(&site->call, site->handler, FFI_EXECUTE, buffers, site->index < 0 ?
        NULL : callbacks, self->threads);
  PyGILState_STATE gil = PyGILState_Ensure();
  bool good = call_python(site, callbacks->functions[site->index], buffers);
  PyGILState_Release(gil);
  return good ? TK_OK : tk_fail(TK_HOST_ERROR, "a Python callback failed");
}

static void *take(Sites *self, Py_ssize_t count, size_t bytes) {
  void *memory = tk_arena_take(&self->arena, (size_t)count + 1, bytes);
  return memory ? memory : PyErr_NoMemory();
}

/* Each is a name, a kind, a type, a count, and bytes or further attributes. */
static bool read_attributes(Sites *self, PyObject *listed, ffi_Attrs *attributes) {
  typedef struct {
    ffi_ByteSpan name;
    union { ffi_Attrs inner; ffi_Array array; ffi_Scalar scalar; ffi_ByteSpan text; } value;
  } Attribute;
  Py_ssize_t count = PyTuple_GET_SIZE(listed);
  Attribute *each = take(self, count, sizeof *each);
  *attributes = (ffi_Attrs){sizeof *attributes, NULL, count, take(self, count, sizeof(int)),
                            take(self, count, sizeof(void *)), take(self, count, sizeof(void *))};
  for (Py_ssize_t i = 0; i < count && !PyErr_Occurred(); i++, each++) {
    int *kind = &attributes->types[i], type;
    Py_ssize_t size;
    PyObject *data;
    if (!PyArg_ParseTuple(PyTuple_GET_ITEM(listed, i), "s#iinO", &each->name.ptr, &each->name.len, kind, &type, &size,
        &data))
      return false;
    attributes->names[i] = &each->name, attributes->attrs[i] = &each->value;
    if (*kind == FFI_DICTIONARY) read_attributes(self, data, &each->value.inner);
    if (*kind == FFI_ARRAY) each->value.array = (ffi_Array){type, (size_t)size, PyBytes_AsString(data)};
    if (*kind == FFI_SCALAR) each->value.scalar = (ffi_Scalar){type, PyBytes_AsString(data)};
    if (*kind == FFI_STRING) each->value.text = (ffi_ByteSpan){PyBytes_AsString(data), (size_t)size};
  }
  return !PyErr_Occurred();
}

static void *pointer_in(PyObject *capsule) {
  return Py_IsNone(capsule) ? NULL : PyCapsule_GetPointer(capsule, PyCapsule_GetName(capsule));
}

static bool read_site(Sites *self, PyObject *described, Site *site) {
  ffi_site *call = &site->call;
  PyObject *arrays, *attributes, *instantiate, *execute;
  if (!PyArg_ParseTuple(described, "sO!lO!lOO", &call->target, &PyTuple_Type, &arrays, &call->operands, &PyTuple_Type,
                        &attributes, &site->index, &instantiate, &execute))
    return false;
  call->count = PyTuple_GET_SIZE(arrays);
  call->arrays = take(self, call->count, sizeof(ffi_Buffer)), site->dtypes = take(self, call->count, sizeof(void *));
  for (int64_t i = 0; i < call->count && !PyErr_Occurred(); i++) {
    ffi_Buffer *array = &call->arrays[i];
    PyArg_ParseTuple(PyTuple_GET_ITEM(arrays, i), "Oiy#", &site->dtypes[i], &array->dtype, &array->dims, &array->rank);
    array->struct_size = sizeof *array, array->rank /= 8;
  }
  if (PyErr_Occurred() || !read_attributes(self, attributes, &call->attributes)) return false;
  site->handler = pointer_in(execute);
  void *start = pointer_in(instantiate);
  if (start && tk_ffi_call(call, start, FFI_INSTANTIATE, NULL, NULL, self->threads)) raise_as(LoadError);
  return !PyErr_Occurred();
}

/* Both it and the callbacks must outlive the model's calls. It holds no callback, so that it is in no cycle. */
static PyObject *sites_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
  Model *model;
  PyObject *described, *callbacks;
  if (!PyArg_ParseTuple(args, "O!O!O!", &ModelType, &model, &PyTuple_Type, &described, &PyTuple_Type, &callbacks))
    return NULL;
  Sites *self = (Sites *)type->tp_alloc(type, 0);
  if (!self) return NULL;
  self->outside.call = call_site, self->described = Py_NewRef(described), self->threads = model->model->threads;
  self->callbacks = (Callbacks){PySequence_Fast_ITEMS(callbacks), (uint32_t)PyTuple_GET_SIZE(callbacks)};
  self->sites = take(self, PyTuple_GET_SIZE(described), sizeof(Site));
  bool good = self->sites;
  for (Py_ssize_t i = 0; good && i < PyTuple_GET_SIZE(described); i++)
    good = read_site(self, PyTuple_GET_ITEM(described, i), &self->sites[i]);
  if (!good) return Py_DECREF(self), NULL;
  model->model->outside = &self->outside;
  return (PyObject *)self;
}

static void sites_dealloc(Sites *self) {
  tk_arena_free(self->arena);
  Py_XDECREF(self->described);
  PyObject_Free(self);
}

PyTypeObject SitesType = {TYPE("Sites", Sites), .tp_new = sites_new, .tp_dealloc = (destructor)sites_dealloc};
