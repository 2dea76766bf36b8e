// Proximal Newton steps on one problem (Lee, Sun and Saunders, 2014): minimize
// g·d + ½·dᵀHd + Ω(w + d), search along d, and stop when the certificate holds.
// The caller evaluates the points, so that a batch of problems can share each reading of X.
// A round is one move and its evaluation. A step is one Hessian, which may serve many rounds.
#pragma once

#include "active_set.hpp"
#include "certificate.hpp"
#include "descent.hpp"
#include "group_sweeps.hpp"
#include "lanes.hpp"
#include "line_search.hpp"
#include "newton_rules.hpp"
#include "status.hpp"
#include "trend.hpp"

namespace jaxreg {

// At each λ:  begin → kGuessed or kArrived → kReady ⇄ [kModelled →] kStepped → [kZeroed →]
// kFinished. `judge` leads out of the four states that await an evaluation, `advance` out of
// kReady, and `correct` out of kModelled.
enum class State : std::uint8_t {
  kArrived,   // at a point that no line search led to, as when an envelope has moved
  kGuessed,   // where the last solutions lead, which the search may cut short
  kStepped,   // after a round's move, likewise
  kModelled,  // partway through a round, where only the quadratic model gives the gradient
  kZeroed,    // proved, and then given exact zeros that may have to be undone
  kReady,     // for the next round
  kFinished,  // `status` says how
};

struct Goal {
  double lam, next_lam, tol;
  bool needs_proof;  // or else it is only a start for the next
};

class Newton {
 public:
  Newton(Problem& problem, Index max_steps)
      : damping(problem.loss.may_be_flat ? rules::kFirstDamping : 0),
        p_(problem),
        certificate_(problem),
        active_set_(problem),
        descent_(problem),
        group_sweeps_(problem),
        search_(problem),
        max_steps_(max_steps),
        violation_(problem.size(), 0.0),
        trend_(problem) {}

  // Begins at a new λ, where the last solutions lead. The point must be evaluated.
  void begin(const Goal& goal) {
    if (status == Status::kConverged && goal_.lam > 0) {
      trend_.note(goal_.lam);
    } else {
      trend_.forget();
    }
    goal_ = goal;
    now_ = {};
    state_ = State::kArrived;
    steps = 0;
    p_.penalty.lam = goal.lam;
    // A convex problem that has no minimizer at one λ has none at any.
    if (escapes_ < rules::kEscapes || !p_.penalty.is_convex()) escapes_ = 0;
    is_stale_ |= p_.penalty.has_ridge;
    if (p_.loss.may_be_flat)
      damping = std::max(damping, p_.loss.is_kinked ? rules::kFirstDamping : rules::kLeastDamping);

    // With an exact factor, the first round follows the trend anyway.
    const bool is_exact = is_direct_ && p_.loss.is_quadratic && !is_stale_;
    const bool is_tall = p_.rows_read >= rules::kRowsForTrend * double(p_.working.size());
    const bool predicts = is_direct_ && hessian_ && !p_.loss.is_piecewise && is_tall;
    const bool has_trend = trend_.aim(goal.lam, predicts);
    search_.remember();
    const bool extrapolates = p_.penalty.is_convex() && !is_exact;
    const bool has_moved = has_trend && extrapolates && trend_.move();
    if (has_moved && predicts) step_on_trend();
    if (p_.loss.is_kinked) {
      p_.open_envelope();
    } else if (has_moved) {
      set_out(State::kGuessed);
    } else {
      judge();
    }
    // Most violators will follow their gradient's trend back within their limits.
    if (is_exact && has_trend)
      std::erase_if(violators_,
                    [&](Index e) { return p_.penalty.violation(e, p_.w[e], trend_.g(e)) == 0; });
  }

  // After the null model, which is no point of the path.
  void forget() {
    is_stale_ = true;
    hessian_.reset();
  }

