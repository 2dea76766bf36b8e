// One step, from the point that it leaves to the problem's w, and how much of it to take.
#pragma once

#include "problem.hpp"

namespace jaxreg {

class LineSearch {
 public:
  explicit LineSearch(Problem& problem) : w(problem.w), g(problem.g), p_(problem) {}

  // Notes the present point, before w is moved.
  void remember() {
    for (const Index e : p_.working) w[e] = p_.w[e], g[e] = p_.g[e];
    cost_ = p_.penalty.value(p_.working, p_.w);
    value_ = p_.sums.value + cost_;
    // Rounding in the rows' losses, and in z, must not veto the last steps.
    allowance_ = 64 * kEpsilon * (p_.sums.size + cost_) + 4 * kEpsilon * p_.slope() * p_.terms +
                 2 * p_.value_rounding();
  }
  // After w has been moved, and before it is evaluated.
  void set_out() {
    promised_ = p_.penalty.value(p_.working, p_.w) - cost_ + slope_along(g);
    length = 1;
    p_.begin_step();
  }

  bool is_sufficient(double value, double share = 1) const {
    return value <= value_ + 1e-4 * share * std::min(promised_, 0.0) + allowance_;
  }
  bool has_gained(double value) const { return value_ - value > allowance_; }
  bool is_flat(double value) const {
    return value_ - value < 4e-11 * std::max(p_.null_excess, p_.sums.size);
  }

  // Whether the step went far on a flat objective, by entries that cost nothing.
  bool drifts(double value) const { return is_flat(value) && is_free() && p_.stepped_far(); }
  // Columns that put a Cox model's events in order spread z too far before the objective is flat.
  bool runs_out_of_range() const {
    return p_.excess() < 0.1 * p_.null_excess && is_free() && p_.nears_underflow();
  }

  // Armijo's backtracking. Under a loss with flat parts, bisection then finds the minimum, since
  // that is where a row enters its curved part.
  void shorten() {
    const double first = slope_along(g), curvature = slope_along(p_.g) - first;
    const Values zeros(p_.size(), 0.0);
    Values point = w, slopes = g;
    auto at = [&](double t) {
      for (const Index e : p_.working) point[e] = partway(e, t);
      const Section loss =
          p_.loss.is_quadratic
              ? Section{value_ - cost_ + t * (first + t * curvature / 2), first + t * curvature}
              : p_.along_step(t);
      p_.penalty.violations(p_.working, point, zeros, slopes);
      return Section{loss.value + p_.penalty.value(p_.working, point),
                     loss.slope + slope_along(slopes)};
    };
    double low = 0.5;
    while (low > 1e-30 && !is_sufficient(at(low).value, low)) low /= low > 1e-3 ? 2 : 8;
    length = low > 1e-30 ? low : 0;
    if (p_.loss.may_be_flat && length > 0) {
      double high = std::min(8 * low, 1.0);
      low /= 1024;
      for (int halving = 0; halving < 20; ++halving) {
        const double middle = std::sqrt(low * high);
        (at(middle).slope > 0 ? high : low) = middle;
      }
      if (is_sufficient(at(high).value, high)) length = std::min(high, 0.999);
    }
    for (const Index e : p_.working) p_.w[e] = length > 0 ? partway(e, length) : w[e];
  }

  Values w, g;  // where the step began
  double length = 1;

 private:
  bool is_free() const {
    double free = 0, whole = 0;
    for (const Index e : p_.working) {
      const double move = p_.w[e] - w[e], size = p_.norms[e] * std::abs(move);
      whole += size;
      if (p_.penalty.is_free(e, p_.w[e], move)) free += size;
    }
    return free > 0.99 * whole && whole > 1e-6;
  }
  double partway(Index e, double t) const {
    return p_.penalty.bounds(e).clip(w[e] + t * (p_.w[e] - w[e]));
  }
  double slope_along(const Values& gradient) const {
    double slope = 0;
    for (const Index e : p_.working) slope += gradient[e] * (p_.w[e] - w[e]);
    return slope;
  }

  Problem& p_;
  double value_ = 0, cost_ = 0, allowance_ = 0, promised_ = 0;
};

}  // namespace jaxreg
