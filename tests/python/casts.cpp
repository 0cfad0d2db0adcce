// Holds each vector conversion and rounding of the headers to its scalar form in plain C++.
#include <jaxsplice/detail/tile/ops.h>
#include <math.h>
#include <stdio.h>

namespace t = jaxsplice::tile;

// The optimiser must not fold the operations away.
volatile uint64_t seed = 1;
volatile double specials[] = {0,      0.5,        1.5,          2.5,  0.49999997, 8388607.5,
                              0x1p31, 0x1p31 - 1, 0x1p31 - 0.5, 1e30, INFINITY,   NAN};

template <class T>
T draw() {
  const uint64_t bits = seed = seed * 6364136223846793005 + 1442695040888963407;
  if constexpr (t::kFloat<T>) return T(bits >> 63 ? -1 : 1) * T(specials[(bits >> 32) % 12]);
  return T(bits ^ bits >> 32);
}

template <class T, int N, class Vectorised, class Scalar>
void compare(Vectorised vectorised, Scalar scalar) {
  for (int trial = 0; trial < 100; ++trial) {
    t::Vector<T, N> x;
    for (int i = 0; i < N; ++i) x[i] = draw<T>();
    const auto y = vectorised(x);
    for (int i = 0; i < N; ++i) {
      const auto got = y[i];
      const auto wanted = scalar(x[i]);
      if (t::bits(got) != t::bits(wanted) && (got == got || wanted == wanted)) {
        printf("%g gives %g, not %g, in %s\n", double(x[i]), double(got), double(wanted),
               __PRETTY_FUNCTION__);
        return;
      }
    }
  }
}

template <int Bytes, class From, class To>
void check_cast() {
  constexpr int lanes = Bytes / (sizeof(From) > sizeof(To) ? sizeof(From) : sizeof(To));
  compare<From, lanes>([](auto x) { return t::cast<To>(x); }, [](From x) { return To(x); });
}

template <int Bytes, class From>
void check_integer() {
  check_cast<Bytes, From, int8_t>();
  check_cast<Bytes, From, uint16_t>();
  check_cast<Bytes, From, int32_t>();
  check_cast<Bytes, From, uint64_t>();
  check_cast<Bytes, From, double>();
}

template <int Bytes, class T>
void check_float() {
  constexpr int lanes = Bytes / sizeof(T);
  using Mask = t::Signed<t::Vector<T, lanes>>;
  check_cast<Bytes, T, double>();
  compare<T, lanes>([](auto x) { return t::floor(x); }, [](T x) { return T(floor(x)); });
  compare<T, lanes>([](auto x) { return t::round_to_even(x); }, [](T x) { return T(rint(x)); });
  compare<T, lanes>([](auto x) { return t::convert<int32_t>(x); },
                    [](T x) { return x != x ? 0 : int32_t(fmax(fmin(x, 0x1p31 - 1), -0x1p31)); });
  compare<uint8_t, lanes>(
      [](auto x) {
        return t::mask_to_number<t::Vector<T, lanes>>(t::bytes_to_mask<Mask>(x & 129));
      },
      [](uint8_t x) { return T((x & 129) != 0); });
}

template <int Bytes, class... Integers>
void check() {
  (check_integer<Bytes, Integers>(), ...);
  check_float<Bytes, float>();
  check_float<Bytes, double>();
}

int main() {
  check<BYTES, int8_t, uint8_t, int16_t, uint16_t, int32_t, uint32_t, int64_t>();
  puts("checked");
}
