// Σₖ weightsₖ·(the k-th largest |x|). Its prox is an isotonic regression (Bogdan and others, 2015).
#pragma once

#include "block.hpp"

namespace jaxreg {

class Slope final : public Block {
 public:
  explicit Slope(View weights)
      : Block(std::ssize(weights)), weights_(weights.begin(), weights.end()) {
    selects = true;
  }

  double value(View x) const override {
    double total = 0;
    for (size_t k = 0; const auto& [magnitude, e] : ranked(x, 0))
      total += weights_[k++] * magnitude;
    return total;
  }

  void metric(Span steps) const override { equalize(steps, all_entries(size)); }

  void prox(Span x, View steps, const Strength& strength, Face& face) const override {
    const double threshold = strength.lam * std::ranges::max(steps);
    const Index count = size - std::ranges::count(x, 0.0);
    const auto order = ranked(x, threshold * weights_[std::max<Index>(count - 1, 0)]);
    std::vector<Pool> pools;
    for (size_t k = 0; k < order.size(); ++k) {
      Pool pool{order[k].first - threshold * weights_[k], k, k + 1};
      for (; !pools.empty() && pools.back().level() < pool.level(); pools.pop_back()) {
        pool.total += pools.back().total;
        pool.begin = pools.back().begin;
      }
      pools.push_back(pool);
    }
    for (const auto& [magnitude, e] : order) face.side[e] = sign(x[e]);
    std::ranges::fill(x, 0.0);
    std::fill_n(face.leader.begin(), size, Face::kHeld);
    for (const Pool& pool : pools) {
      for (size_t k = pool.begin; k < pool.end && pool.total > 0; ++k) {
        const Index e = order[k].second;
        x[e] = face.side[e] * pool.level();
        face.leader[e] = order[pool.begin].second;
      }
    }
  }

 private:
  // Neighbours in rank that end with one size.
  struct Pool {
    double total;
    size_t begin, end;
    double level() const { return total / double(end - begin); }
  };

  // The sizes above `least`, from the largest down, with their entries.
  static std::vector<std::pair<double, Index>> ranked(View x, double least) {
    std::vector<std::pair<double, Index>> order;
    for (Index e = 0; e < std::ssize(x); ++e) {
      if (std::abs(x[e]) > least) order.emplace_back(std::abs(x[e]), e);
    }
    std::ranges::sort(order, std::greater(), &std::pair<double, Index>::first);
    return order;
  }

  Values weights_;
};

}  // namespace jaxreg
