// x ≥ 0 and Σx = total; and the ball ‖x‖₁ ≤ radius, whose surface is such a simplex of the sizes.
#pragma once

#include "block.hpp"

namespace jaxreg {

// x ← max(x − step·μ, 0), with the μ that makes it sum to `total` (Michelot, 1986).
inline void onto_simplex(Span x, View steps, double total, Face& face) {
  Indices support;
  double top = -kInfinity;  // μ is measured from here, so that a tiny total is not rounded away
  for (Index e = 0; e < std::ssize(x); ++e) {
    face.leader[e] = Face::kHeld;
    if (steps[e] == 0) continue;
    support.push_back(e);
    top = std::max(top, x[e] / steps[e]);
  }
  Values below(x.size());
  for (const Index e : support) below[e] = std::min(x[e] / steps[e] - top, 0.0);
  double mu = 0, weight = 0;
  do {
    double sum = 0;
    weight = 0;
    for (const Index e : support) {
      sum += steps[e] * below[e];
      weight += steps[e];
    }
    mu = divide(sum - total, weight);
  } while (std::erase_if(support, [&](Index e) { return below[e] <= mu; }) > 0);

  // Where x is already near the simplex, this way keeps more digits.
  double excess = -total;
  for (const Index e : support) excess += x[e];
  const bool is_near = std::abs(excess) < total;
  Values z(x.size(), 0.0);
  for (const Index e : support) {
    z[e] = std::max(is_near ? x[e] - excess * steps[e] / weight : steps[e] * (below[e] - mu), 0.0);
    face.leader[e] = e;
    face.add_curved(e, 1, face.side[e] * std::sqrt(steps[e]));
  }
  face.close(-divide(1, weight));
  std::ranges::copy(z, x.begin());
}

class Simplex final : public Block {
 public:
  Simplex(Index size, Bound total) : Block(size), total_(total) {
    is_set = selects = true;
    keeps_zeros = false;
  }

  void prox(Span x, View steps, const Strength& strength, Face& face) const override {
    onto_simplex(x, steps, total_.at(strength), face);
  }

 private:
  Bound total_;
};

class L1Ball final : public Block {
 public:
  L1Ball(Index size, Bound radius) : Block(size), radius_(radius) { is_set = selects = true; }

  void prox(Span x, View steps, const Strength& strength, Face& face) const override {
    const double radius = radius_.at(strength);
    if (norm(x) <= radius && radius > 0) return;
    for (Index e = 0; e < size; ++e) {
      face.side[e] = std::copysign(1.0, x[e]);
      x[e] = std::abs(x[e]);
    }
    onto_simplex(x, steps, radius, face);
    for (Index e = 0; e < size; ++e) x[e] = x[e] * std::exchange(face.side[e], 1.0) + 0.0;
  }

  double multiplier(View x, View slope, const Strength& strength) const override {
    const auto [least, most] = std::ranges::minmax(slope);
    return radius_.binds(norm(x), strength) ? std::max(-least, most) : 0;
  }

 private:
  static double norm(View x) {
    double total = 0;
    for (const double entry : x) total += std::abs(entry);
    return total;
  }

  Bound radius_;
};

}  // namespace jaxreg
