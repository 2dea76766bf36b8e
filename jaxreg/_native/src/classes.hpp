// What `Descent` uses of the softmax's structure: the blocks of its Hessian, and that a shift of
// one feature's coefficients in all the classes changes only the penalty.
#pragma once

#include "class_blocks.hpp"
#include "problem.hpp"

namespace jaxreg {

class Classes {
 public:
  explicit Classes(Problem& problem) : p_(problem) {}

  // Prepares a step on the entries `moving`. Returns whether the curvature has drifted, so that its
  // diagonal should be computed again.
  bool begin(Hessian& hessian, List moving) {
    softmax_ = dynamic_cast<SoftmaxHessian*>(&hessian);
    if (!softmax_ || moving.empty()) return false;
    const bool has_drifted = std::abs(p_.sums.value - value_) > kDrift * p_.sums.value;
    if (has_drifted) value_ = p_.sums.value;
    auto is_covered = [&](Index e) { return blocks_->covers(e); };
    if (blocks_ && !has_drifted && std::ranges::all_of(moving, is_covered)) return false;
    blocks_.reset();
    const Design& X = softmax_->design();
    if (!ClassBlocks::are_worthwhile(X, p_.outputs, moving)) return has_drifted;
    std::vector<char> moves(p_.size(), false);
    for (const Index e : moving) moves[e] = true;
    Indices covered;
    std::ranges::copy_if(p_.working, std::back_inserter(covered), [&](Index e) {
      return moves[e] || std::abs(p_.g[e]) >= kNearness * p_.penalty.l1(e, 0);
    });
    if (ClassBlocks::are_worthwhile(X, p_.outputs, covered))
      blocks_ = std::make_unique<ClassBlocks>(*softmax_, covered, p_.norms);
    return has_drifted;
  }

  // A sweep that takes one class at a time finds that class's rows, or its block, in the cache.
  Indices in_order(List moving) const {
    if (!softmax_) return {moving.begin(), moving.end()};
    Indices ordered;
    by_output(moving, p_.outputs, [&](Index k, List features, auto /*place*/) {
      for (const Index j : features) ordered.push_back(j * p_.outputs + k);
    });
    return ordered;
  }

  // The blocks with this diagonal, or null.
  Hessian* blocks(List moving, const Values& diagonal) {
    if (!blocks_) return nullptr;
    for (const Index e : moving) blocks_->set_diagonal(e, diagonal[e]);
    return blocks_.get();
  }

  // Under L1, a feature with no zero has a shift along which the model has no minimum. So this
  // shifts it as far as a zero, if that costs nothing (Friedman, Hastie and Tibshirani, 2010).
  void shift_to_zeros() {
    const Penalty& penalty = p_.penalty;
    if (!softmax_ || penalty.has_groups() || !penalty.selects) return;
    for (const Index j : p_.set.features) {
      const Index first = j * p_.outputs;
      const std::span<double> w(&p_.w[first], p_.outputs);
      if (std::ranges::find(w, 0.0) != w.end()) continue;
      auto cost = [&](double shift) {
        double total = 0;
        for (Index e = first; e < first + p_.outputs; ++e) {
          const double shifted = p_.w[e] - shift;
          total +=
              penalty.bounds(e).clip(shifted) == shifted ? penalty.value(e, shifted) : kInfinity;
        }
        return total;
      };
      // The nearest zero in each direction is at the least and the greatest reciprocal.
      const auto [below, above] = std::ranges::minmax(w, {}, [](double x) { return 1 / x; });
      const double shift = cost(below) < cost(above) ? below : above;
      if (!(cost(shift) < cost(0) * (1 + double(p_.outputs) * kEpsilon))) continue;
      for (double& each : w) each -= shift;
    }
  }

  // Prepares `precondition` for H + diag(ridge) on the entries `free`. Returns whether it applies.
  bool set_face(List free, const Values& ridge, const Values& diagonal) {
    if (!softmax_) return false;
    const Index outputs = p_.outputs, last = p_.size() - 1;
    Indices face(free.begin(), free.end());
    Values ridges, diagonals;
    intercepts_.assign(outputs, -1);
    for (Index a = 0; a < std::ssize(face); ++a) {
      ridges.push_back(std::max(ridge[a], 0.0));
      diagonals.push_back(diagonal[face[a]]);
      if (face[a] > last - outputs) intercepts_[face[a] % outputs] = a;
    }
    // The last intercept is pinned, which would spoil the conditioning. So it joins the face here.
    last_diagonal_ = softmax_->diagonal(last);
    if (std::ranges::count(intercepts_, -1) == 1 && last_diagonal_ > 0) {
      intercepts_.back() = std::ssize(face);
      face.push_back(last);
      ridges.push_back(0);
      diagonals.push_back(last_diagonal_);
    } else {
      intercepts_.clear();
    }
    features_.resize(face.size());
    for (size_t a = 0; a < face.size(); ++a) features_[a] = face[a] / outputs;
    weigh_shifts(face, ridges, diagonals);
    means_.clear();
    if (blocks_) {
      for (size_t a = 0; a < face.size(); ++a) blocks_->set_diagonal(face[a], diagonals[a]);
      blocks_->factor(face, ridges);
    } else if (!intercepts_.empty()) {
      centre(face);
    }
    return true;
  }

