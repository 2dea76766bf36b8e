// Σ weight·‖group‖₂ over disjoint groups.
#pragma once

#include "block.hpp"

namespace jaxreg {

class GroupNorms final : public Block {
 public:
  GroupNorms(List groups, View weights)
      : Block(std::ssize(groups)),
        members_(members_of(groups)),
        weights_(weights.begin(), weights.end()) {}

  double value(View x) const override {
    double total = 0;
    for (size_t k = 0; k < members_.size(); ++k) total += weights_[k] * norm_over(members_[k], x);
    return total;
  }

  void metric(Span steps) const override {
    for (const Indices& members : members_) equalize(steps, members);
  }

  void prox(Span x, View steps, const Strength& strength, Face& face) const override {
    for (size_t k = 0; k < members_.size(); ++k) {
      double threshold = 0;
      for (const Index e : members_[k])
        threshold = std::max(threshold, strength.lam * weights_[k] * steps[e]);
      if (threshold == 0) continue;
      const double norm = norm_over(members_[k], x);
      for (const Index e : members_[k]) {
        if (norm <= threshold) {
          x[e] = 0;
          face.leader[e] = Face::kHeld;
        } else {
          face.add_curved(e, 1 - threshold / norm, x[e] / norm);
          x[e] -= threshold * (x[e] / norm);
        }
      }
      if (norm > threshold) face.close(threshold / norm);
    }
  }

 private:
  std::vector<Indices> members_;
  Values weights_;
};

}  // namespace jaxreg
