// The cuts of a proportional odds model that are best for a given z.
//
// A row of level k has the loss softplus(z − cut[k]) + softplus(cut[k − 1] − z) − log(1 −
// e^(−gap)), where the gap is cut[k] − cut[k − 1]. The sum is convex, and its Hessian in the cuts
// tridiagonal.
#pragma once

#include "design.hpp"

namespace jaxreg {

// softplus(x) and its two derivatives, by one exponential. At x = −∞ they are 0.
struct Softplus {
  explicit Softplus(Vec x) : x(x), odds(exp(-abs(x))) {
    const Vec likely = 1 / (1 + odds);
    slope = x > 0 ? likely : odds * likely;
    curvature = odds * likely * likely;
  }
  Vec value() const { return max(x, Vec{}) + log1p(odds); }

  Vec x, odds, slope, curvature;
};

// Each row's level, and a place for it among the rows of that level. Each level's are padded.
struct Levels {
  explicit Levels(List codes) : of_row(codes.begin(), codes.end()) {
    if (codes.empty() || std::ranges::min(codes) < 0 || std::ranges::max(codes) < 1 ||
        std::ranges::max(codes) >= std::ssize(codes))
      throw std::invalid_argument("the levels must be numbered from 0, and be two or more");
    count = std::ranges::max(codes) + 1;
    starts.assign(count + 1, 0);
    for (const Index k : codes) ++starts[k + 1];
    for (Index k = 0; k < count; ++k)
      starts[k + 1] = starts[k] + (starts[k + 1] + kWidth - 1) / kWidth * kWidth;
    Indices next = starts;
    for (const Index k : codes) places.push_back(next[k]++);
  }
  Index rows() const { return std::ssize(of_row); }

  Indices of_row, places, starts;
  Index count = 0;
};

// The Hessian in the cuts: Σ own[j]·d[j]² + Σ links[k]·(d[k + 1] − d[k])². Here and below, the
// level k lies between the entries k and k + 1, and the first and the last entries are infinite.
struct CutCurvature {
  // Eliminates with sums of positive terms only, so that nothing cancels.
  void solve(Values& b) const {
    const Index last = std::ssize(own) - 2;
    Values pivots(own.size());
    double carried = 0;
    for (Index j = 1; j <= last; ++j) {
      const double kept = std::max(own[j] + carried, 1e-290);
      pivots[j] = kept + links[j];
      carried = kept * (links[j] / pivots[j]);
      b[j + 1] += links[j] / pivots[j] * b[j];
    }
    b.front() = b.back() = 0;
    for (Index j = last; j > 0; --j) b[j] = (b[j] + links[j] * b[j + 1]) / pivots[j];
  }

  Values own, links;
};

class Cuts {
 public:
  Cuts(const Levels& levels, const double* weights, const double* z)
      : centre(
            median_of_medians(typical_rows(weights, levels.rows()), [z](Index i) { return z[i]; })),
        levels_(levels),
        z_(levels.starts.back(), 0.0),
        weights_(z_),
        totals_(levels.count, 0.0),
        gradient_(levels.count + 1, 0.0) {
    for (Index i = 0; i < levels.rows(); ++i) {
      if (!(weights[i] > 0)) continue;
      z_[levels.places[i]] = z[i] - centre;
      weights_[levels.places[i]] = weights[i];
    }
    for (Index k = 0; k < levels.count; ++k) {
      const double* const first = weights_.data();
      totals_[k] = std::reduce(first + levels.starts[k], first + levels.starts[k + 1]);
    }
    guess();
    if (!minimize()) std::ranges::fill(at, std::nan(""));
  }

  double gap(Index level) const { return at[level + 1] - at[level]; }

  const double centre;  // of z
  Values at;            // less the centre; NaN if they were not found
  // That of the last step, which was too short to change it.
  CutCurvature curvature;

 private:
  static constexpr int kMostSteps = 1000;
  static constexpr double kLastStep = 3e-8;  // whose square is rounding error
  static constexpr double kSafeStep = 0.5;
  static constexpr double kLargestExponent = 50;  // of a row that counts, whose rounding it scales

