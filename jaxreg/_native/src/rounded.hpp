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
  static constexpr Index kTallestPanel = 1024;

  Rounded(Index rows, Index features, Index panel_height) : Design(rows, features) {
    height = panel_height;
    levels_.resize(length * columns);
    units_.resize((length + height - 1) / height * columns);
  }

  // Stores the part of column j in a panel. Its `peak` is the largest size.
  void store_column(Index top, Index j, const double* x, double peak) {
    const double largest = std::max(peak, 1e-290), factor = kLevels / largest;
    units_[top / height * columns + j] = peak > 0 ? largest / kLevels : 0;
    Level* const levels = &levels_[top * columns + j * panel(top)];
    for (Index i = 0, size = panel(top); i < size; ++i)
      levels[i] = Level(std::int32_t(x[i] * factor + 32768.5) - 32768);
  }

  class Image;
  class Curvatures;
  class Products;

  // Products are in float32, on vectors that are scaled to a largest size of 1.
  void predict(Index top, List list, const double* w, Index count, double** z) const override {
    for (Index l = 0; l < count; ++l) {
      double largest = 1e-300;
      for (size_t c = 0; c < list.size(); ++c)
        largest = std::max(largest, std::abs(unit(top, list[c]) * w[c * count + l]));
      Panel sums{};
      add_columns(top, list, sums.data(), [&](Index c) { return w[c * count + l] / largest; });
      for (Index i = 0; i < panel(top); i += 2) {
        z[l][i] += largest * sums[i / kBlock].even[i % kBlock / 2];
        z[l][i + 1] += largest * sums[i / kBlock].odd[i % kBlock / 2];
      }
    }
  }
  void correlate(Index top, List list, double** r, Index count, double* g) const override {
    for (Index l = 0; l < count; ++l) {
      Panel factors{};
      const double largest = pack(r[l], panel(top), factors.data());
      dot_columns(top, list, std::ssize(list), factors.data(),
                  [&](Index c, double total) { g[c * count + l] += largest * total; });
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
      for (size_t c = 0; c < list.size(); ++c) errors[c] += kMostError * size * units[list[c]];
    }
    for (size_t c = 0; c < list.size(); ++c) bounds[c] = std::abs(bounds[c]) + errors[c];
  }

 private:
  using Level = std::int16_t;
  static constexpr double kLevels = 32767;
  // In levels: half of one, and the rounding of a float32 sum of up to 128 terms in each lane.
  static constexpr double kMostError = 0.8;

  // Two neighbouring levels fill a 32-bit lane, so a shift and a mask part them.
  static constexpr Index kLanes = std::min(2 * kWidth, 8), kBlock = 2 * kLanes;
  static constexpr double kShift = 1 << 16;
  using Floats = float __attribute__((vector_size(4 * kLanes)));
  using Pairs = std::int32_t __attribute__((vector_size(4 * kLanes)));
  struct Block {
    Floats even, odd;
  };
  using Panel = std::array<Block, kTallestPanel / kBlock>;

  // The levels, times kShift.
  static Block unpacked(const Level* from) {
    static_assert(std::endian::native == std::endian::little);
    using Unsigned = std::uint32_t __attribute__((vector_size(4 * kLanes)));
    Unsigned pairs;
    std::memcpy(&pairs, from, sizeof pairs);
    return {__builtin_convertvector(std::bit_cast<Pairs>(pairs << 16), Floats),
            __builtin_convertvector(std::bit_cast<Pairs>(pairs & 0xffff0000), Floats)};
  }

  // Returns the largest size, by which it divides.
  static double pack(const double* x, Index size, Block* blocks) {
    double largest = 1e-300;
    for (Index i = 0; i < size; ++i) largest = std::max(largest, std::abs(x[i]));
    for (Index i = 0; i < size; i += 2) {
      blocks[i / kBlock].even[i % kBlock / 2] = float(x[i] * (1 / largest));
      blocks[i / kBlock].odd[i % kBlock / 2] = float(x[i + 1] * (1 / largest));
    }
    return largest;
  }

  double unit(Index top, Index j) const { return units_[top / height * columns + j]; }

  // sums += Σ factor(c)·column list[c], on one panel.
  template <class Factor>
  void add_columns(Index top, List list, Block* sums, Factor factor) const {
    const double* const units = &units_[top / height * columns];
    in_fours(top, list, std::ssize(list), [&]<int kCount>(Index c, const Level* const* x) {
      float factors[kCount];
      for (int k = 0; k < kCount; ++k)
        factors[k] = float(units[list[c + k]] * factor(c + k) / kShift);
      for (Index b = 0, blocks = panel(top) / kBlock; b < blocks; ++b) {
        Block total = sums[b];
        for (int k = 0; k < kCount; ++k) {
          __builtin_prefetch(x[kCount + k] + b * kBlock, 0, 2);
          const Block entries = unpacked(x[k] + b * kBlock);
          total.even += factors[k] * entries.even;
          total.odd += factors[k] * entries.odd;
        }
        sums[b] = total;
      }
    });
  }
  // Calls take(c, column list[c]·r) for the first `count` of `list`, on one panel.
  template <class Take>
  void dot_columns(Index top, List list, Index count, const Block* r, Take take) const {
    const double* const units = &units_[top / height * columns];
    in_fours(top, list, count, [&]<int kCount>(Index c, const Level* const* x) {
      Block sums[kCount] = {};
      for (Index b = 0, blocks = panel(top) / kBlock; b < blocks; ++b) {
        for (int k = 0; k < kCount; ++k) {
          __builtin_prefetch(x[kCount + k] + b * kBlock, 0, 2);
          const Block entries = unpacked(x[k] + b * kBlock);
          sums[k].even += entries.even * r[b].even;
          sums[k].odd += entries.odd * r[b].odd;
        }
      }
      for (int k = 0; k < kCount; ++k)
        take(c + k, units[list[c + k]] / kShift * sum(sums[k].even + sums[k].odd));
    });
  }

  static Vec widened(const Level* from) {
#if defined(__AVX512F__)  // GCC finds these instructions only if it is told
    return _mm512_cvtepi64_pd(_mm512_cvtepi16_epi64(_mm_loadu_epi16(from)));
#elif defined(__AVX2__)
    return _mm256_cvtepi32_pd(_mm_cvtepi16_epi32(_mm_loadu_si64(from)));
#else
    return Vec{double(from[0]), double(from[1])};
#endif
  }

  // Calls visit<n>(place in `list`, n columns of the panel and n to fetch for later) on its first
  // `count`.
  template <class Visit>
  void in_fours(Index top, List list, Index count, Visit visit) const {
    const Index size = panel(top), last = std::ssize(list) - 1;
    const Level* const first = &levels_[top * columns];
    auto take = [&]<int kCount>(Index c) {
      const Level* x[2 * kCount];
      for (int k = 0; k < kCount; ++k) {
        x[k] = first + list[c + k] * size;
        x[kCount + k] = first + list[std::min(c + k + 8, last)] * size;
      }
      visit.template operator()<kCount>(c, x);
    };
    Index c = 0;
    for (; c + 4 <= count; c += 4) take.template operator()<4>(c);
    for (; c + 2 <= count; c += 2) take.template operator()<2>(c);
    for (; c < count; ++c) take.template operator()<1>(c);
  }

  template <class Term>
  double total(Index j, Term term) const {
    Vec even{}, odd{};
    for (Index top = 0; top < length; top += height) {
      const Level* const x = &levels_[top * columns + j * panel(top)];
      const double factor = unit(top, j);
      for (Index i = 0, size = panel(top); i < size; i += 2 * Index(kWidth)) {
        even += term(factor * widened(x + i), top + i);
        odd += term(factor * widened(x + i + kWidth), top + i + kWidth);
      }
    }
    return sum(even + odd);
  }

  std::vector<Level, Aligned<Level>> levels_;
  Values units_;
};

