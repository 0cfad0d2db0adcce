// The parameters of a derivative's kernel, which abi.h describes, from those of the function.
#ifndef JAXSPLICE_DETAIL_AUTODIFF_LAYOUT_H_
#define JAXSPLICE_DETAIL_AUTODIFF_LAYOUT_H_

#include "../adapter.h"
#include "tape.h"

namespace jaxsplice::detail {

template <class Value, class Slope>
inline constexpr uint8_t kDtype<autodiff::Number<Value, Slope>> = kDtype<Value>;

namespace autodiff {

enum Method {
  kForward = JAXSPLICE_DERIVATIVE_FORWARD,
  kSweeps = JAXSPLICE_DERIVATIVE_SWEEPS,
  kTape = JAXSPLICE_DERIVATIVE_TAPE
};

// A parameter that is passed on as the runtime gave it.
template <class Element, int Kind, int Rank>
struct Raw {
  jaxsplice_arg arg;
};

}  // namespace autodiff

template <class Given, int Kind, int Rank>
struct Param<autodiff::Raw<Given, Kind, Rank>> : ParamOf<Given, Kind, Rank> {
  JAXSPLICE_HOST_DEVICE static autodiff::Raw<Given, Kind, Rank> get(void* data,
                                                                    const int64_t* dims) {
    return {{data, dims, 0}};
  }
};

namespace autodiff {

template <int Place, class Given>
struct At {
  using Type = Given;
};
template <int Place, class Given>
At<Place, Given> at(const At<Place, Given>&);

// A function's parameters after any Context. A `place` is an index among them, and a set of places
// has a bit for each.
template <bool HasContext, class Order, class... Taken>
struct Parameters;

template <bool HasContext, int... Place, class... Taken>
struct Parameters<HasContext, Indices<Place...>, Taken...> {
  using Places = Indices<Place...>;
  struct List : At<Place, Taken>... {};
  template <int Index>
  using Nth = Param<typename decltype(at<Index>(declare<List>()))::Type>;

  static constexpr bool kHasContext = HasContext;
  static constexpr int kCount = sizeof...(Taken);
  template <int Kind>
  static constexpr uint64_t kOfKind =
      ((uint64_t{Param<Taken>::kInfo.kind == Kind} << Place) | ... | 0);
  static constexpr uint64_t kNumbers =
      ((uint64_t{kIsNumber<typename Param<Taken>::Element>} << Place) | ... | 0);
  static constexpr uint64_t kScalars = ((uint64_t{Param<Taken>::kRank == 0} << Place) | ... | 0);
};

template <class... Taken>
Parameters<false, typename MakeIndices<sizeof...(Taken)>::Type, Taken...> parameters_of(
    void (*)(Taken...));
template <class... Taken>
Parameters<true, typename MakeIndices<sizeof...(Taken)>::Type, Taken...> parameters_of(
    void (*)(Context&, Taken...));

// `Family::kGiven<T>` is the user's template for T, and `Family::Adapter<T>` fits it to a loop.
template <class Family, class Type>
using ParametersFor = decltype(parameters_of(Family::template Adapter<Type>::Flat::pointer()));

constexpr uint64_t below(int place) {
  return place < 64 ? (uint64_t{1} << place) - 1 : ~uint64_t{0};
}

// `Present` is the set of operands that have an array in each slot, with a slot for each order.
template <class Family, class ItsScalar, Method ItsMethod, int Lanes, uint64_t... Present>
struct Layout {
  using Scalar = ItsScalar;
  static constexpr Method kMethod = ItsMethod;
  static constexpr int kOrder = sizeof...(Present), kLanes = Lanes;

  using Inner = Nested<Scalar, kOrder - 1>;
  using Slope = std::conditional_t<kMethod == kTape, Link<Inner>, Directions<Inner, Lanes>>;
  using Type = Number<Inner, Slope>;
  using Lifted = ParametersFor<Family, Type>;
  using Plain = ParametersFor<Family, Scalar>;

