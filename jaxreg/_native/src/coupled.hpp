// Hessians of losses in which a row's outputs act together.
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
    for (Index i = 0; i < n_; ++i) {
      Index top = i;
      double rest = 0;
      for (Index at = i + n_; at < std::ssize(h); at += n_)
        rest += std::min(h[at], h[top]), top = h[at] > h[top] ? at : top;
      const double share = divide(1, h[top] + rest);
      for (Index at = i; at < std::ssize(h); at += n_)
        chance_[at] = h[at] * share, own_[at] = h[at] * (1 - chance_[at]);
      own_[top] = chance_[top] * rest, top_[i] = top;
    }
  }

  double diagonal(Index e) override { return X_.squares(e / outputs_, &own_[e % outputs_ * n_]); }
  void set(List list, const double* moves) override {
    RowHessian::set(list, moves);
    std::ranges::fill(shared_, 0.0);
    for (Index i = 0; i < n_; ++i) buffer_[i] = dz[top_[i]];
    for (Index at = 0; at < std::ssize(h); at += n_) {
      axpy(-1, buffer_.data(), &dz[at], n_);
      for (Index i = 0; i < n_; ++i) shared_[i] += chance_[at + i] * dz[at + i];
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
  bool couples_outputs() const override { return true; }
  void weigh(Index m, Index k, Index top, double* x) const override {
    const Index first = m * n_ + top, size = X_.panel(top);
    if (k == m) {
      for (Index i = 0; i < size; ++i) x[i] *= own_[first + i];
    } else {
      for (Index i = 0; i < size; ++i) x[i] *= -h[first + i] * chance_[k * n_ + top + i];
    }
  }
  void image(Index k, double* out) override {
    for (Index i = 0; i < n_; ++i) out[i] = h[k * n_ + i] * (dz[k * n_ + i] - shared_[i]);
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
    const double* const bend = entries(m, k) + top;
    for (Index i = 0, size = X_.panel(top); i < size; ++i) x[i] *= bend[i];
  }
  void image(Index m, double* out) override {
    std::fill_n(out, n_, 0.0);
    for (Index k = 0; k < outputs_; ++k) {
      const double* const bend = entries(m, k);
      for (Index i = 0; i < n_; ++i) out[i] += bend[i] * dz[k * n_ + i];
    }
  }

  Values cross_;
};

}  // namespace jaxreg
