// A term h(D·w + c) in one problem, as a smooth function of w.
//
// Where h has only a prox, that function is an envelope: the least h(z) + ‖image + t·u − z‖²/(2t)
// over z, for steps t and multipliers u. Its slope y is a subgradient of h at z. Moving u to y
// again and again brings z to the image (the method of multipliers; Rockafellar, 1976).
#pragma once

#include "structure.hpp"

namespace jaxreg {

class Coupling {
 public:
  // `scale` has an entry for each column of D.
  Coupling(const Composed& term, const Values& scale)
      : term(term),
        map(term.map),
        slope(map.rows, 0.0),
        entries_(all_entries(map.columns())),
        multipliers_(slope),
        steps_(map.rows, 1.0) {
    for (Index e = 0; e < map.columns() && !term.keeps_units; ++e) {
      for (Index k = map.starts[e]; k < map.starts[e + 1]; ++k) map.values[k] *= scale[e];
    }
  }

  bool is_envelope() const { return !term.smooth; }
  Values times(const Values& v) const { return map.times(entries_, v); }
  Values image_of(const Values& w) const {
    Values found = times(w);
    axpy(1, term.constant, found);
    return found;
  }
  // For each row, the sum of the sizes of its terms.
  Values sizes_of(const Values& w) const {
    Values sizes(map.rows);
    for (Index i = 0; i < map.rows; ++i) sizes[i] = std::abs(term.constant[i]);
    for (const Index e : entries_)
      map.each(e, [&](Index i, double value) { sizes[i] += std::abs(value * w[e]); });
    return sizes;
  }

  // The term itself, times its λ. A set counts 0.
  double cost(const Values& at) const {
    Values unused;
    if (term.smooth) return strength * term.weight * term.smooth->expand(at, unused);
    return strength > 0 ? strength * term.prox.cost(at) : 0;
  }
  // How far each row is from the term's sets.
  Values outside(Values at) const {
    if (term.smooth) return Values(map.rows, 0.0);
    axpy(-1, term.prox.projection(at, steps_, strengths_), at);
    return at;
  }

  // Sets `value` and `slope` at image + shift. With short steps that sum would round away the
  // digits of the shift, so the slope does without it.
  void respond(const Values& shift) {
    point_ = image;
    if (term.smooth) {
      axpy(1, shift, point_);
      value = strength * term.weight * term.smooth->expand(point_, slope);
      for (double& each : slope) each *= strength * term.weight;
      return;
    }
    for (Index i = 0; i < map.rows; ++i) point_[i] += steps_[i] * multipliers_[i] + shift[i];
    term.prox.apply(point_, steps_, strengths_, response);
    value = cost(response.z);
    for (Index i = 0; i < map.rows; ++i) {
      const double rough = multipliers_[i] + (image[i] - response.z[i] + shift[i]) / steps_[i];
      slope[i] = term.prox.subgradient(i, rough, response, strength);
      value += steps_[i] * (square(slope[i]) - square(multipliers_[i])) / 2;
    }
  }

  // Sets `slope` for new multipliers and steps, as if the rows at their kinks were sure to stay.
  void respond_on_face() {
    if (term.smooth || term.prox.block) return respond(Values(map.rows, 0.0));
    for (Index i = 0; i < map.rows; ++i) {
      if (response.face.is_held(i))
        slope[i] = multipliers_[i] + (image[i] - response.z[i]) / steps_[i];
    }
  }

  // The second derivative of the last response, times v.
  Values stiffen(Values v) const {
    if (term.smooth) {
      v = term.smooth->times(point_, v);
      for (double& each : v) each *= strength * term.weight;
      return v;
    }
    const Face& face = response.face;
    if (!term.prox.block) {
      for (Index i = 0; i < map.rows; ++i) v[i] = face.is_held(i) ? v[i] / steps_[i] : 0;
      return v;
    }
    // Tied rows have equal steps.
    Values sums(map.rows, 0.0), counts = sums, followed = sums;
    for (Index i = 0; i < map.rows; ++i) {
      if (face.is_held(i)) continue;
      sums[face.leader[i]] += face.side[i] * v[i] / std::sqrt(steps_[i]);
      counts[face.leader[i]] += 1;
    }
    for (Index i = 0; i < map.rows; ++i) {
      if (!face.is_held(i))
        followed[i] = face.side[i] * sums[face.leader[i]] / counts[face.leader[i]];
    }
    face.apply(followed);
    for (Index i = 0; i < map.rows; ++i)
      v[i] = (v[i] - followed[i] * std::sqrt(steps_[i])) / steps_[i];
    return v;
  }
  // About its diagonal.
  Values curvature() const {
    Values each = term.smooth ? term.smooth->diagonal(point_) : response.face.stiffness();
    for (Index i = 0; i < map.rows; ++i)
      each[i] *= term.smooth ? strength * term.weight : 1 / steps_[i];
    return each;
  }

