#include <gtest/gtest.h>
#include <jaxsplice/detail/tile/halves.h>
#include <jaxsplice/detail/tile/math.h>
#include <jaxsplice/detail/tile/matmul.h>
#include <jaxsplice/detail/tile/trigonometry.h>
#include <jaxsplice/half.h>

#include <cmath>
#include <limits>
#include <random>

namespace jaxsplice::tile {
namespace {

// Samples every binade, and more densely the range in which the functions bend.
template <class T, class Ours, class Exact>
void expect_within(double ulps, const char* name, Ours ours, Exact exact) {
  using Limits = std::numeric_limits<T>;
  std::mt19937_64 random(3);
  std::uniform_real_distribution<T> unit(-1, 1);
  const T special[] = {
      0, -T(0), 1, -1, Limits::infinity(), -Limits::infinity(), Limits::quiet_NaN()};
  const T spans[] = {1, 4, 100, 720};
  double worst = 0;
  for (int i = 0; i < 200'000; ++i) {
    const T x = i < 7        ? special[i]
                : i % 5 == 4 ? bit_cast<T>(static_cast<Bits<T>>(random()))
                             : unit(random) * spans[i % 5];
    const long double wanted = exact(static_cast<long double>(x));
    const T got = ours(x), rounded = static_cast<T>(wanted);
    if (x != 0 && (std::abs(x) < Limits::min() || std::abs(wanted) < 4 * Limits::min())) continue;
    if (std::isnan(rounded)) {
      ASSERT_TRUE(std::isnan(got)) << name << " at " << x;
    } else if (std::isinf(rounded) || rounded == 0) {
      ASSERT_EQ(bits(got), bits(rounded)) << name << " at " << x;
    } else {
      const long double ulp = std::ldexp(1.0L, std::ilogb(rounded) - kFraction<T>);
      worst = max(worst, static_cast<double>(std::abs(got - wanted) / ulp));
    }
  }
  EXPECT_LE(worst, ulps) << name << " for " << sizeof(T) << " bytes";
}

// As a scalar, and in a lane of a vector.
#define EXPECT_ULPS(ulps, name, exact)                                                             \
  expect_within<T>(ulps, #name, [](T x) { return name(x); }, [](long double x) { return exact; }); \
  expect_within<T>(                                                                                \
      ulps, #name, [](T x) { return name(splat<Vector<T, 16 / sizeof(T)>>(x))[1]; },               \
      [](long double x) { return exact; })

template <class T>
void expect_stated_bounds() {
  EXPECT_ULPS(1.5, tile::exp, std::exp(x));
  EXPECT_ULPS(1.5, tile::exp2, std::exp2(x));
  EXPECT_ULPS(2.5, tile::expm1, std::expm1(x));
  EXPECT_ULPS(1.5, tile::log, std::log(x));
  EXPECT_ULPS(2.5, tile::log1p, std::log1p(x));
  EXPECT_ULPS(3.5, tile::tanh, std::tanh(x));
  EXPECT_ULPS(3, tile::logistic, 1 / (1 + std::exp(-x)));
  EXPECT_ULPS(3, tile::erf, std::erf(x));
  EXPECT_ULPS(4, tile::sin, std::sin(x));
  EXPECT_ULPS(4, tile::cos, std::cos(x));
  EXPECT_ULPS(4, tile::atan, std::atan(x));
  EXPECT_ULPS(0, tile::floor, std::floor(x));
  EXPECT_ULPS(0, tile::round_away, std::round(x));
}

TEST(TileMath, Float) { expect_stated_bounds<float>(); }
TEST(TileMath, Double) { expect_stated_bounds<double>(); }

// Every Half, and the floats on either side of the point half-way to the next.
template <class Class>
void expect_rounds_as(int dropped_bits, uint16_t (*narrow)(float), float (*widen)(uint16_t),
                      float (*rounded)(float)) {
  for (uint32_t word = 0; word < 1u << 16; ++word) {
    const float exact = widen(word);
    ASSERT_EQ(bits(exact), bits(float(bit_cast<Class>(uint16_t(word)))));
    const float next = widen(word + 1);
    for (uint32_t middle : {bits(exact), bits(exact) + (1u << (dropped_bits - 1)),
                            bits(exact / 2 + next / 2), word << 16}) {
      for (uint32_t step : {-1u, 0u, 1u}) {
        const float x = bit_cast<float>(middle + step), wanted = Class(x);
        for (float got : {rounded(x), widen(narrow(x))}) {
          ASSERT_TRUE(std::isnan(x) ? std::isnan(got) : bits(got) == bits(wanted)) << x;
        }
      }
    }
  }
}

TEST(TileMath, HalvesRoundAsTheirClassesDo) {
  expect_rounds_as<float16>(13, to_float16, from_float16, round_as_float16);
  expect_rounds_as<bfloat16>(16, to_bfloat16, from_bfloat16, round_as_bfloat16);
}

template <int Width, int Vectors>
void multiply(int64_t m, int64_t n, int64_t k, Matrix<double> a, Matrix<double> b, double* c) {
  Matmul<double, Width, Vectors>::run(m, n, k, a, b, c, 96, false);
}

TEST(TileMatmul, MatchesThreeLoops) {
  std::mt19937 random(4);
  for (int round = 0; round < 240; ++round) {
    const int64_t m = 1 + random() % (round % 7 ? 24 : 500), n = 1 + random() % 70;
    const int64_t k = 1 + random() % (round % 5 < 2 ? 20 : 600);
    std::vector<double> a(m * k), b(k * n), c(m * 96, NAN);
    for (auto* values : {&a, &b}) {
      for (double& value : *values) value = random() % 9;
    }
    const Matrix<double> left = {a.data(), round % 2 ? k : 1, round % 2 ? 1 : m};
    const Matrix<double> right = {b.data(), round % 3 ? n : 1, round % 3 ? 1 : k};
    const auto run = round % 4 < 2    ? multiply<2, 4>
                     : round % 4 == 2 ? multiply<2, 2>
                                      : multiply<1, 2>;
    run(m, n, k, left, right, c.data());
    for (int64_t i = 0; i < m * n; ++i) {
      double sum = 0;
      for (int64_t p = 0; p < k; ++p) {
        sum += a[i / n * left.row_stride + p * left.column_stride] *
               b[p * right.row_stride + i % n * right.column_stride];
      }
      ASSERT_EQ(c[i / n * 96 + i % n], sum);
    }
  }
}

}  // namespace
}  // namespace jaxsplice::tile
