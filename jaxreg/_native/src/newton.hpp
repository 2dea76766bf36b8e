// Proximal Newton steps on one problem (Lee, Sun and Saunders, 2014): minimize
// g·d + ½·dᵀHd + Ω(w + d), search along d, and stop when the certificate holds.
// The caller evaluates the points, so that a batch of problems can share each reading of X.
#pragma once

#include "active_set.hpp"
#include "certificate.hpp"
#include "descent.hpp"

namespace jaxreg {

enum class Status : std::uint8_t { kConverged, kMaxSteps, kDiverged, kStalled, kNoMinimizer };
enum class Need : std::uint8_t { kNothing, kEvaluation, kStep };

struct Goal {
  double lam, next_lam, tol;
  bool needs_proof;  // or else it is only a start for the next
};

class Newton {
 public:
  Newton(Problem& problem, Index max_steps)
      : p_(problem),
        certificate_(problem),
        active_set_(problem),
        descent_(problem),
        max_steps_(max_steps),
        violation_(problem.size(), 0.0),
        w_(problem.w),
        g_(problem.g),
        earlier_(problem.w),
        earlier_g_(problem.g) {
    damping = p_.loss.may_be_flat ? 1e-6 : 0;
  }

  // Begins at a new λ, from the line through the last two solutions. The point must be evaluated.
  void begin(const Goal& goal) {
    const double share = std::clamp(divide(goal.lam - lams_[1], lams_[1] - lams_[0]), 0.0, 1.0);
    const bool is_smooth =
        p_.penalty.is_convex() && escapes_ < kEscapes && status == Status::kConverged;
    goal_ = goal, p_.penalty.lam = goal.lam;
    steps = rounds_ = dustings_ = failures_ = idle_ = age_ = 0, best_ = kInfinity, length_ = 1,
    is_careful_ = is_poor = is_screened_ = false;
    if (escapes_ < kEscapes || !p_.penalty.is_convex()) escapes_ = 0;  // or it holds at every λ
    is_stale_ |= p_.penalty.has_ridge;
    if (p_.loss.may_be_flat) damping = std::max(damping, p_.loss.is_kinked ? 1e-6 : 1e-14);
    remember();
    // With an exact factor, the first step goes along that line anyway.
    const bool is_exact = is_direct_ && p_.loss.is_quadratic && !is_stale_;
    bool has_moved = false;
    for (const Index e : p_.working) {
      const double w = p_.w[e], move = share * (w - std::exchange(earlier_[e], w));
      if (!is_smooth || is_exact || w == 0) continue;
      has_moved |= (p_.w[e] = p_.penalty.face(e, w).clip(w + move)) != w;
    }
    lams_[0] = lams_[1], lams_[1] = goal.lam;
    if (p_.loss.is_kinked) {
      p_.open_envelope(), need = Need::kEvaluation;
    } else if (has_moved) {
      set_out(), is_guess_ = true;
    } else {
      judge();
    }
    if (is_exact &&
        need == Need::kStep) {  // the gradient has a line too, which most violators follow
      std::erase_if(violators_, [&](Index e) {
        return p_.penalty.violation(e, p_.w[e], g_[e] + share * (g_[e] - earlier_g_[e])) == 0;
      });
    }
    for (const Index e : p_.working) earlier_g_[e] = g_[e];
  }
  // After the null model, which is no point of the path.
  void forget() { lams_[0] = lams_[1] = 0, is_stale_ = true, hessian_.reset(); }

