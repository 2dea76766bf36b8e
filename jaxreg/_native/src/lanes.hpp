// Newton steps under an elastic net on a sparse X, in float32, with a problem in each lane of a
// vector. A sparse product waits for its indices, so several folds cost little more than one.
// As in `Descent`, sweeps find the zeros and conjugate gradients solve for the rest. The unknowns
// are the moves, so their rounding shrinks with them, and the next round corrects it.
#pragma once

#include "lane_products.hpp"
#include "problem.hpp"
#include "sparse.hpp"

namespace jaxreg {

// What a problem asks of one step.
struct Move {
  Problem& problem;
  const Values& h;  // the rows' weighted curvatures
  const Values& violation;
  double reduction;  // the share of the violations that the step may leave
  bool is_solved = false;
};

// `Lane` is float, or a vector of them. The intercept is eliminated by centring the columns.
template <class Lane>
class Lanes {
 public:
  static constexpr size_t kCount = sizeof(Lane) / 4;

  explicit Lanes(const Sparse& X)
      : X_(X), singles_(X.singles()), products_(singles_, X.rows, X.columns) {}

  void step(std::span<Move> moves) {
    read(moves);
    Lane worst = measure();
    Lane goal{};
    for (size_t b = 0; b < moves.size(); ++b) lane(goal, b) = float(square(moves[b].reduction));
    goal *= worst;
    for (int cycle = 0; cycle < kCycles && any(worst > goal); ++cycle) {
      const bool was_settled = !any(stuck_ > goal);
      if (!was_settled) {
        for (int pass = 0; pass < (cycle == 0 ? 2 : 1); ++pass) sweep();
        worst = renew_slopes();
      }
      const Lane aim =
          most(goal, most(kBelowStuck * stuck_, was_settled ? Lane{} : kLeftUnsettled * worst));
      const Lane left = solve_face(aim);
      const bool is_straight = advance();
      worst = is_straight && was_settled ? left : renew_slopes();
      if (any(left > aim)) break;
    }
    for (size_t b = 0; b < moves.size(); ++b)
      moves[b].is_solved = write(moves[b].problem, b) && lane(worst, b) <= lane(goal, b);
  }

 private:
  static constexpr int kCycles = 8, kMostProducts = 400, kAttempts = 4;
  static constexpr float kShortening = 0.3F, kJustBeyond = 1.0001F;
  // While the face may change, a solve on it aims no lower than these shares of `measure`.
  static constexpr float kBelowStuck = 0.1F, kLeftUnsettled = 1e-3F;
  static constexpr double kFar = 1e30;          // stands for infinity
  static constexpr float kFaintest = 1e-25F;    // the least curvature that can be divided by
  static constexpr float kLeastSpread = 1e-4F;  // of a column's squares, that centring must leave
  static constexpr float kFaint = 1e-5F;        // of the mean curvature, as in `SparseGram`
  static constexpr float kWideShare = 0.1F;     // as in `Descent`

  template <class T>
  using Array = std::vector<T, Aligned<T>>;

  // The model is `move` times the slope `left` or `right` of the kink, plus a quadratic.
  struct Column {
    Lane left, right, kink, lower, upper;
    Lane ridge, mean, inverse;  // of the diagonal; 0 for a column that cannot move
    Lane weight;                // of its violation's square in `measure`
    Lane move, slope;           // of the quadratic
    Index j;
  };
  // A column that is free in some lane. In the others its `inverse` is 0.
  struct Free {
    Lane ridge, mean, inverse, weight, move, residual, origin;
  };
  // A lane's slopes are in units of `slope`, and its curvatures in units of `curvature`.
  struct Units {
    double slope, curvature;
  };

  static float& lane(Lane& x, size_t b) { return reinterpret_cast<float*>(&x)[b]; }
  static Lane most(Lane a, Lane b) { return a < b ? b : a; }
  static Lane least(Lane a, Lane b) { return a > b ? b : a; }
  static Lane over(Lane a, Lane b) { return b > kFaintest ? a / b : Lane{}; }
  static bool any(auto holds) { return holds_any(holds, std::make_index_sequence<kCount>()); }
  template <size_t... kLanes>
  static bool holds_any(auto holds, std::index_sequence<kLanes...> /*lanes*/) {
    if constexpr (kCount == 1) {
      return holds;
    } else {
      return (holds[kLanes] | ...);
    }
  }

