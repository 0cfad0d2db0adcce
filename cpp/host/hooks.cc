#include "host/hooks.h"

#include <mutex>
#include <set>
#include <string_view>
#include <unordered_map>

#include "host/obstacles.h"
#include "host/shared_library.h"

namespace jaxsplice::host {
namespace {

using HooksByName = std::unordered_map<std::string_view, Hook>;

HooksByName by_name(std::initializer_list<std::vector<Hook>> lists) {
  HooksByName hooks;
  for (const std::vector<Hook>& list : lists) {
    for (const Hook& hook : list) hooks.emplace(hook.name, hook);
  }
  return hooks;
}

struct Installer {
  const HooksByName usual = by_name({exit_hooks(), lock_hooks(), fortran_hooks()});
  const HooksByName in_fortran_runtime = by_name({fortran_runtime_hooks(), fortran_hooks()});

  std::mutex mutex;
  std::set<void*> instances;
  // A new library may get the identity of one that was unloaded, so any unloading empties this.
  std::set<const void*> visited;
  unsigned long long unloads = 0;

  // Null if `target` is a hook already, or is only a namesake of the function that is meant.
  void* instance_for(const Hook& hook, void* target) {
    if (target == nullptr || instances.count(target) != 0) return nullptr;
    const auto provider = SharedLibrary::holding(target);
    if (!provider) return nullptr;
    void* const partner =
        hook.partner ? provider->find(hook.partner, hook.partner_version) : nullptr;
    if (hook.partner != nullptr && !provider->holds(partner)) return nullptr;
    provider->keep_loaded();
    return *instances.insert(hook.bind({target, partner})).first;
  }

  void visit(const SharedLibrary& library) {
    if (library.is_program() || is_interpreter(library)) return;
    if (!visited.insert(library.identity()).second) return;
    for (const SharedLibrary& needed : library.needed()) visit(needed);
    note_parallel_runtime(library);
    // This spares the C library, sanitizers and allocators. A hook may itself call malloc.
    if (library.defines("malloc")) return;
    const bool is_fortran_runtime = library.holds(library.find("_gfortran_st_write", "GFORTRAN_8"));
    const HooksByName& hooks = is_fortran_runtime ? in_fortran_runtime : usual;
    for (const SharedLibrary::Import& import : library.imports()) {
      const auto found = hooks.find(import.name);
      if (found == hooks.end()) continue;
      void* const instance = instance_for(found->second, library.target(import));
      if (instance != nullptr) library.rebind(import, instance);
    }
  }
};

Installer& installer() {
  static auto* instance = new Installer;
  return *instance;
}

}  // namespace

void hook_libraries(const void* code) {
  const auto library = SharedLibrary::holding(code);
  if (!library) return;
  Installer& self = installer();
  const std::lock_guard lock(self.mutex);
  const auto unloads = SharedLibrary::unloads();
  if (std::exchange(self.unloads, unloads) != unloads) self.visited.clear();
  self.visit(*library);
}

void* hooked_function(void* function) {
  const auto library = SharedLibrary::holding(function);
  if (!library) return function;
  const std::lock_guard lock(installer().mutex);
  for (const Hook& hook : exit_hooks()) {
    if (library->find(hook.name) != function) continue;
    if (void* instance = installer().instance_for(hook, function)) return instance;
  }
  return function;
}

}  // namespace jaxsplice::host