  // Decides what the point that has just been evaluated needs.
  void judge() {
    if (is_dusting_) return judge_dusting();
    const double value = p_.sums.value + p_.penalty.value(p_.working, p_.w);
    const bool has_stepped = std::exchange(is_under_way_, false);
    if (has_stepped && !is_sufficient(value, 1)) return shorten();
    const bool was_step = std::exchange(has_stepped_, false) && !is_guess_;
    if (!std::isfinite(value + p_.sums.slope_squares))
      return finish(Status::kDiverged, std::nan(""));
    if (has_stepped && is_direct_ && is_stale_ && hessian_ && worst_ > 100 * noise())
      active_set_.learn(w_, g_);
    const double last_worst = worst_;
    measure();
    if (was_step) {
      review(value, last_worst);
      if (escapes_ >= kEscapes && is_flat(value))
        return finish(Status::kNoMinimizer, residual_so_far());
    }
    is_guess_ = false;

    // The last digits are dear without a factor, so a feature that was missed should come in first.
    if (!is_direct_ && was_step && violators_.empty() && kkt_ > goal_.tol &&
        !std::exchange(is_screened_, true)) {
      p_.screen(0, goal_.lam), measure();
    }

    const bool is_spent = idle_ >= (is_careful_ ? 4 : 2);
    while (kkt_ <= goal_.tol || is_spent) {
      const Proof proof = goal_.needs_proof ? prove(is_spent) : Proof{row_gap(), 0};
      const double found = std::max({kkt_, proof.gap, kEpsilon});
      const bool holds = found <= goal_.tol && escapes_ == 0;
      if (!holds && !(is_spent && (is_careful_ || !goal_.needs_proof))) break;
      if (!p_.screen(holds ? proof.slack : 0, goal_.next_lam)) {
        finish(holds ? Status::kConverged : Status::kStalled, found);
        return holds && goal_.needs_proof && p_.loss.is_kinked ? dust() : void();
      }
      measure(), poll();
      if (is_spent) idle_ = 0, best_ = kInfinity;
      if (is_spent) break;
    }
    if (is_spent && !is_careful_) is_careful_ = is_poor = true, idle_ = 0, measure();
    if (p_.loss.is_kinked && was_step && kkt_ <= std::min(row_gap(), 1e-2) &&
        row_gap() > goal_.tol / 2) {
      if (row_gap() < 0.9 * std::exchange(best_row_gap_, row_gap()) || p_.width != last_width_)
        idle_ = 0;
      last_width_ = p_.width, best_ = kInfinity;
      p_.move_envelope(), need = Need::kEvaluation;
      return;
    }
    need = Need::kStep;
  }

  // Whether the next step should have a new Hessian, which costs as much as `price` of them.
  bool wants_hessian(double sharers) {
    double count = 0;
    for (const Index e : p_.working)
      count += p_.w[e] != 0 || (violation_[e] != 0 && p_.penalty.l1(e, 0) == 0);
    const Index most =
        is_hard_ || is_careful_ ? kLargestFactor : std::min(p_.worth_factoring, kLargestFactor);
    const bool is_direct = p_.penalty.is_piecewise_quadratic() && count <= double(most);
    if (std::exchange(is_direct_, is_direct) != is_direct || !hessian_ || age_ >= kRoundsPerStep)
      return true;
    if (!is_direct_) return !p_.loss.is_quadratic;
    if (!is_stale_) return false;
    // In multiply-adds. The loss of a row takes about 40, and products of matrices are 3× as fast.
    const double rows = p_.rows_read, columns = double(p_.working.size());
    const double round =
        rows * (count + columns + 40) + count * (2 * count + (rows ? 0 : columns)) + 2000;
    const double forming = rows * (count * count / 6 + 20 * count) / sharers + 40 * rows;
    // A shared Hessian is never exact, and a new one forgets the secant pairs.
    const double price = (forming + count * count * count / 6) / round + (sharers > 1 ? 8 : 0);
    // A loose tolerance ends after few rounds, so each is a true Newton step where that is cheap.
    if (goal_.needs_proof && goal_.tol >= 1e-6 && sharers == 1 && price * round < 1e6) return true;
    return is_poor || is_careful_ || p_.loss.is_kinked || debt_ >= price;
  }
  bool may_share() const {
    return is_direct_ && !is_careful_ && !(is_poor && age_ <= 1 && rounds_ > 0);
  }
  bool has(const Hessian& hessian) const { return hessian_.get() == &hessian; }
  bool can_step() const { return steps < max_steps_; }
  void use(std::shared_ptr<Hessian> hessian, bool is_own) {
    hessian_ = std::move(hessian), active_set_.reset(*hessian_);
    is_stale_ = !is_own, debt_ = 0, age_ = 0, ++steps;
  }
  void give_up() { finish(Status::kMaxSteps, residual_so_far()); }

