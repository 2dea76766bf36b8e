// Proximal Newton steps on a `Model`, with its envelopes moved between them, until the gap is met.
// A round is one Newton step. Under envelopes, the budget's step is one move of their multipliers.
#pragma once

#include "duality.hpp"
#include "tidy.hpp"

namespace jaxreg {

class Solver {
 public:
  Solver(const Setting& setting, const Structure& structure, Index max_steps)
      : model(setting, structure),
        p_(setting.problem),
        sub_(model),
        duality_(model, sub_),
        max_steps_(max_steps),
        start_(p_.w) {
    model.evaluate();
  }

  // Leaves the problem at the answer, as it is to be returned.
  Ending solve(const Strength& strength, double tol) {
    if (p_.probed) approach(strength);
    model.set_strength(strength);
    tol_ = tol;
    steps_ = 0;
    Ending ending = model.prox.is_convex() ? descend() : search_supports();
    // A convex problem that has no minimizer at one λ > 0 has none at any. From so far out, the
    // steps at the next could no longer see that.
    if (has_escaped_ && ending.status != Status::kDiverged) ending.status = Status::kNoMinimizer;
    has_escaped_ |= ending.status == Status::kNoMinimizer && model.prox.is_convex() &&
                    strength.lam > 0 && std::isfinite(strength.bound);
    ending.steps = std::max<Index>(steps_, 1);
    if (model.prox.block) {
      Values slope = model.gradient();
      slope.resize(model.prox.covered());
      for (Index e = 0; e < std::ssize(slope); ++e)
        slope[e] = own_violation(e, slope[e]) / model.prox.scale[e];
      ending.multiplier = model.prox.block->multiplier(model.prox.scaled(p_.w), slope, strength);
    }
    return ending;
  }

  Model model;

 private:
  static constexpr int kEscapes = 4;  // long moves in a row, on a flat objective
  static constexpr int kRoundsPerStep = 50;
  static constexpr int kMostFailures = 3;    // proofs, with no progress between them
  static constexpr int kMostIdleMoves = 25;  // of the envelopes, in which they grow 1e12× stiffer
  static constexpr double kFirstDamping = 1e-4;  // where the model may have no curvature

  static constexpr double kEnvelopesShare = 1e-3;  // of its error, that a step may leave under them

  // On an operator, conjugate gradients have no factor to fall back on, and envelopes would take
  // them thousands of products. So those steps are rough and damped.
  static constexpr double kRoughShare = 0.1, kRoughDamping = 1e-2;

  // Of the way to a far λ. A stage leaves this share of its error, or the support would swell.
  static constexpr double kStageFall = 4, kStageShare = 0.03, kMostStages = 20;

  static constexpr double kMostNegligible =
      1e-6;  // of the residual: a part of z that may count as 0
  // Where a term is smooth, the gap is of second order in how far its envelope is from it.
  static constexpr double kSeparation = 40;  // in tol: the most of that distance which is left

  // How it is going at the present λ.
  struct Progress {
    int rounds = 0;    // since the envelopes moved
    int idle = 0;      // the last rounds that got nowhere
    int failures = 0;  // of the proof
    int idle_moves = 0, escapes = 0;
    bool was_whole = false;          // whether the last round went all the way
    double first_error = kInfinity;  // after the envelopes moved
    double least_error = kInfinity;
    double least_distance = kInfinity;  // of the envelopes from the terms
  };

  // Rough solutions on a geometric way down to `goal`. With no screening, that keeps steps sparse.
  void approach(const Strength& goal) {
    if (!sub_.selects || !model.prox.is_convex() || model.has_envelopes()) return;
    model.set_strength(goal);
    model.measure_curvature(List());
    const Values move = model.steepest_move();
    const double top = -2 * divide(dot(p_.g, move), model.prox.cost(move));  // few slopes exceed it
    if (!(goal.lam > 0 && top > 2 * goal.lam)) return;
    const double depth = std::log(top / goal.lam);
    const int stages = int(std::min(std::ceil(depth / std::log(kStageFall)), kMostStages));
    for (int stage = stages; stage > 0; --stage) {
      const double factor = std::exp(depth * stage / stages);
      model.set_strength({factor * goal.lam, factor * goal.smooth, goal.bound});
      begin();
      const double error = expand(damping_, 0);
      if (error > 0 && error < kInfinity) step(error, kStageShare * error);
      start_ = p_.w;
    }
  }

