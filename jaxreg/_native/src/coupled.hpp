// Hessians of losses in which a row's outputs, or the rows, act together.
#pragma once

#include "hessian.hpp"

namespace jaxreg {

// A row's Hessian is diag(h) − h·hᵀ/Σh, which is never formed. The likeliest class is worked out
// from the others, so that a shift of all the classes has no curvature however sure the model is.
class SoftmaxHessian final : public RowHessian {
 public:
  SoftmaxHessian(const Design& design, Values curvature)
      : RowHessian(design, std::move(curvature)),
        chance_(h.size()),
        own_(h.size()),
        shared_(n_, 0.0),
        top_(n_) {
    for (Index i = 0; i < n_; i += kWidth) {
      Vec highest = load(&h[i]), top{}, rest{};
      for (Index k = 1; k < outputs_; ++k) {
        const Vec next = load(&h[k * n_ + i]);
        rest += min(next, highest);
        top = next > highest ? all(double(k)) : top;
        highest = max(highest, next);
      }
      const Vec share = highest + rest > 0 ? 1 / (highest + rest) : Vec{};
      for (Index k = 0; k < outputs_; ++k) {
        const Index at = k * n_ + i;
        const Vec chance = load(&h[at]) * share;
        store(&chance_[at], chance);
        store(&own_[at], top == double(k) ? chance * rest : load(&h[at]) * (1 - chance));
      }
      for (int lane = 0; lane < kWidth; ++lane) top_[i + lane] = Index(top[lane]) * n_ + i + lane;
    }
  }

  const double* own_curvature(Index k) const override { return &own_[k * n_]; }
  // out[a] = H[list[a], the intercept of its class].
  void with_intercepts(List list, double* out) {
    auto panel = [&](Index k, Index top, double* /*space*/) { return &own_[k * n_ + top]; };
    products_.correlate(list, panel, out);
  }

  void set(List list, const double* moves) override {
    RowHessian::set(list, moves);
    for (Index top = 0; top < n_; top += kRun) {
      const Index size = std::min(kRun, n_ - top);
      double* const shared = &shared_[top];
      std::fill_n(shared, size, 0.0);
      for (Index i = 0; i < size; ++i) buffer_[i] = dz[top_[top + i]];
      for (Index at = top; at < std::ssize(h); at += n_) {
        axpy(-1, buffer_.data(), &dz[at], size);
        for (Index i = 0; i < size; ++i) shared[i] += chance_[at + i] * dz[at + i];
      }
    }
  }
  void add(Index e, double move) override {
    RowHessian::add(e, move);
    X_.axpy(e / outputs_, move, &chance_[e % outputs_ * n_], shared_.data());
  }
  double slope(Index e) override {
    return RowHessian::slope(e) - X_.dot(e / outputs_, &h[e % outputs_ * n_], shared_.data());
  }
  double energy() override {
    double total = 0;
    for (Index k = 0; k < outputs_; ++k) {
      for (Index i = 0; i < n_; ++i)
        buffer_[i] = h[k * n_ + i] > 0 ? square(dz[k * n_ + i] - shared_[i]) : 0;
      total += dot(&h[k * n_], buffer_.data(), n_);
    }
    return total;
  }
  bool is_kept_by(const RowHessian& far, const Moves& moves) const override {
    return RowHessian::is_kept_by(far, [&](Index at) { return at == top_[at % n_] || moves(at); });
  }

 private:
  static constexpr Index kRun = 1024;  // rows whose sums stay in the cache while the classes pass

  bool couples_outputs() const override { return true; }
  void weigh(Index m, Index k, Index top, double* x) const override {
    const Index first = m * n_ + top, size = X_.panel(top);
    if (k == m) {
      for (Index i = 0; i < size; ++i) x[i] *= own_[first + i];
    } else {
      for (Index i = 0; i < size; ++i) x[i] *= -h[first + i] * chance_[k * n_ + top + i];
    }
  }
  void image(Index k, Index top, Index size, double* out) override {
    const Index first = k * n_ + top;
    for (Index i = 0; i < size; ++i) out[i] = h[first + i] * (dz[first + i] - shared_[top + i]);
  }

