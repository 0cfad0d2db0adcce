#include "bindings/native.h"

#include <dlfcn.h>
#include <pybind11/stl.h>

#include <cstring>
#include <functional>
#include <utility>

#include "bindings/interpreter.h"
#include "bindings/ufunc.h"
#include "host/c_call.h"
#include "host/hooks.h"
#include "host/landing.h"
#include "host/objects.h"
#include "jaxsplice/context.h"
#include "jaxsplice/detail/copies.h"
#include "jaxsplice/detail/subnormals.h"
#include "runtime/batch.h"
#include "runtime/kernel_context.h"

namespace jaxsplice::bindings {
namespace {

using Triples = std::vector<std::tuple<int, uint32_t, uint32_t>>;

// Keeps the shared library that holds some code from being unloaded. Null if none holds it.
std::shared_ptr<void> pin(void* code) {
  Dl_info info;
  void* handle = dladdr(code, &info) ? dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : nullptr;
  return handle ? std::shared_ptr<void>(handle, dlclose) : nullptr;
}

// A thread may read its own state without the GIL.
bool has_exception(const PyThreadState& thread) {
#if PY_VERSION_HEX >= 0x030C0000
  return thread.current_exception != nullptr;
#else
  return thread.curexc_type != nullptr;
#endif
}

// A loop reports an error by taking the GIL and setting an exception. On a thread that has no state
// of its own, that would be lost.
const PyThreadState* lasting_thread_state() {
  if (const PyThreadState* thread = PyGILState_GetThisThreadState()) return thread;
  const InPython python;
  return PyGILState_GetThisThreadState();
}

void fail_with_exception(jaxsplice_context* context) {
  const InPython python;
  char text[128];
  runtime::StoredError error(text, sizeof text);
  context->fail(context, python.entered(error) ? py::error_already_set().what() : text);
}

// The call whose C function this thread is in.
thread_local jaxsplice_context* running_function = nullptr;

class RunningFunction {
 public:
  explicit RunningFunction(jaxsplice_context* context)
      : outer_(std::exchange(running_function, context)) {}
  RunningFunction(const RunningFunction&) = delete;
  ~RunningFunction() { running_function = outer_; }

 private:
  jaxsplice_context* const outer_;
};

bool fail_running_function(const std::string& message) {
  if (running_function == nullptr) return false;
  running_function->fail(running_function, message.c_str());
  return true;
}

// numba reports an exception in a cfunc only to sys.unraisablehook, which anyone may replace. The
// audit event comes first, whichever hook is set.
int on_audit_event(const char* event, PyObject* arguments, void*) {
  if (running_function == nullptr || std::strcmp(event, "sys.unraisablehook") != 0) return 0;
  try {
    const py::object raised = py::handle(PyTuple_GET_ITEM(arguments, 1)).attr("exc_value");
    fail_running_function("it raised " + py::repr(raised).cast<std::string>());
  } catch (const std::exception&) {
    fail_running_function("it raised an exception");
  }
  return 0;
}

// Gives the foreign code a landing of its own, so that leaving it drops none of our frames. It need
// not expect an exception, so no hook throws one.
template <class Body>
void run_landed(jaxsplice_context* context, Body body) {
  const auto call_body = [](void* raw) { (*static_cast<Body*>(raw))(); };
  host::Landing::run(context, host::Way::kJump, call_body, &body);
}

// Runs `loop` on one batch element at a time, with results that start as zeros, and with copies of
// the operands that have a bit in `copied`.
template <class Loop>
void run_guarded(jaxsplice_context* context, const std::vector<jaxsplice_param>& params,
                 uint64_t copied, const jaxsplice_arg* args, int64_t count, const Loop& loop) {
  size_t copied_bytes[JAXSPLICE_MAX_PARAMS], cleared_bytes[JAXSPLICE_MAX_PARAMS];
  const auto num_params = static_cast<uint32_t>(params.size());
  for (uint32_t k = 0; k < num_params; ++k) {
    const size_t bytes =
        runtime::Array{nullptr, args[k].dims, params[k].rank, params[k].dtype}.bytes();
    copied_bytes[k] = copied >> k & 1 ? bytes : 0;
    cleared_bytes[k] = params[k].kind == JAXSPLICE_PARAM_OUT ? bytes : 0;
  }
  const auto element = [&](const jaxsplice_arg* own) {
    for (uint32_t k = 0; k < num_params; ++k) {
      if (cleared_bytes[k] != 0) std::memset(own[k].data, 0, cleared_bytes[k]);
    }
    loop.run(own, 1);
  };
  detail::OperandCopies copies(args, copied_bytes, num_params);
  run_landed(context, [&] { copies.run(context, count, /*is_repeatable=*/true, element); });
}

class NativeKernel : jaxsplice_kernel {
 public:
  NativeKernel(std::string its_name, std::string its_signature, py::object owner)
      : name_(std::move(its_name)),
        signature_(std::move(its_signature)),
        owner_(std::move(owner)) {}

