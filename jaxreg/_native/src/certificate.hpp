// The proof behind `converged`: a duality gap, to which every rounding error is added.
//
// The rows' slopes r are nearly a dual point. To make them one, Xᵀr must be 0 for what is not
// penalized, and within the dual ball for the rest. There are two ways to get there:
//  - Shrink r. That costs nothing to compute, but the gap is of first order in the violations.
//  - Move r by a Newton step d on some entries, to r + h·X·d. The gap is then about dᵀHd, which is
//    of second order, and which grows with ill conditioning just as the true distance does.
// Under MCP and SCAD the gap is that of the lasso which touches the penalty at w.
#pragma once

#include "factor.hpp"
#include "problem.hpp"

namespace jaxreg {

struct Proof {
  double gap = kInfinity;  // as a share of the objective above the loss's infimum
  double slack = 0;        // how far the dual point is from g, per unit of a column's norm
};

class Certificate {
 public:
  explicit Certificate(Problem& problem)
      : p_(problem), dual_(problem.size()), error_(problem.size()) {}

  // By shrinking. With `is_hopeful`, as if the entries that are not penalized were at their best.
  Proof first_order(bool is_hopeful) {
    shrinking_cost_ = p_.shrinking_cost();
    // Shrinking only the slopes of one sign, by this share, makes them sum to 0.
    const double imbalance = p_.shrinkable < 0 ? 0 : std::abs(p_.g[p_.shrinkable]) + p_.rounding();
    const double share = std::min(divide(2 * imbalance, p_.sums.slope_sizes), 1.0);
    const double slack = p_.rounding() + share * p_.slope();
    for (const Index e : p_.working) dual_[e] = -p_.g[e], error_[e] = slack * p_.norms[e];
    if (p_.shrinkable >= 0) dual_[p_.shrinkable] = error_[p_.shrinkable] = 0;
    if (is_hopeful) {
      for (const Index e : p_.working) {
        if (is_unpenalized(e)) dual_[e] = error_[e] = 0;
      }
    }
    return {relative(shrinking(share)), slack};
  }

  // By a Newton step on what is not penalized and, `with_support`, on all that is free to move.
  // It takes no pains beyond a gap of `enough`.
  Proof second_order(const Values& violation, bool with_support, double enough) {
    const Penalty& penalty = p_.penalty;
    Indices chosen, on_edge;
    for (const Index e : p_.working) {
      dual_[e] = -p_.g[e];
      const double w = p_.w[e], margin = 1e-7 * p_.norms[e] * p_.slope();
      if (penalty.is_pinned(e) || !(with_support || is_unpenalized(e))) continue;
      if (penalty.is_inside(e, w) && (w != 0 || !penalty.is_grouped(e) || penalty.lam == 0)) {
        chosen.push_back(e);
      } else if (violation[e] != 0 ||
                 (!penalty.is_grouped(e) && (penalty.violation(e, w, p_.g[e] + margin) != 0 ||
                                             penalty.violation(e, w, p_.g[e] - margin) != 0))) {
        on_edge.push_back(e);
      }
    }
    chosen.insert(chosen.end(), on_edge.begin(), on_edge.end());
    if (std::ssize(chosen) > kLargestFactor) return {};

    const auto hessian = p_.hessian(0);
    Factor factor;
    factor.reset(*hessian);
    Values step, noise;
    Indices met;  // the entries whose conditions the step meets
    factor.with_columns(chosen, [&](Index e, auto column, double diagonal) {
      const double error = p_.close_rounding(e);
      if (factor.append(e, column(), diagonal, penalty.l2(e))) {
        // Rounding errors have no pattern, so these signs need none.
        step.push_back(-violation[e]),
            noise.push_back(std::cos(double(e) * double(e)) > 0 ? error : -error);
        return met.push_back(e);
      }
      // A column that repeats others is met with them, if its violation repeats theirs.
      double left = violation[e], allowed = error + 4 * kEpsilon * std::abs(p_.g[e]);
      for (Index a = 0; a < factor.size(); ++a) {
        left += factor.combination[a] * step[a];
        allowed += std::abs(factor.combination[a] * noise[a]) +
                   1e-8 * std::abs(factor.combination[a] * step[a]);
      }
      if (std::abs(left) <= 4 * allowed) met.push_back(e);
    });
    if (!factor.is_exact) return {};
    factor.forward(step.data()), factor.forward(noise.data());
    const double doubt = std::sqrt(dot(noise, noise)), length = std::sqrt(dot(step, step)) + doubt;
    factor.backward(step.data());
    hessian->set(factor.members, step.data());
    if (!p_.keeps_curvature(*hessian)) return {};

    const double slack = p_.rounding() + length * std::sqrt(p_.sums.steepest);
    auto conclude = [&] {
      for (const Index e : met) dual_[e] = violation[e] - p_.g[e], error_[e] = 0;
      for (const Index e : met) {
        if (is_unpenalized(e) && penalty.bounds(e).holds(p_.w[e])) dual_[e] = 0;
      }
      if (p_.loss.is_shift_invariant) dual_.back() = error_.back() = 0;
      return Proof{relative(2 * square(length)), slack};
    };
    // The bound that serves the entries outside the working set often serves those in it too.
    for (const Index e : p_.working) error_[e] = slack * p_.norms[e];
    if (const Proof rough = conclude(); rough.gap <= enough) return rough;

    Values shift(p_.working.size()), rounding(shift.size()), diagonal(shift.size());
    hessian->slopes(p_.working, shift.data());
    hessian->diagonals(p_.working, diagonal.data());
    p_.close_roundings(p_.working, rounding.data());
    for (size_t a = 0; a < shift.size(); ++a) {
      const Index e = p_.working[a];
      dual_[e] = -p_.g[e] - shift[a];
      error_[e] = rounding[a] + doubt * std::sqrt(diagonal[a]);
    }
    return conclude();
  }