  // Decides what the point that has just been evaluated needs.
  void judge() {
    if (state_ == State::kZeroed) return judge_zeros();
    const double value = p_.sums.value + p_.penalty.value(p_.working, p_.w);
    const bool was_round = state_ == State::kStepped;
    const bool is_whole = (was_round || state_ == State::kGuessed) && search_.length == 1;
    if (is_whole && !search_.is_sufficient(value)) return search_.shorten();
    if (!std::isfinite(value + p_.sums.slope_squares))
      return finish(Status::kDiverged, std::nan(""));
    if (is_whole && is_direct_ && is_stale_ && hessian_ && worst_ > rules::kAboveNoise * noise()) {
      active_set_.learn(search_.w, search_.g);
    }
    const double last_worst = worst_;
    measure();
    if (was_round) review(value, last_worst);
    const bool has_escaped = escapes_ >= rules::kEscapes && search_.is_flat(value);
    if (was_round && (has_escaped || (p_.loss.couples_rows && search_.runs_out_of_range()))) {
      return finish(Status::kNoMinimizer, residual_so_far());
    }
    // The last digits are dear without a factor, so a feature that was missed should come in first.
    const bool has_settled =
        was_round && (violators_.empty() || p_.has_lanes) && lack() > goal_.tol;
    if (!is_direct_ && has_settled && !std::exchange(now_.is_screened, true)) {
      p_.screen(0, goal_.lam);
      measure();
    }
    if (concludes()) return;
    state_ = State::kReady;
    if (p_.loss.is_kinked && was_round && kkt_ <= std::min(row_gap(), rules::kSolvedEnvelope) &&
        row_gap() > goal_.tol / 2) {
      const bool has_gained =
          row_gap() < rules::kNarrowingGap * std::exchange(last_row_gap_, row_gap());
      move_envelope(std::exchange(last_width_, p_.width) != p_.width || has_gained);
    }
  }

  // Whether the next round should have a new Hessian, which `sharers` problems would pay for.
  bool wants_hessian(double sharers) {
    double count = 0;
    for (const Index e : p_.working)
      count += p_.w[e] != 0 || (violation_[e] != 0 && p_.penalty.l1(e, 0) == 0);
    const Index most =
        needs_factor() ? kLargestFactor : std::min(p_.worth_factoring, kLargestFactor);
    const bool is_direct = p_.penalty.is_piecewise_quadratic() && count <= double(most);
    if (std::exchange(is_direct_, is_direct) != is_direct) return true;
    if (!hessian_ || now_.age >= rules::kRoundsPerStep) return true;
    if (!is_direct_) return !p_.loss.is_quadratic || is_rough_ != may_be_rough();
    if (!is_stale_) return false;
    if (now_.is_poor || now_.is_careful || p_.loss.is_kinked) return true;
    // In multiply-adds. Products of matrices are 3× as fast.
    const double rows = p_.rows_read, columns = double(p_.working.size());
    const double read = std::min(count, p_.row_cost);
    const double round = rows * (read + std::min(columns, p_.row_cost) + rules::kLossCost) +
                         count * (2 * count + (rows ? 0 : columns)) + rules::kRoundOverhead;
    const double cost =
        rows * ((read * read / 6 + rules::kGatherCost * read) / sharers + rules::kLossCost) +
        count * count * count / 6;
    if (goal_.needs_proof && goal_.tol >= rules::kLooseTol && sharers == 1 &&
        cost < rules::kCheapHessian)
      return true;
    return debt_ >= cost / round + (sharers > 1 ? rules::kSharedPatience : 0);
  }
  std::shared_ptr<Hessian> own_hessian() {
    is_rough_ = may_be_rough();
    return is_rough_ ? p_.rough_hessian(damping) : p_.hessian(damping);
  }
  bool may_share() const {
    const bool has_failed_anew = now_.is_poor && now_.age <= 1 && now_.rounds > 0;
    return is_direct_ && !now_.is_careful && !has_failed_anew;
  }
  bool has(const Hessian& hessian) const { return hessian_.get() == &hessian; }
  bool can_step() const { return steps < max_steps_; }
  void give_up() { finish(Status::kMaxSteps, residual_so_far()); }
  void use(std::shared_ptr<Hessian> hessian, bool is_own) {
    hessian_ = std::move(hessian);
    active_set_.reset(*hessian_);
    is_stale_ = !is_own;
    debt_ = 0;
    now_.age = 0;
    ++steps;
  }

