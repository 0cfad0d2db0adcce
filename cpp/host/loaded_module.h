// A module lowered against this process's images and host functions. It owns all that it needs,
// but for states on loan.
#ifndef JAXSPLICE_HOST_LOADED_MODULE_H_
#define JAXSPLICE_HOST_LOADED_MODULE_H_

#include <atomic>
#include <memory>
#include <memory_resource>
#include <string_view>
#include <vector>

#include "host/functions.h"
#include "host/objects.h"
#include "runtime/program.h"

namespace jaxsplice::host {

class LoadedModule final : public runtime::Linker {
 public:
  using Lowering = const runtime::Thunk* (*)(const runtime::ThunkSource&);

  // Copies `bytes`. Returns null after reporting why.
  static std::unique_ptr<LoadedModule> load(std::string_view bytes, runtime::Error& error,
                                            Lowering lowering = runtime::lower_thunk);

  const runtime::Program& program() const { return program_; }
  // Of a callback that a thunk has been lowered for.
  const FunctionPointer& function(uint32_t index) const { return functions_[index]; }

  // A module does not own the states that it has on loan. This adds them to `held`, which must last
  // as long as the run. It fails if one has been destroyed.
  bool borrow(std::vector<ObjectPointer>& held, runtime::Error& error) const {
    for (const std::weak_ptr<void>& loan : loans_) {
      if (held.emplace_back(loan.lock()) == nullptr) return fail_for_loan(error);
    }
    return true;
  }

  // For another lowering than the runtime's: the thunks that it must see before a first run, and a
  // bit for each device on which it has.
  std::vector<const runtime::Thunk*> to_load;
  mutable std::atomic<uint64_t> loaded_on{0};

 private:
  void* allocate(size_t bytes) override;
  const jaxsplice_library* find_image(const runtime::Module&, const format::Image&,
                                      runtime::Error&) override;
  runtime::HostFunction* find_callback(const runtime::Module&, const format::Callback&,
                                       runtime::Error&) override;
  void* find_state(const char* key, runtime::Error& error) override;
  const runtime::Thunk* lower(const runtime::ThunkSource& source) override {
    return lowering_(source);
  }

  static bool fail_for_loan(runtime::Error& error);
  // Finds an object, and keeps it alive.
  void* hold(const std::string& key);

  Lowering lowering_ = nullptr;
  std::pmr::monotonic_buffer_resource memory_;
  std::vector<FunctionPointer> functions_;
  std::vector<ObjectPointer> objects_;
  std::vector<std::weak_ptr<void>> loans_;
  runtime::Program program_;
};

}  // namespace jaxsplice::host

#endif  // JAXSPLICE_HOST_LOADED_MODULE_H_
