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

  // Calls record(index of λ, index of the problem, its solver) with each solution.
  template <class Record>
  void follow(std::span<const double> lams, Record record) {
    const Penalty& penalty = problems_[0]->penalty;
    const bool is_convex = penalty.is_convex();
    const bool is_wide = settings_.is_wide && !(near_rows_ && near_rows_->jumps_far());
    double last = 0;
    if (penalty.selects && !settings_.is_warm) {
      fit_null_model();
      if (is_wide || !is_convex) last = lambda_max();
      for (Kind* problem : problems_)
        problem->penalty.lam = std::max(last, lams[0]), problem->screen(0, lams[0]);
    }
    for (size_t k = 0; k < lams.size(); ++k) {
      // MCP and SCAD have their best minima along the path, and a wide fit stays sparse on it.
      if (last > lams[k] && lams[k] > 0 && (is_convex ? is_wide : k == 0)) {
        const double depth = std::log(last / lams[k]);
        const int stages =
            is_convex || depth < 1e-3 ? int(std::min(std::ceil(2 * depth), 20.0)) : 20;
        auto lam = [&](int stage) { return last * std::exp(-depth * stage / stages); };
        for (int stage = 1; stage < stages; ++stage) {
          solve({lam(stage), lam(stage + 1), std::max(settings_.tol, 1e-4), false});
        }
      }
      solve({lams[k], lams[std::min(k + 1, lams.size() - 1)], settings_.tol, true});
      for (size_t b = 0; b < solvers_.size(); ++b) record(Index(k), Index(b), solvers_[b]);
      last = std::min(last, lams[k]);
    }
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
        if (solvers_[b].need == Need::kEvaluation) moved.push_back(problems_[b]);
      }
      if (moved.empty()) return;
      Kind::evaluate(moved);
      for (Newton& solver : solvers_) {
        if (solver.need == Need::kEvaluation) solver.judge();
      }
      poll();
    }
  }

  // Under a kink, Newton steps only finish what the interior point method leaves.
  void leap(NearRows& near_rows) {
    Newton& solver = solvers_[0];
    while (solver.need == Need::kStep && solver.can_step() && near_rows.can_leap()) {
      solver.steps += near_rows.leap(settings_.max_steps - solver.steps);
      solver.judge();
    }
  }

  // A leap by dual ascent counts as one step.
  void leap(DualAscent& ascent, double tol) {
    Newton& solver = solvers_[0];
    if (solver.need != Need::kStep || !solver.can_step() || !ascent.can_leap()) return;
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
      if (solver.need != Need::kStep) continue;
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
  std::vector<Newton> solvers_;
  std::optional<NearRows> near_rows_;
  std::optional<DualAscent> dual_ascent_;
  std::vector<char> is_sharing_;
  std::shared_ptr<StoredHessian> shared_;
};

}  // namespace jaxreg
