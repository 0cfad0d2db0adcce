// The batch loops of derivatives, and the kernels that list them.
#ifndef JAXSPLICE_DETAIL_AUTODIFF_KERNELS_H_
#define JAXSPLICE_DETAIL_AUTODIFF_KERNELS_H_

#include "../../kernel.h"
#include "frame.h"
#include "serial_context.h"

#ifdef JAXSPLICE_DETAIL_AUDITS
#include "audit.h"
#endif

#pragma GCC visibility push(hidden)
namespace jaxsplice::detail::autodiff {

template <class Family, class Plan, bool Masked,
          class Order = typename MakeIndices<Plan::kCount>::Type>
struct Derivative;

template <class Family, class Plan, bool Masked, int... Index>
struct Derivative<Family, Plan, Masked, Indices<Index...>> {
  using Call = Frame<Family, Plan, Masked>;
  template <int At>
  using Parameter = typename Plan::template Parameter<At>;
  static constexpr uint64_t kAll = ~uint64_t{0};

  JAXSPLICE_HOST_DEVICE static void compute(Call& call, jaxsplice_context* context,
                                            uint64_t changed) {
    if constexpr (Plan::kMethod == kForward) {
      call.forward(context, changed);
    } else {
      call.sweeps(context, changed);
    }
  }

  JAXSPLICE_HOST_DEVICE static void element(Parameter<Index>... given) {
    const jaxsplice_arg args[] = {given.arg...};
    Call call(args);
    if constexpr (Plan::kHasWorkspace) call.settle(args[Plan::kWorkspace].data);
    compute(call, nullptr, kAll);
  }

  // An operand that elements share is turned into Numbers only once.
  static void run_on_cpu(jaxsplice_context* context, const jaxsplice_arg* batch, int64_t count) {
    jaxsplice_arg args[] = {batch[Index]...};
    int64_t rows = 1, row_strides[Plan::kCount] = {};
    if constexpr (Plan::kMethod == kTape) (take_rows<Index>(args, rows, row_strides), ...);
    Call call(args);
    if (const size_t bytes = call.bytes()) call.settle(context->scratch(context, bytes));
    SerialContext serial(context);
    [[maybe_unused]] Tape<typename Plan::Inner> tape(context,
                                                     Plan::kMethod == kTape ? call.inputs() : 0);
    for (int64_t i = 0; i < count; ++i) {
      for (int64_t row = 0; row < rows; ++row) {
        if (Context(context).failed()) return;
        uint64_t changed = i == 0 && row == 0 ? kAll : 0;
        const auto move = [&](int index) {
          void* const data = static_cast<char*>(batch[index].data) + i * batch[index].stride +
                             row * row_strides[index];
          changed |= uint64_t{data != args[index].data} << index;
          args[index].data = data;
        };
        ((Index < Plan::kFirstAttribute ? move(Index) : void()), ...);
        if constexpr (Plan::kMethod == kTape) {
          const uint64_t own_rows = ((uint64_t{row_strides[Index] != 0} << Index) | ...);
          call.reverse(&serial, changed, tape, row + 1 == rows ? kAll : own_rows);
        } else {
          compute(call, &serial, changed);
        }
      }
    }
  }

  // Takes the axis of rows off an array's dimensions.
  template <int At>
  static void take_rows([[maybe_unused]] jaxsplice_arg* args, [[maybe_unused]] int64_t& rows,
                        [[maybe_unused]] int64_t* strides) {
    if constexpr (At < Plan::kFirstAttribute) {
      const int64_t length = *args[At].dims++;
      if (length == 1) return;
      rows = length;
      strides[At] = sizeof(typename Param<Parameter<At>>::Element);
      for (int k = 0; k + 1 < Param<Parameter<At>>::kRank; ++k) strides[At] *= args[At].dims[k];
    }
  }

  static void run(jaxsplice_context* context, const jaxsplice_arg* args, int64_t count) {
#ifdef __CUDACC__
    if constexpr (Plan::kOnGpu) {
      if (context->stream) {
        if (Plan::kHasWorkspace &&
            Call(args).bytes() > static_cast<size_t>(args[Plan::kWorkspace].dims[0])) {
          return context->fail(context, "its workspace is too small");
        }
        return Grid<element, Family::kAttributes + 1, Indices<Index...>, Parameter<Index>...>::run(
            context, args, count);
      }
    }
#endif
    guarded(context, [&] { run_on_cpu(context, args, count); });
  }

  static constexpr jaxsplice_param kParams[] = {Param<Parameter<Index>>::kInfo...};

  static constexpr bool kUsesDenseLoop = Plan::kDense && Plan::kMethod != kTape;  // it vectorises

  static constexpr jaxsplice_overload unaudited() {
    if constexpr (kUsesDenseLoop) {
      return overload<element, Family::kAttributes + 1, NoSignature>(element);
    } else {
      return {run, kParams, Plan::kCount,
              Plan::kOnGpu * (JAXSPLICE_OVERLOAD_GRID | JAXSPLICE_OVERLOAD_LOADS)};
    }
  }

#ifdef JAXSPLICE_DETAIL_AUDITS
  // Only Eigen can be right at one order and wrong at the next.
  using ItsAudit = Audit<Family, typename Plan::Scalar, Family::kUsesEigen ? Plan::kOrder : 1>;
  static inline Allowance allowance;

