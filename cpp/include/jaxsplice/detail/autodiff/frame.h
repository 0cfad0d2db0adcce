// One call of the function on Numbers: its arguments, how they are made from a derivative's
// operands, and how the derivative is read from its results.
#ifndef JAXSPLICE_DETAIL_AUTODIFF_FRAME_H_
#define JAXSPLICE_DETAIL_AUTODIFF_FRAME_H_

#include "layout.h"

namespace jaxsplice::detail::autodiff {

// The memory of one argument.
template <int Place, class Element, bool IsScalar>
struct Cell {
  Element* elements = nullptr;
  JAXSPLICE_HOST_DEVICE Element* data() { return elements; }
};
template <int Place, class Element>
struct Cell<Place, Element, true> {
  Element element = Element();
  JAXSPLICE_HOST_DEVICE Element* data() { return &element; }
};

// With `Masked`, an array that is present may be idle, and the last attribute says which are not.
template <class Family, class Plan, bool Masked, class Places = typename Plan::Plain::Places>
class Frame;

template <class Family, class Plan, bool Masked, int... Place>
class Frame<Family, Plan, Masked, Indices<Place...>> {
  using Scalar = typename Plan::Scalar;
  using Inner = typename Plan::Inner;
  using Slope = typename Plan::Slope;
  template <int At>
  using Taken = typename Plan::Lifted::template Nth<At>;
  template <int At>
  using Element = typename Taken<At>::Element;
  template <int At>
  using PlainElement = typename Plan::Plain::template Nth<At>::Element;
  template <int At>
  using CellAt = Cell<At, Element<At>, Taken<At>::kRank == 0>;

  static_assert(
      ((kIsNumber<Element<Place>> || std::is_same_v<Element<Place>, PlainElement<Place>>) && ...),
      "a kernel that is differentiable cannot take std::complex<T>. Take the real and "
      "the imaginary parts");

  static constexpr auto kFunction = Family::template Adapter<typename Plan::Type>::template adapted<
      Family::template kGiven<typename Plan::Type>>();

  template <int At>
  static constexpr bool kHeld = Plan::kHeld >> At & 1;
  template <int At>
  static constexpr bool kFresh = Plan::kFresh >> At & 1;
  template <int At>
  static constexpr bool kWritten = Plan::kResults >> At & 1;
  // The parameter that has the place's shape, and unless that is a fresh result, its value.
  template <int At>
  static constexpr int kHome =
                           Plan::template kIndex < At >= Plan::kNumArrays ? Plan::kAttributeGroup
                           : kFresh<At>                                   ? Plan::kResultGroup
                                                                          : 0,
                       At > ;
  template <int At>
  static constexpr uint64_t kSources = Plan::sources(At);

 public:
  // `args` stays the caller's, who points it at each element in turn. It has no axis of rows.
  JAXSPLICE_HOST_DEVICE explicit Frame(const jaxsplice_arg* args) : args_(args) {
    ((first_input_[Place] = inputs_, inputs_ += is_input<Place>() ? size<Place>() : 0), ...);
  }

  // How many values the open slot has.
  JAXSPLICE_HOST_DEVICE int64_t inputs() const { return inputs_; }

  JAXSPLICE_HOST_DEVICE size_t bytes() const { return (bytes_of<Place>() + ...); }

  // Takes bytes() of memory.
  JAXSPLICE_HOST_DEVICE void settle(void* memory) {
    char* next = static_cast<char*>(memory);
    ((settle<Place>(next), next += bytes_of<Place>()), ...);
  }

  // A jvp. `changed` has a bit for each parameter that differs from the last call's.
  JAXSPLICE_HOST_DEVICE void forward(jaxsplice_context* context, uint64_t changed) {
    (load<Place>(changed, nullptr), ...);
    call(context);
    (store_tangent<Place>(), ...);
  }

  // A vjp, from the derivatives along kLanes inputs at a time.
  JAXSPLICE_HOST_DEVICE void sweeps(jaxsplice_context* context, uint64_t changed) {
    for (int64_t first = 0; first < inputs_; first += Plan::kLanes) {
      const auto seed = [&](int64_t input) { return Slope::only(input - first, 1); };
      const uint64_t stale = first == 0 ? changed : 0;
      (load<Place>(inputs_ > Plan::kLanes && is_input<Place>() ? ~uint64_t{0} : stale, seed), ...);
      call(context);
      Slope total;
      (for_results<Place>(
           [&](const Slope& slope, Scalar weight) { total = total + slope.times(weight); }),
       ...);
      const auto store = [&](int64_t input, Scalar& cotangent) {
        const int64_t lane = input - first;
        if (lane < 0 || lane >= Plan::kLanes) return;
        cotangent = total.moving >> lane & 1 ? mixed_derivative(total.along[lane]) : 0;
      };
      (for_inputs<Place>(store), ...);
    }
  }

