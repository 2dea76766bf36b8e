// Leaps to the minimum of a piecewise quadratic loss under a ridge, on a wide sparse X.
//
// Each row's loss is the largest s·(z − knot) − tube·|s| − ½·softness·s² over its slopes s, and
// those give w = −Xᵀ·(weight·s) / ridge. Rows of such an X are nearly orthogonal, so the best s for
// one row at a time converges fast (Hsieh and others, 2008). The intercept gets a ridge too, around
// a centre that follows it. Nothing here is a proof: `Newton` judges the point, and finishes if
// need be.
#pragma once

#include <random>

#include "rows.hpp"
#include "sparse.hpp"

namespace jaxreg {

class DualAscent {
 public:
  static bool serves(const RowProblem& problem) {
    const Penalty& penalty = problem.penalty;
    const Design& X = problem.design();
    auto has_only_ridge = [&](Index e) {
      const auto [lower, upper] = penalty.bounds(e);
      const bool is_unbounded = lower == -kInfinity && upper == kInfinity;
      return (is_unbounded && penalty.l2(e) > 0) || (lower == 0 && upper == 0);
    };
    return dynamic_cast<const Piecewise*>(&problem.loss) && dynamic_cast<const Sparse*>(&X) &&
           !problem.loss.is_quadratic && problem.outputs == 1 && !penalty.selects &&
           penalty.is_convex() && X.columns > std::max(X.rows / 2, X.worth_factoring()) &&
           X.columns <= std::numeric_limits<std::int32_t>::max() &&
           std::ranges::all_of(std::views::iota(Index(0), X.columns - 1), has_only_ridge);
  }

  // NOLINTNEXTLINE(bugprone-random-generator-seed): a fit must repeat exactly
  explicit DualAscent(RowProblem& problem) : p_(problem), units_(p_.size() - 1) {
    for (Index j = 0; j < std::ssize(units_); ++j)
      units_[j] = p_.penalty.is_pinned(j) ? 0 : std::sqrt(p_.penalty.lam / p_.penalty.l2(j));
    copy_rows(dynamic_cast<const Sparse&>(p_.design()));
  }

  // Once at each λ, until it has been slow at one: a smaller λ is slower still.
  bool can_leap() const { return !is_slow_ && p_.penalty.lam > 0 && p_.penalty.lam != lam_; }

  // From an evaluated point to another that is no worse.
  void leap(double tol) {
    const Values start = p_.w;
    const double start_value = value();
    begin();
    double earlier = kInfinity;
    for (int epoch = 0; !is_slow_; ++epoch) {
      const bool is_whole = epoch % kRest == 0;
      carry_on(kMomentum * std::min(epoch / kRunUp, 1.0));
      const double miss = sweep(is_whole);
      if (is_whole && miss <= std::max(kMissPerTol * tol, 100 * kEpsilon)) break;
      if (epoch % kPatience == 0) is_slow_ = !(2 * miss < std::exchange(earlier, miss));
      poll();
    }
    for (size_t j = 0; j < units_.size(); ++j) p_.w[j] = units_[j] * w_[j];
    p_.w.back() = intercept_;
    evaluate();
    if (value() <= start_value) {
      if (!p_.loss.is_kinked) return;
      Values slopes(p_.design().length, 0.0);
      for (const Row& row : rows_) slopes[row.index] = row.slope;
      p_.set_multipliers(std::move(slopes));
    } else {
      p_.w = start;
    }
    evaluate();
  }

 private:
  static constexpr int kRest = 4;       // a row at a bound is visited in one of so many epochs
  static constexpr int kPatience = 24;  // epochs, in which the miss must halve
  // Momentum cuts the epochs of a hard problem to a third. An easy one ends in its run-up.
  static constexpr double kMomentum = 0.55, kRunUp = 20;
  // The rows' misses cancel in the gradient, which is what `tol` limits.
  static constexpr double kMissPerTol = 4;
  // The intercept moves like a column with this share of a row's squares.
  static constexpr double kInterceptShare = 0.1;

  struct Row {
    Index index, begin, end;
    Piecewise::Pieces pieces;  // with the offset taken off the knot
    double weight, squares = 0, slope = 0, last_slope = 0;
    bool rests = false;
  };

  // In the units that give every column the same ridge.
  void copy_rows(const Sparse& X) {
    Indices ends(X.rows + 1, 0);
    auto each_entry = [&](auto visit) {
      for (Index j = 0; j < std::ssize(units_); ++j) {
        X.each_entry(j, [&](Index i, double x) {
          if (x * units_[j] != 0 && p_.weights()[i] > 0) visit(i, j, x * units_[j]);
        });
      }
    };
    each_entry([&](Index i, Index /*j*/, double /*x*/) { ++ends[i + 1]; });
    std::partial_sum(ends.begin(), ends.end(), ends.begin());
    columns_.resize(ends.back());
    values_.resize(ends.back());
    each_entry([&](Index i, Index j, double x) {
      columns_[ends[i]] = std::int32_t(j);
      values_[ends[i]++] = x;
    });
    const auto& loss = dynamic_cast<const Piecewise&>(p_.loss);
    tube_ = loss.tube;
    for (Index i = 0, first = 0; i < X.rows; first = ends[i++]) {
      if (!(p_.weights()[i] > 0)) continue;
      Row row{i, first, ends[i], loss.pieces(p_.y()[i]), p_.weights()[i]};
      row.pieces.knot -= p_.offset(i);
      row.squares = dot(values_.data() + first, values_.data() + first, ends[i] - first);
      intercept_squares_ += kInterceptShare * row.weight * row.squares;
      order_.push_back(std::ssize(rows_));
      rows_.push_back(row);
    }
    if (p_.penalty.is_pinned(p_.size() - 1)) intercept_squares_ = 0;
  }

