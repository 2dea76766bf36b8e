// Minimizes a sum of hinges, Σ weight·max(t, 0), plus a linear and a ridge term in the entries w,
// where each hinge's t is affine in w. The method is a primal-dual interior point method with
// Mehrotra's (1992) corrector, as Portnoy and Koenker (1997) use for quantile regression.
//
// Each t is split as above − below, and its slope is a `share` of its weight, with share + rest
// = 1. On the central path, above·rest = below·share = μ: each hinge is rounded off over a width μ.
// A heavy hinge would block the steps, so each has its own μ, in inverse proportion to its weight.
#pragma once

#include <numeric>

#include "normal_equations.hpp"

namespace jaxreg {

// The hinge max(factor·(w − knot), 0) of one entry: a part of its L1 term, or a bound.
struct EntryHinge {
  Index place;  // among the program's columns
  double factor, knot, weight;
};

struct HingeProgram {
  const Dense* X;
  Indices columns;
  Values w, linear, ridge, norms;  // for each of the columns
  Values t, weights;               // at w: for the padded rows of X, and then for `of_entries`
  std::vector<EntryHinge> of_entries;
};

class InteriorPoint {
 public:
  // Starts at the program's w, with each hinge on the central path at `mu`.
  InteriorPoint(HingeProgram& program, double mu)
      : mu(mu), p_(program), X_(*program.X), first_mu_(mu), equations_(X_, p_.columns) {
    const auto rows = std::ranges::count_if(p_.weights, [](double x) { return x > 0; });
    mean_weight_ = std::reduce(p_.weights.begin(), p_.weights.end()) / double(rows);
    for (const EntryHinge& hinge : p_.of_entries) {
      p_.t.push_back(hinge.factor * (p_.w[hinge.place] - hinge.knot));
      p_.weights.push_back(hinge.weight);
    }
    const Index size = padded(std::ssize(p_.t));
    for (Values* each : {&p_.t, &p_.weights, &work_, &slopes_}) each->resize(size, 0.0);
    hinges_.resize(size / kWidth);
    each([&](Hinges& h, Index i) {
      const Vec t = load(&p_.t[i]), weight = load(&p_.weights[i]);
      h.width = mean_weight_ / max(weight, all(mean_weight_ / kWidest));
      total_weight_ += sum(weight * h.width);
      const Vec own = mu * h.width;
      Vec root = t * t + 4 * own * own;
      for (int k = 0; k < kWidth; ++k) root[k] = std::sqrt(root[k]);
      const Vec large = (abs(t) + root) / 2, small = own * own / large;
      h.above = own + (t > 0 ? large : small);
      h.below = own + (t > 0 ? small : large);
      h.share = own / h.below;
      h.rest = own / h.above;
    });
  }

  // Moves the program's w and t. It costs one Hessian.
  void step() {
    factor_hessian();
    const Lengths ahead = find_direction(0, 0, 1);
    const double centring = std::min(std::pow(mu_after(ahead) / mu, 3), 1.0);
    // The corrector is only as good as the predictor's step was long.
    const double trust = std::min(ahead.primal, ahead.dual);
    const double margin = std::clamp(mu / first_mu_, kLeastMargin, kMargin);
    const Lengths length = find_direction(centring * mu, trust, 1 - margin);
    mu = mu_after(length);
    infeasibility *= 1 - length.dual;
    axpy(length.primal, move_, p_.w);
    if (equations_.is_wide()) equations_.predict(move_, work_.data());  // so that t does not drift
    axpy(length.primal, work_, p_.t);
    each([&](Hinges& h, Index /*i*/) {
      h.above += length.primal * h.above_move;
      h.below += length.primal * h.below_move;
      h.share += length.dual * h.share_move;
      h.rest -= length.dual * h.share_move;
    });
  }

  bool has_converged() const { return mu < kLastMu * first_mu_ && infeasibility < 1e-9; }
  double share(Index i) const { return hinges_[i / kWidth].share[i % kWidth]; }

  // Puts each entry that tends to a knot exactly on it.
  void snap() {
    for (Index i = X_.length; const EntryHinge& hinge : p_.of_entries) {
      if (std::abs(p_.t[i]) < first_mu_ * std::min(share(i), 1 - share(i)))
        p_.w[hinge.place] = hinge.knot;
      ++i;
    }
  }

  double mu;
  double infeasibility = 1;  // of the slopes, as a share of that at the start

 private:
  static constexpr double kLastMu = 1e-12;  // as a share of the first
  static constexpr double kWidest = 10;     // in μ: a lighter hinge must still end at its kink
  // A step stops this share short of the boundary. Ever less makes the last steps superlinear.
  static constexpr double kMargin = 2e-3, kLeastMargin = 1e-6;
  // Proximal terms (Friedlander and Orban, 2012) keep the Hessian's digits where the slopes or the
  // entries are not unique. They slow the steps, but do not move their limit.
  static constexpr double kDualDamping = 1e-9, kPrimalDamping = 1e-8;

