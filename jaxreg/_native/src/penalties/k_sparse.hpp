// At most k entries are not 0.
#pragma once

#include "block.hpp"

namespace jaxreg {

class KSparse final : public Block {
 public:
  KSparse(Index size, Bound k) : Block(size), k_(k) {
    is_set = true;
    is_convex = false;
  }

  void prox(Span x, View steps, const Strength& strength, Face& face) const override {
    constexpr double kSlack = 1e-3;  // a sweep multiplies k, and may round it down
    const auto k = Index(std::min(k_.at(strength) + kSlack, double(size)));
    Indices order = all_entries(size);
    std::ranges::nth_element(order, order.begin() + k, std::greater(), [&](Index e) {
      const double worth = divide(square(x[e]), steps[e]);
      return std::pair(std::isnan(worth) ? kInfinity : worth, steps[e] > 0 ? -e : -size);
    });
    for (const Index e : List(order).subspan(k)) {
      x[e] = 0;
      face.leader[e] = Face::kHeld;
    }
  }

 private:
  Bound k_;
};

}  // namespace jaxreg
