// The host functions that callback thunks can refer to.
#ifndef JAXSPLICE_HOST_FUNCTIONS_H_
#define JAXSPLICE_HOST_FUNCTIONS_H_

#include <memory>
#include <string>

#include "runtime/execution.h"

namespace jaxsplice::host {

using FunctionPointer = std::shared_ptr<runtime::HostFunction>;

// While this lives, modules that name `key` lower to `function`. They then keep the function alive.
class LiveFunction {
 public:
  LiveFunction(std::string key, FunctionPointer function);
  LiveFunction(const LiveFunction&) = delete;
  ~LiveFunction();

  const std::string& key() const { return key_; }

 private:
  std::string key_;
};

// Makes the function for a reference that is not live, or returns null after reporting why not.
using Resolver = FunctionPointer (*)(format::CallbackKind kind, const std::string& key,
                                     const std::string& data, runtime::Error& error);
void set_resolver(Resolver resolver);

FunctionPointer find_function(format::CallbackKind kind, const std::string& key,
                              const std::string& data, runtime::Error& error);

}  // namespace jaxsplice::host

#endif  // JAXSPLICE_HOST_FUNCTIONS_H_
