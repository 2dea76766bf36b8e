// Arrays, and arithmetic on the widest vectors of the instruction set that is being compiled for.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <span>
#include <utility>
#include <vector>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace jaxreg {

#if defined(__AVX512F__)
constexpr int kWidth = 8;
#elif defined(__AVX2__)
constexpr int kWidth = 4;
#else
constexpr int kWidth = 2;
#endif
constexpr double kEpsilon = std::numeric_limits<double>::epsilon();
constexpr double kInfinity = std::numeric_limits<double>::infinity();

using Index = std::int64_t;
using List = std::span<const Index>;
using Vec = double __attribute__((vector_size(8 * kWidth)));
using Bits = std::int64_t __attribute__((vector_size(8 * kWidth)));

// Aligned to cache lines. `resize(n)` leaves new entries unset, so that it touches no page.
template <class T>
struct Aligned {
  using value_type = T;
  static constexpr size_t kHugePage = 1U << 21;
  Aligned() = default;
  template <class U>
  explicit Aligned(const Aligned<U>& /*other*/) {}
  bool operator==(const Aligned&) const = default;

  T* allocate(size_t n) {
    // Aligning by hand is several times quicker than asking for it. The block's start goes in
    // front.
    const size_t bytes = n * sizeof(T), unit = bytes >= kHugePage ? kHugePage : 64;
    char* const block = new char[bytes + unit + sizeof block];
    char* const memory = block + sizeof block + -(std::uintptr_t(block) + sizeof block) % unit;
    std::memcpy(memory - sizeof block, static_cast<const void*>(&block), sizeof block);
#ifdef __linux__  // with small pages, faults are most of the cost of copying X
    if (unit == kHugePage) madvise(memory, bytes, MADV_HUGEPAGE);
#endif
    return reinterpret_cast<T*>(memory);
  }
  void deallocate(T* memory, size_t /*n*/) {
    char* block = nullptr;
    std::memcpy(static_cast<void*>(&block), reinterpret_cast<char*>(memory) - sizeof block,
                sizeof block);
    delete[] block;
  }
  void construct(T* /*place*/) {}
  void construct(T* place, const T& value) { *place = value; }
};
using Values = std::vector<double, Aligned<double>>;
using Indices = std::vector<Index, Aligned<Index>>;

// Arrays along the rows are padded with rows of weight 0, so that their loops have no remainder.
inline Index padded(Index rows) { return (rows + 15) / 16 * 16; }
inline double square(double x) { return x * x; }
inline double sign(double x) { return double(x > 0) - double(x < 0); }
inline double shrink(double x, double by) { return x - std::min(std::max(x, -by), by); }
inline double divide(double a, double b) { return b == 0 ? 0 : a / b; }

inline Vec load(const double* from) {
  Vec x;
  std::memcpy(&x, from, sizeof x);
  return x;
}
// For a vector that several products use. GCC would rather load it anew for each.
inline Vec load_once(const double* from) {
  Vec x = load(from);
#ifdef __AVX2__
  __asm__("" : "+v"(x));
#endif
  return x;
}
inline void store(double* to, Vec x) { std::memcpy(to, &x, sizeof x); }
inline Vec all(double x) { return x - Vec{}; }
inline Vec max(Vec a, Vec b) { return a < b ? b : a; }  // a NaN in `a` is kept
inline Vec min(Vec a, Vec b) { return a > b ? b : a; }
inline Vec abs(Vec x) { return max(x, -x); }
inline Vec shrink(Vec x, double by) { return x - min(max(x, all(-by)), all(by)); }

template <class V>
auto sum(V x) {
  using T = std::remove_cvref_t<decltype(x[0])>;
  if constexpr (sizeof x == 2 * sizeof(T)) {
    return T(x[0] + x[1]);
  } else {
    typedef T Half __attribute__((vector_size(sizeof(V) / 2)));
    Half halves[2];
    std::memcpy(halves, &x, sizeof x);
    return sum(halves[0] + halves[1]);
  }
}

