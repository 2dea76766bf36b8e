// Minimizes g·d + Σ [r·t + ½·h·(t + ξ)²] + ½·Σ ridge·d² over the move d, where t = X·d.
// It factors XᵀHX + ridge or, where the rows are fewer, X·ridge⁻¹·Xᵀ + H⁻¹.
#pragma once

#include "dense.hpp"
#include "factor.hpp"

namespace jaxreg {

class NormalEquations {
 public:
  NormalEquations(const Dense& X, List columns)
      : X_(X),
        columns_(columns),
        is_wide_(3 * std::ssize(columns) > 4 * X.length),  // the rows' matrix is made whole
        size_(is_wide_ ? X.length : std::ssize(columns)),
        matrix_(size_ * size_),
        stored_(matrix_.data(), size_) {}

  // Each of `ridge` must be positive.
  void factor(const double* h, Values ridge) {
    h_.assign(h, h + X_.length);
    ridge_ = std::move(ridge);
    std::ranges::fill(matrix_, 0.0);
    is_wide_ ? multiply_rows() : multiply_columns();
    factor_.reset(stored_);
    Values column;
    for (Index b = 0; b < size_; ++b) {
      if (is_wide_ && !(h_[b] > 0)) continue;
      const double* const row = &matrix_[b * size_];
      column.resize(factor_.size());
      for (Index a = 0; a < factor_.size(); ++a) column[a] = row[factor_.members[a]];
      const double diagonal = row[b] + (is_wide_ ? 1 / h_[b] : ridge_[b]);
      factor_.append(b, column, diagonal, 0);  // what repeats the others does not move
      if (b % kBlock == 0) poll();
    }
  }

  // Returns d, and replaces ξ by the t at which the rows' slopes balance. It overwrites r.
  Values solve(Values g, double* r, double* xi) const {
    if (!is_wide_) {
      for (Index i = 0; i < X_.length; ++i) r[i] += h_[i] * xi[i];
      correlate(r, g);
      for (double& each : g) each = -each;
      solve_factor(g.data());
      predict(g, xi);
      return g;
    }
    // The unknowns are the changes of the slopes, h·(t + ξ), since h·ξ would swamp g's digits.
    correlate(r, g);
    predict(descent(g), r);
    axpy(1, xi, r, X_.length);
    solve_factor(r);
    for (Index i = 0; i < X_.length; ++i) xi[i] = divide(r[i], h_[i]) - xi[i];
    correlate(r, g);
    return descent(g);
  }

  // t ← X·d.
  void predict(const Values& d, double* t) const {
    std::fill_n(t, X_.length, 0.0);
    for (Index top = 0; top < X_.length; top += X_.height) {
      double* panel = t + top;
      X_.predict(top, columns_, d.data(), 1, &panel);
    }
  }
  bool is_wide() const { return is_wide_; }

 private:
  static constexpr Index kBlock = 96;  // columns of a panel that stay in the cache
  static constexpr Index kChunk = 12;  // vectors that are multiplied by a block together

  List block(Index first, Index end) const {
    return columns_.subspan(first, std::min(kBlock, end - first));
  }

  // The lower triangle of XᵀHX.
  void multiply_columns() {
    Values images(kChunk * X_.height), products;
    double* parts[kChunk];
    for (Index top = 0; top < X_.length; top += X_.height) {
      for (Index left = 0; left < size_; left += kBlock) {
        for (Index first = left; first < size_; first += kChunk) {
          const Index count = std::min(kChunk, size_ - first);
          for (Index b = 0; b < count; ++b) {
            const double* const x = X_.column(top, columns_[first + b]);
            parts[b] = &images[b * X_.height];
            for (Index i = 0, end = X_.panel(top); i < end; i += kWidth)
              store(parts[b] + i, load(x + i) * load(&h_[top + i]));
          }
          const List list = block(left, first + count);
          products.assign(list.size() * count, 0.0);
          X_.correlate(top, list, parts, count, products.data());
          for (Index b = 0; b < count; ++b) {
            double* const row = &matrix_[(first + b) * size_ + left];
            for (Index a = 0; a < std::ssize(list); ++a) row[a] += products[a * count + b];
          }
        }
        poll();
      }
    }
  }

  // X·ridge⁻¹·Xᵀ, in the panels that reach its lower triangle.
  void multiply_rows() {
    Values factors(kBlock * kChunk);
    double* parts[kChunk];
    for (Index left = 0; left < std::ssize(columns_); left += kBlock) {
      const List list = block(left, std::ssize(columns_));
      for (Index own = 0; own < size_; own += X_.height) {
        for (Index first = 0; first < X_.panel(own); first += kChunk) {
          const Index count = std::min(kChunk, X_.panel(own) - first);
          for (Index a = 0; a < std::ssize(list); ++a) {
            const double* const x = X_.column(own, list[a]) + first;
            const double inverse = 1 / ridge_[left + a];
            for (Index b = 0; b < count; ++b) factors[a * count + b] = x[b] * inverse;
          }
          for (Index top = 0; top <= own; top += X_.height) {
            for (Index b = 0; b < count; ++b) parts[b] = &matrix_[(own + first + b) * size_ + top];
            X_.predict(top, list, factors.data(), count, parts);
          }
        }
        poll();
      }
    }
  }

  // g += Xᵀr.
  void correlate(double* r, Values& g) const {
    for (Index top = 0; top < X_.length; top += X_.height) {
      double* panel = r + top;
      X_.correlate(top, columns_, &panel, 1, g.data());
    }
  }
  Values descent(Values g) const {
    for (size_t a = 0; a < g.size(); ++a) g[a] /= -ridge_[a];
    return g;
  }
  void solve_factor(double* x) const {
    Values kept(factor_.size());
    for (Index a = 0; a < factor_.size(); ++a) kept[a] = x[factor_.members[a]];
    factor_.solve(kept.data());
    std::fill_n(x, size_, 0.0);
    for (Index a = 0; a < factor_.size(); ++a) x[factor_.members[a]] = kept[a];
  }

  const Dense& X_;
  const List columns_;
  const bool is_wide_;
  const Index size_;
  Values matrix_, h_, ridge_;
  StoredHessian stored_;
  Factor factor_;
};

}  // namespace jaxreg
