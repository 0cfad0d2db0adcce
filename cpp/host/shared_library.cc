#include "host/shared_library.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

namespace jaxsplice::host {
namespace {

#if defined(__x86_64__)
constexpr uint32_t kCallSlot = R_X86_64_JUMP_SLOT, kAddressSlot = R_X86_64_GLOB_DAT,
                   kPointerVariable = R_X86_64_64;
#else
constexpr uint32_t kCallSlot = R_AARCH64_JUMP_SLOT, kAddressSlot = R_AARCH64_GLOB_DAT,
                   kPointerVariable = R_AARCH64_ABS64;
#endif

dl_phdr_info headers_of(const link_map& map) {
  dl_phdr_info found = {};
  found.dlpi_name = map.l_name;
  const auto visit = [](dl_phdr_info* info, size_t, void* raw) {
    auto& wanted = *static_cast<dl_phdr_info*>(raw);
    if (info->dlpi_name != wanted.dlpi_name) return 0;
    wanted = *info;
    return 1;
  };
  dl_iterate_phdr(visit, &found);
  return found;
}

}  // namespace

std::optional<SharedLibrary> SharedLibrary::named(const char* name) {
  void* const handle = dlopen(*name == '\0' ? nullptr : name, RTLD_LAZY | RTLD_NOLOAD);
  if (handle == nullptr) return std::nullopt;
  SharedLibrary library;
  library.handle_.reset(handle, dlclose);
  if (dlinfo(handle, RTLD_DI_LINKMAP, &library.map_) != 0) return std::nullopt;
  const dl_phdr_info headers = headers_of(*library.map_);
  library.segments_.assign(headers.dlpi_phdr, headers.dlpi_phdr + headers.dlpi_phnum);
  return library;
}

std::optional<SharedLibrary> SharedLibrary::holding(const void* address) {
  Dl_info info;
  void* map = nullptr;
  if (dladdr1(address, &info, &map, RTLD_DL_LINKMAP) == 0) return std::nullopt;
  return named(static_cast<const link_map*>(map)->l_name);
}

unsigned long long SharedLibrary::unloads() {
  unsigned long long count = 0;
  const auto read = [](dl_phdr_info* info, size_t, void* raw) {
    *static_cast<unsigned long long*>(raw) = info->dlpi_subs;
    return 1;
  };
  dl_iterate_phdr(read, &count);
  return count;
}

const ElfW(Phdr) * SharedLibrary::segment_holding(const void* address, uint32_t type) const {
  const uintptr_t offset = reinterpret_cast<uintptr_t>(address) - map_->l_addr;
  for (const auto& segment : segments_) {
    if (segment.p_type == type && offset - segment.p_vaddr < segment.p_memsz) return &segment;
  }
  return nullptr;
}

bool SharedLibrary::holds(const void* address) const {
  return address != nullptr && segment_holding(address, PT_LOAD) != nullptr;
}

void SharedLibrary::keep_loaded() const {
  if (!is_program()) dlopen(map_->l_name, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
}

void* SharedLibrary::find(const char* name, const char* version) const {
  return version ? dlvsym(handle_.get(), name, version) : dlsym(handle_.get(), name);
}

uintptr_t SharedLibrary::dynamic_value(int64_t tag) const {
  for (const auto* entry = map_->l_ld; entry->d_tag != DT_NULL; ++entry) {
    if (entry->d_tag == tag) return entry->d_un.d_val;
  }
  return 0;
}

// The dynamic linker turns these offsets into addresses, unless their section is read-only.
template <class T>
const T* SharedLibrary::dynamic_table(int64_t tag) const {
  const uintptr_t value = dynamic_value(tag);
  return reinterpret_cast<const T*>(value < map_->l_addr ? map_->l_addr + value : value);
}

std::vector<SharedLibrary> SharedLibrary::needed() const {
  std::vector<SharedLibrary> libraries;
  const char* const names = dynamic_table<char>(DT_STRTAB);
  for (const auto* entry = map_->l_ld; entry->d_tag != DT_NULL; ++entry) {
    if (entry->d_tag != DT_NEEDED) continue;
    if (const auto library = named(names + entry->d_un.d_val)) libraries.push_back(*library);
  }
  return libraries;
}

std::vector<SharedLibrary::Import> SharedLibrary::imports() const {
  std::vector<Import> found;
  const char* const names = dynamic_table<char>(DT_STRTAB);
  const auto* const symbols = dynamic_table<ElfW(Sym)>(DT_SYMTAB);
  for (const auto& [table, size] : {std::pair{DT_RELA, DT_RELASZ}, {DT_JMPREL, DT_PLTRELSZ}}) {
    const auto* const relocations = dynamic_table<ElfW(Rela)>(table);
    for (size_t i = 0, count = dynamic_value(size) / sizeof *relocations; i < count; ++i) {
      const auto& relocation = relocations[i];
      const auto type = ELF64_R_TYPE(relocation.r_info);
      if (type != kCallSlot && type != kAddressSlot && type != kPointerVariable) continue;
      if (relocation.r_addend != 0 || relocation.r_offset % sizeof(void*) != 0) continue;
      found.push_back({names + symbols[ELF64_R_SYM(relocation.r_info)].st_name,
                       reinterpret_cast<void**>(map_->l_addr + relocation.r_offset),
                       /*may_be_lazy=*/type == kCallSlot});
    }
  }
  return found;
}

// A slot that has not been bound points back into the library, at the stub that will bind it.
void* SharedLibrary::target(const Import& import) const {
  void* const value = __atomic_load_n(import.slot, __ATOMIC_RELAXED);
  void* const own = find(import.name);
  if (value == own) return value;
  void* const global = dlsym(RTLD_DEFAULT, import.name);
  if (import.may_be_lazy) return !holds(value) ? value : global != nullptr ? global : own;
  // The library may have put another function in a variable by now.
  return value == global ? value : nullptr;
}

void SharedLibrary::rebind(const Import& import, void* function) const {
  const auto* const loaded = segment_holding(import.slot, PT_LOAD);
  if (loaded == nullptr || !(loaded->p_flags & PF_W)) return;
  const auto page_size = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
  const uintptr_t page = reinterpret_cast<uintptr_t>(import.slot) & -page_size;
  // The dynamic linker leaves the last page of this segment writable, unless the segment fills it.
  const auto* const sealed = segment_holding(import.slot, PT_GNU_RELRO);
  const bool is_read_only =
      sealed != nullptr && page + page_size <= map_->l_addr + sealed->p_vaddr + sealed->p_memsz;
  void* const start = reinterpret_cast<void*>(page);
  if (is_read_only && mprotect(start, page_size, PROT_READ | PROT_WRITE) != 0) return;
  __atomic_store_n(import.slot, function, __ATOMIC_RELEASE);
  if (is_read_only) mprotect(start, page_size, PROT_READ);
}

std::vector<std::string_view> SharedLibrary::variables() const {
  std::vector<std::string_view> ranges;
  const auto* const thread_locals = static_cast<const char*>(headers_of(*map_).dlpi_tls_data);
  for (const auto& segment : segments_) {
    if (segment.p_type == PT_LOAD && segment.p_flags & PF_W) {
      ranges.emplace_back(reinterpret_cast<char*>(map_->l_addr + segment.p_vaddr), segment.p_memsz);
    } else if (segment.p_type == PT_TLS && thread_locals != nullptr) {
      ranges.emplace_back(thread_locals, segment.p_memsz);
    }
  }
  return ranges;
}

}  // namespace jaxsplice::host