  // A vjp by the tape. Only the parameters in `finished` are stored. The others go on adding up.
  // It never runs on a GPU, but nvcc wants its lambdas to be able to.
  JAXSPLICE_HOST_DEVICE void reverse(jaxsplice_context* context, uint64_t changed,
                                     Tape<Inner>& tape, uint64_t finished) {
#ifndef __CUDA_ARCH__
    const auto seed = [&](int64_t input) { return Slope{1, static_cast<uint32_t>(input), &tape}; };
    (load<Place>(changed, seed), ...);
    call(context);
    using Adjoint = typename Tape<Inner>::Adjoint;
    Adjoint* const adjoints = tape.finish();
    if (adjoints == nullptr) return;
    (for_results<Place>([&](const Slope& slope, Scalar weight) {
       if (slope.moves()) adjoints[slope.node].add(slope.weight * weight);
     }),
     ...);
    tape.sweep();
    const auto store = [&](int64_t input, Scalar& cotangent) {
      cotangent = adjoints[input].moves() ? mixed_derivative(adjoints[input].sum()) : 0;
      adjoints[input] = Adjoint();
    };
    ((is_among<Place>(finished) ? for_inputs<Place>(store) : void()), ...);
#endif
  }

  // Writes what the function itself takes for each of its parameters.
  void function_args(jaxsplice_arg* args) const { ((args[Place] = args_[kHome<Place>]), ...); }

  // The operands that are in any slot, from `Group` on.
  template <int Group = 1>
  uint64_t moving_operands() const {
    if constexpr (Group > Plan::kOrder + 1) {
      return 0;
    } else {
      return (Group == Plan::kResultGroup ? 0 : active<Group>()) | moving_operands<Group + 1>();
    }
  }

  uint64_t wanted_results() const {
    return Plan::kMethod == kForward ? Plan::kResults : active<Plan::kResultGroup>();
  }

 private:
  template <int Group>
  uint64_t active() const {
    return ((uint64_t{is_active<Group, Place>()} << Place) | ...);
  }

  template <int At>
  JAXSPLICE_HOST_DEVICE int64_t size() const {
    int64_t product = 1;
    if constexpr (Taken<At>::kRank > 0) {
      for (int k = 0; k < Taken<At>::kRank; ++k) product *= args_[kHome<At>].dims[k];
    }
    return product;
  }

  template <int At>
  JAXSPLICE_HOST_DEVICE size_t bytes_of() const {
    if (!kHeld<At> || Taken<At>::kRank == 0) return 0;
    return (static_cast<size_t>(size<At>()) * sizeof(Element<At>) + 15) / 16 * 16;
  }

  template <int At>
  JAXSPLICE_HOST_DEVICE void settle([[maybe_unused]] void* memory) {
    if constexpr (Taken<At>::kRank > 0) {
      static_cast<CellAt<At>&>(cells_).elements = static_cast<Element<At>*>(memory);
    }
  }

  template <int At>
  JAXSPLICE_HOST_DEVICE Element<At>* held() {
    return static_cast<CellAt<At>&>(cells_).data();
  }

  template <int Group, int At>
  JAXSPLICE_HOST_DEVICE PlainElement<At>* array() const {
    return static_cast<PlainElement<At>*>(args_[Plan::template kIndex<Group, At>].data);
  }

  // The attribute has a set for each group after the operands.
  template <int Group, int At>
  JAXSPLICE_HOST_DEVICE bool is_active() const {
    if constexpr (!Plan::template kHas<Group, At>) {
      return false;
    } else if constexpr (Masked) {
      return static_cast<const uint64_t*>(args_[Plan::kActive].data)[Group - 1] >> At & 1;
    } else {
      return Group != Plan::kResultGroup || Family::kWantedResults >> At & 1;
    }
  }

  // An idle scalar counts too, so that a dense loop knows each operand's lane.
  template <int At>
  JAXSPLICE_HOST_DEVICE bool is_input() const {
    if constexpr (Plan::kMethod == kForward) return false;
    return Plan::kDense ? Plan::template kHas<Plan::kLastGroup, At>
                        : is_active<Plan::kLastGroup, At>();
  }

