#include "bindings/ufunc.h"

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#define NO_IMPORT_UFUNC  // only the struct is used
#include <numpy/ndarraytypes.h>
#include <numpy/ufuncobject.h>

#include "runtime/dtype.h"

namespace jaxsplice::bindings {
namespace {

const PyUFuncObject& as_ufunc(py::handle object, int index) {
  if (!py::isinstance(object, py::module_::import("numpy").attr("ufunc"))) {
    throw py::type_error("it is not a ufunc");
  }
  const auto& ufunc = *reinterpret_cast<const PyUFuncObject*>(object.ptr());
  if (index < 0 || index >= ufunc.ntypes) throw py::value_error("the ufunc has no such loop");
  return ufunc;
}

}  // namespace

void* UfuncLoop::address(py::handle object, int index) {
  const PyUFuncObject& ufunc = as_ufunc(object, index);
  return ufunc.functions ? reinterpret_cast<void*>(ufunc.functions[index]) : nullptr;
}

UfuncLoop::UfuncLoop(py::handle object, int index, const std::vector<jaxsplice_param>& params)
    : function_(reinterpret_cast<decltype(function_)>(address(object, index))), params_(params) {
  const PyUFuncObject& ufunc = as_ufunc(object, index);
  extra_ = ufunc.data ? ufunc.data[index] : nullptr;
  for (const jaxsplice_param& param : params) {
    for (int k = 0; k < param.rank; ++k) {
      dimensions_.push_back(ufunc.core_dim_ixs[dimensions_.size()]);
    }
  }
  if (dimensions_.size() > kMaxCoreAxes) throw py::value_error("it has over 64 core axes");
}

void UfuncLoop::run(const jaxsplice_arg* args, int64_t count) const {
  char* data[JAXSPLICE_MAX_PARAMS];
  int64_t dims[1 + kMaxCoreAxes], steps[JAXSPLICE_MAX_PARAMS + kMaxCoreAxes];
  dims[0] = count;
  size_t first = 0;
  for (size_t i = 0; i < params_.size(); first += params_[i++].rank) {
    data[i] = static_cast<char*>(args[i].data);
    steps[i] = args[i].stride;
    int64_t step = runtime::dtype_size(params_[i].dtype);
    for (size_t k = params_[i].rank; k-- > 0; step *= args[i].dims[k]) {
      dims[1 + dimensions_[first + k]] = args[i].dims[k];
      steps[params_.size() + first + k] = step;
    }
  }
  function_(data, dims, steps, extra_);
}

}  // namespace jaxsplice::bindings