  // As if z plus the logistic noise were logistic too. Outliers are clipped.
  void guess() {
    constexpr double kFarthest = 20, kNoiseVariance = 3.29;
    Vec first{}, second{};
    for (size_t i = 0; i < z_.size(); i += kWidth) {
      const Vec z = min(max(load(&z_[i]), all(-kFarthest)), all(kFarthest));
      first += load(&weights_[i]) * z;
      second += load(&weights_[i]) * z * z;
    }
    Values above = totals_;
    std::partial_sum(above.rbegin(), above.rend(), above.rbegin());
    const double mean = sum(first) / above[0], variance = sum(second) / above[0] - square(mean);
    at.assign(1, -kInfinity);
    double below = 0;
    for (Index k = 1; k < levels_.count; ++k) {
      below += totals_[k - 1];
      at.push_back(mean + std::sqrt(1 + variance / kNoiseVariance) * std::log(below / above[k]));
    }
    at.push_back(kInfinity);
  }

  // Newton steps. A move of m changes no curvature by more than a factor of eᵐ, so a long step is
  // safe once it is cut to log(1 + m). From there it is doubled while the loss still falls.
  bool minimize() {
    for (int steps = 0, quiet = 0; steps < kMostSteps; ++steps, poll()) {
      quiet = measure(at) ? quiet + 1 : 0;
      Values step = gradient_;
      curvature.solve(step);
      if (!std::isfinite(std::reduce(step.begin(), step.end()))) return false;
      const auto [size, room] = extent_of(step);
      double length = 1;
      if (size > kSafeStep) {
        length = std::min(std::log1p(size) / size, room);
        while (2 * length < room && falls_at(2 * length, step)) length *= 2;
      }
      axpy(-length, step, at);
      // A cut that no row is near never settles, since any place for it is as good as another.
      if (size <= kLastStep || quiet == 3) return true;
    }
    return false;
  }

  // The largest move beyond rounding, in which a narrow gap's is relative; and the length at which
  // some gap would have lost most of itself.
  std::pair<double, double> extent_of(const Values& step) const {
    double size = 0, room = kInfinity;
    for (Index j = 1; j < levels_.count; ++j) {
      const double rounding = 4 * kEpsilon * std::abs(at[j]);
      size = std::max(size, std::abs(step[j]) - rounding);
      if (j + 1 == levels_.count) break;
      const double closing = step[j + 1] - step[j];
      size = std::max(size, (std::abs(closing) - rounding) * (1 + 2 / gap(j)));
      if (closing > 0) room = std::min(room, 0.9 * gap(j) / closing);
    }
    return {size, room};
  }

  bool falls_at(double length, const Values& step) {
    Values there = at;
    axpy(-length, step, there);
    measure(there);
    return dot(gradient_, step) > 0;
  }

  // Sets the gradient and the curvature. Returns whether all of the gradient may be rounding.
  bool measure(const Values& cuts) {
    const Index count = levels_.count;
    Values rises(count + 1, 0.0), falls(rises);
    curvature = {rises, rises};
    auto add = [&](Index level, Index j, double side, Values& slopes) {
      Vec first{}, second{};
      for (Index i = levels_.starts[level]; i < levels_.starts[level + 1]; i += kWidth) {
        const Softplus term(side * (load(&z_[i]) - cuts[j]));
        first += load(&weights_[i]) * term.slope;
        second += load(&weights_[i]) * term.curvature;
      }
      slopes[j] += sum(first);
      curvature.own[j] += sum(second);
    };
    for (Index k = 0; k < count; ++k) {
      if (k > 0) add(k, k, -1, rises);
      if (k + 1 < count) add(k, k + 1, 1, falls);
      const double odds = 1 / std::expm1(cuts[k + 1] - cuts[k]);  // 0 for the outer levels
      rises[k] += totals_[k] * odds;
      falls[k + 1] += totals_[k] * odds;
      curvature.links[k] = totals_[k] * odds * (1 + odds);
    }
    const double largest = std::max(std::ranges::max(rises), std::ranges::max(falls));
    // In a running sum, the pulls of a narrow gap on its two cuts cancel, with their rounding.
    double total = 0, allowed = 0;
    bool is_quiet = true;
    for (Index j = 1; j < count; ++j) {
      const double noise = 8 * kEpsilon * (rises[j] + falls[j] + 1e-6 * largest) + 1e-280;
      total += gradient_[j] = rises[j] - falls[j];
      allowed += noise + 8 * kEpsilon * (std::abs(cuts[j]) + kLargestExponent) * curvature.own[j];
      is_quiet &=
          std::abs(total) <= allowed + 8 * kEpsilon * std::abs(cuts[j]) * curvature.links[j];
      curvature.own[j] = std::max(curvature.own[j], noise);  // so that noise moves no cut far
    }
    return is_quiet;
  }

  const Levels& levels_;
  Values z_, weights_;  // by level
  Values totals_, gradient_;
};

}  // namespace jaxreg