  bool is_unpenalized(Index e) const {
    return p_.penalty.is_free(e, p_.w[e], 1) || p_.penalty.is_free(e, p_.w[e], -1);
  }

 private:
  // The rows' share of the gap when their slopes shrink by `share`. The loss is convex, so that is
  // at most this share of the excess.
  double shrinking(double share) const {
    return share > 0
               ? share * std::min(p_.excess() + p_.value_rounding(), 2 * share * shrinking_cost_)
               : 0;
  }

  // The whole gap, of which the rows' share is `of_rows`, over the objective.
  double relative(double of_rows) const {
    const double epsilon = p_.is_single ? std::numeric_limits<float>::epsilon() : kEpsilon;
    const double excess = p_.excess(), objective = excess + p_.penalty.value(p_.working, p_.w);

    // Rounding in z, and in the numbers that are returned, moves the predictions this far.
    double moved = square(kEpsilon * p_.terms);
    for (const Index e : p_.working) moved += square(epsilon * p_.norms[e] * p_.w[e] / 2);
    for (Index k = 0; k < p_.outputs; ++k) moved += square(p_.intercept(k).second);
    const double rounding = p_.rounding_cost(moved);
    if (p_.loss.is_kinked ? p_.fits_kinks(objective, rounding) : objective == 0) return 0;

    double gap = of_penalty(false);
    if (p_.penalty.has_ridge || has_bounds_) gap = std::min(gap, of_penalty(true));
    gap = std::min(gap + of_rows + p_.sums.gap, objective + p_.value_rounding()) + rounding;
    const double floor = std::max(epsilon * p_.null_excess, kEpsilon * p_.sums.size);
    const double share = gap / std::max(objective - p_.value_rounding(), floor);
    return std::isnan(share) ? kInfinity : share;
  }

  // Σ Ω(w) + Ω*(s·dual) − s·dual·w at the worst of the errors, and the cost of shrinking by s.
  // That is as far as Ω* needs to be finite or, `as_lasso`, as far as the L1 terms alone would
  // need.
  double of_penalty(bool as_lasso) const {
    const Penalty& penalty = p_.penalty;
    const bool has_groups = penalty.has_groups() && penalty.lam > 0;
    auto beyond = [&](Index e, double s) {  // the L1 term, in a direction in which w may go
      const double rise = penalty.bounds(e).upper > 0 ? dual_[e] + error_[e] : 0;
      const double fall = penalty.bounds(e).lower < 0 ? error_[e] - dual_[e] : 0;
      return std::max(s * std::max(rise, fall) - penalty.l1(e, 0), 0.0);
    };
    double s = 1;
    for (const Index e : p_.working) {
      const double l1 = penalty.l1(e, p_.w[e]), size = std::abs(dual_[e]) + error_[e];
      if (s * size <= l1 || (has_groups && penalty.is_grouped(e))) continue;
      const auto [lower, upper] = penalty.bounds(e);
      const bool is_held = penalty.l2(e) > 0, is_lasso = as_lasso && l1 > 0;
      has_bounds_ |= std::isfinite(lower) || std::isfinite(upper);
      const double rise = dual_[e] + error_[e], fall = error_[e] - dual_[e];
      if (s * rise > l1 && (is_lasso ? p_.w[e] < upper : !is_held && std::isinf(upper)))
        s = l1 / rise;
      if (s * fall > l1 && (is_lasso ? p_.w[e] > lower : !is_held && std::isinf(lower)))
        s = l1 / fall;
    }
    penalty.each_group(p_.working, [&](List members, double weight) {
      const double surplus = penalty.dual_norm(members, [&](Index e) { return beyond(e, 1); });
      if (surplus > weight && (as_lasso || penalty.l2(members[0]) == 0))
        s = std::min(s, weight / surplus);
    });

    double gap = shrinking(1 - s);
    for (const Index e : p_.working) {
      if (has_groups && penalty.is_grouped(e)) continue;
      const double w = p_.w[e], l1 = penalty.l1(e, w), l2 = penalty.l2(e);
      if (w == 0 && s * (std::abs(dual_[e]) + error_[e]) <= l1) continue;
      const auto box = penalty.bounds(e);
      auto fenchel_young = [&](double dual) {
        const double surplus = shrink(dual, l1);
        double best = box.clip(surplus == 0 ? 0 : surplus / l2);
        if (std::isinf(best)) best = box.clip(0);  // only by the rounding of s
        return l1 * (std::abs(w) - std::abs(best)) + (l2 * (w + best) / 2 - dual) * (w - best);
      };
      gap += std::max(fenchel_young(s * (dual_[e] + error_[e])),
                      fenchel_young(s * (dual_[e] - error_[e])));
    }
    penalty.each_group(p_.working, [&](List members, double weight) {
      const double surplus = penalty.dual_norm(members, [&](Index e) { return beyond(e, s); });
      const double l2 = penalty.l2(members[0]) / square(penalty.scale(members[0]));
      gap += weight * penalty.norm(members, p_.w) +
             divide(square(std::max(surplus - weight, 0.0)), 2 * l2);
      for (const Index e : members) {
        gap += penalty.value(e, p_.w[e]) + s * (error_[e] * std::abs(p_.w[e]) - dual_[e] * p_.w[e]);
      }
    });
    return std::isnan(gap) ? kInfinity : std::max(gap, 0.0);
  }

  Problem& p_;
  Values dual_, error_;
  double shrinking_cost_ = kInfinity;  // `first_order` sets it, and always comes first
  mutable bool has_bounds_ = false;
};

}  // namespace jaxreg
