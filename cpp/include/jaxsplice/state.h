// An object that is made once from Python, such as a plan or a factorisation, and used by kernels.
//
//   Plan make_plan(int size) { return Plan(size); }
//   JAXSPLICE_STATE(plan, "size", make_plan);
//
//   void apply(js::In<float, 1> x, js::Out<float, 1> y, js::State<const Plan> plan);
//   JAXSPLICE_KERNEL(apply, "(n)->(n); plan", apply);
#ifndef JAXSPLICE_STATE_H_
#define JAXSPLICE_STATE_H_

#include "kernel.h"

// Defines `name`, which Python calls to make an object. The function's parameters are attributes,
// which are listed as in a signature. It returns the object, or a smart pointer to it.
#ifdef JAXSPLICE_DETAIL_REQUEST
#define JAXSPLICE_STATE(name, attributes, function) static_assert(true)
#else
#define JAXSPLICE_STATE(name, attributes, function)                                     \
  JAXSPLICE_DETAIL_DEFINE(                                                              \
      jaxsplice_kernel_##name,                                                          \
      ::jaxsplice::detail::Maker<::jaxsplice::detail::count_attributes(";" attributes), \
                                 function>::describe(#name, "->(); " attributes))
#endif

namespace jaxsplice {

// An attribute that points to such an object. All the threads of a call share it.
template <class Object>
class State {
 public:
  explicit State(Object* object) : object_(object) {}

  Object* get() const { return object_; }
  Object& operator*() const { return *object_; }
  Object* operator->() const { return object_; }

 private:
  Object* object_;
};

#pragma GCC visibility push(hidden)
namespace detail {

template <class Object>
struct Param<State<Object>> : ParamOf<uint8_t, JAXSPLICE_PARAM_STATE, 1> {
  static State<Object> get(void* data, const int64_t*) {
    return State<Object>(static_cast<Object*>(data));
  }
};

template <class Object>
inline constexpr bool kChangesState<State<Object>> = !__is_same(Object, const Object);

template <class Object>
constexpr const char* text_of_type() {
  return __PRETTY_FUNCTION__;
}

template <class Object>
struct Meaning<State<Object>> {
  static constexpr bool kIsPlain = false;
  static constexpr jaxsplice_meaning kValue = {JAXSPLICE_FORM_STATE, 0, text_of_type<Object>(),
                                               nullptr, nullptr};
};
template <class Object>
struct Meaning<State<const Object>> : Meaning<State<Object>> {};

// What a maker returns is the object, or a smart pointer to it.
template <class Owner, class = void>
struct Owned {
  using Object = Owner;
  static const void* in(const Owner& owner) { return &owner; }
};
template <class Owner>
struct Owned<Owner, decltype(void(static_cast<typename Owner::element_type*>(nullptr)))> {
  using Object = typename Owner::element_type;
  static const void* in(const Owner& owner) { return owner.get(); }
};

template <class Owner>
struct Made : jaxsplice_state {
  static_assert(__is_class(Owner),
                "a kernel's JAXSPLICE_STATE must return an object of a class, or a smart pointer "
                "such as std::unique_ptr. A bare pointer does not say how to free it");

  template <class Call>
  void emplace(Call call) {
    Owner* const made = new Owner(call());
    owner = made;
    object = const_cast<void*>(Owned<Owner>::in(*made));
    destroy = [](void* raw) { delete static_cast<Owner*>(raw); };
  }
};

template <class Owner>
inline constexpr uint8_t kDtype<Made<Owner>> = JAXSPLICE_UINT8;

// With a Context, the maker is neither inlined into a loop nor compiled for a GPU.
template <class Owner>
struct Returned<Made<Owner>> {
  using Types = List<Made<Owner>&>;
  static constexpr bool kNeedsContext = true;
  static constexpr jaxsplice_meaning kMeaning =
      Meaning<State<typename Owned<Owner>::Object>>::kValue;
};

template <int NumAttributes, auto Function>
struct Maker {
  using Its = AdapterFor<decltype(Function), NumAttributes, Made>;
  static constexpr jaxsplice_overload kOverload =
      adapted_overload<Its, Function, NoSignature>(JAXSPLICE_OVERLOAD_MAKER);

  static constexpr jaxsplice_kernel describe(const char* name, const char* signature) {
    return {name, signature, nullptr, &kOverload, 1, Its::kAttributes};
  }
};

}  // namespace detail
#pragma GCC visibility pop
}  // namespace jaxsplice

#endif  // JAXSPLICE_STATE_H_
