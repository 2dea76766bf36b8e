// L·Lᵀ = A for a banded or full matrix A, as a preconditioner: A may be singular within rounding.
#pragma once

#include "../poll.hpp"
#include "../vectors.hpp"

namespace jaxreg {

class Cholesky {
 public:
  // Begins a matrix of zeros, whose lower triangle `at` then fills in.
  void reset(Index size, Index bandwidth) {
    size_ = size;
    bandwidth_ = bandwidth;
    stride_ = bandwidth + 2 * kTile;
    entries_.assign((stride_ + 1) * (size + kTile), 0.0);
    inverse_.assign(size + kTile, 1.0);
  }
  // Rows overlap outside the band, which nothing reads.
  double& at(Index row, Index column) { return entries_[row * stride_ + column]; }

  [[gnu::noinline]] void factor() {
    const double jitter = 4 * kEpsilon * std::sqrt(double(bandwidth_ + 1));
    for (Index top = 0; top < size_; top += kTile) {
      const Index first = first_of(top);
      for (Index left = first; left <= top; left += kTile) {
        const auto sums = products(top, left, first);
        for (Index i = top; i < top + kTile; ++i) {
          for (Index j = left; j <= std::min(i, left + kTile - 1); ++j) {
            double rest = at(i, j) - sums[i - top][j - left];
            for (Index k = left; k < j; ++k) rest -= at(i, k) * at(j, k);
            if (j < i) {
              at(i, j) = rest * inverse_[j];
              continue;
            }
            const double least = jitter * at(i, i);
            const double pivot = std::max(std::abs(rest + least), least);
            inverse_[i] = pivot > 0 ? 1 / std::sqrt(pivot) : 1;
          }
        }
      }
      if (top % 256 == 0) poll();
    }
  }

  // A ← A + row·rowᵀ by rotations, which lose only half as many digits as forming the sum does.
  // The factor must begin as a diagonal, and rows come in the order of their `first` entries.
  // It leaves `row` at 0.
  void add_row(Index first, Values& row) {
    const Index end = std::min(first + bandwidth_ + 1, size_);
    for (Index j = first; j < end; ++j) {
      const double ratio = std::exchange(row[j], 0) * inverse_[j];
      const double cosine = 1 / std::sqrt(1 + square(ratio)), sine = ratio * cosine;
      inverse_[j] *= cosine;
      for (Index i = j + 1; i < end; ++i) {
        const double entry = at(i, j);
        at(i, j) = cosine * entry + sine * row[i];
        row[i] = cosine * row[i] - sine * entry;
      }
    }
  }

  // x ← A⁻¹·x.
  void solve(Values& x) {
    for (Index i = 0; i < size_; ++i) {
      const Index first = std::max<Index>(i - bandwidth_, 0);
      x[i] = (x[i] - dot(&at(i, first), &x[first], i - first)) * inverse_[i];
    }
    for (Index i = size_ - 1; i >= 0; --i) {
      const Index first = std::max<Index>(i - bandwidth_, 0);
      x[i] *= inverse_[i];
      axpy(-x[i], &at(i, first), &x[first], i - first);
    }
  }

 private:
  static constexpr Index kTile = 4;  // rows and columns that are worked out together
  static constexpr Index kLanes = std::min<Index>(kWidth, kTile);
  using Lanes = double __attribute__((vector_size(8 * kLanes)));
  using Tile = std::array<std::array<double, kTile>, kTile>;

  Index first_of(Index top) const { return std::max<Index>(top - bandwidth_, 0) / kTile * kTile; }

  Lanes lanes(Index row, Index column) {
    Lanes x;
    std::memcpy(&x, &at(row, column), sizeof x);
    return x;
  }

  // Of the rows from `top` with the rows from `left`, over the columns from `first` up to `left`.
  Tile products(Index top, Index left, Index first) {
    Tile tile;
    for (Index half = 0; half < kTile; half += 2) {  // so that the sums fit 16 registers
      Lanes sums[kTile][2] = {};
      for (Index k = first; k < left; k += kLanes) {
        const Lanes near = lanes(left + half, k), far = lanes(left + half + 1, k);
#pragma GCC unroll 4
        for (Index r = 0; r < kTile; ++r) {
          const Lanes lower = lanes(top + r, k);
          sums[r][0] += lower * near;
          sums[r][1] += lower * far;
        }
      }
#pragma GCC unroll 4
      for (Index r = 0; r < kTile; ++r) {
        tile[r][half] = sum(sums[r][0]);
        tile[r][half + 1] = sum(sums[r][1]);
      }
    }
    return tile;
  }

  Values entries_, inverse_;
  Index size_ = 0, bandwidth_ = 0, stride_ = 0;
};

}  // namespace jaxreg