// X·v in float32, for moves v on short runs of some columns. Its entries should be near `size`.
class Rounded::Image {
 public:
  Image(const Rounded& X, List list, const double* h, double size)
      : X_(X),
        list_(list),
        size_(size),
        z_(X.length / kBlock, Block{}),
        last_z_(z_),
        h_(z_),
        steepest_(pack(h, X.length, h_.data())) {}

  List columns(Index begin, Index end) const { return list_.subspan(begin, end - begin); }

  void add(Index begin, Index end, const double* moves) {
    const double inverse = 1 / size_;
    for (Index top = 0; top < X_.length; top += X_.height) {
      X_.add_columns(top, columns(begin, end), &z_[top / kBlock],
                     [&](Index c) { return moves[c] * inverse; });
    }
  }
  // out += Xᵀ·diag(h)·X·v.
  void slopes(Index begin, Index end, double* out) {
    for (Index top = 0; top < X_.length; top += X_.height) {
      X_.dot_columns(top, list_.subspan(begin), end - begin, weighted(top, &z_[top / kBlock]),
                     [&](Index c, double total) { out[c] += size_ * steepest_ * total; });
    }
  }
  // Xᵀ·diag(h)·X.
  Values gram(Index begin, Index end) {
    const Index count = end - begin;
    Values matrix(count * count, 0.0);
    for (Index top = 0; top < X_.length; top += X_.height) {
      for (Index a = 0; a < count; ++a) {
        const double unit = X_.unit(top, list_[begin + a]);
        if (unit == 0) continue;
        std::fill_n(part_.begin(), X_.panel(top) / kBlock, Block{});
        X_.add_columns(top, list_.subspan(begin + a, 1), part_.data(),
                       [&](Index /*c*/) { return 1 / unit; });
        X_.dot_columns(top, columns(begin, end), a + 1, weighted(top, part_.data()),
                       [&](Index b, double total) {
                         matrix[b * count + a] = matrix[a * count + b] += unit * steepest_ * total;
                       });
      }
    }
    return matrix;
  }
  // Repeats a `share` of the moves since the last call.
  void carry_on(double share) {
    for (size_t b = 0; b < z_.size(); ++b) {
      const Block last = std::exchange(last_z_[b], z_[b]);
      z_[b].even += float(share) * (z_[b].even - last.even);
      z_[b].odd += float(share) * (z_[b].odd - last.odd);
    }
  }

 private:
  const Block* weighted(Index top, const Block* z) {
    const Block* const h = &h_[top / kBlock];
    for (Index b = 0, blocks = X_.panel(top) / kBlock; b < blocks; ++b)
      part_[b] = {h[b].even * z[b].even, h[b].odd * z[b].odd};
    return part_.data();
  }

  const Rounded& X_;
  List list_;
  double size_;
  std::vector<Block> z_, last_z_, h_;
  double steepest_;
  Panel part_{};
};

}  // namespace jaxreg