  // Goes before `advance`, which then only reads a Hessian that others may share.
  void extend_hessian() { hessian_->extend(p_.working); }
  // Makes the move of one round.
  void advance() {
    open_round();
    if (is_direct_) {
      if (may_correct()) return open_corrections();
      active_set_.step(violation_, violators_);
    } else {
      descend();
    }
    close_round();
  }
  // Goes on with the round, once g has followed the move from `last_point`.
  bool awaits_product() const { return state_ == State::kModelled; }
  const Values& last_point() const { return model_.w; }
  void correct() {
    const double last = worst_;
    measure();
    debt_ += rules::kWastePerProduct;
    auto is_finite = [&](Index e) { return std::isfinite(p_.g[e]); };
    if (worst_ > last || !std::ranges::all_of(p_.working, is_finite)) {
      // The products may lack the digits of nearly equal columns, so a bad correction is undone.
      if (model_.count > 1) p_.w = model_.w;
      return close_corrections();
    }
    model_.gain = std::clamp(divide(worst_, last), rules::kBestGain, 1.0);
    active_set_.learn(model_.w, model_.g);
    step_on_model();
  }
  // In place of `advance`, `LaneSteps` may make a rough move, between `ask` and `accept`.
  bool is_rough() const { return is_rough_ && !is_direct_; }
  Move ask() {
    open_round();
    const double trusted =
        std::clamp(rules::kLeftPerResidual * kkt_, rules::kLeastLeft, rules::kLeftInLane);
    return {p_, dynamic_cast<RowHessian&>(*hessian_).h, violation_,
            std::max(trusted, enough(residual_so_far()))};
  }
  void accept(const Move& move) {
    count_failure(!move.is_solved);
    close_round();
  }

  bool is_ready() const { return state_ == State::kReady; }
  bool awaits_evaluation() const { return !is_ready() && state_ != State::kFinished; }

  Status status = Status::kConverged;
  double residual = 0, damping;
  Index steps = 0;

 private:
  static constexpr double kFoldResidual = 1e-7, kFoldShare = 1e-2;

  // How it is going at the present λ.
  struct Progress {
    int rounds = 0;
    int age = 0;       // the rounds on this Hessian
    int idle = 0;      // the last rounds that got nowhere
    int failures = 0;  // of conjugate gradients
    int zeroings = 0;
    double best = kInfinity;  // the least violation so far
    bool had_violators = false, is_screened = false;
    bool was_fresh = false;   // whether the last round had the Hessian of its own point
    bool is_poor = false;     // whether the last round did badly
    bool is_careful = false;  // whether it has stopped trusting old Hessians and rough noise levels
  };

  // A round whose step is corrected by products with the true Hessian.
  struct Corrections {
    Values w, g;       // before the last correction
    double first = 0;  // the worst violation when the round began
    double goal = 0;
    double gain = rules::kFirstGain;  // the share of the worst violation that the last one left
    int count = 0;
  };

  // A round on the gradient's trend, which needs no evaluation.
  void step_on_trend() {
    extend_hessian();
    trend_.move_gradient(*hessian_);
    measure();
    active_set_.step(violation_, violators_);
  }

  bool needs_factor() const { return is_hard_ || now_.is_careful; }

  // Later rounds make up for rounding, unless outliers or collinear columns need the digits.
  bool may_be_rough() const {
    return !is_direct_ && !needs_factor() && rough_misses_ < rules::kMostRoughMisses &&
           p_.repays_rounding();
  }