  // Audits as many elements as there is time for, from an arbitrary one on.
  __attribute__((cold, noinline)) static void audit(jaxsplice_context* context,
                                                    const jaxsplice_arg* batch, int64_t count,
                                                    int64_t time) {
    jaxsplice_arg args[] = {batch[Index]...}, function_args[Plan::Plain::kCount];
    int64_t rows = 1, row_strides[Plan::kCount] = {};
    if constexpr (Plan::kMethod == kTape) (take_rows<Index>(args, rows, row_strides), ...);
    const int64_t strides[] = {kUsesDenseLoop
                                   ? int64_t{sizeof(typename Param<Parameter<Index>>::Element)}
                                   : batch[Index].stride...};
    const Call call(args);
    const Point point = {function_args, call.moving_operands(), call.wanted_results()};
    QuietContext quiet(context);
    const int64_t total = count * rows, first = time;
    for (int64_t done = 0; done < total; ++done) {
      const int64_t at = (first + done) % total;
      for (int k = 0; k < Plan::kFirstAttribute; ++k) {
        args[k].data =
            static_cast<char*>(batch[k].data) + at / rows * strides[k] + at % rows * row_strides[k];
      }
      call.function_args(function_args);
      const char* fault = nullptr;
      if (allowance.has_any(time)) {
        fault = ItsAudit(quiet, point).find_any_fault();
        const int64_t start = time;
        time = Allowance::now();
        allowance.spend(start, time);
      } else if (ItsAudit::uses_eigens_factorisations()) {
        fault = ItsAudit(quiet, point).find_lost_slope();
      } else {
        return;
      }
      if (fault != nullptr) {
        allowance.lift();
        return context->fail(context, fault);
      }
    }
  }

  static void run_audited(jaxsplice_context* context, const jaxsplice_arg* args, int64_t count) {
    const int64_t time = Allowance::now();
    if (allowance.has_any(time) || ItsAudit::uses_eigens_factorisations()) {
      guarded(context, [&] { audit(context, args, count, time); });
      if (Context(context).failed()) return;
    }
    unaudited().loop(context, args, count);
  }
#endif

  static constexpr jaxsplice_overload describe() {
    jaxsplice_overload found = unaudited();
#ifdef JAXSPLICE_DETAIL_AUDITS
    found.loop = run_audited;
#endif
    return found;
  }
};

// One that would have too many parameters has none, and no loop.
template <class Family, class Plan, bool Masked>
constexpr jaxsplice_overload derivative() {
  jaxsplice_overload found = {};
  if constexpr (Plan::kCount <= JAXSPLICE_MAX_PARAMS) {
    found = Derivative<Family, Plan, Masked>::describe();
  }
  found.flags |= JAXSPLICE_OVERLOAD_DERIVATIVE(Plan::kMethod, Plan::kOrder);
  return found;
}

// The function itself.
template <class Family>
struct Differentiable {
  template <class Scalar>
  static constexpr jaxsplice_overload marked() {
    return adapted_overload<typename Family::template Adapter<Scalar>,
                            Family::template kGiven<Scalar>, Family>(
        JAXSPLICE_OVERLOAD_DIFFERENTIABLE);
  }
  static constexpr jaxsplice_overload kOverloads[] = {marked<float>(), marked<double>()};
  static constexpr int kAttributes = Family::kAttributes;
};

// What a library carries: the first two orders by each method, in any operands.
template <class Family>
struct TwoOrders {
  static constexpr uint64_t kAny = ~uint64_t{0};
  template <class Scalar, Method Way, uint64_t... Present>
  static constexpr jaxsplice_overload kOne =
      derivative<Family, Layout<Family, Scalar, Way, Way == kSweeps ? 4 : 1, Present...>, true>();

#define JAXSPLICE_DETAIL_METHODS(...)                                       \
  kOne<float, kForward, __VA_ARGS__>, kOne<float, kSweeps, __VA_ARGS__>,    \
      kOne<float, kTape, __VA_ARGS__>, kOne<double, kForward, __VA_ARGS__>, \
      kOne<double, kSweeps, __VA_ARGS__>, kOne<double, kTape, __VA_ARGS__>
  static constexpr jaxsplice_overload kOverloads[] = {JAXSPLICE_DETAIL_METHODS(kAny),
                                                      JAXSPLICE_DETAIL_METHODS(kAny, kAny)};
#undef JAXSPLICE_DETAIL_METHODS
  static constexpr int kAttributes = Family::kAttributes + 1;
};

// What jaxsplice builds when it is first needed: one derivative, in just the operands and the
// results that JAX asks about.
template <class Family, class Scalar, Method Way, int Lanes, uint64_t Results, uint64_t... Present>
struct Requested {
  struct Wanted : Family {
    static constexpr uint64_t kWantedResults = Results;
  };
  static constexpr jaxsplice_overload kOverloads[] = {
      derivative<Wanted, Layout<Family, Scalar, Way, Lanes, Present...>, false>()};
  static constexpr int kAttributes = Family::kAttributes + 1;
};

template <class Listed>
constexpr jaxsplice_kernel describe(const char* name, const char* signature, const char* doc) {
  constexpr uint32_t count = sizeof(Listed::kOverloads) / sizeof(jaxsplice_overload);
  return {name, signature, doc, Listed::kOverloads, count, Listed::kAttributes};
}

constexpr bool equal(const char* a, const char* b) {
  for (; *a == *b; ++a, ++b) {
    if (*a == '\0') return true;
  }
  return false;
}

template <bool IsChosen, class Listed>
constexpr jaxsplice_kernel describe_if([[maybe_unused]] const char* name) {
  if constexpr (IsChosen) return describe<Listed>(name, "", nullptr);
  return {name, "", nullptr, nullptr, 0, 0};
}

}  // namespace jaxsplice::detail::autodiff
#pragma GCC visibility pop

#endif  // JAXSPLICE_DETAIL_AUTODIFF_KERNELS_H_
