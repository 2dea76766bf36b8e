// A dense design in 16 bits. Products with X wait for memory, and this has a quarter of the bytes.
// Each column of each panel has a unit of its own.
#pragma once

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "design.hpp"

namespace jaxreg {

class Rounded final : public Design {
 public:
  Rounded(Index rows, Index features, Index panel_height) : Design(rows, features) {
    height = panel_height;
    levels_.resize(length * columns);
    units_.resize((length + height - 1) / height * columns);
  }

  // Stores the part of column j in a panel. Its `peak` is the largest size.
  void store_column(Index top, Index j, const double* x, double peak) {
    const double largest = std::max(peak, 1e-290), factor = kLevels / largest;
    units_[top / height * columns + j] = largest / kLevels;
    Level* const levels = &levels_[top * columns + j * panel(top)];
    for (Index i = 0, size = panel(top); i < size; ++i)
      levels[i] = Level(std::int32_t(x[i] * factor + 32768.5) - 32768);
  }

  void predict(Index top, List list, const double* w, Index count, double** z) const override {
    for (Index l = 0; l < count; ++l) {
      in_fours(top, list, [&]<int kCount>(Index c, const Level* const* x, const double* units) {
        double factors[kCount];
        for (int k = 0; k < kCount; ++k) factors[k] = units[k] * w[(c + k) * count + l];
        double* const out = z[l];
        for (Index i = 0, size = panel(top); i < size; i += kWidth) {
          Vec total = load(out + i);
          for (int k = 0; k < kCount; ++k) total += factors[k] * widened(x[k] + i);
          store(out + i, total);
        }
      });
    }
  }
  void correlate(Index top, List list, double** r, Index count, double* g) const override {
    for (Index l = 0; l < count; ++l) {
      in_fours(top, list, [&]<int kCount>(Index c, const Level* const* x, const double* units) {
        Vec sums[kCount] = {};
        for (Index i = 0, size = panel(top); i < size; i += kWidth) {
          for (int k = 0; k < kCount; ++k) sums[k] += widened(x[k] + i) * load(r[l] + i);
        }
        for (int k = 0; k < kCount; ++k) g[(c + k) * count + l] += units[k] * sum(sums[k]);
      });
    }
  }

  double dot(Index j, const double* a, const double* b) const override {
    if (!b) return total(j, [&](Vec x, Index i) { return x * load(a + i); });
    return total(j, [&](Vec x, Index i) { return x * (load(a + i) * load(b + i)); });
  }
  double squares(Index j, const double* a) const override {
    return total(j, [&](Vec x, Index i) { return x * (x * load(a + i)); });
  }
  void axpy(Index j, double factor, const double* b, double* u) const override {
    total(j, [&](Vec x, Index i) {
      store(u + i, load(u + i) + factor * (b ? x * load(b + i) : x));
      return Vec{};
    });
  }
  Index worth_factoring() const override { return 0; }

  // The second product finds each panel in the cache.
  Product rough_gram(List list, const double* h, bool /*is_long*/) const override {
    return [this, list, h, z = Values(height)](const double* v, double* out) mutable {
      std::fill_n(out, list.size(), 0.0);
      double* part = z.data();
      for (Index top = 0; top < length; top += height) {
        std::ranges::fill(z, 0.0);
        predict(top, list, v, 1, &part);
        for (Index i = 0; i < panel(top); ++i) z[i] *= h[top + i];
        correlate(top, list, &part, 1, out);
      }
      poll();
    };
  }

  // For the exact columns: it adds all that rounding can hide.
  void bound(List list, const double* r, double* bounds) const override {
    Values errors(list.size(), 0.0), part(height);
    std::fill_n(bounds, list.size(), 0.0);
    for (Index top = 0; top < length; top += height) {
      double size = 0;
      for (Index i = 0; i < panel(top); ++i) size += std::abs(part[i] = r[top + i]);
      double* vector = part.data();
      correlate(top, list, &vector, 1, bounds);
      const double* const units = &units_[top / height * columns];
      for (size_t c = 0; c < list.size(); ++c) errors[c] += 0.51 * size * units[list[c]];
    }
    for (size_t c = 0; c < list.size(); ++c) bounds[c] = std::abs(bounds[c]) + errors[c];
  }

 private:
  using Level = std::int16_t;
  static constexpr double kLevels = 32767;

  static Vec widened(const Level* from) {
#if defined(__AVX512F__)  // GCC finds these instructions only if it is told
    return _mm512_cvtepi64_pd(_mm512_cvtepi16_epi64(_mm_loadu_epi16(from)));
#elif defined(__AVX2__)
    return _mm256_cvtepi32_pd(_mm_cvtepi16_epi32(_mm_loadu_si64(from)));
#else
    return Vec{double(from[0]), double(from[1])};
#endif
  }

  // Calls visit<n>(place in `list`, n columns of the panel, their units).
  template <class Visit>
  void in_fours(Index top, List list, Visit visit) const {
    const Index size = panel(top), count = std::ssize(list);
    const Level* const first = &levels_[top * columns];
    const double* const all_units = &units_[top / height * columns];
    auto take = [&]<int kCount>(Index c) {
      const Level* x[kCount];
      double units[kCount];
      for (int k = 0; k < kCount; ++k) {
        x[k] = first + list[c + k] * size;
        units[k] = all_units[list[c + k]];
        const Level* const ahead = first + list[std::min(c + k + 8, count - 1)] * size;
        for (Index i = 0; i < std::min<Index>(size, 320); i += 32) __builtin_prefetch(ahead + i);
      }
      visit.template operator()<kCount>(c, x, units);
    };
    Index c = 0;
    for (; c + 4 <= count; c += 4) take.template operator()<4>(c);
    for (; c < count; ++c) take.template operator()<1>(c);
  }

  template <class Term>
  double total(Index j, Term term) const {
    Vec even{}, odd{};
    for (Index top = 0; top < length; top += height) {
      const Level* const x = &levels_[top * columns + j * panel(top)];
      const double unit = units_[top / height * columns + j];
      for (Index i = 0, size = panel(top); i < size; i += 2 * Index(kWidth)) {
        even += term(unit * widened(x + i), top + i);
        odd += term(unit * widened(x + i + kWidth), top + i + kWidth);
      }
    }
    return sum(even + odd);
  }

  std::vector<Level, Aligned<Level>> levels_;
  Values units_;
};

}  // namespace jaxreg
