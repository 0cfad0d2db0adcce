// Runs a template once, at or near one batch element, for an audit. Nothing of the call changes.
#ifndef JAXSPLICE_DETAIL_AUTODIFF_TRIAL_H_
#define JAXSPLICE_DETAIL_AUTODIFF_TRIAL_H_

#include <cmath>

#include "layout.h"
#include "serial_context.h"

#pragma GCC visibility push(hidden)
namespace jaxsplice::detail::autodiff {

// With std::vector, a small derivative would take twice as long to compile.
template <class Element>
class Array {
 public:
  explicit Array(int64_t size)
      : data_(size > 0 ? new Element[static_cast<size_t>(size)]() : nullptr) {}
  Array(Array&& other) : data_(other.data_) { other.data_ = nullptr; }
  ~Array() { delete[] data_; }

  Element* data() const { return data_; }
  Element& operator[](int64_t i) const { return data_[i]; }

 private:
  Element* data_;
};

// One batch element.
struct Point {
  const jaxsplice_arg* args;  // for each of the function's parameters; of a result, only its shape
  uint64_t moving;            // the operands that the derivative is in
  uint64_t wanted;            // the results that it is of
};

// A nearby point.
struct Nudge {
  uint64_t operands = 0;  // those that it moves
  double size = 0;        // as a part of each value's scale
  int number = 0;         // an even number and the next one move in opposite directions
};

// What the slope and the nudge of a value are in proportion to.
enum class Scale {
  kOwn,     // the value itself, unless it is next to nothing in its array
  kLargest  // the largest value in its array, or for a scalar, in any operand
};

// The wanted results of one run, one after another.
template <class Scalar>
struct Outcome {
  struct Result {
    Scalar value;
    Scalar slope;
    Scalar steepness;  // the slope's magnitude
    Scalar scale;      // the largest value or slope in the same array
  };
  Array<Result> results;
  int64_t count = 0;
  bool moves = false, has_failed = false;
};

template <class Family, class Scalar, class Places = typename ParametersFor<Family, Scalar>::Places>
class Trial;

template <class Family, class Scalar, int... Place>
class Trial<Family, Scalar, Indices<Place...>> {
  using Plan = Layout<Family, Scalar, kForward, 1, 0>;
  template <int At>
  static constexpr bool kIsNumber = Plan::Lifted::kNumbers >> At & 1;
  template <int At>
  static constexpr bool kIsFresh = Plan::kFresh >> At & 1;

 public:
  Trial(QuietContext& context, const Point& point) : context_(context), point_(point) {}

  // Later runs have their slopes along another direction.
  void turn() { ++direction_; }

  int64_t operand_values() const {
    return ((Plan::kOperands >> Place & 1 ? size<Place>() : 0) + ...);
  }

  // Runs it with T as `Type`. The operands in `moving` have a slope.
  template <class Type>
  __attribute__((cold, noinline)) Outcome<Scalar> run(uint64_t moving, Nudge nudge = {},
                                                      Scale scale = Scale::kOwn) {
    using Taken = ParametersFor<Family, Type>;
    Outcome<Scalar> outcome = {
        Array<typename Outcome<Scalar>::Result>(((is_wanted<Place>() ? size<Place>() : 0) + ...))};
    struct : Copy<Place, typename Taken::template Nth<Place>::Element>... {
    } copies = {{Array<typename Taken::template Nth<Place>::Element>(
        Plan::kHeld >> Place & 1 ? size<Place>() : 0)}...};
    (fill<Place>(copies, moving >> Place & 1, nudge, scale), ...);
    context_.failed = 0;
    try {
      call<Type>(
          Taken::template Nth<Place>::get(address<Place>(copies), point_.args[Place].dims)...);
    } catch (...) {
      context_.failed = 1;
    }
    context_.reset_scratch(&context_);
    outcome.has_failed = context_.failed != 0;
    if (!outcome.has_failed) (read<Place>(copies, outcome), ...);
    return outcome;
  }

 private:
  // The array of a result, or of an operand of type T.
  template <int At, class Element>
  struct Copy {
    Array<Element> elements;
  };

  template <int At>
  bool is_wanted() const {
    return kIsNumber<At> && (Plan::kResults & point_.wanted) >> At & 1;
  }

  template <int At>
  int64_t size() const {
    int64_t product = 1;
    for (int k = 0; k < Plan::Plain::template Nth<At>::kRank; ++k)
      product *= point_.args[At].dims[k];
    return product;
  }

  template <int At, class Element>
  void* address(Copy<At, Element>& copy) const {
    return Plan::kHeld >> At & 1 ? copy.elements.data() : point_.args[At].data;
  }