  // Solves exactly for the shifts, and by the blocks for the rest (balancing; Mandel, 1993).
  // plain(r) sets z to r times the diagonal `inverse`, plus what the penalty's groups add.
  template <class Plain>
  void precondition(const Values& r, const Values& inverse, Plain plain, Values& z) {
    const size_t size = features_.size();
    rest_ = r;
    rest_.resize(size, 0.0);
    for (size_t k = 0; k + 1 < intercepts_.size(); ++k) rest_.back() -= r[intercepts_[k]];
    sums_.assign(inverses_.size(), 0.0);
    for (size_t a = 0; a < size; ++a) sums_[features_[a]] += rest_[a];
    for (size_t a = 0; a < size; ++a) rest_[a] -= shares_[a] * sums_[features_[a]];
    for (size_t a = 0; a < means_.size(); ++a) rest_[a] -= means_[a] * rest_[own_intercepts_[a]];

    plain(rest_);
    z.resize(size, 0.0);
    if (blocks_) {
      for (size_t a = 0; a < r.size(); ++a) z[a] -= inverse[a] * rest_[a];
      blocks_->solve(rest_, z);
    } else if (!intercepts_.empty()) {
      z.back() = rest_.back() / last_diagonal_;
    }

    for (size_t a = 0; a < means_.size(); ++a) z[own_intercepts_[a]] -= means_[a] * z[a];
    for (size_t j = 0; j < sums_.size(); ++j) sums_[j] *= inverses_[j];
    for (size_t a = 0; a < size; ++a) sums_[features_[a]] -= shares_[a] * z[a];
    for (size_t a = 0; a < size; ++a) z[a] += sums_[features_[a]];
    for (const Index a : intercepts_) z[a] -= z.back();
    z.resize(r.size());
  }

 private:
  // The curvature drifts as the loss falls. A change by this share calls for new blocks.
  static constexpr double kDrift = 0.25;
  // An entry whose gradient has this share of its L1 limit may soon move, so the blocks take it in.
  static constexpr double kNearness = 0.9;
  // Below this share of the diagonal, rounding in the gradient would decide the shift.
  static constexpr double kLeastRidge = 1e-12;

  // Finds the curvature along each feature's shift, where it is known and small.
  void weigh_shifts(List face, const Values& ridges, const Values& diagonals) {
    struct Totals {
      Index count = 0;
      double ridge = 0, diagonal = 0, l1 = 0;
    };
    const Index outputs = p_.outputs;
    std::vector<Totals> totals(p_.size() / outputs);
    for (size_t a = 0; a < face.size(); ++a) {
      Totals& own = totals[features_[a]];
      ++own.count;
      own.ridge += ridges[a];
      own.diagonal += diagonals[a];
      own.l1 += p_.penalty.l1(face[a], p_.w[face[a]]);
    }
    inverses_.assign(totals.size(), 0.0);
    for (size_t j = 0; j < totals.size(); ++j) {
      const Totals& own = totals[j];
      if (own.count == outputs && own.ridge > kLeastRidge * own.diagonal) {
        inverses_[j] = 1 / own.ridge;
      } else if (own.count == outputs - 1 && outputs > 2) {
        // To shift all the classes but one is to move that one, whose curvature is like theirs.
        inverses_[j] = 1 / (own.ridge + own.diagonal / double(own.count));
      }
    }
    shares_.assign(face.size(), 0.0);
    for (size_t a = 0; a < face.size(); ++a) {
      const Index j = features_[a];
      if (totals[j].count < outputs) continue;
      const double even = totals[j].l1 == 0 ? 1 / double(outputs) : 0;  // if the shift is idle
      shares_[a] = inverses_[j] > 0 ? ridges[a] * inverses_[j] : even;
    }
  }

  // With no blocks, centring the columns in each class takes its intercept out of the conditioning.
  void centre(List face) {
    Values sums(face.size());
    softmax_->with_intercepts(face, sums.data());
    own_intercepts_.clear();
    for (Index a = 0; a < std::ssize(face); ++a) {
      const Index intercept = own_intercepts_.emplace_back(intercepts_[face[a] % p_.outputs]);
      means_.push_back(a == intercept ? 0 : divide(sums[a], sums[intercept]));
    }
  }

  Problem& p_;
  SoftmaxHessian* softmax_ = nullptr;  // null under any other loss
  std::unique_ptr<ClassBlocks> blocks_;
  double value_ = 0;  // of the loss, at the last drift

  Indices intercepts_;  // their places in the face, or empty unless all are in it
  double last_diagonal_ = 0;
  Values inverses_;  // of the curvature along each feature's shift; 0 adds no shift
  // For each entry of the face:
  Indices features_;
  Values shares_;           // of the curvature along its feature's shift
  Indices own_intercepts_;  // the place of its class's intercept
  Values means_;            // of its column, under its class's curvature
  Values sums_, rest_;
};

}  // namespace jaxreg
