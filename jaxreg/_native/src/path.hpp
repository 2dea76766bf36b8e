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
  bool shares_hessian;
};

template <class Kind>
class Path {
 public:
  Path(std::vector<Kind*> problems, const Settings& settings)
      : problems_(std::move(problems)), settings_(settings) {
    solvers_.reserve(problems_.size());
    for (Kind* problem : problems_) solvers_.emplace_back(*problem, settings.max_steps);
    if constexpr (std::is_same_v<Kind, RowProblem>) choose_helpers(*problems_[0]);
    Kind::evaluate(problems_);
  }

  // Goes to a good start for the first λ.
  void begin(double lam) {
    const Penalty& penalty = problems_[0]->penalty;
    is_wide_ = settings_.is_wide && !(near_rows_ && near_rows_->jumps_far());
    if (!penalty.selects || settings_.is_warm) return;
    const bool is_convex = penalty.is_convex();
    fit_null_model();
    for (Kind* problem : problems_) {
      if (!is_convex) last_ = std::max(last_, problem->lambda_max());
      if (is_convex && is_wide_) last_ = std::max(last_, problem->rough_lambda_max());
    }
    side_by_side(problems_, [&](Kind* problem) {
      problem->penalty.lam = std::max(last_, lam);
      problem->screen(0, lam);
    });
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

 private:
  template <class Items, class Visit>
  void side_by_side(Items& items, Visit visit) const {
    Team::side_by_side(std::ssize(items), problems_[0]->threads, [&](Index k) { visit(items[k]); });
  }

  void choose_helpers(RowProblem& first) {
    const Design& X = first.design();
    if (problems_.size() == 1 && NearRows::serves(first)) near_rows_.emplace(first);
    if (problems_.size() == 1 && DualAscent::serves(first)) dual_ascent_.emplace(first);
    if (LaneSteps::serves(X, first, problems_.size())) lanes_.emplace(X);
    if (first.repays_products()) products_.emplace(dynamic_cast<const Rounded&>(*X.rounded()));
    for (RowProblem* problem : problems_) {
      problem->has_lanes = lanes_.has_value();
      problem->has_products = products_.has_value();
      if (lanes_) problem->worth_factoring = LaneSteps::kWorthFactoring;
    }
  }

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
      if constexpr (std::is_same_v<Kind, RowProblem>) correct();
      moved.clear();
      for (size_t b = 0; b < solvers_.size(); ++b) {
        if (solvers_[b].awaits_evaluation()) moved.push_back(problems_[b]);
      }
      if (moved.empty()) return;
      Kind::evaluate(moved);
      side_by_side(solvers_, [](Newton& solver) {
        if (solver.awaits_evaluation()) solver.judge();
      });
      poll();
    }
  }

  // Takes the steps that were made with an old or shared Hessian nearer to Newton's.
  void correct() {
    while (products_) {
      std::vector<Kind*> batch;
      std::vector<const Values*> from;
      for (size_t b = 0; b < solvers_.size(); ++b) {
        if (!solvers_[b].awaits_product()) continue;
        batch.push_back(problems_[b]);
        from.push_back(&solvers_[b].last_point());
      }
      if (batch.empty()) return;
      Kind::linearize(batch, from, *products_);
      side_by_side(solvers_, [](Newton& solver) {
        if (solver.awaits_product()) solver.correct();
      });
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
    const double sharers = settings_.shares_hessian ? double(solvers_.size()) : 1;
    std::vector<Newton*> asking, advancing;
    std::vector<Move> moves;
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
      if (lanes_ && solver.is_rough()) {
        asking.push_back(&solver);
        moves.push_back(solver.ask());
      } else {
        solver.extend_hessian();
        advancing.push_back(&solver);
      }
    }
    side_by_side(advancing, [](Newton* solver) { solver->advance(); });
    if (lanes_) lanes_->step(moves);
    for (size_t a = 0; a < moves.size(); ++a) asking[a]->accept(moves[a]);
  }

  std::vector<Kind*> problems_;
  Settings settings_;
  bool is_wide_ = false;
  double last_ = 0;  // the least λ so far, if far jumps from it are made in stages
  std::vector<Newton> solvers_;
  std::optional<NearRows> near_rows_;
  std::optional<DualAscent> dual_ascent_;
  std::optional<Rounded::Products> products_;
  std::optional<LaneSteps> lanes_;
  std::vector<char> is_sharing_;
  std::shared_ptr<StoredHessian> shared_;
};

}  // namespace jaxreg
