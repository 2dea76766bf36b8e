// The columns of a wide X, each copied when it is first asked for. Screening rules most of them out
// from their rounded copy, and new memory costs more than all the rest of a path.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>

#include "design.hpp"

namespace jaxreg {

class LazyColumns {
 public:
  // `entry(i, j)` reads X, which must outlast this, and is quick along a row.
  template <class Entry>
  LazyColumns(const Design& X, Entry entry)
      : length_(X.length), values_(new Vec[X.length * X.columns / kWidth]), copies_(X.columns) {
    const Index rows = X.rows, features = X.columns - 1;
    const double* const centre = X.centre.data();
    read_ = [=](Index j, double* x) {
      for (Index i = 0; i < rows; ++i) x[i] = j < features ? entry(i, j) - centre[j] : 1;
    };
    moments = [=](const double* a, double* __restrict dots, double* __restrict squares) {
      std::fill_n(dots, features, 0.0);
      std::fill_n(squares, features, 0.0);
      dots[features] = squares[features] = std::reduce(a, a + rows);
      for (Index left = 0; left < features; left += kStrip) {
        for (Index top = 0; top < rows; top += kTogether) {
          std::array<Index, kTogether> own;  // rows past the end have a = 0, and read the last
          for (Index k = 0; k < kTogether; ++k) own[k] = std::min(top + k, rows - 1);
          for (Index j = left, right = std::min(left + kStrip, features); j < right; ++j) {
            double dot = 0, square = 0;
            for (Index k = 0; k < kTogether; ++k) {
              const double x = entry(own[k], j) - centre[j], term = x * a[top + k];
              dot += term;
              square += x * term;
            }
            dots[j] += dot;
            squares[j] += square;
          }
        }
        poll();
      }
    };
  }

  const double* column(Index j) {
    const double* const x = copies_[j].load(std::memory_order_acquire);
    return x ? x : copy(j);
  }

  // As `Design` has it.
  std::function<void(const double*, double*, double*)> moments;

 private:
  static constexpr Index kStrip = 1024, kTogether = 4;

  const double* copy(Index j) {
    const std::scoped_lock turn(lock_);
    if (const double* const x = copies_[j]) return x;
    double* const x = reinterpret_cast<double*>(values_.get()) + length_ * count_++;
    std::fill_n(x, length_, 0.0);
    read_(j, x);
    return copies_[j] = x;
  }

  Index length_, count_ = 0;
  std::function<void(Index, double*)> read_;
  std::unique_ptr<Vec[]> values_;  // not in huge pages, since little of it is touched
  std::vector<std::atomic<const double*>> copies_;
  std::mutex lock_;
};

}  // namespace jaxreg
