#include "host/images.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cfenv>
#include <map>
#include <mutex>
#include <stdexcept>
#include <system_error>

#include "host/fortran_memory.h"
#include "host/hooks.h"
#include "host/obstacles.h"

namespace jaxsplice::host {
namespace {

struct Registry {
  std::mutex mutex;
  std::map<std::string, const jaxsplice_library*> images;
  std::map<std::string, std::string> ptx;
};

// Leaked, because XLA's threads may outlive static destructors.
Registry& registry() {
  static auto* instance = new Registry;
  return *instance;
}

// dlopen returns whatever it once loaded under the same name, even if the file has changed since.
// This spells a path in a way not used before, with a counter written in "/" and "./".
std::string respell(const std::string& path) {
  static std::atomic<uint64_t> counter{0};
  const size_t name = path.rfind('/') + 1;
  std::string spelling = path.substr(0, name);
  for (uint64_t bits = ++counter; bits != 0; bits >>= 1) spelling += bits & 1 ? "./" : "/";
  return spelling + path.substr(name);
}

void* open_file(const std::string& path) {
  // A library that was linked with -ffast-math would make this thread flush subnormals for good.
  std::fenv_t environment;
  std::fegetenv(&environment);
  void* handle = dlopen(respell(path).c_str(), RTLD_NOW | RTLD_LOCAL);
  std::fesetenv(&environment);
  if (handle != nullptr) return handle;
  const std::string message = dlerror();
  const size_t own_name = message.find(path.substr(path.rfind('/')) + ": ");
  throw std::runtime_error(
      own_name == std::string::npos ? message : message.substr(message.find(": ", own_name) + 2));
}

// A private copy cannot change under the running code, and needs no writable folder.
void* open_bytes(std::string_view bytes) {
  struct File {
    int fd = memfd_create("jaxsplice", MFD_CLOEXEC);
    ~File() {
      if (fd >= 0) close(fd);
    }
  } file;
  if (file.fd < 0) throw std::system_error(errno, std::generic_category(), "memfd_create");
  while (!bytes.empty()) {
    const ssize_t written = write(file.fd, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) {
      throw std::system_error(errno, std::generic_category(), "writing the code to memory");
    }
    if (written > 0) bytes.remove_prefix(static_cast<size_t>(written));
  }
  // A debugger would take /proc/self for its own, and hang on one of its pipes.
  char pid[32] = {};
  if (readlink("/proc/self", pid, sizeof pid - 1) < 0) {
    throw std::runtime_error("/proc is not mounted, and code is loaded through it");
  }
  return open_file(std::string("/proc/") + pid + "/fd/" + std::to_string(file.fd));
}

// Returns null unless the library has to be the file at `path`, and cannot be a copy.
void* open_in_place(std::string_view bytes, const std::string& path) {
  if (path.empty()) return nullptr;
  // A Python extension that is already imported must share its globals with its kernels.
  if (void* handle = dlopen(respell(path).c_str(), RTLD_NOW | RTLD_NOLOAD)) return handle;
  const bool needs_its_folder = bytes.find("$ORIGIN") != std::string_view::npos ||
                                bytes.find("${ORIGIN}") != std::string_view::npos;
  return needs_its_folder ? open_file(path) : nullptr;
}

}  // namespace

const jaxsplice_library& load_image(const std::string& digest, std::string_view bytes,
                                    const std::string& path, const std::string& copy) {
  if (const jaxsplice_library* known = find_image(digest)) return *known;
  void* handle = open_in_place(bytes, path);
  const bool is_private = handle == nullptr;
  if (is_private) handle = copy.empty() ? open_bytes(bytes) : open_file(copy);
  const auto entry = reinterpret_cast<jaxsplice_entry_point>(dlsym(handle, JAXSPLICE_ENTRY_POINT));
  if (entry == nullptr) {
    throw std::runtime_error(
        "it has no kernels. Include <jaxsplice/kernel.h>, and define one with JAXSPLICE_KERNEL");
  }
  const jaxsplice_library* library = entry();
  if (library->abi_version > JAXSPLICE_ABI_VERSION) {
    throw std::runtime_error("it was built for kernel ABI " + std::to_string(library->abi_version) +
                             ", but this jaxsplice supports up to " +
                             std::to_string(JAXSPLICE_ABI_VERSION) + ". Upgrade jaxsplice");
  }
  hook_libraries(reinterpret_cast<void*>(entry));
  if (const auto loaded = SharedLibrary::holding(reinterpret_cast<void*>(entry))) {
    watch_fortran_memory(*loaded);
    if (is_private) note_private_image(*loaded);
  }
  const std::lock_guard lock(registry().mutex);
  return *registry().images.emplace(digest, library).first->second;
}

const jaxsplice_library* find_image(const std::string& digest) {
  const std::lock_guard lock(registry().mutex);
  const auto found = registry().images.find(digest);
  return found == registry().images.end() ? nullptr : found->second;
}

void load_ptx(const std::string& digest, const std::string& code) {
  const std::lock_guard lock(registry().mutex);
  registry().ptx.try_emplace(digest, code);
}

const char* find_ptx(const std::string& digest) {
  const std::lock_guard lock(registry().mutex);
  const auto found = registry().ptx.find(digest);
  return found == registry().ptx.end() ? nullptr : found->second.c_str();
}

}  // namespace jaxsplice::host
