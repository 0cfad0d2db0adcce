// The slope of forward mode: a number's derivatives along a few directions.
#ifndef JAXSPLICE_DETAIL_AUTODIFF_DIRECTIONS_H_
#define JAXSPLICE_DETAIL_AUTODIFF_DIRECTIONS_H_

#include "../params.h"
#include "number.h"

namespace jaxsplice::detail::autodiff {

template <class Value, class Lanes>
struct DirectionsOf;

// Where `moving` is known while compiling, the work on still lanes folds away. They hold -0,
// because only adding that is the same as adding nothing.
template <class Value, int... Lane>
struct DirectionsOf<Value, Indices<Lane...>> {
  Value along[sizeof...(Lane)] = {(void(Lane), still())...};
  unsigned moving = 0;  // a bit for each lane

  JAXSPLICE_HOST_DEVICE static constexpr Value still() { return Value(-0.0f); }

  // Still, if there is no such lane.
  JAXSPLICE_HOST_DEVICE static constexpr DirectionsOf only(int64_t lane, const Value& rate) {
    return {{(lane == Lane ? rate : still())...}, ((lane == Lane ? 1u << Lane : 0u) | ...)};
  }

  JAXSPLICE_HOST_DEVICE constexpr bool moves() const { return moving != 0; }

  template <class Factor>
  JAXSPLICE_HOST_DEVICE constexpr DirectionsOf times(const Factor& factor) const {
    return {{(moving & 1u << Lane ? static_cast<Value>(along[Lane] * factor) : still())...},
            moving};
  }

  JAXSPLICE_HOST_DEVICE constexpr DirectionsOf operator+(const DirectionsOf& other) const {
    return {{(along[Lane] + other.along[Lane])...}, moving | other.moving};
  }
};

template <class Value, int Lanes>
using Directions = DirectionsOf<Value, typename MakeIndices<Lanes>::Type>;

// A number that carries one direction at each of `Order` levels.
template <class Scalar, int Order>
struct Nest {
  using Inner = typename Nest<Scalar, Order - 1>::Type;
  using Type = Number<Inner, Directions<Inner, 1>>;
};
template <class Scalar>
struct Nest<Scalar, 0> {
  using Type = Scalar;
};
template <class Scalar, int Order>
using Nested = typename Nest<Scalar, Order>::Type;

// Of a Nested number: its derivative along the directions of all levels together.
template <class Given>
JAXSPLICE_HOST_DEVICE constexpr ScalarOf<Given> mixed_derivative(const Given& x) {
  if constexpr (kIsNumber<Given>) {
    return x.slope.moves() ? mixed_derivative(x.slope.along[0]) : 0;
  } else {
    return x;
  }
}

}  // namespace jaxsplice::detail::autodiff

#endif  // JAXSPLICE_DETAIL_AUTODIFF_DIRECTIONS_H_