  // The rounding error of each slope.
  Values errors() const {
    Values each = term.smooth ? curvature() : Values(map.rows, 0.0);
    const double size = largest(point_);
    for (Index i = 0; i < map.rows; ++i) {
      if (term.prox.block && slope[i] != 0) each[i] = 1 / steps_[i];
      each[i] = 2 * kEpsilon * (std::abs(slope[i]) + each[i] * size);
    }
    return each;
  }

  // h(at) + h*(slope) − slope·at: the term's share of the duality gap.
  double gap(const Values& at) const {
    const Values& touching = term.smooth ? point_ : response.z;
    const double there = cost(at);
    double total = std::isinf(there) ? 0 : there - cost(touching);
    for (Index i = 0; i < map.rows; ++i) total -= slope[i] * (at[i] - touching[i]);
    return std::abs(total);
  }

  // Begins at a new λ. The loss has about the curvature `reference` in w, and its solution has
  // about the `size` √(curvature)·w.
  void open(const Strength& strengths, const Values& reference, double size) {
    const double last = std::exchange(strength, term.smooth ? strengths.smooth : strengths.lam);
    strengths_ = strengths;
    if (term.smooth) return;
    natural_.assign(map.rows, 0.0);
    for (const Index e : entries_)
      map.each(e, [&](Index i, double value) { natural_[i] += square(value) / reference[e]; });
    const double longest = largest(natural_);
    for (double& step : natural_) step = step > 0 ? step : longest > 0 ? longest : 1;
    term.prox.metric(natural_);

    // A weak penalty starts as a ridge, and not with kinks for Newton steps to find.
    Values probe(map.rows);
    for (Index i = 0; i < map.rows; ++i) probe[i] = size * std::sqrt(natural_[i]) * scatter(i);
    const double share = 10 * divide(cost(probe), double(map.rows) * square(size));
    const double first = share > 0 ? std::clamp(share, kEpsilon, 1.0) : 1;
    const bool is_equation = term.prox.lower == term.prox.upper;
    stiffness_ = is_equation ? kStiffEquation : std::max(stiffness_ / kRelaxation, first);
    if (share > 0 && last > strength) {
      for (double& u : multipliers_) u *= strength / last;
    }
    violation_ = kInfinity;
    set_steps();
  }

  // How far z is from the image, in the units of the loss; or 0, if that is only rounding.
  double separation() const {
    double distance = 0, size = 0;
    for (Index i = 0; i < map.rows; ++i) {
      const double unit = std::sqrt(natural_[i]);
      distance = std::max(distance, std::abs(image[i] - response.z[i]) / unit);
      size = std::max(size, std::abs(image[i]) / unit);
    }
    return distance > 4 * kEpsilon * size ? distance : 0;
  }

  // Moves the multipliers to the slopes, and shortens the steps if z is slow to reach the image.
  void move(bool was_easy) {
    if (term.smooth) return;
    const double violation = separation();
    const double last = std::exchange(violation_, violation);
    if (violation > kQuickFall * last && violation > 0) {
      const double most = term.prox.block ? kStiffestBlock : kStiffest;
      stiffness_ = std::min(stiffness_ * (was_easy ? 10 : 3), most);
    }
    multipliers_ = slope;
    set_steps();
  }

  // A block's slopes carry the rounding of z over the steps. Long ones make them exact.
  void soften() {
    if (!term.prox.block) return;
    multipliers_ = slope;
    const double balanced = divide(largest(image), largest(slope) * std::ranges::min(natural_));
    for (Index i = 0; i < map.rows; ++i) steps_[i] = natural_[i] * std::max(balanced, 1.0);
  }
  void set_steps() {
    steps_ = natural_;
    for (double& step : steps_) step /= stiffness_;
  }
  double step(Index i) const { return steps_[i]; }

  const Composed& term;
  Matrix map;
  double strength = 0;
  Values image, slope;
  double value = 0;
  Response response;

 private:
  static constexpr double kStiffEquation = 1e5;  // it has no kink to find, so it can start stiff
  static constexpr double kRelaxation = 100;     // of the stiffness, from one λ to the next
  static constexpr double kQuickFall = 0.02;     // of the violation, in one move
  static constexpr double kStiffest = 1e20;      // enough for fourth differences of 1,000 entries
  static constexpr double kStiffestBlock = 1e7;  // beyond this, its slopes are too rough

  Indices entries_;
  Strength strengths_;
  Values multipliers_, point_, steps_;
  Values natural_;  // the steps at which each row weighs about as much as the loss
  double stiffness_ = 0, violation_ = kInfinity;
};

}  // namespace jaxreg
