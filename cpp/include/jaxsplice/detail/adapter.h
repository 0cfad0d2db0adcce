// Fits a function to the batch loop, which passes only numbers, views and strings, and takes
// nothing back. A struct becomes one parameter for each field, and what is returned the last
// result.
#ifndef JAXSPLICE_DETAIL_ADAPTER_H_
#define JAXSPLICE_DETAIL_ADAPTER_H_

#include "loop.h"

#define JAXSPLICE_DETAIL_FIELDS(form, ...)                                    \
  template <class JaxspliceVisitor>                                           \
  JAXSPLICE_HOST_DEVICE auto jaxsplice_visit(JaxspliceVisitor jaxsplice_to) { \
    return jaxsplice_to(__VA_ARGS__);                                         \
  }                                                                           \
  static constexpr uint32_t jaxsplice_form = form;                            \
  static constexpr const char* jaxsplice_fields = #__VA_ARGS__

// Global, so that JAXSPLICE_ENUM is found both there and in the enum's own namespace.
template <class Enum>
struct jaxsplice_enum_tag {};

#pragma GCC visibility push(hidden)
namespace jaxsplice::detail {

template <class... Type>
struct List {
  static constexpr int kCount = sizeof...(Type);
  template <class... More>
  List<Type..., More...> operator+(List<More...>) const;
};

template <int Place, class Type>
struct Slot {
  Type& value;
};
template <class Order, class... Type>
struct Pack;
template <int... Place, class... Type>
struct Pack<Indices<Place...>, Type...> : Slot<Place, Type>... {};
template <int Place, class Type>
JAXSPLICE_HOST_DEVICE Type& pick(const Slot<Place, Type>& slot) {
  return slot.value;
}

template <int Count>
struct Enumerators {
  const char* names;
  int64_t values[Count];
};
template <class Enum, class... Given>
constexpr Enumerators<sizeof...(Given)> enumerators(const char* names, Given... values) {
  static_assert((__is_same(Given, Enum) && ...),
                "a kernel's JAXSPLICE_ENUM takes an enum and then some of its own enumerators");
  return {names, {static_cast<int64_t>(values)...}};
}

// What Python gives for one parameter.
template <class Given, class = void>
struct Meaning {
  static constexpr bool kIsPlain = true;
  static constexpr jaxsplice_meaning kValue = {};
};
template <class Enum>
struct Meaning<Enum, decltype(void(jaxsplice_enumerators(jaxsplice_enum_tag<Enum>())))> {
  static constexpr bool kIsPlain = false;
  static constexpr auto kListed = jaxsplice_enumerators(jaxsplice_enum_tag<Enum>());
  static constexpr jaxsplice_meaning kValue = {JAXSPLICE_FORM_PLAIN, 0, nullptr, kListed.names,
                                               kListed.values};
};

// The parameters that one argument is made from.
template <class Given, class = void>
struct Parts {
  static constexpr bool kIsStruct = false, kIsPlain = Meaning<Given>::kIsPlain;
  using Types = List<Given>;

  template <int First, class Flat>
  JAXSPLICE_HOST_DEVICE static auto& make(const Flat& pack) {
    return pick<First>(pack);
  }
  static constexpr void describe(jaxsplice_meaning*& next) { *next++ = Meaning<Given>::kValue; }
};

template <class Given>
struct Parts<const Given&> : Parts<Given> {};

struct ListFields {
  template <class... Field>
  JAXSPLICE_HOST_DEVICE List<Field...> operator()(Field&...) const {
    return {};
  }
};

template <class Struct, class Fields, class Order = typename MakeIndices<Fields::kCount>::Type>
struct StructParts;

template <class Struct, class... Field, int... Place>
struct StructParts<Struct, List<Field...>, Indices<Place...>> {
  static_assert(((kDtype<Field> != 0) && ...),
                "a kernel's JAXSPLICE_FIELDS can list only numbers and enums that are not const. "
                "Pass an array as a parameter of its own");
  static constexpr bool kIsStruct = true, kIsPlain = false;
  using Types = List<Field...>;

  template <int First, class Given>
  struct Assign {
    const Given& pack;
    JAXSPLICE_HOST_DEVICE void operator()(Field&... field) const {
      ((field = pick<First + Place>(pack)), ...);
    }
  };

  template <int First, class Given>
  JAXSPLICE_HOST_DEVICE static Struct make(const Given& pack) {
    Struct made{};
    made.jaxsplice_visit(Assign<First, Given>{pack});
    return made;
  }

  static constexpr void describe(jaxsplice_meaning*& next) {
    ((*next++ = {Struct::jaxsplice_form, Place, Struct::jaxsplice_fields,
                 Meaning<Field>::kValue.enumerators, Meaning<Field>::kValue.values}),
     ...);
  }
};

template <class Given>
using FieldsOf = decltype(declare<Given>().jaxsplice_visit(ListFields()));
template <class Given>
struct Parts<Given, decltype(void(Given::jaxsplice_form))> : StructParts<Given, FieldsOf<Given>> {};

// How what a function returns reaches its last result.
template <class Result>
struct Returned {
  using Types = List<Result&>;
  static constexpr bool kNeedsContext = false;
  static constexpr jaxsplice_meaning kMeaning = {};
};
template <>
struct Returned<void> {
  using Types = List<>;
  static constexpr bool kNeedsContext = false;
};

template <bool Wanted, class Types>
struct Only {
  using Type = Types;
};
template <class Types>
struct Only<false, Types> {
  using Type = List<>;
};

template <bool HasContext, int NumAttributes, class Result, class Order, class... Taken>
struct Adapter;

template <bool HasContext, int NumAttributes, class Result, int... Place, class... Taken>
struct Adapter<HasContext, NumAttributes, Result, Indices<Place...>, Taken...> {
  static constexpr int kNumArrays = static_cast<int>(sizeof...(Taken)) - NumAttributes;
  static constexpr bool kReturns = !__is_same(Result, void);
  static constexpr bool kIsNeeded = kReturns || (Parts<Taken>::kIsStruct || ...);
  static constexpr bool kIsPlain = !kReturns && (Parts<Taken>::kIsPlain && ...);