  Ending descend() {
    begin();
    for (;; poll()) {
      const double unit = std::sqrt(2 * model.size());
      const double error = expand(damping_, 0.1 * tol_ * unit) / unit;
      if (!std::isfinite(error + merit())) return end(Status::kDiverged, std::nan(""));
      if (now_.rounds == 0) now_.first_error = error;
      if (error < 0.5 * now_.least_error) now_.idle = 0;
      now_.least_error = std::min(now_.least_error, error);
      const double distance =
          std::max({duality_.envelopes_gap() / model.size(), duality_.infeasibility(),
                    duality_.separation() / (kSeparation * unit)});
      const bool is_settled = error <= tol_ || now_.idle >= 2;
      const bool is_far =
          distance > tol_ / 4 && now_.idle_moves < kMostIdleMoves && !is_exact_fit();

      bool moves = is_far && (is_settled || now_.rounds >= kRoundsPerStep ||
                              (now_.was_whole && error <= 0.01 * now_.first_error));
      if (is_settled && !is_far) {
        const double residual = prove(error <= tol_ ? error : 0);
        if (residual <= tol_ && now_.escapes == 0)
          return {value(), residual, Status::kConverged, 0};
        now_.failures += now_.idle > 0 || error == 0;
        if (now_.failures >= kMostFailures)
          return {value(), std::min(residual, 1.0), Status::kStalled, 0};
        resume();
        moves = model.has_envelopes() && now_.rounds > 0;
        if (!moves) expand(damping_, 0);
      }
      if (steps_ >= max_steps_) {
        const double residual = std::min(prove(error), 1.0);
        const bool holds = residual <= tol_ && now_.escapes == 0;
        return {value(), residual, holds ? Status::kConverged : Status::kMaxSteps, 0};
      }
      if (moves) {
        if (!move_envelopes(distance)) return end(Status::kInfeasible, distance);
      } else {
        step(error * unit, is_settled ? 0 : 0.1 * tol_ * unit);
        steps_ += !model.has_envelopes() || (p_.loss.is_kinked && now_.rounds > 1);
      }
      if (now_.escapes >= kEscapes) return end(Status::kNoMinimizer, error);
    }
  }

  // From the last solution, brought within the sets.
  void begin() {
    now_ = {};
    sub_.widen();
    const bool may_be_flat = p_.loss.may_be_flat || model.has_envelopes();
    damping_ = is_rough() ? kRoughDamping : may_be_flat ? kFirstDamping : 0;
    model.measure_curvature(List());
    Values steps = model.reference;
    for (double& step : steps) step = 1 / step;
    model.prox.metric(steps);
    for (const Index e : model.entries) steps[e] *= sub_.is_open[e];
    Response response{start_, {}};
    if (!is_inside_ || model.strength.bound != last_bound_)
      response.z = model.prox.projection(start_, steps, model.strength);
    if (std::isinf(model.prox_value(response.z)))
      model.prox.apply(start_, steps, model.strength, response);
    is_inside_ = true;
    last_bound_ = model.strength.bound;

    double size = 0;
    for (const Index e : model.entries) {
      const double root = std::sqrt(model.reference[e]);
      size = std::max({size, std::abs(response.z[e]) * root, std::abs(p_.g[e]) / root});
    }
    for (Coupling& each : model.couplings) each.open(model.strength, model.reference, size);
    if (p_.loss.is_kinked) p_.open_envelope();
    go_to(response.z, p_.loss.is_kinked);
  }

  void go_to(const Values& w, bool is_stale = false) {
    if (w == p_.w && !is_stale) return model.respond();
    p_.w = w;
    model.evaluate();
  }

  // Sets up the subproblem here, and returns its error.
  double expand(double damping, double goal) {
    model.measure_curvature(sub_.working);
    model.expand(damping);
    return sub_.begin({p_.w, Values(p_.size(), 0.0), model.gradient()}, {}, goal);
  }

  bool is_rough() const { return p_.probed && model.has_envelopes(); }

  double value() const { return p_.exact_loss() + model.penalty(); }
  // What the Newton steps lower.
  double merit() const {
    double total = p_.sums.value + model.prox_value(p_.w) + model.ridge_value(p_.w);
    for (const Coupling& each : model.couplings) total += each.value;
    return total;
  }
  bool is_exact_fit() const {
    const double objective = p_.excess() + std::abs(model.penalty());
    const bool is_zero = p_.loss.is_kinked ? p_.fits_kinks(objective, 0)
                                           : objective <= tol_ * kEpsilon * p_.null_excess;
    return is_zero && duality_.infeasibility() <= tol_;
  }