  void step() {
    remember();
    if (is_direct_) {
      active_set_.step(violation_, violators_);
    } else {
      // The model is trusted a little while the support changes, and far once it has settled.
      const double left = residual_so_far(), enough = 0.4 * goal_.tol / left;
      const double trust =
          !violators_.empty()
              ? 0.1
              : std::clamp(3 * left, 1e-5, p_.penalty.is_piecewise_quadratic() ? 1e-3 : 1e-2);
      const double reduction = std::min(std::max({trust, enough, noise() / (16 * worst_)}), 0.3);
      const bool is_solved = descent_.step(*hessian_, violation_, !violators_.empty(), reduction,
                                           is_hard_ || is_careful_);
      // Conjugate gradients give way once their failures at one λ have cost about a factor.
      failures_ += !is_solved;
      is_hard_ |= double(failures_) > std::pow(double(p_.working.size()) / 500, 3);
    }
    had_violators_ = !violators_.empty();
    is_stale_ |= !p_.loss.is_quadratic;
    steps += steps == 0, ++rounds_, ++age_, debt_ += 0.5;
    set_out();
  }

  Need need = Need::kEvaluation;
  Status status = Status::kConverged;
  double residual = 0, damping;
  Index steps = 0;       // each is one Hessian, and up to kRoundsPerStep rounds with it
  bool is_poor = false;  // whether the last round did badly

 private:
  static constexpr int kEscapes =
      4;  // long steps on a flat objective that show it has no minimizer
  static constexpr int kRoundsPerStep = 50;

  void finish(Status how, double found) {
    need = Need::kNothing, residual = found;
    status = escapes_ >= kEscapes && how != Status::kDiverged ? Status::kNoMinimizer : how;
  }

  // At a tie, multipliers only near a zero. This sets it exactly, if the proof then still holds.
  void dust() {
    w_ = p_.w, before_ = p_.sums.exact + p_.penalty.value(p_.working, p_.w);
    for (const Index e : p_.working) {
      const bool may_vanish =
          p_.w[e] != 0 && p_.penalty.is_sparse(e) && p_.penalty.bounds(e).clip(0) == 0;
      if (may_vanish && p_.norms[e] * std::abs(p_.w[e]) < 1e3 * goal_.tol * before_) {
        p_.w[e] = 0, is_dusting_ = true, need = Need::kEvaluation;
      }
    }
  }
  void judge_dusting() {
    if (p_.w == w_) {  // the dust is back, and another envelope may lessen it
      is_dusting_ = false, need = ++dustings_ < 6 ? Need::kEvaluation : Need::kNothing;
      if (need == Need::kEvaluation) p_.move_envelope(), idle_ = 0, best_ = kInfinity;
      return;
    }
    const double rise = (p_.sums.exact + p_.penalty.value(p_.working, p_.w)) / before_ - 1;
    if (residual + rise > goal_.tol) return void(p_.w = w_);
    residual += std::max(rise, 0.0), is_dusting_ = false, need = Need::kNothing;
  }

  // What rounding in z and in the sums may put into g, per unit of a column's norm.
  double noise() const {
    const double bend = std::sqrt(p_.sums.curvature * p_.sums.steepest);
    return 2 * p_.rounding() + 2 * kEpsilon * bend * (p_.terms + double(!p_.loss.is_piecewise));
  }
  double row_gap() const {
    return divide(p_.sums.gap, p_.sums.exact + p_.penalty.value(p_.working, p_.w));
  }