  template <bool Attributes>
  using Side = decltype((
      List<>() + ... +
      typename Only<(Place >= kNumArrays) == Attributes, typename Parts<Taken>::Types>::Type()));
  using Types = decltype(Side<false>() + typename Returned<Result>::Types() + Side<true>());
  static constexpr int kResult = Side<false>::kCount, kAttributes = Side<true>::kCount;

  template <int At>
  static constexpr int kFirst =
      (int{kReturns && At >= kNumArrays} + ... + (Place < At ? Parts<Taken>::Types::kCount : 0));

  template <class Flat, class Order = typename MakeIndices<Flat::kCount>::Type>
  struct Calls;
  template <class... Flat, int... Index>
  struct Calls<List<Flat...>, Indices<Index...>> {
    using Given = Pack<Indices<Index...>, Flat...>;

    template <auto Function>
    JAXSPLICE_HOST_DEVICE static void without_context(Flat... flat) {
      const Given pack = {{flat}...};
      if constexpr (kReturns) {
        pick<kResult>(pack) = Function(Parts<Taken>::template make<kFirst<Place>>(pack)...);
      } else {
        Function(Parts<Taken>::template make<kFirst<Place>>(pack)...);
      }
    }

    template <auto Function>
    static void with_context([[maybe_unused]] Context& context, Flat... flat) {
      const Given pack = {{flat}...};
      const auto call = [&] {
        if constexpr (HasContext) {
          return Function(context, Parts<Taken>::template make<kFirst<Place>>(pack)...);
        } else {
          return Function(Parts<Taken>::template make<kFirst<Place>>(pack)...);
        }
      };
      if constexpr (Returned<Result>::kNeedsContext) {
        pick<kResult>(pack).emplace(call);
      } else if constexpr (kReturns) {
        pick<kResult>(pack) = call();
      } else {
        call();
      }
    }

    // The type of adapted(), which can be named without compiling the function.
    static auto pointer() {
      if constexpr (HasContext) {
        return static_cast<void (*)(Context&, Flat...)>(nullptr);
      } else {
        return static_cast<void (*)(Flat...)>(nullptr);
      }
    }

    struct Described {
      const jaxsplice_meaning* meanings;
      jaxsplice_param params[sizeof...(Flat)];
    };
    static constexpr Described describe(const jaxsplice_meaning* meanings) {
      return {meanings, {Param<Flat>::kInfo...}};
    }
  };
  using Flat = Calls<Types>;

  template <auto Function>
  static constexpr auto adapted() {
    if constexpr (!kIsNeeded) {
      return Function;
    } else if constexpr (HasContext || Returned<Result>::kNeedsContext) {
      return &Flat::template with_context<Function>;
    } else {
      return &Flat::template without_context<Function>;
    }
  }

  struct Meanings {
    jaxsplice_meaning each[Types::kCount + 1];
  };
  static constexpr Meanings meanings() {
    Meanings all = {};
    jaxsplice_meaning* next = all.each;
    ((Place < kNumArrays ? Parts<Taken>::describe(next) : void()), ...);
    if constexpr (kReturns) *next++ = Returned<Result>::kMeaning;
    ((Place < kNumArrays ? void() : Parts<Taken>::describe(next)), ...);
    return all;
  }
  static constexpr Meanings kMeanings = meanings();
  static constexpr auto kDescribed = Flat::describe(kMeanings.each);
};

template <bool HasContext, int NumAttributes, class Result, class... Taken>
using AdapterWith = Adapter<HasContext, NumAttributes, Result,
                            typename MakeIndices<sizeof...(Taken)>::Type, Taken...>;

template <class Result>
using AsIs = Result;
template <int NumAttributes, template <class> class Wrap, class Result, class... Taken>
AdapterWith<false, NumAttributes, Wrap<Result>, Taken...> adapter_of(Result (*)(Taken...));
template <int NumAttributes, template <class> class Wrap, class Result, class... Taken>
AdapterWith<true, NumAttributes, Wrap<Result>, Taken...> adapter_of(Result (*)(Context&, Taken...));

// `NumAttributes` counts the signature's, of which a struct is one.
template <class Pointer, int NumAttributes, template <class> class Wrap = AsIs>
using AdapterFor = decltype(adapter_of<NumAttributes, Wrap>(Pointer()));

#ifdef __CUDACC__
inline namespace with_cuda {
#else
inline namespace without_cuda {
#endif

template <class Its, auto Function, class Declared>
constexpr jaxsplice_overload adapted_overload(uint32_t flags) {
  constexpr auto adapted = Its::template adapted<Function>();
  jaxsplice_overload found = overload<adapted, Its::kAttributes, Declared>(adapted);
  found.flags |= flags;
  if constexpr (!Its::kIsPlain) {
    found.params = Its::kDescribed.params;
    found.flags |= JAXSPLICE_OVERLOAD_MEANINGS;
  }
  return found;
}

}  // inline namespace
}  // namespace jaxsplice::detail
#pragma GCC visibility pop

#endif  // JAXSPLICE_DETAIL_ADAPTER_H_
