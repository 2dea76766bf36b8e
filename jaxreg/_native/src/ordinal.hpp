// Proportional odds (McCullagh, 1980), with the cuts always at their best for z. What is left is a
// convex function of z alone, which no shift changes. So every solver and proof can take it.
#pragma once

#include "cuts.hpp"
#include "loss.hpp"

namespace jaxreg {

// The two terms of some rows' losses, at the cuts below and above them.
struct Sides {
  Sides(const Levels& levels, const Cuts& cuts, const double* z, Index top)
      : lower(by_level(levels, top, &cuts.at[0]) - (load(z + top) - cuts.centre)),
        upper((load(z + top) - cuts.centre) - by_level(levels, top, &cuts.at[1])) {}

  static Vec by_level(const Levels& levels, Index top, const double* values) {
    Vec found{};
    for (int lane = 0; lane < kWidth; ++lane)
      found[lane] = values[top + lane < levels.rows() ? levels.of_row[top + lane] : 0];
    return found;
  }

  Softplus lower, upper;
};

// diag(h), less what the cuts take up by following a move.
class OrdinalHessian final : public CoupledRowsHessian {
 public:
  OrdinalHessian(const Design& design, Values curvature, const Levels& levels, const Rows& rows)
      : CoupledRowsHessian(design, std::move(curvature)),
        levels_(levels),
        lower_(n_),
        upper_(n_),
        damping_(n_) {
    Cuts cuts(levels, rows.weights, rows.z);
    for (Index i = 0; i < n_; i += kWidth) {
      const Sides sides(levels, cuts, rows.z, i);
      const Vec weight = load(rows.weights + i);
      store(&lower_[i], weight > 0 ? weight * sides.lower.curvature : Vec{});
      store(&upper_[i], weight > 0 ? weight * sides.upper.curvature : Vec{});
      const Vec rest = load(&h[i]) - load(&lower_[i]) - load(&upper_[i]);
      store(&damping_[i], rest > 8 * kEpsilon * load(&h[i]) ? rest : Vec{});
    }
    of_cuts_ = std::move(cuts.curvature);
    std::ranges::fill(of_cuts_.own, 0.0);
    for (Index i = 0; i < levels.rows(); ++i) {
      of_cuts_.own[levels.of_row[i]] += lower_[i];
      of_cuts_.own[levels.of_row[i] + 1] += upper_[i];
    }
    pivot_ = std::ranges::max_element(h) - h.begin();
  }

  // As a sum of squares, which keeps its digits along a move that changes little.
  double energy() override {
    const Values moves = cut_moves(dz.data());
    double total = 0;
    for (Index i = 0; i < levels_.rows(); ++i) {
      if (!(h[i] > 0)) continue;
      const double* const cut = &moves[levels_.of_row[i]];
      const double v = dz[i] - dz[pivot_];
      total +=
          lower_[i] * square(v - cut[0]) + upper_[i] * square(v - cut[1]) + damping_[i] * square(v);
    }
    for (Index k = 0; k < levels_.count; ++k)
      total += of_cuts_.links[k] * square(moves[k + 1] - moves[k]);
    return total;
  }

  // If each term of that sum keeps half its weight, then so does the least sum.
  bool is_kept_by(const RowHessian& far, const Moves& /*moves*/) const override {
    const auto& other = dynamic_cast<const OrdinalHessian&>(far);
    auto keeps = [](const Values& here, const Values& there) {
      return std::ranges::equal(here, there,
                                [](double a, double b) { return 2 * b + 1e-300 >= a; });
    };
    return keeps(lower_, other.lower_) && keeps(upper_, other.upper_) &&
           keeps(of_cuts_.links, other.of_cuts_.links);
  }

 private:
  // A constant is taken off v first, so that it gives exactly 0.
  Values cut_moves(const double* v) const {
    Values moves(levels_.count + 1, 0.0);
    for (Index i = 0; i < levels_.rows(); ++i) {
      const double move = h[i] > 0 ? v[i] - v[pivot_] : 0;
      moves[levels_.of_row[i]] += lower_[i] * move;
      moves[levels_.of_row[i] + 1] += upper_[i] * move;
    }
    of_cuts_.solve(moves);
    return moves;
  }

  void multiply(const double* v, double* out) override {
    const Values moves = cut_moves(v);
    for (Index i = 0; i < levels_.rows(); ++i) {
      const double* const cut = &moves[levels_.of_row[i]];
      const double move = h[i] > 0 ? v[i] - v[pivot_] : 0;
      out[i] = lower_[i] * (move - cut[0]) + upper_[i] * (move - cut[1]) + damping_[i] * move;
    }
    std::fill(out + levels_.rows(), out + n_, 0.0);
  }

  const Levels& levels_;
  Values lower_, upper_, damping_;  // the parts of h
  CutCurvature of_cuts_;
  Index pivot_ = 0;
};

class Ordinal final : public Loss {
 public:
  explicit Ordinal(List codes) : levels(codes) {
    is_additive = false;
    is_shift_invariant = couples_rows = true;
  }

  bool takes(Index rows, Index outputs) const override {
    return rows == levels.rows() && outputs == 1;
  }

  // The "curvature" is that with the cuts held, which bounds the Hessian.
  void expand(std::span<const Rows> batch) const override {
    for (const Rows& rows : batch) {
      const Cuts cuts(levels, rows.weights, rows.z);
      Values of_gaps(levels.count);
      for (Index k = 0; k < levels.count; ++k) {
        const double gap = cuts.gap(k);
        of_gaps[k] = gap < 1 ? -std::log(-std::expm1(-gap)) : -std::log1p(-std::exp(-gap));
      }
      Tally tally(rows);
      for (Index i = 0; i < rows.count; i += kWidth) {
        const auto [lower, upper] = Sides(levels, cuts, rows.z, i);
        const Vec value =
            lower.value() + upper.value() + Sides::by_level(levels, i, of_gaps.data());
        tally.add(i, 0,
                  Expansion{value, upper.slope - lower.slope, upper.curvature + lower.curvature});
      }
      tally.finish();
    }
  }

  std::unique_ptr<RowHessian> hessian(const Design& X, const Rows& rows, Values h) const override {
    return std::make_unique<OrdinalHessian>(X, std::move(h), levels, rows);
  }

  // The levels are then far apart.
  double infimum(const double* /*weights*/) const override { return 0; }

  const Levels levels;
};

}  // namespace jaxreg
