// The extension module jaxsplice._native. python/jaxsplice/_native.pyi documents it.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>

#include "bindings/arrays.h"
#include "bindings/channel.h"
#include "bindings/cuda.h"
#include "bindings/interrupt.h"
#include "bindings/native.h"
#include "bindings/python_callback.h"
#include "bindings/resolver.h"
#include "bindings/sampler.h"
#include "bindings/state.h"
#include "ffi/handlers.h"
#include "host/cpu.h"
#include "host/images.h"
#include "host/obstacles.h"
#include "host/signals.h"
#include "runtime/signature.h"

namespace jaxsplice::bindings {
namespace {

py::tuple describe_meaning(const jaxsplice_meaning& meaning) {
  const std::string names = meaning.enumerators ? meaning.enumerators : "";
  const auto count = names.empty() ? 0 : std::count(names.begin(), names.end(), ',') + 1;
  return py::make_tuple(meaning.form, meaning.place, py::bytes(meaning.text ? meaning.text : ""),
                        py::bytes(names),
                        std::vector<int64_t>(meaning.values, meaning.values + count));
}

py::tuple describe_kernel(const jaxsplice_kernel& kernel) {
  py::list overloads;
  for (uint32_t i = 0; i < kernel.num_overloads; ++i) {
    const jaxsplice_overload& overload = kernel.overloads[i];
    const jaxsplice_meaning* meanings = runtime::meanings_of(overload);
    py::list params;
    for (uint32_t k = 0; k < overload.num_params; ++k) {
      const jaxsplice_param& param = overload.params[k];
      params.append(py::make_tuple(param.kind, param.dtype, param.rank,
                                   describe_meaning(meanings ? meanings[k] : jaxsplice_meaning{})));
    }
    overloads.append(py::make_tuple(overload.flags, params));
  }
  return py::make_tuple(py::bytes(kernel.name), py::bytes(kernel.signature),
                        py::bytes(kernel.doc ? kernel.doc : ""), overloads);
}

py::list load_image(const std::string& digest, std::string_view data, const std::string& path,
                    const std::string& copy) {
  const jaxsplice_library& library = host::load_image(digest, data, path, copy);
  py::list kernels;
  for (const jaxsplice_kernel_list* node = library.kernels; node; node = node->next) {
    kernels.append(describe_kernel(*node->kernel));
  }
  return kernels;
}

void bind_ffi(py::module_& module) {
  const auto handler = [](XLA_FFI_Handler* function) {
    return py::capsule(reinterpret_cast<void*>(function));
  };
  module.attr("FFI_VERSION") = py::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
  const auto describe = [&](ffi::Backend backend) {
    const ffi::Handlers found = ffi::handlers(backend);
    py::dict stages(py::arg("instantiate") = handler(found.instantiate),
                    py::arg("execute") = handler(found.execute));
    if (found.initialize != nullptr) stages["initialize"] = handler(found.initialize);
    return py::make_tuple(stages,
                          py::dict(py::arg("type_id") = py::capsule(found.state_type_id),
                                   py::arg("type_info") = py::capsule(found.state_type_info)));
  };
  module.attr("HANDLERS") = py::dict(py::arg("cpu") = describe(ffi::Backend::kCpu),
                                     py::arg("cuda") = describe(ffi::Backend::kCuda),
                                     py::arg("cuda graph") = describe(ffi::Backend::kCudaGraph));
}

void bind_callbacks(py::module_& module) {
  py::class_<host::LiveFunction>(module, "LiveFunction", py::module_local())
      .def_property_readonly("key", &host::LiveFunction::key);
  module.def("live_callback", [](std::string key, const py::object& adapter) {
    return std::make_unique<host::LiveFunction>(std::move(key), make_python_callback(adapter));
  });
  module.def("set_resolver", set_resolver);
  module.def("set_callback_options", CallbackOptions::configure);
  module.def("set_main_thread", set_main_thread);
  module.def("close_interpreter", close_interpreter);
}

}  // namespace
}  // namespace jaxsplice::bindings

PYBIND11_MODULE(_native, module) {
  using namespace jaxsplice;
  bindings::import_numpy();
  host::set_interrupt_policy(bindings::should_stop);
  host::set_interpreter(PyGILState_Check);
  bindings::bind_ffi(module);
  bindings::bind_callbacks(module);
  bindings::bind_channel(module);
  bindings::bind_cuda(module);
  bindings::bind_native(module);
  bindings::bind_sampler(module);
  bindings::bind_state(module);
  module.def("cpu_features", host::cpu_features);
  module.def("load_image", bindings::load_image);
}
