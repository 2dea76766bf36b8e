// A batch of problems, solved side by side along λ.
#pragma once

#include "dual_ascent.hpp"
#include "near_rows.hpp"
#include "newton.hpp"

namespace jaxreg {

struct Settings {
  double tol;
  Index max_steps;
  bool is_warm;  // whether the problems start from the caller's coefficients
  bool is_wide;  // whether far jumps in λ are better made in stages
};

template <class Kind>
class Path {
 public:
  Path(std::vector<Kind*> problems, const Settings& settings)
      : problems_(std::move(problems)), settings_(settings) {
    solvers_.reserve(problems_.size());
    for (Kind* problem : problems_) solvers_.emplace_back(*problem, settings.max_steps);
    if constexpr (std::is_same_v<Kind, RowProblem>) {
      if (problems_.size() == 1 && NearRows::serves(*problems_[0]))
        near_rows_.emplace(*problems_[0]);
      if (problems_.size() == 1 && DualAscent::serves(*problems_[0]))
        dual_ascent_.emplace(*problems_[0]);
    }
    Kind::evaluate(problems_);
  }

  // Goes to a good start for the first λ.
  void begin(double lam) {
    const Penalty& penalty = problems_[0]->penalty;
    is_wide_ = settings_.is_wide && !(near_rows_ && near_rows_->jumps_far());
    if (!penalty.selects || settings_.is_warm) return;
    const bool is_convex = penalty.is_convex();
    fit_null_model();
    if (is_wide_ || !is_convex) last_ = lambda_max();
    for (Kind* problem : problems_) {
      problem->penalty.lam = std::max(last_, lam);
      problem->screen(0, lam);
    }
    if (!is_convex) approach(lam);  // MCP and SCAD have their best minima along the path
  }

  // Solves every problem at `lam`, and screens it for the next.
  void solve_at(double lam, double next_lam) {
    if (is_wide_ && problems_[0]->penalty.is_convex()) approach(lam);  // which keeps it sparse
    solve({lam, next_lam, settings_.tol, true});
    last_ = std::min(last_, lam);
  }

  Ending ending(Index b) const {
    const Kind& p = *problems_[b];
    const Newton& solver = solvers_[b];
    const double value = p.exact_loss() + p.penalty.value(p.working, p.w);
    return {value, solver.residual, solver.status, solver.steps};
  }

  // Fits only what is not penalized. From there, λmax itself gives exact zeros.
  void fit_null_model() {
    std::vector<Penalty> kept;
    kept.reserve(problems_.size());
    for (Kind* problem : problems_)
      kept.push_back(std::exchange(problem->penalty, problem->penalty.null()));
    solve({0, 0, std::min(settings_.tol, 1e-13), false});
    for (size_t b = 0; b < kept.size(); ++b)
      problems_[b]->penalty = std::move(kept[b]), solvers_[b].forget();
    shared_.reset();
    if (near_rows_) near_rows_->forget();
  }

  // Of the null model, which must be the present point.
  double lambda_max() {
    double top = 0;
    Indices every(problems_[0]->size());
    std::iota(every.begin(), every.end(), 0);
    for (Kind* problem : problems_) {
      problem->complete_gradient();
      top = std::max(top, problem->penalty.lambda_max(every, problem->w, problem->g));
    }
    return top;
  }

 private:
  // Rough solutions on a geometric way down to just above `lam`.
  void approach(double lam) {
    if (!(last_ > lam && lam > 0)) return;
    const double depth = std::log(last_ / lam);
    const bool is_brief = problems_[0]->penalty.is_convex() || depth < 1e-3;
    const int stages = is_brief ? int(std::min(std::ceil(2 * depth), 20.0)) : 20;
    auto at = [&](int stage) { return last_ * std::exp(-depth * stage / stages); };
    for (int stage = 1; stage < stages; ++stage)
      solve({at(stage), at(stage + 1), std::max(settings_.tol, 1e-4), false});
  }

  void solve(const Goal& goal) {
    if (near_rows_) near_rows_->begin(goal.lam);
    for (Newton& solver : solvers_) solver.begin(goal);
    std::vector<Kind*> moved;
    while (true) {
      if (near_rows_) leap(*near_rows_);
      if (dual_ascent_) leap(*dual_ascent_, goal.tol);
      step();
      moved.clear();
      for (size_t b = 0; b < solvers_.size(); ++b) {
        if (solvers_[b].awaits_evaluation()) moved.push_back(problems_[b]);
      }
      if (moved.empty()) return;
      Kind::evaluate(moved);
      for (Newton& solver : solvers_) {
        if (solver.awaits_evaluation()) solver.judge();
      }
      poll();
    }
  }

  // Under a kink, Newton steps only finish what the interior point method leaves.
  void leap(NearRows& near_rows) {
    Newton& solver = solvers_[0];
    while (solver.is_ready() && solver.can_step() && near_rows.can_leap()) {
      solver.steps += near_rows.leap(settings_.max_steps - solver.steps);
      solver.judge();
    }
  }

  // A leap by dual ascent counts as one step.
  void leap(DualAscent& ascent, double tol) {
    Newton& solver = solvers_[0];
    if (!solver.is_ready() || !solver.can_step() || !ascent.can_leap()) return;
    ascent.leap(tol);
    ++solver.steps;
    solver.judge();
  }

  // Folds have nearly the same Hessian, so one serves all those for which it does well.
  void step() {
    const double sharers = double(solvers_.size());
    is_sharing_.resize(solvers_.size(), false);
    bool is_renewed = false;
    for (size_t b = 0; b < solvers_.size(); ++b) {
      Newton& solver = solvers_[b];
      if (!solver.is_ready()) continue;
      const bool is_behind = is_sharing_[b] && shared_ && !solver.has(*shared_);
      if (solver.wants_hessian(is_sharing_[b] ? sharers : 1) || is_behind) {
        if (!solver.can_step()) {
          solver.give_up();
          continue;
        }
        is_sharing_[b] = sharers > 1 && solver.may_share();
        if constexpr (std::is_same_v<Kind, RowProblem>) {
          if (is_sharing_[b] && !is_renewed && !is_behind) {
            shared_ = Kind::shared_hessian(problems_, solver.damping), is_renewed = true;
          }
        }
        solver.use(is_sharing_[b] ? shared_ : solver.own_hessian(), !is_sharing_[b]);
      }
      if (is_sharing_[b]) shared_->extend(problems_[b]->working);
      solver.advance();
    }
  }

  std::vector<Kind*> problems_;
  Settings settings_;
  bool is_wide_ = false;
  double last_ = 0;  // the least λ so far, if far jumps from it are made in stages
  std::vector<Newton> solvers_;
  std::optional<NearRows> near_rows_;
  std::optional<DualAscent> dual_ascent_;
  std::vector<char> is_sharing_;
  std::shared_ptr<StoredHessian> shared_;
};

}  // namespace jaxreg
