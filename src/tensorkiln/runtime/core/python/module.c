#define TK_IMPORTS_NUMPY
#include "shared.h"

#include "../machine.h"

PyObject *ArgumentError, *LoadError, *RunError;

PyObject *text_of(const char *bytes) { return PyUnicode_DecodeUTF8(bytes, (Py_ssize_t)strlen(bytes), "replace"); }

PyObject *raise_as(PyObject *type) {
  PyObject *text = PyErr_Occurred() ? NULL : text_of(tk_whole_problem());
  if (text) PyErr_SetObject(type, text);
  Py_XDECREF(text);
  return NULL;
}

PyObject *raise_for(int status) { return raise_as(status == TK_INVALID_ARGUMENT ? ArgumentError : RunError); }

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "tensorkiln.runtime._native", .m_size = -1};

static bool fill(PyObject *module) {
  PyTypeObject *types[] = {
      &FileType, &ModelType, &SessionType, &CallerType, &ResultsType, &DeviceType, &ArrayType, &SitesType, NULL};
  PyMethodDef *functions[] = {FILE_FUNCTIONS, GPU_FUNCTIONS, MACHINE_FUNCTIONS, NUMPY_FUNCTIONS, PLUGIN_FUNCTIONS, NULL};
  for (PyTypeObject **type = types; *type; type++)
    if (PyModule_AddType(module, *type)) return false;
  for (PyMethodDef **list = functions; *list; list++)
    if (PyModule_AddFunctions(module, *list)) return false;
  return !PyModule_AddStringConstant(module, "ARCHITECTURE", tk_architecture());
}

PyMODINIT_FUNC PyInit__native(void) {
  import_array();
  PyObject *errors = PyImport_ImportModule("tensorkiln.base.errors");
  bool found = errors && (ArgumentError = PyObject_GetAttrString(errors, "ArgumentError")) &&
               (LoadError = PyObject_GetAttrString(errors, "LoadError")) &&
               (RunError = PyObject_GetAttrString(errors, "RunError"));
  Py_XDECREF(errors);
  PyObject *module = found ? PyModule_Create(&definition) : NULL;
  if (module && !fill(module)) Py_CLEAR(module);
  return module;
}
