// Xᵀ·diag(h)·X·v for several problems in one reading of a rounded X. Each has its own h and v.
#pragma once

#include "rounded.hpp"

namespace jaxreg {

// The rows' curvatures in float32, in the order of the rounded rows.
class Rounded::Curvatures {
 public:
  // They should sum to about `total`.
  void reset(Index length, double total) {
    blocks_.resize(length / kBlock);
    unit_ = total;
  }
  void store(Index top, Index size, const double* __restrict h) {
    const double factor = 1 / unit_;
    for (Index b = 0; b < size / kBlock; ++b, h += kBlock) {
      Block& block = blocks_[top / kBlock + b];
      __builtin_prefetch(&block + size / kBlock, 1, 2);  // for the next panel
      float parts[2][kLanes];
      for (Index k = 0; k < kLanes; ++k) {
        parts[0][k] = float(h[2 * k] * factor);
        parts[1][k] = float(h[2 * k + 1] * factor);
      }
      std::memcpy(&block, parts, sizeof block);
    }
  }

 private:
  friend Products;
  std::vector<Block, Aligned<Block>> blocks_;
  double unit_ = 1;
};

class Rounded::Products {
 public:
  explicit Products(const Rounded& X) : X_(X), peaks_(X.columns, 1e-300) {
    for (Index top = 0; top < X.length; top += X.height) {
      for (Index j = 0; j < X.columns; ++j) peaks_[j] = std::max(peaks_[j], X.unit(top, j));
    }
  }

  // With the vectors side by side: v[c·count + l] is problem l's entry in the column `moved[c]`,
  // and the result likewise has those of `list`. It sums the rows from `begin` to `end`.
  Values multiply(std::span<const Curvatures* const> h, List moved, const double* v, List list,
                  Index begin, Index end) const {
    const Index count = std::ssize(h);
    Values out(list.size() * count);
    in_registers(count, [&]<int kCount>(Index l) {
      multiply<kCount>(&h[l], moved, v + l, list, &out[l], count, begin, end);
    });
    return out;
  }

 private:
  struct Space {
    std::vector<float, Aligned<float>> moves, factors;
    Indices offsets;
    std::vector<Block, Aligned<Block>> z;
    std::vector<Floats, Aligned<Floats>> totals;
  };

  template <int kCount>
  void multiply(const Curvatures* const* h, List moved, const double* v, List list, double* out,
                Index stride, Index begin, Index end) const {
    std::array<double, kCount> largest;
    largest.fill(1e-300);
    for (size_t c = 0; c < moved.size(); ++c) {
      for (int l = 0; l < kCount; ++l)
        largest[l] = std::max(largest[l], std::abs(v[c * stride + l]) * peaks_[moved[c]]);
    }
    Space space;
    auto& [moves, factors, offsets, z, totals] = space;
    moves.resize(moved.size() * kCount);
    factors.resize(moves.size());
    for (size_t c = 0; c < moved.size(); ++c) {
      for (int l = 0; l < kCount; ++l)
        moves[c * kCount + l] = float(v[c * stride + l] * peaks_[moved[c]] / largest[l] / kShift);
    }
    totals.assign(list.size() * kCount, Floats{});
    z.resize(X_.height / kBlock * kCount);
    for (Index top = begin; top < end; top += X_.height) {
      predict<kCount>(top, h, moved, space);
      correlate<kCount>(top, list, space);
    }
    for (size_t c = 0; c < list.size(); ++c) {
      for (int l = 0; l < kCount; ++l) {
        const double unit = largest[l] * h[l]->unit_ * peaks_[list[c]] / kShift;
        out[c * stride + l] = unit * sum(totals[c * kCount + l]);
      }
    }
    poll();
  }

  float share_of_peak(Index top, Index j) const { return float(X_.unit(top, j) / peaks_[j]); }

  template <int kCount>
  void predict(Index top, const Curvatures* const* h, List moved, Space& space) const {
    auto& [moves, factors, offsets, z, totals] = space;
    const Index size = X_.panel(top);
    offsets.clear();
    for (size_t c = 0; c < moved.size(); ++c) {
      const float share = share_of_peak(top, moved[c]);
      if (share == 0) continue;
      for (int l = 0; l < kCount; ++l)
        factors[offsets.size() * kCount + l] = share * moves[c * kCount + l];
      offsets.push_back(moved[c] * size);
    }
    const Index ahead = X_.columns * size;  // to the next panel
    for (Index b = 0; b < size / kBlock; ++b) {
      const Level* const first = &X_.levels_[top * X_.columns + b * kBlock];
      const float* factor = factors.data();
      Floats even[kCount] = {}, odd[kCount] = {};
      for (const Index offset : offsets) {
        __builtin_prefetch(first + offset + ahead, 0, 2);
        const Block x = unpacked(first + offset);
        for (int l = 0; l < kCount; ++l, ++factor) {
          even[l] += x.even * *factor;
          odd[l] += x.odd * *factor;
        }
      }
#pragma GCC unroll 6
      for (int l = 0; l < kCount; ++l) {
        const Block& curvature = h[l]->blocks_[top / kBlock + b];
        z[b * kCount + l] = {even[l] * curvature.even, odd[l] * curvature.odd};
      }
    }
  }

  template <int kCount>
  void correlate(Index top, List list, Space& space) const {
    const Index size = X_.panel(top);
    for (size_t c = 0; c < list.size(); ++c) {
      const Index j = list[c];
      const float share = share_of_peak(top, j);
      if (share == 0) continue;
      const Level* const column = &X_.levels_[top * X_.columns + j * size];
      const Block* z = space.z.data();
      Floats even[kCount] = {}, odd[kCount] = {};
      for (Index i = 0; i < size; i += kBlock) {
        const Block x = unpacked(column + i);
        for (int l = 0; l < kCount; ++l, ++z) {
          even[l] += x.even * z->even;
          odd[l] += x.odd * z->odd;
        }
      }
#pragma GCC unroll 6
      for (int l = 0; l < kCount; ++l) space.totals[c * kCount + l] += share * (even[l] + odd[l]);
    }
  }

  const Rounded& X_;
  Values peaks_;  // each column's largest unit
};

}  // namespace jaxreg
