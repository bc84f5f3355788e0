/* What the files of `tensorkiln.runtime._native` share. They are all of the core that knows Python. */
#ifndef TENSORKILN_PYTHON_SHARED_H
#define TENSORKILN_PYTHON_SHARED_H

#define PY_SSIZE_T_CLEAN
#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL tk_numpy
#ifndef TK_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <Python.h>
#include <numpy/arrayobject.h>

#include "../model/model.h"

#define METHOD(name, function, flags) {name, (PyCFunction)function, flags, NULL}
#define TYPE(name, layout) \
  PyVarObject_HEAD_INIT(NULL, 0).tp_name = "tensorkiln.runtime._native." name, .tp_basicsize = sizeof(layout)

/* The value of a call that may take long. */
#define WITHOUT_GIL(call) \
  ({ PyThreadState *state_ = PyEval_SaveThread(); __auto_type value_ = (call); PyEval_RestoreThread(state_); value_; })

typedef struct {
  PyObject_HEAD
  tk_file *file;
} File;

typedef struct {
  PyObject_HEAD
  File *file;
  tk_model *model;
} Model;

typedef struct {
  PyObject_HEAD
  Model *model;
  tk_session *session;
} Session;

typedef struct {
  PyObject_HEAD
  tk_device *device; /* Never freed: memory that was lent may outlive every Python object. */
} Device;

/* A dense array on a GPU: in a buffer of ours, or in memory that `lender` keeps alive. */
typedef struct {
  PyObject_HEAD
  Device *device;
  tk_buffer *buffer;
  PyObject *lender;
  PyArray_Descr *dtype;
  char *data;
  int64_t bytes, rank, *shape;
} Array;

extern PyTypeObject FileType, ModelType, SessionType, CallerType, ResultsType, DeviceType, ArrayType, SitesType;
extern PyMethodDef FILE_FUNCTIONS[], GPU_FUNCTIONS[], MACHINE_FUNCTIONS[], NUMPY_FUNCTIONS[], PLUGIN_FUNCTIONS[];
extern PyObject *ArgumentError, *LoadError, *RunError;

/* Each raises `tk_problem()`, unless a signal handler has raised something, and returns NULL. */
PyObject *raise_as(PyObject *type);
PyObject *raise_for(int status); /* Of a call. */
PyObject *text_of(const char *bytes);
PyObject *describe_choice(const tk_choice *choice);

/* Makes an array over memory that `base` keeps alive. Takes over the reference to `base`. */
PyObject *array_over(PyObject *base, void *data, PyArray_Descr *dtype, int rank, const npy_intp *shape,
                     const npy_intp *strides, int flags);
PyObject *new_array(PyArray_Descr *dtype, int64_t rank, const int64_t *shape, int64_t bytes);
/* Of a NumPy array or an `Array`; its data may not be dense. `*name` keeps the type's name alive, if it needs to. */
bool describe_array(PyObject *value, PyArray_Descr *usual, const char *usual_name, tk_array *array, PyObject **name);

/* It has no memory yet. */
Array *new_device_array(PyTypeObject *type, Device *device, PyArray_Descr *dtype, int64_t rank, const int64_t *shape);

#endif
