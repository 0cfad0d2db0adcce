#include "cuda/driver.h"

#include <dlfcn.h>

#include <string>

#include "host/message.h"

namespace jaxsplice::cuda {
namespace {

Driver functions;

// Returns why it cannot, or nothing.
std::string load() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) return dlerror();
#define JAXSPLICE_LOAD(name, ...)                                                             \
  functions.name.raw = reinterpret_cast<decltype(functions.name.raw)>(dlsym(library, #name)); \
  if (functions.name.raw == nullptr) return "it lacks " #name;
  JAXSPLICE_CUDA_FUNCTIONS(JAXSPLICE_LOAD)
#undef JAXSPLICE_LOAD
  host::Message message;
  return functions.cuInit(message, 0) ? "" : message.text();
}

}  // namespace

bool load_driver(runtime::Error& error) {
  static const auto* failure = new std::string(load());
  return failure->empty() || error.fail("cannot load the CUDA driver: ", failure->c_str(),
                                        ". Install NVIDIA's driver, or run on the CPU");
}

const Driver& driver() { return functions; }

bool report(const char* function, int status, runtime::Error& error) {
  const char* text = nullptr;
  if (functions.cuGetErrorString.raw(status, &text) != 0) text = "an unknown error";
  return error.fail(function, " failed with CUDA error ", status, ": ", text, ". ");
}

std::vector<int> compute_capabilities() {
  host::Message ignored;
  std::vector<int> found;
  int count = 0;
  if (!load_driver(ignored) || !functions.cuDeviceGetCount(ignored, &count)) return found;
  for (int i = 0, device, major, minor; i < count; ++i) {
    if (functions.cuDeviceGet(ignored, &device, i) &&
        functions.cuDeviceGetAttribute(ignored, &major, kCapabilityMajor, device) &&
        functions.cuDeviceGetAttribute(ignored, &minor, kCapabilityMinor, device)) {
      found.push_back(10 * major + minor);
    }
  }
  return found;
}

}  // namespace jaxsplice::cuda
