// Cox's partial likelihood (Cox, 1972). With u = weight·eᶻ, a time with d events of total weight D
// adds (D/d)·Σ log(Σ_survivors u + share·Σ_events u) − Σ_events weight·z. The d shares are all 1
// under Breslow's rule, and 1, 1 − 1/d, ..., 1/d under Efron's (1977).
#pragma once

#include <numbers>

#include "loss.hpp"
#include "risk_sets.hpp"

namespace jaxreg {

// Risks are multiplied by this, so that their squares use both halves of the exponent's range.
constexpr double kLift = 0x1p480;

// The risk sets' sums at one z.
struct Risks {
  Risks(const RiskSets& sets, bool is_efron, const double* weights, const double* z, Index length)
      : is_efron(is_efron), shifted(length), u(length), tops(sets.blocks + 1, 0), ties(sets.times) {
    // The largest z of each block is taken off, so that nothing overflows.
    Values highest(sets.blocks + 1, -kInfinity);
    for (Index i = 0; i < sets.rows; ++i) {
      const Index block = sets.block_of[i];
      if (weights[i] > 0 && z[i] > highest[block]) highest[block] = z[i], tops[block] = i;
      count += double(weights[i] > 0);
    }
    for (Index i = 0; i < length; ++i) {
      const bool counts = i < sets.rows && weights[i] > 0 && sets.block_of[i] < sets.blocks;
      shifted[i] = counts ? z[i] - highest[sets.block_of[i]] : -1000;
    }
    for (Index i = 0; i < length; i += kWidth)
      store(&u[i], load(weights + i) * (kLift * exp(load(&shifted[i]))));
    sets.gather(u.data(), sums);
    for (const Index i : sets.events) {
      Tie& tie = ties[sets.time_of(i)];
      tie.count += Index(weights[i] > 0), tie.weight += weights[i];
    }
  }

  // Calls visit(weight, share, denominator) for each logarithm at the time t.
  template <class Visit>
  [[gnu::always_inline]] void each_term(Index t, Visit visit) const {
    const auto [d, weight] = ties[t];
    const auto [survivors, events] = sums[t];
    if (d == 1 || (d > 1 && !is_efron)) return visit(weight, 1.0, survivors + events);
    for (Index left = d; left > 0; --left) {
      const double share = double(left) / double(d);
      visit(weight / double(d), share, survivors + share * events);
    }
  }

  struct Tie {
    Index count = 0;
    double weight = 0;
  };
  bool is_efron;
  double count = 0;  // of rows of positive weight
  Values shifted, u;
  Indices tops;  // each block's row of the largest z
  RiskSets::Pairs sums;
  std::vector<Tie> ties;
};

// diag(h), less a term of rank one for each logarithm.
class CoxHessian final : public CoupledRowsHessian {
 public:
  CoxHessian(const Design& design, Values curvature, const RiskSets& sets, Risks risks)
      : CoupledRowsHessian(design, std::move(curvature)),
        sets_(sets),
        u_(std::move(risks.u)),
        tops_(std::move(risks.tops)),
        forms_(sets.times),
        centred_(n_, 0.0),
        weighted_(n_, 0.0) {
    for (Index t = 0; t < sets.times; ++t) {
      risks.each_term(t, [&form = forms_[t]](double weight, double share, double denominator) {
        const double term = weight / square(denominator);
        form[0] += term, form[1] += term * share, form[2] += term * share * share;
      });
    }
  }

  double energy() override {
    multiply(dz.data(), buffer_.data());
    return std::max(dot(centred_, buffer_), 0.0);
  }

  // A move whose entries differ by δ at most leaves e^(−δ) of the curvature.
  bool is_kept_by(const RowHessian& /*far*/, const Moves& /*moves*/) const override {
    double lowest = 0, highest = 0;
    for (Index i = 0; i < sets_.rows; ++i) {
      const double move = h[i] > 0 ? dz[i] - dz[tops_[sets_.block_of[i]]] : 0;
      lowest = std::min(lowest, move), highest = std::max(highest, move);
    }
    return 2 * (highest - lowest) <= std::numbers::ln2;
  }

 private:
  // A constant within a block changes nothing. It is taken off first, so that it gives exactly 0.
  void multiply(const double* v, double* out) override {
    for (Index i = 0; i < sets_.rows; ++i) {
      centred_[i] = v[i] - v[tops_[sets_.block_of[i]]];
      weighted_[i] = u_[i] * centred_[i];
    }
    sets_.gather(weighted_.data(), pairs_);
    for (Index t = 0; t < sets_.times; ++t) {
      const auto [survivors, events] = pairs_[t];
      const auto& form = forms_[t];
      pairs_[t] = {form[0] * survivors + form[1] * events, form[1] * survivors + form[2] * events};
    }
    sets_.spread(pairs_, weighted_.data());
    for (Index i = 0; i < n_; ++i) out[i] = h[i] * centred_[i] - u_[i] * weighted_[i];
  }