  struct Hinges {
    Vec above, below, share, rest;
    Vec above_move, below_move, share_move;
    Vec width;      // its own μ, as a multiple of the common one
    Vec curvature;  // of the rounded hinge, without its weight
  };
  struct Lengths {
    double primal, dual;
  };

  template <class Visit>
  void each(Visit visit) {
    for (Index i = 0; Hinges& hinges : hinges_) visit(hinges, std::exchange(i, i + kWidth));
  }

  void factor_hessian() {
    each([&](Hinges& h, Index i) {
      const Vec both = h.rest * h.share;
      h.curvature = both / (h.above * h.share + h.below * h.rest + kDualDamping * first_mu_ * both);
      store(&work_[i], load(&p_.weights[i]) * h.curvature);
    });
    // At first the damping is stronger, or w would run off where rows are separable.
    const double damping =
        std::max(0.01 * mu / first_mu_, kPrimalDamping) * mean_weight_ / first_mu_;
    Values ridge = p_.ridge;
    for (size_t a = 0; a < ridge.size(); ++a) ridge[a] += damping * square(p_.norms[a]);
    for (Index i = X_.length; const EntryHinge& hinge : p_.of_entries)
      ridge[hinge.place] += square(hinge.factor) * work_[i++];
    equations_.factor(work_.data(), std::move(ridge));
  }

  // The Newton direction toward the central point at `target`, with `trust` times the last
  // direction's terms of second order. Returns the `fraction` of the way to the boundary.
  Lengths find_direction(double target, double trust, double fraction) {
    each([&](Hinges& h, Index i) {  // first, the moves if t stayed as it is
      const Vec cross = trust * h.share_move;
      h.above_move = (target * h.width + cross * h.above_move) / h.rest - h.above;
      h.below_move = (target * h.width - cross * h.below_move) / h.share - h.below;
      const Vec miss = load(&p_.t[i]) - h.above + h.below - h.above_move + h.below_move;
      h.share_move = h.curvature * miss;
      store(&work_[i], miss);
      store(&slopes_[i], load(&p_.weights[i]) * h.share);
    });
    solve();
    Vec primal{}, dual{};  // the inverses of the longest steps
    each([&](Hinges& h, Index i) {
      const Vec t_move = load(&p_.weights[i]) > 0 ? load(&work_[i]) : Vec{};
      store(&work_[i], t_move);
      h.share_move += h.curvature * t_move;
      const Vec of_rest = h.share_move / h.rest, of_share = h.share_move / h.share;
      h.above_move += h.above * of_rest;
      h.below_move -= h.below * of_share;
      primal = max(primal, max(-h.above_move / h.above, -h.below_move / h.below));
      dual = max(dual, max(of_rest, -of_share));
    });
    Lengths length{1, 1};
    for (int k = 0; k < kWidth; ++k) {
      length.primal = std::min(length.primal, fraction / std::max(primal[k], fraction));
      length.dual = std::min(length.dual, fraction / std::max(dual[k], fraction));
    }
    // A ridge ties the slopes to w, so the two must move in step.
    if (std::ranges::max(p_.ridge) > 0)
      length.primal = length.dual = std::min(length.primal, length.dual);
    return length;
  }

  // From the hinges' misses in `work_`, finds the move of w, and puts that of t there.
  void solve() {
    Values gradient = p_.linear;
    for (size_t a = 0; a < gradient.size(); ++a) gradient[a] += p_.ridge[a] * p_.w[a];
    for (Index i = X_.length; const EntryHinge& hinge : p_.of_entries) {
      const double move = hinges_[i / kWidth].share_move[i % kWidth];
      gradient[hinge.place] += hinge.factor * (slopes_[i] + p_.weights[i] * move);
      ++i;
    }
    move_ = equations_.solve(std::move(gradient), slopes_.data(), work_.data());
    for (Index i = X_.length; const EntryHinge& hinge : p_.of_entries)
      work_[i++] = hinge.factor * move_[hinge.place];
  }

  double mu_after(Lengths length) {
    Vec total{};
    each([&](const Hinges& h, Index i) {
      const Vec move = length.dual * h.share_move;
      total += load(&p_.weights[i]) * ((h.above + length.primal * h.above_move) * (h.rest - move) +
                                       (h.below + length.primal * h.below_move) * (h.share + move));
    });
    return sum(total) / (2 * total_weight_);
  }

  HingeProgram& p_;
  const Dense& X_;
  const double first_mu_;
  double mean_weight_;       // of a row
  double total_weight_ = 0;  // of all the hinges, times their widths
  std::vector<Hinges> hinges_;
  NormalEquations equations_;
  Values move_, work_, slopes_;
};

}  // namespace jaxreg
