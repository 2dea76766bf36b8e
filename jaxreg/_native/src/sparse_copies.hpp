// Other arrangements of a sparse X. Each is made when a solver first asks for it.
#pragma once

#include <numeric>

#include "vectors.hpp"

namespace jaxreg {

// X by columns. The count of each one's entries is a multiple of 4, and some may be 0.
struct SparseColumns {
  List starts;
  std::span<const std::int32_t> rows;
  std::span<const double> values;

  Index count() const { return std::ssize(starts) - 1; }
};

// In float32, with each column scaled to a largest size of about 1.
class SparseSingles {
 public:
  SparseSingles(const SparseColumns& X, const Values& peaks) : X_(X), values_(X.values.size()) {
    constexpr Index kLongest = 32;  // turns of a loop whose end can be predicted
    std::array<Indices, kLongest + 1> by_turns;
    for (Index j = 0; j < X.count(); ++j) {
      const double factor = factors_.emplace_back(1 / std::max(peaks[j], 1e-300));
      for (Index k = X.starts[j]; k < X.starts[j + 1]; ++k)
        values_[k] = float(X.values[k] * factor);
      by_turns[std::min((X.starts[j + 1] - X.starts[j]) / 4, kLongest)].push_back(j);
    }
    for (const Indices& each : by_turns)
      by_length.insert(by_length.end(), each.begin(), each.end());
  }

  Index size() const { return std::ssize(values_); }
  Index entries(Index j) const { return X_.starts[j + 1] - X_.starts[j]; }

  // What column j has been multiplied by.
  double factor(Index j) const { return factors_[j]; }

  // Calls visit(0 to 3 in turn, row, entry) on column j.
  template <class Visit>
  [[gnu::always_inline]] void each(Index j, Visit visit) const {
    const std::int32_t* const row = X_.rows.data();
    const float* const x = values_.data();
    for (Index k = X_.starts[j], end = X_.starts[j + 1]; k < end; k += 4) {
#pragma GCC unroll 4
      for (int slot = 0; slot < 4; ++slot) visit(slot, row[k + slot], x[k + slot]);
      __asm__("");  // or GCC vectorizes across the turns, which is slower
    }
  }

  Indices by_length;  // the columns. In this order, the processor can tell where each loop ends

 private:
  SparseColumns X_;
  std::vector<float, Aligned<float>> values_;
  Values factors_;
};

// By rows.
class SparseRows {
 public:
  SparseRows(const SparseColumns& X, Index rows) : starts_(rows + 2, 0) {
    for (size_t k = 0; k < X.values.size(); ++k) starts_[X.rows[k] + 2] += X.values[k] != 0;
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    columns_.resize(starts_.back());
    values_.resize(starts_.back());
    for (Index j = 0; j < X.count(); ++j) {
      for (Index k = X.starts[j]; k < X.starts[j + 1]; ++k) {
        if (X.values[k] == 0) continue;
        const Index at = starts_[X.rows[k] + 1]++;
        columns_[at] = std::int32_t(j);
        values_[at] = X.values[k];
      }
    }
  }

  // sums += Σ x[a]·h[i]·row i, for i = rows[a]. Those lie far apart, so they are asked for early.
  void add(std::span<const std::int32_t> rows, const double* x, const double* h,
           double* sums) const {
    constexpr Index kAhead = 8;
    for (Index a = 0, last = std::ssize(rows) - 1; a <= last; ++a) {
      const Index later = rows[std::min(a + 2 * kAhead, last)];
      const Index soon = starts_[rows[std::min(a + kAhead, last)]];
      __builtin_prefetch(&starts_[later]);
      __builtin_prefetch(h + later);
      __builtin_prefetch(columns_.data() + soon);
      __builtin_prefetch(values_.data() + soon);
      __builtin_prefetch(values_.data() + std::min(soon + 8, starts_.back()));
      const Index i = rows[a];
      const double factor = x[a] * h[i];
      for (Index k = starts_[i]; k < starts_[i + 1]; ++k) sums[columns_[k]] += factor * values_[k];
    }
  }

 private:
  Indices starts_;
  std::vector<std::int32_t> columns_;
  Values values_;
};

}  // namespace jaxreg