  void step(double error, double enough) {
    const bool is_exact = p_.loss.is_quadratic && model.couplings.empty() && enough > 0;
    const double share = model.has_envelopes()
                             ? (is_rough() ? kRoughShare : kEnvelopesShare)
                             : std::clamp(error / std::sqrt(model.size()), 1e-4, 0.03);
    const Values from = p_.w, gradient = sub_.at.gradient;
    sub_.solve(is_exact ? enough : std::max(share * error, enough));
    const Values to = sub_.solution();
    Values move = to;
    axpy(-1, from, move);

    const double before = merit(), cost = model.prox_value(from), allowance = rounding();
    const double rise = model.prox_value(to) - cost, promised = dot(gradient, move) + rise;
    const Section loss{p_.sums.value, dot(p_.g, move)};
    std::vector<Values> images;
    images.reserve(model.couplings.size());
    for (const Coupling& each : model.couplings) images.push_back(each.image);
    p_.begin_step();
    p_.w = to;
    model.evaluate();
    auto is_sufficient = [&](double value, double length) {
      return value <= before + 1e-4 * length * std::min(promised, 0.0) + allowance;
    };
    double length = 1;
    const bool went_far = p_.stepped_far();
    if (!is_sufficient(merit(), 1)) {
      const double curvature = dot(p_.g, move) - loss.slope;
      for (size_t k = 0; k < images.size(); ++k) model.couplings[k].image = images[k];
      auto is_short = [&](double t) {
        Section at = p_.loss.is_quadratic
                         ? Section{loss.value + t * (loss.slope + t * curvature / 2),
                                   loss.slope + t * curvature}
                         : p_.along_step(t);
        add_penalty(from, move, t, at);
        return is_sufficient(at.value + cost + t * rise, t) && at.slope + rise < 0;
      };
      length = promised < 0 ? longest(is_short) : 0;
      for (const Index e : model.entries) p_.w[e] = std::lerp(from[e], to[e], length);
      model.evaluate();
    }
    const double gain = before - merit();
    ++now_.rounds;
    now_.was_whole = length == 1;
    now_.idle = gain > allowance ? 0 : now_.idle + 1;
    adapt_damping(move, length, promised);
    note_escape(move, gain, went_far && length == 1);
  }

  void adapt_damping(const Values& move, double length, double promised) {
    if (!is_rough() || now_.idle > 0) {
      if (length == 1) damping_ *= 0.03;
      if (length < 0.1) damping_ = std::clamp(10 * damping_, 1e-10, 1e6);
    } else if (length < 1) {
      damping_ = std::min(3 * damping_, kRoughDamping);
    } else {  // it is lowered only where it was most of what held the step back
      double held = 0;
      for (const Index e : model.entries) held += damping_ * model.reference[e] * square(move[e]);
      if (held > -promised / 2) damping_ *= 0.2;
    }
  }

  // Counts the last move if it went far on a flat objective, where no term would ever stop it.
  void note_escape(const Values& move, double gain, bool went_far) {
    if (p_.loss.is_piecewise) return;
    const bool is_flat = gain < 4e-11 * std::max(p_.null_excess, p_.sums.size);
    const bool is_out_of_range = p_.excess() < 0.1 * p_.null_excess && p_.nears_underflow();
    const bool escapes = ((is_flat && went_far) || is_out_of_range) && recedes(move);
    now_.escapes = !escapes ? 0 : is_out_of_range ? kEscapes : now_.escapes + 1;
    if (went_far) now_.idle = 0;
  }

  // Adds the smooth part of the penalty at from + t·move. The couplings hold their images at
  // `from`.
  void add_penalty(const Values& from, const Values& move, double t, Section& at) {
    for (Index e = 0; e < p_.size() && model.has_ridge(); ++e) {
      at.value += model.ridge_value(e, from[e] + t * move[e]);
      at.slope += model.ridge_slope(e, from[e] + t * move[e]) * move[e];
    }
    for (Coupling& each : model.couplings) {
      const Values along = each.times(move);
      Values shift(along.size(), 0.0);
      axpy(t, along, shift);
      each.respond(shift);
      at.value += each.value;
      at.slope += dot(each.slope, along);
    }
  }

