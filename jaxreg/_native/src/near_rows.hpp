// Leaps to the minimum of a loss with a kink, on dense X under an elementwise penalty.
//
// A row that stays on one side of its kink adds only a linear term. So the interior point method
// gets the rows within a band of their kinks, and the others are checked afterwards (Portnoy and
// Koenker, 1997). A stage that has not far to go narrows the band for the next; one that leaves
// the band widens it. Nothing here is a proof: `Newton` judges the point, and finishes if need be.
// Under a loss with a tube, a row has two kinks, and counts here as two rows with one each.
#pragma once

#include <numbers>

#include "interior_point.hpp"
#include "rows.hpp"

namespace jaxreg {

class NearRows {
 public:
  static bool serves(const RowProblem& problem) {
    return problem.loss.is_kinked && problem.outputs == 1 &&
           problem.penalty.is_piecewise_quadratic() &&
           dynamic_cast<const Dense*>(&problem.design());
  }
  explicit NearRows(RowProblem& problem)
      : p_(problem),
        X_(dynamic_cast<const Dense&>(problem.design())),
        loss_(dynamic_cast<const Piecewise&>(problem.loss)),
        kinks_(X_.rows * (loss_.tube > 0 ? 2 : 1)) {}

  // At the last solution, whose gradient tells best which entries the new λ needs.
  void begin(double lam) {
    has_tried_.clear();
    p_.penalty.lam = lam;
    screen();
  }
  // After the null model, whose leap says nothing about the next.
  void forget() { distance_ = kInfinity; }

  // Whether the working set has grown at this λ, and the rows or the entries are few enough.
  bool can_leap() const {
    const auto is_new = [&](Index e) {
      return !p_.penalty.is_pinned(e) && (has_tried_.empty() || !has_tried_[e]);
    };
    return std::ranges::any_of(p_.working, is_new) &&
           std::min<Index>(std::ssize(p_.working), kinks_) <= kLargestFactor;
  }
  // Whether one leap on all the columns is cheaper than several on a few, at falling λ.
  bool jumps_far() const { return X_.columns < 20 * X_.rows && kinks_ <= kLargestFactor; }

  // From an evaluated point to another that is no worse. Returns how many steps it took.
  Index leap(Index max_steps) {
    const Values start = p_.w, start_misses = misses_ = misses();
    const double start_value = value();
    const bool is_again = !has_tried_.empty();
    has_tried_.resize(p_.size(), false);
    if (leverage_.empty()) measure_leverage();
    steps_ = 0;
    max_steps_ = std::min(max_steps, kMostSteps);
    fewest_ = kRowsPerColumn * double(p_.working.size()) + 50;
    most_to_narrow_ = kInfinity;
    band_ = kBand * distance_ * (is_again ? 0.3 : 1);
    if (std::isinf(band_)) start_cold();
    while (steps_ < max_steps_ && !solve_in_band()) poll();

    distance_ = (is_again ? distance_ : 0) + mean_distance(start_misses);
    // Where several points are best, this keeps the exact zeros at λmax.
    if (!(value() < start_value * (1 - 4 * kEpsilon))) move_back(start);
    return steps_;
  }

 private:
  enum class Outcome : std::uint8_t { kConverged, kRough, kAstray };

  static constexpr double kBand = 4.4;         // in mean moves of a row: 3.5 standard deviations
  static constexpr double kFirstMu = 0.4;      // as a share of the band
  static constexpr double kRoughBand = 12;     // in μ, which is about how far a row has still to go
  static constexpr double kRowsPerColumn = 3;  // at least, in the band
  // Rows that cross by less than this share of the band, for each row in it, leave the point good.
  static constexpr double kFewCrossings = 0.02;
  static constexpr Index kMostSteps = 300;  // after which Newton steps have the better chance