  const RiskSets& sets_;
  Values u_;
  Indices tops_;
  std::vector<std::array<double, 3>> forms_;  // Σ weight·(1, share, share²)/denominator²
  Values centred_, weighted_;
  RiskSets::Pairs pairs_;
};

class Cox final : public Loss {
 public:
  Cox(RiskSets risk_sets, bool is_efron) : sets(std::move(risk_sets)), is_efron_(is_efron) {
    is_additive = false, is_shift_invariant = couples_rows = reads_whole_rows = true;
  }

  bool takes(Index rows, Index outputs) const override { return rows == sets.rows && outputs == 1; }

  // The "curvature" is each row's expected number of events, which bounds the Hessian.
  void expand(std::span<const Rows> batch) const override {
    for (const Rows& rows : batch) {
      const Risks risks(sets, is_efron_, rows.weights, rows.z, rows.count);
      RiskSets::Pairs hazards(sets.times, {0, 0});
      for (Index t = 0; t < sets.times; ++t) {
        risks.each_term(t, [&hazard = hazards[t]](double weight, double share, double denominator) {
          const double term = weight / denominator;
          hazard.survivors += term, hazard.events += term * share;
        });
      }
      Values expected(rows.count, 0.0), observed(expected), values(expected);
      sets.spread(hazards, expected.data());
      const Values logs = mean_logs(risks);
      for (const Index i : sets.events)
        observed[i] = 1, values[i] = logs[sets.time_of(i)] - risks.shifted[i];
      Tally tally(rows);
      for (Index i = 0; i < rows.count; i += kWidth) {
        const Vec mean = load(&expected[i]) * load(&risks.u[i]) / load(rows.weights + i);
        tally.add(i, 0, Expansion{load(&values[i]), mean - load(&observed[i]), mean});
      }
      tally.finish();
    }
  }

  std::unique_ptr<RowHessian> hessian(const Design& X, const Rows& rows, Values h) const override {
    Risks risks(sets, is_efron_, rows.weights, rows.z, rows.count);
    return std::make_unique<CoxHessian>(X, std::move(h), sets, std::move(risks));
  }

  // Each time's events are then far ahead of all its survivors, and level with each other.
  double infimum(const double* weights) const override {
    const Values zeros(padded(sets.rows), 0.0);
    Risks risks(sets, is_efron_, weights, zeros.data(), std::ssize(zeros));
    for (auto& sum : risks.sums) sum.survivors = 0;
    return value(risks, weights);
  }
  double value(const double* weights, const double* z) const {
    return value(Risks(sets, is_efron_, weights, z, padded(sets.rows)), weights);
  }

  bool nears_underflow(const double* weights, const double* z) const override {
    const Risks risks(sets, is_efron_, weights, z, padded(sets.rows));
    double least = kInfinity;
    for (Index t = 0; t < sets.times; ++t) {
      risks.each_term(t, [&](double /*weight*/, double /*share*/, double denominator) {
        least = std::min(least, denominator);
      });
    }
    return least < 1e20 * kLeastDenominator;
  }

  const RiskSets sets;

 private:
  static constexpr double kLeastDenominator = 1e-150;  // the Hessian divides by its square

  double value(const Risks& risks, const double* weights) const {
    const Values logs = mean_logs(risks);
    double total = 0;
    for (const Index i : sets.events)
      total += weights[i] > 0 ? weights[i] * (logs[sets.time_of(i)] - risks.shifted[i]) : 0;
    return total;
  }

  // Each time's mean logarithm, as if the weights had a mean of 1.
  Values mean_logs(const Risks& risks) const {
    Values terms, logs(sets.times, 0.0);
    terms.reserve(padded(std::ssize(sets.events)));
    for (Index t = 0; t < sets.times; ++t) {
      risks.each_term(t, [&](double /*weight*/, double /*share*/, double denominator) {
        terms.push_back(denominator);
      });
    }
    terms.resize(padded(std::ssize(terms)), 1.0);
    for (size_t a = 0; a < terms.size(); a += kWidth) {
      const Vec term = load(&terms[a]);
      store(&terms[a], term > kLeastDenominator ? log(risks.count / kLift * term) : all(kInfinity));
    }
    const double* term = terms.data();
    for (Index t = 0; t < sets.times; ++t) {
      const Index count = is_efron_ ? risks.ties[t].count : std::min<Index>(risks.ties[t].count, 1);
      for (Index l = 0; l < count; ++l) logs[t] += *term++;
      if (count > 1) logs[t] /= double(count);
    }
    return logs;
  }

  bool is_efron_;
};

}  // namespace jaxreg