  // The length at which `is_short` stops holding. Under envelopes it is taken from just beyond,
  // where the rows that ended the fall have begun to curve.
  template <class Test>
  double longest(Test is_short) const {
    double high = 1, low = 0.5;
    while (!is_short(low)) {
      if (low < 1e-30) return 0;
      high = low;
      low /= low > 1e-2 ? 2 : 8;
    }
    if (!p_.loss.may_be_flat && !model.has_envelopes()) return low;
    for (int halving = 0; halving < 12; ++halving) {
      const double middle = std::sqrt(low * high);
      (is_short(middle) ? low : high) = middle;
    }
    return std::min(high, 0.999);
  }

  // What rounding may put into the merit.
  double rounding() const {
    double total = 64 * kEpsilon * (p_.sums.size + std::abs(model.penalty())) +
                   p_.slope() * (4 * kEpsilon * p_.terms + p_.product_error()) +
                   2 * p_.value_rounding();
    for (const Coupling& each : model.couplings) {
      const Values sizes = each.sizes_of(p_.w), errors = each.errors();
      for (Index i = 0; i < each.map.rows; ++i)
        total += (4 * kEpsilon * std::abs(each.slope[i]) + (each.is_envelope() ? 0 : errors[i])) *
                 sizes[i];
    }
    return total;
  }

  // Whether every term stays level, and every constraint met, far along `direction`.
  bool recedes(const Values& direction) const {
    const double reach = 1e3 * largest(p_.w);
    auto heights = [&](auto along) {
      Values w = p_.w;
      for (const Index e : model.entries) w[e] += reach * along(e);
      Values outside = model.prox.projection(w, model.steps, model.strength);
      axpy(-1, w, outside);
      Values found{model.prox_value(w), model.ridge_value(w), largest(outside)};
      for (const Coupling& each : model.couplings) {
        const Values image = each.image_of(w);
        found.insert(found.end(), {each.cost(image), largest(each.outside(image))});
      }
      return found;
    };
    const double length = largest(direction);
    const Values here = heights([](Index /*e*/) { return 0.0; });
    const Values far = heights([&](Index e) { return divide(direction[e], length); });
    const Values left = heights(scatter), right = heights([](Index e) { return -scatter(e); });
    for (size_t k = 0; k < here.size(); ++k) {
      if (!(far[k] - here[k] <= 1e-3 * (left[k] + right[k]) && far[k] < kInfinity)) return false;
    }
    return true;
  }

  // Returns false if the constraints contradict each other.
  bool move_envelopes(double distance) {
    const bool is_idle = distance > 0.9 * now_.least_distance;
    if (is_idle && duality_.infeasibility() > tol_ && duality_.is_refuted()) return false;
    for (Coupling& each : model.couplings) each.move(now_.rounds <= 8);
    now_ = {.failures = now_.failures,
            .idle_moves = is_idle ? now_.idle_moves + 1 : 0,
            .escapes = now_.escapes,
            .least_distance = std::min(now_.least_distance, distance)};
    if (p_.loss.is_kinked) {
      p_.move_envelope();
      go_to(p_.w, true);
    } else {
      follow_face();
    }
    ++steps_;
    return true;
  }

  // Stiffer envelopes throw the slopes beyond their limits, from where Newton steps come back only
  // one row at a time. So the first step keeps the last face, and is taken if it gains.
  void follow_face() {
    const Values from = p_.w;
    for (Coupling& each : model.couplings) each.respond_on_face();
    const double error = expand(damping_, 0), unit = std::sqrt(2 * model.size());
    sub_.solve(kEnvelopesShare * error);
    const Values to = sub_.solution();
    model.respond();
    const double before = merit(), allowance = rounding();
    p_.begin_step();
    go_to(to, true);
    if (!(merit() <= before + allowance)) return go_to(from);
    Values move = to;
    axpy(-1, from, move);
    if (p_.stepped_far()) note_escape(move, before - merit(), true);
    now_.rounds = 1;
    now_.was_whole = true;
    now_.first_error = error / unit;
    if (!is_rough()) damping_ *= 0.03;
  }

  // The residual of the answer as it would be returned, at which it leaves the problem.
  double prove(double error) {
    start_ = p_.w;
    const bool is_exact = is_exact_fit();
    double gap = 0;
    if (!is_exact) {
      for (Coupling& each : model.couplings) each.soften();
      model.respond();
      expand(0, 0);
      gap = duality_.gap();
    }
    for (Coupling& each : model.couplings) each.set_steps();
    model.respond();
    const double size = model.size();
    gap = std::min(gap, size + p_.value_rounding());
    const double rise = tidy(tol_ * size - gap);

    // Rounding in z, and in the intercepts that are returned, moves the predictions this far.
    double moved = square(kEpsilon * p_.terms + p_.product_error());
    for (Index k = 0; k < p_.outputs; ++k) moved += square(p_.intercept(k).second);
    const double rounding = p_.rounding_cost(moved);
    const bool is_at_kinks = is_exact && p_.loss.is_kinked && p_.fits_kinks(0, rise + rounding);
    const double share = is_at_kinks ? 0 : (gap + rise + rounding) / size;
    return std::max(
        {std::isnan(share) ? kInfinity : share, error, duality_.infeasibility(), kEpsilon});
  }

