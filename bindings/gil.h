#pragma once

#include <Python.h>
#include <unistd.h>

namespace viceroy {

// Runs `function` without the GIL. Python unwinds a daemon thread that asks for the GIL during finalisation,
// which would abort in our C++ frames. So such a thread is made to sleep for ever instead.
template <class Function>
auto without_gil(Function function) {
  struct Parked {
    bool forever = true;
    ~Parked() {
      while (forever) pause();
    }
  };
  struct Released {
    PyThreadState* state = PyEval_SaveThread();
    ~Released() noexcept(false) {
      Parked parked;
      PyEval_RestoreThread(state);
      parked.forever = false;
    }
  } const released;
  return function();
}

}  // namespace viceroy
