#include "bindings/state.h"

#include <pybind11/stl.h>

#include <cstddef>
#include <cstring>
#include <optional>

#include "bindings/arrays.h"
#include "host/images.h"
#include "host/message.h"
#include "host/objects.h"
#include "host/pool_executor.h"
#include "runtime/kernel_context.h"

namespace jaxsplice::bindings {
namespace {

// A reference to a state, which Python holds.
struct StateObject {
  host::ObjectPointer object;
};

using Memory = std::shared_ptr<std::max_align_t[]>;

Memory copy_of(const runtime::Array& array) {
  Memory copy(new std::max_align_t[array.bytes() / sizeof(std::max_align_t) + 1]);
  std::memcpy(copy.get(), array.data, array.bytes());
  return copy;
}

// Keeps the states and the arrays that this one was made from, since it may point into them.
struct Destroyer {
  jaxsplice_state made;
  bool serial;
  std::vector<host::ObjectPointer> parts;
  std::vector<Memory> arrays;

  void operator()(void*) {
    // The holder of the lock may be waiting for the GIL.
    std::optional<py::gil_scoped_release> released;
    if (serial && Py_IsInitialized() && PyGILState_Check()) released.emplace();
    host::OneThread executor;
    const runtime::SerialGuard guard(executor, serial);
    made.destroy(made.owner);
    parts.clear();
    arrays.clear();
  }
};

const jaxsplice_overload& find_maker(const std::string& digest, const std::string& name) {
  const jaxsplice_library* library = host::find_image(digest);
  for (auto* node = library ? library->kernels : nullptr; node; node = node->next) {
    const jaxsplice_overload* overload = node->kernel->overloads;
    if (name == node->kernel->name && overload->flags & JAXSPLICE_OVERLOAD_MAKER) return *overload;
  }
  throw py::value_error("no such maker is loaded");
}

StateObject make_state(const std::string& digest, const std::string& name, const py::list& values,
                       const std::string& key, bool serial) {
  const jaxsplice_overload& maker = find_maker(digest, name);
  if (values.size() + 1 != maker.num_params) throw py::value_error("wrong number of attributes");
  jaxsplice_state made = {};
  std::vector<jaxsplice_arg> args = {{&made, nullptr, 0}};
  std::vector<host::ObjectPointer> parts;
  std::vector<Memory> arrays;
  for (const py::handle value : values) {
    const jaxsplice_param& param = maker.params[args.size()];
    if (param.kind == JAXSPLICE_PARAM_STATE) {
      args.push_back({parts.emplace_back(py::cast<StateObject>(value).object).get(), nullptr, 0});
    } else {
      const runtime::Array array = view_numpy(value, param.dtype);
      args.push_back({arrays.emplace_back(copy_of(array)).get(), array.dims, 0});
    }
  }

  host::Message error;
  host::OneThread executor;
  runtime::Execution execution = {nullptr, executor, error};
  runtime::KernelRun run = {name.c_str(), execution};
  {
    const py::gil_scoped_release released;
    const runtime::SerialGuard guard(executor, serial);
    runtime::KernelContext context(run);
    context.run_foreign([&] { maker.loop(&context, args.data(), 1); });
    if (made.object == nullptr) context.fail(&context, "it returned a null pointer");
  }
  StateObject state;
  if (made.owner) state.object.reset(made.object, Destroyer{made, serial, parts, arrays});
  if (run.failed) throw std::runtime_error(error.text());
  host::publish_object("state " + key, state.object);
  return state;
}

}  // namespace

void bind_state(py::module_& module) {
  py::class_<StateObject>(module, "StateObject", py::module_local());
  module.def("make_state", make_state);
}

}  // namespace jaxsplice::bindings
