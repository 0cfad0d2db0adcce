// A shared library that the process has loaded, seen as the dynamic linker sees it.
#ifndef JAXSPLICE_HOST_SHARED_LIBRARY_H_
#define JAXSPLICE_HOST_SHARED_LIBRARY_H_

#include <link.h>

#include <memory>
#include <optional>
#include <string_view>
#include <vector>

namespace jaxsplice::host {

// The library stays loaded for as long as one of these refers to it.
class SharedLibrary {
 public:
  // A word through which the library calls a function, or takes its address.
  struct Import {
    const char* name;
    void** slot;
    bool may_be_lazy;
  };

  // Empty for an address in no library, such as that of code made at run time.
  static std::optional<SharedLibrary> holding(const void* address);
  // How many libraries the process has unloaded so far.
  static unsigned long long unloads();

  const void* identity() const { return map_; }
  bool is_program() const { return *map_->l_name == '\0'; }
  bool holds(const void* address) const;
  void keep_loaded() const;

  // Looks a symbol up in this library and then in those that it needs. Null if there is none.
  void* find(const char* name, const char* version = nullptr) const;
  bool defines(const char* name) const { return holds(find(name)); }

  std::vector<SharedLibrary> needed() const;
  std::vector<Import> imports() const;
  // Returns what a call through the slot reaches, even if no call has bound it yet.
  void* target(const Import& import) const;
  // Does nothing if the system refuses to make the slot writable.
  void rebind(const Import& import, void* function) const;

  // Returns the memory of its variables, with the calling thread's thread-local ones.
  std::vector<std::string_view> variables() const;

 private:
  static std::optional<SharedLibrary> named(const char* name);

  const ElfW(Phdr) * segment_holding(const void* address, uint32_t type) const;
  uintptr_t dynamic_value(int64_t tag) const;
  template <class T>
  const T* dynamic_table(int64_t tag) const;

  std::shared_ptr<void> handle_;
  const link_map* map_ = nullptr;
  std::vector<ElfW(Phdr)> segments_;
};

}  // namespace jaxsplice::host

#endif  // JAXSPLICE_HOST_SHARED_LIBRARY_H_