  // Returns a number from 0.5 to 1 of either sign, which is always the same for the same arguments.
  static Scalar arbitrary(int place, int64_t index, int draw) {
    uint64_t bits = static_cast<uint64_t>((index * 64 + place) * 64 + draw + 1);
    for (int round = 0; round < 2; ++round) bits = (bits ^ bits >> 29) * 0x9e3779b97f4a7c15;
    const Scalar magnitude = static_cast<Scalar>(256 + (bits >> 56)) / 512;
    return bits >> 55 & 1 ? magnitude : -magnitude;
  }

  template <int At>
  Scalar largest() const {
    Scalar found = 0;
    if constexpr (kIsNumber<At> && !kIsFresh<At>) {
      const Scalar* const given = static_cast<const Scalar*>(point_.args[At].data);
      for (int64_t i = 0, count = size<At>(); i < count; ++i)
        found = std::fmax(found, std::abs(given[i]));
    }
    return found;
  }

  // An array that is all zeros borrows its scale from the others.
  template <int At>
  Scalar largest_or_borrowed(Scale scale) const {
    Scalar found = largest<At>();
    const bool stands_alone = scale == Scale::kLargest && size<At>() == 1;
    if (found == 0 || stands_alone) ((found = std::fmax(found, largest<Place>())), ...);
    return found == 0 ? 1 : found;
  }

  // A number that moves at this rate on each of its levels.
  template <class Type>
  static Type moving_at(Scalar value, [[maybe_unused]] Scalar rate) {
    if constexpr (autodiff::kIsNumber<Type>) {
      return {moving_at<decltype(Type::value)>(value, rate), decltype(Type::slope)::only(0, rate)};
    } else {
      return value;
    }
  }

  template <int At, class Element>
  void fill([[maybe_unused]] Copy<At, Element>& copy, [[maybe_unused]] bool is_moving,
            [[maybe_unused]] Nudge nudge, [[maybe_unused]] Scale scale) const {
    if constexpr (kIsNumber<At> && !kIsFresh<At>) {
      const bool is_nudged = (nudge.operands & Plan::kOperands) >> At & 1;
      const Scalar step = static_cast<Scalar>(nudge.number % 2 ? nudge.size : -nudge.size);
      const Scalar most = largest_or_borrowed<At>(scale);
      const Scalar negligible =
          scale == Scale::kLargest ? most : 64 * std::numeric_limits<Scalar>::epsilon() * most;
      for (int64_t i = 0, count = size<At>(); i < count; ++i) {
        Scalar value = static_cast<const Scalar*>(point_.args[At].data)[i];
        const Scalar unit = std::abs(value) > negligible ? std::abs(value) : most;
        if (is_nudged) value += step * unit * arbitrary(At, i, 32 + nudge.number / 2);
        copy.elements[i] = is_moving
                               ? moving_at<Element>(value, unit * arbitrary(At, i, direction_))
                               : Element(value);
      }
    } else if constexpr (Plan::kUpdated >> At & 1) {
      const Element* const given = static_cast<const Element*>(point_.args[At].data);
      for (int64_t i = 0, count = size<At>(); i < count; ++i) copy.elements[i] = given[i];
    }
  }

  // The values arrive as lvalues, so that a function may take a view by reference.
  template <class Type, class... Value>
  void call(Value&&... values) {
    constexpr auto function =
        Family::template Adapter<Type>::template adapted<Family::template kGiven<Type>>();
    if constexpr (Plan::Plain::kHasContext) {
      Context context(&context_);
      function(context, values...);
    } else {
      function(values...);
    }
  }

  template <int At, class Element>
  void read([[maybe_unused]] const Copy<At, Element>& copy,
            [[maybe_unused]] Outcome<Scalar>& outcome) const {
    if constexpr (kIsNumber<At> && Plan::kResults >> At & 1) {
      if (!is_wanted<At>()) return;
      auto* const results = outcome.results.data() + outcome.count;
      const int64_t count = size<At>();
      Scalar scale = 0;
      for (int64_t i = 0; i < count; ++i) {
        const auto slope = static_cast<Scalar>(mixed_derivative(copy.elements[i]));
        results[i] = {static_cast<Scalar>(scalar(copy.elements[i])), slope, std::abs(slope), 0};
        outcome.moves |= moves(copy.elements[i]);
        scale = std::fmax(scale, std::fmax(std::abs(results[i].value), results[i].steepness));
      }
      for (int64_t i = 0; i < count; ++i) results[i].scale = scale;
      outcome.count += count;
    }
  }

  QuietContext& context_;
  const Point& point_;
  int direction_ = 0;
};

}  // namespace jaxsplice::detail::autodiff
#pragma GCC visibility pop

#endif  // JAXSPLICE_DETAIL_AUTODIFF_TRIAL_H_