  [[gnu::always_inline]] Lane correlate(Index j) const {
    Lane sums[4] = {};
    singles_.each(j, [&, z = z_.data()](int slot, Index i, float x) { sums[slot] += x * z[i]; });
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }
  [[gnu::always_inline]] void scatter(Index j, Lane factor) {
    singles_.each(j, [&, z = z_.data()](int /*slot*/, Index i, float x) { z[i] += x * factor; });
  }
  // Turns z = X·d into h·(z − level). Returns Σ h·(z − level)², and notes what centring missed.
  Lane weigh(Lane level) {
    constexpr Index kRun = 16 / std::min<Index>(kCount, 4);
    Lane totals[kRun] = {}, squares[kRun] = {};
    Lane* __restrict const z = z_.data();
    const Lane* __restrict const h = h_.data();
    for (Index i = 0; i < X_.length; i += kRun) {
      for (Index k = 0; k < kRun; ++k) {
        const Lane centred = z[i + k] - level;
        z[i + k] = h[i + k] * centred;
        totals[k] += z[i + k];
        squares[k] += z[i + k] * centred;
      }
    }
    level_ = level;
    excess_ = std::accumulate(totals, totals + kRun, Lane{});
    poll();
    return std::accumulate(squares, squares + kRun, Lane{}) - excess_ * excess_ * centring_;
  }

  void read(std::span<Move> moves) {
    const Index intercept = X_.columns - 1;
    h_.assign(X_.length, Lane{});
    z_.assign(X_.length, Lane{});
    centring_ = level_ = excess_ = Lane{};
    is_moving_.assign(X_.columns, false);
    for (size_t b = 0; b < moves.size(); ++b) {
      const auto& [p, h, violation, reduction, is_solved] = moves[b];
      double largest = 1e-300;
      for (const Index e : p.working) {
        if (p.w[e] != 0 || violation[e] != 0) is_moving_[e] = true;
        largest =
            std::max(largest, std::abs(violation[e]) * (e == intercept ? 1 : singles_.factor(e)));
      }
      const double total = X_.dot(intercept, h.data(), nullptr) + 1e-300;
      units_[b] = {largest, total};
      for (Index i = 0; i < X_.length; ++i) lane(h_[i], b) = float(h[i] * (1 / total));
      lane(centring_, b) = p.shrinkable >= 0;
    }
    columns_.clear();
    moving_.clear();
    for (const Index j : singles_.by_length) {
      if (is_moving_[j]) moving_.push_back(j);
    }
    for (const Index j : moving_) columns_.push_back(column_of(j, moves));
    share_ = std::ssize(columns_) > X_.rows ? kWideShare : 1;
  }

  Column column_of(Index j, std::span<Move> moves) {
    Column c{.j = j};
    Lane sums[4] = {};
    singles_.each(j, [&, h = h_.data()](int slot, Index i, float x) {
      sums[slot % 2] += x * h[i];
      sums[2 + slot % 2] += x * x * h[i];
    });
    c.mean = centring_ * (sums[0] + sums[1]);
    const Lane squares = sums[2] + sums[3];
    for (size_t b = 0; b < moves.size(); ++b) {
      const Problem& p = moves[b].problem;
      if (!p.set.contains(j)) continue;
      auto set = [&](Lane& field, double x) { lane(field, b) = float(std::clamp(x, -kFar, kFar)); };
      const double per_slope = singles_.factor(j) / units_[b].slope;
      const double per_move = 1 / move_unit(j, b);
      const double w = p.w[j];
      const double l1 = p.penalty.l1(j, w);
      const double slope = p.g[j] + p.penalty.l2(j) * w;
      const double of_intercept = lane(c.mean, b) * p.g.back() / units_[b].slope;
      set(c.left, (slope - l1) * per_slope - of_intercept);
      set(c.right, (slope + l1) * per_slope - of_intercept);
      set(c.kink, l1 > 0 ? -w * per_move : -kFar);
      set(c.lower, (p.penalty.bounds(j).lower - w) * per_move);
      set(c.upper, (p.penalty.bounds(j).upper - w) * per_move);
      set(c.weight, divide(1, square(p.norms[j] * singles_.factor(j))));
      set(c.ridge, p.penalty.l2(j) * square(singles_.factor(j)) / units_[b].curvature);
    }
    const Lane spread = most(squares - c.mean * c.mean, kLeastSpread * squares);
    c.inverse = c.lower < c.upper ? over(Lane{} + 1, spread + c.ridge) : Lane{};
    c.weight = c.inverse > 0 ? c.weight : Lane{};
    return c;
  }
  double move_unit(Index j, size_t b) const {
    return singles_.factor(j) * units_[b].slope / units_[b].curvature;
  }