  // Goes to the point as it is returned, with exact ties if they cost at most `room`.
  // Returns how much that raises the objective.
  double tidy(double room) {
    const double loss = p_.exact_loss(), penalty = model.penalty();
    const Values gradient = p_.g;
    auto rise_at = [&](Values w) {
      for (Index e = 0; e < std::ssize(p_.centre) * p_.outputs; ++e) w[e] = p_.returned(w[e]);
      go_to(w);
      double rise = p_.loss.is_quadratic ? 0 : p_.exact_loss() - loss;
      for (Index e = 0; e < p_.size() && p_.loss.is_quadratic; ++e)
        rise += (gradient[e] + p_.g[e]) * (w[e] - start_[e]) / 2;
      return std::abs(rise + model.penalty() - penalty);
    };
    const double negligible = std::min(100 * tol_, kMostNegligible) * std::sqrt(2 * model.size());
    const Values plain = Tidier(model).tidied(0);
    const Values cleared = model.has_envelopes() ? Tidier(model).tidied(negligible) : plain;
    for (const Values* w : {&cleared, &plain}) {
      const double rise = rise_at(*w);
      if (rise <= room && duality_.infeasibility() <= tol_) return rise;
    }
    return rise_at(start_);
  }

  void resume() { go_to(start_); }

  Ending end(Status status, double residual) {
    if (status != Status::kDiverged) start_ = p_.w;
    return {value(), std::isnan(residual) ? residual : std::clamp(residual, kEpsilon, 1.0), status,
            0};
  }

  // The shortest element of `slope` + the subdifferential of an entry's L1 term and bounds.
  double own_violation(Index e, double slope) const {
    const double w = p_.w[e], l1 = model.strength.lam * model.prox.l1[e];
    slope = w == 0 ? shrink(slope, l1) : slope + l1 * sign(w);
    return (slope > 0 ? w <= model.prox.lower[e] : w >= model.prox.upper[e]) ? 0 : slope;
  }

  // Hard thresholding pursuit (Foucart, 2011): the best fit on the support that a gradient step
  // names. The step is halved until that is a better fit, or until it names the same support.
  Ending search_supports() {
    Ending best{kInfinity, 1, Status::kMaxSteps, 0};
    std::vector<char> kept;
    Values solution = start_;
    for (double length = 1; steps_ < max_steps_;) {
      go_to(solution);
      model.measure_curvature(model.entries);
      for (Coupling& each : model.couplings) each.open(model.strength, model.reference, 1);
      model.respond();
      model.expand(0);
      Values steps = model.steps, argument = model.gradient();
      for (const Index e : model.entries) {
        steps[e] *= length;
        argument[e] = p_.w[e] - steps[e] * argument[e];
      }
      Response response;
      model.prox.apply(argument, steps, model.strength, response);
      for (const Index e : model.entries) {
        sub_.is_open[e] = e >= model.prox.covered() || response.z[e] != 0;
        start_[e] = sub_.is_open[e] ? solution[e] : 0;
      }
      if (sub_.is_open == kept) break;
      const Ending trial = descend();
      steps_ = std::min(steps_, max_steps_ - 1) + (trial.status == Status::kMaxSteps);
      if (kept.empty() || trial.value < best.value - tol_ * model.size()) {
        best = trial;
        kept = sub_.is_open;
        solution = start_;
        length = 1;
      } else if ((length /= 2) < 1e-3) {
        break;
      }
      if (best.status == Status::kNoMinimizer) break;
    }
    start_ = solution;
    for (Index e = 0; e < model.prox.covered(); ++e) solution[e] = p_.returned(solution[e]);
    go_to(solution);
    return best;
  }

  Problem& p_;
  Subproblem sub_;
  Duality duality_;
  const Index max_steps_;
  double tol_ = 0, damping_ = 0, last_bound_ = 1;
  Index steps_ = 0;
  Progress now_;
  Values start_;  // the last solution, before it was rounded and tidied
  bool is_inside_ = false, has_escaped_ = false;
};

}  // namespace jaxreg
