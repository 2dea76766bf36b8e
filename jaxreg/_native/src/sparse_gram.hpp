// Products with Xᵀ·diag(h)·X on some columns of a sparse X, to float32's accuracy.
// They read a packed copy of √h·X with columns of norm 1, whose rows stay in the cache.
#pragma once

#include <numeric>
#include <ranges>

#include "poll.hpp"
#include "threads.hpp"

namespace jaxreg {

class SparseGram {
 public:
  // `h` has an entry for each padded row, and `size` bounds the entries that will be added.
  SparseGram(std::span<const double> h, Index size, Index threads)
      : length_(std::ssize(h)),
        shares_(shares_of(kWorkPerEntry * double(size), threads)),
        roots_(length_),
        sums_(length_ * shares_) {
    const double total = std::reduce(h.begin(), h.end());
    for (Index i = 0; i < length_; ++i) roots_[i] = std::sqrt(h[i]);
    faint_ = std::sqrt(kFaint * total / double(length_));
    values_.resize(size + 4);
    rows_.resize(size + 4);
  }

  // A column that `is_full` has every row, in order.
  void add_column(std::span<const std::int32_t> rows, const double* x, bool is_full) {
    double squares = 0, faint = 0;
    for (size_t k = 0; k < rows.size(); ++k) squares += square(x[k] * roots_[rows[k]]);
    const double unit = divide(1, std::sqrt(squares));
    Index at = ends_.back();
    for (size_t k = 0; k < rows.size(); ++k) {
      const double value = x[k] * roots_[rows[k]] * unit;
      const bool is_kept = is_full || (roots_[rows[k]] >= faint_ && value != 0);
      rows_[at] = rows[k];
      values_[at] = float(value);
      at += is_kept;
      faint += is_kept ? 0 : square(value);
    }
    for (; at % 4; ++at) {
      rows_[at] = std::int32_t(at % 4);
      values_[at] = 0;
    }
    ends_.push_back(at);
    columns_.push_back({std::sqrt(squares), faint * squares, is_full});
  }

  // The intercept's column, which comes last.
  void add_ones(Index rows) {
    const double norm = std::sqrt(dot(roots_.data(), roots_.data(), rows));
    ones_.assign(length_, 0);
    for (Index i = 0; i < rows; ++i) ones_[i] = float(divide(roots_[i], norm));
    columns_.push_back({norm, 0, true});
  }

  void operator()(const double* v, double* out) {
    const Index count = std::ssize(ends_) - 1;
    double largest = 1e-300;
    for (size_t c = 0; c < columns_.size(); ++c)
      largest = std::max(largest, std::abs(v[c]) * columns_[c].norm);
    const double unit = 1 / largest;
    float* const z = sums_.data();
    in_shares([&](Index share, Index begin, Index end) {
      float* const sums = z + share * length_;
      std::fill_n(sums, length_, 0.0F);
      for (Index c = begin; c < end; ++c) scatter(c, float(v[c] * columns_[c].norm * unit), sums);
    });
    for (Index at = length_; at < std::ssize(sums_); at += length_) {
      for (Index i = 0; i < length_; ++i) z[i] += z[at + i];
    }
    if (!ones_.empty()) {
      const auto level = float(v[count] * columns_[count].norm * unit);
      float totals[16] = {};
      for (Index i = 0; i < length_; i += 16) {
        for (Index r = 0; r < 16; ++r)
          totals[r] += (z[i + r] += level * ones_[i + r]) * ones_[i + r];
      }
      out[count] = std::reduce(totals, totals + 16) * largest * columns_[count].norm;
    }
    in_shares([&](Index /*share*/, Index begin, Index end) {
      for (Index c = begin; c < end; ++c)
        out[c] = gather(c, z) * largest * columns_[c].norm + columns_[c].faint * v[c];
    });
    poll();
  }

 private:
  using Floats = std::vector<float, Aligned<float>>;
  using Quad = float __attribute__((vector_size(16)));
  static constexpr double kWorkPerEntry = 16;  // in multiply-adds of a dense product
  // Rows with less than this share of the mean curvature count only on the diagonal.
  static constexpr double kFaint = 1e-5;

  struct Column {
    double norm, faint;
    bool is_full;
  };

  // Calls visit(share, first column, last column + 1) on stretches of about equal work.
  template <class Visit>
  void in_shares(Visit visit) const {
    auto first_of = [&](Index share) {
      const Index count = std::ssize(ends_) - 1, total = ends_.back() + 8 * count;
      return *std::ranges::partition_point(std::views::iota(Index(0), count + 1), [&](Index c) {
        return (ends_[c] + 8 * c) * shares_ < total * share;
      });
    };
    share_out(shares_, shares_, [&](Index share, Index /*end*/) {
      visit(share, first_of(share), first_of(share + 1));
    });
  }

  [[gnu::always_inline]] void scatter(Index c, float factor, float* sums) const {
    const std::int32_t* const row = rows_.data();
    const Quad* const x = reinterpret_cast<const Quad*>(values_.data());
    Index k = ends_[c];
    const Index end = ends_[c + 1];
    if (columns_[c].is_full) {
      for (Quad* sum = reinterpret_cast<Quad*>(sums); k < end; k += 4) *sum++ += factor * x[k >> 2];
    }
    for (; k < end; k += 4) {
      const Quad terms = factor * x[k >> 2];
      for (int r = 0; r < 4; ++r) sums[row[k + r]] += terms[r];
    }
  }

  [[gnu::always_inline]] float gather(Index c, const float* z) const {
    const std::int32_t* const row = rows_.data();
    const Quad* const x = reinterpret_cast<const Quad*>(values_.data());
    Quad total{};
    Index k = ends_[c];
    const Index end = ends_[c + 1];
    if (columns_[c].is_full) {
      for (const Quad* part = reinterpret_cast<const Quad*>(z); k < end; k += 4)
        total += *part++ * x[k >> 2];
    }
    for (; k < end; k += 4)
      total += x[k >> 2] * Quad{z[row[k]], z[row[k + 1]], z[row[k + 2]], z[row[k + 3]]};
    return sum(total);
  }

  Index length_, shares_;
  Values roots_;
  double faint_ = 0;
  Floats sums_;  // a vector over the rows for each share
  Floats values_, ones_;
  std::vector<std::int32_t, Aligned<std::int32_t>> rows_;
  Indices ends_{0};
  std::vector<Column> columns_;
};

}  // namespace jaxreg
