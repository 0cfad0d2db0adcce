// Names and sizes of the element types in abi.h.
#ifndef JAXSPLICE_RUNTIME_DTYPE_H_
#define JAXSPLICE_RUNTIME_DTYPE_H_

#include "jaxsplice/abi.h"

namespace jaxsplice::runtime {

struct DtypeInfo {
  const char* name;
  uint32_t size;
};

inline constexpr DtypeInfo kNoDtype = {"unknown", 0};

// clang-format off
inline constexpr DtypeInfo kDtypes[] = {
    kNoDtype, {"bool", 1}, {"int8", 1}, {"int16", 2}, {"int32", 4}, {"int64", 8},
    {"uint8", 1}, {"uint16", 2}, {"uint32", 4}, {"uint64", 8},
    {"float16", 2}, {"float32", 4}, {"float64", 8}, kNoDtype, kNoDtype,
    {"complex64", 8}, {"bfloat16", 2}, kNoDtype, {"complex128", 16},
    {"float8_e5m2", 1}, {"float8_e4m3fn", 1}, kNoDtype, kNoDtype,
    {"float8_e4m3b11fnuz", 1}, {"float8_e5m2fnuz", 1}, {"float8_e4m3fnuz", 1}, kNoDtype, kNoDtype,
    {"float8_e4m3", 1}, {"float8_e3m4", 1}, kNoDtype, kNoDtype, kNoDtype, {"float8_e8m0fnu", 1}};
// clang-format on

inline const DtypeInfo& dtype_info(uint32_t dtype) {
  return kDtypes[dtype < sizeof kDtypes / sizeof *kDtypes ? dtype : 0];
}

inline const char* dtype_name(uint32_t dtype) { return dtype_info(dtype).name; }

// In bytes; 0 for a number that is no dtype.
inline uint32_t dtype_size(uint32_t dtype) { return dtype_info(dtype).size; }

inline bool is_complex(uint32_t dtype) {
  return dtype == JAXSPLICE_COMPLEX64 || dtype == JAXSPLICE_COMPLEX128;
}

}  // namespace jaxsplice::runtime

#endif  // JAXSPLICE_RUNTIME_DTYPE_H_
