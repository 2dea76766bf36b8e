// A sparse design: a copy of X by columns, in one panel.
#pragma once

#include <memory>
#include <mutex>
#include <numeric>

#include "design.hpp"
#include "sparse_copies.hpp"
#include "sparse_gram.hpp"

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
      is_full_.push_back(weights && 2 * (starts[j + 1] - starts[j]) > rows);
      if (is_full_[j]) {
        full.assign(rows, 0.0);
        for (Index k = starts[j]; k < starts[j + 1]; ++k) full[places[k]] = entries[k];
        append_full(centre[j] = median_of_medians(sample, [&](Index i) { return full[i]; }));
      } else {
        rows_.insert(rows_.end(), places.data() + starts[j], places.data() + starts[j + 1]);
        values_.insert(values_.end(), entries.data() + starts[j], entries.data() + starts[j + 1]);
      }
      double& peak = sizes.emplace_back(0);
      for (Index k = starts[j]; k < starts[j + 1]; ++k) peak = std::max(peak, std::abs(entries[k]));
      // Zeros fill up each column, so that its loop has no remainder to mispredict.
      while (rows_.size() % 4)
        rows_.push_back(std::int32_t(rows_.size() % 4)), values_.push_back(0);
      starts_.push_back(std::ssize(rows_));
    }
    is_finite = std::ranges::all_of(values_, [](double x) { return std::isfinite(x); });
  }

  [[gnu::flatten]] void predict(Index /*top*/, List list, const double* w, Index count,
                                double** z) const override {
    if (repays_lines(list, count)) return predict_lines(list, w, count, z);
    for (const Index j : list) {
      for (Index l = 0; l < count; ++l) axpy(j, *w++, nullptr, z[l]);
    }
  }
  [[gnu::flatten]] void correlate(Index /*top*/, List list, double** r, Index count,
                                  double* g) const override {
    if (repays_lines(list, count)) return correlate_lines(list, r, count, g);
    for (const Index j : list) {
      for (Index l = 0; l < count; ++l) *g++ += dot(j, r[l], nullptr);
    }
  }
  double dot(Index j, const double* a, const double* b) const override {
    if (j == columns - 1) return jaxreg::dot(a, b ? b : ones_.data(), rows);
    if (!b && is_full_[j]) return jaxreg::dot(a, &values_[starts_[j]], rows);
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
    } else if (!b && is_full_[j]) {
      jaxreg::axpy(factor, &values_[starts_[j]], u, rows);
    } else if (b) {
      each(j, [&](Pair x, Index i, Index k) {
        x *= factor, u[i] += x[0] * b[i], u[k] += x[1] * b[k];
      });
    } else {
      each(j, [&](Pair x, Index i, Index k) { x *= factor, u[i] += x[0], u[k] += x[1]; });
    }
  }
  // The rows of a tall one give its Hessian cheaply. A factor then repays until a solve with it
  // costs about as much as a product with X.
  Index worth_factoring() const override {
    return Index(std::max(is_tall() ? 1.5 * std::sqrt(double(values_.size())) : 0, 128.0));
  }
  double row_cost() const override {
    return is_tall() ? kCostPerEntry * double(values_.size()) / double(rows) : kInfinity;
  }
  // A column meets the others only on its own rows. One that has many goes by columns instead.
  bool cross(List left, List right, const double* h, double* out) const override {
    if (!is_tall()) return false;
    std::call_once(has_rows_,
                   [this] { by_rows_ = std::make_unique<SparseRows>(by_columns(), rows); });
    Index of_left = rows;  // costs, in scattered entries
    for (const Index e : left) of_left += e == columns - 1 || is_full_[e] ? rows / 3 : entries(e);
    const Index per_row = 3 * std::ssize(values_) / rows;
    Values sums(columns), image;
    for (const Index j : right) {
      if (entries(j) * per_row > of_left || j == columns - 1) {
        image.assign(length, 0.0);
        axpy(j, 1, h, image.data());
        for (const Index e : left) *out++ = dot(e, image.data(), nullptr);
        continue;
      }
      std::ranges::fill(sums, 0.0);
      by_rows_->add(std::span(rows_).subspan(starts_[j], entries(j)), values_.data() + starts_[j],
                    h, sums.data());
      sums.back() = dot(j, h, nullptr);
      for (const Index e : left) *out++ = sums[e];
      poll();
    }
    return true;
  }
  Index entries(Index j) const override {
    return j == columns - 1 ? length : starts_[j + 1] - starts_[j];
  }

  // Calls visit(row, entry) on column j. Some entries are 0.
  template <class Visit>
  void each_entry(Index j, Visit visit) const {
    for (Index k = starts_[j]; k < starts_[j + 1]; ++k) visit(rows_[k], values_[k]);
  }

  // Whether the rows far outnumber the columns, and are short, as in a table of categories.
  bool is_tall() const {
    return rows >= kTall * columns &&
           std::ssize(values_) <= rows * std::min(kLongestRow, columns / 4);
  }
  // Whether most of its entries lie in columns that are not full.
  bool is_scattered() const {
    return 2 * rows * std::ranges::count(is_full_, true) < std::ssize(values_);
  }
  const SparseSingles& singles() const {
    std::call_once(has_singles_,
                   [this] { singles_ = std::make_unique<SparseSingles>(by_columns(), sizes); });
    return *singles_;
  }

  Product rough_gram(List list, const double* h, bool is_long) const override {
    if (!is_long) return {};
    const bool has_ones = list.back() == columns - 1;
    const List features = list.first(list.size() - has_ones);
    Index size = 0;
    for (const Index j : features) size += entries(j);
    SparseGram gram({h, size_t(length)}, size, threads);
    for (const Index j : features)
      gram.add_column(std::span(rows_).subspan(starts_[j], entries(j)), values_.data() + starts_[j],
                      is_full_[j]);
    if (has_ones) gram.add_ones(rows);
    return gram;
  }

 private:
  using Pair = double __attribute__((vector_size(16)));
  static constexpr Index kTall = 16, kLongestRow = 16;
  static constexpr double kCostPerEntry = 8;  // in entries of a dense X

  SparseColumns by_columns() const { return {starts_, rows_, values_}; }

  // Several vectors are laid side by side, so that each entry of X meets them in one cache line.
  static constexpr Index kLine = 8, kFewestInLine = 3;
  struct Line {
    Vec parts[kLine / kWidth];
    void add(double factor, const Line& other) {
      for (Index v = 0; v < kLine / kWidth; ++v) parts[v] += factor * other.parts[v];
    }
    double operator[](Index l) const { return parts[l / kWidth][l % kWidth]; }
    void set(Index l, double x) { parts[l / kWidth][l % kWidth] = x; }
  };
  using Lines = std::vector<Line, Aligned<Line>>;

  // Laying them out costs about as much as two full columns.
  bool repays_lines(List list, Index count) const {
    if (count < kFewestInLine) return false;
    Index size = 0;
    for (const Index j : list) size += j == columns - 1 || is_full_[j] ? 0 : entries(j);
    return size > 2 * rows;
  }
  [[gnu::noinline]] void predict_lines(List list, const double* w, Index count, double** z) const {
    Lines lines;
    for (Index first = 0; first < count; first += kLine) {
      const Index size = std::min(kLine, count - first);
      lines.assign(length, Line{});
      for (Index c = 0; c < std::ssize(list); ++c) {
        Line factors{};
        for (Index l = 0; l < size; ++l) factors.set(l, w[c * count + first + l]);
        if (list[c] == columns - 1) {
          for (Index i = 0; i < rows; ++i) lines[i].add(1, factors);
          continue;
        }
        each(list[c], [&](Pair x, Index i, Index k) {
          lines[i].add(x[0], factors);
          lines[k].add(x[1], factors);
        });
      }
      for (Index i = 0; i < rows; ++i) {
        for (Index l = 0; l < size; ++l) z[first + l][i] += lines[i][l];
      }
    }
  }
  [[gnu::noinline]] void correlate_lines(List list, double** r, Index count, double* g) const {
    Lines lines(length, Line{});
    for (Index first = 0; first < count; first += kLine) {
      const Index size = std::min(kLine, count - first);
      for (Index i = 0; i < rows; ++i) {
        for (Index l = 0; l < size; ++l) lines[i].set(l, r[first + l][i]);
      }
      for (Index c = 0; c < std::ssize(list); ++c) {
        double* const out = g + c * count + first;
        if (list[c] == columns - 1) {
          for (Index l = 0; l < size; ++l) out[l] += dot(list[c], r[first + l], nullptr);
          continue;
        }
        Line even{}, odd{};
        each(list[c], [&](Pair x, Index i, Index k) {
          even.add(x[0], lines[i]);
          odd.add(x[1], lines[k]);
        });
        even.add(1, odd);
        for (Index l = 0; l < size; ++l) out[l] += even[l];
      }
    }
  }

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
  std::vector<char> is_full_;  // whether a column has every row, in order
  Values ones_;
  mutable std::once_flag has_rows_, has_singles_;
  mutable std::unique_ptr<SparseRows> by_rows_;
  mutable std::unique_ptr<SparseSingles> singles_;
};

}  // namespace jaxreg
