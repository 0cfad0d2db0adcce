#include "host/functions.h"

#include <atomic>
#include <map>
#include <mutex>
#include <stdexcept>

namespace jaxsplice::host {
namespace {

struct Registry {
  std::mutex mutex;
  std::map<std::string, FunctionPointer> live;
  std::atomic<Resolver> resolver{nullptr};
};

// Leaked, because XLA's threads may outlive static destructors.
Registry& registry() {
  static auto* instance = new Registry;
  return *instance;
}

}  // namespace

LiveFunction::LiveFunction(std::string key, FunctionPointer function) : key_(std::move(key)) {
  const std::lock_guard lock(registry().mutex);
  if (!registry().live.try_emplace(key_, std::move(function)).second) {
    throw std::invalid_argument("a live callback already has the key " + key_);
  }
}

LiveFunction::~LiveFunction() {
  // Destroyed after the lock is released, since that may run any Python code.
  FunctionPointer function;
  const std::lock_guard lock(registry().mutex);
  function = std::move(registry().live.extract(key_).mapped());
}

void set_resolver(Resolver resolver) { registry().resolver = resolver; }

FunctionPointer find_function(format::CallbackKind kind, const std::string& key,
                              const std::string& data, runtime::Error& error) {
  if (kind == format::CallbackKind::kLive) {
    const std::lock_guard lock(registry().mutex);
    const auto found = registry().live.find(key);
    if (found != registry().live.end()) return found->second;
  } else if (const Resolver resolver = registry().resolver) {
    return resolver(kind, key, data, error);
  }
  error.fail("the module calls '", key.c_str(),
             "', which does not exist in this process. Trace the function again, or give the "
             "callback a name with jaxsplice.register_callback");
  return nullptr;
}

}  // namespace jaxsplice::host
