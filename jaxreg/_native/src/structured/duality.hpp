// The duality gap under any penalty, whose conjugate comes from its prox: if y is a subgradient at
// z, then h*(y) = y·z − h(z). With the rows' slopes after a step d, those make a dual point if
//
//     g + H·d + Σ Dᵀy = 0,
//
// which is the equation of the subproblem. The gap is then at most 2·dᵀHd, plus each term's
// h(image) + h*(y) − y·image. The equation must hold to within the rounding of the gradient.
#pragma once

#include "subproblem.hpp"

namespace jaxreg {

class Duality {
 public:
  Duality(Model& model, Subproblem& subproblem) : m_(model), p_(model.p), sub_(subproblem) {}

  // The gap at the problem's point, which must be expanded with no damping; or infinity.
  double gap() {
    const double allowed = kMargin * kEpsilon * std::sqrt(2 * m_.size());
    Iterate at{p_.w, Values(p_.size(), 0.0), {}};
    Values change = at.move;  // the loss's Hessian times d
    for (Coupling& each : m_.couplings) each.soften();
    for (int round = 0; round < kMostRounds; ++round) {
      for (Coupling& each : m_.couplings) each.respond(each.times(at.move));
      at.gradient = m_.gradient();
      for (const Index e : m_.entries) at.gradient[e] += change[e] + m_.ridge(e) * at.move[e];
      const Values noise = rounding();
      const double error = sub_.begin(at, noise, allowed / 2);
      if (error <= allowed) return gap_at(at, change, noise);
      if (std::isinf(error)) break;
      sub_.solve(allowed / 2);
      at = sub_.at;
      m_.loss.multiply(m_.entries, at.move, m_.entries, change);
    }
    return kInfinity;
  }

  // What the envelopes alone put into the gap.
  double envelopes_gap() const {
    double total = p_.sums.gap;
    for (const Coupling& each : m_.couplings)
      total += each.is_envelope() ? each.gap(each.image) : 0;
    return total;
  }

  // How far the blocks' envelopes are from their terms, beyond rounding, in the units of the loss.
  double separation() const {
    double worst = 0;
    for (const Coupling& each : m_.couplings) {
      if (each.term.prox.block) worst = std::max(worst, each.separation());
    }
    return worst;
  }

  // How far the constraints are from holding, as a share of their own terms.
  double infeasibility() const {
    Values natural(p_.size());  // how far each entry is in doubt, over ε
    double size = std::sqrt(2 * m_.size());
    for (const Index e : m_.entries)
      size = std::max(size, std::abs(p_.w[e]) * std::sqrt(m_.reference[e]));
    for (const Index e : m_.entries) natural[e] = size / std::sqrt(m_.reference[e]);
    const double most = largest(p_.w);
    for (double& each : natural) each = most > 0 ? std::min(each, most) : each;
    double worst = 0;
    for (const Coupling& each : m_.couplings) {
      const Values misses = each.outside(each.image), doubts = each.sizes_of(natural);
      const Values sizes = each.sizes_of(p_.w);
      const double shared = each.term.prox.block ? largest(sizes) : 0;
      for (Index i = 0; i < each.map.rows; ++i) {
        const double miss = std::abs(misses[i]) - kMargin * kEpsilon * doubts[i];
        if (miss > 0) worst = std::max(worst, miss / std::max({sizes[i], shared, miss}));
      }
    }
    return worst;
  }

  // Whether the misses of the constraints combine into one that no point can meet (Farkas's lemma).
  bool is_refuted() const {
    Values normal(p_.size(), 0.0), sizes = normal;
    for (const Coupling& each : m_.couplings) {
      const Values misses = each.outside(each.image);
      for (Index e = 0; e < p_.size() && each.is_envelope(); ++e) {
        each.map.each(e, [&](Index i, double value) {
          normal[e] += value * misses[i] / each.step(i);
          sizes[e] += std::abs(value * misses[i] / each.step(i));
        });
      }
    }
    // No step along that normal can be taken within the other sets.
    double strongest = 0, reach = std::sqrt(2 * m_.size());
    Values steps(p_.size()), argument = p_.w;
    for (const Index e : m_.entries) steps[e] = 1 / m_.reference[e];
    m_.prox.metric(steps);
    for (const Index e : m_.entries) {
      strongest = std::max(strongest, sizes[e] * std::sqrt(steps[e]));
      reach = std::max(reach, std::abs(p_.w[e]) / std::sqrt(steps[e]));
    }
    for (const Index e : m_.entries) argument[e] -= divide(reach, strongest) * steps[e] * normal[e];
    const Values moved = m_.prox.projection(argument, steps, m_.strength);
    return std::ranges::all_of(m_.entries, [&](Index e) {
      const double own = divide(reach, strongest) * steps[e] * sizes[e];
      return std::abs(moved[e] - p_.w[e]) <=
             kParallel * own + kMargin * kEpsilon * reach * std::sqrt(steps[e]);
    });
  }

 private:
  static constexpr int kMostRounds = 6;
  static constexpr double kMargin = 16;      // rounding errors, within which an equation is met
  static constexpr double kParallel = 1e-9;  // constraints at a smaller angle count as parallel

  // The rounding error in each entry of the gradient.
  Values rounding() const {
    Values noise(p_.size());
    for (const Index e : m_.entries) noise[e] = 2 * kEpsilon * std::abs(p_.g[e]);
    for (const Coupling& each : m_.couplings) {
      const Values errors = each.errors();
      for (const Index e : m_.entries)
        each.map.each(e,
                      [&](Index i, double value) { noise[e] += 2 * std::abs(value) * errors[i]; });
    }
    if (!m_.loss.exact().has_rows()) {
      for (const Index e : m_.entries) noise[e] += p_.rounding() * p_.norms[e];
    }
    return noise;
  }

  double gap_at(const Iterate& at, const Values& change, const Values& noise) {
    if (!p_.loss.is_quadratic && largest(at.move) > 0) {
      m_.loss.set(m_.entries, at.move);
      if (!p_.keeps_curvature(m_.loss.exact())) return kInfinity;
    }
    const Values& z = sub_.response.z;
    double energy = std::abs(dot(at.move, change)), own = m_.prox_value(p_.w) - m_.prox_value(z);
    double errors = 0;
    for (const Index e : sub_.working) {
      energy += m_.added[e] * square(at.move[e]);
      own -= (sub_.misses[e] - at.gradient[e]) * (p_.w[e] - z[e]);
      const double of_product = p_.probed ? p_.probed->errors[e / p_.outputs] * p_.slope() : 0;
      errors += square(noise[e] + of_product) / m_.reference[e];
    }
    double total = 2 * energy + std::abs(own) + errors + p_.sums.gap;
    for (const Coupling& each : m_.couplings) total += each.gap(each.image);
    // A Gram matrix cannot see a curvature below ε, along which its gradient's rounding may lie.
    if (!m_.loss.exact().has_rows()) total += 8 * square(p_.rounding()) / kEpsilon;
    return std::isnan(total) ? kInfinity : total;
  }

  Model& m_;
  Problem& p_;
  Subproblem& sub_;
};

}  // namespace jaxreg