  // The violations, their largest cosine beyond rounding, and the entries that should leave a wall.
  void measure() {
    p_.penalty.violations(p_.working, p_.w, p_.g, violation_);
    violators_.clear(), worst_ = 0;
    const double least = is_careful_ ? 0 : noise();
    for (const Index e : p_.working) {
      const double size = std::abs(violation_[e]), w = p_.w[e];
      if (size > worst_ * p_.norms[e] && p_.norms[e] > 0) worst_ = size / p_.norms[e];
      if (size <= least * p_.norms[e]) continue;
      const bool is_stuck = !p_.penalty.is_inside(e, w) || (w == 0 && p_.penalty.is_grouped(e));
      if (is_stuck && (!is_careful_ || size > 2 * p_.close_rounding(e))) violators_.push_back(e);
    }
    kkt_ = worst_ > noise() ? (worst_ - noise()) / p_.slope() : 0;
  }

  double residual_so_far() {
    return std::max({kkt_, std::min(certificate_.first_order(true).gap, 1.0), kEpsilon});
  }

  // The cheapest proof that succeeds. A costly one waits until more steps will not help.
  Proof prove(bool is_spent) {
    Proof best = certificate_.first_order(false);
    auto consider = [&](bool with_support) {
      const Proof other = certificate_.second_order(violation_, with_support);
      if (other.gap < best.gap) best = other;
    };
    auto is_open = [&](Index e) { return e != p_.shrinkable && certificate_.is_unpenalized(e); };
    if (best.gap <= goal_.tol || (row_gap() > goal_.tol && !is_spent)) return best;
    if (std::ranges::any_of(p_.working, is_open) && certificate_.first_order(true).gap <= goal_.tol)
      consider(false);
    if (best.gap > goal_.tol && (is_spent || is_careful_ || kkt_ == 0)) consider(true);
    return best;
  }

  // Whether the last round got anywhere, and whether it ran off toward infinity.
  void review(double value, double last_worst) {
    const bool gained = before_ - value > allowance_ || worst_ < 0.8 * best_;
    idle_ = gained ? 0 : idle_ + 1, best_ = std::min(best_, worst_);
    is_poor = length_ < 1 || (!had_violators_ && violators_.empty() && worst_ > 0.3 * last_worst &&
                              worst_ > noise());
    if (length_ == 1 && gained) {
      // With an outlier in X, even the least damping can outweigh the other rows' curvature.
      const double least = p_.loss.may_be_flat && !is_poor ? std::min(damping, 1e-14) : 0;
      damping = std::max(0.03 * damping, least);
    } else if (p_.loss.may_be_flat) {  // a step that ends where a row curves is no sign of a poor
                                       // model
      if (length_ < 1e-3) damping = std::clamp(10 * damping, length_ < 1e-9 ? 1e-14 : 0, 1e-2);
    } else if (!p_.loss.is_quadratic && length_ < 1e-3) {
      damping = std::clamp(10 * damping / std::max(length_, 1e-6), 1e-4, 1e12);
    }
    if (p_.loss.is_piecewise || escapes_ >= kEscapes) return;
    double free = 0, whole = 0;
    if (is_flat(value)) {
      for (const Index e : p_.working) {
        const double move = p_.w[e] - w_[e], size = p_.norms[e] * std::abs(move);
        whole += size, free += p_.penalty.is_free(e, p_.w[e], move) ? size : 0;
      }
    }
    const bool drifts = free > 0.99 * whole && whole > 1e-6 && p_.stepped_far();
    escapes_ = drifts ? escapes_ + 1 : 0;
    if (drifts) idle_ = 0, is_poor = true;
  }
  bool is_flat(double value) const {
    return before_ - value < 4e-11 * std::max(p_.null_excess, p_.sums.size);
  }

