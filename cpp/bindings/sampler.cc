#include "bindings/sampler.h"

#include <dlfcn.h>

#include "host/images.h"
#include "host/sampler.h"

namespace jaxsplice::bindings {
namespace {

py::list stop_sampler(host::Sampler& sampler) {
  py::list ticks;
  for (const host::Tick& tick : sampler.stop()) {
    py::list samples;
    for (const auto& [address, place] : tick.samples)
      samples.append(py::make_tuple(address, place));
    ticks.append(py::make_tuple(tick.seconds, samples));
  }
  return ticks;
}

uintptr_t image_address(const std::string& digest) {
  Dl_info info;
  if (dladdr(host::find_image(digest), &info) == 0) throw py::key_error("the image is not loaded");
  return reinterpret_cast<uintptr_t>(info.dli_fbase);
}

}  // namespace

void bind_sampler(py::module_& module) {
  py::class_<host::Sampler>(module, "Sampler", py::module_local())
      .def(py::init([](double period) {
        return std::make_unique<host::Sampler>(std::chrono::duration<double>(period));
      }))
      .def("stop", stop_sampler);
  module.def("image_address", image_address);
}

}  // namespace jaxsplice::bindings