  void open_round() {
    search_.remember();
    now_.had_violators = !violators_.empty();
    now_.was_fresh = !is_stale_;
  }
  void close_round() {
    is_stale_ |= !p_.loss.is_quadratic;
    steps = std::max<Index>(steps, 1);
    debt_ += rules::kWastePerRound;
    ++now_.rounds;
    ++now_.age;
    set_out(State::kStepped);
  }

  bool may_correct() const {
    return p_.has_products && is_stale_ && !needs_factor() && damping < rules::kFirstDamping &&
           rough_misses_ < rules::kMostRoughMisses;
  }
  // They stop where the quadratic model does, at about the square of the KKT residual.
  void open_corrections() {
    model_.first = worst_;
    model_.goal = worst_ * std::max(enough(residual_so_far()), kkt_);
    model_.count = 0;
    step_on_model();
  }
  void step_on_model() {
    model_.w = p_.w;
    model_.g = p_.g;
    active_set_.step(violation_, violators_);
    state_ = State::kModelled;
    if (worst_ * model_.gain <= model_.goal || ++model_.count > rules::kMostProducts)
      close_corrections();
  }
  void close_corrections() {
    worst_ = model_.first;
    close_round();
  }

  void descend() {
    const double left = residual_so_far();
    if (is_rough_ && group_sweeps_.can_step())
      return group_sweeps_.step(dynamic_cast<RowHessian&>(*hessian_), worst_, enough(left));
    const double reduction = std::max(trust(left), enough(left));
    count_failure(
        !descent_.step(*hessian_, violation_, now_.had_violators, reduction, needs_factor()));
  }
  // Conjugate gradients give way once their failures at one λ have cost about a factor.
  void count_failure(bool has_failed) {
    now_.failures += has_failed;
    is_hard_ |= now_.failures > std::pow(double(p_.working.size()) / rules::kFactorPerDescent, 3);
  }

  // The share of the violations that would end this λ, from a residual of `left`.
  double enough(double left) const {
    return std::min(std::max(rules::kAimBelowTol * goal_.tol / left,
                             noise() / (rules::kAimBelowNoise * worst_)),
                    rules::kMostLeft);
  }
  // The share of the violations that a round by descent may leave.
  double trust(double left) const {
    if (now_.had_violators) return rules::kLeftUnsettled;
    if (p_.has_classes())
      return std::clamp(std::sqrt(kkt_), rules::kLeftSoftmax, rules::kLeftUnsettled);
    const double most =
        p_.penalty.is_piecewise_quadratic() ? rules::kLeftQuadratic : rules::kLeftCurved;
    return std::clamp(rules::kLeftPerResidual * left, rules::kLeastLeft, most);
  }

  void set_out(State state) {
    search_.set_out();
    state_ = state;
  }
  void move_envelope(bool is_progress) {
    p_.move_envelope();
    if (is_progress) now_.idle = 0;
    now_.best = kInfinity;
    state_ = State::kArrived;
  }
  void finish(Status how, double found) {
    status = escapes_ >= rules::kEscapes && how != Status::kDiverged ? Status::kNoMinimizer : how;
    residual = found;
    state_ = State::kFinished;
  }

