// Calls Python from inside an allocation. The few functions are declared here, all from the stable
// ABI, so that building needs no Python headers and one library serves every version.
#pragma once

#include <cstdint>

extern "C" {
int Py_IsInitialized();
int PyGILState_Ensure();
void PyGILState_Release(int);
void* PyGILState_GetThisThreadState();
void* PyObject_CallNoArgs(void*);
long PyLong_AsLong(void*);
void Py_DecRef(void*);
void PyErr_Fetch(void**, void**, void**);
void PyErr_Restore(void*, void*, void*);
int Py_AddPendingCall(int (*)(void*), void*);
}

namespace memprofile {

inline bool is_python_thread() { return PyGILState_GetThisThreadState(); }

struct PythonError {
  void *type, *value, *traceback;

  PythonError() { PyErr_Fetch(&type, &value, &traceback); }
  void restore() const { PyErr_Restore(type, value, traceback); }
};

inline int raise_postponed(void* postponed) {
  auto* error = static_cast<PythonError*>(postponed);
  error->restore();
  delete error;
  return -1;
}

// Returns 0 if the function raised. Signal handlers run in whatever Python code comes next, so that
// exception may be Ctrl-C or a test's timeout: it is raised again once the operator has returned.
// A ctypes callback would swallow it.
inline int32_t call_python(void* function) {
  if (!Py_IsInitialized()) return 0;
  int gil = PyGILState_Ensure();
  PythonError earlier;
  int32_t number = 0;
  if (void* result = PyObject_CallNoArgs(function)) {
    number = PyLong_AsLong(result);
    Py_DecRef(result);
  } else {
    Py_AddPendingCall(raise_postponed, new PythonError);
  }
  earlier.restore();
  PyGILState_Release(gil);
  return number;
}

}  // namespace memprofile
