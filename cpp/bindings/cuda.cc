#include "bindings/cuda.h"

#include <pybind11/stl.h>

#include "cuda/device.h"
#include "host/images.h"
#include "host/message.h"

namespace jaxsplice::bindings {
namespace {

// DLPack's DLManagedTensor, followed by its shape.
struct Tensor {
  void* data;
  int32_t device_type, device_id;
  int32_t rank;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
  void* manager;
  void (*deleter)(Tensor*);

  int64_t dims[format::kMaxRank];
};

py::capsule to_dlpack(uintptr_t address, const std::vector<int64_t>& shape, uint8_t code,
                      uint8_t bits, int32_t device) {
  constexpr int32_t kCuda = 2;
  if (shape.size() > format::kMaxRank) throw py::value_error("the array has too many dimensions");
  auto* tensor = new Tensor{reinterpret_cast<void*>(address),
                            kCuda,
                            device,
                            static_cast<int32_t>(shape.size()),
                            code,
                            bits,
                            1,
                            nullptr,
                            nullptr,
                            0,
                            nullptr,
                            [](Tensor* self) { delete self; },
                            {}};
  tensor->shape = tensor->dims;
  std::copy(shape.begin(), shape.end(), tensor->dims);
  // A consumer renames the capsule, and then owns the tensor.
  return py::capsule(tensor, "dltensor", [](PyObject* capsule) {
    if (PyCapsule_IsValid(capsule, "dltensor")) {
      delete static_cast<Tensor*>(PyCapsule_GetPointer(capsule, "dltensor"));
    }
  });
}

void synchronize(uintptr_t stream) {
  host::Message message;
  if (!cuda::driver().cuStreamSynchronize(message, reinterpret_cast<cuda::Stream>(stream))) {
    throw std::runtime_error(message.text());
  }
}

void wait() {
  for (cuda::Device* device : cuda::Device::all()) device->backlog.drain();
}

std::string drain() {
  wait();
  std::string failure;
  for (cuda::Device* device : cuda::Device::all()) failure += device->backlog.take_failure();
  return failure;
}

}  // namespace

void bind_cuda(py::module_& module) {
  using Unlocked = py::call_guard<py::gil_scoped_release>;
  module.def("compute_capabilities", cuda::compute_capabilities, Unlocked());
  module.def("load_ptx", host::load_ptx);
  module.def("to_dlpack", to_dlpack);
  module.def("synchronize_stream", synchronize, Unlocked());
  module.def("wait_for_backlogs", wait, Unlocked());
  module.def("drain_backlogs", drain, Unlocked());
}

}  // namespace jaxsplice::bindings