  // Ends this λ if it is proved, outside the working set too, or if even careful rounds are idle.
  bool concludes() {
    const bool is_spent = now_.idle >= (now_.is_careful ? 2 : 1) * rules::kMostIdle;
    while (lack() <= goal_.tol || is_spent) {
      const Proof proof = goal_.needs_proof ? prove(is_spent) : Proof{row_gap(), 0};
      const double found = std::max({lack(), proof.gap, kEpsilon});
      const bool holds = found <= goal_.tol && escapes_ == 0;
      if (!holds && !(is_spent && (now_.is_careful || !goal_.needs_proof))) break;
      // With a factor and few rows, a round is cheap, so it is better to miss a feature than to
      // watch many.
      const double ahead =
          is_direct_ && p_.is_wide() ? std::midpoint(goal_.lam, goal_.next_lam) : goal_.next_lam;
      if (!p_.screen(holds ? proof.slack : 0, ahead)) {
        finish(holds ? Status::kConverged : Status::kStalled, found);
        if (holds && goal_.needs_proof && p_.loss.is_kinked) make_zeros_exact();
        return true;
      }
      measure();
      poll();
      if (is_spent) break;
    }
    if (is_spent) {
      now_.is_careful = now_.is_poor = true;
      now_.idle = 0;
      measure();
    }
    return false;
  }

  // The cheapest proof that succeeds. A costly one waits until more rounds will not help.
  Proof prove(bool is_spent) {
    Proof best = certificate_.first_order(false);
    if (best.gap <= goal_.tol || (row_gap() > goal_.tol && !is_spent)) return best;
    auto consider = [&](bool with_support) {
      const Proof other = certificate_.second_order(violation_, with_support, goal_.tol);
      if (other.gap < best.gap) best = other;
    };
    auto is_open = [&](Index e) { return e != p_.shrinkable && certificate_.is_unpenalized(e); };
    if (std::ranges::any_of(p_.working, is_open) &&
        certificate_.first_order(true).gap <= goal_.tol) {
      consider(false);
    }
    if (best.gap > goal_.tol && (is_spent || now_.is_careful || kkt_ == 0)) consider(true);
    return best;
  }

  // At a tie, multipliers only near a zero. This sets it exactly, if the proof then still holds.
  void make_zeros_exact() {
    proved_value_ = exact_value();
    search_.w = p_.w;
    for (const Index e : p_.working) {
      const bool may_vanish =
          p_.w[e] != 0 && p_.penalty.is_sparse(e) && p_.penalty.bounds(e).clip(0) == 0;
      if (!may_vanish ||
          p_.norms[e] * std::abs(p_.w[e]) >= rules::kNearZero * goal_.tol * proved_value_)
        continue;
      p_.w[e] = 0;
      state_ = State::kZeroed;
    }
  }
  void judge_zeros() {
    const bool is_undone = p_.w == search_.w;
    const double rise = is_undone ? 0 : std::max(exact_value() / proved_value_ - 1, 0.0);
    if (residual + rise > goal_.tol) {
      p_.w = search_.w;
      return;
    }
    finish(Status::kConverged, residual + rise);
    if (is_undone && ++now_.zeroings < rules::kMostZeroings) move_envelope(true);  // to get nearer
  }

  // What rounding in z and in the sums may put into g, per unit of a column's norm.
  double noise() const {
    const double curvature = std::sqrt(p_.sums.curvature * p_.sums.steepest);
    return 2 * p_.rounding() +
           2 * kEpsilon * curvature * (p_.terms + double(!p_.loss.is_piecewise));
  }
  double exact_value() const { return p_.sums.exact + p_.penalty.value(p_.working, p_.w); }
  double row_gap() const { return p_.loss.is_kinked ? divide(p_.sums.gap, exact_value()) : 0; }
  // The KKT residual, as it counts toward tol. It is there for the coefficients' last digits, which
  // a score does not need. After steps with a factor, the score is about as near as this.
  double lack() const {
    const bool is_lenient = p_.is_only_scored && is_direct_;
    return is_lenient ? kkt_ * std::clamp(goal_.tol / kFoldResidual, kFoldShare, 1.0) : kkt_;
  }
  double residual_so_far() {
    return std::max({lack(), std::min(certificate_.first_order(true).gap, 1.0), kEpsilon});
  }

