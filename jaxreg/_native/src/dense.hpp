// A dense design: a centred float64 copy of X, by columns within each panel of rows.
#pragma once

#include <atomic>
#include <optional>

#include "lazy_columns.hpp"
#include "rounded.hpp"
#include "row_order.hpp"
#include "threads.hpp"

namespace jaxreg {

// How to copy X.
struct Copying {
  // Without `weights` the columns are not centred. A centre is the median of a few rows, or one of
  // the `means` if they are given and it is near that.
  const double *weights = nullptr, *means = nullptr;
  Index threads = 1;
  bool may_sort = false;  // the rows, where that empties panels
  bool may_wait = false;  // with the columns of a wide X, as `LazyColumns` does
};

class Dense final : public Design {
 public:
  // `entry(i, j)` reads X.
  template <class Entry>
  Dense(Index rows, Index features, Entry entry, const Copying& how) : Design(rows, features) {
    // An odd multiple of 32, since columns 2ᵏ entries apart would collide in the cache.
    if (length > Rounded::kTallestPanel)
      height = std::min(32 * (std::clamp<Index>(2048 / columns, 8, 16) | 1), length);
    sizes.assign((length + height - 1) / height * columns, 0.0);
    if (features >= kFewestScreened || length > height) rounded_.emplace(rows, features, height);
    if (how.weights) {
      const Indices sample = typical_rows(how.weights, rows);
      for (Index j = 0; j < features; ++j) {
        centre[j] = median_of_medians(sample, [&](Index i) { return entry(i, j); });
        if (!how.means) continue;
        auto distance = [&](Index i) { return std::abs(entry(i, j) - centre[j]); };
        const double reach = kNearCentre * median_of_medians(sample, distance);
        if (std::abs(how.means[j] - centre[j]) <= reach) centre[j] = how.means[j];
      }
    }
    Indices order;
    if (how.may_sort && length >= kFewestSorted * height) {
      order = alike_rows_together(rows, features,
                                  [&](Index i, Index j) { return entry(i, j) != centre[j]; });
    }
    places.resize(order.size());
    for (Index place = 0; const Index i : order) places[i] = place++;
    auto sorted = [&](Index place, Index j) { return entry(order[place], j); };

    if (how.may_wait && rounded_ && length == height && features >= kLazyWidth * length) {
      lazy_ = std::make_unique<LazyColumns>(*this, entry);
    } else {
      values_.resize(length * columns);
    }

    const Index strips = (columns + kStrip - 1) / kStrip;
    const Index tiles = strips * ((length + height - 1) / height);
    const Index shares =
        std::clamp<Index>(length * columns >> 18, 1, std::max<Index>(how.threads, 1));
    std::atomic<bool> finite = true;
    share_out(tiles, shares, [&](Index begin, Index end) {
      Values scratch(lazy_ ? kStrip * height : 0);
      for (Index t = begin; t < end; ++t) {
        const Index top = t / strips * height, left = t % strips * kStrip;
        double* const tile = lazy_ ? scratch.data() : &values_[top * columns + left * panel(top)];
        if (!(order.empty() ? copy_tile(top, left, entry, tile)
                            : copy_tile(top, left, sorted, tile)))
          finite = false;
        poll();
      }
    });
    is_finite = finite;
  }

  void predict(Index top, List list, const double* w, Index count, double** z) const override {
    in_runs(top, list, count, [&](Run run) {
      in_registers(count, [&]<int kCount>(Index l) {
        constexpr int kDepth = kWidth == 8 || kCount < 3 ? 4 : 2;
        constexpr Index kStep = Index(kDepth) * kWidth;
        Index i = 0;
        for (; i + kStep <= panel(top); i += kStep)
          predict_tile<kCount, kDepth>(i, run, w + l, z + l);
        if (i < panel(top)) predict_tile<kCount, 2>(i, run, w + l, z + l);
      });
    });
  }