  // Returns whether the moves were numbers.
  bool write(Problem& p, size_t b) {
    Lane faults = level_ + excess_;
    for (const Column& c : columns_) faults += 0 * c.move;
    if (!std::isfinite(lane(faults, b))) return false;
    for (Column& c : columns_) {
      const float move = lane(c.move, b);
      if (move == 0) continue;
      double to = p.w[c.j] + move * move_unit(c.j, b);
      if (move == lane(c.kink, b)) to = 0;
      if (move == lane(c.lower, b) || move == lane(c.upper, b)) to = move * kInfinity;
      p.w[c.j] = p.penalty.bounds(c.j).clip(to);
    }
    const double level = lane(level_, b) + lane(excess_, b);
    if (p.shrinkable >= 0)
      p.w.back() -= (p.g.back() + level * units_[b].slope) / units_[b].curvature;
    return true;
  }

  static auto is_inside(const Column& c) {
    return (c.move != c.kink) & (c.move > c.lower) & (c.move < c.upper);
  }
  static Lane violation(const Column& c) {
    const Lane behind = c.move > c.lower ? c.slope + (c.move > c.kink ? c.right : c.left) : Lane{};
    const Lane ahead = c.move < c.upper ? c.slope + (c.move < c.kink ? c.left : c.right) : Lane{};
    return most(behind, Lane{}) + least(ahead, Lane{});
  }
  // The largest square of a violation, per unit of its column's norm. `stuck_` gets that of those
  // at a wall.
  Lane measure() {
    Lane worst{};
    stuck_ = Lane{};
    for (const Column& c : columns_) {
      const Lane size = violation(c) * violation(c) * c.weight;
      worst = most(worst, size);
      stuck_ = most(stuck_, is_inside(c) ? Lane{} : size);
    }
    return worst;
  }
  Lane slope_of(const Column& c) const {
    return correlate(c.j) - c.mean * excess_ + c.ridge * c.move;
  }
  Lane renew_slopes() {
    for (Column& c : columns_) c.slope = slope_of(c);
    return measure();
  }

  void sweep() {
    for (Column& c : columns_) {
      const Lane slope = slope_of(c);
      const Lane on_right = c.move - (slope + c.right) * c.inverse;
      const Lane on_left = c.move - (slope + c.left) * c.inverse;
      const Lane to = least(most(least(most(c.kink, on_right), on_left), c.lower), c.upper);
      const Lane change = to - std::exchange(c.move, to);
      excess_ += c.mean * change;
      if (!any(change != 0)) continue;
      singles_.each(c.j, [&, z = z_.data(), h = h_.data()](int /*slot*/, Index i, float x) {
        z[i] += x * change * h[i];
      });
    }
    poll();
  }

  // Conjugate gradients on each lane's face, toward an `aim` for `measure`. Returns what is left.
  Lane solve_face(Lane aim) {
    free_.clear();
    places_.clear();
    features_.clear();
    Lane fit{}, left{}, keep{};
    for (const Column& c : columns_) {
      const Lane whole = is_inside(c) ? c.inverse : Lane{};
      if (!any(whole > 0)) continue;
      const Lane inverse = whole / (share_ + (1 - share_) * c.ridge * whole);
      const Lane residual = -violation(c);
      const Lane weight = whole > 0 ? c.weight : Lane{};
      free_.push_back({c.ridge, c.mean, inverse, weight, Lane{}, residual, Lane{}});
      places_.push_back(&c - columns_.data());
      features_.push_back(c.j);
      fit += inverse * residual * residual;
      left = most(left, weight * residual * residual);
    }
    auto is_going = left > aim;
    if (!any(is_going)) return left;
    auto is_faint = [&, floor = kFaint / float(X_.rows)](Index i) { return !any(h_[i] > floor); };
    products_.cover(features_, moving_, h_.data(), is_faint);
    for (size_t a = 0; a < free_.size(); ++a)
      free_[a].ridge += std::exchange(products_.slot(features_[a]).image, Lane{});
    for (int product = 0; product < kMostProducts && any(is_going); ++product) {
      Lane level{}, curvature{};
      for (size_t a = 0; a < free_.size(); ++a) {
        const Free& f = free_[a];
        auto& slot = products_.slot(features_[a]);
        const Lane direction = f.inverse * f.residual + keep * slot.move;
        slot = {direction, f.ridge * direction};
        level += f.mean * direction;
        curvature += f.ridge * direction * direction;
      }
      const auto [excess, energy] = products_.multiply(h_.data(), level);
      curvature += energy - excess * excess * centring_;
      const Lane length = is_going ? over(fit, curvature) : Lane{};
      const Lane last = std::exchange(fit, Lane{});
      left = Lane{};
      for (size_t a = 0; a < free_.size(); ++a) {
        Free& f = free_[a];
        const auto& [direction, image] = products_.slot(features_[a]);
        f.move += length * direction;
        f.residual -= length * (image - f.mean * excess);
        const Lane squared = f.residual * f.residual;
        fit += f.inverse * squared;
        left = most(left, f.weight * squared);
      }
      is_going = (length > 0) & (left > aim);
      keep = is_going ? over(fit, last) : Lane{};
    }
    return left;
  }