  template <int At>
  static bool is_among(uint64_t parameters) {
    return parameters >> Plan::template kIndex<Plan::kLastGroup, At> & 1;
  }

  // Element i of an operand, with its tangents in the first `Depth` slots.
  template <int At, int Depth>
  JAXSPLICE_HOST_DEVICE Nested<Scalar, Depth> lifted(int64_t i) const {
    if constexpr (Depth == 0) {
      return static_cast<const Scalar*>(args_[kHome<At>].data)[i];
    } else {
      using Level = Directions<Nested<Scalar, Depth - 1>, 1>;
      return {lifted<At, Depth - 1>(i),
              is_active<Depth, At>() ? Level::only(0, array<Depth, At>()[i]) : Level()};
    }
  }

  // Makes an argument, unless the one from the last call will do.
  template <int At, class Seed>
  JAXSPLICE_HOST_DEVICE void load([[maybe_unused]] uint64_t changed, [[maybe_unused]] Seed seed) {
    if constexpr (kHeld<At>) {
      if (!kWritten<At> && !(changed & (kSources<At> | uint64_t{1} << kHome<At>))) return;
      Element<At>* const elements = held<At>();
      const int64_t count = size<At>(), first = first_input_[At];
      const bool is_seeded = is_active<Plan::kLastGroup, At>();
      for (int64_t i = 0; i < count; ++i) {
        if constexpr (kFresh<At>) {
          elements[i] = Element<At>();
        } else if constexpr (!kIsNumber<Element<At>>) {
          elements[i] = array<0, At>()[i];
        } else if constexpr (Plan::kMethod == kForward) {
          elements[i] = lifted<At, Plan::kOrder>(i);
        } else {
          elements[i] = {lifted<At, Plan::kOrder - 1>(i), is_seeded ? seed(first + i) : Slope()};
        }
      }
      static_cast<void>(first), static_cast<void>(is_seeded);
    }
  }

  JAXSPLICE_HOST_DEVICE void call(jaxsplice_context* context) {
    call_with(context, Taken<Place>::get(kHeld<Place> ? held<Place>() : args_[kHome<Place>].data,
                                         args_[kHome<Place>].dims)...);
  }

  // The values arrive as lvalues, so that a function may take a view by reference.
  template <class... Value>
  JAXSPLICE_HOST_DEVICE static void call_with([[maybe_unused]] jaxsplice_context* raw,
                                              Value&&... values) {
    constexpr auto function = kFunction;
    if constexpr (Plan::Plain::kHasContext) {
      Context context(raw);
      function(context, values...);
      raw->reset_scratch(raw);
    } else {
      function(values...);
    }
  }

  template <int At>
  JAXSPLICE_HOST_DEVICE void store_tangent() {
    if constexpr (kWritten<At>) {
      PlainElement<At>* const tangents = array<Plan::kResultGroup, At>();
      for (int64_t i = 0, count = size<At>(); i < count; ++i) {
        tangents[i] = mixed_derivative(held<At>()[i]);
      }
    }
  }

  // Visits the slope and the cotangent of each element of a result.
  template <int At, class Visit>
  JAXSPLICE_HOST_DEVICE void for_results([[maybe_unused]] Visit visit) {
    if constexpr (kWritten<At> && kIsNumber<Element<At>>) {
      if (!is_active<Plan::kResultGroup, At>()) return;
      const Scalar* const cotangents = array<Plan::kResultGroup, At>();
      for (int64_t i = 0, count = size<At>(); i < count; ++i) {
        visit(held<At>()[i].slope, cotangents[i]);
      }
    }
  }

  // Visits the number and the cotangent of each input that an operand has.
  template <int At, class Visit>
  JAXSPLICE_HOST_DEVICE void for_inputs([[maybe_unused]] Visit visit) {
    if constexpr (Plan::template kHas<Plan::kLastGroup, At>) {
      if (!is_input<At>()) return;
      Scalar* const cotangents = array<Plan::kLastGroup, At>();
      for (int64_t i = 0, count = size<At>(); i < count; ++i) {
        visit(first_input_[At] + i, cotangents[i]);
      }
    }
  }

  struct Cells : CellAt<Place>... {};

  const jaxsplice_arg* const args_;
  Cells cells_;
  int64_t inputs_ = 0, first_input_[sizeof...(Place)];
};

}  // namespace jaxsplice::detail::autodiff

#endif  // JAXSPLICE_DETAIL_AUTODIFF_FRAME_H_
