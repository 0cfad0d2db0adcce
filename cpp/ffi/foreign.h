// Calling someone else's XLA FFI handler from a thunk.
#ifndef JAXSPLICE_FFI_FOREIGN_H_
#define JAXSPLICE_FFI_FOREIGN_H_

#include <string>
#include <vector>

#include "host/functions.h"
#include "xla/ffi/api/c_api.h"

namespace jaxsplice::ffi {

struct Attribute {
  std::string name;
  XLA_FFI_AttrType type;
  XLA_FFI_DataType dtype;        // of a scalar or an array
  std::string bytes;             // of all but a dictionary
  std::vector<Attribute> items;  // of a dictionary
};

// `attributes` are sorted by name, as handlers expect. The function runs only under XlaExecutor.
host::FunctionPointer make_foreign_call(std::string name, XLA_FFI_Handler* handler,
                                        std::vector<Attribute> attributes);

}  // namespace jaxsplice::ffi

#endif  // JAXSPLICE_FFI_FOREIGN_H_