  // A loop that is not `trusted` might write to its operands, or leave part of a result unwritten.
  void add_ufunc_loop(py::handle ufunc, int index, const Triples& listed, bool trusted) {
    host::hook_libraries(UfuncLoop::address(ufunc, index));
    const auto params = to_params(listed);
    uint64_t copied = 0;
    for (size_t k = 0; k < params.size(); ++k) {
      if (params[k].kind == JAXSPLICE_PARAM_IN) copied |= uint64_t{1} << k;
    }
    add(params, [=, loop = UfuncLoop(ufunc, index, params)](auto* context, auto* args, auto count) {
      const PyThreadState* thread = lasting_thread_state();
      if (thread == nullptr) return context->fail(context, "Python is shutting down");
      if (trusted) {
        run_landed(context, [&] { loop.run(args, count); });
      } else {
        run_guarded(context, params, copied, args, count, loop);
      }
      if (has_exception(*thread)) fail_with_exception(context);
    });
  }

  void add_function(uintptr_t address, const Triples& listed, const Triples& passed, bool returns) {
    [[maybe_unused]] static const int watched = PySys_AddAuditHook(on_audit_event, nullptr);
    void* const function = reinterpret_cast<void*>(address);
    host::hook_libraries(function);
    const auto params = to_params(listed);
    std::vector<host::CCall::Argument> arguments;
    uint64_t copied = 0;
    bool has_pointer = false;
    for (const auto& [way, param, axis] : passed) {
      arguments.push_back({static_cast<host::CCall::Argument::Way>(way), param, axis});
      if (way != host::CCall::Argument::kPointer) continue;
      has_pointer = true;
      if (params.at(param).kind == JAXSPLICE_PARAM_IN) copied |= uint64_t{1} << param;
    }
    add(params, [=, call = host::CCall(host::hooked_function(function), params, arguments, returns),
                 pinned = pin(function)](auto* context, auto* args, int64_t count) {
      const RunningFunction running(context);
      if (has_pointer) return run_guarded(context, params, copied, args, count, call);
      run_landed(context, [&] { call.run(args, count); });
    });
  }

  // Once this has been called, no loop may be added.
  static void publish(const std::shared_ptr<NativeKernel>& self, const std::string& digest) {
    if (self->overloads_.empty()) self->describe();
    host::publish_object("image " + digest, {self, &self->library_});
  }

 private:
  struct Loop {
    std::vector<jaxsplice_param> params;
    std::function<void(jaxsplice_context*, const jaxsplice_arg*, int64_t)> run;
  };

  static std::vector<jaxsplice_param> to_params(const Triples& listed) {
    if (listed.size() > JAXSPLICE_MAX_PARAMS) throw py::value_error("it has over 64 parameters");
    std::vector<jaxsplice_param> params;
    for (const auto& [kind, dtype, rank] : listed) {
      params.push_back({uint8_t(kind), uint8_t(dtype), uint8_t(rank), 0});
    }
    return params;
  }

  void add(const std::vector<jaxsplice_param>& params, decltype(Loop::run) run) {
    loops_.push_back({params, std::move(run)});
  }

  void describe() {
    for (const Loop& loop : loops_) {
      overloads_.push_back({run, loop.params.data(), static_cast<uint32_t>(loop.params.size()), 0});
    }
    const auto count = static_cast<uint32_t>(overloads_.size());
    static_cast<jaxsplice_kernel&>(*this) = {
        name_.c_str(), signature_.c_str(), nullptr, overloads_.data(), count, 0};
  }

  static void run(jaxsplice_context* context, const jaxsplice_arg* args, int64_t count) {
    const runtime::KernelCall& call = static_cast<runtime::KernelContext*>(context)->call();
    const auto& self = *static_cast<const NativeKernel*>(call.kernel);
    const Loop& loop = self.loops_[static_cast<size_t>(call.overload - self.overloads)];
    const detail::KeptSubnormals mode;
    detail::guarded(context, [&] { loop.run(context, args, count); });
  }

  const std::string name_, signature_;
  const SharedObject owner_;
  std::vector<Loop> loops_;
  std::vector<jaxsplice_overload> overloads_;
  const jaxsplice_kernel_list list_ = {this, nullptr};
  jaxsplice_library library_ = {JAXSPLICE_ABI_VERSION, &list_};
};

}  // namespace

void bind_native(py::module_& module) {
  py::class_<NativeKernel, std::shared_ptr<NativeKernel>>(module, "NativeKernel",
                                                          py::module_local())
      .def(py::init<std::string, std::string, py::object>())
      .def("add_ufunc_loop", &NativeKernel::add_ufunc_loop)
      .def("add_function", &NativeKernel::add_function)
      .def("publish", &NativeKernel::publish);
  module.def("ufunc_loop_address", [](py::handle ufunc, int index) {
    return reinterpret_cast<uintptr_t>(UfuncLoop::address(ufunc, index));
  });
  module.def("fail_running_function", &fail_running_function);
  module.def("is_in_library",
             [](uintptr_t address) { return pin(reinterpret_cast<void*>(address)) != nullptr; });
}

}  // namespace jaxsplice::bindings
