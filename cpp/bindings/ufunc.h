// The inner loops of NumPy's ufuncs and gufuncs.
#ifndef JAXSPLICE_BINDINGS_UFUNC_H_
#define JAXSPLICE_BINDINGS_UFUNC_H_

#include <pybind11/pybind11.h>

#include <vector>

#include "jaxsplice/abi.h"

namespace jaxsplice::bindings {

namespace py = pybind11;

class UfuncLoop {
 public:
  // That of `ufunc.types[index]`, whose parameters are `params`. Needs the GIL.
  UfuncLoop(py::handle ufunc, int index, const std::vector<jaxsplice_param>& params);

  // The address of such a loop, which is null if it has none that can be called directly.
  static void* address(py::handle ufunc, int index);

  // Needs no GIL, but the ufunc must be alive.
  void run(const jaxsplice_arg* args, int64_t count) const;

 private:
  static constexpr size_t kMaxCoreAxes = 64;

  void (*function_)(char** data, const int64_t* dims, const int64_t* steps, void* extra);
  void* extra_;
  std::vector<jaxsplice_param> params_;
  std::vector<int> dimensions_;  // for each core axis of each parameter, which of the loop's it is
};

}  // namespace jaxsplice::bindings

#endif  // JAXSPLICE_BINDINGS_UFUNC_H_