  static constexpr int kNumArrays = Plain::kCount - Family::kAttributes;
  static constexpr uint64_t kArrays = below(kNumArrays);
  static constexpr uint64_t kUpdated = Plain::template kOfKind<JAXSPLICE_PARAM_INOUT>;
  static constexpr uint64_t kFresh = Plain::template kOfKind<JAXSPLICE_PARAM_OUT>;
  static constexpr uint64_t kOperands = kArrays & ~kFresh, kResults = kUpdated | kFresh;
  static constexpr bool kOnGpu = kCuda && kMethod != kTape && !Plain::kHasContext &&
                                 Plain::template kOfKind<JAXSPLICE_PARAM_STATE> == 0;
  // The places that need memory of their own.
  static constexpr uint64_t kHeld = Lifted::kNumbers | kResults;
  static constexpr bool kDense = ((kArrays | kHeld) & ~Plain::kScalars) == 0 && !Plain::kHasContext;
  static constexpr bool kHasWorkspace = kOnGpu && (kHeld & ~Plain::kScalars) != 0;

  // Parameters come in groups. That of slot s is s + 1, except that of the last when it is open.
  static constexpr int kResultGroup = kMethod == kForward ? kOrder + 1 : kOrder;
  static constexpr int kLastGroup = kMethod == kForward ? kOrder : kOrder + 1;
  static constexpr int kOutputGroup = kOrder + 1, kAttributeGroup = kOrder + 2;

  static constexpr uint64_t members(int group) {
    constexpr uint64_t present[] = {Present...};
    if (group == 0) return kOperands;
    if (group == kResultGroup) return kResults;
    if (group == kAttributeGroup) return below(Plain::kCount) & ~kArrays;
    return present[group == kLastGroup ? kOrder - 1 : group - 1] & kOperands & Lifted::kNumbers;
  }

  static constexpr int index(int group, int place) {
    int count = __builtin_popcountll(members(group) & below(place));
    for (int g = 0; g < group; ++g) count += __builtin_popcountll(members(g));
    return count + (kHasWorkspace && group == kAttributeGroup);
  }

  // The parameters that the value at a place is made from.
  static constexpr uint64_t sources(int place) {
    uint64_t found = 0;
    for (int g = 0; g < (kMethod == kForward ? kOrder + 1 : kOrder); ++g) {
      if (members(g) >> place & 1) found |= uint64_t{1} << index(g, place);
    }
    return found;
  }

  // As constants, which is how a GPU's code can use them.
  template <int Group, int Place>
  static constexpr bool kHas = members(Group) >> Place & 1;
  template <int Group, int Place>
  static constexpr int kIndex = index(Group, Place);
  static constexpr int kFirstAttribute = index(kAttributeGroup, 0);
  static constexpr int kWorkspace = kFirstAttribute - 1;
  static constexpr int kActive = kFirstAttribute + Family::kAttributes, kCount = kActive + 1;

  struct Role {
    int group, place;
  };
  static constexpr Role role(int wanted) {
    for (int group = 0; group <= kAttributeGroup; ++group) {
      for (int place = 0; place < Plain::kCount; ++place) {
        if (members(group) >> place & 1 && index(group, place) == wanted) return {group, place};
      }
    }
    return {-1, 0};
  }

  template <int Index>
  static constexpr auto parameter() {
    constexpr Role its = role(Index);
    using Like = typename Plain::template Nth<its.place>;
    if constexpr (Index == kActive) {
      return Raw<uint64_t, JAXSPLICE_PARAM_IN, 1>();
    } else if constexpr (its.group < 0) {
      return Raw<uint8_t, JAXSPLICE_PARAM_OUT, 1>();
    } else if constexpr (its.group == kAttributeGroup) {
      return Raw<typename Like::Element, Like::kInfo.kind, Like::kRank>();
    } else {
      constexpr int kind = its.group == kOutputGroup ? JAXSPLICE_PARAM_OUT : JAXSPLICE_PARAM_IN;
      return Raw<typename Like::Element, kind, Like::kRank + (kMethod == kTape)>();
    }
  }
  template <int Index>
  using Parameter = decltype(parameter<Index>());
};

}  // namespace autodiff
}  // namespace jaxsplice::detail

#endif  // JAXSPLICE_DETAIL_AUTODIFF_LAYOUT_H_