  void remember() {
    for (const Index e : p_.working) w_[e] = p_.w[e], g_[e] = p_.g[e];
    cost_ = p_.penalty.value(p_.working, p_.w), before_ = p_.sums.value + cost_;
    // Rounding in the rows' losses, and in z, must not veto the last steps.
    allowance_ = 64 * kEpsilon * (p_.sums.size + cost_) + 4 * kEpsilon * p_.slope() * p_.terms +
                 2 * p_.value_rounding();
  }
  void set_out() {
    promised_ = p_.penalty.value(p_.working, p_.w) - cost_ + slope_along(g_);
    p_.begin_step();
    need = Need::kEvaluation, is_under_way_ = has_stepped_ = true, length_ = 1;
  }
  double slope_along(const Values& g) const {
    double slope = 0;
    for (const Index e : p_.working) slope += g[e] * (p_.w[e] - w_[e]);
    return slope;
  }
  bool is_sufficient(double value, double length) const {
    return value <= before_ + 1e-4 * length * std::min(promised_, 0.0) + allowance_;
  }

  // Armijo's backtracking. Under a loss with flat parts, bisection then finds the minimum, since
  // that is where a row enters its curved part.
  void shorten() {
    const double first = slope_along(g_), last = slope_along(p_.g);
    Values point = w_, slopes = g_;
    const Values zeros(p_.size(), 0.0);
    auto at = [&](double t) {
      for (const Index e : p_.working)
        point[e] = p_.penalty.bounds(e).clip(w_[e] + t * (p_.w[e] - w_[e]));
      Section section = p_.loss.is_quadratic
                            ? Section{before_ - cost_ + t * (first + t * (last - first) / 2),
                                      first + t * (last - first)}
                            : p_.along_step(t);
      p_.penalty.violations(p_.working, point, zeros, slopes);
      return Section{section.value + p_.penalty.value(p_.working, point),
                     section.slope + slope_along(slopes)};
    };
    double low = 0.5;
    while (low > 1e-30 && !is_sufficient(at(low).value, low)) low /= low > 1e-3 ? 2 : 8;
    length_ = low > 1e-30 ? low : 0;
    if (p_.loss.may_be_flat && length_ > 0) {
      double high = std::min(8 * low, 1.0);
      low /= 1024;
      for (int halving = 0; halving < 20; ++halving) {
        const double middle = std::sqrt(low * high);
        (at(middle).slope > 0 ? high : low) = middle;
      }
      if (is_sufficient(at(high).value, high)) length_ = std::min(high, 0.999);
    }
    for (const Index e : p_.working) {
      p_.w[e] =
          length_ > 0 ? p_.penalty.bounds(e).clip(w_[e] + length_ * (p_.w[e] - w_[e])) : w_[e];
    }
    need = Need::kEvaluation;
  }

  Problem& p_;
  Certificate certificate_;
  ActiveSet active_set_;
  Descent descent_;
  std::shared_ptr<Hessian> hessian_;
  const Index max_steps_;
  Goal goal_{};
  double lams_[2] = {0, 0};
  Values violation_;
  Indices violators_;
  double worst_ = 0, kkt_ = 0, best_ = 0, best_row_gap_ = kInfinity, last_width_ = 0;

  // The point that the last step left, and the solution before the last.
  Values w_, g_, earlier_, earlier_g_;
  double before_ = 0, cost_ = 0, allowance_ = 0, promised_ = 0, length_ = 1;

  double debt_ = 0;  // the rounds that an old Hessian has wasted
  Index rounds_ = 0, dustings_ = 0, failures_ = 0, age_ = 0, idle_ = 0, escapes_ = 0;
  bool is_direct_ = true, is_stale_ = true, is_hard_ = false, is_careful_ = false,
       is_screened_ = false;
  bool is_dusting_ = false, is_under_way_ = false, has_stepped_ = false, is_guess_ = false,
       had_violators_ = false;
};

}  // namespace jaxreg