  // Where the rows are many, a sample finds the band. Its size is that of the band which it leaves.
  void start_cold() {
    band_ = std::max(kBand * distance_of_rank(kinks_), least_band());
    const double rows = double(X_.rows);
    const double size = std::cbrt(square(3.5 * rows) * double(p_.working.size()));
    if (4 * size > rows) return;
    Values weights(X_.length, 0.0);
    Indices sample;
    for (Index k = 0; k < kinks_; ++k) {
      const Index i = row_of(k);
      const double chance = std::min(size / rows * square(leverage_[i]), 1.0);
      const double draw = double(i) * std::numbers::phi;  // no period of the rows matches this
      if (draw - std::floor(draw) >= chance || p_.weights()[i] == 0) continue;
      sample.push_back(k);
      weights[i] = p_.weights()[i] / chance;
    }
    if (sample.empty()) return;
    if (run(sample, weights, kInfinity, 2 * size / rows) == Outcome::kAstray) return;
    p_.set_multipliers(slopes({}));
    evaluate();
    screen();
    band_ = distance_of_rank(Index(size));
  }

  // One stage. Returns whether it is the last, or else sets the band for the next.
  bool solve_in_band() {
    const double band = band_ = std::max({band_, distance_of_rank(Index(fewest_)), least_band()});
    Indices near;
    for (Index k = 0; k < kinks_; ++k) {
      if (p_.weights()[row_of(k)] > 0 && std::abs(misses_[k]) <= band * leverage_[k])
        near.push_back(k);
    }
    const bool is_whole = 2 * std::ssize(near) > kinks_ || near.empty();
    if (is_whole) {
      near.resize(kinks_);
      std::iota(near.begin(), near.end(), 0);
    }
    // In multiply-adds of a matrix product: what four steps cost, and what a new stage does.
    const double count = double(near.size()), columns = double(p_.working.size());
    const double steps_cost = 4 * count * (columns * columns / 2 + 16 * columns + 600);
    const double stage_cost = double(X_.rows) * (40 * columns + 600);
    const double narrowest = 1.5 * columns + 50;
    const double enough = std::max(count / 3, narrowest) / count;
    const bool may_narrow = enough < 0.6 && count < most_to_narrow_ && steps_cost > stage_cost;

    const Values w = p_.w, before = misses_;
    const Outcome outcome =
        run(near, p_.weights(), is_whole ? kInfinity : band, may_narrow ? enough : 0);
    const double crossed = crossings(near, before);
    const bool is_good = outcome != Outcome::kAstray && crossed <= kFewCrossings * count * band;
    if (is_good && outcome == Outcome::kRough) {
      most_to_narrow_ = 0.8 * count;
      fewest_ = narrowest;
      screen();
      return false;
    }
    if (is_whole || (is_good && crossed == 0)) return true;
    if (!is_good) move_back(w);
    band_ = is_good ? 0 : 2.5 * band;
    fewest_ *= 1.3;  // so that in the end a stage has all the rows
    return false;
  }

  // Steps on the `near` rows until it converges, or moves them beyond `reach`, or only a share
  // `enough` of them is still in doubt. Unless it goes astray, it moves the problem there.
  Outcome run(List near, const Values& weights, double reach, double enough) {
    const Indices entries = free_entries();
    Values multipliers = slopes(near);
    HingeProgram program = program_of(entries, multipliers, weights);
    std::optional<Dense> part;
    if (std::ssize(near) < kinks_ || kinks_ > X_.rows) {
      program.X = &part.emplace(select(near, entries));
      std::iota(program.columns.begin(), program.columns.end(), 0);
    }
    program.t.assign(program.X->length, 0.0);
    program.weights = program.t;
    for (size_t a = 0; a < near.size(); ++a) {
      program.t[a] = misses_[near[a]];
      program.weights[a] = weights[row_of(near[a])] * range();
    }

    InteriorPoint solver(program, kFirstMu * band_);
    Outcome outcome = Outcome::kConverged;
    while (steps_ < max_steps_ && outcome != Outcome::kRough && !solver.has_converged()) {
      solver.step();
      ++steps_;
      double moved = 0, in_doubt = 0;
      for (size_t a = 0; a < near.size(); ++a) {
        const double t = program.t[a], band = kRoughBand * solver.mu * leverage_[near[a]];
        moved += std::abs(t - misses_[near[a]]);
        in_doubt += double((program.weights[a] > 0) & (std::abs(t) < band));
      }
      const double count = double(near.size());
      if (!(moved / count < reach && solver.mu > 0)) return Outcome::kAstray;
      if (solver.infeasibility < 0.1 && in_doubt < enough * count) outcome = Outcome::kRough;
    }
    if (solver.has_converged()) solver.snap();
    band_ = kRoughBand * solver.mu;
    for (size_t a = 0; a < entries.size(); ++a)
      p_.w[entries[a]] = p_.penalty.bounds(entries[a]).clip(program.w[a]);
    for (size_t a = 0; a < near.size(); ++a)
      multipliers[row_of(near[a])] += range() * solver.share(Index(a));
    p_.set_multipliers(std::move(multipliers));
    evaluate();
    return outcome;
  }

