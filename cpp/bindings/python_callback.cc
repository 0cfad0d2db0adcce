#include "bindings/python_callback.h"

#include <vector>

#include "bindings/arrays.h"
#include "bindings/interrupt.h"
#include "host/cpu.h"

namespace jaxsplice::bindings {
namespace {

using runtime::Execution;
using runtime::Operand;

py::object call_with(py::handle function, const py::tuple& arguments) {
  PyObject* result = PyObject_Call(function.ptr(), arguments.ptr(), nullptr);
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

void set_item(py::tuple& tuple, uint32_t index, py::object item) {
  PyTuple_SET_ITEM(tuple.ptr(), index, item.release().ptr());
}

class PythonCallback final : public runtime::HostFunction {
 public:
  // The handles are kept alive by the adapter, which is immutable.
  explicit PythonCallback(const py::object& adapter)
      : adapter_(adapter),
        function_(adapter.attr("function").ptr()),
        flatten_(adapter.attr("flatten").ptr()),
        lent_type_(adapter.attr("lent_type").ptr()) {
    for (const py::handle dtype : py::cast<py::tuple>(adapter.attr("dtypes"))) {
      dtypes_.push_back({dtype, item_size(dtype)});
    }
  }

  bool call(const Operand* operands, uint32_t num_arguments, uint32_t num_results,
            Execution& execution) override {
    if (!suits(operands, num_arguments + num_results)) {
      return execution.error.fail("a callback's arrays are not those that it was traced with");
    }
    const InPython python;
    if (!python.entered(execution.error)) return false;
    const host::GradualUnderflow underflow;
    bool interrupted;
    try {
      const CallbackOptions options;
      if (execution.executor.device_stream().stream != nullptr) {
        call_on_device(operands, num_arguments + num_results, execution);
      } else if (lent_type_.is_none()) {
        call_on_copies(operands, num_arguments, num_results, execution);
      } else {
        call_on_loans(operands, num_arguments, num_results, execution);
      }
      return true;
    } catch (py::error_already_set& error) {
      interrupted = error.matches(PyExc_KeyboardInterrupt);
      interrupted |= !report(error, execution);
    }
    if (interrupted) forward_interrupt();
    return false;
  }

 private:
  struct Dtype {
    py::handle object;
    size_t size;
  };

  bool suits(const Operand* operands, uint32_t count) const {
    if (count != dtypes_.size()) return false;
    for (uint32_t i = 0; i < count; ++i) {
      if (runtime::dtype_size(operands[i].fixed.dtype) != dtypes_[i].size) return false;
    }
    return true;
  }

  void call_on_copies(const Operand* operands, uint32_t num_arguments, uint32_t num_results,
                      Execution& execution) const {
    py::tuple arguments(num_arguments);
    for (uint32_t i = 0; i < num_arguments; ++i) {
      set_item(arguments, i,
               copy_to_numpy(operands[i].in(execution), dtypes_[i].object,
                             operands[i].repeated_axes, execution.executor));
    }
    const py::object result = call_with(function_, arguments);
    const auto store = [&](PyObject* const* leaves, Py_ssize_t count) {
      if (count != num_results) return false;
      for (uint32_t i = 0, k = num_arguments; i < num_results; ++i, ++k) {
        if (!copy_from_numpy(leaves[i], operands[k].in(execution), dtypes_[k].object,
                             execution.executor)) {
          return false;
        }
      }
      return true;
    };
    const auto store_list = [&](const py::object& list) {
      return list && PyList_Check(list.ptr()) &&
             store(PySequence_Fast_ITEMS(list.ptr()), PyList_GET_SIZE(list.ptr()));
    };

    if (flatten_.is_none()) {
      PyObject* const leaf = result.ptr();
      if (store(&leaf, result.is_none() ? 0 : 1)) return;
    } else {
      PyObject* leaves = PyObject_CallOneArg(flatten_.ptr(), result.ptr());
      if (leaves == nullptr && !PyErr_ExceptionMatches(PyExc_Exception)) {
        throw py::error_already_set();
      }
      PyErr_Clear();
      if (store_list(py::reinterpret_steal<py::object>(leaves))) return;
    }
    const py::list shapes = shapes_of(operands + num_arguments, num_results, execution);
    if (!store_list(adapter_.get().attr("conform")(result, shapes))) {
      py::set_error(PyExc_SystemError, "a callback's results did not conform");
      throw py::error_already_set();
    }
  }

  static py::list shapes_of(const Operand* operands, uint32_t count, const Execution& execution) {
    py::list shapes;
    for (uint32_t i = 0; i < count; ++i) {
      const runtime::Array array = operands[i].in(execution);
      py::tuple shape(array.rank);
      for (uint32_t k = 0; k < array.rank; ++k) set_item(shape, k, py::int_(array.dims[k]));
      shapes.append(shape);
    }
    return shapes;
  }

  void call_on_device(const Operand* operands, uint32_t count, const Execution& execution) const {
    const auto [stream, ordinal] = execution.executor.device_stream();
    py::list addresses;
    for (uint32_t i = 0; i < count; ++i)
      addresses.append(reinterpret_cast<uintptr_t>(operands[i].address(execution)));
    adapter_.get().attr("call_on_device")(reinterpret_cast<uintptr_t>(stream), ordinal, addresses,
                                          shapes_of(operands, count, execution));
  }

  // Every view of a lent array refers to it, so its count of references tells if one is left.
  void call_on_loans(const Operand* operands, uint32_t num_arguments, uint32_t num_results,
                     const Execution& execution) const {
    const uint32_t count = num_arguments + num_results;
    py::tuple loans(count);
    for (uint32_t i = 0; i < count; ++i) {
      set_item(loans, i < num_arguments ? num_results + i : i - num_arguments,
               lend(operands[i].in(execution), dtypes_[i].object, lent_type_, operands[i].written));
    }
    // Returns the index of one that is still in use, or `count`.
    const auto first_kept = [&] {
      uint32_t i = 0;
      while (i < count && Py_REFCNT(PyTuple_GET_ITEM(loans.ptr(), i)) == 1) ++i;
      return i;
    };
    const auto take_all_back = [&] {
      for (const py::handle view : adapter_.get().attr("views_of")(loans)) take_back(view);
    };
    try {
      if (!call_with(function_, loans).is_none()) adapter_.get().attr("refuse_result")();
    } catch (const py::error_already_set&) {
      if (first_kept() < count) take_all_back();  // the traceback's frames hold them
      throw;
    }
    // A view in a dead cycle is harmless, and JAX lets go of arrays only when a collection starts.
    for (const int generation : {0, 2}) {
      if (first_kept() == count) return;
      py::module_::import("gc").attr("collect")(generation);
    }
    const uint32_t kept = first_kept();
    if (kept == count) return;
    take_all_back();
    adapter_.get().attr("refuse_kept")(kept);
  }

  // False if a KeyboardInterrupt cut it short.
  bool report(py::error_already_set& error, Execution& execution) const {
    try {
      if (error.trace()) PyException_SetTraceback(error.value().ptr(), error.trace().ptr());
      const auto text = py::cast<std::string>(adapter_.get().attr("report")(error.value()));
      execution.error.fail(runtime::Text{text.data(), text.size()});
      return true;
    } catch (py::error_already_set& second) {
      execution.error.fail("a callback failed: ", error.what());
      return !second.matches(PyExc_KeyboardInterrupt);
    }
  }

  SharedObject adapter_;
  py::handle function_, flatten_, lent_type_;
  std::vector<Dtype> dtypes_;  // of the arguments, then the results
};

}  // namespace

host::FunctionPointer make_python_callback(const py::object& adapter) {
  return std::make_shared<PythonCallback>(adapter);
}

}  // namespace jaxsplice::bindings
