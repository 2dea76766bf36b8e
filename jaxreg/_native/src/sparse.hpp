// A sparse design: a copy of X by columns, in one panel.
#pragma once

#include <numeric>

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
  Index worth_factoring() const override { return 128; }
  Index entries(Index j) const override {
    return j == columns - 1 ? length : starts_[j + 1] - starts_[j];
  }

  // From a packed copy of √h·X, with columns of norm 1. In float32 its rows stay in the cache.
  Product rough_gram(List list, const double* h) const override {
    using Floats = std::vector<float, Aligned<float>>;
    using Quad = float __attribute__((vector_size(16)));
    const bool has_ones = list.back() == columns - 1;
    const Index count = std::ssize(list) - has_ones;
    Index size = 0;
    for (const Index j : list.first(count)) size += entries(j);
    Floats packed(size), ones(length), z(length);
    std::vector<std::int32_t, Aligned<std::int32_t>> places(size);
    Values root(length), norms(count + 1);
    Indices ends{0};
    std::vector<char> is_full;
    for (const Index j : list.first(count)) is_full.push_back(is_full_[j]);
    for (Index i = 0; i < length; ++i) root[i] = std::sqrt(h[i]);
    for (Index c = 0; c <= count; ++c)
      norms[c] = std::sqrt(squares(c < count ? list[c] : columns - 1, h));
    for (Index i = 0; i < length; ++i) ones[i] = float(divide(root[i], norms[count]));
    for (Index c = 0, at = 0; c < count; ++c, ends.push_back(at)) {
      const double unit = divide(1, norms[c]);
      for (Index k = starts_[list[c]]; k < starts_[list[c] + 1]; ++k, ++at) {
        places[at] = rows_[k], packed[at] = float(values_[k] * root[rows_[k]] * unit);
      }
    }
    return [=, packed = std::move(packed), places = std::move(places)](const double* v,
                                                                       double* out) mutable {
      double largest = 1e-300;
      for (Index c = 0; c < count + has_ones; ++c)
        largest = std::max(largest, std::abs(v[c]) * norms[c]);
      const double unit = 1 / largest;
      float* const sums = z.data();
      const std::int32_t* const row = places.data();
      const Quad* const x = reinterpret_cast<const Quad*>(packed.data());
      const float level = has_ones ? float(v[count] * norms[count] * unit) : 0;
      for (size_t i = 0; i < z.size(); ++i) sums[i] = level * ones[i];
      Quad* const quads = reinterpret_cast<Quad*>(sums);
      for (Index c = 0, k = 0; c < count; ++c) {
        const auto factor = float(v[c] * norms[c] * unit);
        const Index end = ends[c + 1];
        if (is_full[c]) {
          for (Quad* sum = quads; k < end; k += 4) *sum++ += factor * x[k >> 2];
        }
        for (; k < end; k += 4) {
          const Quad terms = factor * x[k >> 2];
          for (int r = 0; r < 4; ++r) sums[row[k + r]] += terms[r];
        }
      }
      for (Index c = 0, k = 0; c < count; ++c) {
        Quad total{};
        const Index end = ends[c + 1];
        if (is_full[c]) {
          for (const Quad* sum = quads; k < end; k += 4) total += *sum++ * x[k >> 2];
        }
        for (; k < end; k += 4) {
          total +=
              x[k >> 2] * Quad{sums[row[k]], sums[row[k + 1]], sums[row[k + 2]], sums[row[k + 3]]};
        }
        out[c] = sum(total) * largest * norms[c];
      }
      float totals[16] = {};
      for (size_t i = 0; i < z.size(); i += 16) {
        for (int r = 0; r < 16; ++r) totals[r] += sums[i + r] * ones[i + r];
      }
      if (has_ones) out[count] = std::reduce(totals, totals + 16) * largest * norms[count];
      poll();
    };
  }

 private:
  using Pair = double __attribute__((vector_size(16)));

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
};

}  // namespace jaxreg