  Values chance_, own_;  // the latter is the diagonal
  Values shared_;        // each row's mean of dz under its class probabilities
  Indices top_;          // each row's likeliest class, as a place in h
};

// A row's Hessian is diag(h) plus a matrix that is given, whose diagonal is 0.
class CrossHessian final : public RowHessian {
 public:
  // `cross` has the axes (outputs, outputs, rows), and includes the weights.
  CrossHessian(const Design& design, Values curvature, Values cross)
      : RowHessian(design, std::move(curvature)), cross_(std::move(cross)) {}

  double slope(Index e) override {
    double total = 0;
    for (Index k = 0; k < outputs_; ++k)
      total += X_.dot(e / outputs_, entries(e % outputs_, k), &dz[k * n_]);
    return total;
  }
  double energy() override {
    double total = 0;
    for (Index i = 0; i < n_; ++i) total += energy_of(i, dz);
    return total;
  }
  bool is_kept_by(const RowHessian& far, const Moves& moves) const override {
    const auto& other = dynamic_cast<const CrossHessian&>(far);
    for (Index i = 0; i < n_; ++i) {
      bool is_moved = false;
      for (Index k = 0; k < outputs_; ++k) is_moved |= moves(k * n_ + i);
      if (is_moved && !(2 * other.energy_of(i, dz, 1e-12) >= energy_of(i, dz))) return false;
    }
    return true;
  }

 private:
  const double* entries(Index m, Index k) const {
    return m == k ? &h[k * n_] : &cross_[(m * outputs_ + k) * n_];
  }
  // vᵀ·H·v in row i, plus `slack` of its diagonal part. What may be only rounding is 0.
  double energy_of(Index i, const Values& v, double slack = 0) const {
    double whole = 0, own = 0;
    for (Index m = 0; m < outputs_; ++m) {
      if (h[m * n_ + i] == 0) continue;
      own += h[m * n_ + i] * square(v[m * n_ + i]);
      for (Index k = 0; k < outputs_; ++k)
        whole += entries(m, k)[i] * v[m * n_ + i] * v[k * n_ + i];
    }
    return (whole > 8 * double(outputs_) * kEpsilon * own ? whole : 0) + slack * own;
  }

  bool couples_outputs() const override { return true; }
  void weigh(Index m, Index k, Index top, double* x) const override {
    const double* const second = entries(m, k) + top;
    for (Index i = 0, size = X_.panel(top); i < size; ++i) x[i] *= second[i];
  }
  void image(Index m, Index top, Index size, double* out) override {
    std::fill_n(out, size, 0.0);
    for (Index k = 0; k < outputs_; ++k) {
      const double* const second = entries(m, k) + top;
      for (Index i = 0; i < size; ++i) out[i] += second[i] * dz[k * n_ + top + i];
    }
  }

  Values cross_;
};

// diag(h), less terms that tie the rows together. Coordinate steps see only diag(h), which is
// larger, so that they stay as cheap as a column is sparse.
class CoupledRowsHessian : public RowHessian {
 public:
  using RowHessian::RowHessian;

  void block(List rows, List columns, double* out) override {
    Values images(std::min<Index>(kChunk, std::ssize(columns)) * n_), products;
    double* parts[kChunk];
    for (Index first = 0; first < std::ssize(columns); first += kChunk) {
      const Index count = std::min(kChunk, std::ssize(columns) - first);
      for (Index b = 0; b < count; ++b) {
        std::ranges::fill(buffer_, 0.0);
        X_.axpy(columns[first + b], 1, nullptr, buffer_.data());
        multiply(buffer_.data(), &images[b * n_]);
      }
      products.assign(rows.size() * count, 0.0);
      for (Index top = 0; top < n_; top += X_.height) {
        for (Index b = 0; b < count; ++b) parts[b] = &images[b * n_ + top];
        X_.correlate(top, rows, parts, count, products.data());
        poll();
      }
      for (Index a = 0; a < std::ssize(rows); ++a) {
        for (Index b = 0; b < count; ++b)
          out[(first + b) * std::ssize(rows) + a] = products[a * count + b];
      }
    }
  }
  Product rough(List /*list*/, bool /*is_long*/) override { return {}; }

 private:
  // out = the Hessian in z, times v.
  virtual void multiply(const double* v, double* out) = 0;

  void image(Index /*k*/, Index /*top*/, Index /*size*/, double* out) override {
    multiply(dz.data(), out);
  }
};

}  // namespace jaxreg
