// A module that has been verified and lowered, ready to run.
#ifndef JAXSPLICE_RUNTIME_PROGRAM_H_
#define JAXSPLICE_RUNTIME_PROGRAM_H_

#include "runtime/thunk.h"

namespace jaxsplice::runtime {

class Program {
 public:
  // `data` must be aligned to kModuleAlignment, and outlive the program as `linker` must.
  bool load(const void* data, size_t size, Linker& linker, Error& error);

  // Checks the call's arrays against the module.
  bool check(Execution& execution, uint32_t num_operands, uint32_t num_results) const;
  // Does that, and then runs the thunks.
  bool run(Execution& execution, uint32_t num_operands, uint32_t num_results) const;

  const Module& module() const { return module_; }
  uint32_t num_operands() const { return num_operands_; }
  uint32_t num_results() const { return num_results_; }

 private:
  bool check_arrays(const Execution& execution) const;

  Module module_;
  const Thunk* root_ = nullptr;
  uint32_t num_operands_ = 0;
  uint32_t num_aliased_ = 0;
  uint32_t num_results_ = 0;
};

// Makes the thunks of a verified module, and returns the root.
const Thunk* lower(const Module& module, Linker& linker, Error& error);

}  // namespace jaxsplice::runtime

#endif  // JAXSPLICE_RUNTIME_PROGRAM_H_