// Calls kernel<n>(first) on groups of n vectors, whose sums fit the registers together.
template <class Kernel>
void in_registers(Index count, Kernel kernel) {
  for (Index l = 0; l < count; l += 6) {
    [&]<int... kCounts>(std::integer_sequence<int, kCounts...>) {
      ((std::min<Index>(count - l, 6) == kCounts ? kernel.template operator()<kCounts>(l) : void()),
       ...);
    }(std::integer_sequence<int, 1, 2, 3, 4, 5, 6>{});
  }
}

// Σ c[k]·xᵏ by Estrin's scheme, whose chains of dependent operations are short.
template <size_t kCount, class T>
[[gnu::always_inline]] inline Vec polynomial(const std::array<T, kCount>& c, Vec x) {
  if constexpr (kCount == 1) {
    return c[0];
  } else {
    std::array<Vec, (kCount + 1) / 2> pairs;
#pragma GCC unroll 8
    for (size_t k = 0; k < kCount; k += 2) {
      pairs[k / 2] = k + 1 < kCount ? c[k] + c[k + 1] * x : c[k] - Vec{};
    }
    return polynomial(pairs, x * x);
  }
}

// Within two units in the last place. Results below the least normal number are 0.
inline Vec exp(Vec x) {
  constexpr double kRounder = 0x1.8p52;
  const Vec shifted = x * 1.4426950408889634 + kRounder, power = shifted - kRounder;
  const Vec r = x - power * 0x1.62e42fee00000p-1 - power * 0x1.a39ef35793c76p-33;
  constexpr auto kTaylor = [] {
    std::array<double, 12> c{0.5};
    for (size_t k = 1; k < c.size(); ++k) c[k] = c[k - 1] / double(k + 2);
    return c;
  }();
  const Vec series = 1 + (r + r * r * polynomial(kTaylor, r));
  const Bits exponent = ((std::bit_cast<Bits>(shifted) + 1022) & 0x7ff) << 52;
  const Vec result = 2 * series * std::bit_cast<Vec>(exponent);
  return x < -708 ? Vec{} : x > 709.78 ? all(kInfinity) : result;
}

// log(base + t), as k·log 2 + 2·atanh(s), for a base of 0 or 1 and a sum that is a normal number.
[[gnu::always_inline]] inline Vec log_of_sum(double base, Vec t) {
  const Bits exponent = std::bit_cast<Bits>((base + t) * 1.4142135623730951) & 0x7ff0000000000000;
  const Vec power = std::bit_cast<Vec>(exponent), s = (t + (base - power)) / (t + (base + power));
  const Vec k = std::bit_cast<Vec>((exponent >> 52) | 0x4330000000000000) - (0x1p52 + 1023);
  constexpr std::array kAtanh{2.0 / 3,  2.0 / 5,  2.0 / 7,  2.0 / 9, 2.0 / 11,
                              2.0 / 13, 2.0 / 15, 2.0 / 17, 2.0 / 19};
  return k * 0.6931471805599453 + s * (2 + s * s * polynomial(kAtanh, s * s));
}
inline Vec log1p(Vec t) { return log_of_sum(1, t); }
inline Vec log(Vec x) { return log_of_sum(0, x); }

inline double dot(const double* a, const double* b, Index n) {
  Vec even{}, odd{};
  Index i = 0;
  for (; i + 2 * Index(kWidth) <= n; i += 2 * Index(kWidth)) {
    even += load(a + i) * load(b + i);
    odd += load(a + i + kWidth) * load(b + i + kWidth);
  }
  if (i + kWidth <= n) even += load(a + i) * load(b + i), i += kWidth;
  double rest = 0;
  for (; i < n; ++i) rest += a[i] * b[i];
  return sum(even + odd) + rest;
}
inline double dot(const Values& a, const Values& b) {
  return dot(a.data(), b.data(), std::ssize(a));
}

inline void axpy(double factor, const double* __restrict x, double* __restrict y, Index n) {
  for (Index i = 0; i < n; ++i) y[i] += factor * x[i];
}
inline void axpy(double factor, const Values& x, Values& y) {
  axpy(factor, x.data(), y.data(), std::ssize(x));
}
inline void operator+=(Values& y, const Values& x) { axpy(1, x, y); }

}  // namespace jaxreg
