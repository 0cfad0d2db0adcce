// Puts hooks in the place of the functions by which a library ends the process.
//
// A library calls another's function through a word of its own, which the dynamic linker fills in.
// Writing a hook's address there redirects just that library's calls. On a thread that is in no
// landing (see landing.h), every hook does what the original does.
#ifndef JAXSPLICE_HOST_HOOKS_H_
#define JAXSPLICE_HOST_HOOKS_H_

#include <cstddef>
#include <utility>
#include <vector>

namespace jaxsplice::host {

// Hooks the library that holds `code`, if any does, and all the libraries that it needs.
void hook_libraries(const void* code);

// Returns the hook for a function that itself ends the process, and otherwise the function.
void* hooked_function(void* function);

// What a hook has replaced.
struct Original {
  template <class Result = void, class... Argument>
  Result call(Argument... arguments) const {
    return reinterpret_cast<Result (*)(Argument...)>(function)(arguments...);
  }
  template <class Result = void, class... Argument>
  Result call_partner(Argument... arguments) const {
    return reinterpret_cast<Result (*)(Argument...)>(partner)(arguments...);
  }

  void* function;
  void* partner;
};

struct Hook {
  const char* name;
  // Returns the function to call in the place of this original, or null if there is none to spare.
  void* (*bind)(const Original&);
  // Another function that the original's library must have, such as the one that undoes it.
  const char* partner = nullptr;
  const char* partner_version = nullptr;
};

// Each list has a file in hooks/.
std::vector<Hook> exit_hooks();
std::vector<Hook> lock_hooks();
std::vector<Hook> fortran_hooks();
// These are for the imports of gfortran's runtime itself, in the place of the first two lists.
std::vector<Hook> fortran_runtime_hooks();

// A process can hold several libraries that define one name: SciPy's wheels bring copies of
// gfortran's runtime. A hook gets no argument that tells them apart. So a hook is a struct whose
// function `call` is a template, with an instance for each original.
template <class Kind, size_t Instance>
inline Original original_of = {};

template <class Kind, size_t... Instance>
void* bind_instance(const Original& original, std::index_sequence<Instance...>) {
  Original* const originals[] = {&original_of<Kind, Instance>...};
  void* const instances[] = {
      reinterpret_cast<void*>(&Kind::template call<original_of<Kind, Instance>>)...};
  for (size_t i = 0; i < sizeof...(Instance); ++i) {
    if (originals[i]->function == nullptr) *originals[i] = original;
    if (originals[i]->function == original.function) return instances[i];
  }
  return nullptr;
}

inline constexpr size_t kMaxCopies = 8;

// `Names` counts the functions that this one kind of hook replaces.
template <class Kind, size_t Names = 1>
void* bind(const Original& original) {
  return bind_instance<Kind>(original, std::make_index_sequence<Names * kMaxCopies>());
}

}  // namespace jaxsplice::host

#endif  // JAXSPLICE_HOST_HOOKS_H_