  // From the slopes of the last λ, scaled so that w stays.
  void begin() {
    const double ratio = divide(p_.penalty.lam, std::exchange(lam_, p_.penalty.lam));
    w_.assign(units_.size(), 0.0);
    intercept_ = p_.w.back();
    imbalance_ = 0;
    for (Row& row : rows_) {
      const double slope = ratio * std::exchange(row.slope, 0);
      move(row, std::clamp(slope, row.pieces.lower, row.pieces.upper));
    }
  }

  // Repeats a `share` of the last epoch's move, as far as the bounds allow.
  void carry_on(double share) {
    auto extend = [&](double& now, double& last) {
      const double move = now - last;
      last = now;
      now += share * move;
    };
    last_w_.resize(w_.size(), 0.0);
    for (size_t j = 0; j < w_.size(); ++j) extend(w_[j], last_w_[j]);
    extend(imbalance_, last_imbalance_);
    for (Row& row : rows_) {
      extend(row.slope, row.last_slope);
      move(row, std::clamp(row.slope, row.pieces.lower, row.pieces.upper));
    }
  }

  // One epoch. Returns the root mean square of the rows' misses, as a share of their residuals'.
  double sweep(bool is_whole) {
    std::erase_if(order_, [&](Index a) { return !is_whole && rows_[a].rests; });
    if (is_whole) {
      order_.resize(rows_.size());
      std::iota(order_.begin(), order_.end(), 0);
    }
    // A fixed order is many times slower. The library's shuffle would differ between platforms.
    for (size_t a = order_.size(); a > 1; --a) std::swap(order_[a - 1], order_[random_() % a]);
    double misses = 0, slopes = 0;
    for (size_t a = 0; a < order_.size(); ++a) {
      prefetch(a);
      Row& row = rows_[order_[a]];
      const auto [knot, lower, upper, softness] = row.pieces;
      const double z = predictor(row) + intercept_ + intercept_squares_ * imbalance_;
      const double curvature = softness + row.weight * (row.squares + intercept_squares_) / lam_;
      if (!(curvature > 0)) continue;
      const double free = row.slope + (z - knot - softness * row.slope) / curvature;
      const double slope = std::clamp(shrink(free, tube_ / curvature), lower, upper),
                   change = slope - row.slope;
      row.rests = change == 0 && (slope == 0 || slope == lower || slope == upper) && free != slope;
      misses += row.weight * square(softness > 0 ? change * curvature / softness : change);
      slopes += row.weight * square(slope);
      move(row, slope);
    }
    intercept_ += intercept_squares_ * imbalance_;
    return std::sqrt(divide(misses, slopes));
  }

  // GCC drops a call that only prefetches, unless it is inlined.
  [[gnu::always_inline]] void prefetch(size_t place) const {
    if (place + 4 >= order_.size()) return;
    __builtin_prefetch(&rows_[order_[place + 4]].begin);
    __builtin_prefetch(&rows_[order_[place + 4]].rests);
    const Row& row = rows_[order_[place + 2]];
    for (Index k = row.begin; k < std::min(row.end, row.begin + 64); k += 8) {
      __builtin_prefetch(&values_[k]);
      __builtin_prefetch(&columns_[k]);
    }
  }
  double predictor(const Row& row) const {
    double sums[4] = {};
    Index k = row.begin;
    for (; k + 4 <= row.end; k += 4) {
      for (Index r = 0; r < 4; ++r) sums[r] += values_[k + r] * w_[columns_[k + r]];
    }
    for (; k < row.end; ++k) sums[0] += values_[k] * w_[columns_[k]];
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }
  void move(Row& row, double slope) {
    const double shift = (std::exchange(row.slope, slope) - slope) * row.weight / lam_;
    if (shift == 0) return;
    for (Index k = row.begin; k < row.end; ++k) w_[columns_[k]] += shift * values_[k];
    imbalance_ += shift;
  }

  double value() const { return p_.exact_loss() + p_.penalty.value(p_.working, p_.w); }
  void evaluate() {
    RowProblem* const self = &p_;
    RowProblem::evaluate({&self, 1});
  }

  RowProblem& p_;
  Values units_, values_, w_, last_w_;
  std::vector<std::int32_t, Aligned<std::int32_t>> columns_;
  std::vector<Row> rows_;
  Indices order_;
  std::minstd_rand random_;
  double tube_ = 0, lam_ = 0, intercept_ = 0, intercept_squares_ = 0;
  double imbalance_ = 0;  // −Σ weight·slope / λ, which is 0 at the right intercept
  double last_imbalance_ = 0;
  bool is_slow_ = false;
};

}  // namespace jaxreg
