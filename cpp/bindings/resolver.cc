#include "bindings/resolver.h"

#include <map>

#include "bindings/python_callback.h"
#include "ffi/foreign.h"

namespace jaxsplice::bindings {
namespace {

// Guarded by the GIL, and never freed.
std::map<uint32_t, py::object>& resolvers() {
  static auto* instance = new std::map<uint32_t, py::object>;
  return *instance;
}

// From tuples of a name, an XLA_FFI_AttrType, a dtype, and bytes or more such tuples.
std::vector<ffi::Attribute> to_attributes(py::handle items) {
  std::vector<ffi::Attribute> attributes;
  for (const py::handle item : items) {
    const auto fields = py::cast<py::tuple>(item);
    ffi::Attribute& attribute = attributes.emplace_back();
    attribute.name = py::cast<std::string>(fields[0]);
    attribute.type = static_cast<XLA_FFI_AttrType>(py::cast<int>(fields[1]));
    attribute.dtype = static_cast<XLA_FFI_DataType>(py::cast<int>(fields[2]));
    if (attribute.type == XLA_FFI_AttrType_DICTIONARY) {
      attribute.items = to_attributes(fields[3]);
    } else {
      attribute.bytes = py::cast<std::string>(fields[3]);
    }
  }
  return attributes;
}

host::FunctionPointer resolve(format::CallbackKind kind, const std::string& key,
                              const std::string& data, runtime::Error& error) {
  const InPython python;
  if (!python.entered(error)) return nullptr;
  try {
    const py::object found =
        resolvers().at(static_cast<uint32_t>(kind))(py::bytes(key), py::bytes(data));
    if (py::isinstance<host::LiveFunction>(found)) {
      return host::find_function(format::CallbackKind::kLive,
                                 py::cast<const host::LiveFunction&>(found).key(), "", error);
    }
    if (kind != format::CallbackKind::kHandler) return make_python_callback(found);
    const auto pair = py::cast<py::tuple>(found);
    auto* handler = reinterpret_cast<XLA_FFI_Handler*>(py::capsule(pair[0]).get_pointer());
    return ffi::make_foreign_call(key, handler, to_attributes(pair[1]));
  } catch (py::error_already_set& failure) {
    error.fail(std::string(py::str(failure.value())).c_str());
    return nullptr;
  }
}

}  // namespace

void set_resolver(uint32_t kind, py::object resolver) {
  resolvers()[kind] = std::move(resolver);
  host::set_resolver(resolve);
}

}  // namespace jaxsplice::bindings
