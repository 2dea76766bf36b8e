// A sparse design: a copy of X by columns, in one panel.
#pragma once

#include "design.hpp"

namespace jaxreg {

class Sparse final : public Design {
 public:
  // From the arrays of a CSC matrix without repeated entries. With `weights`, columns that are
  // more than half full are centred, which at most doubles their entries.
  Sparse(Index rows, List starts, std::span<const std::int32_t> places,
         std::span<const double> entries, const double* weights)
      : Design(rows, std::ssize(starts) - 1) {
    auto is_outside = [&](Index i) { return i < 0 || i >= rows; };
    if (rows > std::numeric_limits<std::int32_t>::max() || starts[0] != 0 ||
        !std::ranges::is_sorted(starts) || places.size() != entries.size() ||
        starts.back() > std::ssize(places) ||
        std::ranges::any_of(places.first(starts.back()), is_outside)) {
      throw std::invalid_argument("the index arrays of the sparse X are damaged, or too large");
    }
    rows_.reserve(places.size() + 3 * columns);
    values_.reserve(places.size() + 3 * columns);
    const Indices sample = weights ? typical_rows(weights, rows) : Indices();
    ones_.assign(rows, 1.0);
    Values full;
    auto append_full = [&](double shift) {
      for (std::int32_t i = 0; i < rows; ++i)
        rows_.push_back(i), values_.push_back(full[i] - shift);
    };
    for (Index j = 0; j + 1 < columns; ++j) {
      if (weights && 2 * (starts[j + 1] - starts[j]) > rows) {
        full.assign(rows, 0.0);
        for (Index k = starts[j]; k < starts[j + 1]; ++k) full[places[k]] = entries[k];
        append_full(centre[j] = median_of_medians(sample, [&](Index i) { return full[i]; }));
      } else {
        rows_.insert(rows_.end(), places.data() + starts[j], places.data() + starts[j + 1]);
        values_.insert(values_.end(), entries.data() + starts[j], entries.data() + starts[j + 1]);
      }
      // Zeros fill up each column, so that its loop has no remainder to mispredict.
      while (rows_.size() % 4)
        rows_.push_back(std::int32_t(rows_.size() % 4)), values_.push_back(0);
      starts_.push_back(std::ssize(rows_));
    }
    is_finite = std::ranges::all_of(values_, [](double x) { return std::isfinite(x); });
  }

  [[gnu::flatten]] void predict(Index /*top*/, List list, const double* w, Index count,
                                double** z) const override {
    for (const Index j : list) {
      for (Index l = 0; l < count; ++l) axpy(j, *w++, nullptr, z[l]);
    }
  }
  [[gnu::flatten]] void correlate(Index /*top*/, List list, double** r, Index count,
                                  double* g) const override {
    for (const Index j : list) {
      for (Index l = 0; l < count; ++l) *g++ += dot(j, r[l], nullptr);
    }
  }
  double dot(Index j, const double* a, const double* b) const override {
    if (j == columns - 1) return jaxreg::dot(a, b ? b : ones_.data(), rows);
    if (!b) return total(j, [&](Index i) { return a[i]; });
    return total(j, [&](Index i) { return a[i] * b[i]; });
  }
  double squares(Index j, const double* a) const override {
    if (j == columns - 1) return dot(j, a, nullptr);
    double sum = 0;
    each(j, [&](Pair x, Index i, Index k) { sum += x[0] * (x[0] * a[i]) + x[1] * (x[1] * a[k]); });
    return sum;
  }
  void axpy(Index j, double factor, const double* b, double* u) const override {
    if (j == columns - 1) {
      jaxreg::axpy(factor, b ? b : ones_.data(), u, rows);
    } else if (b) {
      each(j, [&](Pair x, Index i, Index k) {
        x *= factor, u[i] += x[0] * b[i], u[k] += x[1] * b[k];
      });
    } else {
      each(j, [&](Pair x, Index i, Index k) { x *= factor, u[i] += x[0], u[k] += x[1]; });
    }
  }
  Index worth_factoring() const override { return 128; }
  Index entries(Index j) const override {
    return j == columns - 1 ? length : starts_[j + 1] - starts_[j];
  }

 private:
  using Pair = double __attribute__((vector_size(16)));

  // Calls visit(two entries of column j, their rows). Loads are what limits these loops.
  template <class Visit>
  [[gnu::always_inline]] void each(Index j, Visit visit) const {
    const std::int32_t* const row = rows_.data();
    const double* const x = values_.data();
    for (Index k = starts_[j], end = starts_[j + 1]; k < end; k += 4) {
      Pair pairs[2];
      std::memcpy(pairs, x + k, sizeof pairs);
      visit(pairs[0], row[k], row[k + 1]), visit(pairs[1], row[k + 2], row[k + 3]);
    }
  }
  template <class Factor>
  [[gnu::always_inline]] double total(Index j, Factor factor) const {
    Pair even{}, odd{};
    each(j,
         [&](Pair x, Index i, Index k) { std::swap(even += x * Pair{factor(i), factor(k)}, odd); });
    return sum(even + odd);
  }

  Indices starts_{0};
  std::vector<std::int32_t> rows_;
  std::vector<double> values_;
  Values ones_;
};

}  // namespace jaxreg