  // Takes as much of the step on the face as lowers the model, bent at the walls. Returns whether
  // that was all of it, unbent.
  bool advance() {
    Lane before{};
    for (const Column& c : columns_) before += linear_part(c) + c.slope * c.move / 2;
    // Up to the first wall the model falls, however flat it is.
    Lane safe = Lane{} + 1;
    for (size_t a = 0; a < free_.size(); ++a) {
      const Column& c = columns_[places_[a]];
      const Lane move = free_[a].move;
      const Lane room = on_face(c, c.move, move > 0 ? c.upper : c.lower) - c.move;
      safe = move != 0 ? least(safe, kJustBeyond * room / move) : safe;
      free_[a].origin = c.move;
    }
    Lane length = Lane{} + 1;
    for (int attempt = 0;; ++attempt) {
      for (size_t a = 0; a < free_.size(); ++a) {
        Column& c = columns_[places_[a]];
        const Lane from = free_[a].origin;
        c.move = on_face(c, from, from + length * free_[a].move);
      }
      const auto has_risen = (model() > before) & (length > safe);
      if (!any(has_risen)) return !any(safe < 1);
      length = has_risen ? most(safe, length * (attempt < kAttempts ? kShortening : 0)) : length;
    }
  }
  // The nearest move to `to` on the face that holds the move `from`.
  static Lane on_face(const Column& c, Lane from, Lane to) {
    return least(most(from > c.kink ? most(to, c.kink) : least(to, c.kink), c.lower), c.upper);
  }
  static Lane linear_part(const Column& c) {
    return c.right * (most(c.move, c.kink) - most(Lane{}, c.kink)) +
           c.left * (least(c.move, c.kink) - least(Lane{}, c.kink));
  }
  // Its value at the present moves, whose image this leaves in z.
  Lane model() {
    std::ranges::fill(z_, Lane{});
    Lane level{}, value{};
    for (const Column& c : columns_) {
      level += c.mean * c.move;
      value += linear_part(c) + c.ridge * c.move * c.move / 2;
      if (any(c.move != 0)) scatter(c.j, c.move);
    }
    return value + weigh(level) / 2;
  }

  const Sparse& X_;
  const SparseSingles& singles_;
  LaneProducts<Lane> products_;
  std::array<Units, kCount> units_{};
  Array<Lane> h_, z_;  // along the rows. Each lane's h sums to 1
  Array<Column> columns_;
  Array<Free> free_;
  Indices places_, features_;  // of the free columns, in `columns_` and in X
  Indices moving_;
  std::vector<char> is_moving_;
  Lane centring_{};  // 1 in the lanes that have an intercept
  Lane level_{};     // that z has been centred on
  Lane excess_{};    // the sum of z, which is by how much that level is off
  Lane stuck_{};
  float share_ = 1;
};

// Deals the problems out to the lanes.
class LaneSteps {
 public:
  // It settles the zeros so cheaply that a factor repays only the smallest supports.
  static constexpr Index kWorthFactoring = 32;

  // `Descent` is quicker on a lone ridge, where it can leave rows out, and on full columns.
  static bool serves(const Design& X, const Problem& p, size_t problems) {
    const auto* sparse = dynamic_cast<const Sparse*>(&X);
    return sparse && !sparse->is_tall() && p.outputs == 1 && p.loss.is_additive &&
           !p.loss.is_kinked && p.penalty.is_piecewise_quadratic() &&
           (problems > 1 || (p.penalty.selects && sparse->is_scattered()));
  }
  explicit LaneSteps(const Design& X)
      : many_(dynamic_cast<const Sparse&>(X)), one_(dynamic_cast<const Sparse&>(X)) {}

  void step(std::span<Move> moves) {
    while (!moves.empty()) {
      const size_t count = std::min(moves.size(), Lanes<Floats>::kCount);
      count > 1 ? many_.step(moves.first(count)) : one_.step(moves.first(1));
      moves = moves.subspan(count);
    }
  }

 private:
  using Floats = float __attribute__((vector_size(4 * std::min(2 * kWidth, 8))));
  Lanes<Floats> many_;
  Lanes<float> one_;
};

}  // namespace jaxreg
