// Hooks that tell the landing which locks its code holds. If that code is left, the landing
// releases them, or else the next call would wait for ever.
#include "host/hooks.h"
#include "host/landing.h"

namespace jaxsplice::host {
namespace {

void hold(void* lock, void (*release)(void*)) {
  if (Landing* landing = Landing::current()) {
    landing->hold({lock, release, lock, /*needs_its_frames=*/false});
  }
}

void drop(void* lock) {
  if (Landing* landing = Landing::current()) landing->drop(lock);
}

// For the locks of POSIX, whose functions return 0 when they succeed.
struct Lock {
  template <Original& original>
  static int call(void* lock) {
    const int error = original.call<int>(lock);
    if (error == 0) hold(lock, [](void* held) { original.call_partner<int>(held); });
    return error;
  }
};

struct Unlock {
  template <Original& original>
  static int call(void* lock) {
    drop(lock);
    return original.call<int>(lock);
  }
};

// Other threads wait while one initialises a C++ function's static variable.
struct BeginStatic {
  template <Original& original>
  static int call(void* guard) {
    const int must_initialise = original.call<int>(guard);
    if (must_initialise) hold(guard, [](void* held) { original.call_partner(held); });
    return must_initialise;
  }
};

// OpenMP's critical sections also serve threads that are not OpenMP's.
struct BeginNamedSection {
  template <Original& original>
  static void call(void* name) {
    original.call(name);
    hold(name, [](void* held) { original.call_partner(held); });
  }
};

struct End {
  template <Original& original>
  static void call(void* lock) {
    drop(lock);
    original.call(lock);
  }
};

// The section without a name is known by the function that ends it.
struct BeginSection {
  template <Original& original>
  static void call() {
    original.call();
    hold(original.partner, [](void*) { original.call_partner(); });
  }
};

struct EndSection {
  template <Original& original>
  static void call() {
    drop(original.function);
    original.call();
  }
};

}  // namespace

std::vector<Hook> lock_hooks() {
  const auto lock = bind<Lock, 2>, unlock = bind<Unlock>, end = bind<End, 3>;
  return {{"pthread_mutex_lock", lock, "pthread_mutex_unlock"},
          {"pthread_mutex_trylock", lock, "pthread_mutex_unlock"},
          {"pthread_mutex_unlock", unlock},
          {"pthread_rwlock_rdlock", lock, "pthread_rwlock_unlock"},
          {"pthread_rwlock_wrlock", lock, "pthread_rwlock_unlock"},
          {"pthread_rwlock_unlock", unlock},
          {"__cxa_guard_acquire", bind<BeginStatic>, "__cxa_guard_abort"},
          {"__cxa_guard_release", end},
          {"__cxa_guard_abort", end},
          {"GOMP_critical_name_start", bind<BeginNamedSection>, "GOMP_critical_name_end"},
          {"GOMP_critical_name_end", end},
          {"GOMP_critical_start", bind<BeginSection>, "GOMP_critical_end"},
          {"GOMP_critical_end", bind<EndSection>}};
}

}  // namespace jaxsplice::host
