// The objective in two parts: what has a prox, and the rest, which is smooth.
// The latter is the loss, the L2 terms and tapers, and the couplings.
#pragma once

#include <deque>

#include "coupling.hpp"
#include "loss_hessian.hpp"

namespace jaxreg {

class Model {
 public:
  Model(const Setting& setting, const Structure& structure)
      : p(setting.problem),
        loss(p, setting.shares_hessian),
        entries(all_entries(p.size())),
        evaluate_(setting.evaluate),
        terms_(setting.terms, setting.scale, p.outputs, p.size()) {
    const Index coefficients = std::ssize(setting.scale) * p.outputs;
    prox.block = structure.block;
    prox.weight = structure.weight;
    for (const Index e : entries)
      prox.scale.push_back(e < coefficients ? setting.scale[e / p.outputs] : 1);
    prox.is_scaled = std::ranges::any_of(prox.scale, [](double scale) { return scale != 1; });
    for (const Composed& term : structure.terms) couplings.emplace_back(term, prox.scale);
    for (const Index e : entries) {
      // The problem pins a column that the loss ignores, but the penalty may have a use for it.
      bool is_needed = e < prox.covered() && !prox.block->keeps_zeros;
      for (const Coupling& each : couplings)
        each.map.each(e, [&](Index /*row*/, double /*value*/) { is_needed = true; });
      const auto bounds = (is_needed ? terms_ : p.penalty).bounds(e);
      prox.l1.push_back(terms_.l1(e, 0));
      prox.lower.push_back(bounds.lower);
      prox.upper.push_back(bounds.upper);
    }
    p.set.begin(p.penalty, p.w, p.outputs, -1);  // so that every gradient is whole
  }

  void set_strength(const Strength& to) {
    strength = to;
    terms_.lam = to.smooth;
  }
  bool has_envelopes() const {
    return p.loss.is_kinked || std::ranges::any_of(couplings, &Coupling::is_envelope);
  }

  // At the problem's w.
  void evaluate() {
    evaluate_();
    respond();
  }
  void respond() {
    for (Coupling& each : couplings) {
      each.image = each.image_of(p.w);
      each.respond(Values(each.map.rows, 0.0));
    }
  }

  // The L2 terms and tapers of one entry.
  double ridge(Index e) const { return terms_.l2(e); }
  double ridge_value(Index e, double w) const {
    return terms_.value(e, w) - terms_.l1(e, 0) * std::abs(w);
  }
  double ridge_slope(Index e, double w) const {
    return terms_.l2(e) * w + sign(w) * (terms_.l1(e, w) - terms_.l1(e, 0));
  }
  double ridge_value(const Values& w) const {
    double total = 0;
    for (Index e = 0; e < p.size() && has_ridge(); ++e) total += ridge_value(e, w[e]);
    return total;
  }
  bool has_ridge() const { return terms_.has_ridge || !terms_.is_convex(); }

  // The gradient of the smooth part, at the couplings' last responses.
  Values gradient() const {
    Values total = p.g;
    for (Index e = 0; e < p.size() && has_ridge(); ++e) total[e] += ridge_slope(e, p.w[e]);
    for (const Coupling& each : couplings) {
      for (const Index e : entries) total[e] += each.map.column_dot(e, each.slope);
    }
    return total;
  }
  double prox_value(const Values& w) const {
    return strength.lam > 0 ? strength.lam * prox.cost(w) : 0;
  }
  // The whole penalty, with no envelopes. Sets count 0.
  double penalty() const {
    double total = prox_value(p.w) + ridge_value(p.w);
    for (const Coupling& each : couplings) {
      const double cost = each.cost(each.image);  // a user's may be infinite beside its domain
      total += std::isinf(cost) && each.is_envelope() ? each.cost(each.response.z) : cost;
    }
    return total;
  }
  // The objective above the loss's infimum, or the rounding of an exact fit.
  double size() const {
    const double epsilon = p.is_single ? std::numeric_limits<float>::epsilon() : kEpsilon;
    return std::max({p.excess() + std::abs(penalty()) - p.value_rounding(), epsilon * p.null_excess,
                     kEpsilon * p.sums.size, kLeastSquares});
  }

  // Sets `reference`, from the loss's exact curvature on `exact` and its mean curvature elsewhere.
  void measure_curvature(List exact) {
    loss.renew();
    const double outputs = double(p.outputs);
    double second = p.sums.curvature / outputs;
    if (p.loss.may_be_flat) second = divide(p.sums.slope_squares, p.excess() * outputs);
    if (p.loss.may_be_flat && !(second > kEpsilon * p.sums.steepest && second < kInfinity))
      second = p.loss.is_kinked ? divide(1, p.null_excess) : 1;
    if (p.loss.is_kinked) second = std::min(second, 1 / p.width);
    reference.resize(p.size());
    for (const Index e : entries) reference[e] = second * square(p.norms[e]);
    diagonal = reference;
    for (const Index e : p.loss.is_quadratic ? List() : exact) {
      diagonal[e] = loss.diagonal(e);
      if (!p.loss.may_be_flat) reference[e] = diagonal[e];
    }
    double logs = 0, count = 0;
    for (const Index e : entries) {
      reference[e] += ridge(e);
      count += reference[e] > 0;
    }
    for (Index e = 0; e < p.size() && count < double(p.size()); ++e)
      logs += reference[e] > 0 ? std::log(reference[e]) : 0;
    for (double& each : reference) each = each > 0 ? each : std::exp(divide(logs, count));
  }

  // Down the loss's gradient, in each entry's own units.
  Values steepest_move() const {
    Values move(p.size());
    for (const Index e : entries) move[e] = -p.g[e] / reference[e];
    return move;
  }

  // Sets `diagonal` and `steps`, with `damping` times the reference added to the Hessian.
  void expand(double damping) {
    added.resize(p.size());
    for (const Index e : entries) {
      added[e] = ridge(e) + kLeastDamping * diagonal[e] + (damping + 1e-20) * reference[e];
      diagonal[e] += added[e];
    }
    for (const Coupling& each : couplings) {
      const Values curvature = each.curvature();
      for (const Index e : entries)
        each.map.each(e,
                      [&](Index i, double value) { diagonal[e] += square(value) * curvature[i]; });
    }
    steps.resize(p.size());
    // A column that no row bends yet would take an endless step.
    for (const Index e : entries) steps[e] = 1 / std::max(diagonal[e], 1e-3 * reference[e]);
    prox.metric(steps);
  }

  // out[to] = the smooth part's Hessian times v, which is 0 outside `from`.
  void multiply(List from, const Values& v, List to, Values& out) {
    loss.multiply(from, v, to, out);
    for (const Index e : from) out[e] += added[e] * v[e];
    for (const Coupling& each : couplings) add_product(each, from, v, to, out);
  }
  static void add_product(const Coupling& coupling, List from, const Values& v, List to,
                          Values& out) {
    const Values bent = coupling.stiffen(coupling.map.times(from, v));
    for (const Index e : to) out[e] += coupling.map.column_dot(e, bent);
  }

  Problem& p;
  LossHessian loss;
  Prox prox;
  std::deque<Coupling> couplings;
  Strength strength;
  const Indices entries;

  Values reference;  // a typical curvature of the loss in each entry, which gives it its units
  Values diagonal;   // of the Hessian
  Values added;      // to the loss's Hessian: the L2 terms, and the damping
  Values steps;      // for the prox: about the inverse of the diagonal

 private:
  static constexpr double kLeastDamping = 1e-14;  // above the rounding of a stored Hessian

  std::function<void()> evaluate_;
  Penalty terms_;
};

}  // namespace jaxreg
