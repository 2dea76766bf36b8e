// A dense design: a centred float64 copy of X, by columns within each panel of rows.
#pragma once

#include <atomic>
#include <optional>

#include "rounded.hpp"
#include "threads.hpp"

namespace jaxreg {

class Dense final : public Design {
 public:
  // `entry(i, j)` reads X. Without `weights` the columns are not centred. A centre is the median of
  // a few rows, or one of the `means` if they are given and it is near that.
  template <class Entry>
  Dense(Index rows, Index features, Entry entry, const double* weights, const double* means,
        Index threads)
      : Design(rows, features) {
    // An odd multiple of 32, since columns 2ᵏ entries apart would collide in the cache.
    if (length > Rounded::kTallestPanel)
      height = std::min(32 * (std::clamp<Index>(2048 / columns, 8, 16) | 1), length);
    values_.resize(length * columns);
    sizes.assign((length + height - 1) / height * columns, 0.0);
    if (features >= kFewestScreened || length > height) rounded_.emplace(rows, features, height);
    if (weights) {
      const Indices sample = typical_rows(weights, rows);
      for (Index j = 0; j < features; ++j) {
        centre[j] = median_of_medians(sample, [&](Index i) { return entry(i, j); });
        if (!means) continue;
        auto distance = [&](Index i) { return std::abs(entry(i, j) - centre[j]); };
        const double reach = kNearCentre * median_of_medians(sample, distance);
        if (std::abs(means[j] - centre[j]) <= reach) centre[j] = means[j];
      }
    }
    const Index strips = (columns + kStrip - 1) / kStrip;
    const Index tiles = strips * ((length + height - 1) / height);
    threads = std::clamp<Index>(std::ssize(values_) >> 18, 1, std::max<Index>(threads, 1));
    std::atomic<bool> finite = true;
    share_out(tiles, threads, [&](Index begin, Index end) {
      for (Index t = begin; t < end; ++t) {
        if (!copy_tile(t / strips * height, t % strips * kStrip, entry)) finite = false;
        poll();
      }
    });
    is_finite = finite;
  }

  void predict(Index top, List list, const double* w, Index count, double** z) const override {
    // A few columns at a time, so that the processor's prefetcher can follow each of them.
    for (Index c = 0, size = std::ssize(list); c < size; c += 16) {
      const List part = list.subspan(c, std::min<Index>(16, size - c));
      in_registers(count, [&]<int kCount>(Index l) {
        constexpr int kDepth = kWidth == 8 || kCount < 3 ? 4 : 2;
        constexpr Index kStep = Index(kDepth) * kWidth;
        Index i = 0;
        for (; i + kStep <= panel(top); i += kStep) {
          predict_tile<kCount, kDepth>(top, i, part, w + c * count + l, count, z + l);
        }
        if (i < panel(top)) predict_tile<kCount, 2>(top, i, part, w + c * count + l, count, z + l);
      });
    }
  }

