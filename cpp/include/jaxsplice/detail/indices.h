// std::integer_sequence, without the time that its header takes to compile.
#ifndef JAXSPLICE_DETAIL_INDICES_H_
#define JAXSPLICE_DETAIL_INDICES_H_

namespace jaxsplice::detail {

template <int... Place>
struct Indices {};
template <int Count, int... Place>
struct MakeIndices : MakeIndices<Count - 1, Count - 1, Place...> {};
template <int... Place>
struct MakeIndices<0, Place...> {
  using Type = Indices<Place...>;
};

}  // namespace jaxsplice::detail

#endif  // JAXSPLICE_DETAIL_INDICES_H_