  void correlate(Index top, List list, double** r, Index count, double* g) const override {
    in_runs(top, list, count, [&](Run run) {
      in_registers(count, [&]<int kCount>(Index l) {
        constexpr int kColumns = kWidth == 8 || kCount < 3 ? 4 : 2;
        Index c = 0;
        for (; c + kColumns <= std::ssize(run); c += kColumns)
          correlate_tile<kCount, kColumns>(panel(top), &run[c], r + l, g + l);
        for (; c < std::ssize(run); ++c)
          correlate_tile<kCount, 1>(panel(top), &run[c], r + l, g + l);
      });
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
  void moments(const double* a, double* dots, double* squares) const override {
    if (!lazy_) return Design::moments(a, dots, squares);
    Values unused(squares ? 0 : columns);
    lazy_->moments(a, dots, squares ? squares : unused.data());
  }
  Index worth_factoring() const override { return 2 * rows + 100; }

  const Design* rounded() const override { return rounded_ ? &*rounded_ : nullptr; }
  void bound(List list, const double* r, double* bounds) const override {
    rounded_ ? rounded_->bound(list, r, bounds) : Design::bound(list, r, bounds);
  }

  // The part of column j in the panel that starts at row `top`.
  const double* column(Index top, Index j) const {
    return lazy_ ? lazy_->column(j) : &values_[top * columns + j * panel(top)];
  }

 private:
  static constexpr Index kStrip = 32, kFewestScreened = 64;
  static constexpr Index kFewestSorted = 16;  // panels
  static constexpr Index kLazyWidth = 8;      // columns for each row
  // In typical distances from the median. A mean that outliers drag further would round the rest.
  static constexpr double kNearCentre = 16;

  // A column's part of a panel, and where its coefficients or gradients begin.
  struct Part {
    const double* x;
    Index at;
  };
  using Run = std::span<const Part>;

  // Calls visit(run) on the columns of `list` that are not all 0 in a panel. A run is so short that
  // the processor's prefetcher can follow each of its columns.
  template <class Visit>
  void in_runs(Index top, List list, Index stride, Visit visit) const {
    const double* const peaks = &sizes[top / height * columns];
    std::array<Part, 16> run;
    for (Index c = 0; c < std::ssize(list);) {
      size_t size = 0;
      for (; c < std::ssize(list) && size < run.size(); ++c) {
        run[size] = {column(top, list[c]), c * stride};
        size += peaks[list[c]] != 0;
      }
      visit(Run(run).first(size));
    }
  }

  template <class Entry>
  bool copy_tile(Index top, Index left, const Entry& entry, double* tile) {
    const Index size = panel(top), real = std::min(size, rows - top);
    const Index right = std::min(left + kStrip, columns);
    for (Index i = 0; i < real; i += 8) {  // whole cache lines, in either order of X
      for (Index j = left; j < std::min(right, columns - 1); ++j) {
        for (Index k = i; k < std::min(i + 8, real); ++k) {
          tile[(j - left) * size + k] = entry(top + k, j) - centre[j];
        }
      }
    }
    Vec faults{};
    for (Index j = left; j < right; ++j) {
      double* const x = tile + (j - left) * size;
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
      if (length > height && sizes[top / height * columns + j] == 0) continue;
      const double* x = column(top, j);
      for (Index i = 0, size = panel(top); i < size; i += 2 * Index(kWidth)) {
        even += term(load(x + i), top + i);
        odd += term(load(x + i + kWidth), top + i + kWidth);
      }
    }
    return sum(even + odd);
  }

  template <int kCount, int kDepth>
  void predict_tile(Index i, Run run, const double* w, double** z) const {
    const Index ahead = columns * height;  // to the next panel
    Vec sums[kCount][kDepth] = {};
    for (const auto [first, at] : run) {
      Vec x[kDepth];
      for (Index d = 0; d < kDepth; ++d) {
        x[d] = load_once(first + i + d * kWidth);
        if (kCount > 2) __builtin_prefetch(first + i + d * kWidth + ahead, 0, 2);
      }
      for (int l = 0; l < kCount; ++l) {
        for (int d = 0; d < kDepth; ++d) sums[l][d] += x[d] * w[at + l];
      }
    }
#pragma GCC unroll 6
    for (int l = 0; l < kCount; ++l) {
      double* const out = z[l] + i;
      for (Index d = 0; d < kDepth; ++d)
        store(out + d * kWidth, load(out + d * kWidth) + sums[l][d]);
    }
  }

  template <int kCount, int kColumns>
  void correlate_tile(Index size, const Part* parts, double** r, double* g) const {
    const double* x[kColumns];
    for (int c = 0; c < kColumns; ++c) x[c] = parts[c].x;
    Vec sums[kColumns][kCount] = {};
    for (Index i = 0; i < size; i += kWidth) {
      Vec entries[kColumns];
      for (int c = 0; c < kColumns; ++c) entries[c] = load_once(x[c] + i);
      for (int l = 0; l < kCount; ++l) {
        const Vec factor = load_once(r[l] + i);
        for (int c = 0; c < kColumns; ++c) sums[c][l] += entries[c] * factor;
      }
    }
#pragma GCC unroll 4
    for (int c = 0; c < kColumns; ++c) {
#pragma GCC unroll 6
      for (int l = 0; l < kCount; ++l) g[parts[c].at + l] += sum(sums[c][l]);
    }
  }

  Values values_;
  std::unique_ptr<LazyColumns> lazy_;  // in their place
  std::optional<Rounded> rounded_;
};

}  // namespace jaxreg
