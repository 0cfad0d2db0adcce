# One target for each folder. A target links only the folders that it may depend on.

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS sources.txt)
file(STRINGS sources.txt all_sources)
foreach(folder runtime standalone host cuda ffi bindings)
  set(${folder}_sources ${all_sources})
  list(FILTER ${folder}_sources INCLUDE REGEX "^${folder}/")
endforeach()

add_library(jaxsplice_headers INTERFACE)
target_include_directories(jaxsplice_headers INTERFACE include)

# The runtime must also link into programs for a DSP, so it cannot see the C++ library.
add_library(jaxsplice_runtime STATIC ${runtime_sources})
target_include_directories(jaxsplice_runtime PUBLIC .)
target_compile_options(jaxsplice_runtime PRIVATE -ffreestanding -nostdinc++ -fno-exceptions -fno-rtti)
target_link_libraries(jaxsplice_runtime PUBLIC jaxsplice_headers)
if(JAXSPLICE_SANITIZERS MATCHES undefined)
  # That check reads type information, which the runtime's classes lack.
  target_compile_options(jaxsplice_runtime PUBLIC -fno-sanitize=vptr)
endif()

# js.aot compiles this and the runtime for each target, so the package holds their sources.
add_library(jaxsplice_standalone STATIC ${standalone_sources})
target_compile_options(jaxsplice_standalone PRIVATE -ffreestanding -nostdinc++ -fno-exceptions -fno-rtti)
target_link_libraries(jaxsplice_standalone PUBLIC jaxsplice_runtime)

find_package(Threads REQUIRED)
add_library(jaxsplice_host STATIC ${host_sources})
target_link_libraries(jaxsplice_host PUBLIC jaxsplice_runtime Threads::Threads ${CMAKE_DL_LIBS})

# It loads the driver when it first needs it, so no part of CUDA is needed to build it.
add_library(jaxsplice_cuda STATIC ${cuda_sources})
target_link_libraries(jaxsplice_cuda PUBLIC jaxsplice_host)

if(JAXSPLICE_PYTHON)
  add_library(jaxsplice_ffi STATIC ${ffi_sources})
  target_link_libraries(jaxsplice_ffi PUBLIC jaxsplice_cuda xla::ffi)

  pybind11_add_module(_native MODULE NO_EXTRAS ${bindings_sources})
  target_link_libraries(_native PRIVATE jaxsplice_ffi Python::NumPy)
  # Most of each file's time goes to pybind11's headers.
  set_target_properties(_native PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 6)
  # A process may hold an older C++ library than the compiler's, as in a conda environment. So the extension brings
  # its own, and exports none of it.
  include(CheckLinkerFlag)
  check_linker_flag(CXX -static-libstdc++ JAXSPLICE_HAS_STATIC_LIBSTDCXX)
  if(JAXSPLICE_HAS_STATIC_LIBSTDCXX)
    target_link_options(_native PRIVATE -static-libstdc++ LINKER:--exclude-libs,ALL)
  else()
    message(WARNING "libstdc++.a is missing, so jaxsplice will need a libstdc++.so as new as this compiler's")
  endif()
  install(TARGETS _native LIBRARY DESTINATION jaxsplice)
endif()

include(CMakePackageConfigHelpers)
write_basic_package_version_file(jaxspliceConfigVersion.cmake COMPATIBILITY AnyNewerVersion ARCH_INDEPENDENT)
install(DIRECTORY include cmake runtime standalone DESTINATION jaxsplice)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/jaxspliceConfigVersion.cmake" DESTINATION jaxsplice/cmake)
