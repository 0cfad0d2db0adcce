#include "bindings/channel.h"

#include <pybind11/stl.h>

#include <algorithm>

#include "bindings/arrays.h"
#include "bindings/interpreter.h"
#include "bindings/interrupt.h"
#include "cuda/backlog.h"
#include "host/channel.h"
#include "host/message.h"
#include "host/pool_executor.h"

namespace jaxsplice::bindings {
namespace {

using host::Channel;
using host::OneThread;
using Status = Channel::Status;
using Timeout = std::optional<double>;

// Runs `attempt` at once if it need not wait, and otherwise without the GIL. No destructor takes
// the GIL back: at exit, Python ends a daemon thread by unwinding from there.
template <class Attempt>
Status patiently(Timeout timeout, Attempt attempt) {
  Status status = attempt(Channel::Patience{0.0, nullptr});
  if (status != Status::kTimedOut || timeout == 0.0) return status;
  PyThreadState* state = PyEval_SaveThread();
  const auto interrupted = [state] {
    if (!on_main_thread()) return false;
    PyEval_RestoreThread(state);
    const bool raised = PyErr_CheckSignals() != 0;
    PyEval_SaveThread();
    return raised;
  };
  try {
    status = attempt(Channel::Patience{timeout, interrupted});
  } catch (const std::exception&) {
    PyEval_RestoreThread(state);
    throw;
  }
  PyEval_RestoreThread(state);
  if (status == Status::kInterrupted) throw py::error_already_set();
  return status;
}

int put(Channel& channel, const std::string& structure, const py::list& values,
        const std::vector<uint32_t>& dtypes, Timeout timeout) {
  std::vector<runtime::Array> arrays;
  for (size_t i = 0; i < values.size(); ++i) arrays.push_back(view_numpy(values[i], dtypes.at(i)));
  OneThread executor;
  host::Item item(channel.intern(structure), arrays, executor);
  return static_cast<int>(
      patiently(timeout, [&](const auto& patience) { return channel.put(item, patience); }));
}

py::object get(Channel& channel, const py::dict& dtypes, Timeout timeout) {
  host::Item item;
  const auto accept = [&](host::Item& next) { return item = std::move(next), true; };
  const Status status =
      patiently(timeout, [&](const auto& patience) { return channel.take(accept, patience); });
  if (status != Status::kDone) return py::int_(static_cast<int>(status));
  OneThread executor;
  const auto copy = [&](const runtime::Array& array) {
    return copy_to_numpy(array, dtypes[py::int_(array.dtype)], 0, executor);
  };
  if (*item.structure() == "array") return copy(item.arrays().at(0));
  py::list arrays;
  for (const runtime::Array& array : item.arrays()) arrays.append(copy(array));
  return py::make_tuple(*item.structure(), arrays);
}

// Guarded by the GIL, and never freed.
std::vector<std::weak_ptr<Channel>>& channels() {
  static auto* instance = new std::vector<std::weak_ptr<Channel>>;
  return *instance;
}

std::shared_ptr<Channel> make_channel(std::string name, size_t capacity) {
  auto& all = channels();
  if (all.size() == all.capacity()) {
    const auto is_gone = [](const auto& channel) { return channel.expired(); };
    all.erase(std::remove_if(all.begin(), all.end(), is_gone), all.end());
    all.reserve(2 * all.size());
  }
  auto channel = std::make_shared<Channel>(std::move(name), capacity);
  all.push_back(channel);
  return channel;
}

void close_channels() {
  for (const auto& reference : channels()) {
    if (const auto channel = reference.lock()) channel->close();
  }
}

// XLA's own threads never get as far as the GIL.
bool is_only_python_thread() {
  if (!on_main_thread() && !cuda::Backlog::holds_up(main_thread_ident())) return false;
  const InPython python;
  host::Message ignored;
  return python.entered(ignored) &&
         py::len(py::module_::import("sys").attr("_current_frames")()) == 1;
}

template <auto Make>
auto live_end(std::shared_ptr<Channel> channel, std::string key, const std::string& structure,
              Timeout timeout) {
  return std::make_unique<host::LiveFunction>(std::move(key),
                                              Make(std::move(channel), structure, timeout));
}

}  // namespace

void bind_channel(py::module_& module) {
  host::set_solitude_test(is_only_python_thread);
  py::class_<Channel, std::shared_ptr<Channel>>(module, "Channel", py::module_local())
      .def(py::init(&make_channel))
      .def("put", put)
      .def("get", get)
      .def("close", &Channel::close)
      .def("closed", &Channel::closed)
      .def("size", &Channel::size)
      .def("sender", live_end<host::make_sender>)
      .def("receiver", live_end<host::make_receiver>);
  module.def("close_channels", close_channels);
  module.attr("CLOSED") = static_cast<int>(Status::kClosed);
  module.attr("TIMED_OUT") = static_cast<int>(Status::kTimedOut);
}

}  // namespace jaxsplice::bindings