  void correlate(Index top, List list, double** r, Index count, double* g) const override {
    in_registers(count, [&]<int kCount>(Index l) {
      constexpr int kColumns = kWidth == 8 || kCount < 3 ? 4 : 2;
      Index c = 0;
      for (; c + kColumns <= std::ssize(list); c += kColumns) {
        correlate_tile<kCount, kColumns>(top, &list[c], r + l, count, g + c * count + l);
      }
      for (; c < std::ssize(list); ++c) {
        correlate_tile<kCount, 1>(top, &list[c], r + l, count, g + c * count + l);
      }
    });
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
  Index worth_factoring() const override { return 2 * rows + 100; }

  const Design* rounded() const override { return rounded_ ? &*rounded_ : nullptr; }
  void bound(List list, const double* r, double* bounds) const override {
    rounded_ ? rounded_->bound(list, r, bounds) : Design::bound(list, r, bounds);
  }

  // The part of column j in the panel that starts at row `top`.
  const double* column(Index top, Index j) const {
    return &values_[top * columns + j * panel(top)];
  }

 private:
  static constexpr Index kStrip = 32, kFewestScreened = 64;
  // In typical distances from the median. A mean that outliers drag further would round the rest.
  static constexpr double kNearCentre = 16;

  template <class Entry>
  bool copy_tile(Index top, Index left, Entry entry) {
    const Index size = panel(top), real = std::min(size, rows - top);
    const Index right = std::min(left + kStrip, columns);
    double* const tile = &values_[top * columns];
    for (Index i = 0; i < real; i += 8) {  // whole cache lines, in either order of X
      for (Index j = left; j < std::min(right, columns - 1); ++j) {
        for (Index k = i; k < std::min(i + 8, real); ++k) {
          tile[j * size + k] = entry(top + k, j) - centre[j];
        }
      }
    }
    Vec faults{};
    for (Index j = left; j < right; ++j) {
      double* const x = tile + j * size;
      if (j == columns - 1) std::fill(x, x + real, 1.0);
      std::fill(x + real, x + size, 0.0);
      Vec peaks{};
      for (Index i = 0; i < size; i += kWidth) {
        peaks = max(peaks, abs(load(x + i)));
        faults += 0 * load(x + i);
      }
      if (sum(faults) != 0) return false;
      double& peak = sizes[top / height * columns + j];
      for (int k = 0; k < kWidth; ++k) peak = std::max(peak, peaks[k]);
      if (rounded_) rounded_->store_column(top, j, x, peak);
    }
    return true;
  }

  template <class Term>
  double total(Index j, Term term) const {
    Vec even{}, odd{};
    for (Index top = 0; top < length; top += height) {
      const double* x = column(top, j);
      for (Index i = 0, size = panel(top); i < size; i += 2 * Index(kWidth)) {
        even += term(load(x + i), top + i);
        odd += term(load(x + i + kWidth), top + i + kWidth);
      }
    }
    return sum(even + odd);
  }

  template <int kCount, int kDepth>
  void predict_tile(Index top, Index i, List list, const double* w, Index stride,
                    double** z) const {
    const double* const first = column(top, 0) + i;
    const Index size = panel(top);
    Vec sums[kCount][kDepth] = {};
    for (const Index j : list) {
      Vec x[kDepth];
      for (Index d = 0; d < kDepth; ++d) {
        x[d] = load(first + j * size + d * kWidth);
        if (kCount > 2)
          __builtin_prefetch(first + (j + columns) * size + d * kWidth, 0, 2);  // the next panel
      }
      for (int l = 0; l < kCount; ++l) {
        for (int d = 0; d < kDepth; ++d) sums[l][d] += x[d] * w[l];
      }
      w += stride;
    }
#pragma GCC unroll 6
    for (int l = 0; l < kCount; ++l) {
      double* const out = z[l] + i;
      for (Index d = 0; d < kDepth; ++d)
        store(out + d * kWidth, load(out + d * kWidth) + sums[l][d]);
    }
  }

  template <int kCount, int kColumns>
  void correlate_tile(Index top, const Index* list, double** r, Index stride, double* g) const {
    const double* x[kColumns];
    for (int c = 0; c < kColumns; ++c) x[c] = column(top, list[c]);
    Vec sums[kColumns][kCount] = {};
    for (Index i = 0, size = panel(top); i < size; i += kWidth) {
      Vec entries[kColumns];
      for (int c = 0; c < kColumns; ++c) entries[c] = load(x[c] + i);
      for (int l = 0; l < kCount; ++l) {
        const Vec factor = load(r[l] + i);
        for (int c = 0; c < kColumns; ++c) sums[c][l] += entries[c] * factor;
      }
    }
#pragma GCC unroll 4
    for (int c = 0; c < kColumns; ++c) {
#pragma GCC unroll 6
      for (int l = 0; l < kCount; ++l) g[c * stride + l] += sum(sums[c][l]);
    }
  }

  Values values_;
  std::optional<Rounded> rounded_;
};

}  // namespace jaxreg
