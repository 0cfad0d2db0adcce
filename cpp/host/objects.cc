#include "host/objects.h"

#include <map>
#include <mutex>

namespace jaxsplice::host {
namespace {

struct Registry {
  std::mutex mutex;
  std::map<std::string, std::weak_ptr<void>> objects;
  size_t sweep_at = 0;  // the size at which the dead are next removed
};

// Leaked, because XLA's threads may outlive static destructors.
Registry& registry() {
  static auto* instance = new Registry;
  return *instance;
}

}  // namespace

void publish_object(const std::string& key, const ObjectPointer& object) {
  const std::lock_guard lock(registry().mutex);
  auto& objects = registry().objects;
  objects[key] = object;
  if (objects.size() < registry().sweep_at) return;
  for (auto entry = objects.begin(); entry != objects.end();) {
    entry = entry->second.expired() ? objects.erase(entry) : std::next(entry);
  }
  registry().sweep_at = 2 * objects.size();
}

ObjectPointer find_object(const std::string& key) {
  const std::lock_guard lock(registry().mutex);
  const auto found = registry().objects.find(key);
  return found == registry().objects.end() ? nullptr : found->second.lock();
}

}  // namespace jaxsplice::host
