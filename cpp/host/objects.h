// Objects of this process that modules refer to by key: states, and the kernels of native
// functions.
#ifndef JAXSPLICE_HOST_OBJECTS_H_
#define JAXSPLICE_HOST_OBJECTS_H_

#include <memory>
#include <string>

namespace jaxsplice::host {

using ObjectPointer = std::shared_ptr<void>;

// For as long as anything else keeps it alive, `key` finds this object, and no earlier one.
void publish_object(const std::string& key, const ObjectPointer& object);

// Null if there is none.
ObjectPointer find_object(const std::string& key);

}  // namespace jaxsplice::host

#endif  // JAXSPLICE_HOST_OBJECTS_H_
