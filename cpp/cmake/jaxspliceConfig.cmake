# find_package(jaxsplice) defines
#
#   jaxsplice::headers       a target for <jaxsplice/kernel.h>; there is nothing to link
#   jaxsplice_add_kernels()  builds a library for jaxsplice.cpp.load_library

if(NOT TARGET jaxsplice::headers)
  get_filename_component(_jaxsplice_include "${CMAKE_CURRENT_LIST_DIR}/../include" ABSOLUTE)
  add_library(jaxsplice::headers INTERFACE IMPORTED)
  set_target_properties(jaxsplice::headers PROPERTIES INTERFACE_INCLUDE_DIRECTORIES "${_jaxsplice_include}"
                                                      INTERFACE_COMPILE_FEATURES cxx_std_17)
  unset(_jaxsplice_include)
endif()

# Has gfortran check a file's indices, unless the target defines JAXSPLICE_UNCHECKED, or the file declares an argument
# as A(1), which is how old code spells A(*).
function(_jaxsplice_check_fortran_indices source text)
  string(TOLOWER "\n${text}" text)
  string(REGEX REPLACE "\r?\n     [^ 0\r\n]|&[ \r]*\n|[][;]" " " text "${text}")
  string(REGEX MATCHALL "\n[ \t]*(dimension|real|double|integer|complex|logical)[^\n=!]*" declarations "${text}")
  string(REGEX MATCHALL "[a-z0-9_]+ *\\(([^();]*,)? *1 *\\)" arrays "${declarations}")
  foreach(array IN LISTS arrays)
    string(REGEX MATCH "[a-z0-9_]+" array "${array}")
    if(text MATCHES "(subroutine|function|entry)[^\n]*[(,] *${array} *[,)]")
      return()
    endif()
  endforeach()
  set(is_checked "$<NOT:$<IN_LIST:JAXSPLICE_UNCHECKED,$<TARGET_PROPERTY:COMPILE_DEFINITIONS>>>")
  set_property(SOURCE "${source}" APPEND
               PROPERTY COMPILE_OPTIONS "$<$<AND:$<Fortran_COMPILER_ID:GNU>,${is_checked}>:-fcheck=bounds>")
endfunction()

# jaxsplice_add_kernels(<name> [SOURCES] <source>... [DESTINATION <folder>])
#
# Makes the target <name>, which builds lib<name>.so, and installs it if given a destination. It is an
# ordinary target, so target_link_libraries(<name> PRIVATE ...) and the like work on it.
function(jaxsplice_add_kernels name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" DESTINATION SOURCES)
  if(NOT arg_UNPARSED_ARGUMENTS AND NOT arg_SOURCES)
    message(FATAL_ERROR "jaxsplice_add_kernels(${name}) needs at least one source file")
  endif()
  add_library(${name} MODULE ${arg_UNPARSED_ARGUMENTS} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE jaxsplice::headers)
  set_target_properties(${name} PROPERTIES C_VISIBILITY_PRESET hidden CXX_VISIBILITY_PRESET hidden)
  # As in jaxsplice.cpp.load, but for no particular CPU.
  target_compile_options(
    ${name} PRIVATE "$<$<COMPILE_LANGUAGE:C,CXX>:-fno-math-errno;-fno-trapping-math;-fopenmp-simd>"
                    "$<$<AND:$<COMPILE_LANGUAGE:C,CXX>,$<CONFIG:>>:-O3>")
  target_link_options(${name} PRIVATE LINKER:-Bsymbolic)
  # Whether it will call existing code is not known yet.
  target_compile_definitions(${name} PRIVATE JAXSPLICE_DETAIL_KEEPS_SUBNORMALS)
  foreach(source IN LISTS arg_UNPARSED_ARGUMENTS arg_SOURCES)
    get_filename_component(path "${source}" ABSOLUTE)
    set(text "")
    if(EXISTS "${path}")
      file(READ "${path}" text)
    endif()
    # In all of these, nothing stops a write to an operand.
    if(source MATCHES "\\.([fF][0-9]*|for|FOR|ftn|FTN|fpp|FPP)$")
      target_compile_definitions(${name} PRIVATE JAXSPLICE_DETAIL_COPIES_OPERANDS)
      _jaxsplice_check_fortran_indices("${source}" "${text}")
    elseif(source MATCHES "\\.c$" OR text MATCHES "const_cast|\\* *\\) *[A-Za-z0-9_]+\\.data\\(")
      target_compile_definitions(${name} PRIVATE JAXSPLICE_DETAIL_COPIES_OPERANDS)
    endif()
  endforeach()
  if(DEFINED arg_DESTINATION)
    install(TARGETS ${name} LIBRARY DESTINATION "${arg_DESTINATION}")
  endif()
endfunction()