  // The violations, their largest cosine beyond rounding, and the entries that should leave a wall.
  void measure() {
    p_.penalty.violations(p_.working, p_.w, p_.g, violation_);
    violators_.clear();
    worst_ = 0;
    const double least = now_.is_careful ? 0 : noise();
    for (const Index e : p_.working) {
      const double size = std::abs(violation_[e]), w = p_.w[e];
      if (size > worst_ * p_.norms[e] && p_.norms[e] > 0) worst_ = size / p_.norms[e];
      if (size <= least * p_.norms[e]) continue;
      const bool is_stuck = !p_.penalty.is_inside(e, w) || (w == 0 && p_.penalty.is_grouped(e));
      if (is_stuck && (!now_.is_careful || size > 2 * p_.close_rounding(e)))
        violators_.push_back(e);
    }
    kkt_ = worst_ > noise() ? (worst_ - noise()) / p_.slope() : 0;
  }

  // Whether the last round got anywhere, and whether it ran off toward infinity.
  void review(double value, double last_worst) {
    const bool has_gained = search_.has_gained(value) || worst_ < rules::kGaining * now_.best;
    const bool is_slow = !now_.had_violators && violators_.empty() &&
                         worst_ > std::max(rules::kSlow * last_worst, noise());
    const double length = search_.length;
    now_.idle = has_gained ? 0 : now_.idle + 1;
    now_.best = std::min(now_.best, worst_);
    now_.is_poor = length < 1 || is_slow;
    // Float32 is seldom to blame for a slow round that still lowers the objective.
    const bool is_miss = now_.is_poor && !(p_.has_lanes && search_.has_gained(value));
    if (is_rough_ || std::exchange(model_.count, 0) > 0)
      rough_misses_ = is_miss ? rough_misses_ + 1 : 0;
    if (length == 1 && has_gained) {
      // With an outlier in X, even the least damping can outweigh the other rows' curvature.
      const double least =
          p_.loss.may_be_flat && !is_slow ? std::min(damping, rules::kLeastDamping) : 0;
      damping = std::max(rules::kDampingFall * damping, least);
    } else if (length < rules::kShortStep && p_.loss.may_be_flat) {
      // A step that ends where a row begins to curve is little sign of a poor model.
      const double least = length < rules::kVanishingStep ? rules::kLeastDamping : 0;
      damping = std::clamp(rules::kDampingRise * damping, least, rules::kMostFlatDamping);
    } else if (length < rules::kShortStep && !p_.loss.is_quadratic && now_.was_fresh) {
      // An old Hessian is only renewed. Damping on its account could stall the last steps.
      const double raised =
          rules::kDampingRise * damping / std::max(length, rules::kShortestCounted);
      damping = std::clamp(raised, rules::kLeastHardDamping, rules::kMostDamping);
    }
    if (p_.loss.is_piecewise || escapes_ >= rules::kEscapes) return;
    escapes_ = search_.drifts(value) ? escapes_ + 1 : 0;
    if (escapes_ == 0) return;
    now_.idle = 0;
    now_.is_poor = true;
  }

  Problem& p_;
  Certificate certificate_;
  ActiveSet active_set_;
  Descent descent_;
  GroupSweeps group_sweeps_;
  LineSearch search_;
  const Index max_steps_;
  Goal goal_{};
  State state_ = State::kArrived;
  Progress now_;
  Corrections model_;

  Values violation_;
  Indices violators_;
  double worst_ = 0, kkt_ = 0;

  Trend trend_;
  int escapes_ = 0;

  std::shared_ptr<Hessian> hessian_;
  bool is_direct_ = true;  // whether rounds use the active set's factor
  bool is_stale_ = true;
  bool is_hard_ = false;
  bool is_rough_ = false;  // whether the Hessian is that of a rounded X
  int rough_misses_ = 0;   // its last rounds that did badly
  double debt_ = 0;        // the rounds that an old Hessian has wasted

  double last_row_gap_ = kInfinity, last_width_ = 0, proved_value_ = 0;  // under a kink
};

}  // namespace jaxreg
