// Multipliers only bring D·w near to a kink. Where a row of D picks an entry, or the difference of
// two, the entries can be set to meet it exactly.
#pragma once

#include "model.hpp"

namespace jaxreg {

class Tidier {
 public:
  explicit Tidier(const Model& model)
      : m_(model), w_(model.p.w), root_(model.entries), pins_(w_.size(), std::nan("")) {}

  // Entries that add at most `negligible` to the predictions, in the units of the loss, become 0
  // too.
  Values tidied(double negligible) {
    const Prox& prox = m_.prox;
    for (const Index e : m_.entries) {
      const bool is_negligible = std::abs(w_[e]) * std::sqrt(m_.reference[e]) <= negligible;
      if (is_negligible && prox.lower[e] <= 0 && prox.upper[e] >= 0) w_[e] = 0;
    }
    // Setting some rows may push others past their bounds, so those follow.
    for (int pass = 0; pass < kPasses; ++pass) {
      bool is_changed = false;
      for (const Coupling& each : m_.couplings) is_changed |= each.is_envelope() && gather(each);
      if (!is_changed) return w_;
      set_levels();
    }
    Values steps(w_.size(), 1.0);
    prox.metric(steps);
    for (const Index e : m_.entries) steps[e] *= w_[e] != 0 || prox.is_opaque();
    return prox.block && prox.block->is_set ? prox.projection(w_, steps, m_.strength) : w_;
  }

 private:
  static constexpr int kPasses = 4;

  // The first two entries of a row.
  struct Row {
    Index count = 0;
    std::array<Index, 2> entries{};
    std::array<double, 2> values{};
  };

  Index root_of(Index e) {
    while (root_[e] != e) e = root_[e] = root_[root_[e]];
    return e;
  }

  // Notes the ties and pins of a coupling. Returns whether w misses any.
  bool gather(const Coupling& coupling) {
    std::vector<Row> rows(coupling.map.rows);
    for (const Index e : m_.entries) {
      coupling.map.each(e, [&](Index i, double value) {
        Row& row = rows[i];
        if (row.count++ >= 2) return;
        row.entries[row.count - 1] = e;
        row.values[row.count - 1] = value;
      });
    }
    const Values image = coupling.image_of(w_);
    const Prox& prox = coupling.term.prox;
    bool is_missed = false;
    for (Index i = 0; i < coupling.map.rows; ++i) {
      const auto& [count, entries, values] = rows[i];
      const bool is_held = coupling.response.face.is_held(i);
      const double z =
          is_held ? coupling.response.z[i] : std::clamp(image[i], prox.lower[i], prox.upper[i]);
      if (!is_held && z == image[i]) continue;
      const double target = z - coupling.term.constant[i];
      if (count == 1) {
        pins_[entries[0]] = target / values[0] + 0.0;
      } else if (count == 2 && target == 0 && values[0] == -values[1]) {
        root_[root_of(entries[0])] = root_of(entries[1]);
      } else {
        continue;
      }
      is_missed |= z != image[i];
    }
    return is_missed;
  }

  // Tied entries take a pin, or else a zero or a bound that one of them has, or else their mean.
  void set_levels() {
    const Prox& prox = m_.prox;
    Values sums(w_.size(), 0.0), weights = sums, levels(w_.size(), std::nan(""));
    for (const Index e : m_.entries) {
      const Index root = root_of(e);
      sums[root] += m_.reference[e] * (w_[e] - w_[root]);
      weights[root] += m_.reference[e];
      const bool is_held = w_[e] == 0 || w_[e] == prox.lower[e] || w_[e] == prox.upper[e];
      if (!std::isnan(pins_[e])) levels[root] = pins_[e];
      if (is_held && std::isnan(levels[root])) levels[root] = w_[e];
    }
    for (const Index e : m_.entries) {
      if (root_[e] == e && std::isnan(levels[e])) levels[e] = w_[e] + sums[e] / weights[e];
    }
    for (const Index e : m_.entries)
      w_[e] = std::clamp(levels[root_of(e)], prox.lower[e], prox.upper[e]);
  }

  const Model& m_;
  Values w_;
  Indices root_;  // of each entry's set of ties
  Values pins_;
};

}  // namespace jaxreg
