#include "host/loaded_module.h"

#include "host/images.h"

namespace jaxsplice::host {
namespace {

constexpr const char* kLoanSuffix = " on loan";  // as in _kernels/state.py

std::string string_of(runtime::Text text) { return {text.data, text.data + text.size}; }

}  // namespace

std::unique_ptr<LoadedModule> LoadedModule::load(std::string_view bytes, runtime::Error& error,
                                                 Lowering lowering) {
  auto loaded = std::make_unique<LoadedModule>();
  loaded->lowering_ = lowering;
  auto* copy = static_cast<char*>(loaded->allocate(bytes.size() + 1));
  if (copy == nullptr) {
    error.fail("out of memory while loading the module");
    return nullptr;
  }
  bytes.copy(copy, bytes.size());
  if (!loaded->program_.load(copy, bytes.size(), *loaded, error)) return nullptr;
  return loaded;
}

void* LoadedModule::allocate(size_t bytes) {
  try {
    return memory_.allocate(bytes, runtime::kModuleAlignment);
  } catch (const std::bad_alloc&) {
    return nullptr;
  }
}

const jaxsplice_library* LoadedModule::find_image(const runtime::Module& module,
                                                  const format::Image& image,
                                                  runtime::Error& error) {
  const std::string digest(image.digest, std::end(image.digest));
  const jaxsplice_library* library = host::find_image(digest);
  if (library == nullptr) library = static_cast<const jaxsplice_library*>(hold("image " + digest));
  if (library == nullptr) {
    error.fail("the module holds code for ", module.text(image.triple),
               " that this process has not built or loaded, so it is not trusted. Load the same "
               "kernels with jaxsplice.cpp first, or use jaxsplice.export");
  }
  return library;
}

void* LoadedModule::find_state(const char* key, runtime::Error& error) {
  const std::string name = std::string("state ") + key;
  if (const size_t suffix = name.find(kLoanSuffix); suffix != std::string::npos) {
    const ObjectPointer object = find_object(name.substr(0, suffix));
    if (object == nullptr) fail_for_loan(error);
    loans_.push_back(object);
    return object.get();
  }
  void* state = hold(name);
  if (state == nullptr) {
    error.fail("the module uses the state ", key,
               ", which does not exist in this process. Trace the function again");
  }
  return state;
}

bool LoadedModule::fail_for_loan(runtime::Error& error) {
  return error.fail("a state that the function was traced with is closed. Close it later");
}

void* LoadedModule::hold(const std::string& key) {
  return objects_.emplace_back(find_object(key)).get();
}

runtime::HostFunction* LoadedModule::find_callback(const runtime::Module& module,
                                                   const format::Callback& callback,
                                                   runtime::Error& error) {
  functions_.resize(module.callbacks.count);
  FunctionPointer& function = functions_[static_cast<size_t>(&callback - module.callbacks.data)];
  if (function == nullptr) {
    function = find_function(callback.kind, string_of(module.text(callback.key)),
                             string_of(module.text(callback.data)), error);
  }
  return function.get();
}

}  // namespace jaxsplice::host
