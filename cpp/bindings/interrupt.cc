#include "bindings/interrupt.h"

#include <signal.h>

#include <atomic>
#include <chrono>
#include <thread>

#include "bindings/interpreter.h"
#include "host/message.h"

namespace jaxsplice::bindings {
namespace {

std::atomic<unsigned long> main_thread{0};

// Guarded by the GIL.
bool armed = false;
Py_tracefunc earlier_tracer = nullptr;
PyObject* earlier_tracer_object = nullptr;

int deliver(void*) {
  if (!armed) return 0;
  armed = false;
  PyEval_SetTrace(earlier_tracer, earlier_tracer_object);
  Py_CLEAR(earlier_tracer_object);
  PyErr_SetNone(PyExc_KeyboardInterrupt);
  return -1;
}

int trace(PyObject*, PyFrameObject* frame, int event, PyObject*) {
  const int status = deliver(nullptr);
  // Python has already added this frame to the exception that the interrupt replaces.
  if (status != 0 && event == PyTrace_EXCEPTION) PyTraceBack_Here(frame);
  return status;
}

// The computation is running inside a call from the main thread. If that call returns, Python runs
// the pending call at once. If it raises, only a trace function sees the exception before the
// caller's `except` does, and what a trace function raises takes its place.
void interrupt_this_thread() {
  if (armed) return;
  armed = true;
  PyThreadState* state = PyThreadState_Get();
  earlier_tracer = state->c_tracefunc;
  earlier_tracer_object = Py_XNewRef(state->c_traceobj);
  PyEval_SetTrace(trace, nullptr);
  Py_AddPendingCall(deliver, nullptr);
}

// The main thread may be waiting for this computation, and looks for signals only now and then.
// Holding the failure back until it runs Python again lets the interrupt arrive first.
void wait_for_main_thread() {
  static std::atomic<unsigned> wakings{0};
  const unsigned before = wakings;
  Py_AddPendingCall([](void*) { return ++wakings, 0; }, nullptr);
  const pybind11::gil_scoped_release release;
  for (int waited = 0; wakings == before && waited < 1000; ++waited) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

}  // namespace

void set_main_thread(unsigned long ident) { main_thread = ident; }

bool on_main_thread() { return PyThread_get_thread_ident() == main_thread; }

unsigned long main_thread_ident() { return main_thread; }

void forward_interrupt() {
  if (on_main_thread()) return interrupt_this_thread();
  PyErr_SetInterrupt();
  wait_for_main_thread();
}

// XLA may run a computation on the main thread, which must still answer Ctrl-C while it waits. This
// runs Python's signal handlers there, and says whether one raised.
static bool main_thread_interrupted() {
  const InPython python;
  host::Message ignored;
  if (!python.entered(ignored) || PyErr_CheckSignals() == 0) return false;
  if (!PyErr_ExceptionMatches(PyExc_KeyboardInterrupt)) {
    PyErr_WriteUnraisable(nullptr);
    return true;
  }
  PyErr_Clear();
  forward_interrupt();
  return true;
}

bool should_stop(uint32_t interrupts) {
  if (on_main_thread()) return main_thread_interrupted();
  if (interrupts == 0) return false;
  const InPython python;
  host::Message ignored;
  if (!python.entered(ignored)) return true;
  try {
    const py::module_ signal = py::module_::import("signal");
    const bool usual = signal.attr("getsignal")(SIGINT).is(signal.attr("default_int_handler"));
    if (!usual && interrupts == 1) return false;
  } catch (const py::error_already_set&) {
    return true;
  }
  wait_for_main_thread();
  return true;
}

}  // namespace jaxsplice::bindings
