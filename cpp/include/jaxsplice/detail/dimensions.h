// Reads, while compiling, which dimensions a signature says are equal.
//
// With "(m,n),(n)->(m)", the batch loop gives all three views their sizes from just two variables.
// The compiler then sees that a loop over one view's range stays within another's.
#ifndef JAXSPLICE_DETAIL_DIMENSIONS_H_
#define JAXSPLICE_DETAIL_DIMENSIONS_H_

#include "params.h"

#pragma GCC visibility push(hidden)
namespace jaxsplice::detail {

// The text of one dimension, from `begin` to `end`. It is empty if there is no such dimension.
struct Dimension {
  const char *begin, *end;

  constexpr bool operator==(const Dimension& other) const {
    if (begin == end || end - begin != other.end - other.begin) return false;
    for (int k = 0; k < end - begin; ++k) {
      if (begin[k] != other.begin[k]) return false;
    }
    return true;
  }
};

// Returns the dimension with this number, counted through the operands and then the results.
constexpr Dimension dimension(const char* signature, int wanted) {
  Dimension found = {signature, signature};
  for (int depth = 0; *signature != '\0' && *signature != ';'; ++signature) {
    const char c = *signature;
    if (depth == 1 && (c == ',' || c == ')')) {
      if (found.begin != found.end && wanted-- == 0) return found;
      found.begin = found.end;
    } else if (depth > 0 && c > ' ') {
      if (found.begin == found.end) found.begin = signature;
      found.end = signature + 1;
    }
    depth += (c == '(') - (c == ')');
  }
  return {signature, signature};
}

// Returns the number of the first dimension that is written as this one is.
constexpr int first_equal(const char* signature, int number) {
  for (int earlier = 0; earlier < number; ++earlier) {
    if (dimension(signature, earlier) == dimension(signature, number)) return earlier;
  }
  return number;
}

// The sizes of a kernel's arrays, in the signature's order. Equal ones are read only once.
template <class Declared, int NumArrays, class Order, class... Taken>
class Sizes;

template <class Declared, int NumArrays, int... Place, class... Taken>
class Sizes<Declared, NumArrays, Indices<Place...>, Taken...> {
 public:
  explicit Sizes(const jaxsplice_arg* args) {
    (read<Place>(args[Place].dims, typename MakeIndices<kRanks[Place]>::Type()), ...);
  }

  template <int At>
  const int64_t* of(const jaxsplice_arg* args) const {
    return At < NumArrays ? sizes_ + kFirst<At> : args[At].dims;
  }

 private:
  static constexpr int kRanks[sizeof...(Taken)] = {Place < NumArrays ? Param<Taken>::kRank : 0 ...};
  static constexpr int kKinds[sizeof...(Taken)] = {Param<Taken>::kInfo.kind...};
  // The signature lists an operand that is updated in place again, before the other results.
  static constexpr int kRepeated =
      ((kKinds[Place] == JAXSPLICE_PARAM_INOUT ? kRanks[Place] : 0) + ...);
  template <int At>
  static constexpr int kFirst = ((Place < At ? kRanks[Place] : 0) + ... +
                                 (kKinds[At] == JAXSPLICE_PARAM_OUT ? kRepeated : 0));
  template <int Number>
  static constexpr int kFirstEqual = first_equal(Declared::kSignature, Number);

  template <int At, int... Axis>
  void read([[maybe_unused]] const int64_t* dims, Indices<Axis...>) {
    ((sizes_[kFirst<At> + Axis] = dims[Axis],
      sizes_[kFirst<At> + Axis] = sizes_[kFirstEqual<kFirst<At> + Axis>]),
     ...);
  }

  int64_t sizes_[(kRanks[Place] + ... + kRepeated) + 1] = {};
};

}  // namespace jaxsplice::detail
#pragma GCC visibility pop

#endif  // JAXSPLICE_DETAIL_DIMENSIONS_H_
