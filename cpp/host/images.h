// The libraries of kernels that this process has loaded, by digest.
//
// Lowering only looks digests up. It never maps the bytes in a module, so compiling a module from
// elsewhere cannot run its code. Images are never unloaded: their code may have started threads or
// registered destructors.
#ifndef JAXSPLICE_HOST_IMAGES_H_
#define JAXSPLICE_HOST_IMAGES_H_

#include <string>
#include <string_view>

#include "jaxsplice/abi.h"

namespace jaxsplice::host {

// Loads the shared object `bytes`, unless `digest` is loaded already. `path` is the absolute path
// that the bytes came from, or empty. `copy` is empty, or a file with the same bytes that a
// debugger can read. Throws std::runtime_error.
const jaxsplice_library& load_image(const std::string& digest, std::string_view bytes,
                                    const std::string& path, const std::string& copy = {});

// Null if it is not loaded.
const jaxsplice_library* find_image(const std::string& digest);

// The same for PTX, which is kept as text until a GPU needs it.
void load_ptx(const std::string& digest, const std::string& code);
const char* find_ptx(const std::string& digest);

}  // namespace jaxsplice::host

#endif  // JAXSPLICE_HOST_IMAGES_H_