  // Each row's slope on its side of the kink, but on the lower side for those that are `near`.
  Values slopes(List near) const {
    Values each(X_.length, 0.0), misses = misses_;
    for (const Index k : near) misses[k] = 0;
    for (Index k = 0; k < kinks_; ++k)
      each[row_of(k)] += misses[k] > 0 ? pieces(k).upper : pieces(k).lower;
    return each;
  }

  Dense select(List rows, List entries) const {
    Indices tops, places;
    for (const Index k : rows) {
      tops.push_back(row_of(k) / X_.height * X_.height);
      places.push_back(row_of(k) % X_.height);
    }
    auto entry = [&](Index i, Index j) { return X_.column(tops[i], entries[j])[places[i]]; };
    return {std::ssize(rows), std::ssize(entries), entry, Copying()};
  }

  Indices free_entries() {
    Indices entries;
    for (const Index e : p_.working) {
      if (!p_.penalty.is_pinned(e)) entries.push_back(e);
      has_tried_[e] = true;
    }
    return entries;
  }

  // All but the rows' hinges: the linear term of the rows' `slopes`, and the penalty.
  HingeProgram program_of(const Indices& entries, Values slopes, const Values& weights) const {
    HingeProgram program{.X = &X_, .columns = entries, .linear = Values(entries.size(), 0.0)};
    for (Index i = 0; i < X_.rows; ++i) slopes[i] *= weights[i];
    for (Index top = 0; top < X_.length; top += X_.height) {
      double* panel = &slopes[top];
      X_.correlate(top, entries, &panel, 1, program.linear.data());
    }
    for (Index a = 0; a < std::ssize(entries); ++a) {
      const Index e = entries[a];
      const double norm = p_.norms[e], l1 = p_.penalty.l1(e, 0), l2 = p_.penalty.l2(e);
      const auto box = p_.penalty.bounds(e);
      program.w.push_back(p_.w[e]);
      program.ridge.push_back(l2);
      program.norms.push_back(norm);
      program.linear[a] -= l1;  // as |w| = 2·max(w, 0) − w
      if (l1 > 0) program.of_entries.push_back({a, norm, 0, 2 * l1 / norm});
      // A hinge that is steeper than all else can be is as good as a wall.
      const double wall = 2 * (range() + (l1 + l2 * std::abs(box.clip(0))) / norm);
      if (box.upper < kInfinity) program.of_entries.push_back({a, norm, box.upper, wall});
      if (box.lower > -kInfinity) program.of_entries.push_back({a, -norm, box.lower, wall});
    }
    return program;
  }

  // How far in all the rows that were not `near` have crossed their kinks.
  double crossings(List near, const Values& before) const {
    Values after = misses_;
    for (const Index i : near) after[i] = 0;
    double total = 0;
    for (Index i = 0; i < kinks_; ++i) total += after[i] * before[i] < 0 ? std::abs(after[i]) : 0;
    return total;
  }

