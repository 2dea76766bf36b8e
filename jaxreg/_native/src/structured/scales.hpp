// The scales of λ under any penalty. The null model x₀ is the solution from λmax up. For any other
// x,
//
//     λmax ≥ −∇f(x₀)·(x − x₀) / (Ω(x) − Ω(x₀)),
//
// and the solution at that bound gives an x with a better one (Dinkelbach, 1967). Where the penalty
// has a prox, a proximal gradient step from x₀ serves in place of that solution.
#pragma once

#include "solver.hpp"

namespace jaxreg {

class ScaleSearch {
 public:
  explicit ScaleSearch(Solver& solver) : solver_(solver), m_(solver.model), p_(m_.p) {}

  Scales scales() {
    m_.set_strength({1, 0, 1});
    m_.measure_curvature(List());
    const Values move = m_.steepest_move();
    const double typical = cost(move), stiff = stiff_lam();
    if (!(typical > 0 && typical < kInfinity)) return {0, stiff};
    double lam = -dot(p_.g, move) / typical, least = kInfinity;
    const double scale = std::max(p_.null_excess, kLeastSquares);
    // Constraints may keep the cost above 0. It then comes to dwarf the loss.
    for (int rise = 0; rise < kMostRises; ++rise) {
      least = solve(lam *= kRise);
      if (least <= kNegligible * typical || lam * least > 1e3 * scale) break;
    }
    const bool has_couplings = std::ranges::any_of(m_.couplings, &Coupling::is_envelope);
    return {has_couplings ? by_solves(lam, least) : by_proxes(least), stiff};
  }

 private:
  static constexpr int kMostRises = 14, kMostFalls = 12, kMostBounds = 60;
  static constexpr double kRise = 30, kFall = 10, kNegligible = 1e-13;
  static constexpr double kTolerance = 1e-10;
  static constexpr double kMargin = 1e-4;  // at λmax itself the multipliers leave inexact zeros

  // Of the terms that are not smooth, at λ = 1.
  double cost(const Values& w) const {
    double total = m_.prox.cost(w);
    for (const Coupling& each : m_.couplings)
      total += each.is_envelope() ? each.term.prox.cost(each.image_of(w)) : 0;
    return total;
  }

  // Smooth terms never stop shrinking, so they are left out. Returns the cost, with exact zeros.
  double solve(double lam) {
    solver_.solve({lam, 0, 1}, kTolerance);
    double total = m_.prox.cost(p_.w);
    for (const Coupling& each : m_.couplings)
      total += each.is_envelope() ? each.term.prox.cost(each.response.z) : 0;
    return total;
  }

  double by_proxes(double least) {
    const Values null = p_.w;
    Values steps = m_.reference, argument = null;
    for (double& step : steps) step = 1e3 / step;  // so that the rounding of x₀ is slight
    m_.prox.metric(steps);
    for (const Index e : m_.entries) argument[e] -= steps[e] * p_.g[e];
    double lam = 0, first = 0;
    Response response;
    for (int round = 0; round < kMostBounds; ++round) {
      m_.prox.apply(argument, steps, {lam, 0, 1}, response);
      const double rise = m_.prox.cost(response.z) - least;
      first = std::max(first, rise);
      if (!(rise > kNegligible * (first + least))) break;
      axpy(-1, null, response.z);
      lam = std::max(lam, -dot(p_.g, response.z) / rise) * (1 + 1e-12);
    }
    return p_.loss.is_kinked ? lam * (1 + kMargin) : lam;
  }

  double by_solves(double lam, double least) {
    const Values null = p_.w, gradient = p_.g;
    const double loss = p_.exact_loss();
    double cost = 0;
    auto differs = [&] {
      cost = solve(lam);
      return cost > least && loss - p_.exact_loss() > 10 * kTolerance * p_.null_excess;
    };
    int falls = 0;
    do {
      if (++falls > kMostFalls) return 0;
      lam /= kFall;
    } while (!differs());
    for (int round = 0; round < kMostBounds; ++round) {
      const double gain =
          p_.loss.is_kinked ? loss - p_.exact_loss() : dot(gradient, null) - dot(gradient, p_.w);
      lam = std::max(lam, gain / (cost - least)) * (1 + kMargin);
      if (!differs()) break;
    }
    return lam;
  }

  // The smooth terms count as a ridge of their mean curvature.
  double stiff_lam() {
    m_.set_strength({1, 1, 1});
    const Index count = std::ssize(p_.centre) * p_.outputs;
    Values signs(p_.size(), 0.0), product = signs;
    for (Index e = 0; e < count; ++e) signs[e] = sign(scatter(e)) / m_.prox.scale[e];
    for (Coupling& each : m_.couplings) {
      if (each.is_envelope()) continue;
      each.open(m_.strength, m_.reference, 1);
      each.image = each.image_of(p_.w);
      each.respond(Values(each.map.rows, 0.0));
      Model::add_product(each, m_.entries, signs, m_.entries, product);
    }
    const double mean = dot(signs, product) / double(count);
    double freedom = 0;
    for (Index e = 0; e < count; ++e)
      freedom += divide(square(p_.norms[e]), m_.ridge(e) + mean * square(m_.prox.scale[e]));
    return jaxreg::stiff_lam(p_, freedom);
  }

  Solver& solver_;
  Model& m_;
  Problem& p_;
};

}  // namespace jaxreg
