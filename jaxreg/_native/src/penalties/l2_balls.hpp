// ‖group‖₂ ≤ radius, for each of some disjoint groups.
#pragma once

#include "block.hpp"

namespace jaxreg {

class L2Balls final : public Block {
 public:
  L2Balls(List groups, Bound radius)
      : Block(std::ssize(groups)), members_(members_of(groups)), radius_(radius) {
    is_set = true;
  }

  void prox(Span x, View steps, const Strength& strength, Face& face) const override {
    const double radius = radius_.at(strength);
    for (const Indices& members : members_) {
      if (radius == 0) {
        for (const Index e : members) {
          x[e] = 0;
          face.leader[e] = Face::kHeld;
        }
      } else if (norm_over(members, x) > radius) {
        onto_surface(members, radius, x, steps, face);
      }
    }
  }

  double multiplier(View x, View slope, const Strength& strength) const override {
    const double squares = dot(x.data(), x.data(), size);
    if (!radius_.binds(std::sqrt(squares), strength)) return 0;
    if (squares == 0) return dot(slope.data(), slope.data(), size) > 0 ? kInfinity : 0;
    return std::max(-dot(x.data(), slope.data(), size) / squares, 0.0);
  }

 private:
  static constexpr int kMostRootSteps = 100;  // they usually end within ten

  // The projection is x/(1 + step·μ). Newton's method on the inverse of its norm finds μ, from
  // below (Moré and Sorensen, 1983).
  static void onto_surface(List members, double radius, Span x, View steps, Face& face) {
    double mu = 0, fall = 0;  // the latter is −½ of the derivative of the squared norm
    for (int round = 0; round < kMostRootSteps; ++round) {
      double squares = 0;
      fall = 0;
      for (const Index e : members) {
        const double kept = 1 / (1 + steps[e] * mu), term = square(x[e] * kept / radius);
        squares += term;
        fall += term * steps[e] * kept;
      }
      const double next = mu + divide((std::sqrt(squares) - 1) * squares, fall);
      if (!(next > mu)) break;
      mu = next;
    }
    for (const Index e : members) {
      const double kept = 1 / (1 + steps[e] * mu);
      x[e] *= kept;
      face.add_curved(e, kept, kept * std::sqrt(steps[e]) * x[e] / radius);
    }
    face.close(-divide(1, fall));
  }

  std::vector<Indices> members_;
  Bound radius_;
};

}  // namespace jaxreg