  // How far a row moves when w does, against a typical row: the norm of its standardized entries.
  void measure_leverage() {
    leverage_.assign(X_.length, 0.0);
    Values column;
    for (const Index e : p_.working) {
      column.assign(X_.length, 0.0);
      X_.axpy(e, divide(1, p_.norms[e]), nullptr, column.data());
      for (Index i = 0; i < X_.length; ++i) leverage_[i] += square(column[i]);
    }
    for (double& each : leverage_) each = std::sqrt((1 + each) / double(1 + p_.working.size()));
    leverage_.resize(kinks_);
    for (Index k = X_.rows; k < kinks_; ++k) leverage_[k] = leverage_[row_of(k)];
  }
  double mean_distance(const Values& from) const {
    double total = 0;
    for (Index i = 0; i < X_.rows; ++i)
      total += p_.weights()[i] * std::abs(misses_[i] - from[i]) / leverage_[i];
    return total;
  }
  // Among the rows that are off their kinks, since any number may be tied there; at most the
  // median.
  double distance_of_rank(Index rank) const {
    Values distances(kinks_);
    const double tie = 1e-9 * value() / range();
    Index count = 0;
    for (Index i = 0; i < kinks_; ++i) {
      distances[count] = std::abs(misses_[i]) / leverage_[i];
      count += std::abs(misses_[i]) > tie;
    }
    if (count == 0) return 0;
    distances.resize(count);
    const auto place = distances.begin() + std::min<Index>(rank, std::ssize(distances) / 2);
    std::ranges::nth_element(distances, place);
    return *place;
  }
  // For where the rows are fitted exactly.
  double least_band() const {
    const double least = std::max(1e-3 * p_.penalty.value(p_.working, p_.w), 1e-9 * value());
    return least / range();
  }

  Index row_of(Index kink) const { return kink < X_.rows ? kink : kink - X_.rows; }
  // The upper edges of a tube come first, and then the lower ones. The two have equal ranges.
  Piecewise::Pieces pieces(Index kink) const {
    const auto [knot, lower, upper, softness] = loss_.pieces(p_.y()[row_of(kink)]);
    if (loss_.tube == 0) return {knot, lower, upper, softness};
    if (kink < X_.rows) return {knot + loss_.tube, 0, upper, softness};
    return {knot - loss_.tube, lower, 0, softness};
  }
  double range() const { return pieces(0).upper - pieces(0).lower; }
  // Each row's z less its knot; 0 for a row of weight 0.
  Values misses() const {
    Values each(kinks_);
    for (Index k = 0; k < kinks_; ++k)
      each[k] = p_.weights()[row_of(k)] > 0 ? p_.z()[row_of(k)] - pieces(k).knot : 0;
    return each;
  }
  double value() const { return p_.sums.exact + p_.penalty.value(p_.working, p_.w); }
  void evaluate() {
    RowProblem* const self = &p_;
    RowProblem::evaluate({&self, 1});
    misses_ = misses();
  }
  void move_back(const Values& w) {
    if (p_.w == w) return;
    p_.w = w;
    evaluate();
  }
  // An entry that is missed costs another leap. So this takes in those that are nearly violated,
  // and all of them if it would leave out only a few.
  void screen() {
    constexpr double kAnyError = 1e100;
    p_.screen(0, 0.92 * p_.penalty.lam);
    if (5 * std::ssize(p_.working) > 4 * p_.size()) p_.screen(kAnyError, p_.penalty.lam);
  }

  RowProblem& p_;
  const Dense& X_;
  const Piecewise& loss_;
  const Index kinks_;
  Values leverage_;
  std::vector<char> has_tried_;  // for each entry; empty before the first leap at a λ
  double distance_ = kInfinity;  // the rows' mean move at the last λ

  // Of the present leap.
  Values misses_;  // at the problem's point
  double band_ = 0;
  Index steps_ = 0, max_steps_ = 0;
  double fewest_ = 0;          // rows in the band
  double most_to_narrow_ = 0;  // rows, in a stage that may end early
};

}  // namespace jaxreg
